"""Trains a small multi-stream language model three ways, and diagnoses each.

python examples/train_streams.py --out runs
python examples/train_streams.py --out runs --seeds 0 1 2
python examples/train_streams.py --out runs --mixing mhc --streams 2 3 4

runs/index.html then holds every run's heat map, and each run's own report adds its ablations.
"""

import argparse
import itertools
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import mhc_export
from mhc_export import nn as mhc
from mhc_export.cli.output import print_table
from mhc_export.diagnosis.report import DiagnoseReport

WAYS = ("plain", "identity", "orthogonal")
DEPTH, WIDTH, HEADS, LENGTH, BATCH, BYTES, RATE = 12, 32, 2, 32, 16, 256, 3e-3


class Attention(nn.Module):
    """Causal self-attention, with no residual connection of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.project, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(heads.transpose(1, 2).flatten(-2))


def sublayer(layer: int) -> nn.Module:
    """Attention and an MLP, in turns."""
    if layer % 2 == 0:
        return Attention()
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


class MhcLayer(nn.Module):
    """mHC around one sublayer."""

    def __init__(self, layer: int, streams: int) -> None:
        super().__init__()
        self.connection = mhc.HyperConnection(streams, WIDTH)
        self.norm, self.sublayer = nn.RMSNorm(WIDTH), sublayer(layer)

    def forward(self, streams: Tensor) -> Tensor:
        post, comb, x = self.connection(streams)
        return self.connection.mix(self.sublayer(self.norm(x)), streams, post, comb)


class Model(nn.Module):
    """A byte-level language model, with static mixing or mHC."""

    def __init__(self, mixing: str, streams: int, depth: int = DEPTH, shared: int = 0) -> None:
        super().__init__()
        self.streams = streams
        self.embed, self.position = nn.Embedding(BYTES, WIDTH), nn.Embedding(LENGTH, WIDTH)
        if mixing == "static":
            self.layers = mhc.static_layers(sublayer, depth, streams, WIDTH, shared)
            self.fuse = mhc.GatedFusion(streams, WIDTH)
        else:
            self.layers = nn.Sequential(*(MhcLayer(layer, streams) for layer in range(depth)))
            self.fuse = mhc.HyperHead(streams, WIDTH)
        self.norm, self.out = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, BYTES)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.position(torch.arange(tokens.shape[1]))
        return self.out(self.norm(self.fuse(self.layers(mhc.expand_streams(x, self.streams)))))


def next_byte_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    """The cross entropy of predicting each byte from those before it."""
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def read_text(path: Path | None) -> tuple[Tensor, Tensor]:
    """Training windows, and 64 held-out ones. The default text is Python's language reference."""
    text = path.read_bytes() if path else " ".join(" ".join(topics.values()).split()).encode()
    if len(text) < 1000 * LENGTH:
        raise SystemExit(f"{path}: needs at least {1000 * LENGTH} bytes of text.")
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    split = len(tokens) * 9 // 10
    held_out = tokens[split:].unfold(0, LENGTH, LENGTH)
    return tokens[:split].unfold(0, LENGTH, 1), held_out[:: len(held_out) // 64][:64].long()


def train(model: Model, way: str, text: tuple[Tensor, Tensor], steps: int, seed: int, log: Path):
    """Train in one of the three ways, while a monitor writes `log`."""
    windows, held_out = text
    if way == "plain":
        optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    else:
        mhc.init_near_identity(model)
        optimizer = mhc.stream_optimizer(model, RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, 0.55 + 0.45 * math.cos(math.pi * step / steps))
    )
    monitor = mhc.Monitor(model, held_out[:BATCH], log, every=max(steps // 20, 1))
    monitor.step(0)
    order = torch.Generator().manual_seed(seed)
    for step in range(1, steps + 1):
        tokens = windows[torch.randint(len(windows), (BATCH,), generator=order)].long()
        with mhc.record_streams(model) as layers:
            loss = next_byte_loss(model(tokens), tokens)
        extra = mhc.orthogonality_loss(layers) if way == "orthogonal" else 0
        optimizer.zero_grad()
        (loss + extra).backward()
        optimizer.step()
        schedule.step()
        monitor.step(step, loss=loss)


def diagnosed(model: Model, held_out: Tensor, log: Path) -> DiagnoseReport:
    """Diagnose a trained model, and write its report beside its log."""
    return mhc_export.diagnose(
        [model, log],
        held_out,
        metric=lambda outputs, inputs: next_byte_loss(outputs[0], inputs[0]),
        batch_size=len(held_out),
        html=log.with_suffix(".html"),
    )


def summary(reports: list[DiagnoseReport]) -> list[str]:
    """Over the seeds: the mean and the range of each figure."""

    def spread(values: list[float]) -> str:
        return f"{statistics.mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"

    def ablated(report: DiagnoseReport, action: str) -> float:
        return min(a.metric for a in report.ablations if a.action == action and a.site is None)

    return [
        spread([report.sites[-1].cosine for report in reports]),
        f"{sum(report.collapsed for report in reports)} of {len(reports)}",
        spread([report.metric for report in reports]),
        *(spread([ablated(r, action) for r in reports]) for action in ("average", "keep")),
    ]


def main(arguments: list[str] | None = None) -> None:
    """Run every combination that is asked for, and print a table of them."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, required=True, help="a folder for logs and reports")
    parser.add_argument("--mixing", choices=("static", "mhc"), default="static")
    parser.add_argument("--streams", type=int, nargs="+", choices=range(2, 17), default=[4])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--depth", type=int, default=DEPTH)
    parser.add_argument("--shared", type=int, default=0, help="first layers that share their F")
    parser.add_argument("--text", type=Path, help="train on this file's bytes")
    options = parser.parse_args(arguments)

    torch.set_num_threads(1)  # the model is too small to gain from more
    text, logs, rows = read_text(options.text), [], []
    for streams, way in itertools.product(options.streams, options.ways):
        reports = []
        for seed in options.seeds:
            logs.append(options.out / f"{options.mixing}-m{streams}-{way}-seed{seed}.jsonl")
            torch.manual_seed(seed)
            model = Model(options.mixing, streams, options.depth, options.shared)
            train(model, way, text, options.steps, seed, logs[-1])
            reports.append(diagnosed(model, text[1], logs[-1]))
            print(f"{logs[-1].stem}: {reports[-1].verdict}", flush=True)
        rows.append([streams, way, *summary(reports)])
    mhc_export.diagnose(logs, html=options.out / "index.html")
    losses = ["held-out loss", "streams averaged", "best stream kept"]
    print_table(["M", "way", "final cosine", "collapsed", *losses], rows)


if __name__ == "__main__":
    main()
