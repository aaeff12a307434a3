"""Times a whole exported model, with and without our kernels."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from onnx_ir.passes.common import InlinePass

from mhc_export.errors import InputError
from mhc_export.onnx import storage
from mhc_export.onnx.axes import InputAxes
from mhc_export.runtimes import Backend, Runner, open_runner


def open_portable(path: Path, backend: Backend, threads: int) -> Runner:
    """Open a file with no kernel library, on the device and runtime of `backend`."""
    if backend is Backend.CPU:
        return open_runner(path, Backend.PORTABLE, threads=threads)
    with storage.variant(InlinePass()(storage.load(path)).model, path) as inlined:
        return open_runner(inlined, backend, threads=threads)


class Inputs:
    """Made-up inputs for a file: seeded normal floats, and ones for ids and masks."""

    def __init__(self, path: Path, fixed: Mapping[str, int]) -> None:
        model = storage.load(path)
        try:
            self._axes = axes = InputAxes(model)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        self._path, self._fixed = path, fixed
        if unknown := [axis for axis in fixed if axis not in axes.names]:
            known = ", ".join(axes.names) or "none"
            raise InputError(f"{path}: has no axis {unknown[0]!r}. Its dynamic axes: {known}.")
        first = next(map(axes.of, axes.shapes), [])
        # In [batch, sequence, ...] and in [tokens, ...] alike, tokens are the last dynamic axis.
        self.token_axis = next((axis for axis in reversed(first) if axis not in fixed), None)

    def sizes(self, tokens: int) -> dict[str, int]:
        """Return the size of each axis. Those that nothing sets are as short as allowed."""
        sizes = {
            axis: max(1, self._axes.contract.range_of(axis).lower) for axis in self._axes.names
        }
        return sizes | dict(self._fixed) | ({self.token_axis: tokens} if self.token_axis else {})

    def refusal(self, sizes: Mapping[str, int]) -> str | None:
        """Say why the file does not take these sizes. Return None if it takes them."""
        needed = self._axes.contract.refusal(sizes)
        asked = " ".join(f"{axis}={size}" for axis, size in sizes.items())
        return needed and f"{self._path}: takes {needed}, not {asked}."

    def feeds(self, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
        """Make an array for each input."""
        generator, feeds = np.random.default_rng(0), {}
        for name, shape in self._axes.shapes_at(sizes).items():
            dtype = self._axes.dtypes[name]
            floats = dtype.is_floating_point()
            array = generator.standard_normal(shape, np.float32) if floats else np.ones(shape)
            feeds[name] = array.astype(dtype.numpy())
        return feeds
