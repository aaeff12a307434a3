"""`bench`: our kernels beside their peers, on ops of a given size or on a whole model."""

import itertools
import math
import os
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from mhc_export.benchmark import BOUNDARY, OURS, QUICK_PEERS, Peer, Through, whole_file
from mhc_export.benchmark.bench_report import BenchReport, Cell
from mhc_export.benchmark.timing import interleaved
from mhc_export.codegen.libraries import library_in, plan_for
from mhc_export.errors import InputError, UnavailableError
from mhc_export.files import scratch_dir, user_path
from mhc_export.options import Target
from mhc_export.progress import step
from mhc_export.runtimes import Backend, open_runner
from mhc_export.spec import DType, Op, Size

_Item = TypeVar("_Item", bound=int | str | Op)
_TOKENS = (1, 16, 256)
_MAX_THREADS = 1024
# Stock runtimes hold several fp32 copies of the streams at once.
_COPIES_OF_STREAMS = 6


def bench(
    model: Path | str | None = None,
    *,
    m: Sequence[int] | int = (),
    h: Sequence[int] | int = (),
    dtype: Sequence[DType | str] | DType | str = (),
    op: Sequence[str | Op] | str | Op = (),
    tokens: Sequence[int] | int = (),
    peers: Sequence[Peer | str] = (),
    torch_compile: bool = False,
    through: Through | str = Through.RUNTIME,
    axes: Mapping[str, int] | None = None,
    stock: Path | str | None = None,
    backend: Backend | str = Backend.CPU,
    library: Path | str | None = None,
    threads: int | None = None,
    seconds: float = 0.2,
) -> BenchReport:
    """Time every combination of `m`, `h`, `dtype`, `op` and `tokens`, or else an ONNX `model`.

    A model is timed whole: with the kernels, without them, and beside a `stock` export if given.

    Args:
        model: An exported file. It excludes `m`, `h`, `dtype`, `op`, `peers` and `through`.
        m: The numbers of streams; 4 by default.
        h: The widths of a stream; 4096 by default.
        dtype: The streams' dtypes; fp32 by default.
        op: "boundary" (the default), "chain", "deep", the name of an op, or an `Op`.
        tokens: The numbers of tokens; 1, 16 and 256 by default.
        peers: What to time beside ours; stock, eager and copy by default.
        torch_compile: Add the peer "compile".
        through: How our kernels are called: "runtime", "torch-ops" or "mhc-backend".
        axes: Sizes for the file's other dynamic axes.
        stock: A stock export of the same model.
        backend: "cpu", "cuda" or "tensorrt".
        library: A kernel library or its folder; by default one is built or taken from the cache.
        threads: The CPU threads; by default every usable core.
        seconds: The time for each contender in each cell.

    Raises:
        InputError: An argument is out of range, or the library lacks one of the file's ops.
        UnavailableError: Our kernels cannot run here. A peer that cannot is listed in `skipped`.
    """
    backend, through = Backend(backend), Through(through)
    if through is not Through.RUNTIME and (model is not None or library is not None):
        raise InputError(f"--through {through} times ops in PyTorch, with no file or --library.")
    if backend is Backend.PORTABLE:
        raise InputError("bench times our kernels: choose the backend cpu, cuda or tensorrt.")
    threads = len(os.sched_getaffinity(0)) if threads is None else threads
    if not 1 <= threads <= _MAX_THREADS:
        raise InputError(f"--threads {threads} is outside 1 to {_MAX_THREADS}.")
    if not 0 < seconds < math.inf or any(count < 1 for count in _listed(tokens)):
        raise InputError("--seconds and -T must be above 0.")
    found = None if library is None else library_in(user_path(library), Target(backend.value))
    run = _Run(backend, through, found, threads, seconds)
    if model is not None:
        if any(map(_listed, (m, h, dtype, op, peers))) or torch_compile:
            raise InputError(
                f"{model}: is timed whole. -M, -H, --dtype, --op, --peer and --compile "
                "are for timing ops, with no file."
            )
        other = user_path(stock) if stock else None
        run.model(user_path(model), _listed(tokens), axes or {}, other)
    elif axes or stock:
        raise InputError("--axis and --stock need an ONNX file.")
    else:
        dtypes = map(DType, _listed(dtype) or [DType.FP32])
        sizes = itertools.product(_listed(m) or [4], _listed(h) or [4096], dtypes)
        chosen = [*map(Peer, peers or QUICK_PEERS), *[Peer.COMPILE] * torch_compile]
        run.ops(
            _listed(op) or [BOUNDARY],
            [Size(*size) for size in sizes],
            _listed(tokens) or _TOKENS,
            list(dict.fromkeys(chosen)),
        )
    cells = tuple(run.cells)
    return BenchReport(backend, through, _processor(), threads, _versions(), cells, run.skipped)


@dataclass
class _Run:
    """Holds the settings of one `bench`, and collects its cells."""

    backend: Backend
    through: Through
    library: Path | None
    threads: int
    seconds: float
    cells: list[Cell] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def model(
        self, path: Path, tokens: Sequence[int], axes: Mapping[str, int], stock: Path | None
    ) -> None:
        """Time a whole file at each number of tokens."""
        plan_for(path, Target(self.backend.value))  # raises if the file has no mHC
        inputs = whole_file.Inputs(path, axes)
        if not inputs.token_axis and tokens:
            raise InputError(f"{path}: has no free axis for -T to set. Leave -T out.")
        allowed = [t for t in _TOKENS if not inputs.refusal(inputs.sizes(t))]
        tokens = tokens or allowed[: None if inputs.token_axis else 1] or _TOKENS
        if refusal := next(filter(None, (inputs.refusal(inputs.sizes(t)) for t in tokens)), None):
            raise InputError(f"{refusal} Choose other sizes with -T or --axis.")
        runners = {OURS: open_runner(path, self.backend, self.library, self.threads)}
        with self._unless_unavailable(Peer.PORTABLE):
            runners[Peer.PORTABLE] = whole_file.open_portable(path, self.backend, self.threads)
        if stock:
            with self._unless_unavailable(Peer.STOCK):
                runners[Peer.STOCK] = whole_file.open_portable(stock, self.backend, self.threads)
        with step(f"Timing {path.name}", len(tokens)) as advance:
            for count in tokens:
                sizes = inputs.sizes(count)
                feeds = inputs.feeds(sizes)
                repeats = {str(name): runner.prepare(feeds) for name, runner in runners.items()}
                label = " ".join(f"{a}={n}" for a, n in sizes.items() if a != inputs.token_axis)
                timings = interleaved(repeats, self.seconds)
                self.cells.append(Cell(path.name, label, count, timings))
                advance(1)

    def ops(
        self,
        names: Sequence[str | Op],
        sizes: Sequence[Size],
        tokens: Sequence[int],
        peers: list[Peer],
    ) -> None:
        """Time each workload beside the peers, at each size and number of tokens."""
        for size in sizes:
            _check_memory(size, max(tokens))
        from mhc_export.benchmark.contenders import Contenders, torch_threads
        from mhc_export.benchmark.workload import Workload, ops_of

        for name in names:
            ops_of(name)  # refuses an unknown name before anything is timed
        for chosen, size in itertools.product(names, sizes):
            name = chosen if isinstance(chosen, str) else chosen.name
            with (
                step(f"Timing {name}, {size}", len(tokens)) as advance,
                scratch_dir() as scratch,
                torch_threads(self.threads),
            ):
                workload = Workload(chosen, size)
                contenders = Contenders(workload, self.backend, self.threads, scratch)
                in_torch, opened = self.through is not Through.RUNTIME, {}
                ours = (
                    contenders.peer(Peer(self.through))
                    if in_torch
                    else contenders.ours(self.library)
                )
                for peer in peers:
                    with self._unless_unavailable(peer):
                        opened[peer] = contenders.peer(peer)
                for count in tokens:
                    inputs = workload.inputs(count)
                    repeats = {OURS: ours(inputs)}
                    for peer, prepare in opened.items():
                        with self._unless_unavailable(peer):
                            repeats[str(peer)] = prepare(inputs)
                    timings = interleaved(repeats, self.seconds)
                    self.cells.append(Cell(name, str(size), count, timings))
                    advance(1)

    @contextmanager
    def _unless_unavailable(self, peer: Peer) -> Iterator[None]:
        try:
            yield
        except UnavailableError as error:
            self.skipped[str(peer)] = str(error)


def _listed(value: Sequence[_Item] | _Item) -> list[_Item]:
    return [value] if isinstance(value, int | str | Op) else list(value)  # type: ignore[list-item]


def _check_memory(size: Size, tokens: int) -> None:
    needed = _COPIES_OF_STREAMS * 4 * tokens * size.m * size.h
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise InputError(
            f"T = {tokens} at {size} needs about {needed >> 30} GiB, and this machine has "
            f"{present >> 30}. Choose fewer tokens."
        )


def _processor() -> str:
    named = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return named[1] if named else platform.machine()


def _versions() -> dict[str, str]:
    found = {}
    for package in ("mhc-export", "torch", "onnxruntime", "onnxruntime-gpu", "tensorrt"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
