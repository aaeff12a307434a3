"""The portable body of each op: standard ONNX ops that follow `mhc_export.reference`.

A body is generic in dtype and the leading axes, which it flattens into one token axis T. It
computes in fp32, since ONNX Runtime's CPU provider has no bf16 arithmetic. For a few tokens its
time goes by its number of nodes, so shapes come from constants where they can: runtimes fold those.
"""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from mhc_export.onnx.builder import OPSET, Builder
from mhc_export.onnx.program_body import loop, program_gates, softmax
from mhc_export.spec import ATTRIBUTE_TYPES, DOMAIN, Gate, Op, Sinkhorn, Slot

# TensorRT finds a node's plugin by these. Bodies declare them and do not read them.
PLUGIN_NAMESPACE = "plugin_namespace"
PLUGIN_VERSION = "plugin_version"
# A generated op's gate program, from which `kernels` generates its source.
PROGRAM = "program"

_KINDS = {float: ir.AttributeType.FLOAT, int: ir.AttributeType.INT}
_FLOAT = ir.DataType.FLOAT
# Up to this M, one small product gives each cell of C its sum and the eps, in place of two nodes.
_MOST_STREAMS_FOR_PRODUCTS = 8


def attribute_type(name: str) -> ir.AttributeType:
    """Return the ONNX type of a field of `Recipe`."""
    return _KINDS[ATTRIBUTE_TYPES[name]]


def function(op: Op, opset: int = OPSET, sizes: tuple[int, int] | None = None) -> ir.Function:
    """Write the model-local function that stock runtimes run for `op`.

    The function takes any M and H, unless `sizes` fixes them, which makes it faster.
    """
    body = _Body(op, sizes)
    outputs = body.outputs()
    for slot, value in outputs.items():
        value.name = slot.value
    graph = ir.Graph(
        list(body.given.values()),
        list(outputs.values()),
        nodes=body.b.nodes,
        opset_imports={"": opset},
    )
    kinds = {name: attribute_type(name) for name in op.attributes}
    kinds |= dict.fromkeys((PLUGIN_NAMESPACE, PLUGIN_VERSION), ir.AttributeType.STRING)
    kinds |= {PROGRAM: ir.AttributeType.INTS} if op.program else {}
    attributes = [ir.Attr(name, kind, None) for name, kind in kinds.items()]
    return ir.Function(DOMAIN, op.name, graph=graph, attributes=attributes)


class _Body:
    """Writes the stages of one op. Sizes are one-element int64 tensors, made on first use."""

    def __init__(self, op: Op, sizes: tuple[int, int] | None) -> None:
        self.op, self.sizes = op, sizes
        self.b = Builder("v")
        self.given = {slot: ir.Value(name=slot.value) for slot in op.inputs}
        self.residual = self.given[Slot.RESIDUAL]

    def outputs(self) -> dict[Slot, ir.Value]:
        op, b = self.op, self.b
        results: dict[Slot, ir.Value] = {}
        streams = self.input_streams()
        if op.has_post:
            results[Slot.RESIDUAL_OUT] = b.CastLike(self.mix(streams), self.residual)
            if op.has_pre or op.has_head:
                streams = b.Cast(results[Slot.RESIDUAL_OUT], to=_FLOAT)
        if op.program:
            gates = program_gates(
                b, op.program, streams, self.given[Slot.FN], self.given[Slot.BASE]
            )
            results |= zip((Slot.PRE_OUT, Slot.POST_OUT, Slot.COMB_OUT), gates, strict=False)
        elif op.groups:
            results |= self.gates(streams)
        if op.has_pre or op.has_head:
            hidden = b.CastLike(self.collapse(streams, results.get(Slot.PRE_OUT)), self.residual)
            results[op.outputs[-1]] = self.norm(hidden) if op.norm else hidden
        return {slot: self.with_token_axes(slot, results[slot]) for slot in op.outputs}

    @cached_property
    def h(self) -> ir.Value:
        return self.b.ints(self.sizes[1]) if self.sizes else self.b.Shape(self.residual, start=-1)

    @cached_property
    def m(self) -> ir.Value:
        if self.sizes:
            return self.b.ints(self.sizes[0])
        if not self.op.equal:
            return self.b.Shape(self.residual, start=-2, end=-1)
        if self.op.has_post:
            return self.b.Shape(self.given[Slot.POST], start=-2, end=-1)
        return self.b.Div(self.b.Shape(self.given[Slot.FN], start=-1), self.h)

    @cached_property
    def token_axes(self) -> ir.Value:
        return self.b.Shape(self.residual, end=-1 if self.op.equal else -2)

    def attribute(self, name: str) -> ir.Value:
        kind = ATTRIBUTE_TYPES[name]
        key = f"value_{kind.__name__}"
        return self.b.Constant(**{key: ir.RefAttr(key, name, _KINDS[kind])})

    def by_token(self, value: ir.Value, rows: ir.Value | None, columns: ir.Value) -> ir.Value:
        """Reshape `value` to [T, rows, columns]. It gets one row if `rows` is None."""
        b = self.b
        shape = b.Concat(b.ints(-1), b.ints(1) if rows is None else rows, columns, axis=0)
        return b.Reshape(value, shape)

    def with_token_axes(self, slot: Slot, value: ir.Value) -> ir.Value:
        """Reshape an output from one token axis to those that the input had."""
        b = self.b
        match slot:
            case Slot.RESIDUAL_OUT:
                tail = [self.m, self.h]
            case Slot.POST_OUT | Slot.PRE_OUT:
                tail = [self.m, b.ints(1)]
            case Slot.COMB_OUT:
                tail = [self.m, self.m]
            case _:
                tail = [self.h]
        return b.Reshape(value, b.Concat(self.token_axes, *tail, axis=0), allowzero=1)

    def input_streams(self) -> ir.Value:
        """Return the input streams as [T, M, H] in fp32."""
        b, residual = self.b, self.b.Cast(self.residual, to=_FLOAT)
        if not self.op.equal:
            return self.by_token(residual, self.m, self.h)
        return b.Tile(
            self.by_token(residual, None, self.h), b.Concat(b.ints(1), self.m, b.ints(1), axis=0)
        )

    def mix(self, streams: ir.Value) -> ir.Value:
        """Apply POST as one product, [C; post]ᵀ · [R; x], which saves two passes over R."""
        b = self.b
        x = self.by_token(b.Cast(self.given[Slot.X], to=_FLOAT), None, self.h)
        if not self.op.has_comb:
            return b.Add(b.Mul(self.by_token(self.given[Slot.POST], self.m, b.ints(1)), x), streams)
        comb = self.by_token(self.given[Slot.COMB], self.m, self.m)
        weights = b.Concat(comb, self.by_token(self.given[Slot.POST], None, self.m), axis=1)
        return b.MatMul(b.Transpose(weights, perm=[0, 2, 1]), b.Concat(streams, x, axis=1))

    def rms(self, rows: ir.Value, eps: str) -> ir.Value:
        """Compute sqrt(mean(row²) + eps) over the last axis."""
        b = self.b
        return b.Sqrt(b.Add(b.ReduceMean(b.Mul(rows, rows), b.ints(-1)), self.attribute(eps)))

    def gates(self, streams: ir.Value) -> dict[Slot, ir.Value]:
        """Compute pre and post as [T, M], and C as [T, M, M]."""
        op, b, m = self.op, self.b, self.m
        flat, scale = b.Flatten(streams, axis=1), self.given[Slot.SCALE]
        products = b.Gemm(flat, self.given[Slot.FN], transB=1)
        z = b.Div(products, self.rms(flat, "rms_eps"))
        rows = [m, m, *([b.Mul(m, m)] if op.sinkhorn else [])][: op.groups]
        if op.groups > 1:
            each = (b.Expand(b.Gather(scale, b.ints(i)), count) for i, count in enumerate(rows))
            scale = b.Concat(*each, axis=0)
        logits = [b.Add(b.Mul(z, scale), self.given[Slot.BASE])]
        if op.groups > 1:
            logits = list(b.node("Split", [*logits, b.Concat(*rows, axis=0)], op.groups, axis=-1))
        gates = {}
        if op.gate is Gate.OWN or Slot.PRE_OUT in op.outputs:
            gates[Slot.PRE_OUT] = b.Add(b.Sigmoid(logits[0]), self.attribute("pre_eps"))
        if op.has_pre:
            post = b.Mul(b.Sigmoid(logits[1]), self.attribute("post_mult"))
            gates[Slot.POST_OUT] = b.Add(post, self.attribute("post_eps"))
        if op.sinkhorn:
            gates[Slot.COMB_OUT] = self.sinkhorn(self.by_token(logits[2], m, m), op.sinkhorn)
        return gates

    def sinkhorn(self, comb: ir.Value, form: Sinkhorn) -> ir.Value:
        """Compute C from its logits. Both are [T, M, M]."""
        b, m = self.b, self.sizes[0] if self.sizes else 0
        if form.start == "softmax":
            comb = b.Add(softmax(b, comb, -1), self.attribute("softmax_eps"))
        elif form.start == "exp":
            comb = b.Exp(comb)
        eps = None if form.start == "log" else self.attribute("sinkhorn_eps")
        adders = []  # for each axis, the matrix that gives each cell the sum along that axis
        if eps is not None and 0 < m <= _MOST_STREAMS_FOR_PRODUCTS:
            pair = np.ones((m, m), np.float32), np.eye(m, dtype=np.float32)
            adders = [b.Constant(value=ir.tensor(np.kron(*pair[::step]))) for step in (1, -1)]

        def normalise(b: Builder, comb: ir.Value, axis: int) -> ir.Value:
            if eps is None:
                return b.LogSoftmax(comb, axis=axis)
            if adders:
                return b.Div(comb, b.Gemm(comb, adders[axis], eps))
            return b.Div(comb, b.Add(b.ReduceSum(comb, b.ints(axis)), eps))

        def round_(b: Builder, comb: ir.Value) -> list[ir.Value]:
            return [normalise(b, normalise(b, comb, axes[0]), axes[1])]

        # Without the products, tokens go last, so that each sum is vectorised over them.
        comb = b.Flatten(comb, axis=1) if adders else b.Transpose(comb, perm=[1, 2, 0])
        rounds = self.attribute("sinkhorn_iters")
        axes = [1, 0] if form.rows_first else [0, 1]
        if form.skipped_steps:
            comb = normalise(b, comb, axes[0])
            axes.reverse()
            rounds = b.Sub(rounds, b.constant("value_int", 1))
        (comb,) = loop(b, rounds, [comb], round_)
        comb = self.by_token(comb, self.m, self.m) if adders else b.Transpose(comb, perm=[2, 0, 1])
        comb = b.Exp(comb) if form.start == "log" else comb
        transposed = b.Cast(self.attribute("transpose_comb"), to=ir.DataType.BOOL)
        return b.Where(transposed, b.Transpose(comb, perm=[0, 2, 1]), comb)

    def collapse(self, streams: ir.Value, own: ir.Value | None) -> ir.Value:
        """Collapse the streams to [T, 1, H]. `own` is the op's own pre gate, if it has one."""
        if self.op.gate is Gate.MEAN:
            return self.b.ReduceMean(streams, self.b.ints(1))
        pre = self.given.get(Slot.PRE, own)
        assert pre is not None
        return self.b.MatMul(self.by_token(pre, None, self.m), streams)

    def norm(self, hidden: ir.Value) -> ir.Value:
        b = self.b
        wide = b.Cast(hidden, to=_FLOAT)
        normed = b.Mul(b.Div(wide, self.rms(wide, "norm_eps")), self.given[Slot.NORM_WEIGHT])
        return b.CastLike(normed, self.residual)
