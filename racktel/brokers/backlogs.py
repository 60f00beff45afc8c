"""Tells a backlog from a flood of old data by its size: a backlog ends. No I/O."""

import math
import statistics
import time
from collections.abc import Iterable, Sequence

from racktel.caching import BoundedCache

from .crowding import Party
from .data_times import CATCHING_UP
from .unsettled import Portion

_WATCH_SECONDS, _MOST_SAMPLES = 10, 1000
_MOST_HOSTS = 20_000
_FORGOTTEN_SECONDS = 600


class Backlogs:
    """What each party has brought from each host, since it came to hold much of the siding."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._brought: BoundedCache[tuple[Party, int], float]
        self._brought = BoundedCache(_MOST_HOSTS, idle_seconds=_FORGOTTEN_SECONDS)
        # After an outage of the receiver all are late, and the broker may hold any amount.
        self._is_line_catching_up = True
        self._lags: list[float] = []  # of the neighbours' data
        self._watched_since, self._last_lag = time.monotonic(), math.inf

    def note_neighbours(self, portions: Iterable[Portion]) -> None:
        for portion in portions:
            if (portion.is_live or portion.time) and len(self._lags) < _MOST_SAMPLES:
                self._lags.append(0 if portion.is_live else time.time() - (portion.time or 0))
        passed = time.monotonic() - self._watched_since
        if self._lags and passed >= _WATCH_SECONDS:
            lag = statistics.median(self._lags)
            self._is_line_catching_up = self._last_lag - lag > (CATCHING_UP - 1) * passed
            self._lags, self._watched_since, self._last_lag = [], time.monotonic(), lag

    def add(self, party: Party, portions: Sequence[Portion], stored_bytes: int) -> None:
        whole = sum(portion.size + 1 for portion in portions)
        for portion in () if self._is_line_catching_up else portions:
            key, own = _key(party, portion), stored_bytes * (portion.size + 1) / whole
            self._brought.put(key, (self._brought.get(key) or 0) + own)

    def forget(self, party: Party, portions: Iterable[Portion]) -> None:
        for key in (_key(party, portion) for portion in portions):
            if self._brought.get(key):
                self._brought.put(key, 0)

    def is_endless(self, party: Party, portions: Iterable[Portion]) -> bool:
        """Whether each of their hosts has brought more than a backlog can be."""
        return all((self._brought.get(_key(party, one)) or 0) > self._max_bytes for one in portions)


def _key(party: Party, portion: Portion) -> tuple[Party, int]:
    _, (host, _) = portion.author
    return party, hash(host)  # the name may be of any length
