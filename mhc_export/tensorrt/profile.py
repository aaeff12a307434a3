"""Chooses the sizes that an engine is built for, from `--shape` and the file's valid sizes."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from mhc_export.errors import InputError
from mhc_export.onnx.axes import InputAxes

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
    """Read `--shape` options. With two numbers, the engine is tuned for the larger."""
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


class EngineAxes(InputAxes):
    """The dynamic axes of a model's inputs.

    Users set those in `free`. With a cache the others are tied to them, and follow.
    """

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        groups = [axis for axis in self.names if _GROUPS.fullmatch(axis)]
        has_cache = {_SEQ, _TOTAL} <= set(self.names) and bool(groups or _PAST in self.names)
        self._tied = [_TOTAL, *groups] if has_cache else []
        free = [axis for axis in self.names if axis not in self._tied]
        self.free = list(dict.fromkeys([*free, *[_PAST] * has_cache]))

    def choose(self, given: Mapping[str, Span]) -> dict[str, Span]:
        """Return the spans of all axes: those `given`, and defaults within the file's ranges.

        Raises InputError if the file does not take them.
        """
        for axis in given:
            if axis not in self.free:
                raise InputError(
                    f"--shape {axis}: "
                    + (f"follows from {_SEQ} and {_PAST}" if axis in self._tied else "no such axis")
                    + f". The axes to choose: {', '.join(self.free) or 'none'}."
                )
        spans = self._with_tied({a: given.get(a) or self._default(a) for a in self.free})
        for axis, span in spans.items():
            if not all(map((allowed := self.contract.range_of(axis)).holds, span)):
                raise InputError(f"Takes {axis} = {allowed}, not {span}. Change --shape.")
        for corner in zip(*spans.values(), strict=True):  # the builder evaluates guards at each
            if needed := self.contract.refusal(dict(zip(spans, corner, strict=True))):
                shown = " ".join(f"{axis}={span}" for axis, span in spans.items())
                raise InputError(f"Needs {needed} at each size of {shown}. Change --shape.")
        return spans

    def around(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Span]:
        """Return the default spans, widened to hold these input shapes and tuned for them."""
        sizes = self.sizes(shapes)
        if self._tied:
            sizes[_PAST] = sizes[_TOTAL] - sizes[_SEQ]
        spans = {axis: (self._default(axis), sizes[axis]) for axis in self.free}
        return self._with_tied(
            {a: Span(min(span.min, n), n, max(span.max, n)) for a, (span, n) in spans.items()}
        )

    def near(self, length: int, given: Mapping[str, int]) -> dict[str, int]:
        """Return an allowed size for each axis, as near as can be to `given` or else `length`."""
        sizes = {axis: self._within(axis, given.get(axis, length)) for axis in self.free}
        spans = self._with_tied({axis: Span(n, n, n) for axis, n in sizes.items()})
        return {axis: span.opt for axis, span in spans.items()}

    def corners(self, spans: Mapping[str, Span]) -> dict[str, list[list[int]]]:
        """Return the least, optimal and largest shape of each dynamic input."""
        at = [self.shapes_at({axis: span[i] for axis, span in spans.items()}) for i in range(3)]
        return {name: [shapes[name] for shapes in at] for name in self.shapes if self.of(name)}

    def _default(self, axis: str) -> Span:
        return Span(*(self._within(axis, size) for size in _DEFAULTS.get(axis, _OTHER_AXES)))

    def _within(self, axis: str, size: int) -> int:
        """Return the allowed size of `axis` that is nearest to `size`."""
        total = self.contract.range_of(_TOTAL).upper
        if self._tied and axis in (_SEQ, _PAST) and total:
            size = min(size, total // 2)
        return next(self.contract.around(axis, size), size)

    def _with_tied(self, spans: dict[str, Span]) -> dict[str, Span]:
        """Add the spans of the tied axes to those of the free ones."""
        for axis in self._tied:
            if groups := _GROUPS.fullmatch(axis):
                spans[axis] = Span(*(-(-past // int(groups[1])) for past in spans[_PAST]))
            else:
                spans[axis] = Span(*map(sum, zip(spans[_SEQ], spans[_PAST], strict=True)))
        return spans
