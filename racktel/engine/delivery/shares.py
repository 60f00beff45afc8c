"""Each sender's share of a queue.

What was acknowledged cannot be taken back, so room has to be kept for senders that are yet to come:
each may hold only so many times what is still free. Nothing is counted in a nearly empty queue.
"""

import time
from bisect import bisect_right
from collections.abc import Container, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from racktel.component.accounts import is_node
from racktel.component.known_names import KnownNames
from racktel.component.senders import peer_of, printable, source_of_polled
from racktel.component.stats import Stats
from racktel.engine.delivery.holdings import NOBODY, WHOLE, Account, Level, Owners, QueueHoldings
from racktel.engine.delivery.losses import count_dropped
from racktel.errors import TryAgain
from racktel.model.batch import Batch, Part, part_size

Author: TypeAlias = tuple[str, str]  # a host, and a job or service on it

NEARLY_EMPTY = WHOLE // 16
# Alone, these get 75, 83, 92 and 95% of a queue. Each group has room beyond its largest member.
_TIMES_FREE = {Level.SENDER: 3, Level.NEWCOMERS: 5, Level.HOST: 12, Level.PEER: 19}
_TIMES_FREE_ON_RETURN = 7  # for a newcomer that comes back under its name
_RETURN_SECONDS, _KNOWN_SECONDS = 0.5, 60
_BLAMED_FROM = WHOLE // 8  # whoever is refused with less has merely met a full queue
_POLLED_SHARES = {Level.SENDER: 0.6, Level.PEER: 0.7, Level.FOREIGN: 0.8}
_MOST_PARTS = 256  # of a larger batch, this many are a sample by size
_NOTED_AT_ONCE = 4


class QueueFull(TryAgain):
    """It has no room for this sender, and has again once the destination takes data."""

    culprit = ""  # who is over their share, if that is why


class Room(NamedTuple):
    held: QueueHoldings
    wanted: int
    free: int

    def is_over(self, account: Account, fraction: float, times_free: int) -> bool:
        """As things stand halfway through the request, so that its size matters little."""
        held, half = self.held[account], self.wanted * fraction / 2
        return held > 0 and held + half > times_free * (self.free - half)


class SenderShares:
    """For data whose sender can be refused.

    Names are free to invent, so a peer's new ones have one share among them. A name is known once
    it is used again while the queue is nearly empty, or else after a minute.
    """

    def __init__(self) -> None:
        self._names = KnownNames()

    def take(self, batch: Batch, is_counted: bool) -> Owners:
        """Call for each batch that is queued."""
        for name in {hash(resource.author) for resource, _ in batch.parts[:_MOST_PARTS]}:
            if name not in self._names.known:
                self._names.meet(name, _KNOWN_SECONDS if is_counted else 0)
        return self.owners([batch]) if is_counted else NOBODY

    def has_met(self, author: Author) -> bool:
        return self._names.has_met(hash(author))

    def age_of(self, author: Author) -> float:
        """In seconds, and 0 unless it is known."""
        now = time.monotonic()
        return now - self._names.known.get(hash(author), now)

    def owners(self, batches: Sequence[Batch]) -> Owners:
        return self._owners(peer_of(batches[0].origin), _authors(batches))

    def _owners(self, peer: str, authors: dict[Author, float]) -> Owners:
        owners: dict[Account, float] = {}
        for author, fraction in authors.items():
            for account in self._accounts(peer, author):
                owners[account] = owners.get(account, 0) + fraction
        return owners

    def _accounts(self, peer: str, author: Author) -> Iterator[Account]:
        yield Account(Level.SENDER, peer, *author)
        if hash(author) not in self._names.known:
            yield Account(Level.NEWCOMERS, peer)
        if author[0]:
            yield Account(Level.HOST, peer, author[0])
        yield Account(Level.PEER, peer)

    def check(self, batches: Sequence[Batch], room: Room, message: str) -> None:
        """Raises QueueFull if most of the request is from senders that are over their share.

        It is all or nothing: a relay has acknowledged the flooder's part too.
        """
        peer, authors = peer_of(batches[0].origin), _authors(batches)
        over = self._over(peer, authors, room)
        if 2 * sum(map(authors.__getitem__, over)) >= 1:
            raise _refusal(message, over[max(over, key=authors.__getitem__)], room)

    def divide(self, batch: Batch, room: Room) -> tuple[Batch, Batch]:
        """What is within its senders' shares, and what is not."""
        over = self._over(peer_of(batch.origin), _authors([batch]), room)
        return _parted(batch, over) if over else (batch, batch.with_parts(()))

    def _over(self, peer: str, authors: dict[Author, float], room: Room) -> dict[Author, Account]:
        over, rest = dict[Author, Account](), dict[Author, float]()
        for author, fraction in authors.items():
            own = Account(Level.SENDER, peer, *author)
            if room.is_over(own, fraction, _TIMES_FREE[Level.SENDER]):
                over[author] = own
            else:
                rest[author] = fraction
        owners = self._owners(peer, rest)
        for author, fraction in rest.items():
            # On a node all share one host and peer, so those shares keep room for nobody.
            is_modest = not room.is_over(Account(Level.SENDER, peer, *author), fraction, 1)
            if is_modest and hash(author) in self._names.known and is_node():
                continue
            for account in self._accounts(peer, author):
                times, is_new = _TIMES_FREE[account.level], account.level is Level.NEWCOMERS
                if is_new and self._names.has_lasted(hash(author), _RETURN_SECONDS):
                    times = _TIMES_FREE_ON_RETURN
                if room.is_over(account, owners[account], times):
                    if is_new and len(over) < _NOTED_AT_ONCE:
                        self._names.meet(hash(author), _KNOWN_SECONDS)
                    over[author] = account
                    break
        return over


class PolledShares:
    """For data with no sender to refuse, of which a full queue drops the oldest.

    A flood would push out all the rest, so what comes from outside the collector has a share, at
    each level at which it has had company. Past that its new data is dropped.
    """

    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._first: dict[Level, Account] = {}
        self._has_company: set[Level] = set()

    def note_company(self) -> None:
        if len(self._has_company) < len(_POLLED_SHARES):
            self._has_company.update(_POLLED_SHARES)

    def owners(self, batch: Batch) -> Owners:
        """Call for each batch that is offered. The collector's own readings have none."""
        if not (source := source_of_polled(batch.origin)):
            self.note_company()
            return NOBODY
        authors = _authors([batch]).items()
        owners = {Account(Level.SENDER, source, *author): fraction for author, fraction in authors}
        owners |= {Account(Level.PEER, source): 1, Account(Level.FOREIGN): 1}
        for account in owners:
            if self._first.setdefault(account.level, account) != account:
                self._has_company.add(account.level)
        return owners

    def keep(self, batch: Batch, owners: Owners, room: Room) -> Batch:
        """The rest is counted as dropped. `room.free` is what all polled data may take."""
        over = [
            account
            for account, fraction in owners.items()
            if account.level in self._has_company
            and room.held[account] + room.wanted * fraction / 2
            > _POLLED_SHARES[account.level] * room.free
        ]
        if not over:
            return batch
        authors = {(one.host, one.part) for one in over if one.level is Level.SENDER}
        kept, lost = _parted(batch, authors) if authors else (batch.with_parts(()), batch)
        why = f"{source_of_polled(batch.origin)} has used its share of the queue"
        count_dropped(self._stats, "queue_full", lost, why)
        return kept


def _parted(batch: Batch, authors: Container[Author]) -> tuple[Batch, Batch]:
    """The others' data, and theirs."""
    return (
        batch.with_parts(part for part in batch.parts if part[0].author not in authors),
        batch.with_parts(part for part in batch.parts if part[0].author in authors),
    )


def _refusal(message: str, account: Account, room: Room) -> QueueFull:
    if room.held[account] < _BLAMED_FROM:
        return QueueFull(message, 1)
    name = printable(account.name)
    refusal = QueueFull(f"{message} for {name}, and the rest is kept for other senders", 1)
    refusal.culprit = name
    return refusal


def _authors(batches: Sequence[Batch]) -> dict[Author, float]:
    """Each with its fraction of the bytes."""
    parts: Sequence[Part] = [part for batch in batches for part in batch.parts]
    if len(parts) == 1:
        return {parts[0][0].author: 1}
    sizes = list(map(part_size, parts))
    if len(parts) > _MOST_PARTS:
        ends = list(accumulate(sizes))
        places = (ends[-1] * number // _MOST_PARTS for number in range(_MOST_PARTS))
        parts, sizes = [parts[bisect_right(ends, place)] for place in places], [1] * _MOST_PARTS
    authors, total = dict[Author, float](), sum(sizes)
    for (resource, _), size in zip(parts, sizes, strict=True):
        authors[resource.author] = authors.get(resource.author, 0) + size / total
    return authors
