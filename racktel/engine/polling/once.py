"""Polls sources once, outside any pipeline."""

import asyncio
from typing import Any

from racktel.component import Context, Rejected
from racktel.engine.configuration import ComponentConfig
from racktel.engine.polling.source import Source
from racktel.errors import ConfigError, RacktelError
from racktel.model.batch import Batch
from racktel.model.signal import Signal


class Nowhere:
    """The outlet of a source whose polls the caller takes itself."""

    def accepts(self, signal: Signal) -> bool:
        return signal is Signal.METRICS

    async def deliver(self, batch: Batch, timeout: float) -> Rejected | None:
        raise RacktelError("a single poll takes only metrics")

    async def offer_foreign(self, batch: Batch, sender: str) -> None:
        pass

    def offer(self, batch: Batch) -> None:
        """Only markers for retired targets come this way, and one poll retires none."""


async def poll_once(receivers: list[ComponentConfig]) -> tuple[Batch, bool]:
    """What the polled receivers report, and whether every target could be read."""
    sources: list[Any] = []
    for config in receivers:
        if issubclass(config.kind, Source):
            context = Context(config.section, config.id, Nowhere(), sources)
            try:
                sources.append(config.kind(config.settings, context))
            except (RacktelError, ValueError) as error:
                raise ConfigError(f"{config.section}.{config.id}: {error}") from None
    if not sources:
        raise ConfigError("nothing to poll: no receiver under `receivers:` is a polled source")
    batches = await asyncio.gather(*map(poll_source, sources))
    return Batch.join(batches), are_healthy(sources)


def are_healthy(sources: list[Source[Any]]) -> bool:
    """Whether every target could be read."""
    has_failed = any(poller.error for source in sources for poller in source.pollers.values())
    return not (has_failed or any(source.stats.errors["targets"] for source in sources))


async def poll_source(source: Source[Any]) -> Batch:
    try:
        await source.open()
        if source.warm_up_seconds:
            await source.poll_now()
            await asyncio.sleep(source.warm_up_seconds)
        return await source.poll_now()
    finally:
        await source.close()
