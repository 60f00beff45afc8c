"""Divides limited room fairly: among hosts, and then among the jobs and services of each."""

import heapq
from collections import Counter
from collections.abc import Iterator
from typing import TypeAlias

Author: TypeAlias = tuple[str, str]  # a host, and a job or service on it

_LARGEST = 32
_RANKING_SECONDS = 1.0


class Shares:
    """Anyone may use free room. When there is none, those who hold more make way."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._hosts: Counter[str] = Counter()
        self._parts: dict[str, Counter[str]] = {}
        self._rankings: dict[str | None, list[str]] = {}
        self._ranked_at = 0.0

    def held_by(self, author: Author) -> int:
        return self._parts.get(author[0], Counter())[author[1]]

    def add(self, author: Author, amount: int) -> None:
        host, part = author
        parts = self._parts.setdefault(host, Counter())
        self.used += amount
        self._hosts[host] += amount
        parts[part] += amount
        if not parts[part]:
            del parts[part]
        if not parts:
            del self._parts[host], self._hosts[host]

    def lacking(self, wanted: int) -> int:
        return max(self.used + wanted - self.capacity, 0)

    def donors(self, author: Author, wanted: int, now: float) -> Iterator[tuple[Author, int]]:
        """Who holds more than `author` would, and how much more. Take from each as it comes."""
        if now - self._ranked_at >= _RANKING_SECONDS:
            self._rankings, self._ranked_at = {}, now
        own = author[0]
        for host in self._largest(None):
            for part in (
                self._largest(host) if self._hosts[host] > self._hosts[own] + wanted else ()
            ):
                excess = self._hosts[host] - self._hosts[own] - wanted
                if (spare := min(excess, self.held_by((host, part)))) > 0:
                    yield (host, part), spare
        for part in self._largest(own):
            if (spare := self.held_by((own, part)) - self.held_by(author) - wanted) > 0:
                yield (own, part), spare

    def _largest(self, host: str | None) -> list[str]:
        """Kept for a while, or each refusal would cost a pass over all senders."""
        if host not in self._rankings:
            sizes = self._hosts if host is None else self._parts.get(host, Counter())
            self._rankings[host] = heapq.nlargest(_LARGEST, sizes, sizes.__getitem__)
        return self._rankings[host]
