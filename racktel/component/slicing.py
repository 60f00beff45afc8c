"""Charges a sender's batch for what its pipelines will do, and cuts that into short steps."""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from racktel.component import Component, Processor
from racktel.component.budget import BUDGET, COPIES, TRIFLE, Claim
from racktel.component.growth import NOBODY
from racktel.component.known_names import FirstHeard
from racktel.component.passing_names import kin_of
from racktel.component.senders import sender_of
from racktel.model.batch import Batch, Chunk, Encoded, Part
from racktel.model.decoding import learning_cost
from racktel.model.resource import Resource
from racktel.model.signal import Signal
from racktel.model.workload import (
    SCOPE_WORK,
    STEP_WORK,
    Grain,
    Workload,
    cut_frame,
    cutting_records,
    known_workload,
    weighing,
)
from racktel.system import heap
from racktel.system.turns import Steps

# Memory for a unit of work: what is compiled for a new layout, and the arrays of a known one.
_BYTES_IF_NEW, _BYTES_IF_KNOWN = 1100, 100
_BYTES_PER_CUT_SERIES = 40
_BYTES_PER_NEW_SENDER = 16_000  # its entries in a tier's caches and tables
_BYTES_PER_RECORD = 100  # what processors may add to it
_RESOURCE_BYTES_PER_UNIT = 32
_LITTLE_WORK = 50

# Series that have come again. When the caches forget their layout, they must not count as new.
# Small layouts are cheap to invent, and so are kept apart.
_steady, _steady_and_small = FirstHeard(), FirstHeard()
_settled = FirstHeard()  # resources whose newest series have come again


class Needs(NamedTuple):
    """What a receiver's pipelines of one signal do with the data."""

    reads_items: bool
    exports_series: bool
    whole_metrics: bool
    rests_in_layouts: bool = False  # so a scope with exemplars has a new layout each time
    exporters: frozenset[Component[Any]] = frozenset()  # those that read items

    @property
    def grain(self) -> Grain:
        """Asked each time, since a store may turn out to take no native histograms."""
        folds = not self.exporters or any(one.folds_exponentials for one in self.exporters)
        return Grain(self.whole_metrics, folds)

    @staticmethod
    def of(processors: Sequence[Processor[Any]], exporters: Sequence[Component[Any]]) -> "Needs":
        readers = frozenset(one for one in exporters if one.reads_items)
        exports = bool(readers)
        reads = exports or any(one.reads_items for one in processors)
        rests = any(one.reads_items and not one.reads_steadily for one in (*processors, *exporters))
        return Needs(reads, exports, any(one.merges_series for one in processors), rests, readers)

    def joined(self, other: "Needs") -> "Needs":
        return Needs(*map(operator.or_, self, other))


class Slices(NamedTuple):
    batches: list[Batch]
    growth: int = 0  # the memory that each may leave behind
    new: tuple[tuple[Workload, Resource], ...] = ()  # series that no pipeline has had yet
    growers: tuple[tuple[str, int], ...] = ()  # the senders of those, and what each brings

    async def turn(self, claim: Claim) -> None:
        """Call before each stage's work on one of them."""
        await claim.turn()
        if self.growth:
            claim.expect_growth(self.growth)

    def mark_compiled(self) -> None:
        for workload, resource in self.new:
            workload.note_passed(resource)
        heap.note_new(sum(growth for _, growth in self.growers))
        if headroom := BUDGET.headroom:
            for sender, growth in self.growers:
                headroom.note_new_series(sender, growth)


async def sliced(batch: Batch, needs: Needs, claim: Claim) -> Slices:
    resource, chunk = batch.parts[0]
    if len(batch.parts) == 1 and chunk.is_encoded and not needs.reads_items:  # a plain relay
        claim.raise_to(COPIES * (len(resource.fields) + chunk.size))
        return Slices([batch])
    return await claim.run(slicing(batch, needs, claim))


def slicing(batch: Batch, needs: Needs, claim: Claim) -> Steps[Slices]:
    """Raises TryAgain or TooLarge if there is no room for what the batch will take."""
    size, is_encoded = 0, True
    for resource, chunk in batch.parts:
        size += len(resource.fields) + (COPIES * chunk.size if chunk.is_encoded else 0)
        is_encoded &= chunk.is_encoded
    if size > TRIFLE and batch.signal is Signal.METRICS:
        claim.is_settled = all(hash(resource) in _settled for resource, _ in batch.parts)
    claim.raise_to(size)
    if is_encoded and not needs.reads_items:
        return Slices(_grouped(batch, [(part, 0) for part in batch.parts]))
    if batch.signal is Signal.METRICS:
        return (yield from _slicing_series(batch, needs, claim))
    claim.charge(_BYTES_PER_RECORD * batch.items)
    weighed: list[tuple[Part, int]] = []
    for resource, chunk in batch.parts:
        cuts = yield from cutting_records(batch.signal, chunk)
        weighed += [((resource, cut), work) for cut, work in cuts]
        yield
    return Slices(_grouped(batch, weighed))


def _slicing_series(batch: Batch, needs: Needs, claim: Claim) -> Steps[Slices]:
    _charge_for_learning(batch, claim)
    weighed: list[tuple[Part, int]] = []
    new_layouts: set[int] = set()
    new: list[tuple[Workload, Resource]] = []
    # Only new series leave memory behind. In a relay's request, who has most of them answers.
    growth: Counter[str] = Counter()
    uncharged, grain = 0, needs.grain
    for resource, chunk in batch.parts:
        if isinstance(chunk, Encoded):
            from racktel.model.varying import steady_frame, steadying  # it loads NumPy

            learning = learning_cost(chunk.size, chunk.items)
            claim.expect_growth(
                learning, sender_of(resource, batch.origin), claim.owner_behind(resource)
            )
            whole = yield from (chunk.framing() if needs.rests_in_layouts else steadying(chunk))
            frame = steady_frame(whole)
        else:
            whole = frame = chunk
        workload = known_workload(frame.layout, grain)
        if workload is None:
            if frame.items > STEP_WORK:  # a scrape has cost nothing yet, so it would take no turns
                claim.charge(_BYTES_PER_CUT_SERIES * frame.items, True)
            workload = yield from weighing(frame.layout, grain)
        is_new = workload.is_new and id(workload) not in new_layouts
        if is_new:
            new_layouts.add(id(workload))
        work = SCOPE_WORK + (workload.kept if needs.exports_series else workload.kept_as_points)
        cost = work * (_BYTES_IF_NEW if is_new else _BYTES_IF_KNOWN)
        if (came_again := workload.resources.get(key := hash(resource))) is None:
            new.append((workload, resource))
            if hash((key, workload.fingerprint)) not in _steady_like(workload):
                _settled.pop(key, None)
                if (sender := sender_of(resource, batch.origin)) not in growth:
                    cost += _BYTES_PER_NEW_SENDER
                growth[sender] += cost
                if growth[sender] > growth[claim.sender] or claim.owner is NOBODY:
                    claim.sender = sender
                    claim.owner = claim.owner_behind(resource, kin_of(frame.layout))
        elif not came_again:
            workload.resources[key] = True
            _steady_like(workload).note(hash((key, workload.fingerprint)), 0)
            _settled.note(key, 0)
        if (uncharged := uncharged + cost) > 2**20:  # so that a refusal comes before all is learnt
            claim.charge(uncharged, bool(growth))
            uncharged = 0
        cuts: list[tuple[Chunk, int]] = cut_frame(whole, workload)
        weighed += [((resource, cut), own) for cut, own in cuts]
        yield
    claim.charge(uncharged, bool(growth))
    batches = _grouped(batch, weighed)
    return Slices(batches, growth.total() // len(batches), tuple(new), tuple(growth.items()))


def _steady_like(workload: Workload) -> FirstHeard:
    return _steady if workload.work >= _LITTLE_WORK else _steady_and_small


def _charge_for_learning(batch: Batch, claim: Claim) -> None:
    """A settled resource's layout is more likely to be forgotten than new."""
    costs = {False: 0, True: 0}
    for resource, chunk in batch.parts:
        if isinstance(chunk, Encoded):
            is_new = hash(resource) not in _settled
            costs[is_new] += learning_cost(chunk.size, chunk.items + SCOPE_WORK)
    for is_new, cost in costs.items():
        if cost:
            claim.charge(cost, is_new)


def _grouped(batch: Batch, weighed: list[tuple[Part, int]]) -> list[Batch]:
    groups: list[list[Part]] = []
    room = 0
    for part, work in weighed:
        work += SCOPE_WORK + len(part[0].fields) // _RESOURCE_BYTES_PER_UNIT
        if work > room:
            groups.append([])
            room = STEP_WORK
        groups[-1].append(part)
        room -= work
    return [batch.with_parts(group) for group in groups]
