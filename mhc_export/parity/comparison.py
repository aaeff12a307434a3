"""Runs a file and its model on the same inputs, and judges one against the other."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from torch import Tensor

from mhc_export.errors import InputError
from mhc_export.onnx import storage
from mhc_export.parity.beside import FIRST_SITE, KernelsBeside, narrow_sites
from mhc_export.parity.oracle import (
    NoReference,
    Oracle,
    Outcome,
    OutputCheck,
    narrow_dtypes,
    outcome_of,
)
from mhc_export.parity.running import OpenFile, open_model
from mhc_export.parity.ties import Choice, Shown, choices_in, show_choices
from mhc_export.parity.vocabulary import cut_file
from mhc_export.runtimes import Backend, RuntimeRefusal
from mhc_export.tensors import to_numpy, to_torch
from mhc_export.trace.tracing import Traced


@dataclass(frozen=True)
class Run:
    """The comparison at one set of sizes."""

    sizes: Mapping[str, int]
    outcome: Outcome
    outputs: tuple[OutputCheck, ...] = ()
    problem: str | None = None  # why there are no outputs to compare
    cut: bool = False  # only the logits of the first words were computed

    @property
    def worst(self) -> OutputCheck | None:
        """The output that decides the outcome."""
        deciding = (output for output in self.outputs if output.outcome is self.outcome)
        return max(deciding, key=lambda output: output.error, default=None)

    def __str__(self) -> str:
        sizes = " ".join(f"{axis}={size}" for axis, size in self.sizes.items()) or "fixed sizes"
        return f"{sizes}: {self.outcome}, {self.problem or self.worst}"


class Results(NamedTuple):
    """The outputs of one run of a file, and the choices that it made on the way."""

    outputs: list[Tensor]
    choices: list[Choice]
    arrays: dict[str, np.ndarray]  # every output by name, with those that the check added


@dataclass(frozen=True)
class Comparison:
    """An open file, and the oracle that judges it."""

    file: OpenFile
    oracle: Oracle
    shown: Sequence[Shown]
    beside: KernelsBeside | None = None  # if the file's 16-bit kernels run off its main path

    def at(self, sizes: Mapping[str, int]) -> tuple[Run, list[Tensor]]:
        """Compare file and model on the inputs for `sizes`. Also return the file's outputs."""
        inputs, cut = inputs_at(self.oracle.traced, sizes), bool(self.oracle.words)
        self.oracle.latest.clear()
        try:
            try:
                got, choices, arrays = self.results(inputs)
            except InputError as error:
                self.oracle.expected(inputs, None)  # a size that the model refuses too is no fault
                cause = error.cause if isinstance(error, RuntimeRefusal) else error
                return Run(sizes, Outcome.FAILED, (), f"the file failed to run: {cause}", cut), []
            checks = self.oracle.judge(inputs, got, choices)
        except NoReference as error:
            return Run(sizes, Outcome.UNDECIDED, (), f"PyTorch fails: {error}", cut), []
        if self.beside:
            checks += islice(self.beside.faults(arrays, partial(self._run, inputs)), 1)
        return Run(sizes, outcome_of(checks), tuple(checks), None, cut), got

    def results(self, inputs: Sequence[Tensor]) -> Results:
        """Run the file."""
        arrays = self._run(inputs)
        outputs = [to_torch(arrays[name]) for name in self.oracle.traced.output_names]
        return Results(outputs, choices_in(arrays, self.shown), arrays)

    def _run(self, inputs: Sequence[Tensor], first_site: int = 0) -> dict[str, np.ndarray]:
        feeds = dict(zip(self.oracle.traced.input_names, map(to_numpy, inputs), strict=True))
        if self.beside:
            feeds[FIRST_SITE] = np.array([first_site])
        return self.file.run(feeds)


@dataclass(frozen=True)
class Pair:
    """A model, and the file that should equal it on one backend."""

    traced: Traced
    path: Path
    backend: Backend = Backend.PORTABLE
    library: Path | None = None
    tolerance: float | None = None  # the user's, in place of one from PyTorch

    @contextmanager
    def opened(
        self,
        model: ir.Model | None = None,
        words: int | None = None,
        edit: Callable[[ir.Model], None] | None = None,
    ) -> Iterator[Comparison]:
        """Open the file. `model` is the file if it has been read already, and is used up.

        With `words`, both sides compute only the first of that many logits.
        """
        model = model or storage.load(self.path)
        if words:
            cut_file(model, words)
        if edit:
            edit(model)
        shown = show_choices(model)
        # Where the model has no 16-bit values, any in the file are a difference to be measured.
        narrow, edited = bool(narrow_dtypes(self.traced)), bool(words or edit or shown)
        rounds, beside = narrow and self.backend is not Backend.PORTABLE, None
        if rounds and self.backend is Backend.CPU:  # there only the mHC nodes can round
            rounds = bool(narrow_sites(model))
            if rounds and self.tolerance is None:
                rounds, beside = False, KernelsBeside()
        with open_model(
            model,
            self.path,
            self.backend,
            self.library,
            widen=narrow,
            edited=edited,
            last_edit=beside.move_aside if beside else None,
        ) as file:
            oracle = Oracle(self.traced, rounds, self.tolerance, words)
            yield Comparison(file, oracle, shown, beside)


def inputs_at(traced: Traced, sizes: Mapping[str, int]) -> Sequence[Tensor]:
    """Return the example at its own sizes, and otherwise a draw that `sizes` seed."""
    return traced.example if sizes == traced.sizes else traced.sample(sizes, sum(sizes.values()))


def graph_agrees(traced: Traced, sizes: Mapping[str, int]) -> bool:
    """Return whether the traced graph gives the results of the model's code at `sizes`."""
    oracle, inputs = Oracle(traced), inputs_at(traced, sizes)
    try:
        return outcome_of(oracle.judge(inputs, oracle.graph.expected(inputs))) is Outcome.PASSED
    except NoReference:
        return False
