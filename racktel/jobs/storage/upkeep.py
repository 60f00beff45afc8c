"""Decides when each job's summary is worked out again, and applies retention."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from racktel.caching import BoundedCache
from racktel.errors import describe
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.storage import digest, surveying, writing
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.retention import expire, forget_dropped_samples, note_silence

_LONGEST_WAIT = 300.0
_SWEEP_SECONDS = 600.0
_SURVEY_SECONDS = 5.0
_REST_FACTOR = 4  # no job takes more than a fifth of the time
_AFTER_FAILURE = 30.0
_TOGETHER = 20  # jobs in a transaction


class _Due(NamedTuple):
    """On the monotonic clock."""

    urgent: float = 0.0
    routine: float = 0.0


@dataclass
class UpkeepResult:
    problems: list[str] = field(default_factory=list)
    lost: int = 0


class Upkeep:
    def __init__(
        self,
        database: Database,
        rules: Callable[[], Rules],
        retention: float,
        timeline_retention: float,
    ) -> None:
        self._database, self._rules = database, rules
        self._retentions = retention, timeline_retention
        self._due: BoundedCache[str, _Due] = BoundedCache(200_000)
        self._next_sweep = self._next_survey = 0.0

    def run(self, seconds: float, everything: bool = False) -> UpkeepResult:
        """Work for about that long at most, on the jobs that have waited longest."""
        report, began = UpkeepResult(), time.monotonic()
        due = {}
        for raw_id, urgent in digest.waiting(self._database).items():
            times = self._due.get(raw_id) or _Due()
            due[raw_id] = times.urgent if urgent else times.routine
        ready = sorted((i for i in due if everything or due[i] <= began), key=due.__getitem__)
        for together in writing.chunks(ready, _TOGETHER):
            if time.monotonic() - began > seconds:
                break
            self._digest([*together], report)
        if (now := time.monotonic()) >= self._next_survey and not everything:
            if surveying.survey_due(self._database, self._rules(), seconds, report.problems):
                rest = _REST_FACTOR * (time.monotonic() - now)
                self._next_survey = time.monotonic() + max(rest, _SURVEY_SECONDS)
        if began >= self._next_sweep and not everything:
            self._sweep(time.time())
            self._next_sweep = began + _SWEEP_SECONDS
        return report

    def _digest(self, raw_ids: list[str], report: UpkeepResult) -> None:
        try:
            outcomes = digest.digest(self._database, raw_ids, self._rules(), time.time())
        except Exception as error:
            if len(raw_ids) > 1:  # one bad job must not hold up the others
                digest.waiting(self._database)  # raises if it is the database that failed
                for raw_id in raw_ids:
                    self._digest([raw_id], report)
                return
            report.problems.append(f"cannot summarise job {raw_ids[0]}: {describe(error)}")
            retry = time.monotonic() + _AFTER_FAILURE
            self._due.put(raw_ids[0], _Due(retry, retry))
            return
        now = time.monotonic()
        for raw_id, outcome in outcomes.items():
            rest = _REST_FACTOR * outcome.seconds
            # A fiftieth of the run is about one step of its timelines.
            wait = max(rest, min(outcome.runtime / 50, _LONGEST_WAIT))
            self._due.put(raw_id, _Due(now + rest, now + wait))
            report.lost += outcome.lost

    def _sweep(self, now: float) -> None:
        note_silence(self._database, now)
        forget_dropped_samples(self._database, now)
        if any(self._retentions):
            expire(
                self._database, *(now - seconds if seconds else 0.0 for seconds in self._retentions)
            )
