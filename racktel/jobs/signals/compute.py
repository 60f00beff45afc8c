"""CPUs, memory and GPUs: what the scheduler hands out."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from racktel.jobs.signals.declaration import (
    Feed,
    Figure,
    JobSignal,
    average,
    counter,
    high_water,
    label_is,
    last_word,
    level,
    own,
    own_counter,
    peak,
    total,
)

if TYPE_CHECKING:
    from racktel.jobs.analysis.curves import Curve
    from racktel.jobs.analysis.host import HostCurves
    from racktel.jobs.analysis.usage import Usage

_ALL_CPUS = label_is("cpu", "cpu-total")
_SMALL_LIMIT = 32 * 2**30


def _cpu(host: HostCurves) -> Curve | None:
    if counted := host.get("job_cpu") or host.sum("cpu_user", "cpu_other"):
        return counted
    cpus = host.last("node_cpus")
    return host.weighted({"busy_share": cpus}) if cpus else None


def fills_its_node(limit: float | None, total: float | None) -> bool:
    """A node's reading holds the system's memory too, which would fill a small job's limit."""
    return not limit or limit >= min((total or math.inf) / 2, _SMALL_LIMIT)


def _memory(host: HostCurves) -> Curve | None:
    own = host.get("job_memory")
    if own or host.last("job_memory_peak"):
        return own
    is_fair = fills_its_node(host.memory_limit, host.last("node_memory_total"))
    return host.get("node_memory") if is_fair else None


def _memory_share(usage: Usage) -> float | None:
    peaks, limits = usage.peaks["memory_peak"], usage.memory_limits
    hosts = [host for host in peaks if host in limits]
    return sum(peaks[h] for h in hosts) / sum(limits[h] for h in hosts) if hosts else None


def _gpu(host: HostCurves) -> Curve | None:
    return host.sum(*(curve.scaled(1 / len(host.gpus)) for curve in host.gpus.values()))


def _gpu_memory(host: HostCurves) -> Curve | None:
    if host.last("job_gpus") is not None:
        return host.get("job_gpu_memory")
    if not host.gpus and (host.labels("job_gpu") or host.labels("node_gpu")):
        return None  # the node's GPUs are not this job's
    return host.first("job_gpu_memory", "node_gpu_memory")


def _mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None


CPU = JobSignal(
    "cpu",
    "CPU in use",
    "cores",
    quantities=[
        own_counter("job_cpu", Feed("job.cpu.time")),
        counter("cpu_user", cpu="user"),
        counter("cpu_other", cpu="nice system"),
        level(
            "busy_share",
            *(Feed(f"cpu_usage_{mode}", 0.01, _ALL_CPUS) for mode in ("user", "system", "nice")),
        ),
        last_word("job_cpus", Feed("job.cpu.count")),
        last_word(
            "node_cpus",
            Feed("cpu_usage_user", 0, lambda labels: not _ALL_CPUS(labels), offset=1),
            Feed("system_n_cpus", by="n_cpus"),
        ),
        high_water("load15", Feed("system_load15")),
    ],
    curve=_cpu,
    more_curves={"user": lambda host: host.get("cpu_user") or _cpu(host)},
    figures=[
        Figure("cpu_seconds", "CPU time", "s", total("cpu")),
        Figure("cpu_efficiency", "CPU efficiency", "%", lambda usage: usage.cpu_share()),
        Figure("avg_cpuusage", "CPU in use", "cores", average("user")),
        Figure("max_load15", "Highest 15-minute load", "", peak("load15")),
        Figure("node_imbalance", "Imbalance between nodes", "", lambda usage: usage.imbalance()),
        Figure(
            "time_imbalance",
            "Later CPU use over earlier",
            "",
            lambda usage: min(usage.slowdowns, default=None),
        ),
    ],
)
MEMORY = JobSignal(
    "memory",
    "Memory in use",
    "GiB",
    quantities=[
        own(high_water("job_memory", Feed("job.memory.usage"))),
        last_word("job_memory_peak", Feed("job.memory.peak")),
        last_word("job_memory_with_cache", Feed("job.memory.kernel_peak")),
        last_word("job_memory_possible_peak", Feed("job.memory.possible_peak")),
        last_word("job_memory_limit", Feed("job.memory.limit")),
        high_water("node_memory", Feed("mem_used")),
        last_word("node_memory_total", Feed("mem_total")),
    ],
    curve=_memory,
    figures=[
        Figure("memory_efficiency", "Memory efficiency", "%", _memory_share),
        Figure("max_rss", "Peak memory of the largest task", "GiB"),
        Figure("mem_hwm", "Peak memory on a node", "GiB", peak("memory_peak"), "memory"),
    ],
)
GPU = JobSignal(
    "gpu",
    "GPU utilisation",
    "%",
    quantities=[
        own(level("job_gpu", Feed("job.gpu.utilization", by="gpu"))),
        last_word("job_gpus", Feed("job.gpu.count")),
        level("node_gpu", Feed("gpu.utilization", by="gpu")),
    ],
    curve=_gpu,
    figures=[
        Figure(
            "gpu_efficiency", "GPU efficiency", "%", lambda usage: _mean([*usage.gpus.values()])
        ),
        Figure(
            "avg_gpuutil",
            "GPU utilisation, summed over a node",
            "%",
            lambda usage: _mean(usage.gpu_sums),
        ),
    ],
)
GPU_MEMORY = JobSignal(
    "gpu_memory",
    "GPU memory in use",
    "GiB",
    quantities=[
        own(high_water("job_gpu_memory", Feed("job.gpu.memory.usage"))),
        high_water("node_gpu_memory", Feed("gpu.memory.usage")),
    ],
    curve=_gpu_memory,
    figures=[Figure("gpu_mem_hwm", "Peak GPU memory on a node", "GiB", peak("gpu_memory"))],
)

# What a node says of a job's life. The analysis reads these itself.
LIFE = JobSignal(
    "life",
    "The job's life on a node",
    "",
    quantities=[
        own(level("job_company")),
        own_counter("job_company_time", Feed("job.shared.time")),
        own(level("job_suspended", Feed("job.suspended"))),
        own_counter("job_suspended_time", Feed("job.suspended.time")),
        own_counter("job_unwatched_time", Feed("job.unwatched.time")),
        last_word("job_latest_end", Feed("job.latest_end_time")),
        own_counter("job_node_time", Feed("job.node.time")),
        last_word("job_cpu_doubt", Feed("job.cpu.estimated_time")),
        last_word("job_interval", Feed("job.report.interval")),
        last_word("job_restarts", Feed("job.restarts")),
        last_word("job_nodes", Feed("job.node.count")),
        last_word("job_ended", Feed("job.ended", by="reason")),
        last_word("job_exit_status", Feed("job.exit.status")),
        last_word("job_exit_signal", Feed("job.exit.signal")),
        last_word("job_executable", Feed("job.executable.seen_time", by="executable")),
        last_word("job_gpu_names", Feed("job.gpu.info", by="gpu"), Feed("job.gpu.info", by="uuid")),
        last_word("job_oom_kills", Feed("job.memory.oom_kills")),
    ],
    plotted=False,
)

SIGNALS = LIFE, CPU, MEMORY, GPU, GPU_MEMORY
