"""The built-in kinds of event. A site's patterns may add others."""

from dataclasses import replace
from typing import Any, NamedTuple

from racktel.jobs.events.model import WHOLE_HOST, Event, Nature
from racktel.jobs.model import Severity


class EventKind(NamedTuple):
    nature: Nature
    severity: Severity
    summary: str
    lasting: bool = False
    ends: tuple[str, ...] = ()


def _fault(summary: str, lasting: bool = False, *ends: str) -> EventKind:
    return EventKind(Nature.HARDWARE, Severity.CRITICAL, summary, lasting, ends)


def _wear(summary: str, lasting: bool = False, *ends: str) -> EventKind:
    severity = Severity.WARNING if lasting else Severity.NOTE
    return EventKind(Nature.WEAR, severity, summary, lasting, ends)


def _unclear(summary: str, lasting: bool = False) -> EventKind:
    return EventKind(Nature.UNCLEAR, Severity.WARNING, summary, lasting)


def _recovery(summary: str, *ends: str) -> EventKind:
    return EventKind(Nature.RECOVERY, Severity.NOTE, summary, ends=ends)


KINDS = {
    "out_of_memory": EventKind(
        Nature.PROGRAM, Severity.WARNING, "A process was killed at its memory limit"
    ),
    "host_out_of_memory": _unclear("The host ran out of memory and killed a process"),
    "machine_check": _fault("The processor reported an error that it could not correct"),
    "machine_check_corrected": _wear("The processor corrected an error"),
    "machine_check_logged": _wear("The kernel logged a machine check"),
    "memory_error": _fault("Memory had an error that could not be corrected"),
    "memory_error_corrected": _wear("A memory error was corrected"),
    "pcie_error": _fault("A PCIe link had a fatal error"),
    "disk_error": _fault("A disk failed to read or write"),
    "disk_timeout": _unclear("A disk did not answer in time"),
    "disk_failed": _fault("A disk stopped working", lasting=True),
    "raid_member_failed": _fault("A RAID set gave up a disk"),
    "file_system_error": _unclear("A local file system is damaged or was shut down"),
    "link_down": _unclear("A network link went down", lasting=True),
    "link_up": _recovery("A network link came up", "link_down"),
    "link_flap": _unclear("A fabric link went down at least once"),
    "adapter_error": _fault("A network adapter failed"),
    "lustre_evicted": _unclear("A Lustre server evicted this client"),
    "lustre_eviction": _unclear("This Lustre server evicted a client"),
    "server_lost": _unclear("A file server does not answer", lasting=True),
    "server_timeout": _unclear("A request to a file server timed out"),
    "server_back": _recovery("A file server answers again", "server_lost"),
    "gpu_program_error": EventKind(
        Nature.PROGRAM, Severity.WARNING, "A program made an error on a GPU"
    ),
    "gpu_error": _unclear("A GPU's driver reported an error"),
    "gpu_notice": EventKind(Nature.NOTICE, Severity.NOTE, "A GPU's driver cleaned up"),
    "gpu_fault": _fault("A GPU failed"),
    "gpu_memory_error": _fault("A GPU's memory had an error that could not be corrected"),
    "gpu_memory_wear": _wear("A GPU corrected or set aside bad memory"),
    "gpu_link_error": _fault("A link between GPUs failed"),
    "gpu_lost": _fault("A GPU no longer answers", lasting=True),
    "gpu_back": _recovery("A GPU answers again", "gpu_lost"),
    "gpu_remap_failed": _fault("A GPU could not replace a bad row of memory", lasting=True),
    "gpu_remap_cleared": _recovery("A GPU reports no failed remapping", "gpu_remap_failed"),
    "part_failed": _fault("The BMC calls a part's health critical", True, "part_degraded"),
    "part_degraded": _wear("The BMC warns of a part's health", True, "part_failed"),
    "part_recovered": _recovery("The BMC calls a part healthy", "part_failed", "part_degraded"),
    "bmc_fault": _fault("The BMC logged a part's failure"),
    "bmc_warning": _unclear("The BMC logged a warning"),
    # SPDK also counts a request that was aborted, or that a client got wrong.
    "device_error": _unclear("Requests to a storage device failed"),
    "device_failed": _fault("A drive says that it has failed", True, "device_warning"),
    "device_warning": _wear("A drive warns of its health", True, "device_failed"),
    "device_removed": _unclear("A storage device is gone", lasting=True),
    "raid_degraded": _unclear("A RAID set lacks a member or rebuilds one", lasting=True),
    "device_back": _recovery(
        "A storage device works again",
        "device_failed",
        "device_warning",
        "device_removed",
        "raid_degraded",
    ),
    "rank_down": EventKind(Nature.UNCLEAR, Severity.CRITICAL, "A DAOS rank is out", lasting=True),
    "rank_up": _recovery("A DAOS rank has joined again", "rank_down"),
    "rebuild": _unclear("A DAOS pool is rebuilding", lasting=True),
    "rebuild_ended": _recovery("A DAOS pool no longer rebuilds", "rebuild"),
    "boot": EventKind(Nature.NOTICE, Severity.NOTE, "The host started"),
    "reboot": EventKind(Nature.NOTICE, Severity.NOTE, "The host was shut down and started again"),
    "unclean_reboot": _unclear("The host started again without having been shut down"),
    "host_silent": _unclear("The host stopped reporting", lasting=True),
    "host_back": _recovery("The host reports again", "host_silent"),
}
# They end every fault of their host, which may have been repaired. What is not, is reported again.
REBOOTS = ("boot", "reboot", "unclean_reboot")
# The faults that these sources find are confirmed for as long as they last.
POLLED_SOURCES = ("redfish", "spdk", "daos", "nvidia", "amdgpu")


def event_of(
    kind: str, time: float, host: str, part: str = WHOLE_HOST, text: str = "", **fields: Any
) -> Event:
    """An event of a built-in kind. `fields` are any others of an Event."""
    known = KINDS[kind]
    event = Event(time, host, part, kind, text=text or known.summary, **known._asdict())
    return replace(event, **fields)
