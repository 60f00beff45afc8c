"""Who only resembles a flood, such as another user of the same program on its host. No I/O."""

import time
from collections import Counter
from collections.abc import Iterable

from .crowding import Party
from .unsettled import Portion

_PERIOD_SECONDS = 10  # the last two are remembered
_LIGHTER = 4  # times than the heaviest
_SMALL_SHARE = 1 / 32
_SHIFTING_SHARE = 1 / 4  # in first messages; a flood with more keeps changing its names


class _Tally:
    """One party's bytes by name, which is a sender's, a host's or a job's."""

    def __init__(self) -> None:
        self.sizes, self.counts = Counter[int](), Counter[int]()
        self.total = self.heaviest = self.of_first_messages = 0

    def add(self, name: int, size: int) -> None:
        self.of_first_messages += 0 if name in self.counts else size
        self.sizes[name] += size
        self.counts[name] += 1
        self.total, self.heaviest = self.total + size, max(self.heaviest, self.sizes[name])

    def stands_out(self, name: int) -> bool:
        if self.of_first_messages > _SHIFTING_SHARE * self.total:
            return self.counts[name] > 1 and self.sizes[name] < _SMALL_SHARE * self.total
        return self.sizes[name] * _LIGHTER < self.heaviest


class _Period:
    def __init__(self) -> None:
        self.tallies: dict[Party, tuple[_Tally, _Tally, _Tally]] = {}
        self.spared = Counter[Party]()  # bytes


class Bystanders:
    """Each portion is counted in two periods that overlap, and judged by the older."""

    def __init__(self) -> None:
        self._older, self._newer, self._turned_at = _Period(), _Period(), time.monotonic()

    def note(self, party: Party, portion: Portion) -> None:
        if (now := time.monotonic()) > self._turned_at + _PERIOD_SECONDS:
            self._older, self._newer, self._turned_at = self._newer, _Period(), now
        for period in () if party.is_one_author else (self._older, self._newer):
            if party not in period.tallies:
                period.tallies[party] = _Tally(), _Tally(), _Tally()
            for tally, name in zip(period.tallies[party], _names(portion), strict=True):
                tally.add(name, portion.size)
            period.spared[party] += portion.size * self._is_one(party, portion)

    def includes_any(self, party: Party, portions: Iterable[Portion]) -> bool:
        return any(self._is_one(party, portion) for portion in portions)

    def are_many(self, party: Party) -> bool:
        """Then they may be a flood themselves."""
        tallies = self._older.tallies.get(party)
        return bool(tallies and self._older.spared[party] > _SMALL_SHARE * tallies[0].total)

    def _is_one(self, party: Party, portion: Portion) -> bool:
        pairs = zip(self._older.tallies.get(party, ()), _names(portion), strict=False)
        return any(tally.stands_out(name) for tally, name in pairs)


def _names(portion: Portion) -> tuple[int, int, int]:
    _, sender = portion.author
    return hash(sender), hash(sender[0]), hash((portion.job, portion.user))
