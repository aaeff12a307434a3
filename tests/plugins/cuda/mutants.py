"""Faults to put into the kernels. One build holds them all, each switched on by its number."""

import re
from dataclasses import dataclass

from mhc_export.files import PLUGINS

_FOLDER = "kernels/cuda"
_WAIT = re.compile(r"hw::(Sync|Await|Arrive)\w*(<\w+>)?\(\)|exchange\.Await\(round\)")


@dataclass(frozen=True)
class Mutant:
    name: str
    file: str
    start: int  # of the expression that is replaced
    old: str
    new: str


def _replacing(name, file, context, old, new):
    text = (PLUGINS / _FOLDER / file).read_text()
    assert text.count(context) == 1, f"{file} does not hold {context!r} exactly once"
    return Mutant(name, file, text.index(context) + context.index(old), old, new)


def _dropped_waits():
    """One for every barrier and wait that the kernels hold."""
    for path in sorted((PLUGINS / _FOLDER).glob("*.cuh")):
        for index, wait in enumerate(_WAIT.finditer(path.read_text())):
            if wait.string[: wait.start()].endswith("kSumBuffers == 1) "):
                continue  # no standard schedule has it
            name = f"{path.stem} drops wait {index}, {wait[0]}"
            yield Mutant(name, path.name, wait.start(), wait[0], "void()")


_EXPRESSIONS = {
    "reads one token too many": ("projector.cuh", "run_.tokens - 1)", "1", "0"),
    "writes one vector too few": ("post.cuh", "column >= D::kH", "D::kH", "D::kH - N"),
    "sums one slice too few": (
        "collapse.cuh",
        "slice < D::kSlices",
        "D::kSlices",
        "D::kSlices - 1",
    ),
    "one round too few": ("gates.cuh", "round < end / 2", "end / 2", "end / 2 - 1"),
    "gates of one token too many": ("cluster.cuh", "token >= run_.tokens ||", "token", "token - 1"),
    "workspace one token short": ("kernel.cuh", "Max<int64_t>(tokens, 0)", "tokens", "tokens - 1"),
    "C not transposed": ("streams.cuh", "comb[i * D::kM + j]", "i * D::kM + j", "j * D::kM + i"),
    "RMS over H": ("cluster.cuh", "kM * D::kH, call_.recipe.rms_eps", "kM * D::kH", "D::kH"),
    "one eps for another": (
        "cluster.cuh",
        "call_.recipe.norm_eps",
        "call_.recipe.norm_eps",
        "call_.recipe.rms_eps",
    ),
    "Sinkhorn order": ("gates.cuh", "variant.rows_first ?", "variant.rows_first", "true"),
    "fn in bf16": ("projector.cuh", "high[0], low[0]", "low[0]", "0u"),
    "norm weight dropped": (
        "streams.cuh",
        "(*this)[i] * inverse_rms",
        "inverse_rms",
        "inverse_rms / values[i]",
    ),
}

MUTANTS = [*_dropped_waits(), *(_replacing(name, *edit) for name, edit in _EXPRESSIONS.items())]


def mutate(files):
    changed = {}
    for number, mutant in sorted(enumerate(MUTANTS, 1), key=lambda pair: -pair[1].start):
        name = f"plugins/{_FOLDER}/{mutant.file}"
        text = changed.get(name, files[name].decode())
        choice = f"(emulator::settings.fault == {number} ? {mutant.new} : {mutant.old})"
        changed[name] = text[: mutant.start] + choice + text[mutant.start + len(mutant.old) :]
    return {name: text.encode() for name, text in changed.items()}
