"""Turns a decoder's whole forward pass into one step of generation, with the usual inputs."""

import bisect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mhc_export.aliasing import mutates
from mhc_export.capture.editor import ProgramEditor
from mhc_export.errors import InputError
from mhc_export.failures import quiet
from mhc_export.graphs import made_functional, op_name
from mhc_export.hf import shape_check
from mhc_export.options import Range
from mhc_export.progress import log
from mhc_export.sizes.contract import Sizes
from mhc_export.stepping.attention import token_axes
from mhc_export.stepping.plan import StepPlan
from mhc_export.stepping.replay import Replay, WholeGraph
from mhc_export.stepping.step import step
from mhc_export.stepping.whole_pass import WholePass
from mhc_export.torch_internals.symbolic import size_oblivious
from mhc_export.trace.inputs.specs import InputSpec, as_options
from mhc_export.trace.loaded import Loaded
from mhc_export.trace.rows.follower import BLOCKS
from mhc_export.trace.state import same_results
from mhc_export.trace.tracing import Traced
from mhc_export.trace.valid_sizes.decide import decide

_EXAMPLE = {"batch": 3, "seq": 13, "total": 36}
_LEAST_CONTEXT = 8  # tokens; this leaves room to trace at sizes that all differ


def with_cache(whole: Traced) -> Loaded:
    """Make a step that is traced from the graph of `whole`, and is checked against its code.

    Raises InputError, with the line, unless tokens meet only in causal attention.
    """
    _refuse_other_inputs(whole)
    names = whole.output_names
    output = names.index("logits") if "logits" in names else 0
    if len(names) > 1:
        log.info(
            "With --kv-cache the logits are %s, and other outputs are left out.", names[output]
        )
    program = ProgramEditor(whole.program).finish()
    if any(mutates(node) or op_name(node) in BLOCKS for node in program.graph.nodes):
        with quiet():
            program = made_functional(program)
    plan = StepPlan(WholeGraph(program, whole.module, output))
    batches, limit = _valid_sizes(whole, plan, output)
    reference = WholePass(whole, output, plan, limit)

    def forward(*tensors: Tensor) -> Any:
        return (
            step(plan, *tensors) if torch.compiler.is_exporting() else reference.results(*tensors)
        )

    is_short = limit is not None and limit <= _EXAMPLE["total"]
    sizes = _EXAMPLE | ({"seq": 2, "total": _LEAST_CONTEXT - 1} if is_short else {})
    kept = [f"past_key_values.{entry.name}" for entry in plan.entries]
    return Loaded(
        module=whole.module,
        forward=forward,
        input_names=("input_ids", "attention_mask", *kept),
        axes=(
            ("batch", "seq"),
            ("batch", "total"),
            *(entry.shape("batch", "past") for entry in plan.entries),
        ),
        example=reference.sample(sizes, 0),
        example_origin="random",
        sampler=reference.sample,
        ranges={"batch": batches, "past": Range(0, limit and limit - 1)}
        | dict.fromkeys(("seq", "total"), Range(1, limit)),
        trace_sizes=sizes | {"past": sizes["total"] - sizes["seq"]},
        tracing=size_oblivious,  # the cache may be empty
        translations=shape_check.TRANSLATIONS,
    )


def _refuse_other_inputs(whole: Traced) -> None:
    ids, axes = whole.example[0], whole.axes[0]
    is_ids = len(whole.example) == 1 and ids.ndim == 2 and ids.dtype in (torch.int64, torch.int32)
    if is_ids and len({axis for axis in axes if isinstance(axis, str)}) == 2:
        return
    dtypes = (tensor.dtype for tensor in whole.example)
    given = as_options(map(InputSpec, whole.input_names, dtypes, whole.axes))
    causes = [whole.branches.fixed_at.get(axis) for axis in axes if isinstance(axis, int)]
    raise InputError(
        "--kv-cache needs a model that takes only token ids, as int64[batch,seq] of any size. "
        f"This one has {given}." + "".join(f"\n  {cause}" for cause in causes if cause and is_ids)
    )


def _valid_sizes(whole: Traced, plan: StepPlan, output: int) -> tuple[Range, int | None]:
    """Return the batches, and the longest text, for which the graph equals the model's code."""
    batch, length = map(str, whole.axes[0])
    contract = decide(whole, partial(_agrees, whole, plan.graph, output))
    lower, upper = contract.ranges[length]
    upper = min((n for n in (upper, *_table_ends(plan)) if n is not None), default=None)
    needs = [relation.text for relation in contract.relations]
    if lower > 1 or (upper is not None and upper < _LEAST_CONTEXT):
        needs.append(f"{length} to be {Range(lower, upper)}")
    if needs:
        raise InputError(
            f"--kv-cache needs a model that treats every length from 1 to {_LEAST_CONTEXT} or more "
            f"alike. This one's graph needs {' and '.join(needs)}."
        )
    return contract.ranges[batch], upper


def _table_ends(plan: StepPlan) -> Iterator[int]:
    """Yield the longest text that each stored table of positions allows."""
    for node in plan.tables:
        is_lookup = op_name(node) in ("embedding", "index", "index_select")
        if is_lookup and len(token_axes(plan.graph, node)) == 1:
            table = node.all_input_nodes[0].meta["val"]
            longest = max((size for size in table.shape if isinstance(size, int)), default=0)
            if _overruns(plan.graph, node, longest + 1):
                overruns = partial(_overruns, plan.graph, node)
                yield bisect.bisect_left(range(1, longest + 1), True, key=overruns)


def _overruns(graph: WholeGraph, lookup: Node, length: int) -> bool:
    """Return whether `lookup` runs past its table in a text of this length."""
    try:
        with torch.no_grad():
            Replay(graph, 1, length).run([lookup], {})
    except (IndexError, RuntimeError):
        return True
    return False


def _agrees(whole: Traced, graph: WholeGraph, output: int, sizes: Sizes) -> bool:
    """Return whether the graph gives the logits of the model's code at `sizes`."""
    (ids,) = whole.sample(sizes)
    try:
        with torch.no_grad():
            got = Replay(graph, *ids.shape).run([graph.logits], {graph.ids: ids})
        return same_results(got, whole.run(ids)[output : output + 1])
    except Exception:  # the model's code, or its graph, does not take these sizes
        return False
