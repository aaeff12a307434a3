"""How a transformers model is called: its inputs, its outputs and the lengths that it takes."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mhc_export.errors import InputError
from mhc_export.hf.patches import exportable
from mhc_export.hf.translations import TRANSLATIONS
from mhc_export.torch_internals.symbolic import assume
from mhc_export.trace.inputs.examples import bind, from_example
from mhc_export.trace.inputs.samplers import is_mask
from mhc_export.trace.inputs.specs import InputSpec, example_sizes
from mhc_export.trace.loaded import Loaded, Origin, Range, shape_at

_EXAMPLE_SIZES = {"batch": 3, "seq": 19, "decoder_seq": 7}
_AXES = {
    "input_ids": ("batch", "seq"),
    "attention_mask": ("batch", "seq"),
    "decoder_input_ids": ("batch", "decoder_seq"),
}


def without_cache(
    model: Any, inputs: Any, settings: Mapping[str, Any], asked: Sequence[InputSpec] = ()
) -> Loaded:
    """Wrap `model` as one pass over whole sequences.

    `inputs` are the user's, or None for random ones. `settings` are further arguments. `asked` is
    the user's `--input`. Tokens keep their usual axes here, which `reshaped` then renames.
    """
    others = [spec for spec in asked if spec.name not in _AXES]
    if inputs is None:
        example = _EXAMPLE_SIZES | example_sizes(others)
        given = _random_inputs(model, _usual_names(model, others, asked), example, 0)
        given |= {spec.name: _random_input(spec, example) for spec in others}
    else:
        bound = bind(model, inputs)
        given = dict(zip(bound.signature.parameters, bound.args, strict=False)) | bound.kwargs
    origin: Origin = "random" if inputs is None else "user"
    specs = [
        InputSpec(name, tensor.dtype, _AXES[name])
        for name, tensor in given.items()
        if name in _AXES and isinstance(tensor, Tensor) and tensor.ndim == 2
    ]
    arguments = {**plain_settings(model), **settings, **given}
    loaded = from_example(model, arguments, origin, [*specs, *others])

    def call(*tensors: Tensor) -> Any:
        # Told that they are equal, torch keeps one symbol for the sizes of one name.
        seen: dict[int | str, int] = {}
        for axes, tensor in zip(loaded.axes, tensors, strict=True):
            for axis, size in zip(axes, tensor.shape, strict=True):
                assume(size == seen.setdefault(axis, size))
        return main_outputs(loaded.forward(*tensors))

    def sampler(sizes: Mapping[str, int], seed: int) -> tuple[Tensor, ...]:
        drawn = _random_inputs(model, [spec.name for spec in specs], sizes, seed)
        return tuple(
            drawn[name].to(other.dtype) if name in drawn else other
            for name, other in zip(loaded.input_names, loaded.sampler(sizes, seed), strict=True)
        )

    return replace(
        loaded,
        forward=call,
        sampler=sampler,
        ranges={"seq": Range(1, position_limit(model))},
        tracing=partial(exportable, model),
        translations=TRANSLATIONS,
    )


def plain_settings(model: Any) -> dict[str, Any]:
    """Return the arguments that turn off the extra outputs which the model's config turns on."""
    extras = ("use_cache", "output_router_logits")
    config = model.config.get_text_config()
    return {"return_dict": True} | {name: False for name in extras if getattr(config, name, False)}


def last_logits(model: Any) -> dict[str, Any]:
    """Return the argument with which a model computes logits for its last position only."""
    if "logits_to_keep" not in inspect.signature(model.forward).parameters:
        raise InputError(
            f"--last-logits needs a model that takes logits_to_keep, as causal language models "
            f"do. {type(model).__name__} does not: leave it out."
        )
    return {"logits_to_keep": 1}


def main_outputs(result: Any) -> Any:
    """Keep the results that are single tensors, with the logits first if there are any."""
    if not isinstance(result, Mapping):
        return result
    names = sorted(result, key=lambda name: name != "logits")
    return {name: result[name] for name in names if isinstance(result[name], Tensor)}


def random_tokens(model: Any, batch: int, length: int, generator: torch.Generator) -> Tensor:
    """Draw token ids evenly from the model's vocabulary."""
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, (batch, length), generator=generator)


def padded_mask(batch: int, length: int) -> Tensor:
    """Make a mask whose rows in turn have no padding, some on the left, and some on the right."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1::3, : length // 3] = 0
    mask[2::3, length - length // 3 :] = 0
    return mask


def _usual_names(model: Any, others: Sequence[InputSpec], asked: Sequence[InputSpec]) -> list[str]:
    """Name the token inputs that the model gets, beside the `others` that the user described."""
    taken = inspect.signature(model.forward).parameters
    if unknown := [spec.name for spec in others if spec.name not in taken]:
        raise InputError(f"takes no input {unknown[0]}. Its first is {model.main_input_name}.")
    if model.main_input_name == "input_ids":
        return [name for name in _AXES if name in taken]
    if not others:
        raise InputError(
            f"{type(model).__name__} takes {model.main_input_name}, not tokens. Give an example "
            f"with --sample-inputs, or describe it with --input '{model.main_input_name}:...'."
        )
    wanted = {"decoder_input_ids", *(spec.name for spec in asked)}
    return [name for name in _AXES if name in taken and name in wanted]


def _random_input(spec: InputSpec, sizes: Mapping[str, int]) -> Tensor:
    """Draw an input: noise for floats, ones for a mask, and zeros, always valid, for indices."""
    shape = shape_at(spec.axes, sizes)
    if spec.dtype.is_floating_point and not is_mask(spec.name):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(spec.dtype)
    return torch.full(shape, is_mask(spec.name), dtype=spec.dtype)


def _random_inputs(
    model: Any, names: list[str], sizes: Mapping[str, int], seed: int
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    drawn = {}
    for name in names:
        batch, length = (sizes[axis] for axis in _AXES[name])
        if name == "attention_mask":
            drawn[name] = padded_mask(batch, length)
        else:
            drawn[name] = random_tokens(model, batch, length, generator)
    return drawn


def position_limit(model: Any) -> int | None:
    """Return the longest sequence that the model's table of positions allows, if it has one."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    for name, module in model.named_modules():
        positional = any(word in name for word in ("position", "wpe"))
        if positional and isinstance(module, nn.Embedding):
            if module.num_embeddings == limit and module.padding_idx is not None:
                return limit - module.padding_idx - 1
            if module.num_embeddings - getattr(module, "offset", 0) == limit:
                return limit
    tables = [table for name, table in model.named_buffers() if name.endswith("embed_positions")]
    return limit if any(len(table) == limit for table in tables) else None
