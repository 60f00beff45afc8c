"""Joins the pieces of a scope that was cut on its way, since figures add up its devices.

Nothing waits for the rest: a piece is stored at once, together with those that came before it, and
the widest sum wins (see `terms.py`). So what is forgotten here leaves a gap, and no wrong figure.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

import numpy as np

from racktel.caching import BoundedCache
from racktel.jobs.ingest.live import Extractor
from racktel.jobs.ingest.packed_scopes import Unpacker, number_columns
from racktel.model.batch import Batch, Part
from racktel.model.layout import Frame, Layout
from racktel.model.resource import Resource
from racktel.model.series import Kind, Scope, Series
from racktel.model.template import Indices
from racktel.model.varying import steady_frame

# Of what the store reads in one scope, which is then compiled in one step of the loop.
MOST_SERIES, MOST_BYTES = 6500, 2**20
_CACHED_SERIES = 200_000
_SERIES_A_PIECE = 30  # what remembering one costs besides its series
_PARTS_PER_STEP = 200
_LATE_PIECE_SECONDS = 10

_Key = tuple[Resource, Scope, int]
_Pieces = dict[Layout, tuple[Frame, set[str]]]  # each with its topics


class Rejoiner:
    """Pieces are of one reading if resource, scope and time are the same."""

    def __init__(
        self, extractor: Extractor, too_large: Callable[[Resource, int], None] = lambda *_: None
    ) -> None:
        self._extractor, self._too_large = extractor, too_large
        self._unpacker = Unpacker()
        self._layouts: BoundedCache[tuple[Layout, ...], tuple[Layout, Indices]]
        self._layouts = BoundedCache(_CACHED_SERIES)
        self._recent: BoundedCache[_Key, _Pieces]
        self._recent = BoundedCache(_CACHED_SERIES, patience=_LATE_PIECE_SECONDS)

    def rejoined(self, batch: Batch) -> Iterator[list[Part]]:
        """The parts to read, a short step of work at a time."""
        cut: dict[_Key, tuple[_Pieces, list[Frame]]] = {}
        readings = (
            (resource, frame)
            for resource, chunk in batch.parts
            for frame in self._unpacker.readings(steady_frame(chunk))
        )
        while step := [*islice(readings, _PARTS_PER_STEP)]:
            whole: list[Part] = []
            for resource, frame in step:
                if topics := self._extractor.topics_of(resource, frame):
                    key = resource, frame.layout.scope, frame.times.item(0)
                    pieces = cut[key][0] if key in cut else self._recent.get(key) or {}
                    if self._add(key, pieces, frame, topics):
                        cut.setdefault(key, (pieces, []))[1].append(frame)
                        continue
                whole.append((resource, frame))
            yield whole
        for (resource, _, _), (pieces, new) in cut.items():
            if joined := self._join([frame for frame, _ in pieces.values()]):
                yield [(resource, joined)]
                continue
            self._too_large(resource, sum(frame.items for frame in new))
            for frame in new:  # they show that the first is not all
                yield [(resource, frame)]

    def _add(self, key: _Key, pieces: _Pieces, frame: Frame, topics: set[str]) -> bool:
        """Whether it must be read together with another. A source may send several frames."""
        pieces.pop(frame.layout, None)  # it may be sent twice
        weight, is_piece = frame.items + _SERIES_A_PIECE, False
        for other, its_topics in pieces.values():
            weight += other.items + _SERIES_A_PIECE
            is_piece = is_piece or not topics.isdisjoint(its_topics)
        pieces[frame.layout] = Frame(frame.layout, frame.row), topics  # without its encoded bytes
        if weight > _CACHED_SERIES // 10:  # or one sender could push out everyone's
            del pieces[next(iter(pieces))]
        self._recent.put(key, pieces, weight)
        return is_piece

    def _join(self, frames: Sequence[Frame]) -> Frame | None:
        key = tuple(frame.layout for frame in frames)
        if not (known := self._layouts.get(key)):
            if not (known := _union(key)):
                return None
            self._layouts.put(key, known, known[0].count + sum(one.count for one in key))
        table = np.hstack([number_columns(frame) for frame in frames])
        return Frame(known[0], table[:, known[1]].ravel())


def _union(layouts: Sequence[Layout]) -> tuple[Layout, Indices] | None:
    """Each number's series once, and where it first stands among all of theirs."""
    firsts: dict[Series, int] = {}
    for index, series in enumerate(chain.from_iterable(one.series for one in layouts)):
        if series.metric.kind <= Kind.SUM:
            firsts.setdefault(series, index)
    if len(firsts) > MOST_SERIES or sum(len(str(one.attributes)) for one in firsts) > MOST_BYTES:
        return None
    return Layout(layouts[0].scope, firsts), np.array([*firsts.values()], np.intp)
