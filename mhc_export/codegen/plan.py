"""Describes a kernel library, and the parts of its project, before anything is generated."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mhc_export.errors import InputError
from mhc_export.gates.program import Program
from mhc_export.options import Target
from mhc_export.spec import OPS, Op, Size
from mhc_export.toolchain import Toolchain

MAX_SIZES = 64
MAX_PROGRAMS = 256


@dataclass(frozen=True)
class Plan:
    """What one library holds. Its kernel tables follow the order of `sizes`."""

    target: Target
    sizes: tuple[Size, ...]
    ops: tuple[Op, ...] = tuple(OPS.values())
    archs: tuple[str, ...] = ()  # such as "sm_90"; none means this machine's GPUs
    c_abi: bool = False  # the plain C interface, in place of ONNX Runtime's
    tensorrt_include: Path | None = None
    linear: bool = False  # also the products with stored matrices, for ONNX Runtime on the CPU

    def __post_init__(self) -> None:
        if not 1 <= len(self.sizes) <= MAX_SIZES:
            raise InputError(
                f"A library holds 1 to {MAX_SIZES} sizes (M, H, dtype), not {len(self.sizes)}."
            )
        if len(self.programs) > MAX_PROGRAMS:
            raise InputError(
                f"A library holds at most {MAX_PROGRAMS} gate programs, not {len(self.programs)}."
            )

    @property
    def programs(self) -> tuple[Program, ...]:
        """Return the gate programs of the generated ops, each once."""
        return tuple(dict.fromkeys(op.program for op in self.ops if op.program))

    @property
    def part_names(self) -> tuple[str, ...]:
        """Name the modules of `codegen.parts` whose `part(plan)` make up the library."""
        if self.target is Target.TENSORRT:
            return ("common", "cuda", "tensorrt")
        devices = ("cpu", "cuda") if self.target is Target.CUDA else ("cpu",)
        adapter = "c" if self.c_abi else "onnxruntime"
        return ("common", *devices, *["linear"] * self.linear, adapter)

    @property
    def library_name(self) -> str:
        """Return the name that CMake knows the library by."""
        return {"tensorrt": "mhc_trt", "onnxruntime": "mhc_ort", "c": "mhc_c"}[self.part_names[-1]]

    @property
    def library_file(self) -> str:
        """Return the name of the built file."""
        return f"lib{self.library_name}.so"


def distinct(sizes: Iterable[Size]) -> tuple[Size, ...]:
    """Sort sizes and drop repeats, so that equal sets share a cached library."""
    return tuple(sorted(set(sizes)))


@dataclass(frozen=True)
class Part:
    """A piece of a generated project.

    Each `templates/<name>/FILE.j2` becomes `generated/FILE`. One of them is `<name>.cmake`, which
    adds the part's sources to the CMake target `mhc`.
    """

    name: str
    folders: tuple[str, ...] = ()  # under plugins/; their files are copied
    variables: Mapping[str, object] = field(default_factory=dict)  # for templates, beside `plan`
    files: Mapping[str, Path] = field(default_factory=dict)  # more to copy, by place in the project
    exports: tuple[str, ...] = ()  # the library's entry points
    toolchain: Callable[[], Toolchain] = Toolchain  # called only to build
