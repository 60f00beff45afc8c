"""Decides, once a layout, how each of its values merges."""

import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.api import Layout, Series
from racktel.model.attributes import Attributes
from racktel.model.layout import Selection
from racktel.model.patterns import pattern
from racktel.model.series import COUNT, HAS_START, SUM, Kind
from racktel.model.template import Indices, Words

# A long double has 64 bits of mantissa on x86_64 and 113 on aarch64. So it holds every
# 64-bit integer exactly, and one array serves integers and doubles alike.
Numbers = NDArray[np.longdouble]
Mask = NDArray[np.bool_]
Key = tuple[str, Attributes]
GaugeRule = Literal["sum", "min", "max", "last", "total", "earliest", "latest"]


class Role(IntEnum):
    TOTAL = 0  # adds its increments; a fall is a reset
    SIGNED_TOTAL = 1  # a histogram's sum, which may fall
    SUM = 2  # SUM, MIN and MAX are over the members that are alive
    MIN = 3
    MAX = 4
    LOWEST = 5  # LOWEST and HIGHEST outlive the members
    HIGHEST = 6
    LAST = 7
    MEAN = 8
    STDDEV = 9


_GAUGE_ROLES = {"sum": Role.SUM, "min": Role.MIN, "max": Role.MAX, "last": Role.LAST}
_GAUGE_ROLES |= {"total": Role.TOTAL, "earliest": Role.LOWEST, "latest": Role.HIGHEST}
_STATISTICS = {"_min": Role.LOWEST, "_max": Role.HIGHEST, "_mean": Role.MEAN}
_STATISTICS |= {"_stddev": Role.STDDEV, "_sum": Role.TOTAL, "_sumsquares": Role.TOTAL}
_KNOWN_GAUGES: dict[str, GaugeRule] = {
    "started_at$": "earliest",
    "(_at|_timestamp|_(mount|dump)_time)$": "latest",
    "_dfs_(read|write)_bytes$": "total",
    "(^|[_.])(active|queued|inflight)([_.]|$)": "sum",
    "latency|duration": "last",
}
_WRAPPED = 2.0**63
_ALL = slice(None)
DAOS_SCOPE = "racktel.daos"


class MergingSeries(NamedTuple):
    """One series that merges."""

    series: Series
    roles: tuple[Role, ...]  # of its cells
    family: str | None  # the bare name of the stats gauge that it is part of

    def merges_with(self, other: "MergingSeries") -> bool:
        one, two = self.series, other.series
        return (
            (self.roles, self.family, one.bounds) == (other.roles, other.family, two.bounds)
            and (one.metric.kind, one.metric.unit) == (two.metric.kind, two.metric.unit)
            and one.optional | HAS_START == two.optional | HAS_START
        )


def key_of(series: Series) -> Key:
    return series.metric.name, tuple(sorted(series.attributes, key=lambda pair: pair[0]))


class RollupRules:
    """Its arrays have one element for each cell of `entries`."""

    def __init__(self, layout: Layout, gauges: Mapping[str, GaugeRule]) -> None:
        merging: dict[Key, int] = {}  # of a series that comes twice, the later point stands
        self.ended: dict[Key, int] = {}
        others = []
        for index, one in enumerate(layout.series):
            if one.metric.delta or one.metric.kind > Kind.HISTOGRAM:
                others.append(index)
            else:
                (self.ended if one.ended else merging)[key_of(one)] = index
        self.entries = _entries({key: layout.series[i] for key, i in merging.items()}, gauges)
        ending = _entries({key: layout.series[i] for key, i in self.ended.items()}, gauges)
        others += [merging.pop(key) for key in merging.keys() - self.entries.keys()]
        others += [self.ended.pop(key) for key in self.ended.keys() - ending.keys()]
        self.unmergeable = Selection(layout, sorted(others)) if others else None

        widths = [len(entry.roles) for entry in self.entries.values()]
        first = dict(zip(self.entries, np.cumsum([0, *widths]).tolist(), strict=False))
        leaders = [
            key if entry.family is None else (f"{entry.family}_samples", key[1])
            for key, entry in self.entries.items()
        ]

        def for_cells(values: list[int]) -> Indices:
            return np.repeat(np.array(values, np.intp), widths)

        # A cell's leader counts its samples, and tells when it starts and resets. A cell that is
        # part of neither a histogram nor a stats gauge leads itself.
        self.leader = for_cells([first[key] + COUNT for key in leaders])
        self.start_words = for_cells([merging[key] for key in leaders])
        self.time_words = for_cells(list(merging.values())) + layout.count
        cells = layout.cells_of(list(merging.values()))
        self.value_words = cells + 2 * layout.count
        # Every point merges, so these arrays are in the order of a frame's values.
        self.is_whole = len(self.entries) == layout.count
        self._is_float = layout.float_cells[cells]
        roles = np.array([role for entry in self.entries.values() for role in entry.roles], np.int8)
        self.is_total: Mask = roles <= Role.SIGNED_TOTAL
        self.rising: Mask = roles == Role.TOTAL
        self.last = np.flatnonzero(roles == Role.LAST)
        self.led: Mask = self.leader != np.arange(len(roles))
        # These mean nothing while their leader is 0: no samples, or a time never recorded.
        self.always_valid: Mask = (roles != Role.LOWEST) & (roles != Role.HIGHEST)
        self.always_valid &= (roles != Role.LAST) | ~self.led
        self.decides_validity: Mask = np.isin(
            np.arange(len(roles)), self.leader[~self.always_valid]
        )
        self.is_daos = layout.scope.name == DAOS_SCOPE
        # A DAOS gauge is a double only once it has wrapped below 0; it then adds nothing.
        self._may_wrap: Mask = (roles == Role.SUM) & self.is_daos
        # Those that make the merged series a double.
        self.declared_floats = np.flatnonzero(self._is_float & ~self._may_wrap)

    def read(self, words: Words, cells: Indices | slice = _ALL) -> tuple[Numbers, Mask | None]:
        """The values in those cells' words, and which of them are usable if not all are."""
        values = words.view(np.int64).astype(np.longdouble)
        at = self._is_float[cells].nonzero()[0]
        floats = words[at].view(np.float64)
        floats[self._may_wrap[cells][at] & (floats >= _WRAPPED)] = 0
        finite, usable = np.isfinite(floats), None
        if not finite.all():
            floats[~finite] = 0
            usable = np.ones(len(values), np.bool_)
            usable[at] = finite
        values[at] = floats
        return values, usable


def _entries(
    series: dict[Key, Series], gauges: Mapping[str, GaugeRule]
) -> dict[Key, MergingSeries]:
    families: dict[Key, tuple[str, Role | None]] = {}
    for name, labels in series:
        if not name.endswith("_samples"):
            continue
        bare = name.removesuffix("_samples")
        parts = {(bare + suffix, labels): role for suffix, role in _STATISTICS.items()}
        parts[name, labels] = Role.TOTAL
        # Without its totals, a mean or a deviation cannot be worked out again.
        needed = [(bare + suffix, labels) for suffix in ("_sum", "_sumsquares", "_samples")]
        if all(key in series and series[key].cells == 1 for key in needed):
            families.setdefault((bare, labels), (bare, None))
            families |= {key: (bare, role) for key, role in parts.items()}
    entries = {}
    for key, one in series.items():
        if one.metric.kind is Kind.HISTOGRAM:
            roles = [Role.TOTAL] * one.cells
            roles[SUM : SUM + 3] = Role.SIGNED_TOTAL, Role.LOWEST, Role.HIGHEST
            entries[key] = MergingSeries(one._replace(rest=b""), tuple(roles), None)
            continue
        family, role = families.get(key, (None, None))
        if role is None and one.metric.monotonic:
            family, role = None, Role.TOTAL
        elif role is None:
            role = _gauge_role(key[0], family is not None, gauges)
        if role is not None:
            entries[key] = MergingSeries(one._replace(rest=b""), (role,), family)
    return entries


def _gauge_role(name: str, has_statistics: bool, gauges: Mapping[str, GaugeRule]) -> Role | None:
    """None if it cannot be merged."""
    for text, rule in gauges.items():
        if pattern(text).search(name):
            return _GAUGE_ROLES[rule]
    # A statistic may have lost the rest of its stats gauge, as to a filter.
    if not has_statistics and (role := _STATISTICS.get(name[name.rfind("_") :])) is not None:
        return None if role >= Role.MEAN else role
    for text, rule in _KNOWN_GAUGES.items():
        if re.search(text, name):
            return _GAUGE_ROLES[rule]
    return Role.LAST if has_statistics else Role.SUM
