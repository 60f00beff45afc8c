"""The `job_labels` processor."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from racktel.api import (
    Batch,
    BoundedCache,
    Context,
    Duration,
    Frame,
    Layout,
    PerLayout,
    Processor,
    Resource,
    Settings,
    Signal,
    frame_of,
    setting,
)
from racktel.component.accounts import UNCONFIRMED, WITNESSES
from racktel.component.budget import current_claim
from racktel.component.known_names import FirstHeard
from racktel.jobs import identity
from racktel.jobs.identity import DFUSE, SHARED, Origin, origin_of, same_host, short_host
from racktel.jobs.node import presence
from racktel.model.batch import Chunk, Part
from racktel.model.resource import (
    CLUSTER,
    DAOS_JOB,
    HOST,
    INSTANCE,
    JOB,
    PID,
    SERVICE,
    local_host_name,
)
from racktel.model.varying import Varying, steady_frame

_MAX_HOSTS = 200_000
_MAX_JOBS_A_HOST = 1024
_MAX_LAYOUTS = 64  # of one resource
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
    away_since: float = math.inf  # suspended, or with no processes there


@dataclass(slots=True)
class _Subject:
    """A resource, and what it was last given."""

    resource: Resource  # with its user, so that later tiers can tell a node's users apart
    host: str
    short_host: str
    cluster: str
    is_local: bool
    takes_label: bool
    is_nodes_own: bool  # read by a collector on that host
    user: int | None = None
    jobs: frozenset[str] = _NO_JOBS
    labelled: Resource | None = None
    time_ns: int = 0
    # What has passed under that name, and when last. One resource's series come in many batches.
    layouts: dict[Layout, int] = field(default_factory=dict)


class JobLabelsProcessor(Processor[JobLabelsSettings]):
    """Sets `job.id` on a host's metrics while one job has it, and `job.shared` while several do.

    This host's jobs come from the `jobs` receiver; other hosts' from their passing `job.info`.
    """

    reads_items = False
    signals = frozenset({Signal.METRICS})

    def __init__(self, settings: JobLabelsSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._subjects: BoundedCache[Resource, _Subject] = BoundedCache(_CACHE_BYTES)
        # By short host name, then by (host, cluster, job).
        self._runs: BoundedCache[str, dict[tuple[str, str, str], _Run]]
        self._runs = BoundedCache(_MAX_HOSTS, patience=math.inf)
        self._local: presence.KnowsLocalJobs | None = None
        self._nodes = FirstHeard()

    def validate(self) -> None:
        """A reload calls this again, so a replaced source is found."""
        sources = (c for c in self.context.components if isinstance(c, presence.KnowsLocalJobs))
        before, self._local = self._local, next(sources, None)
        if (before is None) != (self._local is None):
            self._subjects.shrink(0)

    async def start(self) -> None:
        WITNESSES.append(self)

    async def stop(self) -> None:
        if self in WITNESSES:
            WITNESSES.remove(self)

    @property
    def is_on_node(self) -> bool:
        return self._local is not None

    def account_of(self, author: tuple[str, str]) -> str:
        """When names must make way, real jobs and nodes do not answer for invented ones."""
        host, job = author[0].lower(), author[1]
        name = short_host(host)
        if (local := self._local) and same_host(host, self._own_host):
            runs = local.job_runs() if job and isinstance(local, presence.KnowsLocalRuns) else ()
            is_job = any(run.id == job for run in runs)
        else:
            is_job = any(key[2] == job for key in self._runs.get(name) or ())
            if not is_job and hash(name) not in self._nodes:
                return UNCONFIRMED
        return f"{name}/{job}" if is_job else name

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
        renamed: set[Resource] = set()
        user = claim.user if self._local and (claim := current_claim()) else None
        for resource, chunk in batch.parts:
            subject = self._subject(resource)
            if user is not None and user != subject.user:  # two can run the same program
                subject.user, subject.resource = user, resource.sent_by(user)
                subject.labelled = subject.labelled and _labelled(subject.resource, subject.jobs)
            if subject.is_nodes_own:
                self._nodes.note(hash(subject.short_host), 0)
            if not subject.takes_label:
                parts.append((subject.resource, chunk))
                continue
            labelled, markers = self._label(subject, chunk)
            if markers:
                ends += markers
                renamed.add(resource)
            if resource in renamed and _has_ended(steady_frame(chunk).layout):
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
        takes_label &= SHARED not in attributes
        cluster, is_own = str(attributes.get(CLUSTER, "")), identity.is_nodes_own(attributes)
        subject = _Subject(resource, host, short_host(host), cluster, is_local, takes_label, is_own)
        return self._subjects.put(resource, subject, 400 + 2 * len(resource.fields))

    def _label(self, subject: _Subject, chunk: Chunk) -> tuple[Resource, list[Part]]:
        """Its new name and, if that has changed, the markers that end all series of the old."""
        local = self._local if subject.is_local else None
        runs = None if local else self._runs.get(subject.short_host)
        if not (local or runs or subject.jobs or isinstance(chunk, Frame | Varying)):
            subject.labelled = subject.labelled or _labelled(subject.resource, _NO_JOBS)
            return subject.labelled, []  # a host that runs no jobs is not worth decoding
        frame = steady_frame(chunk)
        time_ns = int(frame.times[0]) if frame.items else subject.time_ns
        if local:
            jobs = local.local_jobs
        else:
            jobs = frozenset(self._jobs_at(subject, runs or {}, time_ns / 1e9))
        labelled = subject.labelled
        markers: list[Part] = []
        if labelled is None or jobs != subject.jobs:
            labelled = _labelled(subject.resource, jobs)
            if not local and 0 < time_ns < subject.time_ns:
                return labelled, []  # it is late, and says nothing about the present
            if subject.labelled and labelled != subject.labelled:
                known = subject.layouts or {frame.layout: subject.time_ns}
                ends = _end_markers(known, frame.layout, time_ns)
                markers = [(subject.labelled, end) for end in ends]
                subject.layouts = {}
            subject.jobs, subject.labelled = jobs, labelled
        subject.time_ns = max(subject.time_ns, time_ns)
        if not _has_ended(frame.layout):
            subject.layouts.pop(frame.layout, None)  # so that the longest unseen come first
            newest = frame.times.item(frame.times.argmax()) if frame.items else time_ns
            subject.layouts[frame.layout] = newest  # an end must follow all of its points
            if len(subject.layouts) > _MAX_LAYOUTS:
                del subject.layouts[next(iter(subject.layouts))]
        return labelled, markers

    def _jobs_at(
        self, subject: _Subject, runs: dict[tuple[str, str, str], _Run], moment: float
    ) -> Iterator[str]:
        oldest = time.monotonic() - self.settings.expiration
        for (host, cluster, job), run in runs.items():
            elsewhere = cluster and subject.cluster and cluster != subject.cluster
            if run.heard_at > oldest and run.start <= moment <= min(run.end, run.away_since):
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
            if values.get(presence.NODE_SHARE) == 0:
                runs[key].away_since = min(run.away_since if run else math.inf, moment)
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
    if isinstance(chunk, Frame | Varying):
        return steady_frame(chunk).layout.scope.name == presence.SCOPE
    return _SCOPE in chunk.data[:64]  # the scope's name comes first, and decoding is costly


def _labelled(resource: Resource, jobs: frozenset[str]) -> Resource:
    attributes = dict(resource.attributes)
    if len(jobs) == 1:
        if JOB in attributes:
            attributes.setdefault(DAOS_JOB, attributes[JOB])
        [attributes[JOB]] = jobs
        attributes.pop(identity.ORIGIN, None)
        if SERVICE in attributes and JOB not in resource.attributes:
            # So that the job does not answer for its faults.
            return resource.with_attributes(attributes).with_job_of_host()
    elif jobs and (PID not in attributes or attributes.get(JOB) == DFUSE):
        attributes[SHARED] = True
        attributes[identity.SHARING] = ",".join(sorted(jobs))
    elif origin_of(attributes) is Origin.COMMAND:
        attributes[identity.ORIGIN] = identity.BY_COMMAND  # `rollup` drops what shows it now
    else:
        return resource
    return resource.with_attributes(attributes)


def _end_markers(layouts: dict[Layout, int], arriving: Layout, time_ns: int) -> Iterator[Frame]:
    """Just before the new point: a backend that ignores `job.id` sees both as one series."""
    done: set[object] = set()
    for layout, last_ns in reversed(layouts.items()):
        left = [s for s in layout.series if (s.metric.name, s.attributes) not in done]
        done.update((series.metric.name, series.attributes) for series in left)
        if left:
            ended = (layout if len(left) == layout.count else Layout(layout.scope, left)).ended
            moment = last_ns + _MILLISECOND  # its next point may be on its way, and be older
            if layout is arriving:
                moment = max(moment, time_ns - _MILLISECOND)
            yield ended.frame(np.zeros(ended.cells, np.uint64), moment)
