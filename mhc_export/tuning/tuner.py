"""Tunes a model's ops for the GPU at hand, and remembers what it found."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

from mhc_export.codegen.cuda_candidates import AUTO, Rule, Shape, Tuning
from mhc_export.codegen.libraries import plan_of
from mhc_export.errors import InputError, MismatchError, UnavailableError
from mhc_export.options import Target
from mhc_export.progress import log, step
from mhc_export.spec import Spec
from mhc_export.toolchain.cache import cached, entry_path
from mhc_export.toolchain.gpu import parse_archs
from mhc_export.tuning.rules import rules_for
from mhc_export.tuning.sweep import Findings, Schedule, Sweep, contenders, name_of
from mhc_export.tuning.target_gpu import Device
from mhc_export.tuning.workers import TaskResult, Worker

# Each takes about a minute, and a model's time goes to the few that it repeats.
MOST_OPS = 4


@dataclass(frozen=True)
class ChosenSchedule:
    """The schedule of an op for a range of token counts."""

    op: str
    size: str
    most_tokens: int | None  # the range starts after the last; None: it has no end
    schedule: str
    speedup: float  # over the untuned choice, behind a GEMM: the least where the range was timed


@dataclass(frozen=True)
class TuningReport:
    """What `--tune` found."""

    gpu: str
    choices: tuple[ChosenSchedule, ...]
    failures: tuple[str, ...]  # schedules that were wrong, hung or crashed, and so were not chosen
    untuned: tuple[str, ...]  # ops beyond the MOST_OPS most frequent
    measurements: Path  # every check and time, in the cache


def tune(specs: Sequence[Spec], archs: Sequence[str] = ()) -> tuple[Tuning, TuningReport]:
    """Check and time the schedules of these ops, which are listed once for each use.

    Raises UnavailableError without a GPU, InputError if `archs` leave this GPU out, and
    MismatchError if the untuned kernels are wrong on it.
    """
    device = Device()
    gpu = device.gpu
    if archs and gpu.architecture not in parse_archs(archs):
        raise InputError(
            f"--tune measures this {gpu.name}, which --arch leaves out. "
            f"Add --arch sm_{gpu.architecture}, or tune on the GPU that will serve."
        )
    ranked = _by_frequency(specs)
    if not ranked:
        raise InputError("--tune has nothing to choose: no op of this model computes gates.")
    schedules = {spec: contenders(device.shapes(spec)) for spec in ranked[:MOST_OPS]}
    offers = [(spec, s) for spec, all_ in schedules.items() for s in all_ if isinstance(s, Shape)]
    plan = plan_of(schedules, Target.CUDA, archs=(f"sm_{gpu.architecture}",), c_abi=True)
    device.build(plan, Tuning(tuple(offers)))

    def measure(draft: Path) -> None:
        content = {_label(spec): asdict(found) for spec, found in _sweep(device, schedules)}
        draft.write_text(json.dumps(content, indent=1))

    # The library's path is a hash of its sources, shapes and compilers.
    ops = [(_label(spec), spec.recipe) for spec in schedules]
    identity = (device.library, gpu, device.timed_tokens, ops)
    stored = cached(entry_path("tuning", "measurements.json", identity), measure)
    findings = _read(stored, list(schedules))

    rules = {spec: list(rules_for(spec, findings[spec], schedules[spec])) for spec in schedules}
    failures = (
        f"{_label(spec)}, {name}: {outcome.detail}"
        for spec, found in findings.items()
        for name, outcome in found.outcomes.items()
        if outcome.failed
    )
    choices = (_choice(rule, rules[spec], findings[spec]) for spec in rules for rule in rules[spec])
    untuned = tuple(map(_label, ranked[MOST_OPS:]))
    report = TuningReport(gpu.name, tuple(choices), tuple(failures), untuned, stored)
    chosen = tuple(rule for own in rules.values() for rule in own)
    return Tuning((), chosen, gpu.architecture, gpu.processors), report


def _label(spec: Spec) -> str:
    return f"{spec.op.name} {spec.size}"


def _by_frequency(specs: Sequence[Spec]) -> list[Spec]:
    """List each op and size that has `fn`, the most frequent first. Others need no tuning."""
    examples = {_label(spec): spec for spec in specs}
    counts = Counter(_label(spec) for spec in specs if spec.op.rows(spec.size.m))
    return [examples[label] for label, _ in counts.most_common()]


def _sweep(
    device: Device, schedules: Mapping[Spec, Sequence[Schedule]]
) -> list[tuple[Spec, Findings]]:
    sweep = Sweep(device)
    with closing(Worker(device)) as worker:
        for spec, own in schedules.items():
            description = f"Tuning {len(own)} schedules of {_label(spec)}"
            log.info("%s", description)
            with step(description, len(own) + len(device.timed_tokens)) as advance:
                for schedule in own:
                    sweep.check(worker, spec, schedule)
                    _require_baseline(spec, sweep.findings[spec])
                    advance(1)
                for tokens in device.timed_tokens:
                    sweep.time(worker, spec, tokens, own)
                    _require_baseline(spec, sweep.findings[spec])
                    advance(1)
            if not sweep.findings[spec].behind_gemm:
                raise UnavailableError(
                    f"The GPU has too little free memory to time {_label(spec)}."
                )
    return list(sweep.findings.items())


def _require_baseline(spec: Spec, found: Findings) -> None:
    outcome = found.outcomes[AUTO]
    if outcome.status == "failed":
        raise MismatchError(
            f"{_label(spec)}: the untuned kernels are wrong on this GPU: {outcome.detail}. "
            "Do not use them here, and please report this."
        )
    if outcome.status != "passed":
        raise UnavailableError(
            f"{_label(spec)}: the untuned kernels could not be run: {outcome.detail}. "
            "Tune while nothing else uses the GPU."
        )


def _read(stored: Path, specs: Sequence[Spec]) -> dict[Spec, Findings]:
    try:
        content = json.loads(stored.read_bytes())
        findings = {}
        for spec in specs:
            own = content[_label(spec)]
            outcomes = {name: TaskResult(**fields) for name, fields in own["outcomes"].items()}
            quick, final = (
                {int(tokens): times for tokens, times in own[name].items()}
                for name in ("back_to_back", "behind_gemm")
            )
            findings[spec] = Findings(outcomes, quick, final)
        return findings
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{stored}: is damaged. Delete it to tune again.") from error


def _choice(rule: Rule, rules: Sequence[Rule], found: Findings) -> ChosenSchedule:
    end, name = rule.most_tokens or float("inf"), name_of(rule.schedule)
    start = max((r.most_tokens for r in rules if r.most_tokens and r.most_tokens < end), default=0)
    cells = (times for tokens, times in found.behind_gemm.items() if start < tokens <= end)
    speedup = min((times[AUTO] / times[name] for times in cells if AUTO in times), default=1.0)
    return ChosenSchedule(rule.spec.op.name, str(rule.spec.size), rule.most_tokens, name, speedup)
