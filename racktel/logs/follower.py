"""What the sources that follow a log share. The log is their queue: they wait rather than drop."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import ClassVar, Literal, TypeVar

from racktel.component import Context, Receiver
from racktel.component.senders import sender_of
from racktel.config.settings import Duration, Settings, setting
from racktel.errors import BadData, TryAgain, describe
from racktel.model.batch import Batch
from racktel.model.signal import Signal

_DELIVERY_SECONDS = 60
_PARTING_SECONDS = 3  # at a stop, for what was read to become safe; or it is read again
_REST_SECONDS = 2


class FollowerRetrySettings(Settings):
    enabled: bool = setting("While the pipeline refuses, wait; else drop.", default=True)
    initial_interval: Duration = setting("The first pause.", default=Duration(1))
    max_interval: Duration = setting("The longest pause.", default=Duration(30))
    max_elapsed_time: Duration = setting("Then drop the records; 0 is never.", default=Duration(0))

    def check(self) -> None:
        if not (self.initial_interval and self.max_interval):
            raise ValueError("`initial_interval` and `max_interval` must be above 0")


class DeliverySettings(Settings):
    storage: str = setting("The id of a `file_storage` extension, for positions.", default="")
    retry_on_failure: FollowerRetrySettings = setting(
        "How to retry.", default=FollowerRetrySettings()
    )


class FollowerSettings(DeliverySettings):
    start_at: Literal["beginning", "end"] = setting(
        "Where to begin if no position is stored.", default="end"
    )


S = TypeVar("S", bound=DeliverySettings)


class LogFollower(Receiver[S]):
    signals: ClassVar[frozenset[Signal]] = frozenset({Signal.LOGS})

    def __init__(self, settings: S, context: Context) -> None:
        super().__init__(settings, context)
        self.stopping = False
        self._failed_at = 0.0
        self.woken = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def follow(self) -> None:
        """Reads and hands on until `stopping`. After an error it is called again."""
        raise NotImplementedError

    async def close(self) -> None:
        """Saves the position for the last time."""

    async def start(self) -> None:
        self._task = asyncio.create_task(self._keep_following())

    async def stop(self) -> None:
        self.stopping = True
        self.woken.set()
        if self._task:
            await asyncio.wait([self._task], timeout=_PARTING_SECONDS)
            self._task.cancel()
            await asyncio.wait([self._task])
        await self.close()

    async def _keep_following(self) -> None:
        while not self.stopping:
            try:
                await self.follow()
            except Exception as error:
                self.log.debug("failed", exc_info=True)
                if not self.stopping:
                    self.stats.error("read", describe(error))
                    self.stats.failing, self._failed_at = describe(error), time.monotonic()
                    await self.rest(_REST_SECONDS)

    async def rest(self, seconds: float | None) -> None:
        """Ends early if `woken` is set."""
        if not self.stopping:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self.woken.wait()
            self.woken.clear()

    async def until_readable(self, descriptor: int, seconds: float | None) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(descriptor, self.woken.set)
        try:
            await self.rest(seconds)
        finally:
            loop.remove_reader(descriptor)

    async def hand_on(
        self, batches: list[Batch], wait: Callable[[float], Awaitable[None]] | None = None
    ) -> None:
        """Returns once they are safe or counted as lost. Raises TryAgain only at a stop."""
        retry, began = self.settings.retry_on_failure, time.monotonic()
        pause: float = retry.initial_interval
        if began > self._failed_at + 2 * _REST_SECONDS:  # it has outlasted its last fault
            self.stats.failing = ""
        while batches:
            batch = Batch.join(batches)
            try:
                await self.context.outlet.deliver(batch, _DELIVERY_SECONDS)
            except BadData as error:
                if len(batches) == 1:
                    self._count_lost("rejected", batch, error)
                else:  # one file's lines must not take the others' along
                    for alone in batches:
                        await self.hand_on([alone], wait)
            except TryAgain as error:
                if self.stopping:
                    raise
                if retry.enabled and not 0 < retry.max_elapsed_time <= time.monotonic() - began:
                    self.stats.error("waiting", f"reading waits for the pipeline: {error}")
                    await (wait or self.rest)(pause)
                    pause = min(pause * 1.5, retry.max_interval)
                    continue
                self._count_lost("retries_exhausted", batch, error)
            return

    def _count_lost(self, reason: str, batch: Batch, error: Exception) -> None:
        for resource, chunk in batch.parts:
            self.stats.drop(reason, Signal.LOGS, chunk.items, describe(error), sender_of(resource))
