"""What a schedule must pass on the GPU before it is timed. Each check returns the faults found."""

from dataclasses import replace

import torch
from torch import Tensor

from mhc_export.parity.bounds import judge
from mhc_export.parity.cases import DISTINCT_RECIPE, TYPICAL, Case, hard_cases, make_inputs
from mhc_export.spec import NEXT_INPUT, Slot, Spec
from mhc_export.tuning.target_gpu import Device, Tensors
from mhc_export.tuning.workers import NOT_ON_THIS_GPU, TaskResult

_GUARD = 256
_POISON = 0xFF  # NaN in every dtype
# It divides no tile or ring, so stale data, or an offset that wraps, lands on other values.
PERIOD = 11


def qualify(device: Device, spec: Spec, schedule: str) -> TaskResult:
    """Run every check, with the op's own attributes and with ones that all differ."""
    if schedule not in device.schedules(spec):
        return NOT_ON_THIS_GPU
    faults = []
    counts = device.checked_tokens
    for first, checked in enumerate([spec, replace(spec, recipe=DISTINCT_RECIPE)]):
        for index, case in enumerate(hard_cases(checked), first):
            tokens = counts[index % len(counts)]
            inputs = _inputs(device, checked, tokens, case)
            found = accuracy(device, checked, schedule, inputs)
            faults += [f"{case.name}, T={tokens}: {fault}" for fault in found]
    faults += long_run(device, spec, schedule, device.long_tokens)
    for tokens in (counts[0], counts[-1]):
        faults += graph_replay(device, spec, schedule, tokens)
    return outcome_of(faults)


def outcome_of(faults: list[str], remark: str = "") -> TaskResult:
    """Return an outcome that has passed if there are no faults."""
    if not faults:
        return TaskResult("passed", remark)
    return TaskResult("failed", f"{len(faults)} faults; the first: {faults[0]}", {"faults": faults})


def accuracy(device: Device, spec: Spec, schedule: str, inputs: Tensors) -> list[str]:
    """Compare two launches with fp64. Outputs and workspace start as NaN, between guard bytes."""
    guards = _Guards()
    device.synchronize()
    outputs = device.launch(spec, inputs, schedule, guards)
    faults = [str(verdict) for verdict in judge(spec, inputs, outputs) if not verdict.passed]
    if not _same_bits(outputs, device.launch(spec, inputs, schedule, guards)):
        faults.append("two launches differ")
    if not guards.intact():
        faults.append("it wrote outside its buffers")
    return faults


def long_run(device: Device, spec: Spec, schedule: str, tokens: int) -> list[str]:
    """Run a few tokens, repeated. The first are judged, and the repeats must have their bits."""
    inputs, repeats = _inputs(device, spec, PERIOD), -(-tokens // PERIOD)
    repeated = {
        slot: tensor if slot.is_parameter else tensor.repeat(repeats, *[1] * (tensor.ndim - 1))
        for slot, tensor in inputs.items()
    }
    outputs = device.launch(spec, repeated, schedule, _poisoned)
    del repeated
    first = {slot: tensor[:PERIOD].clone() for slot, tensor in outputs.items()}
    faults = [str(verdict) for verdict in judge(spec, inputs, first) if not verdict.passed]
    for slot, tensor in outputs.items():
        periods = _bits(tensor).view(repeats, -1)
        if not all(bool((part == periods[0]).all()) for part in periods.split(256)):
            faults.append(f"{slot.value}: later tokens differ from the first")
    return [f"T={repeats * PERIOD}: {fault}" for fault in faults]


def graph_replay(device: Device, spec: Spec, schedule: str, tokens: int) -> list[str]:
    """Check that launches which feed each other give the same bits in a graph as one by one."""
    inputs = _inputs(device, spec, tokens)

    def chain(last: dict[Slot, Tensor], one_by_one: bool = False) -> None:
        given = dict(inputs)
        for _ in range(3):
            last |= device.launch(spec, given, schedule)
            for slot, fed in NEXT_INPUT.items():
                if slot in last and fed in given and last[slot].shape == given[fed].shape:
                    given[fed] = last[slot]
            if one_by_one:
                device.synchronize()

    replayed: dict[Slot, Tensor] = {}
    expected: dict[Slot, Tensor] = {}
    replay = device.capture(lambda: chain(replayed))
    for seed in (1, 2):
        device.launch(spec, _inputs(device, spec, tokens + 8), schedule)
        for slot, tensor in _inputs(device, spec, tokens, seed=seed).items():
            inputs[slot].copy_(tensor)
        device.synchronize()
        replay()
        chain(expected, one_by_one=True)
        if not _same_bits(expected, replayed):
            return [f"T={tokens}: the replay differs"]
    return []


def _inputs(
    device: Device, spec: Spec, tokens: int, case: Case = TYPICAL, seed: int = 0
) -> dict[Slot, Tensor]:
    """Make inputs, and wait until they are written, since an early schedule reads them at once."""
    inputs = make_inputs(spec, (tokens,), case, seed, device.name)
    device.synchronize()
    return inputs


class _Guards:
    """Hands out poisoned tensors, with guard bytes at both ends."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    def __call__(self, like: Tensor) -> Tensor:
        buffer = like.new_full((like.nbytes + 2 * _GUARD,), _POISON, dtype=torch.uint8)
        self._buffers.append(buffer)
        return buffer[_GUARD:-_GUARD].view(like.dtype).view(like.shape)

    def intact(self) -> bool:
        ends = [end for buffer in self._buffers for end in (buffer[:_GUARD], buffer[-_GUARD:])]
        return bool((torch.cat(ends) == _POISON).all())


def _bits(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _same_bits(first: Tensors, second: Tensors) -> bool:
    return all(torch.equal(_bits(first[slot]), _bits(second[slot])) for slot in first)


def _poisoned(tensor: Tensor) -> Tensor:
    _bits(tensor).fill_(_POISON)
    return tensor
