"""What each scraper can report."""

from racktel.api import Metric
from racktel.model.series import Kind

OFF_BY_DEFAULT: set[str] = set()

_TYPES = {"gauge": (Kind.GAUGE, False), "level": (Kind.SUM, False), "total": (Kind.SUM, True)}


def _declared(prefix: str, table: str) -> dict[str, Metric]:
    """Rows of: name, after `-` if off by default | type, number and unit | labels | meaning."""
    found = {}
    for row in table.strip().splitlines():
        written, how, labels, meaning = (cell.strip() for cell in row.split("|"))
        key, (type_, number, unit) = written.lstrip("-"), how.split()
        name, (kind, rises) = f"{prefix}.{key}", _TYPES[type_]
        if written != key:
            OFF_BY_DEFAULT.add(name)
            meaning += " (off by default)"
        found[key] = Metric(
            name, kind, unit, meaning, rises, integer=number == "int", labels=labels
        )
    return found


CPU = _declared(
    "system.cpu",
    """
    time | total double s | cpu, state | Time in each state; `cpu` is added up by default
    -utilization | gauge double 1 | cpu, state | Share of time; `cpu` is averaged by default
    logical.count | level int {cpu} | | Logical CPUs
    -physical.count | level int {cpu} | | Cores
    -frequency | gauge double Hz | cpu | Clock rate
    """,
)
LOAD = _declared(
    "system.cpu.load_average",
    "\n".join(f"{n}m | gauge double {{thread}} | | Load over {n} min" for n in (1, 5, 15)),
)
MEMORY = _declared(
    "system",
    """
    memory.usage | level int By | state | Memory in each state
    -memory.utilization | gauge double 1 | state | Its share of all memory
    -memory.limit | level int By | | All memory
    -memory.page_size | gauge int By | | Size of a page
    -linux.memory.available | level int By | | Memory to be had without swapping
    -linux.memory.dirty | level int By | | Memory that waits to be written
    -memory.linux.shared | level int By | | Shared memory and tmpfs
    -memory.linux.hugepages.limit | level int {page} | | Huge pages
    -memory.linux.hugepages.page_size | level int By | | Their size
    -memory.linux.hugepages.reserved | level int {page} | | Those promised but not yet used
    -memory.linux.hugepages.surplus | level int {page} | | Those beyond the pool
    -memory.linux.hugepages.usage | level int {page} | STATE | Used and free ones
    -memory.linux.hugepages.utilization | gauge double 1 | STATE | Their shares
    """.replace("STATE", "system.memory.linux.hugepages.state"),
)
DISK = _declared(
    "system.disk",
    """
    io | total int By | device, direction | Bytes moved
    operations | total int {operations} | device, direction | Requests completed
    merged | total int {operations} | device, direction | Requests merged with others
    operation_time | total double s | device, direction | Time that requests took
    pending_operations | level int {operations} | device | Requests under way
    io_time | total double s | device | Time with any under way
    weighted_io_time | total double s | device | That time, by how many were
    """,
)
FILESYSTEM = _declared(
    "system.filesystem",
    """
    usage | level int By | device, mode, mountpoint, type, state | Space
    inodes.usage | level int {inodes} | device, mode, mountpoint, type, state | Inodes
    -utilization | gauge double 1 | device, mode, mountpoint, type | Share of space used
    """,
)
NETWORK = _declared(
    "system.network",
    """
    io | total int By | device, direction | Bytes moved
    packets | total int {packets} | device, direction | Packets moved
    errors | total int {errors} | device, direction | Errors
    dropped | total int {packets} | device, direction | Packets dropped
    connections | level int {connections} | protocol, state | TCP sockets
    -conntrack.count | level int {entries} | | Connections tracked
    -conntrack.max | level int {entries} | | The most that can be
    """,
)
PAGING = _declared(
    "system.paging",
    """
    usage | level int By | device, state | Swap space
    -utilization | gauge double 1 | device, state | Its share of the device
    operations | total int {operations} | direction, type | The kernel's count, times 4096
    faults | total int {faults} | type | The kernel's count, times 4096
    """,
)
PROCESSES = _declared(
    "system.processes",
    """
    count | level int {processes} | status | Processes
    created | total int {processes} | | Processes and threads started
    """,
)
PROCESS = _declared(
    "process",
    """
    cpu.time | total double s | state | CPU time
    -cpu.utilization | gauge double 1 | state | Its share of all CPUs since the last poll
    memory.usage | level int By | | Resident memory
    memory.virtual | level int By | | Virtual memory
    -memory.utilization | gauge double 1 | | Resident memory, in percent of the machine's
    disk.io | total int By | direction | Bytes moved
    -disk.operations | total int {operations} | direction | System calls that moved them
    -paging.faults | total int {faults} | type | Page faults
    -context_switches | total int {count} | type | Context switches
    -threads | level int {threads} | | Threads
    -open_file_descriptors | level int {count} | | Open files
    -signals_pending | level int {signals} | | Signals that wait
    -uptime | gauge double s | | Age
    """,
)
SYSTEM = _declared("system", "uptime | gauge double s | | Time since the boot")

BY_SCRAPER = {
    "cpu": CPU, "load": LOAD, "memory": MEMORY, "disk": DISK, "filesystem": FILESYSTEM,
    "network": NETWORK, "paging": PAGING, "processes": PROCESSES, "process": PROCESS,
    "system": SYSTEM,
}  # fmt: skip


def labels_of(metric: Metric) -> list[str]:
    return metric.labels.replace(",", " ").split()
