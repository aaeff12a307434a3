"""Which NVIDIA GPUs and driver this machine has, and the names of GPU architectures."""

import ctypes
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from mhc_export.errors import InputError, UnavailableError

OLDEST_ARCH = 80  # the first with bf16 tensor cores
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute
_SHARE_OF_WEIGHTS = 0.8  # of a GPU's memory; the rest is for activations, a cache and uneven stages


def parse_archs(texts: Iterable[str]) -> tuple[int, ...]:
    """Turn names such as "sm_90" into sorted numbers."""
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
    """Return the architectures of this machine's GPUs. With no driver there are none."""
    return tuple(sorted({arch for _, _, arch in _devices()}))


def largest_memory(archs: Collection[int] = ()) -> int:
    """Return the bytes of the largest GPU here, among those of `archs` if given, or else 0."""
    largest, memory = 0, ctypes.c_size_t()
    for driver, device, arch in _devices():
        if arch in archs or not archs:
            driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
            largest = max(largest, memory.value)
    return largest


def require_room(model: Path, stages: Sequence[int], archs: Collection[int] = ()) -> None:
    """Refuse a model whose weights cannot fit a GPU here, and say how many stages would.

    `stages` has the bytes of weights in each stage, or in the whole model. They are compared with
    the largest GPU of `archs`. With no such GPU the model is for another machine, and passes.
    """
    memory = largest_memory(archs)
    if memory and max(stages) > memory:
        needed = max(math.ceil(sum(stages) / (_SHARE_OF_WEIGHTS * memory)), len(stages) + 1)
        subject = "has" if len(stages) == 1 else f"the largest of {len(stages)} stages has"
        raise InputError(
            f"{model}: {subject} {max(stages) / 1e9:.1f} GB of weights, and the GPU here has "
            f"{memory / 1e9:.1f} GB of memory. Spread it over {needed} GPUs, with "
            f"`mhc-export package --stages {needed}`."
        )


def is_here(archs: Collection[int]) -> bool:
    """Say whether this machine has a GPU of one of `archs`, or any GPU if none is given."""
    return any(arch in archs or not archs for arch in gpu_archs())


def driver_version() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver supports, such as (13, 0), or None with no driver."""
    driver, version = _driver(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def check_driver(cuda_major: int, user: str, alternative: str) -> None:
    """Refuse a driver that is too old for `user`, which links the CUDA runtime `cuda_major`.

    A driver runs every minor version of its own major one. Having no driver is not refused here.
    """
    if (version := driver_version()) and version[0] < cuda_major:
        raise UnavailableError(
            f"The NVIDIA driver supports CUDA {version[0]}.{version[1]} at most, and {user} needs "
            f"CUDA {cuda_major}. Update the driver, or {alternative}."
        )


def check_driver_for_nvcc(major: int) -> None:
    """Refuse a driver that cannot run the libraries which this version of nvcc builds."""
    check_driver(major, "a library built by this nvcc", "set CUDACXX to an older nvcc")


def usable_gpu_archs() -> list[int]:
    """Return the architectures here that the kernels run on, or raise UnavailableError."""
    found = gpu_archs()
    if usable := [arch for arch in found if arch >= OLDEST_ARCH]:
        return usable
    cause = f"This machine has only {arch_names(found)}" if found else "No NVIDIA GPU was found"
    raise UnavailableError(
        f"{cause}, and the CUDA kernels need sm_{OLDEST_ARCH} or later. "
        "To build for another machine, name its GPU, as in --arch sm_90."
    )


def arch_names(archs: Iterable[int]) -> str:
    """Write architectures as users do: "sm_89, sm_90"."""
    return ", ".join(f"sm_{arch}" for arch in archs)


def _devices() -> Iterator[tuple[ctypes.CDLL, int, int]]:
    """Yield the driver, the handle and the architecture of each GPU."""
    driver = _driver()
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)):
        return
    for ordinal in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        yield driver, device.value, 10 * major.value + minor.value


def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver
