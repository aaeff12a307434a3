"""Runs a captured program, and shows each mHC op's inputs to a visitor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Interpreter, Node

from mhc_export.capture.fuse import spec_of
from mhc_export.ops import OP_OF_TARGET
from mhc_export.spec import Slot, Spec

# A visitor sees an op's inputs. If it returns outputs, they are used and the op is not run.
Visitor = Callable[[Node, Spec, dict[Slot, Tensor]], Mapping[Slot, Tensor] | None]
# A tap is given the value of a node, and returns the value to go on with.
Tap = Callable[[Any], Any]


class _Observer(Interpreter):
    def __init__(self, program: ExportedProgram, visit: Visitor, taps: Mapping[Node, Tap]) -> None:
        super().__init__(program.graph_module)
        self.visit, self.taps, self.extra_traceback = visit, taps, False

    def run_node(self, node: Node) -> Any:
        value = self._evaluate(node)
        return self.taps[node](value) if node in self.taps else value

    def _evaluate(self, node: Node) -> Any:
        if node.target in OP_OF_TARGET:
            spec = spec_of(node)
            tensors, _ = self.fetch_args_kwargs_from_env(node)
            outputs = self.visit(node, spec, dict(zip(spec.op.inputs, tensors, strict=True)))
            if outputs is not None:
                results = tuple(outputs[slot] for slot in spec.op.outputs)
                return results if len(results) > 1 else results[0]
        return super().run_node(node)


def run_observed(
    program: ExportedProgram,
    inputs: Sequence[Tensor],
    visit: Visitor,
    taps: Mapping[Node, Tap] | None = None,
) -> tuple[Tensor, ...]:
    """Run the program on these flat inputs, and return its outputs.

    `visit` is called before each mHC op, and each of `taps` after its node.
    """
    signature, given = program.graph_signature, iter(inputs)
    stored = {**program.state_dict, **program.constants}
    arguments = [
        next(given) if spec.kind is InputKind.USER_INPUT else stored[spec.target]  # type: ignore[index]
        for spec in signature.input_specs
    ]
    with torch.no_grad():
        results = _Observer(program, visit, taps or {}).run(*arguments, enable_io_processing=False)
    pairs = zip(signature.output_specs, results, strict=True)
    return tuple(result for spec, result in pairs if spec.kind is OutputKind.USER_OUTPUT)
