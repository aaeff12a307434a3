"""Which NVIDIA GPUs this machine has, and the names of their architectures."""

import ctypes
import re
from collections.abc import Iterable

from mhc_export.errors import InputError, UnavailableError

OLDEST_ARCH = 80  # the first with bf16 tensor cores
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


def parse_archs(texts: Iterable[str]) -> tuple[int, ...]:
    """The numbers of architectures such as "sm_90", in order."""
    archs = set()
    for text in texts:
        # The kernels use no instruction that needs the suffix, and run on more GPUs without it.
        match = re.fullmatch(r"sm_([0-9]{2,3})[af]?", text)
        if not match:
            raise InputError(f"--arch {text!r} is not of the form sm_90.")
        if int(match[1]) < OLDEST_ARCH:
            raise InputError(f"--arch {text}: the CUDA kernels need sm_{OLDEST_ARCH} or later.")
        archs.add(int(match[1]))
    return tuple(sorted(archs))


def gpu_archs() -> tuple[int, ...]:
    """The architectures of the GPUs that the driver shows; none if there is no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    archs = set()
    for ordinal in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        archs.add(10 * major.value + minor.value)
    return tuple(sorted(archs))


def usable_gpu_archs() -> list[int]:
    found = gpu_archs()
    if usable := [arch for arch in found if arch >= OLDEST_ARCH]:
        return usable
    cause = f"This machine has only {arch_names(found)}" if found else "No NVIDIA GPU was found"
    raise UnavailableError(
        f"{cause}, and the CUDA kernels need sm_{OLDEST_ARCH} or later. "
        "To build for another machine, name its GPU, as in --arch sm_90."
    )


def arch_names(archs: Iterable[int]) -> str:
    return ", ".join(f"sm_{arch}" for arch in archs)
