"""Traces and captures a model, and compares the result with it."""

import torch

from mhc_export.capture.observe import run_observed
from mhc_export.capture.rewrite import capture
from mhc_export.trace.patches.source_lines import innermost_lines


def traced(model, *inputs, dynamic=2):
    """The program, with this many leading axes of each input dynamic."""
    shapes = torch.export.ShapesCollection()
    for tensor in inputs:
        shapes[tensor] = dict.fromkeys(range(dynamic), torch.export.Dim.AUTO)
    with innermost_lines():
        return torch.export.export(model, inputs, dynamic_shapes=shapes if dynamic else None)


def assert_equal_outputs(captured, model, *inputs, tolerance=2e-5):
    """Require the model's outputs, to a tolerance relative to each one's largest value."""
    got = run_observed(captured.program, inputs, lambda *_: None)
    with torch.no_grad():
        expected = model(*inputs)
    for a, b in zip(got, expected if isinstance(expected, tuple) else [expected], strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * b.abs().max().item())


def captured_exactly(model, *inputs, dynamic=2, tolerance=2e-5):
    """Capture, and require the model's own outputs, at other sizes where they are dynamic."""
    captured = capture(traced(model, *inputs, dynamic=dynamic))
    longer = [torch.cat([t, t.flip(0) * 0.01]) if dynamic else t for t in inputs]
    assert_equal_outputs(captured, model, *longer, tolerance=tolerance)
    return captured


def names(captured):
    """The name of each site's op."""
    return [site.spec.op.name for site in captured.sites]
