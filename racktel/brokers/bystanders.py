"""Who only resembles a flood, such as another user of the same program on its host. No I/O."""

import time
from collections import Counter
from collections.abc import Iterable

from .crowding import Party
from .unsettled import Portion

_PERIOD_SECONDS = 10  # the last two are remembered
_LIGHTER = 4  # times than the heaviest
_SMALL_SHARE = 1 / 32
_PASSING_SHARE, _SPARED_SHARE = 1 / 32, 1 / 8  # of a party, for its lightest provenances
_SHIFTING_SHARE = 1 / 4  # in first messages; a flood with more keeps changing its names


class _Tally:
    """One party's bytes by name, such as a sender's, a host's or a job's."""

    def __init__(self) -> None:
        self.sizes, self.counts = Counter[int](), Counter[int]()
        self.total = self.heaviest = self.of_first_messages = 0
        self._by_magnitude = Counter[int]()  # bytes of the names whose size has that many bits

    def add(self, name: int, size: int) -> None:
        self.of_first_messages += 0 if name in self.counts else size
        self._by_magnitude[self.sizes[name].bit_length()] -= self.sizes[name]
        self.sizes[name] += size
        self._by_magnitude[self.sizes[name].bit_length()] += self.sizes[name]
        self.counts[name] += 1
        self.total, self.heaviest = self.total + size, max(self.heaviest, self.sizes[name])

    def stands_out(self, name: int) -> bool:
        if self.of_first_messages > _SHIFTING_SHARE * self.total:
            return self.counts[name] > 1 and self.sizes[name] < _SMALL_SHARE * self.total
        return self.sizes[name] * _LIGHTER < self.heaviest

    def is_among_the_lightest(self, name: int, share: float) -> bool:
        """Who together bring no more than that, however many they are."""
        own = self.sizes[name].bit_length()
        lighter = sum(size for bits, size in self._by_magnitude.items() if bits <= own)
        return lighter <= share * self.total


class _Period:
    def __init__(self) -> None:
        self.tallies: dict[Party, list[_Tally]] = {}  # in the order of `_names`
        self.spared = Counter[Party]()  # bytes


class Bystanders:
    """Each portion is counted in two periods that overlap, and judged by the older."""

    def __init__(self) -> None:
        self._older, self._newer, self._turned_at = _Period(), _Period(), time.monotonic()

    def note(self, party: Party, portion: Portion) -> None:
        if (now := time.monotonic()) > self._turned_at + _PERIOD_SECONDS:
            self._older, self._newer, self._turned_at = self._newer, _Period(), now
        names = _names(party, portion)
        for period in self._older, self._newer:
            if party not in period.tallies:
                period.tallies[party] = [_Tally() for _ in names]
            for tally, name in zip(period.tallies[party], names, strict=True):
                tally.add(name, portion.size)
            period.spared[party] += portion.size * self._is_one(party, portion)

    def may_pass(self, party: Party, portion: Portion) -> bool:
        """It need not even wait with the flood: it comes from elsewhere, or else it is slight,
        and has only some broad trait in common with that, such as a new name.
        """
        judged = _names(party, portion)[: 1 if party.is_narrow else 2]
        pairs = zip(self._older.tallies.get(party, ()), judged, strict=False)
        return any(tally.is_among_the_lightest(name, _PASSING_SHARE) for tally, name in pairs)

    def includes_any(
        self, party: Party, portions: Iterable[Portion], is_blocked: bool = False
    ) -> bool:
        """If so many that they block the line, they are a flood themselves, or most of them."""
        if not (tallies := self._older.tallies.get(party)):
            return False
        are_many = self._older.spared[party] > _SMALL_SHARE * tallies[0].total
        return any(
            tallies[0].is_among_the_lightest(_origin(portion), _SPARED_SHARE)
            or (not (is_blocked and are_many) and self._is_one(party, portion))
            for portion in portions
        )

    def _is_one(self, party: Party, portion: Portion) -> bool:
        pairs = zip(self._older.tallies.get(party, ()), _names(party, portion), strict=False)
        return any(tally.stands_out(name) for tally, name in pairs)


def _origin(portion: Portion) -> int:
    """Where collectors give no name, only its times tell a live node from others' backlogs."""
    return hash((portion.provenance, portion.is_live))


def _names(party: Party, portion: Portion) -> list[int]:
    """Even one author's names may be another's too, as root's uid is on every node."""
    _, sender = portion.author
    claimed = sender, sender[0], (portion.job, portion.user), portion.publisher
    return [_origin(portion), *(hash(name) for name in (() if party.is_one_author else claimed))]
