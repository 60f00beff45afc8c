"""Lets ordinary data pass a costly sender's in a disk queue, while each series keeps its order.

A record goes to a costly lane if it is costly, or if its sender still has data there. It is sent
once the ordinary lanes have delivered all that came before it. They never wait for it.
"""

import math
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING
from weakref import WeakSet

from racktel.caching import LASTING_SECONDS
from racktel.component.budget import current_claim
from racktel.component.passing_names import kin_of
from racktel.component.senders import peer_of, source_of_polled
from racktel.engine.delivery.allowances import MOST_WORK, Allowances
from racktel.engine.delivery.costly_senders import MOST_AT_ONCE, Names
from racktel.engine.delivery.lane import Lane, LanePair, Stored
from racktel.engine.delivery.shares import SenderShares
from racktel.model.batch import Batch, Chunk, Encoded
from racktel.model.resource import author_of
from racktel.model.signal import Signal
from racktel.model.workload import SCOPE_WORK

if TYPE_CHECKING:  # it loads NumPy
    from racktel.model.layout import Layout

# In units of a new series, from one sender within the period. A large node's first report is less.
_COSTLY_WORK, _PERIOD_SECONDS = 5000, 2.0
_KNOWN_ITEMS_PER_UNIT, _BYTES_PER_UNIT = 10, 500
_WATCHED_SHARE = 1 / 20
_LAG_NS = 10**9  # from here on, many small batches are watched too
_MOST_NAMES = 100_000
_BURST_SECONDS = 2  # a name that is no older may have been invented for a few requests


class Overtaking:
    def __init__(self, pairs: Sequence[LanePair], shares: SenderShares) -> None:
        self._pairs = pairs
        self._shares = shares
        self._work: Counter[int] = Counter()
        self._work_of_kin: Counter[int] = Counter()  # of young names; it can outlast a period
        self._active_kin: set[int] = set()
        self._period_ends = 0.0
        self._allowances = Allowances()
        self._layouts: WeakSet[Layout] = WeakSet()

    @property
    def is_on(self) -> bool:
        acknowledged, polled = self._pairs
        return bool(acknowledged.costly.batches or polled.costly.batches)

    def sort(self, pair: LanePair, batch: Batch) -> Iterator[tuple[Lane, Batch, str]]:
        """The batch in up to two, each with its lane and its note. Stage each as it comes."""
        is_watched = self.is_on or self._may_be_costly(batch) or _lags(pair.ordinary)
        if not (is_watched and (slow := self._slow_senders(pair.ordinary, batch))):
            yield pair.ordinary, batch, ""
            return
        # What a full disk has left in memory stands at the head, and takes no offsets.
        ordinary = [one.ordinary for one in self._pairs]
        note = " ".join(str(max(one.end, one.head.offset + bool(one.window))) for one in ordinary)
        if (quick := batch.with_parts(p for p in batch.parts if p[0].names not in slow)).items:
            yield pair.ordinary, quick, ""
            batch = batch.with_parts(part for part in batch.parts if part[0].names in slow)
        if not pair.costly.batches:
            pair.senders.forget_all()
        yield pair.costly, batch, note
        pair.senders.add(slow, pair.costly.head.offset, pair.costly.end, self._shares.known)

    def is_due(self, entry: Stored) -> bool:
        """Whether a costly entry may go. Its note says where the ordinary lanes ended."""
        for pair, end in zip(self._pairs, map(int, entry.note.split()), strict=True):
            lane = pair.ordinary  # a crash, or a lost folder, may have left it shorter
            end = min(end, lane.opened_at) if entry.is_inherited else end
            if lane.batches and lane.head.offset < end:
                return False
        return True

    def _may_be_costly(self, batch: Batch) -> bool:
        """Alone, or as one of many that bring new series, which a lag would show too late."""
        work, new = batch.size // _BYTES_PER_UNIT, 0
        for _, chunk in batch.parts:
            work += SCOPE_WORK + _samples(chunk)
            if (layout := _layout(chunk)) is not None and layout not in self._layouts:
                new += layout.samples
        return work > _COSTLY_WORK or new > _COSTLY_WORK * _WATCHED_SHARE

    def _slow_senders(self, lane: Lane, batch: Batch) -> set[Names]:
        senders = {resource.names for resource, _ in batch.parts}
        if len(senders) > MOST_AT_ONCE:
            return senders
        slow: set[Names] = set()
        for pair in self._pairs:
            if pair.costly.batches:
                slow.update(pair.senders.waiting(senders, pair.costly.head.offset))
        # Our own readings have no peer, and are never costly.
        if peer := source_of_polled(batch.origin) if lane.polled else peer_of(batch.origin):
            kins = {one.names: (one.user, _kin(chunk)) for one, chunk in reversed(batch.parts)}
            work = self._work_by_sender(batch, slow)
            slow |= self._costly(work, kins, peer, lane)
            return self._less_allowed(slow, work, batch) if slow else slow
        return slow

    def _less_allowed(self, slow: set[Names], work: Counter[Names], batch: Batch) -> set[Names]:
        """Those whose earlier data waits have no `work`, and must follow it."""
        claim, oldest = current_claim(), min(_oldest_ns(pair.costly) for pair in self._pairs)
        for names, resource in {r.names: r for r, _ in batch.parts if r.names in slow}.items():
            if (user := claim.user_behind(resource) if claim else resource.user) is None:
                continue
            if names in work and self._allowances.take(user, work[names], oldest):
                slow.remove(names)
            else:
                self._allowances.note_costly(user)
        return slow

    def _work_by_sender(self, batch: Batch, left_out: set[Names]) -> Counter[Names]:
        work: Counter[Names] = Counter()
        for resource, chunk in batch.parts:
            if (names := resource.names) in left_out or work[names] > MOST_WORK:
                continue
            items = _samples(chunk)
            if batch.signal is not Signal.METRICS or self._has_recurred(chunk):
                items //= _KNOWN_ITEMS_PER_UNIT
            size = chunk.size + len(resource.fields)
            work[names] += SCOPE_WORK + max(items, size // _BYTES_PER_UNIT)
        return work

    def _has_recurred(self, chunk: Chunk) -> bool:
        if (layout := _layout(chunk)) is None:
            return False
        has_recurred = layout in self._layouts
        self._layouts.add(layout)
        return has_recurred

    def _costly(
        self, work: Counter[Names], kins: dict[Names, tuple[int | None, str]], peer: str, lane: Lane
    ) -> set[Names]:
        """Names are free to invent, so a peer's new ones also count together as one sender.

        First come one user's that report the same thing, for a minute, which spares other names.
        """
        is_much = len(self._work) + len(self._work_of_kin) > _MOST_NAMES
        if time.monotonic() > self._period_ends or is_much:
            self._begin_period(_lags(lane) and not is_much)
        costly = _over(self._work, work, {one: hash((peer, one[:3])) for one in work})
        ages = {names: self._shares.age_of(author_of(names)) for names in work.keys() - costly}
        if not (recent := [one for one in ages if ages[one] < LASTING_SECONDS]):
            return costly
        caller = peer, claim.user if (claim := current_claim()) else None
        young = {one: hash((caller, kins[one])) for one in recent}
        self._active_kin.update(young.values())
        costly |= _over(self._work_of_kin, work, young)
        new = (one for one in young.keys() - costly if ages[one] <= _BURST_SECONDS)
        return costly | _over(self._work, work, dict.fromkeys(new, hash(caller)))

    def _begin_period(self, lags: bool) -> None:
        """No name keeps a flood of new ones in the costly line, so its count is carried over.

        So are smaller counts while the ordinary line lags, as a slow flood may be the cause.
        """
        least = 0 if lags else _COSTLY_WORK if self.is_on else math.inf
        counts = ((kin, self._work_of_kin[kin]) for kin in self._active_kin)
        self._work_of_kin = Counter({kin: work for kin, work in counts if work > least})
        self._work, self._active_kin = Counter(), set()
        self._period_ends = time.monotonic() + _PERIOD_SECONDS


def _over(counts: Counter[int], work: Counter[Names], accounts: dict[Names, int]) -> set[Names]:
    """Adds each one's work to its account. Returns those whose account is then too large."""
    for names, account in accounts.items():
        counts[account] += work[names]
    return {names for names, account in accounts.items() if counts[account] > _COSTLY_WORK}


def _layout(chunk: Chunk) -> "Layout | None":
    frame = chunk.steady if isinstance(chunk, Encoded) else chunk
    return None if frame is None else frame.layout


def _samples(chunk: Chunk) -> int:
    return chunk.items if (layout := _layout(chunk)) is None else layout.samples


def _kin(chunk: Chunk) -> str:
    return "" if (layout := _layout(chunk)) is None else kin_of(layout)


def _lags(lane: Lane) -> bool:
    return time.time_ns() - _oldest_ns(lane) > _LAG_NS


def _oldest_ns(lane: Lane) -> int:
    return next(iter(lane.window)).time_ns if lane.window else sys.maxsize
