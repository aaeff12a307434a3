"""Grows a pretrained language model to four streams, tunes it briefly, and saves it.

python examples/grow_pretrained.py distilbert/distilgpt2 --out grown
mhc-export grown --kv-cache --out grown.onnx

With --plain it leaves out the recipe that parts the streams, for comparison.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import mhc_export
from mhc_export import nn as mhc

STREAMS, BATCH, LENGTH, RATE = 4, 2, 64, 5e-5


def grow_and_tune(model: nn.Module, windows: Tensor, steps: int, plain: bool = False) -> None:
    """Grow `model` in place, and train it on `windows`, which holds rows of token ids."""
    depth = model.config.num_hidden_layers
    blocks = next(m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == depth)
    mhc.grow_mhc(blocks, STREAMS, model.config.hidden_size, spread=0.0 if plain else 0.9)
    optimizer = mhc.stream_optimizer(model, RATE, gate_lr=None if plain else 1e-2, fused=True)
    model.train()
    for _ in range(steps):
        tokens = windows[torch.randint(len(windows), (BATCH,))]
        with mhc.record_streams(model) as layers:
            loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        (loss + mhc.orthogonality_loss(layers)).backward()
        optimizer.step()
    model.eval()


@torch.no_grad()
def loss_on(model: nn.Module, tokens: Tensor) -> float:
    """The model's loss on these rows, in nats a token."""
    return model(tokens, labels=tokens).loss.item()


def main() -> None:
    """Grow, tune, save, open again, and diagnose."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a transformers folder or a hub id")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the grown model")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--plain", action="store_true")
    options = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    text = " ".join(" ".join(topics.values()).split())  # Python's language reference
    windows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, LENGTH, LENGTH)
    training, held_out = windows[:-8], windows[-8:]

    before = loss_on(model, held_out)
    grow_and_tune(model, training, options.steps, options.plain)
    model.save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)

    again = mhc.load_grown(options.out)
    print(f"Held-out loss: {before:.2f} before, {loss_on(again, held_out):.2f} grown and tuned.")
    report = mhc_export.diagnose(again, held_out[:2], ablations="model")
    print(report.verdict, *report.advice, sep="\n")


if __name__ == "__main__":
    main()
