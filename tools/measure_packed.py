"""Exports, verifies and runs a synthetic FP8 and FP4 DeepSeek V4, beside llama.cpp if given.

    python -m tools.measure_packed FOLDER
    python -m tools.measure_packed FOLDER --llama-cpp SOURCE --llama-bench PROGRAM
    python -m tools.measure_packed FOLDER --narrow --layers 43 --experts 256

The defaults need 4 GB in FOLDER. What is already there is used again, so give each size a folder of
its own, and remove it afterwards. Linux only.
"""

import re
import time
from itertools import islice
from pathlib import Path

import typer

from tools import llama_peer
from tools.measure_memory import watched

THREADS, STEPS, CONTEXT = 2, 16, 16
NARROW = {
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "num_attention_heads": 4,
    "head_dim": 32,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "index_n_heads": 8,
    "index_head_dim": 32,
}


def write_checkpoint(
    folder: Path, layers: int, experts: int, vocabulary: int, narrow: bool
) -> None:
    """Write a DeepSeek V4 Flash that has its released sizes, apart from those given here."""
    import transformers

    from testkit.packed_hf import write_packed

    kinds = ["compressed_sparse_attention", "heavily_compressed_attention"]
    config = transformers.DeepseekV4Config(
        num_hidden_layers=layers,
        n_routed_experts=experts,
        vocab_size=vocabulary,
        layer_types=[kinds[layer % 2] for layer in range(layers)],
        mlp_layer_types=["hash_moe", *["moe"] * (layers - 1)],
        **NARROW if narrow else {},
    )
    write_packed(
        folder, transformers.DeepseekV4ForCausalLM, config, block=(32, 32) if narrow else (128, 128)
    )


def run(*arguments: str) -> tuple[int, float]:
    """Run one command, and return its exit status and its seconds of CPU time."""
    from mhc_export.cli.app import run as command

    return command(list(arguments)), time.process_time()


def runs_of(length: int) -> int:
    """Return how often a prompt of `length` tokens is timed."""
    return max(min(256 // length, 5), 1)


def timed(file: Path, lengths: list[int]) -> tuple[float, int, list[float]]:
    """Return the seconds to open, the peak bytes in steps, and seconds of a step and prompts."""
    import numpy as np
    import onnxruntime

    from testkit.raw_generation import generate

    options, library = onnxruntime.SessionOptions(), file.with_name(f"{file.name}.so")
    options.intra_op_num_threads, start = THREADS, time.perf_counter()
    if library.exists():
        options.register_custom_ops_library(str(library))
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    opening, random = time.perf_counter() - start, np.random.default_rng(0)

    def once(length: int, steps: int) -> float:
        prompt = random.integers(session.get_outputs()[0].shape[-1], size=(1, length))
        tokens = generate(session, prompt, np.ones_like(prompt))
        if steps:
            next(tokens)
        start = time.perf_counter()
        count = len(list(islice(tokens, steps or 1)))
        return (time.perf_counter() - start) / count

    step = min(once(CONTEXT, STEPS) for _ in range(runs_of(CONTEXT)))
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    prompts = [min(once(length, 0) for _ in range(runs_of(length))) for length in lengths]
    return opening, 1024 * int(peak), [step, *prompts]


def main(
    place: Path,
    layers: int = 2,
    experts: int = 12,
    vocabulary: int = 16000,
    narrow: bool = False,
    target: str = "cpu",
    lengths: str = "8,128,512",
    verify: bool = False,
    llama_cpp: Path | None = None,
    llama_bench: Path | None = None,
) -> None:
    """Print each command's time and memory, then those of the file. `--target ""` gives none."""
    source, out = place / "checkpoint", place / (target or "standard") / "model.onnx"
    if not source.exists():
        watched(write_checkpoint, source, layers, experts, vocabulary, narrow)
    fitted = ["--target", target] if target else ["--dtype", "fp32"]
    export = ["export", source, "--out", out, "--kv-cache", "--last-logits", *fitted]
    for name, *arguments in [export] * (not out.exists()) + [["verify", source, out]] * verify:
        start = time.perf_counter()
        (status, seconds), peak = watched(run, name, *map(str, arguments))
        print(
            f"{name}: exit status {status}, {time.perf_counter() - start:.0f} s "
            f"({seconds:.0f} s of CPU time), peak private memory {peak / 1e9:.2f} GB",
            flush=True,
        )
    given, written = (sum(f.stat().st_size for f in d.iterdir()) for d in (source, out.parent))
    print(f"checkpoint {given / 1e9:.3f} GB, file {written / given:.3f} times that")

    prompts = [int(length) for length in lengths.split(",") if length]
    (opening, peak, times), _ = watched(timed, out, prompts)
    print(
        f"opening {opening:.2f} s; peak memory in steps {peak / 1e9:.2f} GB, mapped files included"
    )
    gguf = place / "peer.gguf"
    if llama_cpp and not gguf.exists():
        watched(llama_peer.write_gguf, llama_cpp, source, gguf)
    cases = [(CONTEXT, STEPS), *((length, 0) for length in prompts)]
    for (length, steps), ours in zip(cases, times, strict=True):
        line = f"{'a step' if steps else f'a prompt of {length}'}: {1000 * ours:.1f} ms"
        if llama_bench:
            peer = llama_peer.seconds(llama_bench, gguf, THREADS, length, steps, runs_of(length))
            line += f"; llama.cpp {1000 * peer:.1f} ms, {peer / ours:.2f} times ours"
        print(line, flush=True)


if __name__ == "__main__":
    typer.run(main)
