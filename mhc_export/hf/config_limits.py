"""Refuses a config that would take gigabytes, before it does.

A number in a config can size Python objects, tensors that no checkpoint holds, or a run's
intermediate results. Each has its check here. Weights are bounded by the checkpoint itself.
"""

import itertools
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mhc_export.errors import InputError
from mhc_export.spec import MAX_ROUNDS

# The largest value of each count. Patterns match its name, which differs from model to model.
_LIMITS = {
    re.compile(r"^(n|num)_(\w+_)?(layers?|blocks)$|(^|_)depths?$|^(en|de)coder_layers$"): 1024,
    re.compile(r"^attention_types$|^block_repeats$|^(n|num)_(\w+_)?stages$"): 1024,
    re.compile(r"sinkhorn_iters$"): MAX_ROUNDS,
    re.compile(r"^num_labels$"): 1 << 20,
    re.compile(r"top_?k$|_budget$|_experts$|_heads$"): 1 << 16,
}
_MODULES = 1 << 18  # the most in one model; each takes about 2.5 KiB without its tensors
_BUFFER_BYTES = 1 << 30  # the most that a model may compute itself, as in tables of positions
_MISSING_ELEMENTS = 1 << 26  # the most that transformers may make up before it reports them


def check_setting(key: str, value: Any, source: Path) -> None:
    """Refuse a count of layers, experts, labels and the like that no real model has."""
    if isinstance(value, int) and value > min(_LIMITS.values()):
        for pattern, limit in _LIMITS.items():
            if value > limit and pattern.search(key):
                raise InputError(
                    f"{source}: {key} is {value}, above the limit of {limit}. Correct it."
                )


@contextmanager
def counting_modules(source: Path | str) -> Iterator[None]:
    """Stop building a model once it has too many modules, whichever numbers multiplied to that."""
    thread, count = threading.get_ident(), itertools.count(1)

    def added(*_: Any) -> None:
        if threading.get_ident() == thread and next(count) > _MODULES:
            raise InputError(
                f"{source}: describes a model of over {_MODULES:,} modules. "
                "Correct the count in it that is too large."
            )

    with nn.modules.module.register_module_module_registration_hook(added):
        yield


def check_against(empty: Any, weights: Mapping[str, Tensor]) -> None:
    """Refuse a model for which transformers would make far more than the checkpoint holds.

    It fills whatever is missing with random numbers before it says so.
    """
    kind, saved = type(empty).__name__, empty.state_dict(keep_vars=True)
    needed = sum(tensor.numel() for tensor in {id(t): t for t in saved.values()}.values())
    given = sum(tensor.numel() for tensor in weights.values())
    if needed - given > _MISSING_ELEMENTS:
        raise InputError(
            f"holds {given:,} numbers, but {kind} has {needed:,}. "
            "Use the config and the weights of one checkpoint."
        )
    computed = {name: t.nbytes for name, t in empty.named_buffers() if name not in saved}
    if sum(computed.values()) > _BUFFER_BYTES:
        raise InputError(
            f"its config gives {kind} {sum(computed.values()) >> 20:,} MiB of buffers, such as "
            f"{max(computed, key=computed.__getitem__)}, above the limit of "
            f"{_BUFFER_BYTES >> 20:,} MiB. Correct the size in it that is too large."
        )
