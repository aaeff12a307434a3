"""Running an exported file as a user would, with nothing of ours in between."""

import onnxruntime
import torch

from examples.small_model import plain_model
from mhc_export.tensors import to_torch

IDS = torch.randint(50, (2, 12), generator=torch.Generator().manual_seed(0))
WIDTH = 16


def session(path, library=None):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if library:
        options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def first_output(opened, *inputs):
    names = [entry.name for entry in opened.get_inputs()]
    feeds = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
    return to_torch(opened.run(None, feeds)[0])


def assert_close(got, expected):
    torch.testing.assert_close(got, expected.detach(), atol=2e-4, rtol=1e-4)


def small(sublayer=None, seed=0):
    """One mHC block, which traces in a second, around `sublayer`."""
    model = plain_model(seed, h=WIDTH, depth=1, rounds=2)
    if sublayer is not None:
        model.blocks[0].linear = sublayer
    return model.eval()
