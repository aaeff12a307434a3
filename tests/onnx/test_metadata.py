"""The entries of a file's metadata, whole and damaged."""

import onnx_ir as ir
import pytest

from mhc_export.errors import InputError
from mhc_export.onnx import metadata, provenance, storage
from mhc_export.onnx.metadata import Key
from mhc_export.options import Target


def empty_model():
    x = ir.val("x", ir.DataType.FLOAT, [1])
    return ir.Model(ir.Graph([x], [x], nodes=[], name="main"), ir_version=10)


def test_an_appended_entry_joins_those_that_were_written(tmp_path):
    metadata.write(model := empty_model(), Key.TARGET, Target.CPU)
    storage.save(model, path := tmp_path / "m.onnx")
    metadata.append(path, Key.CHECK, {"checked": False})
    assert storage.metadata_of(path) == {
        "mhc_export.target": '"cpu"',
        "mhc_export.check": '{"checked": false}',
    }


@pytest.mark.parametrize("text", ["", "null", "[1]", '{"dtype": "fp3"}', "[" * 100_000], ids=len)
@pytest.mark.parametrize(
    ("key", "read"), [(Key.OPTIONS, provenance.read), (Key.TARGET, provenance.target_of)]
)
def test_a_damaged_entry_is_refused_by_its_name(key, read, text):
    (model := empty_model()).metadata_props[key] = text
    with pytest.raises(InputError, match=f"{key} is damaged"):
        read(model)
