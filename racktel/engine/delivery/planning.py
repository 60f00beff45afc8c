"""Divides what waits in a queue among parallel requests, so that each series keeps its order."""

import math
import time
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any, TypeAlias

from racktel.engine.delivery.exporter import Exporter
from racktel.engine.delivery.lines import SendingLine
from racktel.engine.delivery.queue import MOST_PLANNED_PARTS, Entry
from racktel.engine.delivery.triage import Triage
from racktel.model.batch import Encoded, Part, part_size
from racktel.model.signal import Signal

if TYPE_CHECKING:
    from racktel.engine.delivery.series_cuts import SeriesCuts

_MOST_PARTS = 5000  # looked at in one plan
_WELL_FILLED = 0.75
_STEP_SECONDS = 0.05  # of the loop, for the keys of one plan, and again for its cuts
_FULL = 1 + 1e-9

_Pieces: TypeAlias = list[tuple[Hashable, Part]]  # those with equal keys must share a request


@dataclass
class Plan:
    requests: list[dict[Entry, list[Part]]] = field(default_factory=list)
    left: dict[Entry, list[Part]] = field(default_factory=dict)
    filled: float = 0.0  # in full requests


class Planner:
    """A resource is in one request at a time. If too few resources wait to fill the requests,
    their metrics are divided by series. Spans have no order to keep.
    """

    def __init__(self, exporter: Exporter[Any], signal: Signal) -> None:
        self._exporter = exporter
        self._signal = signal
        self._divides = signal is Signal.METRICS and exporter.orders_by_series
        self._cuts: SeriesCuts | None = None
        self._keys: dict[bytes, Hashable] = {}  # of the resources in one plan
        self.max_bytes = self.max_items = 0

    def plan(self, waiting: list[Entry], flying: list[Entry], most: int) -> Plan:
        """Up to `most` requests to send beside those of `flying`."""
        if any(map(_travels_alone, (waiting[0], *flying))):
            return Plan() if flying else Plan([{waiting[0]: waiting[0].unsent_parts}])
        self._keys.clear()
        busy = {self._key(part) for entry in flying for part in entry.unsent_parts}
        waiting = list(self._leading(waiting))
        parts = [part for entry in waiting for part in entry.free_parts]
        weights = [*map(self._weight, parts)]
        backlog = free = sum(weights)
        if busy:
            free = sum(compress(weights, (self._key(part) not in busy for part in parts)))
        whole = self._pack(waiting, busy, min(most, math.ceil(free)), _whole)
        if not self._divides or backlog < 2 or whole.filled >= _WELL_FILLED * min(backlog, most):
            return whole
        if flying:
            return Plan()  # series can be divided afresh only when none of them is on its way
        divide = self._divider(parts, most)
        cut = self._pack(waiting, busy, most, divide) if divide else whole
        return cut if cut.filled > whole.filled else whole

    def plan_apart(
        self, waiting: list[Entry], flying: list[Entry], line: SendingLine, held: Collection[int]
    ) -> Plan | None:
        """One request, while some senders are kept apart. None if they cannot be, or no longer.

        `held` has the `Resource.order_key` of data that must not go.
        """
        self._keys.clear()
        leading = list(self._leading(waiting)) or waiting[: bool(line.triage.groups or held)]
        if not leading or any(map(_travels_alone, flying)):
            return None
        away = [part for entry in flying for part in entry.unsent_parts]
        parts = [part for entry in leading for part in entry.free_parts[:MOST_PLANNED_PARTS]]
        busy = {*map(self._key, away)}
        busy.update(self._key(part) for part in parts if held and part[0].order_key in held)
        while line.suspects:  # they are let back in until there is some data
            left_out = {self._key(part) for part in parts if line.suspects.leaves_out(part)}
            plan = self._of_one_group(leading, parts, away, busy | left_out, line.triage)
            if plan.requests or flying or not line.suspects.listed:
                return plan
            line.suspects.list_fewer()
        if line.triage.groups or held:
            return self._of_one_group(leading, parts, away, busy, line.triage)
        return None

    def _of_one_group(
        self,
        waiting: list[Entry],
        parts: list[Part],
        away: list[Part],
        busy: set[Hashable],
        triage: Triage,
    ) -> Plan:
        if not triage.groups:
            return self._pack(waiting, busy, 1, _whole)
        firsts: dict[Hashable, Part] = {}  # a later part cannot go before these
        for part in parts:
            if (key := self._key(part)) not in busy:
                firsts.setdefault(key, part)
        if (group := triage.take_turn(firsts.values(), away)) is None:
            return Plan()
        return self._pack(waiting, busy, 1, _whole, lambda part: triage.group_of(part) is group)

    def _leading(self, entries: list[Entry]) -> Iterator[Entry]:
        """As many as can be planned at once. An exporter's key for a new resource takes long."""
        room, deadline = _MOST_PARTS, time.thread_time() + _STEP_SECONDS
        for entry in entries:
            if _travels_alone(entry):
                return
            yield entry
            for part in (parts := entry.free_parts):
                self._key(part)
            if (room := room - len(parts)) <= 0 or time.thread_time() > deadline:
                return

    def _key(self, part: Part) -> Hashable:
        if self._signal is Signal.TRACES:
            return id(part)
        if (fields := part[0].fields) not in self._keys:
            self._keys[fields] = self._exporter.order_key(part[0])
        return self._keys[fields]

    def _weight(self, part: Part) -> float:
        by_items = part[1].items / self.max_items if self.max_items else 0
        return max(part_size(part) / self.max_bytes, by_items)

    def _pack(
        self,
        waiting: list[Entry],
        busy: set[Hashable],
        count: int,
        divide: Callable[[Hashable, Part], _Pieces],
        is_wanted: Callable[[Part], bool] | None = None,
    ) -> Plan:
        plan, blocked = Plan([{} for _ in range(count)]), set(busy)
        loads = [0.0] * count
        places: dict[Hashable, int] = {}
        is_inherited = False
        for entry in waiting:
            if is_inherited and not entry.is_inherited and any(plan.requests):
                break
            is_inherited = entry.is_inherited
            parts = entry.free_parts
            for part in parts[:MOST_PLANNED_PARTS]:
                key = self._key(part)
                if key not in blocked and (is_wanted is None or is_wanted(part)):
                    pieces = divide(key, part)
                    if after := self._loads_with(pieces, loads, places):
                        loads = after
                        for place, piece in pieces:
                            plan.requests[places[place]].setdefault(entry, []).append(piece)
                        continue
                blocked.add(key)  # or what follows would overtake this
                plan.left.setdefault(entry, []).append(part)
            if rest := parts[MOST_PLANNED_PARTS:]:  # only if it is the one entry
                plan.left.setdefault(entry, []).extend(rest)
        plan.requests = [request for request in plan.requests if request]
        plan.filled = sum(min(load, 1) for load in loads)
        return plan

    def _loads_with(
        self, pieces: _Pieces, loads: list[float], places: dict[Hashable, int]
    ) -> list[float] | None:
        """None unless all fit. An empty request takes anything, and is split when it is sent."""
        after = loads.copy()
        for key, piece in pieces:
            if (place := places.get(key)) is None:
                place = places[key] = after.index(min(after))
            after[place] += self._weight(piece)
            if loads[place] and after[place] > _FULL:
                return None
        return after

    def _divider(self, parts: list[Part], count: int) -> Callable[[Hashable, Part], _Pieces] | None:
        """None if that takes too long now. What was compiled is kept, so a later plan succeeds."""
        from racktel.engine.delivery.series_cuts import SeriesCuts  # these load NumPy
        from racktel.model.varying import steadied, steady_frame

        self._cuts = cuts = self._cuts or SeriesCuts(count)
        deadline = time.thread_time() + _STEP_SECONDS
        layouts: dict[Hashable, set[Any]] = {}
        for part in parts:
            if isinstance(part[1], Encoded) and part[1].items > cuts.MOST_SERIES:
                return None
            layout = steady_frame(part[1]).layout
            layouts.setdefault((self._key(part), layout.scope), set()).add(layout)
            if layout.count > cuts.MOST_SERIES or time.thread_time() > deadline:
                return None
        for group in layouts.values():
            for one in group:
                cuts.compile(one, evenly=len(group) == 1)
                if time.thread_time() > deadline:
                    return None

        def divide(key: Hashable, part: Part) -> _Pieces:
            scope = key, steady_frame(part[1]).layout.scope
            slices = cuts.cut(steadied(part[1]), evenly=len(layouts[scope]) == 1)
            return [((scope, number), (part[0], piece)) for number, piece in slices]

        return divide


def _whole(key: Hashable, part: Part) -> _Pieces:
    return [(key, part)]


def _travels_alone(entry: Entry) -> bool:
    """The first test only spares listing the parts of a small one."""
    is_large = len(entry.batch.parts) > MOST_PLANNED_PARTS
    return is_large and len(entry.free_parts) > MOST_PLANNED_PARTS
