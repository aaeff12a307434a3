"""Finds a file's linear layers, experts and embedding, and writes each with 4-bit weights."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass, RemoveUnusedNodesPass

from mhc_export.errors import InputError
from mhc_export.onnx.builder import RUNTIME_DOMAIN, Builder
from mhc_export.onnx.linear_ops import EXPERTS, LINEAR, LINEAR_DOMAIN, Storage
from mhc_export.progress import step
from mhc_export.quantising.rounding import BLOCK, FP4, INT4, Levels, rounded
from mhc_export.targets import cpu_bodies

_PLAIN = [storage for storage in Storage if not storage.is_packed]
_LINEARS, _STACKS = ({f"{storage}{kind}" for storage in _PLAIN} for kind in (LINEAR, EXPERTS))
_PRODUCTS = {"MatMul", "Gemm", "MatMulNBits", "GroupQueryAttention"}
_ACTIVATIONS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_LEAST_OUTPUTS = 32  # a narrower layer gives gates or scores, and saves next to nothing
_INT8_PRODUCTS = 4  # the accuracy level at which MatMulNBits rounds its input too, for speed


class Rounded(NamedTuple):
    """What was rounded."""

    matrices: int
    error: float  # the root mean square of the errors, as a share of that of the weights


def quantise(model: ir.Model) -> Rounded:
    """Rewrite `model`. Routers keep their weights, since rounding them changes choices."""
    weights = _Weights(model.graph)
    rewrites = [(node, write) for node in model.graph if (write := _way_to_write(node))]
    with step("Rounding weights", len(rewrites)) as advance:
        for index, (node, write) in enumerate(rewrites):
            b = Builder(f"int4_{node.name or index}_")
            b.replace(node, write(b, node, weights))
            advance(1)
    RemoveUnusedNodesPass()(model)
    cpu_bodies.add_bodies(model)
    RemoveUnusedFunctionsPass()(model)
    model.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
    return Rounded(weights.count, (weights.error / (weights.energy or 1)) ** 0.5)


def _way_to_write(node: Any) -> Any:
    """Return the function that writes `node` with 4-bit weights, or None to leave it."""
    kind = node.op_type
    if node.domain == LINEAR_DOMAIN and kind in _STACKS:
        return _experts if _dimensions(node.inputs[1], 3)[-1] % BLOCK == 0 else None
    if (node.domain == LINEAR_DOMAIN and kind in _LINEARS) or (kind, node.domain) == ("MatMul", ""):
        outputs, inputs = _dimensions(node.inputs[1], 2)[:: 1 if node.domain else -1]
        usual = node.domain or node.inputs[1].dtype in _ACTIVATIONS
        large = outputs >= _LEAST_OUTPUTS and inputs >= BLOCK
        return _linear if usual and large and not _decides_choice(node) else None
    if kind == "Gather" and _is_tokens(node.inputs[1]):
        across = node.attributes.get_int("axis", 0)
        width = _dimensions(node.inputs[0], 2)[1 - across % 2]
        return _lookup if width % BLOCK == 0 else None
    return None


def _dimensions(weight: ir.Value, rank: int) -> tuple[int, ...]:
    """Return the shape of a stored float tensor of this rank. For other values, return ones."""
    tensor: Any = weight.const_value if weight.is_initializer() else None
    fits = tensor is not None and tensor.dtype.is_floating_point() and len(tensor.shape) == rank
    return tensor.shape.numpy() if fits and tensor.size else (1,) * rank


def _is_tokens(value: Any) -> bool:
    """Return whether `value` is an input of the file, perhaps behind its guards."""
    while (node := value.producer()) and node.op_type == "Reshape":
        value = node.inputs[0]
    return value.is_graph_input() and value.shape is not None


def _decides_choice(product: ir.Node) -> bool:
    """Return whether a TopK reads the result before any other product does, as in a router."""
    seen, waiting = set(), list(product.successors())
    while waiting:
        if (node := waiting.pop()).op_type == "TopK":
            return True
        if not (node in seen or node.domain or node.op_type in (*_PRODUCTS, "Shape")):
            seen.add(node)
            waiting += node.successors()
    return False


class _Weights:
    """Rounds each matrix once, so that an embedding and a layer that are tied stay so."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph, self.count, self.error, self.energy = graph, 0, 0.0, 0.0
        self.int4 = cache(self._int4)

    def _int4(self, weight: Any, transposed: bool, dtype: ir.DataType) -> list[ir.Value]:
        matrix = weight.const_value.numpy()
        ((codes, scales),) = self._rounded(weight, [matrix.T if transposed else matrix], INT4)
        return self._stored(weight, codes, scales.astype(dtype.numpy()))

    def fp4(self, stack: Any) -> list[ir.Value]:
        parts = zip(*self._rounded(stack, stack.const_value.numpy(), FP4), strict=True)
        codes, scales = map(np.stack, parts)
        return self._stored(stack, codes.reshape(*codes.shape[:2], -1), scales)

    def _rounded(self, weight: ir.Value, matrices: Any, grid: Levels) -> Iterator[tuple[Any, Any]]:
        for matrix in matrices:
            if not np.isfinite(matrix).all():
                raise InputError(
                    f"its weight {weight.name} is not finite, so it has no 4-bit form."
                )
            codes, scales, error, energy = rounded(matrix, grid)
            self.count += 1
            self.error, self.energy = self.error + error, self.energy + energy
            yield codes, scales

    def _stored(self, weight: ir.Value, *arrays: np.ndarray) -> list[ir.Value]:
        values = []
        for part, array in zip(("codes", "scales"), arrays, strict=True):
            tensor = ir.tensor(array, name=f"{weight.name}.{self.count}.{part}")
            values.append(ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor))
            self._graph.register_initializer(values[-1])
        return values


def _linear(b: Builder, node: Any, weights: _Weights) -> ir.Value:
    x, weight = node.inputs
    transposed = not node.domain
    outputs, inputs = weight.const_value.shape.numpy()[:: -1 if transposed else 1]
    stored = weights.int4(weight, transposed, weight.dtype if transposed else ir.DataType.FLOAT)
    settings = {"bits": 4, "block_size": BLOCK, "accuracy_level": _INT8_PRODUCTS}
    settings |= {"K": inputs, "N": outputs}
    return b.node("MatMulNBits", [x, *stored], 1, RUNTIME_DOMAIN, **settings)[0]


def _experts(b: Builder, node: Any, weights: _Weights) -> ir.Value:
    """Write experts in FP4, which our library multiplies. It is about as exact as int4."""
    x, stack, owners = node.inputs
    return b.node(f"{Storage.FP4}{EXPERTS}", [x, *weights.fp4(stack), owners], 1, LINEAR_DOMAIN)[0]


def _lookup(b: Builder, gather: Any, weights: _Weights) -> ir.Value:
    """Write an embedding that unpacks its chosen rows in standard ops, which refuse a bad token."""
    table, ids = gather.inputs
    transposed = bool(gather.attributes.get_int("axis", 0) % 2)
    widened = all(node.op_type == "Cast" for node in gather.outputs[0].consumers())
    dtype = table.dtype if table.dtype in _ACTIVATIONS and not widened else ir.DataType.FLOAT
    codes, scales = (b.Gather(part, ids) for part in weights.int4(table, transposed, dtype))
    every = np.arange(256)
    pairs = ir.tensor((np.stack([every % 16, every // 16], 1) - 8).astype(dtype.numpy()))
    numbers = b.Gather(b.Constant(value=pairs), b.Cast(codes, to=ir.DataType.INT32))
    rank, width = len(ids.shape), table.const_value.shape[not transposed]
    rows = b.Reshape(
        b.Mul(numbers, b.Unsqueeze(scales, b.ints(-2, -1))), b.ints(*[0] * rank, width)
    )
    if widened:
        gather.outputs[0].dtype = dtype
    elif dtype is not table.dtype:
        rows = b.Cast(rows, to=table.dtype)
    return b.Transpose(rows, perm=[rank, *range(rank)]) if transposed else rows
