"""What the scrapers share: from rows of numbers to the frames that the user asked for."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeAlias

import numpy as np

from racktel.api import BlockingCalls, BoundedCache, Frame, Layout, Readings, Scope, Series
from racktel.model.attributes import Value
from racktel.model.series import Kind
from racktel.system.kernel_files import decoded, read_once

from ..host.settings import HostSettings
from .metrics import BY_SCRAPER, OFF_BY_DEFAULT, labels_of
from .settings import MetricSwitch

# A metric's key, its value, and the values of its labels in their declared order.
Row: TypeAlias = tuple[str, float | None, tuple[str, ...]]

TICKS = os.sysconf("SC_CLK_TCK")
PAGE = os.sysconf("SC_PAGE_SIZE")

# Backends such as Elastic's tell the scrapers apart by it.
_SCOPE = (
    "github.com/open-telemetry/opentelemetry-collector-contrib/receiver/hostmetricsreceiver"
    "/internal/scraper/{}scraper"
)
_ONLY_STATE = "system.cpu.time", "system.cpu.utilization"
_COMBINE: dict[str, Any] = {"sum": sum, "min": min, "max": max, "avg": lambda v: sum(v) / len(v)}


class Scraper:
    """One target of the source. `rows` runs on a thread, as some of /proc can block."""

    kind: ClassVar[str]

    def __init__(self, own: Any, host: HostSettings, attributes: Mapping[str, Value]) -> None:
        self.name, self.attributes = self.kind, attributes
        self.own, self.host = own, host
        self.thread = BlockingCalls(self.kind)
        self._layouts: BoundedCache[object, Layout] = BoundedCache(8)
        self._boot_ns = 0
        self._metrics = BY_SCRAPER[self.kind]
        self._wanted: dict[str, tuple[list[tuple[int, str]], Any]] = {}
        for key, metric in self._metrics.items():
            switch = own.metrics.get(metric.name, MetricSwitch())
            if metric.name not in OFF_BY_DEFAULT if switch.enabled is None else switch.enabled:
                labels = labels_of(metric)
                kept = ["state"] if metric.name in _ONLY_STATE else labels
                kept = kept if switch.attributes is None else switch.attributes
                how = switch.aggregation_strategy or ("avg" if metric.kind is Kind.GAUGE else "sum")
                self._wanted[key] = (
                    [one for one in enumerate(labels) if one[1] in kept],
                    _COMBINE[how],
                )

    def rows(self) -> Iterable[Row]:
        raise NotImplementedError

    async def collect(self, readings: Readings) -> None:
        rows = await self.thread.run(lambda: list(self.rows()))
        readings.add_frame(readings.resource, self.frame(rows, readings.time_ns, self.boot_ns()))

    def close(self) -> None:
        self.thread.close()

    def wants(self, *keys: str) -> bool:
        return any(key in self._wanted for key in keys)

    def lines(self, path: str) -> list[list[str]]:
        """The words of each line of one of the host's files."""
        return [line.split() for line in decoded(read_once(self.host.path(path))).splitlines()]

    def counts(self, path: str) -> dict[str, int]:
        """A file of names and numbers; those in kB come as bytes."""
        return {
            words[0].rstrip(":"): int(words[1]) * (1024 if words[-1] == "kB" else 1)
            for words in self.lines(path)
            if len(words) > 1 and words[1].isdigit()
        }

    def cpus(self) -> int:
        return sum(name[3:].isdigit() for name in self.counts("proc/stat") if name[:3] == "cpu")

    def boot_ns(self) -> int:
        self._boot_ns = self._boot_ns or self.counts("proc/stat").get("btime", 0) * 10**9
        return self._boot_ns

    def frame(self, rows: Iterable[Row], time_ns: int, start_ns: int) -> Frame:
        gathered: dict[str, dict[tuple[str, ...], list[float]]] = {key: {} for key in self._wanted}
        for key, value, labels in rows:
            if key in gathered and value is not None:
                kept = tuple(labels[at] for at, _ in self._wanted[key][0])
                gathered[key].setdefault(kept, []).append(value)
        shape = tuple((key, kept) for key, found in gathered.items() for kept in found)
        layout = self._layouts.get(shape) or self._layouts.put(shape, self._layout(shape))
        values = [self._wanted[key][1](gathered[key][kept]) for key, kept in shape]
        whole = np.array([int(value) % 2**64 for value in values], np.uint64)
        cells = np.where(layout.float_cells, np.array(values, np.float64).view(np.uint64), whole)
        return layout.frame(cells, time_ns, start_ns)

    def _layout(self, shape: tuple[tuple[str, tuple[str, ...]], ...]) -> Layout:
        series = []
        for key, kept in shape:
            metric, names = self._metrics[key], (name for _, name in self._wanted[key][0])
            series.append(
                Series.number(metric, tuple(zip(names, kept, strict=True)), not metric.integer)
            )
        return Layout(Scope(_SCOPE.format(self.kind)), series)


def share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
