"""Each check that a schedule must pass can fail."""

import pytest
import torch

from mhc_export.spec import OPS, Slot, Spec
from mhc_export.tuning import checks
from testkit.cuda.emulator import build
from testkit.cuda.emulator.device import Emulated
from testkit.problems import BOUNDARY


def _last_token_is_off(outputs):
    next(iter(outputs.values()))[-1:] += 1


def _writes_past_the_end(outputs):
    tensor = next(iter(outputs.values()))
    if tensor.storage_offset():  # it has guards
        tensor.as_strided((1,), (1,), tensor.storage_offset() + tensor.numel()).zero_()


def _is_not_repeatable(outputs):
    outputs[Slot.POST_OUT] += 1e-5 * torch.rand_like(outputs[Slot.POST_OUT])


@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        (lambda outputs: None, []),
        (_last_token_is_off, ["residual_out", "later tokens differ"]),
        (_writes_past_the_end, ["outside its buffers"]),
        (_is_not_repeatable, ["two launches differ", "the replay differs"]),
    ],
)
def test_each_check_can_fail(fault, messages):
    device = Emulated(build.library(build.SMALL))

    def launch(*arguments):
        outputs = Emulated.launch(device, *arguments)
        fault(outputs)
        return outputs

    device.launch = launch
    outcome = checks.qualify(device, Spec(OPS[BOUNDARY], *build.SMALL), "split")
    assert outcome.status == ("failed" if messages else "passed")
    assert all(any(text in found for found in outcome.data["faults"]) for text in messages)
