"""What the TensorRT tests need. Each function skips the test, with the reason, if it is missing."""

from contextlib import contextmanager

import pytest

from mhc_export.errors import UnavailableError
from mhc_export.tensorrt import bindings
from mhc_export.toolchain import tensorrt_headers
from mhc_export.toolchain.gpu import gpu_archs
from mhc_export.toolchain.nvcc import find_nvcc

ARCH = "sm_89"  # TensorRT-RTX builds for it


@contextmanager
def skipping():
    try:
        yield
    except UnavailableError as error:
        pytest.skip(str(error))


def include():
    """TensorRT's headers, wherever the product finds them. Tests download nothing."""
    return tensorrt_headers.find() or pytest.skip(
        "TensorRT's headers are missing: set TENSORRT_INCLUDE_DIR"
    )


def plugin_tools():
    """The headers, if the real plugin library can be built."""
    with skipping():
        find_nvcc()
    return include()


def rtx():
    with skipping():
        return bindings.installed(bindings.Edition.RTX)


def gpu():
    if not gpu_archs():
        pytest.skip("there is no NVIDIA GPU")
