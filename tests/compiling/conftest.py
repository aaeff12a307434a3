import pytest
import torch

from mhc_export import ops
from mhc_export.compiling import backend, kernel_calls, reports


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    reports.clear()
    with torch.no_grad():
        yield


def run_graphs_as_they_are(patch):
    """For speed, leave out Inductor, and let the ops compute the reference maths."""
    patch.setattr(backend, "inductor", lambda module, *_: module.forward)
    patch.setattr(kernel_calls, "prepare", lambda *_: None)
    patch.setattr(kernel_calls, "kernel_overload", ops.overload)
    patch.setattr(kernel_calls, "_skips_zeros", lambda *_: False)  # the reference reads them


@pytest.fixture
def no_inductor(monkeypatch):
    run_graphs_as_they_are(monkeypatch)
