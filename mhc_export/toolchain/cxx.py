"""Finds the C++ compiler, and builds single files with it."""

import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from mhc_export.errors import UnavailableError
from mhc_export.progress import step
from mhc_export.toolchain import Toolchain
from mhc_export.toolchain.cache import cached, entry_path

_FLAGS = ("CXXFLAGS", "LDFLAGS")
_SHOWN_LINES = 20


def compiler() -> list[str]:
    """Return the C++ compiler's command."""
    return toolchain().defines["CMAKE_CXX_COMPILER"].split(";")


def toolchain() -> Toolchain:
    """Find the C++ compiler: $CXX, or the first usual one on PATH."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    names = chosen[:1] or ["c++", "g++", "clang++"]
    path = next(filter(None, map(shutil.which, names)), None)
    if path:
        command = [path, *chosen[1:]]
        result = subprocess.run([*command, "--version"], capture_output=True, text=True)
        if result.returncode == 0:
            flags = [os.environ.get(name, "") for name in _FLAGS]
            identity = repr([result.stdout, platform.machine(), platform.libc_ver(), *flags])
            return Toolchain({"CMAKE_CXX_COMPILER": ";".join(command)}, identity)
    raise UnavailableError(
        f"No working C++ compiler was found (tried {', '.join(names)}). "
        "Install g++ or clang++, or set CXX to one."
    )


def shared_object(source: Path, flags: Sequence[str], purpose: str, depends_on: str = "") -> Path:
    """Build one source file and the headers beside it into a cached library, and return that.

    `depends_on` names whatever else the result depends on, such as the version of its headers.
    """
    texts = [path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h")))]

    def make(draft: Path) -> None:
        own = [flag for name in _FLAGS for flag in shlex.split(os.environ.get(name, ""))]
        command = [*compiler(), *own, "-shared", "-fPIC", str(source), *flags, f"-o{draft}"]
        with step(f"Building {purpose}"):
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            ending = "\n".join(result.stderr.splitlines()[-_SHOWN_LINES:])
            raise UnavailableError(f"Could not build {purpose}:\n{ending}")

    name = f"libmhc_{source.stem}.so"
    return cached(entry_path("objects", name, toolchain(), flags, depends_on, texts), make)
