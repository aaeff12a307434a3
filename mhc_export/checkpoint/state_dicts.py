"""State dicts: one file or many, bare or inside a training checkpoint. Nothing is copied."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from mhc_export.checkpoint.formats import Format, escapes, format_of, read_json
from mhc_export.checkpoint.pickles import read_pickle
from mhc_export.checkpoint.user_code import UserCode
from mhc_export.checkpoint.wrappers import plain_names, unwrap_layers
from mhc_export.errors import InputError
from mhc_export.failures import about, first_line
from mhc_export.options import LoadOptions
from mhc_export.progress import log

__all__ = ["find_model", "read_json", "read_saved", "read_state_dict"]

StateDict = dict[str, Tensor]
Keep = Callable[[str], bool]

EXAMPLE_NAMES = ("example_inputs", "example_input", "example_input_array", "sample_inputs")
MAX_NESTING = 4

_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module", "net")
_NOT_WEIGHTS = re.compile(r"optim|sched|scaler|rng|callbacks|loops", re.IGNORECASE)
_FOLDER_PATTERNS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "*.index.json",
    "*.safetensors",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "*.bin",
)
_SHARD = re.compile(r"(.*)-([0-9]{1,6})-of-([0-9]{1,6})(\.\w+)")


def _everything(name: str) -> bool:
    return True


def read_state_dict(
    path: Path,
    options: LoadOptions = LoadOptions(),  # noqa: B008
    keep: Keep = _everything,
) -> StateDict:
    """Memory-mapped weights, by their plain names. Shards with nothing to `keep` stay closed."""
    with about(path):
        found = find_model(read_saved(path, UserCode(), options.trust_pickle, keep))
    state = found.state_dict() if isinstance(found, nn.Module) else found
    return {name: tensor for name, tensor in state.items() if keep(name)}


def read_saved(path: Path, code: UserCode, trusted: bool, keep: Keep = _everything) -> Any:
    """Whatever a file, an index of shards or a folder holds."""

    def read(file: Path) -> Any:
        with about(file):
            match format_of(file):
                case Format.SAFETENSORS:
                    return _read_safetensors(file, keep)
                case Format.PICKLE | Format.LEGACY_PICKLE:
                    return read_pickle(file, code, trusted)
            raise InputError("holds no weights. Give a .pt or .safetensors file, or an index.")

    path = _weights_in(path) if path.is_dir() else path
    if format_of(path) is Format.JSON:
        return _merged(path, indexed_shards(path, keep), read)
    if match := _SHARD.fullmatch(path.name):
        stem, first, count, suffix = match.groups()
        names = (f"{stem}-{i + 1:0{len(first)}}-of-{count}{suffix}" for i in range(int(count)))
        return _merged(path, {name: [] for name in names}, read)
    return read(path)


def _weights_in(folder: Path) -> Path:
    for pattern in _FOLDER_PATTERNS:
        files = sorted(f for f in folder.glob(pattern) if not f.name.startswith("."))
        if len({_SHARD.sub(r"\1\3\4", file.name) for file in files}) > 1:
            names = listed([file.name for file in files])
            raise InputError(f"{folder}: holds several checkpoints: {names}. Give one of them.")
        if files:
            return files[0]
    raise InputError(f"{folder}: holds no weights (.safetensors, .pt, .bin). Give their path.")


def _read_safetensors(path: Path, keep: Keep) -> StateDict:
    try:
        with safe_open(path, framework="pt") as file:
            names = plain_names(file.keys())
            return {name: file.get_tensor(name) for name, plain in names.items() if keep(plain)}
    except SafetensorError as error:
        raise InputError(
            f"is truncated or damaged ({first_line(error)}). Copy or download it again."
        ) from error


def indexed_shards(index: Path, keep: Keep) -> dict[str, list[str]]:
    """The tensors that each shard must hold."""
    places = read_json(index).get("weight_map")
    if not places or not isinstance(places, dict) or set(map(type, places.values())) != {str}:
        raise InputError(
            f"{index}: has no weight_map from tensor names to files. Give the weights' own path."
        )
    shards: dict[str, list[str]] = {}
    for name, plain in plain_names(places).items():
        if keep(plain):
            shards.setdefault(places[name], []).append(name)
    for shard in shards:
        if escapes(shard) or not shard.isprintable():
            raise InputError(
                f"{index}: names the shard {shard!r}, which is outside its folder. "
                "Put the shards beside the index, and name them without a path."
            )
    return shards


def _merged(path: Path, shards: dict[str, list[str]], read: Callable[[Path], Any]) -> StateDict:
    if missing := [shard for shard in shards if not (path.parent / shard).exists()]:
        raise InputError(
            f"{path}: {len(missing)} of {len(shards)} shards missing: {listed(missing)}. "
            "Copy or download the rest into the same folder."
        )
    state: StateDict = {}
    for shard, promised in shards.items():
        tensors = read(path.parent / shard)
        if not isinstance(tensors, Mapping):
            raise InputError(f"{path.parent / shard}: is not a state dict, as a shard must be.")
        if absent := [name for name in promised if name not in tensors]:
            raise InputError(
                f"{path.parent / shard}: lacks {listed(absent)}, which {path.name} puts there. "
                "Use the index and shards of one checkpoint."
            )
        if repeated := [name for name in promised or tensors if name in state]:
            raise InputError(f"{path}: several shards hold {listed(repeated)}. Merge them first.")
        state |= {name: tensors[name] for name in promised or tensors}
    return state


def find_model(saved: Any) -> nn.Module | StateDict:
    """The module or state dict in what was saved."""
    found = dict(_candidates(saved, ()))
    if not found:
        raise InputError(
            f"holds a {type(saved).__name__} with no model or state dict in it. "
            "Save the model with torch.save(model, path)."
        )
    usual = [path for path in found if set(path) <= set(_USUAL_KEYS)]
    modules = [path for path in usual if isinstance(found[path], nn.Module)]
    chosen = modules or usual or list(found)
    names = [".".join(path) for path in found]
    if len(chosen) > 1:
        raise InputError(f"holds several models: {listed(names)}. Save one of them alone.")
    if len(found) > 1:
        log.info("The checkpoint holds %s. Using %s.", listed(names), ".".join(chosen[0]))
    model = found[chosen[0]]
    if isinstance(model, nn.Module):
        return unwrap_layers(model)
    return {plain: model[name] for name, plain in plain_names(model).items()}


def _candidates(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, nn.Module) or _is_state_dict(value):
        yield path, value
    elif isinstance(value, Mapping | tuple | list) and len(path) < MAX_NESTING:
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            if key not in EXAMPLE_NAMES and not _NOT_WEIGHTS.search(str(key)):
                yield from _candidates(child, (*path, str(key)))


def _is_state_dict(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and len(value) > 0
        and all(
            isinstance(name, str) and (isinstance(item, Tensor) or name.endswith("_extra_state"))
            for name, item in value.items()
        )
    )


def listed(names: list[str], most: int = 4) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(name if name.isprintable() else repr(name) for name in names[:most]) + rest
