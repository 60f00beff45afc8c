"""Which series of the cluster's metrics feed which quantities."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from racktel.jobs.quantities import DAOS_SIZES, LUSTRE_METADATA_CALLS

Labels: TypeAlias = Mapping[str, str]

_DAOS_MICROSECOND = 1.024e-6


class Rule(NamedTuple):
    quantity: str
    scale: float = 1.0
    where: Callable[[Labels], bool] = lambda labels: True
    by: str = ""  # a label whose values stay apart
    offset: float = 0.0  # added to each series; with a scale of 0 it counts them
    mean: bool = False  # of the series, instead of their sum


def _is(label: str, *values: str) -> Callable[[Labels], bool]:
    return lambda labels: labels.get(label) in values


def _is_whole_disk(labels: Labels) -> bool:
    """Partitions and stacked devices would count the same bytes again."""
    name = labels.get("name", "")
    if name.startswith(("nvme", "mmcblk")):
        return "p" not in name[4:]
    return not name[-1:].isdigit()


_SENT_OR_RECEIVED = _is("direction", "transmit", "receive")
_ALL_CPUS = _is("cpu", "cpu-total")

RULES: dict[str, list[Rule]] = {
    "job.cpu.time": [Rule("job_cpu")],
    "job.cpu.count": [Rule("job_cpus")],
    "job.memory.usage": [Rule("job_memory")],
    "job.memory.peak": [Rule("job_memory_peak")],
    "job.memory.limit": [Rule("job_memory_limit")],
    "job.io": [Rule("job_io")],
    "job.gpu.utilization": [Rule("job_gpu", by="gpu")],
    "job.gpu.memory.usage": [Rule("job_gpu_memory")],
    "cpu_usage_user": [
        Rule("busy_share", 0.01, _ALL_CPUS),
        Rule("node_cpus", 0, lambda labels: not _ALL_CPUS(labels), offset=1),
    ],
    "cpu_usage_system": [Rule("busy_share", 0.01, _ALL_CPUS)],
    "cpu_usage_nice": [Rule("busy_share", 0.01, _ALL_CPUS)],
    "system_n_cpus": [Rule("node_cpus", by="n_cpus")],
    "system_load15": [Rule("load15")],
    "mem_used": [Rule("node_memory")],
    "mem_total": [Rule("node_memory_total")],
    "net_bytes_recv": [Rule("ethernet")],
    "net_bytes_sent": [Rule("ethernet")],
    "diskio_read_bytes": [Rule("disk", where=_is_whole_disk)],
    "diskio_write_bytes": [Rule("disk", where=_is_whole_disk)],
    "infiniband.io": [Rule("fabric")],
    "infiniband.packets": [Rule("fabric_packets")],
    "lnet.io": [Rule("lnet", where=_SENT_OR_RECEIVED)],
    "lnet.messages": [Rule("lnet_messages", where=_SENT_OR_RECEIVED)],
    "lustre.client.io": [Rule(f"lustre_{d}", where=_is("direction", d)) for d in ("read", "write")],
    "lustre.client.operations": [
        Rule("lustre_metadata", where=_is("operation", *LUSTRE_METADATA_CALLS)),
        Rule("lustre_opens", where=_is("operation", "open", "close")),
        Rule("lustre_transfers", where=_is("operation", "read", "write")),
    ],
    "lustre.rpc.requests": [Rule(f"{s}_requests", where=_is("service", s)) for s in ("mdc", "osc")],
    "lustre.rpc.wait_time": [Rule(f"{s}_wait", where=_is("service", s)) for s in ("mdc", "osc")],
    "node_rapl_package_joules_total": [Rule("cpu_energy")],
    "node_rapl_dram_joules_total": [Rule("cpu_energy")],
    "node_cpu_core_throttles_total": [Rule("throttles")],
    "node_cpu_package_throttles_total": [Rule("throttles")],
    "node_hwmon_temp_celsius": [Rule("temperature")],
    "gpu.utilization": [Rule("node_gpu", by="gpu")],
    "gpu.memory.usage": [Rule("node_gpu_memory")],
    "gpu.energy": [Rule("gpu_energy")],
    "gpu.temperature": [Rule("temperature")],
    "redfish_power_powercontrol_power_consumed_watts": [Rule("power")],
    "redfish_thermal_temperatures_reading_celsius": [Rule("temperature")],
    "perf.cycles": [Rule("cycles")],
    "perf.instructions": [Rule("instructions")],
    "client_pool_xferred_fetch": [Rule("daos_read")],
    "client_pool_xferred_update": [Rule("daos_write")],
}
RULES |= {
    f"client_io_latency_{call}_{field}": [
        Rule(f"daos_{what}/{operation}/{size}", scale, _is("size", size)) for size in DAOS_SIZES
    ]
    for call, operation in (("fetch", "read"), ("update", "write"))
    for field, what, scale in (("samples", "count", 1.0), ("sum", "time", _DAOS_MICROSECOND))
}
RULES |= {
    f"client_dfs_ops_{call}": [Rule("daos_metadata")]
    for call in """chmod chown create getsize getxattr lsxattr mkdir open opendir readdir readlink
    rename rmxattr setattr setxattr stat symlink sync truncate unlink""".split()
}

# LIKWID's, by ClusterCockpit's usual names and by those of LIKWID's own groups. They are in
# millions unless their unit begins with G. A metric may come for several scopes; one is taken.
SCOPE_LABEL = "type"
RULES |= {
    name: [Rule(quantity, scale, by=SCOPE_LABEL, mean=quantity in ("clock", "cpi_level"))]
    for quantity, scale, names in (
        ("flop_rate", 1e6, "flops_any"),
        ("flop64_rate", 1e6, "flops_dp likwid_dp_mflop_per_s"),
        ("flop32_rate", 1e6, "flops_sp likwid_sp_mflop_per_s"),
        ("dram_rate", 1e6, "mem_bw likwid_memory_bandwidth_mbytes_per_s"),
        ("clock", 1e6, "clock likwid_clock_mhz"),
        ("cpi_level", 1, "cpi likwid_cpi"),
    )
    for name in names.split()
}

# The series of these are rivals, not parts: a BMC's power readings may contain each other.
LARGEST = frozenset({"power", "temperature"})

# A temperature, and its sensor's thresholds; the first that is set counts.
THRESHOLDS = {
    "redfish_thermal_temperatures_reading_celsius": (
        "redfish_thermal_temperatures_upper_threshold_noncritical",
        "redfish_thermal_temperatures_upper_threshold_critical",
    ),
    "node_hwmon_temp_celsius": ("node_hwmon_temp_crit_celsius",),
}
