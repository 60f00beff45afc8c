"""Finds the samples for which a store refuses a remote-write request, and delivers the rest."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import TypeAlias, TypeVar

from racktel.api import TryAgain
from racktel.formats.prometheus.refusals import Refusal
from racktel.formats.prometheus.request import Row

T = TypeVar("T")
Rows: TypeAlias = list[Row]

MAX_REQUESTS = 512  # to tell the senders of one refused request apart
_AT_ONCE = 8
_BURST, _PER_SECOND = 320, 2
_KEPT_FOR_FRAMES = 64  # so that one bad frame cannot use up what its sender's other frames need
_FOR_REPEATS, _THOROUGH_FOR_REPEATS = 50_000, 256
_FEW_ROWS = 128
_HOUR_MS = 3600 * 1000


class Allowance:
    """Requests for searching within the data of senders at fault, who must not slow the others."""

    def __init__(self) -> None:
        self._left, self._at = float(_BURST), time.monotonic()
        self._for_repeats = _FOR_REPEATS

    def expect_repeats(self) -> None:
        """Repeats are no sender's fault, and take long to find in a store that cannot be read."""
        self._for_repeats = _FOR_REPEATS

    def take_for_repeats(self, count: int) -> bool:
        self._for_repeats -= count
        return self._for_repeats >= 0

    def take(self, count: int, leaving: int) -> bool:
        now = time.monotonic()
        self._left, self._at = min(self._left + (now - self._at) * _PER_SECOND, _BURST), now
        if self._left - count < leaving:
            return False
        self._left -= count
        return True


class FaultSearch:
    """Narrows a refusal down to senders, then to their frames, then to samples.

    From a store that rolls a request back, all that is not `lost` has been delivered. One that
    keeps the good samples is asked again only to count the others; what could not be asked about
    is `unchecked`.
    """

    def __init__(
        self,
        post: Callable[[bytes], Awaitable[Refusal | None]],
        is_trusted: Callable[[int], bool],
        allowance: Allowance,
        seconds: float,
        maybe_repeats: Collection[Row],
    ) -> None:
        self.lost: dict[Row, Refusal] = {}
        self.unchecked = 0
        self._post = post
        self._is_trusted = is_trusted
        self._allowance = allowance
        self._maybe_repeats = maybe_repeats
        self._asked = 0
        self._deadline = time.monotonic() + seconds
        self._requests = MAX_REQUESTS
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._history: dict[bytes, Rows] = {}  # of each series, if the store keeps the rest
        self._age_asked: set[int | None] = set()
        self._sampled: set[int] = set()

    async def run(self, rows: Rows, refusal: Refusal, had_more: bool) -> None:
        """`had_more` says that the request held metadata too."""
        if refusal.keeps_rest:
            # Sent again, any but a series' newest sample would be out of order.
            for row in rows:
                self._history.setdefault(row.series, []).append(row)
            had_more |= len(self._history) < len(rows)
            rows = [own[-1] for own in self._history.values()]
        if had_more and len(rows) == 1:
            await self._try(self._without_named(rows, refusal))
        elif rows:
            await self._find(rows, refusal, len(rows) <= _FEW_ROWS)

    async def _ask(self, rows: Rows) -> Refusal | None:
        self._asked += 1
        async with self._slots:
            return await self._post(b"".join(row.encoded for row in rows))

    async def _try(self, rows: Rows, may_go_whole: bool = True) -> None:
        if rows and (refusal := await self._ask(rows)):
            await self._find(rows, refusal, may_go_whole)

    async def _find(self, rows: Rows, refusal: Refusal, may_go_whole: bool) -> None:
        """For rows that were refused together."""
        if len(rows) == 1:
            self._lose(rows, refusal)
            return
        if refusal.is_too_old and len(rest := await self._without_old(rows, refusal)) < len(rows):
            await self._try(rest)
            return
        if len(rest := self._without_named(rows, refusal)) == len(rows):
            await self._divide(rows, refusal)
            return
        # The same metric is the likeliest to be bad elsewhere, and the others then go only once.
        alike = [row for row in rest if refusal.name and refusal.name in row.encoded]
        if alike and len(alike) <= len(rest) // 4 and self._affords(1):
            await self._try(alike, may_go_whole=False)
            rest = [row for row in rest if refusal.name not in row.encoded]
        if len(rest) > 1 and not (may_go_whole and len(rest) <= _FEW_ROWS):
            await self._divide(rest, refusal)
        elif self._affords(1):
            await self._try(rest, may_go_whole=False)
        else:
            self._give_up(rest, refusal)

    async def _divide(self, rows: Rows, refusal: Refusal) -> None:
        fan = 16 if refusal.keeps_rest else 4
        if len(senders := _grouped(rows, attrgetter("sender"))) > 1:
            await self._divide_senders(senders, refusal, max(fan, _AT_ONCE))
        elif len(frames := [[*run] for _, run in groupby(rows, attrgetter("run"))]) > 1:
            groups = _evenly(frames, fan)
            if not self._affords(len(groups), leaving=0):
                self._give_up(rows, refusal)
                return
            for group in groups:  # one after the other, since they may share series
                await self._try(group)
        elif self._seems_repeated(rows, refusal) or await self._seems_all_bad(rows):
            self._lose(rows, refusal)
        elif self._affords(min(fan, len(rows)), leaving=_KEPT_FOR_FRAMES):
            await all_of(map(self._try, _evenly([[row] for row in rows], fan)))
        else:
            self._give_up(rows, refusal)

    async def _divide_senders(self, senders: list[Rows], refusal: Refusal, fan: int) -> None:
        """Those whose last data was taken go first, so a flood of new names cannot bury them."""
        by_trust = _grouped(senders, lambda own: self._is_trusted(own[0].sender))
        if len(by_trust) > 1:
            for group in sorted(by_trust, key=lambda own: not self._is_trusted(own[0][0].sender)):
                await self._try([row for own in group for row in own])
            return
        groups = _evenly(sorted(senders, key=len, reverse=True), fan)
        if self._affords(len(groups)):
            await all_of(map(self._try, groups))
        else:
            self._give_up([row for own in senders for row in own], refusal)

    def _seems_repeated(self, rows: Rows, refusal: Refusal) -> bool:
        """A frame that was stored was stored whole, and the requests must last for the others."""
        is_long = self._asked > _THOROUGH_FOR_REPEATS and not refusal.keeps_rest
        return is_long and all(row in self._maybe_repeats for row in rows)

    async def _seems_all_bad(self, rows: Rows) -> bool:
        """A frame is usually refused for its time, and then every sample of it is."""
        if len(rows) <= 16 or rows[0].run in self._sampled or not self._affords(3, leaving=0):
            return False
        self._sampled.add(rows[0].run)
        for row in rows[len(rows) // 2], rows[0], rows[-1]:
            if not await self._ask([row]):
                return False
        return True

    async def _without_old(self, rows: Rows, refusal: Refusal) -> Rows:
        """If one sample is too old, so are all before it, and they need no search.

        Within the last hour that does not hold, as each series then has its own limit.
        """
        senders = _grouped(rows, attrgetter("sender"))
        scope = rows[0].sender if len(senders) == 1 else None
        if scope in self._age_asked or not self._affords(2):
            return rows
        self._age_asked.add(scope)
        # A sender's first sample can go ahead without putting its others out of order.
        first = max((own[0] for own in senders), key=attrgetter("time_ms"))
        newest, limit = max(rows, key=attrgetter("time_ms")), -1
        for row in dict.fromkeys((first, newest)):
            if row.time_ms > time.time() * 1000 - _HOUR_MS:
                break
            if not ((answer := await self._ask([row])) and answer.is_too_old):
                break
            limit = row.time_ms
        self._lose([row for row in rows if row.time_ms <= limit], refusal)
        return [row for row in rows if row.time_ms > limit]

    def _without_named(self, rows: Rows, refusal: Refusal) -> Rows:
        marks = [mark for mark in (refusal.name, *refusal.labels) if mark]
        named = [row for row in rows if marks and all(mark in row.encoded for mark in marks)]
        if len(named) != 1:
            return rows
        if refusal.is_mistimed and refusal.time_ms not in (None, named[0].time_ms):
            earlier = self._history[named[0].series]
            self.lost |= {row: refusal for row in earlier if row.time_ms == refusal.time_ms}
            return rows
        self._lose(named, refusal)
        return [row for row in rows if row is not named[0]]

    def _lose(self, rows: Rows, refusal: Refusal) -> None:
        """What is wrong with a series' newest sample is wrong with those before it."""
        is_alone = "duplicate-timestamp" in refusal.message or "in-future" in refusal.message
        for row in rows:
            series = self._history.get(row.series) if self._history and not is_alone else None
            self.lost |= dict.fromkeys(series or [row], refusal)

    def _give_up(self, rows: Rows, refusal: Refusal) -> None:
        if refusal.keeps_rest:
            self.unchecked += len(rows)
        else:
            self._lose(rows, refusal)

    def _affords(self, count: int, leaving: int | None = None) -> bool:
        """With `leaving`, the requests are for a sender that is known to be at fault."""
        is_late = time.monotonic() > self._deadline
        if self._maybe_repeats and self._allowance.take_for_repeats(count):
            if is_late:  # new samples may lie behind the repeats, and the retry will be smaller
                raise TryAgain("no time was left to tell repeats from new samples")
            return True
        if is_late:
            return False
        if leaving is not None:
            return self._allowance.take(count, leaving)
        self._requests -= count
        return self._requests >= 0


def _grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups: dict[object, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _evenly(units: Sequence[Rows], most: int) -> list[Rows]:
    """In order, and in two groups at least, with about as many rows in each."""
    size = sum(map(len, units)) / most
    groups: list[Rows] = [[]]
    for unit in units:
        if groups[-1] and (len(groups[-1]) >= size or len(unit) >= size):
            groups.append([])
        groups[-1] += unit
    return groups


async def all_of(searches: Iterable[Awaitable[None]]) -> None:
    """None is left running when one fails."""
    for outcome in await asyncio.gather(*searches, return_exceptions=True):
        if outcome:
            raise outcome
