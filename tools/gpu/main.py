"""Checks the CUDA kernels against fp64 on this machine's GPU, and sweeps the candidates of `--tune`
beside SGLang.

Exit status: 0 the default kernels, the torch ops and the plugins passed, and nothing failed; 1 a
check failed; 2 bad usage; 3 one of those three was not reached, or there is no GPU or nvcc.
"""

import argparse
import os
import re
import sys
import time
from pathlib import Path

from mhc_export.errors import InputError, MhcError, UnavailableError
from mhc_export.files import output_file, scratch_dir
from mhc_export.tuning.space import H100, shapes_for
from mhc_export.tuning.workers import TaskResult
from testkit.cuda.emulator import build as emulator
from tools.gpu import libraries, peer, report
from tools.gpu.run import Options, Run
from tools.gpu.suite import Bench, EmulatedBench, Suite, full_suite, small_suite

_CORES = len(os.sched_getaffinity(0))


def prepare(suite: Suite, folder: Path) -> int:
    """Build for an H100 or H200, and check each candidate for spills and in the emulator."""
    contents = suite.libraries({spec: shapes_for(spec, H100) for spec in suite.swept})
    folder.mkdir(parents=True, exist_ok=True)
    rejected = libraries.build(Bench(suite, folder), contents, H100, _CORES)
    wrong = dict(libraries.emulate(contents, H100))
    libraries.record(folder, contents, H100, rejected | wrong)
    count = sum(len(one.tuning.offers) for one in contents.values())
    print(*(f"left out: {name}: {why}" for name, why in (rejected | wrong).items()), sep="\n")
    print(f"{folder}: {count - len(rejected | wrong)} of {count} candidates are ready")
    return int(bool(wrong))


def check(bench: Bench, given: argparse.Namespace) -> int:
    """Build unless that is done, run, and print the report."""
    out, with_candidates = output_file(given.out), given.sweep or given.prepared
    shapes = {spec: bench.shapes(spec) if with_candidates else [] for spec in bench.suite.swept}
    contents = bench.suite.libraries(shapes)
    rejected: libraries.Rejected = {}
    if isinstance(bench, EmulatedBench):
        for name, one in contents.items():
            built = emulator.library(one.sizes, generated=one.generated, tuning=one.tuning)
            bench.path_of(name).write_bytes(built.read_bytes())
    elif given.prepared:
        rejected = libraries.recorded(bench.folder, contents, bench.gpu)
    else:
        rejected = libraries.build(bench, contents, bench.gpu, _CORES)
    for spec, own in shapes.items():
        own[:] = [shape for shape in own if libraries.key_of(spec, shape) not in rejected]

    deadline, sglang = time.monotonic() + given.seconds, given.sglang or peer.installed_folder()
    options = Options(
        out, deadline, given.workers, sglang, given.compile, given.tensorrt, given.sweep
    )
    run = Run(bench, shapes, options)
    run.outcomes |= {name: TaskResult("skipped", why) for name, why in rejected.items()}
    run.execute()
    run.save(finished=True)
    outcomes = run.all_outcomes()
    print(report.text(run.rows(), outcomes, run.targets()))
    print(", ".join(bench.describe().values()))
    if any(outcome.failed for outcome in outcomes.values()):
        return 1
    if unreached := run.unreached():
        name, why = next(iter(unreached.items()))
        raise UnavailableError(
            f"{len(unreached)} checks of the default kernels, the torch ops and the plugins were "
            f"not reached, so this run does not show them right. The first is {name!r}: {why}."
        )
    return 0


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/gpu-check", description=__doc__)
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--out", default="gpu-check.json", help="the JSON report")
    add("--seconds", type=float, default=540, help="time after the build (%(default)s)")
    add("--no-sweep", dest="sweep", action="store_false", help="no candidates, and no timing")
    add("--no-tensorrt", dest="tensorrt", action="store_false", help="leave the plugins out")
    add("--only", type=re.compile, default="", help="sweep only ops that match, as 'Norm.*H=4096'")
    add("--sglang", type=Path, help="the folder with its mhc.py and mhc_head.py, if not installed")
    add("--compile", action="store_true", help="time torch.compile too, which takes minutes")
    add(
        "--workers",
        type=int,
        default=min(12, max(1, 3 * _CORES // 4)),
        help="processes that share the GPU while nothing is timed; each needs up to 5 GB of it",
    )
    mode("--prepare", type=Path, metavar="FOLDER", help="only build for an H100, with no GPU")
    mode("--prepared", type=Path, metavar="FOLDER", help="use what --prepare built")
    mode("--emulate", action="store_true", help="run small cases with no GPU")
    given = parser.parse_args()
    if given.workers < 1 or not given.seconds > 0:
        parser.error("--workers and --seconds must be above 0")
    return given


def main() -> int:
    """Run the command line, and return its exit status."""
    given = _arguments()
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    try:
        suite = (small_suite() if given.emulate else full_suite()).only(given.only)
        if not suite.swept:
            raise InputError(f"--only {given.only.pattern!r} matches no op.")
        if given.prepare:
            return prepare(suite, given.prepare)
        with scratch_dir() as scratch:
            folder = (given.prepared or scratch).absolute()
            bench = (EmulatedBench if given.emulate else Bench)(suite, folder)
            return check(bench, given)
    except MhcError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main())
