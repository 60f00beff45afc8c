"""The node's own counts that hooks and the collector compare."""

import os
from pathlib import Path

from racktel.system import kernel_files


def node_cpu_seconds(root: Path = Path("/")) -> float | None:
    """The time that all CPUs have been busy since the boot."""
    all_cpus = kernel_files.read_start(root / "proc/stat", 512).partition(b"\n")[0]
    try:
        user, nice, system, _, _, irq, softirq = map(int, all_cpus.split()[1:8])
    except ValueError:
        return None
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def boot_id(root: Path = Path("/")) -> str:
    return kernel_files.text(root / "proc/sys/kernel/random/boot_id")
