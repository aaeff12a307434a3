"""Runs PyTorch's own samples of each operator through our translation, at several dynamic sizes.

    python -m tools.check_operators RESULTS.jsonl [--seconds N] [--samples N] [--again] [OP...]

Results are appended as they come, and a later run goes on where the last one stopped. `--again`
repeats the operators that had a fault, and naming operators repeats those. The exit status is 1
if any has a fault. PyTorch's samples need the package `expecttest`.
"""

import argparse
import collections
import itertools
import json
import logging
import random
import signal
import time
import warnings
from pathlib import Path

import onnx
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from mhc_export.errors import InputError
from mhc_export.failures import first_line
from mhc_export.progress import log
from mhc_export.trace.loaded import shape_at
from testkit.translating import SizeRefused, Translated, assert_same

# An operator's outcome is the last of these that any of its samples has.
OUTCOMES = ("no sample", "refused", "no kernel", "right", "FAILS", "WRONG", "CRASH")
FAULTS = OUTCOMES[4:]
GROWTHS = (1, 2, 7, -1)  # added to every dynamic axis in turn
LARGEST = 20_000  # elements of an input
CANDIDATES = 200  # samples that the choice is made from
PATIENCE = 20  # seconds for one sample
# Their results are whatever the memory held.
UNDEFINED = {"empty", "empty_like", "empty_permuted", "empty_strided", "resize_", "resize_as_"}
UNDEFINED |= {"new_empty", "new_empty_strided"}
# The order of equal elements is not defined, and integer samples have many.
ORDERING = {"argsort", "sort", "topk"}


class Sample:
    """One call of an operator. Its tensors become inputs, and axes of one length share a name."""

    def __init__(self, info, given):
        self.info = info
        self.leaves, self.tree = pytree.tree_flatten(((given.input, *given.args), given.kwargs))
        self.tensors = [leaf.detach() for leaf in self.leaves if torch.is_tensor(leaf)]
        self.tensors = self.tensors or [torch.ones(1)]  # a file needs an input
        self.axes = [tuple(f"n{n}" if n > 1 else n for n in t.shape) for t in self.tensors]

    def __call__(self, *tensors):
        fresh = iter(tensors)
        leaves = [next(fresh) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.tree)
        return [x for x in pytree.tree_leaves(self.info.op(*args, **kwargs)) if torch.is_tensor(x)]

    def __str__(self):
        shown = [f"{x.dtype}{list(x.shape)}"[6:] if torch.is_tensor(x) else x for x in self.leaves]
        return str(pytree.tree_unflatten(shown, self.tree))

    def usable(self):
        """Tell whether the sample's inputs are dense, real, and neither empty nor large."""
        return all(
            t.layout is torch.strided and not t.is_complex() and 0 < t.numel() <= LARGEST
            for t in self.tensors
        )

    def features(self):
        """Return what tells this call from the operator's others: its settings and ranks."""
        paths = pytree.tree_flatten_with_path(pytree.tree_unflatten(self.leaves, self.tree))[0]
        return {(str(path), _kind(leaf)) for path, leaf in paths}

    def resized(self, growth):
        """Return inputs of other sizes that repeat the sample's values, scaled to break ties."""
        sizes = {a: max(2, int(a[1:]) + growth) for x in self.axes for a in x if isinstance(a, str)}
        tensors = []
        for tensor, axes in zip(self.tensors, self.axes, strict=True):
            offsets = tensor.ndim == 1 and torch.equal(tensor, tensor.long().sort().values)
            for axis, size in enumerate(shape_at(axes, sizes)):
                tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
            tensor = tensor.sort().values if offsets else tensor  # those must stay in order
            noisy = tensor.is_floating_point() and tensor.ndim
            tensors.append(tensor * (1 - torch.rand_like(tensor) / 8) if noisy else tensor)
        return tensors

    def expected(self, tensors):
        """Return PyTorch's outputs, or None if it rejects the inputs."""
        try:
            return self(*(tensor.clone() for tensor in tensors))
        except Exception:
            return None


def _kind(leaf):
    if torch.is_tensor(leaf):
        return leaf.dtype, min(leaf.ndim, 2)
    if type(leaf) in (int, float):
        return type(leaf), (leaf > 0) - (leaf < 0), abs(leaf) == 1, leaf % 1 == 0
    return str(leaf)


def chosen_samples(info, count):
    """Yield up to `count` samples in fp32 that differ most in their settings, and one in int64."""
    supported = info.supported_dtypes("cpu")
    dtypes = [d for d in (torch.float32, torch.int64) if d in supported] or [torch.bool]
    dtypes = dtypes[:1] if info.name in ORDERING else dtypes
    for dtype, wanted in zip(dtypes, (count, 1), strict=False):
        given = info.sample_inputs("cpu", dtype) if dtype in supported else ()
        samples = [Sample(info, sample) for sample in itertools.islice(given, CANDIDATES)]
        left = {sample: sample.features() for sample in samples if sample.usable()}
        order, seen = random.Random(0).sample(list(left), len(left)), set()
        for _ in range(wanted):
            best = max(order, key=lambda s: (len(left[s] - seen), s.tensors[0].ndim), default=None)
            if best is None or left[best] <= seen:
                break
            seen |= left[best]
            yield best


def judge(sample):
    """Return a sample's outcome, a note on it, and the number of sizes that were compared."""
    outputs = sample.expected(sample.tensors)
    if not outputs or any(output.dtype is torch.bfloat16 for output in outputs):  # numpy has none
        return "no sample", "", 0
    try:
        translated = Translated(sample, sample.tensors, sample.axes)
    except InputError as error:
        return "refused", first_line(error), 0
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return "refused", first_line(error), 0  # as export does, with the name of the node
    compared = 0
    for growth in (0, *GROWTHS):
        tensors = sample.resized(growth) if growth else sample.tensors
        if (expected := sample.expected(tensors)) is None:
            continue
        try:
            got = translated(*tensors)
        except SizeRefused:
            continue
        except Exception as error:
            outcome = "no kernel" if "NOT_IMPLEMENTED" in str(error) else "FAILS"
            return outcome, f"at {growth:+}: {first_line(error)}", compared
        try:
            assert_same(got, expected)
        except AssertionError as error:
            return "WRONG", f"at {growth:+}: {' '.join(str(error).split())[:200]}", compared
        compared += 1
    return ("right", "", compared) if compared else ("FAILS", "refuses its own sizes", 0)


def check(info, count):
    """Judge the chosen samples of one operator, and return their results."""
    torch.manual_seed(0)
    results = []
    for sample in () if info.name in UNDEFINED else chosen_samples(info, count):
        signal.alarm(PATIENCE)
        try:
            outcome, note, sizes = judge(sample)
        except Exception as error:
            outcome, note, sizes = "CRASH", f"{type(error).__name__}: {first_line(error)}", 0
        signal.alarm(0)
        results.append({"outcome": outcome, "note": note, "sizes": sizes, "call": str(sample)})
    return results


def outcome_of(results):
    """Return an operator's outcome: the worst among its samples."""
    return max((result["outcome"] for result in results), key=OUTCOMES.index, default=OUTCOMES[0])


def report(done, total):
    """Print each fault and the totals, and say whether there was a fault."""
    samples = [(name, result) for name, results in done.items() for result in results]
    faults = [(name, result) for name, result in samples if result["outcome"] in FAULTS]
    for name, result in faults:
        print(f"{result['outcome']} {name} {result['call']}: {result['note']}")
    counts = collections.Counter(map(outcome_of, done.values()))
    print(f"{len(done)} of {total} operators:", *(f"{counts[o]} {o};" for o in OUTCOMES))
    print(f"{len(samples)} samples, {sum(result['sizes'] for _, result in samples)} comparisons")
    return bool(faults)


def main():
    """Check the operators that are left, for as long as asked."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("operators", nargs="*")
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("--samples", type=int, default=3, help="of each operator, in fp32")
    parser.add_argument("--again", action="store_true")
    arguments = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    log.setLevel(logging.ERROR)
    signal.signal(signal.SIGALRM, _give_up)

    lines = arguments.results.read_text().splitlines() if arguments.results.exists() else []
    done = dict(map(json.loads, lines))
    end = time.monotonic() + arguments.seconds
    with arguments.results.open("a", buffering=1) as file:
        for info in op_db:
            name = info.full_name
            faulty = name in done and outcome_of(done[name]) in FAULTS
            left = name not in done and not arguments.operators
            due = left or name in arguments.operators or (arguments.again and faulty)
            if due and time.monotonic() < end:
                # This line stands if the process dies, so that the next run gets past it.
                died = [{"outcome": "CRASH", "note": "the process died", "sizes": 0, "call": ""}]
                print(json.dumps([name, died]), file=file)
                done[name] = check(info, arguments.samples)
                print(json.dumps([name, done[name]]), file=file)
    raise SystemExit(report(done, len({info.full_name for info in op_db})))


def _give_up(*_):
    raise TimeoutError(f"no result after {PATIENCE} s")


if __name__ == "__main__":
    main()
