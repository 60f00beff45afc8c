"""Which jobs are on a host: the names that the `jobs` source and `job_labels` share."""

from typing import Protocol, runtime_checkable

SCOPE = "racktel.jobs"
INFO, START_TIME, END_TIME = "job.info", "job.start_time", "job.end_time"
SHARED = "job.shared"


@runtime_checkable
class KnowsLocalJobs(Protocol):
    local_jobs: frozenset[str]
