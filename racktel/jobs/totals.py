"""What a report of totals answers with. docs/reports.md says what each column counts."""

from dataclasses import dataclass, field
from typing import Any

PERIODS = ("day", "week", "month")
KEYS = ("user", "account", "queue", "cluster", "application", "finding", *PERIODS)
FIGURES = (
    "jobs",
    *("core_hours", "wasted_core_hours", "unmeasured_core_hours"),
    *("gpu_hours", "wasted_gpu_hours", "unmeasured_gpu_hours"),
    *("energy_kwh", "jobs_with_energy", "lost_core_hours"),
    *("wait_hours", "mean_wait_hours", "failed_jobs"),
)
# Rows have these too where they are whole queues or clusters whose state was recorded.
UTILISATION = ("available_core_hours", "utilisation", "available_gpu_hours", "gpu_utilisation")
PREVIOUS = "previous_"  # before a figure's name, in a comparison

Row = dict[str, Any]


@dataclass(frozen=True)
class Report:
    """Plain data, so that it passes through JSON as it is."""

    by: tuple[str, ...]
    rows: list[Row]  # the keys of `by`, then FIGURES; a figure that no job has is None
    total: Row  # each job once, however many rows it is in
    since: float | None = None
    until: float | None = None
    notes: list[str] = field(default_factory=list)  # what a reader must know, as sentences


def keys_in(text: str) -> tuple[str, ...]:
    """From `user,month`. Slurm calls a queue a partition."""
    words = text.lower().replace(",", " ").split()
    return tuple("queue" if word == "partition" else word for word in words)
