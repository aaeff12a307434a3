"""Replaces each mHC node with its function body, for runtimes that have no functions."""

import onnx_ir as ir
from onnx_ir.passes import common

from mhc_export.spec import DOMAIN


def inline(model: ir.Model) -> None:
    """Leave only standard ops in `model`. Kernel libraries then have nothing to take over."""
    common.InlinePass()(model)
    model.opset_imports.pop(DOMAIN, None)
    # OpenVINO fails on a loop body that returns one of its inputs as it is.
    common.OutputFixPass()(model)
    common.NameFixPass()(model)
