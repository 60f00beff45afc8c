"""The parts whose series are the same on all machines of a kind, which so share a layout."""

import contextlib
import errno
import re

import numpy as np
from numpy.typing import NDArray

from racktel.api import Absent, BadData

from . import metrics
from .part import HostPart, PartSeries

_CPU_LINES = re.compile(rb"(?:cpu[^\n]*\n)+")
_STATES = len(metrics.CPU)
_BUSY_OR_IDLE = 8  # the two guest columns are counted in user and nice already
_TOTAL = -1


class Cpu(HostPart):
    name = "cpu"

    def prepare(self) -> None:
        self._before: NDArray[np.int64] = np.zeros((1 + _STATES, 0), np.int64)
        self._reported = b""

    def read(self) -> bytes:
        now, before = self._ticks(), self._before
        self._before = now
        if now[0].tobytes() != before[0].tobytes():  # the first poll, or a CPU came or went
            _, in_now, in_before = np.intersect1d(now[0], before[0], return_indices=True)
            now, before = now[:, in_now], before[:, in_before]
        numbers, change = now[0], now[1:] - before[1:]
        elapsed = change[:_BUSY_OR_IDLE].sum(0)
        if elapsed.min(initial=1) <= 0:
            moved = elapsed > 0
            numbers, change, elapsed = numbers[moved], change[:, moved], elapsed[moved]
        if numbers.tobytes() != self._reported:
            self._reported = numbers.tobytes()
            names = ["cpu-total" if n == _TOTAL else f"cpu{n}" for n in numbers.tolist()]
            self.shape = PartSeries(metrics.CPU.values(), [(("cpu", name),) for name in names])
        change[:2] -= change[_BUSY_OR_IDLE:]
        usage: NDArray[np.float64] = np.maximum(change, 0) * 100.0 / elapsed  # iowait can fall
        return usage.tobytes()

    def _ticks(self) -> NDArray[np.int64]:
        """A column a CPU: its number, then its ticks in each state."""
        found = _CPU_LINES.match(self.stat.read())
        if not found:
            raise BadData(f"{self.stat.file.path} does not start with `cpu` lines")
        total, _, each = found[0].partition(b"\n")
        lines = b"%d%b\n" % (_TOTAL, total[3:]) if self.settings.total_cpu else b""
        if self.settings.per_cpu:
            lines += each.replace(b"cpu", b"")
        width = len(total.split())
        table = np.fromstring(lines, np.int64, sep=" ").reshape(lines.count(b"\n"), width)
        if width <= _STATES:  # sandboxed and very old kernels
            table = np.pad(table, ((0, 0), (0, 1 + _STATES - width)))
        return table.T[: 1 + _STATES]


class Mem(HostPart):
    name = "mem"

    def prepare(self) -> None:
        self._file = self.file(self.settings.path("proc/meminfo"))
        self._words = -1
        self._places: list[tuple[str, int, int]] = []  # field, place among the words, factor

    def read(self) -> bytes:
        words = self._file.read().split()
        is_new = len(words) != self._words
        if is_new:
            self._find(words)
        values: dict[str, float] = {f: int(words[at]) * unit for f, at, unit in self._places}
        total = values["total"]
        values["cached"] = cached = values.get("cached", 0) + values.get("sreclaimable", 0)
        values["used"] = used = max(total - values["free"] - values.get("buffered", 0) - cached, 0)
        values["used_percent"] = 100 * used / total
        if "available" in values:
            values["available_percent"] = 100 * values["available"] / total
        if is_new:
            self.shape = PartSeries(metrics.MEM[field] for field in values)
            self._words = len(words)
        return self.shape.pack(*values.values())

    def _find(self, words: list[bytes]) -> None:
        places = {word: at + 1 for at, word in enumerate(words)}
        if b"MemTotal:" not in places or b"MemFree:" not in places:
            raise BadData(f"{self._file.path} lacks MemTotal or MemFree")
        self._places = [
            (field, at, 1024 if words[at + 1 : at + 2] == [b"kB"] else 1)
            for field, key in (metrics.MEMINFO_KEYS | {"cached": "Cached"}).items()
            if (at := places.get(f"{key}:".encode()))
        ]


class Kernel(HostPart):
    name = "kernel"
    _KEYS = (
        ("boot_time", b"\nbtime "),
        ("context_switches", b"\nctxt "),
        ("processes_forked", b"\nprocesses "),
        ("interrupts", b"\nintr "),
    )

    def prepare(self) -> None:
        self._entropy = self.file(self.settings.path("proc/sys/kernel/random/entropy_avail"))
        self._fields: list[str] = []

    def read(self) -> bytes:
        stat, values = self.stat.read(), {}
        for field, key in self._KEYS:
            if (at := stat.rfind(key)) >= 0:
                values[field] = int(stat[at : at + 40].split(None, 2)[1])
        with contextlib.suppress(OSError):  # hardened units hide /proc/sys
            values["entropy_avail"] = int(self._entropy.read())
        if list(values) != self._fields:
            self._fields = list(values)
            self.shape = PartSeries(metrics.KERNEL[field] for field in values)
        return self.shape.pack(*values.values())


class Pressure(HostPart):
    name = "pressure"
    _LINE = re.compile(rb"(some|full) avg10=(\S+) avg60=(\S+) avg300=(\S+) total=(\d+)")

    def prepare(self) -> None:
        self._resources = {
            resource: self.file(self.settings.path(f"proc/pressure/{resource}"))
            for resource in ("cpu", "memory", "io")
        }
        self._rows: list[tuple[str, bytes]] = []

    def read(self) -> bytes:
        rows, lines = [], []
        for resource, file in self._resources.items():
            try:
                content = file.read()
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.EOPNOTSUPP):
                    continue
                raise
            for kind, short, medium, long, total in self._LINE.findall(content):
                if kind == b"some" or resource != "cpu":
                    rows.append((resource, kind))
                    lines.append((float(short), float(medium), float(long), int(total)))
        if not rows:
            raise Absent("this kernel does not track pressure; boot it with psi=1")
        if rows != self._rows:
            self._rows = rows
            labels = [(("resource", resource), ("type", kind.decode())) for resource, kind in rows]
            self.shape = PartSeries(metrics.PRESSURE.values(), labels)
        return self.shape.pack(*[value for column in zip(*lines, strict=True) for value in column])


class Load(HostPart):
    name = "load"

    def prepare(self) -> None:
        self._loadavg = self.file(self.settings.path("proc/loadavg"))
        self._uptime = self.file(self.settings.path("proc/uptime"))
        self._fields: list[str] = []

    def read(self) -> bytes:
        short, medium, long = map(float, self._loadavg.read().split()[:3])
        values = {"load1": short, "load5": medium, "load15": long}
        try:
            values["n_cpus"] = self.stat.read().count(b"\ncpu")
            values["uptime"] = int(self._uptime.read().partition(b".")[0])
        except FileNotFoundError:
            pass
        if list(values) != self._fields:
            self._fields = list(values)
            self.shape = PartSeries(metrics.SYSTEM[field] for field in values)
        return self.shape.pack(*values.values())
