"""Finds a model's inputs from its weights, by trying candidates on fake tensors."""

import inspect
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from mhc_export.errors import InputError
from mhc_export.failures import describe
from mhc_export.progress import log, step
from mhc_export.spec import MAX_STREAMS
from mhc_export.trace.inputs.dry_run import DryRun, dry_run
from mhc_export.trace.inputs.examples import blank, from_specs
from mhc_export.trace.inputs.samplers import is_mask, is_positions
from mhc_export.trace.inputs.specs import InputSpec, as_options
from mhc_export.trace.loaded import Axes, Loaded

MAX_ATTEMPTS = 200

Candidate = tuple[InputSpec, ...]
Tail = tuple[int, ...]  # the axes after the token axes

_LEADS: tuple[Axes, ...] = (("batch", "seq"), ("tokens",))


def infer_inputs(module: nn.Module) -> Loaded:
    """Return the model with the one kind of input that it accepts.

    [batch, seq, ...] is tried before [tokens, ...]. Raises InputError, with `--input` options to
    choose from, if no kind or several kinds run.
    """
    names = _required_inputs(module)
    failures: list[tuple[Candidate, DryRun]] = []
    with step("Finding the inputs"):
        for lead in _LEADS:
            choices = [_choices(module, name, lead) for name in names]
            complete = math.prod(map(len, choices)) <= MAX_ATTEMPTS
            accepted: list[tuple[Candidate, DryRun]] = []
            for specs, run in _attempts(module, choices):
                (failures if run.error else accepted).append((specs, run))
            if accepted:
                break
    # With no weight to size it by, a width is only the guess that suggestions are made from.
    sized = any(True for _ in itertools.chain(module.parameters(), module.buffers()))
    if len(accepted) == 1 and complete and sized and not _open_to_doubt(accepted[0][0]):
        specs, run = accepted[0]
        log.info("Inferred %s", as_options(specs))
        return from_specs(module, specs, run.limits)
    if accepted:
        options = "".join(f"\n  {as_options(specs)}" for specs, _ in accepted[:4])
        raise InputError(f"its inputs are ambiguous. Add the one that you mean, such as:{options}")
    specs, run = max(failures, key=lambda failure: failure[1].steps)
    raise InputError(
        f"its inputs cannot be inferred. The guess that got furthest ended in "
        f"{describe(run.error or ValueError())}\n"
        f"Correct this guess and add it, or use --sample-inputs:\n  {as_options(specs)}"
    )


def _required_inputs(module: nn.Module) -> list[str]:
    parameters = list(inspect.signature(module.forward).parameters.values())
    if not parameters or parameters[0].kind is parameters[0].VAR_KEYWORD:
        raise InputError("its forward names no input. Add --input 'x:float32[batch,seq,4,64]'.")
    if parameters[0].kind is parameters[0].VAR_POSITIONAL:
        return [f"{parameters[0].name}.0"]
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
    return required or [parameters[0].name]


def _attempts(
    module: nn.Module, choices: Sequence[Sequence[InputSpec]]
) -> Iterator[tuple[Candidate, DryRun]]:
    """Run each combination of one choice for every input, and yield it with what happened."""
    accepted: list[Candidate] = []
    for specs in itertools.islice(itertools.product(*choices), MAX_ATTEMPTS):
        if any(all(map(_only_adds_token_axes, specs, known)) for known in accepted):
            continue
        loaded = blank(module, specs)
        run = dry_run(module, loaded.forward, loaded.example)
        # Many operators take integers. They are token ids only if they index a table.
        idle = [
            spec
            for spec, limit in zip(specs, run.limits, strict=True)
            if spec.dtype is torch.int64 and limit is None and not _is_auxiliary(spec.name)
        ]
        if not idle:
            yield specs, run
            accepted += [] if run.error else [specs]


def _only_adds_token_axes(spec: InputSpec, known: InputSpec) -> bool:
    """Return whether `spec` is `known` with more leading axes, and so no second kind of input.

    A model of [..., H] also runs on [..., M, H].
    """
    tail, known_tail = ([a for a in s.axes if isinstance(a, int)] for s in (spec, known))
    return spec.dtype == known.dtype and tail[len(tail) - len(known_tail) :] == known_tail


def _is_auxiliary(name: str) -> bool:
    return is_mask(name) or is_positions(name)


def _open_to_doubt(specs: Candidate) -> bool:
    """Return whether a mask was guessed. Only `attention_mask` has a settled dtype and shape."""
    return any(is_mask(spec.name) and spec.name != "attention_mask" for spec in specs)


def _choices(module: nn.Module, name: str, lead: Axes) -> list[InputSpec]:
    if is_mask(name) and name != "attention_mask":
        return [InputSpec(name, torch.bool, lead)]
    choices = [InputSpec(name, torch.int64, lead)]
    if not _is_auxiliary(name):
        dtype = stream_dtype(module)
        choices += [InputSpec(name, dtype, lead + tail) for tail in _tails(module)]
    return choices


def stream_dtype(module: nn.Module) -> torch.dtype:
    """Return the dtype that the model most likely computes in.

    Any 16-bit weight decides, since mHC weights and norms are often kept in fp32.
    """
    counts = Counter(p.dtype for p in module.parameters() if p.is_floating_point())
    narrow = [dtype for dtype, _ in counts.most_common() if dtype.itemsize == 2]
    return (narrow or [dtype for dtype, _ in counts.most_common()] or [torch.float32])[0]


def _tails(module: nn.Module) -> list[Tail]:
    """Return candidates for the axes after the tokens: the weights' widths, then each [M, H]."""
    shapes = dict.fromkeys(
        tuple(size for size in weight.shape if size > 1)
        for weight in itertools.chain(module.parameters(), module.buffers())
    )
    streams: dict[Tail, None] = {}
    for shape in (s for s in shapes if len(s) > 1):
        # Weights may be stacked over layers, transposed, or kept as [rows, M, H].
        pairs = [shape[-2:], shape[:-3:-1], (shape[0], math.prod(shape[1:]))]
        for (rows, width), m in itertools.product(pairs, range(1, MAX_STREAMS + 1)):
            if rows in (2 * m + m * m, 2 * m, m, m * m) and width % m == 0 and width > m:
                streams[m, width // m] = None
    widths = [size for m, h in streams for size in (h, m * h)]
    widths += [size for shape in shapes for size in reversed(shape)]
    return [*((width,) for width in dict.fromkeys(widths or [64])), *streams]
