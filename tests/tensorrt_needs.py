"""What the TensorRT tests need. Each function skips the test, with the reason, if it is missing."""

from contextlib import contextmanager

import pytest

from mhc_export.codegen import cuda
from mhc_export.errors import UnavailableError
from mhc_export.tensorrt import bindings, headers

ARCH = "sm_89"  # TensorRT-RTX builds for it


@contextmanager
def skipping():
    try:
        yield
    except UnavailableError as error:
        pytest.skip(str(error))


def include():
    """Tests download nothing."""
    return headers.find() or pytest.skip("TensorRT's headers are missing: set TENSORRT_INCLUDE_DIR")


def plugin_tools():
    """The headers, if the real plugin library can be built."""
    with skipping():
        cuda.find_nvcc()
    return include()


def rtx():
    with skipping():
        return bindings.installed(bindings.Edition.RTX)


def gpu():
    if not cuda.gpu_archs():
        pytest.skip("there is no NVIDIA GPU")
