import pytest
import torch
from torch import nn

from mhc_export.errors import InputError
from mhc_export.model_loader import load, trace
from mhc_export.options import LoadOptions, Range
from tests.checkpoint.saved_models import Function, assert_graph_matches, block


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("positions", torch.randn(50, 8))

    def forward(self, x, extras, *, gain=1, mask=None):
        self.cache = x
        y = self.linear(x) * gain + self.positions[: x.shape[1]] + extras["bias"]
        return {"hidden": y * mask[..., None], "x": (y.sum(-1), None), "count": 3}


def test_keyword_and_nested_inputs_keep_their_names_and_order():
    model = Several()
    inputs = {
        "mask": torch.ones(1, 1),
        "gain": 3,
        "extras": {"bias": torch.randn(8)},
        "x": torch.randn(1, 1, 8),
    }
    traced = trace(model, inputs)
    assert traced.input_names == ("x", "extras.bias", "mask")
    assert traced.output_names == ("hidden", "x.0", "count")
    assert traced.axes == (("batch", "seq", 8), (8,), ("batch", "seq"))
    assert traced.ranges == {"batch": Range(2, None), "seq": Range(2, 50)}
    assert set(traced.program.state_dict) == set(model.state_dict())
    torch.testing.assert_close(traced.run(*traced.example)[0], model(**inputs)["hidden"])
    assert_graph_matches(traced, batch=4, seq=9)


def test_the_users_model_is_unchanged():
    model = Function(lambda self, x: setattr(self, "cache", x) or self.drop(x.add_(1)))
    model.drop, model.frozen = nn.Dropout(0.9), nn.Identity().eval()
    x = torch.zeros(2, 3, 5)
    traced = trace(model, x)
    assert traced.run(x)[0].eq(1).all()
    assert (model.training, model.drop.training, model.frozen.training) == (True, True, False)
    assert not hasattr(model, "cache")
    assert not x.any()


@pytest.mark.parametrize("lead", [(1, 1), (4, 4)])
def test_batch_and_sequence_are_dynamic_whatever_the_example(lead):
    traced = trace(block(), torch.randn(*lead, 4, 6))
    assert traced.axes == (("batch", "seq", 4, 6),)
    assert traced.example[0].shape[:2] == lead
    assert_graph_matches(traced, batch=2, seq=11)


def test_streams_after_one_token_axis_stay_fixed():
    traced = trace(block(), torch.randn(1, 4, 6))
    assert traced.axes == (("batch", 4, 6),)
    assert_graph_matches(traced, batch=5)


def test_an_axis_that_python_code_fixes_keeps_the_examples_size(caplog):
    model = Function(lambda self, x: sum(x[:, i] for i in range(x.shape[1])))
    traced = trace(model, torch.randn(2, 2, 5))
    assert traced.axes == (("batch", 2, 5),)
    assert "axis 1 of x, so the export takes size 2 only" in caplog.text


def test_the_trace_takes_the_branch_of_the_example():
    model = Function(lambda self, x: x * 2 if x.shape[1] % 4 == 0 else x, linear=nn.Linear(8, 8))
    traced = trace(model, torch.randn(2, 8, 8))
    assert any("Mod" in str(guard.expr) for guard in traced.shape_env.guards)
    assert_graph_matches(traced, seq=12)


def test_a_derived_axis_follows_in_samples():
    class Halves(nn.Module):
        def forward(self, a, b):
            return torch.cat([a, a]) + b

    specs = ("a:float32[n=3,5]", "b:float32[twice=6,5]")
    traced = trace(Halves(), options=LoadOptions(input_specs=specs))
    assert [len(tensor) for tensor in traced.sample({"n": 7})] == [7, 14]


def test_nodes_record_their_module_and_source_line():
    traced = trace(nn.Sequential(block()), torch.randn(2, 3, 4, 6))
    (softmax,) = (node for node in traced.program.graph.nodes if node.name == "softmax")
    assert [path for path, _ in softmax.meta["nn_module_stack"].values()][-1] == "0"
    assert ".softmax(-1) + eps" in softmax.meta["stack_trace"].splitlines()[-1]


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_wrappers_are_removed(wrap):
    model = nn.Linear(3, 3)
    assert load(wrap(model), torch.randn(2, 3)).module is model


def test_root_hooks_run_once():
    model = nn.Linear(3, 3)
    model.register_forward_hook(lambda module, args, output: output + 1)
    assert_graph_matches(trace(model, torch.randn(2, 3)))


def test_an_untraceable_model_is_shown_its_line(capfd):
    model = Function(lambda self, x: x if x.sum() > 0 else -x)
    with pytest.raises(InputError, match=r"depends on a tensor's values[^$]*test_tracing.py:\d+"):
        trace(model, torch.randn(2, 3))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (Function(lambda self, x: None), torch.ones(2, 3), "returns no tensor"),
        (nn.Bilinear(3, 3, 3), (torch.ones(3),) * 3, r"do not fit forward\(input1, input2\)"),
        (nn.Linear(3, 3), 5, "hold no tensor"),
        (nn.Linear(3, 3, device="meta"), torch.ones(2, 3), "no data for weight"),
        (object(), None, "is not a path"),
    ],
)
def test_bad_calls(model, inputs, message):
    with pytest.raises(InputError, match=message):
        trace(model, inputs)
