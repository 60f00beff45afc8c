"""The `host` source's settings."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Literal, get_args

from racktel.api import Duration, SourceSettings, setting

PartName = Literal[
    "cpu", "mem", "net", "disk", "diskio", "netstat", "ethtool", "kernel", "pressure", "load"
]
PARTS: tuple[PartName, ...] = get_args(PartName)


class HostSettings(SourceSettings):
    root_path: str = setting("Where the host's / is mounted, as in a container.", default="/")
    parts: list[PartName] = setting("What to read.", default=list(PARTS))
    slow_interval: Duration = setting(
        "The costly parts (disk, netstat, ethtool, protocol counters) are read no more often.",
        default=Duration(10),
    )
    per_cpu: bool = setting("Report each CPU.", default=True)
    total_cpu: bool = setting("Report all CPUs together, as `cpu-total`.", default=True)
    interfaces: list[str] = setting(
        "Patterns for `net`. Empty means all that are up, less loopback.", default=[]
    )
    protocol_stats: bool = setting("Report /proc/net/snmp as part of `net`.", default=True)
    devices: list[str] = setting(
        "Patterns for `diskio`. Empty means all that have done any I/O.", default=[]
    )
    mount_points: list[str] = setting("Patterns for `disk`. Empty means all.", default=[])
    ignore_fs: list[str] = setting(
        "File system types that `disk` leaves out.",
        default=["tmpfs", "devtmpfs", "devfs", "iso9660", "overlay", "aufs", "squashfs"],
    )
    ethtool_include: list[str] = setting(
        "Patterns of interfaces for `ethtool`. Empty means all that are up.", default=[]
    )
    ethtool_exclude: list[str] = setting("Patterns of interfaces to leave out.", default=["veth*"])
    ethtool_per_queue: bool = setting(
        "Also report a driver's statistics for each queue: thousands on a fast card.", default=False
    )

    def check(self) -> None:
        super().check()
        if not self.parts:
            raise ValueError(f"`parts` needs at least one of: {', '.join(PARTS)}")

    @property
    def blocking_timeout(self) -> float:
        """How long to wait for a mount or a driver, so that the poll as a whole stays in time."""
        return self.timeout / 2 or 2.0

    def path(self, inside: str) -> str:
        return os.path.join(self.root_path or "/", inside.lstrip("/"))

    def net_path(self, name: str) -> str:
        """/proc/net shows the reader's own namespace; the host's is that of its process 1."""
        of_host = self.path(f"proc/1/net/{name}")
        if self.root_path.strip("/") and os.access(of_host, os.R_OK):
            return of_host
        return self.path(f"proc/net/{name}")


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
