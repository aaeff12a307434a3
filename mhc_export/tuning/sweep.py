"""Checks each schedule of an op, and times those that pass, for `--tune` and tools/gpu-check."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial

from mhc_export.codegen.cuda_candidates import AUTO, STANDARD_SCHEDULES, Shape, Single
from mhc_export.spec import Spec
from mhc_export.tuning.checks import qualify
from mhc_export.tuning.graph_timing import time_schedule
from mhc_export.tuning.target_gpu import Device
from mhc_export.tuning.workers import Task, TaskResult, Worker

# A cluster for each tile loads `fn` for each, so beyond this it is no contest.
_MOST_SINGLE_TOKENS = 256
# Of each family, with early weights and without, so many are timed again behind a GEMM.
_FINALISTS = 2
_LOSSES_TO_GIVE_UP = 3
OUT_OF_TIME = TaskResult("skipped", "time ran out")

Schedule = Shape | str
# Microseconds, by number of tokens and then by the name of a schedule.
Times = dict[int, dict[str, float]]


@dataclass
class Findings:
    """What a sweep found for one op."""

    outcomes: dict[str, TaskResult] = field(default_factory=dict)  # by schedule: the worst it had
    back_to_back: Times = field(default_factory=dict)
    behind_gemm: Times = field(default_factory=dict)  # only `auto` and the finalists

    def passed(self, name: str) -> bool:
        """Say whether a schedule passed every check, and has not failed since."""
        return name in self.outcomes and self.outcomes[name].status == "passed"


def name_of(schedule: Schedule) -> str:
    """Return the name under which the library knows a schedule."""
    return schedule if isinstance(schedule, str) else schedule.name


def contenders(shapes: Iterable[Shape]) -> list[Schedule]:
    """List the untuned choice, the standard schedules that may win, and these candidates."""
    return [AUTO, *(name for name in STANDARD_SCHEDULES if name != "scalar"), *shapes]


class Sweep:
    """Checks and times schedules into `findings`, until `deadline` by `time.monotonic`.

    A hang costs the device's patience and a new process. So a trait, such as one way of copying,
    that has only ever hung or crashed is given up after a few tries. So is a whole family whose
    members pass their checks and then hang or crash while they are timed.
    """

    def __init__(self, device: Device, deadline: float = math.inf) -> None:
        self.device, self.deadline = device, deadline
        self.findings: dict[Spec, Findings] = {}
        self._losses: Counter[str] = Counter()
        self._survivors: set[str] = set()
        self._late_losses: Counter[str] = Counter()  # by family

    def run(self, worker: Worker, task: Task, patience: float | None = None) -> TaskResult:
        """Run a task. One that the deadline cuts off counts as skipped, and not as failed."""
        if (left := self.deadline - time.monotonic()) > 0:
            outcome = worker.run(task, min(patience or self.device.patience, left))
            if outcome.status != "lost" or time.monotonic() < self.deadline:
                return outcome
        return OUT_OF_TIME

    def check(self, worker: Worker, spec: Spec, schedule: Schedule) -> None:
        """Find out whether a schedule may be timed. Several workers may do this at once."""
        name, traits = name_of(schedule), _traits(schedule)
        hopeless = (t for t in traits if self._losses[t] >= _LOSSES_TO_GIVE_UP)
        if trait := next((t for t in hopeless if t not in self._survivors), None):
            outcome = TaskResult("skipped", f"every {trait} so far hung or crashed")
        else:
            outcome = self.run(worker, partial(qualify, spec=spec, schedule=name))
        if outcome.status == "lost":
            self._losses.update(traits)
        elif outcome.status != "skipped":
            self._survivors.update(traits)
        self.findings.setdefault(spec, Findings()).outcomes[name] = outcome

    def time(self, worker: Worker, spec: Spec, tokens: int, schedules: Sequence[Schedule]) -> None:
        """Time those that passed, and then the best again behind a GEMM. The GPU must be idle."""
        found = self.findings.setdefault(spec, Findings())

        def measure(times: Times, schedule: Schedule) -> None:
            name = name_of(schedule)
            family = schedule if isinstance(schedule, str) else schedule.family
            if not found.passed(name):
                return
            if isinstance(schedule, Shape) and self._late_losses[family] >= _LOSSES_TO_GIVE_UP:
                found.outcomes[name] = TaskResult("skipped", f"too many {family}s hung or crashed")
                return
            behind_gemm = times is found.behind_gemm
            task = partial(time_schedule, spec=spec, tokens=tokens, schedule=name)
            outcome = self.run(worker, partial(task, behind_gemm=behind_gemm))
            if outcome.failed:
                found.outcomes[name] = outcome
                self._late_losses[family] += 1
            elif outcome.status == "passed":
                times.setdefault(tokens, {})[name] = outcome.data["microseconds"]

        for schedule in schedules:
            if tokens <= _MOST_SINGLE_TOKENS or not isinstance(schedule, Single):
                measure(found.back_to_back, schedule)
        for schedule in _finalists(schedules, found.back_to_back.get(tokens, {})):
            measure(found.behind_gemm, schedule)


def _traits(schedule: Schedule) -> list[str]:
    if isinstance(schedule, str):
        return []
    return [
        f"{schedule.family} with {key} = {int(value)}" for key, value in asdict(schedule).items()
    ]


def _finalists(schedules: Sequence[Schedule], times: dict[str, float]) -> list[Schedule]:
    """Choose the fastest of each family, since families overlap their launches differently."""
    timed = sorted((s for s in schedules if name_of(s) in times), key=lambda s: times[name_of(s)])
    sent: Counter[object] = Counter()
    finalists = []
    for schedule in timed:
        group = schedule == AUTO if isinstance(schedule, str) else (schedule.family, schedule.early)
        sent[group] += 1
        if sent[group] <= _FINALISTS:
            finalists.append(schedule)
    return finalists
