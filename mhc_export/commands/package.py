"""`package`: adds a model, whole or in stages, to a repository for Triton Inference Server."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from mhc_export.codegen.libraries import plan_in
from mhc_export.commands.engine import engine as build_engine
from mhc_export.commands.package_report import PackageReport, Stage
from mhc_export.errors import InputError
from mhc_export.files import keeping_inputs, note_input, user_path
from mhc_export.onnx import provenance, storage
from mhc_export.options import Target
from mhc_export.runtimes import Backend
from mhc_export.serving import fitness, kept_cache, repository
from mhc_export.serving.layout import engine_spans, lay_out
from mhc_export.serving.pbtxt import Conversations, ServerSettings, on_gpu
from mhc_export.serving.repository import ENGINE_FILE, ONNX_FILE, VERSION
from mhc_export.serving.stages import shape_options
from mhc_export.tensorrt import profile
from mhc_export.toolchain import gpu

_LARGEST = (1 << 31) - 1  # Triton's counts are 32-bit
_IDLE_SECONDS = 300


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
    stages: int = 1,
    conversations: int = 0,
    idle_seconds: int | None = None,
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
        gpus: The indices of the server's GPUs to use. By default a whole model uses all, and each
            stage one. Stages take them in turn.
        shapes: For TensorRT, the sizes of axes, such as "seq=1:256:4096".
        archs: The server's GPUs, such as "sm_90". By default they are this machine's.
        engine: An engine that was built from `model` with these `shapes`. By default one is built.
        tensorrt_include: The folder of TensorRT's headers.
        served_from: The repository's path on the server. By default it is `out`.
        stages: Cut the model at its sites into this many models of about equal weight, with one
            ensemble over them that takes the same requests.
        conversations: Let the server keep the KV cache, for this many conversations at once on
            each copy. With 0 the cache travels in each request and response.
        idle_seconds: How long a conversation keeps its place with no request. By default 300.

    Raises:
        InputError: The options do not fit, the weights do not fit the GPU, or the server could
            not load the model or the engine.
        UnavailableError: A compiler, TensorRT or a GPU is missing, or the backend lacks a kernel.
    """
    model, out, backend = user_path(model), user_path(out), Backend(backend)
    tensorrt = backend is Backend.TENSORRT
    if not tensorrt and (shapes or engine or tensorrt_include):
        raise InputError("--shape, --engine and --tensorrt-include need --backend tensorrt.")
    if not on_gpu(backend) and (gpus or archs):
        raise InputError("--gpu and --arch need --backend cuda or tensorrt.")
    _check_numbers("--instances", 1, [instances])
    _check_numbers("--max-batch-size", 0, [max_batch_size or 0])
    _check_numbers("--queue-delay-us", 0, [queue_delay_us])
    _check_numbers("--gpu", 0, gpus)
    _check_numbers("--stages", 1, [stages])
    kept = _conversations(conversations, idle_seconds, max_batch_size)
    if engine and (stages > 1 or kept):
        raise InputError(
            "--stages and --conversations build their own engines. Leave out --engine."
        )
    engine = user_path(engine) if engine else None
    note_input(engine)
    include = None if tensorrt_include is None else user_path(tensorrt_include)
    folder = repository.new_folder(out, model.stem if name is None else name)
    root = repository.server_path(out, served_from, backend)

    onnx, given, plan = storage.load(model), profile.parse(shapes), None
    provenance.require_runtime(onnx, model, backend)
    if backend is not Backend.PORTABLE:
        plan = plan_in(onnx, Target(backend.value), archs=tuple(archs), tensorrt_include=include)
    if engine:
        fitness.check_versions(engine, plan)
    served_library = str(root / folder.name / plan.library_file) if plan else None
    settings = ServerSettings(
        name=folder.name,
        backend=backend,
        queue_delay_us=queue_delay_us,
        instances=instances,
        gpus=tuple(dict.fromkeys(gpus)),
        op_library=None if tensorrt else served_library,
        conversations=kept,
    )
    try:
        if kept:
            kept_cache.check(onnx)
        rows = None if engine else max_batch_size  # a given engine has its sizes already
        spans = engine_spans(onnx, given, rows, bool(kept)) if tensorrt else {}
        layout = lay_out(onnx, settings, stages, max_batch_size, spans)
    except InputError as error:
        raise InputError(f"{model}: {error}") from error

    rewritten = stages > 1 or bool(kept)
    members = [
        Stage(out / own.name, storage.weight_bytes(part), own.gpus) for part, own in layout.members
    ]
    if on_gpu(backend) and not engine:
        gpu.require_room(model, [each.weight_bytes for each in members], gpu.parse_archs(archs))
    if tensorrt and not engine:
        fitness.require_builder(takes_engine=not rewritten)
    notes = [layout.batches.note, fitness.note_on_copies(onnx, settings, stages)]
    if backend is Backend.CUDA:
        notes += fitness.limit_of_size(onnx, model, layout.batches.size)

    with repository.drafted(out, layout.configs) as draft:
        library = repository.add_library(draft / folder.name, plan) if plan else None
        for part, own in layout.members:
            version = draft / own.name / VERSION
            if engine:
                shutil.copyfile(engine, version / ENGINE_FILE)
                notes += fitness.check_engine(engine, library, archs)
            elif tensorrt:
                _add_engine(version, part, model, layout.spans, archs, include)
            else:
                notes += fitness.check_onnx(part, model, library, backend, archs)
                guarded = backend is Backend.CUDA and fitness.guard_sizes(part)
                if guarded or rewritten:
                    storage.save(part, version / ONNX_FILE)
                else:
                    repository.copy_onnx(model, version)
        server = fitness.server_needed(onnx, backend, version / ENGINE_FILE)
    return PackageReport(
        folder=folder,
        backend=backend,
        library=folder / plan.library_file if plan else None,
        max_batch_size=layout.batches.size,
        command=repository.start_command(root, served_library if tensorrt else None),
        server=server,
        notes=tuple(dict.fromkeys(filter(None, notes))),
        stages=tuple(members) if layout.has_ensemble else (),
        conversations=conversations,
    )


def _conversations(
    most: int, idle_seconds: int | None, max_batch_size: int | None
) -> Conversations | None:
    _check_numbers("--conversations", 0, [most])
    if not most:
        if idle_seconds is not None:
            raise InputError("--idle-seconds needs --conversations.")
        return None
    if max_batch_size:
        raise InputError("The server cannot join conversations. Leave out --max-batch-size.")
    idle_seconds = _IDLE_SECONDS if idle_seconds is None else idle_seconds
    _check_numbers("--idle-seconds", 1, [idle_seconds])
    return Conversations(most, idle_seconds)


def _check_numbers(option: str, least: int, numbers: Sequence[int]) -> None:
    for number in numbers:
        if not least <= number <= _LARGEST:
            raise InputError(f"{option} {number} is outside {least} to {_LARGEST}.")


def _add_engine(
    version: Path,
    onnx: ir.Model,
    model: Path,
    spans: Mapping[str, profile.Span],
    archs: Sequence[str],
    include: Path | None,
) -> None:
    """Build the engine of `onnx`, which is the file `model` or a stage of it, into `version`."""
    shapes = shape_options(onnx, spans)
    with storage.variant(onnx, model) as file:
        try:
            built = build_engine(
                file, version / ENGINE_FILE, shapes=shapes, archs=archs, tensorrt_include=include
            )
        except InputError as error:  # name the user's file, and not the temporary one
            source = f"{model}, as {version.parent.name}"
            raise InputError(str(error).replace(str(file), source)) from error
    if built.library:  # the server loads the build that registers itself
        built.library.unlink()
