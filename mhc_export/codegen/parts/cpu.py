"""The CPU kernels."""

from mhc_export.codegen.plan import Part, Plan


def part(plan: Plan) -> Part:
    """Return the sources of the CPU kernels."""
    return Part("cpu", ("kernels/cpu",))
