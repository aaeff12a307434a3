"""A model's `config.pbtxt`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from google.protobuf.text_encoding import CEscape

from mhc_export.errors import InputError
from mhc_export.runtimes import Backend

_RENAMED = {"FLOAT": "FP32", "FLOAT16": "FP16", "DOUBLE": "FP64", "BFLOAT16": "BF16"}
_SAME = {"BOOL", "STRING", *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))}


class _Word(str):
    """A value of an enum, which has no quotes."""


@dataclass(frozen=True)
class Settings:
    """What a config says, beyond the model's inputs and outputs."""

    name: str
    backend: Backend
    max_batch_size: int
    queue_delay_us: int
    instances: int
    gpus: tuple[int, ...]
    op_library: str | None  # ONNX Runtime's custom ops, by their path on the server
    fixed: Mapping[str, int]  # dynamic axes that an engine has at one size


def on_gpu(backend: Backend) -> bool:
    """Whether the server runs this backend on its GPUs."""
    return backend in (Backend.CUDA, Backend.TENSORRT)


def interface(model: ir.Model) -> dict[str, list[ir.Value]]:
    """The tensors of a request and of its response, under the config's names for them."""
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    return {"input": inputs, "output": list(model.graph.outputs)}


def config_text(model: ir.Model, settings: Settings) -> str:
    """The config. Raises InputError if the server could not describe one of the tensors."""
    config: dict[str, Any] = {
        "name": settings.name,
        "backend": "tensorrt" if settings.backend is Backend.TENSORRT else "onnxruntime",
        "max_batch_size": settings.max_batch_size,
        **{
            kind: [_tensor(v, settings) for v in values]
            for kind, values in interface(model).items()
        },
        "instance_group": {
            "count": settings.instances,
            "kind": _Word("KIND_GPU" if on_gpu(settings.backend) else "KIND_CPU"),
            "gpus": settings.gpus,
        },
    }
    if settings.max_batch_size:
        config["dynamic_batching"] = {"max_queue_delay_microseconds": settings.queue_delay_us}
    if settings.op_library:
        config["model_operations"] = {"op_library_filename": settings.op_library}
    if settings.backend is Backend.CUDA:  # TF32 is on by default, and `verify` runs without it
        provider = {"name": "cuda", "parameters": {"key": "use_tf32", "value": "0"}}
        config["optimization"] = {"execution_accelerators": {"gpu_execution_accelerator": provider}}
    return "".join(f"{line}\n" for line in _lines(config))


def _tensor(value: ir.Value, settings: Settings) -> dict[str, Any]:
    if value.shape is None or value.dtype is None:
        raise InputError(f"gives no type or shape for {value.name!r}, which Triton needs.")
    if value.dtype.name not in {*_RENAMED, *_SAME}:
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
    """Protobuf's text format. A list repeats a message, and a tuple holds numbers."""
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
