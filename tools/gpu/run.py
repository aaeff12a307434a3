"""The steps of a run, the most telling first, so that running out of time costs the least."""

import json
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from mhc_export.codegen.cuda_candidates import AUTO, STANDARD_SCHEDULES, Shape
from mhc_export.errors import UnavailableError
from mhc_export.files import atomic_file
from mhc_export.spec import OPS, Spec
from mhc_export.tuning.checks import qualify
from mhc_export.tuning.graph_timing import time_schedule
from mhc_export.tuning.rules import winner
from mhc_export.tuning.sweep import OUT_OF_TIME, Findings, Sweep, contenders, name_of
from mhc_export.tuning.workers import Task, TaskResult, Worker
from testkit.problems import BOUNDARY
from tools.gpu import baselines, checks, peer, report, sanitizer
from tools.gpu.report import Row
from tools.gpu.suite import POST, Bench, label

_FORMAT = 2
_SHARED_PART = 0.4  # of the time after the defaults, for what runs side by side and is not timed
_LONG_PATIENCE = 150.0  # seconds, for tasks that compile or have many cases
_MOST_DECODE_TOKENS = 32

Job = Callable[[Worker], object]


@dataclass(frozen=True)
class Options:
    """What the command line chose."""

    out: Path
    deadline: float  # by `time.monotonic`
    workers: int
    sglang: Path | None
    compile: bool
    tensorrt: bool = True
    sweep: bool = True


class Run:
    """One run over a bench's suite. `shapes` are the candidates of each swept op."""

    def __init__(self, bench: Bench, shapes: Mapping[Spec, list[Shape]], options: Options) -> None:
        self.bench, self.suite, self.options = bench, bench.suite, options
        self.outcomes: dict[str, TaskResult] = {}
        self._schedules = {spec: contenders(shapes[spec]) for spec in self.suite.swept}
        self._sweep = Sweep(bench)
        self._sweep.findings = {spec: Findings() for spec in self.suite.swept}
        self._others = {(s, t): Findings() for s in self.suite.swept for t in bench.timed_tokens}
        self._lock = threading.Lock()

    def execute(self) -> None:
        """Run every step that there is time for."""
        self._sweep.deadline = end = self.options.deadline
        standard = checks.standard_launches(self.bench, STANDARD_SCHEDULES)
        self._side_by_side([self._default_checks(), self._sanitizing("standard", standard)])
        with closing(Worker(self.bench)) as worker:
            ops = (Spec(OPS[op], self.suite.sizes[0]) for op in (BOUNDARY, POST, "MhcPostHead"))
            launches = [(spec, name) for spec in ops for name in STANDARD_SCHEDULES]
            self._guarded(partial(self._check_offsets, launches=launches), worker)
            if not self.options.sweep:
                return
            worker.close()
            self._sweep.deadline -= (1 - _SHARED_PART) * max(end - time.monotonic(), 0)
            self._side_by_side([self._qualifying(Shape), self._preparing_others()])
            self._sweep.deadline = end
            for spec in self.suite.targets:
                self._guarded(partial(self._time, spec=spec), worker)
            self._guarded(partial(self._check_offsets, launches=self._winners()), worker)
            worker.close()
            self._side_by_side([self._sanitizing("winners", self._winners())])
            for spec in self.suite.others:
                self._guarded(partial(self._time, spec=spec), worker)

    def all_outcomes(self) -> dict[str, TaskResult]:
        """Of every check, by name."""
        swept = {
            f"{label(spec)}, {name}": outcome
            for spec, found in self._sweep.findings.items()
            for name, outcome in dict(found.outcomes).items()
        }
        return self.outcomes | swept

    def unreached(self) -> dict[str, str]:
        """The checks of the defaults and adapters that gave no verdict, each with the reason."""
        names = [*self._default_tasks()]
        for spec, schedules in self._schedules.items():
            names += [f"{label(spec)}, {name}" for name in schedules if isinstance(name, str)]
        outcomes = self.all_outcomes()
        found = {name: outcomes.get(name, OUT_OF_TIME) for name in names}
        return {
            name: outcome.detail
            for name, outcome in found.items()
            if outcome.status == "skipped" and outcome.applies
        }

    def rows(self) -> list[Row]:
        """One for each swept op and number of tokens, timed or not."""
        rows = []
        for (spec, tokens), others in self._others.items():
            found = self._sweep.findings[spec]
            row = Row(label(spec), tokens, spec in self.suite.targets, self._winner(spec, tokens))
            for source in (found, others):
                row.back_to_back |= source.back_to_back.get(tokens, {})
                row.behind_gemm |= source.behind_gemm.get(tokens, {})
            rows.append(row)
        return rows

    def targets(self) -> list[dict[str, Any]]:
        """The speed targets, judged. The emulator's times judge none."""
        return report.targets(self.rows() if self.bench.name == "cuda" else [])

    def save(self, finished: bool = False) -> None:
        """Write the JSON report as it stands."""
        with self._lock, atomic_file(self.options.out) as path:
            content = {
                "format": _FORMAT,
                "finished": finished,
                "on_gpu": self.bench.name == "cuda",
                "machine": self.bench.describe(),
                "checks": {name: asdict(found) for name, found in self.all_outcomes().items()},
                "unreached": self.unreached(),
                "timings": [asdict(row) for row in self.rows()],
                "targets": self.targets(),
            }
            path.write_text(json.dumps(content, indent=1))

    def _side_by_side(self, phases: Iterable[Iterable[Job]]) -> None:
        """The phases in turn, each over all workers."""
        idle: SimpleQueue[Worker] = SimpleQueue()
        workers = [Worker(self.bench) for _ in range(self.options.workers)]
        for worker in workers:
            idle.put(worker)

        def do(job: Job) -> None:
            worker = idle.get()
            self._guarded(job, worker)
            idle.put(worker)

        try:
            with ThreadPool(len(workers)) as pool:
                for jobs in phases:
                    pool.map(do, list(jobs), chunksize=1)
                    self.save()
        finally:
            for worker in workers:
                worker.kill()

    def _guarded(self, job: Job, worker: Worker) -> None:
        try:
            job(worker)
        except UnavailableError as error:
            self._note("starting a worker", TaskResult("failed", str(error)))

    def _note(self, name: str, outcome: TaskResult) -> TaskResult:
        if outcome.failed and report.PEER in name.split():  # which says nothing about our kernels
            outcome = TaskResult("skipped", f"{report.PEER} failed: {outcome.detail}", outcome.data)
        with self._lock:
            self.outcomes[name] = outcome
        if outcome.failed:
            print(f"failed: {name}: {outcome.detail[:200]}", file=sys.stderr)
        return outcome

    def _task(self, name: str, task: Task, worker: Worker) -> TaskResult:
        return self._note(name, self._sweep.run(worker, task, _LONG_PATIENCE))

    def _default_tasks(self) -> dict[str, Task]:
        """The checks of what an untuned library runs. The slowest to start comes first."""
        tasks: dict[str, Task] = {}
        if self.bench.name == "cuda":
            if self.options.tensorrt:
                tasks["tensorrt plugins"] = checks.tensorrt_plugins
            tasks["torch ops"] = checks.torch_ops
        for name in (AUTO, *STANDARD_SCHEDULES):
            tasks[f"accuracy {name}"] = partial(checks.accuracy, schedule=name)
        boundary = Spec(OPS[BOUNDARY], self.suite.sizes[0])
        return tasks | {"graph replay scalar": partial(qualify, spec=boundary, schedule="scalar")}

    def _default_checks(self) -> Iterable[Job]:
        yield from (partial(self._task, *named) for named in self._default_tasks().items())
        yield from self._qualifying(str)

    def _qualifying(self, kind: Any) -> Iterable[Job]:
        """Check each swept op's standard schedules, which are `str`, or its candidate shapes."""
        for spec, schedules in self._schedules.items():
            for schedule in schedules:
                if isinstance(schedule, kind):
                    yield partial(self._sweep.check, spec=spec, schedule=schedule)

    def _preparing_others(self) -> Iterable[Job]:
        """Check and compile what is timed beside our kernels."""
        # Neighbours differ in their size, so that workers seldom compile the same kernel.
        cells = [
            (spec, tokens) for tokens in self.bench.timed_tokens for spec in self.suite.targets
        ]
        tasks = dict(self._peer_check(*cell) for cell in cells)
        tasks |= {
            f"compiling {_where(spec, t)}": partial(baselines.precompile, spec=spec, tokens=t)
            for spec, t in cells
            if self._compiles(spec)
        }
        yield from (partial(self._task, name, task) for name, task in tasks.items())

    def _peer_check(self, spec: Spec, tokens: int) -> tuple[str, Task]:
        task = partial(peer.check, folder=self.options.sglang, spec=spec, tokens=tokens)
        return f"{report.PEER} {_where(spec, tokens)}", task

    def _peer_is_right(self, worker: Worker, spec: Spec, tokens: int) -> bool:
        """Its check is made up for here if the side-by-side part lacked the time or memory."""
        name, task = self._peer_check(spec, tokens)
        if name in self.outcomes and self.outcomes[name].status == "skipped":
            self._task(name, task, worker)
        return name in self.outcomes and self.outcomes[name].status == "passed"

    def _sanitizing(self, what: str, launches: list[tuple[Spec, str]]) -> Iterable[Job]:
        def watch(tool: str, _: Worker) -> None:
            run = partial(self._sweep.run, patience=_LONG_PATIENCE)
            outcome = sanitizer.watch(self.bench, sanitizer.find(self.bench), tool, launches, run)
            self._note(f"{tool} {what}", outcome)

        return [partial(watch, tool) for tool in sanitizer.TOOLS if launches]

    def _compiles(self, spec: Spec) -> bool:
        return self.options.compile and spec in self.suite.targets and spec.op.has_pre

    def _winner(self, spec: Spec, tokens: int) -> str:
        found = self._sweep.findings[spec]
        return name_of(winner(found, tokens, self._schedules[spec], early=True))

    def _winners(self) -> list[tuple[Spec, str]]:
        """The candidates that win somewhere, for the ops of the targets."""
        pairs = (
            (s, self._winner(s, t)) for s in self.suite.targets for t in self.bench.timed_tokens
        )
        return [pair for pair in dict.fromkeys(pairs) if pair[1] not in (AUTO, *STANDARD_SCHEDULES)]

    def _time(self, worker: Worker, spec: Spec) -> None:
        print(f"timing {label(spec)}", file=sys.stderr)
        for tokens in self.bench.timed_tokens:
            self._sweep.time(worker, spec, tokens, self._schedules[spec])
            others, where = self._others[spec, tokens], _where(spec, tokens)
            for name, behind_gemm, task in self._beside(worker, spec, tokens):
                outcome = self._sweep.run(worker, task, 3 * self.bench.patience)
                if outcome.status == "passed":
                    times = others.behind_gemm if behind_gemm else others.back_to_back
                    times.setdefault(tokens, {})[name] = outcome.data["microseconds"]
                else:
                    self._note(f"timing {name} {where}", outcome)
        self.save()

    def _beside(self, worker: Worker, spec: Spec, tokens: int) -> Iterable[tuple[str, bool, Task]]:
        """The other contenders of a row, each with whether it runs behind a GEMM."""
        cell, best = {"spec": spec, "tokens": tokens}, self._winner(spec, tokens)
        yield report.COPY, False, partial(baselines.time_copy, **cell)
        for behind_gemm in (False, True) if self._peer_is_right(worker, spec, tokens) else ():
            task = partial(peer.time, folder=self.options.sglang, behind_gemm=behind_gemm, **cell)
            yield report.PEER, behind_gemm, task
        if self._compiles(spec):
            yield report.COMPILED, False, partial(baselines.time_compiled, **cell)
        if spec.op.sinkhorn and tokens <= _MOST_DECODE_TOKENS:
            short = replace(spec, recipe=replace(spec.recipe, sinkhorn_iters=1))
            task = partial(time_schedule, spec=short, tokens=tokens, schedule=best)
            yield report.ONE_ROUND, False, task

    def _check_offsets(self, worker: Worker, launches: Iterable[tuple[Spec, str]]) -> None:
        for spec, name in launches:
            task = partial(checks.large_offsets, spec=spec, schedule=name)
            outcome = self._sweep.run(worker, task, 3 * self.bench.patience)
            self._note(f"large offsets {label(spec)}, {name}", outcome)


def _where(spec: Spec, tokens: int) -> str:
    return f"{label(spec)}, T={tokens}"
