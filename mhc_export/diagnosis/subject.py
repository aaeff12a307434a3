"""Prepares a model for diagnosis: its batches, and a way to run each with its sites in view."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from mhc_export.capture.rewrite import capture
from mhc_export.diagnosis import hooks
from mhc_export.diagnosis.graph_runner import GraphRunner
from mhc_export.diagnosis.readings import ObservedModel
from mhc_export.errors import InputError
from mhc_export.model_loader import Model, load
from mhc_export.nn.modules import HyperConnection
from mhc_export.nn.static import StaticMix
from mhc_export.options import LoadOptions
from mhc_export.trace import shapes
from mhc_export.trace.inputs.specs import InputSpec
from mhc_export.trace.loaded import Loaded, named_sizes
from mhc_export.trace.state import write_to_copies
from mhc_export.trace.tracing import Traced, trace_at, trace_loaded
from mhc_export.trace.valid_sizes.relations import fails_at, in_axes
from mhc_export.trees import in_order, numbers_in, output_names, tensors_in

Batch = tuple[Tensor, ...]

_RANDOM_BATCHES = 8


class Subject:
    """The model under diagnosis, with the inputs that it is to run on."""

    def __init__(
        self, model: Model, inputs: Any, batches: Iterable[Any] | None, options: LoadOptions
    ) -> None:
        self._more: Iterator[Any] = iter(() if batches is None else batches)
        self._batched = batches is not None
        if self._batched and (inputs := next(self._more, None)) is None:
            raise InputError("batches is empty.")
        self.loaded: Loaded = load(model, inputs, options)
        given = inputs is not None or options.sample_inputs is not None
        self.origin = "user" if given else self.loaded.example_origin
        self.split = False  # whether the inputs were cut into batches
        self.near_misses: Sequence[str] = ()
        self.output_names: Sequence[str] = ()  # known once a batch has run
        self._graphs: list[tuple[Traced, ObservedModel]] = []
        module = self.loaded.module
        self._static = hooks.holds(module, StaticMix) and not hooks.holds(module, HyperConnection)

    def batches(self, rows: int) -> Iterator[tuple[Batch, ObservedModel]]:
        """Yield each batch of at most `rows` rows, with a way to run it. Call this only once."""
        loaded = self.loaded
        if self._batched:
            found: Iterable[Batch] = chain([loaded.example], map(self._flat, self._more))
        elif self.origin == "random":
            drawn = (loaded.sample({}, seed) for seed in range(1, _RANDOM_BATCHES))
            found = chain([loaded.example], drawn)
        else:
            found = self._split(rows) if self.origin == "user" else [loaded.example]
        return ((batch, self._runner(batch)) for batch in found)

    def _split(self, rows: int) -> list[Batch]:
        loaded = self.loaded
        total = loaded.sizes.get("batch", 0)
        if total <= rows:
            return [loaded.example]
        self.split = True
        return [
            tuple(
                tensor.narrow(axes.index("batch"), start, min(rows, total - start))
                if "batch" in axes
                else tensor
                for axes, tensor in zip(loaded.axes, loaded.example, strict=True)
            )
            for start in range(0, total, rows)
        ]

    def _flat(self, batch: Any) -> Batch:
        """Return a later batch's tensors in the first batch's order, and check that they fit."""
        loaded, names = self.loaded, self.loaded.input_names
        tensors = in_order(batch, names, "a later batch holds")
        for name, first, tensor, axes in zip(
            names, loaded.example, tensors, loaded.axes, strict=True
        ):
            if not (wanted := InputSpec(name, first.dtype, axes)).fits(tensor):
                given = InputSpec(name, tensor.dtype, tuple(tensor.shape))
                raise InputError(f"takes {wanted}, but a later batch holds {given}.")
        return tensors

    def _forward(self, *tensors: Tensor) -> Any:
        result = self.loaded.forward(*tensors)
        self.output_names = output_names(list(tensors_in(result)), (), numbers_in(result))
        return result

    def _runner(self, batch: Batch) -> ObservedModel:
        """Return a way to run `batch`, and trace the model again if no graph suits its sizes."""
        if self._static:
            return partial(hooks.run_hooked, replace(self.loaded, forward=self._forward))
        for traced, runner in self._graphs:
            if _suits(traced, batch):
                return runner
        if isinstance(self.loaded, Traced):
            traced = self.loaded
            if not _suits(traced, batch):
                sizes = named_sizes(traced.axes, batch)
                raise InputError(f"was not exported for {sizes}. Give inputs of other sizes.")
        else:
            loaded = replace(self.loaded, example=batch)
            traced = trace_loaded(loaded)
            if _branches_off(traced, batch):
                traced = trace_at(loaded, loaded.sizes)
        write_to_copies(traced.program)
        captured, self.output_names = capture(traced.program), traced.output_names
        self.near_misses = [miss.module or miss.node for miss in captured.near_misses]
        self._graphs.append((traced, GraphRunner(captured)))
        return self._graphs[-1][1]


def _suits(traced: Traced, batch: Batch) -> bool:
    if _branches_off(traced, batch):
        return False
    pairs = list(zip(traced.example, batch, strict=True))
    if all(example.shape == tensor.shape for example, tensor in pairs):
        return True
    for axes, (example, tensor) in zip(traced.axes, pairs, strict=True):
        if not InputSpec("", example.dtype, axes).fits(tensor):
            return False
    return not shapes.axes_unfit_for(traced.program, traced.axes, named_sizes(traced.axes, batch))


def _branches_off(traced: Traced, batch: Batch) -> bool:
    """Return whether the model's code takes another path on `batch`, as on `if len(x) == 1`."""
    claims = in_axes(traced.program, traced.axes, traced.branches.claims)
    return any(fails_at(claim, named_sizes(traced.axes, batch)) for claim in claims)
