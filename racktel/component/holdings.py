"""Who holds how many of a limited number of places: hosts, and each host's jobs and services."""

import time

Author = tuple[str, str]  # a host, and a job or service on it

_RECOUNT_SECONDS = 0.25


class Ranking:
    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self._largest, self._recount_at = "", 0.0

    def add(self, name: str, count: int) -> None:
        if total := self.counts.pop(name, 0) + count:
            self.counts[name] = total
        if total > self.counts.get(self._largest, 0):
            self._largest = name
        elif name == self._largest and count < 0:
            self._recount_at -= _RECOUNT_SECONDS / 8  # soon, but not for each of many releases

    def largest(self) -> tuple[str, int]:
        now = time.monotonic()
        if self._largest not in self.counts or now >= self._recount_at:
            self._largest = max(self.counts, key=self.counts.__getitem__, default="")
            self._recount_at = now + _RECOUNT_SECONDS
        return self._largest, self.counts.get(self._largest, 0)


class Holdings:
    """Hosts are made equal first, so a host gains nothing by having many names for its senders."""

    def __init__(self) -> None:
        self._hosts = Ranking()
        self._within: dict[str, Ranking] = {}

    def add(self, author: Author, count: int) -> None:
        host, part = author
        self._hosts.add(host, count)
        within = self._within.get(host) or self._within.setdefault(host, Ranking())
        within.add(part, count)
        if not within.counts:
            del self._within[host]

    def of_host(self, host: str) -> int:
        return self._hosts.counts.get(host, 0)

    def largest(self) -> Author | None:
        """The largest part of the largest host."""
        host, most = self._hosts.largest()
        return (host, self._within[host].largest()[0]) if most else None

    def donor(self, author: Author | None, promised: int) -> tuple[Author, int] | None:
        """Who must give up places to `author`, and how many at most. None outranks everybody.

        `promised` are the places that `author` is about to get anyway.
        """
        host, most = self._hosts.largest()
        if not most:
            return None
        part, held = self._within[host].largest()
        if author is None:
            return (host, part), held
        spare = (most - self._hosts.counts.get(author[0], 0) - promised) // 2
        if spare > 0:
            return (host, part), min(spare, held)
        if (within := self._within.get(author[0])) is None:
            return None
        part, held = within.largest()
        spare = (held - within.counts.get(author[1], 0) - promised) // 2
        return ((author[0], part), spare) if spare > 0 else None
