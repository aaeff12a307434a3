"""Files that a release wrote keep their meaning. Each .npz holds PyTorch's own result."""

from pathlib import Path

import numpy as np
import pytest

from mhc_export.runtimes import Backend, open_runner


@pytest.mark.parametrize("backend", [Backend.PORTABLE, Backend.CPU])
def test_domain_version_1(backend):
    path = Path(__file__).with_name("mhc_v1.onnx")
    stored = np.load(path.with_suffix(".npz"))
    outputs = open_runner(path, backend).run({"input_ids": stored["input_ids"]})
    np.testing.assert_allclose(outputs["output"], stored["output"], rtol=0, atol=1e-5)
