"""A sender's requests that are on their way, and how many more may start."""

import asyncio
import math
import time
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from racktel.engine.delivery.exporter import Exporter
from racktel.engine.delivery.line_choice import SIDE_LINES
from racktel.engine.delivery.queue import Entry
from racktel.model.batch import Part


class _Flight(NamedTuple):
    entries: list[Entry]
    line: int
    began: float
    overdue_at: float


class Flights:
    def __init__(self, exporter: Exporter[Any]) -> None:
        self._consumers = exporter.consumers
        # Only an exporter that can take several calls at once gets more than it has consumers.
        self.may_overlap = max(self._consumers, exporter.default_consumers) > 1
        self._all: dict[asyncio.Task[None], _Flight] = {}

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[asyncio.Task[None]]:
        return iter(self._all)

    def add(
        self, task: asyncio.Task[None], entries: list[Entry], line: int, patience: float
    ) -> None:
        """After `patience` seconds, another request may go beside it."""
        self._all[task] = _Flight(entries, line, now := time.monotonic(), now + patience)

    def remove(self, entries: list[Entry]) -> None:
        self._all = {task: one for task, one in self._all.items() if one.entries is not entries}

    def entries(self, line: int) -> list[Entry]:
        """What may go of two lines never shares a series."""
        return [entry for one in self._all.values() if one.line == line for entry in one.entries]

    def parts(self, line: int) -> list[Part]:
        return [part for entry in self.entries(line) for part in entry.unsent_parts]

    @property
    def awaits_ordinary(self) -> bool:
        """Whether an ordinary request is out, and worth waiting for."""
        now = time.monotonic() if self.may_overlap else -math.inf
        return any(not one.line and one.overdue_at > now for one in self._all.values())

    @property
    def longest_seconds(self) -> float:
        return time.monotonic() - min(one.began for one in self._all.values()) if self._all else 0.0

    def lines_out_for(self, seconds: float, since: float) -> set[int]:
        """Those with a request that began after `since`, and is that old."""
        latest = time.monotonic() - seconds
        return {one.line for one in self._all.values() if since < one.began < latest}

    @property
    def is_all_aside(self) -> bool:
        return all(one.line in SIDE_LINES for one in self._all.values())

    def seconds_to_overdue(self, most_overdue: int) -> float:
        """Until all are, and one more may start. Infinite if that time will not come."""
        counted = self._counted()
        if not self.may_overlap or sum(not one.line for one in counted) >= most_overdue:
            return math.inf
        return max((one.overdue_at for one in counted), default=0) - time.monotonic()

    def _counted(self) -> list[_Flight]:
        """A side line's request is expected to hang, so it takes no consumer."""
        is_apart = SIDE_LINES if self.may_overlap else ()
        return [one for one in self._all.values() if one.line not in is_apart]

    def width(self, most: int, most_overdue: int) -> int:
        """How many more may start, if `most` are wanted at once."""
        if not self._all:
            return most
        return max(most - len(self._counted()), self.seconds_to_overdue(most_overdue) <= 0)

    def width_of(self, line: int, lines: Collection[int], is_troubled: bool) -> int:
        """Of a line that is not the ordinary one. That keeps a consumer, and the rest is shared."""
        own = sum(one.line == line for one in self._all.values())
        if line in SIDE_LINES:
            return 1 - own
        in_all = max(self._consumers - 1, 1)
        most = 1 if is_troubled else max(in_all // len(lines), 1)
        return min(most - own, in_all - sum(one.line > 0 for one in self._counted()))
