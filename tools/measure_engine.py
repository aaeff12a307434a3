"""Builds a synthetic DeepSeek V4 with TensorRT-RTX, and reports the engine's time and memory.

    python -m tools.measure_engine FOLDER            # narrow bf16 layers
    python -m tools.measure_engine FOLDER --real     # FP8 and FP4 layers of real width

A real layer of 256 experts needs 12 GB in FOLDER. Everything is removed afterwards.
"""

import logging
import re
import tempfile
import time
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
import typer

import mhc_export
from mhc_export.onnx import storage
from mhc_export.progress import log
from testkit import tiny_hf
from tools.measure_packed import write_checkpoint


def main(place: Path, real: bool = False, layers: int = 1, experts: int = 256) -> None:
    """Print the build's time, the sizes of the weights and the engine, and the planned memory."""
    with tempfile.TemporaryDirectory(dir=place) as scratch:
        folder, file = Path(scratch, "model"), Path(scratch, "model.onnx")
        if real:
            write_checkpoint(folder, layers, experts, 16000)
        else:
            sizes = {"n_routed_experts": experts, "num_experts_per_tok": 6}
            tiny_hf.deepseek_v4(layers, h=64, dtype=torch.bfloat16, **sizes).save_pretrained(folder)
        mhc_export.export(folder, None, file, check=False)
        log.addHandler(heard := BufferingHandler(1 << 20))
        log.setLevel(logging.DEBUG)
        start = time.monotonic()
        engine = mhc_export.engine(file, scratch, portable=True, archs=["sm_89"]).path
        seconds = time.monotonic() - start
        said = "\n".join(record.getMessage() for record in heard.buffer)
        (planned,) = re.findall(r"Total Activation Memory: (\d+)", said)
        weights = storage.weight_bytes(storage.load(file))
        print(
            f"built in {seconds:.1f} s; weights {weights / 1e6:.1f} MB, "
            f"engine {engine.stat().st_size / 1e6:.1f} MB, activations {int(planned) / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    typer.run(main)
