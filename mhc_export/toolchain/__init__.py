"""What this machine offers for building kernels: compilers, headers, GPUs and a cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Toolchain:
    """The compilers and settings that a part is built with. All of it goes into the cache key."""

    defines: Mapping[str, str] = field(default_factory=dict)  # given to CMake as -DNAME=value
    identity: str = ""  # such as a compiler's version
