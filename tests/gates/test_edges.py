"""Every function that gates may use, beside PyTorch at the edges of fp32, on each backend.

One model has a cell of C for each function of two stored numbers. It is captured once, and each
pair of edges is then written into the op's `base`.
"""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mhc_export import reference
from mhc_export.capture.observe import run_observed
from mhc_export.capture.rewrite import capture
from mhc_export.codegen.build import library
from mhc_export.codegen.libraries import plan_of
from mhc_export.gates.program import Code
from mhc_export.options import Target
from mhc_export.runtimes import torch_kernels
from mhc_export.runtimes.native import NativeLibrary
from mhc_export.spec import DType, Size, Slot
from testkit.capturing import traced
from testkit.cuda.emulator.client import emulator_for
from testkit.portable import portable
from testkit.problems import failures, subnormal_column

M, H = 7, 17
STORED = (0.375, 0.625)  # by which the two numbers are found in `base`


def _pair(a, b):
    return torch.stack([a, b], -1)


_UNARY = (
    torch.abs, torch.exp, torch.exp2, torch.expm1, torch.log, torch.log2, torch.log1p, torch.sqrt,
    torch.rsqrt, torch.reciprocal, torch.tanh, torch.sigmoid, torch.erf, torch.sign, torch.relu,
    F.softplus, F.logsigmoid, F.elu, F.silu, F.mish, F.leaky_relu,
)  # fmt: skip
# These keep their relative precision, however small the result.
RELATIVE = {
    **{function.__name__: lambda a, b, function=function: function(a) for function in _UNARY},
    "threshold": lambda a, b: F.threshold(a, 0.5, 2.0),
    "a ** 1.5": lambda a, b: a**1.5,
    "a ** -2": lambda a, b: a**-2,
    "2 ** a": lambda a, b: 2**a,
    "a ** b": lambda a, b: a.abs() ** b,
    "a + b": torch.add,
    "a - b": torch.sub,
    "a * b": torch.mul,
    "a / b": torch.div,
    "a shared divisor": lambda a, b: (_pair(a, -a) / b.unsqueeze(-1))[..., 0],
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "amax": lambda a, b: _pair(a, b).amax(-1),
    "hypot": torch.hypot,
    "a < b": lambda a, b: torch.where(a < b, 2.0, b),
    "a >= b": lambda a, b: torch.where(a >= b, a, 2.0),
    "softmax": lambda a, b: _pair(a, b).softmax(-1)[..., 0],
}
# These cancel in PyTorch too, so near 0 they are held to an absolute error.
ABSOLUTE = {
    "sin": lambda a, b: a.sin(),
    "cos": lambda a, b: a.cos(),
    "gelu": lambda a, b: F.gelu(a),
    "gelu by tanh": lambda a, b: F.gelu(a, approximate="tanh"),
    "hardswish": lambda a, b: F.hardswish(a),
    "log_softmax": lambda a, b: _pair(a, b).log_softmax(-1)[..., 0],
    "logsumexp": lambda a, b: _pair(a, b).logsumexp(-1),
}
FUNCTIONS = RELATIVE | ABSOLUTE
# Subnormal results have few bits. mish multiplies one by about 100.
FLOORS = dict.fromkeys(RELATIVE, 1e-42) | {"mish": 1e-41} | dict.fromkeys(ABSOLUTE, 1e-6)
# These are compared only where PyTorch is finite. Given an infinity or a NaN, the first three may
# give NaN for an infinity, and ONNX Runtime's ReduceMax skips a NaN.
ONLY_FINITE = ("a ** 1.5", "hypot", "logsumexp", "amax")

_FEW = (0.0, 1e-44, 3e-39, 1e-30, 1.0, 3.0, 95.0, 1e30, 3e38, math.inf)
_MANY = (2e-38, 1e-20, 1e-8, 1e-4, 0.01, 0.26, 0.5, 1 - 1e-7, 9.5, 17.0, 21.0, 87.0, 88.71, 103.0)
_SIGNED = [*_FEW, *(-x for x in _FEW), math.nan]
PAIRS = torch.tensor(
    [*itertools.product(_SIGNED, _SIGNED), *((s * x, 0.0) for x in _MANY for s in (1, -1))]
)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.branch = nn.Linear(M * H, 2 * M), nn.Linear(H, H)
        self.stored = nn.Parameter(torch.tensor(STORED))

    def forward(self, streams):
        z = self.project(streams.flatten(-2))
        a, b = ((z[..., :2] < 1e30) * self.stored).unbind(-1)
        cells = [function(a, b) for function in FUNCTIONS.values()]
        comb = torch.stack(cells + [a] * (M * M - len(cells)), -1).unflatten(-1, (M, M))
        pre, post = z.sigmoid().unsqueeze(-1).chunk(2, -2)
        return comb.mT @ streams + post * self.branch((pre * streams).sum(-2)).unsqueeze(-2)


@pytest.fixture(scope="module")
def site():
    """The model's PRE, and its inputs for one token."""
    torch.manual_seed(0)
    streams = torch.randn(2, 3, M, H)
    captured = capture(traced(Everything(), streams))
    seen = []
    run_observed(captured.program, (streams,), lambda _, *site: seen.append(site))
    spec, inputs = seen[0]
    return spec, inputs | {Slot.RESIDUAL: streams[0, :1]}


def assert_like_pytorch(site, run):
    inputs = site[1]
    places = [inputs[Slot.BASE].tolist().index(number) for number in STORED]
    results = []
    for pair in PAIRS:
        base = inputs[Slot.BASE].clone()
        base[places] = pair
        results.append(run(inputs | {Slot.BASE: base})[Slot.COMB_OUT].flatten().clone())
    faults = []
    for (name, function), got in zip(FUNCTIONS.items(), torch.stack(results).T, strict=False):
        close = {"rtol": 2e-5, "atol": FLOORS[name], "equal_nan": True}
        # Where fp32 and fp64 disagree, as when a step overflows, either answer is right.
        single, double = function(*PAIRS.T), function(*PAIRS.T.double()).float()
        right = got.isclose(single, **close) | got.isclose(double, **close)
        right |= ~single.isfinite() & (name in ONLY_FINITE)
        faults += [
            f"{name} of {PAIRS[i].tolist()} is {got[i]:.7g}, not {single[i]:.7g}"
            for i in (~right).nonzero()[:4, 0]
        ]
    assert not faults, "\n".join(faults)


def test_the_model_uses_every_function(site):
    used = {step.code for step in site[0].op.program.steps}
    assert set(Code) - used == {Code.SQUARES, Code.CARRY, Code.REPEAT}


def test_the_reference(site):
    assert_like_pytorch(site, lambda inputs: reference.run(site[0].op, site[0].recipe, inputs))


def test_the_cpu_kernels(site):
    spec = site[0]
    native = NativeLibrary(library(plan_of([spec], Target.CPU, c_abi=True)))
    for isa in native.schedules(spec, "cpu").values():
        assert_like_pytorch(site, lambda x, isa=isa: torch_kernels.run(native, spec, x, isa))


def test_the_emulated_cuda_kernels(site):
    spec = site[0]
    emulator = emulator_for(spec.size, generated=(spec.op,))
    assert_like_pytorch(site, lambda inputs: emulator.run(spec, inputs))


def test_the_portable_body(site, tmp_path):
    assert_like_pytorch(site, portable(site[0], tmp_path))


def test_the_portable_sinkhorn_of_a_named_op_divides_by_a_subnormal_sum(tmp_path):
    spec, inputs = subnormal_column("MhcPre", Size(3, 5, DType.FP32))
    assert not failures(spec, inputs, portable(spec, tmp_path)(inputs))
