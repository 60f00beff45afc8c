"""Holds the running totals of deltas, and decides whose are forgotten when there are too many.

A total that is forgotten starts again from zero, which queries read as a counter's reset.
"""

import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from racktel.caching import LASTING_SECONDS, has_passed
from racktel.component.accounts import account_of
from racktel.component.budget import BUDGET
from racktel.component.contenders import Circle, Contenders, NameSource
from racktel.component.known_names import FirstHeard
from racktel.formats.prometheus.deltas import SeenDeltas

_CAPACITY = 192 * 2**20
_SILENT_SECONDS = 600
_ENDED_SECONDS = 2 * 86400  # a daily job's deltas must still add up
_BYTES_PER_ENTRY, _BYTES_PER_PRINT = 2000, 16
_STEPS = 32  # of tidying, for each total that is used


class Total(NamedTuple):
    state: Any = None
    size: int = 0  # of `state`
    seen: SeenDeltas | None = None

    @property
    def weight(self) -> int:
        prints = len(self.seen.prints) if self.seen else 0
        return _BYTES_PER_ENTRY + self.size + _BYTES_PER_PRINT * prints


@dataclass(slots=True)
class _Entry:
    origin: NameSource
    crowd: Contenders[Hashable]
    first_heard: float
    last_heard: float
    total: Total = Total()


class KeptTotals:
    def __init__(self) -> None:
        self.forgotten = 0
        self.why_forgotten = ""  # the last; the owner clears it once it is reported
        # Both longest silent first.
        self._active: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._resting: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._young: Contenders[Hashable] = Contenders()
        self._lasting: Contenders[Hashable] = Contenders()
        # By host, as most of their jobs have ended.
        self._silent: Contenders[Hashable] = Contenders(lambda author: account_of((author[0], "")))
        self._first_heard = FirstHeard()  # outlives a total, so that a name that returns can last

    def use(self, key: Hashable, origin: NameSource) -> Total:
        self.tidy()
        return self._heard(key, origin).total

    def put(self, key: Hashable, origin: NameSource, total: Total) -> None:
        entry = self._active.get(key) or self._heard(key, origin)
        entry.crowd.grow(key, total.weight - entry.total.weight)
        entry.total = total

    def _heard(self, key: Hashable, origin: NameSource) -> _Entry:
        now = time.monotonic()
        entry = self._active.pop(key, None) or self._resting.pop(key, None)
        if entry is None:
            entry = _Entry(origin, self._young, self._first_heard.note(hash(key), now), now)
            self._join(key, entry)
        self._active[key], entry.last_heard = entry, now
        if entry.crowd is not self._lasting and now - entry.first_heard >= LASTING_SECONDS:
            entry.crowd.remove(key)
            entry.crowd = self._lasting
            self._join(key, entry)
        entry.crowd.hear(key)
        return entry

    @staticmethod
    def _join(key: Hashable, entry: _Entry) -> None:
        entry.crowd.add(key, "", entry.origin)
        entry.crowd.grow(key, entry.total.weight)

    def tidy(self) -> None:
        now = time.monotonic()
        for _ in range(_STEPS):
            if (key := _silent_since(self._active, now - _SILENT_SECONDS)) is not None:
                entry = self._resting[key] = self._active.pop(key)
                entry.crowd.remove(key)
                entry.crowd, entry.total = self._silent, entry.total._replace(seen=None)
                self._join(key, entry)
            elif (key := _silent_since(self._resting, now - _ENDED_SECONDS)) is not None:
                self._forget(key)
            elif not self._make_room(now):
                return

    def _make_room(self, now: float) -> bool:
        """Returns whether one has made way."""
        young, lasting, silent = self._young, self._lasting, self._silent
        share = BUDGET.room_for_passing_names
        if young.size + lasting.size + silent.size > _CAPACITY:
            is_flood = young.size > _CAPACITY // 4
            return self._push_out(young if is_flood else silent if silent.size else lasting)
        if BUDGET.is_half_full and self._push_out(young, share // 2, overdue_at=now):
            return True
        return BUDGET.is_nearly_full and (
            self._push_out(silent) if silent.size > share // 2 else self._push_out(lasting, share)
        )

    def _push_out(
        self, crowd: Contenders[Hashable], spared: int = 0, overdue_at: float = 0
    ) -> bool:
        """From its largest account, if that has more than is `spared`."""

        def may_go(key: Hashable) -> bool:
            entry = self._active[key] if overdue_at else None
            return not entry or has_passed(entry.first_heard, entry.last_heard, overdue_at)

        circle = crowd.largest() if crowd.size > spared else None
        if not circle or crowd.size_of(circle[:2]) <= spared:
            return False
        if (key := crowd.choose(circle, may_go)) is None:
            return False
        self._note_loss(crowd, circle)
        self._forget(key)
        return True

    def _note_loss(self, crowd: Contenders[Hashable], circle: Circle) -> None:
        self.forgotten += 1
        which = {self._young: "new ", self._silent: "silent "}.get(crowd, "")
        self.why_forgotten = circle.blame(f"{crowd.number_of(circle[:2]):,} {which}totals")

    def _forget(self, key: Hashable) -> None:
        (self._active.pop(key, None) or self._resting.pop(key)).crowd.remove(key)


def _silent_since(entries: OrderedDict[Hashable, _Entry], moment: float) -> Hashable | None:
    key = next(iter(entries), None)
    return key if entries and entries[key].last_heard < moment else None
