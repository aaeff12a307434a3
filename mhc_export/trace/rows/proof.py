"""Runs the proof of independent rows on a whole program."""

from collections.abc import Sequence

from torch.export import ExportedProgram
from torch.fx import Node

from mhc_export.torch_internals.symbolic import expression
from mhc_export.trace import shapes
from mhc_export.trace.loaded import Axes
from mhc_export.trace.rows.follower import Follower, Rows, State


def first_mixing(program: ExportedProgram, axes: Sequence[Axes]) -> Node | None:
    """Return the node from which the rows of a batch may affect each other, or None if none can.

    Rows lie along the first axis of every input and output. An input that does not start with the
    same dynamic axis as the others counts as such a node.
    """
    first = {own[0] if own else 0 for own in axes}
    inputs = shapes.input_values(program)
    sizes = [expression(size) for value in inputs for size in value.shape[:1]]
    follower = Follower(size for size in sizes if size.is_Symbol)
    given: list[State] = []
    for node in program.graph.find_nodes(op="placeholder"):
        is_input = node.name in program.graph_signature.user_inputs
        given.append(
            (Rows(1) if len(first) == 1 and follower.is_plain_batch(node) else node)
            if is_input
            else None
        )
    results = follower.through(program.graph_module, given)
    for node, state in zip(program.graph.output_node().args[0], results, strict=True):  # type: ignore[arg-type]
        if isinstance(state, Node):
            return state
        if state != Rows(1) or not follower.is_plain_batch(node):
            return node
    return follower.written
