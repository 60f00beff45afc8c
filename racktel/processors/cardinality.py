"""The `cardinality` processor."""

import time
from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from racktel.api import (
    Batch,
    Context,
    Duration,
    Frame,
    Layout,
    PerLayout,
    Processor,
    Rejected,
    Resource,
    Settings,
    Signal,
    sender_of,
    setting,
)
from racktel.component.budget import current_claim
from racktel.component.contenders import NameSource
from racktel.component.holdings import Author, Holdings
from racktel.component.passing_names import PassingNames, kin_of
from racktel.component.senders import holder_of
from racktel.model import resource as keys
from racktel.model.attributes import as_text
from racktel.model.subsets import subset_with_rests
from racktel.model.varying import steadied, steady_frame
from racktel.system.turns import Chore, Steps, finish

Hashes = NDArray[np.int64]
Mask = NDArray[np.bool_]

_OFFENDERS_KEPT, _OFFENDERS_NAMED = 100, 3
_LONGEST_NAME = 80
_BYTES_PER_RESOURCE, _BYTES_PER_SERIES = 1500, 24


class CardinalitySettings(Settings):
    max_series: int = setting("Most series in all, at 24 bytes each.", default=2_000_000)
    max_series_per_resource: int = setting("Most of one resource; 0 for any.", default=200_000)
    max_series_per_metric: int = setting("Most with one metric name; 0 for any.", default=0)
    max_resources: int = setting("Most resources, at about 600 bytes each.", default=200_000)
    expiration: Duration = setting(
        "A series that has not come for this long gives up its place.", default=Duration(300)
    )

    def check(self) -> None:
        if min(self.max_series, self.max_resources, self.expiration) <= 0:
            raise ValueError("`max_series`, `max_resources` and `expiration` must be above 0")
        if min(self.max_series_per_resource, self.max_series_per_metric) < 0:
            raise ValueError("a limit cannot be negative")


class _Identities:
    """A layout's series as hashes. Python keys them afresh in each process."""

    def __init__(self, layout: Layout) -> None:
        scope, series = layout.scope, layout.series
        ids = [hash((scope, one.metric.name, frozenset(one.attributes))) for one in series]
        self.ids: Hashes = np.array(ids, np.int64)
        self.names: Hashes = np.array([hash(one.metric.name) for one in series], np.int64)
        self.ended: Mask = np.array([one.ended for one in series], np.bool_)
        self.has_markers = bool(self.ended.any())
        self.kin = kin_of(layout)


class _Admitted:
    """The series of one resource, sorted by hash."""

    __slots__ = ("author", "ids", "key", "names", "seen")

    def __init__(self, key: int, author: Author | None) -> None:
        self.key = key
        self.author = author  # None for the host's own readings, which never give way
        self.ids: Hashes = np.zeros(0, np.int64)
        self.names: Hashes = self.ids
        self.seen: NDArray[np.float64] = np.zeros(0)

    def touch_if_all_known(self, ids: Hashes, now: float) -> bool:
        """The usual case, in a third of the array steps of `touch`."""
        places = self.ids.searchsorted(ids)
        if self.ids.take(places, mode="clip").tobytes() != ids.tobytes():
            return False
        self.seen[places] = now
        return True

    def touch(self, ids: Hashes, now: float) -> tuple[Mask, NDArray[np.intp]]:
        """Which of these are admitted, and the places of those that are."""
        if not len(self.ids):
            return np.zeros(len(ids), np.bool_), np.zeros(0, np.intp)
        places = np.minimum(self.ids.searchsorted(ids), len(self.ids) - 1)
        known = self.ids[places] == ids
        self.seen[places[known]] = now
        return known, places[known]

    def add(self, ids: Hashes, names: Hashes, now: float) -> None:
        order = np.argsort(ids)
        places = np.searchsorted(self.ids, ids[order])
        self.ids = np.insert(self.ids, places, ids[order])
        self.names = np.insert(self.names, places, names[order])
        self.seen = np.insert(self.seen, places, now)


class CardinalityProcessor(Processor[CardinalitySettings]):
    """Caps the number of series. New ones past it are dropped, and their sender is told.

    Once it is full, the sender with the most series gives up places to those with fewer.
    Its log line, which `racktel status` also shows, names the worst offenders.
    """

    signals = frozenset({Signal.METRICS})
    reads_steadily = True

    def __init__(self, settings: CardinalitySettings, context: Context) -> None:
        super().__init__(settings, context)
        self.series = 0
        self._identities = PerLayout(_Identities)
        self._admitted: dict[int, _Admitted] = {}  # by the resource's hash
        self._by_author: dict[Author, dict[int, _Admitted]] = {}
        self._holdings = Holdings()
        self._passing: PassingNames[_Admitted] = PassingNames()
        self._per_metric: Counter[int] = Counter()
        # Dropped points, by metric and source.
        self._offenders: Counter[tuple[str, str]] = Counter()
        self._labels: dict[tuple[str, str], str] = {}
        self._swept, self._chore = time.monotonic(), Chore()

    def process(self, batch: Batch) -> Batch:
        now = time.monotonic()
        if now - self._swept > self.settings.expiration / 10:
            self._swept = now
            self._chore.begin(self._sweeping(now))
        parts, is_polled = [], current_claim() is None
        dropped: Counter[str] = Counter()
        for resource, chunk in batch.parts:
            frame = steady_frame(whole := steadied(chunk))
            identities = self._identities(frame.layout)
            if admitted := self._admitted.get(hash(resource)):
                self._passing.hear(admitted, now)
                if not identities.has_markers and admitted.touch_if_all_known(identities.ids, now):
                    parts.append((resource, whole))
                    continue
            is_own = is_polled and not resource.author[1]
            author = None if is_own else holder_of(resource, batch.origin)
            keep = self._admit(resource, author, identities, batch.origin, now)
            if keep.any():
                parts.append((resource, subset_with_rests(whole, keep)))
            # A marker for a series that never got through ends nothing.
            refused = np.flatnonzero(~keep & ~identities.ended).tolist()
            if refused:
                dropped[sender_of(resource, batch.origin)] += len(refused)
                self._blame(resource, frame, refused)
        for passing, _ in self._passing.over_memory(now):
            self._release_all(passing)
        if dropped:
            report = self._report()
            for sender, count in dropped.items():
                self.stats.drop("cardinality", Signal.METRICS, count, report, sender)
            # The report names other senders, who are none of this one's business.
            why = f"new series of {', '.join(list(dropped)[:_OFFENDERS_NAMED])} are over a limit"
            self.rejected = Rejected(dropped.total(), f"{why} of `{self.id}`")
        return batch.with_parts(parts)

    def _admit(
        self,
        resource: Resource,
        author: Author | None,
        identities: _Identities,
        origin: Mapping[str, str],
        now: float,
    ) -> Mask:
        key = hash(resource)
        admitted = self._admitted.get(key) or _Admitted(key, author)
        keep, places = admitted.touch(identities.ids, now)
        if identities.has_markers:
            gone = np.zeros(len(admitted.ids), np.bool_)
            gone[places[identities.ended[keep]]] = True
            self._release(admitted, gone)
        if not keep.all() and len(new := np.flatnonzero(~keep & ~identities.ended)):
            new = new[np.sort(np.unique(identities.ids[new], return_index=True)[1])]
            new = self._fitting(identities, new, self._room(admitted, len(new), now))
            if len(new):
                if admitted.author and key not in self._admitted:
                    source = NameSource(admitted.author, resource.user, identities.kin)
                    self._passing.add(admitted, key, source, origin, now)
                    self._passing.grow(admitted, 0, _BYTES_PER_RESOURCE)
                self._passing.grow(admitted, len(new), _BYTES_PER_SERIES * len(new))
                admitted.add(identities.ids[new], identities.names[new], now)
                self._admitted[key] = admitted
                self.series += len(new)
                if admitted.author:
                    self._holdings.add(admitted.author, len(new))
                    self._by_author.setdefault(admitted.author, {})[key] = admitted
                keep |= np.isin(identities.ids, identities.ids[new])
        return keep

    def _room(self, admitted: _Admitted, wanted: int, now: float) -> int:
        """How many more series a resource may have, once greedier senders have given way."""
        settings = self.settings
        if settings.max_series_per_resource:
            wanted = min(wanted, settings.max_series_per_resource - len(admitted.ids))
        while self.series + wanted > settings.max_series or self._has_no_place(admitted):
            # Out of places for resources, it is they that count and not their series.
            share_of = 0 if self._has_no_place(admitted) else settings.max_series
            if not (passing := self._passing.over_places(share_of, now)):
                break
            self._release_all(passing[0])
        if self._has_no_place(admitted):
            donor = self._holdings.donor(admitted.author, 0)
            if not donor or (admitted.author and len(self._by_author[donor[0]]) < 2):
                return 0
            self._take_back(donor[0], settings.max_series)
        while (free := settings.max_series - self.series) < wanted:
            if not (donor := self._holdings.donor(admitted.author, free)):
                return free
            self._take_back(donor[0], min(donor[1], wanted - free))
        return wanted

    def _has_no_place(self, admitted: _Admitted) -> bool:
        is_full = len(self._admitted) >= self.settings.max_resources
        return is_full and admitted.key not in self._admitted

    def _take_back(self, author: Author, most: int) -> None:
        """From its newest resource, the series that have been silent longest."""
        newest = next(reversed(self._by_author[author].values()))
        gone = np.zeros(len(newest.ids), np.bool_)
        gone[np.argsort(newest.seen, kind="stable")[:most]] = True
        self._release(newest, gone)

    def _fitting(
        self, identities: _Identities, new: NDArray[np.intp], room: int
    ) -> NDArray[np.intp]:
        if room <= 0:
            return new[:0]
        if not (limit := self.settings.max_series_per_metric):
            return new[:room]
        fitting: list[int] = []
        for index, name in zip(new.tolist(), identities.names[new].tolist(), strict=True):
            if len(fitting) < room and self._per_metric[name] < limit:
                self._per_metric[name] += 1
                fitting.append(index)
        return np.array(fitting, np.intp)

    def _release_all(self, admitted: _Admitted) -> None:
        self._release(admitted, np.ones(len(admitted.ids), np.bool_))

    def _release(self, admitted: _Admitted, gone: Mask) -> None:
        self.series -= (count := int(gone.sum()))
        self._passing.grow(admitted, -count, -_BYTES_PER_SERIES * count)
        for name in admitted.names[gone].tolist() if self.settings.max_series_per_metric else ():
            self._per_metric[name] -= 1
            if not self._per_metric[name]:
                del self._per_metric[name]
        admitted.ids, admitted.names = admitted.ids[~gone], admitted.names[~gone]
        admitted.seen = admitted.seen[~gone]
        if admitted.author and count:
            self._holdings.add(admitted.author, -count)
        was_last = not len(admitted.ids) and self._admitted.pop(admitted.key, None) is not None
        if was_last and admitted.author:
            self._passing.remove(admitted)
            del self._by_author[admitted.author][admitted.key]
            if not self._by_author[admitted.author]:
                del self._by_author[admitted.author]

    def sweep(self, now: float) -> None:
        """Free the places of series that have stopped, and let old offences fade."""
        self._swept = now
        finish(self._sweeping(now))

    def _sweeping(self, now: float) -> Steps[None]:
        for admitted in list(self._admitted.values()):
            gone = admitted.seen < now - self.settings.expiration
            if gone.any():
                self._release(admitted, gone)
            yield
        self._offenders = +Counter({key: count // 2 for key, count in self._offenders.items()})

    def _blame(self, resource: Resource, frame: Frame, refused: list[int]) -> None:
        named = (resource.attributes.get(key) for key in (keys.HOST, keys.SERVICE, keys.JOB))
        source = "/".join(as_text(part) for part in named if part)[:_LONGEST_NAME]
        series = [frame.layout.series[index] for index in refused]
        for name, count in Counter(one.metric.name for one in series).most_common(_OFFENDERS_NAMED):
            pairs = {pair for one in series if one.metric.name == name for pair in one.attributes}
            offender = name[:_LONGEST_NAME], source
            self._offenders[offender] += count
            for label, _ in Counter(key for key, _ in pairs).most_common(1):
                self._labels[offender] = label[:_LONGEST_NAME]
        if max(len(self._offenders), len(self._labels)) > 2 * _OFFENDERS_KEPT:
            self._offenders = Counter(dict(self._offenders.most_common(_OFFENDERS_KEPT)))
            self._labels = {k: v for k, v in self._labels.items() if k in self._offenders}

    def _report(self) -> str:
        worst = []
        for (name, source), count in self._offenders.most_common(_OFFENDERS_NAMED):
            label = self._labels.get((name, source))
            varied = f", most varied label `{label}`" if label else ""
            worst.append(
                f"{name} from {source or 'an unnamed resource'} ({count:,} points{varied})"
            )
        held = f"series: {self.series:,}, resources: {len(self._admitted):,}"
        return f"new series are over a limit (admitted {held}); worst: {'; '.join(worst)}"
