"""Finds a flood once the siding is full, as it may be after an outage of the receiver. No I/O.

Then all data is late and the siding cannot grow, so a flood looks like a backlog. But the times in
its data show that it is made faster than the whole siding drains.
"""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from racktel.caching import BoundedCache

from .crowding import Party
from .data_times import DISORDER_SECONDS
from .provenance import Provenance
from .siding_line import SidingLine
from .unsettled import Portion

_WATCH_SECONDS, _LEAST_MESSAGES = 15, 4
_STALL_SECONDS = 10  # with nothing taken, the destination is at fault
_HOLE_SECONDS = 60  # with none of its messages
_LAGGING_PACE = 0.6  # seconds of data in a second
_CLEARLY, _DRAIN_MARKS = 1.1, 15
_LASTING_SECONDS = 120  # after its last drop, since the line catches up while it is dropped
_MOST_WATCHED = 1000

_Key = tuple[Party, Provenance]


@dataclass(slots=True)
class _Watch:
    began: float
    first_time: float  # of its data
    seen_at: float
    newest_time: float
    brought: int  # bytes, at least, since it began to overrun
    size: int = 0
    messages: int = 0


class Overruns:
    def __init__(self, lines: Mapping[int, SidingLine], backlog_bytes: int) -> None:
        self._lines, self._backlog_bytes = lines, backlog_bytes
        self._answered_at = self._working_since = time.monotonic()
        self._drained = deque[tuple[float, int]]()  # when, and how many bytes by then
        self._watches: BoundedCache[_Key, _Watch] = BoundedCache(_MOST_WATCHED)
        # Until when, and how many bytes it made in a second.
        self._found: BoundedCache[_Key, tuple[float, float]] = BoundedCache(_MOST_WATCHED)

    def note_answer(self) -> None:
        """The pipeline has taken something."""
        if (now := time.monotonic()) > self._answered_at + _STALL_SECONDS:
            self._working_since = now
        self._answered_at, drained = now, self._drained
        if not drained or now >= drained[-1][0] + _WATCH_SECONDS / _DRAIN_MARKS:
            drained.append((now, sum(line.head.offset for line in self._lines.values())))
            while now > drained[1 % len(drained)][0] + _WATCH_SECONDS:
                drained.popleft()

    def _outruns(self, rate: float) -> bool:
        """Whether so many bytes a second are more than the siding has drained of late."""
        if len(self._drained) < 2:
            return False
        (since, before), (until, after) = self._drained[0], self._drained[-1]
        return rate * (until - since) > _CLEARLY * (after - before)

    def watch(self, party: Party, portions: Sequence[Portion], size: int) -> None:
        """Of a message that is all the party's, while the siding is full."""
        made = max((one.time for one in portions if one.time is not None), default=None)
        if made is None or len({one.provenance for one in portions}) > 1:
            return
        key, now = (party, portions[0].provenance), time.monotonic()
        watch = self._watches.get(key)
        label = key[1].label
        held = sum(line.accounts.brought[label] for line in self._lines.values())
        if not (watch and self._can_go_on(watch, made, now)):
            self._watches.put(key, _Watch(now, made, now, made, held))
            return
        watch.seen_at, watch.newest_time = now, max(watch.newest_time, made)
        watch.size, watch.messages = watch.size + size, watch.messages + 1
        if now >= watch.began + _WATCH_SECONDS and watch.messages >= _LEAST_MESSAGES:
            moved = max(watch.newest_time - watch.first_time, 1e-3)
            # While the line about keeps up with the present, all may yet be through without a loss.
            is_behind = moved < _LAGGING_PACE * (now - watch.began)
            is_too_fast = is_behind and self._outruns(watch.size / moved)
            brought = max(held, watch.brought + watch.size) if is_too_fast else 0
            if brought > self._backlog_bytes:  # less may be a burst that is over
                self._found.put(key, (now + _LASTING_SECONDS, watch.size / moved))
            self._watches.put(key, _Watch(now, made, now, made, brought or held))

    def _can_go_on(self, watch: _Watch, made: float, now: float) -> bool:
        has_worked = self._working_since <= watch.began and now < self._answered_at + _STALL_SECONDS
        # Times that step back are of another backlog, and tell nothing of a pace.
        is_in_order = made >= watch.newest_time - DISORDER_SECONDS
        return has_worked and is_in_order and now < watch.seen_at + _HOLE_SECONDS

    def goes_on(self, party: Party, portions: Sequence[Portion]) -> bool:
        """Call for what would be dropped, which keeps the finding up."""
        keys, now = {(party, one.provenance) for one in portions}, time.monotonic()
        for key in keys:
            until, rate = self._found.get(key) or (0, 0)
            if until < now or not self._outruns(rate):  # a slow destination may have recovered
                return False
            self._found.put(key, (now + _LASTING_SECONDS, rate))
        return True
