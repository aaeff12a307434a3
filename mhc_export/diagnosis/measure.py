"""Runs one model over its batches, and collects its signals and ablations."""

from collections.abc import Sequence

from torch import Tensor

from mhc_export.diagnosis.ablation import Ablator, changes
from mhc_export.diagnosis.report import Measured
from mhc_export.diagnosis.settings import Settings
from mhc_export.diagnosis.signals import Signals, padding_mask
from mhc_export.diagnosis.subject import Subject
from mhc_export.errors import InputError, MhcError
from mhc_export.failures import describe
from mhc_export.progress import step

_ORIGINS = {
    "user": "Inputs: your samples",
    "file": "Inputs: the model file's own example",
    "random": "Inputs: RANDOM",
}


def measure(subject: Subject, settings: Settings) -> Measured:
    """Run the model on all its batches, reading every site, and then run the ablations."""
    try:
        return _measure(subject, settings)
    except InputError as error:
        if subject.split and not subject.output_names:  # not even the first batch ran
            rows = subject.loaded.sizes["batch"]
            error.args = (f"{error}\nTo run the inputs in one piece, give --batch-size {rows}.",)
        raise


def _measure(subject: Subject, settings: Settings) -> Measured:
    signals, count = Signals(), 0
    ablator: Ablator | None = None
    with step("Measuring streams"):
        for count, (batch, run) in enumerate(subject.batches(settings.batch_size), 1):
            signals.mask = padding_mask(dict(zip(subject.loaded.input_names, batch, strict=True)))
            try:
                outputs = run(batch, signals)
            except MhcError:
                raise
            except Exception as error:
                raise InputError(f"fails on batch {count}: {describe(error)}") from error
            if count == 1:
                if not signals.widths:
                    raise InputError(_nothing_found(subject.near_misses))
                wanted = list(changes(signals.results(), settings.ablations))
                if wanted:
                    judged = _judged(subject.output_names, outputs, signals.widths, settings.logits)
                    ablator = Ablator(settings, *judged)
            if ablator and count <= settings.ablation_batches:
                ablator.add(run, batch, outputs, signals.mask, wanted)

    result = Measured(signals.results(), subject.origin)
    if not (tokens := max(site.tokens for site in result.sites)):
        raise InputError("its streams are all zeros or padding on these inputs. Give real ones.")
    batches = "1 batch" if count == 1 else f"{count} batches"
    result.notes.append(f"{_ORIGINS[subject.origin]}, {tokens:,} tokens in {batches}.")
    if signals.mask_ignored:
        result.notes.append("attention_mask does not fit the streams' shape, so padding counts.")
    if subject.near_misses:
        places = ", ".join(dict.fromkeys(subject.near_misses))
        result.notes.append(f"Not captured, so not measured (see `inspect`): {places}.")
    if ablator:
        result.ablations, result.metric = tuple(ablator.results(result.sites)), ablator.metric()
        if ablator.batches < count:
            result.notes.append(
                f"Ablations ran on {ablator.batches} of the batches (--ablation-batches)."
            )
        if not ablator.logits and settings.logits is None:
            result.notes.append("The output was not taken for logits. If it is, give --logits.")
    return result


def _nothing_found(near_misses: Sequence[str]) -> str:
    hint = f" It has {len(near_misses)} near misses: run `mhc-export inspect`." * bool(near_misses)
    return f"has no mHC and no static-mixing block with two or more streams.{hint}"


def _judged(
    names: Sequence[str], outputs: Sequence[Tensor], widths: set[int], logits: bool | None
) -> tuple[int | None, bool]:
    """Return the index of the output that ablations are judged by, and whether it is logits."""
    floats = [index for index, output in enumerate(outputs) if output.is_floating_point()]
    if not floats:
        return None, False
    index = min(floats, key=lambda i: ("logits" not in names[i], outputs[i].ndim == 0))
    name, output = names[index], outputs[index]
    if logits is None:
        classes = output.ndim > 1 and output.shape[-1] not in {1, *widths}
        logits = "logits" in name or (name.startswith("output") and classes)
    return index, logits
