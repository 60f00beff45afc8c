"""Takes each job's own I/O out of what the `lustre_jobs` source reports on a server."""

from collections.abc import Iterator

import numpy as np

from racktel.jobs.file_systems import LUSTRE, TargetHour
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
_WATCHED = "lustre.target.watched"
_LARGEST_VALUE = 1e30


def _compile(layout: Layout) -> dict[int, tuple[str, str, Channel]]:
    """By a series' place, its job, uid and channel. Ids such as `bash.1000` are no scheduler's."""
    found = {}
    for index, series in enumerate(layout.series):
        quantity = _QUANTITIES.get(series.metric.name)
        if not quantity or series.ended or series.metric.kind > Kind.SUM:
            continue
        labels = {key: str(value) for key, value in series.attributes}
        job, uid = labels.get("jobid", ""), labels.get("uid", "")
        is_wanted = "operation" not in labels or labels.get("component") == "mdt"
        if is_wanted and uid and job[:1].isdecimal() and JOB_ID.fullmatch(job):
            names = (
                labels.get(key, "") for key in ("filesystem", "component", "target", "operation")
            )
            found[index] = job, storable(uid), Channel(quantity, storable("/".join(names)))
    return found


def _targets(layout: Layout) -> dict[int, tuple[str, str]]:
    found = {}
    for index, series in enumerate(layout.series):
        if series.metric.name == _WATCHED and not series.ended and series.metric.kind is Kind.GAUGE:
            labels = {key: storable(value) for key, value in series.attributes}
            found[index] = f"{LUSTRE}:{labels.get('filesystem')}", labels.get("target", "")[-7:]
    return found


_plan, _target_plan = PerLayout(_compile), PerLayout(_targets)


def is_a_servers(resource: Resource) -> bool:
    return "/lustre_jobs" in str(resource.attributes.get(INSTANCE))


def relevant(batch: Batch) -> Iterator[Part]:
    for resource, chunk in batch.parts:
        if not is_a_servers(resource):
            continue
        frame = frame_of(chunk)
        if places := [*_plan(frame.layout), *_target_plan(frame.layout)]:
            used = np.zeros(frame.layout.count, np.bool_)
            used[places] = True
            yield resource, subset(frame, used)


def samples_in(batch: Batch) -> Iterator[Samples]:
    for resource, chunk in batch.parts:
        if not is_a_servers(resource):
            continue
        frame, by_job = frame_of(chunk), dict[tuple[str, str], Samples]()
        server = SERVER_PREFIX + short_host(resource.attributes.get(HOST, ""))
        cluster = storable(resource.attributes.get(CLUSTER, ""))
        values = frame.numbers()[frame.layout.first_cell[: frame.layout.count]].tolist()
        times = (frame.times / 1e9).tolist()
        for index, (job, uid, channel) in _plan(frame.layout).items():
            if EARLIEST < times[index] < LATEST and 0 <= values[index] < _LARGEST_VALUE:
                if (job, uid) not in by_job:
                    by_job[job, uid] = Samples(job, cluster, f"{server}\t{uid}")
                by_job[job, uid].add(channel, times[index], values[index])
        yield from by_job.values()


def targets_in(batch: Batch) -> Iterator[TargetHour]:
    for resource, chunk in batch.parts:
        if is_a_servers(resource) and (plan := _target_plan((frame := frame_of(chunk)).layout)):
            values, times = frame.numbers()[frame.layout.first_cell[[*plan]]], frame.times / 1e9
            for (index, (name, target)), value in zip(plan.items(), values, strict=True):
                yield TargetHour(name, int(times[index] // 3600), target, bool(value))
