"""Builds and drives plugins/torch/adapter.cc, through which torch ops reach kernels natively."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch

from mhc_export.files import PLUGINS
from mhc_export.runtimes.native import NativeLibrary
from mhc_export.spec import DType, Slot, Spec
from mhc_export.toolchain.cxx import shared_object

_TORCH = Path(torch.__file__).parent
_Layout = c_int64 * 5  # struct MhcLayout
_Functions = c_void_p * 3  # struct MhcFunctions


class DispatchTable:
    """The kernels that the native adapter knows for one torch op. Other calls go on to Python.

    The kernels are used while `enabled` is not zero. The table lasts as long as the process.
    """

    def __init__(self, name: str, enabled: c_int) -> None:
        self._enabled = enabled
        self._table = _adapter().mhc_torch_attach(name.encode(), enabled)
        self._libraries: dict[tuple[Spec, torch.device], NativeLibrary] = {}  # kept loaded

    def add(self, spec: Spec, device: torch.device, native: NativeLibrary) -> None:
        """Send calls of this size, with these attributes and on this device, to `native`."""
        if (spec, device) in self._libraries:
            return
        self._libraries[spec, device] = native
        op, values, on_gpu = spec.op, spec.attributes.values(), device.type == "cuda"
        layouts: list[Any] = [_layout(spec, slot) for slot in op.inputs + op.outputs]
        functions = [native.address("mhc_launch"), native.address("mhc_workspace_bytes")]
        _adapter().mhc_torch_add(
            self._table,
            device.index if on_gpu else -1,
            (_Layout * len(layouts))(*layouts),
            len(op.inputs),
            len(op.outputs),
            (c_double * len(values))(*values),
            len(values),
            native.kernel(spec, device.type),
            _Functions(*functions, _current_stream() if on_gpu else None),
        )


def _layout(spec: Spec, slot: Slot) -> tuple[int, ...]:
    shape: tuple[int, ...] = spec.shape(slot)
    return (list(DType).index(spec.dtype(slot)), not slot.is_parameter, len(shape), *shape)


def _current_stream() -> c_void_p:
    """Return the address of torch's C function that gives a device's current CUDA stream."""
    function = ctypes.CDLL(str(_TORCH / "lib/libtorch_cuda.so")).aoti_torch_get_current_cuda_stream
    return ctypes.cast(function, c_void_p)


@cache
def _adapter() -> ctypes.PyDLL:
    flags = [
        "-std=c++20",
        "-O2",
        "-DNDEBUG",
        "-fvisibility=hidden",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-isystem{_TORCH / 'include'}",
        f"-L{_TORCH / 'lib'}",
        "-ltorch_cpu",
        "-lc10",
    ]
    version = f"{torch.__version__} {torch.version.git_version}"
    path = shared_object(PLUGINS / "torch/adapter.cc", flags, "the adapter for PyTorch", version)
    adapter = ctypes.PyDLL(str(path))  # it keeps the GIL, so calls do not overlap
    adapter.mhc_torch_attach.argtypes = [c_char_p, POINTER(c_int)]
    adapter.mhc_torch_attach.restype = c_void_p
    array: list[Any] = [c_void_p, c_int]
    adapter.mhc_torch_add.argtypes = [c_void_p, c_int, *array, c_int, *array, c_void_p, c_void_p]
    adapter.mhc_torch_add.restype = None
    return adapter
