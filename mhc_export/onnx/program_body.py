"""A gate program as standard ONNX ops, for the portable body of a generated op.

Tokens are the last axis of every value, so that each op is vectorised over them. That axis has
size 1 in a value that is the same for all tokens.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mhc_export.gates.program import Code, Program, Step
from mhc_export.onnx.builder import Builder

_FLOAT = ir.DataType.FLOAT
# Each trip of a Loop has a cost of its own, which shows at one token. So rounds share a trip.
_ROUNDS_A_TRIP = 4
_REDUCTIONS = {Code.SUM: "ReduceSum", Code.LARGEST: "ReduceMax"}


class _Value(NamedTuple):
    tensor: ir.Value
    shape: tuple[int, ...]  # without the tokens
    varies: bool  # from token to token


def program_gates(
    b: Builder, program: Program, streams: ir.Value, fn: ir.Value, base: ir.Value
) -> list[ir.Value]:
    """Compute pre, and post and C if the program has them, as [T, cells] from [T, M, H]."""
    writer = _Writer(b, program, streams, fn, base)
    results = filter(None, program.run(writer.apply, writer.repeat))
    return [b.Transpose(writer.by_token(writer.flat(result)).tensor) for result in results]


def softmax(b: Builder, logits: ir.Value, axis: int) -> ir.Value:
    """Write a softmax that keeps subnormals. ONNX Runtime's gives 0, which Sinkhorn divides by."""
    return b.Exp(b.LogSoftmax(logits, axis=axis))


def loop(
    b: Builder,
    rounds: ir.Value,
    first: Sequence[ir.Value],
    body: Callable[..., Sequence[ir.Value]],
) -> Sequence[ir.Value]:
    """Write a Loop over fp32 values, whose round is `body(builder, *carried)`.

    Unrolled, twenty rounds of Sinkhorn stall TensorRT's builder. It also unrolls a Loop that has
    no condition, so this has one. OpenVINO needs the body's condition to be the result of a node.
    """
    name = f"round{len(b.nodes)}_"
    inner = Builder(name)
    index = ir.val(f"{name}index", ir.DataType.INT64, [])
    going = ir.val(f"{name}going", ir.DataType.BOOL, [])
    carried = [ir.val(f"{name}carried{number}", _FLOAT) for number in range(len(first))]
    results = [inner.Identity(going)]
    results[0].dtype = ir.DataType.BOOL
    for result in body(inner, *carried):
        fresh = result.producer() in inner.nodes and result not in results
        results.append(result if fresh else inner.Identity(result))
        results[-1].dtype = _FLOAT
    graph = ir.Graph([index, going, *carried], results, nodes=inner.nodes, name=f"{name}body")
    always = b.Constant(value=ir.tensor(True))
    return b.node("Loop", [rounds, always, *first], len(first), body=graph)


class _Writer:
    """Writes the nodes of each step that `Program.run` visits."""

    def __init__(
        self, b: Builder, program: Program, streams: ir.Value, fn: ir.Value, base: ir.Value
    ) -> None:
        self.b = self.outside = b
        self.program, self.streams, self.fn, self.base = program, streams, fn, base
        self.tokens = b.Shape(streams, end=1)

    @cached_property
    def groups(self) -> ir.Value:
        """Return the streams as [T, groups, the rest], less their means in a centred program."""
        b, groups = self.outside, self.streams
        if self.program.groups == 1:
            groups = b.Unsqueeze(b.Flatten(groups, axis=1), b.ints(1))
        return b.Sub(groups, b.ReduceMean(groups, b.ints(2))) if self.program.centred else groups

    def apply(self, step: Step, args: list[_Value]) -> _Value:
        varies = step.code in (Code.PRODUCTS, Code.SQUARES) or any(a.varies for a in args)
        return _Value(self._tensor(step, args), step.shape, varies)

    def _tensor(self, step: Step, args: list[_Value]) -> ir.Value:
        b, code, tensors = self.b, step.code, [argument.tensor for argument in args]
        match code:
            case Code.PRODUCTS if self.program.diagonal:
                return self._diagonal_products()
            case Code.PRODUCTS:
                # ONNX Runtime packs `fn` once only as the second operand, and would swap a Gemm's.
                return b.Transpose(b.MatMul(b.Flatten(self.groups, axis=1), b.Transpose(self.fn)))
            case Code.SQUARES:
                squares = b.Mul(self.groups, self.groups)  # ReduceSumSquare takes twice as long
                return b.Transpose(b.ReduceSum(squares, b.ints(2), keepdims=0))
            case Code.VALUES:
                return b.Unsqueeze(self.base, b.ints(1))
            case Code.NUMBERS:
                numbers = np.array(step.data, np.float32).reshape(*step.shape, 1)
                return b.Constant(value=ir.tensor(numbers))
            case Code.TAKE:
                return self._take(step, args)
            case Code.SUM | Code.LARGEST:
                axes = [axis for axis, old in enumerate(args[0].shape) if old != step.shape[axis]]
                return getattr(b, _REDUCTIONS[code])(*tensors, b.ints(*axes))
            case Code.SOFTMAX:
                return softmax(b, tensors[0], step.data[0])
            case Code.LOG_SOFTMAX:
                return b.LogSoftmax(*tensors, axis=step.data[0])
            case Code.SIGMOID:
                # ONNX Runtime's Sigmoid is off by up to 1e-7, which is all of a small result.
                one = b.constant("value_float", 1.0)
                return b.Reciprocal(b.Add(b.Exp(b.Neg(*tensors)), one))
            case Code.LESS:
                return b.Cast(b.Less(*tensors), to=_FLOAT)
            case Code.WHERE:
                return b.Where(b.Cast(tensors[0], to=ir.DataType.BOOL), *tensors[1:])
        return getattr(b, code.name.title())(*tensors)

    def _diagonal_products(self) -> ir.Value:
        """Multiply each stream by its own part of `fn`, which runtimes cut out once."""
        b, m, rows = self.b, self.program.m, self.program.rows
        own = np.arange(rows).reshape(-1, m).T * m + np.arange(m)[:, None]
        parts = b.Reshape(self.fn, b.ints(rows * m, -1))
        weights = b.Gather(parts, b.Constant(value=ir.tensor(own)))  # [M, rows / M, H]
        streams = self.groups if self.program.centred else self.streams
        products = b.MatMul(weights, b.Unsqueeze(streams, b.ints(3)))
        return b.Reshape(b.Transpose(products, perm=[2, 1, 3, 0]), b.ints(rows, -1))

    def _take(self, step: Step, args: list[_Value]) -> ir.Value:
        b = self.b
        if len(args) == 1 and step.data == tuple(range(np.prod(args[0].shape, dtype=int))):
            return self._reshape(args[0], step.shape).tensor
        parts = [self.flat(argument) for argument in args]
        if any(part.varies for part in parts):
            parts = [self.by_token(part) for part in parts]
        cells = b.Concat(*(part.tensor for part in parts), axis=0) if parts[1:] else parts[0].tensor
        indexes = np.array(step.data, np.int64).reshape(step.shape)
        return b.Gather(cells, b.Constant(value=ir.tensor(indexes)))

    def repeat(
        self, rounds: int, first: list[_Value], body: Callable[..., list[_Value]]
    ) -> list[_Value]:
        def carried(tensors: Sequence[ir.Value]) -> list[_Value]:
            return [_Value(t, old.shape, True) for t, old in zip(tensors, first, strict=True)]

        def round_(b: Builder, *tensors: ir.Value) -> list[ir.Value]:
            self.b = b
            results = unrolled(_ROUNDS_A_TRIP, carried(tensors))
            self.b = self.outside
            return results

        def unrolled(count: int, values: list[_Value]) -> list[ir.Value]:
            for _ in range(count):
                values = body(*values)
            return [self.by_token(value).tensor for value in values]

        trips, rest = divmod(rounds, _ROUNDS_A_TRIP)
        start = unrolled(rest, first)
        if not trips:
            return carried(start)
        return carried(loop(self.b, self.b.constant("value_int", trips), start, round_))

    def flat(self, value: _Value) -> _Value:
        """Reshape a value to one axis of cells, before the tokens."""
        return self._reshape(value, (int(np.prod(value.shape)),))

    def by_token(self, value: _Value) -> _Value:
        """Give each token a copy of a value that they share."""
        if value.varies:
            return value
        return _Value(self.b.Expand(value.tensor, self.tokens), value.shape, True)

    def _reshape(self, value: _Value, shape: tuple[int, ...]) -> _Value:
        if value.shape == shape:
            return value
        return _Value(self.b.Reshape(value.tensor, self.b.ints(*shape, -1)), shape, value.varies)
