"""How much memory this process has, and may have."""

import os
import re
from pathlib import Path

from racktel.system import kernel_files

_RESIDENT = re.compile(rb"Rss(?:Anon|File):\s+(\d+)")


def resident_bytes() -> int:
    """Without the shared memory of others, such as DAOS's, which this process only maps."""
    if found := _RESIDENT.findall(kernel_files.read_once("/proc/self/status")):
        return 1024 * sum(map(int, found))
    return int(kernel_files.read_once("/proc/self/statm").split()[1]) * os.sysconf("SC_PAGE_SIZE")


def available_bytes(root: Path = Path("/")) -> int:
    """The tightest limit of this process's cgroup and those above it, or the machine's memory."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in kernel_files.text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own = Path(path.lstrip("/"))
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (own, *own.parents):
                text = kernel_files.text(root / "sys/fs/cgroup" / controllers / folder / name)
                limits += [int(text)] if text.isdigit() else []
    return min(limits)
