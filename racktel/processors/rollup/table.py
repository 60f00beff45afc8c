"""The series of one merged set: where each value is kept, and how they are laid out."""

from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from racktel.api import Frame, Layout, Scope, Series
from racktel.model.layout import order_by_metric
from racktel.model.series import HAS_START, Kind
from racktel.model.template import Indices
from racktel.processors.rollup.rules import Key, Mask, MergingSeries, Numbers, Role, RollupRules

# Jobs that do the same things share a layout, and with it what exporters compile from it.
_layouts: WeakValueDictionary[tuple[Scope, tuple[Series, ...]], Layout] = WeakValueDictionary()


class Conflict(Exception):
    """A series has the name and labels of another, but not its type, unit or buckets."""


def extended(array: NDArray[Any], count: int) -> NDArray[Any]:
    return np.concatenate((array, np.zeros(count, array.dtype)))


class SlotTable:
    """Each cell of each series has a slot: its place in the arrays here and in the group's."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.roles: NDArray[np.int8] = np.zeros(0, np.int8)
        self.is_float: Mask = np.zeros(0, np.bool_)
        self.leader: Indices = np.zeros(0, np.intp)
        self.first: Indices = np.zeros(0, np.intp)  # each series' first slot
        self.layout: Layout | None = None  # of the latest frame
        self._entries: dict[Key, tuple[MergingSeries, int]] = {}
        # Rows: the slot of a mean or deviation; those of its samples, sum and sum of squares.
        self._derived: Indices = np.zeros((4, 0), np.intp)
        self._bound: WeakKeyDictionary[RollupRules, Indices] = WeakKeyDictionary()
        self._arranged_for = b""
        self._order: Indices = np.zeros(0, np.intp)

    def __len__(self) -> int:
        return len(self.roles)

    def bound(self, rules: RollupRules) -> Indices | None:
        """What `slots` gave for these rules, if it was ever asked."""
        return self._bound.get(rules)

    def missing(self, rules: RollupRules) -> int:
        """How many slots `slots` would add."""
        if rules in self._bound:
            return 0
        return sum(len(e.roles) for key, e in rules.entries.items() if key not in self._entries)

    def slots(self, rules: RollupRules) -> Indices:
        """The slot of each of the rules' cells. Raises Conflict."""
        slots = self._bound.get(rules)
        if slots is None:
            slots = self._bound[rules] = self._bind(rules)
        return slots

    def find(self, rules: RollupRules) -> Indices:
        """As `slots`, adding none: -1 stands for a cell that has no slot."""
        if rules in self._bound:
            return self._bound[rules]
        slots: list[int] = []
        for key, entry in rules.entries.items():
            found, width = self._entries.get(key), len(entry.roles)
            is_same = found and entry.merges_with(found[0])
            slots += range(found[1], found[1] + width) if found and is_same else [-1] * width
        return np.array(slots, np.intp)

    def ended_slots(self, rules: RollupRules) -> tuple[Indices, Indices]:
        """The slots that a layout's markers end, and for each the index of its marker."""
        slots: list[int] = []
        markers: list[int] = []
        for key, index in rules.ended.items():
            if found := self._entries.get(key):
                width = len(found[0].roles)
                slots += range(found[1], found[1] + width)
                markers += [index] * width
        return np.array(slots, np.intp), np.array(markers, np.intp)

    def _bind(self, rules: RollupRules) -> Indices:
        new = {key: entry for key, entry in rules.entries.items() if key not in self._entries}
        for key, entry in rules.entries.items():
            if key not in new and not entry.merges_with(self._entries[key][0]):
                raise Conflict(f"members disagree on the type, unit or buckets of {key[0]}")
        before = len(self)
        roles: list[Role] = []
        for key, entry in new.items():
            self._entries[key] = entry, before + len(roles)
            roles += entry.roles
        places = (self._entries[key] for key in rules.entries)
        slots = np.array([at + n for e, at in places for n in range(len(e.roles))], np.intp)
        if new:
            self.roles = np.concatenate((self.roles, np.array(roles, np.int8)))
            self.is_float = extended(self.is_float, len(roles))
            self.leader = extended(self.leader, len(roles))
            self.leader[slots] = slots[rules.leader]
            firsts = np.array([self._entries[key][1] for key in new], np.intp)
            self.first = np.concatenate((self.first, firsts))
            derived = [self._inputs(k, e) for k, e in new.items() if e.roles[0] >= Role.MEAN]
            self._derived = np.hstack((self._derived, np.array(derived, np.intp).reshape(-1, 4).T))
        self.is_float[slots[rules.declared_floats]] = True
        self.is_float[self._derived[0]] = True
        return slots

    def _inputs(self, key: Key, entry: MergingSeries) -> list[int]:
        totals = [(f"{entry.family}_{part}", key[1]) for part in ("samples", "sum", "sumsquares")]
        return [self._entries[one][1] for one in (key, *totals)]

    def derive(self, values: Numbers) -> Indices:
        """Fill in means and deviations from the totals. Returns those that have no samples."""
        slots = self._derived[0]
        samples, total, squares = values[self._derived[1:]]
        mean = total / np.maximum(samples, 1) * (samples > 0)
        spread = np.maximum(squares - total * mean, 0) * (samples > 1)
        deviation = np.sqrt(spread / np.maximum(samples - 1, 1))
        values[slots] = np.where(self.roles[slots] == Role.MEAN, mean, deviation)
        empty: Indices = slots[samples == 0]
        return empty

    def frame(self, values: Numbers, shown: Mask, time_ns: int, start_ns: int) -> Frame:
        """The series whose first slot is shown."""
        too_big = np.abs(values) >= 2.0**63
        shown, floats = shown[self.first], (self.is_float | too_big)[self.first]
        wanted = shown.tobytes() + floats.tobytes()
        if self.layout is None or wanted != self._arranged_for:
            self.layout = self._arrange(shown, floats)
            self._arranged_for = wanted
        values, doubles = values[self._order], self.layout.float_cells
        words = np.clip(values, -(2**63), 2**63 - 1).astype(np.int64).view(np.uint64)
        with np.errstate(over="ignore"):
            words[doubles] = values[doubles].astype(np.float64).view(np.uint64)
        return self.layout.frame(words, time_ns, start_ns)

    def _arrange(self, shown: Mask, floats: Mask) -> Layout:
        series, firsts = [], []
        columns = self._entries.values(), shown.tolist(), floats.tolist()
        for (entry, first), is_shown, is_float in zip(*columns, strict=True):
            if is_shown:
                one = entry.series
                if one.metric.kind is not Kind.GAUGE and not one.optional & HAS_START:
                    one = one._replace(optional=one.optional | HAS_START)
                if one.metric.kind <= Kind.SUM and one.is_float != is_float:
                    one = one._replace(is_float=is_float)
                series.append(one)
                firsts.append(first)
        order = order_by_metric(series)
        cells = [firsts[i] + n for i in order for n in range(series[i].cells)]
        self._order = np.array(cells, np.intp)
        key = self.scope, tuple(series[i] for i in order)
        return _layouts.get(key) or _layouts.setdefault(key, Layout(*key))
