"""What a run checks and times, and the device that it does so on."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mhc_export.codegen.cuda_candidates import Shape, Tuning
from mhc_export.runtimes.native import NativeLibrary
from mhc_export.spec import OPS, DType, Op, Size, Spec
from mhc_export.tuning.target_gpu import Device, load
from testkit import programs
from testkit.cuda.emulator import build as emulator
from testkit.cuda.emulator.device import Emulated
from testkit.problems import BOUNDARY, OTHER_SIZES, RELEASED

HEAD, POST = "MhcHead", "MhcPost"


@dataclass(frozen=True)
class Contents:
    """What one library holds."""

    sizes: tuple[Size, ...]
    generated: tuple[Op, ...]
    tuning: Tuning


@dataclass(frozen=True)
class Suite:
    """The ops of a run. `targets` and `others` are swept, in this order."""

    sizes: tuple[Size, ...]  # where the standard schedules are checked
    checked_tokens: tuple[int, ...]
    targets: tuple[Spec, ...]  # those that the speed targets are about, and the peer runs
    others: tuple[Spec, ...]
    large_elements: int  # T·M·H for the check of offsets

    @property
    def swept(self) -> tuple[Spec, ...]:
        """Every op whose schedules are timed."""
        return self.targets + self.others

    def only(self, pattern: re.Pattern[str]) -> "Suite":
        """With only those swept ops whose label matches."""
        targets, others = (
            tuple(spec for spec in specs if pattern.search(label(spec)))
            for specs in (self.targets, self.others)
        )
        return replace(self, targets=targets, others=others)

    def library_of(self, spec: Spec) -> str:
        """The name of the library that has an op. There are several, which build side by side."""
        if spec.op.program:
            return "programs"
        return spec.size.namespace if spec.size in {s.size for s in self.swept} else "unswept"

    def libraries(self, shapes: dict[Spec, list[Shape]]) -> dict[str, Contents]:
        """The contents of each, given the candidates of the swept ops."""
        specs = [*self.swept, *(Spec(OPS[BOUNDARY], size) for size in self.sizes)]
        found = {}
        for name in dict.fromkeys(map(self.library_of, specs)):
            own = [spec for spec in dict.fromkeys(specs) if self.library_of(spec) == name]
            offers = tuple((spec, shape) for spec in own for shape in shapes.get(spec, ()))
            sizes = tuple(dict.fromkeys(spec.size for spec in own))
            generated = tuple(spec.op for spec in own if spec.op.program)
            found[name] = Contents(sizes, generated, Tuning(offers))
        return found


def label(spec: Spec) -> str:
    """An op and its size, in a few words."""
    return f"{spec.op.name.removeprefix('Mhc')[:19]} {spec.size}"


def full_suite() -> Suite:
    """The suite for a GPU."""
    flash, *_ = widths = (RELEASED[0], RELEASED[1], RELEASED[3])
    untuned = (
        Size(4, 2048, DType.BF16),
        Size(4, 1024, DType.BF16),
        Size(4, 4096, DType.FP16),
        Size(2, 4096, DType.BF16),
        Size(8, 4096, DType.BF16),
    )
    samples = (programs.sample(name, 4, flash.h) for name in ("each_stream", "layer_norm"))
    return Suite(
        sizes=(*RELEASED, Size(4, 4096, DType.FP16), Size(4, 4096, DType.FP32), *OTHER_SIZES),
        checked_tokens=(0, 1, 35, 1061),
        targets=tuple(Spec(OPS[op], size) for op in (BOUNDARY, HEAD) for size in widths),
        others=(
            *(Spec(OPS[POST], size) for size in widths),
            *(Spec(programs.ops_of(program)[0], flash) for program in samples),
            *(Spec(OPS[BOUNDARY], size) for size in untuned),
        ),
        large_elements=2**32,
    )


def small_suite() -> Suite:
    """The suite for the emulator."""
    (size,) = emulator.SMALL
    return Suite((size,), (0, 3), (Spec(OPS[BOUNDARY], size),), (), 2**14)


class Bench(Device):
    """A GPU with a suite's libraries, which lie in `folder`."""

    compiler = "inductor"  # torch.compile's backend

    def __init__(self, suite: Suite, folder: Path) -> None:
        super().__init__()
        self.suite, self.folder = suite, folder

    def describe(self) -> dict[str, str]:
        """The machine, for the report."""
        gpu = self.gpu
        return {"device": gpu.name, "arch": f"sm_{gpu.architecture}", "torch": torch.__version__}

    def path_of(self, library: str) -> Path:
        """The file of the library with this name."""
        return self.folder / f"lib{library}.so"

    def native(self, spec: Spec) -> NativeLibrary:
        """The library that has this op."""
        return load(self.path_of(self.suite.library_of(spec)))


class EmulatedBench(Bench, Emulated):
    """Runs every task at a small size, so that they keep working where there is no GPU."""

    compiler = "eager"

    def describe(self) -> dict[str, str]:
        """That it is no GPU."""
        return {"device": "the emulator: no GPU ran, and the times mean nothing"}
