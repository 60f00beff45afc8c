"""A node's /proc and /sys, as its loads make them."""

from racktel.demo.cluster.world import books, file_servers, processors
from racktel.demo.cluster.world.files import Files
from racktel.demo.cluster.world.model import (
    CPU,
    DISK,
    ETHERNET,
    FABRIC,
    GIB,
    METADATA,
    MIB,
    NODE_CPUS,
    NODE_MEMORY,
    READ,
    WRITE,
    SimulatedNode,
    Site,
)

_TICKS = 100
_RAPL = "sys/class/powercap/intel-rapl:0"
_RAPL_RANGE = 262_143_328_850
_PORT = "sys/class/infiniband/mlx5_0/ports/1"
_LUSTRE = "sys/kernel/debug/lustre/llite/scratch-ffff8e5a7c3b9000/stats"
_CPU_LINES = "".join(f"cpu{n} 0 0 0 0 0 0 0 0 0 0\n" for n in range(NODE_CPUS))
# The part of the traffic that each device counts: a VLAN on a bond, and LVM on a partition.
_INTERFACES = {"lo": 0, "eth0": 0.5, "eth1": 0.5, "bond0": 1, "bond0.40": 1}
_LOWER = {"bond0": ["eth0", "eth1"], "bond0.40": ["bond0"]}
_DISKS = {"sda": "pci0/sda", "sda2": "pci0/sda/sda2", "dm-0": "virtual/block/dm-0"}


class SimulatedKernel:
    """One boot of a node."""

    def __init__(self, site: Site, node: SimulatedNode, files: Files, booted: float) -> None:
        self._node, self._files, self.booted = node, files, booted
        self._storage = site.storage
        for folder in "proc", "sys", "dev", "run":
            files.remove(folder)
        files.write("proc/sys/kernel/random/boot_id", f"{node.name}-{booted:.0f}")
        files.write("proc/vmstat", "thp_fault_alloc 0")
        files.write(f"{_RAPL}/name", "package-0")
        files.write(f"{_RAPL}/max_energy_range_uj", _RAPL_RANGE)
        files.write(f"{_PORT}/link_layer", "InfiniBand")
        for name in _INTERFACES:
            home = f"sys/devices/{'pci0' if name.startswith('eth') else 'virtual'}/net/{name}"
            files.write(f"{home}/flags", "0x9" if name == "lo" else "0x1003")
            files.link(f"sys/class/net/{name}", home)
            for lower in _LOWER.get(name, ()):
                files.link(f"{home}/lower_{lower}", f"sys/class/net/{lower}")
        for name, home in _DISKS.items():
            files.write(f"sys/devices/{home}/{'partition' if name == 'sda2' else 'size'}", 2)
            files.link(f"sys/class/block/{name}", f"sys/devices/{home}")
        files.link("sys/devices/virtual/block/dm-0/slaves/sda2", "sys/class/block/sda2")
        if node.gpu_minors:
            files.write("dev/nvidiactl", "")
            listed = "Name=gpu File=/dev/nvidia[0-3]"
            files.write("etc/slurm/gres.conf", "AutoDetect=nvml" if site.detects_gpus else listed)

    def show(self, now: float) -> None:
        write, seconds = self._files.write, now - self.booted
        totals = books.node_totals(self._node, self.booted, now)
        present = [
            (task, task.slot(now - run.start))
            for run, task in self._node.work
            if run.start <= now < run.end
        ]
        busy, idle = int(totals[CPU] * _TICKS), int((seconds * NODE_CPUS - totals[CPU]) * _TICKS)
        all_cpus = f"cpu  {busy - busy // 25} 0 {busy // 25} {idle} 0 0 0 0 0 0"
        write("proc/stat", f"{all_cpus}\n{_CPU_LINES}btime {self.booted + self._node.skew:.0f}")
        load = sum(task.rates[slot, CPU] for task, slot in present)
        write("proc/loadavg", f"{load:.2f} {load:.2f} {load:.2f} 1/500 4000")
        write("proc/uptime", f"{seconds:.2f} 0.00")
        available = int(NODE_MEMORY - GIB - sum(task.need[slot] for task, slot in present))
        cache = min(int(sum(task.cache[slot] for task, slot in present)), available)
        sizes = {"MemTotal": NODE_MEMORY, "MemFree": available - cache, "MemAvailable": available}
        sizes |= {"Buffers": 0, "Cached": cache}
        write("proc/meminfo", "\n".join(f"{k}: {max(v, 0) // 1024} kB" for k, v in sizes.items()))
        write(f"{_RAPL}/energy_uj", int(books.cpu_joules(totals, seconds) * 1e6) % _RAPL_RANGE)
        self._show_traffic(totals.tolist())
        if self._node.processor:
            processors.show(self._node, self._files, now)
        if self._storage:
            file_servers.show_client(self._storage, self._node, self._files, now)

    def _show_traffic(self, totals: list[float]) -> None:
        write = self._files.write
        lines = ["Inter-|   Receive |  Transmit", " face |bytes packets|bytes packets"]
        for name, part in _INTERFACES.items():
            each_way = int(totals[ETHERNET] * part / 2)
            lines.append(f"{name}:" + f" {each_way} {each_way // 1400} 0 0 0 0 0 0" * 2)
        write("proc/net/dev", "\n".join(lines))
        sectors = int(totals[DISK] / 512)
        counts = f"9 0 72 1 {sectors // 256} 0 {sectors} 1 0 1 1 0 0 0 0 0 0"
        write("proc/diskstats", "\n".join(f"8 0 {name} {counts}" for name in _DISKS))
        for way in "rcv", "xmit":
            write(f"{_PORT}/counters/port_{way}_data", int(totals[FABRIC] / 8))
            write(f"{_PORT}/counters/port_{way}_packets", int(totals[FABRIC] / 4096))
        lines = ["snapshot_time 0.0 secs.nsecs"]
        for name, size in ("read_bytes", int(totals[READ])), ("write_bytes", int(totals[WRITE])):
            if size:  # Lustre leaves out what is still zero
                lines.append(f"{name} {size // MIB + 1} samples [bytes] 1 {MIB} {size}")
        if calls := int(totals[METADATA] / 4):
            counts_of = {"open": calls, "close": calls, "getattr": 2 * calls}
            lines += [f"{name} {count} samples [regs]" for name, count in counts_of.items()]
        write(_LUSTRE, "\n".join(lines))
