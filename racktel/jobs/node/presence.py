"""Which jobs are on a host: the names that the `jobs` source and `job_labels` share."""

from typing import NamedTuple, Protocol, runtime_checkable

SCOPE = "racktel.jobs"
INFO, START_TIME, END_TIME = "job.info", "job.start_time", "job.end_time"
NODE_SHARE = "job.node.share"  # 0 while the job is suspended, or has no processes here


class LocalRun(NamedTuple):
    id: str
    user: str  # empty unless a hook or the kernel named it
    start: float
    end: float | None


@runtime_checkable
class KnowsLocalJobs(Protocol):
    local_jobs: frozenset[str]


@runtime_checkable
class KnowsLocalRuns(Protocol):
    def job_runs(self) -> list[LocalRun]: ...
