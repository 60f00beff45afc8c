"""What a run needed of what it was given. Where that is in doubt, it errs on the high side."""

import math
from collections import Counter
from typing import TYPE_CHECKING

from racktel.jobs.model import ENDED, WELL_COVERED, Demand, Job
from racktel.jobs.records import Record

if TYPE_CHECKING:
    from racktel.jobs.analysis.usage import Usage

GIB = 2**30
_UNUSED_CORES, _UNUSED_GPU = 0.05, 0.01  # far under what makes a finding: these would be taken away
_UNUSED_MEMORY = 0.05  # of the fullest node's
_NOTHING = Demand()
_CUT_SHORT = frozenset({"failed", "node_failed", "out_of_memory", "timeout"})


def is_well_sampled(job: Job, figure: str) -> bool:
    return figure in job.coverage and job.coverage[figure].sampled >= WELL_COVERED


def has_finished(job: Job) -> bool:
    """Whether it did all of its work, as far as anyone can tell."""
    if job.state != ENDED:
        return job.state == "COMPLETED"
    return not any(one.code in _CUT_SHORT for one in job.standard_findings or job.findings)


def is_whole_node(job: Job, usual_cpus: int) -> bool | None:
    """Whether its memory came with its nodes. None: it has `usual_cpus` on each, and so may be."""
    cpus, demand = (job.cpus or 0) / (job.nodes or 1), job.demand or _NOTHING
    if demand.node_cpus and cpus >= demand.node_cpus:  # even if it overlapped with the next job
        return True
    if job.shared:
        return False
    if demand.node_cpus and cpus:
        return demand.has_no_limit
    if demand.was_rounded_up or demand.has_no_limit:
        return True
    return None if cpus >= usual_cpus or not cpus else False


def sampled_demand(job: Job, usage: "Usage") -> Demand:
    """`job` has its figures and their coverage."""
    memory = cores = nodes = gpus = None
    peaks = usage.peaks["memory_peak"]
    has_all_nodes = len(usage.hosts) >= (job.nodes or 0)
    has_all_peaks = len(peaks) == len(usage.hosts) and not usage.may_lack_peak
    if has_all_nodes and is_well_sampled(job, "mem_hwm") and has_all_peaks:
        memory = job.metrics["mem_hwm"] * GIB
    if has_all_nodes and is_well_sampled(job, "gpu_efficiency"):
        used = Counter(host for (host, _), mean in usage.gpus.items() if mean >= _UNUSED_GPU)
        gpus = max(used.values(), default=0) if len(usage.gpus) >= (job.gpus or 0) else None
    if is_well_sampled(job, "cpu_seconds") and len(usage.peaks["cpu"]) >= (job.nodes or 1):
        cores = max(usage.peaks["cpu"].values())
        if memory and not job.gpus:
            nodes = sum(
                mean >= _UNUSED_CORES or peaks[host] >= _UNUSED_MEMORY * memory
                for host, mean in usage.means["cpu"].items()
            )
    limits, totals = usage.memory_limits, usage.said["node_memory_total"]
    return Demand(
        memory=memory,
        is_memory_sampled=memory is not None,
        cores=cores,
        nodes=nodes,
        gpus=gpus,
        node_cpus=max(usage.said["node_cpus"].values(), default=None),
        has_no_limit=any(limit >= totals.get(host, math.inf) for host, limit in limits.items()),
    )


def demand_of(job: Job, record: Record | None, seen: Demand | None = None) -> Demand:
    """What was `seen` by its nodes, filled in with the scheduler's record."""
    seen = seen or _NOTHING
    if record is None:
        return seen
    memory = seen.memory if seen.is_memory_sampled else None
    if memory is None and (memory := _accounted_memory(record)):
        memory = max(memory, job.metrics.get("mem_hwm", 0) * GIB)
    elif memory and job.nodes == 1 and job.memory:  # accounting may have seen more
        memory = max(memory, job.metrics.get("memory_efficiency", 0) / 100 * job.memory)
    kind, _, count = record.gpu_types.partition("=")
    return Demand(
        memory=memory,
        is_memory_sampled=seen.is_memory_sampled,
        cores=seen.cores,
        gpus=seen.gpus,
        nodes=seen.nodes,
        node_cpus=seen.node_cpus,
        has_no_limit=seen.has_no_limit,
        tasks=record.concurrent_tasks or record.tasks,
        gpu_type=kind if count == str(record.gpus) else "",
        # Up to twice the CPUs may only be the other threads of the cores that it asked for.
        was_rounded_up=(record.cpus or 0) > 2 * (record.requested_cpus or math.inf),
    )


def _accounted_memory(record: Record) -> float | None:
    """The most that one node can have held. sacct has only the largest task, and their sum."""
    nodes, tasks, largest = record.nodes or 1, record.tasks, record.max_rss
    if record.end is None or not largest:
        return None
    if not record.used_memory:  # then each CPU may have had a task
        return largest * math.ceil(record.cpus / nodes) if record.cpus else None
    beside = max((record.concurrent_memory or 0) - record.used_memory, 0)
    if nodes == 1 or not tasks:
        return record.used_memory + beside
    is_even = not tasks % nodes and not (record.cpus or 0) % nodes
    on_a_node = tasks // nodes if is_even else max(tasks - nodes + 1, 1)
    return min(record.used_memory, largest * on_a_node) + beside
