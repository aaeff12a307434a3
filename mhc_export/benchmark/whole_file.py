"""Times a whole exported model, with and without our kernels."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from mhc_export.errors import InputError
from mhc_export.onnx import ranges, storage
from mhc_export.runtimes import Backend, Runner, open_runner


def open_portable(path: Path, backend: Backend, threads: int) -> Runner:
    """The file's function bodies, on the same device and runtime as `backend`."""
    if backend is Backend.CPU:
        return open_runner(path, Backend.PORTABLE, threads=threads)
    with storage.variant(InlinePass()(storage.load(path)).model, path) as inlined:
        return open_runner(inlined, backend, threads=threads)


class Inputs:
    """Made-up inputs for a file: seeded normal floats, and ones for ids and masks."""

    def __init__(self, path: Path, fixed: Mapping[str, int]) -> None:
        model = storage.load(path)
        self._path, self._ranges, self._fixed = path, ranges.read(model), fixed
        self._values = [value for value in model.graph.inputs if not value.is_initializer()]
        self._axes = list(dict.fromkeys(a for value in self._values for a in _named_axes(value)))
        if unknown := [axis for axis in fixed if axis not in self._axes]:
            known = ", ".join(self._axes) or "none"
            raise InputError(f"{path}: has no axis {unknown[0]!r}. Its dynamic axes: {known}.")
        first = _named_axes(self._values[0]) if self._values else []
        # In [batch, sequence, ...] and in [tokens, ...] alike, it is the last dynamic one.
        self.token_axis = next((axis for axis in reversed(first) if axis not in fixed), None)

    def sizes(self, tokens: int) -> dict[str, int]:
        """Axes that nothing sets are as short as the file allows."""
        sizes = {axis: max(1, self._range(axis).lower) for axis in self._axes} | dict(self._fixed)
        return sizes | ({self.token_axis: tokens} if self.token_axis else {})

    def refusal(self, sizes: Mapping[str, int]) -> str | None:
        for axis, size in sizes.items():
            if not self._range(axis).holds(size):
                return f"{self._path}: takes {axis} = {self._range(axis)}, not {size}."
        return None

    def feeds(self, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
        generator, feeds = np.random.default_rng(0), {}
        for value in self._values:
            if value.shape is None or value.dtype is None or value.shape.has_unknown_dim():
                raise InputError(f"{self._path}: gives no shape for its input {value.name!r}.")
            shape = [d if isinstance(d, int) else sizes[str(d)] for d in value.shape]
            floats = value.dtype.is_floating_point()
            array = generator.standard_normal(shape, np.float32) if floats else np.ones(shape)
            feeds[str(value.name)] = array.astype(value.dtype.numpy())
        return feeds

    def _range(self, axis: str) -> ranges.Range:
        return self._ranges.get(axis, ranges.Range(1))


def _named_axes(value: ir.Value) -> list[str]:
    return [str(dim) for dim in value.shape or () if not isinstance(dim, int)]
