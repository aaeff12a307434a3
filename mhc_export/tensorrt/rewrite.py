"""Lists the rewrites that fit an exported graph to TensorRT. The result is standard ONNX."""

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from mhc_export.experts.fixed_blocks import rewrite_experts
from mhc_export.onnx.waiting import drop_waits
from mhc_export.tensorrt.attention import rewrite_attention
from mhc_export.tensorrt.scatters import rewrite_scatters
from mhc_export.tensorrt.words import store_words


def rewrite_for_tensorrt(model: ir.Model) -> None:
    """Rewrite the experts, packed weights, attention and scatters of `model`, in place.

    No weight is read until the model is saved, and a second call changes nothing. Raises
    InputError for a scatter that cannot be rewritten.
    """
    drop_waits(model)
    rewrite_scatters(model)
    rewrite_experts(model)
    store_words(model)
    rewrite_attention(model)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
