"""`kernels`: a stand-alone CMake project for a model or a size, and its library."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mhc_export.codegen import folder
from mhc_export.codegen.build import build as build_library
from mhc_export.codegen.libraries import plan_for, specs_in
from mhc_export.codegen.parts.cuda import with_tuning
from mhc_export.codegen.plan import Plan
from mhc_export.codegen.render import parts_of, render
from mhc_export.errors import InputError
from mhc_export.files import keeping_inputs, user_path
from mhc_export.options import Target
from mhc_export.spec import OPS, DType, Size, Spec

if TYPE_CHECKING:
    from mhc_export.tuning.tuner import TuningReport

# What `tune` measures when there is no model to say which ops it uses.
_USUAL_OPS = ("MhcPostPreNorm", "MhcPostPre", "MhcPostHeadNorm", "MhcHead")


@dataclass(frozen=True)
class KernelsReport:
    """What `kernels` wrote."""

    project: Path
    library: Path | None  # None if it was not built
    target: Target
    sizes: tuple[Size, ...]
    ops: tuple[str, ...]
    graph: Path | None  # for TensorRT: the model without function bodies
    tuning: "TuningReport | None" = None


@keeping_inputs()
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
    tune: bool = False,
) -> KernelsReport:
    """Write the kernels for an ONNX `model`, or for `m`, `h` and `dtype`, to the folder `out`.

    A built library is taken from the cache if it is there. No file of the user's is replaced.

    Args:
        model: An exported file. Or give `m` streams of width `h` and their `dtype` (fp32).
        out: The folder for the CMake project and its library.
        target: "cpu" or "cuda" for ONNX Runtime, or "tensorrt".
        archs: GPU architectures such as "sm_90". By default, those of this machine's GPUs.
        build: Whether to build the library too.
        tensorrt_include: The folder that holds NvInfer.h.
        tune: Check and time more CUDA schedules on this machine's GPU, and build the fastest in.

    Raises:
        InputError: The arguments or the file are wrong, or a file of the user's is in the way.
        UnavailableError: A compiler or header is missing, or `tune` finds no GPU.
        MismatchError: `tune` found that the untuned kernels are wrong on this GPU.
    """
    out, target = user_path(out), Target(target)
    model = None if model is None else user_path(model)
    if tune and target is Target.CPU:
        raise InputError("--tune is for GPUs: give --target cuda or --target tensorrt.")
    if archs and target is Target.CPU:
        raise InputError("--arch is for GPUs: a CPU library picks its instructions at run time.")
    include = None if tensorrt_include is None else user_path(tensorrt_include)
    if include and target is not Target.TENSORRT:
        raise InputError("--tensorrt-include needs --target tensorrt.")
    if model is not None and (m, h, dtype) == (None, None, None):
        plan = plan_for(model, target, archs, include)
    elif model is None and m is not None and h is not None:
        size = Size(m, h, DType(dtype or DType.FP32))
        plan = Plan(target, (size,), archs=tuple(archs), tensorrt_include=include)
    else:
        raise InputError("Give either an ONNX file, or -M and -H (and --dtype, if not fp32).")

    parts = parts_of(plan)
    project = render(plan, parts)
    folder.check(out, project)
    found = None
    if tune:
        from mhc_export.tuning import tuner

        specs = specs_in(model) if model else [Spec(OPS[name], size) for name in _USUAL_OPS]
        tuning, found = tuner.tune(specs, archs)
        parts = with_tuning(plan, parts, tuning)
        project = render(plan, parts)
    if build:
        project[plan.library_file] = build_library(plan, parts, project).read_bytes()
    folder.write(out, project)
    library = out / plan.library_file if build else None
    graph = None
    if model is not None and target is Target.TENSORRT:
        from mhc_export.tensorrt.graph import write_copy

        graph = write_copy(model, out)
    ops = tuple(op.name for op in plan.ops)
    return KernelsReport(out, library, target, plan.sizes, ops, graph, found)
