"""One client or engine as last read. It holds copies, so it outlives the shared memory."""

from dataclasses import dataclass, field

import numpy as np

from racktel.model.template import Words

from .segments import Leaves
from .tree import Path

# The metrics of each of its segments, with the segment's path below the process's root.
Shape = list[tuple[Path, Leaves]]


@dataclass(slots=True, eq=False)
class Process:
    is_engine: bool
    number: int  # a client's pid, or an engine's index
    instance: str  # tells it from every other process being reported
    job: str | None = None
    daos_job: str | None = None
    command: str | None = None
    shape: Shape = field(default_factory=list)
    words: Words = field(default_factory=lambda: np.empty(0, np.uint64))
    not_before_ns: int = 0  # none of its counts is older than this
    retained_since: float | None = None  # on the monotonic clock; None while it runs
    ended_at: float | None = None  # Unix seconds, where known
    is_reported: bool = False  # whether its final values have gone out
    _start_ns: int = 0

    def mark(self, name: str) -> int | None:
        """The value of `started_at` or `rank`."""
        word = self.shape[0][1].marks.get(name) if self.shape else None
        return None if word is None else int(self.words[word])

    def start_ns(self, now_ns: int) -> int:
        """Fixed once known, since a start that moves reads as a restart.

        DAOS records whole seconds, too coarse to tell whether it began before the collector.
        """
        if not self._start_ns:
            recorded = (self.mark("started_at") or 0) * 10**9
            self._start_ns = min(max(recorded, self.not_before_ns), now_ns)
        return self._start_ns
