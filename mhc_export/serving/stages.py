"""Cuts a model at its sites into consecutive models of about equal weight. It reads no weights."""

import bisect
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from mhc_export.errors import InputError
from mhc_export.onnx.axes import InputAxes
from mhc_export.onnx.builder import Builder
from mhc_export.onnx.cache_inputs import cache_inputs
from mhc_export.onnx.guards import MARK, add_guards
from mhc_export.serving.pbtxt import has_type, interface
from mhc_export.serving.segments import Segments, stored_bytes, term_of
from mhc_export.sizes.contract import Contract, read_contract
from mhc_export.sizes.terms import axes_in, evaluate
from mhc_export.tensorrt.profile import EngineAxes, Span


def cut(whole: ir.Model, count: int) -> list[ir.Model]:
    """Cut `whole` into `count` stages. Each reads its inputs and earlier stages' outputs by name.

    They share their stored tensors with `whole`, which is left as it is. Raises InputError if the
    model has too few places to cut at.
    """
    model = whole.clone()
    cache = set(cache_inputs(model))
    _separate_outputs(model)
    unguarded = _drop_guards_on(model, cache)
    segments = Segments(model, cache)
    crossing = list(segments.crossing())
    closed = {
        site
        for value, readers in crossing
        if not _can_cross(value, segments)
        for site in range(segments.of(value) + 1, readers[-1] + 1)
    }
    places = [site for site in range(1, segments.count) if site not in closed]
    if count > len(places) + 1:
        raise InputError(
            f"takes a --stages of at most {len(places) + 1}, not {count}. A stage starts at an "
            "mHC op, and the file must give the shape of each tensor that passes there."
        )
    starts = _balanced(segments.weights(), places, count)

    def stage_of(segment: int) -> int:
        return bisect.bisect(starts, segment) - 1

    segments.detach_sizes(stage_of)
    NameFixPass()(model)
    taken: list[list[ir.Value]] = [[] for _ in starts]
    given: list[list[ir.Value]] = [[] for _ in starts]
    for value in model.graph.outputs:
        given[stage_of(segments.of(value))].append(value)
    for value, readers in crossing:
        source = stage_of(segments.of(value))
        if later := set(map(stage_of, readers)) - {source}:
            given[source].append(value)
            for index in later:
                taken[index].append(value)
    inputs = interface(model)["input"]
    stages = [_extract(model, [*inputs, *a], b) for a, b in zip(taken, given, strict=True)]
    _drop_unused_inputs(stages, {value.name for value in inputs if value not in cache})
    for stage in stages if unguarded else ():
        add_guards(stage, _contract_within(stage, {str(a) for v in cache for a in v.shape or ()}))
        NameFixPass()(stage)
    return stages


def with_derived(spans: Mapping[str, Span], stages: Sequence[ir.Model]) -> dict[str, Span]:
    """Add to the whole model's `spans` those of the stages' axes, such as `seq + 7`."""
    corners = [{axis: span[index] for axis, span in spans.items()} for index in range(3)]
    values = (value for stage in stages for value in (*stage.graph.inputs, *stage.graph.outputs))
    sizes = {size for value in values for size in value.shape or () if not isinstance(size, int)}
    return dict(spans) | {
        str(size): Span(*(int(evaluate(term, corner)) for corner in corners))
        for size in sizes
        if (term := term_of(size, spans)) is not None
    }


def shape_options(stage: ir.Model, spans: Mapping[str, Span]) -> list[str]:
    """Return the `--shape` options of a stage's engine, from the `spans` of `with_derived`."""
    return [f"{axis}={spans[axis]}" for axis in EngineAxes(stage).free]


def _separate_outputs(model: ir.Model) -> None:
    """Copy each output that nodes also read, so that no output has to pass between stages."""
    graph, b = model.graph, Builder("output_")
    for index, value in enumerate(graph.outputs):
        if value.uses() and value.producer():
            graph.outputs[index] = copy = b.Identity(value)
            copy.name, value.name = value.name, copy.name
            copy.type, copy.shape = value.type, value.shape
    if b.nodes:
        graph.extend(b.nodes)
        NameFixPass()(model)


def _drop_guards_on(model: ir.Model, cache: Collection[ir.Value]) -> bool:
    """Remove the guards that read the cache, as no stage has all of it. Tell if any did."""
    reading, dropped = set(cache), False
    for node in model.graph:
        if reading.isdisjoint(node.inputs):
            continue
        if (node.name or "").startswith(MARK):
            node.outputs[0].replace_all_uses_with(node.inputs[0])  # type: ignore[arg-type]
            dropped = True
        else:
            reading.update(node.outputs)
    RemoveUnusedNodesPass()(model)
    return dropped


def _contract_within(stage: ir.Model, axes: set[str]) -> Contract:
    """Return what the file's contract says of `axes`, as far as the stage's inputs show it."""
    contract, shown = read_contract(stage.metadata_props), set(InputAxes(stage).names)
    return Contract(
        {axis: allowed for axis, allowed in contract.ranges.items() if axis in axes & shown},
        tuple(r for r in contract.relations if axes_in(r.term) & axes and axes_in(r.term) <= shown),
    )


def _can_cross(value: ir.Value, segments: Segments) -> bool:
    """Tell whether `value` can pass from one stage to another.

    A server needs the tensor's type and rank, and an engine its sizes. A short vector of integers
    cannot pass: it may be a shape, which an engine must not take from its inputs' data.
    """
    sizes = segments.sizes_of(value)
    if not sizes or 0 in sizes or value.dtype is None or not has_type(value.dtype):
        return False
    return not (value.dtype.is_integer() and len(sizes) == 1 and isinstance(sizes[0], int))


def _balanced(weights: Sequence[set[ir.Value]], places: Sequence[int], count: int) -> list[int]:
    """Choose each stage's first segment, so that the heaviest stage is as light as it can be.

    A weight that several segments of a stage share counts once. Ties go to the more even cut.
    """
    bounds = [0, *places, len(weights)]
    # For each bound and number of stages before it: the largest load, the sum of the loads'
    # squares, and the stages' starts.
    best: dict[tuple[int, int], tuple[int, int, list[int]]] = {(0, 0): (0, 0, [])}
    for index, start in enumerate(bounds):
        held: set[ir.Value] = set()
        load = 0
        for first, end in pairwise(bounds[index:]):
            new = set().union(*weights[first:end]) - held
            held |= new
            load += sum(map(stored_bytes, new))
            for stages in range(count):
                if before := best.get((start, stages)):
                    option = (max(before[0], load), before[1] + load**2, [*before[2], start])
                    best[end, stages + 1] = min(option, best.get((end, stages + 1), option))
    return best[len(weights), count][2]


def _extract(model: ir.Model, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
    if not outputs:
        raise InputError("has mHC ops whose results are not used. Export the model again.")
    graph = ir.convenience.extract(model.graph, inputs, outputs)
    stored = dict(graph.initializers)
    graph.initializers.clear()  # they come in an order that differs from run to run
    graph.initializers.update({name: stored[name] for name in sorted(stored)})
    return ir.Model(
        graph,
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        functions=[function.clone() for function in model.functions.values()],
        metadata_props=dict(model.metadata_props),
    )


def _drop_unused_inputs(stages: Sequence[ir.Model], request: Collection[str | None]) -> None:
    """Leave each stage the inputs that it reads. The first also takes those that none reads.

    A stage with a cache keeps the `request`'s other inputs, whose sizes tell the cache's length.
    """
    read = {value.name for stage in stages for value in stage.graph.inputs if value.uses()}
    for stage in stages:
        inputs = stage.graph.inputs
        kept = request if any(value.uses() for value in cache_inputs(stage)) else ()
        for value in list(inputs):
            unread = stage is stages[0] and value.name not in read
            if not (value.uses() or value.is_graph_output() or value.name in kept or unread):
                inputs.remove(value)
