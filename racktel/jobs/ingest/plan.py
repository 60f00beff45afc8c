"""Which of a layout's series the job store reads, and the channels that they add up to."""

import zlib
from collections.abc import Collection, Container

import numpy as np

from racktel.caching import BoundedCache
from racktel.jobs import devices
from racktel.jobs.catalog import FEEDS, QUANTITIES, SAMPLING
from racktel.jobs.identity import storable
from racktel.jobs.ingest import scheduler_metrics, scheduler_state
from racktel.jobs.ingest.packed_scopes import first_places
from racktel.jobs.ingest.tacc_messages import TACC_SCOPE, channel_of
from racktel.jobs.signals.declaration import Feed, Sampling
from racktel.jobs.signals.hardware_counters import SCOPE_LABEL
from racktel.jobs.signals.power import HEAT_THRESHOLDS
from racktel.jobs.terms import terms_of
from racktel.jobs.tracks import (
    COMPANY,
    END,
    INSTEAD,
    OF_A_REPORT,
    PART_END,
    START,
    STATED_INTERVAL,
    WITNESS,
    Channel,
    info_channel,
)
from racktel.model.layout import Frame, Layout, Selection
from racktel.model.series import Kind, Series

_MARKS = {"job.start_time": START, "job.end_time": END}
_INTERVAL = "racktel.source.interval"
_FACTS = ("user", "uid", "account", "queue", "name", "shared")
# Series with these labels appear one by one, each from zero, so their sum does not jump.
_GROWING_LABELS = ("operation", "direction", "pool", "container", "size")
# A quantity; the label that names a device; the metric that says which are stacked; a guess.
_DEVICES = (
    ("ethernet", "interface", "system.network.stacked", devices.stacked_interfaces),
    ("disk", "name", "system.disk.stacked", devices.stacked_disks),
)
_STACKED = {metric: quantity for quantity, _, metric, _ in _DEVICES}
_OF_HEAT = {*HEAT_THRESHOLDS, *(name for names in HEAT_THRESHOLDS.values() for name in names)}
_OF_SCHEDULER = {*scheduler_state.NAMES, *(metric.name for metric in scheduler_metrics.ALL)}


class ReadingPlan:
    """Channel i is the sum, or the largest, of the terms `firsts[i]:firsts[i + 1]`."""

    def __init__(self, layout: Layout, only: Container[str] = QUANTITIES) -> None:
        self.is_accounting = any(
            s.metric.name == scheduler_metrics.INFO.name for s in layout.series
        )
        self.marks: list[tuple[Channel, int]] = []  # with the series whose value is the time
        groups: dict[Channel, list[tuple[int, Feed]]] = {}
        scopes: dict[str, tuple[str, str | None]] = {}  # the first that comes for each quantity
        # Series that may give no term, but bear on which others do.
        deciding: dict[str, list[int]] = {}
        live = [(i, s) for i, s in enumerate(layout.series) if _is_read(s)]
        for index, series in live:
            name = series.metric.name
            if name in _MARKS:
                self.marks.append((_MARKS[name], index))
            elif name == "job.info":
                deciding.setdefault("info", []).append(index)
                facts = {k: _text(v) for k, v in series.attributes if k in _FACTS}
                groups[info_channel(facts)] = [(index, Feed(name))]
                if "shared" in facts and layout.scope.name != TACC_SCOPE.name:
                    groups[COMPANY] = [(index, Feed(name, 0, offset=facts["shared"] == "true"))]
            elif channel := channel_of(series):
                groups[channel] = [(index, Feed(name))]
            elif name in _STACKED:
                deciding.setdefault(_STACKED[name], []).append(index)
            elif name in FEEDS:
                labels = {key: _text(value) for key, value in series.attributes}
                for quantity, feed in FEEDS[name]:
                    if feed.by == SCOPE_LABEL:
                        deciding.setdefault(quantity, []).append(index)
                        scope = name, labels.get(SCOPE_LABEL)
                        if not scope[1] or scopes.setdefault(quantity, scope) != scope:
                            continue
                        scale = 1e9 if series.metric.unit.startswith("G") else feed.scale
                        feed = feed._replace(scale=scale, by="")
                    if feed.where(labels):
                        member = labels.get(feed.by, feed.by)
                        member = feed.part(labels) + PART_END if feed.part else member
                        groups.setdefault(Channel(quantity, member), []).append((index, feed))
        groups = {channel: own for channel, own in groups.items() if channel.quantity in only}
        deciding = {quantity: own for quantity, own in deciding.items() if quantity in only}
        bearing = {c: {*dict(own), *deciding.get(c.quantity, ())} for c, own in groups.items()}
        _drop_stacked(groups, layout)
        self.channels = [
            _identified(c, layout, own)._replace(terms=_terms(c, layout, bearing[c]))
            for c, own in groups.items()
        ]
        for quantity in sorted(deciding.keys() & _STACKED.values()):
            if Channel(quantity) not in groups:  # it shows only that the sum elsewhere lacks these
                witness = Channel(quantity, WITNESS)
                groups[witness] = [(deciding[quantity][0], Feed(""))]
                bearing[witness] = {*deciding[quantity]}
                self.channels.append(
                    witness._replace(terms=_terms(witness, layout, bearing[witness]))
                )
        terms = [term for group in groups.values() for term in group]
        self.firsts = np.cumsum([0, *map(len, groups.values())])[:-1]
        series_at = np.array([index for index, _ in terms], np.intp)
        self.cells, self.timed_by = layout.first_cell[series_at], series_at[self.firsts]
        self.scales = np.array(
            [f.scale / (len(own) if f.mean else 1) for own in groups.values() for _, f in own]
        )
        self.offsets = np.array([feed.offset for _, feed in terms])
        self.largest = np.array([QUANTITIES[c.quantity].rivals for c in self.channels], np.bool_)
        # Most of a process's size classes are never used.
        self.sparse = np.array(["/" in c.quantity for c in self.channels], np.bool_)
        self.has_largest = bool(self.largest.any())
        self.has_daos = any(c.quantity.startswith("daos_") for c in self.channels)
        sensors = np.array(_sensors(live), np.intp).reshape(-1, 2)
        if "heat" not in only:
            self.marks, sensors = [], sensors[:0]
        self.sensors, self.sensor_cells = sensors[:, 0], layout.first_cell[sensors]
        of_heat = {i for i, one in live if one.metric.name in _OF_HEAT and "heat" in only}
        of_scheduler = {i for i, one in live if one.metric.name in _OF_SCHEDULER}
        # The series that the plan depends on, alone or with other pieces. No others are queued.
        self.used = sorted(
            of_heat.union(
                of_scheduler, (i for _, i in self.marks), *bearing.values(), *deciding.values()
            )
        )
        self.has_readings = bool(self.used)
        self.intervals = [index for index, one in live if one.metric.name == _INTERVAL]
        self.used = sorted((*self.used, *self.intervals))
        given = sorted(filter(_keeps_to_its_polls, {one.quantity for one in self.channels}))
        self.stated_interval = Channel(STATED_INTERVAL, " ".join(given))
        if firsts := first_places(layout):  # it is read only once it has been parted into readings
            wanted = {firsts[index] for index in self.used}
            self.used = [index for index, first in enumerate(firsts) if first in wanted]
        # Pieces of a scope that have one of these in common must be read together.
        self.topics = {c.quantity for c in self.channels if c.terms}
        self.topics |= {
            name for name, has in (("heat", of_heat), ("scheduler", of_scheduler)) if has
        }
        self._selection: Selection | None = None
        self._scope = layout.scope.name
        self._by_receiver: BoundedCache[bytes, list[Channel]] = BoundedCache(16)

    def channels_from(self, receiver: bytes) -> list[Channel]:
        if (channels := self._by_receiver.get(receiver)) is None:
            source = zlib.crc32(self._scope.encode(), int.from_bytes(receiver)).to_bytes(4)
            channels = [c._replace(source=source) if c.terms else c for c in self.channels]
            self._by_receiver.put(receiver, channels)
        return channels

    def used_part(self, frame: Frame) -> Frame:
        if len(self.used) == frame.items:
            return frame
        self._selection = self._selection or Selection(frame.layout, self.used)
        return self._selection.apply(frame)


def _terms(channel: Channel, layout: Layout, bearing: Collection[int]) -> bytes:
    """None for what no cut can change: a single series, or a height, of which the highest stays."""
    quantity, series = QUANTITIES[channel.quantity], [layout.series[index] for index in bearing]
    if not quantity.feeds or layout.scope.name == TACC_SCOPE.name:  # its devices stay apart
        return b""
    if quantity.sampling is Sampling.PEAK and quantity.rivals:
        return b""
    if len(quantity.feeds) == len(series) == 1 and not series[0].attributes:
        return b""
    return terms_of(series)


def _keeps_to_its_polls(quantity: str) -> bool:
    """And has no other word on its interval. DAOS's counters may come at the pace of `rollup`."""
    is_curve = SAMPLING[quantity] is not Sampling.FACT and "/" not in quantity
    return is_curve and not quantity.startswith((OF_A_REPORT, "daos_"))


def _is_read(series: Series) -> bool:
    if devices.is_of_a_guest(_text(dict(series.attributes).get("interface", ""))):
        return False  # or each change among them would look like a cut
    return series.metric.kind <= Kind.SUM and not series.ended and not series.metric.delta


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else storable(value)


def _drop_stacked(groups: dict[Channel, list[tuple[int, Feed]]], layout: Layout) -> None:
    """A bond or a partition counts bytes that the devices under it count too."""
    for quantity, label, metric, guess in _DEVICES:
        if terms := groups.get(Channel(quantity)):
            names = [_text(dict(series.attributes).get(label, "")) for series in layout.series]
            said = zip(names, layout.series, strict=True)
            stacked = {name for name, one in said if one.metric.name == metric and _is_read(one)}
            stacked = stacked or guess({names[index] for index, _ in terms})
            groups[Channel(quantity)] = [t for t in terms if names[t[0]] not in stacked] or terms


def _identified(channel: Channel, layout: Layout, terms: list[tuple[int, Feed]]) -> Channel:
    """A sum over other devices is another counter: the step between the two is no traffic."""
    is_named = channel.member and not channel.member.endswith(PART_END)
    if is_named or SAMPLING[channel.quantity] is not Sampling.COUNTER:
        return channel
    parts = {
        repr(sorted((k, _text(v)) for k, v in series.attributes if k not in _GROWING_LABELS))
        for series in (layout.series[index] for index, _ in terms)
    }
    names = {layout.series[index].metric.name for index, _ in terms}
    digests = (f"{zlib.crc32(repr(sorted(texts)).encode()):x}" for texts in (names, parts))
    return channel._replace(member=channel.member + INSTEAD.join(digests))


def _sensors(live: list[tuple[int, Series]]) -> list[tuple[int, int]]:
    """Each temperature's index, and that of its threshold."""
    readings = [(index, one) for index, one in live if one.metric.name in HEAT_THRESHOLDS]
    places = {(one.metric.name, one.attributes): index for index, one in live} if readings else {}
    pairs = []
    for index, one in readings:
        known = (places.get((name, one.attributes)) for name in HEAT_THRESHOLDS[one.metric.name])
        pairs += [(index, place) for place in known if place is not None][:1]
    return pairs
