"""`package`: one model, whole or in stages, in a repository for Triton Inference Server."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import onnx_ir as ir

from mhc_export.codegen import build
from mhc_export.codegen.libraries import plan_in
from mhc_export.codegen.parts.tensorrt import static_library
from mhc_export.codegen.plan import Plan
from mhc_export.commands.engine import engine as build_engine
from mhc_export.errors import InputError
from mhc_export.files import keeping_inputs, note_input, staging_dir, user_path
from mhc_export.onnx import provenance, storage
from mhc_export.options import Target
from mhc_export.runtimes import Backend
from mhc_export.serving import batching, fitness, kept_cache
from mhc_export.serving.pbtxt import Conversations, Settings, config_text, ensemble_text, on_gpu
from mhc_export.serving.stages import cut, shape_options, with_derived
from mhc_export.tensorrt import profile
from mhc_export.toolchain import gpu

_LARGEST = (1 << 31) - 1  # Triton's counts are 32-bit
_IDLE_SECONDS = 300


@dataclass(frozen=True)
class Stage:
    """One of the models that an ensemble runs in a row."""

    folder: Path
    weight_bytes: int
    gpus: tuple[int, ...]

    def __str__(self) -> str:
        where = f", on GPU {' and '.join(map(str, self.gpus))}" if self.gpus else ""
        return f"{self.folder}: {self.weight_bytes / 1e6:,.1f} MB of weights{where}"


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
    stages: tuple[Stage, ...] = ()  # none if there is no ensemble
    conversations: int = 0  # how many caches each copy of the model keeps

    def lines(self) -> list[str]:
        """The report as text."""
        batches = (
            f"batches of up to {self.max_batch_size}" if self.max_batch_size else "no batching"
        )
        if self.conversations:
            batches = f"keeps the caches of {self.conversations} conversations"
        return [
            *self.notes,
            *map(str, self.stages),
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
    if backend is not Backend.TENSORRT and (shapes or engine or tensorrt_include):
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
    folder = _new_folder(out, model.stem if name is None else name)
    root = _server_path(out, served_from, backend)

    onnx, given, plan = storage.load(model), profile.parse(shapes), None
    provenance.require_runtime(onnx, model, backend)
    if backend is not Backend.PORTABLE:
        include = None if tensorrt_include is None else user_path(tensorrt_include)
        plan = plan_in(onnx, Target(backend.value), archs=tuple(archs), tensorrt_include=include)
    if engine:
        fitness.check_versions(engine, plan)
    served = str(root / folder.name / plan.library_file) if plan else None
    try:
        if kept:
            kept_cache.check(onnx)
        spans = {}
        if backend is Backend.TENSORRT:
            spans = _spans(onnx, given, None if engine else max_batch_size, kept)
        parts = cut(onnx, stages) if stages > 1 else [onnx]
        spans = with_derived(spans, parts)
        batches = _batches(onnx, parts, 0 if kept else max_batch_size, spans)
        settings = Settings(
            name=folder.name,
            backend=backend,
            max_batch_size=batches.size,
            queue_delay_us=queue_delay_us,
            instances=instances,
            gpus=tuple(dict.fromkeys(gpus)),
            op_library=None if backend is Backend.TENSORRT else served,
            fixed={axis: span.min for axis, span in spans.items() if span.min == span.max},
            conversations=kept,
        )
        # Outside an ensemble, ONNX Runtime's backend moves each output to the host, states too.
        ensemble = stages > 1 or bool(kept and backend is Backend.CUDA)
        members = _stage_settings(out, settings, stages) if ensemble else [settings]
        for part in parts if kept else ():
            kept_cache.keep(part)
        configs = {m.name: config_text(part, m) for part, m in zip(parts, members, strict=True)}
        if ensemble:
            steps = dict(zip(configs, parts, strict=True))
            configs[folder.name] = ensemble_text(onnx, steps, settings)
    except InputError as error:
        raise InputError(f"{model}: {error}") from error
    weights = [storage.weight_bytes(part) for part in parts]
    if on_gpu(backend) and not engine:
        gpu.require_room(model, weights, gpu.parse_archs(archs))
    if backend is Backend.TENSORRT and not engine:
        fitness.require_builder(takes_engine=stages == 1 and not kept)

    notes = [batches.note, _note_on_memory(onnx, settings, stages)]
    if backend is Backend.CUDA:
        notes += fitness.limit_of_size(onnx, model, batches.size)
    with staging_dir(folder) as scratch:
        for member, config in configs.items():
            (scratch / member / "1").mkdir(parents=True)
            (scratch / member / "config.pbtxt").write_text(config, "ascii")
        library = _add_library(scratch / folder.name, plan) if plan else None
        for part, member in zip(parts, configs, strict=False):
            version = scratch / member / "1"
            if backend is not Backend.TENSORRT:
                notes += fitness.check_onnx(part, model, library, backend, archs)
                _add_onnx(version, part, model, backend, changed=stages > 1 or bool(kept))
            elif engine:
                shutil.copyfile(engine, version / "model.plan")
                notes += fitness.check_engine(engine, library, archs)
            else:
                _add_engine(version, part, model, plan, spans, archs)
        server = fitness.server_needed(onnx, backend, version / "model.plan")
        _publish(scratch, out, list(configs))
    command = ["tritonserver", f"--model-repository={root}"]
    if served and backend is Backend.TENSORRT:
        command.append(f"--backend-config=tensorrt,plugins={served}")
    listed = (Stage(out / m.name, size, m.gpus) for m, size in zip(members, weights, strict=True))
    return PackageReport(
        folder=folder,
        backend=backend,
        library=folder / plan.library_file if plan else None,
        max_batch_size=settings.max_batch_size,
        command=shlex.join(command),
        server=server,
        notes=tuple(dict.fromkeys(filter(None, notes))),
        stages=tuple(listed) if ensemble else (),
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


def _spans(
    onnx: ir.Model,
    given: Mapping[str, profile.Span],
    max_batch_size: int | None,
    kept: Conversations | None,
) -> dict[str, profile.Span]:
    """The sizes of an engine: those `given`, and for the first axis those that the server uses."""
    axis, rows = (profile.BATCH, 1) if kept else (batching.first_axis(onnx), max_batch_size)
    first = {axis: profile.Span(1, 1, rows)} if axis and rows else {}
    spans = profile.EngineAxes(onnx).choose({**first, **given})
    return kept_cache.with_counter(spans) if kept else spans


def _batches(
    onnx: ir.Model,
    parts: Sequence[ir.Model],
    asked: int | None,
    spans: Mapping[str, profile.Span],
) -> batching.Batching:
    """The batching of the whole model, if each of its `parts` can join requests too."""
    axis = batching.first_axis(onnx)
    batches = batching.choose(onnx, asked, spans.get(axis or ""))
    if batches.size and any(batching.first_axis(part) != axis for part in parts):
        cause = f"a tensor that passes between its stages does not start with the axis {axis}"
        if asked:
            raise InputError(f"cannot be batched, as {cause}. Leave out --max-batch-size.")
        return batching.Batching(0, f"Batching is off, as {cause}.")
    return batches


def _stage_settings(out: Path, whole: Settings, count: int) -> list[Settings]:
    """The settings of each stage, which has a name and GPUs of its own."""
    gpus = whole.gpus or (tuple(range(count)) if on_gpu(whole.backend) and count > 1 else ())
    if len(gpus) % count:
        raise InputError(
            f"{count} stages cannot share {len(gpus)} GPUs evenly. Give one --gpu for each stage, "
            "or the same number for each."
        )
    names = (_new_folder(out, f"{whole.name}_stage{index + 1}").name for index in range(count))
    return [replace(whole, name=name, gpus=gpus[index::count]) for index, name in enumerate(names)]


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


def _note_on_memory(onnx: ir.Model, settings: Settings, stages: int) -> str | None:
    """What makes the server copy more than it must."""
    if kept_cache.states_of(onnx) and not settings.conversations:
        return "Each request carries the whole cache. With --conversations the server keeps it."
    if on_gpu(settings.backend) and (stages > 1 or settings.conversations):
        return (
            "Triton holds caches, and tensors between stages, in a pool of 64 MB on each GPU, and "
            "the rest on the host. Raise that with --cuda-memory-pool-byte-size=GPU:BYTES."
        )
    return None


def _add_library(draft: Path, plan: Plan) -> Path:
    """The server only opens TensorRT's plugins, so it gets the build that registers itself."""
    built = static_library(plan) if plan.target is Target.TENSORRT else build.library(plan)
    return shutil.copyfile(built, draft / plan.library_file)


def _add_onnx(version: Path, onnx: ir.Model, model: Path, backend: Backend, changed: bool) -> None:
    """Write `onnx`, which was read from `model`. If it is still the same, copy its files."""
    if (backend is Backend.CUDA and fitness.guard_sizes(onnx)) or changed:
        storage.save(onnx, version / "model.onnx")
        return
    shutil.copyfile(model, version / "model.onnx")
    for data in storage.data_files(model):
        target = version / os.path.relpath(data, model.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(data, target)


def _add_engine(
    version: Path,
    onnx: ir.Model,
    model: Path,
    plan: Plan | None,
    spans: Mapping[str, profile.Span],
    archs: Sequence[str],
) -> None:
    """Build `onnx`, which is `model` or was made from it."""
    include, shapes = plan.tensorrt_include if plan else None, shape_options(onnx, spans)
    with storage.variant(onnx, model) as file:
        try:
            built = build_engine(
                file, version / "model.plan", shapes=shapes, archs=archs, tensorrt_include=include
            )
        except InputError as error:
            source = f"{model}, as {version.parent.name}"
            raise InputError(str(error).replace(str(file), source)) from error
    if built.library:
        built.library.unlink()


def _publish(scratch: Path, out: Path, names: Sequence[str]) -> None:
    """Move all of these folders into the repository in order, or none of them."""
    with ExitStack() as undo:
        for name in names:
            (scratch / name).rename(out / name)
            undo.callback((out / name).rename, scratch / name)
        undo.pop_all()
