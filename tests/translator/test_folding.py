"""Steps with no ONNX form: einsum's ellipsis, complex views, and those on weights alone."""

import onnx
import pytest
import torch
from torch import nn

from mhc_export import InputError, export, verify
from mhc_export.trees import tensors_in
from testkit.translating import Translated, assert_same

X = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))


def ellipses(x):
    equations = ("btd,...n->btnd", "...d,...d->d", "...d,...e->")
    return [
        *(torch.einsum(equation, x, x.tanh()) for equation in equations),
        *(torch.einsum(equation, x, x[0]) for equation in ("...d,...d->...", "...d,...e")),
    ]


def complex_views(x):
    z = torch.view_as_complex(x.unflatten(-1, (4, 2)))
    return [
        *(z.unsqueeze(-1), z[:, None].expand(-1, 3, -1, -1), z[..., 1], z[..., :1].squeeze(-1)),
        *(z.mT.reshape(-1), z.mT.contiguous(), z.flatten(1), z.unflatten(-1, (2, 2)), z.mH[0]),
        *(z.chunk(2, -1), z.unbind(-1), z.repeat(1, 2, 1), z[..., torch.tensor([3, 0])]),
        *(z.narrow(-1, 1, 2), z.movedim(0, -1), z.conj().unsqueeze(0), z.real, z.imag),
    ]


@pytest.mark.parametrize("function", [ellipses, complex_views])
def test_right_at_other_sizes(function):
    file, x = Translated(function, [X], [("batch", "seq", 8)]), torch.randn(3, 7, 8)
    assert_same(file(x), list(tensors_in(function(x)).values()))


class Cayley(nn.Module):
    def __init__(self, of_input=False):
        super().__init__()
        self.w, self.of_input = nn.Parameter(torch.randn(8, 8) / 3), of_input

    def forward(self, x):
        skew = self.w - self.w.T + (x.mean() if self.of_input else 0)
        turn = torch.linalg.solve(torch.eye(8) + skew, torch.eye(8) - skew)
        q, r = torch.linalg.qr(torch.linalg.matrix_exp(self.w))
        return x @ turn @ q + r[0] + torch.special.erfcx(self.w[0]) + self.w.median()


def test_steps_on_weights_alone_are_stored_and_verified(tmp_path):
    torch.manual_seed(0)
    model, path = Cayley(), tmp_path / "m.onnx"
    assert export(model, X, path).whole.passed
    assert verify(model, path, X).passed

    file = onnx.load(path)
    spoiled = next(t for t in file.graph.initializer if t.name.startswith("w.folded"))
    values = onnx.numpy_helper.to_array(spoiled) * (1 + 2**-6)
    spoiled.CopyFrom(onnx.numpy_helper.from_array(values, spoiled.name))
    onnx.save(file, path)
    assert verify(model, path, X).weights.differing == (spoiled.name,)


def test_such_a_step_on_an_input_is_still_refused(tmp_path):
    with pytest.raises(InputError, match="linalg_solve"):
        export(Cayley(of_input=True), X, tmp_path / "m.onnx")
