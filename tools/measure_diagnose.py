"""What the statistics cost against a plain forward pass: python -m tools.measure_diagnose [NAME]"""

import sys
import time

import torch

from examples.small_model import plain_model
from examples.train_streams import Model
from mhc_export.diagnosis.signals import Signals, padding_mask
from mhc_export.diagnosis.subject import Subject
from mhc_export.options import LoadOptions
from testkit import tiny_hf

SMALL, LARGE = (2, 16), (8, 256)
CASES = {
    "static": (lambda: Model("static", 4), [SMALL, (64, 32)]),
    "plain": (plain_model, [SMALL, LARGE]),
    "plain-wide": (lambda: plain_model(h=1024), [SMALL, LARGE]),
    **{name: (build, [SMALL, LARGE]) for name, build in tiny_hf.FAMILIES.items()},
}


def least_seconds(*functions):
    """CPU time, in turns, so that a busy machine slows each alike."""
    times = [[] for _ in functions]
    while len(times[0]) < 4 or sum(times[0]) < 0.15:
        for function, taken in zip(functions, times, strict=True):
            start = time.process_time()
            function()
            taken.append(time.process_time() - start)
    return [min(taken) for taken in times]


def compare(model, subject, batch, run):
    signals = Signals()
    signals.mask = padding_mask(dict(zip(subject.loaded.input_names, batch, strict=True)))
    with torch.no_grad():
        return least_seconds(lambda: model(*batch), lambda: run(batch, signals))


def main(names):
    torch.set_num_threads(1)
    print(f"{'model':12} {'tokens':>6} {'forward ms':>10} {'measuring ms':>12} {'ratio':>5}")
    for name in names or CASES:
        build, sizes = CASES[name]
        model, batches = build().eval(), [torch.randint(50, size) for size in sizes]
        if name in tiny_hf.FAMILIES:
            batches = [tiny_hf.tokens(*size, padding="left") for size in sizes]
        subject = Subject(model, None, batches, LoadOptions())
        for batch, run in subject.batches(rows=1):
            plain, measuring = (1e3 * t for t in compare(model, subject, batch, run))
            tokens = batch[0].numel()
            print(f"{name:12} {tokens:6} {plain:10.2f} {measuring:12.2f} {measuring / plain:5.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
