"""What a task reports."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Row:
    name: str
    status: Literal["passed", "failed", "skipped", "timed"]
    detail: str = ""
    data: dict[str, Any] = field(default_factory=dict)


class SkipError(Exception):
    """Why a task cannot run here."""
