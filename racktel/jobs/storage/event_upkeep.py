"""What the passing of time does to events."""

import time
from collections.abc import Mapping

from racktel.jobs.storage import events
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.silence import SilenceWatch

_LOOK_SECONDS = 30.0
_SWEEP_SECONDS = 600.0


class EventUpkeep:
    def __init__(self, database: Database, silent_after: float, retention: float) -> None:
        self._database, self._retention = database, retention
        self._silence = SilenceWatch(database, silent_after) if silent_after else None
        self._pause = min(_LOOK_SECONDS, silent_after / 5 or _LOOK_SECONDS)
        self._next_look = self._next_sweep = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_look

    def run(self, heard: Mapping[tuple[str, str], float]) -> None:
        began, now = time.monotonic(), time.time()
        self._next_look = began + self._pause
        if self._silence:
            self._silence.look(heard, now)
        if began >= self._next_sweep:
            self._next_sweep = began + _SWEEP_SECONDS
            events.end_unconfirmed(self._database, now)
            if self._retention:
                events.expire(self._database, now - self._retention)
