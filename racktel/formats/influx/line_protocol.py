"""Writes metrics as InfluxDB line protocol, from format strings that are compiled once a layout."""

import re
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from racktel.caching import BoundedCache
from racktel.formats.labels import Labeller, Labels, MappingSettings, beside
from racktel.formats.samples import MAX_LAYOUT_TEXT, Sample, compile_samples
from racktel.model.batch import Batch
from racktel.model.layout import Frame, Layout, PerLayout
from racktel.model.resource import Resource
from racktel.model.series import PROMETHEUS_NAME, Kind, Metric, Series

Schema = Literal["telegraf", "telegraf-prometheus-v1", "telegraf-prometheus-v2"]

MAX_RESOURCE_TAG_BYTES = 16 * 2**10  # they are repeated in each line
# Metadata, with which a metric that came as line protocol leaves as it came.
MEASUREMENT = "influxdb.measurement"
FIELD = "influxdb.field"  # only if the name is not `<measurement>_<field>`, but one of the two
BOOLEAN = ("influxdb.type", "boolean")

_TELEGRAF_NAME = re.compile(
    r"(cpu|mem|swap|net|netstat|disk|diskio|ethtool|kernel|pressure|system|processes|nginx|dpu"
    r"|dns_query|redfish_thermal_(?:temperatures|fans)"
    r"|redfish_power_(?:voltages|powersupplies|powercontrol))_(.+)"
)
# Telegraf reads JSON's numbers as floats, and InfluxDB refuses a field that changes its type.
_TELEGRAF_FLOATS = re.compile(r"dpu_|redfish_(?!thermal_fans|.*interval_in_min)")

_BREAKS = {"\n": "\\n", "\r": "\\r", "\t": "\\t", ",": "\\,", " ": "\\ "}
MEASUREMENT_ESCAPES = str.maketrans(_BREAKS)
_KEY_ESCAPES = str.maketrans(_BREAKS | {"=": "\\="})
_RESERVED_KEYS = {"time", "_field", "_measurement"}
# InfluxDB's parsers disagree on a backslash before a separator, so none is written there.
_LOOSE_BACKSLASHES = re.compile(r"(?<!\\)\\++(?=[, =]|\Z)")
_TAGS = "\0"  # where the resource's tags go


def escaped(text: str, escapes: dict[int, str] = _KEY_ESCAPES) -> str:
    """As a tag's name or value, or a field's name."""
    return _LOOSE_BACKSLASHES.sub("", text.replace(_TAGS, "")).translate(escapes)


def _escaped(text: str, escapes: dict[int, str] = _KEY_ESCAPES) -> str:
    """Fit for a format string."""
    return escaped(text, escapes).replace("%", "%%")


def _key(name: str) -> str:
    """What cannot be written leaves a mark, or `host\\` would pass for `host`."""
    name = _LOOSE_BACKSLASHES.sub("_", name.replace(_TAGS, "_"))
    return f"{name}_" if name in _RESERVED_KEYS else _escaped(name)


def _tags(labels: Iterable[tuple[str, str]]) -> str:
    pairs = ((_key(name), _escaped(value)) for name, value in labels)
    return "".join(f",{name}={value}" for name, value in pairs if name and value)


def _place(metric: Metric, schema: Schema) -> tuple[str, str]:
    """The measurement and field of a gauge or sum."""
    if schema == "telegraf-prometheus-v1":
        return metric.name, "counter" if metric.monotonic else "gauge"
    if schema == "telegraf-prometheus-v2":
        return "prometheus", metric.name
    metadata = dict(metric.metadata)
    given, field = metadata.get(MEASUREMENT), metadata.get(FIELD)
    if isinstance(given, str) and isinstance(field, str) and metric.name in (given, field):
        return given, field
    if isinstance(given, str) and metric.name.startswith(f"{given}_"):
        return given, metric.name[len(given) + 1 :]
    if not metric.unit and PROMETHEUS_NAME not in metadata:
        if known := _TELEGRAF_NAME.fullmatch(metric.name):
            return known[1], known[2]
    return metric.name, "value"


class _Field(NamedTuple):
    text: str  # a format
    argument: int  # into a frame's cells as integers, the samples as floats, then the times
    series: int


class _Line(NamedTuple):
    head: str
    fields: list[_Field]


class _Block:
    """Lines that take the same resource tags."""

    def __init__(self, lines: list[_Line], times_at: int) -> None:
        formats, arguments = [], []
        for head, fields in lines:
            formats.append(f"{head}{_TAGS} {','.join(field.text for field in fields)} %d\n")
            arguments += [*(field.argument for field in fields), times_at + fields[0].series]
        self._pieces = "".join(formats).split(_TAGS)
        self._arguments = np.array(arguments, np.intp)

    def text(self, tags: str, arguments: Any) -> str:
        return tags.join(self._pieces) % tuple(arguments[self._arguments].tolist())


class _Plan:
    """`apart` keeps each point on a line of its own; `missing` samples are left out."""

    def __init__(
        self,
        layout: Layout,
        writer: "LineWriter",
        names: frozenset[str],
        apart: bool = False,
        missing: frozenset[int] = frozenset(),
    ) -> None:
        compiled = compile_samples(layout, writer.labeller)
        self.values = compiled.values
        self.unusable = compiled.unusable
        groups: dict[Labels, dict[tuple[str, int], _Line]] = {}
        turns: dict[tuple[str, str], int] = {}
        owners, booleans = compiled.values.series.tolist(), []
        for number, (sample, index) in enumerate(zip(compiled.samples, owners, strict=True)):
            series = layout.series[index]
            if series.ended or number in missing:
                continue
            measurement, field, labels = _describe(series, sample, writer.schema)
            name = _escaped(measurement, MEASUREMENT_ESCAPES).lstrip("#") or "_"
            head, key = name + _tags(labels), _key(field) or "_"
            turn = turns[head, key] = turns.get((head, key), -1) + 1
            if not _is_integer(series, writer.schema):
                written = _Field(f"{key}=%r", layout.cells + number, index)
            elif writer.schema == "telegraf" and BOOLEAN in series.metric.metadata:
                written = _Field(f"{key}=%s", int(layout.first_cell[index]), index)
                booleans.append(written.argument)
            else:
                written = _Field(f"{key}=%di", int(layout.first_cell[index]), index)
            lines = groups.setdefault(tuple(pair for pair in labels if pair[0] in names), {})
            line = lines.setdefault((head, index if apart else turn), _Line(head, []))
            line.fields.append(written)
        self.booleans = np.array(booleans, np.intp)
        times_at = layout.cells + len(owners)
        self.blocks = [(c, _Block([*lines.values()], times_at)) for c, lines in groups.items()]
        every = [line.fields for lines in groups.values() for line in lines.values()]
        pairs = [(fields[0].series, field.series) for fields in every for field in fields]
        self.sharing_a_line = np.array(pairs, np.intp).reshape(-1, 2).T


def _is_integer(series: Series, schema: Schema) -> bool:
    if series.metric.kind > Kind.SUM or series.is_float:
        return False
    if schema != "telegraf" or MEASUREMENT in dict(series.metric.metadata):
        return True
    return not _TELEGRAF_FLOATS.match(series.metric.name)


def _describe(series: Series, sample: Sample, schema: Schema) -> tuple[str, str, Labels]:
    """A sample's measurement, field and tags. A distribution's fields are Telegraf's too."""
    metric, labels = series.metric, sample.labels
    if metric.delta:
        labels = tuple(sorted((dict(labels) | {"temporality": "delta"}).items()))
    if metric.kind <= Kind.SUM:
        return *_place(metric, schema), labels
    suffix = sample.name.removeprefix(sample.family.name)
    if schema == "telegraf-prometheus-v2":
        return "prometheus", metric.name + suffix, labels
    others = dict(labels)
    bound = others.pop("quantile" if metric.kind is Kind.SUMMARY else "le", None)
    return metric.name, bound or suffix[1:], tuple(others.items())


class LineWriter:
    def __init__(self, schema: Schema = "telegraf") -> None:
        self.schema: Schema = schema
        self.labeller = Labeller(MappingSettings(translation_strategy="NoTranslation"), {})
        self._plans: PerLayout[BoundedCache[object, _Plan]] = PerLayout(lambda _: BoundedCache(8))
        self._tags: BoundedCache[Labels, str] = BoundedCache(32 * 2**20)

    def text(self, resource: Resource, frame: Frame) -> tuple[str, int]:
        """A frame's lines, and how many of its points cannot be written.

        The end of a series is neither: line protocol has no way to say it.
        """
        labels, names, _ = self.labeller.of_resource(resource)
        tag_bytes = len(self._resource_tags(labels))
        if tag_bytes > MAX_RESOURCE_TAG_BYTES or tag_bytes * frame.layout.cells > MAX_LAYOUT_TEXT:
            return "", frame.items
        plan = self._plan(frame.layout, names)
        floats, times = plan.values.of(frame), frame.times.view(np.int64)
        if not times.all():
            times = np.where(times, times, time.time_ns())
        lost, (first, other) = plan.unusable, times[plan.sharing_a_line]
        apart, missing = bool((first != other).any()), ~np.isfinite(floats) & ~plan.values.ended
        if apart or missing.any():
            plan = self._plan(
                frame.layout, names, apart, frozenset(np.flatnonzero(missing).tolist())
            )
            kept = plan.values.series[~missing]
            lost += len(np.setdiff1d(plan.values.series[missing], kept))
        arguments = np.concatenate((frame.values.view(np.int64), floats, times), dtype=object)
        if len(plan.booleans):
            arguments[plan.booleans] = np.where(frame.values[plan.booleans], "true", "false")
        texts = (
            block.text(self._resource_tags(beside(labels, clash) if clash else labels), arguments)
            for clash, block in plan.blocks
        )
        return "".join(texts), lost

    def _plan(
        self,
        layout: Layout,
        names: frozenset[str],
        apart: bool = False,
        missing: frozenset[int] = frozenset(),
    ) -> _Plan:
        plans, key = self._plans(layout), (names, apart, missing)
        return plans.get(key) or plans.put(key, _Plan(layout, self, *key))

    def _resource_tags(self, labels: Labels) -> str:
        tags = self._tags.get(labels)
        if tags is None:
            tags = _tags(labels)
            self._tags.put(labels, tags, 500 + 3 * len(tags))
        return tags


def lines(batch: Batch) -> Iterator[str]:
    """Each line of a batch, with its line break."""
    writer = LineWriter()
    for resource, frame in batch.frames():
        for line in writer.text(resource, frame)[0].split("\n")[:-1]:
            yield line + "\n"
