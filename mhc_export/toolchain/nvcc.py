"""Finds nvcc, the CUDA compiler, and checks that it can build for the wanted GPUs."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mhc_export.errors import UnavailableError
from mhc_export.toolchain import Toolchain
from mhc_export.toolchain.gpu import OLDEST_ARCH, arch_names, usable_gpu_archs

_OLDEST_NVCC = (12, 3)  # the first that captures overlapping launches in a graph
_INSTALL = "Install the CUDA toolkit, or run `pip install 'mhc-export[nvcc]'`, or set CUDACXX."


@dataclass(frozen=True)
class Nvcc:
    """A CUDA compiler that was found."""

    path: Path
    version: tuple[int, ...]
    archs: tuple[int, ...]  # those that it can compile for


def toolchain(archs: Sequence[int] = ()) -> Toolchain:
    """Find the nvcc and settings for these architectures, or else for this machine's GPUs."""
    archs = archs or usable_gpu_archs()
    nvcc = find_nvcc()
    if unknown := [arch for arch in archs if arch not in nvcc.archs]:
        raise UnavailableError(
            f"{nvcc.path}: cannot compile for {arch_names(unknown)}, "
            f"only for {arch_names(nvcc.archs)}. Correct --arch, or set CUDACXX to a newer nvcc."
        )
    defines = {
        "CMAKE_CUDA_COMPILER": str(nvcc.path),
        "CMAKE_CUDA_ARCHITECTURES": cmake_list(archs),
    }
    variables = ("CUDAFLAGS", "CUDAHOSTCXX", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
    return Toolchain(defines, repr([nvcc.version, *map(os.environ.get, variables)]))


def find_nvcc() -> Nvcc:
    """Find nvcc: $CUDACXX, or the first in $CUDA_HOME, on PATH, in /usr/local/cuda or from pip."""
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


def cmake_list(archs: Sequence[int]) -> str:
    """List architectures for CMake. The newest also gets PTX, for later GPUs to compile."""
    return ";".join([*(f"{arch}-real" for arch in archs[:-1]), str(archs[-1])])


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
