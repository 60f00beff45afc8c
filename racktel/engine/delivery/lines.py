"""What the answers have taught about one line of a queue: the ordinary or a costly one."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from racktel.component.known_names import FirstHeard
from racktel.engine.delivery.backoff import Backoff
from racktel.engine.delivery.exporter import PushSettings
from racktel.engine.delivery.overtaking import kin_of_chunk
from racktel.engine.delivery.queue import Entry
from racktel.engine.delivery.shares import Author
from racktel.errors import RateLimited, TryAgain
from racktel.model.batch import Part

# A request that ran out of time would do so again, and meanwhile ever more would be merged into it.
_SHRINKING, _LEAST_MERGED_BYTES = 4, 2**15
# A destination may be slow whatever the size, and in tiny requests a backlog would never drain.
_SLOW_GROWTH, _NEARLY_LATE = 1.125, 0.75
_MOST_SUSPECTS = 8
_BYTES_PER_ITEM = 100  # one point or record can be the largest by far
# Under a rate limit only retries are taken, so now and then one must leave nobody out.
_MOST_PASSINGS = 2
_TURN_SECONDS, _FIRST_TURN_BYTES, _COMPANY_SECONDS = 1, 2**18, 120
_START_SECONDS = 15
_BENCH_TIMES, _LONGEST_BENCH_SECONDS = 8, 30  # the first is in retries' first intervals


class Lookalikes(NamedTuple):
    """Senders that report the same thing."""

    kin: str | None  # None stands for anything
    are_new: bool  # only those that the destination has not taken before


class SendingLine:
    def __init__(self, settings: PushSettings) -> None:
        self._settings = settings
        self.backoff = Backoff(settings.retry_on_failure)
        self.timely_bytes = math.inf  # the most to merge; finite only after trouble
        # A destination that names a time to retry may lack room for only one sender's data. So the
        # largest is left out of the next request, and a wider group at each further refusal.
        # Each success lets the first of them back in.
        self.suspects: deque[Author | Lookalikes] = deque(maxlen=_MOST_SUSPECTS)
        self._taken = FirstHeard()
        # Who is put off again once others have passed sits out, for longer each time. Else the
        # others would wait through each of its refusals.
        self._benched: Author | Lookalikes | None = None
        self._bench_seconds = self._benched_until = 0.0
        self._is_last_chance = False
        self.last_turn = 0.0
        self._passings = 0  # requests that were taken without them
        self._pardoned_at = -math.inf
        self._put_off_at = math.inf  # unless that was the last answer

    @property
    def look_ahead_bytes(self) -> float:
        """Those who are to pass a suspect stand behind it, however small a request has to be."""
        return math.inf if self.leaves_any_out else self.timely_bytes

    def leaves_out(self, part: Part) -> bool:
        author, kin = part[0].author, kin_of_chunk(part[1])
        groups = [author, Lookalikes(kin, False)]
        groups += [Lookalikes(kin, True), Lookalikes(None, True)] * self._is_new(author)
        benched = self._benched if self.is_benching else None
        return any(group in self.suspects or group == benched for group in groups)

    @property
    def is_benching(self) -> bool:
        return bool(self._benched_until) and time.monotonic() < self._benched_until

    @property
    def leaves_any_out(self) -> bool:
        return bool(self.suspects) or self.is_benching

    def suspect_fewer(self) -> None:
        """For when nobody else has data. The widest group goes, or else the first sender."""
        groups = [one for one in self.suspects if isinstance(one, Lookalikes)]
        self.suspects.remove(groups[-1] if groups else self.suspects[0])

    def _is_new(self, author: Author) -> bool:
        return hash(author) not in self._taken

    def note_taken(self, parts: Iterable[Part]) -> None:
        for resource, _ in parts:
            if (name := hash(resource.author)) not in self._taken:
                self._taken.note(name, 0)

    def note_answer(self, sent: list[Entry], failure: Exception | None, seconds: float) -> None:
        settings, began = self._settings, time.monotonic() - seconds
        was_slow = seconds > settings.timeout / _SHRINKING
        is_put_off = isinstance(failure, TryAgain) and bool(failure.retry_after)
        is_put_off &= not isinstance(failure, RateLimited)  # to send less would waste its turns
        # A rate limit takes the retry. A tier that is short of memory takes only small requests.
        is_put_off_again = is_put_off and began > self._put_off_at
        self._put_off_at = time.monotonic() if is_put_off else math.inf
        if isinstance(failure, TimeoutError) or (failure and was_slow) or is_put_off_again:
            tried = min(sum(entry.batch.size for entry in sent), self.timely_bytes)
            self.timely_bytes = max(tried / _SHRINKING, _LEAST_MERGED_BYTES)
        elif not failure and seconds <= settings.timeout * _NEARLY_LATE:
            more = self.timely_bytes * (_SLOW_GROWTH if was_slow else 2)
            self.timely_bytes = more if more < settings.max_request_bytes else math.inf
        # It has been taken too, or it was not the cause.
        if self.is_benching if is_put_off else not (failure or self.leaves_any_out):
            self._benched, self._benched_until = None, 0.0
        if is_put_off:
            if self._passings >= _MOST_PASSINGS:
                self.suspects.clear()
                self._passings, self._pardoned_at = 0, time.monotonic()
                self._is_last_chance = True
            elif began > self._pardoned_at:  # else it flew beside the one that ended the passing
                self._suspect(sent)
        elif self.suspects and not failure:
            self.suspects.popleft()
            self._passings += 1
        elif not failure:
            self._passings, self._is_last_chance = 0, False

    def merge_little(self) -> None:
        self.timely_bytes = _LEAST_MERGED_BYTES

    def _suspect(self, sent: list[Entry]) -> None:
        """The narrowest group comes first, which spares a new job beside a flood of names."""
        items, kins, new_kins = Counter[Author](), Counter[str](), Counter[str]()
        for entry in sent:
            for resource, chunk in entry.unsent_parts:
                items[resource.author] += (weight := chunk.items + chunk.size // _BYTES_PER_ITEM)
                (new_kins if self._is_new(resource.author) else kins)[kin_of_chunk(chunk)] += weight
        groups = [Lookalikes(kin, True) for kin, _ in new_kins.most_common(1)]
        if new_kins and any(isinstance(one, Lookalikes) for one in self.suspects):
            groups = [Lookalikes(None, True)]
        elif self.suspects and not new_kins:
            groups = [Lookalikes(kin, False) for kin, _ in kins.most_common(1)]
        found: list[Author | Lookalikes] = [author for author, _ in items.most_common(1)]
        self.suspects += [one for one in found + groups if one not in self.suspects]
        if items:
            sizes: dict[Author | Lookalikes, int] = dict(items.most_common(1))
            sizes |= {Lookalikes(kin, True): size for kin, size in new_kins.most_common(1)}
            self._bench_if_due(max(sizes, key=sizes.__getitem__))
        self._is_last_chance = False

    def _bench_if_due(self, who: Author | Lookalikes) -> None:
        now = time.monotonic()
        is_again = who == self._benched and now < self._benched_until + _LONGEST_BENCH_SECONDS
        if is_again or self._is_last_chance:
            first = _BENCH_TIMES * self._settings.retry_on_failure.initial_interval
            seconds = 2 * self._bench_seconds if is_again else first
            self._bench_seconds = min(seconds, _LONGEST_BENCH_SECONDS)
            self._benched, self._benched_until = who, now + self._bench_seconds


class CostlyTurns:
    """With one consumer, all other data waits for each costly request, so those are kept short."""

    def __init__(self) -> None:
        self._bytes: defaultdict[int, float] = defaultdict(lambda: _FIRST_TURN_BYTES)  # by line
        # After a restart a backlog is ready at once, and ordinary data is about to come.
        self._ordinary_seconds, self._company_until = 0.0, time.monotonic() + _START_SECONDS

    def most_bytes(self, line: int, is_only_costly: bool) -> float:
        """No limit while no other data flows."""
        is_alone = is_only_costly and time.monotonic() >= self._company_until
        return math.inf if is_alone else self._bytes[line]

    def note_taken(self, sent: list[Entry], line: int, seconds: float) -> None:
        if not line:  # the measure of a destination that is slow whatever the size
            self._ordinary_seconds = seconds
            self._company_until = time.monotonic() + _COMPANY_SECONDS
            return
        size = sum(entry.batch.size for entry in sent)
        turns = (seconds - self._ordinary_seconds) / _TURN_SECONDS
        if turns > 1:
            self._bytes[line] = max(min(size, self._bytes[line]) / turns, _LEAST_MERGED_BYTES)
        elif turns < 0.5:
            self._bytes[line] = max(self._bytes[line], 2 * size)
