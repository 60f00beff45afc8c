"""The kernel's lines, filled in from the format strings of Linux, Lustre and NVIDIA's driver."""

import time

import pytest

from racktel.errors import ConfigError, TryAgain
from racktel.receivers.events.kernel import KERNEL_PATTERNS
from racktel.receivers.events.patterns import first_match
from racktel.receivers.kernel_log import KernelLogReceiver
from racktel.testing import build
from tests.log_records import records, until
from tests.receivers.events.rig import boot, brief, receiver_of, sent, watching

# ruff: noqa: E501

JOB = "/system.slice/slurmstepd.scope/job_41/step_0/user/task_0"
XID = "NVRM: Xid (PCI:0000:3b:00): "
OSC = "scratch-OST000a-osc-ffff8e1c3f5a6000: "
DISK_ERROR = "I/O error, dev {}, sector 2048 op 0x0:(READ) flags 0x0 phys_seg 1 prio class 2"


def killed(cgroup=JOB, name="a.out", constraint="MEMCG"):
    limit = "global_oom" if constraint == "NONE" else f"oom_memcg={cgroup}"
    return (
        f"oom-kill:constraint=CONSTRAINT_{constraint},nodemask=(null),cpuset=task_0,"
        f"mems_allowed=0-1,4,{limit},task_memcg={cgroup},task={name},pid=812,uid=1000"
    )


LINES = {
    killed(): "out_of_memory host",
    killed(constraint="NONE"): "host_out_of_memory host",
    "mce: [Hardware Error]: CPU 7: Machine Check Exception: 5 Bank 4: be00000000800400": "machine_check cpu:7",
    "mce: [Hardware Error]: CPU 0: Machine Check: 0 Bank 9: 8c00004000010090": "machine_check_corrected cpu:0",
    "mce: [Hardware Error]: Machine check events logged": "machine_check_logged cpu",
    "mce: Uncorrected hardware memory error in user-access at 3f1c2a400": "memory_error memory",
    "Memory failure: 0x3f1c2a: Sending SIGBUS to wrf.exe:99 due to hardware memory corruption": "memory_error memory",
    "EDAC MC1: 1 UE memory read error on CPU_SrcID#0_DIMM#0 (channel:0 slot:0 page:0x1 offset:0x0 grain:32)": "memory_error memory:mc1",
    "EDAC MC0: 12 CE on DIMM_A1 (channel:0 slot:0 page:0x1 offset:0x0 grain:32 syndrome:0x0)": "memory_error_corrected memory:mc0",
    "pcieport 0000:3a:00.0: PCIe Bus Error: severity=Uncorrected (Fatal), type=Transaction Layer, (Receiver ID)": "pcie_error pci:0000:3a:00",
    DISK_ERROR.format("sdab"): "disk_error disk:sdab",
    "blk_update_request: critical medium error, dev nvme1n1, sector 9 op 0x1:(WRITE) flags 0x0 phys_seg 1 prio class 0": "disk_error disk:nvme1n1",
    "nvme nvme0: Removing after probe failure status: -19": "disk_failed disk:nvme0",
    "nvme nvme0: controller is down; will reset: CSTS=0xffffffff, PCI_STATUS=0x10": "disk_error disk:nvme0",
    "nvme nvme2: I/O 577 (Write) QID 3 timeout, aborting": "disk_timeout disk:nvme2",
    "sd 2:0:1:0: Device offlined - not ready after error recovery": "disk_failed disk:2:0:1:0",
    r"md/raid1:md0: Disk failure on sdb1, disabling device.\x0amd/raid1:md0: Operation continuing on 1 devices.": "raid_member_failed disk:sdb1",
    "EXT4-fs error (device sda2): ext4_lookup:1856: inode #12: comm ls: deleted inode referenced: 9": "file_system_error disk:sda2",
    "XFS (dm-0): Log I/O Error (0x2) detected at xlog_ioend_work+0x6e/0x70 [xfs] (fs/xfs/xfs_log.c:1378).  Shutting down filesystem.": "file_system_error disk:dm-0",
    "mlx5_core 0000:5e:00.1 ens1f1np1: Link down": "link_down port:ens1f1np1",
    "igb 0000:01:00.0 eno1: igb: eno1 NIC Link is Down": "link_down port:eno1",
    "ice 0000:31:00.0 eth2: NIC Link is up 100 Gbps Full Duplex, Requested FEC: RS-FEC": "link_up port:eth2",
    "mlx5_core 0000:5e:00.0: poll_health:819:(pid 0): Fatal error 3 detected": "adapter_error pci:0000:5e:00",
    "nfs: server files.example.org not responding, still trying": "server_lost server:files.example.org",
    "nfs: server 192.0.2.1 not responding, timed out": "server_timeout server:192.0.2.1",
    "nfs: server files OK": "server_back server:files",
    f"LustreError: 167-0: {OSC}This client was evicted by scratch-OST000a; in progress operations using this service will fail.": "lustre_evicted target:scratch-OST000a",
    f"Lustre: {OSC}Connection to scratch-OST000a (at 192.0.2.1@o2ib) was lost; in progress operations using this service will wait for recovery to complete": "server_lost target:scratch-OST000a",
    f"Lustre: {OSC}Connection restored to 192.0.2.1@o2ib (at 192.0.2.1@o2ib)": "server_back target:scratch-OST000a",
    "Lustre: work-MDT0000: haven't heard from client 5d1e-aa (at 192.0.2.9@tcp) in 227 seconds. I think it's dead, and I am evicting it.": "lustre_eviction target:work-MDT0000",
    "LustreError: 0:0:(ldlm_lockd.c:261:expired_lock_main()) ### lock callback timer expired after 100s: evicting client at 192.0.2.9@tcp  ns: filter-work-OST0001_UUID lock: 0": "lustre_eviction target:work-OST0001",
    f"{XID}31, pid=7, name=python, Ch 00000008, intr 00000000. MMU Fault": "gpu_program_error gpu:0000:3b:00",
    f"{XID}45, pid='<unknown>', name=<unknown>, Ch 00000010": "gpu_notice gpu:0000:3b:00",
    "NVRM: Xid (PCI:0000:01:00 GPU-I:05 GPU-CI:00): 94, pid=7194, Contained: CE User Channel (0x9). RST: No": "gpu_memory_error gpu:0000:01:00",
    f"{XID}63, Row Remapper: New row marked for remapping": "gpu_memory_wear gpu:0000:3b:00",
    f"{XID}64, Row Remapper Error": "gpu_remap_failed gpu:0000:3b:00",
    f"{XID}74, NVLink: fatal error detected on link 2": "gpu_link_error gpu:0000:3b:00",
    f"{XID}79, GPU has fallen off the bus.": "gpu_lost gpu:0000:3b:00",
    f"{XID}62, 0000 0000": "gpu_fault gpu:0000:3b:00",
    f"{XID}131, pid=7, name=a, Ch 1": "gpu_error gpu:0000:3b:00",
    "amdgpu 0000:c1:00.0: amdgpu: socket: 0, die: 1 2 uncorrectable hardware errors detected in umc block": "gpu_memory_error gpu:0000:c1:00",
    "amdgpu 0000:c1:00.0: amdgpu: uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!": "gpu_fault gpu:0000:c1:00",
    "amdgpu 0000:c1:00.0: amdgpu: GPU reset(2) failed": "gpu_error gpu:0000:c1:00",
    "amdgpu 0000:c1:00.0: amdgpu: [gfxhub0] retry page fault (src_id:0 ring:0 vmid:8 pasid:32769)": "gpu_program_error gpu:0000:c1:00",
}  # fmt: skip
HARMLESS = [
    DISK_ERROR.format("loop3"),
    DISK_ERROR.format("sr0"),
    "I/O error, dev sda, sector 0 op 0x3:(DISCARD) flags 0x0 phys_seg 1 prio class 2",
    "nvme nvme2: I/O 5 QID 3 timeout, completion polled",
    "EXT4-fs error (device loop0): ext4_lookup:1856: inode #12: comm ls: bad",
    "pcieport 0000:3a:00.0: PCIe Bus Error: severity=Corrected, type=Physical Layer, (Receiver ID)",
    "pcieport 0000:3a:00.0: PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=Transaction Layer",
    "amdgpu 0000:c1:00.0: amdgpu: 0 uncorrectable hardware errors detected in umc block",
    "Lustre: scratch-OST000a: Connection restored to 5d1e-aa (at 192.0.2.9@tcp)",
    f"audit: type=1400 name={XID}79, GPU has fallen off the bus.",
]


def test_each_pattern_takes_its_drivers_line_and_no_harmless_one():
    used = set()
    for line, expected in LINES.items():
        row, found = first_match(KERNEL_PATTERNS, line)
        event = row.event(found, 0, "n1", "kernel")
        assert f"{event.kind} {event.part}" == expected, line
        used.add(row.expression)
    assert used == {row.expression for row in KERNEL_PATTERNS}
    assert [line for line in HARMLESS if first_match(KERNEL_PATTERNS, line)] == []


def feed(receiver, *timed):
    """Lines, each with its seconds from now."""
    for seconds, line in timed:
        receiver.fed = getattr(receiver, "fed", 0) + 1
        receiver.see_kernel_line(line, time.time() + seconds, receiver.fed)


async def test_what_a_process_can_write_is_not_the_kernels(tmp_path):
    (tmp_path / "site.yaml").write_text("- {match: 'acme.*failed', kind: adapter_error}")
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/kmsg").write_text(
        f"11,1,1,-;{XID}79, written to /dev/kmsg\n"
        f"4,2,1,c;{XID}79, the name of a cgroup, torn from its line\n"
        "6,3,1,-;acme[812]: segfault at 0 ip 4005 sp 7ffd error 4 in failed[400000+1000]\n"
        "6,4,1,-;EDAC MC0: 1 UE [812]: segfault at 0 ip 4005 sp 7ffd error 4\n"
        "4,5,1,-;EDAC MC0: 1 UE  invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0\n"
        f"3,6,1,-;Out of memory: Killed process 8 (a\\x0a{XID}79, ) total-vm:1kB\n"
        f"4,7,1,-;{XID}13, pid=7, name=): 79, pid=1, Graphics Exception\n"
        "3,8,1,-;acme 0: its port failed\n"
    )
    log = build(KernelLogReceiver, {"root_path": str(tmp_path), "start_at": "beginning"})
    async with watching(tmp_path, log, patterns_file=str(tmp_path / "site.yaml")) as receiver:
        await log.start()
        await until(lambda: records(log))
        await log.stop()
    assert brief(receiver) == [("gpu_program_error", "gpu:0000:3b:00"), ("adapter_error", "host")]


async def test_a_job_is_named_only_by_the_kernels_word(tmp_path):
    (tmp_path / "proc/7").mkdir(parents=True)
    (tmp_path / "proc/7/comm").write_text("python\n")
    (tmp_path / "proc/7/cgroup").write_text(f"0::{JOB}\n")
    lines = {
        (0, killed(name=",task_memcg=/s")): "41",
        (0, killed("/slurm/uid_1000/job_5/step_0")): "5",
        (0, killed("/user.slice/user-1000.slice/user@1000.service/slurm/job_6")): "",
        (0, f"{XID}13, pid=7, name=python, Graphics Exception"): "41",
        (0, f"{XID}31, pid=7, name=earlier, its id was used again"): "",
        (-600, f"{XID}43, pid=7, name=python, from a backlog"): "",
    }
    async with watching(tmp_path) as receiver:
        feed(receiver, *lines)
    assert [event.job for event in sent(receiver)] == [*lines.values()]
    assert sent(receiver)[3].summary == "A program made an error on a GPU (Xid 13)"


async def test_repeats_fold_and_a_storm_hides_nothing_else(tmp_path):
    async with watching(tmp_path) as receiver:
        feed(receiver, *((n / 100, DISK_ERROR.format("sda")) for n in range(5000)))
        feed(receiver, (200, DISK_ERROR.format("sda")))
        feed(receiver, *((201, DISK_ERROR.format(f"nvme{n}n1")) for n in range(3000)))
        feed(receiver, (202, f"{XID}79, GPU has fallen off the bus."))
    first, second, *listed, storm, other = sent(receiver)
    assert (first.count, round(first.until - first.time, -1), second.count) == (5000, 50, 1)
    assert (len(listed), storm.part, storm.count) == (58, "disk", 3000 - 58)
    assert listed[0].concerns("disk:nvme0")
    assert other.kind == "gpu_lost"


async def test_every_fault_that_was_listed_gets_its_recovery(tmp_path):
    link = "ice 0000:31:00.0 eth{}: NIC Link is {}"
    async with watching(tmp_path, max_per_hour=3) as receiver:
        feed(receiver, (0, link.format(9, "up")), *((1, link.format(n, "Down")) for n in range(5)))
    assert [event.lasting for event in sent(receiver)] == [True, True, True, False]
    async with watching(tmp_path, max_per_hour=1) as receiver:
        receiver.fed = 100
        feed(receiver, *((2, link.format(n, "up")) for n in range(5)))
    assert brief(receiver) == [("link_up", f"port:eth{n}") for n in range(3)]


async def test_a_kill_loses_no_event_and_doubles_none(tmp_path):
    boot(tmp_path, "a")
    lines = (0, DISK_ERROR.format("sda")), (1, DISK_ERROR.format("sda"))
    killed_one = receiver_of(tmp_path)
    killed_one.context.outlet.refusal = TryAgain("the queue is full")
    await killed_one.start()
    feed(killed_one, *lines)
    await until(lambda: killed_one.stats.errors)
    killed_one._task.cancel()
    async with watching(tmp_path) as receiver:
        feed(receiver, *lines)
    assert [(event.kind, event.count) for event in sent(receiver)] == [("disk_error", 2)]


async def test_reboots(tmp_path):
    async def start(id, *, crashes=False):
        boot(tmp_path, id, age=60)
        async with watching(tmp_path) as receiver:
            if crashes:
                await until(lambda: sent(receiver) and not receiver._folder.unsent)
                await receiver._save()
                receiver._memory._path = None  # nothing more reaches the disk
        return [event.kind for event in sent(receiver)]

    assert await start("a") == ["boot"]
    assert await start("a") == []
    assert await start("b", crashes=True) == ["reboot"]
    assert await start("c") == ["unclean_reboot"]


SITE = """\
- match: 'cxi_core \\S+ (?P<nic>hsn\\d+): link lost'
  kind: fabric_down
  part: port:$nic
  nature: Hardware
  lasting: yes
- {match: 'cxi_core \\S+ (hsn\\d+): link back', kind: fabric_up, part: 'port:$1', nature: recovery, ends: fabric_down}
- {match: 'NVRM: Xid \\(\\S+\\): 63,', kind: ignore}
"""


async def test_a_site_adds_patterns_and_overrules_ours(tmp_path):
    (tmp_path / "site.yaml").write_text(SITE.replace("\n", "\r\n"), "utf-8-sig")
    async with watching(tmp_path, patterns_file=str(tmp_path / "site.yaml")) as receiver:
        feed(receiver, *((0, f"cxi_core 0:1 hsn0: link {word}") for word in ("lost", "back")))
        feed(receiver, (0, f"{XID}63, remapped"))
    down, up = sent(receiver)
    assert (down.part, down.nature, down.stands) == ("port:hsn0", "hardware", True)
    assert (down.summary, up.part, up.ends) == ("Fabric down", "port:hsn0", ("fabric_down",))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("match: '(', kind: reboot", "not a regular expression"),
        ("match: '.*', kind: reboot", "fits every line"),
        ("match: a, kind: disk_eror", "did you mean `disk_error`"),
        ("match: a, kind: disk_error, part: 'disk:$dev'", "no group `dev`"),
        ("match: a, kind: up, nature: recovery, ends: [link_dwn]", "did you mean `link_down`"),
        ("match: a, kind: reboot, prat: x", "did you mean `part`"),
    ],
)
def test_a_wrong_pattern_is_named(tmp_path, keys, message):
    (tmp_path / "site.yaml").write_text(f"# ours\n- {{{keys}}}")
    with pytest.raises(ConfigError, match=f"site.yaml:2.*{message}"):
        receiver_of(tmp_path, patterns_file=str(tmp_path / "site.yaml"))
