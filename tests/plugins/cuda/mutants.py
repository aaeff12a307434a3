"""Faults to put into the kernels. One build holds them all, each switched on by its number."""

import re
from dataclasses import dataclass
from itertools import groupby

from mhc_export.files import PLUGINS

_FOLDER = "kernels/cuda"
_WAIT = re.compile(
    r"hw::(Sync|Await|Arrive|Fence|Commit)\w*(<[\w:]+>)?\(\)"
    r"|(exchange|mailbox|shared_\.\w+)\.Await\w*\([^()]*\)"
)


@dataclass(frozen=True)
class Mutant:
    name: str
    file: str
    start: int  # of the expression that is replaced
    old: str
    new: str

    @property
    def place(self):
        return self.file, self.start, self.old


def _replacing(name, file, context, old, new):
    text = (PLUGINS / _FOLDER / file).read_text()
    assert text.count(context) == 1, f"{file} does not hold {context!r} exactly once"
    return Mutant(name, file, text.index(context) + context.index(old), old, new)


def _dropped_waits(pattern):
    """One for every barrier, wait and fence that these files hold."""
    for path in sorted((PLUGINS / _FOLDER).glob(pattern)):
        file, text = str(path.relative_to(PLUGINS / _FOLDER)), path.read_text()
        for index, wait in enumerate(_WAIT.finditer(text)):
            name = f"{path.stem} drops wait {index}, {wait[0]}"
            yield Mutant(name, file, wait.start(), wait[0], "void()")


_EXPRESSIONS = {
    "reads one token too many": ("projector.cuh", "run_.tokens - 1)", "1", "0"),
    "writes one vector too few": ("post.cuh", "column >= D::kH", "D::kH", "D::kH - N"),
    "sums one slice too few": (
        "collapse.cuh",
        "slice < D::kSlices",
        "D::kSlices",
        "D::kSlices - 1",
    ),
    "one round too few": ("gates.cuh", "for (; round < end / 2", "end / 2", "end / 2 - 1"),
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

_RING, _STAGES, _LINKS = (f"candidates/{name}.cuh" for name in ("ring", "stages", "links"))
_SINGLE, _WORKER = "candidates/single.cuh", "candidates/worker.cuh"
_CANDIDATE_EXPRESSIONS = {
    "fills one token too many": (_STAGES, "run.tokens - 1)", "1", "0"),
    "drains one token too many": (_STAGES, "index >= run.tokens", "run.tokens", "run.tokens + 1"),
    "fills a stage too soon": (_RING, "step - kLag + S::kStages", "kLag", "kLag - 1"),
    "waits for one store too few": (
        _RING,
        "hw::AwaitStoreReads<kLag>()",
        "hw::AwaitStoreReads<kLag>()",
        "hw::AwaitStoreReads<kLag + 1>()",
    ),
    "writes one token too many": (_RING, "run_.tokens && W::has", "run_.tokens", "run_.tokens + 1"),
    "norm of another tile": (_RING, "round - kLag, waiting[0]", "waiting[0]", "waiting[kLag - 1]"),
    "one eps for another": (
        _RING,
        "call_.recipe.norm_eps",
        "call_.recipe.norm_eps",
        "call_.recipe.rms_eps",
    ),
    "flags are not cleared": (_LINKS, "i < kSlots * T::kItems", "kSlots", "kSlots - 1"),
    "flags do not flip": (_LINKS, "~(round / kSlots)", "round / kSlots", "0"),
    "one flag for a quad": (_LINKS, "words[i / 4][i % 4] ^", "i % 4", "0"),
    "too few slots": (_LINKS, "inbox = shared_.inboxes[round % kSlots];", "round % kSlots", "0"),
    "Gram matrix always trusted": (_SINGLE, "quick >= kLeastShare", "kLeastShare", "-1.0f"),
    "Gram matrix half counted": (_SINGLE, "fmaf(2.0f, rest", "2.0f", "1.0f"),
    "reads one row too many": (_WORKER, "row >= rows.count", "rows.count", "rows.count + 1"),
    "workspace one team short": (
        "candidates/candidate.cuh",
        "K::WorkspaceBytes(tokens)",
        "tokens",
        "tokens - 8",
    ),
}


def _mutants(pattern, expressions):
    edits = (_replacing(name, *edit) for name, edit in expressions.items())
    return [*_dropped_waits(pattern), *edits]


# Only blocks in pairs have the exchange's second barrier.
_STANDARD = _mutants("*.cuh", _EXPRESSIONS)
_PAIRED = [m for m in _STANDARD if m.name.startswith("exchange drops wait 1")]
MUTANTS = [mutant for mutant in _STANDARD if mutant not in _PAIRED]
CANDIDATE_MUTANTS = _PAIRED + _mutants("candidates/*.cuh", _CANDIDATE_EXPRESSIONS)


def mutate(mutants, files):
    """The files that hold these mutants. Each is switched on by its number, from 1."""
    changed = {}
    # One expression may have two mutants, which then nest.
    numbered = sorted(enumerate(mutants, 1), key=lambda pair: -pair[1].start)
    for (file, start, old), group in groupby(numbered, lambda pair: pair[1].place):
        name, choice = f"plugins/{_FOLDER}/{file}", old
        for number, mutant in group:
            choice = f"(emulator::settings.fault == {number} ? {mutant.new} : {choice})"
        text = changed.get(name, files[name].decode())
        changed[name] = text[:start] + choice + text[start + len(old) :]
    return {name: text.encode() for name, text in changed.items()}
