"""Writes the `config.pbtxt` of a model, and of an ensemble of stages."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import onnx_ir as ir
from google.protobuf.text_encoding import CEscape

from mhc_export.errors import InputError
from mhc_export.runtimes import Backend
from mhc_export.serving.kept_cache import states_of
from mhc_export.tensorrt.profile import BATCH

_RENAMED = {"FLOAT": "FP32", "FLOAT16": "FP16", "DOUBLE": "FP64", "BFLOAT16": "BF16"}
_SAME = {"BOOL", "STRING", *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))}


class _Word(str):
    """A value of an enum, which has no quotes."""


class Conversations(NamedTuple):
    """How the server keeps caches."""

    most: int  # at once, on each copy of the model
    idle_seconds: int  # without a request, after which one loses its place


@dataclass(frozen=True)
class ServerSettings:
    """What a config says, beyond the model's inputs and outputs."""

    name: str
    backend: Backend
    queue_delay_us: int
    instances: int
    gpus: tuple[int, ...]
    op_library: str | None  # ONNX Runtime's custom ops, by their path on the server
    max_batch_size: int = 0
    fixed: Mapping[str, int] = field(default_factory=dict)  # axes that an engine has at one size
    conversations: Conversations | None = None  # None if a cache travels in the requests


def on_gpu(backend: Backend) -> bool:
    """Tell whether the server runs this backend on its GPUs."""
    return backend in (Backend.CUDA, Backend.TENSORRT)


def has_type(dtype: ir.DataType) -> bool:
    """Tell whether Triton has a type for `dtype`."""
    return dtype.name in {*_RENAMED, *_SAME}


def interface(model: ir.Model) -> dict[str, list[ir.Value]]:
    """Return the tensors of a request, as "input", and those of its response, as "output"."""
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    return {"input": inputs, "output": list(model.graph.outputs)}


def config_text(model: ir.Model, settings: ServerSettings) -> str:
    """Return the config of `model`. Raises InputError if Triton cannot describe a tensor."""
    config: dict[str, Any] = {
        "name": settings.name,
        "backend": "tensorrt" if settings.backend is Backend.TENSORRT else "onnxruntime",
        "max_batch_size": settings.max_batch_size,
        **_tensors(model, settings),
        "instance_group": {
            "count": settings.instances,
            "kind": _Word("KIND_GPU" if on_gpu(settings.backend) else "KIND_CPU"),
            "gpus": settings.gpus,
        },
    }
    if settings.max_batch_size:
        config["dynamic_batching"] = {"max_queue_delay_microseconds": settings.queue_delay_us}
    if settings.conversations and states_of(model):
        # Batching stays off, since the server would join conversations without comparing the
        # shapes of their states.
        config["sequence_batching"] = {
            "max_sequence_idle_microseconds": settings.conversations.idle_seconds * 1_000_000,
            "oldest": {"max_candidate_sequences": settings.conversations.most},
            "state": _states(model, settings),
        }
    if settings.op_library:
        config["model_operations"] = {"op_library_filename": settings.op_library}
    if settings.backend is Backend.CUDA:  # TF32 is on by default, and `verify` runs without it
        provider = {"name": "cuda", "parameters": {"key": "use_tf32", "value": "0"}}
        config["optimization"] = {"execution_accelerators": {"gpu_execution_accelerator": provider}}
    return "".join(f"{line}\n" for line in _lines(config))


def ensemble_text(whole: ir.Model, stages: Mapping[str, ir.Model], settings: ServerSettings) -> str:
    """Return the config of an ensemble that runs the named `stages` in the place of `whole`."""
    tensors = _tensors(whole, settings)
    for tensor in (*tensors["input"], *tensors["output"]):
        tensor.pop("reshape", None)  # the stages do that
    steps = [
        {"model_name": name, "model_version": -1}
        | {
            f"{kind}_map": [{"key": tensor["name"], "value": tensor["name"]} for tensor in listed]
            for kind, listed in _tensors(stage, settings).items()
        }
        for name, stage in stages.items()
    ]
    config = {
        "name": settings.name,
        "platform": "ensemble",
        "max_batch_size": settings.max_batch_size,
        **tensors,
        "ensemble_scheduling": {"step": steps},
    }
    return "".join(f"{line}\n" for line in _lines(config))


def _tensors(model: ir.Model, settings: ServerSettings) -> dict[str, list[dict[str, Any]]]:
    """Describe the inputs and outputs, but for those that the server keeps."""
    states = states_of(model) if settings.conversations else {}
    kept = {*states, *states.values()}
    return {
        kind: [
            _tensor(value, _one_row(settings) if kind == "input" else settings)
            for value in values
            if value.name not in kept
        ]
        for kind, values in interface(model).items()
    }


def _one_row(settings: ServerSettings) -> ServerSettings:
    """Hold a conversation's inputs to one row. ONNX Runtime's backend allows no such output."""
    fixed = {**settings.fixed, BATCH: 1}
    return replace(settings, fixed=fixed) if settings.conversations else settings


def _states(model: ir.Model, settings: ServerSettings) -> list[dict[str, Any]]:
    """Describe the cache. It starts as zeros, with the size 1 on each dynamic axis."""
    names, states = states_of(model), []
    for value in model.graph.inputs:
        if value.name in names:
            tensor = _tensor(value, _one_row(settings))
            kind = {"data_type": tensor["data_type"], "dims": tensor["dims"]}
            first = tuple(max(size, 1) for size in tensor["dims"])
            zeros = kind | {"dims": first, "zero_data": _Word("true"), "name": "zeros"}
            pair = {"input_name": value.name, "output_name": names[value.name]}
            states.append(pair | kind | {"initial_state": zeros})
    return states


def _tensor(value: ir.Value, settings: ServerSettings) -> dict[str, Any]:
    if value.shape is None or value.dtype is None:
        raise InputError(f"gives no type or shape for {value.name!r}, which Triton needs.")
    if not has_type(value.dtype):
        raise InputError(f"{value.name!r} is {value.dtype.name}, for which Triton has no type.")
    sizes = [s if isinstance(s, int) else settings.fixed.get(str(s), -1) for s in value.shape]
    dims = tuple(sizes[bool(settings.max_batch_size) :])
    if 0 in dims:
        raise InputError(f"{value.name!r} has an axis of size 0, which Triton does not allow.")
    if not sizes and settings.backend is Backend.TENSORRT:
        raise InputError(
            f"{value.name!r} is a scalar, which Triton's TensorRT backend does not take. "
            "Give it the shape [1] in the model, or use --backend cuda."
        )
    tensor = {
        "name": value.name,
        "data_type": _Word(f"TYPE_{_RENAMED.get(value.dtype.name, value.dtype.name)}"),
        "dims": dims or (1,),
    }
    # One number for each row needs an empty reshape. A true scalar must not have one.
    return tensor | {"reshape": {}} if sizes and not dims else tensor


def _lines(message: Mapping[str, Any]) -> Iterator[str]:
    """Yield `message` in protobuf's text format. A list repeats a field; a tuple holds numbers."""
    for name, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            match value:
                case dict():
                    yield from (f"{name} {{", *(f"  {line}" for line in _lines(value)), "}")
                case int() | _Word():
                    yield f"{name}: {value}"
                case str():
                    yield f'{name}: "{CEscape(value.encode(), as_utf8=False)}"'
                case [_, *_]:
                    yield f"{name}: {list(value)}"
