"""The one reader of size expressions."""

import math

import pytest

from mhc_export.sizes.terms import evaluate, parse, read


@pytest.mark.parametrize(
    "text",
    [
        "(a + 3)//4 - -b",
        "a**2 % 5 != b",
        "abs(a - 2*b) >= 3",
        "a <= 4 or not (b > 2 and a == 7)",
        "max(a, b, 3) < math.ceil(float(a) / 0.75)",
    ],
)
def test_a_term_has_pythons_value(text):
    for sizes in ({"a": a, "b": b} for a in range(1, 9) for b in range(1, 6)):
        assert evaluate(read(text), sizes) == eval(text, {"math": math, **sizes})


def test_a_chain_of_lookups_is_one_name():
    assert read("torch.sym_max(L['x'].ids.size()[1], 2)") == ("max", "L.x.ids.size.1", 2)


@pytest.mark.parametrize(
    "text", ["print(a)", "a.count(1)", "'a' * 3", "(a**8)**8", "a**9", "a**b", "a[b]", "1 < a < 3"]
)
def test_other_python_is_refused(text):
    with pytest.raises(ValueError):
        read(text)
    assert parse(text) is None


def test_a_size_in_a_file_holds_only_int64_numbers():
    assert parse("2*seq") == ("mul", 2, "seq")
    assert parse("0.5*seq") is None and parse(f"{1 << 63}*seq") is None
