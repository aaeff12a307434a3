"""Gives an engine the memory, stream and graphs that it runs with, through the CUDA driver."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from mhc_export.errors import UnavailableError
from mhc_export.tensorrt.bindings import INSTALL, Edition


@cache
def driver() -> Any:
    """Import the driver's Python bindings. Raises UnavailableError if they are not installed."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise UnavailableError(
            f"cuda-bindings is not installed. {INSTALL[Edition.STANDARD]}"
        ) from error
    return driver


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(driver(), name)(*arguments)
    if int(status):
        raise UnavailableError(f"The GPU failed: {name} gave {status.name}.")
    return results[0] if results else None


class Buffer:
    """Device memory for an array. TensorRT wants an address even for an empty one."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._shape, self._dtype = shape, dtype
        self.address = int(_call("cuMemAlloc", max(1, int(np.prod(shape)) * dtype.itemsize)))
        weakref.finalize(self, driver().cuMemFree, self.address)

    def write(self, array: np.ndarray, stream: "Stream") -> None:
        """Copy `array` to the device, and wait for that."""
        if array.size:
            packed = np.ascontiguousarray(array)
            _call(
                "cuMemcpyHtoDAsync", self.address, packed.ctypes.data, array.nbytes, stream.handle
            )
            stream.wait()

    def read(self, stream: "Stream") -> np.ndarray:
        """Copy the array to the host, once the stream's earlier work has ended."""
        array = np.empty(self._shape, self._dtype)
        if array.size:
            _call("cuMemcpyDtoHAsync", array.ctypes.data, self.address, array.nbytes, stream.handle)
        stream.wait()
        return array


class Stream:
    """A stream in the context that TensorRT uses, on the current device or else the first."""

    def __init__(self) -> None:
        _call("cuInit", 0)
        if not int(_call("cuCtxGetCurrent")):
            _call("cuCtxSetCurrent", _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", 0)))
        flags = driver().CUstream_flags.CU_STREAM_NON_BLOCKING
        self.handle = int(_call("cuStreamCreate", int(flags)))
        weakref.finalize(self, driver().cuStreamDestroy, self.handle)

    def wait(self) -> None:
        """Block until all enqueued work has ended."""
        _call("cuStreamSynchronize", self.handle)

    def captured(self, enqueue: Callable[[], bool]) -> Callable[[], None] | None:
        """Return a function that replays `enqueue` as a CUDA graph, or None if capture fails."""
        mode = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _call("cuStreamBeginCapture", self.handle, mode)
        enqueued = enqueue()
        status, graph = driver().cuStreamEndCapture(self.handle)
        if int(status):
            return None
        executable = _call("cuGraphInstantiate", graph, 0) if enqueued else None
        _call("cuGraphDestroy", graph)
        if executable is None:
            return None

        def replay() -> None:
            _call("cuGraphLaunch", executable, self.handle)

        weakref.finalize(replay, driver().cuGraphExecDestroy, executable)
        return replay
