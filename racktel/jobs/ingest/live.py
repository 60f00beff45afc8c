"""Picks what the job store needs out of a batch of metrics. The work is compiled once a layout."""

import math
import time
import zlib
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from racktel.caching import BoundedCache
from racktel.jobs import devices
from racktel.jobs.catalog import FEEDS, QUANTITIES, SAMPLING
from racktel.jobs.file_systems import TargetHour
from racktel.jobs.identity import ORIGIN, SHARED, SHARING, Origin, origin_of, short_host, storable
from racktel.jobs.ingest import lustre_servers, scheduler_metrics, scheduler_state
from racktel.jobs.ingest.packed_scopes import first_places
from racktel.jobs.ingest.tacc_messages import TACC_SCOPE, channel_of
from racktel.jobs.records import Capacity, Record
from racktel.jobs.signals.declaration import Feed, Sampling, Whose
from racktel.jobs.signals.hardware_counters import SCOPE_LABEL
from racktel.jobs.signals.power import HEAT_THRESHOLDS
from racktel.jobs.stretches import Floats
from racktel.jobs.terms import terms_of
from racktel.jobs.tracks import (
    COMPANY,
    EARLIEST,
    END,
    INSTEAD,
    LATEST,
    NODE_PREFIX,
    PART_END,
    START,
    STATED_INTERVAL,
    TENANTS,
    WITNESS,
    Channel,
    Samples,
    info_channel,
    node_id,
)
from racktel.model import resource as keys
from racktel.model.batch import Batch
from racktel.model.layout import Frame, Layout, PerLayout, Selection
from racktel.model.resource import Resource
from racktel.model.series import Kind, Series
from racktel.model.template import Words
from racktel.model.varying import steady_frame

_MARKS = {"job.start_time": START, "job.end_time": END}
_FACTS = ("user", "uid", "account", "queue", "name", "shared")
_INTERVAL = "racktel.source.interval"
_LEAST_INTERVAL, _MOST_INTERVAL = 0.01, 86400
_HEAT = Channel("heat")
_SIMULATED = info_channel({"simulated": "true"})
# Series with these labels appear one by one, each from zero, so their sum does not jump.
_GROWING_LABELS = ("operation", "direction", "pool", "container", "size")
_LARGEST_VALUE = 1e30
# What is kept of a node that has several jobs: its energy, and its file systems' latency.
_OF_A_SHARED_NODE = {
    "node_cpus",
    *(name for name, quantity in QUANTITIES.items() if quantity.whose is Whose.APPORTIONED),
    *(name for name, quantity in QUANTITIES.items() if quantity.is_kept_when_shared),
}
# A quantity; the label that names a device; the metric that says which are stacked; a guess.
_DEVICES = (
    ("ethernet", "interface", "system.network.stacked", devices.stacked_interfaces),
    ("disk", "name", "system.disk.stacked", devices.stacked_disks),
)
_STACKED = {metric: quantity for quantity, _, metric, _ in _DEVICES}
_OF_HEAT = {*HEAT_THRESHOLDS, *(name for names in HEAT_THRESHOLDS.values() for name in names)}
_OF_SCHEDULER = {*scheduler_state.NAMES, *(metric.name for metric in scheduler_metrics.ALL)}
# What differs between the reports of one of a host's receivers, or between hosts.
_NOT_OF_THE_SOURCE = {keys.HOST, keys.CLUSTER, keys.JOB, keys.DAOS_JOB, SHARED, SHARING, ORIGIN}


@dataclass
class Extracted:
    samples: list[Samples] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    capacities: list[Capacity] = field(default_factory=list)
    targets: list[TargetHour] = field(default_factory=list)
    hosts: dict[tuple[str, str], float] = field(default_factory=dict)
    unusable: int = 0  # points about a job whose time or value cannot be right


class _Who(NamedTuple):
    cluster: str
    host: str
    job: str
    source: str  # tells apart the DAOS counters of one host
    receiver: bytes  # tells apart the sources of one host, and is the same on most hosts
    is_process: bool
    simulated: bool
    is_shared: bool  # it is the node's own, and the node has several jobs
    tenants: int  # a digest of their ids, if it names them
    is_scheduler: bool  # it has a cluster's state
    is_server: bool  # it has what a Lustre server counted


@dataclass(slots=True)
class _Report:
    frame: Frame
    who: _Who
    samples: Samples  # to which its points are added
    interval: float = 0.0  # that its source states


class _Plan:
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
        given = sorted({one.quantity for one in self.channels if "/" not in one.quantity})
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


class Extractor:
    def __init__(self) -> None:
        self._plan = PerLayout(_Plan)
        self._shared_plan = PerLayout(lambda layout: _Plan(layout, _OF_A_SHARED_NODE))
        self._known: BoundedCache[Resource, _Who] = BoundedCache(32 * 2**20)

    def _who_is(self, resource: Resource) -> _Who:
        return self._known.get(resource) or self._known.put(
            resource, _who(resource), 500 + 8 * len(resource.encoded)
        )

    def topics_of(self, resource: Resource, frame: Frame) -> set[str]:
        """What is worked out of several of its series. A Lustre server's are read one by one."""
        who = self._who_is(resource)
        if who.is_server or not (who.job or who.is_shared or who.is_scheduler):
            return set()
        return (self._plan if who.job else self._shared_plan)(frame.layout).topics

    def _about_jobs(
        self, batch: Batch, hosts: dict[tuple[str, str], float]
    ) -> Iterator[tuple[Resource, _Who, Frame, _Plan]]:
        """Also notes in `hosts` each one that reports, whatever about."""
        now = time.time()
        for resource, chunk in batch.parts:
            who = self._who_is(resource)
            if who.host:
                hosts[who.host, who.cluster] = now
            if who.job or who.is_shared or who.is_scheduler:
                frame = steady_frame(chunk)
                plan = (self._plan if who.job else self._shared_plan)(frame.layout)
                yield resource, who, frame, plan

    def relevant(self, batch: Batch) -> tuple[Batch, dict[tuple[str, str], float]]:
        """The series that `extract` reads, and the hosts that it would find."""
        hosts: dict[tuple[str, str], float] = {}
        parts, read = [], set()
        for resource, who, frame, plan in self._about_jobs(batch, hosts):
            source = who.host, frame.layout.scope.name
            if plan.has_readings:
                read.add(source)
            if plan.used and source in read:  # an interval alone is of no use
                parts.append((resource, plan.used_part(frame)))
        return batch.with_parts([*parts, *lustre_servers.relevant(batch)]), hosts

    def extract(self, batch: Batch) -> Extracted:
        found = Extracted()
        by_place: dict[tuple[str, str, str], Samples] = {}
        alike: dict[_Plan, list[_Report]] = {}
        unstated: dict[tuple[str, str], list[_Report]] = {}
        for _, who, frame, plan in self._about_jobs(batch, found.hosts):
            source = who.host, frame.layout.scope.name
            if who.is_scheduler:
                try:
                    found.capacities += scheduler_state.capacities_in(who.cluster, frame)
                except ValueError:
                    found.unusable += frame.items
            elif plan.is_accounting and who.job:
                try:
                    found.records += scheduler_metrics.records_in(who.job, who.cluster, frame)
                except ValueError:
                    found.unusable += frame.items
            elif who.host and (plan.channels or plan.marks):
                raw_id = who.job or node_id(who.host, _seconds(frame.times[plan.timed_by])[0])
                place = raw_id, who.cluster, who.host
                samples = by_place.get(place) or by_place.setdefault(place, Samples(*place))
                alike.setdefault(plan, []).append(report := _Report(frame, who, samples))
                unstated.setdefault(source, []).append(report)
            if plan.intervals and source in unstated:  # it follows the readings of its poll
                seconds = frame.numbers().item(frame.layout.first_cell[plan.intervals[-1]])
                for report in unstated.pop(source):
                    report.interval = seconds
        with np.errstate(all="ignore"):
            found.unusable += sum(_take(plan, reports) for plan, reports in alike.items())
        found.samples = [*by_place.values(), *lustre_servers.samples_in(batch)]
        found.targets = [*lustre_servers.targets_in(batch)]
        return found


def _who(resource: Resource) -> _Who:
    given = resource.attributes
    host = short_host(given.get(keys.HOST, ""))
    job = storable(given[keys.JOB]) if origin_of(given) is Origin.NAMED else ""
    job = job.lstrip() if job.startswith(NODE_PREFIX) else job
    source = repr([given.get(key) for key in (keys.INSTANCE, keys.PID, keys.TID)])
    receiver = sorted((k, repr(v)) for k, v in given.items() if k not in _NOT_OF_THE_SOURCE)
    return _Who(
        storable(given.get(keys.CLUSTER, "")),
        host,
        job,
        f"{zlib.crc32(source.encode()):x}{zlib.adler32(source.encode()):x}",
        zlib.crc32(repr(receiver).replace(str(given.get(keys.HOST)), "").encode()).to_bytes(4),
        keys.PID in given,
        given.get(keys.SIMULATED) in (True, "true"),
        given.get(SHARED) in (True, "true") and keys.PID not in given,
        zlib.crc32(storable(given.get(SHARING, "")).encode()) % 2**24,
        scheduler_state.SCHEDULER in given,
        lustre_servers.is_a_servers(resource),
    )


def _take(plan: _Plan, reports: Sequence[_Report]) -> int:
    """Frames of one layout are worked on as one table. Returns the number of unusable points."""
    layout = reports[0].frame.layout
    rows = np.array([report.frame.row for report in reports])
    times, cells = rows[:, layout.count : 2 * layout.count], rows[:, 2 * layout.count :]
    numbers = np.where(layout.float_cells, cells.view(np.float64), cells.view(np.int64))
    first_times: dict[int, float] = {}  # of each report that gave a point

    def add(place: int, channel: Channel, at: float, value: float) -> None:
        reports[place].samples.add(channel, at, value)
        first_times.setdefault(place, at)

    unusable = _take_channels(plan, reports, times, numbers, first_times) if plan.channels else 0
    for place, at in first_times.items():
        if _LEAST_INTERVAL <= (interval := reports[place].interval) <= _MOST_INTERVAL:
            reports[place].samples.add(plan.stated_interval, at, interval)
    if len(plan.sensors):
        readings, thresholds = (numbers[:, column] for column in plan.sensor_cells.T)
        overs = np.fmax.reduce(np.where(thresholds > 0, readings - thresholds, np.nan), axis=1)
        moments = _seconds(times[:, plan.sensors[0]]).tolist()
        for place, (at, over) in enumerate(zip(moments, overs.tolist(), strict=True)):
            if math.isfinite(over) and EARLIEST < at < LATEST:
                add(place, _HEAT, at, over)
    for channel, index in plan.marks:
        reported = _seconds(times[:, index]).tolist() if channel == END else [1.0] * len(reports)
        for place, marked in enumerate(numbers[:, layout.first_cell[index]].tolist()):
            if EARLIEST < marked < LATEST:
                add(place, channel, round(marked * 1e6) / 1e6, reported[place])
            else:
                unusable += 1
    for place, at in first_times.items():
        if (who := reports[place].who).simulated and who.job:
            reports[place].samples.add(_SIMULATED, at)
        elif who.tenants and not who.job:  # so that thinning keeps the readings at each handover
            reports[place].samples.add(TENANTS, at, who.tenants)
    return unusable


def _take_channels(
    plan: _Plan,
    reports: Sequence[_Report],
    times_ns: Words,
    numbers: Floats,
    first_times: dict[int, float],
) -> int:
    terms = numbers.take(plan.cells, axis=1) * plan.scales + plan.offsets
    values = np.add.reduceat(terms, plan.firsts, axis=1)
    if plan.has_largest:
        values = np.where(plan.largest, np.fmax.reduceat(terms, plan.firsts, axis=1), values)
    times = _seconds(times_ns[:, plan.timed_by])
    usable = (np.abs(values) < _LARGEST_VALUE) & (times > EARLIEST) & (times < LATEST)
    chosen = usable & ~(plan.sparse & (values == 0))
    table = zip(reports, chosen.all(axis=1).tolist(), times.tolist(), values.tolist(), strict=True)
    for place, (report, is_whole, own_times, own_values) in enumerate(table):
        who, samples = report.who, report.samples
        channels = plan.channels_from(who.receiver)
        if not is_whole:
            kept = chosen[place].tolist()
            channels = [*compress(channels, kept)]
            own_times, own_values = [*compress(own_times, kept)], [*compress(own_values, kept)]
        if plan.has_daos:
            # A rollup counts for the job alone; a process may be older than the job.
            began = float(report.frame.starts.max()) / 1e9 if who.is_process else 0.0
            channels = [
                Channel(c.quantity, c.member + who.source, 0.0, began, False, c.terms)
                if c.quantity[:5] == "daos_"
                else c
                for c in channels
            ]
        samples.channels += channels
        samples.times += own_times
        samples.values += own_values
        if own_times:
            first_times[place] = own_times[0]
    return usable.size - int(usable.sum())


def _seconds(times_ns: Words) -> Floats:
    """To the microsecond, as the marks are, so that a sample taken at a start is not before it."""
    return ((times_ns + np.uint64(500)) // np.uint64(1000)) / 1e6
