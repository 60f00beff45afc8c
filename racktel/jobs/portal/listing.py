"""The list of jobs, with its histograms and its pages, wherever it is shown."""

import time
from dataclasses import dataclass, replace
from typing import Any

from racktel.jobs.analysis.hours import hours_of
from racktel.jobs.model import Histogram, Job, Rights
from racktel.jobs.portal.address import Pager
from racktel.jobs.portal.histograms import Bars, bars
from racktel.jobs.portal.search import PAGE_SIZE, SearchForm
from racktel.jobs.store import JobStore

# By figure, its column's title. Any other that is sorted or filtered by is added.
_COLUMNS = {
    "runtime": "Run time",
    "nodes": "Nodes",
    "node_hours": "Node hours",
    "cpu_efficiency": "CPU used",
    "wasted_core_hours": "Wasted core hours",
}


@dataclass(frozen=True)
class Listing:
    search: SearchForm
    jobs: list[Job]
    total: int
    histograms: list[Histogram]

    @property
    def data(self) -> dict[str, Any]:
        found = {"jobs": self.jobs, "total": self.total, "more": False, "page": self.search.page}
        return found | {"histograms": self.histograms}

    @property
    def pager(self) -> Pager:
        return Pager(self.search.page, self.total)

    @property
    def columns(self) -> dict[str, str]:
        """A title is empty where the figure's own label will do."""
        asked = *self.search.filter.ranges, self.search.order.removeprefix("-")
        return {name: _COLUMNS.get(name, "") for name in (*_COLUMNS, *asked) if name != "start"}

    @property
    def bars(self) -> list[Bars]:
        ranges = self.search.filter.ranges
        return [
            bars(one, ranges.get(one.signal.name, (None, None)), self.total)
            for one in self.histograms
        ]

    @staticmethod
    def figures(job: Job) -> dict[str, float | None]:
        own = {name: getattr(job, name) for name in ("runtime", "nodes", "wait", "node_hours")}
        return {**own, **hours_of(job), **job.metrics}


def listing(store: JobStore, rights: Rights | None, search: SearchForm) -> Listing:
    wanted, offset = replace(search.filter, rights=rights), (search.page - 1) * PAGE_SIZE
    page, histograms = store.survey(wanted, PAGE_SIZE, offset, search.order)
    now = time.time()
    return Listing(search, [_as_of(now, job) for job in page.jobs], page.total, histograms)


def _as_of(now: float, job: Job) -> Job:
    """A running job that only accounting knows has no run time in the store."""
    if job.runtime is not None or not job.running or job.start is None:
        return job
    runtime = max(now - job.start, 0)
    return replace(job, runtime=runtime, node_hours=job.nodes and job.nodes * runtime / 3600)
