"""What a user can say about a model. Importing this does not import torch."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from mhc_export.errors import InputError
from mhc_export.spec import DType

# The switches of a transformers model; others take only the first. An exported file records them.
TRANSFORMERS_SWITCHES = ("kv_cache", "only_mhc", "dequantize", "last_logits")


class Target(StrEnum):
    """What a library runs on, and what a file can be made for."""

    CPU = "cpu"
    CUDA = "cuda"
    TENSORRT = "tensorrt"


class Range(NamedTuple):
    """The sizes that an axis may have, both ends included."""

    lower: int
    upper: int | None = None

    def __str__(self) -> str:
        return f"{self.lower} or more" if self.upper is None else f"{self.lower} to {self.upper}"

    def holds(self, size: int) -> bool:
        """Return whether an axis may have this size."""
        return self.lower <= size and (self.upper is None or size <= self.upper)


@dataclass(frozen=True)
class LoadOptions:
    """How to read a model and what to make of it. Each field is an option of the command line."""

    code: tuple[Path, ...] = ()  # Python files that define the model's classes
    factory: str | None = None  # "my_model.py:build": makes the module for a state dict
    input_specs: tuple[str, ...] = ()  # such as "x:float32[batch,seq,4,64]"
    sample_inputs: Path | None = None  # a file of example tensors
    dtype: DType | None = None  # convert to this; mHC parameters stay fp32
    trust_pickle: bool = False  # run whatever code the model file asks for
    kv_cache: bool = False  # take and return the attention cache
    only_mhc: bool = False  # read only the mHC weights, and leave the sublayers out
    dequantize: bool = False  # write plain weights for an FP8 or FP4 checkpoint
    last_logits: bool = False  # give the logits of the last position only

    def __post_init__(self) -> None:
        if self.dtype is not None and self.dtype not in list(DType):
            raise InputError(f"dtype {self.dtype!r} is not one of {', '.join(DType)}.")

    def transformers_flags(self) -> list[str]:
        """Return the switches that are on and need a transformers model, as they are typed."""
        on = [name for name in TRANSFORMERS_SWITCHES[1:] if getattr(self, name)]
        return [f"--{name.replace('_', '-')}" for name in on]
