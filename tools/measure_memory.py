"""Exports a synthetic sharded DeepSeek V4 of real width, and reports memory and each phase's time.

    python -m tools.measure_memory FOLDER

The defaults give 12 GB in bf16, and need twice that in FOLDER. Everything is removed afterwards.
Private memory is the exporting process's RssAnon, sampled by another process. Linux only.
"""

import json
import os
import re
import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import typer

SHARD_BYTES = 1 << 30


def write_checkpoint(folder: Path, layers: int, experts: int, vocabulary: int) -> int:
    """Write the model a shard at a time, and return the bytes of its largest tensor."""
    import torch
    import transformers
    from safetensors.torch import save_file
    from transformers.core_model_loading import revert_weight_conversion

    kinds = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
    config = transformers.DeepseekV4Config(
        num_hidden_layers=layers,
        n_routed_experts=experts,
        vocab_size=vocabulary,
        layer_types=[kinds[layer % 3] for layer in range(layers)],
        mlp_layer_types=["hash_moe", *["moe"] * (layers - 1)],
        architectures=["DeepseekV4ForCausalLM"],
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.DeepseekV4ForCausalLM(config)
    torch.manual_seed(0)
    noise = torch.randn(1_000_003)

    def draw(name: str, like: torch.Tensor) -> torch.Tensor:
        if name.endswith("tid2eid"):
            return torch.rand(len(like), experts).argsort()[:, : like.shape[1]].contiguous()
        block = noise.roll(int(torch.randint(len(noise), ())))
        block = 1 + block / 4 if like.ndim == 1 else block / like.shape[-1] ** 0.5
        block = block if "hc_" in name else block.bfloat16()
        return block.repeat(like.numel() // len(block) + 1)[: like.numel()].view(like.shape)

    places, shard, largest = {}, {}, 0
    tensors = revert_weight_conversion(model, model.state_dict())
    for count, (name, like) in enumerate(tensors.items(), 1):
        shard[name] = draw(name, like)
        largest = max(largest, shard[name].nbytes)
        if count == len(tensors) or sum(t.nbytes for t in shard.values()) > SHARD_BYTES:
            file = f"part{len(places)}.safetensors"
            save_file(shard, folder / file)
            places |= dict.fromkeys(shard, file)
            shard.clear()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return largest


def exported(folder: Path, out: Path, only_mhc: bool) -> tuple[list[str], dict[str, float]]:
    """Export `folder`, and return the report's lines and the seconds of each phase."""
    from mhc_export.commands import export as exporting
    from mhc_export.onnx import storage
    from mhc_export.options import LoadOptions

    seconds: Counter[str] = Counter()

    def timed(phase: str, function):
        def call(*arguments, **keywords):
            start = time.perf_counter()
            result = function(*arguments, **keywords)
            seconds[phase] += time.perf_counter() - start
            return result

        return call

    phases = {
        "tracing and translating": (exporting, "trace", "capture", "fitted"),
        "writing": (storage, "_write"),
        "checking": (exporting, "real_inputs", "check_sites", "check_whole"),
    }
    with ExitStack() as stack:
        for phase, (module, *names) in phases.items():
            for name in names:
                stack.enter_context(patch.object(module, name, timed(phase, getattr(module, name))))
        report = timed("in all", exporting.export)(
            folder, None, out, LoadOptions(only_mhc=only_mhc)
        )
    return list(report.lines()), dict(seconds)


def watched(function, *arguments):
    """Call `function` in a new process, and return its result and the peak private bytes."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        status = Path(f"/proc/{pool.submit(os.getpid).result()}/status")
        call, peak = pool.submit(function, *arguments), 0
        while not call.done():
            found = re.search(r"RssAnon:\s*(\d+)", status.read_text())
            peak = max(peak, 1024 * int(found[1]) if found else 0)
            time.sleep(0.02)
        return call.result(), peak


def main(place: Path, layers: int = 3, experts: int = 62, vocabulary: int = 129280) -> None:
    """Write the checkpoint in PLACE, copy it, and export it whole and with --only-mhc."""
    with tempfile.TemporaryDirectory(dir=place) as scratch:
        source, copy = Path(scratch, "model"), Path(scratch, "copy")
        largest, _ = watched(write_checkpoint, source, layers, experts, vocabulary)
        total = sum(file.stat().st_size for file in source.iterdir())
        print(f"checkpoint {total / 1e9:.2f} GB, largest tensor {largest / 1e9:.2f} GB")
        os.sync()
        start = time.perf_counter()
        shutil.copytree(source, copy)
        print(f"copying the files: {time.perf_counter() - start:.1f} s", flush=True)
        shutil.rmtree(copy)
        for only_mhc in (False, True):
            out = Path(scratch, f"{'mhc' if only_mhc else 'whole'}.onnx")
            (lines, seconds), peak = watched(exported, source, out, only_mhc)
            phases = ", ".join(f"{phase} {spent:.1f} s" for phase, spent in seconds.items())
            print(*lines, sep="\n")
            print(f"{out.name}: {phases}; peak private memory {peak / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    typer.run(main)
