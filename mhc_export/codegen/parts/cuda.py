"""The CUDA kernels."""

from functools import partial

from mhc_export.codegen.plan import Part, Plan
from mhc_export.toolchain.gpu import parse_archs
from mhc_export.toolchain.nvcc import cmake_list, toolchain


def part(plan: Plan) -> Part:
    archs = parse_archs(plan.archs)
    variables = {"architectures": cmake_list(archs) if archs else "native"}
    return Part("cuda", ("kernels/cuda",), variables, toolchain=partial(toolchain, archs))
