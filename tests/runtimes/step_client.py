"""Runs decode steps on the stand-in GPU, and prints what they asked of it.

python step_client.py FILE LIBRARY
"""

import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

from mhc_export.runtimes import Backend
from mhc_export.runtimes.ort_runner import OrtRunner
from testkit.cuda_provider import rig

SIZES = {"batch": 1, "seq": 1, "total": 14, "past_groups_of_4": 4}
DTYPES = {"tensor(int64)": "int64", "tensor(bfloat16)": ml_dtypes.bfloat16, "tensor(float)": "f"}

if __name__ == "__main__":
    runner = OrtRunner(Path(sys.argv[1]), Backend.CUDA, Path(sys.argv[2]))
    feeds = {
        entry.name: np.ones([SIZES.get(size, size) for size in entry.shape], DTYPES[entry.type])
        for entry in runner.session.get_inputs()
    }
    runner.prepare(feeds)(5)
    json.dump(rig.counts(), sys.stdout)
