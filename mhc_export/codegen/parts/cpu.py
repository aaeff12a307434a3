"""The CPU kernels."""

from mhc_export.codegen.plan import Part, Plan


def part(plan: Plan) -> Part:
    return Part("cpu", ("kernels/cpu",))
