"""Asks ONNX Runtime's providers whether they can load a file, without reading its weights."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from mhc_export.errors import UnavailableError
from mhc_export.onnx import storage
from mhc_export.runtimes import Backend, RuntimeRefusal, ort_session

_SMALL_TENSOR = 1024  # bytes; these may hold shapes, which loading reads


@dataclass(frozen=True)
class Loading:
    """Whether one provider loads a file."""

    provider: str  # "CPU" or "CUDA"
    loads: bool | None  # None if that could not be tried on this machine
    reason: str | None = None

    def __str__(self) -> str:
        outcome = {True: "loads it", False: "CANNOT load it", None: "not tried"}[self.loads]
        return f"ONNX Runtime's {self.provider} provider: {outcome}" + (
            f": {self.reason}" if self.reason else ""
        )


def loadable(path: Path) -> tuple[Loading, ...]:
    """Try the file at `path` on the CPU and the CUDA provider, with no kernel library."""
    model = storage.load(path)
    return _tried("CPU", model, path, Backend.PORTABLE), _tried("CUDA", model, path, Backend.CUDA)


def check_loading(
    model: ir.Model, path: Path, backend: Backend, library: Path | None = None
) -> None:
    """Raise what opening `model`, which was read from `path`, on `backend` would raise."""
    if backend is Backend.CUDA:
        ort_session.require_cuda()
    options = ort_session.new_options(threads=1)
    with ort_session.reported(path, "cannot be loaded"):
        if library:
            ort_session.add_library(options, library, backend, model)
        ort_session.start(_without_weights(model), options, backend)


def _tried(provider: str, model: ir.Model, path: Path, backend: Backend) -> Loading:
    try:
        check_loading(model, path, backend)
    except RuntimeRefusal as error:
        return Loading(provider, False, error.cause)
    except UnavailableError as error:
        first_sentence = str(error).partition(". ")[0]  # the rest advises on other commands
        return Loading(provider, None, first_sentence)
    return Loading(provider, True)


def _without_weights(model: ir.Model) -> bytes:
    """Serialise the graph with its weights as inputs. That graph needs the same kernels."""
    model = model.clone()
    for value in list(model.graph.initializers.values()):
        if (tensor := value.const_value) is not None and tensor.nbytes > _SMALL_TENSOR:
            del model.graph.initializers[str(value.name)]
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            value.const_value = None
            if not value.is_graph_input():
                model.graph.inputs.append(value)
    return ir.to_proto(ir.external_data.load_to_model(model)).SerializeToString()
