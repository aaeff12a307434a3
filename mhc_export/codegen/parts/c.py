"""The plain C interface."""

from mhc_export.codegen.plan import Part, Plan
from mhc_export.files import PLUGINS


def part(plan: Plan) -> Part:
    """Return the sources of the C interface."""
    header = "kernels/cuda/launch.h"  # its types are needed with or without CUDA kernels
    return Part("c", ("c",), files={f"plugins/{header}": PLUGINS / header}, exports=("mhc_*",))
