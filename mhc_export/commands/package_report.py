"""What `package` reports."""

from dataclasses import dataclass
from pathlib import Path

from mhc_export.runtimes import Backend


@dataclass(frozen=True)
class Stage:
    """One of the models that an ensemble runs in a row."""

    folder: Path
    weight_bytes: int
    gpus: tuple[int, ...]

    def __str__(self) -> str:
        where = f", on GPU {' and '.join(map(str, self.gpus))}" if self.gpus else ""
        return f"{self.folder}: {self.weight_bytes / 1e6:,.1f} MB of weights{where}"


@dataclass(frozen=True)
class PackageReport:
    """What `package` wrote, and how to serve it."""

    folder: Path  # the model's, inside the repository
    backend: Backend
    library: Path | None
    max_batch_size: int
    command: str  # starts the server
    server: str  # the releases of Triton that can serve it, such as "24.06 or later"
    notes: tuple[str, ...]  # why batching is off, what was not checked, and limits of size
    stages: tuple[Stage, ...] = ()  # none if there is no ensemble
    conversations: int = 0  # how many caches each copy of the model keeps

    def lines(self) -> list[str]:
        """Return the report as text."""
        batches = (
            f"batches of up to {self.max_batch_size}" if self.max_batch_size else "no batching"
        )
        if self.conversations:
            batches = f"keeps the caches of {self.conversations} conversations"
        return [
            *self.notes,
            *map(str, self.stages),
            f"{self.folder}: {self.backend}, {batches}. To serve it, on Triton {self.server}:",
            f"  {self.command}",
        ]
