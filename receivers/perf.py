"""Counts events on every CPU through perf_event_open, for nodes without LIKWID."""

import ctypes
import errno
import os
import platform
import struct
import time
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from racktel.api import (
    Absent,
    BlockingCalls,
    Context,
    Metric,
    RacktelError,
    Readings,
    Source,
    SourceSettings,
    setting,
)

EventName: TypeAlias = Literal[
    "cycles", "instructions", "cache_references", "cache_misses", "branches", "branch_misses",
    "ref_cycles", "cpu_clock", "page_faults", "context_switches", "cpu_migrations",
]  # fmt: skip

_HARDWARE, _SOFTWARE = 0, 1
# The kernel's type and number of each event, and its metric.
EVENTS = {
    name: (kind, number, Metric.counter(f"perf.{name}", unit, description, labels="cpu"))
    for name, kind, number, unit, description in (
        ("cycles", _HARDWARE, 0, "{cycle}", "Core cycles"),
        ("instructions", _HARDWARE, 1, "{instruction}", "Instructions retired"),
        ("cache_references", _HARDWARE, 2, "{access}", "Accesses, usually to the last cache level"),
        ("cache_misses", _HARDWARE, 3, "{miss}", "Those that missed"),
        ("branches", _HARDWARE, 4, "{branch}", "Branches retired"),
        ("branch_misses", _HARDWARE, 5, "{branch}", "Those that were mispredicted"),
        ("ref_cycles", _HARDWARE, 9, "{cycle}", "Cycles at the nominal frequency"),
        ("cpu_clock", _SOFTWARE, 0, "ns", "Time on the CPU's clock"),
        ("page_faults", _SOFTWARE, 2, "{fault}", "Page faults"),
        ("context_switches", _SOFTWARE, 3, "{switch}", "Context switches"),
        ("cpu_migrations", _SOFTWARE, 4, "{migration}", "Tasks that moved between CPUs"),
    )
}
COVERAGE = Metric.gauge(
    "perf.coverage",
    "1",
    "Share of the interval that an event held a counter; below 1 its count is an estimate",
    labels="event",
)

_SYSCALLS = {"x86_64": 298, "aarch64": 241, "riscv64": 241, "ppc64le": 319}
_ATTRIBUTES = struct.Struct("IIQ16xQ24x")  # perf_event_attr: type, size, config, read_format
_WITH_TIMES = 3  # a read gives the count, the time enabled and the time running
_CLOSE_ON_EXEC = 8
_NOT_OFFERED = errno.ENOENT, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS
_LOOK_AGAIN_SECONDS = 60


class PerfSettings(SourceSettings):
    events: list[EventName] = setting(
        "What to count. Those that this CPU lacks are left out.",
        default=["cycles", "instructions", "cache_references", "cache_misses", "cpu_migrations"],
    )
    per_cpu: bool = setting("A series for each CPU, rather than the node's sum.", default=False)

    def check(self) -> None:
        super().check()
        if not self.events:
            raise ValueError("`events` cannot be empty")


def open_event(name: str, cpu: int) -> int:
    """A descriptor that counts for all tasks on a CPU. Raises OSError."""
    if platform.machine() not in _SYSCALLS:
        raise Absent(f"perf_event_open is not known on {platform.machine()}")
    kind, number, _ = EVENTS[name]
    attributes = ctypes.create_string_buffer(
        _ATTRIBUTES.pack(kind, _ATTRIBUTES.size, number, _WITH_TIMES)
    )
    call, *arguments = map(
        ctypes.c_long, (_SYSCALLS[platform.machine()], -1, cpu, -1, _CLOSE_ON_EXEC)
    )
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(call, attributes, *arguments)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


def online_cpus() -> list[int]:
    runs = (run.split("-") for run in Path("/sys/devices/system/cpu/online").read_text().split(","))
    return [cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)]


class Scaled:
    """Totals of one event, corrected for the time that it shared its counter with others.

    Each interval is scaled by itself: scaling the whole count could make it fall.
    """

    def __init__(self, cpus: int) -> None:
        self.totals = np.zeros(cpus, np.int64)
        self.coverage: float | None = None
        self._last = np.zeros((cpus, 3), np.int64)

    def advance(self, now: NDArray[np.int64]) -> None:
        """`now` has each CPU's count, time enabled and time running."""
        count, enabled, running = (now - self._last).T
        ran = running > 0  # if not, the interval is estimated together with the next
        extra = np.rint(count * ((enabled - running) / np.maximum(running, 1))).astype(np.int64)
        self.totals += np.where(ran, count + extra, 0)
        self._last[ran] = now[ran]
        self.coverage = float(running.sum() / enabled.sum()) if enabled.any() else None

    @property
    def has_run(self) -> bool:
        return bool(self._last.any())


class PerfSource(Source[PerfSettings]):
    """Cycles, instructions and cache misses of the whole node, from the kernel's perf events."""

    metrics = (*(metric for _, _, metric in EVENTS.values()), COVERAGE)
    warm_up_seconds = 0.5

    def __init__(self, settings: PerfSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._calls = BlockingCalls(self.id)  # a read waits for the CPU that it asks
        self._cpus: list[int] = []
        self._descriptors: dict[str, list[int]] = {}
        self._counts: dict[str, Scaled] = {}
        self._look_again = 0.0

    async def collect(self, readings: Readings) -> None:
        await self._calls.run(self._read)
        if not self._descriptors:
            raise Absent(f"this machine offers none of: {', '.join(self.settings.events)}")
        counted = {name: one for name, one in self._counts.items() if one.has_run}
        if counted and self.settings.per_cpu:
            readings.add_table(
                [EVENTS[name][2] for name in counted],
                [(("cpu", str(cpu)),) for cpu in self._cpus],
                np.column_stack([one.totals for one in counted.values()]),
            )
        for name, one in self._counts.items():
            if name in counted and not self.settings.per_cpu:
                readings.add(EVENTS[name][2], sum(one.totals.tolist()))
            readings.add(COVERAGE, one.coverage, event=name)
            if one.coverage == 0:
                readings.problem(
                    "not_counting", f"{name} got no counter: other users hold them all"
                )

    def _read(self) -> None:
        if time.monotonic() >= self._look_again:
            if (cpus := online_cpus()) != self._cpus:
                self._open(cpus)
            self._look_again = time.monotonic() + _LOOK_AGAIN_SECONDS
        for name, descriptors in self._descriptors.items():
            data = b"".join([os.read(descriptor, 24) for descriptor in descriptors])
            self._counts[name].advance(np.frombuffer(data, np.int64).reshape(len(descriptors), 3))

    def _open(self, cpus: list[int]) -> None:
        self._release()
        lacking = []
        for name in dict.fromkeys(self.settings.events):
            descriptors = self._descriptors[name] = []
            try:
                for cpu in cpus:
                    descriptors.append(open_event(name, cpu))
            except OSError as error:
                if error.errno not in _NOT_OFFERED:
                    self._release()
                    raise RacktelError(_explain(name, error)) from None
                lacking.append(name)
                for descriptor in self._descriptors.pop(name):
                    os.close(descriptor)
        if lacking and self._descriptors:
            self.log.info("this machine does not offer: %s", ", ".join(lacking))
        self._cpus = cpus
        self._counts = {name: Scaled(len(cpus)) for name in self._descriptors}

    def _release(self) -> None:
        self._cpus = []
        while self._descriptors:
            for descriptor in self._descriptors.popitem()[1]:
                os.close(descriptor)

    async def close(self) -> None:
        self._calls.close()
        if not self._calls.busy:
            self._release()


def _explain(name: str, error: OSError) -> str:
    if isinstance(error, PermissionError):
        return (
            "counting on every CPU needs CAP_PERFMON, or kernel.perf_event_paranoid at 0 or less"
            "; under systemd, the drop-in hardware-counters.conf"
        )
    return f"cannot count {name}: {error.strerror}"
