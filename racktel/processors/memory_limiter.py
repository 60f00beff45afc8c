"""The `memory_limiter` processor."""

import os
import re
import time
from pathlib import Path

from racktel.api import (
    Batch,
    ConfigError,
    Context,
    Duration,
    Processor,
    Settings,
    Signal,
    TooLarge,
    TryAgain,
    setting,
)
from racktel.caching import shrink_caches
from racktel.model.batch import Encoded
from racktel.system import heap, kernel_files

_MIB = 2**20
# What a batch may come to occupy in later stages: copies of its bytes, and objects for each
# series that has no layout yet.
_COPIES, _BYTES_PER_NEW_SERIES = 3, 1500
_RELIEF_SHARE = 0.1  # of one core, for collecting garbage
_RESIDENT = re.compile(rb"Rss(?:Anon|File):\s+(\d+)")


class MemoryLimiterSettings(Settings):
    check_interval: Duration = setting(
        "How often memory is measured when little data comes.", default=Duration(1)
    )
    limit_mib: int = setting("The limit. If 0, `limit_percentage` applies.", default=0)
    limit_percentage: int = setting(
        "The limit, as a share of the cgroup's limit or else of the machine's memory.", default=80
    )
    spike_limit_mib: int = setting(
        "Data is refused this far below the limit. If 0, a fifth of the limit.", default=0
    )
    spike_limit_percentage: int = setting("The same, as `limit_percentage` is.", default=0)

    def check(self) -> None:
        if self.check_interval <= 0:
            raise ValueError("`check_interval` must be above 0")
        if min(self.limit_mib, self.spike_limit_mib, self.spike_limit_percentage) < 0:
            raise ValueError("a limit cannot be negative")
        if not self.limit_mib and not 0 < self.limit_percentage <= 100:
            raise ValueError("`limit_percentage` must be from 1 to 100")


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


class MemoryLimiter(Processor[MemoryLimiterSettings]):
    """Near the memory limit, shrinks the caches and refuses data with a retryable error.

    Put it first in each pipeline. Polled data has no sender to refuse; it is dropped and counted.
    """

    def __init__(self, settings: MemoryLimiterSettings, context: Context) -> None:
        super().__init__(settings, context)
        total = available_bytes()
        self.limit = settings.limit_mib * _MIB or total * settings.limit_percentage // 100
        spike = settings.spike_limit_mib * _MIB or total * settings.spike_limit_percentage // 100
        self.soft_limit = self.limit - (spike or self.limit // 5)
        if self.soft_limit <= 0:
            raise ValueError("the spike limit must be below the limit")
        self._idle = self._used = resident_bytes()
        self._let_in = 0  # what batches may have added since `_used` was measured
        self._next_relief = 0.0
        self._next_check = 0.0

    async def start(self) -> None:
        self._idle = resident_bytes()
        if self._idle >= self.soft_limit:
            raise ConfigError(
                f"the collector takes {self._idle // _MIB} MiB when idle, and would refuse all "
                f"data from {self.soft_limit // _MIB} MiB; raise `limit_mib`"
            )

    def process(self, batch: Batch) -> Batch:
        cost = _COPIES * batch.size
        if batch.signal is Signal.METRICS:
            unknown = sum(chunk.items for _, chunk in batch.parts if isinstance(chunk, Encoded))
            cost += _BYTES_PER_NEW_SERIES * unknown
        if cost > self.limit - self._idle:
            self.stats.count("refused", batch.signal, batch.items)
            raise TooLarge(
                f"{batch.items:,} items at once do not fit in the memory limit of "
                f"{self.limit // _MIB:,} MiB; send smaller requests"
            )
        self._let_in += cost
        if self._let_in > _MIB or self._is_over(cost) or time.monotonic() >= self._next_check:
            self._measure(cost)
        if self._is_over(cost):
            self.stats.count("refused", batch.signal, batch.items)
            message = (
                f"{self._used // _MIB:,} MiB in use is near the limit of {self.limit // _MIB:,}"
            )
            self.stats.error("memory", f"refusing data: {message}")
            raise TryAgain(f"memory is short: {message}", 1)
        return batch

    def _is_over(self, cost: int) -> bool:
        return self._used > self.soft_limit or self._used + cost > self.limit

    def _measure(self, cost: int) -> None:
        self._used, self._let_in = resident_bytes(), cost
        began = time.monotonic()
        self._next_check = began + self.settings.check_interval
        if self._is_over(cost) and began >= self._next_relief:
            shrink_caches(0.5)
            heap.give_back()
            self._used = resident_bytes()
            self._next_relief = began + max((time.monotonic() - began) / _RELIEF_SHARE, 0.25)
