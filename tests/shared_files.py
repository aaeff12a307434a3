"""Exports that several test files read. Each is made once in a run, by whichever worker is first.

Do not change these files.
"""

import os
from pathlib import Path

from filelock import FileLock

import mhc_export
from mhc_export.options import LoadOptions
from tests.hf.folders import saved

FOLDER_VARIABLE = "MHC_TEST_SHARED_FOLDER"  # conftest.py sets it for the run
# As many experts and chosen keys as it takes to trouble TensorRT's builder.
FAMILIES = {
    "deepseek_v4": {"n_routed_experts": 256, "num_experts_per_tok": 6, "index_topk": 512},
    "hy_v4": {"n_routed_experts": 64},
    "glm5_next": {},
}


def export_with_cache(name, build):
    """Return the file `name`.onnx: the transformers model from `build()`, with a KV cache."""
    path = Path(os.environ[FOLDER_VARIABLE], f"{name}.onnx")
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            source = saved(build(), path.with_suffix(""))
            mhc_export.export(source, None, path, LoadOptions(kv_cache=True), check=False)
    return path


def family_with_cache(family):
    """Return the file of two fp32 layers of one of the `FAMILIES`."""
    from testkit import tiny_hf

    return export_with_cache(family, lambda: tiny_hf.FAMILIES[family](2, **FAMILIES[family]))
