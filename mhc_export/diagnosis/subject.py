"""A model made ready for diagnosis: its batches, and a way to run each with its sites in view."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from mhc_export.capture.rewrite import capture
from mhc_export.diagnosis import hooks
from mhc_export.diagnosis.graph_runner import GraphRunner
from mhc_export.diagnosis.readings import Runner
from mhc_export.errors import InputError
from mhc_export.model_loader import Model, load
from mhc_export.nn.modules import HyperConnection
from mhc_export.nn.static import StaticMix
from mhc_export.options import LoadOptions
from mhc_export.trace import shapes
from mhc_export.trace.inputs.specs import InputSpec
from mhc_export.trace.loaded import Loaded, named_sizes
from mhc_export.trace.state import write_to_copies
from mhc_export.trace.tracing import Traced, trace_loaded
from mhc_export.trees import flat_name, numbers_in, output_names, tensors_in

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
        self._graphs: list[tuple[Traced, Runner]] = []
        module = self.loaded.module
        self._static = hooks.holds(module, StaticMix) and not hooks.holds(module, HyperConnection)

    def batches(self, rows: int) -> Iterator[tuple[Batch, Runner]]:
        """Each batch of at most `rows` rows, with a way to run it. It can be gone through once."""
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
        """Later batches are laid out as the first was."""
        loaded, names = self.loaded, self.loaded.input_names
        found = {flat_name(path): t.detach().cpu() for path, t in tensors_in(batch).items()}
        by_name = found.keys() == set(names)
        if not by_name and (len(found) != len(names) or isinstance(batch, Mapping)):
            raise InputError(f"takes {', '.join(names)}, but a later batch holds other tensors.")
        tensors = tuple(found[name] for name in (names if by_name else found))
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

    def _runner(self, batch: Batch) -> Runner:
        """A graph is valid for some sizes only. The model is traced again for the others."""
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
            traced = trace_loaded(replace(self.loaded, example=batch))
        write_to_copies(traced.program)
        captured, self.output_names = capture(traced.program), traced.output_names
        self.near_misses = [miss.module or miss.node for miss in captured.near_misses]
        self._graphs.append((traced, GraphRunner(captured)))
        return self._graphs[-1][1]


def _suits(traced: Traced, batch: Batch) -> bool:
    pairs = list(zip(traced.example, batch, strict=True))
    if all(example.shape == tensor.shape for example, tensor in pairs):
        return True
    for axes, (example, tensor) in zip(traced.axes, pairs, strict=True):
        if not InputSpec("", example.dtype, axes).fits(tensor):
            return False
    return not shapes.axes_unfit_for(traced.program, traced.axes, named_sizes(traced.axes, batch))
