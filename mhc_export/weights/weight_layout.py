"""Lays out a model's weights in its file, and writes them without copies in memory.

PyTorch keeps a linear layer's matrix as [outputs, inputs]. Quantisers, and runtimes that repack
weights, only see a matrix that `MatMul` reads directly, so it is stored the other way round.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from torch import Tensor

from mhc_export.checkpoint.deferred import Deferred, pieces
from mhc_export.onnx.builder import Builder

TRANSPOSED = ".T"  # ends the name of a matrix that is stored transposed
# Marks a small tensor that no state dict holds, such as a table of rotary frequencies. Equal ones
# are stored once.
NAMELESS = "mhc_export.nameless"
LARGEST_NAMELESS = 4096  # elements

_BLOCK = 1 << 18  # elements that are transposed at a time, which then stay in the cache
_LEAST_COLUMNS = 64  # of a block, so that whole cache lines are read


def origin(name: str) -> tuple[str, bool]:
    """Return the model's name for the stored weight `name`, and whether it is transposed."""
    return name.removesuffix(TRANSPOSED), name.endswith(TRANSPOSED)


class Weight(TorchTensor):
    """A weight that is written straight from its memory, in pieces if it was merged from many."""

    def tofile(self, file: BinaryIO) -> None:
        """Write the elements in row-major order."""
        for piece in pieces(self.raw):
            TorchTensor(piece).tofile(file)


class Piecewise(ir.LazyTensor):
    """A weight that is rearranged as it is written, so that only one piece is ever in memory."""

    def __init__(
        self,
        made: Callable[[], Iterator[Tensor]],
        dtype: torch.dtype,
        shape: Sequence[int],
        name: str,
    ) -> None:
        """`made` gives tensors whose elements, in order, are the weight's."""
        super().__init__(self._whole, from_torch_dtype(dtype), ir.Shape(shape), name=name)
        self._made = made

    def tofile(self, file: Any) -> None:
        """Write the elements in row-major order."""
        for piece in self._made():
            TorchTensor(piece.detach()).tofile(file)

    def _whole(self) -> TorchTensor:
        elements = torch.cat([piece.detach().flatten() for piece in self._made()])
        return TorchTensor(elements.view(self.shape.numpy()))


def transposed(matrix: Tensor, name: str) -> Piecewise:
    """Return the transpose of a matrix, as a weight that is written a few rows at a time."""
    return Piecewise(partial(_transposed_rows, matrix), matrix.dtype, matrix.shape[::-1], name)


def _transposed_rows(matrix: Tensor) -> Iterator[Tensor]:
    bands: Any = matrix.parts if isinstance(matrix, Deferred) else [matrix.detach()]
    if not all(isinstance(b, Tensor) and b.shape[1:] == matrix.shape[1:] for b in bands):
        bands = [matrix.contiguous()]
    step = max(_BLOCK // len(matrix), _LEAST_COLUMNS)
    for columns in zip(*(band.split(step, 1) for band in bands), strict=True):
        # torch transposes quickly only what is contiguous.
        yield torch.cat([band.to(matrix.dtype) for band in columns]).T.contiguous()


def expose_matrices(model: ir.Model) -> None:
    """Make `MatMul` read each linear layer's matrix directly.

    A matrix is stored once. If an embedding shares it, that looks up columns; if anything else
    reads it, it stays as it is.
    """
    graph = model.graph
    for index, weight in enumerate(list(graph.initializers.values())):
        stored = weight.const_value
        if not isinstance(stored, Weight) or len(stored.shape) != 2 or not stored.size:
            continue
        for number, node in enumerate(weight.consumers()):
            if is_linear(node, weight):
                _as_matmul(Builder(f"linear{index}_{number}_"), node)
        lookups = [node for node in weight.consumers() if _looks_up_rows(node, weight)]
        readers = [node for node in weight.consumers() if node not in lookups]
        if readers and all(map(_transposes, readers)) and not weight.is_graph_output():
            turned = transposed(stored.raw, f"{weight.name}{TRANSPOSED}")
            value = ir.val(turned.name, turned.dtype, turned.shape, const_value=turned)
            graph.register_initializer(value)
            for node in readers:
                node.outputs[0].replace_all_uses_with(value)
                node.graph.remove(node, safe=True)  # type: ignore[union-attr]
            for number, node in enumerate(lookups):
                _by_columns(Builder(f"lookup{index}_{number}_"), node, value)
            del graph.initializers[weight.name]  # type: ignore[arg-type]


def is_linear(node: ir.Node, weight: ir.Value) -> bool:
    """Return whether `node` is a `Gemm` that only multiplies by `weight`, and may add a bias."""
    scaled = any(node.attributes.get_float(name, 1) != 1 for name in ("alpha", "beta"))
    plain = node.op_type == "Gemm" and not scaled and not node.attributes.get_int("transA")
    return plain and node.inputs[1] is weight


def _as_matmul(b: Builder, gemm: ir.Node) -> None:
    """Rewrite a `Gemm` as `MatMul` and `Add`, since the 4-bit quantiser passes over `Gemm`.

    Runtimes fuse the two nodes again.
    """
    x, matrix, *bias = gemm.inputs
    if gemm.attributes.get_int("transB"):
        matrix = b.Transpose(matrix, perm=[1, 0])
    result = b.MatMul(x, matrix)
    _replace(gemm, b, b.Add(result, *bias) if any(bias) else result, matrix=gemm.inputs[1])


def _looks_up_rows(node: Any, weight: ir.Value) -> bool:
    gathers = node.op_type == "Gather" and not node.attributes.get_int("axis")
    return gathers and node.inputs[0] is weight and node.inputs[1].shape is not None


def _by_columns(b: Builder, gather: Any, turned: ir.Value) -> None:
    """Make an embedding look up columns of `turned`, the transpose of its table."""
    index = gather.inputs[1]
    columns = b.Gather(turned, index, axis=1)
    _replace(gather, b, b.Transpose(columns, perm=[*range(1, len(index.shape) + 1), 0]), turned)


def _replace(old: Any, b: Builder, result: ir.Value, matrix: Any) -> None:
    """Put the nodes of `b`, which all give the type of `matrix`, in the place of `old`."""
    for node in b.nodes:
        node.outputs[0].type = matrix.type
        node.meta.update(old.meta)
    b.replace(old, result)


def _transposes(node: ir.Node) -> bool:
    if node.op_type != "Transpose" or node.outputs[0].is_graph_output():
        return False
    return tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0)
