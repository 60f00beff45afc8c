"""Who crowds a broker's line. No I/O.

A party is a set of senders that may have one cause, such as a job's ranks. The narrowest one that
explains much of a crowded line is marked, so that as few as possible go with it.
"""

import math
import time
import zlib
from collections import Counter
from collections.abc import Hashable, Iterable
from enum import IntEnum, auto
from operator import attrgetter
from typing import NamedTuple

from racktel.caching import LASTING_SECONDS
from racktel.component.known_names import KnownNames
from racktel.component.senders import printable

from .unsettled import Author, Portion

_CALM_SECONDS = 0.25  # with room in the line, after which it is crowded no more
_WATCH_SECONDS, _PERIOD_SECONDS, _MARK_SECONDS = 0.5, 0.5, 5
_SHARE, _LEAST_PORTIONS = 1 / 8, 4
_COLLECTORS_SHARE = 2 / 3  # a few relays may well share a line evenly
_BYTES_PER_PORTION = 2000  # what the smallest costs, as the bytes of a larger one
_PLENTY, _MOST_SAMPLES = 16, 5000
_STARTING_SECONDS = 2 * LASTING_SECONDS  # when a tier starts, every node's name is new


class Breadth(IntEnum):
    SENDER = auto()
    USER_ON_A_NODE = auto()
    USER = auto()
    JOB = auto()
    PROGRAM_ON_A_HOST = auto()
    PROGRAMS_NEW_NAMES_FROM_A_PLACE = auto()
    UNKNOWN_HOSTS_OF_A_COLLECTOR = auto()
    PROGRAMS_NEW_NAMES = auto()
    LIBRARYS_NEW_NAMES = auto()
    NEW_NAMES_OF_A_SIZE = auto()
    NEW_NAMES = auto()
    HOST = auto()
    UNKNOWN_HOSTS = auto()
    COLLECTOR = auto()


class Party(NamedTuple):
    breadth: Breadth
    name: str  # for people
    key: Hashable = None

    @property
    def label(self) -> str:
        """The same after a restart. Its last word is only to tell it from its namesakes."""
        return f"{self.name} {zlib.crc32(repr((self.breadth.name, self.key)).encode()):x}"

    @property
    def is_one_author(self) -> bool:
        """A sender, a user or a job. The others are only senders that look alike."""
        return self.breadth <= Breadth.JOB

    @property
    def is_narrow(self) -> bool:
        """A broader one may well have strangers in it."""
        is_one_program = self.breadth is Breadth.PROGRAMS_NEW_NAMES
        return is_one_program or self.breadth <= Breadth.PROGRAMS_NEW_NAMES_FROM_A_PLACE


class _Sample(NamedTuple):
    parties: list[Party]
    portion: Portion

    @property
    def size(self) -> int:
        return self.portion.size + _BYTES_PER_PORTION


class Crowding:
    def __init__(self) -> None:
        self._names = KnownNames()
        self._first: Author | None = None
        self.has_neighbours = False
        self._collectors: set[str] = set()  # the first two
        self._began = time.monotonic()
        self._crowded_since = self._calm_since = self._period_began = math.inf
        self._marked: dict[Party, float] = {}  # until when
        self._samples: list[_Sample] = []

    def hear(self, senders: Iterable[Author], collector: str = "") -> None:
        if len(self._collectors) < 2:
            self._collectors.add(collector)
        for sender in senders:
            if (name := hash(sender)) not in self._names.known:
                self._names.meet(name, LASTING_SECONDS)
                self._first = self._first or sender
                self.has_neighbours |= sender != self._first

    def note_line(self, is_crowded: bool) -> None:
        """Call at each round of the line."""
        now = time.monotonic()
        if now > self._calm_since + _CALM_SECONDS:
            self._crowded_since = math.inf
        if is_crowded:
            self._crowded_since, self._calm_since = min(self._crowded_since, now), math.inf
        else:
            self._calm_since = min(self._calm_since, now)

    def judge(self) -> list[tuple[Party, Portion]]:
        """Marks who has crowded the line since the last time, if enough has been seen.

        Returns what was seen of the parties that are marked only now.
        """
        now, samples = time.monotonic(), self._samples
        is_plenty = not self._marked and len(self._samples) >= _PLENTY
        new = self._judge(now) if is_plenty or now > self._period_began + _PERIOD_SECONDS else []
        if self._marked:
            self._marked = {party: end for party, end in self._marked.items() if end > now}
        return [(party, one.portion) for party in new for one in samples if party in one.parties]

    @property
    def is_crowded(self) -> bool:
        begins, ends = self._crowded_since + _WATCH_SECONDS, self._calm_since + _CALM_SECONDS
        return self.has_neighbours and begins < time.monotonic() < ends

    @property
    def has_marks(self) -> bool:
        return max(self._marked.values(), default=0) > time.monotonic()

    def sample(self, portion: Portion) -> None:
        self._period_began = min(self._period_began, time.monotonic())
        if len(self._samples) < _MOST_SAMPLES:
            self._samples.append(_Sample(self._parties(portion), portion))

    def marked_party(self, portion: Portion) -> Party | None:
        parties = self._parties(portion) if self._marked else ()
        return next((party for party in parties if party in self._marked), None)

    def may_be_the_fleet(self, party: Party) -> bool:
        is_starting = time.monotonic() < self._began + _STARTING_SECONDS
        return is_starting and party.breadth > Breadth.PROGRAM_ON_A_HOST

    def _parties(self, portion: Portion) -> list[Party]:
        """Narrowest first."""
        signal, (host, _) = portion.author
        place, size, origin = printable(host), portion.size.bit_length() // 2, portion.provenance
        program = signal, portion.kin, size
        parties = [Party(Breadth.SENDER, portion.answerable, portion.writer)]
        if portion.user is not None:
            parties.append(Party(Breadth.USER, f"uid {portion.user}", signal))
            if origin.is_a_nodes_user:
                parties.append(Party(Breadth.USER_ON_A_NODE, origin.name, signal))
        if portion.job:
            parties.append(Party(Breadth.JOB, f"job {printable(portion.job)}", signal))
        parties.append(Party(Breadth.PROGRAM_ON_A_HOST, f"one program on {place}", program))
        if hash(portion.author) not in self._names.known:
            kinds = {
                Breadth.PROGRAMS_NEW_NAMES_FROM_A_PLACE: (program, origin),
                Breadth.PROGRAMS_NEW_NAMES: program,
                Breadth.LIBRARYS_NEW_NAMES: (signal, portion.kin[0], size),
                Breadth.NEW_NAMES_OF_A_SIZE: (signal, size),
                Breadth.NEW_NAMES: signal,
            }
            parties += (Party(breadth, "new names", key) for breadth, key in kinds.items())
        parties.append(Party(Breadth.HOST, place, signal))
        if not origin.host:
            named = Breadth.UNKNOWN_HOSTS_OF_A_COLLECTOR
            parties.append(
                Party(named if origin.collector else Breadth.UNKNOWN_HOSTS, origin.name, signal)
            )
        if origin.collector and len(self._collectors) > 1:
            parties.append(Party(Breadth.COLLECTOR, origin.collector, signal))
        return sorted(parties, key=attrgetter("breadth"))

    def _judge(self, now: float) -> list[Party]:
        """Returns those that had no mark before."""
        samples = self._samples
        if len(samples) < _LEAST_PORTIONS and self.is_crowded:
            return []
        self._samples, self._period_began = [], math.inf
        if len(samples) < _LEAST_PORTIONS:
            return []
        whole = sum(one.size for one in samples)
        if not self.is_crowded:  # marks are only kept up, or narrowed
            samples = [one for one in samples if not self._marked.keys().isdisjoint(one.parties)]
        largest = _largest(samples, whole)
        new = [party for party in largest if party not in self._marked]
        self._marked |= dict.fromkeys(largest, now + _MARK_SECONDS)
        return new


def _largest(samples: list[_Sample], whole: int) -> list[Party]:
    """What a narrow party explains does not count for a broad one."""
    found: set[Party] = set()
    for breadth in sorted({party.breadth for parties, _ in samples for party in parties}):
        if breadth is Breadth.COLLECTOR and found:
            break  # its other senders are then the neighbours
        least = whole * (_COLLECTORS_SHARE if breadth is Breadth.COLLECTOR else _SHARE)
        sizes, counts = Counter[Party](), Counter[Party]()
        for one in samples:
            for party in one.parties if found.isdisjoint(one.parties) else ():
                if party.breadth == breadth:
                    sizes[party] += one.size
                    counts[party] += 1
        found.update(p for p in sizes if sizes[p] >= least and counts[p] >= _LEAST_PORTIONS)
    return list(found)
