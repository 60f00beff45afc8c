"""Lets other data pass a costly sender's in a disk queue, while each series keeps its order.

A record goes to a costly line if it is costly, or if its sender still has data in one. It is sent
once the ordinary line, and any other that holds data of its senders, has delivered all that came
before it, or all of those senders' if it is stuck. The ordinary line never waits.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakSet

from racktel.caching import LASTING_SECONDS
from racktel.component.budget import current_claim
from racktel.component.passing_names import kin_of
from racktel.component.senders import peer_of, source_of_polled
from racktel.engine.delivery.costly_senders import MOST_NAMES
from racktel.engine.delivery.lane import Lane, Stored
from racktel.engine.delivery.lane_set import LaneSet, lanes_with_data
from racktel.engine.delivery.line_choice import COSTLY_LINES, LineBacklog, LineChoice
from racktel.engine.delivery.queue import MOST_PLANNED_PARTS
from racktel.engine.delivery.shares import SenderShares
from racktel.model.batch import Batch, Chunk, Encoded, Part
from racktel.model.resource import Resource, author_of
from racktel.model.signal import Signal
from racktel.model.workload import SCOPE_WORK

if TYPE_CHECKING:  # it loads NumPy
    from racktel.model.layout import Layout

Names: TypeAlias = tuple[str, ...]  # a resource's host, job, service and instance

# In units of a new series, from one sender within the period. A large node's first report is less.
_COSTLY_WORK, _PERIOD_SECONDS = 5000, 2.0
_KNOWN_ITEMS_PER_UNIT, _BYTES_PER_UNIT = 10, 500
_WATCHED_SHARE = 1 / 20
_LAG_NS = 10**9  # from here on, many small batches are watched too
_MOST_NAMES = 100_000
_MOST_JUDGED = 10_000  # senders of one batch; with more it is costly as a whole
_ELDER_SECONDS = 5  # a name that was in use so long before a flood began is no part of it
_BURST_SECONDS = 2  # a name that is no older may have been invented for a few requests


@dataclass
class _Bound:
    """The senders of a batch that are bound for one costly line."""

    keys: set[int] = field(default_factory=set)
    after: set[int] = field(default_factory=set)  # the lines with their earlier data


class Overtaking:
    def __init__(self, sets: Sequence[LaneSet], shares: SenderShares) -> None:
        self._sets = sets
        self._shares = shares
        self._work: Counter[int] = Counter()
        self._work_of_kin: Counter[int] = Counter()  # of young names; it can outlast a period
        self._first_work_of_kin: Counter[int] = Counter()  # of their first batches alone
        self._active_kin: set[int] = set()
        self._floods: dict[int, tuple[float, float]] = {}  # by kin: when first and last too much
        self._period_ends = 0.0
        self._choice = LineChoice()
        self._layouts: WeakSet[Layout] = WeakSet()

    @property
    def _costly_lanes(self) -> list[Lane]:
        return lanes_with_data(self._sets, COSTLY_LINES)

    def sort(self, lanes: LaneSet, batch: Batch) -> Iterator[tuple[Lane, Batch, str]]:
        """The batch by line, each part with its lane and its note. Stage each as it comes."""
        ordinary = lanes.ordinary
        # Our own readings have no peer, and never wait for anybody's.
        peer = source_of_polled(batch.origin) if ordinary.polled else peer_of(batch.origin)
        is_watched = peer and (self._costly_lanes or self._may_be_costly(batch) or _lags(ordinary))
        if not (is_watched and (bound := self._bound(ordinary, batch, peer))):
            yield ordinary, batch, ""
            return
        notes = {line: self._note(own.after - {line}) for line, own in bound.items()}
        line_of = {key: line for line, own in bound.items() for key in own.keys}
        by_line = defaultdict[int, list[Part]](list)
        for part in batch.parts:
            by_line[line_of.get(part[0].order_key, 0)].append(part)
        for line, parts in by_line.items():
            own = batch if len(by_line) == 1 else batch.with_parts(parts)
            if line:
                yield (lane := lanes.open(line)), own, notes[line]
                most = MOST_NAMES // max(len(self._costly_lanes), 1)
                lane.senders.add(bound[line].keys, lane.end, most)
            elif own.items:
                yield ordinary, own, ""

    def _note(self, after: set[int]) -> str:
        """Where the lanes end that must go first: the two ordinary ones, then `line:end` twice."""
        ends = (
            # What a full disk has left in memory stands at the head, and takes no offsets.
            (line, max(lane.end, lane.head.offset + bool(lane.window)))
            for line in (0, *after)
            for lane in (lanes.by_line[line] for lanes in self._sets)
        )
        return " ".join(f"{line}:{end}" if line else str(end) for line, end in ends)

    def is_due(self, entry: Stored, passes: bool) -> bool:
        """Whether a costly entry may go. If it `passes` the ordinary line's windows, the caller
        holds back the senders that have data there.
        """
        passes &= len(entry.batch.parts) <= MOST_PLANNED_PARTS
        for place, word in enumerate(entry.note.split()):
            line, _, number = word.rpartition(b":")
            lane = self._sets[place % 2].by_line[int(line or 0)]
            # A crash, a lost folder or a sender that gave up may have left the lane shorter.
            end = min(int(number), lane.opened_at) if entry.is_inherited else int(number)
            reached = lane.read if passes and not line else lane.head
            if lane.batches and reached.offset < end:
                if not (line and lane.window and lane.oldest_ns >= entry.time_ns):
                    return False  # but two costly lines must never wait for each other
        return True

    def stuck_keys(self) -> set[int]:
        """Whose data is in the ordinary line, if that is held up by little. Others' may pass it."""
        lanes = [lanes.ordinary for lanes in self._sets if lanes.ordinary.window]
        if not any(lane.is_stuck for lane in lanes) or any(lane.has_unread for lane in lanes):
            return set()
        found = [lane.undelivered_keys() for lane in lanes]
        return set() if None in found else set().union(*filter(None, found))

    def _may_be_costly(self, batch: Batch) -> bool:
        """Alone, or as one of many that bring new series, which a lag would show too late."""
        work, new = batch.size // _BYTES_PER_UNIT, 0
        for _, chunk in batch.parts:
            work += SCOPE_WORK + _samples(chunk)
            if (layout := _layout(chunk)) is not None and layout not in self._layouts:
                new += layout.samples
        return work > _COSTLY_WORK or new > _COSTLY_WORK * _WATCHED_SHARE

    def _bound(self, ordinary: Lane, batch: Batch, peer: str) -> dict[int, _Bound]:
        """By costly line."""
        keys, lanes = {resource.order_key for resource, _ in batch.parts}, self._costly_lanes
        waiting = [(lane.line, lane.senders.waiting(keys, lane.head.offset)) for lane in lanes]
        caller = peer, claim.user if (claim := current_claim()) else None
        if len(keys) > _MOST_JUDGED:
            self._choice.refresh(_backlogs(lanes))
            party = self._party(*batch.parts[len(batch.parts) // 2])
            after = {line for line, own in waiting if own}
            return {self._choice.choose(party, caller, batch.items, [*after]): _Bound(keys, after)}
        slow = set[int]().union(*(own for _, own in waiting))
        firsts = {part[0].names: part for part in reversed(batch.parts)}
        kins = {names: (one.user, kin_of_chunk(chunk)) for names, (one, chunk) in firsts.items()}
        costly = self._costly(self._work_by_sender(batch, slow), kins, caller, ordinary)
        if not (slow := slow | {firsts[names][0].order_key for names in costly}):
            return {}
        self._choice.refresh(_backlogs(lanes))
        bound = defaultdict[int, _Bound](_Bound)
        for (party, held_in), (own, work) in self._groups(batch, slow, waiting).items():
            line = bound[self._choice.choose(party, caller, work, held_in)]
            line.keys |= own
            line.after.update(held_in)
        return bound

    def _groups(
        self, batch: Batch, slow: set[int], waiting: list[tuple[int, set[int]]]
    ) -> dict[tuple[Hashable, tuple[int, ...]], tuple[set[int], int]]:
        """Keys and their work, by party and by the lines that hold their earlier data."""
        firsts, work = dict[int, Part](), Counter[int]()
        for part in batch.parts:
            if (key := part[0].order_key) in slow:
                firsts.setdefault(key, part)
                work[key] += SCOPE_WORK + _samples(part[1])
        groups = defaultdict[tuple[Hashable, tuple[int, ...]], set[int]](set)
        for key, part in firsts.items():
            groups[self._party(*part), tuple([n for n, own in waiting if key in own])].add(key)
        return {group: (keys, sum(map(work.__getitem__, keys))) for group, keys in groups.items()}

    def _party(self, resource: Resource, chunk: Chunk) -> Hashable:
        """Its user, or else its job. A young name goes with those that report the same thing."""
        claim = current_claim()
        if (user := claim.user_behind(resource) if claim else resource.user) is not None:
            return user
        if job := resource.names[1]:
            return job
        is_young = self._shares.age_of(resource.author) < LASTING_SECONDS
        return (kin_of_chunk(chunk),) if is_young else resource.author

    def _work_by_sender(self, batch: Batch, left_out: set[int]) -> Counter[Names]:
        work: Counter[Names] = Counter()
        for resource, chunk in batch.parts:
            if resource.order_key in left_out or work[names := resource.names] > _COSTLY_WORK:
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
        self,
        work: Counter[Names],
        kins: dict[Names, tuple[int | None, str]],
        caller: tuple[str, int | None],
        lane: Lane,
    ) -> set[Names]:
        """Names are free to invent, so a peer's new ones also count together as one sender.

        First come one user's that report the same thing, for a minute, which spares other names.
        """
        is_much = len(self._work) + len(self._work_of_kin) > _MOST_NAMES
        if time.monotonic() > self._period_ends or is_much:
            self._begin_period(_lags(lane) and not is_much)
        costly = _over(self._work, work, {one: hash((caller[0], one[:3])) for one in work})
        ages = {names: self._shares.age_of(author_of(names)) for names in work.keys() - costly}
        if not (recent := [one for one in ages if ages[one] < LASTING_SECONDS]):
            return costly
        young = {one: hash((caller, kins[one])) for one in recent}
        self._active_kin.update(young.values())
        for one in _over(self._work_of_kin, work, young):
            if ages[one] <= self._note_flood(young[one]) + _ELDER_SECONDS:
                costly.add(one)
        for one, kin in young.items():
            if not self._shares.has_met(author_of(one)):
                self._first_work_of_kin[kin] += work[one]
        new = (one for one in young.keys() - costly if ages[one] <= _BURST_SECONDS)
        return costly | _over(self._work, work, dict.fromkeys(new, hash(caller)))

    def _note_flood(self, kin: int) -> float:
        """Returns for how long it has gone on."""
        now = time.monotonic()
        began, _ = self._floods.get(kin, (now, now))
        self._floods[kin] = began, now
        return now - began

    def _begin_period(self, lags: bool) -> None:
        """No name keeps a flood of new ones in the costly line, so its count is carried over.

        While the ordinary line lags, a slow flood may be the cause. Then first batches are
        carried over too, but not what a young job goes on to report.
        """
        least = _COSTLY_WORK if lags or self._costly_lanes else math.inf
        counts = ((kin, self._work_of_kin[kin]) for kin in self._active_kin)
        firsts = Counter({kin: self._first_work_of_kin[kin] for kin in self._active_kin if lags})
        self._work_of_kin = firsts | Counter({kin: work for kin, work in counts if work > least})
        self._first_work_of_kin = firsts
        self._work, self._active_kin = Counter(), set()
        oldest = time.monotonic() - LASTING_SECONDS
        self._floods = {kin: times for kin, times in self._floods.items() if times[1] > oldest}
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


def kin_of_chunk(chunk: Chunk) -> str:
    return "" if (layout := _layout(chunk)) is None else kin_of(layout)


def _lags(lane: Lane) -> bool:
    return bool(lane.window) and time.time_ns() - lane.oldest_ns > _LAG_NS


def _backlogs(lanes: list[Lane]) -> dict[int, LineBacklog]:
    backlogs: dict[int, LineBacklog] = {}
    for lane in lanes:
        items, oldest = backlogs.get(lane.line) or (0, lane.oldest_ns)
        backlogs[lane.line] = LineBacklog(items + lane.items, min(oldest, lane.oldest_ns))
    return backlogs
