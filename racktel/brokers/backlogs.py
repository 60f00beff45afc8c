"""Tells a backlog from a flood of old data by its size: a backlog ends. No I/O."""

import statistics
import time
from collections import deque
from collections.abc import Iterable, Sequence

from racktel.caching import BoundedCache
from racktel.model.signal import Signal

from .crowding import Party
from .provenance import Provenance
from .unsettled import Portion

NEARLY_FULL = 15 / 16
_WATCH_SECONDS, _MOST_SAMPLES, _REMEMBERED_WATCHES = 2, 1000, 60
_MOST_HOSTS = 20_000
_FORGOTTEN_SECONDS = 600

_Account = tuple[Party | Signal, Provenance, bool]


class Backlogs:
    """What has come of each provenance, since it came to hold much of the siding."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._brought: BoundedCache[_Account, float]
        self._brought = BoundedCache(_MOST_HOSTS, idle_seconds=_FORGOTTEN_SECONDS)
        # After an outage of the receiver all are late, and the broker may hold any amount.
        self._is_line_catching_up = True
        self._lags: list[float] = []  # of the neighbours' data
        self._earlier_lags = deque[float](maxlen=_REMEMBERED_WATCHES)
        self._watched_since, self._last_fill = time.monotonic(), 0.0

    def note_neighbours(self, portions: Iterable[Portion], fill: float) -> None:
        """`fill` is the share of the siding that is in use."""
        for portion in portions:
            if (portion.is_live or portion.time) and len(self._lags) < _MOST_SAMPLES:
                self._lags.append(0 if portion.is_live else time.time() - (portion.time or 0))
        if self._lags and time.monotonic() >= self._watched_since + _WATCH_SECONDS:
            lag, earlier = statistics.median(self._lags), self._earlier_lags
            if lag:
                self._is_line_catching_up = lag < statistics.median(earlier or [lag + 1])
            else:  # the last seconds of a backlog look current too, but find the siding full
                self._is_line_catching_up = not self._last_fill < fill < NEARLY_FULL
            self._last_fill = fill
            earlier.append(lag)
            self._lags, self._watched_since = [], time.monotonic()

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
        """Whether each of their provenances has brought more than a backlog can be."""
        return all((self._brought.get(_key(party, one)) or 0) > self._max_bytes for one in portions)


def _key(party: Party, portion: Portion) -> _Account:
    """A host's current data is not to blame for its old, nor one of its parties for another.

    Whoever names unknown hosts has one account, since new names would make new parties.
    """
    signal, _ = portion.author
    return party if portion.provenance.host else signal, portion.provenance, portion.is_live
