"""Which kernel library an ONNX file needs, and what a built library holds."""

import ctypes
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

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
    return plan_of(found, target, archs=tuple(archs), tensorrt_include=tensorrt_include)


def plan_of(specs: Iterable[Spec], target: Target, **options: Any) -> Plan:
    """The library that runs these ops. `options` are further fields of the `Plan`."""
    specs = list(specs)
    used = {spec.op for spec in specs}
    # Named ops cost no code, so one library serves every model of a size. But TensorRT registers
    # a creator for each op and size, and gets only those in use.
    named = [op for op in OPS.values() if op in used or target is not Target.TENSORRT]
    generated = sorted((op for op in used if op.program), key=lambda op: op.name)
    return Plan(target, distinct(spec.size for spec in specs), (*named, *generated), **options)


def require_ops(library: Path, specs: Iterable[Spec]) -> None:
    """Raise InputError unless the library has each of these ops.

    A runtime would silently run the slow portable body of one that it lacks. The library is not
    loaded, since it may be for another machine: its table of ops holds each name as a C string.
    """
    content = library.read_bytes()
    names = dict.fromkeys(spec.op.name for spec in specs)
    if missing := [name for name in names if f"{name}\0".encode() not in content]:
        raise InputError(
            f"{library}: has no kernel for {', '.join(missing)}, which the model uses. "
            "Build a library for this model with `mhc-export kernels MODEL.onnx`."
        )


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
