"""`package`: one model's folder in a repository for Triton Inference Server."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import onnx_ir as ir

from mhc_export.codegen import build
from mhc_export.codegen.libraries import plan_for
from mhc_export.codegen.parts.tensorrt import static_library
from mhc_export.codegen.plan import Plan, Target
from mhc_export.commands.engine import engine as build_engine
from mhc_export.errors import InputError
from mhc_export.files import keeping_inputs, note_input, staging_dir, user_path
from mhc_export.onnx import nodes, provenance, storage
from mhc_export.runtimes import Backend
from mhc_export.serving import batching, fitness
from mhc_export.serving.pbtxt import Settings, config_text, on_gpu
from mhc_export.tensorrt import profile

_LARGEST = (1 << 31) - 1  # Triton's counts are 32-bit


@dataclass(frozen=True)
class PackageReport:
    """What `package` wrote, and how to serve it."""

    folder: Path  # the model's, inside the repository
    backend: Backend
    library: Path | None
    max_batch_size: int
    command: str  # starts the server
    server: str  # the releases of Triton that can serve it, such as "24.06 or later"
    notes: tuple[str, ...]  # why batching is off, what was not checked, and limits of size

    def lines(self) -> list[str]:
        """The report as text."""
        batches = (
            f"batches of up to {self.max_batch_size}" if self.max_batch_size else "no batching"
        )
        return [
            *self.notes,
            f"{self.folder}: {self.backend}, {batches}. To serve it, on Triton {self.server}:",
            f"  {self.command}",
        ]


@keeping_inputs()
def package(
    model: Path | str,
    out: Path | str,
    *,
    backend: Backend | str = Backend.CPU,
    name: str | None = None,
    max_batch_size: int | None = None,
    queue_delay_us: int = 100,
    instances: int = 1,
    gpus: Sequence[int] = (),
    shapes: Sequence[str] = (),
    archs: Sequence[str] = (),
    engine: Path | str | None = None,
    tensorrt_include: Path | str | None = None,
    served_from: str | None = None,
) -> PackageReport:
    """Add an exported model, with its kernels, to a repository for Triton Inference Server.

    Args:
        model: The ONNX file.
        out: The repository's folder. A model that is already in it is never replaced.
        backend: "tensorrt", or how ONNX Runtime runs the mHC ops: "cpu", "cuda" or "portable".
        name: The model's name on the server. By default it is the file's.
        max_batch_size: The most rows that the server joins, or 0 for no batching. By default
            there is batching only if the rows were proven to be independent.
        queue_delay_us: How long a request may wait for others to join its batch.
        instances: Copies of the model on each GPU, or on the CPU.
        gpus: The indices of the server's GPUs to use. By default it uses all.
        shapes: For TensorRT, the sizes of axes, such as "seq=1:256:4096".
        archs: The server's GPUs, such as "sm_90". By default they are this machine's.
        engine: An engine that was built from `model` with these `shapes`. By default one is built.
        tensorrt_include: The folder of TensorRT's headers.
        served_from: The repository's path on the server. By default it is `out`.

    Raises:
        InputError: The options do not fit, or the server could not load the model or the engine.
        UnavailableError: A compiler, TensorRT or a GPU is missing, or the backend lacks a kernel.
    """
    model, out, backend = user_path(model), user_path(out), Backend(backend)
    if backend is not Backend.TENSORRT and (shapes or engine or tensorrt_include):
        raise InputError("--shape, --engine and --tensorrt-include need --backend tensorrt.")
    if not on_gpu(backend) and (gpus or archs):
        raise InputError("--gpu and --arch need --backend cuda or tensorrt.")
    _check_numbers("--instances", 1, [instances])
    _check_numbers("--max-batch-size", 0, [max_batch_size or 0])
    _check_numbers("--queue-delay-us", 0, [queue_delay_us])
    _check_numbers("--gpu", 0, gpus)
    engine = user_path(engine) if engine else None
    note_input(engine)
    folder = _new_folder(out, model.stem if name is None else name)
    root = _server_path(out, served_from, backend)

    onnx, given, plan = storage.load(model), profile.parse(shapes), None
    provenance.require_runtime(onnx, model, backend)
    if backend is not Backend.PORTABLE and list(nodes.mhc_nodes(onnx)):
        include = None if tensorrt_include is None else user_path(tensorrt_include)
        plan = plan_for(model, Target(backend.value), archs, include)
    if engine:
        fitness.check_versions(engine, plan)
    served = str(root / folder.name / plan.library_file) if plan else None
    try:
        axis, spans = batching.first_axis(onnx), {}
        if backend is Backend.TENSORRT:
            if axis and max_batch_size and axis not in given and not engine:
                given[axis] = profile.Span(1, 1, max_batch_size)
            spans = profile.Axes(onnx).choose(given)
        batches = batching.choose(onnx, max_batch_size, spans.get(axis or ""))
        settings = Settings(
            name=folder.name,
            backend=backend,
            max_batch_size=batches.size,
            queue_delay_us=queue_delay_us,
            instances=instances,
            gpus=tuple(dict.fromkeys(gpus)),
            op_library=None if backend is Backend.TENSORRT else served,
            fixed={axis: span.min for axis, span in spans.items() if span.min == span.max},
        )
        config = config_text(onnx, settings)
    except InputError as error:
        raise InputError(f"{model}: {error}") from error

    with staging_dir(folder) as scratch:
        draft = scratch / folder.name
        (draft / "1").mkdir(parents=True)
        if backend is Backend.TENSORRT:
            options = [f"{axis}={span}" for axis, span in given.items()]
            notes = _add_engine(draft, model, plan, engine, options, archs)
        else:
            notes = _add_onnx(draft, onnx, model, plan, settings, archs)
        (draft / "config.pbtxt").write_text(config, "ascii")
        server = fitness.server_needed(onnx, backend, draft / "1" / "model.plan")
        draft.rename(folder)
    command = ["tritonserver", f"--model-repository={root}"]
    if served and backend is Backend.TENSORRT:
        command.append(f"--backend-config=tensorrt,plugins={served}")
    return PackageReport(
        folder=folder,
        backend=backend,
        library=folder / plan.library_file if plan else None,
        max_batch_size=settings.max_batch_size,
        command=shlex.join(command),
        server=server,
        notes=tuple(filter(None, [batches.note, *notes])),
    )


def _check_numbers(option: str, least: int, numbers: Sequence[int]) -> None:
    for number in numbers:
        if not least <= number <= _LARGEST:
            raise InputError(f"{option} {number} is outside {least} to {_LARGEST}.")


def _new_folder(out: Path, name: str) -> Path:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}", name):
        raise InputError(
            f"{name!r} cannot name a model in a URL. Give --name, of letters, digits and _ . -"
        )
    if (out / name).exists() or (out / name).is_symlink():
        raise InputError(f"{out / name}: exists already. Remove it, or give another --name.")
    return out / name


def _server_path(out: Path, served_from: str | None, backend: Backend) -> PurePosixPath:
    """Triton opens libraries by their absolute paths."""
    root = PurePosixPath(out.resolve() if served_from is None else served_from)
    if not root.is_absolute():
        raise InputError(f"--served-from {served_from!r} is not an absolute path such as /models.")
    if backend is Backend.TENSORRT and ";" in str(root):
        raise InputError(
            f"{root}: Triton splits plugins' paths at ';'. Give another --served-from."
        )
    return root


def _add_onnx(
    draft: Path,
    onnx: ir.Model,
    model: Path,
    plan: Plan | None,
    settings: Settings,
    archs: Sequence[str],
) -> list[str]:
    library = shutil.copyfile(build.library(plan), draft / plan.library_file) if plan else None
    notes = fitness.check_onnx(onnx, model, library, settings, archs)
    if settings.backend is Backend.CUDA and fitness.guard_sizes(onnx):
        ir.save(onnx, draft / "1" / "model.onnx", format="protobuf")
    else:
        shutil.copyfile(model, draft / "1" / "model.onnx")
    for data in storage.data_files(model):
        target = draft / "1" / os.path.relpath(data, model.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(data, target)
    return notes


def _add_engine(
    draft: Path,
    model: Path,
    plan: Plan | None,
    engine: Path | None,
    shapes: Sequence[str],
    archs: Sequence[str],
) -> list[str]:
    """The server only opens a library, so it gets the build that registers itself."""
    target = draft / "1" / "model.plan"
    if engine:
        shutil.copyfile(engine, target)
    else:
        include = plan.tensorrt_include if plan else None
        built = build_engine(model, target, shapes=shapes, archs=archs, tensorrt_include=include)
        if built.library:
            built.library.unlink()
    library = shutil.copyfile(static_library(plan), draft / plan.library_file) if plan else None
    return fitness.check_engine(engine, library, archs) if engine else []
