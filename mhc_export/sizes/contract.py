"""The sizes that a file takes, as one value, and its form in the file's metadata."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mhc_export.errors import InputError
from mhc_export.options import Range
from mhc_export.sizes.terms import Term, axes_in, evaluate, mapped

Sizes = dict[str, int]  # by axis
Lengths = Mapping[str, Sequence[int]]  # some sizes of each axis

RANGES_KEY, KEY = "mhc_export.ranges", "mhc_export.sizes"
_SEARCHED = 1024  # how far from a wanted size to look for a valid one


class Relation(NamedTuple):
    """A condition on the sizes of one or more axes."""

    text: str  # as users see it, such as "Mod(seq, 3) == 0"
    term: Term

    def is_broken_by(self, sizes: Mapping[str, int]) -> bool:
        """Return whether `sizes` make it false, or divide by zero. They must give all its axes."""
        try:
            return axes_in(self.term) <= sizes.keys() and not evaluate(self.term, sizes)
        except ZeroDivisionError:
            return True


@dataclass(frozen=True)
class Contract:
    """The sizes at which a file equals its model, and those among them that most need a check."""

    ranges: Mapping[str, Range] = field(default_factory=dict)
    relations: tuple[Relation, ...] = ()
    # One valid size for every axis. None in a file that records only its ranges.
    example: Sizes | None = None
    # The lengths at which the graph's behaviour changes: its windows, chunks and top-k.
    edges: Lengths = field(default_factory=dict)
    # Single sizes that torch's trace left out, and that were then shown to be valid.
    added: Lengths = field(default_factory=dict)

    def range_of(self, axis: str) -> Range:
        """Return the range of `axis`, which has no limits if the contract does not mention it."""
        return self.ranges.get(axis, Range(0))

    def refusal(self, sizes: Mapping[str, int]) -> str | None:
        """Return the first condition that `sizes` break, or None. They may leave axes out."""
        for axis, size in sizes.items():
            if not self.range_of(axis).holds(size):
                return f"{axis} = {self.range_of(axis)}"
        return next((r.text for r in self.relations if r.is_broken_by(sizes)), None)

    def allows(self, sizes: Mapping[str, int]) -> bool:
        """Return whether the file takes `sizes`. They may leave axes out."""
        return self.refusal(sizes) is None

    def around(self, axis: str, wanted: int) -> Iterator[int]:
        """Yield valid sizes of one axis, starting with the nearest to `wanted`."""
        lower, upper = self.range_of(axis)
        wanted = max(lower, wanted if upper is None else min(wanted, upper))
        near = (wanted + sign * distance for distance in range(_SEARCHED) for sign in (1, -1))
        far = [n * self.example[axis] for n in (1, 2)] if axis in (self.example or ()) else []  # type: ignore[index]
        return (size for size in dict.fromkeys((*near, *far)) if self.allows({axis: size}))

    def renamed(self, names: Mapping[str, str]) -> "Contract":
        """Return the same contract, with the new name that `names` gives each axis."""

        def keyed(table: Mapping) -> dict:  # type: ignore[type-arg]
            return {names.get(axis, axis): value for axis, value in table.items()}

        return Contract(
            keyed(self.ranges),
            tuple(Relation(text, mapped(term, names)) for text, term in self.relations),
            None if self.example is None else keyed(self.example),
            keyed(self.edges),
            keyed(self.added),
        )

    def metadata(self) -> dict[str, str]:
        """Return the metadata entries that store this contract in a file."""
        rest = {name: getattr(self, name) for name in ("relations", "example", "edges", "added")}
        return {RANGES_KEY: json.dumps(self.ranges), KEY: json.dumps(rest)}


def read_contract(metadata: Mapping[str, str]) -> Contract:
    """Read the contract from a file's metadata. A file that stores none allows every size."""
    try:
        ranges = {
            axis: Range(int(lower), None if upper is None else int(upper))
            for axis, (lower, upper) in json.loads(metadata.get(RANGES_KEY, "{}")).items()
        }
        if KEY not in metadata:
            return Contract(ranges)
        rest = json.loads(metadata[KEY])
        example = {axis: int(rest["example"][axis]) for axis in ranges}
        relations = tuple(Relation(str(text), mapped(term, {})) for text, term in rest["relations"])
        for relation in relations:  # shows a wrong number of operands, or an unknown axis
            evaluate(relation.term, example)
        edges, added = (
            {axis: [int(size) for size in rest[name].get(axis, ())] for axis in ranges}
            for name in ("edges", "added")
        )
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(
            f"The metadata {RANGES_KEY} or {KEY} is damaged. Export the model again."
        ) from error
    return Contract(ranges, relations, example, edges, added)
