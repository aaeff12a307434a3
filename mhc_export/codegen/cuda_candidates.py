"""The CUDA schedules that only `--tune` may choose, and its choice among them, as data.

A shape's fields become the constants of a kernel in plugins/kernels/cuda/candidates/.
"""

from dataclasses import asdict, dataclass
from enum import IntEnum

from mhc_export.spec import Spec

# By number. Engines store the numbers, so this list only grows at its end.
STANDARD_SCHEDULES = ("scalar", "split", "decode", "prefill16", "prefill8")
# The name of the library's own choice.
AUTO = "auto"


class Feed(IntEnum):
    """How a `Ring` moves the streams. The bulk copies need sm_90."""

    LANES = 0  # loaders copy 16 bytes a lane; workers store R'
    BULK_LOADS = 1  # the copy engine loads; workers store R'
    BULK_BOTH = 2  # the copy engine loads, and stores R'


@dataclass(frozen=True, kw_only=True)
class Shape:
    """One variant of a family of kernels."""

    blocks: int  # that divide H between them
    early: bool = False  # weights are read before the previous kernel has ended

    @property
    def family(self) -> str:
        """Name the kernel's family. Its members wait in the same way, and so may share a fault."""
        return type(self).__name__.lower()

    @property
    def name(self) -> str:
        """Return the schedule's name, such as lockstep-blocks16-paired-prefetch2."""
        fields = asdict(self).items()
        words = [f"{key}{'' if value is True else int(value)}" for key, value in fields if value]
        return "-".join([self.family, *(word for word in words if word != "clustered")])


@dataclass(frozen=True, kw_only=True)
class Lockstep(Shape):
    """The standard one-launch kernel, with other numbers of blocks and deeper prefetching."""

    paired: bool = False  # two blocks share a processor
    prefetch: int = 2  # tiles that are brought into L2 ahead


@dataclass(frozen=True, kw_only=True)
class Ring(Shape):
    """A kernel whose warps each have one role, and pass tiles through a ring in shared memory."""

    clustered: bool = True  # or else the blocks meet in L2, which also serves sm_80
    vectors: int = 1  # of columns for each lane; fewer means more worker warps
    held: int = 0  # fragments of `fn`, of four registers each, that a lane keeps
    tile: int = 8  # tokens
    stages: int = 3  # tiles in the ring
    lag: int = 1  # tiles by which the collapse trails the projection
    feed: Feed = Feed.LANES
    loaders: int = 1  # warps; with none, the one relay loads
    relays: int = 1  # warps; they divide `lag`
    prefetch: int = 0  # tiles beyond the ring that are brought into L2

    @property
    def family(self) -> str:
        """Name the family. Each of the two ways of exchanging sums counts as one."""
        return "ring" if self.clustered else "grid"


@dataclass(frozen=True, kw_only=True)
class Single(Shape):
    """A kernel that gives each tile a cluster of its own, for the few tokens of decoding."""

    vectors: int = 1
    held: int = 0
    gram: bool = False  # the norm comes with the first exchange
    apart: bool = False  # a second cluster makes C


@dataclass(frozen=True)
class Rule:
    """Chooses an op's schedule for calls of up to so many tokens. The first rule that fits holds.

    A shape that is `early` fits only a call whose weights are constant.
    """

    spec: Spec
    most_tokens: int | None  # None: any number
    schedule: Shape | str  # a standard schedule's name, or AUTO for the untuned choice


@dataclass(frozen=True)
class Tuning:
    """The candidates and rules that a library holds beyond the standard schedules."""

    offers: tuple[tuple[Spec, Shape], ...] = ()  # built in for a caller of the C interface to force
    rules: tuple[Rule, ...] = ()
    # The rules hold only on a GPU of this architecture, with this many processors.
    architecture: int = 0
    processors: int = 0


UNTUNED = Tuning()
