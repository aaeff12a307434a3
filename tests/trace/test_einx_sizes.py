import onnx
import onnxruntime
import pytest
import torch

import mhc_export
from mhc_export.model_loader import trace
from mhc_export.trace.patches.einx_sizes import general_einx, plain_einx
from tests.checkpoint.saved_models import Function, assert_graph_matches

einx = pytest.importorskip("einx")
add = einx.add  # as `from einx import add` binds it


def rand(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def ids(*shape):
    return torch.randint(4, shape, generator=torch.Generator().manual_seed(0))


X = rand(2, 3, 4)
HALF = X.bfloat16()
BINARY = (
    "add subtract multiply divide true_divide floor_divide logical_and logical_or logaddexp "
    "maximum minimum less less_equal greater greater_equal equal not_equal"
)


@pytest.mark.parametrize(
    ("name", "description", "operands", "sizes"),
    [
        *((name, "j, i -> 1 i j", (ids(5), ids(3) + 1.0), {}) for name in BINARY.split()[:8]),
        *((name, "j, i -> i j", (ids(5) * 1.0, ids(3) * 1.0), {}) for name in BINARY.split()[8:]),
        *((n, "b [n] d", (X,), {}) for n in ("sum", "mean", "max", "min", "logsumexp", "softmax")),
        *((name, "b n d -> d b", (X > 0,), {}) for name in ("any", "all")),
        ("add", "b n d, s d -> (b s) n d", (X, rand(5, 4)), {}),
        ("add", "b (h d), d, h -> h b d", (rand(2, 6), rand(3), rand(2)), {}),
        ("add", "b 1 d, n -> b n d r", (rand(2, 1, 4), rand(3)), {"r": 2}),
        ("add", "b n d, ", (HALF, 0.5), {}),
        ("add", "b n d, ", (HALF, 2), {}),
        ("add", "b n d, ", (HALF, rand()), {}),
        ("add", "b n d, ", (X.double(), 1000.1), {}),
        ("less", "b n, ", (ids(2, 3), 2), {}),
        ("maximum", "b n d, ", (HALF, 0.5), {}),
        ("subtract", ", b n d", (1.0, HALF), {}),
        ("subtract", "... j, ... i -> ... i j", (X, rand(2, 3, 5)), {}),
        ("subtract", "... j, ... i -> ... i j", (rand(3), rand(5)), {}),
        ("multiply", "b f n, n f", (X, rand(4, 3)), {}),
        ("multiply", "s... d, d -> (s...) d", (X, rand(4)), {}),
        ("where", "b n, b n d, -> b n d", (rand(2, 3) > 0, HALF, 0.0), {}),
        ("where", "i j, j,", (rand(2, 3) > 0, ids(3), -1), {}),
        ("id", "b n (h d) -> b h n d", (X,), {"h": 2}),
        ("id", "b n d -> (b 2) (n (d 3))", (X,), {}),
        ("sum", "... c -> ...", (X,), {}),
        ("sum", "b [...]", (X,), {}),
        ("log_softmax", "b [n] d -> d [n] b", (X,), {}),
        ("dot", "... v, v d -> ... d", (X, rand(4, 5)), {}),
        ("get_at", "b n [l], b n -> b n", (X, ids(2, 3)), {}),
        ("get_at", "b [m], b n -> b n", (rand(2, 4), ids(2, 3)), {}),
        ("get_at", "[v] d, b n -> b d n", (rand(4, 5), ids(2, 3)), {}),
    ],
)
def test_results_are_those_of_einx(name, description, operands, sizes):
    expected = getattr(einx, name)(description, *operands, **sizes)
    torch.testing.assert_close(plain_einx(name, description, operands, sizes), expected)


@pytest.mark.parametrize(
    ("name", "description", "operands", "sizes"),
    [
        ("add", "b n d, n", (X, rand(4)), {}),
        ("add", "b n, n", (X, rand(3)), {}),
        ("add", "b n d, n -> b n", (X, rand(3)), {}),
        ("add", "i j, j i", (rand(2, 2), rand(2, 2)), {}),
        ("add", "b n d, d", (X, torch.zeros), {}),
        ("add", "b n d, d", (X, rand(4)), {"graph": True}),
        ("id", "b n (h d) -> b n h d", (X,), {}),
        ("id", "b n (h d) -> b n h d", (X,), {"h": 3}),
        ("id", "b n (p + q) -> b n p, b n q", (X,), {"p": 1}),
        ("id", "i i -> i", (rand(2, 2),), {}),
        ("sum", "b n ([d])", (X,), {}),
        ("sum", "b n [d]", (X,), {"keepdims": True}),
        ("sum", "b [s]...", (X,), {}),
        ("sort", "b n [d]", (X,), {}),
    ],
)
def test_other_calls_are_left_to_einx(name, description, operands, sizes):
    assert plain_einx(name, description, operands, sizes) is None


def test_axes_stay_dynamic_however_einx_was_imported():
    def forward(self, x):
        y = add("b n d, s -> (b s) n d", x, torch.arange(3.0))
        return einx.mean("(b s) n d -> n b d", y, b=x.shape[0])

    traced = trace(Function(forward), rand(2, 5, 4))
    assert traced.axes == (("batch", "seq", 4),)
    assert_graph_matches(traced, batch=4, seq=9)


def test_einx_is_put_back_after_a_failure():
    stock = einx.add
    with pytest.raises(einx.errors.EinxError), general_einx():
        assert add is einx.add is not stock
        add("b n, n", X, X)
    assert add is einx.add is stock


def test_dynamo_follows_the_replacement():
    def streams(x, y):
        return plain_einx("add", "b ... d, s d -> (b s) ... d", (x, y), {})

    compiled = torch.compile(streams, backend="eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(X, rand(5, 4)), streams(X, rand(5, 4)))


@pytest.mark.parametrize(
    "settings", [{}, {"alibi_pos_bias": True}, {"rel_pos_bias": True}, {"rotary_pos_emb": True}]
)
def test_x_transformers_exports_with_dynamic_sizes(settings, tmp_path):
    xt = pytest.importorskip("x_transformers")
    torch.manual_seed(0)
    layers = xt.Decoder(dim=48, depth=1, heads=2, num_residual_streams=4, **settings)
    model = xt.TransformerWrapper(num_tokens=50, max_seq_len=64, attn_layers=layers)
    inputs = {"x": ids(2, 7)}
    if settings:
        inputs["mask"] = torch.arange(7) < torch.tensor([[7], [5]])
        traced = trace(model, inputs)
        assert traced.axes == (("batch", "seq"),) * 2
        assert_graph_matches(traced, batch=3, seq=11)
        return
    path = tmp_path / "model.onnx"
    mhc_export.export(model, inputs, path, strict=True)
    graph = onnx.load(path).graph
    assert [d.dim_param for d in graph.input[0].type.tensor_type.shape.dim] == ["batch", "seq"]
    assert sum(node.op_type.startswith("Mhc") for node in graph.node) == 3
    session = onnxruntime.InferenceSession(path)
    for shape in [(1, 1), (1, 9), (3, 64)]:
        (logits,) = session.run(None, {"x": ids(*shape).numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), model.eval()(ids(*shape)))
