"""Turns frames into remote-write requests of a bounded size."""

import time
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from racktel.caching import BoundedCache
from racktel.formats.labels import Labeller, Labels, beside
from racktel.formats.prometheus import write_format
from racktel.formats.prometheus.native import Native
from racktel.formats.prometheus.totals import Totals
from racktel.formats.prometheus.write_format import (
    STALE_MARKER,
    SeriesTemplate,
    WriteRequest,
    encode_label,
)
from racktel.formats.samples import Compiled, compile_samples, partition
from racktel.model.layout import Frame, Layout, PerLayout, Selection
from racktel.model.resource import Resource
from racktel.model.series import Kind
from racktel.model.template import Indices

MAX_RESOURCE_LABEL_BYTES = 16 * 2**10  # they are repeated in each series
_INFO_EVERY_NS = 60 * 10**9
_TOTALS_IDLE_SECONDS = 2 * 86400  # a daily job's deltas must still add up


class EncodedLabels(NamedTuple):
    """A resource's labels."""

    labels: Labels
    names: tuple[str, ...]
    encoded: tuple[bytes, ...]
    info: bytes  # all labels of its target_info, if it has one
    size: int
    lane: int  # equal for resources that could share a series


class _Group:
    """Samples of one layout that take the same resource labels; no series is in it twice."""

    def __init__(
        self, compiled: Compiled, chosen: Indices, clashing: Labels, names: tuple[str, ...]
    ) -> None:
        samples = [compiled.samples[i] for i in chosen.tolist()]
        self.clashing = clashing
        if clashing:
            own = {name for sample in samples for name, _ in sample.labels}
            renamed = {f"resource_{name}" for name, _ in clashing}
            names = tuple(sorted((renamed | set(names)) - own))
        self.names = names
        self.template = SeriesTemplate(samples, names)
        whole = len(samples) == len(compiled.samples)
        self.chosen: Indices | slice = slice(None) if whole else chosen
        self.series = compiled.values.series[self.chosen]
        self.ended = np.flatnonzero(compiled.values.ended[chosen])
        self.delta = np.flatnonzero(compiled.values.delta[chosen] & ~compiled.values.ended[chosen])
        self.delta_ids = np.array([hash(samples[i][1:]) for i in self.delta.tolist()], np.int64)

    def labels(self, target: EncodedLabels) -> tuple[bytes, ...]:
        if not self.clashing:
            return target.encoded
        left = dict(beside(target.labels, self.clashing))
        return tuple(encode_label(n, left[n]) if n in left else b"" for n in self.names)


class _Plan:
    """What is kept of a layout: arrays and shared pieces, but no object for each sample."""

    def __init__(self, layout: Layout, names: tuple[str, ...], writer: "Writer") -> None:
        compiled = compile_samples(layout, writer.labeller, fold=not writer.native_histograms)
        self.values = compiled.values
        self.unusable = compiled.unusable
        groups = partition(compiled.samples, frozenset(names))
        self.groups = [_Group(compiled, chosen, clashing, names) for clashing, chosen in groups]
        self.native = [
            index
            for index, series in enumerate(layout.series)
            if writer.native_histograms and series.metric.kind is Kind.EXPONENTIAL_HISTOGRAM
        ]
        families = {sample.family for sample in compiled.samples} if writer.metadata else ()
        self.metadata = tuple(map(write_format.encode_metadata, families))
        self.alive = next((i for i, one in enumerate(layout.series) if not one.ended), None)
        self._repeats = _repeats(layout) if len(groups) > 1 or self.native else None

    def is_ordered(self, frame: Frame) -> bool:
        if self._repeats is None:
            return True
        earlier, later = frame.times[self._repeats]
        return bool((earlier <= later).all())


def _repeats(layout: Layout) -> Indices | None:
    """Two rows: points that are followed by another of their series, and those others."""
    last: dict[Hashable, int] = {}
    pairs = []
    for index, series in enumerate(layout.series):
        if series[:2] in last:
            pairs.append((last[series[:2]], index))
        last[series[:2]] = index
    return np.array(pairs, np.intp).T if pairs else None


class Request(WriteRequest):
    """A request, and the frames that are complete once it has been sent."""

    def __init__(self) -> None:
        super().__init__()
        self.finished: list[tuple[EncodedLabels, Frame]] = []
        self.points = 0.0  # a histogram that is cut between requests counts in part
        self.unusable = 0
        self.families: set[bytes] = set()


class Writer:
    def __init__(
        self,
        labeller: Labeller,
        max_bytes: int,
        *,
        target_info: bool = True,
        native_histograms: bool = True,
        metadata: bool = False,
    ) -> None:
        self.labeller = labeller
        self.native_histograms = native_histograms
        self.metadata = metadata
        self._max_bytes = max_bytes
        self._target_info = target_info
        self._plans: PerLayout[BoundedCache[tuple[str, ...], _Plan]]
        self._plans = PerLayout(lambda _: BoundedCache(16))
        self._targets: BoundedCache[Resource, EncodedLabels] = BoundedCache(128 * 2**20)
        self._kept: BoundedCache[Hashable, Any]
        self._kept = BoundedCache(128 * 2**20, idle_seconds=_TOTALS_IDLE_SECONDS)
        self._info_sent: BoundedCache[Hashable, int] = BoundedCache(64 * 2**20)

    def fold_histograms(self) -> None:
        """From now on, write exponential histograms as classic ones."""
        self.native_histograms = False
        self._plans = PerLayout(lambda _: BoundedCache(16))

    def target(self, resource: Resource) -> EncodedLabels:
        if known := self._targets.get(resource):
            return known
        labels, _, info = self.labeller.translate(resource)
        encoded = tuple(encode_label(*pair) for pair in labels)
        described = b""
        if info and self._target_info:
            name = "_".join(filter(None, (self.labeller.naming.namespace, "target_info")))
            described = write_format.encode_labels((("__name__", name), *labels, *info))
        size = sum(map(len, encoded))
        names = tuple(name for name, _ in labels)
        target = EncodedLabels(labels, names, encoded, described, size, hash(labels))
        return self._targets.put(resource, target, 1200 + 6 * size + len(described))

    def requests(self, frames: Iterable[tuple[EncodedLabels, Frame]]) -> Iterator[Request]:
        """Ask for the next request only when the store has answered the last."""
        totals = Totals(self._kept, self._info_sent)
        request = Request()
        for target, given in frames:
            plan, frame = self._prepare(target, given)
            values, all_times = plan.values.of(frame), frame.times
            share = (frame.items - plan.unusable - len(plan.native)) / max(len(values), 1)
            for group in plan.groups:
                labels = group.labels(target)
                own, times = values[group.chosen], all_times[group.series]
                if len(rows := group.delta):
                    own[rows], times[rows] = totals.add(
                        target.labels, group.delta_ids, own[rows], times[rows]
                    )
                if len(group.ended):
                    own.view(np.uint64)[group.ended] = STALE_MARKER
                done = 0
                while True:
                    room = self._max_bytes - request.size
                    reached = request.add(group.template, labels, own, times, done, room)
                    request.points += share * (reached - done)
                    if (done := reached) == len(own):
                        break
                    yield request
                    totals.commit()
                    request = Request()
            for index in plan.native:
                if request.size >= self._max_bytes:
                    yield request
                    totals.commit()
                    request = Request()
                self._add_native(request, target, frame, index, totals)
            self._describe(request, target, plan, frame, totals)
            request.unusable += plan.unusable
            request.finished.append((target, given))
        yield request
        totals.commit()

    def _prepare(self, target: EncodedLabels, frame: Frame) -> tuple[_Plan, Frame]:
        """The frame with a time for each point and each series in order, and its plan."""
        if not frame.times.all():
            times = np.where(frame.times, frame.times, np.uint64(time.time_ns()))
            frame = frame.layout.frame(frame.values, times, frame.starts)
        plans = self._plans(frame.layout)
        plan = plans.get(target.names)
        if plan is None:
            plan = plans.put(target.names, _Plan(frame.layout, target.names, self))
        if plan.is_ordered(frame):
            return plan, frame
        order = np.argsort(frame.times, kind="stable").tolist()
        return self._prepare(target, Selection(frame.layout, order).apply(frame))

    def _describe(
        self, request: Request, target: EncodedLabels, plan: _Plan, frame: Frame, totals: Totals
    ) -> None:
        if target.info and plan.alive is not None:
            time_ns = int(frame.times[plan.alive])
            if totals.is_due(target.info, time_ns, _INFO_EVERY_NS):
                request.add_encoded(write_format.encode_series(target.info, 1, time_ns))
        for family in plan.metadata:
            if family not in request.families:
                request.families.add(family)
                request.add_encoded(family)

    def _add_native(
        self, request: Request, target: EncodedLabels, frame: Frame, index: int, totals: Totals
    ) -> None:
        series, time_ns = frame.layout.series[index], int(frame.times[index])
        name = self.labeller.naming.metric(series.metric)
        native = Native() if series.ended else Native.of(frame, index)
        if native is None or not name:
            request.unusable += 1
            return
        own = self.labeller.of_attributes(series.attributes)
        own |= self.labeller.of_scope(frame.layout.scope) | {"__name__": name}
        clashing = tuple(pair for pair in own.items() if pair[0] in target.names)
        labels = write_format.encode_labels(
            tuple((dict(beside(target.labels, clashing)) | own).items())
        )
        if series.metric.delta and not series.ended:
            native, time_ns = totals.add_native(labels, native, time_ns)
        request.add_encoded(native.encode(labels, time_ns, series.ended))
        request.points += 1
