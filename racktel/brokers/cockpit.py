"""Writes metrics in ClusterCockpit's line protocol, from a format compiled once a layout."""

import math
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from racktel.formats.influx.line_protocol import MEASUREMENT_ESCAPES, escaped
from racktel.formats.labels import IDENTITY_LABELS
from racktel.model.attributes import Value, as_text
from racktel.model.batch import Batch
from racktel.model.layout import Layout, PerLayout
from racktel.model.resource import INSTANCE, SERVICE, Resource, local_host_name
from racktel.model.series import COUNT, HAS_SUM, SUM, Kind, Metric, Series

TYPES = {"node", "socket", "die", "memoryDomain", "llc", "core", "hwthread", "accelerator"}
_UNIT_LABELS = {"cpu": "hwthread", "gpu": "accelerator"}  # labels that give a type and its id
_SERVICE_TAGS = SERVICE, INSTANCE


def _tags(tags: Mapping[str, Value]) -> str:
    pairs = sorted((escaped(key), escaped(as_text(value))) for key, value in tags.items())
    return "".join(f",{key}={value}" for key, value in pairs if key and value)


def _identity(resource: Resource) -> dict[str, Value]:
    given = resource.attributes
    tags = {label: given[key] for key, label in IDENTITY_LABELS.items() if key in given}
    tags["hostname"] = tags.pop("host", None) or local_host_name()
    if SERVICE in given:  # or two applications, or scraped targets, of a host would share lines
        tags |= {key: given[key] for key in _SERVICE_TAGS if key in given}
    return tags


class _Line(NamedTuple):
    name: str
    tags: str
    series: int
    cell: int
    is_float: bool


class CockpitWriter:
    def __init__(self, meta_as_tags: Collection[str], nanoseconds_a_tick: int) -> None:
        self._meta_as_tags = meta_as_tags
        self._tick = nanoseconds_a_tick
        self._plans = PerLayout(self._compile)

    def lines(self, batch: Batch) -> tuple[list[str], int]:
        """The lines, and how many values are left out since they are infinite or NaN."""
        lines, left_out, now = [], 0, np.uint64(time.time_ns())
        for resource, frame in batch.frames():
            identity = _tags(_identity(resource))
            floats, integers = (frame.values.view(t).tolist() for t in (np.float64, np.int64))
            times = (np.where(frame.times, frame.times, now) // self._tick).tolist()
            for name, tags, series, cell, is_float in self._plans(frame.layout):
                if is_float and not math.isfinite(floats[cell]):
                    left_out += 1
                    continue
                value = repr(floats[cell]) if is_float else f"{integers[cell]}i"
                lines.append(f"{name}{identity}{tags} value={value} {times[series]}\n")
        return lines, left_out

    def _compile(self, layout: Layout) -> list[_Line]:
        lines = []
        for index, (one, cell) in enumerate(
            zip(layout.series, layout.first_cell.tolist(), strict=False)
        ):
            if one.ended:  # line protocol has no way to say so
                continue
            name = escaped(one.metric.name, MEASUREMENT_ESCAPES).lstrip("#") or "_"
            tags = _tags(self._meta(one.metric, layout) | _placed(one))
            if one.metric.kind <= Kind.SUM:
                lines.append(_Line(name, tags, index, cell, one.is_float))
                continue
            lines.append(_Line(f"{name}_count", tags, index, cell + COUNT, False))
            if one.optional & HAS_SUM or one.metric.kind is Kind.SUMMARY:
                lines.append(_Line(f"{name}_sum", tags, index, cell + SUM, True))
        return lines

    def _meta(self, metric: Metric, layout: Layout) -> dict[str, Value]:
        meta = {"source": layout.scope.name, "unit": metric.unit, **dict(metric.metadata)}
        return {key: meta[key] for key in self._meta_as_tags if key in meta}


def _placed(series: Series) -> dict[str, Value]:
    """A series' labels, with a `type`. One that has the name of a fixed tag gets a prefix."""
    tags = dict(series.attributes)
    taken = {*IDENTITY_LABELS.values(), *_SERVICE_TAGS, "hostname"} - {"host"}
    if as_text(tags.get("type", "node")) not in TYPES:
        taken.add("type")
    tags = {f"metric_{key}" if key in taken else key: value for key, value in tags.items()}
    for label, kind in _UNIT_LABELS.items():
        number = as_text(tags.get(label, "")).removeprefix(label)
        if "type" not in tags and number.isdigit():
            del tags[label]
            tags |= {"type": kind, "type-id": number}
    return {"type": "node"} | tags
