"""Finds or builds a model's plugin library, and loads it into TensorRT."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mhc_export.codegen import build
from mhc_export.codegen.libraries import ask_library, library_in, loader_name, plan_of, require_ops
from mhc_export.errors import InputError
from mhc_export.options import Target
from mhc_export.spec import DOMAIN_VERSION, Spec
from mhc_export.toolchain.gpu import check_driver_for_nvcc
from mhc_export.toolchain.nvcc import find_nvcc

_REMEDY = "Build one with `mhc-export kernels MODEL.onnx --target tensorrt`."


def library_for(
    specs: Sequence[Spec],
    given: Path | None,
    archs: Sequence[str] = (),
    include: Path | None = None,
) -> Path | None:
    """Return a library that has these ops: the `given` one, or else one built in the cache.

    Returns None if there are no ops. Raises InputError if the `given` library lacks one.
    """
    if not specs:
        return None
    if given is not None:
        library = library_in(given, Target.TENSORRT)
        require_ops(library, specs)
        return library
    check_driver_for_nvcc(find_nvcc().version[0])
    plan = plan_of(specs, Target.TENSORRT, archs=tuple(archs), tensorrt_include=include)
    return build.library(plan)


def load(registry: Any, library: Path, major: int, specs: Iterable[Spec] = ()) -> None:
    """Load `library` into the `registry` of TensorRT `major`. It must serve all of `specs`.

    Give it a builder's or a runtime's own registry. A registry refuses a library that repeats one
    of its plugins, so in the global one the libraries of two models could clash.
    """
    built_for = ask_library(library, "MhcTensorRtMajor", "TensorRT", _REMEDY)
    if built_for != major:
        raise InputError(
            f"{library}: was built with the headers of TensorRT {built_for}, and this is TensorRT "
            f"{major}. Build it again, with --tensorrt-include set to this version's headers."
        )
    # A library that registers itself is refused here, and its plugins are found all the same.
    registry.load_library(loader_name(library))
    for spec in specs:
        if registry.get_creator(spec.op.name, str(DOMAIN_VERSION), spec.size.namespace) is None:
            raise InputError(f"{library}: has no {spec.op.name} for {spec.size}. {_REMEDY}")
