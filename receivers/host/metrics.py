"""Telegraf's metrics. They keep its types and have no units, since either would rename them."""

from racktel.api import Metric


def _gauges(prefix: str, fields: dict[str, str], labels: str = "") -> dict[str, Metric]:
    return {
        field: Metric.gauge(
            f"{prefix}_{field}",
            "",
            description,
            labels=labels,
            integer=not field.startswith(("usage", "avg", "load")) and "percent" not in field,
        )
        for field, description in fields.items()
    }


def _counters(prefix: str, fields: dict[str, str], labels: str = "") -> dict[str, Metric]:
    return {
        field: Metric.counter(f"{prefix}_{field}", "", description, labels=labels)
        for field, description in fields.items()
    }


# In the order of the columns of /proc/stat.
CPU = _gauges(
    "cpu",
    {
        f"usage_{state}": f"Percent of time: {state}"
        for state in "user nice system idle iowait irq softirq steal guest guest_nice".split()
    },
    "cpu",
)

MEMINFO_KEYS = {
    "total": "MemTotal", "free": "MemFree", "available": "MemAvailable", "buffered": "Buffers",
    "shared": "Shmem", "active": "Active", "inactive": "Inactive", "dirty": "Dirty",
    "mapped": "Mapped", "slab": "Slab", "sreclaimable": "SReclaimable", "sunreclaim": "SUnreclaim",
    "page_tables": "PageTables", "commit_limit": "CommitLimit", "committed_as": "Committed_AS",
    "high_free": "HighFree", "high_total": "HighTotal", "low_free": "LowFree",
    "low_total": "LowTotal", "swap_cached": "SwapCached", "swap_free": "SwapFree",
    "swap_total": "SwapTotal", "vmalloc_chunk": "VmallocChunk", "vmalloc_total": "VmallocTotal",
    "vmalloc_used": "VmallocUsed", "write_back": "Writeback", "write_back_tmp": "WritebackTmp",
    "huge_page_size": "Hugepagesize", "huge_pages_total": "HugePages_Total",
    "huge_pages_free": "HugePages_Free",
}  # fmt: skip
MEM = _gauges(
    "mem",
    {
        field: key if key.startswith("HugePages_") else f"{key}, bytes"
        for field, key in MEMINFO_KEYS.items()
    }
    | {
        "cached": "Cached + SReclaimable, bytes",
        "used": "total - free - buffered - cached, bytes",
        "used_percent": "100 * used / total",
        "available_percent": "100 * available / total",
    },
)

NET = _counters(
    "net",
    {
        "bytes_recv": "Bytes received",
        "packets_recv": "Packets received",
        "err_in": "Errors in receiving",
        "drop_in": "Received packets dropped",
        "bytes_sent": "Bytes sent",
        "packets_sent": "Packets sent",
        "err_out": "Errors in sending",
        "drop_out": "Packets dropped before sending",
    },
    "interface",
)

DISK = _gauges(
    "disk",
    {
        "total": "Size, bytes",
        "free": "Bytes free for ordinary users",
        "used": "Bytes used",
        "used_percent": "100 * used / (used + free)",
        "inodes_total": "Inodes",
        "inodes_free": "Inodes free",
        "inodes_used": "Inodes used",
        "inodes_used_percent": "Percent of inodes used",
    },
    "path, device, fstype, mode, label",
)

# In the order of the columns of /proc/diskstats.
DISKIO = _counters(
    "diskio",
    {
        "reads": "Reads",
        "merged_reads": "Reads merged",
        "read_bytes": "Bytes read",
        "read_time": "Milliseconds spent reading",
        "writes": "Writes",
        "merged_writes": "Writes merged",
        "write_bytes": "Bytes written",
        "write_time": "Milliseconds spent writing",
        "iops_in_progress": "Requests in flight",
        "io_time": "Milliseconds busy",
        "weighted_io_time": "Milliseconds that requests waited, summed",
    },
    "name",
)

# In the order of the kernel's state numbers, from 1.
TCP_STATES = (
    "established syn_sent syn_recv fin_wait1 fin_wait2 time_wait close close_wait last_ack"
    " listen closing"
).split()
NETSTAT = _gauges(
    "netstat",
    {f"tcp_{state}": f"TCP sockets: {state}" for state in TCP_STATES}
    | {"tcp_none": "Other Unix sockets", "udp_socket": "UDP and Unix datagram sockets"},
)

ETHTOOL_LABELS = "interface, driver"
ETHTOOL = _gauges(
    "ethtool",
    {
        "speed": "Mb/s; -1 if unknown",
        "duplex": "0 half, 1 full, 255 unknown",
        "autoneg": "1 if autonegotiation is on",
        "link": "1 if the link is up",
    },
    ETHTOOL_LABELS,
)

KERNEL = _counters(
    "kernel",
    {
        "boot_time": "Seconds from 1970 to boot",
        "context_switches": "Context switches",
        "processes_forked": "Processes created",
        "interrupts": "Interrupts",
        "entropy_avail": "Bits of entropy",
    },
)

PRESSURE = _gauges(
    "pressure",
    {f"avg{span}": f"Percent of the last {span} s stalled" for span in (10, 60, 300)},
    "resource, type",
) | _counters("pressure", {"total": "Microseconds stalled"}, "resource, type")

SYSTEM = _gauges(
    "system",
    {f"load{span}": f"Load average over {span} min" for span in (1, 5, 15)}
    | {"n_cpus": "CPUs online"},
) | _counters("system", {"uptime": "Seconds since boot"})


NET_STACKED = Metric.gauge(
    "system.network.stacked",
    "",
    "1 for an interface whose traffic another device counts too; not Telegraf's",
    labels="interface",
    integer=True,
)
DISK_STACKED = Metric.gauge(
    "system.disk.stacked", "", "The same for a block device", labels="name", integer=True
)


def protocol_counter(field: str) -> Metric:
    return Metric.gauge(f"net_{field}", "", "From /proc/net/snmp", labels="interface", integer=True)


def driver_statistic(field: str) -> Metric:
    return Metric.gauge(
        f"ethtool_{field}", "", "A driver's statistic", labels=ETHTOOL_LABELS, integer=True
    )


ALL = (
    *(
        metric
        for table in (CPU, MEM, NET, DISK, DISKIO, NETSTAT, ETHTOOL, KERNEL, PRESSURE, SYSTEM)
        for metric in table.values()
    ),
    NET_STACKED,
    DISK_STACKED,
    protocol_counter("<protocol>_<name>"),
    driver_statistic("<statistic>"),
)
