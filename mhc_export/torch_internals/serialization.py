"""Wraps the parts of `torch.load` and `torch.export.load` that let us read their files safely."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

# What a pickle calls to make a tensor, by the name that it uses.
TENSOR_BUILDERS = {
    f"torch._utils.{name}": getattr(torch._utils, name)
    for name in (
        "_rebuild_tensor",
        "_rebuild_tensor_v2",
        "_rebuild_tensor_v3",
        "_rebuild_parameter",
        "_rebuild_meta_tensor_no_storage",
    )
}
# The classes through which a pickle names `torch.add` and `Tensor.add`.
OPERATOR_TABLES = (torch._C._VariableFunctionsClass, torch._C.TensorBase)  # type: ignore[attr-defined]
NATIVE_BASES = (torch._C.TensorBase, torch._C.StorageBase)


def set_tensor_state(tensor: Tensor, state: Any) -> Any:
    """Give `tensor` the attributes that were pickled with it, and return it."""
    return torch._utils._set_obj_state(tensor, state)


def rebuild_tensor(builder: Callable[..., Any], cls: type, arguments: Any, state: Any) -> Any:
    """Make a pickled tensor that has attributes of its own."""
    return torch._tensor._rebuild_from_type_v2(builder, cls, arguments, state)


def is_torchscript(file: Any) -> bool:
    """Whether `torch.load` would hand this path or stream to the TorchScript interpreter."""
    with torch.serialization._open_file_like(file, "rb") as opened:
        if not torch.serialization._is_zipfile(opened):
            return False
        records = torch._C.PyTorchFileReader(opened).get_all_records()
        opened.seek(0)
        return "constants.pkl" in records


def program_from(
    saved: dict[str, Any], weights: Any, constants: Any, example: Any
) -> ExportedProgram:
    """Build a program from its saved JSON, which must have been vetted, and its tensors."""
    serde = _serde()
    graph = serde.serialize._dict_to_dataclass(serde.schema.ExportedProgram, saved)
    return serde.serialize.ExportedProgramDeserializer().deserialize(
        graph, weights, constants, example
    )


def saved_dtype(code: int) -> torch.dtype:
    """Return the dtype that a saved program means by this number."""
    return _serde().serialize.deserialize_scalar_type(code)


def saved_operator(target: str) -> Any:
    """Return the operator that a saved program means by `target`, or the text if there is none."""
    return _serde().serialize.GraphModuleDeserializer().deserialize_operator(target)


def size_operators() -> set[str]:
    """Return the names under which a saved program calls arithmetic on sizes."""
    return {f"{f.__module__}.{f.__name__}" for f in _serde().serialize._SYM_OPS}


def _serde() -> Any:
    """Import torch's reader of saved programs on first use. Plain checkpoints do not need it."""
    import torch._export.serde.serialize

    return torch._export.serde
