"""Arithmetic on sizes gives in ONNX what it gives in Python."""

import math

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from testkit.translating import SizeRefused, Translated

NAMES = {"math": math, "max": torch.sym_max, "min": torch.sym_min, "int": torch.sym_int}
DIVISORS = st.sampled_from(["2", "3", "8", "-4", "7", "b", "(n + 1)", "(-n)"])
FACTORS = st.sampled_from(["0.29", "0.1", "0.7", "1.5", "-0.35"])
ROUNDINGS = st.sampled_from(["int", "math.floor", "math.ceil", "round"])


def formed(text, *parts):
    return st.builds(text.format, *parts)


def larger(inner):
    return st.one_of(
        formed("({} {} {})", inner, st.sampled_from("+-*"), inner),
        formed("({} {} {})", inner, st.sampled_from(["//", "%"]), DIVISORS),
        formed("{}({}, {})", st.sampled_from(["min", "max"]), inner, inner),
        formed("{}({} * {})", ROUNDINGS, inner, FACTORS),
        formed("{}({} / {})", ROUNDINGS, inner, DIVISORS),
        formed("{}({})", st.sampled_from(["-", "abs"]), inner),
    )


LEAVES = st.sampled_from(["n", "b", "(40 - n)", "(n - 9)", "(n * b)", "5"])
FORMULAS = st.lists(larger(st.recursive(LEAVES, larger, max_leaves=3)), min_size=3, max_size=3)


@settings(max_examples=settings().max_examples + 15)
@given(FORMULAS)
@example(["(256 - 9 * n) // 16", "-(-n // 4)", "int(n * 0.29)", "-n % 8"])
@example(["int(n**0.5)", "(n - 20) ** 3", "(9 - n) >> 2", "n << 3", "int((9 - n) // 1.5)"])
def test_a_formula_has_pythons_value_at_every_size(formulas):
    def values(x):
        sizes = dict(zip("bn", x.shape, strict=True))
        return [torch.full((), eval(text, NAMES | sizes), dtype=torch.int64) for text in formulas]

    translated = Translated(values, [torch.ones(3, 12)], [("batch", "seq")])
    compared = 0
    for batch, seq in [(2 + seq % 5, seq) for seq in (*range(2, 60), 100, 200, 1000)] + [(3, 12)]:
        x = torch.ones(batch, seq)
        try:
            assert translated(x) == values(x), (batch, seq)
            compared += 1
        except SizeRefused:  # torch guards on the sign of some operands
            assert (batch, seq) != (3, 12)
    assert compared
