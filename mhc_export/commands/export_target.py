"""The part of `export --target` that fits a model to its runtime, and builds its library."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from mhc_export.capture.result import Captured
from mhc_export.codegen import build
from mhc_export.codegen.libraries import library_beside, plan_in
from mhc_export.commands.collector import building_graphs
from mhc_export.errors import InputError
from mhc_export.files import output_file, staging_dir, user_path
from mhc_export.fusion import Fused, fuse, shared_keys
from mhc_export.onnx.cache_inputs import cache_inputs
from mhc_export.options import LoadOptions, Target
from mhc_export.runtimes import Backend
from mhc_export.spec import DOMAIN, DType
from mhc_export.tensorrt.rewrite import rewrite_for_tensorrt
from mhc_export.toolchain import gpu
from mhc_export.trace.tracing import Traced
from mhc_export.translator.convert import convert


@dataclass(frozen=True)
class Deployment:
    """The runtime that a file is made for. With no `target`, the file is standard ONNX."""

    target: Target | None
    archs: tuple[str, ...]

    @classmethod
    def of(cls, target: Target | str | None, archs: Sequence[str], inline: bool) -> "Deployment":
        """Check the options of an export. Raises InputError if they do not fit together."""
        if target is not None and target not in list(Target):
            raise InputError(f"--target {target!r} is not one of {', '.join(Target)}.")
        if target and inline:
            raise InputError("--inline leaves nothing for the library of --target. Give only one.")
        if archs and target in (None, Target.CPU):
            raise InputError("--arch is for GPUs: give --target cuda or --target tensorrt.")
        if target in (Target.CUDA, Target.TENSORRT) and not (archs or gpu.gpu_archs()):
            raise InputError("This machine has no GPU. Name the one to build for: --arch sm_90.")
        gpu.parse_archs(archs)
        return cls(None if target is None else Target(target), tuple(archs))

    @property
    def backend(self) -> Backend:
        """The backend that checks the file: its own runtime, if this machine has the device."""
        here = self.target is Target.CPU or (
            self.target and gpu.is_here(gpu.parse_archs(self.archs))
        )
        return Backend(str(self.target)) if here else Backend.PORTABLE

    def loading(self, model: object, options: LoadOptions) -> LoadOptions:
        """Return the options to load `model` with. For the CPU, a checkpoint is loaded in fp32.

        That runtime computes in fp32. The weights still stay in the file as they are stored.
        """
        chosen = options.dtype or options.factory or options.only_mhc
        if self.target is not Target.CPU or chosen or not isinstance(model, str | os.PathLike):
            return options
        path = user_path(model)
        config = (path if path.is_dir() else path.parent) / "config.json"
        is_checkpoint = config.exists() or not path.exists()  # the latter is a hub id
        return replace(options, dtype=DType.FP32) if is_checkpoint else options

    def unrunnable(self, model: ir.Model) -> tuple[str, ...]:
        """Return the target's own ops in `model`, if the check cannot run them on this machine."""
        nodes = model.graph.all_nodes() if self.backend is Backend.PORTABLE else ()
        return tuple(sorted({n.op_type for n in nodes if n.domain not in ("", DOMAIN)}))

    def library(self, model: ir.Model) -> Path | None:
        """Build the library that `model` needs, and return its path in the cache, or None."""
        plan = self.target and plan_in(model, self.target, archs=self.archs)
        return build.library(plan) if plan else None


@building_graphs()
def fitted(
    traced: Traced, captured: Captured, target: Target | None
) -> tuple[ir.Model, Fused | None]:
    """Translate the model for `target`, still without guards. Also return what was fused in it."""
    model = convert(traced, captured, target)
    if target is Target.TENSORRT:
        rewrite_for_tensorrt(model)
    fused = fuse(model, target)
    if target is Target.CPU and (count := shared_keys.fuse(model)) and fused:
        layers = sum(str(value.name).endswith(".key") for value in cache_inputs(model))
        count += fused.attention
        fused = replace(fused, attention=count, unfused=fused.unfused if count < layers else None)
    return model, fused


@contextmanager
def published_beside(library: Path | None, model: Path) -> Iterator[Path | None]:
    """Yield the library's final name, and copy it next to `model` if the block succeeds."""
    if library is None:
        yield None
        return
    beside = output_file(library_beside(model))
    with staging_dir(beside) as folder:
        draft = shutil.copyfile(library, folder / beside.name)
        yield beside
        draft.replace(beside)
