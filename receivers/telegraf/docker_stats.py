"""Docker's replies about a container as Telegraf's measurements."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from .fields import Measured

_BOTH = """active_anon active_file cache inactive_anon inactive_file mapped_file pgfault pgmajfault
    pgpgin pgpgout rss rss_huge unevictable writeback""".split()
_MEMORY = [*_BOTH, *(f"total_{name}" for name in _BOTH), "hierarchical_memory_limit"]
NETWORK = [
    f"{way}_{one}" for way in ("rx", "tx") for one in ("bytes", "packets", "errors", "dropped")
]
_BLKIO = {
    "io_service_bytes_recursive": "io_service_bytes_recursive_{}",
    "io_serviced_recursive": "io_serviced_recursive_{}",
    "io_queue_recursive": "io_queue_recursive_{}",
    "io_service_time_recursive": "io_service_time_recursive_{}",
    "io_wait_time_recursive": "io_wait_time_{}",
    "io_merged_recursive": "io_merged_recursive_{}",
    "io_time_recursive": "io_time_recursive",
    "sectors_recursive": "sectors_recursive",
}


def of_state(described: Any, now_ns: int, tags: dict[str, str]) -> Iterator[Measured]:
    state = described["State"]
    started, finished = (_time_ns(state.get(key)) for key in ("StartedAt", "FinishedAt"))
    fields = {"pid": state.get("Pid"), "exitcode": state.get("ExitCode")}
    fields |= {"oomkilled": int(bool(state.get("OOMKilled"))), "started_at": started}
    fields |= {"restart_count": described.get("RestartCount"), "finished_at": finished}
    if started:
        fields["uptime_ns"] = (finished if finished and finished >= started else now_ns) - started
    yield "docker_container_status", fields, tags
    if health := state.get("Health"):
        yield "docker_container_health", {"failing_streak": health.get("FailingStreak")}, tags


def of_stats(
    stats: Any, before: Any, each: Sequence[str], total: Sequence[str], tags: dict[str, str]
) -> Iterator[Measured]:
    """`before` is the `cpu_stats` of the last poll. `each` and `total` name kinds of device."""
    if (memory := stats.get("memory_stats") or {}).get("usage") is not None:
        yield "docker_container_mem", _memory(memory), tags
    cpu = stats.get("cpu_stats") or {}
    if "cpu" in total and cpu.get("system_cpu_usage"):
        yield "docker_container_cpu", _cpu(cpu, before), tags | {"cpu": "cpu-total"}
    per_cpu = cpu.get("cpu_usage", {}).get("percpu_usage") or []
    for number, used in enumerate(per_cpu[: cpu.get("online_cpus")] if "cpu" in each else ()):
        yield "docker_container_cpu", {"usage_total": used}, tags | {"cpu": f"cpu{number}"}
    networks = (stats.get("networks") or {}).items()
    disks: dict[str, dict[str, int]] = defaultdict(dict)
    for key, field in _BLKIO.items():
        for row in (stats.get("blkio_stats") or {}).get(key) or ():
            disks[f"{row['major']}:{row['minor']}"][field.format(row["op"].lower())] = row["value"]
    for kind, name, tag, devices in (
        ("network", "net", "network", {k: {f: own[f] for f in NETWORK} for k, own in networks}),
        ("blkio", "blkio", "device", disks),
    ):
        together: Counter[str] = Counter()
        for device, fields in devices.items():
            together.update(fields)
            if kind in each:
                yield f"docker_container_{name}", fields, tags | {tag: device}
        if kind in total:
            yield f"docker_container_{name}", together, tags | {tag: "total"}


def _memory(memory: Any) -> dict[str, Any]:
    parts, usage, limit = memory.get("stats") or {}, memory["usage"], memory.get("limit")
    caches = (parts.get(key, usage) for key in ("cache", "total_inactive_file", "inactive_file"))
    usage -= next((size for size in caches if size < usage), 0)
    fields = {name: parts.get(name) for name in _MEMORY}
    fields |= {
        "usage": usage,
        "limit": limit,
        "usage_percent": 100 * usage / limit if limit else None,
    }
    return fields | {"max_usage": memory.get("max_usage"), "fail_count": memory.get("failcnt")}


def _cpu(cpu: Any, before: Any) -> dict[str, Any]:
    usage = cpu["cpu_usage"]
    fields = {"usage_total": usage["total_usage"], "usage_system": cpu["system_cpu_usage"]}
    fields |= {name: usage.get(name) for name in ("usage_in_usermode", "usage_in_kernelmode")}
    fields |= {f"throttling_{name}": n for name, n in cpu.get("throttling_data", {}).items()}
    if before and before.get("system_cpu_usage"):
        used = usage["total_usage"] - before["cpu_usage"]["total_usage"]
        passed = cpu["system_cpu_usage"] - before["system_cpu_usage"]
        cpus = cpu.get("online_cpus") or len(usage.get("percpu_usage") or ())
        if passed > 0 and used >= 0:
            fields["usage_percent"] = 100 * cpus * used / passed
    return fields


def _time_ns(text: str | None) -> int | None:
    """Docker writes the year 1 for what has not happened."""
    if not text or text.startswith("0001"):
        return None
    return round(datetime.fromisoformat(text).timestamp() * 10**6) * 1000
