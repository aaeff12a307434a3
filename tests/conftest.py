import gc
import logging
import os
import sys

import pytest
import torch  # noqa: F401  (it configures the logger below)
from hypothesis import HealthCheck, Phase, settings

# pytest adds handlers to loggers that do not propagate, and torch then logs every traced graph.
logging.getLogger("torch.__trace").propagate = True

# Importing OpenVINO reports to its maker, unless this module cannot be imported.
sys.modules["openvino_telemetry"] = None

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking a failure would take many minutes
    max_examples=int(os.environ.get("MHC_TEST_EXAMPLES", "25")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_folder(tmp_path_factory):
    """Give shared_files.py one folder for all workers. Each worker's own lies inside it."""
    own = tmp_path_factory.getbasetemp()
    in_worker = "PYTEST_XDIST_WORKER" in os.environ
    os.environ["MHC_TEST_SHARED_FOLDER"] = str(own.parent if in_worker else own)


# The garbage collector would spend an eighth of the tests' time walking the libraries' objects.
gc.set_threshold(20_000, 10, 10)


@pytest.fixture(autouse=True, scope="module")
def _hide_lasting_objects_from_the_collector():
    gc.collect()
    gc.freeze()
