"""Decides whose summary is worked out next. No I/O; all times are on one monotonic clock.

Each waiting job has a time from which a summary is worth having, and a deadline. Between the two
it gets one only from a small share of a core, so a large cluster does little but meet deadlines.
"""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from racktel.caching import BoundedCache

LONGEST_WAIT = 300.0
# At a job's begin or end. By then all its nodes have reported, so one summary does for them all.
SHORT_WAIT = 12.0
SPARE_SHARE, SPARE_BURST_SECONDS = 0.02, 2.0
_REST_FACTOR = 4  # no job takes more than a fifth of the time
_AFTER_FAILURE = 30.0


class Backlog(NamedTuple):
    """What an id has in the inbox."""

    oldest_key: int
    is_urgent: bool


class Choice(NamedTuple):
    """Raw ids, in the order of their turns."""

    overdue: list[str]
    optional: list[str]


@dataclass(slots=True)
class _Turn:
    not_before: float = -math.inf
    routine_from: float = -math.inf
    deadline: float = math.inf
    oldest_key: int | None = None  # when the deadline was set
    first_deadline: float = math.inf  # it holds if the first summary came sooner


class Pacing:
    def __init__(self, now: float) -> None:
        self._turns: BoundedCache[str, _Turn] = BoundedCache(200_000)
        self._spare, self._spare_at = SPARE_BURST_SECONDS, now

    def choose(self, waiting: Mapping[str, Backlog], now: float) -> Choice:
        earned = (now - self._spare_at) * SPARE_SHARE
        self._spare, self._spare_at = min(self._spare + earned, SPARE_BURST_SECONDS), now
        overdue: list[tuple[float, str]] = []
        optional: list[tuple[float, str]] = []
        for raw_id, (oldest_key, is_urgent) in waiting.items():
            turn = self._turns.get(raw_id)
            if turn is None:
                turn = self._turns.put(raw_id, _Turn(deadline=now + SHORT_WAIT))
                turn.first_deadline = turn.deadline
            elif turn.oldest_key is None or turn.oldest_key < oldest_key:  # as after a replica's
                # At random, or replicas, and jobs that began together, would stay in step.
                turn.deadline = now + LONGEST_WAIT * random.uniform(0.9, 1)
                if turn.oldest_key is None:
                    turn.deadline = min(turn.deadline, turn.first_deadline)
            turn.oldest_key = oldest_key
            if is_urgent:
                turn.deadline = min(turn.deadline, now + SHORT_WAIT)
            is_wanted = is_urgent or now >= min(turn.routine_from, turn.deadline)
            if is_wanted and now >= turn.not_before:
                # Slurm's mail waits only a minute for an ended job, so that has a head start.
                rank = turn.deadline - LONGEST_WAIT * is_urgent
                (overdue if turn.deadline <= now else optional).append((rank, raw_id))
        return Choice(*([raw_id for _, raw_id in sorted(own)] for own in (overdue, optional)))

    @property
    def has_spare_time(self) -> bool:
        return self._spare > 0

    def spend_spare_time(self, cpu_seconds: float) -> None:
        self._spare -= cpu_seconds

    def summarised(self, raw_id: str, runtime: float, seconds: float, now: float) -> None:
        # A fiftieth of the run is about one step of its timelines.
        turn = _Turn(now + _REST_FACTOR * seconds, now + runtime / 50)
        if (last := self._turns.get(raw_id)) and now < last.first_deadline:
            turn.first_deadline = last.first_deadline
        self._turns.put(raw_id, turn)

    def failed(self, raw_id: str, now: float) -> None:
        self._turns.put(raw_id, _Turn(now + _AFTER_FAILURE))
