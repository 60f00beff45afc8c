"""Works out jobs' summaries as their turns come, and applies retention."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from racktel.errors import describe
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.storage import digest, surveying, writing
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.pacing import Pacing
from racktel.jobs.storage.retention import expire, forget_dropped_samples, note_silence

_SWEEP_SECONDS = 600.0
_SURVEY_SECONDS = 5.0
_REST_FACTOR = 4  # surveys take a fifth of the time at most
# Listing a large cluster's inbox takes a hundredth of the time, within reason.
_LISTING_REST_FACTOR, _LONGEST_LISTING_REST = 100, 5.0
_TOGETHER = 20  # jobs in a transaction
_OPTIONAL_TOGETHER = 5  # fewer, as spare time is counted only afterwards


@dataclass
class UpkeepResult:
    problems: list[str] = field(default_factory=list)
    lost: int = 0
    is_behind: bool = False  # jobs that are past their deadlines were left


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
        self._pacing = Pacing(time.monotonic())
        self._next_sweep = self._next_survey = self._next_listing = 0.0

    def run(self, seconds: float, everything: bool = False) -> UpkeepResult:
        """Work for about that long at most, on the jobs whose deadlines come first."""
        report, began = UpkeepResult(), time.monotonic()
        if everything or began >= self._next_listing:
            self._summarise(began + seconds, everything, report)
        if (now := time.monotonic()) >= self._next_survey and not everything:
            if surveying.survey_due(self._database, self._rules(), seconds, report.problems):
                rest = _REST_FACTOR * (time.monotonic() - now)
                self._next_survey = time.monotonic() + max(rest, _SURVEY_SECONDS)
        if began >= self._next_sweep and not everything:
            self._sweep(time.time())
            self._next_sweep = began + _SWEEP_SECONDS
        return report

    def _summarise(self, until: float, everything: bool, report: UpkeepResult) -> None:
        began, pacing = time.thread_time(), self._pacing
        waiting = digest.backlogs(self._database)
        overdue, optional = pacing.choose(waiting, time.monotonic())
        rest = min(_LISTING_REST_FACTOR * (time.thread_time() - began), _LONGEST_LISTING_REST)
        if everything:
            overdue, optional = [*dict.fromkeys((*overdue, *optional, *waiting))], []
        for place, together in enumerate(writing.chunks(overdue, _TOGETHER)):
            if place and time.monotonic() > until:
                report.is_behind = True
                return
            self._digest([*together], report)
        self._next_listing = time.monotonic() + rest
        for together in writing.chunks(optional, _OPTIONAL_TOGETHER):
            if time.monotonic() > until or not pacing.has_spare_time:
                break
            began = time.thread_time()
            self._digest([*together], report)
            pacing.spend_spare_time(time.thread_time() - began)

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
            self._pacing.failed(raw_ids[0], time.monotonic())
            return
        now = time.monotonic()
        for raw_id, outcome in outcomes.items():
            self._pacing.summarised(raw_id, outcome.runtime, outcome.seconds, now)
            report.lost += outcome.lost

    def _sweep(self, now: float) -> None:
        note_silence(self._database, now)
        forget_dropped_samples(self._database, now)
        if any(self._retentions):
            expire(
                self._database, *(now - seconds if seconds else 0.0 for seconds in self._retentions)
            )
