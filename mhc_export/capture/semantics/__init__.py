"""Defines what each ATen op does to symbolic tensors. An op with no rule here ends a region."""

from mhc_export.capture.semantics import contractions, elementwise, moves, reductions
from mhc_export.capture.semantics.call import RULES, Call

__all__ = ["RULES", "Call", "contractions", "elementwise", "moves", "reductions"]
