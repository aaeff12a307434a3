"""Finds the tensors of a graph that are too large for a runtime that counts in 32 bits."""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx_ir as ir

LIMIT = 1 << 31  # elements
LONGEST_EXPRESSION = 200  # characters; an axis's size comes from the file, which is not trusted


class Volumes:
    """The shapes of some tensors. An axis whose size the file does not give counts as 1."""

    def __init__(self, values: Iterable[ir.Value]) -> None:
        # Each shape, with the name of one tensor that has it.
        self.shapes = {tuple(v.shape): v.name for v in values if v.shape is not None}

    def too_large(self, sizes: Mapping[str, int]) -> str | None:
        """Describes the largest tensor at these sizes of the axes, if it reaches `LIMIT`."""
        lengths = {axis: _length(axis, sizes) for axis in set().union(*self.shapes)}
        shapes = {tuple(map(lengths.__getitem__, axes)): name for axes, name in self.shapes.items()}
        largest = max(shapes, key=math.prod, default=())
        if math.prod(largest) < LIMIT:
            return None
        return f"the tensor {shapes[largest]!r} of shape {list(largest)} has 2³¹ elements or more"

    def longest(self, sizes_at: Callable[[int], Mapping[str, int]], most: int) -> int:
        """The greatest n up to `most` at which no tensor of `sizes_at(n)` is too large."""
        lengths = range(1, most + 1)
        return bisect.bisect_left(lengths, True, key=lambda n: bool(self.too_large(sizes_at(n))))


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    """Every tensor that a node of `model` reads or writes."""
    for node in model.graph.all_nodes():
        yield from filter(None, (*node.inputs, *node.outputs))


def _length(axis: int | ir.SymbolicDim, sizes: Mapping[str, int]) -> int:
    if isinstance(axis, int):
        return axis
    text = axis.value or ""
    if text in sizes:
        return sizes[text]
    if not text or "**" in text or len(text) > LONGEST_EXPRESSION:
        return 1
    try:
        length = axis.evaluate(sizes)
    except (ValueError, TypeError, ZeroDivisionError):
        return 1
    return length if isinstance(length, int) else 1
