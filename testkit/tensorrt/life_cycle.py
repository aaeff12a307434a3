"""The life-cycle check. The tests run it on the emulator, and tools/gpu-check on a GPU."""

from mhc_export.codegen import build as codegen
from mhc_export.codegen.plan import Plan
from mhc_export.options import Target
from mhc_export.parity.cases import DISTINCT_RECIPE, make_inputs
from mhc_export.spec import OPS, Spec
from mhc_export.toolchain import tensorrt_headers
from testkit.cuda.emulator.build import SMALL
from testkit.problems import FAMILIES, FAULTS, failures
from testkit.tensorrt.host import build, client
from testkit.tensorrt.host.client import EVERY_TACTIC, Job

SIZE = SMALL[0]


def job(op, tokens=(2, 1), size=SIZE, recipe=DISTINCT_RECIPE, **options):
    """A job for an op, or for its name."""
    spec = Spec(OPS.get(op, op), size, recipe)
    return Job(spec, make_inputs(spec, tokens), len(tokens), **options)


def every_op(size=SIZE):
    """A job for each named op."""
    return [job(op, size=size) for op in OPS]


def every_tactic(size=SIZE, tokens=(3,)):
    """A job for each family of ops, which runs each tactic that it is offered."""
    return [job(op, tokens, size, tactic=EVERY_TACTIC) for op in FAMILIES]


def known_faults(size=SIZE):
    """Jobs whose inputs show the faults that other implementations have shipped."""
    return [Job(*problem.make(size, 3)) for problem in FAULTS.values()]


def faults(jobs, results):
    """A line for each job that was refused, and for each output that is outside its bound."""
    found = []
    for given, result in zip(jobs, results, strict=True):
        name = f"{given.spec.op.name} {given.spec.size}"
        if result.refused or not result.outputs:
            found.append(f"{name}: refused in {result.refused}")
        for tactic, outputs in result.outputs.items():
            found += [
                f"{name}, tactic {tactic}: {verdict}"
                for verdict in failures(given.spec, given.inputs, outputs)
            ]
    return found


def check_on_gpu(size=SIZE):
    """The number of runs, and their faults. Raises UnavailableError without TensorRT's headers."""
    include = tensorrt_headers.include_dir()
    library = codegen.library(Plan(Target.TENSORRT, (size,), tensorrt_include=include))
    jobs = [*every_op(size), *known_faults(size), job(FAMILIES[0], (0,), size)]
    jobs += [one for tokens in (1, 37, 300) for one in every_tactic(size, (tokens,))]
    results = client.run(build.gpu_host(include), library, jobs)
    return sum(len(result.outputs) for result in results), faults(jobs, results)
