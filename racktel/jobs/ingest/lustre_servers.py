"""Takes each job's own I/O out of what the `lustre_jobs` source reports on a server."""

from collections.abc import Iterator

import numpy as np

from racktel.jobs.identity import JOB_ID, short_host, storable
from racktel.jobs.tracks import EARLIEST, LATEST, SERVER_PREFIX, Channel, Samples
from racktel.model.batch import Batch, Part, frame_of
from racktel.model.layout import Layout, PerLayout
from racktel.model.resource import CLUSTER, HOST, INSTANCE, Resource
from racktel.model.series import Kind
from racktel.model.subsets import subset

_QUANTITIES = {
    "lustre_job_read_bytes_total": "lustre_served_read",
    "lustre_job_write_bytes_total": "lustre_served_write",
    "lustre_job_stats_total": "lustre_served_metadata",
}
_LARGEST_VALUE = 1e30


def _compile(layout: Layout) -> dict[int, tuple[str, Channel]]:
    """By a series' place, its job and channel. Ids such as `bash.1000` are no scheduler's."""
    found = {}
    for index, series in enumerate(layout.series):
        quantity = _QUANTITIES.get(series.metric.name)
        if not quantity or series.ended or series.metric.kind > Kind.SUM:
            continue
        labels = {key: str(value) for key, value in series.attributes}
        job = labels.get("jobid", "")
        is_wanted = "operation" not in labels or labels.get("component") == "mdt"
        if is_wanted and job[:1].isdecimal() and JOB_ID.fullmatch(job):
            names = (
                labels.get(key, "") for key in ("filesystem", "component", "target", "operation")
            )
            found[index] = job, Channel(quantity, storable("/".join(names)))
    return found


_plan = PerLayout(_compile)


def _is_a_servers(resource: Resource) -> bool:
    return "/lustre_jobs" in str(resource.attributes.get(INSTANCE))


def relevant(batch: Batch) -> Iterator[Part]:
    for resource, chunk in batch.parts:
        if _is_a_servers(resource) and (plan := _plan((frame := frame_of(chunk)).layout)):
            used = np.zeros(frame.layout.count, np.bool_)
            used[[*plan]] = True
            yield resource, subset(frame, used)


def samples_in(batch: Batch) -> Iterator[Samples]:
    for resource, chunk in batch.parts:
        if not _is_a_servers(resource):
            continue
        frame, by_job = frame_of(chunk), dict[str, Samples]()
        server = SERVER_PREFIX + short_host(resource.attributes.get(HOST, ""))
        cluster = storable(resource.attributes.get(CLUSTER, ""))
        values = frame.numbers()[frame.layout.first_cell[: frame.layout.count]].tolist()
        times = (frame.times / 1e9).tolist()
        for index, (job, channel) in _plan(frame.layout).items():
            if EARLIEST < times[index] < LATEST and 0 <= values[index] < _LARGEST_VALUE:
                own = by_job.get(job) or by_job.setdefault(job, Samples(job, cluster, server))
                own.add(channel, times[index], values[index])
        yield from by_job.values()
