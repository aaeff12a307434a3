"""Writes `genai_config.json`, with which onnxruntime-genai runs an exported folder as it is."""

import json
from pathlib import Path
from typing import Any

import onnx_ir as ir

from mhc_export.codegen.libraries import library_beside
from mhc_export.generation.folder import CONFIG, GENAI, SETTINGS, Contents
from mhc_export.onnx import provenance
from mhc_export.onnx.cache_inputs import PAST, PRESENT, cache_inputs, is_updated_in_place
from mhc_export.options import Target
from mhc_export.sizes.contract import read_contract

_SEARCH = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


class _Unsuited(Exception):
    """onnxruntime-genai cannot run the file. The message says why, and can follow the word "as"."""


def with_config(
    contents: Contents, model: ir.Model, path: Path, has_library: bool
) -> tuple[dict[str, bytes], str | None]:
    """Add the config for `model`, which will be at `path`. Also return why not, if it has none."""
    library = library_beside(path).name if has_library else None
    try:
        return {**contents, GENAI: _config(model, path.name, library, contents)}, None
    except _Unsuited as reason:
        return dict(contents), str(reason)


def _config(model: ir.Model, name: str, library: str | None, contents: Contents) -> bytes:
    target = provenance.target_of(model)
    if target not in (Target.CPU, Target.CUDA):
        raise _Unsuited("it needs --target cpu or --target cuda")
    cache = cache_inputs(model)
    layers, shapes = len(cache) // 2, {tuple(value.shape or ())[1:] for value in cache}
    names = {f"{PAST}{layer}.{part}" for layer in range(layers) for part in ("key", "value")}
    shape = shapes.pop()
    if shapes or names != {value.name for value in cache} or list(map(str, shape[1:2])) != ["past"]:
        raise _Unsuited("it takes only keys and values of one shape in every layer")
    logits = next(value.shape for value in model.graph.outputs if value.name == "logits")
    if logits is None or logits[1] == 1:
        raise _Unsuited("it pads on the right, and this file gives only the last position's logits")
    config, given = (_object(contents, file) for file in (CONFIG, SETTINGS))
    settings = config | _object_in(config, "text_config") | given
    ends = settings.get("eos_token_id")
    longest = read_contract(model.metadata_props).range_of("total").upper
    longest = longest or settings.get("max_position_embeddings")
    if ends in (None, []) or not isinstance(longest, int):
        raise _Unsuited("the model's settings lack eos_token_id or max_position_embeddings")

    session: dict[str, Any] = {"provider_options": [{"cuda": {}}] * (target is Target.CUDA)}
    session["enable_mem_pattern"] = False  # the mask grows, so no step could reuse a plan
    if library:
        session["custom_ops_library"] = library
    parts = ("key", "value")
    decoder = {
        "filename": name,
        "session_options": session,
        "num_hidden_layers": layers,
        "num_key_value_heads": shape[0],
        "head_size": shape[2],
        "inputs": {"input_ids": "input_ids", "attention_mask": "attention_mask"}
        | {f"past_{part}_names": f"{PAST}%d.{part}" for part in parts},
        "outputs": {"logits": "logits"}
        | {f"present_{part}_names": f"{PRESENT}%d.{part}" for part in parts},
    }
    described = {
        "type": "decoder",
        "decoder": decoder,
        "vocab_size": logits[-1],
        "context_length": longest,
        "eos_token_id": ends,
        "pad_token_id": _token_or_end(settings.get("pad_token_id"), ends),
        "bos_token_id": _token_or_end(settings.get("bos_token_id"), ends),
    }
    search = {key: given[key] for key in _SEARCH if given.get(key) is not None}
    in_place = all(map(is_updated_in_place, cache))
    search |= {"max_length": longest, "past_present_share_buffer": in_place}
    return json.dumps({"model": described, "search": search}, indent=2).encode() + b"\n"


def _object(contents: Contents, name: str) -> dict[str, Any]:
    """Parse one of the JSON files. A file that is missing, or holds no object, counts as empty."""
    try:
        return _object_in({name: json.loads(contents.get(name, b"{}"))}, name)
    except (ValueError, RecursionError) as error:
        raise _Unsuited(f"the model's {name} is not valid JSON") from error


def _object_in(parent: dict[str, Any], name: str) -> dict[str, Any]:
    return parent[name] if isinstance(parent.get(name), dict) else {}


def _token_or_end(own: int | None, ends: int | list[int]) -> int:
    """Return the model's own token if it has one, or else its first end token."""
    return own if own is not None else ends if isinstance(ends, int) else ends[0]
