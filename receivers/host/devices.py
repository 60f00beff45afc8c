"""The counters of network interfaces and block devices."""

import time

from racktel.system.kernel_files import decoded

from . import metrics
from .interfaces import is_up_and_not_loopback
from .part import HostPart, PartSeries
from .settings import matches
from .stacking import stacked_disks, stacked_interfaces

_NET_COLUMNS = (0, 1, 2, 3, 8, 9, 10, 11)
_SECTOR = 512
_DISKIO_COLUMNS = tuple(
    (3 + at, _SECTOR if field.endswith("_bytes") else 1) for at, field in enumerate(metrics.DISKIO)
)
_UNUSED_DEVICE = b" 0" * len(metrics.DISKIO)


class Net(HostPart):
    name = "net"

    def prepare(self) -> None:
        self._file = self.file(self.settings.net_path("dev"))
        self._all: list[bytes] = []
        self._chosen: list[int] = []
        self._names: tuple[list[str], list[str]] = [], []  # all, and the stacked ones
        self._choose_at = 0.0

    def read(self) -> bytes:
        lines = [line.rpartition(b":") for line in self._file.read().splitlines()[2:]]
        names = [line[0] for line in lines]
        if names != self._all or time.monotonic() >= self._choose_at:
            self._choose(names)
        rows = [lines[at][2].split() for at in self._chosen]
        return self.shape.pack(*[int(row[column]) for column in _NET_COLUMNS for row in rows])

    def _choose(self, names: list[bytes]) -> None:
        patterns, folder = self.settings.interfaces, self.settings.path("sys/class/net")
        chosen = {
            name: at
            for at, name in enumerate(decoded(raw.strip()) for raw in names)
            if name
            and (matches(name, patterns) if patterns else is_up_and_not_loopback(folder, name))
        }
        self._all, self._chosen = names, list(chosen.values())
        self._choose_at = time.monotonic() + self.settings.slow_interval
        if (now := (list(chosen), stacked_interfaces(folder, list(chosen)))) != self._names:
            self._names = now
            rows, stacked = ([(("interface", name),) for name in group] for group in now)
            self.shape = PartSeries(metrics.NET.values(), rows).with_flags(
                metrics.NET_STACKED, stacked
            )


class DiskIo(HostPart):
    name = "diskio"

    def prepare(self) -> None:
        self._file = self.file(self.settings.path("proc/diskstats"))
        self._all: list[bytes] = []
        self._chosen: list[int] = []

    def read(self) -> bytes:
        lines = (line for line in self._file.read().splitlines() if _UNUSED_DEVICE not in line)
        rows = [row for line in lines if len(row := line.split()) >= 3 + len(_DISKIO_COLUMNS)]
        names = [row[2] for row in rows]
        if names != self._all:
            patterns = [pattern.removeprefix("/dev/") for pattern in self.settings.devices] or ["*"]
            chosen = {n: at for at, n in enumerate(map(decoded, names)) if matches(n, patterns)}
            self._all, self._chosen = names, list(chosen.values())
            stacked = stacked_disks(self.settings.path("sys/class/block"), list(chosen))
            self.shape = PartSeries(
                metrics.DISKIO.values(), [(("name", name),) for name in chosen]
            ).with_flags(metrics.DISK_STACKED, [(("name", name),) for name in stacked])
        return self.shape.pack(
            *[int(rows[at][col]) * unit for col, unit in _DISKIO_COLUMNS for at in self._chosen]
        )
