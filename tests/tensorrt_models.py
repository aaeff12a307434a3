"""ONNX files for the tests of TensorRT and of serving."""

import atexit
import json
import tempfile
from functools import cache
from pathlib import Path

import onnx
import onnx.parser
import torch

import mhc_export
from examples.small_model import plain_model
from mhc_export.onnx.builder import IR_VERSION, OPSET
from mhc_export.sizes.contract import RANGES_KEY


def example():
    return (torch.randint(50, (2, 7), generator=torch.Generator().manual_seed(0)),)


@cache
def exported():
    """`plain_model()`, exported once for each process. Do not change the file."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    path = Path(folder.name, "plain.onnx")
    mhc_export.export(plain_model(), example(), path)
    return path


def written(path, text, limits=None):
    """A graph in ONNX's text form, with the ranges of its axes."""
    model = onnx.parser.parse_model(
        f'<ir_version: {IR_VERSION}, opset_import: ["": {OPSET}]> graph {text}'
    )
    if limits:
        model.metadata_props.add(key=RANGES_KEY, value=json.dumps(limits))
    onnx.save(model, path)
    return path


def with_data_file(path):
    """A copy of `exported()` whose weights are in a file beside it."""
    path.parent.mkdir(exist_ok=True)
    onnx.save(onnx.load(exported()), path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def mixing(path, axis):
    """A model whose inputs have a first axis named `batch`, and which mixes along `axis`."""
    text = f"""(float[batch, seq, 4] x) => (float[batch, seq, 4] y) {{
        weights = Softmax <axis = {axis}> (x)
        y = Mul (x, weights) }}"""
    return written(path, text)
