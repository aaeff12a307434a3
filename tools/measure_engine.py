"""Builds a synthetic DeepSeek V4 with TensorRT-RTX, and reports each engine's time and memory.

    python -m tools.measure_engine FOLDER                  # one narrow layer in bf16
    python -m tools.measure_engine FOLDER --form real      # one FP8 and FP4 layer of real width
    python -m tools.measure_engine FOLDER --form packed --layers 43 --stages 4 --kv-cache

A real layer of 256 experts needs 12 GB in FOLDER. Everything is removed afterwards.
"""

import logging
import re
import tempfile
import time
from collections.abc import Sequence
from enum import StrEnum
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
import typer

import mhc_export
from mhc_export.onnx import storage
from mhc_export.progress import log
from mhc_export.serving.stages import cut, shape_options, with_derived
from mhc_export.tensorrt.profile import EngineAxes
from testkit import tiny_hf
from tools.measure_packed import write_checkpoint

VOCABULARY = 16000


class Form(StrEnum):
    """The width of the layers, and how their weights are stored."""

    BF16 = "bf16"  # H = 64
    PACKED = "packed"  # H = 64, in FP8 and FP4
    REAL = "real"  # DeepSeek V4 Flash's width, in FP8 and FP4


def write_model(folder: Path, form: Form, layers: int, experts: int) -> None:
    """Write a checkpoint in which each token takes six experts."""
    if form is Form.BF16:
        sizes = {"n_routed_experts": experts, "num_experts_per_tok": 6}
        tiny_hf.deepseek_v4(layers, h=64, dtype=torch.bfloat16, **sizes).save_pretrained(folder)
    else:
        write_checkpoint(folder, layers, experts, VOCABULARY, narrow=form is Form.PACKED)


def built(file: Path, out: Path, shapes: Sequence[str]) -> str:
    """Build one engine into `out`, and describe its times, its size and its planned memory."""
    log.addHandler(heard := BufferingHandler(1 << 20))
    wall, cpu = time.monotonic(), time.process_time()
    engine = mhc_export.engine(file, out, shapes=shapes, portable=True, archs=["sm_89"]).path
    wall, cpu = time.monotonic() - wall, time.process_time() - cpu
    log.removeHandler(heard)
    said = "\n".join(record.getMessage() for record in heard.buffer)
    (planned,) = re.findall(r"Total Activation Memory: (\d+)", said)
    weights = storage.weight_bytes(storage.load(file))
    return (
        f"built in {wall:.1f} s, {cpu:.1f} s of CPU time; weights {weights / 1e6:.1f} MB, "
        f"engine {engine.stat().st_size / 1e6:.1f} MB, activations {int(planned) / 1e6:.0f} MB"
    )


def main(
    place: Path,
    form: Form = Form.BF16,
    layers: int = 1,
    experts: int = 256,
    stages: int = 1,
    kv_cache: bool = False,
) -> None:
    """Export with no check, cut the file as `package` does, and build at the default sizes."""
    with tempfile.TemporaryDirectory(dir=place) as scratch:
        folder, file = Path(scratch, "model"), Path(scratch, "model.onnx")
        write_model(folder, form, layers, experts)
        start = time.process_time()
        mhc_export.export(
            folder, None, file, mhc_export.LoadOptions(kv_cache=kv_cache), check=False
        )
        print(f"exported in {time.process_time() - start:.1f} s of CPU time", flush=True)

        log.setLevel(logging.DEBUG)
        start, whole = time.process_time(), storage.load(file)
        parts = cut(whole, stages) if stages > 1 else [whole]
        spans = with_derived(EngineAxes(whole).choose({}), parts)
        for number, part in enumerate(parts, 1):
            with storage.variant(part, file) as own:
                print(
                    f"stage {number}: {built(own, Path(scratch), shape_options(part, spans))}",
                    flush=True,
                )
        print(f"cut and built in {time.process_time() - start:.1f} s of CPU time")


if __name__ == "__main__":
    typer.run(main)
