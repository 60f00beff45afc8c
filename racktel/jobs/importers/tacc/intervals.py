"""How often each host's TACC Stats samples. It does not say, and a short job cannot show it."""

import math
import statistics
from dataclasses import dataclass

from racktel.caching import BoundedCache
from racktel.jobs.importers.tacc.raw import RawRecord
from racktel.jobs.intervals import ALIKE, TACC_STATS, is_proven
from racktel.jobs.tracks import Channel, Samples

INTERVAL = Channel("job_interval")

_MOST_HOSTS = 100_000
_IDLE_SECONDS = 7200  # a daemon with no job samples once an hour
_LEAST_SECONDS = 5
_RECENT_PAUSES = 7


@dataclass(slots=True)
class _Pace:
    interval: float | None = None
    last_time: float = math.nan
    last_pause: float = math.nan
    repeats: int = 0  # of that pause, in a row
    recent: tuple[float, ...] = ()  # pauses


class HostIntervals:
    def __init__(self) -> None:
        self._paces: BoundedCache[int, _Pace]
        self._paces = BoundedCache(_MOST_HOSTS, idle_seconds=_IDLE_SECONDS)

    def add(self, record: RawRecord, found: list[Samples]) -> list[Samples]:
        """The record's samples get the interval, once that is known."""
        host = hash(record.host)  # the name may be of any length
        pace = self._paces.get(host) or self._paces.put(host, _Pace())
        is_timed = any(record.jobs) and not (record.begins or record.ends)
        pause = record.time - pace.last_time if is_timed else math.nan
        pace.repeats = pace.repeats + 1 if _are_alike(pause, pace.last_pause) else 1
        pace.last_time, pace.last_pause = record.time if is_timed else math.nan, pause
        known = pace.interval or TACC_STATS.customary
        if pause >= _LEAST_SECONDS:
            pace.recent = *pace.recent[1 - _RECENT_PAUSES :], pause
            # With much jitter, two pauses can be short and equal by chance.
            is_usual = pause * (1 + ALIKE) >= statistics.median(pace.recent)
            if pace.repeats > 1 and is_usual and is_proven(pause, pace.repeats, TACC_STATS, known):
                pace.interval = pause
        for samples in found:
            if samples.raw_id and pace.interval:
                samples.add(INTERVAL, record.time, pace.interval)
        return found


def _are_alike(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=ALIKE)
