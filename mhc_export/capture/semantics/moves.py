"""Has the rules for ops that move, select, repeat and join elements."""

from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np
import torch

from mhc_export.capture import algebra, aten
from mhc_export.capture.algebra import AxesError, NoMatchError
from mhc_export.capture.grid import ACROSS_TOKENS, Axis, Factor, Grid, concatenate, small
from mhc_export.capture.recorder import expression_array
from mhc_export.capture.semantics.call import TOO_MANY, Call, rule


@rule(*aten.RESHAPES)
def _reshape(call: Call) -> Grid:
    if call.args.get("train") and call.args["p"]:
        raise NoMatchError("it is a dropout in training mode")
    if isinstance(call.args.get("dtype"), torch.dtype) and call.name not in aten.CASTS:
        raise NoMatchError("it reinterprets bits")
    return call.grid().reshape(call.shape)


@rule(*aten.PERMUTES)
def _permute(call: Call) -> Grid:
    # Run the op on a tensor whose sizes tell its dimensions apart.
    marked = torch.empty([d + 2 for d in range(len(call.grid().dims))], device="meta")
    moved = call.target(marked, *list(call.args.values())[1:])
    return call.grid().permute([size - 2 for size in moved.shape])


def _expanded(call: Call, grid: Grid, shape: Sequence[int]) -> Grid:
    """Broadcast a grid to `shape`. A new axis of size H or M·H is taken to hold the width."""
    grid = grid.padded(len(shape))
    for d, (old, new) in enumerate(zip(grid.shape, shape, strict=True)):
        if old == new:
            continue
        m, h, narrow = call.recorder.m, call.recorder.h, grid.size(Axis.WIDTH) == 1
        if narrow and new == h != m:
            grid = grid.with_dim(d, (Factor(Axis.WIDTH, h),), grid.cells)
        elif grid.cells.size * new <= call.max_cells:
            grid = grid.with_dim(d, small(new), grid.cells.repeat(new, d))
        elif narrow and new == m * h:
            grid = grid.with_dim(d, (*small(m), Factor(Axis.WIDTH, h)), grid.cells.repeat(m, d))
        else:
            raise AxesError(TOO_MANY)
    return grid


@rule(*aten.EXPANDS)
def _expand(call: Call) -> Grid:
    return _expanded(call, call.grid(), call.shape)


@rule(*aten.REPEATS)
def _repeat(call: Call) -> Grid:
    interleave = call.name == "repeat_interleave"
    if interleave and (call.args.get("dim") is None or not isinstance(call.args["repeats"], int)):
        raise NoMatchError("it repeats elements unevenly")
    old = call.grid().padded(len(call.shape)).shape
    order = -1 if interleave else 1

    def paired(copies: Iterable[int]) -> list[int]:
        return [n for pair in zip(copies, old, strict=True) for n in pair[::order]]

    copies = [new // size for new, size in zip(call.shape, old, strict=True)]
    spread = call.grid().reshape(paired([1] * len(old)))
    return _expanded(call, spread, paired(copies)).reshape(call.shape)


@rule(*aten.SPLITS)
def _split(call: Call) -> list[Grid]:
    whole, start, parts = call.grid().shape, 0, []
    d = call.args["dim"] if "dim" in call.args else ["vsplit", "hsplit", "dsplit"].index(call.name)
    for shape in call.shape:
        size = 1 if call.name == "unbind" else shape[d]
        parts.append(call.grid().take(d, range(start, start + size)).reshape(shape))
        start += size
    if start != whole[d]:
        raise NoMatchError("its parts overlap")
    return parts


@rule("getitem")
def _getitem(call: Call) -> Grid:
    return call.args["input"][call.args["index"]]


def _positions(call: Call) -> range:
    """Return the positions that a slice, narrow or select, or its scatter, addresses."""
    args = call.args
    whole = range(args["input"].shape[args["dim"]])
    if "index" in args:
        return whole[args["index"] :][:1]
    if "length" in args:
        return whole[args["start"] :][: args["length"]]
    return whole[args["start"] : args["end"] : args["step"]]


@rule("slice", "narrow", "select")
def _slice(call: Call) -> Grid:
    return call.grid().take(call.args["dim"], _positions(call)).reshape(call.shape)


@rule("index", "index_select")
def _index(call: Call) -> Grid:
    indices = call.args.get("indices") or [call.args["index"]]
    index = indices[-1]
    simple = all(i is None for i in indices[:-1]) and isinstance(index, torch.Tensor)
    if not simple or index.dtype not in (torch.int32, torch.int64):
        raise NoMatchError("its indices are not one constant list")
    d = call.args.get("dim", len(indices) - 1)
    return call.grid().take(d, index.flatten().tolist()).reshape(call.shape)


@rule("flip")
def _flip(call: Call) -> Grid:
    return reduce(lambda g, d: g.take(d, range(g.shape[d])[::-1]), call.args["dims"], call.grid())


@rule("roll")
def _roll(call: Call) -> Grid:
    if not call.args["dims"]:
        raise AxesError(ACROSS_TOKENS)
    grid = call.grid()
    for shift, d in zip(call.args["shifts"], call.args["dims"], strict=True):
        grid.along([d])  # refuses the token axes, whose stand-in sizes are huge
        grid = grid.take(d, np.roll(range(grid.shape[d]), shift).tolist())
    return grid


@rule("tril", "triu")
def _triangle(call: Call) -> Grid:
    grid = call.grid()
    if grid.shape[-2:] != grid.cells.shape[-2:]:
        raise NoMatchError("it is not a matrix of gates")
    kept = getattr(np, call.name)(np.ones(grid.shape[-2:]), call.args["diagonal"])
    return Grid(np.where(kept, grid.cells, expression_array([algebra.number(0)])), grid.dims)


@rule("cat", "concat", "concatenate", "stack")
def _join(call: Call) -> Grid:
    d, parts = call.args["dim"], call.args["tensors"]
    if call.name == "stack":
        shape = list(call.shape)
        shape[d] = 1
        parts = [part.reshape(shape) for part in parts]
    return concatenate(parts, d)


@rule("diag_embed")
def _diagonal(call: Call) -> Grid:
    grid, rank = call.grid(), len(call.shape)
    last_two = {call.args["dim1"] % rank, call.args["dim2"] % rank} == {rank - 2, rank - 1}
    size = grid.cells.shape[-1]
    if call.args["offset"] or not last_two or grid.dims[-1] != small(size):
        raise NoMatchError("it is not a plain diagonal matrix of gates")
    cells = np.where(np.eye(size), grid.cells[..., None], expression_array([algebra.number(0)]))
    return Grid(cells, (*grid.dims, grid.dims[-1]))


@rule("copy")
def _copy(call: Call) -> Grid:
    return _expanded(call, call.grid("src"), call.shape)


@rule("select_scatter", "slice_scatter")
def _scatter(call: Call) -> Grid:
    d, positions, whole = call.args["dim"], _positions(call), call.grid()
    shape = list(call.shape)
    shape[d] = len(positions)
    if positions.step != 1:
        raise NoMatchError("it writes with a stride")
    before, after = range(positions.start), range(positions.stop, call.shape[d])
    parts = [call.grid("src").reshape(shape)]
    parts = [whole.take(d, before), *parts] if before else parts
    parts = [*parts, whole.take(d, after)] if after else parts
    return concatenate(parts, d)
