"""Reads InfluxDB line protocol, and turns its lines into metrics. No I/O."""

import math
import re
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from racktel.caching import BoundedCache
from racktel.errors import BadData, TooLarge
from racktel.formats.influx.line_protocol import BOOLEAN, FIELD, MEASUREMENT
from racktel.model.batch import Batch
from racktel.model.layout import Frame, Layout, order_by_metric
from racktel.model.resource import CLUSTER, HOST, INSTANCE, Resource, local_host_name
from racktel.model.series import Metric, Scope, Series
from racktel.model.signal import Signal
from racktel.model.template import Indices
from racktel.system.turns import Steps, finish

MAX_LINES = 100_000
MAX_FIELDS = 250_000
MAX_KEY_LENGTH = 65_535
MAX_EXPANDED_BYTES = 64 * 2**20  # OTLP repeats a line's tags for each of its fields

NANOSECONDS = {
    "": 1, "n": 1, "ns": 1, "u": 10**3, "us": 10**3, "µ": 10**3, "µs": 10**3, "ms": 10**6,
    "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9,
}  # fmt: skip

Tags: TypeAlias = tuple[tuple[str, str], ...]  # sorted
FieldValue: TypeAlias = float | int | bool | str

# A separator is escaped exactly when a backslash precedes it; any other backslash is literal.
_KEY = r"[^ \n]++(?:(?<=\\) [^ \n]*+)*+"
_FIELD_KEY = r"[^ ,=\n]++(?:(?<=\\)[ ,=][^ ,=\n]*+)*+"
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_FLOAT = r"-?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?"
_VALUE = rf"(?:-?\d++i|\d++u|{_FLOAT}|{_STRING}|true|True|TRUE|false|False|FALSE|[tTfF])"
_FLAGS = re.ASCII | re.DOTALL
_LINE = re.compile(
    rf"({_KEY}) ++({_FIELD_KEY}={_VALUE}(?:,{_FIELD_KEY}={_VALUE})*+)"
    r"(?: ++(-?\d{1,19}))?[ \t\r]*+(?:\n|\Z)",
    _FLAGS,
)
_FIELD = re.compile(rf"({_FIELD_KEY})=({_VALUE})(?:,|\Z)", _FLAGS)
_GOOD_FIELDS = re.compile(rf"(?:{_FIELD_KEY}={_VALUE},)*+", _FLAGS)
_ANY_FIELD = re.compile(rf"({_FIELD_KEY})=({_STRING}(?![^ ,])|[^ ,]*+)", _FLAGS)
_NOTHING = re.compile(r"(?:[ \t\r\n]++|#[^\n]*+)*+")
_COMMA, _EQUALS = re.compile(r"(?<!\\),"), re.compile(r"(?<!\\)=")
_HOST_TAG = re.compile(r",host(?:name)?=([\w.:-]{1,100})", re.ASCII)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_LONGEST_CACHED_KEY = 512
_LONG_LINE = 2**16
_MAX_LOOKAHEAD = 2**28  # characters searched in vain for closing quotes; it keeps the time linear
_YEAR_5000_IN_SECONDS = 10**11


class Line(NamedTuple):
    number: int
    measurement: str
    tags: Tags
    fields: dict[str, FieldValue]
    time_ns: int


class LineError(NamedTuple):
    number: int
    cause: str
    host: str = ""

    def __str__(self) -> str:
        return f"line {self.number}: {self.cause}"


def host_in(line: str) -> str:
    """As far as a line that may be wrong shows it."""
    found = _HOST_TAG.search(line)
    return found[1] if found else ""


def parse_lines(body: bytes, precision: str, now_ns: int) -> tuple[list[Line], list[LineError]]:
    """The good lines, and why each other one was refused.

    An empty `precision` means nanoseconds, or seconds for ClusterCockpit's lines that look so.
    Raises BadData for an unknown precision, and TooLarge for a body over the limits.
    """
    if precision not in NANOSECONDS:
        raise BadData(f"unknown precision `{precision[:20]}`; use ns, us, ms, s, m or h")
    text = body.decode("utf-8-sig", "surrogateescape")
    is_clean = text.isascii() or not _NOT_UTF8.search(text)
    lines: list[Line] = []
    errors: list[LineError] = []
    number, start, end, fields, expanded = 1, 0, 0, 0, 0
    lookahead = _MAX_LOOKAHEAD
    while True:
        skipped = _NOTHING.match(text, end)
        assert skipped
        number += text.count("\n", start, skipped.end())
        if (start := skipped.end()) == len(text):
            return lines, errors
        if len(lines) + len(errors) >= MAX_LINES:
            raise TooLarge(f"the body has more than {MAX_LINES:,} lines")
        # After a line that does not parse, go on at the next line break, even inside quotes.
        end = text.find("\n", start) + 1 or len(text)
        found = _LINE.match(text, start, end)
        if not found and lookahead > 0 and text.find('"', start, end) >= 0:
            if found := _LINE.match(text, start):  # a string holds a line break
                end = found.end()
            else:
                lookahead -= len(text) - start
        try:
            if not is_clean and _NOT_UTF8.search(text, start, end):
                raise ValueError("it is not UTF-8")
            if not found:
                raise ValueError(_diagnose(text[start:end].rstrip()))
            key, written, stamp = found.groups()
            measurement, tags = (_common_key if len(key) <= _LONGEST_CACHED_KEY else _key)(key)
            time_ns = now_ns if stamp is None else _time(int(stamp), precision, tags)
            if len(written) > MAX_FIELDS and written.count(",") > MAX_FIELDS:
                raise ValueError(f"it has more than {MAX_FIELDS:,} fields or commas")
            pairs = _FIELD.findall(written) if len(written) < _LONG_LINE else _many_pairs(written)
            fields += len(pairs)  # also those that are repeated or refused: they cost as much
            expanded += len(pairs) * (len(key) + 8 * len(tags))
            lines.append(Line(number, measurement, tags, _fields(pairs), time_ns))
        except ValueError as error:
            errors.append(
                LineError(number, str(error), host_in(text[start : min(end, start + 1000)]))
            )
        if fields > MAX_FIELDS:
            raise TooLarge(f"the body has more than {MAX_FIELDS:,} fields")
        if expanded > MAX_EXPANDED_BYTES:
            raise TooLarge(f"its tags, once for each field, are over {MAX_EXPANDED_BYTES:,} bytes")


def _many_pairs(written: str) -> list[tuple[str, str]]:
    """Slower than `findall`, but other threads run meanwhile."""
    return [(found[1], found[2]) for found in _FIELD.finditer(written)]


def is_cluster_cockpit(tags: Tags) -> bool:
    return sum(key in ("hostname", "type") for key, _ in tags) == 2


def _time(stamp: int, precision: str, tags: Tags) -> int:
    if not precision and stamp < _YEAR_5000_IN_SECONDS and is_cluster_cockpit(tags):
        precision = "s"
    time_ns = stamp * NANOSECONDS[precision]
    if not 0 <= time_ns < 2**63:
        raise ValueError(f"the time {stamp} is not from 1970 to 2262; is the precision right?")
    return time_ns


def _unescaped(name: str) -> str:
    return name.replace("\\,", ",").replace("\\ ", " ").replace("\\=", "=")


def _unquoted(string: str) -> str:
    mark = "\ud800"  # decoding never gives it
    return string[1:-1].replace("\\\\", mark).replace('\\"', '"').replace(mark, "\\")


def _key(key: str) -> tuple[str, Tags]:
    if len(key) > MAX_KEY_LENGTH:
        raise ValueError(f"the measurement and tags are longer than {MAX_KEY_LENGTH:,} characters")
    measurement, *pairs = _COMMA.split(key)
    if not measurement:
        raise ValueError("it has no measurement")
    tags: dict[str, str] = {}
    for pair in pairs:
        name, *values = map(_unescaped, _EQUALS.split(pair))
        if len(values) > 1:
            raise ValueError(f"the tag `{name[:40]}` has an `=` that is not escaped")
        if not name or not any(values):
            raise ValueError(f"the tag `{pair[:40]}` needs a name and a value")
        if name in tags:
            raise ValueError(f"the tag `{name[:40]}` comes twice")
        tags[name] = values[0]
    return measurement.replace("\\,", ",").replace("\\ ", " "), tuple(sorted(tags.items()))


_common_key = lru_cache(maxsize=16_384)(_key)


def _fields(pairs: list[tuple[str, str]]) -> dict[str, FieldValue]:
    """They have passed the grammar, so their values are told apart by their ends."""
    fields: dict[str, FieldValue] = {}
    for name, value in pairs:
        if len(name) > MAX_KEY_LENGTH:
            raise ValueError(f"a field's name is longer than {MAX_KEY_LENGTH:,} characters")
        if "\\" in name:
            name = _unescaped(name)
        last = value[-1]
        if last in "iu":
            low, high = (-(2**63), 2**63) if last == "i" else (0, 2**64)
            if len(value) > 64 or not low <= (whole := int(value[:-1])) < high:
                raise ValueError(f"the field `{name[:40]}` does not fit in 64 bits")
            fields[name] = whole
        elif last == '"':
            fields[name] = _unquoted(value)
        elif last in "0123456789.":
            fields[name] = real = float(value)
            if math.isinf(real):
                raise ValueError(f"the field `{name[:40]}` does not fit in a double")
        else:
            fields[name] = value[0] in "tT"
    return fields


def _diagnose(line: str) -> str:
    key = re.match(rf"{_KEY} *+", line)
    if not key or key.end() == len(line):
        return "it has no fields"
    good = _GOOD_FIELDS.match(line, key.end())
    assert good
    if not (field := _ANY_FIELD.match(line, at := good.end())):
        return f"expected field=value at `{line[at : at + 40]}`"
    name, value = field[1][:40], field[2]
    if re.fullmatch(_VALUE, value, _FLAGS):
        return f"`{line[field.end() :].strip()[:40]}` is not a timestamp"
    if value.startswith('"'):
        return f"the string in the field `{name}` is not closed, or has text after it"
    return f"the field `{name}` has `{value[:40]}`: not a number, boolean or quoted string"


# Line protocol carries no types. These are counters in Telegraf, and so have `_total`.
_COUNTER_MEASUREMENTS = frozenset({"net", "kernel", "diskio"})
_COUNTER_NAMES = re.compile(r"cpu_time_.*|pressure_total|system_uptime|swap_in|swap_out")
_SCOPE = Scope("racktel.influxdb")
_CACHE_BYTES = 64 * 2**20
_PER_STEP = 256
_BOOLEAN_CODE = "Q"  # packs 0 and 1 as `q` does, yet tells them from integers

_Subject: TypeAlias = tuple[str, Tags]  # a measurement, and its tags less those of the resource
_Row: TypeAlias = tuple[_Subject, tuple[str, ...], str]  # also its fields' names and struct codes
_Reading: TypeAlias = tuple[_Subject, int, dict[str, FieldValue]]


class _Plan(NamedTuple):
    layout: Layout
    packer: struct.Struct
    order: Indices  # of the layout's series, among the rows' fields
    rows: Indices  # the row of each of the layout's series


class LineConverter:
    """Makes the metric `<measurement>_<field>` of each number, and of each boolean as 0 or 1.

    The tags `host` (or ClusterCockpit's `hostname`) and `cluster` go on the resource, so that
    hosts share layouts. Strings cannot be metrics: `strings_skipped` counts them.
    """

    def __init__(self, receiver: str, counters: Sequence[str] = (), bare_value: bool = False):
        """`counters` are patterns of metric names; `bare_value` drops the suffix `_value`."""
        self.strings_skipped = 0
        self._receiver = receiver
        self._counters = counters
        self._bare_value = bare_value
        self._places: BoundedCache[Tags, tuple[Resource, Tags, bool]] = BoundedCache(_CACHE_BYTES)
        self._plans: BoundedCache[tuple[bool, tuple[_Row, ...]], _Plan] = BoundedCache(_CACHE_BYTES)

    def batch(self, lines: Iterable[Line], origin: Mapping[str, str] | None = None) -> Batch:
        batch, strings = finish(self.batching(lines, origin or {}, lambda _: None))
        self.strings_skipped += strings
        return batch

    def batching(
        self, lines: Iterable[Line], origin: Mapping[str, str], charge: Callable[[int], None]
    ) -> Steps[tuple[Batch, int]]:
        """Also gives the number of strings. `charge` is told of memory before it is used."""
        senders: dict[tuple[Resource, bool], dict[_Subject, dict[int, dict[str, FieldValue]]]] = {}
        for count, line in enumerate(lines, 1):
            resource, tags, bare = self._places.get(line.tags) or self._place(line.tags)
            history = senders.setdefault((resource, bare), {}).setdefault(
                (line.measurement, tags), {}
            )
            history.setdefault(line.time_ns, {}).update(line.fields)
            if not count % _PER_STEP or len(line.tags) > _PER_STEP:
                yield
        parts, strings = [], 0
        for (resource, bare), subjects in senders.items():
            # A series comes once a frame, in time order. Telegraf's own order changes each time.
            rounds: dict[int, list[_Reading]] = {}
            for subject in sorted(subjects):
                for turn, (time_ns, fields) in enumerate(sorted(subjects[subject].items())):
                    rounds.setdefault(turn, []).append((subject, time_ns, fields))
            for readings in rounds.values():
                frame = yield from self._framing(readings, bare, charge)
                parts.append((resource, frame))
                strings += sum(len(fields) for _, _, fields in readings) - frame.items
                yield
        return Batch(Signal.METRICS, parts, origin), strings

    def _place(self, tags: Tags) -> tuple[Resource, Tags, bool]:
        rest, is_cockpit = dict(tags), is_cluster_cockpit(tags)
        host = rest.pop("hostname" if is_cockpit else "host", "")
        cluster = rest.pop("cluster", "")
        instance = "/".join(filter(None, (cluster, host or local_host_name(), self._receiver)))
        attributes = {HOST: host, CLUSTER: cluster, INSTANCE: instance}
        resource = Resource.of({key: value for key, value in attributes.items() if value})
        place = resource, tuple(rest.items()), is_cockpit or self._bare_value
        return self._places.put(tags, place, 400 + sum(250 + len(k) + len(v) for k, v in tags))

    def _framing(
        self, readings: list[_Reading], bare: bool, charge: Callable[[int], None]
    ) -> Steps[Frame]:
        rows: list[_Row] = []
        values: list[float] = []
        for subject, _, fields in readings:
            names, codes = [], ""
            for name in sorted(fields):
                value = fields[name]
                if not isinstance(value, str):
                    names.append(name)
                    values.append(value)
                    if isinstance(value, bool):
                        codes += _BOOLEAN_CODE
                    else:
                        codes += "d" if isinstance(value, float) or value >= 2**63 else "q"
                    if not len(values) % _PER_STEP:
                        yield
            rows.append((subject, tuple(names), codes))
        key = bare, tuple(rows)
        plan = self._plans.get(key)
        if plan is None:
            weight = 2000 + 500 * (len(values) + len(rows))
            charge(weight)
            plan = yield from self._planning(rows, bare)
            for subject, own, _ in rows:  # a template repeats the tags for each field
                weight += len(str(subject)) * (1 + 2 * len(own)) + 4 * sum(map(len, own))
                yield
            self._plans.put(key, plan, weight)
        cells = np.frombuffer(plan.packer.pack(*values), np.uint64)[plan.order]
        times = np.array([time_ns for _, time_ns, _ in readings], np.uint64)[plan.rows]
        return plan.layout.frame(cells, times)

    def _planning(self, rows: list[_Row], bare: bool) -> Steps[_Plan]:
        series, row_numbers = [], []
        metric_of = cache(self._metric)  # the series of a metric share one object
        for number, ((measurement, tags), names, codes) in enumerate(rows):
            counts = measurement in _COUNTER_MEASUREMENTS and ("interface", "all") not in tags
            for field, code in zip(names, codes, strict=True):
                metric = metric_of(measurement, field, code, bare, counts)
                series.append(Series.number(metric, tags, code == "d"))
                row_numbers.append(number)
                if not len(series) % _PER_STEP:
                    yield
        order = order_by_metric(series)
        yield
        return _Plan(
            Layout(_SCOPE, (series[i] for i in order)),
            struct.Struct("".join(codes for _, _, codes in rows)),
            np.array(order, np.intp),
            np.array([row_numbers[i] for i in order], np.intp),
        )

    def _metric(self, measurement: str, field: str, code: str, bare: bool, counts: bool) -> Metric:
        if measurement == "prometheus":  # Telegraf's form for what it scraped
            name = field
        elif field in ("gauge", "counter") or (bare and field == "value"):
            name = measurement
        else:
            name = f"{measurement}_{field}"
        is_counter = (
            field == "counter"
            or counts
            or _COUNTER_NAMES.fullmatch(name)
            or any(fnmatchcase(name, pattern) for pattern in self._counters)
        )
        metadata = [(MEASUREMENT, measurement)]
        if name != f"{measurement}_{field}":
            metadata.append((FIELD, field))
        if code == _BOOLEAN_CODE:
            metadata.append(BOOLEAN)
        metric = Metric.counter(name) if is_counter else Metric.gauge(name)
        return replace(metric, metadata=tuple(sorted(metadata)))
