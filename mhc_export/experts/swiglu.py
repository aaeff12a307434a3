"""Recognises DeepSeek's gated activation between two products, however it is spelled."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from mhc_export.onnx.builder import IR_VERSION
from mhc_export.onnx.precision import widen

_HUGE, _TINY = 2.0**20, 2.0**-20
_SIZES = (0.01, 0.3, 1, 3, 10, 30, 1000)  # of the values in each row that is tried


def limit_between(projected: ir.Value, gated: ir.Value, width: int) -> float | None:
    """Return L, if `gated` is silu(min(gate, L)) · clip(up, -L, L) of `projected` = [gate | up].

    L is infinite if nothing is clipped. None means that `gated` is anything else. The nodes between
    the two values are run in fp32, first to read off L, and then to compare on rows of each size.
    """
    from onnx.reference import ReferenceEvaluator

    graph = projected.graph
    assert isinstance(graph, ir.Graph)
    try:
        between = ir.convenience.extract(graph, [projected], [gated])
    except ValueError:  # it needs more than `projected`, such as an expert's bias
        return None
    model = ir.Model(between, ir_version=IR_VERSION)
    widen(model, keep_mhc=False)
    drawn = np.random.default_rng(0).standard_normal((len(_SIZES), 2, width))
    usual = [*drawn * np.reshape(_SIZES, (-1, 1, 1)), np.full((2, width), _HUGE)]
    rows = np.stack([*usual, usual[-1] * [[1], [_TINY / _HUGE]]]).astype(np.float32)
    with np.errstate(all="ignore"):
        feeds = {projected.name: rows.reshape(len(rows), -1)}
        evaluator: Any = ReferenceEvaluator(ir.to_proto(model))
        (found,) = evaluator.run(None, feeds)
        limit = float(np.float32(_TINY * found[-2, 0] / found[-1, 0]))
        gate, up = np.minimum(rows[:, 0], limit), np.clip(rows[:, 1], -limit, limit)
        expected = gate / (1 + np.exp(-gate)) * up
    if found.shape != expected.shape or not np.allclose(found, expected, rtol=1e-5, atol=1e-9):
        return None
    return math.inf if limit >= _HUGE else limit
