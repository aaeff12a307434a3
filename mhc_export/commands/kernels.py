"""`kernels`: a stand-alone CMake project for a model or a size, and its library."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mhc_export.codegen import folder
from mhc_export.codegen.build import build as build_library
from mhc_export.codegen.libraries import plan_for
from mhc_export.codegen.plan import Plan, Target
from mhc_export.codegen.render import parts_of, render
from mhc_export.errors import InputError
from mhc_export.spec import DType, Size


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
