"""Finds whose data a destination is slow for, or keeps failing on. No I/O.

The senders of such a request are divided into groups, each of which then travels by itself. A good
answer clears a group, and a bad one divides it again. Nothing is sent twice for this, unless the
first request got no answer at all: then a group is not waited for while the others are answered.
"""

import math
import random
import time
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from racktel.engine.delivery.backoff import MAX_HINT_SECONDS
from racktel.engine.delivery.exporter import PushSettings
from racktel.engine.delivery.overtaking import kin_of_chunk
from racktel.engine.delivery.recall import Recall, Recalled
from racktel.engine.delivery.shares import Author
from racktel.errors import RateLimited, TryAgain, Unreachable
from racktel.model.batch import Part

_SLOW_SECONDS, _TIMES_USUAL = 3.0, 4  # an answer is slow if it exceeds both
_FADING = 0.95  # of what counts as usual, with each answer of a destination that is slow for all
_LEAST_REQUEST_SECONDS = 0.05
# A failure costs a moment and a slow answer far more, so the second is worth more requests.
_WAYS_AFTER_FAILURE, _MOST_WAYS = 4, 32
_MOST_GROUPS, _MOST_DOUBTED = 128, 100_000
_MOST_GROUPS_IN_OUTAGE = 16  # each is one more request when it is over
# In a row. Fewer are chance, and a rate limit that many share refuses some retries too.
_FAILURES_TO_BEGIN, _FAILURES_TO_BLAME, _MOST_PATIENCE = 2, 3, 4
_MORE_TO_NAME = 2  # it costs a sender little to be sent apart, but much to be named wrongly
# Each time that one who seemed at fault is then taken, it takes one more bad answer for a while.
_MOST_MISTAKES, _MISTAKE_SECONDS = 8, 60
_MEMORY_SECONDS = 120  # for so long a sender that was at fault travels alone
# Ordinary requests that may be overdue at once: usually, during a search, and once that has shown
# that the destination works.
_OVERDUE, _OVERDUE_IN_SEARCH, _OVERDUE_IF_WORKING = 2, 4, 12


@dataclass(eq=False, slots=True)
class TriageGroup:
    authors: set[Author]
    doubted_at: float = 0.0  # a good answer for others counts against it from here on
    bad_at: float = 0.0
    strikes: int = 0  # bad answers in a row, since others have had a good one
    faults: int = 0  # those of them since it has counted as being at fault
    was_at_fault: bool = False
    has_hung: bool = False  # it was in a request that got no answer
    rests: int = 0  # in a row
    rests_until: float = 0.0
    last_turn: float = 0.0


class Triage:
    def __init__(self, settings: PushSettings, taken: Container[int], minds_delay: bool) -> None:
        """`taken` has the hashes of the authors that the destination has taken before."""
        self._settings, self._taken, self._minds_delay = settings, taken, minds_delay
        self.groups: list[TriageGroup] = []
        self._group_of: dict[Author, TriageGroup] = {}
        self._others, self._newcomers = TriageGroup(set()), TriageGroup(set())
        self._usual_seconds = self._good_seconds = self._careful_until = 0.0
        self._good_at = self._bad_at = self._divided_at = -math.inf
        self._failures, self._patience = 0, 1
        self._has_had_slow_trial = self._was_others_turn = False
        self.hides_data = False  # of senders who might fare better; the line's owner sets it

    @property
    def slow_seconds(self) -> float:
        least = min(_SLOW_SECONDS, self._settings.timeout / _TIMES_USUAL)
        return max(least, _TIMES_USUAL * self._usual_seconds)

    def at_fault_since(self, moment: float) -> set[Author]:
        groups = (group for group in self.groups if group.faults and group.bad_at >= moment)
        return {author for group in groups for author in group.authors}

    @property
    def surely_at_fault(self) -> set[Author]:
        groups = (group for group in self.groups if group.faults > self.more_to_name)
        return {author for group in groups for author in group.authors}

    @property
    def more_to_name(self) -> int:
        """How many further bad answers a sender must have, before the status names it."""
        return _MORE_TO_NAME + self._mistakes

    @property
    def _mistakes(self) -> int:
        return math.ceil(max(self._careful_until - time.monotonic(), 0) / _MISTAKE_SECONDS)

    @property
    def most_overdue(self) -> int:
        if not self.groups:
            return _OVERDUE
        is_working = self._good_at > time.monotonic() - self._settings.timeout
        return _OVERDUE_IF_WORKING if is_working else _OVERDUE_IN_SEARCH

    @property
    def _in_doubt(self) -> int:
        """Groups that are neither cleared nor found at fault."""
        return sum(not group.was_at_fault for group in self.groups)

    @property
    def seeks_a_hang(self) -> bool:
        return any(group.has_hung and not group.was_at_fault for group in self.groups)

    def group_of(self, part: Part) -> TriageGroup:
        author = part[0].author
        return self._group_of.get(author) or (
            self._others if hash(author) in self._taken else self._newcomers
        )

    def take_turn(self, waiting: Iterable[Part], flying: Iterable[Part]) -> TriageGroup | None:
        """The group with data that has waited longest. Those not in doubt get every other turn."""
        now, away = time.monotonic(), {*map(self.group_of, flying)} - {self._others}
        groups = dict.fromkeys(map(self.group_of, waiting))
        ready = [group for group in groups if group not in away and group.rests_until <= now]
        if self._others in groups and not self._was_others_turn:
            ready = [self._others]
        if chosen := min(ready, key=lambda group: group.last_turn, default=None):
            chosen.last_turn, self._was_others_turn = now, chosen is self._others
        return chosen

    def recall_of(self, parts: Sequence[Part]) -> Recall:
        """For a request that is about to go."""
        group, *more = {*map(self.group_of, parts)} if self.groups and parts else {self._others}
        if more or group.was_at_fault or not group.has_hung:
            return Recall(self.slow_seconds, None)
        since = max(group.doubted_at, time.monotonic() - self.slow_seconds)
        return Recall(self.slow_seconds, lambda: self._good_at > since)

    def note_unanswered(self, parts: Sequence[Part]) -> None:
        """They were likely in a request that hung until the collector stopped."""
        self._bad_at = time.monotonic()
        self._divide(parts, self._settings.timeout, self._bad_at, has_hung=True)

    def note_answer(self, parts: Sequence[Part], failure: Exception | None, seconds: float) -> None:
        is_slow = self._minds_delay and (
            seconds > self.slow_seconds or isinstance(failure, Recalled)
        )
        if not (failure or is_slow):
            self._note_good(parts, seconds)
        elif not (failure and self._is_no_evidence(parts, failure)):
            self._note_bad(parts, failure, seconds, is_slow)

    def is_own_failure(self, parts: Sequence[Part], failure: Exception) -> bool:
        """Whether the others need not pause for it. Ask before `note_answer`."""
        if not self.groups or self._is_no_evidence(parts, failure):
            return False
        group, *more = {*map(self.group_of, parts)} or {self._others}
        follows_good = self._good_at > self._bad_at and not isinstance(failure, RateLimited)
        return not more and bool(group.authors) and (bool(group.faults) or follows_good)

    def _is_no_evidence(self, parts: Sequence[Part], failure: Exception) -> bool:
        """`suspects.py` deals with put-offs, but cannot part a group that travels by itself."""
        if not is_put_off(failure):
            return is_outage(failure)
        groups = {*map(self.group_of, parts)} if self.groups else set()
        return len(groups) != 1 or not groups.pop().authors

    def acquit(self, parts: Sequence[Part]) -> None:
        """Their data was taken in good time, in this line or in a side one."""
        now = time.monotonic()
        for group in {*map(self.group_of, parts)} if self.groups else ():
            if group.strikes:
                until = max(self._careful_until, now) + _MISTAKE_SECONDS
                self._careful_until = min(until, now + _MOST_MISTAKES * _MISTAKE_SECONDS)
            if len(group.authors) == 1:
                group.strikes, group.faults, group.rests, group.doubted_at = 0, 0, 0, now

    def _note_good(self, parts: Sequence[Part], seconds: float) -> None:
        now, is_long = time.monotonic(), seconds > _SLOW_SECONDS
        self._usual_seconds = min(seconds, _FADING * self._usual_seconds) if is_long else seconds
        self._good_at, self._good_seconds = now, seconds
        self._failures, self._has_had_slow_trial = 0, self._has_had_slow_trial and is_long
        if now > self._bad_at + _MEMORY_SECONDS:
            self._patience = 1
        if self.groups:
            self.acquit(parts)
            for group in {*map(self.group_of, parts)}:
                if not group.was_at_fault:
                    group.authors.difference_update(part[0].author for part in parts)
            # Who was to blame, or has had no data since, is forgotten in the end.
            self._keep(g for g in self.groups if now < g.bad_at + _MEMORY_SECONDS)

    def _note_bad(
        self, parts: Sequence[Part], failure: Exception | None, seconds: float, is_slow: bool
    ) -> None:
        self._bad_at = time.monotonic()
        began, delay = self._bad_at - seconds, seconds if is_slow else 0.0
        self._failures += 1
        group, *more = {*map(self.group_of, parts)} or {self._others}
        is_of_others = more or group is self._others
        if not more and group.authors:
            self._doubt_again(group, parts, failure, delay)
        elif self._in_doubt >= _MOST_GROUPS or (self._in_doubt and is_of_others and not is_slow):
            if began > self._divided_at:  # else it flew beside the one that began the search
                self._give_up()
        elif self._in_doubt or delay or self._failures >= self._failures_to_begin(failure):
            self._divide(parts, delay, began, has_hung=bool(failure and delay))
            if delay and self._good_at > began and len({part[0].author for part in parts}) == 1:
                self._doubt_again(self.group_of(parts[0]), parts, failure, delay)

    def _failures_to_begin(self, failure: Exception | None) -> int:
        return (_FAILURES_TO_BEGIN + isinstance(failure, RateLimited)) * self._patience

    def _doubt_again(
        self, group: TriageGroup, parts: Sequence[Part], failure: Exception | None, delay: float
    ) -> None:
        """`delay` is 0 unless the answer was slow."""
        group.bad_at = time.monotonic()
        is_as_slow = not failure and delay < _TIMES_USUAL * self._good_seconds
        if self._good_at <= group.doubted_at or is_as_slow:  # nothing shows that others fare better
            is_in_the_way = self.hides_data and self._failures > _FAILURES_TO_BLAME
            if failure and len(group.authors) == 1 and (is_in_the_way or group.faults):
                group.faults, group.was_at_fault = group.faults or 1, True
                self._rest(group, failure)
            elif failure and len(group.authors) > 1 and self._in_doubt < _MOST_GROUPS_IN_OUTAGE:
                self._single_out_one(group)
            elif not (failure or group.was_at_fault):
                self._note_slow_trial(delay)
        elif len(group.authors) == 1:
            self._strike(group, failure, is_slow=bool(delay))
        elif self._in_doubt < _MOST_GROUPS:
            self._divide(parts, delay, group.doubted_at, bool(failure and delay))

    def _strike(self, group: TriageGroup, failure: Exception | None, is_slow: bool) -> None:
        group.strikes += 1
        enough = (1 if is_slow else _FAILURES_TO_BLAME) + self._mistakes
        if group.strikes >= enough or self.hides_data:  # others wait through each further try
            group.faults, group.was_at_fault, self._patience = group.faults + 1, True, 1
        if failure:
            self._rest(group, failure)

    def _rest(self, group: TriageGroup, failure: Exception) -> None:
        retry = self._settings.retry_on_failure
        rest = min(retry.initial_interval * 2 ** min(group.rests, 16), retry.max_interval)
        hint = failure.retry_after if isinstance(failure, TryAgain) else 0
        group.rests_until = time.monotonic() + max(rest, min(hint, MAX_HINT_SECONDS))
        group.rests += 1

    def _single_out_one(self, group: TriageGroup) -> None:
        """Every group may hold some data that fails, while most senders' would be taken."""
        group.authors.remove(author := random.choice([*group.authors]))
        self._keep([*self.groups, TriageGroup({author}, group.doubted_at, group.bad_at)])

    def _note_slow_trial(self, seconds: float) -> None:
        if self._has_had_slow_trial:
            self._usual_seconds = seconds
            self._give_up()
        else:
            self._has_had_slow_trial = True

    def _divide(
        self, parts: Sequence[Part], delay: float, doubted_at: float, has_hung: bool
    ) -> None:
        """Senders that are alike stay together, and the smaller ones are tried first."""
        sizes, kinds = Counter[Author](), dict[Author, tuple[bool, str, str]]()
        for resource, chunk in parts:
            sizes[author := resource.author] += chunk.size
            if author not in kinds:
                kinds[author] = hash(author) not in self._taken, kin_of_chunk(chunk), author[1]
        if len(self._group_of) + len(sizes) > _MOST_DOUBTED:
            return
        ways = _WAYS_AFTER_FAILURE
        if delay:  # all of them together take at most half as long as that answer did
            ways = int(delay / 2 / max(self._usual_seconds, _LEAST_REQUEST_SECONDS))
        ways = max(min(ways, _MOST_WAYS), 2)
        ordered = sorted(sizes, key=kinds.__getitem__)
        step = math.ceil(len(ordered) / ways) or 1
        for group in self.groups:
            group.authors -= sizes.keys()
        new = []
        for start in range(0, len(ordered), step):
            authors = {*ordered[start : start + step]}
            size = sum(map(sizes.__getitem__, authors))
            new.append(group := TriageGroup(authors, doubted_at, self._bad_at, has_hung=has_hung))
            group.last_turn = -1 / (1 + size)
        self._keep([*self.groups, *new])
        self._divided_at = time.monotonic()

    def _give_up(self) -> None:
        """The trouble is with nobody's data in particular."""
        self._failures, self._patience = 0, min(2 * self._patience, _MOST_PATIENCE)
        self._has_had_slow_trial = False
        self._keep(group for group in self.groups if group.was_at_fault)

    def _keep(self, groups: Iterable[TriageGroup]) -> None:
        self.groups = [group for group in groups if group.authors]
        self._group_of = {author: group for group in self.groups for author in group.authors}


def is_outage(failure: Exception) -> bool:
    return isinstance(failure, Unreachable | OSError) and not isinstance(failure, TimeoutError)


def is_put_off(failure: Exception | None) -> bool:
    """It names a time to retry. Under a rate limit, to send less would only waste turns."""
    is_timed = isinstance(failure, TryAgain) and bool(failure.retry_after)
    return is_timed and not isinstance(failure, RateLimited)
