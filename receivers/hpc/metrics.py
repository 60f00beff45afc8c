"""The `hpc` source's metrics. Those named `node_*` are node_exporter's, label for label."""

from dataclasses import replace

from racktel.api import Metric
from racktel.model.series import PROMETHEUS_NAME


def node_metric(
    name: str, unit: str, description: str, labels: str = "", integer: bool = True
) -> Metric:
    """A series of node_exporter. Its counters are the names that end in `_total`."""
    make = Metric.counter if name.endswith("_total") else Metric.gauge
    metric = make(name, unit, description, labels=labels, integer=integer)
    return replace(metric, metadata=((PROMETHEUS_NAME, name),))


def _port(name: str, description: str) -> Metric:
    unit = "By" if name.endswith("bytes_total") else ""
    return node_metric(f"node_infiniband_{name}", unit, description, "device, port")


def _mount(name: str, description: str, labels: str = "") -> Metric:
    unit = "By" if "_bytes" in name else "s" if "_seconds" in name else ""
    labels = f"export, protocol, mountaddr{labels}"
    return node_metric(f"node_mountstats_nfs_{name}", unit, description, labels, unit != "s")


# InfiniBand, Omni-Path and RoCE. `direction` is receive or transmit.
_FABRIC = "device, port, link_layer, direction"
FABRIC_IO = Metric.counter(
    "infiniband.io", "By", "Data through a port, from its widest counter", labels=_FABRIC
)
FABRIC_PACKETS = Metric.counter(
    "infiniband.packets", "{packet}", "Packets through a port, likewise", labels=_FABRIC
)
FABRIC_SATURATED = Metric.gauge(
    "infiniband.saturated_counters",
    "{counter}",
    "Counters that are stuck at their maximum until they are reset",
    labels="device, port",
    integer=True,
)
FABRIC_HARDWARE = Metric.counter(
    "infiniband.hw_events", "{event}", "A driver's own counter", labels="device, port, counter"
)
FABRIC_INFO = node_metric(
    "node_infiniband_info", "", "Always 1", "device, board_id, firmware_version, hca_type"
)
PORT_STATE = _port("state_id", "1 down, 2 initialising, 3 armed, 4 active")
PORT_PHYSICAL_STATE = _port("physical_state_id", "2 polling, 3 disabled, 4 training, 5 link up")
PORT_RATE = _port("rate_bytes_per_second", "Signalling rate")
# File in a port's folder: its metric, and the widths in bits that the counter comes in.
PORT_COUNTERS = {
    file: (_port(f"{name}_total", description), widths)
    for file, name, widths, description in (
        ("counters/port_rcv_data", "port_data_received_bytes", (32, 64), "Data received"),
        ("counters/port_xmit_data", "port_data_transmitted_bytes", (32, 64), "Data sent"),
        ("counters/port_rcv_packets", "port_packets_received", (32, 64), "Packets received"),
        ("counters/port_xmit_packets", "port_packets_transmitted", (32, 64), "Packets sent"),
        ("counters/unicast_rcv_packets", "unicast_packets_received", (64,), "Unicast in"),
        ("counters/unicast_xmit_packets", "unicast_packets_transmitted", (64,), "Unicast out"),
        ("counters/multicast_rcv_packets", "multicast_packets_received", (64,), "Multicast in"),
        ("counters/multicast_xmit_packets", "multicast_packets_transmitted", (64,),
         "Multicast out"),
        ("counters/port_xmit_wait", "port_transmit_wait", (32,), "Ticks waiting for credit"),
        ("counters/symbol_error", "symbol_error", (16,), "Minor errors on a lane"),
        ("counters/link_downed", "link_downed", (8,), "Times the link went down"),
        ("counters/link_error_recovery", "link_error_recovery", (8,), "Times it recovered"),
        ("counters/local_link_integrity_errors", "local_link_integrity_errors", (4,),
         "Times physical errors passed their threshold"),
        ("counters/excessive_buffer_overrun_errors", "excessive_buffer_overrun_errors", (4,),
         "Runs of buffer overruns"),
        ("counters/port_rcv_errors", "port_errors_received", (16,), "Packets with an error"),
        ("counters/port_rcv_remote_physical_errors", "port_receive_remote_physical_errors", (16,),
         "Packets marked bad upstream"),
        ("counters/port_rcv_switch_relay_errors", "port_receive_switch_relay_errors", (16,),
         "Packets that could not be forwarded"),
        ("counters/port_rcv_constraint_errors", "port_constraint_errors_received", (8,),
         "Inbound packets refused by a constraint"),
        ("counters/port_xmit_constraint_errors", "port_constraint_errors_transmitted", (8,),
         "Outbound packets refused by a constraint"),
        ("counters/port_rcv_discards", "port_discards_received", (16,), "Inbound discards"),
        ("counters/port_xmit_discards", "port_discards_transmitted", (16,), "Outbound discards"),
        ("counters/VL15_dropped", "vl15_dropped", (16,), "Management packets dropped"),
        ("counters_ext/port_rcv_data_64", "legacy_data_received_bytes", (64,),
         "Data received (old drivers)"),
        ("counters_ext/port_xmit_data_64", "legacy_data_transmitted_bytes", (64,),
         "Data sent (old drivers)"),
        ("counters_ext/port_rcv_packets_64", "legacy_packets_received", (64,),
         "Packets received (old drivers)"),
        ("counters_ext/port_xmit_packets_64", "legacy_packets_transmitted", (64,),
         "Packets sent (old drivers)"),
        ("counters_ext/port_unicast_rcv_packets", "legacy_unicast_packets_received", (64,),
         "Unicast in (old drivers)"),
        ("counters_ext/port_unicast_xmit_packets", "legacy_unicast_packets_transmitted", (64,),
         "Unicast out (old drivers)"),
        ("counters_ext/port_multicast_rcv_packets", "legacy_multicast_packets_received", (64,),
         "Multicast in (old drivers)"),
        ("counters_ext/port_multicast_xmit_packets", "legacy_multicast_packets_transmitted", (64,),
         "Multicast out (old drivers)"),
    )
}  # fmt: skip

# Lustre. `direction` is read or write, `service` osc or mdc. `target` is there only on request.
LUSTRE_IO = Metric.counter(
    "lustre.client.io",
    "By",
    "Data that programs asked for, cache hits included (llite)",
    labels="filesystem, direction",
)
LUSTRE_OPERATIONS = Metric.counter(
    "lustre.client.operations",
    "{call}",
    "Calls by programs: read, write, open, getattr, ...",
    labels="filesystem, operation",
)
LUSTRE_OPERATION_TIME = Metric.counter(
    "lustre.client.operation_time",
    "s",
    "Time in those calls, where Lustre measures it",
    labels="filesystem, operation",
    integer=False,
)
LUSTRE_RPC_IO = Metric.counter(
    "lustre.rpc.io",
    "By",
    "Data that crossed the wire (osc). Never add it to lustre.client.io",
    labels="filesystem, target, direction",
)
LUSTRE_RPC_REQUESTS = Metric.counter(
    "lustre.rpc.requests", "{request}", "Requests to servers", labels="filesystem, target, service"
)
LUSTRE_RPC_WAIT = Metric.counter(
    "lustre.rpc.wait_time",
    "s",
    "Time waiting for their replies",
    labels="filesystem, target, service",
    integer=False,
)
LUSTRE_METADATA = Metric.counter(
    "lustre.metadata.operations",
    "{call}",
    "Calls into the metadata client (md_stats)",
    labels="filesystem, target, operation",
)

# LNet. `direction` is transmit, receive, route or drop.
LNET_IO = Metric.counter("lnet.io", "By", "Data in messages", labels="direction")
LNET_MESSAGES = Metric.counter("lnet.messages", "{message}", "Messages", labels="direction")
LNET_ERRORS = Metric.counter("lnet.errors", "{error}", "Errors")
LNET_ALLOCATED = Metric.gauge("lnet.allocated", "{message}", "Messages under way", integer=True)

# NFS. The tuples follow the fields of their line in mountstats; None is a field left out.
NFS_AGE = _mount("age_seconds_total", "Time since the export was mounted")
NFS_BYTES = (
    _mount("read_bytes_total", "Read by programs, through the page cache"),
    _mount("write_bytes_total", "Written by programs, through the page cache"),
    _mount("direct_read_bytes_total", "Read with O_DIRECT"),
    _mount("direct_write_bytes_total", "Written with O_DIRECT"),
    _mount("total_read_bytes_total", "Read from the server"),
    _mount("total_write_bytes_total", "Written to the server"),
    _mount("read_pages_total", "Pages read"),
    _mount("write_pages_total", "Pages written"),
)
NFS_EVENTS = tuple(
    None if name == "-" else _mount(f"event_{name}_total", f"Events: {name.replace('_', ' ')}")
    for name in """inode_revalidate dnode_revalidate data_invalidate attribute_invalidate vfs_open
    vfs_lookup vfs_access vfs_update_page vfs_read_page vfs_read_pages vfs_write_page
    vfs_write_pages vfs_getdents vfs_setattr vfs_flush vfs_fsync vfs_lock vfs_file_release -
    truncation write_extension silly_rename short_read short_write jukebox_delay pnfs_read
    pnfs_write""".split()
)
NFS_TRANSPORT = (
    None,
    _mount("transport_bind_total", "Port mapper look-ups"),
    _mount("transport_connect_total", "Connections made"),
    None,
    _mount("transport_idle_time_seconds", "Time since the last request"),
    _mount("transport_sends_total", "Requests sent"),
    _mount("transport_receives_total", "Replies received"),
    _mount("transport_bad_transaction_ids_total", "Replies that matched no request"),
    None,
    _mount("transport_backlog_queue_total", "Backlog length, summed at each request"),
    _mount("transport_maximum_rpc_slots", "Most requests ever under way"),
    _mount("transport_sending_queue_total", "Sending queue length, summed at each request"),
    _mount("transport_pending_queue_total", "Pending queue length, summed at each request"),
)
NFS_OPERATION = tuple(
    _mount(f"operations_{name}_total", description, ", operation")
    for name, description in (
        ("requests", "Calls"),
        ("transmissions", "Times they were sent"),
        ("major_timeouts", "Major timeouts"),
        ("sent_bytes", "Data sent, with headers"),
        ("received_bytes", "Data received, with headers"),
        ("queue_time_seconds", "Time queued before sending"),
        ("response_time_seconds", "Round-trip time"),
        ("request_time_seconds", "Time from queueing to completion"),
    )
)
NFS_PACKETS = node_metric("node_nfs_packets_total", "", "Packets of the client", "protocol")
NFS_CONNECTIONS = node_metric("node_nfs_connections_total", "", "TCP connections")
NFS_RPC = (
    node_metric("node_nfs_rpcs_total", "", "Remote calls"),
    node_metric("node_nfs_rpc_retransmissions_total", "", "Calls sent again"),
    node_metric("node_nfs_rpc_authentication_refreshes_total", "", "Credential refreshes"),
)
NFS_REQUESTS = node_metric("node_nfs_requests_total", "", "Calls by procedure", "proto, method")


def numa_memory(field: str) -> Metric:
    unit = "" if field.startswith("HugePages_") else "By"
    description = "From a NUMA node's meminfo; each of its fields is named like this"
    return node_metric(f"node_memory_numa_{field}", unit, description, "node")


def numa_pages(field: str) -> Metric:
    description = "Pages, from a NUMA node's numastat; each of its fields is named like this"
    return node_metric(f"node_memory_numa_{field}_total", "", description, "node")


def vmstat(field: str) -> Metric:
    """node_exporter leaves these untyped. The `nr_` ones are levels, the others count events."""
    description = "From /proc/vmstat; each chosen field is named like this"
    metric = node_metric(f"node_vmstat_{field}", "", description)
    if field.startswith("nr_"):
        return metric
    return replace(Metric.counter(metric.name, "", description), metadata=metric.metadata)


def rapl_energy(zone: str) -> Metric:
    """`core` and `uncore` are inside `package`; `dram` is not; `psys` covers everything."""
    description = f"Energy of a RAPL {zone} zone, with its wraps added back"
    return node_metric(f"node_rapl_{zone}_joules_total", "J", description, "index, path", False)


def hwmon(name: str, unit: str) -> Metric:
    description = "A sensor's reading or setting; each of its files is named like this"
    return node_metric(f"node_hwmon_{name}", unit, description, "chip, sensor", False)


HWMON_CHIP = node_metric("node_hwmon_chip_names", "", "Always 1", "chip, chip_name")
HWMON_LABEL = node_metric("node_hwmon_sensor_label", "", "Always 1", "chip, sensor, label")

CPU_FREQUENCY = node_metric("node_cpu_scaling_frequency_hertz", "Hz", "Current frequency", "cpu")
CPU_FREQUENCY_LIMITS = {
    file: node_metric(f"node_cpu_{name}_hertz", "Hz", description, "cpu")
    for file, name, description in (
        ("scaling_min_freq", "scaling_frequency_min", "Lowest frequency the governor may set"),
        ("scaling_max_freq", "scaling_frequency_max", "Highest frequency the governor may set"),
        ("cpuinfo_min_freq", "frequency_min", "Lowest frequency of the hardware"),
        ("cpuinfo_max_freq", "frequency_max", "Highest frequency of the hardware"),
    )
}
CPU_INFO = Metric.gauge("system.cpu.info", "", "Always 1", labels="model", integer=True)
CORE_THROTTLES = node_metric(
    "node_cpu_core_throttles_total", "", "Times a core was slowed by heat", "package, core"
)
PACKAGE_THROTTLES = node_metric(
    "node_cpu_package_throttles_total", "", "Times a package was slowed by heat", "package"
)

SYSV_OBJECTS = Metric.gauge(
    "sysv.objects", "{object}", "System V objects: shm, sem or msg", labels="kind", integer=True
)
SYSV_SIZE = Metric.gauge("sysv.shm.size", "By", "Size of all segments", integer=True)
SYSV_USAGE = Metric.gauge(
    "sysv.shm.usage", "By", "What they occupy: resident or swapped", labels="state", integer=True
)
SYSV_UNATTACHED = Metric.gauge(
    "sysv.shm.unattached", "By", "Size of segments that no process has attached", integer=True
)
TMPFS_USAGE = Metric.gauge("tmpfs.usage", "By", "Space used", labels="mountpoint", integer=True)
TMPFS_LIMIT = Metric.gauge("tmpfs.limit", "By", "Space allowed", labels="mountpoint", integer=True)
TMPFS_FILES = Metric.gauge("tmpfs.files", "{file}", "Inodes", labels="mountpoint", integer=True)

# By the kernel's word: of a controller, of a row of chips, and of a module.
EDAC = {
    kind: (
        node_metric(f"node_edac_{word}_errors_total", "", about, "controller"),
        node_metric(f"node_edac_csrow_{word}_errors_total", "", about, "controller, csrow"),
        Metric.counter(
            f"edac.dimm.{word}_errors", "{error}", about, labels="controller, dimm, label"
        ),
    )
    for kind, word, about in (
        ("ce", "correctable", "Memory errors that were corrected"),
        ("ue", "uncorrectable", "Memory errors that could not be corrected"),
    )
}

ALL = (
    *(metric for own in EDAC.values() for metric in own),
    *(FABRIC_IO, FABRIC_PACKETS, FABRIC_SATURATED, FABRIC_HARDWARE, FABRIC_INFO),
    *(PORT_STATE, PORT_PHYSICAL_STATE, PORT_RATE),
    *(metric for metric, _ in PORT_COUNTERS.values()),
    *(LUSTRE_IO, LUSTRE_OPERATIONS, LUSTRE_OPERATION_TIME, LUSTRE_METADATA),
    *(LUSTRE_RPC_IO, LUSTRE_RPC_REQUESTS, LUSTRE_RPC_WAIT),
    *(LNET_IO, LNET_MESSAGES, LNET_ERRORS, LNET_ALLOCATED),
    *filter(None, (NFS_AGE, *NFS_BYTES, *NFS_EVENTS, *NFS_TRANSPORT, *NFS_OPERATION)),
    *(NFS_PACKETS, NFS_CONNECTIONS, *NFS_RPC, NFS_REQUESTS),
    *(numa_memory("MemUsed"), numa_pages("numa_miss"), vmstat("pgmajfault")),
    *map(rapl_energy, ("package", "core", "uncore", "dram", "psys")),
    *(hwmon("temp_celsius", "Cel"), hwmon("power_average_watt", "W"), HWMON_CHIP, HWMON_LABEL),
    *(CPU_FREQUENCY, *CPU_FREQUENCY_LIMITS.values(), CORE_THROTTLES, PACKAGE_THROTTLES),
    CPU_INFO,
    *(SYSV_OBJECTS, SYSV_SIZE, SYSV_USAGE, SYSV_UNATTACHED, TMPFS_USAGE, TMPFS_LIMIT, TMPFS_FILES),
)
