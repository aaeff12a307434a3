"""The checks of the standard schedules and the adapters, beyond those of mhc_export.tuning."""

from collections.abc import Iterator, Sequence

import torch

from mhc_export.runtimes import torch_kernels
from mhc_export.spec import OPS, Spec
from mhc_export.tuning import checks
from mhc_export.tuning.workers import NOT_ON_THIS_GPU, SkipError, TaskResult
from testkit.problems import BOUNDARY, FAMILIES, FAULTS, Problem, failures
from tools.gpu.suite import Bench, label


def accuracy(bench: Bench, schedule: str) -> TaskResult:
    """Every family of ops and known fault, at every size of the suite."""
    problems = {op: Problem(op) for op in FAMILIES} | FAULTS

    def cases() -> Iterator[list[str]]:
        for size in bench.suite.sizes:
            for tokens in bench.suite.checked_tokens:
                for name, problem in problems.items():
                    spec, inputs = problem.make(size, tokens, device=bench.name)
                    if schedule in bench.schedules(spec):
                        found = checks.accuracy(bench, spec, schedule, inputs)
                        yield [f"{name}, {size}, T={tokens}: {fault}" for fault in found]

    return _outcome(list(cases()))


def large_offsets(bench: Bench, spec: Spec, schedule: str) -> TaskResult:
    """Past unsigned 32-bit offsets where that fits in memory, and else past signed ones."""
    if schedule not in bench.schedules(spec):
        return NOT_ON_THIS_GPU
    elements = bench.suite.large_elements
    if bench.free_bytes < 4 * spec.size.dtype.itemsize * elements:
        elements //= 2
    tokens = elements // (spec.size.m * spec.size.h) + 2 * checks.PERIOD
    faults = checks.long_run(bench, spec, schedule, tokens)
    return checks.outcome_of(faults, f"T·M·H above {elements:,}")


def torch_ops(bench: Bench) -> TaskResult:
    """The call behind `torch.ops.mhc.*`, on a stream of the caller's."""
    with torch.cuda.stream(torch.cuda.Stream()):
        spec, inputs = Problem().make(bench.suite.sizes[0], 35, device=bench.name)
        wrong = failures(spec, inputs, torch_kernels.run(bench.native(spec), spec, inputs))
    return _outcome([list(map(str, wrong))])


def tensorrt_plugins(bench: Bench) -> TaskResult:
    """The plugins' life cycle, driven as TensorRT drives it, under graph capture."""
    try:
        from mhc_export.toolchain import tensorrt_headers
        from testkit.tensorrt.life_cycle import check_on_gpu

        if not tensorrt_headers.find():
            raise SkipError(
                "it needs TensorRT's headers: set TENSORRT_INCLUDE_DIR, or --no-tensorrt"
            )
        runs, faults = check_on_gpu()
    except ModuleNotFoundError as error:
        raise SkipError(f"it needs the package {error.name}") from error
    return checks.outcome_of(faults, f"{runs} cases")


def standard_launches(bench: Bench, schedules: Sequence[str]) -> list[tuple[Spec, str]]:
    """What a sanitizer should watch of the standard schedules."""
    ops = (BOUNDARY, "MhcPost", "MhcPostHeadIdentityDelayedNorm", "MhcPostPreDelayed")
    return [(Spec(OPS[op], bench.suite.sizes[0]), name) for op in ops for name in schedules]


def exercise(bench: Bench, launches: Sequence[tuple[Spec, str]]) -> TaskResult:
    """One launch of each op and schedule, for a sanitizer to watch."""
    cases = []
    for spec, schedule in launches:
        if schedule not in bench.schedules(spec):
            continue
        # On a GPU, enough tokens for each team to use its buffers again.
        few = schedule.startswith(("scalar", "split", "single"))
        tokens = min(bench.suite.checked_tokens[-1], 19 if few else 803)
        spec, inputs = Problem(spec.op).make(spec.size, tokens)
        given = {slot: tensor.to(bench.name) for slot, tensor in inputs.items()}
        bench.synchronize()
        outputs = {slot: t.cpu() for slot, t in bench.launch(spec, given, schedule).items()}
        cases.append([f"{label(spec)}, {schedule}: {v}" for v in failures(spec, inputs, outputs)])
    return _outcome(cases)


def _outcome(cases: list[list[str]]) -> TaskResult:
    if not cases:
        return NOT_ON_THIS_GPU
    return checks.outcome_of([fault for faults in cases for fault in faults], f"{len(cases)} cases")
