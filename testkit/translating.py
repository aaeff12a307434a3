"""Sends a plain function through export's own translation, with no file and no check.

What comes out is then compared with PyTorch at sizes of the caller's choice.
"""

import onnx
import onnx_ir as ir
import onnxruntime
import torch
from torch import nn

from mhc_export.capture.rewrite import capture
from mhc_export.onnx.guards import MARK, add_guards
from mhc_export.tensors import to_numpy, to_torch
from mhc_export.trace.loaded import Loaded, named_sizes, shape_at
from mhc_export.trace.state import StateWatch
from mhc_export.trace.tracing import trace_loaded
from mhc_export.trace.valid_sizes.decide import decide
from mhc_export.translator.convert import convert


class SizeRefused(Exception):
    """The file says that it is not valid at these sizes."""


class Translated:
    """`function` in ONNX. Each input's `axes` hold a size, or the name of a dynamic axis."""

    def __init__(self, function, example, axes):
        self.names = tuple(f"input_{index}" for index in range(len(example)))
        loaded = Loaded(
            module=function if isinstance(function, nn.Module) else nn.Module(),
            forward=function,
            input_names=self.names,
            axes=tuple(axes),
            example=tuple(example),
            example_origin="user",
            sampler=lambda sizes, seed: tuple(
                torch.zeros(shape_at(own, sizes), dtype=tensor.dtype)
                for own, tensor in zip(axes, example, strict=True)
            ),
            trace_sizes=named_sizes(axes, example),
        )
        traced = trace_loaded(loaded)
        StateWatch().judge(traced)
        self.model = convert(traced, capture(traced.program))
        contract = decide(traced, lambda sizes: False)
        add_guards(self.model, contract)
        self.ranges, self.conditions = contract.ranges, [text for text, _ in contract.relations]
        self.serialized = ir.to_proto(self.model).SerializeToString()
        onnx.checker.check_model(self.serialized, full_check=True)
        self._session = None

    def __call__(self, *tensors):
        """The outputs in stock ONNX Runtime."""
        if self._session is None:
            options = onnxruntime.SessionOptions()
            options.log_severity_level, options.intra_op_num_threads = 4, 1
            self._session = onnxruntime.InferenceSession(
                self.serialized, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        feeds = dict(zip(self.names, map(to_numpy, tensors), strict=True))
        try:
            return [to_torch(output) for output in self._session.run(None, feeds)]
        except Exception as error:  # they have no common base
            if MARK in str(error) or "Got invalid dimensions" in str(error):
                raise SizeRefused(str(error)) from error
            raise


def assert_same(got, expected, tolerance=1e-4):
    """Integers must be equal. Floats may differ by `tolerance`, of their own or the usual size."""
    assert len(got) == len(expected), "the number of outputs differs"
    for ours, theirs in zip(got, expected, strict=True):
        theirs = theirs.detach()
        if theirs.is_complex():
            theirs = torch.view_as_real(theirs.resolve_conj())
        allowed = tolerance if theirs.is_floating_point() else 0
        finite = theirs[theirs.isfinite()].double().abs()
        usual = max(1, float(finite.median())) if finite.numel() else 1
        torch.testing.assert_close(ours, theirs, rtol=allowed, atol=allowed * usual, equal_nan=True)
