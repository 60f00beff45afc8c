"""Tells a backlog from a flood with a wrong clock, by how the times in messages move. No I/O."""

import re
from collections.abc import Hashable

from racktel.caching import BoundedCache
from racktel.errors import BadData
from racktel.model import wire
from racktel.model.pieces import runs
from racktel.model.series import Kind
from racktel.model.signal import Signal

NO_TIME = 0.0  # of data that has none; None is a time that could not be read

_WATCH_SECONDS, _FORGOTTEN_SECONDS = 10, 60
_CATCHING_UP = 1.25  # seconds of data in a second
DISORDER_SECONDS = 2
_MOST_PARTIES = 1000
_SURE_STREAK = 100
_ITEM, _POINT = {wire.tag(2)}, {wire.tag(1)}
# The fields that lead from a scope to its first point or record, and those of its times.
_PATHS = {
    Signal.METRICS: ([_ITEM, {wire.tag(kind) for kind in Kind}, _POINT], [3]),
    Signal.LOGS: ([_ITEM], [1, 11]),
    Signal.TRACES: ([_ITEM], [8]),
}
_LINE = re.compile(rb"^[^#\s].*?(?: (\d{10})\d{0,9})?\r?\n", re.MULTILINE)
_TACC_RECORD = re.compile(rb"^(\d{10})[. ]", re.MULTILINE)


def time_in_scope(signal: Signal, head: bytes) -> float | None:
    """Of its first item, in seconds. `head` is the scope's first bytes."""
    path, numbers = _PATHS[signal]
    at, end = 0, 2**62
    try:
        for keys in path:
            found = next(one for one in runs(head, at, end, max_bytes=0) if one.key in keys)
            at, end = found.payload, found.end
        keys = {wire.tag(number, wire.FIXED64) for number in numbers}
        times = [head[f.payload : f.end] for f in runs(head, at, end, max_bytes=0) if f.key in keys]
    except (BadData, StopIteration):
        return None
    newest = max((int.from_bytes(one, "little") for one in times), default=0)
    return newest / 1e9 if end <= len(head) else None


def time_in_lines(head: bytes) -> float | None:
    """In any precision, the first ten digits are the seconds."""
    return float(found[1] or NO_TIME) if (found := _LINE.search(head)) else None


def time_in_tacc(head: bytes) -> float | None:
    return float(found[1]) if (found := _TACC_RECORD.search(head)) else None


class DataPaces:
    """A backlog catches up with the present. What is made now does not, whatever its clock says."""

    def __init__(self) -> None:
        # When two earlier messages of a party came, and their times: the older one first.
        self._marks: BoundedCache[Hashable, list[tuple[float, float]]] = BoundedCache(_MOST_PARTIES)
        self._streaks: BoundedCache[Hashable, int] = BoundedCache(_MOST_PARTIES)

    def has_kept_pace(self, party: Hashable) -> bool:
        """In so many messages in a row that it is no chance."""
        return (self._streaks.get(party) or 0) >= _SURE_STREAK

    def keeps_pace(self, party: Hashable, arrived: float, time: float | None) -> bool:
        """False until the party has been watched for a while."""
        keeps = self._compare(party, arrived, time)
        self._streaks.put(party, keeps * ((self._streaks.get(party) or 0) + 1))
        return keeps

    def _compare(self, party: Hashable, arrived: float, time: float | None) -> bool:
        if time is None:
            return False
        marks = self._marks.get(party)
        if not marks or not 0 <= arrived - marks[1][0] < _FORGOTTEN_SECONDS:
            marks = self._marks.put(party, [(arrived, time)] * 2)
        elif arrived - marks[1][0] >= _WATCH_SECONDS:
            marks[:] = marks[1], (arrived, time)
        passed, moved = arrived - marks[0][0], time - marks[0][1]
        return passed >= _WATCH_SECONDS and -DISORDER_SECONDS <= moved <= _CATCHING_UP * passed
