"""Runs torch.export on a loaded model, with every axis dynamic that the model allows."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from mhc_export.errors import InputError, MhcError
from mhc_export.failures import describe, quiet
from mhc_export.options import Range
from mhc_export.progress import log, step
from mhc_export.torch_internals.module_tables import with_forward
from mhc_export.torch_internals.symbolic import ShapeEnv, no_fake_tensor_cache
from mhc_export.trace import shapes, trial_sizes
from mhc_export.trace.inputs.guessed_axes import weight_sizes
from mhc_export.trace.inputs.specs import InputSpec
from mhc_export.trace.loaded import Loaded, inference, shape_at
from mhc_export.trace.patches.branches import Branches, recording
from mhc_export.trace.patches.general_sizes import general_sizes
from mhc_export.trace.patches.source_lines import innermost_lines
from mhc_export.trace.patches.swallowed import refusing_swallowed_failures
from mhc_export.trees import Keys, numbers_in, output_names, tensors_in


@dataclass(frozen=True, kw_only=True)
class Traced(Loaded):
    """A model and its graph. `axes` and `ranges` are those that torch traced it for."""

    program: ExportedProgram  # positional tensors in, a tuple of tensors out
    output_names: tuple[str, ...]
    numbers: int = 0  # how many of the last outputs are plain numbers in PyTorch
    branches: Branches = field(default_factory=Branches)  # none for a saved program

    @property
    def shape_env(self) -> ShapeEnv | None:
        """torch's record of the symbolic sizes and their guards. None if no axis is dynamic."""
        return shapes.shape_env(self.program)


def with_program(
    loaded: Loaded, program: ExportedProgram, outputs: list[Keys], numbers: list[Keys]
) -> Traced:
    """Join a model and its graph, and narrow the axes and ranges to what the graph holds for.

    The program returns the tensors that `outputs` lead to in the model's result, and then the
    `numbers`.
    """
    axes, ranges = shapes.traced_axes(program, loaded.axes, loaded.ranges)
    given: dict[str, Any] = {field.name: getattr(loaded, field.name) for field in fields(Loaded)}
    sizes = loaded.sizes

    def sampler(asked: Mapping[str, int], seed: int) -> tuple[Tensor, ...]:
        return loaded.sampler(shapes.tied_sizes(program, loaded.axes, sizes | dict(asked)), seed)

    given |= {"axes": axes, "ranges": ranges, "sampler": sampler}
    return Traced(
        **given,
        program=program,
        output_names=output_names(outputs, loaded.input_names, numbers),
        numbers=len(numbers),
    )


def trace_loaded(loaded: Loaded) -> Traced:
    """Trace a model with as many dynamic axes as it allows, on the path that its example takes."""
    own, failure = loaded.sizes, None
    moved = trial_sizes.telling_sizes(loaded)
    with step("Tracing"):
        try:
            traced = trace_at(loaded, own | moved)
        except InputError as error:
            workable, failure = trial_sizes.workable_moves(loaded, moved), error.__cause__
            if workable == moved:
                raise
            moved = workable
            traced = trace_at(loaded, own | moved)
        # A moved size may have sent the model down another path than the example takes.
        unfit = shapes.axes_unfit_for(traced.program, loaded.axes, own) - loaded.trace_sizes.keys()
        if unfit & moved.keys():
            moved = {name: size for name, size in moved.items() if name not in unfit}
            traced = trace_at(loaded, own | moved)
    if failure:  # an axis that had to stay at 1 never had a symbol, so no line fixed it
        traced.branches.fixed_at[1] = f"At another size: {describe(failure)}"
    _warn_of_fixed_axes(loaded, shapes.frozen_axes(traced.program, loaded.axes))
    return traced


def refuse_fixed_axes(
    traced: Traced, specs: Sequence[InputSpec], ranges: Mapping[str, Range]
) -> None:
    """Raise InputError, with the line at fault, if an axis that `specs` name is fixed."""
    by_name = dict(zip(traced.input_names, traced.axes, strict=True))
    for spec in specs:
        found = by_name.get(spec.name, traced.axes[0])  # a lone one may have been renamed
        for asked, axis in zip(spec.axes, found, strict=True):
            lower, upper = ranges[axis] if isinstance(axis, str) else (axis, axis)
            if isinstance(asked, str) and lower == upper:
                cause = traced.branches.fixed_at.get(lower)
                raise InputError(
                    f"--input makes the axis {asked} of {spec.name} dynamic, but the model fixes "
                    f"it at {lower}. Change the model, or write {lower} in place of {asked}."
                    + (f"\n  {cause}" if cause else "")
                )


def _warn_of_fixed_axes(loaded: Loaded, frozen: set[str]) -> None:
    """Warn that the model fixed its batch or sequence, unless a weight explains that size.

    An axis as long as a weight's most likely holds features, and was only guessed to count tokens.
    """
    expected = weight_sizes(loaded.module)
    for name, axes, tensor in zip(loaded.input_names, loaded.axes, loaded.example, strict=True):
        for index, (axis, size) in enumerate(zip(axes, tensor.shape, strict=True)):
            if axis in frozen and axis in ("batch", "seq", "tokens") and size not in expected:
                log.warning(
                    "The model's code fixes axis %d of %s, so the export takes size %d only. "
                    "For another size, give it with --input.",
                    *(index, name, size),
                )


def trace_at(loaded: Loaded, sizes: Mapping[str, int], fixed: Collection[str] = ()) -> Traced:
    """Trace at exactly `sizes`. The `fixed` axes, and those of size 1, become constants."""
    try:
        return _export_with(general_sizes, loaded, sizes, fixed)
    except InputError as error:
        log.debug("Tracing again with torch's own rules for sizes, as the model %s", error)
        return _export_with(nullcontext, loaded, sizes, fixed)


def _export_with(
    rules: Callable[[], AbstractContextManager[Any]],
    loaded: Loaded,
    sizes: Mapping[str, int],
    fixed: Collection[str],
) -> Traced:
    """Run torch.export once, under these `rules` for sizes. Raises InputError if it fails."""
    tensors = loaded.example if sizes == loaded.sizes else loaded.sample(sizes)
    # Copies, because torch takes one tensor given twice for one input, and guards on strides.
    tensors = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
    free = {axis for axis in loaded.sizes if sizes[axis] > 1 and axis not in fixed}
    dynamic = tuple({i: Dim.AUTO for i, a in enumerate(axes) if a in free} for axes in loaded.axes)
    outputs: list[Keys] = []
    numbers: list[Keys] = []

    def forward(*inputs: Tensor) -> tuple[Tensor, ...]:
        with refusing_swallowed_failures():
            result = loaded.forward(*inputs)
        tensors, scalars = tensors_in(result), numbers_in(result)
        outputs[:], numbers[:] = tensors, scalars
        return *tensors.values(), *scalars.values()

    try:
        with (
            inference(loaded.module),
            loaded.tracing(),
            innermost_lines(),
            quiet(),
            no_fake_tensor_cache(),
            rules(),
            recording() as branches,
        ):
            program = torch.export.export(
                with_forward(loaded.module, forward),
                tensors,
                dynamic_shapes=(dynamic,),
                strict=False,
            )
    except MhcError:
        raise
    except Exception as error:
        shown = ", ".join(
            f"{name}{list(shape_at(axes, sizes))}"
            for name, axes in zip(loaded.input_names, loaded.axes, strict=True)
        )
        raise InputError(f"cannot be traced on {shown}: {describe(error)}") from error
    if not outputs:
        raise InputError("forward returns no tensor. Return tensors, alone or in tuples or dicts.")
    return replace(with_program(loaded, program, outputs, numbers), branches=branches)
