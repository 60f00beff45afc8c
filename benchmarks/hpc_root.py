"""A generated /proc and /sys of a two-socket compute node. Nothing in it was measured."""

import os
import random
from collections.abc import Callable
from pathlib import Path

from racktel.receivers.hpc.metrics import PORT_COUNTERS

_NFS_OPERATIONS = """NULL GETATTR SETATTR LOOKUP ACCESS READLINK READ WRITE CREATE MKDIR SYMLINK
MKNOD REMOVE RMDIR RENAME LINK READDIR READDIRPLUS FSSTAT FSINFO PATHCONF COMMIT""".split()
_CALLS = "open close mmap seek fsync readdir setattr getattr create unlink mkdir statfs".split()
_NUMA_FIELDS = """MemTotal MemFree MemUsed SwapCached Active Inactive Active(anon) Inactive(anon)
Active(file) Inactive(file) Unevictable Mlocked Dirty Writeback FilePages Mapped AnonPages Shmem
KernelStack PageTables NFS_Unstable Bounce WritebackTmp KReclaimable Slab SReclaimable SUnreclaim
AnonHugePages ShmemHugePages ShmemPmdMapped FileHugePages FilePmdMapped""".split()
_NUMA_COUNTS = "numa_hit numa_miss numa_foreign interleave_hit local_node other_node".split()
_COPIED = "meminfo vmstat loadavg uptime diskstats net/dev net/snmp"
_COPIED += " pressure/cpu pressure/io pressure/memory sysvipc/shm sysvipc/sem sysvipc/msg"


class Root:
    """Two threads a core, 32 threads a NUMA node, two InfiniBand ports, Lustre and NFS."""

    def __init__(self, path: Path, cpus: int, storage_targets: int = 32) -> None:
        self.path = path
        self._random = random.Random(1)
        self._ticks = 0
        self._moving: dict[str, Callable[[], str]] = {}
        (path / "proc/10").mkdir(parents=True)
        (path / "proc/self").symlink_to("10")
        self._add_host(cpus)
        self._add_processors(cpus)
        self._add_fabric()
        self._add_file_systems(storage_targets)
        for file in self._moving:
            self.write(file, "")
        self.advance()

    def write(self, file: str, text: object) -> None:
        (self.path / file).parent.mkdir(parents=True, exist_ok=True)
        (self.path / file).write_text(f"{text}\n")

    def advance(self) -> None:
        """A busy second passes. Files are overwritten in place and never shrink."""
        self._ticks += 1
        for file, text in self._moving.items():
            descriptor = os.open(self.path / file, os.O_WRONLY)
            os.write(descriptor, f"{text()}\n".encode())
            os.close(descriptor)

    def _count(self, numbers: int = 1) -> str:
        low = 10**9 + self._ticks * 1000
        return " ".join(str(low + self._random.randrange(1000)) for _ in range(numbers))

    def _add_host(self, cpus: int) -> None:
        for file in _COPIED.split():
            if os.path.exists(f"/proc/{file}"):
                self.write(f"proc/{file}", Path("/proc", file).read_text().rstrip("\n"))
        mounts = "1 0 8:1 / / rw - ext4 /dev/sda1 rw", "2 1 0:50 / /home rw - nfs fs:/home rw"
        self.write("proc/self/mountinfo", "\n".join(mounts) + ",addr=10.0.0.1")
        rows = (f"{n}: 0100000A:{n:04X} 0200000A:0016 01 0:0 0:0 0 0 0 {n}" for n in range(cpus))
        self.write("proc/net/tcp", "\n".join(["sl local_address rem_address st", *rows]))
        self.write("proc/self/mounts", "/dev/sda1 / ext4 rw 0 0")
        self.write("proc/sys/kernel/random/entropy_avail", 256)
        self._moving["proc/stat"] = lambda: "\n".join(
            [
                *(f"cpu{n} {self._count(4)} 0 0 0 0 0 0" for n in (" ", *range(cpus))),
                f"intr {self._count()}{' 0' * 1000}\nctxt {self._count()}\nbtime 1700000000",
                f"processes {self._count()}\nprocs_running {cpus}\nprocs_blocked 0",
            ]
        )
        for node in range(max(cpus // 32, 1)):
            folder = f"sys/devices/system/node/node{node}"
            self._keyed(f"{folder}/meminfo", [f"Node {node} {f}:" for f in _NUMA_FIELDS], " kB")
            self._keyed(f"{folder}/numastat", _NUMA_COUNTS, "")

    def _keyed(self, file: str, keys: list[str], unit: str) -> None:
        self._moving[file] = lambda: "\n".join(f"{key} {self._count()}{unit}" for key in keys)

    def _add_processors(self, cpus: int) -> None:
        cores = max(cpus // 4, 1)  # a socket
        for cpu in range(cpus):
            folder = f"sys/devices/system/cpu/cpu{cpu}"
            self.write(f"{folder}/topology/core_id", cpu % cores)
            self.write(f"{folder}/topology/physical_package_id", cpu // cores % 2)
            for kind in "core", "package":
                self.write(f"{folder}/thermal_throttle/{kind}_throttle_count", 0)
            for file in "available_governors", "governor", "driver", "setspeed":
                self.write(f"{folder}/cpufreq/scaling_{file}", "performance")
            self.write(f"{folder}/cpufreq/related_cpus", cpu)
            for kind in "scaling", "cpuinfo":
                self.write(f"{folder}/cpufreq/{kind}_min_freq", 1500000)
                self.write(f"{folder}/cpufreq/{kind}_max_freq", 3500000)
            self._moving[f"{folder}/cpufreq/scaling_cur_freq"] = lambda: str(
                self._random.randrange(2000000, 3000000)
            )
        for socket in 0, 1:
            for zone, name in (f"{socket}", f"package-{socket}"), (f"{socket}:0", "dram"):
                folder = f"sys/class/powercap/intel-rapl:{zone}"
                self.write(f"{folder}/name", name)
                self.write(f"{folder}/max_energy_range_uj", 262143328850)
                self._moving[f"{folder}/energy_uj"] = self._count
            folder = f"sys/class/hwmon/hwmon{socket}"
            self.write(f"{folder}/name", "coretemp")
            (self.path / f"sys/devices/platform/coretemp.{socket}").mkdir(parents=True)
            (self.path / folder / "device").symlink_to(
                f"../../../devices/platform/coretemp.{socket}"
            )
            for sensor in range(1, cores + 2):
                for file, text in ("label", f"Core {sensor}"), ("max", 85000), ("crit", 95000):
                    self.write(f"{folder}/temp{sensor}_{file}", text)
                self._moving[f"{folder}/temp{sensor}_input"] = lambda: str(
                    self._random.randrange(50, 80) * 1000
                )

    def _add_fabric(self) -> None:
        for device in "mlx5_0", "mlx5_1":
            port = f"sys/class/infiniband/{device}/ports/1"
            self.write(f"{port}/state", "4: ACTIVE")
            self.write(f"{port}/phys_state", "5: LinkUp")
            self.write(f"{port}/rate", "200 Gb/sec (4X HDR)")
            self.write(f"{port}/link_layer", "InfiniBand")
            self.write(f"{port}/hw_counters/out_of_buffer", 0)
            for file, (_, widths) in PORT_COUNTERS.items():
                if file.startswith("counters/") and max(widths) >= 32:
                    self._moving[f"{port}/{file}"] = self._count
                elif file.startswith("counters/"):
                    self.write(f"{port}/{file}", 0)

    def _stats(self, file: str, timed: list[str]) -> None:
        lines = [(name, "usecs") for name in timed]
        lines += ("read_bytes", "bytes"), ("write_bytes", "bytes")
        self._moving[f"sys/kernel/debug/lustre/{file}"] = lambda: "\n".join(
            [
                f"snapshot_time {self._count()}.0 secs.nsecs",
                *(f"{n} {self._count()} samples [{u}] 1 9 {self._count(2)}" for n, u in lines),
            ]
        )

    def _add_file_systems(self, storage_targets: int) -> None:
        mount = "ffff88105db50000"
        self._stats(f"llite/scratch-{mount}/stats", _CALLS)
        self._stats(f"mdc/scratch-MDT0000-mdc-{mount}/stats", ["req_waittime", "mds_close"])
        for target in range(storage_targets):
            timed = ["req_waittime", "ost_read", "ost_write", "obd_ping"]
            self._stats(f"osc/scratch-OST{target:04x}-osc-{mount}/stats", timed)
        self._moving["sys/kernel/debug/lnet/stats"] = lambda: f"0 28 0 {self._count(8)}"
        self._moving["proc/net/rpc/nfs"] = lambda: (
            f"net 0 0 0 0\nrpc {self._count(3)}\nproc3 22 {self._count(22)}"
        )
        self._moving["proc/self/mountstats"] = lambda: "\n\t".join(
            [
                "device fs:/home mounted on /home with fstype nfs statvers=1.1",
                f"age:\t{self._count()}\n\tevents:\t{self._count(27)}\n\tbytes:\t{self._count(8)}",
                f"xprt:\ttcp {self._count(13)}\n\tper-op statistics",
                *(
                    f"{name}: {self._count(9) if 0 < place < 8 else '0 ' * 9}"
                    for place, name in enumerate(_NFS_OPERATIONS)
                ),
            ]
        )
