"""Which sizes an engine is built for."""

import json

import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mhc_export.errors import InputError
from mhc_export.options import Range
from mhc_export.sizes.contract import RANGES_KEY
from mhc_export.tensorrt.profile import EngineAxes, Span, parse


def axes(limits=None, **shapes):
    inputs = [ir.val(name, ir.DataType.FLOAT, shape) for name, shape in shapes.items()]
    model = ir.Model(ir.Graph(inputs, [], nodes=[]), ir_version=10)
    model.metadata_props[RANGES_KEY] = json.dumps(limits or {})
    return EngineAxes(model)


def cached(**limits):
    return axes(limits, ids=["batch", "seq"], mask=["batch", "total"], kv=["past_groups_of_4", 8])


def test_the_forms_of_the_option():
    assert parse(["a=3", "b=1:9", "c=0:4:9"]) == {"a": (3, 3, 3), "b": (1, 9, 9), "c": (0, 4, 9)}


@pytest.mark.parametrize(
    "texts", ["seq", "=1", "seq=", "seq=-1", "seq=9:1", "seq=1:2:3:4", "seq=2147483648", "a=1 a=2"]
)
def test_bad_options(texts):
    with pytest.raises(InputError, match="--shape"):
        parse(texts.split())


@given(st.integers(0, 5000), st.none() | st.integers(0, 5000), st.sampled_from(["batch", "seq"]))
def test_defaults_lie_within_the_recorded_range(lower, width, axis):
    allowed = Range(lower, None if width is None else lower + width)
    span = axes({axis: allowed}, x=[axis, 4]).choose({})[axis]
    assert span.min <= span.opt <= span.max and all(map(allowed.holds, span))


def test_each_input_gets_the_shapes_of_its_axes():
    model = axes(x=["batch", "seq", 4], y=["batch"], fixed=[3])
    assert model.corners(model.choose(parse(["seq=2:5:7"]))) == {
        "x": [[1, 2, 4], [1, 5, 4], [8, 7, 4]],
        "y": [[1], [1], [8]],
    }


def test_sizes_outside_the_file_and_unknown_axes_are_refused():
    model = axes({"seq": (1, 64)}, x=["seq"])
    with pytest.raises(InputError, match="seq = 1 to 64, not 1:65:65"):
        model.choose(parse(["seq=1:65"]))
    with pytest.raises(InputError, match=r"no such axis.*: seq"):
        model.choose(parse(["length=4"]))


def test_the_axes_of_a_cache_follow_from_seq_and_past():
    spans = cached().choose(parse(["seq=1:1:16", "past=0:5:100"]))
    assert spans["total"] == (1, 6, 116) and spans["past_groups_of_4"] == (0, 2, 25)
    assert cached(total=(1, 100)).choose({})["total"].max <= 100
    with pytest.raises(InputError, match="follows from seq and past"):
        cached().choose({"total": Span(1, 2, 3)})


@given(st.integers(1, 20), st.integers(1, 3000), st.integers(0, 3000))
def test_a_profile_around_inputs_is_tuned_for_them(batch, seq, past):
    model = cached()
    shapes = {"ids": (batch, seq), "mask": (batch, seq + past), "kv": (-(-past // 4), 8)}
    for name, (least, tuned, most) in model.corners(model.around(shapes)).items():
        assert tuple(tuned) == shapes[name]
        assert all(a <= b <= c for a, b, c in zip(least, tuned, most, strict=True))


@pytest.mark.parametrize("x, y", [((2, 5), (2,)), ((2, 4), (3,)), ((2,), (2,))])
def test_inputs_that_do_not_fit(x, y):
    with pytest.raises(InputError, match="does not fit"):
        axes(x=["n", 4], y=["n"]).around({"x": x, "y": y})
