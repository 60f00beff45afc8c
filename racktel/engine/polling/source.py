"""A source, and the clock that polls it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, ClassVar, TypeVar

from racktel.component import Context, Receiver
from racktel.config.settings import Duration, Settings, setting
from racktel.errors import describe
from racktel.model.attributes import Value
from racktel.model.batch import Batch
from racktel.model.signal import Signal

if TYPE_CHECKING:  # these load NumPy, which a collector with no source may never need
    from racktel.engine.polling.poller import Poller, Target
    from racktel.engine.polling.readings import Readings

_LATE_NS = 10**9


class SourceSettings(Settings):
    collection_interval: Duration = setting(
        "Polls fall on multiples of this on the wall clock.", default=Duration(10)
    )
    timeout: Duration = setting(
        "The limit for one poll of one target; 0 means the interval, but at least 5s.",
        default=Duration(0),
    )

    def check(self) -> None:
        if self.collection_interval < 0.01:
            raise ValueError("`collection_interval` must be at least 10ms")


S = TypeVar("S", bound=SourceSettings)


def next_boundary(now_ns: int, interval_ns: int) -> int:
    return (now_ns // interval_ns + 1) * interval_ns


class Source(Receiver[S]):
    """Override `collect`; or `targets`, if it polls several things that can fail separately.

    `collect` runs on the event loop. Give anything that can block to `BlockingCalls`.
    """

    signals: ClassVar[frozenset[Signal]] = frozenset({Signal.METRICS})
    # For rates, which need two samples: `racktel collect` polls twice, this far apart.
    warm_up_seconds = 0.0
    # A target that has never been there is looked for no more often, however short the interval.
    absent_seconds = 0.0
    # A source with no `targets` of its own is its only target.
    name = ""
    attributes: Mapping[str, Value] = MappingProxyType({})

    def __init__(self, settings: S, context: Context) -> None:
        super().__init__(settings, context)
        self.pollers: dict[Target, Poller] = {}
        self._clock: asyncio.Task[None] | None = None
        self._polls: dict[asyncio.Task[None], Poller] = {}

    async def open(self) -> None:
        """Called before the first poll."""

    async def close(self) -> None:
        """Called after the last poll."""

    def targets(self) -> Sequence[Target]:
        """Asked before each poll. Return the same object for a target that has not changed."""
        return [self]

    def is_due(self, target: Target, time_ns: int) -> bool:
        """Asked once at each tick. Override it for targets with a longer interval of their own."""
        return True

    def interval_of(self, target: Target) -> float | None:
        """Seconds between its polls, by which gaps are told. Override it along with `is_due`."""
        return self.settings.collection_interval if type(self).is_due is Source.is_due else None

    async def collect(self, readings: Readings) -> None:
        raise NotImplementedError

    async def hand_on(self, target: Target, batch: Batch) -> None:
        """Passes on one poll of one target."""
        self.context.outlet.offer(batch)

    async def start(self) -> None:
        await self.open()
        self._clock = asyncio.create_task(self._keep_time())

    async def stop(self) -> None:
        tasks = [*self._polls, self._clock] if self._clock else []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.close()

    async def poll_now(self) -> Batch:
        """Poll every target once, outside the schedule. The caller hands the batch on."""
        now_ns = time.time_ns()
        polls = (
            poller.poll(now_ns, self.poll_timeout, self.interval_of(poller.target))
            for poller in self._current_pollers(now_ns)
        )
        batches = await asyncio.gather(*polls)
        return Batch(Signal.METRICS, (part for batch in batches for part in batch.parts))

    @property
    def poll_timeout(self) -> float:
        """Seconds that one poll of one target may take."""
        return self.settings.timeout or max(self.settings.collection_interval, 5)

    async def _keep_time(self) -> None:
        interval_ns = round(self.settings.collection_interval * 1e9)
        due_ns = time.time_ns()
        while True:
            for poller in self._current_pollers(due_ns):
                # A slow target misses turns; polls never overlap.
                is_busy = poller.lock.locked() or poller.is_handing_on
                if not (is_busy or poller.was_missing_within(self.absent_seconds)):
                    task = asyncio.create_task(self._poll(poller, due_ns))
                    self._polls[task] = poller
                    task.add_done_callback(self._polls.pop)
            now_ns = time.time_ns()
            woke_early = 0 < due_ns - now_ns < interval_ns
            due_ns = next_boundary(due_ns if woke_early else now_ns, interval_ns)
            await asyncio.sleep((due_ns - now_ns) / 1e9)
            # After a hang, a suspend or a step of the clock, the boundary is no longer the time.
            if not -interval_ns <= time.time_ns() - due_ns <= min(interval_ns, _LATE_NS):
                due_ns = time.time_ns()

    async def _poll(self, poller: Poller, time_ns: int) -> None:
        try:
            if self.is_due(poller.target, time_ns):
                batch = await poller.poll(
                    time_ns, self.poll_timeout, self.interval_of(poller.target)
                )
                poller.is_handing_on = True
                await self.hand_on(poller.target, batch)
        except Exception as error:
            self._fault("poll_lost", "a poll could not be passed on", error)
        finally:
            poller.is_handing_on = False

    def _fault(self, reason: str, what: str, error: Exception) -> None:
        """Whatever goes wrong with one target, the clock and the other targets carry on."""
        self.stats.error(reason, f"{what}: {describe(error)}")
        self.stats.note_loss(reason)
        self.log.debug("%s", what, exc_info=error)

    def _current_pollers(self, time_ns: int) -> list[Poller]:
        from racktel.engine.polling.poller import Poller

        try:
            targets = dict.fromkeys(self.targets())
        except Exception as error:
            self._fault("targets", "keeping the known targets", error)
            return list(self.pollers.values())
        known, self.pollers = self.pollers, {}
        for target in targets:
            poller = known.pop(target, None)
            try:
                self.pollers[target] = poller or Poller(self.id, target, self.stats, self.log)
            except Exception as error:
                self._fault("targets", "a target cannot be polled", error)
        if known:
            self._retire(set(known.values()), time_ns)
        return list(self.pollers.values())

    def _retire(self, pollers: set[Poller], time_ns: int) -> None:
        for task, poller in self._polls.items():
            if poller in pollers:
                task.cancel()  # or its readings would follow the markers, and never be ended
        for poller in pollers:
            try:
                self.context.outlet.offer(poller.retire(time_ns - 10**6))
            except Exception as error:
                self._fault("poll_lost", "a removed target's series could not be ended", error)
