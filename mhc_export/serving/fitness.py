"""Checks that the server will load what is packaged, as far as this machine can tell.

Each check raises if it finds a fault, and returns notes on what it could not try.
"""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from mhc_export.codegen.plan import Plan
from mhc_export.errors import InputError, UnavailableError
from mhc_export.onnx.cache_inputs import cache_inputs
from mhc_export.onnx.volumes import all_values
from mhc_export.runtimes import Backend, UnsupportedOp, ort_session, providers
from mhc_export.serving.batching import first_axis
from mhc_export.serving.pbtxt import ServerSettings, on_gpu
from mhc_export.tensorrt import bindings, engine_file, loading
from mhc_export.tensorrt.profile import BATCH, EngineAxes
from mhc_export.toolchain import tensorrt_headers
from mhc_export.toolchain.gpu import is_here, parse_archs

_OLDEST_SERVER = "24.06"  # the first with ONNX Runtime 1.18, and with `cuda` options in a config
_BF16_SERVER = "26.03"  # the first whose ONNX Runtime backend takes bf16
_LONGEST = 1 << 20  # a limit beyond this is not worth a note


def check_onnx(
    model: ir.Model, path: Path, library: Path | None, backend: Backend, archs: Sequence[str]
) -> list[str]:
    """Load `model`, which was read from `path`, on the provider that will serve it."""
    on_cuda = backend is Backend.CUDA
    if on_cuda and not is_here(parse_archs(archs)):
        return ["Loading was not tried: this machine has no such GPU."]
    try:
        providers.check_loading(model, path, backend, library)
    except UnsupportedOp as error:
        remedy = "." if on_cuda else ", or package it with --backend cuda."
        raise UnsupportedOp(f"{error} Export it with --dtype fp32{remedy}") from error
    except UnavailableError as error:
        return [f"Loading was not tried: {error}"]
    return []


def require_builder(takes_engine: bool) -> None:
    """Raise UnavailableError unless this machine can build an engine that the server loads.

    `engine` would offer TensorRT-RTX instead, whose engines the server refuses.
    """
    try:
        bindings.on_gpu()
    except UnavailableError as error:
        given = ", give an --engine that was built there" if takes_engine else ""
        raise UnavailableError(
            f"{error} Package the model on the server's kind of GPU{given}, or use --backend cuda."
        ) from error


def guard_sizes(model: ir.Model) -> bool:
    """Make `model` refuse sizes that the CUDA provider cannot index. Tell if that changed it."""
    return ort_session.indexed_in_32_bits(model).guard(model)


def check_versions(engine: Path, plan: Plan | None) -> None:
    """Refuse a user's engine that the server's TensorRT, or the plugins of `plan`, do not suit."""
    version = engine_file.standard_version(engine)
    if plan:
        headers = tensorrt_headers.version_in(tensorrt_headers.include_dir(plan.tensorrt_include))
        if headers and headers.major != version.major:
            raise InputError(
                f"{engine}: was built by TensorRT {version}, and its plugins would be built for "
                f"{headers}. Set --tensorrt-include to the headers of the engine's version."
            )


def check_engine(engine: Path, library: Path | None, archs: Sequence[str]) -> list[str]:
    """Load a user's engine with the plugins that will serve it."""
    try:
        here = bindings.on_gpu().version
    except UnavailableError:
        here = None
    if here != engine_file.standard_version(engine) or not is_here(parse_archs(archs)):
        return ["Loading was not tried: this machine lacks the engine's GPU or its TensorRT."]
    if problem := loading.fresh_process_problem(engine, library, bindings.Edition.STANDARD):
        raise InputError(f"{engine}: was not packaged, as {problem}")
    return []


def server_needed(model: ir.Model, backend: Backend, engine: Path) -> str:
    """Name the releases of Triton that can serve `model`, or for TensorRT its `engine`."""
    if backend is Backend.TENSORRT:
        return f"with TensorRT {engine_file.standard_version(engine)}"
    dtypes = {value.dtype for value in all_values(model)}
    return f"{_BF16_SERVER if ir.DataType.BFLOAT16 in dtypes else _OLDEST_SERVER} or later"


def limit_of_size(model: ir.Model, path: Path, max_batch_size: int) -> list[str]:
    """Note the largest request that the CUDA provider, which counts in 32 bits, can take.

    Raises InputError if even the shortest request at the largest batch is too large.
    """
    volumes, axes = ort_session.indexed_in_32_bits(model), EngineAxes(model)
    rows = {(first_axis(model) if max_batch_size else None) or BATCH: max(max_batch_size, 1)}
    if found := volumes.too_large(axes.near(1, rows)):
        raise InputError(
            f"{path}: {found}, on which ONNX Runtime's CUDA kernels crash or give wrong results. "
            "Lower --max-batch-size, or use --backend tensorrt."
        )
    longest = volumes.longest(lambda length: axes.near(length, rows), _LONGEST)
    if longest == _LONGEST:
        return []
    sizes = " ".join(f"{axis}={size}" for axis, size in axes.near(longest, rows).items())
    return [
        f"Keep requests within {sizes}. The packaged file refuses those on which a tensor has 2³¹ "
        "elements, as ONNX Runtime's CUDA kernels would crash or give wrong results."
    ]


def note_on_copies(model: ir.Model, settings: ServerSettings, stages: int) -> str | None:
    """Tell the user how to spare the server needless copies, if it would make any."""
    if cache_inputs(model) and not settings.conversations:
        return "Each request carries the whole cache. With --conversations the server keeps it."
    if on_gpu(settings.backend) and (stages > 1 or settings.conversations):
        return (
            "Triton holds caches, and tensors between stages, in a pool of 64 MB on each GPU, and "
            "the rest on the host. Raise that with --cuda-memory-pool-byte-size=GPU:BYTES."
        )
    return None
