"""The CUDA kernels, with the candidates and rules of a tuning."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from mhc_export.codegen.cuda_candidates import AUTO, STANDARD_SCHEDULES, UNTUNED, Shape, Tuning
from mhc_export.codegen.parts.common import variant_of
from mhc_export.codegen.plan import Part, Plan
from mhc_export.spec import Size, Spec
from mhc_export.toolchain.gpu import parse_archs
from mhc_export.toolchain.nvcc import cmake_list, toolchain

# Candidates are compiled in groups: side by side, but not each with nvcc's start-up to itself.
_PER_UNIT = 8


class _Kernel(NamedTuple):
    """A candidate as it is compiled. Ops that differ only in run-time flags share one."""

    shape: Shape
    size: Size
    gates: str  # a C++ type
    program: int
    post: bool

    @classmethod
    def of(cls, plan: Plan, spec: Spec, shape: Shape) -> "_Kernel":
        op, m = spec.op, spec.size.m
        if op.program:
            number = plan.programs.index(op.program) + 1
            return cls(shape, spec.size, f"gates::Program_{op.program.digest}", number, op.has_post)
        return cls(shape, spec.size, f"NamedGates<{m}, {op.rows(m)}>", 0, op.has_post)

    @property
    def family(self) -> str:
        return f"{type(self.shape).__name__}Kernel"

    @property
    def constants(self) -> dict[str, int]:
        fields = asdict(self.shape) | {"post": self.post, "program": self.program}
        return {f"k{name.title()}": int(value) for name, value in fields.items()}


def part(plan: Plan, tuning: Tuning = UNTUNED) -> Part:
    """Return the sources of the CUDA kernels, with the candidates that `tuning` names."""
    archs = parse_archs(plan.archs)
    chosen = [(rule.spec, rule.schedule) for rule in tuning.rules]
    shapes = [(spec, s) for spec, s in (*tuning.offers, *chosen) if isinstance(s, Shape)]
    kernels = list(dict.fromkeys(_Kernel.of(plan, spec, shape) for spec, shape in shapes))
    numbered = list(enumerate(kernels))
    variables = {
        "architectures": cmake_list(archs) if archs else "native",
        "units": [
            numbered[first : first + _PER_UNIT] for first in range(0, len(kernels), _PER_UNIT)
        ],
        "tuning": tuning,
        "tables": [_table(plan, size, kernels, tuning) for size in plan.sizes],
    }
    folders = ("kernels/cuda", "kernels/cuda/candidates") if kernels else ("kernels/cuda",)
    return Part("cuda", folders, variables, toolchain=partial(toolchain, archs))


def with_tuning(plan: Plan, parts: Iterable[Part], tuning: Tuning) -> list[Part]:
    """Return the plan's `parts`, with this tuning in the CUDA part."""
    return [part(plan, tuning) if other.name == "cuda" else other for other in parts]


def _table(plan: Plan, size: Size, kernels: list[_Kernel], tuning: Tuning) -> dict[str, Any]:
    """Return one size's `mhc::cuda::Tuning`: the numbers of its candidates, and its rules."""
    own = [kernel for kernel in kernels if kernel.size == size]
    names = [AUTO, *STANDARD_SCHEDULES, *own]  # numbered from -1
    rules = []
    for rule in (rule for rule in tuning.rules if rule.spec.size == size):
        chosen = rule.schedule
        name = _Kernel.of(plan, rule.spec, chosen) if isinstance(chosen, Shape) else chosen
        most = "INT64_MAX" if rule.most_tokens is None else rule.most_tokens
        rules.append((variant_of(plan, rule.spec.op), most, names.index(name) - 1))
    return {"size": size, "candidates": [kernels.index(kernel) for kernel in own], "rules": rules}
