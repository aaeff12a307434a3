"""What our kernels are timed beside, apart from the peer: a plain copy, and torch.compile."""

from collections.abc import Callable
from functools import partial

import torch

from mhc_export import reference
from mhc_export.spec import Spec
from mhc_export.tuning.graph_timing import timed_op
from mhc_export.tuning.target_gpu import Tensors, Work
from mhc_export.tuning.workers import TaskResult
from tools.gpu.suite import Bench


def time_copy(bench: Bench, spec: Spec, tokens: int) -> TaskResult:
    """Of a copy that reads and writes as many bytes as the op must."""
    cell = timed_op(bench, spec, tokens)
    half = cell.floor_bytes // 2
    return cell.time(lambda _: torch.ones(half, dtype=torch.uint8, device=bench.name).clone)


def precompile(bench: Bench, spec: Spec, tokens: int) -> TaskResult:
    """Fill torch.compile's cache on disk. Many of these run at once, which timings cannot."""
    _compiled(bench, spec)(timed_op(bench, spec, tokens).inputs)()
    return TaskResult("passed")


def time_compiled(bench: Bench, spec: Spec, tokens: int) -> TaskResult:
    """Of one graph for these very shapes, which is the compiler's best case."""
    return timed_op(bench, spec, tokens).time(_compiled(bench, spec))


def _compiled(bench: Bench, spec: Spec) -> Callable[[Tensors], Work]:
    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        inputs = dict(zip(spec.op.inputs, tensors, strict=True))
        return list(reference.run(spec.op, spec.recipe, inputs).values())

    torch.compiler.reset()
    function = torch.compile(run, dynamic=False, fullgraph=True, backend=bench.compiler)
    return lambda inputs: partial(function, *inputs.values())
