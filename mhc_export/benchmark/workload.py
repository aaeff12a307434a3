"""What is timed: a run of ops with seeded weights, as a PyTorch module and as an ONNX model."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import onnx_ir as ir
from torch import Tensor, nn

from mhc_export import reference
from mhc_export.benchmark import BOUNDARY, CHAIN, DEEP
from mhc_export.errors import InputError
from mhc_export.onnx import nodes
from mhc_export.onnx.builder import IR_VERSION, OPSET
from mhc_export.parity.cases import make_inputs
from mhc_export.spec import NEXT_INPUT, OPS, Kind, Op, Size, Slot, Spec
from mhc_export.tensors import to_numpy

_Value = TypeVar("_Value")
# Takes an op and its parameters, and returns the function from its other inputs to its outputs.
Bind = Callable[[Spec, list[Tensor]], Callable[..., Any]]
_BOUNDARY = Op(Kind.POST_PRE, norm=True)
_NAMED = {
    BOUNDARY: (_BOUNDARY,),
    CHAIN: (_BOUNDARY,) * 6 + (Op(Kind.POST_HEAD, norm=True),),
    # DeepSeek V4 Flash has this many sites. Their weights outgrow the caches, so each `fn` is cold.
    DEEP: (_BOUNDARY,) * 86,
}


def ops_of(name: str | Op) -> tuple[Op, ...]:
    """Return a named workload's ops. An `Op`, such as a generated one, is a workload by itself."""
    if isinstance(name, Op):
        return (name,)
    if name in OPS:
        return (OPS[name],)
    if name not in _NAMED:
        raise InputError(f"--op {name!r} is not {', '.join(_NAMED)} or an op such as MhcPostPre.")
    return _NAMED[name]


class Workload(nn.Module):
    """Ops of one size, each fed by the one before."""

    def __init__(self, name: str | Op, size: Size) -> None:
        super().__init__()
        self.specs = [Spec(op, size) for op in ops_of(name)]
        self.slots = [slot for slot in self.specs[0].op.inputs if not slot.is_parameter]
        for index, spec in enumerate(self.specs):
            for slot, tensor in make_inputs(spec, (0,), seed=index).items():
                if slot.is_parameter:
                    self.register_buffer(f"{slot.value}_{index}", tensor)

    def inputs(self, tokens: int) -> dict[str, Tensor]:
        """Make seeded inputs, by name and in order."""
        made = make_inputs(self.specs[0], (tokens,))
        return {slot.value: made[slot] for slot in self.slots}

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Run the ops by the reference maths, and return the last one's outputs."""
        outputs = self._walk(
            dict(zip(self.slots, tensors, strict=True)),
            lambda name: getattr(self, name),
            lambda spec, given: reference.run(spec.op, spec.recipe, given),
        )
        return tuple(outputs.values())

    def chained(self, bind: Bind) -> Callable[..., Any]:
        """Return a function that runs the ops as `bind` gives them, with little Python between."""
        steps = []
        for index, spec in enumerate(self.specs):
            slots = [slot for slot in spec.op.inputs if slot.is_parameter]
            steps.append(bind(spec, [self.get_buffer(f"{s.value}_{index}") for s in slots]))
        if len(steps) == 1:
            return steps[0]
        given = [NEXT_INPUT[slot] for slot in self.specs[0].op.outputs]
        reorder = operator.itemgetter(*map(given.index, self.slots))

        def run(*tensors: Tensor) -> Any:
            for step in steps[:-1]:
                tensors = reorder(step(*tensors))
            return steps[-1](*tensors)

        return run

    def onnx(self) -> ir.Model:
        """Write the ops as an ONNX model, with a free number of tokens."""
        first, made, weights = self.specs[0], [], []

        def weight(name: str) -> ir.Value:
            weights.append(ir.val(name, const_value=ir.tensor(to_numpy(self.get_buffer(name)))))
            return weights[-1]

        def node(spec: Spec, given: Mapping[Slot, ir.Value]) -> dict[Slot, ir.Value]:
            made.append(nodes.make_node(spec, list(given.values())))
            for slot, value in zip(spec.op.outputs, made[-1].outputs, strict=True):
                value.name = f"{slot.value}_{len(made)}"
                value.shape = ir.Shape(spec.shape(slot, (nodes.TOKENS,)))
            return dict(zip(spec.op.outputs, made[-1].outputs, strict=True))

        inputs = {
            s: ir.val(s.value, nodes.ONNX_DTYPES[first.dtype(s)], first.shape(s, (nodes.TOKENS,)))
            for s in self.slots
        }
        outputs = self._walk(inputs, weight, node)
        graph = ir.Graph(
            list(inputs.values()),
            list(outputs.values()),
            nodes=made,
            initializers=weights,
            opset_imports={"": OPSET},
            name="workload",
        )
        model = ir.Model(graph, ir_version=IR_VERSION)
        nodes.add_functions(model)
        return model

    def bytes_moved(self, tokens: int) -> int:
        """Count the bytes if every op reads each input once, and writes each output once."""
        return sum(self._bytes(spec, tokens) for spec in self.specs)

    def multiply_adds(self, tokens: int) -> int:
        """Count the multiply-adds along H. The few in the gates are left out."""
        return tokens * sum(sum(_passes(spec)) * spec.size.h for spec in self.specs)

    @staticmethod
    def _bytes(spec: Spec, tokens: int) -> int:
        slots = spec.op.inputs + spec.op.outputs
        return sum(math.prod(spec.shape(s, (tokens,))) * spec.dtype(s).itemsize for s in slots)

    def _walk(
        self,
        values: Mapping[Slot, _Value],
        weight: Callable[[str], _Value],
        apply: Callable[[Spec, Mapping[Slot, _Value]], Mapping[Slot, _Value]],
    ) -> Mapping[Slot, _Value]:
        """Call `apply` on each op in turn, and feed its outputs to the next."""
        for index, spec in enumerate(self.specs):
            if index:
                values = {NEXT_INPUT[slot]: value for slot, value in values.items()}
            given = {
                slot: weight(f"{slot.value}_{index}") if slot.is_parameter else values[slot]
                for slot in spec.op.inputs
            }
            values = apply(spec, given)
        return values


def _passes(spec: Spec) -> Iterator[int]:
    """Yield the multiply-adds of each stage, for one column of one token."""
    op, m = spec.op, spec.size.m
    if op.has_post:
        yield m * (m + 1) if op.has_comb else m
    if op.groups:
        yield m * (sum(op.group_rows(m)) + 1)
    if op.has_pre or op.has_head:
        yield m + 3 * op.norm
