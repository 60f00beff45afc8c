"""The `job_labels` processor."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from racktel.api import (
    Batch,
    BoundedCache,
    Context,
    Duration,
    Frame,
    PerLayout,
    Processor,
    Resource,
    Settings,
    Signal,
    frame_of,
    setting,
)
from racktel.jobs.identity import DFUSE, Origin, origin_of, same_host, short_host
from racktel.jobs.node import presence
from racktel.model.batch import Chunk, Part
from racktel.model.resource import CLUSTER, DAOS_JOB, HOST, INSTANCE, JOB, PID, local_host_name

_MAX_HOSTS = 200_000
_MAX_JOBS_A_HOST = 1024
_CACHE_BYTES = 64 * 2**20
_MILLISECOND = 10**6
_SCOPE = presence.SCOPE.encode()
_NO_JOBS: frozenset[str] = frozenset()

_has_ended = PerLayout(lambda layout: all(one.ended for one in layout.series))


class JobLabelsSettings(Settings):
    expiration: Duration = setting(
        "A job on another host is forgotten after this long with no `job.info`.",
        default=Duration(900),
    )


@dataclass(slots=True)
class _Run:
    """A job on another host."""

    heard_at: float
    start: float = -math.inf
    end: float = math.inf
    time: float = -math.inf  # of the report that said so


@dataclass(slots=True)
class _Subject:
    """A resource, and what it was last given."""

    host: str
    short_host: str
    cluster: str
    is_local: bool
    takes_label: bool
    job: str = ""
    shared: bool = False
    labelled: Resource | None = None
    time_ns: int = 0


class JobLabelsProcessor(Processor[JobLabelsSettings]):
    """Sets `job.id` on a host's metrics while one job has it, and `job.shared` while several do.

    This host's jobs come from the `jobs` receiver; other hosts' from their passing `job.info`.
    """

    signals = frozenset({Signal.METRICS})

    def __init__(self, settings: JobLabelsSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._subjects: BoundedCache[Resource, _Subject] = BoundedCache(_CACHE_BYTES)
        # By short host name, then by (host, cluster, job).
        self._runs: BoundedCache[str, dict[tuple[str, str, str], _Run]] = BoundedCache(_MAX_HOSTS)
        self._local: presence.KnowsLocalJobs | None = None

    def validate(self) -> None:
        """A reload calls this again, so a replaced source is found."""
        sources = (c for c in self.context.components if isinstance(c, presence.KnowsLocalJobs))
        before, self._local = self._local, next(sources, None)
        if (before is None) != (self._local is None):
            self._subjects.shrink(0)

    @cached_property
    def _own_host(self) -> str:
        return local_host_name().lower()

    def process(self, batch: Batch) -> Batch:
        if batch.signal is not Signal.METRICS:
            return batch
        for resource, chunk in batch.parts:
            if _is_job_report(chunk) and JOB in resource.attributes:
                self._learn(resource, frame_of(chunk))
        ends: list[Part] = []
        parts: list[Part] = []
        former: dict[Resource, tuple[Resource, int]] = {}
        for resource, chunk in batch.parts:
            subject = self._subject(resource)
            if not subject.takes_label:
                parts.append((resource, chunk))
                continue
            labelled = self._label(resource, subject, chunk, former)
            if resource in former:
                frame = frame_of(chunk)
                ends.append(_end_marker(frame, *former[resource]))
                if _has_ended(frame.layout):
                    continue  # these series never had the new label
            parts.append((labelled, chunk))
        return batch.with_parts(ends + parts)

    def _subject(self, resource: Resource) -> _Subject:
        if known := self._subjects.get(resource):
            return known
        attributes = resource.attributes
        host = str(attributes.get(HOST, "")).lower()
        is_local = self._local is not None and (not host or same_host(host, self._own_host))
        if is_local:
            takes_label = origin_of(attributes) is not Origin.NAMED
        else:
            # A host's own collector knows better, and sooner, than we do.
            from_itself = str(attributes.get(INSTANCE, "")).lower().startswith(f"{host}/")
            takes_label = bool(host) and not from_itself and JOB not in attributes
        takes_label &= presence.SHARED not in attributes
        subject = _Subject(
            host, short_host(host), str(attributes.get(CLUSTER, "")), is_local, takes_label
        )
        return self._subjects.put(resource, subject, 400 + 2 * len(resource.fields))

    def _label(
        self,
        resource: Resource,
        subject: _Subject,
        chunk: Chunk,
        former: dict[Resource, tuple[Resource, int]],
    ) -> Resource:
        """If its job has changed, `former` gets what it was called and when it was last seen."""
        time_ns = int(chunk.times[0]) if isinstance(chunk, Frame) else 0
        if subject.is_local and self._local:
            jobs = self._local.local_jobs
        elif runs := self._runs.get(subject.short_host):
            time_ns = int(frame_of(chunk).times[0])
            jobs = frozenset(self._jobs_at(subject, runs, time_ns / 1e9))
        else:
            jobs = _NO_JOBS
        job = next(iter(jobs)) if len(jobs) == 1 else ""
        shared = len(jobs) > 1
        labelled = subject.labelled
        if labelled is None or (job, shared) != (subject.job, subject.shared):
            labelled = _labelled(resource, job, shared)
            if not subject.is_local and 0 < time_ns < subject.time_ns:
                return labelled  # it is late, and says nothing about the present
            if subject.labelled and labelled != subject.labelled:
                former[resource] = subject.labelled, subject.time_ns
            subject.job, subject.shared, subject.labelled = job, shared, labelled
        subject.time_ns = max(subject.time_ns, time_ns)
        return labelled

    def _jobs_at(
        self, subject: _Subject, runs: dict[tuple[str, str, str], _Run], moment: float
    ) -> Iterator[str]:
        oldest = time.monotonic() - self.settings.expiration
        for (host, cluster, job), run in runs.items():
            elsewhere = cluster and subject.cluster and cluster != subject.cluster
            if run.heard_at > oldest and run.start <= moment <= run.end:
                if same_host(host, subject.host) and not elsewhere:
                    yield job

    def _learn(self, resource: Resource, frame: Frame) -> None:
        subject = self._subject(resource)
        if subject.is_local or not subject.host or frame.layout.scope.name != presence.SCOPE:
            return
        layout, numbers = frame.layout, frame.numbers()
        series = zip(layout.series, layout.first_cell.tolist(), strict=False)
        values = {one.metric.name: float(numbers[cell]) for one, cell in series if not one.ended}
        runs = self._runs.get(subject.short_host) or {}
        key = subject.host, subject.cluster, str(resource.attributes[JOB])
        moment, now, run = int(frame.times[0]) / 1e9, time.monotonic(), runs.get(key)
        if run and moment < run.time:
            return
        if presence.INFO in values:
            start = values.get(presence.START_TIME, -math.inf)
            runs.pop(key, None)  # so that the longest silent come first
            runs[key] = _Run(now, start, values.get(presence.END_TIME, math.inf), moment)
        elif run and presence.END_TIME in values:
            run.end, run.time = values[presence.END_TIME], moment
        # `job.info` alone also ends when its attributes change; then its successor has this time.
        elif (
            run and moment > run.time and any(s.metric.name == presence.INFO for s in layout.series)
        ):
            run.end = min(run.end, moment)
        while runs:
            first = next(iter(runs))
            is_fresh = runs[first].heard_at > now - self.settings.expiration
            if is_fresh and len(runs) <= _MAX_JOBS_A_HOST:
                break
            del runs[first]
        self._runs.put(subject.short_host, runs, 1 + len(runs) // 4)


def _is_job_report(chunk: Chunk) -> bool:
    if isinstance(chunk, Frame):
        return chunk.layout.scope.name == presence.SCOPE
    return _SCOPE in chunk.data[:64]  # the scope's name comes first, and decoding is costly


def _labelled(resource: Resource, job: str, shared: bool) -> Resource:
    attributes = dict(resource.attributes)
    if job:
        if JOB in attributes:
            attributes.setdefault(DAOS_JOB, attributes[JOB])
        attributes[JOB] = job
    elif shared and (PID not in attributes or attributes.get(JOB) == DFUSE):
        attributes[presence.SHARED] = True
    else:
        return resource
    return resource.with_attributes(attributes)


def _end_marker(frame: Frame, resource: Resource, last_ns: int) -> Part:
    """Just before the new point: a backend that ignores `job.id` sees both as one series."""
    time_ns = int(frame.times[0])
    if time_ns - _MILLISECOND > last_ns:
        time_ns -= _MILLISECOND
    ended = frame.layout if _has_ended(frame.layout) else frame.layout.ended
    return resource, ended.frame(frame.values * 0, time_ns, frame.starts)
