"""Times by graph replay. A graph walks over copies of all tensors, weights and outputs too, which
together are twice the size of L2, so that each launch finds its data in DRAM."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch

from mhc_export import reference
from mhc_export.parity.cases import make_inputs
from mhc_export.spec import OPS, Size, Spec
from testkit.problems import BOUNDARY
from tools.gpu.devices import Gpu, Tensors, Work
from tools.gpu.peers import PEERS
from tools.gpu.rows import Row, SkipError

TIMED_OPS = (BOUNDARY, "MhcPost", "MhcHead")
COPY, EAGER, COMPILED = "copy", "eager", "torch.compile"
_MOST_COPIES = 2048
# Peers round more than we do. This only shows that they were asked for the same thing.
_PEER_TOLERANCE = 0.05


class _Cell:
    """One op at one size and number of tokens."""

    def __init__(self, device: Gpu, op: str, size: Size, tokens: int) -> None:
        self.device, self.spec, self.tokens = device, Spec(OPS[op], size), tokens
        self.inputs = make_inputs(self.spec, (tokens,), device=device.name)
        slots = self.spec.op.inputs + self.spec.op.outputs
        sizes = {
            s: math.prod(self.spec.shape(s, (tokens,))) * self.spec.dtype(s).itemsize for s in slots
        }
        self.floor_bytes = sum(count for slot, count in sizes.items() if slot.is_stream)
        self._bytes = sum(sizes.values())

    def time(self, contender: str, prepare: Callable[[Tensors], Work]) -> Row:
        copies = min(2 * self.device.cache_bytes // self._bytes + 1, _MOST_COPIES)
        sets = [{s: t.clone() for s, t in self.inputs.items()} for _ in range(copies)]
        works = [prepare(inputs) for inputs in sets]
        works[0]()
        # The list keeps each output until the capture ends, so none takes another's memory.
        replay = self.device.capture(lambda: [work() for work in works])
        data = {
            "op": self.spec.op.name,
            "h": self.spec.size.h,
            "tokens": self.tokens,
            "contender": contender,
            "microseconds": 1e6 * self.device.seconds(replay) / copies,
            "floor_bytes": self.floor_bytes,
        }
        return Row("", "timed", data=data)

    def copy(self, inputs: Tensors) -> Work:
        """Reads and writes as many bytes as the op must."""
        return torch.ones(self.floor_bytes // 2, dtype=torch.uint8, device=self.device.name).clone

    def eager(self, inputs: Tensors) -> Work:
        return partial(reference.run, self.spec.op, self.spec.recipe, inputs)

    def ours(self, schedule: str, inputs: Tensors) -> Work:
        return partial(self.device.launch, self.spec, inputs, schedule)

    def compiled(self) -> Callable[[Tensors], Work]:
        """One graph for these very shapes, which is the compiler's best case."""
        op, recipe = self.spec.op, self.spec.recipe

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            return list(
                reference.run(op, recipe, dict(zip(op.inputs, tensors, strict=True))).values()
            )

        torch.compiler.reset()
        function = torch.compile(run, dynamic=False, fullgraph=True, backend=self.device.compiler)
        return lambda inputs: partial(function, *inputs.values())


def _cells(device: Gpu) -> Iterator[_Cell]:
    for op in TIMED_OPS:
        for size in device.timed_sizes:
            for tokens in device.timed_tokens:
                yield _Cell(device, op, size, tokens)


def time_schedule(device: Gpu, schedule: str) -> Iterator[Row]:
    for cell in _cells(device):
        if schedule in device.schedules(cell.spec):
            yield cell.time(schedule, partial(cell.ours, schedule))


def time_copy(device: Gpu) -> Iterator[Row]:
    return (cell.time(COPY, cell.copy) for cell in _cells(device))


def time_eager(device: Gpu) -> Iterator[Row]:
    return (cell.time(EAGER, cell.eager) for cell in _cells(device))


def precompile(device: Gpu, size_index: int, tokens: int) -> Iterator[Row]:
    """Fills torch.compile's cache on disk. Many of these run at once, which timings cannot."""
    cell = _Cell(device, BOUNDARY, device.timed_sizes[size_index], tokens)
    cell.compiled()(cell.inputs)()
    yield from ()


def time_compiled(device: Gpu) -> Iterator[Row]:
    for size in device.timed_sizes:
        for tokens in device.compiled_tokens:
            cell = _Cell(device, BOUNDARY, size, tokens)
            yield cell.time(COMPILED, cell.compiled())


def time_peer(device: Gpu, name: str) -> Iterator[Row]:
    if device.name != "cuda" or not find_spec(name):
        raise SkipError("it is not installed" if device.name == "cuda" else "it needs a GPU")
    try:
        for cell in _cells(device):
            if work := PEERS[name](cell.spec, cell.inputs):
                expected = reference.run(cell.spec.op, cell.spec.recipe, cell.inputs)
                last = expected[cell.spec.op.outputs[-1]].float()
                error = float((work().float() - last).norm() / last.norm())
                if not error <= _PEER_TOLERANCE:
                    raise SkipError(f"its {cell.spec.op.name} is off by {error:.1%}")
                yield cell.time(name, partial(PEERS[name], cell.spec))  # type: ignore[arg-type]
    except (ImportError, AttributeError, TypeError) as error:
        raise SkipError(f"this version has another interface: {error}") from error
