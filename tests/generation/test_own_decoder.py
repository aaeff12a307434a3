"""`generate` and `OnnxDecoder` on a decoder that is not from transformers."""

import pytest
import torch
from torch import nn

from mhc_export import InputError, LoadOptions, OnnxDecoder, export, generate
from testkit import tiny_hf
from testkit.gpts import Attention

WORDS, WIDTH, CONTEXT = 50, 16, 24


class Decoder(nn.Module):
    """Learned positions and one attention. As in nanoGPT, only the last token gets logits."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.attention, self.head = Attention(WIDTH, 2, CONTEXT, True), nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        return self.head((x + self.attention(x))[:, [-1]])


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Decoder().eval()


@pytest.fixture(scope="module")
def report(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    tiny_hf.save_tokenizer(folder, WORDS + 1)
    return export(model, None, f"{folder}/", LoadOptions(kv_cache=True), target="cpu")


def continued(model, tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(model(torch.tensor([tokens])).argmax().item())
    return tokens[-count:]


def test_the_report_gives_the_true_reason_for_no_genai_config(report):
    assert report.fused.in_place
    assert "only the last position's logits" in report.no_genai and "--" not in report.no_genai


def test_a_conversation_continues_the_text_to_the_end_of_the_context(model, report):
    first, second = generate(report.path.parent, ["w5 w7", "w9"], max_new_tokens=15)
    assert list(first.tokens) == continued(model, [5, 7], 15)
    text = [5, 7, *first.tokens, 9]
    assert list(second.tokens) == continued(model, text, CONTEXT + 1 - len(text))
    assert second.cut_short and second.cached_tokens == 16


def test_each_row_of_a_padded_batch_gets_its_own_tokens(model, report):
    ids = torch.tensor([[3, 4, 5], [0, 0, 6]])
    got = OnnxDecoder(report.path).generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=9)
    assert got[:, 3:].tolist() == [continued(model, row, 9) for row in ([3, 4, 5], [6])]


def test_a_text_past_the_context_is_refused(report):
    with pytest.raises(InputError, match="takes 24 tokens, and the text has 25"):
        OnnxDecoder(report.path).generate(torch.tensor([[3]]), max_new_tokens=40)
    with pytest.raises(InputError, match="takes 24 tokens, and the text has 30"):
        generate(report.path, "w3 " * 30)


def test_a_tokenizer_with_more_words_than_the_model_is_named(report):
    with pytest.raises(InputError, match=r"its tokenizer gives the id 50, but .* only 50 words"):
        generate(report.path, "w3 w50")
