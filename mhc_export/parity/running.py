"""Opens an ONNX file for checking: in fp32 on the CPU, in little memory, and if need be in numpy.

The file itself is never changed. What runs may be a temporary variant that shares its weights.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from mhc_export.errors import MhcError, UnavailableError
from mhc_export.onnx import precision, storage
from mhc_export.onnx.streaming import stream_weights
from mhc_export.runtimes import Backend, UnsupportedOp, open_runner
from mhc_export.weights.packed_nodes import is_rounding

_EVALUATOR_LIMIT = 1 << 30  # bytes of weights; onnx's evaluator holds them all in memory

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class OpenFile:
    """A file that is ready to run."""

    runner: Any
    input_types: Mapping[str, np.dtype]
    widened: bool  # its 16-bit standard ops run in fp32
    stand_in: str | None = None  # why onnx's reference evaluator runs it, and not the backend

    def run(self, feeds: Arrays) -> dict[str, np.ndarray]:
        """Return all outputs by name. Each feed is cast to the type that the graph takes."""
        types = self.input_types
        return self.runner.run({n: np.asarray(a, types[n]) for n, a in feeds.items()})


@contextmanager
def open_model(
    model: ir.Model,
    path: Path,
    backend: Backend = Backend.PORTABLE,
    library: Path | None = None,
    *,
    widen: bool = True,
    edited: bool = False,
    last_edit: Callable[[ir.Model], None] | None = None,
) -> Iterator[OpenFile]:
    """Open `model`, which was read from `path` and may since have been `edited`. It is used up.

    On the CPU, whose provider has no bf16 arithmetic and computes most of fp16 in fp32 anyway,
    16-bit ops run in fp32 unless `widen` is off. The CPU kernels keep their own dtype.
    `last_edit` is given the model as it will run.
    """
    on_cpu = backend in (Backend.PORTABLE, Backend.CPU)
    lean = storage.weight_bytes(model) > storage.INLINE_LIMIT
    widened = on_cpu and widen and bool(precision.narrow_types(model))
    if on_cpu and lean:
        stream_weights(model)
    if widened:
        _widen(model, keep_mhc=backend is Backend.CPU)
    if last_edit:
        last_edit(model)
    types = {str(v.name): v.dtype.numpy() for v in model.graph.inputs if v.dtype}
    with ExitStack() as stack:
        file = path
        if edited or last_edit or widened or (on_cpu and lean):
            file = stack.enter_context(storage.variant(model, path))
        with named_as(file, path):
            try:
                opened = OpenFile(open_runner(file, backend, library, lean=lean), types, widened)
            except UnsupportedOp as error:
                if (
                    backend is not Backend.PORTABLE
                    or storage.weight_bytes(model) > _EVALUATOR_LIMIT
                ):
                    raise
                cause = f"cannot be loaded in ONNX Runtime: {error.cause}"
                opened = OpenFile(_Evaluator(file, cause), types, widened, cause)
        yield opened


@contextmanager
def named_as(temporary: Path, name: Path | str) -> Iterator[None]:
    """Make a failure's message say `name` in place of a temporary file that users never see."""
    try:
        yield
    except MhcError as error:
        error.args = (str(error).replace(str(temporary), str(name)),)
        raise


def _widen(model: ir.Model, keep_mhc: bool) -> None:
    """Move 16-bit arithmetic to fp32, but keep the rounding of unpacked weights.

    The model's own weights are rounded in the same way as they are unpacked.
    """
    nodes = filter(is_rounding, model.graph.all_nodes())
    roundings = [(node, node.attributes["to"].as_int()) for node in nodes]
    precision.widen(model, keep_mhc)
    for node, dtype in roundings:
        rounded = ir.val(f"{node.name}_kept", ir.DataType(dtype))
        node.prepend(ir.node("Cast", node.inputs, {"to": dtype}, outputs=[rounded]))
        node.replace_input_with(0, rounded)


class _Evaluator:
    """Runs a file that ONNX Runtime cannot load, with onnx's numpy implementation of each op."""

    def __init__(self, path: Path, cause: str) -> None:
        from onnx.reference import ReferenceEvaluator

        self._cause = cause
        with self._reported():
            self._evaluator = ReferenceEvaluator(onnx.load(path, format="protobuf"))

    def run(self, feeds: Arrays) -> dict[str, np.ndarray]:
        with self._reported(), np.errstate(all="ignore"):
            results = self._evaluator.run(None, dict(feeds))
        return dict(zip(self._evaluator.output_names, map(np.asarray, results), strict=True))

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # it raises whatever numpy does
            reason = str(error).strip().partition("\n")[0][:200]
            raise UnavailableError(
                f"The file {self._cause.rstrip('.')}. onnx's reference evaluator fails on it too: "
                f"{type(error).__name__}: {reason}"
            ) from error
