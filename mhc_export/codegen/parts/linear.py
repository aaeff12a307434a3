"""The CPU's products with matrices that stay as a checkpoint stores them."""

from mhc_export.codegen.plan import Part, Plan


def part(plan: Plan) -> Part:
    """Return the sources of the linear kernels. The ONNX Runtime adapter declares their ops."""
    return Part("linear", ("kernels/linear",))
