"""Turns frames into remote-write requests of a bounded size."""

import time
import zlib
from collections.abc import Generator, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.caching import BoundedCache
from racktel.formats.labels import Labeller, Labels, beside
from racktel.formats.prometheus import write_format
from racktel.formats.prometheus.deltas import Deltas, Mask, SeenDeltas
from racktel.formats.prometheus.history import SampleHistory, SeriesSet, Written
from racktel.formats.prometheus.native import Native
from racktel.formats.prometheus.request import Request, SampleRun
from racktel.formats.prometheus.totals import Totals
from racktel.formats.prometheus.write_format import (
    STALE_MARKER,
    SeriesTemplate,
    encode_label,
)
from racktel.formats.samples import Compiled, compile_samples, partition
from racktel.model.layout import Frame, Layout, PerLayout, Selection
from racktel.model.resource import Resource
from racktel.model.series import Kind
from racktel.model.template import Indices, Words

MAX_RESOURCE_LABEL_BYTES = 16 * 2**10  # they are repeated in each series
_INFO_EVERY_NS = 60 * 10**9
_TOTALS_IDLE_SECONDS = 2 * 86400  # a daily job's deltas must still add up
_ONE_SERIES = SeriesSet(np.zeros(1, np.int64))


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
        self.ids = SeriesSet(np.array([hash(sample[1:]) for sample in samples], np.int64))
        self.delta_ids = self.ids.ids[self.delta]
        self.clash_hash = hash(clashing)
        self.is_new = True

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


class _Draft:
    """The request that is being filled, and the frame that is going into it."""

    target: EncodedLabels

    def __init__(self, totals: Totals) -> None:
        self.totals = totals
        self.request = Request()
        self.frame = 0

    def leave_out(self, points: Iterable[int], reason: str) -> None:
        self.request.left_out.append((self.frame, points, reason))

    def hand_over(self) -> Iterator[Request]:
        yield self.request
        self.totals.commit()
        self.request = Request()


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
        self._seen: BoundedCache[Hashable, SeenDeltas] = BoundedCache(64 * 2**20)
        self._history = SampleHistory()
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

    def requests(
        self, frames: Iterable[tuple[EncodedLabels, Frame]], pauses: bool = False
    ) -> Generator[Request | None, None, None]:
        """Ask for the next request only when the store has answered the last; otherwise close.

        With `pauses`, None comes before each frame, for the caller to let other work run.
        """
        draft = _Draft(Totals(self._kept, self._seen, self._info_sent))
        try:
            for number, (target, frame) in enumerate(frames):
                if pauses:
                    yield None
                draft.frame, draft.target = number, target
                yield from self._add_frame(draft, frame)
            yield from draft.hand_over()
        except BaseException:
            draft.request.forget()
            raise

    def _add_frame(self, draft: _Draft, frame: Frame) -> Iterator[Request]:
        plan, frame = self._prepare(draft.target, frame)
        values = plan.values.of(frame)
        share = (frame.items - plan.unusable - len(plan.native)) / max(len(values), 1)
        for group in plan.groups:
            yield from self._add_group(draft, group, frame, values[group.chosen], share)
        for index in plan.native:
            if draft.request.size >= self._max_bytes:
                yield from draft.hand_over()
            if reason := self._add_native(draft, frame, index):
                draft.leave_out([index], reason)
        self._describe(draft, plan, frame)
        if plan.unusable:  # which they are is not kept, so they get numbers of their own
            draft.leave_out(range(-plan.unusable, 0), "untranslatable")
        draft.request.finished.append(draft.frame)

    def _add_group(
        self, draft: _Draft, group: _Group, frame: Frame, values: NDArray[np.float64], share: float
    ) -> Iterator[Request]:
        target, times = draft.target, frame.times[group.series]
        labels, owner = group.labels(target), target.lane ^ group.clash_hash
        if len(rows := group.delta):
            ids, deltas = group.delta_ids, Deltas.of(frame, group.series[rows], group.delta_ids)
            values[rows], times[rows], late = draft.totals.add(owner, ids, values[rows], deltas)
            if late.any():
                draft.leave_out(group.series[rows[late]], "late_delta")
        if len(group.ended):
            values.view(np.uint64)[group.ended] = STALE_MARKER
        written, taken = self._compare(owner, group, values, times)
        spans = [(0, len(values))] if written else []
        if taken is not None:
            draft.leave_out(group.series[taken], "duplicate")
            spans = _spans(~taken)
        for start, end in spans:
            while start < end:
                request, room = draft.request, self._max_bytes - draft.request.size
                stop = request.add(group.template, labels, values[:end], times[:end], start, room)
                points = group.series[start:stop]
                request.runs.append(
                    SampleRun(draft.frame, target.lane, points, times[start:stop], written)
                )
                request.points += share * (stop - start)
                if (start := stop) < end:
                    yield from draft.hand_over()
        if written and spans:
            self._history.add(owner, written, group.is_new)
            group.is_new = False

    def _compare(
        self, owner: int, group: _Group, values: NDArray[np.float64], times: Words
    ) -> tuple[Written | None, Mask | None]:
        """None for samples that the store has, and those that would be a time's second value."""
        written = Written.of(group.ids, values, times)
        if not (earlier := self._history.overlapping(owner, written)):
            return written, None
        if self._history.is_repeat(written, earlier):
            return None, None
        if (taken := self._history.taken(written, earlier)) is None:
            return written, None
        if len(ends := group.ended[taken[group.ended]]):
            times[ends] += np.uint64(10**6)  # a series that ends with its last value still ends
            return self._compare(owner, group, values, times)
        taken[group.delta] = False  # a total has a time of its own, so this one is the same again
        return written, taken if taken.any() else None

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

    def _describe(self, draft: _Draft, plan: _Plan, frame: Frame) -> None:
        request, target = draft.request, draft.target
        if target.info and plan.alive is not None:
            time_ns = int(frame.times[plan.alive])
            if draft.totals.is_due(target.info, time_ns, _INFO_EVERY_NS):
                run = SampleRun(draft.frame, target.lane, [None], [time_ns], None, target.info)
                request.add_other(write_format.encode_series(target.info, 1, time_ns), run)
        for family in plan.metadata:
            if family not in request.families:
                request.families.add(family)
                request.add_other(family, None)

    def _add_native(self, draft: _Draft, frame: Frame, index: int) -> str:
        """Returns the reason if it is left out."""
        request, target = draft.request, draft.target
        series, time_ns = frame.layout.series[index], int(frame.times[index])
        name = self.labeller.naming.metric(series.metric)
        native = Native() if series.ended else Native.of(frame, index)
        if native is None or not name:
            return "untranslatable"
        own = self.labeller.of_attributes(series.attributes)
        own |= self.labeller.of_scope(frame.layout.scope) | {"__name__": name}
        clashing = tuple(pair for pair in own.items() if pair[0] in target.names)
        labels = write_format.encode_labels(
            tuple((dict(beside(target.labels, clashing)) | own).items())
        )
        if series.metric.delta and not series.ended:
            start = int(frame.starts[index])
            mark = hash(native.encode(b"%d %d" % (start, time_ns), 0, False)) % 2**64
            delta = Deltas(np.array([mark], np.uint64), frame.times[[index]], np.array([start > 0]))
            native, time_ns, is_late = draft.totals.add_native(labels, native, delta)
            if is_late:
                return "late_delta"
        while True:
            field, time_ms = native.encode(labels, time_ns, series.ended), time_ns // 10**6
            written = Written(_ONE_SERIES, time_ms, time_ms, None, zlib.crc32(field))
            if not (earlier := self._history.overlapping(hash(labels), written)):
                break
            if self._history.is_repeat(written, earlier):
                return ""
            if not series.ended:
                return "duplicate"
            time_ns += 10**6
        self._history.add(hash(labels), written, False)
        request.add_other(
            field, SampleRun(draft.frame, target.lane, [index], [time_ns], written, labels)
        )
        request.points += 1
        return ""


def _spans(wanted: Mask) -> list[tuple[int, int]]:
    """The start and end of each run of true values."""
    edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
