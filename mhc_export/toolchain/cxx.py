"""Finds the C++ compiler."""

import os
import platform
import shlex
import shutil
import subprocess

from mhc_export.errors import UnavailableError
from mhc_export.toolchain import Toolchain


def compiler() -> list[str]:
    """The C++ compiler's command."""
    return toolchain().defines["CMAKE_CXX_COMPILER"].split(";")


def toolchain() -> Toolchain:
    """The C++ compiler: $CXX, or the first usual one on PATH."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    names = chosen[:1] or ["c++", "g++", "clang++"]
    path = next(filter(None, map(shutil.which, names)), None)
    if path:
        command = [path, *chosen[1:]]
        result = subprocess.run([*command, "--version"], capture_output=True, text=True)
        if result.returncode == 0:
            flags = [os.environ.get(name, "") for name in ("CXXFLAGS", "LDFLAGS")]
            identity = repr([result.stdout, platform.machine(), platform.libc_ver(), *flags])
            return Toolchain({"CMAKE_CXX_COMPILER": ";".join(command)}, identity)
    raise UnavailableError(
        f"No working C++ compiler was found (tried {', '.join(names)}). "
        "Install g++ or clang++, or set CXX to one."
    )
