"""What the `spdk` source reports, keyed by the field of the reply that holds it."""

from racktel.api import Metric

OPERATIONS = ("read", "write", "unmap", "copy")


def _opi(field: str, description: str) -> Metric:
    # As Telegraf sends them: float gauges with no unit, or Prometheus would rename them.
    return Metric.gauge(f"dpu_{field}", "", description, labels="name, url")


def _gauge(name: str, unit: str, description: str, labels: str, integer: bool = True) -> Metric:
    return Metric.gauge(f"spdk.{name}", unit, description, labels=labels, integer=integer)


def _counter(name: str, unit: str, description: str, labels: str) -> Metric:
    return Metric.counter(f"spdk.{name}", unit, description, labels=labels, integer=unit != "s")


IOSTAT = {
    field: _opi(field, description)
    for operation, past in zip(OPERATIONS, ("read", "written", "unmapped", "copied"), strict=True)
    for field, description in {
        f"bytes_{past}": f"Bytes {past}",
        f"num_{operation}_ops": f"Successful {operation} operations",
        f"{operation}_latency_ticks": f"Total {operation} latency in ticks",
        f"max_{operation}_latency_ticks": f"Longest {operation} in ticks",
        f"min_{operation}_latency_ticks": f"Shortest {operation} in ticks",
    }.items()
} | {
    "queue_depth": _opi("queue_depth", "I/Os in flight; needs queue depth sampling"),
    "queue_depth_polling_period": _opi("queue_depth_polling_period", "In microseconds"),
    "io_time": _opi("io_time", "Microseconds with I/O in flight"),
    "weighted_io_time": _opi("weighted_io_time", "The same, weighted by queue depth"),
}
GEOMETRY = {
    "num_blocks": _opi("num_blocks", "Size in blocks"),
    "block_size": _opi("block_size", "Bytes in a block"),
}

INFO = _gauge("info", "", "Always 1", "version")
BDEV_INFO = _gauge("bdev.info", "", "Always 1", "name, uuid, product, alias")
_BY_OPERATION = "name, operation"
OPERATION_TIME = _counter("bdev.operation_time", "s", "Total latency", _BY_OPERATION)
LATENCY_MAX = _gauge("bdev.latency.max", "s", "Longest latency", _BY_OPERATION, False)
LATENCY_MIN = _gauge("bdev.latency.min", "s", "Shortest latency", _BY_OPERATION, False)
ERRORS = _counter("bdev.errors", "{error}", "Failed I/Os", "name")
ERRORS_BY_STATUS = _counter("bdev.status_errors", "{error}", "Failed I/Os", "name, status")
NVME_ERRORS = _counter("bdev.nvme_errors", "{error}", "NVMe completions in error", "name, status")
LATENCY = Metric.histogram(
    "spdk.bdev.latency", "s", "I/O latency, for bdevs whose histogram is enabled", labels="name"
)

REACTOR_TIME = _counter("reactor.time", "s", "Time busy or idle", "core, state")
REACTOR_THREADS = _gauge("reactor.threads", "{thread}", "Threads on the reactor", "core")
THREAD_TIME = _counter("thread.time", "s", "Time busy or idle", "thread, id, state")
THREAD_POLLERS = _gauge("thread.pollers", "{poller}", "Pollers", "thread, id, kind")

NVMF = {
    "admin_qpairs": _counter("nvmf.admin_qpairs.opened", "", "Admin queues ever opened", "group"),
    "io_qpairs": _counter("nvmf.io_qpairs.opened", "", "I/O queues ever opened", "group"),
    "current_admin_qpairs": _gauge("nvmf.admin_qpairs", "", "Open admin queues", "group"),
    "current_io_qpairs": _gauge("nvmf.io_qpairs", "", "Open I/O queues", "group"),
    "pending_bdev_io": _counter("nvmf.queued_requests", "", "Requests that had to wait", "group"),
    "completed_nvme_io": _counter("nvmf.completed_requests", "", "Requests completed", "group"),
}
NVMF_RDMA = {
    field: _counter(f"nvmf.rdma.{field}", "", description, "group, device")
    for field, description in {
        "requests": "Requests",
        "completions": "Completions",
        "polls": "Polls",
        "idle_polls": "Polls that found nothing",
        "pending_free_request": "Waits for a free request",
    }.items()
}
SUBSYSTEM = {
    "namespaces": _gauge("nvmf.subsystem.namespaces", "", "Namespaces", "nqn"),
    "listen_addresses": _gauge("nvmf.subsystem.listeners", "", "Addresses listened on", "nqn"),
}
NVME_TRANSPORT = {
    field: _counter(f"nvme.transport.{field}", "", description, "thread, transport")
    for field, description in {
        "submitted_requests": "Requests submitted by this host",
        "queued_requests": "Requests that had to wait",
        "polls": "Polls",
        "idle_polls": "Polls that found nothing",
    }.items()
}

LVSTORE = {
    "total_data_clusters": _gauge("lvstore.size", "By", "Capacity", "name"),
    "free_clusters": _gauge("lvstore.free", "By", "Space not allocated", "name"),
}
RAID = {
    "num_base_bdevs": _gauge("raid.members", "", "Members it should have", "name, level"),
    "num_base_bdevs_discovered": _gauge("raid.members_present", "", "Members found", "name, level"),
}
RAID_DEGRADED = _gauge("raid.degraded", "", "1 if a member is missing", "name, level")
RAID_ONLINE = _gauge("raid.online", "", "1 if it takes I/O", "name, level")
RAID_REBUILT = _gauge("raid.rebuilt", "1", "Progress of a rebuild", "name, level", False)

_DRIVE = "controller"
NVME_INFO = _gauge("nvme.info", "", "Always 1", "controller, model, serial, firmware")
NVME_TEMPERATURE = _gauge("nvme.temperature", "Cel", "Composite temperature", _DRIVE)
NVME_HEALTH: dict[str, tuple[Metric, float]] = {  # with the factor to the metric's unit
    "critical_warning": (_gauge("nvme.critical_warning", "", "Bit mask; 0 is well", _DRIVE), 1),
    "available_spare_percentage": (_gauge("nvme.spare", "1", "Spare left", _DRIVE, False), 0.01),
    "available_spare_threshold_percentage": (
        _gauge("nvme.spare_threshold", "1", "Spare below which it warns", _DRIVE, False),
        0.01,
    ),
    "percentage_used": (_gauge("nvme.wear", "1", "Share of its life used", _DRIVE, False), 0.01),
    "data_units_read": (_counter("nvme.read", "By", "Data read", _DRIVE), 512_000),
    "data_units_written": (_counter("nvme.written", "By", "Data written", _DRIVE), 512_000),
    "host_read_commands": (_counter("nvme.read_commands", "", "Read commands", _DRIVE), 1),
    "host_write_commands": (_counter("nvme.write_commands", "", "Write commands", _DRIVE), 1),
    "controller_busy_time": (_counter("nvme.busy_time", "s", "Time busy", _DRIVE), 60),
    "power_on_hours": (_counter("nvme.power_on_time", "s", "Time powered", _DRIVE), 3600),
    "power_cycles": (_counter("nvme.power_cycles", "", "Power cycles", _DRIVE), 1),
    "unsafe_shutdowns": (_counter("nvme.unsafe_shutdowns", "", "Unsafe shutdowns", _DRIVE), 1),
    "media_errors": (_counter("nvme.media_errors", "", "Unrecovered data errors", _DRIVE), 1),
    "num_err_log_entries": (_counter("nvme.error_log_entries", "", "Errors logged", _DRIVE), 1),
}

ALL = (
    *IOSTAT.values(),
    *GEOMETRY.values(),
    *(INFO, BDEV_INFO, OPERATION_TIME, LATENCY_MAX, LATENCY_MIN, LATENCY),
    *(ERRORS, ERRORS_BY_STATUS, NVME_ERRORS),
    *(REACTOR_TIME, REACTOR_THREADS, THREAD_TIME, THREAD_POLLERS),
    *(metric for table in (NVMF, NVMF_RDMA, SUBSYSTEM, LVSTORE, RAID) for metric in table.values()),
    *(RAID_DEGRADED, RAID_ONLINE, RAID_REBUILT, NVME_INFO, NVME_TEMPERATURE),
    *NVME_TRANSPORT.values(),
    *(metric for metric, _ in NVME_HEALTH.values()),
)
