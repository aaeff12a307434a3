"""The sizes that an engine is built for."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from mhc_export.errors import InputError
from mhc_export.onnx import ranges

_LARGEST = (1 << 31) - 1
# A KV cache ties axes together: total = seq + past, and past_groups_of_R = ceil(past / R).
_PAST, _TOTAL, _SEQ, _GROUPS = "past", "total", "seq", re.compile("past_groups_of_([1-9][0-9]*)")


class Span(NamedTuple):
    """The sizes of one axis. TensorRT tunes for `opt`, and plans memory for `max`."""

    min: int
    opt: int
    max: int

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min}:{self.opt}:{self.max}"


BATCH = "batch"
_DEFAULTS = {BATCH: Span(1, 1, 8), _PAST: Span(0, 128, 1024)}
_OTHER_AXES = Span(1, 128, 1024)


def parse(texts: Iterable[str]) -> dict[str, Span]:
    """`--shape` options. With two numbers, the engine is tuned for the larger."""
    spans = {}
    for text in texts:
        match = re.fullmatch(r"(.+)=([0-9]{1,10}(?::[0-9]{1,10}){0,2})", text)
        if not match:
            raise InputError(
                f"--shape {text!r} is not of the form seq=1:256:4096, seq=1:4096 or batch=8."
            )
        sizes = [int(size) for size in match[2].split(":")]
        if sizes != sorted(sizes) or sizes[-1] > _LARGEST:
            raise InputError(f"--shape {text}: the sizes must rise, and stay below 2³¹.")
        if match[1] in spans:
            raise InputError(f"--shape is given twice for {match[1]}.")
        spans[match[1]] = Span(sizes[0], sizes[min(1, len(sizes) - 1)], sizes[-1])
    return spans


class Axes:
    """The dynamic axes of a model's inputs."""

    def __init__(self, model: ir.Model) -> None:
        self._inputs: dict[str, list[int | str]] = {}
        for value in model.graph.inputs:
            if value.is_initializer():
                continue
            if value.shape is None or value.shape.has_unknown_dim():
                raise InputError(f"The input {value.name!r} has an axis with no size and no name.")
            self._inputs[str(value.name)] = [
                size if isinstance(size, int) else str(size) for size in value.shape
            ]
        self.names = list(
            dict.fromkeys(a for shape in self._inputs.values() for a in shape if isinstance(a, str))
        )
        self._ranges = ranges.read(model)
        groups = [axis for axis in self.names if _GROUPS.fullmatch(axis)]
        has_cache = {_SEQ, _TOTAL} <= set(self.names) and bool(groups or _PAST in self.names)
        self._tied = [_TOTAL, *groups] if has_cache else []
        free = [axis for axis in self.names if axis not in self._tied]
        self._free = list(dict.fromkeys([*free, *[_PAST] * has_cache]))

    def choose(self, given: Mapping[str, Span]) -> dict[str, Span]:
        """`given`, and for the other axes defaults that lie within the file's ranges."""
        for axis in given:
            if axis not in self._free:
                raise InputError(
                    f"--shape {axis}: "
                    + (f"follows from {_SEQ} and {_PAST}" if axis in self._tied else "no such axis")
                    + f". The axes to choose: {', '.join(self._free) or 'none'}."
                )
        spans = self._with_tied({a: given.get(a) or self._default(a) for a in self._free})
        for axis, span in spans.items():
            if not all(map(self.allowed(axis).holds, span)):
                raise InputError(
                    f"Takes {axis} = {self.allowed(axis)}, not {span}. Change --shape."
                )
        return spans

    def around(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Span]:
        """The default sizes, widened to hold these input shapes, and tuned for them."""
        sizes = self.sizes(shapes)
        if self._tied:
            sizes[_PAST] = sizes[_TOTAL] - sizes[_SEQ]
        spans = {axis: (self._default(axis), sizes[axis]) for axis in self._free}
        return self._with_tied(
            {a: Span(min(span.min, n), n, max(span.max, n)) for a, (span, n) in spans.items()}
        )

    def sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        """The size of each axis, given the inputs' shapes."""
        if set(shapes) != set(self._inputs):
            raise InputError(f"Takes the inputs {list(self._inputs)}, not {list(shapes)}.")
        sizes: dict[str, int] = {}
        for name, axes in self._inputs.items():
            given = shapes[name]
            wanted = [
                sizes.setdefault(axis, size) if isinstance(axis, str) else axis
                for axis, size in zip(axes, given, strict=False)
            ]
            if len(axes) != len(given) or wanted != list(given):
                raise InputError(f"{name} has the shape {list(given)}, which does not fit {axes}.")
        return sizes

    def shapes(self, spans: Mapping[str, Span]) -> dict[str, list[list[int]]]:
        """The least, optimal and largest shape of each dynamic input."""
        return {
            name: [[spans[a][i] if isinstance(a, str) else a for a in axes] for i in range(3)]
            for name, axes in self._inputs.items()
            if any(isinstance(axis, str) for axis in axes)
        }

    def allowed(self, axis: str) -> ranges.Range:
        return self._ranges.get(axis, ranges.Range(0))

    def _default(self, axis: str) -> Span:
        lower, upper = self.allowed(axis)
        if self._tied and axis in (_SEQ, _PAST) and (total := self.allowed(_TOTAL).upper):
            upper = min(upper or total, total // 2)
        span = _DEFAULTS.get(axis, _OTHER_AXES)
        return Span(*(max(lower, min(size, _LARGEST if upper is None else upper)) for size in span))

    def _with_tied(self, spans: dict[str, Span]) -> dict[str, Span]:
        for axis in self._tied:
            if groups := _GROUPS.fullmatch(axis):
                spans[axis] = Span(*(-(-past // int(groups[1])) for past in spans[_PAST]))
            else:
                spans[axis] = Span(*map(sum, zip(spans[_SEQ], spans[_PAST], strict=True)))
        return spans
