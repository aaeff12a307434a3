"""Decides which models a repository gets for one file: its stages, their batching and configs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from mhc_export.errors import InputError
from mhc_export.runtimes import Backend
from mhc_export.serving import batching, kept_cache
from mhc_export.serving.pbtxt import ServerSettings, config_text, ensemble_text, on_gpu
from mhc_export.serving.stages import cut, with_derived
from mhc_export.tensorrt.profile import BATCH, EngineAxes, Span


class Member(NamedTuple):
    """A model that a backend runs: the whole file, or one stage of it."""

    model: ir.Model
    settings: ServerSettings


@dataclass(frozen=True)
class Layout:
    """The models that serve one file."""

    members: tuple[Member, ...]
    # Each config's text by its model's name. An ensemble's comes last, after its members'.
    configs: Mapping[str, str]
    batches: batching.Batching
    spans: Mapping[str, Span]  # the engines' sizes, for every axis of every member

    @property
    def has_ensemble(self) -> bool:
        """Whether clients call an ensemble over the members."""
        return len(self.configs) > len(self.members)


def engine_spans(
    whole: ir.Model, given: Mapping[str, Span], max_batch_size: int | None, keeps_cache: bool
) -> dict[str, Span]:
    """Return an engine's sizes: those `given`, and for the first axis those the server uses."""
    axis, rows = (BATCH, 1) if keeps_cache else (batching.first_axis(whole), max_batch_size)
    first = {axis: Span(1, 1, rows)} if axis and rows else {}
    spans = EngineAxes(whole).choose({**first, **given})
    return kept_cache.with_counter(spans) if keeps_cache else spans


def lay_out(
    whole: ir.Model,
    settings: ServerSettings,
    stages: int,
    max_batch_size: int | None,
    spans: Mapping[str, Span],
) -> Layout:
    """Cut `whole` into `stages`, choose its batching, and write the configs.

    `settings` has the user's other choices, and `spans` is empty but for TensorRT. With one stage
    and a kept cache, `whole` itself is changed. Raises InputError if it cannot be served so.
    """
    parts = cut(whole, stages) if stages > 1 else [whole]
    spans = with_derived(spans, parts)
    batches = _batches(whole, parts, 0 if settings.conversations else max_batch_size, spans)
    fixed = {axis: span.min for axis, span in spans.items() if span.min == span.max}
    settings = replace(settings, max_batch_size=batches.size, fixed=fixed)
    if settings.conversations:
        for part in parts:
            kept_cache.keep(part)

    # Outside an ensemble, ONNX Runtime's backend moves each output to the host, states too.
    ensemble = stages > 1 or bool(settings.conversations and settings.backend is Backend.CUDA)
    members = tuple(map(Member, parts, _of_stages(settings, stages) if ensemble else [settings]))
    configs = {own.name: config_text(part, own) for part, own in members}
    if ensemble:
        steps = {own.name: part for part, own in members}
        configs[settings.name] = ensemble_text(whole, steps, settings)
    return Layout(members, configs, batches, spans)


def _batches(
    whole: ir.Model, parts: Sequence[ir.Model], asked: int | None, spans: Mapping[str, Span]
) -> batching.Batching:
    """Choose the batching of the whole model, unless one of its `parts` cannot join requests."""
    axis = batching.first_axis(whole)
    batches = batching.choose(whole, asked, spans.get(axis or ""))
    if batches.size and any(batching.first_axis(part) != axis for part in parts):
        cause = f"a tensor that passes between its stages does not start with the axis {axis}"
        if asked:
            raise InputError(f"cannot be batched, as {cause}. Leave out --max-batch-size.")
        return batching.Batching(0, f"Batching is off, as {cause}.")
    return batches


def _of_stages(whole: ServerSettings, count: int) -> list[ServerSettings]:
    """Return the settings of each stage, which has a name and GPUs of its own."""
    gpus = whole.gpus or (tuple(range(count)) if on_gpu(whole.backend) and count > 1 else ())
    if len(gpus) % count:
        raise InputError(
            f"{count} stages cannot share {len(gpus)} GPUs evenly. Give one --gpu for each stage, "
            "or the same number for each."
        )
    return [
        replace(whole, name=f"{whole.name}_stage{index + 1}", gpus=gpus[index::count])
        for index in range(count)
    ]
