"""How the scheduler says that a job ended."""

from collections.abc import Iterator

from racktel.config.settings import Settings
from racktel.jobs.analysis.findings.evidence import (
    Evidence,
)
from racktel.jobs.analysis.findings.rule import FindingRule
from racktel.jobs.model import Finding, Severity
from racktel.jobs.units import duration, size


class Ending(FindingRule[Settings]):
    """It ran out of memory or time."""

    rank = 10
    needs_samples = False

    def findings(self, run: Evidence) -> Iterator[Finding]:
        job = run.job
        if job.state == "OUT_OF_MEMORY":
            limit = f" of {size(job.memory)}" if job.memory else ""
            yield Finding(
                "out_of_memory",
                Severity.CRITICAL,
                "The job ran out of memory",
                f"The scheduler ended it for passing its memory limit{limit}.",
                "Ask for more memory, or spread the work over more nodes.",
                "memory",
            )
        elif job.state == "TIMEOUT":
            limit = f" of {duration(job.time_limit)}" if job.time_limit else ""
            yield Finding(
                "timeout",
                Severity.WARNING,
                "The job ran out of time",
                f"The scheduler ended it at its time limit{limit}.",
                "Ask for more time, or write checkpoints so that the next job can carry on.",
            )
