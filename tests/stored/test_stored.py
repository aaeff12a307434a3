"""Files that a release wrote keep their meaning. Each .npz holds PyTorch's own result."""

from pathlib import Path

import numpy as np
import pytest

from mhc_export.runtimes import Backend, open_runner


@pytest.mark.parametrize("backend", [Backend.PORTABLE, Backend.CPU])
@pytest.mark.parametrize(("name", "given"), [("mhc_v1", "input_ids"), ("generated_v1", "input")])
def test_domain_version_1(name, given, backend):
    path = Path(__file__).with_name(f"{name}.onnx")
    stored = np.load(path.with_suffix(".npz"))
    outputs = open_runner(path, backend).run({given: stored[given]})
    np.testing.assert_allclose(outputs["output"], stored["output"], rtol=0, atol=1e-5)
