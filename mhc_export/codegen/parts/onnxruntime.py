"""The ONNX Runtime adapter."""

from mhc_export.codegen.plan import Part, Plan
from mhc_export.spec import DOMAIN
from mhc_export.toolchain.ort_headers import c_headers, include_dir


def part(plan: Plan) -> Part:
    """Return the adapter's sources, with the C headers of ONNX Runtime that they include."""
    headers = {f"third_party/onnxruntime/{h.name}": h for h in c_headers(include_dir())}
    exports = ("RegisterCustomOps", "MhcHasCuda")
    return Part("onnxruntime", ("onnxruntime",), {"domain": DOMAIN}, headers, exports)
