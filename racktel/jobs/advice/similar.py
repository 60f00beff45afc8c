"""Which of a user's runs are the same work as a job."""

import re

from racktel.jobs.model import Job

# What tells one run of a series from the next: case_017, 2026-03-01, T300.5.
_NUMBERS = re.compile(r"[-_. ]*[0-9][-_. 0-9]*")


def stem(name: str) -> str:
    return _NUMBERS.sub("", name).lower()


def is_same_work(job: Job, name: str, application: str) -> bool:
    """For a run of the same user on as many nodes."""
    differs = job.application and application and stem(job.application) != stem(application)
    return not differs and stem(job.name) == stem(name)
