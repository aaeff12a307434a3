"""The CUDA kernels: which architectures to build for, and with which nvcc."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mhc_export.codegen.plan import Part, Plan, Toolchain
from mhc_export.errors import InputError, UnavailableError

OLDEST_ARCH = 80  # the first with bf16 tensor cores
_OLDEST_NVCC = (12, 3)  # the first that captures overlapping launches in a graph
_INSTALL = "Install the CUDA toolkit, or run `pip install 'mhc-export[nvcc]'`, or set CUDACXX."
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: tuple[int, ...]
    archs: tuple[int, ...]  # those that it can compile for


def part(plan: Plan) -> Part:
    archs = parse_archs(plan.archs)
    variables = {"architectures": _cmake_list(archs) if archs else "native"}
    return Part("cuda", ("kernels/cuda",), variables, toolchain=partial(toolchain, archs))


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


def toolchain(archs: Sequence[int] = ()) -> Toolchain:
    """What builds for these architectures, or for this machine's GPUs if none is given."""
    archs = archs or _usable_gpu_archs()
    nvcc = find_nvcc()
    if unknown := [arch for arch in archs if arch not in nvcc.archs]:
        raise UnavailableError(
            f"{nvcc.path}: cannot compile for {_names(unknown)}, only for {_names(nvcc.archs)}. "
            "Correct --arch, or set CUDACXX to a newer nvcc."
        )
    defines = {
        "CMAKE_CUDA_COMPILER": str(nvcc.path),
        "CMAKE_CUDA_ARCHITECTURES": _cmake_list(archs),
    }
    variables = ("CUDAFLAGS", "CUDAHOSTCXX", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
    return Toolchain(defines, repr([nvcc.version, *map(os.environ.get, variables)]))


def find_nvcc() -> Nvcc:
    """$CUDACXX, or else the first in $CUDA_HOME, on PATH, in /usr/local/cuda, or from pip."""
    if chosen := os.environ.get("CUDACXX"):
        found = shutil.which(chosen)
        if not found:
            raise UnavailableError(f"{chosen}: is not a program. Correct CUDACXX, or unset it.")
    else:
        found = shutil.which("nvcc", path=os.pathsep.join(_nvcc_folders()))
        if not found:
            raise UnavailableError(f"nvcc, the CUDA compiler, was not found. {_INSTALL}")
    path = Path(found).absolute()
    match = re.search(r"release .*, V([0-9]+)\.([0-9]+)\.([0-9]+)", _ask(path, "--version"))
    if not match:
        raise UnavailableError(f"{path}: does not answer as nvcc does. {_INSTALL}")
    version = tuple(map(int, match.groups()))
    if version < _OLDEST_NVCC:
        raise UnavailableError(
            f"{path}: is nvcc {match[1]}.{match[2]}, and the kernels need "
            f"{'.'.join(map(str, _OLDEST_NVCC))} or later. Set CUDACXX to a newer one."
        )
    archs = {int(arch) for arch in re.findall("sm_([0-9]+)", _ask(path, "--list-gpu-code"))}
    return Nvcc(path, version, tuple(sorted(arch for arch in archs if arch >= OLDEST_ARCH)))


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


def _usable_gpu_archs() -> list[int]:
    found = gpu_archs()
    if usable := [arch for arch in found if arch >= OLDEST_ARCH]:
        return usable
    cause = f"This machine has only {_names(found)}" if found else "No NVIDIA GPU was found"
    raise UnavailableError(
        f"{cause}, and the CUDA kernels need sm_{OLDEST_ARCH} or later. "
        "To build for another machine, name its GPU, as in --arch sm_90."
    )


def _nvcc_folders() -> list[str]:
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    wheels = [folder for root in sys.path if root for folder in Path(root).glob("nvidia/cu*/bin")]
    return [
        *(f"{home}/bin" for home in homes if home),
        *filter(None, os.get_exec_path()),
        "/usr/local/cuda/bin",
        *map(str, wheels),
    ]


def _ask(nvcc: Path, option: str) -> str:
    try:
        return subprocess.run([nvcc, option], capture_output=True, text=True).stdout
    except OSError as error:
        raise UnavailableError(f"{nvcc}: cannot be run: {error.strerror}. {_INSTALL}") from error


def _cmake_list(archs: Sequence[int]) -> str:
    """Machine code for each, and for the newest also PTX, which later GPUs compile on loading."""
    return ";".join([*(f"{arch}-real" for arch in archs[:-1]), str(archs[-1])])


def _names(archs: Iterable[int]) -> str:
    return ", ".join(f"sm_{arch}" for arch in archs)
