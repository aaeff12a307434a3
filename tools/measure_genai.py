"""Times SmolLM2-135M in onnxruntime-genai: its own builder's files beside ours, plain and grown.

    python -m tools.measure_genai FOLDER [--only int4] [--quality]

It needs `pip install --no-deps onnxruntime-genai`. Whatever is missing in FOLDER (2.3 GB) is made
first. All files run in one process, in turns. `--quality` prints how far each is from the model.
"""

import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime_genai as genai
import torch
import transformers
import typer
from huggingface_hub import snapshot_download

from mhc_export import LoadOptions, OnnxDecoder, export, quantize
from mhc_export.nn import grow_mhc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = (
    *(f"{maker}_{kind}" for kind in ("fp32", "int4") for maker in ("builder", "plain", "grown")),
    *("plain_bf16", "grown_bf16"),
)
LENGTHS, STEPS = (15, 1000), 12
WINDOWS, WINDOW = 8, 256  # --quality reads so many pieces of text, of so many tokens


def made(folder: Path, name: str) -> Path:
    """Make one of `FILES`, the download "plain" or a checkpoint from that, unless it is there."""
    if not (folder / name).exists():
        draft = folder / f"{name}.draft"  # so that a step that fails is done again
        shutil.rmtree(draft, ignore_errors=True)
        make(folder, name, draft)
        draft.rename(folder / name)
    return folder / name


def make(folder: Path, name: str, path: Path) -> None:
    """Write the folder that `name` stands for at `path`."""
    maker, _, kind = name.partition("_")
    if name == "plain":
        snapshot_download(
            MODEL, local_dir=path, allow_patterns=["*.json", "*.txt", "*.safetensors"]
        )
    elif maker == "checkpoint":
        dtype = torch.float32 if "fp32" in name else torch.bfloat16
        model = transformers.AutoModelForCausalLM.from_pretrained(
            made(folder, "plain"), dtype=dtype
        )
        if dtype is torch.float32:  # export would store the bf16 numbers in 16 bits again
            for weight in model.parameters():
                weight.data *= 1 + 2**-16
        if "grown" in name:
            grow_mhc(model.model.layers, 4, model.config.hidden_size)
        model.save_pretrained(shutil.copytree(folder / "plain", path))
    elif maker == "builder":
        options = ["-i", made(folder, "plain"), "-o", path, "-p", kind, "-e", "cpu", "-c", folder]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        subprocess.run([*builder, *options], check=True, stdout=sys.stderr)
    elif kind == "int4":
        quantize(made(folder, f"{maker}_bf16"), f"{path}/")
    else:
        checkpoint, options = made(folder, f"checkpoint_{name}"), LoadOptions(kv_cache=True)
        report = export(checkpoint, None, f"{path}/", options, target="cpu")
        print(name, *report.whole.lines(), sep="\n", file=sys.stderr)
        shutil.rmtree(checkpoint)


def opened(path: Path, threads: int) -> genai.Model:
    """Open the folder as it is, but for the number of threads."""
    config = genai.Config(str(path))
    session = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": session}}))
    return genai.Model(config)


def started(model: genai.Model, tokens: np.ndarray) -> genai.Generator:
    """Return a generator that has read `tokens`, and never ends early."""
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=2048, min_length=2048, do_sample=False)
    generator = genai.Generator(model, settings)
    generator.append_tokens(tokens)
    return generator


def step_times(generator: genai.Generator, length: int) -> list[float]:
    """Time each of a few steps after the first `length` tokens, and then undo them."""
    time.sleep(0.05)  # until the threads of the file before have stopped spinning
    marks = []
    for _ in range(STEPS + 2):  # the first has its logits already
        generator.generate_next_token()
        marks.append(time.perf_counter())
    generator.rewind_to(length)
    return list(np.diff(marks[1:]))


def own_rate(decoder: OnnxDecoder, tokens: np.ndarray, rounds: int) -> float:
    """Measure tokens a second under transformers' `generate`, as `mhc-export generate` runs."""
    marks = []

    def mark(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        marks.append(time.perf_counter())
        return scores

    ids = torch.from_numpy(tokens)[None].long()
    for _ in range(rounds):  # the median leaves out the few gaps that hold a prompt
        decoder.generate(ids, logits_processor=[mark], max_new_tokens=STEPS + 1, eos_token_id=None)
    return 1 / statistics.median(np.diff(marks))


def print_speeds(paths: list[Path], text: np.ndarray, threads: int, rounds: int) -> None:
    """Print the speed of each file's median step. The files take turns in each round."""
    models, columns = [opened(path, threads) for path in paths], []
    for length in LENGTHS:
        generators, prompts = [], []
        for model in models:
            before = time.perf_counter()
            generators.append(started(model, text[:length]))
            prompts.append(f"{time.perf_counter() - before:.2f} s")
        runs = [[step_times(g, length) for g in generators] for _ in range(rounds)]
        columns.append([f"{1 / np.median(times):.1f}" for times in zip(*runs, strict=True)])
    print(
        "| File | MiB | Tokens/s after 15 | After 1,000 | Prompt of 1,000 | `generate`, after 15 |"
    )
    for path, *cells in zip(paths, *columns, prompts, strict=True):
        size = sum(file.stat().st_size for file in path.glob("*.onnx*")) / 2**20
        own = ""
        if not path.name.startswith("builder"):
            own = f"{own_rate(OnnxDecoder(path, threads=threads), text[:15], rounds):.1f}"
        print(f"| {path.name} | {size:.0f} | {' | '.join(cells)} | {own} |", flush=True)


@torch.no_grad()
def print_quality(paths: list[Path], text: np.ndarray, threads: int, checkpoint: Path) -> None:
    """Print how far each file's predictions are from those of the checkpoint in fp32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    windows = text[: len(text) // WINDOWS * WINDOWS].reshape(WINDOWS, -1)[:, :WINDOW].copy()
    ids = torch.from_numpy(windows).long()
    exact = model(ids).logits.log_softmax(-1)
    print("| File | Perplexity | KL divergence | Same first choice |")
    for path in (checkpoint, *paths):
        got = exact
        if path is not checkpoint:
            file = opened(path, threads)
            rows = [started(file, window).get_output("logits") for window in windows]
            got = torch.from_numpy(np.concatenate(rows)).log_softmax(-1)
        perplexity = got[:, :-1].gather(-1, ids[:, 1:, None]).mean().neg().exp()
        divergence = (exact.exp() * (exact - got)).sum(-1).mean()
        same = (got.argmax(-1) == exact.argmax(-1)).float().mean()
        print(f"| {path.name} | {perplexity:.2f} | {divergence:.3f} | {same:.1%} |", flush=True)


def main(
    folder: Path, only: str = "", quality: bool = False, threads: int = 2, rounds: int = 12
) -> None:
    """Measure the files whose names match `only`. With 0 rounds they are only made."""
    paths = [made(folder, name) for name in FILES if re.search(only, name)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint := made(folder, "plain"))
    words = " ".join(" ".join(topics.values()).split())  # Python's language reference
    text = np.array(tokenizer(words, verbose=False).input_ids, np.int32)
    torch.set_num_threads(threads if quality else 1)
    if quality:
        print_quality([p for p in paths if "grown" not in p.name], text, threads, checkpoint)
    elif rounds:
        print_speeds(paths, text, threads, rounds)


if __name__ == "__main__":
    typer.run(main)
