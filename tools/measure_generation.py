"""Times a DeepSeek V4's prompts and decode steps: transformers beside our file with its kernels.

    python -m tools.measure_generation FOLDER

The model, its file and its kernels are made in FOLDER (2.4 GB) if they are not there yet. Both
sides run in fp32 in one process, in turns, and compute the last position's logits only. Each of
transformers' figures is that of its fastest implementation of the experts.
"""

import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
import typer

from mhc_export import LoadOptions, export, kernels
from testkit.raw_generation import empty_cache
from testkit.tiny_hf import deepseek_v4

# DeepSeek V4 Flash at a quarter of its widths, with its own window, rates and top-k.
SIZES = {
    "vocab_size": 32000,
    "n_routed_experts": 32,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 512,
    "num_attention_heads": 16,
    "head_dim": 128,
    "partial_rotary_factor": 0.125,
    "q_lora_rank": 256,
    "o_lora_rank": 256,
    "index_n_heads": 16,
    "index_head_dim": 64,
    "index_topk": 512,
    "sliding_window": 128,
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128},
}
EXPERTS = "eager,grouped_mm"  # transformers' third way, batched_mm, copies the weights
STEPS = 16  # the steps that are decoded after each prompt


def prepare(folder: Path) -> None:
    """Make whatever is missing of the model, its file and its kernels."""
    if not (folder / "model").exists():
        deepseek_v4(4, h=1024, **SIZES).save_pretrained(folder / "model")
    if not (folder / "model.onnx").exists():
        options = LoadOptions(kv_cache=True, last_logits=True)
        export(folder / "model", None, folder / "model.onnx", options)
    if not (folder / "kernels").exists():
        kernels(folder / "model.onnx", out=folder / "kernels")


def in_transformers(model, experts):
    """Return a function that starts a sequence, and returns the function that feeds it tokens."""

    def start():
        model.set_experts_implementation(experts)
        cache = transformers.DynamicCache(config=model.config)

        @torch.inference_mode()
        def feed(tokens):
            given = {"cache": cache, "use_cache": True, "logits_to_keep": 1}
            return model(torch.from_numpy(tokens), **given).logits.numpy()

        return feed

    return start


def in_onnx_runtime(session):
    """Return a function like that of `in_transformers`, for our file."""

    def start():
        state = empty_cache(session, 1) | {"attention_mask": np.ones((1, 0), np.int64)}
        past = [name for name in state if name.startswith("past")]
        names = ["logits", *(name.replace("past_key_values", "present") for name in past)]

        def feed(tokens):
            state["attention_mask"] = np.hstack([state["attention_mask"], np.ones_like(tokens)])
            logits, *present = session.run(names, state | {"input_ids": tokens})
            state.update(zip(past, present, strict=True))
            return logits

        return feed

    return start


def timed(start, tokens):
    """Return the seconds of the prompt and of the median step, and the prompt's logits."""
    time.sleep(0.05)  # until the other side's threads have stopped spinning
    feed, seconds, results = start(), [], []
    for part in (tokens[:, :-STEPS], *np.split(tokens[:, -STEPS:], STEPS, 1)):
        before = time.perf_counter()
        results.append(feed(np.ascontiguousarray(part)))
        seconds.append(time.perf_counter() - before)
    return seconds[0], statistics.median(seconds[1:]), results[0]


def main(
    folder: Path,
    lengths: str = "32,128,512,2048",
    experts: str = EXPERTS,
    threads: int = 2,
    rounds: int = 3,
) -> None:
    """Print the best of `rounds` for each length of prompt."""
    prepare(folder)
    torch.set_num_threads(threads)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.register_custom_ops_library(str(folder / "kernels" / "libmhc_ort.so"))
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    sides = [in_onnx_runtime(session), *(in_transformers(model, e) for e in experts.split(","))]
    columns = "transformers | Ours | Ratio"
    print(f"| Tokens | Prompt: {columns} | Step: {columns} | Logits differ by |")
    for length in map(int, lengths.split(",")):
        tokens = np.random.default_rng(length).integers(
            SIZES["vocab_size"], size=(1, length + STEPS)
        )
        runs = [[timed(side, tokens) for side in sides] for _ in range(rounds)]
        ours, theirs = [run[0] for run in runs], [other for run in runs for other in run[1:]]
        cells = []
        for column in (0, 1):
            slow, fast = (min(run[column] for run in side) for side in (theirs, ours))
            cells += [f"{slow * 1e3:.1f} ms", f"{fast * 1e3:.1f} ms", f"{slow / fast:.2f}×"]
        difference = np.abs(theirs[0][2] - ours[0][2]).max()
        print(f"| {length} | {' | '.join(cells)} | {difference:.1e} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
