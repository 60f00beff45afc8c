"""Joins the scheduler's record of a run with what its nodes saw. The better source wins."""

from collections.abc import Mapping
from dataclasses import replace

from racktel.jobs.analysis.host import Given
from racktel.jobs.catalog import MEMORY_PEAKS
from racktel.jobs.model import ENDED, RUNNING, UNKNOWN, WELL_COVERED, Basis, Coverage, Job
from racktel.jobs.records import Record

_UNSEEN = Job(0, "")
_ACCOUNTED = Coverage(0.0, Basis.ACCOUNTING)
_AGREEMENT = 0.02
_LAST_MOMENTS = 120.0  # seconds; a node may credit so much of one job's end to another's
_CPU = ("cpu_seconds", "cpu_efficiency")


def memory_of(record: Record) -> int | None:
    """Where memory is not scheduled, Slurm gives each node a token 1 MiB."""
    return record.memory if (record.memory or 0) > (record.nodes or 1) * 2**20 else None


def given_on_a_host(record: Record, hosts: int, said_cpus: list[float | None]) -> Given:
    """An even part of the allocation. The nodes' own counts of CPUs stand if they fit the total."""
    nodes, memory = max(record.nodes or 0, hosts), memory_of(record)
    cpus = record.cpus / nodes if record.cpus else None
    said = sum(filter(None, said_cpus)) * all(said_cpus)
    is_confirmed = said == record.cpus
    if is_confirmed or (hosts < nodes and 0 < said <= (record.cpus or 0) - (nodes - hosts)):
        cpus = None
    is_uneven = len(set(said_cpus)) > 1
    return Given(
        cpus,
        None if record.gpus is None else record.gpus / nodes,
        memory / nodes if memory and not is_uneven else None,
        record.suspended or 0.0,
        record.state == "SUSPENDED",
        is_confirmed,
    )


def job_of(record: Record, seen: Job = _UNSEEN) -> Job:
    """The scheduler's word, filled in with what the nodes have `seen`."""
    job = facts_of(record, seen)
    if seen.metrics:
        return with_best_figures(job, record)
    metrics = _accounted_metrics(record, job)
    # Quicker than `replace`, which matters for a million jobs.
    job.__dict__.update(metrics=metrics, coverage=dict.fromkeys(metrics, _ACCOUNTED))
    return job


def facts_of(record: Record, seen: Job) -> Job:
    """With the nodes' figures as they are."""
    # The nodes know of a start or an end before the next poll of the accounting does.
    overtaken = record.end is None and (
        seen.end is not None or (record.start is None and seen.start is not None)
    )
    start = seen.start if record.start is None else record.start
    end = seen.end if overtaken else record.end
    until = seen.last_seen if end is None else end
    suspended = record.suspended or None
    if record.end is None or record.suspended is None:
        suspended = max(suspended or 0, seen.suspended or 0) or None
    runtime = None if start is None or until is None else max(until - start - (suspended or 0), 0.0)
    if start is None and end is not None:
        runtime = 0.0  # cancelled while it waited
    nodes = record.nodes or seen.nodes
    partly_seen = 0 < (seen.nodes or 0) < (nodes or 0)
    given = _UNSEEN if partly_seen else seen  # a sum over some of the nodes is not the job's
    state = (seen.state if overtaken else record.state or seen.state) or UNKNOWN
    if record.end is not None and state in (RUNNING, UNKNOWN) and not record.state and seen.state:
        state = ENDED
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
        state=state,
        exit_code=(overtaken and seen.exit_code) or record.exit_code or seen.exit_code,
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
        cpus=record.cpus or given.cpus or record.requested_cpus,
        gpus=record.gpus or given.gpus,
        memory=memory_of(record) or given.memory,
        nodelist=record.nodelist or seen.nodelist,
        shared=seen.shared,
        simulated=seen.simulated,
        metrics=seen.metrics,
        findings=seen.findings,
        daos_io=seen.daos_io,
        coverage=seen.coverage,
        suspended=suspended,
        failed_node=record.failed_node or seen.failed_node,
        former_keys=seen.former_keys,
    )


def with_best_figures(
    job: Job,
    record: Record,
    share: float | None = None,
    with_cache: float | None = None,
    cpu_doubt: float = 0.0,
    has_one_cpu_count: bool = False,
) -> Job:
    """`job` has the nodes' figures. One with no coverage is from the first release.

    `share` is its mean part of its nodes, and `with_cache` the kernel's own peak of memory.
    `cpu_doubt` is by how much the nodes say that their CPU time may be off. If the job
    `has_one_cpu_count`, its `avg_cpuusage` is not user time alone, and falls with that count.
    """
    metrics, coverage = dict(job.metrics), dict(job.coverage)
    accounted = _accounted_metrics(record, job)

    def take(name: str, value: float, source: Basis = Basis.ACCOUNTING) -> None:
        metrics[name] = value
        seen = coverage.get(name, _ACCOUNTED)
        coverage[name] = replace(
            seen, source=source, has_hole=seen.has_hole and name in MEMORY_PEAKS
        )

    def is_covered(name: str) -> bool:
        return coverage.get(name, _ACCOUNTED).sampled >= WELL_COVERED

    cpu = {name: accounted[name] for name in _CPU if name in accounted}
    is_of_unknown_coverage = coverage.get("cpu_seconds", _ACCOUNTED) == _ACCOUNTED
    if is_of_unknown_coverage and _agree(metrics, cpu):  # accounting vouches for the whole run
        coverage |= dict.fromkeys(cpu, _ACCOUNTED)
    elif cpu and _cpu_is_better(job, cpu, is_covered("cpu_seconds"), cpu_doubt):
        for name, value in cpu.items():
            take(name, value)
        follows = "avg_cpuusage" in coverage and coverage["avg_cpuusage"].source != Basis.SAMPLES
        if (
            (follows or has_one_cpu_count)
            and "avg_cpuusage" in metrics
            and job.runtime
            and job.nodes
        ):
            take("avg_cpuusage", cpu["cpu_seconds"] / job.runtime / job.nodes)
    if "max_rss" in accounted:
        take("max_rss", accounted["max_rss"])
    # Slurm may count the page cache. A node that reports both peaks can tell it from need.
    if not (with_cache and is_covered("mem_hwm") and (record.max_rss or 0) <= 1.05 * with_cache):
        if "mem_hwm" in metrics and "max_rss" in accounted:
            accounted.setdefault("mem_hwm", accounted["max_rss"])
        if job.memory and record.max_rss and "memory_efficiency" in metrics:
            accounted.setdefault("memory_efficiency", 100 * record.max_rss / job.memory)
        for name in accounted.keys() & {"mem_hwm", "memory_efficiency"}:
            if accounted[name] > (1 + _AGREEMENT) * metrics.get(name, 0):
                take(name, accounted[name])
    if (energy := accounted.get("energy_kwh")) and not is_covered("energy_kwh"):
        if not job.shared and energy >= metrics.get("energy_kwh", 0) and record.end is not None:
            take("energy_kwh", energy)
        elif job.shared and share:  # Slurm gives each job the whole of its nodes' energy
            take("energy_kwh", energy * share, Basis.ESTIMATE)
    return replace(job, metrics=metrics, coverage=coverage)


def _agree(seen: Mapping[str, float], accounted: Mapping[str, float]) -> bool:
    return all(abs(seen.get(name, -1) - x) <= _AGREEMENT * x for name, x in accounted.items())


def _cpu_is_better(job: Job, accounted: dict[str, float], is_covered: bool, doubt: float) -> bool:
    """Whether accounting's is. It misses tasks that were killed, or started outside srun."""
    if "cpu_seconds" not in job.metrics:
        return True
    if is_covered and _agree(job.metrics, accounted):
        return False
    more = job.metrics["cpu_seconds"] - accounted["cpu_seconds"]
    if more <= (_AGREEMENT if is_covered else 0.1) * accounted["cpu_seconds"]:
        return True
    if more <= doubt and accounted["cpu_seconds"] > 0:  # a guess does not overrule it
        return True
    is_whole = job.state == "COMPLETED" and accounted["cpu_seconds"] > 0
    # Of a job that ended while its collector was away, the node can only estimate the rest.
    coverage = job.coverage.get("cpu_seconds")
    if is_whole and coverage and coverage.source is Basis.ESTIMATE:
        return True
    unseen = (1 - coverage.sampled) * (job.runtime or 0) if coverage else 0.0
    return is_whole and job.shared and more <= (_LAST_MOMENTS + unseen) * (job.cpus or 1)


def _accounted_metrics(record: Record, job: Job) -> dict[str, float]:
    metrics, memory = {}, memory_of(record)
    if record.cpu_seconds is not None and record.start is not None and record.end is not None:
        metrics["cpu_seconds"] = record.cpu_seconds
        if job.cpus and job.runtime:
            metrics["cpu_efficiency"] = 100 * record.cpu_seconds / (job.cpus * job.runtime)
    if record.max_rss:
        metrics["max_rss"] = record.max_rss / 2**30
    # With more tasks than one, the largest says little of their sum.
    if memory and (used := record.used_memory or (job.cpus == 1 and record.max_rss)):
        metrics["memory_efficiency"] = 100 * used / memory
    if record.energy_joules:
        metrics["energy_kwh"] = record.energy_joules / 3.6e6
    return metrics
