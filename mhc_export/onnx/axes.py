"""Reads the inputs of an ONNX file: their shapes, their dynamic axes, and the sizes allowed."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from mhc_export.errors import InputError
from mhc_export.sizes.contract import read_contract


class InputAxes:
    """The inputs that a caller must feed. Creating it raises InputError if one has no shape."""

    def __init__(self, model: ir.Model) -> None:
        self.shapes: dict[str, list[int | str]] = {}  # a fixed size, or the name of an axis
        self.dtypes: dict[str, ir.DataType] = {}
        for value in model.graph.inputs:
            if value.is_initializer():
                continue
            if value.shape is None or value.dtype is None or value.shape.has_unknown_dim():
                raise InputError(f"The input {value.name!r} has an axis with no size and no name.")
            name = str(value.name)
            self.shapes[name] = [s if isinstance(s, int) else str(s) for s in value.shape]
            self.dtypes[name] = value.dtype
        # The dynamic axes, in the order in which they first appear.
        self.names = list(dict.fromkeys(axis for name in self.shapes for axis in self.of(name)))
        self.contract = read_contract(model.metadata_props)

    def of(self, name: str) -> list[str]:
        """Return the names of the dynamic axes of the input `name`."""
        return [axis for axis in self.shapes[name] if isinstance(axis, str)]

    def shapes_at(self, sizes: Mapping[str, int]) -> dict[str, list[int]]:
        """Return the shape of each input, given the size of each axis."""
        return {
            name: [sizes[axis] if isinstance(axis, str) else axis for axis in axes]
            for name, axes in self.shapes.items()
        }

    def sizes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """Read the size of each axis off `shapes`. Raises InputError if they do not fit."""
        if set(shapes) != set(self.shapes):
            raise InputError(f"Takes the inputs {list(self.shapes)}, not {list(shapes)}.")
        sizes: dict[str, int] = {}
        for name, axes in self.shapes.items():
            given = list(shapes[name])
            wanted = [
                sizes.setdefault(axis, size) if isinstance(axis, str) else axis
                for axis, size in zip(axes, given, strict=False)
            ]
            if len(axes) != len(given) or wanted != given:
                raise InputError(f"{name} has the shape {given}, which does not fit {axes}.")
        return sizes
