"""The kernel's lines that are events. Each comment names the source file that prints them.

No expression skips over text that a user chooses, such as a process's or a file's name.
"""

import re
import time
from pathlib import Path

from racktel.jobs.events.kinds import KINDS
from racktel.jobs.events.model import WHOLE_HOST
from racktel.jobs.identity import job_of_process
from racktel.system import kernel_files

from .patterns import LinePattern

# Some lines begin with a process's name, of up to 15 bytes: `NAME[PID]: segfault at ... in FILE`.
BEGINS_WITH_PROCESS = re.compile(
    r"(?:\\x[0-9a-f]{2}|.){0,15}(?:\[\d+\]|:? \(\d+\): |/\d+: | invoked oom-killer)"
)
_FRESH_SECONDS = 30  # of a line whose process id is looked up: ids are used again

_CARD = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}"  # a PCI address without its function
_DRIVER = rf"\w+ (?P<pci>{_CARD})\.[0-7]"
_PORT = r"(?P<port>[\w.-]{1,15})"
_XID = rf"NVRM: Xid \((?:PCI:)?(?P<pci>{_CARD})(?: GPU-C?I:\d+)*\): "
_PROCESS = r"(?: pid=(?P<pid>\d{1,7}),(?: name=(?P<name>[^,]*),)?)?"
_TARGET = r"(?P<target>(?P<fs>[\w-]{1,8})-(?:OST|MDT)[0-9a-f]{4})"
_IMPORT = rf"Lustre(?:Error)?: (?:[0-9a-f]+-[0-9a-f]: )?{_TARGET}-(?:osc|mdc)-[0-9a-f]{{8,16}}: "
_DISK = r"(?P<disk>(?:sd|vd|xvd)[a-z]+|pmem\d+|mmcblk\d+|(?P<controller>nvme\d+)(?:c\d+)?n\d+)"
_NVME = r"nvme (?P<disk>nvme\d+): "
_DIE = r"(?:socket: \d+,? (?:die: \d+,? )?)?"
# The cgroup is taken only where the line can be read in one way.
_KILLED = (
    r",nodemask=[^ ]*?,mems_allowed=[\d,-]+,(?:oom_memcg=[^,]*|global_oom),"
    r"task_memcg=(?P<cgroup>[^,]*),task="
)


def _row(
    expression: str, kind: str, part: str = WHOLE_HOST, *aliases: str, detail: str = ""
) -> LinePattern:
    traits = KINDS[kind]
    traits = traits._replace(summary=traits.summary + (detail and f" ({detail})"))
    return LinePattern(re.compile(expression, re.ASCII), kind, part, aliases, traits)


def _xid(numbers: str, kind: str) -> LinePattern:
    expression = rf"{_XID}(?P<xid>{numbers}),{_PROCESS}"
    return _row(expression, kind, "gpu:$pci", "pci:$pci", detail="Xid $xid")


def _lustre(expression: str, kind: str) -> LinePattern:
    return _row(expression, kind, "target:$target", "file_system:$fs")


KERNEL_PATTERNS = (
    # mm/oom_kill.c
    _row(
        rf"oom-kill:constraint=CONSTRAINT_(?:MEMCG|CPUSET|MEMORY_POLICY)(?:{_KILLED})?",
        "out_of_memory",
    ),
    _row(rf"oom-kill:constraint=CONSTRAINT_NONE(?:{_KILLED})?", "host_out_of_memory"),
    # arch/x86/kernel/cpu/mce/core.c. Bit 61 of a bank's status says that it was not corrected.
    _row(
        r"mce: \[Hardware Error\]: CPU (?P<cpu>\d+): Machine Check(?: Exception)?: [0-9a-f]+ "
        r"Bank \d+: [2367abef][0-9a-f]{15}",
        "machine_check",
        "cpu:$cpu",
    ),
    _row(
        r"mce: \[Hardware Error\]: CPU (?P<cpu>\d+): Machine Check",
        "machine_check_corrected",
        "cpu:$cpu",
    ),
    _row(r"mce: \[Hardware Error\]: Machine check events logged", "machine_check_logged", "cpu"),
    _row(r"mce: Uncorrected hardware memory error in user-access", "memory_error", "memory"),
    # mm/memory-failure.c
    _row(r"Memory failure: 0x[0-9a-f]+: (?:Sending SIGBUS to|Killing) ", "memory_error", "memory"),
    # drivers/edac/edac_mc.c
    _row(r"EDAC MC(?P<n>\d+): \d+ UE ", "memory_error", "memory:mc$n"),
    _row(r"EDAC MC(?P<n>\d+): \d+ CE ", "memory_error_corrected", "memory:mc$n"),
    # drivers/pci/pcie/aer.c
    _row(
        rf"{_DRIVER}: (?:AER: )?PCIe Bus Error: severity=Uncorrect(?:ed|able) \(Fatal\)",
        "pcie_error",
        "pci:$pci",
    ),
    # block/blk-mq.c. Only reads, writes and flushes count: sound disks refuse a discard.
    _row(
        r"(?:blk_update_request: |print_req_error: )?(?:I/O|critical medium|device offline) error, "
        rf"dev {_DISK}, sector \d+(?: op 0x[012]:| flags|$)",
        "disk_error",
        "disk:$disk",
        "disk:$controller",
    ),
    # drivers/nvme/host/pci.c and core.c
    _row(
        rf"{_NVME}(?:Removing after probe failure|Disabling device after reset failure"
        "|Device not ready; aborting reset)",
        "disk_failed",
        "disk:$disk",
    ),
    _row(rf"{_NVME}controller is down; will reset", "disk_error", "disk:$disk"),
    _row(
        rf"{_NVME}I/O (?:tag )?\d+ .{{0,80}}QID \d+ timeout, (?!completion polled)",
        "disk_timeout",
        "disk:$disk",
    ),
    # drivers/scsi/scsi_error.c
    _row(
        r"sd (?P<scsi>[\d:]+): (?:\[\w+\] )?Device offlined - not ready",
        "disk_failed",
        "disk:$scsi",
    ),
    # drivers/md/raid1.c, and its siblings
    _row(
        r"md/raid\d*:(?P<array>md\w+): Disk failure on (?P<disk>[\w-]+), disabling device",
        "raid_member_failed",
        "disk:$disk",
        "disk:$array",
    ),
    # fs/ext4/super.c and fs/xfs/xfs_fsops.c. A loop device may hold a user's own image.
    _row(
        r"EXT4-fs error \(device (?!loop|nbd)(?P<disk>[\w-]+)\)", "file_system_error", "disk:$disk"
    ),
    _row(
        r"XFS \((?!loop|nbd)(?P<disk>[\w-]+)\): [\w /-]+ \(0x[0-9a-f]+\) "
        r"detected at .* Shutting down filesystem",
        "file_system_error",
        "disk:$disk",
    ),
    # mlx5, bnxt, i40e, ice, igb, ixgbe, e1000e and phy.c. A user's virtual link has no PCI address.
    _row(
        rf"{_DRIVER} {_PORT}: (?:igb: \S+ )?(?:NIC )?Link (?:is )?[Dd]own",
        "link_down",
        "port:$port",
        "pci:$pci",
    ),
    _row(
        rf"{_DRIVER} {_PORT}: (?:igb: \S+ )?(?:NIC )?Link (?:is )?[Uu]p",
        "link_up",
        "port:$port",
        "pci:$pci",
    ),
    # drivers/net/ethernet/mellanox/mlx5/core/health.c
    _row(
        rf"mlx5_core (?P<pci>{_CARD})\.[0-7]: \w+:\d+:\(pid \d+\): "
        r"(?:Fatal error \d+ detected|device's health compromised)",
        "adapter_error",
        "pci:$pci",
    ),
    # net/sunrpc/clnt.c. With `timed out` a soft mount gave up, and no `OK` follows.
    _row(
        r"nfs: server (?P<server>[\w.:-]+) not responding, still trying",
        "server_lost",
        "server:$server",
    ),
    _row(
        r"nfs: server (?P<server>[\w.:-]+) not responding, timed out",
        "server_timeout",
        "server:$server",
    ),
    _row(r"nfs: server (?P<server>[\w.:-]+) OK$", "server_back", "server:$server"),
    # Lustre: ptlrpc/import.c, ptlrpc/pinger.c and ldlm/ldlm_lockd.c
    _lustre(rf"{_IMPORT}This client was evicted by ", "lustre_evicted"),
    _lustre(rf"{_IMPORT}Connection to \S+ \(at \S+\) was lost", "server_lost"),
    _lustre(rf"{_IMPORT}Connection restored to ", "server_back"),
    _lustre(
        rf"Lustre: {_TARGET}: haven't heard from client \S+ \(at \S+\) in \d+ seconds",
        "lustre_eviction",
    ),
    _lustre(
        r"LustreError: \d+:\d+:\(\w+\.c:\d+:\w+\(\)\) ### lock callback timer expired after \d+s: "
        rf"evicting client at \S+ +ns: (?:filter|mdt)-{_TARGET}_UUID",
        "lustre_eviction",
    ),
    # NVIDIA: rc/kernel_rc.c, with the numbers of nverror.h
    _xid("13|31|43", "gpu_program_error"),
    _xid("45|154", "gpu_notice"),
    _xid("48|94|95|140|171|172", "gpu_memory_error"),
    _xid("63|92|156|160", "gpu_memory_wear"),
    _xid("64", "gpu_remap_failed"),
    _xid("74|136|173", "gpu_link_error"),
    _xid("79", "gpu_lost"),
    _xid("62|143|157|161", "gpu_fault"),
    _xid(r"\d{1,4}", "gpu_error"),
    # drivers/gpu/drm/amd/amdgpu: amdgpu_ras.c, amdgpu_device.c and gmc_v9_0.c
    *(
        _row(rf"amdgpu (?P<pci>{_CARD})\.[0-7]: (?:amdgpu: )?{rest}", kind, "gpu:$pci", "pci:$pci")
        for rest, kind in (
            (
                rf"{_DIE}[1-9]\d* (?:new )?uncorrectable hardware errors detected in umc",
                "gpu_memory_error",
            ),
            (
                rf"{_DIE}(?:[1-9]\d* (?:new )?)?uncorrectable hardware error",
                "gpu_fault",
            ),
            (r"GPU reset\(\d+\) failed", "gpu_error"),
            (r"\[\w+\] (?:no-)?retry page fault", "gpu_program_error"),
        )
    ),
)


def job_named(found: re.Match[str], at: float, root: Path) -> str:
    """The job of the process that a line names, by the groups `cgroup`, or `pid` and `name`."""
    groups = found.groupdict()
    cgroups = groups.get("cgroup") or ""
    if (groups.get("pid") or "").isdecimal() and time.time() - at < _FRESH_SECONDS:
        process = root / "proc" / groups["pid"]
        if groups.get("name") in (None, kernel_files.text(process / "comm")):
            cgroups = kernel_files.read_start(process / "cgroup", 2**14).decode("latin-1")
    # Below user.slice, users make their own cgroups, and could name one after a neighbour's job.
    trusted = (line for line in cgroups.split("\n") if "/user.slice/" not in line)
    return job_of_process("\n".join(trusted), {}) or ""
