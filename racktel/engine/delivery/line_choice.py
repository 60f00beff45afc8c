"""Which of the costly lines each party's data takes. No I/O.

A party is who answers for costly data, such as a user. Each has a line of its own while there are
enough. One that slows down a shared line moves on, so that those beside it catch up.
"""

import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

COSTLY_LINES = range(1, 9)  # line 0 is the ordinary one
SIDE_LINES = range(9, 13)  # see `side_lines.py`
_LAST = COSTLY_LINES[-1]  # it is kept for those that move on
_MOST_OF_ONE_CALLER = len(COSTLY_LINES) // 2  # a caller can invent parties
_LAG_NS, _TIDY_NS = 5 * 10**9, 10**9
_FADING = 0.95  # of work, at each tidying
_MOST_KEPT = 4096  # parties or callers of a line


class LineBacklog(NamedTuple):
    items: int
    oldest_ns: int


@dataclass(slots=True)
class _Use:
    work: float = 0
    last_ns: int = 0
    is_home: bool = False  # else it has only followed earlier data of the same names
    has_moved_in: bool = False


@dataclass
class _Line:
    backlog: LineBacklog
    uses: dict[Hashable, _Use] = field(default_factory=dict)  # by party
    callers: dict[Hashable, int] = field(default_factory=dict)  # when each last came
    work: float = 0

    def tidy(self) -> None:
        since = self.backlog.oldest_ns - _TIDY_NS
        self.uses = {party: use for party, use in self.uses.items() if use.last_ns >= since}
        self.callers = {caller: at for caller, at in self.callers.items() if at >= since}
        for use in self.uses.values():
            use.work *= _FADING
        self.work = sum(use.work for use in self.uses.values())

    def note(self, party: Hashable, caller: Hashable, work: int, now: int) -> _Use:
        use = self.uses.pop(party, None) or _Use()
        use.work, use.last_ns, self.work = use.work + work, now, self.work + work
        if len(self.uses) < _MOST_KEPT:
            self.uses[party] = use
        if caller in self.callers or len(self.callers) < _MOST_KEPT:
            self.callers[caller] = now
        return use

    def is_held_up_by(self, party: Hashable, now: int) -> bool:
        is_late = len(self.uses) > 1 and now - self.backlog.oldest_ns > _LAG_NS
        return is_late and party in self.uses and 2 * self.uses[party].work > self.work


class LineChoice:
    def __init__(self) -> None:
        self._lines: dict[int, _Line] = {}  # those that have data
        self._now = self._tidy_at = 0

    def refresh(self, backlogs: Mapping[int, LineBacklog]) -> None:
        """Call before each batch, with the lines that have data."""
        self._now = time.time_ns()
        self._lines = {n: self._lines.get(n) or _Line(backlog) for n, backlog in backlogs.items()}
        if is_due := abs(self._now - self._tidy_at) > _TIDY_NS:
            self._tidy_at = self._now
        for number, line in self._lines.items():
            line.backlog = backlogs[number]
            if is_due:
                line.tidy()

    def choose(self, party: Hashable, caller: Hashable, work: int, held_in: Sequence[int]) -> int:
        """`held_in` are the lines with earlier data of these senders, which must go first."""
        lines = self._lines
        home = next((n for n in lines if party in lines[n].uses and self._use(n, party).is_home), 0)
        if home and (not held_in or home in held_in or self._use(home, party).has_moved_in):
            chosen = home
        elif held_in:
            chosen = max(held_in, key=self._length)
        else:
            chosen = home = self._free(caller) or self._shortest(caller)
        has_moved = False
        if chosen in lines and lines[chosen].is_held_up_by(party, self._now):
            if has_moved := bool(other := self._way_out(chosen, home, caller)):
                lines[chosen].work -= lines[chosen].uses.pop(party).work
                chosen = home = other
        line = lines.get(chosen) or lines.setdefault(chosen, _Line(LineBacklog(work, self._now)))
        use = line.note(party, caller, work, self._now)
        use.is_home, use.has_moved_in = chosen == home, use.has_moved_in or has_moved
        return chosen

    def _use(self, number: int, party: Hashable) -> _Use:
        return self._lines[number].uses[party]

    def _length(self, number: int) -> int:
        return self._lines[number].backlog.items if number in self._lines else 0

    def _used_by(self, caller: Hashable) -> list[int]:
        return [n for n, line in self._lines.items() if caller in line.callers and n != _LAST]

    def _free(self, caller: Hashable) -> int:
        """0 if there is none for that caller."""
        if len(self._used_by(caller)) >= _MOST_OF_ONE_CALLER:
            return 0
        return next((number for number in COSTLY_LINES[:-1] if number not in self._lines), 0)

    def _shortest(self, caller: Hashable) -> int:
        own = self._used_by(caller)
        return min(own if len(own) >= _MOST_OF_ONE_CALLER else COSTLY_LINES[:-1], key=self._length)

    def _way_out(self, number: int, home: int, caller: Hashable) -> int:
        """0 if it stays: it may be honest, and must not be put behind more than it leaves."""
        if home and home != number:
            return home
        is_last_better = number != _LAST and self._length(_LAST) <= self._length(number)
        return self._free(caller) or (_LAST if is_last_better else 0)
