"""Memory and time that a job asked for and did not need."""

from collections.abc import Iterator

from racktel.config.settings import ByteSize, Duration, Settings, setting
from racktel.jobs.analysis.demand import GIB, has_finished, is_whole_node
from racktel.jobs.analysis.findings.evidence import Evidence
from racktel.jobs.analysis.findings.rule import FindingRule
from racktel.jobs.model import Finding, Severity
from racktel.jobs.units import duration, size


class MemoryOverrequestSettings(Settings):
    share: float = setting("It needed less than this share of its memory.", default=0.25)
    least_unused: ByteSize = setting(
        "And left this much unused on each node.", default=ByteSize(8 * GIB)
    )
    shortest: Duration = setting("A shorter run is not judged.", default=Duration(300))
    whole_node_cpus: int = setting(
        "Where a node's size is not known, a job with this many CPUs on it may have had all of it.",
        default=24,
    )


class MemoryOverrequest(FindingRule[MemoryOverrequestSettings]):
    """It kept memory from other jobs."""

    rank = 130
    needs_samples = False
    superseded_by = frozenset({"memory_limit", "memory_growth", "stall"})

    def findings(self, run: Evidence) -> Iterator[Finding]:
        job, demand, limits = run.job, run.job.demand, self.settings
        if not (demand and demand.memory and job.memory and has_finished(job)):
            return
        given = job.memory / (job.nodes or 1)
        if (
            demand.memory < limits.share * given
            and given - demand.memory >= limits.least_unused
            and (job.runtime or 0) >= limits.shortest
            and is_whole_node(job, limits.whole_node_cpus) is False
            # Accounting can miss a peak. Where nodes can tell, a run that they saw will show it.
            and (demand.is_memory_sampled or not (run.sampled or run.circumstances.is_watched))
        ):
            each = " on each node" * ((job.nodes or 1) > 1)
            of_given = f"{size(demand.memory)} of {size(given)}{each}"
            if demand.is_memory_sampled:
                title = "Most of the memory went unused"
                seen, ask = f"It needed at most {of_given}.", "Ask"
            else:
                title = "Most of the memory may have gone unused"
                seen = f"Accounting saw at most {of_given}, and can miss a brief peak."
                ask = "If it has no such peak, ask"
            yield Finding(
                "memory_overrequest",
                Severity.NOTE,
                title,
                seen,
                f"{ask} for less memory: the job will start sooner, and leave room for others.",
                "memory",
            )


class TimeOverrequestSettings(Settings):
    share: float = setting("It ran for less than this share of its limit.", default=0.25)
    least_unused: Duration = setting("And left this much of it unused.", default=Duration(7200))
    shortest: Duration = setting("A shorter run is not judged.", default=Duration(300))


class TimeOverrequest(FindingRule[TimeOverrequestSettings]):
    """Its time limit kept the scheduler from fitting it into a gap."""

    rank = 140
    needs_samples = False

    def findings(self, run: Evidence) -> Iterator[Finding]:
        job, limits = run.job, self.settings
        if (
            job.state == "COMPLETED"
            and job.time_limit
            and job.runtime is not None
            and limits.shortest <= job.runtime < limits.share * job.time_limit
            and job.time_limit - job.runtime >= limits.least_unused
        ):
            yield Finding(
                "time_overrequest",
                Severity.NOTE,
                "Most of the time limit went unused",
                f"It finished in {duration(job.runtime)} of {duration(job.time_limit)}.",
                "Ask for less time: the scheduler can then fit the job into gaps, and start it "
                "sooner.",
            )
