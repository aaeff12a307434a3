"""Joins the experts' matrices into stacks for TensorRT, and reads no weights until the save."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mhc_export.onnx import volumes
from mhc_export.onnx.builder import Builder

_ALIGNED = 64  # matrix products are fastest at a multiple of this many columns


def stacked(b: Builder, matrices: Sequence[Any]) -> list[ir.Value]:
    """Stack the matrices as [experts, rows, columns], in bands of under 2³¹ elements each."""
    if not all(matrix.is_initializer() for matrix in matrices):  # the model computes its weights
        return [b.Concat(*(b.Unsqueeze(matrix, b.ints(0)) for matrix in matrices), axis=0)]
    rows, columns = matrices[0].shape
    most = max((volumes.LIMIT - 1) // (len(matrices) * rows), 1)
    if most > _ALIGNED:
        most -= most % _ALIGNED
    bands = []
    for index, start in enumerate(range(0, columns, most)):
        name = f"{matrices[0].name}.stack.{index}"
        stack = _Stack([m.const_value for m in matrices], start, min(start + most, columns), name)
        bands.append(ir.val(name, stack.dtype, stack.shape, const_value=stack))
        matrices[0].graph.register_initializer(bands[-1])
    return bands


class _Stack(ir.LazyTensor):
    """Some columns of each of several matrices. Writing it holds one matrix in memory."""

    def __init__(self, matrices: Sequence[Any], start: int, end: int, name: str) -> None:
        shape = ir.Shape([len(matrices), matrices[0].shape[0], end - start])
        super().__init__(self._whole, matrices[0].dtype, shape, name=name)
        self._matrices, self._columns = matrices, slice(start, end)

    def tofile(self, file: Any) -> None:
        for part in self._parts():
            file.write(part.tobytes())

    def _whole(self) -> ir.Tensor:
        return ir.Tensor(np.stack(list(self._parts())), self.dtype)

    def _parts(self) -> Iterator[np.ndarray]:
        for matrix in self._matrices:
            part = matrix.numpy()[:, self._columns].copy()
            if isinstance(matrix, ir.ExternalTensor):
                matrix.release()  # each holds an open file, of which a process may have few
            yield part
