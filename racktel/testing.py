"""Helpers for testing a component, ours or yours."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import yaml

from racktel.component import Component, Context, Rejected
from racktel.config.bind import bind
from racktel.config.document import parse_document
from racktel.config.load import load_config
from racktel.model.batch import Batch
from racktel.model.points import Point, points
from racktel.model.signal import Signal
from racktel.polling.source import Source
from racktel.service import Service

__all__ = ["Recorder", "build", "points", "poll", "running", "value"]

C = TypeVar("C", bound=Component[Any])


class Recorder:
    """An outlet that keeps what it is given. Set `refusal` to make `deliver` raise it."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.refusal: Exception | None = None

    def accepts(self, signal: Signal) -> bool:
        return True

    async def deliver(self, batch: Batch, timeout: float) -> Rejected | None:
        if self.refusal:
            raise self.refusal
        self.offer(batch)
        return None

    def offer(self, batch: Batch) -> None:
        self.batches.append(batch)


def build(kind: type[C], settings: dict[str, Any] | None = None, name: str = "test") -> C:
    """A component with settings as YAML would give them. Its `context.outlet` is a Recorder."""
    document = parse_document(yaml.safe_dump(settings).replace("$", "$$"), "settings")
    return kind(bind(document, kind.settings_class, name), Context("test", name, Recorder()))


def poll(kind: type[Source[Any]], settings: dict[str, Any] | None = None) -> list[Point]:
    """Open a source, poll it once and close it."""

    async def once() -> list[Point]:
        source = build(kind, settings)
        try:
            await source.open()
            return list(points(await source.poll_now()))
        finally:
            await source.close()

    return asyncio.run(once())


def value(found: list[Point], name: str, /, **labels: object) -> Any:
    """The value of the one point with that metric name and at least those labels."""
    matching = [
        point
        for point in found
        if point.metric.name == name and labels.items() <= point.attributes.items()
    ]
    if len(matching) != 1:
        raise LookupError(f"{len(matching)} points match {name} {labels}")
    return matching[0].value


@contextlib.asynccontextmanager
async def running(config: str) -> AsyncIterator[Service]:
    """A collector in this process, from YAML text."""
    service = Service(load_config(parse_document(config, "config")))
    await service.start()
    try:
        yield service
    finally:
        await service.stop()
