"""The result of one check on one thing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any


class HealthLevel(IntEnum):
    OK = 0
    NOTE = 1  # worth knowing, or not checked; it does not make the node unhealthy
    WARNING = 2
    CRITICAL = 3


@dataclass(frozen=True)
class CheckResult:
    check: str
    subject: str  # which pool, drive or file; empty if the check has only one
    severity: HealthLevel
    state: str  # from a small fixed set, since it becomes a label
    seen: str
    causes: tuple[str, ...] = ()
    next: str = ""  # a command
    details: Mapping[str, Any] = field(default_factory=dict)


# Checks hand over each finding as they make it, so that a deadline loses only the unfinished.
Report = Callable[[CheckResult], None]


def mapping(value: object) -> dict[str, Any]:
    """Any field of a command's JSON may be missing, null or of another type."""
    return value if isinstance(value, dict) else {}


def mappings(value: object) -> list[dict[str, Any]]:
    return [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []


def number(value: object) -> float:
    return value if isinstance(value, int | float) and abs(value) < 2**64 else 0


def text(value: object) -> str:
    return value[:1000] if isinstance(value, str) else ""


def listing(names: list[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
