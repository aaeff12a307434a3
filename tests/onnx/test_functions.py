"""The portable function bodies, against fp64."""

from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mhc_export.onnx import nodes, storage
from mhc_export.onnx.functions import function
from mhc_export.parity.bounds import judge
from mhc_export.parity.cases import TYPICAL, hard_cases, make_inputs
from mhc_export.runtimes import Backend, open_runner
from mhc_export.spec import OPS, DType, Recipe, Size, Spec
from mhc_export.tensors import to_numpy, to_torch
from testkit.programs import SAMPLES, ops_of, sample
from tools import write_ops_page

DISTINCT = Recipe(1e-5, 2e-3, 1.5, 3e-3, 4e-3, 5e-3, 3, 1, 6e-3)


def assert_right(spec, tokens, cases, folder, any_size=False):
    model = nodes.site_model(spec)
    if any_size:  # as in a file that uses one op at several sizes
        body = function(spec.op)
        model.functions[body.identifier()] = body
    storage.save(model, folder / "site.onnx")
    runner = open_runner(folder / "site.onnx", Backend.PORTABLE, threads=1)
    for case in cases:
        inputs = make_inputs(spec, (tokens,), case)
        results = runner.run({slot.value: to_numpy(tensor) for slot, tensor in inputs.items()})
        outputs = {slot: to_torch(results[slot.value]) for slot in spec.op.outputs}
        assert all(outputs[slot].shape == spec.shape(slot, (tokens,)) for slot in outputs)
        assert not [verdict for verdict in judge(spec, inputs, outputs) if not verdict.passed]


def test_every_op_with_every_attribute_distinct(tmp_path):
    for op in OPS.values():
        assert_right(Spec(op, Size(3, 5, DType.FP32), DISTINCT), 4, [TYPICAL], tmp_path)


@given(
    st.sampled_from(list(OPS.values())),
    st.builds(Size, st.integers(1, 10), st.integers(1, 70), st.sampled_from(DType)),
    st.sampled_from([1, 2, 20]),
    st.integers(0, 9),
    st.booleans(),
)
def test_any_size_on_hard_inputs(tmp_path_factory, op, size, rounds, tokens, any_size):
    spec = Spec(op, size, Recipe(sinkhorn_iters=rounds))
    assert_right(spec, tokens, hard_cases(spec), tmp_path_factory.mktemp("site"), any_size)


@pytest.mark.parametrize(("name", "dtype"), list(zip(SAMPLES, cycle(DType))))
def test_generated_ops(name, dtype, tmp_path):
    for op, tokens in zip(ops_of(sample(name, 3, 40)), (7, 1, 0), strict=False):
        spec = Spec(op, Size(3, 40, dtype))
        assert_right(spec, tokens, hard_cases(spec), tmp_path, any_size=tokens == 1)


@pytest.mark.parametrize("name", ["MhcPre", "MhcPreExp", "MhcPreLog"])
def test_sinkhorn_is_a_loop(name):
    assert [node.op_type for node in function(OPS[name])].count("Loop") == 1


def test_the_page_of_ops_is_current():
    page = write_ops_page.PAGE.read_text()
    assert page == write_ops_page.updated(page), "Run: python -m tools.write_ops_page"
