"""Which kernel library an ONNX file needs, and what a built library holds."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

from mhc_export.codegen.plan import Plan, Target, distinct
from mhc_export.errors import InputError
from mhc_export.spec import OPS, DType, Size, Spec

_ANY_SIZE = Size(1, 1, DType.FP32)


def plan_for(
    model: Path, target: Target, archs: Sequence[str] = (), tensorrt_include: Path | None = None
) -> Plan:
    """The library that an ONNX file needs."""
    found = specs_in(model)
    if not found:
        raise InputError(
            f"{model}: holds no mHC op, so it needs no kernels. "
            "`mhc-export inspect` on the original model says why none was captured."
        )
    # ONNX Runtime silently runs the portable body of an op that a library lacks. Other ops cost
    # no code, so its libraries have them all.
    used = {spec.op.name for spec in found} if target is Target.TENSORRT else OPS
    ops = tuple(op for name, op in OPS.items() if name in used)
    sizes = distinct(spec.size for spec in found)
    return Plan(target, sizes, ops, tuple(archs), tensorrt_include=tensorrt_include)


def library_in(given: Path, target: Target) -> Path:
    """The library that a user means: the file itself, or the one in a folder from `kernels`."""
    library = given / Plan(target, (_ANY_SIZE,)).library_file if given.is_dir() else given
    if not library.is_file():
        raise InputError(
            f"{library}: does not exist. Build it with `mhc-export kernels --target {target}`."
        )
    return library


def specs_in(model: Path) -> list[Spec]:
    """The mHC ops of an ONNX file."""
    from mhc_export.onnx import nodes, storage

    return [nodes.spec_of(node) for node in nodes.mhc_nodes(storage.load(model))]


def ask_library(path: Path, function: str, runtime: str, remedy: str) -> int:
    """The result of an entry point that only our libraries for `runtime` have."""
    try:
        return getattr(ctypes.CDLL(str(path.absolute())), function)()
    except (OSError, AttributeError) as error:
        raise InputError(
            f"{path}: is not an mHC library for {runtime} ({error}). {remedy}"
        ) from error
