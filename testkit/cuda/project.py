"""The generated CUDA kernels with their C interface, for builds that use no CMake."""

import re
from pathlib import Path

from mhc_export.codegen.cuda_candidates import STANDARD_SCHEDULES, UNTUNED
from mhc_export.codegen.parts.cuda import with_tuning
from mhc_export.codegen.plan import Plan
from mhc_export.codegen.render import parts_of, render
from mhc_export.options import Target
from mhc_export.spec import OPS

SCHEDULES = STANDARD_SCHEDULES
KERNELS = "generated/cuda_kernels.cu"
CANDIDATES = "generated/cuda_candidates.cu"
INTERFACE = ("plugins/c/mhc.cc", "plugins/common/op.cc", "generated/op_table.cc", "no_cpu.cc")
FLAGS = ("-std=c++17", "-Iplugins", "-DMHC_WITH_CUDA")


def sources(sizes, generated=(), tuning=UNTUNED):
    """The project's files, by relative path. It has every named op, and the `generated` ones."""
    plan = Plan(Target.CUDA, tuple(sizes), (*OPS.values(), *generated), c_abi=True)
    files = render(plan, with_tuning(plan, parts_of(plan), tuning))
    files = {name: text for name, text in files.items() if not name.startswith("generated/cpu")}
    return files | {"no_cpu.cc": Path(__file__).with_name("no_cpu.cc").read_bytes()}


def local_bytes(said):
    """What each kernel keeps outside registers, from the output of nvcc's --resource-usage."""
    usage = re.findall(r"for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores", said)
    assert len(usage) >= said.count("Compiling entry function")
    return {name: int(stack) + int(spills) for name, stack, spills in usage}


def write(files, folder):
    """Write a project's files into a folder."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
