"""Calls our libraries through ctypes: the plain C interface, plugins/c/mhc.h, on raw addresses."""

import ctypes
import weakref
from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

from mhc_export.errors import InputError
from mhc_export.spec import Slot, Spec

AUTO_SCHEDULE = -1
_DEVICES = {"cpu": 0, "cuda": 1}
_SIGNATURES = {
    "mhc_create": (c_char_p, [c_char_p, c_char_p, c_int, POINTER(c_double), POINTER(c_void_p)]),
    "mhc_destroy": (None, [c_void_p]),
    "mhc_schedule_count": (c_int, [c_void_p]),
    "mhc_schedule_name": (c_char_p, [c_void_p, c_int]),
    "mhc_workspace_bytes": (c_size_t, [c_void_p, c_int64]),
    "mhc_launch": (
        c_char_p,
        [c_void_p, c_int64, POINTER(c_void_p), c_int, c_int, c_void_p, c_void_p],
    ),
}


class NativeLibrary:
    """A library with the C interface. Its methods raise InputError for what it refuses."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._c = ctypes.CDLL(str(path.absolute()))
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self._c, name)
            function.restype, function.argtypes = result, arguments
        self._kernels: dict[tuple[Spec, str], c_void_p] = {}

    def schedules(self, spec: Spec, device: str) -> dict[str, int]:
        """Number the schedules that run this op here, by name. The CPU's are instruction sets."""
        kernel = self.kernel(spec, device)
        names = (
            self._c.mhc_schedule_name(kernel, n) for n in range(self._c.mhc_schedule_count(kernel))
        )
        return {name.decode(): number for number, name in enumerate(names) if name}

    def workspace_bytes(self, spec: Spec, tokens: int) -> int:
        """Return the size of the workspace that a launch on CUDA needs."""
        return self._c.mhc_workspace_bytes(self.kernel(spec, "cuda"), tokens)

    def launch(
        self,
        spec: Spec,
        device: str,
        tokens: int,
        addresses: Mapping[Slot, int],
        schedule: int = AUTO_SCHEDULE,
        threads: int = 1,
        workspace: int = 0,
        stream: int = 0,
    ) -> None:
        """Run on dense tensors, whose shapes and dtypes the caller has checked."""
        ordered = [addresses[slot] for slot in spec.op.inputs + spec.op.outputs]
        kernel, tensors = self.kernel(spec, device), (c_void_p * len(ordered))(*ordered)
        where = threads, workspace, stream
        self._check(self._c.mhc_launch(kernel, tokens, tensors, schedule, *where))

    def address(self, function: str) -> c_void_p:
        """Return the address of an entry point, for native callers."""
        return ctypes.cast(getattr(self._c, function), c_void_p)

    def kernel(self, spec: Spec, device: str) -> c_void_p:
        """Return the `MhcKernel*` for an op. It lasts as long as this object."""
        kernel = self._kernels.get((spec, device))
        if kernel is None:
            kernel, values = c_void_p(), spec.attributes.values()
            names = spec.op.name.encode(), spec.size.namespace.encode()
            attributes = (c_double * len(values))(*values)
            self._check(self._c.mhc_create(*names, _DEVICES[device], attributes, kernel))
            weakref.finalize(self, self._c.mhc_destroy, kernel).atexit = False
            self._kernels[spec, device] = kernel
        return kernel

    def _check(self, message: bytes | None) -> None:
        if message:
            raise InputError(f"{self._path}: {message.decode()}")
