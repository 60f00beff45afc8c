"""What a job's steps and its trackable resources add to its record, in text or JSON."""

import math
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

from racktel.jobs.identity import storable
from racktel.jobs.records import Record


class StepUsage(NamedTuple):
    """What is not known is None or 0."""

    name: str = ""  # `batch`, `extern`, or a number
    tasks: int | None = None
    max_rss: int | None = None  # of its largest task
    mean_rss: int | None = None
    total_rss: int | None = None
    cpu_seconds: float | None = None
    energy_joules: float | None = None
    is_unreadable: bool = False
    start: float | None = None
    end: float | None = None

    @property
    def used_memory(self) -> int | None:
        """seff takes the sum of the tasks' peaks; older ones the largest times their number."""
        each = self.mean_rss or self.max_rss or 0
        if self.is_unreadable or (each and not (self.total_rss or self.tasks)):
            return None
        return min(max(self.total_rss or each * (self.tasks or 0), self.max_rss or 0), 2**62 - 1)


def add_steps(record: Record, steps: list[StepUsage]) -> None:
    if not steps:
        return
    record.max_rss = max(record.max_rss or 0, *(step.max_rss or 0 for step in steps)) or None
    record.tasks = max((s.tasks or 0 for s in steps if s.name != "extern"), default=0) or None
    used = [step.used_memory for step in steps]
    record.used_memory = None if None in used else max(filter(None, used), default=None)
    memory = _most_at_once(zip(steps, used, strict=True))
    tasks = _most_at_once((step, step.tasks) for step in steps if step.name.isdigit())
    record.concurrent_memory = memory if memory > (record.used_memory or math.inf) else None
    record.concurrent_tasks = tasks if tasks > (record.tasks or math.inf) else None
    if not record.cpu_seconds and not any(step.is_unreadable for step in steps):
        record.cpu_seconds = sum(step.cpu_seconds or 0 for step in steps) or None
    # Each step counts its whole nodes, so steps cannot be added up. These two last the whole job.
    whole = ("extern", "batch") if record.nodes == 1 else ("extern",)
    energies = [step.energy_joules or 0 for step in steps if step.name in whole]
    record.energy_joules = record.energy_joules or max(energies, default=0) or None


def _most_at_once(amounts: Iterable[tuple[StepUsage, int | None]]) -> int:
    """Those of steps that overlap add up. A step without times may overlap with all."""
    changes = []
    for step, amount in amounts:
        start, end = step.start or -math.inf, step.end or math.inf
        if amount:
            changes += [(start, amount), (max(end, start + 0.5), -amount)]
    return min(max(accumulate(change for _, change in sorted(changes)), default=0), 2**62 - 1)


def set_gpus(record: Record, counts: Iterable[tuple[str, int | None]]) -> None:
    """From each generic resource's name, such as `gpu:a100`. Plain `gpu` includes the types."""
    given: Mapping[str, int] = {name: count for name, count in counts if count}
    types = {name[4:]: count for name, count in sorted(given.items()) if name.startswith("gpu:")}
    record.gpus = given.get("gpu") or sum(types.values())
    record.gpu_types = storable(",".join(f"{name}={count}" for name, count in types.items()))
