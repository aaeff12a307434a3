"""The CPU's products with matrices that stay as a checkpoint stores them."""

from mhc_export.codegen.plan import Part, Plan


def part(plan: Plan) -> Part:
    """The sources of those kernels. Their ops are part of the ONNX Runtime adapter."""
    return Part("linear", ("kernels/linear",))
