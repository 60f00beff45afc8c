"""Joins the scheduler's record of a run with what its nodes saw."""

from racktel.jobs.model import UNKNOWN, Job
from racktel.jobs.records import Record

_UNSEEN = Job(0, "")


def job_of(record: Record, seen: Job = _UNSEEN) -> Job:
    """The scheduler's word, filled in with what the nodes have `seen`."""
    # The nodes know of the end before the next poll of the accounting does.
    overtaken = record.end is None and seen.end is not None
    start = seen.start if record.start is None else record.start
    end = seen.end if overtaken else record.end
    until = seen.last_seen if end is None else end
    runtime = None if start is None or until is None else max(until - start, 0.0)
    if start is None and end is not None:
        runtime = 0.0  # cancelled while it waited
    nodes = record.nodes or seen.nodes
    partly_seen = 0 < (seen.nodes or 0) < (nodes or 0)
    given = _UNSEEN if partly_seen else seen  # a sum over some of the nodes is not the job's
    cpus = record.cpus or given.cpus or record.requested_cpus
    # Where memory is not scheduled, Slurm gives each node a token 1 MiB.
    memory = record.memory if (record.memory or 0) > (nodes or 1) * 2**20 else None
    metrics = {**_accounted_metrics(record, cpus, memory, runtime), **seen.metrics}
    if record.cpu_seconds and record.end is not None and partly_seen:
        metrics["cpu_seconds"] = record.cpu_seconds
    return Job(
        key=seen.key,
        id=record.id,
        raw_id=record.raw_id,
        cluster=record.cluster or seen.cluster,
        name=record.name or seen.name,
        user=record.user or seen.user,
        uid=seen.uid if record.uid is None else record.uid,
        account=record.account or seen.account,
        queue=record.queue or seen.queue,
        state=(seen.state if overtaken else record.state or seen.state) or UNKNOWN,
        exit_code=record.exit_code,
        cancelled_by=record.cancelled_by,
        submit=record.submit,
        start=start,
        end=end,
        last_seen=seen.last_seen,
        time_limit=record.time_limit,
        runtime=runtime,
        wait=None if start is None or record.submit is None else max(start - record.submit, 0.0),
        nodes=nodes,
        node_hours=None if runtime is None or not nodes else nodes * runtime / 3600,
        cpus=cpus,
        gpus=record.gpus or given.gpus,
        memory=memory or given.memory,
        nodelist=record.nodelist or seen.nodelist,
        shared=seen.shared,
        simulated=seen.simulated,
        metrics=metrics,
        findings=seen.findings,
        daos_io=seen.daos_io,
    )


def _accounted_metrics(
    record: Record, cpus: int | None, memory: int | None, runtime: float | None
) -> dict[str, float]:
    metrics = {}
    if record.cpu_seconds is not None and record.start is not None and record.end is not None:
        metrics["cpu_seconds"] = record.cpu_seconds
        if cpus and runtime:
            metrics["cpu_efficiency"] = 100 * record.cpu_seconds / (cpus * runtime)
    if record.max_rss:
        metrics["max_rss"] = record.max_rss / 2**30
        if memory and cpus == 1:  # with more tasks, the largest says little of their sum
            metrics["memory_efficiency"] = 100 * record.max_rss / memory
    if record.energy_joules:
        metrics["energy_kwh"] = record.energy_joules / 3.6e6
    return metrics
