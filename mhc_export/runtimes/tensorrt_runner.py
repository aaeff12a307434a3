"""Runs an ONNX file in TensorRT with our plugins, building engines for the sizes that it is fed."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mhc_export.errors import InputError, UnavailableError
from mhc_export.onnx import nodes
from mhc_export.progress import log
from mhc_export.tensorrt import graph, plugins, profile
from mhc_export.tensorrt.bindings import on_gpu
from mhc_export.tensorrt.device import Buffer, Stream
from mhc_export.tensorrt.loading import deserialize
from mhc_export.tensorrt.network import Network

Feeds = Mapping[str, np.ndarray]


class TensorRtRunner:
    """A parsed file, and the latest engine that was built from it."""

    def __init__(self, model: Path, library: Path | None = None) -> None:
        self._path, self._bindings, self._stream = model, on_gpu(), Stream()
        onnx = graph.load(model)
        values = (*onnx.graph.inputs, *onnx.graph.outputs)
        self._dtypes = {str(v.name): v.dtype.numpy() for v in values if v.dtype is not None}
        self._outputs = [str(value.name) for value in onnx.graph.outputs]
        self._axes = profile.EngineAxes(onnx)
        self._library = plugins.library_for([*map(nodes.spec_of, nodes.mhc_nodes(onnx))], library)
        self._network = Network(self._bindings, onnx, model, self._library)
        self._engine: Any = None
        self._spans: dict[str, profile.Span] = {}

    def run(self, feeds: Feeds) -> dict[str, np.ndarray]:
        """Return all outputs by name. One engine serves all the default sizes of `engine`."""
        spans = self._spans_for(feeds)
        covered = self._engine is not None and all(
            self._spans[axis].min <= span.opt <= self._spans[axis].max
            for axis, span in spans.items()
        )
        if not covered:
            self._engine, self._spans = self._build(spans), spans
        context, buffers = self._bound(self._engine, feeds)
        self._enqueue(context)
        return {name: buffers[name].read(self._stream) for name in self._outputs}

    def prepare(self, feeds: Feeds) -> Callable[[int], None]:
        """Build an engine for these sizes, and return a function that replays its CUDA graph."""
        context, buffers = self._bound(self._build(self._spans_for(feeds)), feeds)
        self._enqueue(context)  # the first run after a change of shapes cannot be captured
        self._stream.wait()
        replay = self._stream.captured(lambda: context.execute_async_v3(self._stream.handle))
        if replay is None:
            self._bindings.take_errors()
            log.warning(
                "%s: cannot run as a CUDA graph, so its times include launches.", self._path
            )

        def repeat(count: int, _keep_alive: object = buffers) -> None:
            for _ in range(count):
                replay() if replay else self._enqueue(context)
            self._stream.wait()

        return repeat

    def _spans_for(self, feeds: Feeds) -> dict[str, profile.Span]:
        try:
            spans = self._axes.around({name: array.shape for name, array in feeds.items()})
        except InputError as error:
            raise InputError(f"{self._path}: {error}") from error
        for name, array in feeds.items():
            if array.dtype != self._dtypes[name]:
                raise InputError(
                    f"{self._path}: {name} is {array.dtype}, not {self._dtypes[name]}."
                )
        return spans

    def _build(self, spans: Mapping[str, profile.Span]) -> Any:
        content = self._network.build(spans)
        return deserialize(self._bindings, content, self._library, self._path)

    def _bound(self, engine: Any, feeds: Feeds) -> tuple[Any, dict[str, Buffer]]:
        """Return a context that has the feeds and room for the outputs, and those buffers."""
        context, buffers = engine.create_execution_context(), {}
        if context is None:
            raise UnavailableError(
                f"{self._path}: TensorRT could not start it:{self._bindings.take_errors()}"
            )
        for name, array in feeds.items():
            if engine.get_tensor_location(name).name == "HOST":
                raise UnavailableError(self._value_dependent(name))
            self._require(context.set_input_shape(name, array.shape))
            buffers[name] = Buffer(array.shape, array.dtype)
            buffers[name].write(array, self._stream)
        for name in self._outputs:
            shape = context.get_tensor_shape(name)
            self._require(shape.__len__() >= 0)  # len() refuses the -1 that stands for a failure
            if any(size < 0 for size in shape):
                raise UnavailableError(self._value_dependent(name))
            buffers[name] = Buffer(tuple(shape), self._dtypes[name])
        for name, buffer in buffers.items():
            self._require(context.set_tensor_address(name, buffer.address))
        return context, buffers

    def _enqueue(self, context: Any) -> None:
        self._require(context.execute_async_v3(self._stream.handle))

    def _require(self, succeeded: bool) -> None:
        if not succeeded:
            raise InputError(
                f"{self._path}: failed to run in TensorRT:{self._bindings.take_errors()}"
            )

    def _value_dependent(self, name: str) -> str:
        return (
            f"{self._path}: {name} ties a shape to a tensor's values, which this backend cannot "
            "check or time. Use --backend cuda."
        )
