"""Reads state dicts from one file or many, bare or in a training checkpoint, and copies nothing."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from mhc_export.checkpoint.budget import check_layers
from mhc_export.checkpoint.distributed import is_distributed, read_distributed
from mhc_export.checkpoint.formats import Format, escapes, format_of, read_json
from mhc_export.checkpoint.grown import is_tripwire
from mhc_export.checkpoint.pickles import read_pickle
from mhc_export.checkpoint.unknown import Unknown, refuse_unknown
from mhc_export.checkpoint.user_code import UserCode
from mhc_export.checkpoint.wrappers import plain_names, unwrap_layers
from mhc_export.errors import InputError, MhcError
from mhc_export.failures import about, describe, first_line, listed
from mhc_export.options import LoadOptions
from mhc_export.progress import log
from mhc_export.torch_internals.module_tables import buffer_table, parameter_table

StateDict = dict[str, Tensor]
Keep = Callable[[str], bool]

EXAMPLE_NAMES = ("example_inputs", "example_input", "example_input_array", "sample_inputs")
MAX_NESTING = 4

_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module", "net")
_NOT_WEIGHTS = re.compile(r"optim|sched|scaler|rng|callbacks|loops|_extra_state$", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"(\w+_)?(steps?|epochs?|iter|iterations?|updates|loss|lr)|n_averaged")
_FOLDER_PATTERNS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "*.index.json",
    "*.safetensors",
    "zero_pp_rank_0_mp_rank_00_model_states.pt",  # DeepSpeed's, beside those of its optimiser
    "*_model_states.pt",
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
    """Map the weights whose plain names `keep` accepts. A shard with none of them stays closed."""
    with about(path):
        found = find_model(read_saved(path, UserCode(), options.trust_pickle, keep))
    state = found.state_dict() if isinstance(found, nn.Module) else found
    return {
        name: tensor
        for name, tensor in state.items()
        if keep(name) and not is_bookkeeping(name, tensor)
    }


def read_saved(path: Path, code: UserCode, trusted: bool, keep: Keep = _everything) -> Any:
    """Return whatever a file, an index of shards or a folder holds."""

    def read(file: Path) -> Any:
        with about(file):
            match format_of(file):
                case Format.SAFETENSORS:
                    return _read_safetensors(file, keep)
                case Format.PICKLE | Format.LEGACY_PICKLE:
                    return read_pickle(file, code, trusted)
            raise InputError("holds no weights. Give a .pt or .safetensors file, or an index.")

    if is_distributed(path):
        return read_distributed(path, _may_be_a_weight)
    path = _weights_in(path) if path.is_dir() else path
    if format_of(path) is Format.JSON:
        return _merged(path, indexed_shards(path, keep), read)
    if match := _SHARD.fullmatch(path.name):
        stem, first, count, suffix = match.groups()
        names = (f"{stem}-{i + 1:0{len(first)}}-of-{count}{suffix}" for i in range(int(count)))
        return _merged(path, {name: [] for name in names}, read)
    return read(path)


def _may_be_a_weight(keys: Sequence[Any]) -> bool:
    return all(key in EXAMPLE_NAMES or _may_lead_to_weights(key) for key in keys[:-1])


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
    """Return the names of the tensors to `keep`, by the shard that the index puts them in."""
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
    """Return the module or state dict among all that a checkpoint holds."""
    tables = dict(_tables(saved))
    distinct = {id(value): value for value in tables.values()}
    models = {key for key, value in distinct.items() if _is_model(value)}
    # Failing that, weights under names without a dot may stand among other things.
    models = models or {key for key, value in distinct.items() if _tensor_names(value)}
    found = {path: value for path, value in tables.items() if id(value) in models}
    if not found:
        refuse_unknown(saved)
        raise InputError(
            f"holds a {type(saved).__name__} with no model or state dict in it. "
            "Save the model with torch.save(model, path)."
        )
    usual = [path for path in found if set(path) <= set(_USUAL_KEYS)]
    modules = [path for path in usual if isinstance(found[path], nn.Module)]
    chosen = modules or usual or list(found)
    names = [".".join(path) or "weights at the top" for path in found]
    if len(chosen) > 1:
        raise InputError(f"holds several models: {listed(names)}. Save one of them alone.")
    if len(found) > 1:
        log.info(
            "The checkpoint holds %s. Using %s.", listed(names), ".".join(chosen[0]) or "those"
        )
    model = found[chosen[0]]
    if isinstance(model, Mapping):
        return _weights_of(model)
    refuse_unknown(model)
    return _whole(model)


def _tables(saved: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each module and mapping that may be the model, with the keys that lead to it."""
    level, seen = [((), saved)], set()
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        for path, value in level:
            yield path, value
            if isinstance(value, Mapping | tuple | list) and id(value) not in seen:
                seen.add(id(value))
                items = value.items() if isinstance(value, Mapping) else enumerate(value)
                below += [
                    ((*path, str(key)), child)
                    for key, child in items
                    if isinstance(child, nn.Module | Unknown | Mapping | tuple | list)
                    and _may_lead_to_weights(key)
                ]
        level = below


def _may_lead_to_weights(key: Any) -> bool:
    if not isinstance(key, str):
        return isinstance(key, int)
    return key not in EXAMPLE_NAMES and not _NOT_WEIGHTS.search(key)


def _is_model(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return isinstance(value, nn.Module) or (isinstance(value, Unknown) and value.is_layer)
    names = _tensor_names(value)
    return len(names) == len(value) > 0 or any(
        "." in name and getattr(value[name], "ndim", 0) for name in names
    )


def _tensor_names(value: Any) -> list[str]:
    return [
        name
        for name, item in (value.items() if isinstance(value, Mapping) else ())
        if isinstance(name, str) and (isinstance(item, Tensor) or name.endswith("_extra_state"))
    ]


def is_bookkeeping(name: str, value: Any) -> bool:
    """Return whether an entry is a trainer's number, such as the step, saved as a tensor."""
    return isinstance(value, Tensor) and value.numel() == 1 and bool(_BOOKKEEPING.fullmatch(name))


def _weights_of(table: Mapping[Any, Any]) -> StateDict:
    """Return the tensors of a state dict under their plain names, and leave out other entries."""
    names = _tensor_names(table)
    refuse_unknown(
        [
            item
            for name, item in table.items()
            if isinstance(name, str) and "." in name and not isinstance(item, Tensor)
        ]
    )
    state = {name: table[name] for name in names if is_bookkeeping(name, table[name])}
    weights = plain_names(name for name in names if name not in state)
    state |= {plain: table[name] for name, plain in weights.items()}
    empty = [
        name
        for name, value in state.items()
        if name.endswith("weight") and isinstance(value, Tensor) and value.shape == (0,)
    ]
    if placeholders := [name for name in empty if not is_tripwire(name, state)]:
        raise InputError(
            f"holds empty placeholders for {listed(placeholders)}, as DeepSpeed ZeRO-3 leaves "
            "them while the weights are spread over its ranks. Run the zero_to_fp32.py in the "
            "checkpoint's folder, or save with stage3_gather_16bit_weights_on_model_save."
        )
    return state


def _whole(module: nn.Module) -> nn.Module:
    """Return an unpickled module, once a first use has shown that it is not broken."""
    try:
        check_layers(module)
        module = unwrap_layers(module)
        for part in module.modules():
            tensors = (*parameter_table(part).items(), *buffer_table(part).items())
            if not all(type(k) is str and isinstance(v, Tensor | None) for k, v in tensors):
                raise TypeError("a weight is not a tensor")
        module.state_dict()
    except MhcError:
        raise
    except Exception as error:
        raise InputError(
            f"holds a broken module: {describe(error)}\n"
            "It is damaged, or was saved with other versions of its classes. Save it again."
        ) from error
    return module
