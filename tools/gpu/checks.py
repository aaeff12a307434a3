"""The checks of correctness. Each takes the device and a schedule's name."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mhc_export.parity.bounds import judge
from mhc_export.runtimes import torch_kernels
from mhc_export.spec import NEXT_INPUT, Slot, Spec
from testkit.problems import BOUNDARY, FAMILIES, FAULTS, Problem, bits, failures, same_bits
from tools.gpu.devices import AUTO, Gpu, Tensors
from tools.gpu.rows import Row, SkipError

_GUARD = 256
_POISON = 0xFF  # NaN in every dtype
_PERIOD = 11  # it divides no power of two, so an offset that wraps lands on other values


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


def accuracy(device: Gpu, schedule: str) -> Iterator[Row]:
    """Every family of ops and known fault against fp64, twice, with poison and guards."""
    problems = {op: Problem(op) for op in FAMILIES} | FAULTS
    wrong, shares = [], []
    for size in device.sizes:
        for tokens in device.checked_tokens:
            for name, problem in problems.items():
                spec, inputs = problem.make(size, tokens, device=device.name)
                if schedule not in device.schedules(spec):
                    continue
                guards, case = _Guards(), f"{name}, {size}, T={tokens}"
                outputs = device.launch(spec, inputs, schedule, guards)
                verdicts = judge(spec, inputs, outputs)
                shares.append(max(verdict.share for verdict in verdicts))
                wrong += [f"{case}: {verdict}" for verdict in verdicts if not verdict.passed]
                if not same_bits(outputs, device.launch(spec, inputs, schedule, guards)):
                    wrong.append(f"{case}: two launches differ")
                if not guards.intact():
                    wrong.append(f"{case}: wrote outside its buffers")
    worst = max(shares, default=0)
    yield _row(wrong, len(shares), f"the worst uses {worst:.0%} of its bound")


def graph_replay(device: Gpu, schedule: str) -> Iterator[Row]:
    """Boundaries that feed each other overlap in a graph, and must equal those run one by one."""
    wrong, count = [], 0
    for size in device.timed_sizes:
        for tokens in filter(None, device.checked_tokens):
            spec, inputs = Problem().make(size, tokens, device=device.name)
            if schedule not in device.schedules(spec):
                continue
            count += 1
            if not _replays(device, schedule, spec, inputs):
                wrong.append(f"{size}, T={tokens}: the replay differs")
    yield _row(wrong, count)


def _replays(device: Gpu, schedule: str, spec: Spec, inputs: Tensors) -> bool:
    def chain(last: dict[Slot, Tensor], one_by_one: bool = False) -> None:
        fed: dict[Slot, Tensor] = {}
        for _ in range(3):
            last |= device.launch(spec, {**inputs, **fed}, schedule)
            fed = {NEXT_INPUT[slot]: tensor for slot, tensor in last.items()}
            if one_by_one:
                device.synchronize()

    replayed: dict[Slot, Tensor] = {}
    expected: dict[Slot, Tensor] = {}
    replay = device.capture(lambda: chain(replayed))
    tokens = len(inputs[Slot.RESIDUAL])
    for seed in (1, 2):
        device.launch(spec, Problem().make(spec.size, tokens + 8, 0, device.name)[1], schedule)
        for slot, tensor in Problem().make(spec.size, tokens, seed, device.name)[1].items():
            inputs[slot].copy_(tensor)
        replay()
        chain(expected, one_by_one=True)
        if not same_bits(expected, replayed):
            return False
    return True


def large_offsets(device: Gpu, schedule: str) -> Iterator[Row]:
    """A few tokens over and over. The first are judged, and all others must have their bits."""
    size, wrong, count = device.timed_sizes[0], [], 0
    repeats = device.large_elements // (_PERIOD * size.m * size.h) + 2
    for op in (BOUNDARY, "MhcPost", "MhcPostHead"):
        spec, inputs = Problem(op).make(size, _PERIOD, device=device.name)
        if schedule not in device.schedules(spec):
            continue
        count += 1
        repeated = {
            slot: t if slot.is_parameter else t.repeat(repeats, *[1] * (t.ndim - 1))
            for slot, t in inputs.items()
        }
        outputs = device.launch(spec, repeated, schedule, _poisoned)
        del repeated
        first = {slot: tensor[:_PERIOD].clone() for slot, tensor in outputs.items()}
        wrong += [f"{op}: {verdict}" for verdict in failures(spec, inputs, first)]
        if not all(_is_periodic(tensor, repeats) for tensor in outputs.values()):
            wrong.append(f"{op}: later tokens differ from the first")
        del outputs
    yield _row(wrong, count, f"T·M·H = {repeats * _PERIOD * size.m * size.h:,}")


def torch_ops(device: Gpu) -> Iterator[Row]:
    """The call behind `torch.ops.mhc.*`, on a stream of the caller's."""
    if device.name != "cuda":
        raise SkipError("it needs CUDA tensors")
    with torch.cuda.stream(torch.cuda.Stream()):
        spec, inputs = Problem().make(device.sizes[0], 35, device=device.name)
        wrong = failures(spec, inputs, torch_kernels.run(device.native, spec, inputs))
    yield _row(list(map(str, wrong)), 1)


def tensorrt_plugins(device: Gpu) -> Iterator[Row]:
    """The plugins' life cycle, driven as TensorRT drives it, under graph capture."""
    if device.name != "cuda":
        raise SkipError("it needs a GPU")
    try:
        from mhc_export.toolchain import tensorrt_headers
        from testkit.tensorrt.life_cycle import check_on_gpu

        if not tensorrt_headers.find():
            raise SkipError("TensorRT's headers were not found: set TENSORRT_INCLUDE_DIR")
        runs, faults = check_on_gpu()
    except ModuleNotFoundError as error:
        raise SkipError(f"it needs the package {error.name}") from error
    yield _row(faults, runs)


def exercise(device: Gpu) -> Iterator[Row]:
    """A few launches of each schedule, for a sanitizer to watch."""
    wrong, count = [], 0
    for op in (BOUNDARY, "MhcPost", "MhcPostHeadIdentityDelayedNorm", "MhcPostPreDelayed"):
        # On a GPU, enough tokens for each cluster to use both of its buffers again.
        spec, inputs = Problem(op).make(device.sizes[0], min(device.checked_tokens[-1], 403))
        on_device = {slot: tensor.to(device.name) for slot, tensor in inputs.items()}
        for schedule in sorted(device.schedules(spec).keys() - {AUTO}):
            few = schedule in ("scalar", "split")
            given = {
                s: t[:19].clone() if few and not s.is_parameter else t for s, t in on_device.items()
            }
            outputs = device.launch(spec, given, schedule)
            on_host = ({slot: t.cpu() for slot, t in group.items()} for group in (given, outputs))
            wrong += [f"{op}, {schedule}: {verdict}" for verdict in failures(spec, *on_host)]
            count += 1
    yield _row(wrong, count)


def _poisoned(tensor: Tensor) -> Tensor:
    bits(tensor).fill_(_POISON)
    return tensor


def _is_periodic(tensor: Tensor, repeats: int) -> bool:
    periods = bits(tensor).view(repeats, -1)
    return all(bool((part == periods[0]).all()) for part in periods.split(256))


def _row(wrong: list[str], cases: int, remark: str = "") -> Row:
    if not cases:
        raise SkipError("this device does not run the schedule")
    if wrong:
        return Row("", "failed", f"{len(wrong)} faults; the first: {wrong[0]}", {"faults": wrong})
    return Row("", "passed", ", ".join(filter(None, [f"{cases} cases", remark])))
