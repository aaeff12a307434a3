"""The runtime's failures, in our words."""

from pathlib import Path

import numpy as np
import pytest

from mhc_export.errors import InputError
from mhc_export.runtimes import Backend, open_runner


def test_a_refused_size_is_named_by_its_condition():
    runner = open_runner(Path(__file__).parents[1] / "stored/diagonal_v2.onnx", Backend.PORTABLE)
    with pytest.raises(InputError, match=r"diagonal_v2.onnx: .* this file needs seq >= 2\.$"):
        runner.run({"x": np.zeros((1, 1, 8), np.float32)})
