"""Who is left out of a line's retries while its destination puts requests off. No I/O.

A destination that names a time to retry may lack room for only one sender's data. So the largest
is left out of the next request, and a wider group at each further refusal. Each success lets the
first of them back in.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Container
from typing import NamedTuple

from racktel.engine.delivery.exporter import RetrySettings
from racktel.engine.delivery.overtaking import kin_of_chunk
from racktel.engine.delivery.queue import Entry
from racktel.engine.delivery.shares import Author
from racktel.model.batch import Part

_MOST_SUSPECTS = 8
_BYTES_PER_ITEM = 100  # one point or record can be the largest by far
# Under a rate limit only retries are taken, so now and then one must leave nobody out.
_MOST_PASSINGS = 2
_BENCH_TIMES, _LONGEST_BENCH_SECONDS = 8, 30  # the first is in retries' first intervals


class Lookalikes(NamedTuple):
    """Senders that report the same thing."""

    kin: str | None  # None stands for anything
    are_new: bool  # only those that the destination has not taken before


class Suspects:
    def __init__(self, retry: RetrySettings, taken: Container[int]) -> None:
        """`taken` has the hashes of the authors that the destination has taken before."""
        self._retry, self._taken = retry, taken
        self.listed: deque[Author | Lookalikes] = deque(maxlen=_MOST_SUSPECTS)
        # Who is put off again once others have passed sits out, for longer each time. Else the
        # others would wait through each of its refusals.
        self._benched: Author | Lookalikes | None = None
        self._bench_seconds = self._benched_until = 0.0
        self._is_last_chance = False
        self._passings = 0  # requests that were taken without them
        self._refusals = 0  # in a row
        self._pardoned_at = -math.inf

    def __bool__(self) -> bool:
        return bool(self.listed) or self.is_benching

    @property
    def is_benching(self) -> bool:
        return bool(self._benched_until) and time.monotonic() < self._benched_until

    def leaves_out(self, part: Part) -> bool:
        benched = self._benched if self.is_benching else None
        return any(group in self.listed or group == benched for group in self._groups_of(part))

    def is_benched(self, part: Part) -> bool:
        return self.is_benching and self._benched in self._groups_of(part)

    def _groups_of(self, part: Part) -> list[Author | Lookalikes]:
        author, kin = part[0].author, kin_of_chunk(part[1])
        as_new = [Lookalikes(kin, True), Lookalikes(None, True)] * self._is_new(author)
        return [author, Lookalikes(kin, False), *as_new]

    def _is_new(self, author: Author) -> bool:
        return hash(author) not in self._taken

    def list_fewer(self) -> None:
        """For when nobody else has data. The widest group goes, or else the first sender."""
        groups = [one for one in self.listed if isinstance(one, Lookalikes)]
        self.listed.remove(groups[-1] if groups else self.listed[0])

    def note_taken(self) -> None:
        self._refusals = 0
        if not self:  # the one that sat out has been taken too
            self._benched, self._benched_until = None, 0.0
        if self.listed:
            self.listed.popleft()
            self._passings += 1
        else:
            self._passings, self._is_last_chance = 0, False

    def note_put_off(self, sent: list[Entry], began: float, hides_data: bool) -> None:
        """If the line `hides_data`, suspects may fill the whole view, so that none can pass."""
        self._refusals += 1
        self._is_last_chance |= hides_data and self._refusals > _MOST_PASSINGS
        if self.is_benching:  # so it was not the cause
            self._benched, self._benched_until = None, 0.0
        if self._passings >= _MOST_PASSINGS:
            self.listed.clear()
            self._passings, self._pardoned_at = 0, time.monotonic()
            self._is_last_chance = True
        elif began > self._pardoned_at:  # else it flew beside the one that ended the passing
            self._suspect(sent)

    def _suspect(self, sent: list[Entry]) -> None:
        """The narrowest group comes first, which spares a new job beside a flood of names."""
        items, kins, new_kins = Counter[Author](), Counter[str](), Counter[str]()
        for entry in sent:
            for resource, chunk in entry.unsent_parts:
                items[resource.author] += (weight := chunk.items + chunk.size // _BYTES_PER_ITEM)
                (new_kins if self._is_new(resource.author) else kins)[kin_of_chunk(chunk)] += weight
        groups = [Lookalikes(kin, True) for kin, _ in new_kins.most_common(1)]
        if new_kins and any(isinstance(one, Lookalikes) for one in self.listed):
            groups = [Lookalikes(None, True)]
        elif self.listed and not new_kins:
            groups = [Lookalikes(kin, False) for kin, _ in kins.most_common(1)]
        found: list[Author | Lookalikes] = [author for author, _ in items.most_common(1)]
        self.listed += [one for one in found + groups if one not in self.listed]
        if items:
            sizes: dict[Author | Lookalikes, int] = dict(items.most_common(1))
            sizes |= {Lookalikes(kin, True): size for kin, size in new_kins.most_common(1)}
            self._bench_if_due(max(sizes, key=sizes.__getitem__))
        self._is_last_chance = False

    def _bench_if_due(self, who: Author | Lookalikes) -> None:
        now = time.monotonic()
        is_again = who == self._benched and now < self._benched_until + _LONGEST_BENCH_SECONDS
        if is_again or self._is_last_chance:
            first = _BENCH_TIMES * self._retry.initial_interval
            seconds = 2 * self._bench_seconds if is_again else first
            self._bench_seconds = min(seconds, _LONGEST_BENCH_SECONDS)
            self._benched, self._benched_until = who, now + self._bench_seconds
