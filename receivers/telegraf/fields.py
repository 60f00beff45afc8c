"""Telegraf's measurements and fields as metrics."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TypeAlias, TypeVar

from racktel.api import BlockingCalls, Context, Metric, Readings, Source, SourceSettings
from racktel.formats.influx.line_protocol import MEASUREMENT

S = TypeVar("S", bound=SourceSettings)

# A measurement, its fields and its tags.
Measured: TypeAlias = tuple[str, Mapping[str, float | None], Mapping[str, str]]

_COUNTERS = "swap_in", "swap_out"  # Telegraf gives the others no type, so they are gauges


@lru_cache(maxsize=8192)
def field_metric(measurement: str, field: str) -> Metric:
    name = f"{measurement}_{field}"
    metric = Metric.counter(name) if name in _COUNTERS else Metric.gauge(name, integer=True)
    return replace(metric, metadata=((MEASUREMENT, measurement),))  # for the `influxdb` exporter


def declared(measurement: str, fields: str, labels: str = "") -> tuple[Metric, ...]:
    """For the reference. A field in capitals stands for all of its kind."""
    kinds = {field: field_metric(measurement, field) for field in fields.split()}
    return tuple(
        Metric(one.name, one.kind, "", "As in Telegraf", one.monotonic, labels=labels)
        for one in kinds.values()
    )


def report(readings: Readings, found: Iterable[Measured]) -> None:
    for measurement, fields, tags in found:
        for field, value in fields.items():
            readings.add(field_metric(measurement, field), value, **tags)


class FileSource(Source[S]):
    """Reads on a thread, since a driver or a mount can block."""

    def __init__(self, settings: S, context: Context) -> None:
        super().__init__(settings, context)
        self.thread = BlockingCalls(self.id)

    def read(self) -> Iterable[Measured]:
        raise NotImplementedError

    async def collect(self, readings: Readings) -> None:
        report(readings, await self.thread.run(lambda: list(self.read())))

    async def close(self) -> None:
        self.thread.close()
