"""Declares every op, once: its name, tensors and attributes.

The torch ops, the ONNX nodes and function bodies, the C++ tables and the docs follow from it.
"""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import Enum, StrEnum
from functools import cached_property
from typing import Literal, Self, TypeVar

from mhc_export.errors import InputError
from mhc_export.gates.program import MAX_ROUNDS, MAX_STREAMS, Program, ProgramError

DOMAIN = "mhc"
DOMAIN_VERSION = 1

MAX_WIDTH = 1 << 17

_Dim = TypeVar("_Dim")


class DType(StrEnum):
    """The format in which streams are stored. Arithmetic is always fp32."""

    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"

    @property
    def long_name(self) -> str:
        """The name that torch and numpy use."""
        return {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}[self.value]

    @property
    def itemsize(self) -> int:
        """The number of bytes in one element."""
        return 4 if self is DType.FP32 else 2


@dataclass(frozen=True, order=True)
class Size:
    """The sizes that are compiled into a kernel: `m` streams of width `h`, in `dtype`."""

    m: int
    h: int
    dtype: DType

    def __post_init__(self) -> None:
        if not 1 <= self.m <= MAX_STREAMS:
            raise InputError(f"M = {self.m} is outside the supported 1 to {MAX_STREAMS} streams.")
        if not 1 <= self.h <= MAX_WIDTH:
            raise InputError(f"H = {self.h} is outside the supported widths, 1 to {MAX_WIDTH}.")

    def __str__(self) -> str:
        return f"M={self.m} H={self.h} {self.dtype}"

    @property
    def namespace(self) -> str:
        """The size as a C++ identifier, which is also a node's `plugin_namespace`."""
        return f"mhc_m{self.m}_h{self.h}_{self.dtype}"

    @classmethod
    def from_namespace(cls, text: str) -> Self:
        """Parse a `namespace`. Raises InputError for any other text."""
        match = re.fullmatch(r"mhc_m([0-9]{1,9})_h([0-9]{1,9})_(fp32|bf16|fp16)", text)
        if not match:
            raise InputError(f"plugin_namespace {text!r} is not of the form mhc_m4_h4096_bf16.")
        return cls(int(match[1]), int(match[2]), DType(match[3]))


class Kind(StrEnum):
    """The stages of an op. The value is the first part of its name."""

    PRE = "Pre"
    POST = "Post"
    HEAD = "Head"
    POST_PRE = "PostPre"
    POST_HEAD = "PostHead"


@dataclass(frozen=True)
class Sinkhorn:
    """Says how logits become C: a start, then normalisations along alternating axes.

    A row normalisation divides by the sums over the last axis. The "softmax" start is
    softmax over the last axis + softmax_eps. The "log" start normalises in the log domain,
    with no eps, and exponentiates at the end.
    """

    start: Literal["softmax", "exp", "log"]
    rows_first: bool
    skipped_steps: int = 0

    def steps(self, rounds: int) -> int:
        """Return the number of normalisations in this many rounds."""
        return 2 * rounds - self.skipped_steps


class Mix(StrEnum):
    """Says how C is computed. The value is this variant's word in the op's name."""

    DEEPSEEK = ""
    EXP = "Exp"
    LOG = "Log"
    SOFT_ROWS = "SoftRows"
    SOFT_COLUMNS = "SoftColumns"
    IDENTITY = "Identity"  # there is no C


SINKHORN = {
    Mix.DEEPSEEK: Sinkhorn("softmax", rows_first=False, skipped_steps=1),
    Mix.EXP: Sinkhorn("exp", rows_first=True),
    Mix.LOG: Sinkhorn("log", rows_first=True),
    Mix.SOFT_ROWS: Sinkhorn("softmax", rows_first=True),
    Mix.SOFT_COLUMNS: Sinkhorn("softmax", rows_first=False),
}


class Gate(StrEnum):
    """Says what weighs the streams in the collapse. The value is the word in the op's name."""

    OWN = ""  # the pre gate that this op computes
    DELAYED = "Delayed"  # the input `pre`; a PRE returns its own gate for the next site
    MEAN = "Mean"  # 1 / M


class Slot(Enum):
    """A tensor of an op. Outputs that replace an input end in `_out`."""

    X = "x"
    RESIDUAL = "residual"
    POST = "post"
    COMB = "comb"
    PRE = "pre"
    FN = "fn"
    SCALE = "scale"
    BASE = "base"
    NORM_WEIGHT = "norm_weight"
    RESIDUAL_OUT = "residual_out"
    POST_OUT = "post_out"
    COMB_OUT = "comb_out"
    PRE_OUT = "pre_out"
    LAYER_INPUT = "layer_input"
    HIDDEN = "hidden"

    @property
    def is_parameter(self) -> bool:
        """Whether the tensor is a stored weight, and so has no token axes."""
        return self in (Slot.FN, Slot.SCALE, Slot.BASE, Slot.NORM_WEIGHT)

    @property
    def is_stream(self) -> bool:
        """Whether the tensor has the streams' dtype. All other tensors are fp32."""
        return self in (Slot.X, Slot.RESIDUAL, Slot.RESIDUAL_OUT, Slot.LAYER_INPUT, Slot.HIDDEN)


# Where each output of a boundary goes in the next, in a chain that leaves out the sublayers.
NEXT_INPUT = {
    Slot.LAYER_INPUT: Slot.X,
    Slot.RESIDUAL_OUT: Slot.RESIDUAL,
    Slot.POST_OUT: Slot.POST,
    Slot.COMB_OUT: Slot.COMB,
}


@dataclass(frozen=True)
class Recipe:
    """The numbers that an op reads at run time, as attributes. The defaults are DeepSeek V4's."""

    rms_eps: float = 1e-6
    pre_eps: float = 1e-6
    post_mult: float = 2.0
    post_eps: float = 0.0
    softmax_eps: float = 1e-6
    sinkhorn_eps: float = 1e-6
    sinkhorn_iters: int = 20
    transpose_comb: int = 0  # 1: C is transposed after Sinkhorn
    norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        if not 1 <= self.sinkhorn_iters <= MAX_ROUNDS:
            raise InputError(
                f"{self.sinkhorn_iters} rounds are outside the supported 1 to {MAX_ROUNDS}."
            )


ATTRIBUTE_TYPES: Mapping[str, type] = {f.name: type(f.default) for f in fields(Recipe)}


@dataclass(frozen=True)
class Op:
    """An op type: one of the five kinds, and its variant.

    A named op, one of `OPS`, has hand-written gates. A generated op has a `program` for them, and
    its `mix` only says whether there is a C.
    """

    kind: Kind
    mix: Mix = Mix.DEEPSEEK
    gate: Gate = Gate.OWN
    equal: bool = False  # all input streams are equal, and `residual` is one of them: [..., H]
    norm: bool = False  # an RMSNorm of the last output is fused
    program: Program | None = None

    def __post_init__(self) -> None:
        if self.program:
            gives = (self.program.post is not None, self.program.comb is not None)
            takes = (self.has_pre, self.has_pre and self.has_comb)
            computes = self.has_pre or (self.has_head and self.gate is Gate.OWN)
            if gives != takes or not computes or self.mix not in (Mix.DEEPSEEK, Mix.IDENTITY):
                raise ProgramError(f"does not give the gates of an {self._words}")

    @cached_property
    def _words(self) -> str:
        return f"Mhc{self.kind}{self.mix}{self.gate}{'Equal' * self.equal}{'Norm' * self.norm}"

    @cached_property
    def name(self) -> str:
        """The ONNX op type, such as MhcPostPreNorm. A generated op's ends in `_` and a digest."""
        return f"{self._words}_{self.program.digest}" if self.program else self._words

    @cached_property
    def torch_name(self) -> str:
        """The name under `torch.ops.mhc`, such as `post_pre_norm`."""
        return "_".join(re.findall("[A-Z][a-z]*|[0-9a-f]+", self.name)[1:]).lower()

    @property
    def has_post(self) -> bool:
        """Whether the op begins by mixing a sublayer's output into the streams."""
        return self.kind in (Kind.POST, Kind.POST_PRE, Kind.POST_HEAD)

    @property
    def has_pre(self) -> bool:
        """Whether the op gives a sublayer's input, and the gates for the POST after that."""
        return self.kind in (Kind.PRE, Kind.POST_PRE)

    @property
    def has_head(self) -> bool:
        """Whether the op ends with the last collapse of the streams."""
        return self.kind in (Kind.HEAD, Kind.POST_HEAD)

    @property
    def has_comb(self) -> bool:
        """Whether there is a matrix C; if not, each stream keeps to itself."""
        return self.mix is not Mix.IDENTITY

    @property
    def sinkhorn(self) -> Sinkhorn | None:
        """The form of the hand-written Sinkhorn, if the op runs one."""
        return SINKHORN.get(self.mix) if self.has_pre and not self.program else None

    @property
    def groups(self) -> int:
        """The number of row groups in `fn`, of pre | post | comb. A program's rows are one."""
        if self.program:
            return 1
        if self.has_pre:
            return 3 if self.has_comb else 2
        return int(self.has_head and self.gate is Gate.OWN)

    def group_rows(self, m: int) -> tuple[int, ...]:
        """Return the number of rows in each of the `groups`."""
        return (self.program.rows,) if self.program else (m, m, m * m)[: self.groups]

    def rows(self, m: int) -> int:
        """Return the number of rows in `fn`, which is 0 if the op computes no gates."""
        return sum(self.group_rows(m))

    @cached_property
    def inputs(self) -> tuple[Slot, ...]:
        """The tensors that the op takes, in order."""
        return _present(
            (Slot.X, self.has_post),
            (Slot.RESIDUAL, True),
            (Slot.POST, self.has_post),
            (Slot.COMB, self.has_post and self.has_comb),
            (Slot.PRE, self.gate is Gate.DELAYED),
            (Slot.FN, self.groups > 0),
            (Slot.SCALE, self.groups > 0 and not self.program),
            (Slot.BASE, self.groups > 0),
            (Slot.NORM_WEIGHT, self.norm),
        )

    @cached_property
    def outputs(self) -> tuple[Slot, ...]:
        """The tensors that the op returns, in order."""
        return _present(
            (Slot.RESIDUAL_OUT, self.has_post and not self.has_head),
            (Slot.POST_OUT, self.has_pre),
            (Slot.COMB_OUT, self.has_pre and self.has_comb),
            (Slot.PRE_OUT, self.has_pre and self.gate is Gate.DELAYED),
            (Slot.LAYER_INPUT, self.has_pre),
            (Slot.HIDDEN, self.has_head),
        )

    @cached_property
    def attributes(self) -> tuple[str, ...]:
        """The fields of `Recipe` that this op reads."""
        if self.program:
            return _present(("norm_eps", self.norm))
        start = self.sinkhorn.start if self.sinkhorn else None
        return _present(
            ("rms_eps", self.groups > 0),
            ("pre_eps", self.groups > 0),
            ("post_mult", self.has_pre),
            ("post_eps", self.has_pre),
            ("softmax_eps", start == "softmax"),
            ("sinkhorn_eps", start in ("softmax", "exp")),
            ("sinkhorn_iters", start is not None),
            ("transpose_comb", start is not None),
            ("norm_eps", self.norm),
        )

    def shape(
        self, slot: Slot, m: int, h: int, tokens: tuple[_Dim, ...] = ()
    ) -> tuple[_Dim | int, ...]:
        """Return the shape of a slot's tensor, given the leading (token) axes."""
        rows = self.rows(m)
        match slot:
            case Slot.FN:
                return (rows, m * h)
            case Slot.SCALE:
                return (self.groups,)
            case Slot.BASE:
                return (self.program.values if self.program else rows,)
            case Slot.NORM_WEIGHT:
                return (h,)
            case Slot.RESIDUAL if self.equal:
                return (*tokens, h)
            case Slot.RESIDUAL | Slot.RESIDUAL_OUT:
                return (*tokens, m, h)
            case Slot.POST | Slot.POST_OUT | Slot.PRE | Slot.PRE_OUT:
                return (*tokens, m, 1)
            case Slot.COMB | Slot.COMB_OUT:
                return (*tokens, m, m)
            case _:
                return (*tokens, h)


def _present(*candidates: tuple[_Dim, bool]) -> tuple[_Dim, ...]:
    return tuple(item for item, present in candidates if present)


def _variants(kind: Kind) -> list[Op]:
    plain = Op(kind)
    mixes, gates = [Mix.DEEPSEEK], [Gate.OWN]
    if plain.has_pre:
        mixes, gates = list(Mix), [Gate.OWN, Gate.DELAYED]
    elif plain.has_post:
        mixes.append(Mix.IDENTITY)
    if plain.has_head:
        gates = list(Gate)
    equal = [False] if plain.has_head else [False, True]
    norm = [False] if kind is Kind.POST else [False, True]
    return [Op(kind, *variant) for variant in itertools.product(mixes, gates, equal, norm)]


OPS: Mapping[str, Op] = {op.name: op for kind in Kind for op in _variants(kind)}


@dataclass(frozen=True)
class Spec:
    """An op together with the size and the recipe that one site uses it with."""

    op: Op
    size: Size
    recipe: Recipe = Recipe()

    def __post_init__(self) -> None:
        if self.op.program and self.op.program.m != self.size.m:
            raise ProgramError(f"is for {self.op.program.m} streams, not {self.size.m}")

    @property
    def attributes(self) -> dict[str, float | int]:
        """The op's attributes, each with its declared type."""
        return {
            name: ATTRIBUTE_TYPES[name](getattr(self.recipe, name)) for name in self.op.attributes
        }

    def shape(self, slot: Slot, tokens: tuple[_Dim, ...] = ()) -> tuple[_Dim | int, ...]:
        """Return the shape of a slot's tensor, given the leading (token) axes."""
        return self.op.shape(slot, self.size.m, self.size.h, tokens)

    def dtype(self, slot: Slot) -> DType:
        """Return the dtype of a slot's tensor."""
        return self.size.dtype if slot.is_stream else DType.FP32
