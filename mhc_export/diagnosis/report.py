"""What a diagnosis holds. None stands for a value that a site lacks, or that is not finite."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

COLLAPSED_ABOVE = 0.95
HEALTHY = (0.3, 0.7)
FP16_MAX = 65504.0


@dataclass(frozen=True)
class SiteSignals:
    """What was measured at one site: means over tokens, unless said otherwise.

    Training logs store these fields.
    """

    name: str
    kind: str  # the op, or the module's class
    streams: int
    tokens: int
    differ: bool  # whether the streams are anything but copies of each other
    finite: bool
    cosine: float | None = None  # over all pairs of streams
    pearson: float | None = None
    pair_cosines: tuple[float | None, ...] = ()  # (0, 1), (0, 2), ..., (1, 2), ...
    pair_pearsons: tuple[float | None, ...] = ()
    effective_streams: float | None = None  # 1 if all lie on one line, M if orthogonal
    pre_entropy: float | None = None  # as a share of the maximum, ln M
    post_entropy: float | None = None
    from_identity: float | None = None  # Frobenius distances of C, or of a static block's A
    from_uniform: float | None = None
    from_doubly_stochastic: float | None = None  # the worst sum's distance from 1
    peak: float | None = None  # the largest magnitude in any stream
    sinkhorn_rounds: int | None = None
    # By a smaller round count: the largest change to any entry of C.
    sinkhorn_errors: Mapping[int, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    """One checkpoint, or one record of a log."""

    label: str
    step: int | None
    sites: tuple[SiteSignals, ...]
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    collapsed: bool = field(init=False)
    first_collapsed_site: int | None = field(init=False)

    def __post_init__(self) -> None:
        first = first_collapsed(self.sites)
        object.__setattr__(self, "collapsed", first is not None)
        object.__setattr__(self, "first_collapsed_site", first)


def first_collapsed(sites: Sequence[SiteSignals]) -> int | None:
    """Return the site from which the streams stay alike to the end, or None.

    Streams often start as copies, so sites count only from where the streams first differ.
    """
    differing = [index for index, site in enumerate(sites) if site.differ]
    if not differing:
        return 0
    first = len(sites)
    while first > differing[0] and _alike(sites[first - 1]):
        first -= 1
    return first if first < len(sites) else None


def _alike(site: SiteSignals) -> bool:
    return not site.differ or (site.cosine is not None and site.cosine > COLLAPSED_ABOVE)


@dataclass(frozen=True)
class History:
    """A training log, or the checkpoints that were given."""

    source: str
    snapshots: tuple[Snapshot, ...]


@dataclass(frozen=True)
class Ablation:
    """How the output changes when the streams are averaged or dropped, or Sinkhorn is cut."""

    action: str  # "average", "keep" or "rounds"
    number: int | None  # the stream that is kept, or the round count
    site: int | None  # None: at every site
    relative_change: float | None  # ‖changed − output‖ / ‖output‖
    kl: float | None  # KL(output ‖ changed), in nats a token
    top1_agreement: float | None
    metric: float | None

    @property
    def title(self) -> str:
        """What was done, in a few words."""
        titles = {"average": "average", "keep": "keep stream {}", "rounds": "Sinkhorn rounds: {}"}
        return titles[self.action].format(self.number)


@dataclass
class Measured:
    """What running one model showed, before it is put into words."""

    sites: tuple[SiteSignals, ...]
    inputs: str
    notes: list[str] = field(default_factory=list)
    ablations: tuple[Ablation, ...] = ()
    metric: float | None = None


@dataclass(frozen=True)
class DiagnoseReport:
    """What `diagnose` found in the last checkpoint, or else in the last record of the last log."""

    collapsed: bool
    first_collapsed_site: int | None  # an index into `sites`
    first_collapsed_name: str | None
    verdict: str
    advice: tuple[str, ...]
    notes: tuple[str, ...]
    source: str
    inputs: str  # "user", "file" (the model's own example), "random" or "log"
    fp16_headroom: float | None  # fp16's largest value over the streams' peak
    sites: tuple[SiteSignals, ...]
    ablations: tuple[Ablation, ...]
    metric: float | None  # the user's metric, with nothing ablated
    histories: tuple[History, ...]
