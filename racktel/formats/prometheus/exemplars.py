"""Which sample each of a frame's exemplars belongs to, and its labels."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from opentelemetry.proto.metrics.v1.metrics_pb2 import Exemplar

from racktel.component.stats import Stats
from racktel.formats.labels import Labeller, Labels
from racktel.formats.samples import FOLDED_BOUNDS
from racktel.model import wire
from racktel.model.attributes import value_of
from racktel.model.layout import Layout
from racktel.model.series import Kind
from racktel.model.template import Indices, Words
from racktel.model.views import view

MAX_EXEMPLARS = 4096  # of one frame; an SDK has at most one for each bucket
SPAN_BYTES, TRACE_BYTES = 8, 16
_MAX_LABEL_TEXT = 128  # OpenMetrics's limit on an exemplar's label names and values together
_MAX_ATTRIBUTES, _MAX_ATTRIBUTE_BYTES = 32, 1024
_FIELD = {Kind.SUM: 5, Kind.HISTOGRAM: 8, Kind.EXPONENTIAL_HISTOGRAM: 11}
_PARTS = {7: "attributes *bytes", 2: "time fixed64", 4: "span bytes", 5: "trace bytes"}
_PARTS |= {3: "double |fixed64", 6: "int |fixed64"}
_SORTED = {n: view("Point", Point={n: "all *One"}, One=_PARTS) for n in _FIELD.values()}
_UNREAD = {n: view("Point", Point={n: "all *bytes"}) for n in _FIELD.values()}

# The usual exemplar has a time, a value and both ids, and nothing else. With its fields in the
# order of their numbers, a list of them is a table. This one stands between two points.
_MARK = Exemplar(time_unix_nano=1, as_double=0, span_id=bytes(8), trace_id=bytes(16))
_MARKS = {n: wire.delimited(n, _MARK.SerializeToString()) for n in _FIELD.values()}
_WIDTH = 48
_TAGS_AT = [1, 2, 20, 21, 30, 31]
_TAGS = np.frombuffer(_MARKS[5], np.uint8)[_TAGS_AT]
_TIME, _VALUE_TAG, _VALUE = slice(3, 11), 11, slice(12, 20)
_IDS = np.r_[22:30, 32:48]
_INT_VALUE_FIRST = np.r_[:11, 39:48, 11:39]  # `as_int` is numbered after the ids
_AS_DOUBLE, _AS_INT = wire.tag(3, wire.FIXED64), wire.tag(6, wire.FIXED64)

LeftOut = Callable[[int], None]  # is told how many


def count_left_out(stats: Stats, count: int) -> None:
    stats.errors["exemplar_left_out"] += count - 1
    why = f"they have no label, time or finite value, or are past {MAX_EXEMPLARS:,} in a scope"
    stats.error("exemplar_left_out", f"left out {count:,} exemplars: {why}")


class Exemplars(NamedTuple):
    """Columns. Where all have both ids and no other label, `labels` is those ids' bytes."""

    samples: Indices
    times: Words
    values: NDArray[np.float64]
    labels: NDArray[Any]

    @property
    def have_only_ids(self) -> bool:
        return self.labels.ndim == 2

    def take(self, rows: Indices | slice | NDArray[np.bool_]) -> "Exemplars":
        return Exemplars(self.samples[rows], self.times[rows], self.values[rows], self.labels[rows])

    def among(self, chosen: Indices | slice) -> "Exemplars":
        """Those of some samples, which they then name by their place in `chosen`."""
        if isinstance(chosen, slice):
            return self
        places = np.minimum(np.searchsorted(chosen, self.samples), len(chosen) - 1)
        return self._replace(samples=places).take(chosen[places] == self.samples)

    def pairs(self, row: int) -> Labels:
        if not self.have_only_ids:
            return tuple(self.labels[row])
        ids = self.labels[row].tobytes()
        return ("span_id", ids[:SPAN_BYTES].hex()), ("trace_id", ids[SPAN_BYTES:].hex())


class _Points(NamedTuple):
    """Those of one kind."""

    indices: list[int]
    first_samples: Indices
    bounds: NDArray[Any]  # a tuple for each


class ExemplarPlan:
    """For one layout. Prometheus has exemplars only on counters and on histograms."""

    def __init__(self, layout: Layout, owners: Indices, labeller: Labeller, folded: bool) -> None:
        """`owners` has the point of each sample."""
        self._labeller = labeller
        found: dict[int, list[tuple[int, int, tuple[float, ...]]]] = {}
        points, firsts = np.unique(owners, return_index=True)
        for point, first in zip(points.tolist(), firsts.tolist(), strict=True):
            series = layout.series[point]
            kind, bounds = series.metric.kind, series.bounds
            if kind is Kind.EXPONENTIAL_HISTOGRAM and folded:
                bounds = FOLDED_BOUNDS
            has_them = series.metric.monotonic if kind is Kind.SUM else kind in _FIELD
            if has_them and not series.ended:
                found.setdefault(_FIELD[kind], []).append((point, first, bounds))
        self._by_field = {
            field: _Points(
                [row[0] for row in rows],
                np.array([row[1] for row in rows], np.intp),
                np.fromiter((row[2] for row in rows), object),
            )
            for field, rows in found.items()
        }

    def read(self, rests: Sequence[bytes], left_out: LeftOut) -> Iterator[Exemplars]:
        """By sample and then by time, as a store takes only a series' newer ones."""
        room = MAX_EXEMPLARS
        for field, points in self._by_field.items() if rests else ():
            if any(own := [rests[index] for index in points.indices]):
                found = _as_table(field, own)
                sent = len(found.samples if found else _UNREAD[field].FromString(b"".join(own)).all)
                found = found or _one_by_one(field, own, room, self._labeller)
                found = found.take(np.flatnonzero(np.isfinite(found.values))[:room])
                if sent > len(found.samples):
                    left_out(sent - len(found.samples))
                if count := len(at := found.samples):
                    room -= count
                    buckets = map(bisect_left, points.bounds[at].tolist(), found.values.tolist())
                    samples = points.first_samples[at] + np.fromiter(buckets, np.intp, count)
                    yield found._replace(samples=samples).take(np.lexsort((found.times, samples)))


def _as_table(field: int, rests: list[bytes]) -> Exemplars | None:
    """None unless all are of the usual form. `samples` are their places in `rests`."""
    joined = _SORTED[field].FromString(_MARKS[field].join([*rests, b""]))
    joined.DiscardUnknownFields()
    data = joined.SerializeToString()
    if len(data) != _WIDTH * len(joined.all):
        return None
    table = np.frombuffer(data, np.uint8).reshape(-1, _WIDTH)
    is_int = table[:, _VALUE_TAG] != _AS_DOUBLE
    if has_ints := is_int.any():
        table = np.where(is_int[:, None], table[:, _INT_VALUE_FIRST], table)
    if (table[:, _TAGS_AT] != _TAGS).any() or (table[is_int, _VALUE_TAG] != _AS_INT).any():
        return None
    times, bits = (table[:, part].copy().view(np.uint64).ravel() for part in (_TIME, _VALUE))
    values = bits.view(np.float64)
    if has_ints:
        values = np.where(is_int, bits.view(np.int64), values)
    points = np.cumsum(times <= _MARK.time_unix_nano, dtype=np.intp)
    if points[-1] != len(rests):
        return None
    return Exemplars(points, times, values, table[:, _IDS]).take(times > _MARK.time_unix_nano)


def _one_by_one(field: int, rests: list[bytes], room: int, labeller: Labeller) -> Exemplars:
    """One without a label would lead nowhere, and some stores refuse it."""
    points, times, values, labels = [], [], [], []
    for point, rest in enumerate(rests):
        for encoded in _UNREAD[field].FromString(rest).all[:room]:
            room -= 1
            one = Exemplar.FromString(encoded)
            if one.time_unix_nano and (own := _labels(one, labeller)):
                points.append(point)
                times.append(one.time_unix_nano)
                values.append(getattr(one, name) if (name := one.WhichOneof("value")) else math.nan)
                labels.append(own)
    columns = np.array(points, np.intp), np.array(times, np.uint64), np.array(values, np.float64)
    return Exemplars(*columns, np.fromiter(labels, object))


def _labels(one: Exemplar, labeller: Labeller) -> Labels:
    """Its attributes are left out if they do not all fit beside the ids."""
    given = ("span_id", one.span_id, SPAN_BYTES), ("trace_id", one.trace_id, TRACE_BYTES)
    labels = {name: id.hex() for name, id, size in given if len(id) == size}
    pairs = one.filtered_attributes
    if 0 < len(pairs) <= _MAX_ATTRIBUTES and one.ByteSize() <= _MAX_ATTRIBUTE_BYTES:
        more = labeller.of_attributes(tuple((p.key, value_of(p.value)) for p in pairs)) | labels
        if sum(map(len, (*more, *more.values()))) <= _MAX_LABEL_TEXT:
            labels = more
    return tuple(sorted(labels.items()))
