"""The lines of a scrape, ordered by family."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from racktel.component.stats import Stats
from racktel.formats.prometheus import text
from racktel.formats.samples import Family
from racktel.system.turns import Steps

_BYTES_PER_CHUNK = 2**17  # each slow reader holds a few
_BYTES_PER_VALUE = 40  # with what ends its line
_LINES_PER_STEP = 100_000


class Exposition:
    """It holds until a series comes or goes. `tables` are columns, and the resource's labels."""

    def __init__(
        self, tables: Sequence[tuple[Mapping[str, NDArray[Any]], bytes]], open_metrics: bool
    ) -> None:
        self._open_metrics = open_metrics
        self._tables = tables
        self._chunks: list[slice] = []

    def arrange(self, stats: Stats) -> Steps[None]:
        """No request is charged for this, so each array of all series is freed once it is used."""
        by_age = np.argsort(self._column("born")).astype(np.int32)
        yield
        rank, ordered = yield from self._ranking(by_age, stats)
        sizes = [len(columns["id"]) for columns, _ in self._tables]
        owner = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[by_age]
        yield
        order = np.argsort(rank.astype(np.int64) * len(sizes) + owner, kind="stable")
        order = order[rank[order] >= 0]
        self._rows, rank, owner = by_age[order], rank[order], owner[order]
        del by_age, order
        yield
        self._heads = self._column("head")[self._rows]
        yield
        self._middles = np.fromiter((middle for _, middle in self._tables), object)[owner]
        for first in np.flatnonzero(np.diff(rank, prepend=np.int32(-1))).tolist():
            header = text.family_header(ordered[rank[first]], self._open_metrics)
            self._heads[first] = header + self._heads[first]
        for span in _spans(len(self._rows)):
            yield
            self._cut(span)

    def _ranking(
        self, by_age: NDArray[np.int32], stats: Stats
    ) -> Steps[tuple[NDArray[np.int32], list[Family]]]:
        """The place of each row's family, oldest row first, and the families in their order."""
        column, families = self._column("family")[by_age], dict[Family, None]()
        for span in _spans(len(column)):
            yield
            families |= dict.fromkeys(column[span].tolist())
        ranks, ordered = _rank_families(families, stats)
        rank = np.empty(len(column), np.int32)
        for span in _spans(len(column)):
            yield
            rank[span] = list(map(ranks.__getitem__, column[span].tolist()))
        return rank, ordered

    def _cut(self, span: slice) -> None:
        """By the lines' own sizes, so that one long line does not make all chunks tiny."""
        sizes = sum(
            np.fromiter(map(len, column[span].tolist()), np.int64)
            for column in (self._heads, self._middles)
        )
        numbers = np.cumsum(sizes + _BYTES_PER_VALUE) // _BYTES_PER_CHUNK
        starts = span.start + np.flatnonzero(np.diff(numbers, prepend=-1))
        self._chunks += starmap(slice, pairwise([*starts.tolist(), span.start + len(numbers)]))

    def _column(self, name: str) -> NDArray[Any]:
        return np.concatenate([columns[name] for columns, _ in self._tables])

    def snapshot(self, timestamps: bool) -> Callable[[], Iterator[bytes]]:
        """Each call of it gives the text, in chunks, with the values of now."""
        values = self._column("value")[self._rows]
        times = self._column("time")[self._rows] // 10**6 if timestamps else None
        exemplars = self._column("exemplar")[self._rows] if self._open_metrics else None
        return lambda: (self._chunk(span, values, times, exemplars) for span in self._chunks)

    def _chunk(
        self,
        span: slice,
        values: NDArray[np.float64],
        times: NDArray[Any] | None,
        exemplars: NDArray[Any] | None,
    ) -> bytes:
        pieces = [b"\n"] * (4 * len(values[span]))
        pieces[0::4] = self._heads[span].tolist()
        pieces[1::4] = self._middles[span].tolist()
        pieces[2::4] = text.value_texts(values[span])
        if exemplars is not None:
            ends = exemplars[span].tolist()
            if times is not None:  # OpenMetrics has seconds
                pairs = zip(times[span].tolist(), ends, strict=True)
                ends = [
                    b" %d.%03d%b" % (*divmod(ms, 1000), end) if ms else end for ms, end in pairs
                ]
            pieces[3::4] = ends
        elif times is not None:
            pieces[3::4] = [b" %d\n" % ms if ms else b"\n" for ms in times[span].tolist()]
        return b"".join(pieces)


def _spans(count: int) -> Iterator[slice]:
    return (slice(at, at + _LINES_PER_STEP) for at in range(0, count, _LINES_PER_STEP))


def _rank_families(
    families: dict[Family, None], stats: Stats
) -> tuple[dict[Family, int], list[Family]]:
    """A name has one type in a scrape. The first to claim it wins; the others rank -1."""
    owners: dict[str, Family] = {}
    winners: dict[Family, Family] = {}
    for family in families:
        suffixes = {"histogram": ("_sum", "_count", "_bucket"), "summary": ("_sum", "_count")}
        names = [family.name + suffix for suffix in ("", *suffixes.get(family.type, ()))]
        rival = next((owners[n] for n in names if owners.get(n, family)[:2] != family[:2]), None)
        if rival:
            clash = f"the {family.type} {family.name} clashes with the {rival.type} {rival.name}"
            stats.error("type_conflict", f"{clash} and is left out")
        else:
            winners[family] = owners.get(family.name, family)
            owners |= dict.fromkeys(names, winners[family])
    ordered = sorted(set(winners.values()))
    place = {family: index for index, family in enumerate(ordered)}
    ranks = {family: place[winners[family]] if family in winners else -1 for family in families}
    return ranks, ordered
