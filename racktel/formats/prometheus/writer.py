"""Turns frames into remote-write requests of a bounded size."""

import time
import zlib
from bisect import bisect
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from racktel.caching import BoundedCache
from racktel.component.contenders import NameSource
from racktel.component.passing_names import kin_of
from racktel.formats.labels import Labeller
from racktel.formats.prometheus import write_format
from racktel.formats.prometheus.deltas import Deltas, Mask
from racktel.formats.prometheus.exemplars import Exemplars
from racktel.formats.prometheus.history import SampleHistory, Written
from racktel.formats.prometheus.kept_totals import KeptTotals
from racktel.formats.prometheus.native import Natives
from racktel.formats.prometheus.request import Request, SampleRun
from racktel.formats.prometheus.totals import Totals
from racktel.formats.prometheus.write_format import (
    MAX_EXEMPLAR_BYTES,
    STALE_MARKER,
    encode_label,
)
from racktel.formats.prometheus.write_plan import EncodedLabels, SampleGroup, WritePlan
from racktel.model import wire
from racktel.model.layout import Frame, PerLayout, Selection
from racktel.model.resource import Resource
from racktel.model.template import Words
from racktel.model.varying import Varying, rests_of, selected, steady_frame

MAX_RESOURCE_LABEL_BYTES = 16 * 2**10  # they are repeated in each series
_INFO_EVERY_NS = 60 * 10**9
_NATIVE_OWNER = hash("native")  # their history is kept apart from that of numbers


class _Draft:
    """The request that is being filled, and the frame that is going into it."""

    target: EncodedLabels

    def __init__(self, totals: Totals) -> None:
        self.totals = totals
        self.request = Request()
        self.frame = 0

    def leave_out(self, points: Iterable[int], reason: str) -> None:
        self.request.left_out.append((self.frame, points, reason))

    def leave_out_exemplars(self, count: int) -> None:
        self.request.exemplars_left_out += count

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
        self.exemplars = True
        self._max_bytes = max_bytes
        self._target_info = target_info
        self._plans: PerLayout[BoundedCache[tuple[str, ...], WritePlan]]
        self._plans = PerLayout(lambda _: BoundedCache(16))
        self._targets: BoundedCache[Resource, EncodedLabels] = BoundedCache(128 * 2**20)
        self.totals = KeptTotals()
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
        target = EncodedLabels(
            labels, names, encoded, described, size, hash(labels), resource.author, resource.user
        )
        return self._targets.put(resource, target, 1200 + 6 * size + len(described))

    def requests(
        self, frames: Iterable[tuple[EncodedLabels, Frame | Varying]], pauses: bool = False
    ) -> Generator[Request | None, None, None]:
        """Ask for the next request only when the store has answered the last; otherwise close.

        With `pauses`, None comes before each frame, for the caller to let other work run.
        """
        draft = _Draft(Totals(self.totals, self._info_sent))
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

    def _add_frame(self, draft: _Draft, chunk: Frame | Varying) -> Iterator[Request]:
        plan, frame, rests = self._prepare(draft.target, chunk)
        has_exemplars, note = rests and self.exemplars, draft.leave_out_exemplars
        if plan.groups:
            values = plan.values.of(frame, rests)
            share = plan.classic_points / len(values)
            exemplars = plan.exemplars(frame.layout, rests, False, note) if has_exemplars else []
            for group in plan.groups:
                if (yield from self._add_group(draft, group, frame, values[group.chosen], share)):
                    yield from self._add_exemplars(draft, group, exemplars)
        if plan.natives:
            exemplars = plan.exemplars(frame.layout, rests, True, note) if has_exemplars else []
            for group in plan.natives:
                if (yield from self._add_natives(draft, group, frame, rests)):
                    yield from self._add_exemplars(draft, group, exemplars)
        self._describe(draft, plan, frame)
        if plan.unusable:  # which they are is not kept, so they get numbers of their own
            draft.leave_out(range(-plan.unusable, 0), "untranslatable")
        draft.request.finished.append(draft.frame)

    def _add_group(
        self,
        draft: _Draft,
        group: SampleGroup,
        frame: Frame,
        values: NDArray[np.float64],
        share: float,
    ) -> Generator[Request, None, bool]:
        """Returns whether any of its samples is new to the store."""
        target, times = draft.target, frame.times[group.series]
        labels, owner = group.labels(target), target.lane ^ group.clash_hash
        if len(rows := group.delta):
            ids, deltas = group.delta_ids, Deltas.of(frame, group.series[rows], group.delta_ids)
            source = NameSource(target.author, target.user, kin_of(frame.layout))
            values[rows], times[rows], late = draft.totals.add(
                owner, source, ids, values[rows], deltas
            )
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
                points, own_times = group.series[start:stop], times[start:stop]
                request.runs.append(
                    SampleRun(draft.frame, target.lane, points, own_times, written, (), group)
                )
                request.points += share * (stop - start)
                if (start := stop) < end:
                    yield from draft.hand_over()
        if written and spans:
            self._history.add(owner, written, group.is_new)
            group.is_new = False
        return bool(written and spans)

    def _add_exemplars(
        self, draft: _Draft, group: SampleGroup, exemplars: list[Exemplars]
    ) -> Iterator[Request]:
        for of_frame in exemplars:
            found, labels = of_frame.among(group.chosen), group.labels(draft.target)
            longest = int(group.template.lengths.max()) + sum(map(len, labels)) + MAX_EXEMPLAR_BYTES
            step = max(self._max_bytes // longest, 1)
            for first in range(0, len(found.samples), step):
                fields = group.template.exemplars(labels, found.take(slice(first, first + step)))
                if draft.request.exemplar_bytes + len(fields) > self._max_bytes:
                    yield from draft.hand_over()
                draft.request.exemplars.append(fields)
                draft.request.exemplar_bytes += len(fields)

    def _compare(
        self, owner: int, group: SampleGroup, values: NDArray[np.float64], times: Words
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

    def _prepare(
        self, target: EncodedLabels, chunk: Frame | Varying
    ) -> tuple[WritePlan, Frame, Sequence[bytes]]:
        """A plan, the frame with a time for each point and each series in order, and its rests."""
        frame = steady_frame(chunk)
        if np.count_nonzero(frame.times) < frame.items:
            times = np.where(frame.times, frame.times, np.uint64(time.time_ns()))
            frame = frame.layout.frame(frame.values, times, frame.starts)
            chunk = Varying(frame, chunk.rests) if isinstance(chunk, Varying) else frame
        plans = self._plans(frame.layout)
        plan = plans.get(target.names)
        if plan is None:
            wanted = self.labeller, self.native_histograms, self.metadata
            plan = plans.put(target.names, WritePlan(frame.layout, target.names, *wanted))
        if plan.is_ordered(frame):
            return plan, frame, rests_of(chunk)
        order = np.argsort(frame.times, kind="stable").tolist()
        return self._prepare(target, selected(chunk, Selection(frame.layout, order)))

    def _describe(self, draft: _Draft, plan: WritePlan, frame: Frame) -> None:
        request, target = draft.request, draft.target
        if target.info and plan.alive is not None:
            time_ns = int(frame.times[plan.alive])
            if draft.totals.is_due(target.info, time_ns, _INFO_EVERY_NS):
                run = SampleRun(draft.frame, target.lane, [None], [time_ns], None, [target.info])
                request.add_other([write_format.encode_series(target.info, 1, time_ns)], run)
        for family in plan.metadata:
            if family not in request.families:
                request.families.add(family)
                request.add_other([family], None)

    def _add_natives(
        self, draft: _Draft, group: SampleGroup, frame: Frame, rests: Sequence[bytes]
    ) -> Generator[Request, None, bool]:
        """As `_add_group`."""
        target, indices, times = draft.target, group.series, frame.times[group.series]
        own = [rests[index] if rests else b"" for index in indices.tolist()]
        for row in group.ended.tolist():
            own[row] = b""
        natives, left_out = Natives.of(frame, indices, own)
        if len(ended := group.ended):
            left_out[ended], natives.observations[ended], natives.zeros[ended] = False, 0, 0
        if left_out.any():
            draft.leave_out(indices[left_out], "untranslatable")
        labels = group.template.labels(group.labels(target), range(len(own)))
        if len(group.delta):
            natives = _added_up(draft, group, frame, natives, labels, times, left_out)
        natives.totals.view(np.uint64)[ended] = STALE_MARKER
        fields = natives.encode(times)
        owner = target.lane ^ group.clash_hash ^ _NATIVE_OWNER
        marks = np.array([*map(zlib.crc32, fields)], np.float64)
        written, taken = self._compare(owner, group, marks, times)
        if written is None:
            return False
        if len(ended):  # whose times may have moved
            fields = natives.encode(times)
        if taken is not None:
            draft.leave_out(indices[taken & ~left_out], "duplicate")
            left_out |= taken
        rows = np.flatnonzero(~left_out).tolist()
        series = [wire.delimited(1, labels[row] + fields[row]) for row in rows]
        while rows:
            request = draft.request
            room = self._max_bytes - request.size
            count = max(bisect([*accumulate(map(len, series))], room), 0 if request.size else 1)
            now, names = rows[:count], [labels[row] for row in rows[:count]]
            run = SampleRun(
                draft.frame, target.lane, indices[now], times[now], written, names, group
            )
            request.add_other(series[:count], run)
            request.points += count
            if rows := rows[count:]:
                series = series[count:]
                yield from draft.hand_over()
        self._history.add(owner, written, group.is_new)
        group.is_new = False
        return True


def _added_up(
    draft: _Draft,
    group: SampleGroup,
    frame: Frame,
    natives: Natives,
    labels: list[bytes],
    times: Words,
    left_out: Mask,
) -> Natives:
    """With totals in place of deltas. It gives those their `times`, and marks the late ones."""
    each, fields = natives.each(), natives.encode(times)
    source = NameSource(draft.target.author, draft.target.user, kin_of(frame.layout))
    for row in group.delta[~left_out[group.delta]].tolist():
        index = int(group.series[row])
        start = int(frame.starts[index])
        mark = hash((fields[row], start, int(times[row]))) % 2**64
        delta = Deltas(np.array([mark], np.uint64), times[[row]], np.array([start > 0]))
        each[row], times[row], is_late = draft.totals.add_native(
            labels[row], source, each[row], delta
        )
        if is_late:
            left_out[row] = True
            draft.leave_out([index], "late_delta")
    return Natives.joined(each)


def _spans(wanted: Mask) -> list[tuple[int, int]]:
    """The start and end of each run of true values."""
    edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
