"""The question behind `jobs report`."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from racktel.errors import ConfigError
from racktel.jobs.periods import zone_named
from racktel.jobs.remote.question import Question
from racktel.jobs.totals import PERIODS, Report

if TYPE_CHECKING:
    from racktel.jobs.store import JobStore


def _own_offsets() -> tuple[int, int]:
    return time.timezone, time.altzone


@dataclass(frozen=True, kw_only=True)
class TotalsOf(Question[Report]):
    name = "report"
    by: tuple[str, ...]
    order: str = ""
    compare: bool = False
    zone: str = ""  # empty if the asker's has no name; then the answerer's must be like it
    offsets: tuple[int, int] = field(default_factory=_own_offsets)

    def answer(self, store: "JobStore") -> Report:
        needs_zone = self.compare or any(key in PERIODS for key in self.by)
        if needs_zone and not self.zone and self.offsets != _own_offsets():
            raise ConfigError("the cluster tier is in another time zone; name yours in --timezone")
        zone = zone_named(self.zone)
        return store.report(self.filter, self.by, order=self.order, zone=zone, compare=self.compare)
