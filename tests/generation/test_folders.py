"""A decoder exported into a folder: what is copied, what is never replaced, and `generate`."""

import io
import json
import shutil
import subprocess
import sys

import pytest
import torch

from mhc_export import InputError, LoadOptions, OnnxDecoder, export, generate
from mhc_export.cli.app import run
from mhc_export.generation.folder import Companions, contents_of
from testkit import tiny_hf

CACHED = LoadOptions(kv_cache=True)
TEMPLATE = (
    "{% for m in messages %}{{ 'w1' if m.role == 'user' else 'w2' }} {{ m.content }} {% endfor %}w2"
)
NEW = 5


@pytest.fixture(scope="module")
def model():
    return tiny_hf.decoder(depth=1, h=64, eos_token_id=96)


@pytest.fixture(scope="module")
def source(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "tiny"
    model.save_pretrained(folder)
    tiny_hf.save_tokenizer(folder, template=TEMPLATE)
    (folder / "words.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    return folder


@pytest.fixture(scope="module")
def report(source):
    return export(source, None, f"{source.parent}/chat/", CACHED, target="cpu")


@pytest.fixture
def chat(report, tmp_path):
    return shutil.copytree(report.path.parent, tmp_path / "chat")


def continued(model, text):
    ids = torch.tensor([[int(word[1:]) for word in text.split()]])
    new = model.generate(ids, max_new_tokens=NEW)[0, ids.shape[1] :]
    return " ".join(f"w{token}" for token in new)


def test_the_folder_gets_data_and_no_code(source, report):
    copied = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    copied |= {"config.json", "generation_config.json"}
    folder = report.path.parent
    assert {file.name for file in folder.iterdir()} == copied | {"tiny.onnx", "genai_config.json"}
    assert all((folder / name).read_bytes() == (source / name).read_bytes() for name in copied)


def test_the_command_streams_an_answer_and_its_speed(model, chat, capsys):
    assert run(["generate", str(chat), "w5 w7", "--max-new-tokens", str(NEW)]) == 0
    out, err = capsys.readouterr()
    assert out == continued(model, "w1 w5 w7 w2") + "\n"
    assert f"{NEW} tokens" in err and "a second" in err and "cut short" in err


def test_a_conversation_reads_each_token_once(model, chat, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("w5 w7\n\nw9\n"))
    assert run(["generate", str(chat), "--max-new-tokens", str(NEW), "--json"]) == 0
    first, second = json.loads(capsys.readouterr().out)
    assert second["text"] == continued(model, f"w1 w5 w7 w2 {first['text']} w1 w9 w2")
    assert (second["cached_tokens"], second["prompt_tokens"]) == (4 + NEW - 1, 4)


def test_a_template_may_rewrite_earlier_answers(model, chat):
    forgetful = TEMPLATE.replace("m.content", "m.content if m.role == 'user' else 'w3'")
    (chat / "chat_template.jinja").write_text(forgetful)
    _, second = generate(chat, ["w5 w7", "w9"], max_new_tokens=NEW)
    assert second.text == continued(model, "w1 w5 w7 w2 w3 w1 w9 w2")


def test_without_a_template_the_text_is_continued(model, chat):
    (chat / "chat_template.jinja").unlink()
    first, second = generate(chat, ["w5 w7", "w9"], max_new_tokens=NEW)
    assert second.text == continued(model, f"w5 w7 {first.text} w9")
    with pytest.raises(InputError, match="is empty"):
        generate(chat, "")


def test_the_settings_end_an_answer_and_a_seed_repeats_one(model, chat):
    last = int(continued(model, "w1 w5 w2").split()[1][1:])
    (chat / "generation_config.json").write_text(json.dumps({"eos_token_id": [95, last]}))
    (answer,) = generate(chat, "w5")
    assert answer.tokens[-1] == last and len(answer.tokens) <= 2 and not answer.cut_short
    draws = [generate(chat, "w5", temperature=9, seed=s, max_new_tokens=9) for s in (1, 1, 2)]
    assert draws[0][0].tokens == draws[1][0].tokens != draws[2][0].tokens


def test_the_class_needs_only_the_file(model, report, tmp_path):
    decoder = OnnxDecoder(shutil.copy(report.path, tmp_path))
    ids, _ = tiny_hf.tokens(1, 300)  # and its buffers grow
    turn = decoder.generate(ids[:, :20], max_new_tokens=1, return_dict_in_generate=True)
    got = decoder.generate(ids, max_new_tokens=NEW, cache=turn.cache)
    assert got.tolist() == model.generate(ids, max_new_tokens=NEW).tolist()
    with pytest.raises(InputError, match="cover the 304 tokens in the cache"):
        decoder(ids[:, :1], torch.ones(1, 1), turn.cache)
    with pytest.raises(InputError, match="holds no tokenizer"):
        generate(tmp_path, "w5")


def test_a_tokenizer_that_is_code_is_never_run(source, chat):
    shutil.copy(source / "words.py", chat)
    (chat / "config.json").unlink()
    settings = {"tokenizer_class": "Words", "auto_map": {"AutoTokenizer": ["words.Words", None]}}
    (chat / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="without running code"):
        generate(chat, "w5")
    assert not (source / "ran").exists()


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "generation_config.json", "chat_template.jinja"]
)
def test_a_damaged_file_is_bad_input(chat, name, capsys):
    (chat / name).write_text("{{")
    assert run(["generate", str(chat), "w5"]) == 2
    assert str(chat) in capsys.readouterr().err


def test_an_export_replaces_only_what_an_earlier_one_wrote(source, chat):
    contents = contents_of(source) | {"generation_config.json": b"{}"}
    with pytest.raises(KeyError), Companions(chat / "tiny.onnx", contents).published():
        raise KeyError
    assert (chat / "generation_config.json").read_bytes() != b"{}"
    with pytest.raises(InputError, match=r"generation_config\.json: would be replaced"):
        Companions(chat / "other.onnx", contents)
    with Companions(chat / "tiny.onnx", contents).published():
        pass
    assert (chat / "generation_config.json").read_bytes() == b"{}"
    assert not (chat / "genai_config.json").exists()  # it was ours, and is no longer wanted

    before = {file: file.read_bytes() for file in chat.iterdir()}
    with pytest.raises(InputError, match=r"generation_config\.json: would be replaced"):
        export(source, None, chat, CACHED)
    assert before == {file: file.read_bytes() for file in chat.iterdir()}


def test_the_models_own_folder_keeps_its_files(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "tiny")
    before = {file: file.stat().st_ino for file in folder.iterdir()}
    with Companions(folder / "tiny.onnx", contents_of(folder)).published():
        pass
    assert before == {file: file.stat().st_ino for file in folder.iterdir()}


def test_without_transformers_the_command_says_what_to_install(chat):
    code = """
import sys
class Absent:
    def find_spec(self, name, *rest):
        if name == "transformers":
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Absent())
from mhc_export.cli.app import main
main()
"""
    command = [sys.executable, "-c", code, "generate", str(chat), "w5"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 3 and "pip install 'mhc-export[transformers]'" in done.stderr
