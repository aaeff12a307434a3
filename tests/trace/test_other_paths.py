"""Sizes of 1, at which a model's code takes another path than was traced."""

import pytest
import torch

from mhc_export import InputError
from mhc_export.model_loader import trace
from mhc_export.options import LoadOptions
from mhc_export.parity.comparison import graph_agrees
from mhc_export.trace.valid_sizes.decide import decide
from tests.checkpoint.saved_models import Function

X = torch.randn(3, 9, 4, generator=torch.Generator().manual_seed(0))
NO_FILE = ["<ipython-input-3-5f2a>", "<stdin>", "<string>"]


def contract_of(forward):
    traced = trace(Function(forward), X)
    return decide(traced, lambda sizes: graph_agrees(traced, sizes))


def defined_in(filename, source):
    exec(compile(source, filename, "exec"), scope := {})
    return scope["forward"]


def windowed(x, window):
    return x * (torch.arange(x.shape[1]) < window)[:, None]


@pytest.mark.parametrize("window", [64, 3000, 100_000])
@pytest.mark.parametrize("windowed_alone", [True, False])
def test_a_window_that_only_one_path_has_limits_the_other(window, windowed_alone):
    def forward(_, x):
        return windowed(x, window) if bool(x.shape[0] == 1) == windowed_alone else x * 1

    contract = contract_of(forward)
    assert contract.allows({"batch": 1, "seq": window - 1})
    assert not contract.allows({"batch": 1, "seq": window + 1})
    assert contract.allows({"batch": 2, "seq": window + 1})


@pytest.mark.parametrize("window", [64, 100_000])
def test_a_window_that_both_paths_have_limits_nothing(window):
    contract = contract_of(
        lambda _, x: windowed(x + x, window) if x.shape[0] == 1 else 2 * windowed(x, window)
    )
    assert contract.allows({"batch": 1, "seq": 2 * window})


@pytest.mark.parametrize("filename", NO_FILE)
def test_a_branch_is_seen_in_code_that_has_no_file(filename):
    source = "forward = lambda _, x: x * 2 if x.shape[0] == 1 and x.shape[1] > 100 else x + 1"
    contract = contract_of(defined_in(filename, source))
    assert [relation.text for relation in contract.relations] == ["batch != 1 or seq <= 100"]


@pytest.mark.parametrize("filename", NO_FILE)
def test_a_caught_branch_on_values_is_seen_in_code_that_has_no_file(filename):
    source = "def forward(_, x):\n try: return x / 9 if x.max() > 9 else x\n except: return x + 1"
    with pytest.raises(InputError, match=f"(?s)catches the error.*{filename}:2"):
        trace(Function(defined_in(filename, source)), X)


def test_a_shape_that_is_wrong_where_two_of_three_axes_are_one():
    model = Function(lambda _, x: x.flatten(0, 1).squeeze(0).sum(0))
    traced = trace(model, X, LoadOptions(input_specs=("x:float32[batch,seq,width]",)))
    contract = decide(traced, lambda sizes: graph_agrees(traced, sizes))
    assert [relation.text for relation in contract.relations] == ["batch != 1 or seq != 1"]
