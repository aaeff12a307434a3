"""`kernels`: a stand-alone CMake project for a model or a size, and its library."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mhc_export.codegen import folder
from mhc_export.codegen.build import build as build_library
from mhc_export.codegen.build import cache_entry
from mhc_export.codegen.plan import Plan, Target, distinct
from mhc_export.codegen.render import parts_of, render
from mhc_export.errors import InputError
from mhc_export.files import cache_dir
from mhc_export.spec import OPS, DType, Size, Spec

_ANY_SIZE = Size(1, 1, DType.FP32)


@dataclass(frozen=True)
class KernelsReport:
    project: Path
    library: Path | None  # None if it was not built
    target: Target
    sizes: tuple[Size, ...]
    ops: tuple[str, ...]
    graph: Path | None  # for TensorRT: the model without function bodies


def kernels(
    model: Path | str | None = None,
    *,
    out: Path | str,
    target: Target | str = Target.CPU,
    m: int | None = None,
    h: int | None = None,
    dtype: DType | str | None = None,
    archs: Sequence[str] = (),
    build: bool = True,
    tensorrt_include: Path | str | None = None,
) -> KernelsReport:
    """Write the kernels for an ONNX `model`, or for `m`, `h` and `dtype`, to the folder `out`.

    A built library is taken from the cache if it is there. No file of the user's is replaced.
    """
    out, target = Path(out), Target(target)
    if archs and target is Target.CPU:
        raise InputError("--arch is for GPUs: a CPU library picks its instructions at run time.")
    include = None if tensorrt_include is None else Path(tensorrt_include)
    if include and target is not Target.TENSORRT:
        raise InputError("--tensorrt-include needs --target tensorrt.")
    if model is not None and (m, h, dtype) == (None, None, None):
        plan = plan_for(Path(model), target, archs, include)
    elif model is None and m is not None and h is not None:
        size = Size(m, h, DType(dtype or DType.FP32))
        plan = Plan(target, (size,), archs=tuple(archs), tensorrt_include=include)
    else:
        raise InputError("Give either an ONNX file, or -M and -H (and --dtype, if not fp32).")

    parts = parts_of(plan)
    project = render(plan, parts)
    folder.check(out, project)
    if build:
        project[plan.library_file] = build_library(plan, parts, project).read_bytes()
    folder.write(out, project)
    library = out / plan.library_file if build else None
    graph = None
    if model is not None and target is Target.TENSORRT:
        from mhc_export.tensorrt.graph import write_copy

        graph = write_copy(Path(model), out)
    return KernelsReport(out, library, target, plan.sizes, tuple(op.name for op in plan.ops), graph)


def plan_for(
    model: Path, target: Target, archs: Sequence[str] = (), tensorrt_include: Path | None = None
) -> Plan:
    """The library that an ONNX file needs."""
    found = _ops_in(model)
    if not found:
        raise InputError(
            f"{model}: holds no mHC op, so it needs no kernels. "
            "`mhc-export inspect` on the original model says why none was captured."
        )
    # ONNX Runtime silently runs the portable body of an op that a library lacks. Other ops cost
    # no code, so its libraries have them all.
    used = {name for name, _ in found} if target is Target.TENSORRT else OPS
    ops = tuple(op for name, op in OPS.items() if name in used)
    sizes = distinct(Size.from_namespace(namespace) for _, namespace in found)
    return Plan(target, sizes, ops, tuple(archs), tensorrt_include=tensorrt_include)


def _ops_in(model: Path) -> list[list[str]]:
    """Each node's op and size. Importing onnx takes a second, so they are cached by content."""
    note = None
    with suppress(OSError, ValueError):  # `specs_in` says what is wrong with the model
        with model.open("rb") as file:
            note = cache_dir() / "ops" / hashlib.file_digest(file, "sha256").hexdigest()
        return json.loads(note.read_text())
    found = [[spec.op.name, spec.size.namespace] for spec in specs_in(model)]
    if note:
        with cache_entry(note) as scratch:
            (scratch / "note").write_text(json.dumps(found))
            (scratch / "note").replace(note)
    return found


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
    from mhc_export.onnx import files, nodes

    return [nodes.spec_of(node) for node in nodes.mhc_nodes(files.load(model))]
