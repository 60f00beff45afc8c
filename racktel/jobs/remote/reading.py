"""The questions behind `jobs list`, `show` and `export`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from racktel.errors import ConfigError
from racktel.jobs.advice.model import Guidance
from racktel.jobs.model import Job, JobFilter, Rights, Timeline
from racktel.jobs.remote.question import JobSource, Question
from racktel.jobs.reports.text import condensed, description

if TYPE_CHECKING:
    from racktel.jobs.store import JobStore

JOBS_AT_ONCE = 1000
_Count = Annotated[int, Meta(ge=0, le=2**62)]


@dataclass(frozen=True, kw_only=True)
class WhichJobs(Question[list[int]]):
    """Their keys. Unlike pages, these do not shift while a long list is fetched."""

    name = "keys"
    order: str = "-start"
    limit: _Count | None = None

    def answer(self, store: "JobStore") -> list[int]:
        return [*store.keys(self.filter, order=self.order, limit=self.limit)]


@dataclass(frozen=True, kw_only=True)
class JobsByKey(Question[list[Job]]):
    name = "jobs"
    keys: Annotated[list[_Count], Meta(max_length=JOBS_AT_ONCE)]

    def answer(self, store: "JobStore") -> list[Job]:
        return store.by_key(self.keys, self.filter.rights)


@dataclass(frozen=True, kw_only=True)
class TimelinesOf(Question[dict[str, Timeline]]):
    name = "timelines"
    key: _Count
    signals: Annotated[list[str], Meta(max_length=1000)]

    def answer(self, store: "JobStore") -> dict[str, Timeline]:
        found = store.by_key([self.key], self.filter.rights)
        return store.timelines(found[0], self.signals) if found else {}


@dataclass(frozen=True)
class ShownJob:
    """All that a job's report is made from."""

    job: Job
    timelines: dict[str, Timeline]  # only as fine as text can show them
    run: int = 1
    runs: int = 1
    guidance: Guidance | None = None

    def report(self) -> Iterator[str]:
        return description(self.job, self.timelines, self.guidance)


def shown_job(
    store: "JobStore", job: Job, rights: Rights | None, run: int = 1, runs: int = 1
) -> ShownJob:
    timelines = {name: condensed(one) for name, one in store.timelines(job).items()}
    return ShownJob(job, timelines, run, runs, store.guidance(job, rights))


@dataclass(frozen=True, kw_only=True)
class ShowJob(Question[ShownJob | None]):
    """A run of `filter.id`. The answer is the same whether it is missing or someone else's."""

    name = "show"
    run: Annotated[int, Meta(ge=1)] | None = None  # 1 is the first; by default the last

    def answer(self, store: "JobStore") -> ShownJob | None:
        id = self.filter.id
        runs = store.runs(id, self.filter.cluster, self.filter.rights)[::-1]
        if not runs:
            return None
        chosen = self.run or len(runs)
        if chosen > len(runs):
            raise ConfigError(f"job {id} has no run {chosen}; its last is {len(runs)}")
        return shown_job(store, runs[chosen - 1], self.filter.rights, chosen, len(runs))


def each_job(
    source: JobSource, filter: JobFilter, order: str = "-start", limit: int | None = None
) -> Iterator[Job]:
    """Every matching job, without holding them all in memory."""
    return _by_key(source, source.ask(WhichJobs(filter=filter, order=order, limit=limit)))


def _by_key(source: JobSource, keys: Sequence[int]) -> Iterator[Job]:
    for first in range(0, len(keys), JOBS_AT_ONCE):
        yield from source.ask(JobsByKey(keys=[*keys[first : first + JOBS_AT_ONCE]]))
