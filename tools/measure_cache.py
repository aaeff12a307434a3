"""Times one step of a researcher's GPT with `hyper-connections`, after a short and a long text.

    python -m tools.measure_cache [FOLDER]

The model has nanoGPT's small size, and random weights. An export in FOLDER is used again.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from mhc_export.generation.steps import Cache, Stepper

LENGTHS = (15, 500)
ROUNDS, STEPS = 8, 20


def write(path: Path, words: int, layers: int) -> None:
    """Export the model with a cache, for the CPU."""
    import torch

    from mhc_export import export
    from mhc_export.options import LoadOptions
    from testkit.gpts import Gpt

    torch.manual_seed(0)
    model = Gpt(words, width=384, heads=6, layers=layers, context=1024)
    export(model, None, path, LoadOptions(kv_cache=True), strict=True, target="cpu")


def step_times(path: Path, threads: int) -> dict[int, float]:
    """Return the median seconds of a step after each length. The lengths take turns."""
    stepper, token = Stepper(path, threads=threads), np.ones((1, 1), np.int64)
    caches = {length: Cache() for length in LENGTHS}
    for length, cache in caches.items():
        stepper.step(token.repeat(length, 1), None, cache)
    times: dict[int, list[float]] = {length: [] for length in LENGTHS}
    for length in LENGTHS * ROUNDS:
        for _ in range(STEPS):
            start = time.perf_counter()
            stepper.step(token, None, Cache(caches[length].tensors, length))
            times[length].append(time.perf_counter() - start)
    return {length: statistics.median(own) for length, own in times.items()}


def main() -> None:
    """Print both times, and their ratio."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--words", type=int, default=50304)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = (given.folder or Path(scratch)) / f"gpt_{given.layers}_{given.words}.onnx"
        if not path.exists():
            write(path, given.words, given.layers)
        times = step_times(path, given.threads)
    for length, seconds in times.items():
        print(f"A step after {length} tokens: {seconds * 1e3:.2f} ms")
    print(f"Ratio: {times[LENGTHS[1]] / times[LENGTHS[0]]:.2f}")


if __name__ == "__main__":
    main()
