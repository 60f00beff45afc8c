"""The lines of a scrape, ordered by family."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from racktel.component.stats import Stats
from racktel.formats.prometheus import text
from racktel.formats.samples import Family
from racktel.system.turns import Steps

_LINES_PER_CHUNK = 2000  # joining takes 320 bytes a line, besides the text
_BYTES_PER_CHUNK = 2**20
_LINES_PER_STEP = 100_000


class Exposition:
    """It holds until a series comes or goes. `tables` are columns, and the resource's labels."""

    def __init__(
        self,
        tables: Sequence[tuple[Mapping[str, NDArray[Any]], bytes]],
        longest: int,
        open_metrics: bool,
    ):
        self._open_metrics = open_metrics
        self._tables = tables
        self._step = max(1, min(_LINES_PER_CHUNK, _BYTES_PER_CHUNK // longest))

    def arrange(self, stats: Stats) -> Steps[None]:
        born, column = self._column("born"), self._column("family")
        yield
        by_age, families = np.argsort(born), dict[Family, None]()
        spans = [slice(at, at + _LINES_PER_STEP) for at in range(0, len(born), _LINES_PER_STEP)]
        for span in spans:
            yield
            families |= dict.fromkeys(column[by_age[span]].tolist())
        ranks, ordered = _rank_families(families, stats)
        headers = [text.family_header(family, self._open_metrics) for family in ordered]
        rank = np.empty(len(born), np.int64)
        for span in spans:
            yield
            rank[span] = list(map(ranks.__getitem__, column[span].tolist()))
        owner = np.repeat(np.arange(len(self._tables)), [len(t["id"]) for t, _ in self._tables])
        yield
        rows = by_age[np.argsort((rank * len(self._tables) + owner)[by_age], kind="stable")]
        self._rows = rows[rank[rows] >= 0]
        yield
        self._heads = self._column("head")[self._rows]
        yield
        middles = np.fromiter((middle for _, middle in self._tables), object)
        self._middles = middles[owner[self._rows]]
        rank = rank[self._rows]
        for first in np.flatnonzero(np.diff(rank, prepend=-1)).tolist():
            self._heads[first] = headers[rank[first]] + self._heads[first]

    def _column(self, name: str) -> NDArray[Any]:
        return np.concatenate([columns[name] for columns, _ in self._tables])

    def snapshot(self, timestamps: bool) -> Callable[[], Iterator[bytes]]:
        """Each call of it gives the text, in chunks, with the values of now."""
        values = self._column("value")[self._rows]
        times = self._column("time")[self._rows] // 10**6 if timestamps else None
        exemplars = self._column("exemplar")[self._rows] if self._open_metrics else None
        step, starts = self._step, range(0, len(values), self._step)
        return lambda: (
            self._chunk(slice(at, at + step), values, times, exemplars) for at in starts
        )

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
