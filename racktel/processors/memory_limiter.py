"""The `memory_limiter` processor."""

import math
from typing import Self

from racktel.api import (
    Batch,
    ConfigError,
    Context,
    Duration,
    Processor,
    Settings,
    TooLarge,
    TryAgain,
    setting,
)
from racktel.component.budget import BUDGET, current_claim
from racktel.component.headroom import MIB, Headroom
from racktel.system.memory import available_bytes

_COPIES = 3  # of a polled batch's bytes, in later stages


class MemoryLimiterSettings(Settings):
    check_interval: Duration = setting(
        "How often memory is measured when little data comes.", default=Duration(1)
    )
    limit_mib: int = setting("The limit. If 0, `limit_percentage` applies.", default=0)
    limit_percentage: int = setting(
        "The limit, as a share of the cgroup's limit or else of the machine's memory.", default=80
    )
    spike_limit_mib: int = setting(
        "Large requests are refused this far below the limit. If 0, a fifth of the limit.",
        default=0,
    )
    spike_limit_percentage: int = setting("The same, as `limit_percentage` is.", default=0)

    def check(self) -> None:
        if self.check_interval <= 0:
            raise ValueError("`check_interval` must be above 0")
        if min(self.limit_mib, self.spike_limit_mib, self.spike_limit_percentage) < 0:
            raise ValueError("a limit cannot be negative")
        if not self.limit_mib and not 0 < self.limit_percentage <= 100:
            raise ValueError("`limit_percentage` must be from 1 to 100")


class MemoryLimiter(Processor[MemoryLimiterSettings]):
    """Sets the memory limit that every receiver's requests are charged against.

    Near it, caches shrink and senders are told to retry, the greediest first. Put it first in
    each pipeline. Polled data passes up to the limit itself; past that it is dropped and counted.
    """

    reads_items = False

    def __init__(self, settings: MemoryLimiterSettings, context: Context) -> None:
        super().__init__(settings, context)
        total = available_bytes()
        self.limit = settings.limit_mib * MIB or total * settings.limit_percentage // 100
        spike = settings.spike_limit_mib * MIB or total * settings.spike_limit_percentage // 100
        self.soft_limit = self.limit - (spike or self.limit // 5)
        if self.soft_limit <= 0:
            raise ValueError("the spike limit must be below the limit")
        self._idle = math.inf
        self._headroom = self._measured_now()

    def _measured_now(self) -> Headroom:
        idle = min(self._idle, BUDGET.headroom.idle) if BUDGET.headroom else self._idle
        return Headroom(self.limit, self.soft_limit, self.settings.check_interval, idle)

    def carry_on_from(self, earlier: Self) -> None:
        """The series that it holds by now are not part of what the process needs when idle."""
        super().carry_on_from(earlier)
        self._idle = earlier._headroom.idle

    async def start(self) -> None:
        headroom = self._measured_now()
        if headroom.idle >= self.soft_limit:
            raise ConfigError(
                f"the collector takes {headroom.idle // MIB} MiB when idle, and would refuse all "
                f"data from {self.soft_limit // MIB} MiB; raise `limit_mib`"
            )
        self._headroom = BUDGET.follow(headroom)

    async def stop(self) -> None:
        BUDGET.unfollow(self._headroom)

    def process(self, batch: Batch) -> Batch:
        """A sender's request has been charged already; for it, this only guards the hard limit."""
        cost = 0 if current_claim() else _COPIES * batch.size
        try:
            if cost > self.limit - self._headroom.idle:
                raise TooLarge(
                    f"{batch.items:,} items at once do not fit in the memory limit of "
                    f"{self.limit // MIB:,} MiB; send smaller requests"
                )
            self._headroom.admit_own(cost)
        except (TooLarge, TryAgain) as error:
            self.stats.count("refused", batch.signal, batch.items)
            self.stats.error("memory", f"refusing data: {error}")
            raise
        return batch
