"""What the answers have taught about one line of a queue: the ordinary, a costly or a side one."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence

from racktel.component.known_names import FirstHeard
from racktel.engine.delivery.backoff import Backoff
from racktel.engine.delivery.exporter import PushSettings
from racktel.engine.delivery.flights import Flights
from racktel.engine.delivery.line_choice import COSTLY_LINES
from racktel.engine.delivery.queue import Entry
from racktel.engine.delivery.shares import Author
from racktel.engine.delivery.suspects import Suspects
from racktel.engine.delivery.triage import Triage, is_outage, is_put_off
from racktel.model.batch import Part

# A request that ran out of time would do so again, and meanwhile ever more would be merged into it.
_SHRINKING, _LEAST_MERGED_BYTES = 4, 2**15
# A destination may be slow whatever the size, and in tiny requests a backlog would never drain.
_SLOW_GROWTH, _NEARLY_LATE = 1.125, 0.75
_TURN_SECONDS, _FIRST_TURN_BYTES, _COMPANY_SECONDS = 1, 2**18, 120
_START_SECONDS = 15
# Failures in a row before the waits grow, in a line whose view may be filled by senders at fault.
_MOST_HURRIED = 32
_HANGING_SECONDS, _HANG_WEIGHT = 10, 2  # a request that is out so long counts as two bad answers


class SendingLine:
    def __init__(self, settings: PushSettings, number: int = 0) -> None:
        self._settings = settings
        self.backoff = Backoff(settings.retry_on_failure)
        self.timely_bytes = math.inf  # the most to merge; finite only after trouble
        self.last_turn = 0.0
        self.bad_answers = 0  # of a side line, since `troubled` was last empty
        self.troubled: set[Author] = set()  # who was in the last of them, and has had no good one
        self._taken = FirstHeard()
        self.suspects = Suspects(settings.retry_on_failure, self._taken)
        self.triage = Triage(settings, self._taken, minds_delay=number not in COSTLY_LINES)
        self._failures = 0  # in a row
        self._put_off_at = math.inf  # unless that was the last answer

    @property
    def leaves_any_out(self) -> bool:
        return bool(self.suspects or self.triage.groups)

    @property
    def look_ahead_bytes(self) -> float:
        """Those who are to pass a suspect stand behind it, however small a request has to be."""
        return math.inf if self.leaves_any_out else self.timely_bytes

    def note_answer(
        self, sent: list[Entry], parts: Sequence[Part], failure: Exception | None, seconds: float
    ) -> None:
        """`parts` are what the entries had left to send before."""
        began = time.monotonic() - seconds
        self._resize(sent, failure, seconds)
        self._put_off_at = time.monotonic() if is_put_off(failure) else math.inf
        self.triage.note_answer(parts, failure, seconds)
        self._failures = self._failures + 1 if failure else 0
        is_searching = self.triage.hides_data and failure and not is_outage(failure)
        if is_searching and self._failures <= _MOST_HURRIED:
            self.backoff.reset()
        if is_put_off(failure):
            self.suspects.note_put_off(sent, began, self.triage.hides_data)
        elif not failure:
            self.suspects.note_taken()
            for resource, _ in parts:
                if (name := hash(resource.author)) not in self._taken:
                    self._taken.note(name, 0)

    def _resize(self, sent: list[Entry], failure: Exception | None, seconds: float) -> None:
        settings = self._settings
        was_slow = seconds > settings.timeout / _SHRINKING
        # A rate limit takes the retry. A tier that is short of memory takes only small requests.
        is_put_off_again = is_put_off(failure) and time.monotonic() - seconds > self._put_off_at
        if isinstance(failure, TimeoutError) or (failure and was_slow) or is_put_off_again:
            tried = min(sum(entry.batch.size for entry in sent), self.timely_bytes)
            self.timely_bytes = max(tried / _SHRINKING, _LEAST_MERGED_BYTES)
        elif not failure and seconds <= settings.timeout * _NEARLY_LATE:
            more = self.timely_bytes * (_SLOW_GROWTH if was_slow else 2)
            self.timely_bytes = more if more < settings.max_request_bytes else math.inf

    def merge_little(self) -> None:
        self.timely_bytes = _LEAST_MERGED_BYTES


class SendingLines(dict[int, SendingLine]):
    """By number, each from its first use."""

    def __init__(self, settings: PushSettings) -> None:
        self._settings = settings
        # When the destination last failed for all. What began before says nothing of its sender.
        self.outage_until = -math.inf

    def __missing__(self, number: int) -> SendingLine:
        return self.setdefault(number, SendingLine(self._settings, number))

    def note_side_answer(
        self, number: int, parts: Sequence[Part], failure: Exception | None, seconds: float
    ) -> None:
        """It is slow by the measure of the ordinary line."""
        side, authors = self[number], {resource.author for resource, _ in parts}
        if failure or seconds > self[0].triage.slow_seconds:
            weight = _HANG_WEIGHT if seconds > _HANGING_SECONDS else 1
            is_its_own = time.monotonic() - seconds > self.outage_until
            side.bad_answers = side.bad_answers + weight if is_its_own else side.bad_answers or 1
            side.troubled = authors
            return
        side.troubled -= authors
        if not side.troubled:
            side.bad_answers = 0
        for line in self.values():
            line.triage.acquit(parts)

    def surely_troubled(self, flights: Flights) -> set[int]:
        """The side lines whose senders the status may name."""
        hanging = flights.lines_out_for(_HANGING_SECONDS, self.outage_until)
        needed = self[0].triage.more_to_name
        counts = ((n, line.bad_answers + _HANG_WEIGHT * (n in hanging)) for n, line in self.items())
        return {number for number, count in counts if count >= needed}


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
