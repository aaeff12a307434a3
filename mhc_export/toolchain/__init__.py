"""What this machine offers for building kernels: compilers, headers, GPUs and a cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Toolchain:
    """What a part needs from this machine. All of it goes into the cache key."""

    defines: Mapping[str, str] = field(default_factory=dict)  # given to CMake as -DNAME=value
    identity: str = ""  # such as a compiler's version
