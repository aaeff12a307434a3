"""Stand-ins for an engine and the CUDA driver, with host memory and ONNX Runtime behind them.

They exercise the runner's own logic with no GPU, and say nothing about TensorRT's results.
"""

import ctypes
from types import SimpleNamespace

import numpy as np

from mhc_export.runtimes import Backend, open_runner
from mhc_export.tensorrt.profile import EngineAxes


class Driver:
    """Each call returns a status, then its results."""

    def __init__(self, real):
        self.CUstream_flags, self.CUstreamCaptureMode = (
            real.CUstream_flags,
            real.CUstreamCaptureMode,
        )
        self.memory, self.capture, self.replays = {}, None, 0

    def cuMemAlloc(self, size):
        assert size > 0
        block = np.full(size, 255, np.uint8)
        self.memory[block.ctypes.data] = block
        return 0, block.ctypes.data

    def cuMemFree(self, address):
        del self.memory[address]

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        assert size <= self.memory[to].size
        ctypes.memmove(to, source, size)
        return (0,)

    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        assert size <= self.memory[source].size
        ctypes.memmove(to, source, size)
        return (0,)

    def cuStreamBeginCapture(self, stream, mode):
        self.capture = []
        return (0,)

    def cuStreamEndCapture(self, stream):
        graph, self.capture = self.capture, None
        return 0, graph

    def cuGraphInstantiate(self, graph, flags):
        return 0, list(graph)

    def cuGraphLaunch(self, graph, stream):
        self.replays += 1
        for work in graph:
            work()
        return (0,)

    def _succeed(self, *arguments):
        return 0, 0

    cuInit = cuCtxGetCurrent = cuCtxSetCurrent = cuDevicePrimaryCtxRetain = cuDeviceGet = _succeed
    cuStreamCreate = cuStreamDestroy = cuStreamSynchronize = _succeed
    cuGraphDestroy = cuGraphExecDestroy = _succeed


class Engine:
    def __init__(self, driver, session, dtypes, profile):
        self._driver, self._session, self._dtypes, self.profile = driver, session, dtypes, profile

    def create_execution_context(self):
        return Context(self)

    def get_tensor_location(self, name):
        return SimpleNamespace(name="DEVICE")


class Context:
    def __init__(self, engine):
        self._engine, self._shapes, self._addresses = engine, {}, {}

    def set_input_shape(self, name, shape):
        least, _, most = self._engine.profile.get(name, [shape] * 3)
        self._shapes[name] = shape
        return all(a <= size <= b for a, size, b in zip(least, shape, most, strict=True))

    def get_tensor_shape(self, name):
        dtypes = self._engine._dtypes
        zeros = {given: np.zeros(shape, dtypes[given]) for given, shape in self._shapes.items()}
        return self._engine._session.run(zeros)[name].shape

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        if self._engine._driver.capture is None:
            self._run()
        else:
            self._engine._driver.capture.append(self._run)
        return True

    def _run(self):
        feeds = {name: self._view(name, shape) for name, shape in self._shapes.items()}
        for name, result in self._engine._session.run(feeds).items():
            self._view(name, result.shape)[...] = result

    def _view(self, name, shape):
        block = self._engine._driver.memory[self._addresses[name]]
        return np.ndarray(shape, self._engine._dtypes[name], block)


def network_type(driver, built):
    """A stand-in for `Network`, which adds each engine to the list `built`."""

    class Network:
        def __init__(self, bindings, model, path, library):
            values = (*model.graph.inputs, *model.graph.outputs)
            self._dtypes = {value.name: value.dtype.numpy() for value in values}
            self._axes = EngineAxes(model)
            self._session = open_runner(path, Backend.PORTABLE, threads=1)

        def build(self, spans):
            built.append(Engine(driver, self._session, self._dtypes, self._axes.corners(spans)))
            return built[-1]

    return Network
