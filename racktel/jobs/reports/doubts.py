"""How far a figure or a verdict can be trusted, in words for the command and the portal."""

from racktel.jobs.catalog import TOTALS
from racktel.jobs.model import (
    FAILURES,
    UNKNOWN,
    WELL_COVERED,
    YOUNG_SECONDS,
    Basis,
    Coverage,
    Job,
    Verdict,
)
from racktel.jobs.units import duration

SHARING = "node-wide figures leave that time out, and energy is divided by CPUs"
_GAPS_MAY_HIDE = "may hide gaps, as its sender states no interval and keeps to none"
_IO_FIGURES = "max_mds", "avg_blockbw", "avg_ethbw", "daos_read_bytes", "daos_write_bytes"
_IO_UNSEEN = "Too little of its own I/O was seen to judge that."
_IF_THAT_IS_USUAL = "If its nodes sample that seldom, the site can say so under `intervals`."


def _percent(share: float) -> str:
    return "under 1%" if 0 < share < 0.01 else "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def _seen(coverage: Coverage, at_most: float = 1.0) -> str:
    share = _percent(min(coverage.sampled, at_most))
    return "about " * (coverage.is_rough and share[0].isdigit()) + share


def caveat(job: Job, figure: str) -> str:
    """Empty for a figure that was measured throughout."""
    if not (coverage := job.coverage.get(figure)):
        return ""
    if coverage.source is Basis.ACCOUNTING:
        return "from accounting"
    seen = [f"covers {_seen(coverage)} of the job"] * _falls_short(job, figure)
    if coverage.is_rough and not seen:
        return "an estimate, " * (coverage.source is Basis.ESTIMATE) + _GAPS_MAY_HIDE
    if coverage.source is Basis.ESTIMATE:
        return ", ".join(["an estimate", *seen])
    # A moment can hold much of a total, as when a job reads its input at once.
    is_bound = bool(seen) and (figure in TOTALS or coverage.has_hole)
    return ", ".join(seen + ["so it is a lower bound"] * is_bound)


def short_caveat(job: Job, figure: str) -> str:
    """For a table's cell."""
    if _falls_short(job, figure):
        return f" ({_seen(job.coverage[figure])} seen)"
    return " (gaps unknown)" * _is_rough(job, figure)


def _is_rough(job: Job, figure: str) -> bool:
    coverage = job.coverage.get(figure)
    return bool(coverage and coverage.is_rough and coverage.source is not Basis.ACCOUNTING)


def _falls_short(job: Job, figure: str) -> bool:
    if not (coverage := job.coverage.get(figure)):
        return False
    return coverage.is_partial if figure in TOTALS or coverage.has_hole else coverage.is_thin


def without_findings(job: Job) -> tuple[str, str]:
    """The verdict on a job that has none, and its reason."""
    if job.verdict is Verdict.HEALTHY:
        return "Nothing looks wrong", _IO_UNSEEN * _lacks_io(job)
    return "Too little seen to judge", _what_is_missing(job)


def _lacks_io(job: Job) -> bool:
    """A node's counters are a job's only while it is known to be alone there."""
    seen = (job.coverage[name] for name in _IO_FIGURES if name in job.coverage)
    return all(coverage.is_thin for coverage in seen)


def _what_is_missing(job: Job) -> str:
    if job.start is None:
        return "The job has not started." if job.end is None else "The job never started."
    if job.last_seen is None:
        return "No node has sent samples for this job; it is known only from accounting."
    if job.state in FAILURES or job.metrics.keys() - job.coverage.keys():
        return (
            "An earlier release analysed it. `racktel jobs reanalyse` applies today's rules, "
            "unless its timelines have expired."
        )
    if job.end is None and (job.runtime or 0) < YOUNG_SECONDS:
        return f"Only its first {duration(job.runtime or 0)} were seen, which may be start-up."
    for figure, what in ("cpu_seconds", "CPU"), ("gpu_efficiency", "GPU"):
        sampled = job.coverage[figure].sampled if figure in job.coverage else 0.0
        is_sparse = figure in job.coverage and job.coverage[figure].source is not Basis.ACCOUNTING
        if not sampled and is_sparse:
            return f"The samples of its {what} use are too far apart. {_IF_THAT_IS_USUAL}"
        if not sampled and (what == "CPU" or job.gpus):
            return f"No samples cover its own {what} use."
        if 0 < sampled < WELL_COVERED:
            share = _seen(job.coverage[figure], WELL_COVERED - 0.01)  # not rounded up to enough
            return f"Samples of its {what} use cover {share} of its nodes' time."
    if "cpu_efficiency" not in job.metrics and job.state != UNKNOWN:
        return "It is not known how many CPUs it was given."
    return "Its nodes stopped reporting, and its end is not known." * (job.state == UNKNOWN)
