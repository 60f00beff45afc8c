"""Picks what the job store needs out of a batch of metrics. The work is compiled once a layout."""

import math
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from racktel.caching import BoundedCache
from racktel.jobs.catalog import QUANTITIES
from racktel.jobs.file_systems import TargetHour
from racktel.jobs.identity import ORIGIN, SHARED, SHARING, Origin, origin_of, short_host, storable
from racktel.jobs.ingest import lustre_servers, scheduler_metrics, scheduler_state
from racktel.jobs.ingest.plan import ReadingPlan
from racktel.jobs.records import Capacity, Record
from racktel.jobs.signals.declaration import Whose
from racktel.jobs.stretches import Floats
from racktel.jobs.tracks import (
    EARLIEST,
    END,
    LATEST,
    NODE_PREFIX,
    TENANTS,
    Channel,
    Samples,
    info_channel,
    node_id,
)
from racktel.model import resource as keys
from racktel.model.batch import Batch
from racktel.model.layout import Frame, PerLayout
from racktel.model.resource import Resource
from racktel.model.template import Words
from racktel.model.varying import steady_frame

_LEAST_INTERVAL, _MOST_INTERVAL = 0.01, 86400  # that a source is believed
_HEAT = Channel("heat")
_SIMULATED = info_channel({"simulated": "true"})
_LARGEST_VALUE = 1e30
# What is kept of a node that has several jobs: its energy, and its file systems' latency.
_OF_A_SHARED_NODE = {
    "node_cpus",
    *(name for name, quantity in QUANTITIES.items() if quantity.whose is Whose.APPORTIONED),
    *(name for name, quantity in QUANTITIES.items() if quantity.is_kept_when_shared),
}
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


class Extractor:
    def __init__(self) -> None:
        self._plan = PerLayout(ReadingPlan)
        self._shared_plan = PerLayout(lambda layout: ReadingPlan(layout, _OF_A_SHARED_NODE))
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
    ) -> Iterator[tuple[Resource, _Who, Frame, ReadingPlan]]:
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
        alike: dict[ReadingPlan, list[_Report]] = {}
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
                if plan.stated_interval.member:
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


def _take(plan: ReadingPlan, reports: Sequence[_Report]) -> int:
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
    plan: ReadingPlan,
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
