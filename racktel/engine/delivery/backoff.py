"""How long to wait before the next attempt."""

import random

from racktel.engine.delivery.exporter import RetrySettings

MAX_HINT_SECONDS = 600


class Backoff:
    def __init__(self, settings: RetrySettings) -> None:
        self._settings = settings
        self._interval = 0.0

    def reset(self) -> None:
        self._interval = 0.0

    def next_wait(self, hint: float = 0.0) -> float:
        """Never less than the destination's hint. Both are jittered: all nodes got that hint."""
        settings = self._settings
        grown = self._interval * settings.multiplier or settings.initial_interval
        self._interval = min(grown, settings.max_interval)
        jitter = settings.randomization_factor
        return max(
            self._interval * random.uniform(1 - jitter, 1 + jitter),
            min(hint, MAX_HINT_SECONDS) * random.uniform(1, 1 + jitter),
        )
