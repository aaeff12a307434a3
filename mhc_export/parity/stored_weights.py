"""Compares every weight that a file stores with the model's, a block at a time.

Random inputs never reach most rows of an embedding, nor every expert. The model is translated
again, so the comparison holds however a weight is split, packed or transposed in a file.
"""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from mhc_export.capture.result import Captured
from mhc_export.failures import listed
from mhc_export.parity.distance import worst_error
from mhc_export.parity.oracle import FP32_TOLERANCE
from mhc_export.progress import step
from mhc_export.tensors import to_torch
from mhc_export.weights.weight_layout import Weight

ROUNDING = 2**-8  # the most that rounding to 16 bits moves a weight by
_BLOCK = 1 << 20  # elements
_FOLDED = re.compile(r"\.folded_\d+")  # in the name of a result that translator/folding.py stores


@dataclass(frozen=True)
class WeightCheck:
    """The comparison of a file's weights with the model's."""

    equal: int  # how many stored tensors equal the model's
    differing: tuple[str, ...]  # the names of those that fail the check
    rounded: tuple[str, ...]  # these differ by no more than the user's tolerance
    absent: tuple[str, ...]  # weights of the model that the file holds in no form that compares
    recomputed: tuple[str, ...] = ()  # results of steps on weights, which round differently here

    def lines(self) -> Iterator[str]:
        """Yield the count of equal weights, and a line for each kind of difference."""
        yield f"Stored weights: {self.equal} equal the model's."
        if self.differing:
            yield f"  {self.failure}"
        if self.rounded:
            yield f"  Rounded, within the tolerance: {_listed(self.rounded)}."
        if self.recomputed:
            yield f"  Computed at export, and equal but for rounding: {_listed(self.recomputed)}."
        if self.absent:
            yield f"  Not compared, as quantised or fused in the file: {_listed(self.absent)}."

    @property
    def failure(self) -> str | None:
        """The sentence that names the differing weights, or None if there are none."""
        if not self.differing:
            return None
        return f"These weights are not the model's: {_listed(self.differing)}."


def check_weights(
    file: ir.Model, fresh: ir.Model, captured: Captured, tolerance: float | None = None
) -> WeightCheck:
    """Compare the weights of `file` with those of `fresh`, a new translation of `captured`.

    They may differ by `tolerance`, if that is given.
    """
    state = {**captured.program.constants, **captured.program.state_dict}
    wanted = {name: t for name, t in _initializers(fresh).items() if _source(name, state)}
    stored = _initializers(file)
    # An older file may store a weight whole where a new one splits or transposes it.
    plain = {
        name: Weight(torch.view_as_real(t) if t.is_complex() else t, name)
        for name, t in state.items()
        if name in stored and name not in wanted and isinstance(t, torch.Tensor)
    }
    known = {n: t for n, t in (plain | wanted).items() if n in stored and _alike(stored[n], t)}
    missing = {n: t for n, t in wanted.items() if n not in known and _source(n, state) not in known}
    limit, errors = max(tolerance or 0, ROUNDING), {}
    with step("Comparing weights", sum(t.nbytes for t in known.values())) as advance:
        for name, tensor in known.items():
            errors[name] = _error(stored[name].numpy(), tensor, max(limit, _slack(name, tensor)))
            advance(tensor.nbytes)

    # Other tools rename weights. A tensor of a missing weight's shape must hold that weight.
    unknown = [t for name, t in stored.items() if name not in known]
    for name, tensor in missing.items():
        arrays = (view for t in unknown if _alike(t, tensor) for view in _views(t, tensor))
        found = [_error(array, tensor, limit) for array in arrays] + [math.inf] * (name in stored)
        if found and (min(found) <= limit or tolerance is None):
            errors[name] = min(found)
    recomputed = [name for name in known if 0 < errors[name] <= _slack(name, known[name])]
    errors = {name: error for name, error in errors.items() if name not in recomputed}
    allowed = tolerance or 0
    return WeightCheck(
        equal=sum(error == 0 for error in errors.values()),
        differing=tuple(
            f"{name} (rounded)" if error <= ROUNDING else name
            for name, error in errors.items()
            if error > allowed
        ),
        rounded=tuple(name for name, error in errors.items() if 0 < error <= allowed),
        absent=tuple(name for name in missing if name not in errors),
        recomputed=tuple(recomputed),
    )


def _slack(name: str, tensor: ir.TensorProtocol) -> float:
    """Return the error that rounding may leave in a right tensor. It is 0 for a copied weight.

    The result of a step such as a matrix inverse depends on the CPU and on its number of threads.
    """
    if not (_FOLDED.search(name) and tensor.dtype.is_floating_point()):
        return 0
    return max(FP32_TOLERANCE, torch.finfo(to_torch_dtype(tensor.dtype)).eps)


def _initializers(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return {str(v.name): v.const_value for v in values if v.const_value is not None}


def _source(name: str, state: Collection[str]) -> str:
    """Return the name of the weight that a stored tensor is made from, or "" for a constant."""
    while name and name not in state:
        name = name.rpartition(".")[0]
    return name


def _alike(stored: ir.TensorProtocol, wanted: ir.TensorProtocol) -> bool:
    """Return whether `stored` could hold `wanted`, perhaps in another shape or float dtype."""
    floats = stored.dtype.is_floating_point() and wanted.dtype.is_floating_point()
    return stored.size == wanted.size and (floats or stored.dtype == wanted.dtype)


def _views(stored: ir.TensorProtocol, wanted: ir.TensorProtocol) -> list[np.ndarray]:
    """Return `stored` and its transpose, where they have the shape of `wanted`."""
    array = stored.numpy()
    views = [array, array.T] if array.ndim == 2 else [array]
    return [view for view in views if view.shape == wanted.shape.numpy()]


def _error(stored: np.ndarray, wanted: Any, limit: float) -> float:
    """Return the worst error of `stored`, or infinity once it passes `limit`."""
    sink = _Comparer(stored.reshape(-1), wanted.dtype.numpy(), limit)
    try:
        wanted.tofile(sink)
    except _Differs:
        return math.inf
    return sink.error if sink.done == stored.size else math.inf


class _Differs(Exception):
    """Stops a comparison once its error has passed the limit."""


class _Comparer:
    """Takes the place of the file that a weight is written to, and compares what it is given."""

    def __init__(self, stored: np.ndarray, dtype: np.dtype, limit: float) -> None:
        self.stored, self.dtype, self.limit = stored, dtype, limit
        self.done, self.error = 0, 0.0

    def write(self, data: Any) -> int:
        given = np.frombuffer(data, self.dtype)
        for start in range(0, len(given), _BLOCK):
            wanted = given[start : start + _BLOCK]
            found = self.stored[self.done : self.done + len(wanted)]
            self.done += len(wanted)
            if not np.array_equal(found.view(np.uint8), wanted.view(np.uint8)):
                self.error = max(self.error, worst_error(to_torch(found), to_torch(wanted)))
            if self.error > self.limit:
                raise _Differs
        return given.nbytes


def _listed(names: Collection[str]) -> str:
    """List names for a message, with the mHC projections first, as their precision matters most."""
    return listed(sorted(names, key=lambda name: not name.partition(" ")[0].endswith("fn")))
