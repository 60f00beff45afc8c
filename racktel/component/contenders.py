"""Chooses what makes way when too much is kept: what the likeliest culprit has left longest.

That is the peer that has most, there the account, there the user, and there the kin: what tends to
stay the same when one program changes its name. If one sender has over half of that, it is only
that sender's.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from racktel.component.accounts import account_of
from racktel.component.holdings import Author, Ranking
from racktel.component.known_names import FirstHeard

K = TypeVar("K")

MOST_TRIED = 64
_UNRELATED = ""  # in place of a user or kin that has come only once, as those can be invented too


class NameSource(NamedTuple):
    author: Author
    user: int | None
    kin: str


class Circle(NamedTuple):
    peer: str
    account: str = ""
    user: str = ""
    kin: str = ""

    def blame(self, what: str) -> str:
        is_host = self.account and "/" not in self.account
        whose = f"{self.user or 'a sender'} on {self.account}" if is_host else self.account
        if not (whose or self.peer.endswith(f"({self.user})")):  # the peer only passes it on
            whose = self.user
        peer = self.peer.partition(" (")[0] if is_host and self.user else self.peer
        who = " at ".join(filter(None, (whose, peer))) or "a sender on unknown hosts"
        return f"{who} has {what}" + (f", most with `{self.kin}`" if self.kin else "")


@dataclass(slots=True)
class _Member:
    circle: Circle
    author: Author
    size: int = 0


@dataclass(slots=True)
class _Members(Generic[K]):
    keys: OrderedDict[K, None] = field(default_factory=OrderedDict)  # longest silent first
    sizes: dict[Author, int] = field(default_factory=dict)
    size: int = 0
    leader: Author | None = None  # the last to have had over half


class Contenders(Generic[K]):
    """Sizes and numbers are by the first parts of a circle: none, a peer, or it and an account."""

    def __init__(self, account_of: Callable[[Author], str] = account_of) -> None:
        self.size = 0
        self._account_of = account_of
        self._members: dict[K, _Member] = {}
        self._circles: dict[Circle, _Members[K]] = {}
        self._sizes: dict[tuple[str, ...], Ranking] = {}
        self._numbers: Counter[tuple[str, ...]] = Counter()
        self._traits = FirstHeard()

    def add(self, key: K, peer: str, source: NameSource) -> None:
        user = "" if source.user is None else self._if_familiar(peer, f"uid {source.user}")
        kin = self._if_familiar(peer, source.kin)
        self._enter(key, Circle(peer, self._account_of(source.author), user, kin), source.author)

    def _if_familiar(self, peer: str, trait: str) -> str:
        is_familiar = hash((peer, trait)) in self._traits
        self._traits.note(hash((peer, trait)), 0)
        return trait if is_familiar else _UNRELATED

    def _enter(self, key: K, circle: Circle, author: Author) -> None:
        self._members[key] = _Member(circle, author)
        if circle not in self._circles:
            self._circles[circle] = _Members()
        self._circles[circle].keys[key] = None
        self._numbers.update((circle[:1], circle[:2]))

    def grow(self, key: K, size: int) -> None:
        """It may be negative."""
        if not size:
            return
        member = self._members[key]
        circle, members = member.circle, self._circles[member.circle]
        member.size += size
        members.size += size
        self.size += size
        for depth, name in enumerate(circle):
            ranking = self._sizes.get(circle[:depth]) or self._sizes.setdefault(
                circle[:depth], Ranking()
            )
            ranking.add(name, size)
            if not ranking.counts:
                del self._sizes[circle[:depth]]
        if own := members.sizes.pop(member.author, 0) + size:
            members.sizes[member.author] = own
        if 2 * own > members.size:
            members.leader = member.author

    def hear(self, key: K) -> None:
        self._circles[self._members[key].circle].keys.move_to_end(key)

    def remove(self, key: K) -> None:
        self.grow(key, -self._members[key].size)
        circle = self._members.pop(key).circle
        del self._circles[circle].keys[key]
        if not self._circles[circle].keys:
            del self._circles[circle]
        for within in circle[:1], circle[:2]:
            self._numbers[within] -= 1
            if not self._numbers[within]:
                del self._numbers[within]

    def size_of(self, within: tuple[str, ...]) -> int:
        return self._sizes[within[:-1]].counts[within[-1]]

    def number_of(self, within: tuple[str, ...]) -> int:
        return self._numbers[within]

    def largest(self) -> Circle | None:
        found: tuple[str, ...] = ()
        while found in self._sizes:
            found += (self._sizes[found].largest()[0],)
        return Circle(*found) if found else None

    def choose(self, circle: Circle, may_go: Callable[[K], bool]) -> K | None:
        """One of that circle, if it finds one soon. Those that it passes over move to the back."""
        members = self._circles[circle]
        leader = members.leader
        if leader and 2 * members.sizes.get(leader, 0) <= members.size:
            leader = None
        for _ in range(min(len(members.keys), MOST_TRIED)):
            member = self._members[key := next(iter(members.keys))]
            members.keys.move_to_end(key)
            # A job's or a node's data can come before the word that it is real.
            if (account := self._account_of(member.author)) != circle.account:
                size = member.size
                self.remove(key)
                self._enter(key, circle._replace(account=account), member.author)
                self.grow(key, size)
            elif leader in (None, member.author) and may_go(key):
                return key
        return None
