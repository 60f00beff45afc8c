"""Finds a flood once the siding is full, as it may be after an outage of the receiver. No I/O.

Then all data is late and the siding cannot grow, so a flood looks like a backlog. But the times in
its data show that it is made faster than the whole siding drains.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from racktel.caching import BoundedCache

from .crowding import Party
from .provenance import Provenance
from .unsettled import Portion

_WATCH_SECONDS, _LEAST_MESSAGES = 15, 4
_STALL_SECONDS = 10  # with nothing taken, the destination is at fault
_HOLE_SECONDS = 60  # with none of its messages
_DISORDER_SECONDS = 2
_CLEARLY = 1.1
_LASTING_SECONDS = 120  # after its last drop, since the line catches up while it is dropped
_MOST_WATCHED = 1000

_Key = tuple[Party, Provenance]


@dataclass(slots=True)
class _Watch:
    began: float
    first_time: float  # of its data
    admitted_before: int  # bytes of all parties
    seen_at: float
    newest_time: float
    size: int = 0
    messages: int = 0


class Overruns:
    def __init__(self) -> None:
        self._admitted = 0  # to a full siding, as much comes as it drains
        self._answered_at = self._working_since = time.monotonic()
        self._watches: BoundedCache[_Key, _Watch] = BoundedCache(_MOST_WATCHED)
        self._found: BoundedCache[_Key, float] = BoundedCache(_MOST_WATCHED)  # until when

    def note_answer(self) -> None:
        """The pipeline has taken something."""
        if (now := time.monotonic()) > self._answered_at + _STALL_SECONDS:
            self._working_since = now
        self._answered_at = now

    def note_admitted(self, size: int) -> None:
        self._admitted += size

    def watch(self, party: Party, portions: Sequence[Portion], size: int, arrived: float) -> None:
        """Of a message that is all the party's, while the siding is full."""
        times = (arrived if one.is_live else one.time for one in portions)
        made = max((one for one in times if one is not None), default=None)
        if made is None or len({one.provenance for one in portions}) > 1:
            return
        key, now = (party, portions[0].provenance), time.monotonic()
        watch = self._watches.get(key)
        if not (watch and self._can_go_on(watch, made, now)):
            self._watches.put(key, _Watch(now, made, self._admitted, now, made))
            return
        watch.seen_at, watch.newest_time = now, max(watch.newest_time, made)
        watch.size, watch.messages = watch.size + size, watch.messages + 1
        if now >= watch.began + _WATCH_SECONDS and watch.messages >= _LEAST_MESSAGES:
            drain_rate = (self._admitted - watch.admitted_before) / (now - watch.began)
            if watch.size > _CLEARLY * drain_rate * (watch.newest_time - watch.first_time):
                self._found.put(key, now + _LASTING_SECONDS)
            self._watches.put(key, _Watch(now, made, self._admitted, now, made))

    def _can_go_on(self, watch: _Watch, made: float, now: float) -> bool:
        has_worked = self._working_since <= watch.began and now < self._answered_at + _STALL_SECONDS
        # Times that step back are of another backlog, and tell nothing of a pace.
        is_in_order = made >= watch.newest_time - _DISORDER_SECONDS
        return has_worked and is_in_order and now < watch.seen_at + _HOLE_SECONDS

    def goes_on(self, party: Party, portions: Sequence[Portion]) -> bool:
        """Call for what would be dropped, which keeps the finding up."""
        keys, now = {(party, one.provenance) for one in portions}, time.monotonic()
        if not all((self._found.get(key) or 0) > now for key in keys):
            return False
        for key in keys:
            self._found.put(key, now + _LASTING_SECONDS)
        return True
