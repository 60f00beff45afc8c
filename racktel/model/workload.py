"""What it costs to work on a batch's items, and how to cut that work into short steps.

A unit of work is what one new series with a few labels costs in a whole tier, the first time.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from racktel.errors import TooLarge
from racktel.model import schema
from racktel.model.batch import Chunk, Encoded
from racktel.model.pieces import scope_pieces
from racktel.model.resource import Resource
from racktel.model.series import Kind
from racktel.model.signal import Signal
from racktel.system.turns import Steps

if TYPE_CHECKING:  # it loads NumPy, which logs and traces do not need
    from racktel.model.layout import Frame, Layout, Selection
    from racktel.model.varying import Varying

STEP_WORK = 1500
SCOPE_WORK = 15  # the tables that each stage makes for a scope or resource, however small

# racktel's own scopes recur, so each cut would cost at every report. Anyone can use their name,
# so such a step too must stay under 250 ms.
_OWN_STEP_WORK = 5200
_STEP_WORK_OF = {"racktel.prometheus": 3200, "racktel.influxdb": 3200}  # others choose these series
_MAX_SERIES_WORK = 10_000
_FOLDED_SAMPLES = 65  # an exponential histogram, as the classic one that Prometheus's text needs
_NATIVE_WORK = 4
_FOLDED_KEPT = 0.4  # what is compiled for those lives for one step; only their rows stay
_TEXT_PER_UNIT = 250
_MOST_RESOURCES = 50_000
_RECORD_BYTES_PER_UNIT = 32
_RECORDS_PER_STEP = 1000


@dataclass(slots=True)
class Workload:
    """A layout's. Each of a histogram's buckets is a series to Prometheus, with all its labels."""

    work: int = 0
    kept: int = 0  # the part of `work` whose memory outlasts its step
    kept_as_points: int = 0  # the same if no exporter takes its distributions apart
    cuts: list[tuple[Selection, int]] = field(default_factory=list)
    # By the hashes of those that it has passed with: whether it has come again.
    resources: dict[int, bool] = field(default_factory=dict)
    fingerprint: int = 0  # of its series' names, and so the same when the layout is learnt again

    @property
    def is_new(self) -> bool:
        """No pipeline has compiled it yet."""
        return not self.resources

    def note_passed(self, resource: Resource) -> None:
        if len(self.resources) >= _MOST_RESOURCES:
            self.resources.clear()
        self.resources.setdefault(hash(resource), False)


class Grain(NamedTuple):
    whole_metrics: bool  # no cut may go through a metric
    folds: bool  # an exponential histogram becomes a classic one


_workloads: defaultdict[Grain, WeakKeyDictionary[Layout, Workload]] = defaultdict(WeakKeyDictionary)


def known_workload(layout: Layout, grain: Grain) -> Workload | None:
    return _workloads[grain].get(layout)


def weighing(layout: Layout, grain: Grain) -> Steps[Workload]:
    """Raises TooLarge."""
    from racktel.model.layout import Selection

    passing, paused_at = 0.0, 0.0
    step = _OWN_STEP_WORK if layout.scope.is_own else STEP_WORK
    step = _STEP_WORK_OF.get(layout.scope.name, step)
    scope_text, series = len(str(tuple(layout.scope))), layout.series
    spans, first, since_cut, total, as_points = [], 0, 0.0, 0.0, 0.0
    fingerprint = hash(layout.scope.name)
    for index, one in enumerate(series):
        metric, labels = one.metric, str(one.attributes)
        fingerprint = hash((fingerprint, metric.name, labels))
        text = scope_text + len(metric.name) + len(labels)
        work = point = 0.5 + text / _TEXT_PER_UNIT
        if metric.kind is Kind.EXPONENTIAL_HISTOGRAM and not grain.folds:
            work *= _NATIVE_WORK
        elif metric.kind is Kind.EXPONENTIAL_HISTOGRAM:
            work *= _FOLDED_SAMPLES
            passing += work * (1 - _FOLDED_KEPT)
        elif metric.kind > Kind.SUM:
            work *= one.buckets + 2
        if one.rest:
            work += len(one.rest) / _TEXT_PER_UNIT
        if work > _MAX_SERIES_WORK:
            raise TooLarge(f"a point of `{metric.name[:80]}` has too many buckets and labels")
        if since_cut + work > step and index > first:
            if not (grain.whole_metrics and metric == series[index - 1].metric):
                spans.append((first, index, since_cut))
                first, since_cut = index, 0.0
        if total - paused_at > STEP_WORK:
            paused_at = total
            yield
        since_cut, total, as_points = since_cut + work, total + work, as_points + point
    workload = Workload(
        round(total), round(total - passing), round(as_points), fingerprint=fingerprint
    )
    for start, end, work in [*spans, (first, len(series), since_cut)] if spans else ():
        workload.cuts.append((Selection(layout, range(start, end)), round(work)))
        yield
    return _workloads[grain].setdefault(layout, workload)


def cut_frame(frame: Frame | Varying, workload: Workload) -> list[tuple[Chunk, int]]:
    """Frames, each with its work."""
    if not workload.cuts:
        return [(frame, workload.work)]
    from racktel.model.varying import selected

    return [(selected(frame, cut), work) for cut, work in workload.cuts]


def cutting_records(signal: Signal, chunk: Chunk) -> Steps[list[tuple[Chunk, int]]]:
    """The same for logs or spans."""
    most_bytes = STEP_WORK * _RECORD_BYTES_PER_UNIT
    if chunk.size <= most_bytes and chunk.items <= _RECORDS_PER_STEP:
        return [(chunk, _record_work(chunk))]
    cuts: list[tuple[Chunk, int]] = []
    for piece in scope_pieces(signal, bytes(chunk.encode()), most_bytes, _RECORDS_PER_STEP):
        if piece is not None:
            encoded = Encoded(piece, schema.count_items(signal, piece))
            cuts.append((encoded, _record_work(encoded)))
        yield
    return cuts


def _record_work(chunk: Chunk) -> int:
    return max(chunk.items * STEP_WORK // _RECORDS_PER_STEP, chunk.size // _RECORD_BYTES_PER_UNIT)
