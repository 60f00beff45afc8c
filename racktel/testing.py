"""Helpers for testing a component, ours or yours."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import yaml

from racktel.component import Component, Context, Rejected
from racktel.config.bind import bind
from racktel.config.document import parse_document
from racktel.engine.loading import load_config
from racktel.engine.polling.source import Source
from racktel.engine.service import Service
from racktel.model.batch import Batch
from racktel.model.layout import Layout
from racktel.model.points import Point, points
from racktel.model.resource import HOST, JOB, SIMULATED, Resource
from racktel.model.series import Metric, Scope, Series
from racktel.model.signal import Signal

if TYPE_CHECKING:
    from racktel.jobs.model import Job
    from racktel.jobs.store import JobStore

__all__ = ["Recorder", "build", "points", "poll", "running", "simulate_job", "value"]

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

    async def offer_foreign(self, batch: Batch, sender: str) -> None:
        self.offer(batch)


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


def simulate_job(
    store: "JobStore",
    series: Callable[[str, int], Mapping[str, float]],
    hosts: Sequence[str] = ("n1",),
    seconds: int = 600,
) -> "Job":
    """Stores a job that has just ended. `series` gives metrics' values by host and time into it."""
    start = int(time.time()) - seconds
    for host in hosts:
        resource = Resource.of({HOST: host, JOB: "1", SIMULATED: True})
        for elapsed in (*range(0, seconds, 10), seconds):
            values = {"job.start_time": start, **series(host, elapsed)}
            values |= {"job.end_time": start + seconds} if elapsed == seconds else {}
            gauges = [Series.number(Metric.gauge(name), is_float=True) for name in values]
            cells = np.array([*values.values()], np.float64).view(np.uint64)
            time_ns = (start + elapsed) * 10**9
            frame = Layout(Scope("simulated"), gauges).frame(cells, time_ns, start * 10**9)
            store.add_batch(Batch(Signal.METRICS, [(resource, frame)]))
    store.settle()
    return store.runs("1")[0]
