"""Runs a region's own ATen nodes and their replacement in fp64, and compares them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from mhc_export import reference
from mhc_export.capture import aten
from mhc_export.capture.algebra import NoMatchError
from mhc_export.capture.grid import Axis, Grid, extent
from mhc_export.capture.live import sampled
from mhc_export.capture.match import Constant, Match, OutputOf
from mhc_export.capture.region import Region
from mhc_export.spec import Slot

_TOLERANCE = 1e-9  # the largest difference, relative to each token's largest value
_MAX_TOKENS = 16  # a region with more, or with dynamic axes, is run on one token per magnitude


def probe(region: Region, matches: Sequence[Match]) -> None:
    """Raise NoMatchError unless the outputs that `region` computes equal those of the ops.

    A match may read the results of those before it.
    """
    first = matches[0].spec
    for magnitudes in _batches(region, 0 if first.op.program else first.recipe.rms_eps):
        seeds, expected, results = dict[Slot, Tensor](), {}, dict[Match, dict[Slot, Tensor]]()
        for match in matches:
            inputs = {}
            for slot in match.spec.op.inputs:
                shape, given = match.spec.shape(slot, (len(magnitudes),)), match.inputs[slot]
                if isinstance(given, Constant):
                    inputs[slot] = sampled(given.value).double().expand(shape)
                elif isinstance(given, OutputOf) and given.match in results:
                    inputs[slot] = results[given.match][given.slot]
                else:
                    if slot not in seeds:
                        seeds[slot] = _random(
                            shape, magnitudes if slot.is_stream else None, len(seeds)
                        )
                    inputs[slot] = seeds[slot].mT if slot in match.transposed else seeds[slot]
            if match.bias:
                inputs[Slot.X] = inputs[Slot.X] + sampled(match.bias.value)
            outputs = results[match] = reference.run(match.spec.op, match.spec.recipe, inputs)
            for slot, node in match.compared.items():
                if region.is_grid(node) and node not in region.given:
                    expected[node] = outputs[slot].mT if slot in match.transposed else outputs[slot]
        _compare(region, seeds, expected)


def probe_norm(region: Region, node: Node, weight: Tensor, eps: float) -> None:
    """Raise NoMatchError unless `node` is this RMSNorm of the region's seed."""
    for magnitudes in _batches(region, eps):
        x = _random((len(magnitudes), len(weight)), magnitudes, 0)
        _compare(region, {Slot.RESIDUAL: x}, {node: reference.rms_norm(x, eps) * sampled(weight)})


def _batches(region: Region, eps: float) -> Iterator[Tensor]:
    """Yield the magnitude of each token, for as many runs as it takes to cover all magnitudes."""
    magnitudes = torch.tensor([1.0, math.sqrt(eps) or 1e-6, 1e-3, 1e3])
    tokens = region.geometry.tokens if region.geometry.tokens <= _MAX_TOKENS else len(magnitudes)
    for start in range(0, len(magnitudes), tokens):
        yield magnitudes[torch.arange(start, start + tokens) % len(magnitudes)]


def _random(shape: tuple[int, ...], magnitudes: Tensor | None, seed: int) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).double()
    return values if magnitudes is None else values * magnitudes.view(-1, *[1] * (len(shape) - 1))


def _compare(
    region: Region, inputs: Mapping[Slot, Tensor], expected: Mapping[Node, Tensor]
) -> None:
    """Run the region's nodes on `inputs`, and raise NoMatchError unless they give `expected`."""
    tokens = len(inputs[Slot.RESIDUAL])
    values = _run(region, inputs, list(expected), tokens)
    for node, tensor in expected.items():
        grid, wanted = region.values[node], tensor.reshape(tokens, -1)
        peak = wanted.abs().amax(1, keepdim=True).nan_to_num(1.0).clamp_min(1e-300)
        wanted, peak = (_laid_out(t, grid, tokens) for t in (wanted, peak.expand_as(wanted)))
        got = values[node].reshape(wanted.shape)
        if not torch.allclose(got / peak, wanted / peak, 0, _TOLERANCE, equal_nan=True):
            raise NoMatchError("its results are too sensitive to rounding to be checked in fp64")


def _run(
    region: Region, inputs: Mapping[Slot, Tensor], outputs: list[Node], tokens: int
) -> dict[Node, Any]:
    """Compute the nodes up to `outputs`, with no rounding below fp64."""
    values: dict[Node, Any] = {
        node: _laid_out(inputs[slot], region.values[node], tokens)
        for node, slot in region.given.items()
    }

    def argument(item: Any) -> Any:
        if isinstance(item, torch.dtype):
            return torch.float64
        if isinstance(item, Node):
            item = values[item] if item in values else region.argument(item)
        item = sampled(item) if isinstance(item, Tensor) else item
        return item.double() if isinstance(item, Tensor) and item.is_floating_point() else item

    for node in region.facts.in_order(region.interior(outputs)):
        word = aten.name(node)
        if word in aten.FILLS:
            cell = region.values[node].cells.flat[0]
            fill = cell.constant if cell.is_number else math.nan
            shape = _shape(region.values[node], tokens)
            values[node] = torch.full(shape, fill, dtype=torch.float64)
        elif word in aten.RESHAPES or word in aten.EXPANDS:
            move = Tensor.reshape if word in aten.RESHAPES else Tensor.expand
            moved = move(argument(node.args[0]), _shape(region.values[node], tokens))
            values[node] = moved.double() if aten.dtype(node).is_floating_point else moved
        else:
            args, kwargs = map_aggregate((node.args, node.kwargs), argument)  # type: ignore[misc]
            try:
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            except RuntimeError as error:
                raise NoMatchError(f"{node.name} cannot be run on probes: {error}") from error
    return values


def _shape(grid: Grid, tokens: int) -> list[int]:
    """Return the grid's shape for this many tokens.

    If they are fewer than were traced, they all go on the last token axis.
    """
    if tokens == grid.size(Axis.TOKEN):
        return list(grid.shape)
    shape = [extent(dim) // extent(dim, Axis.TOKEN) for dim in grid.dims]
    shape[max(d for d, dim in enumerate(grid.dims) if extent(dim, Axis.TOKEN) > 1)] *= tokens
    return shape


def _laid_out(dense: Tensor, grid: Grid, tokens: int) -> Tensor:
    """Rearrange a tensor from [tokens, cells, width] into the layout of `grid`."""
    if not grid.is_dense:
        factors = grid.factors
        sizes = [size for _, size in factors]
        if tokens != grid.size(Axis.TOKEN):
            places = [place for place, (axis, _) in enumerate(factors) if axis is Axis.TOKEN]
            for place in places:
                sizes[place] = tokens if place == places[-1] else 1
        order = sorted(range(len(factors)), key=lambda place: factors[place].axis.value)
        dense = dense.reshape([sizes[place] for place in order]).movedim(
            tuple(range(len(order))), order
        )
    return dense.reshape(_shape(grid, tokens))
