"""Joins the pieces of a scope that was cut on its way, since figures add up its devices."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from weakref import ref

import numpy as np

from racktel.caching import BoundedCache
from racktel.component.senders import sender_of
from racktel.component.stats import Stats
from racktel.jobs.ingest.live import Extractor
from racktel.jobs.ingest.tacc_messages import TACC_SCOPE
from racktel.model.batch import Batch, Part
from racktel.model.layout import Frame, Layout
from racktel.model.resource import Resource
from racktel.model.series import Scope, Series
from racktel.model.signal import Signal
from racktel.model.template import Indices
from racktel.model.varying import steady_frame
from racktel.system.turns import Steps

# Of what the store reads in one scope, which is then compiled in one step of the loop.
MOST_SERIES, MOST_BYTES = 6500, 2**20
_CACHED_SERIES = 200_000
_WATCHED_SCOPES = 4096  # the pieces of a reading come one after the other

_Place = tuple[int, int]  # of a slice, and of a part in it


class Rejoiner:
    """Pieces are of one reading if resource and scope are the same and their times meet."""

    def __init__(self, extractor: Extractor, stats: Stats) -> None:
        self._extractor = extractor
        self._stats = stats
        self._layouts: BoundedCache[tuple[Layout, ...], tuple[Layout, Indices]]
        self._layouts = BoundedCache(_CACHED_SERIES)
        self._last: dict[tuple[Resource, Scope], tuple[int, ref[Layout]]] = {}

    def watch(self, selected: Batch) -> None:
        """Reports a sum whose terms came in different requests, which nothing here can join."""
        if len(self._last) > _WATCHED_SCOPES:
            self._last.clear()
        for resource, frame in selected.frames():
            layout, at = frame.layout, frame.times.item(0)
            last = self._last.get(key := (resource, layout.scope))
            self._last[key] = at, ref(layout)
            if last and last[0] == at and (other := last[1]()) and other is not layout:
                self._check_apart(resource, layout, other, selected)

    def _check_apart(self, resource: Resource, one: Layout, other: Layout, batch: Batch) -> None:
        channels_of = self._extractor.channels_of
        if self._extractor.adds_up(resource) and set(one.series).isdisjoint(other.series):
            if not set(channels_of(one)).isdisjoint(channels_of(other)):
                sender = sender_of(resource, batch.origin)
                self._stats.error(
                    "cut_reading",
                    f"a reading of {sender} came in several requests, so its job's figures may be "
                    "wrong; lift `send_batch_max_size` or `batch.max_size` on its way here",
                )
                self._stats.note_loss("cut_reading", sender)

    def rejoining(self, slices: list[Batch]) -> Steps[list[Batch]]:
        """Each joined scope is a slice of its own, after those that held its pieces."""
        taken: set[_Place] = set()
        joined: dict[int, list[Part]] = {}
        for resource, pieces in (yield from self._finding_pieces(slices)):
            useful: dict[_Place, Frame] = {}
            for place, frame in pieces.items():
                if (own := self._extractor.useful_with_others(frame)).items and own.size:
                    useful[place] = own
                yield
            if len(useful) > 1:
                taken.update(useful)
                if whole := self._join([*useful.values()], resource, slices[0]):
                    joined.setdefault(max(useful)[0], []).append((resource, whole))
                    yield
                    # Compiled now, its plan and its template are two steps.
                    self._extractor.relevant(slices[0].with_parts([(resource, whole)]))
                yield
        return [*_rearranged(slices, taken, joined)] if taken else slices

    def _finding_pieces(
        self, slices: list[Batch]
    ) -> Steps[list[tuple[Resource, dict[_Place, Frame]]]]:
        found = []
        latest: dict[tuple[Resource, Scope], dict[_Place, Frame]] = {}
        for number, one in enumerate(slices):
            for index, (resource, chunk) in enumerate(one.parts):
                if not self._extractor.adds_up(resource):
                    continue
                frame = steady_frame(chunk)
                if frame.layout.scope.name == TACC_SCOPE.name:  # its devices are kept one by one
                    continue
                pieces = latest.get(key := (resource, frame.layout.scope))
                if pieces and next(reversed(pieces.values())).times[-1] == frame.times[0]:
                    pieces[number, index] = frame
                    if len(pieces) == 2:
                        found.append((resource, pieces))
                else:
                    latest[key] = {(number, index): frame}
            yield
        return found

    def _join(self, frames: Sequence[Frame], resource: Resource, batch: Batch) -> Frame | None:
        by_layout = {frame.layout: frame for frame in frames}  # a relay may have sent it twice
        items = sum(frame.items for frame in by_layout.values())
        if items > MOST_SERIES or sum(frame.size for frame in by_layout.values()) > MOST_BYTES:
            why = f"a scope has over {MOST_SERIES:,} series or 1 MiB for the job store to add up"
            sender = sender_of(resource, batch.origin)
            self._stats.drop("too_many_series", Signal.METRICS, items, why, sender)
            return None
        key = tuple(by_layout)
        layout, firsts = self._layouts.get(key) or self._layouts.put(key, _union(key), items)
        # Each series has a start, a time and one value.
        table = np.hstack([frame.row.reshape(3, -1) for frame in by_layout.values()])
        return Frame(layout, table[:, firsts].ravel())


def has_pieces(batch: Batch) -> bool:
    """A quick look, for each request. A scope's pieces stand side by side."""
    for (resource, chunk), (next_resource, next_chunk) in pairwise(batch.parts):
        if resource.fields == next_resource.fields:
            one, other = steady_frame(chunk), steady_frame(next_chunk)
            if one.layout.scope == other.layout.scope and one.layout is not other.layout:
                return True
    return False


def _union(layouts: Sequence[Layout]) -> tuple[Layout, Indices]:
    """Each series once, and where it first stands among all of theirs."""
    firsts: dict[Series, int] = {}
    for index, series in enumerate(chain.from_iterable(one.series for one in layouts)):
        firsts.setdefault(series, index)
    return Layout(layouts[0].scope, firsts), np.array([*firsts.values()], np.intp)


def _rearranged(
    slices: list[Batch], taken: set[_Place], joined: dict[int, list[Part]]
) -> Iterator[Batch]:
    for number, one in enumerate(slices):
        yield one.with_parts(
            part for index, part in enumerate(one.parts) if (number, index) not in taken
        )
        yield from (one.with_parts([part]) for part in joined.get(number, ()))
