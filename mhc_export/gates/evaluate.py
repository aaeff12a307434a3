"""Runs a gate program in PyTorch. This defines what each step means."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mhc_export.gates.program import Code, Program, Step

_ELEMENTWISE: dict[Code, Callable[..., Tensor]] = {
    Code.ABS: torch.abs,
    Code.EXP: torch.exp,
    Code.LOG: torch.log,
    Code.SQRT: torch.sqrt,
    Code.TANH: torch.tanh,
    Code.SIGMOID: torch.sigmoid,
    Code.SOFTPLUS: lambda x: -torch.nn.functional.logsigmoid(-x),
    Code.ERF: torch.erf,
    Code.SIN: torch.sin,
    Code.COS: torch.cos,
    Code.ADD: torch.add,
    Code.SUB: torch.sub,
    Code.MUL: torch.mul,
    Code.DIV: torch.div,
    Code.MAX: torch.maximum,
    Code.MIN: torch.minimum,
    Code.LESS: lambda a, b: (a < b).to(a.dtype),
    Code.WHERE: lambda condition, a, b: torch.where(condition != 0, a, b),
}


def evaluate(
    program: Program, products: Tensor, squares: Tensor, values: Tensor
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Run a program, and return pre and post as [..., M, 1], and C as [..., M, M].

    `products` is [..., rows], `squares` is [..., groups], and `values` has no token axes. The
    results have the dtype of the arguments.
    """
    # Inside, tokens are the last axis, which has size 1 where a value is the same for all.
    inputs = (products.reshape(-1, program.rows).T, squares.reshape(-1, program.groups).T)
    tokens = inputs[0].shape[1]

    def apply(step: Step, args: list[Tensor]) -> Tensor:
        match step.code:
            case Code.PRODUCTS | Code.SQUARES:
                return inputs[step.code]
            case Code.VALUES:
                return values.unsqueeze(-1)
            case Code.NUMBERS:
                return values.new_tensor(step.data).reshape(*step.shape, 1)
            case Code.TAKE:
                cells = torch.cat([by_cell(argument) for argument in args])
                return cells[list(step.data)].reshape(*step.shape, tokens)
            case Code.SUM | Code.LARGEST:
                axes = [axis for axis, extent in enumerate(step.shape) if extent == 1]
                return (torch.sum if step.code is Code.SUM else torch.amax)(args[0], axes, True)
            case Code.SOFTMAX:
                return args[0].softmax(step.data[0])
            case Code.LOG_SOFTMAX:
                return args[0].log_softmax(step.data[0])
        return _ELEMENTWISE[step.code](*args)

    def by_cell(value: Tensor) -> Tensor:
        return value.unsqueeze(0).flatten(0, -2).expand(-1, tokens)

    def shaped(value: Tensor) -> Tensor:
        cells = by_cell(value)
        return cells.T.reshape(
            *products.shape[:-1], program.m, len(cells) // program.m
        ).contiguous()

    pre, post, comb = program.run(apply, _repeat)
    return (
        shaped(pre),
        None if post is None else shaped(post),
        None if comb is None else shaped(comb),
    )


def with_its_zeros(program: Program, fn: Tensor) -> Tensor:
    """Zero the entries of `fn` that a diagonal program promises to be 0."""
    if not program.diagonal:
        return fn
    own = torch.eye(program.m, device=fn.device).repeat(program.rows // program.m, 1)
    return (fn.unflatten(-1, (program.m, -1)) * own.unsqueeze(-1)).flatten(-2)


def _repeat(
    rounds: int, carried: list[Tensor], body: Callable[..., list[Tensor]]
) -> Sequence[Tensor]:
    for _ in range(rounds):
        carried = body(*carried)
    return carried
