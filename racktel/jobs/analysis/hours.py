"""A run's core and GPU hours. What was given is used, wasted or unmeasured, and only one."""

from racktel.jobs.model import Basis, Job

COLUMNS = tuple(
    f"{part}{unit}_hours" for unit in ("core", "gpu") for part in ("", "wasted_", "unmeasured_")
)


def hours_of(job: Job) -> dict[str, float | None]:
    """By column. All are None for what the job was not given, and waste where use is unknown."""
    found = *_divided(job, job.cpus, "cpu_efficiency"), *_divided(job, job.gpus, "gpu_efficiency")
    return dict(zip(COLUMNS, found, strict=True), lost_core_hours=_lost(job, found[0]))


def _lost(job: Job, given: float | None) -> float | None:
    """To faults of hardware. They overlap the used, wasted and unmeasured hours."""
    return given and min(sum(finding.lost_core_hours for finding in job.findings), given)


def _divided(job: Job, count: int | None, figure: str) -> tuple[float | None, ...]:
    if not count or job.runtime is None:
        return None, None, None
    given, coverage = count * job.runtime / 3600, job.coverage.get(figure)
    if coverage is None:
        return given, None, given
    measured = given if coverage.source is Basis.ACCOUNTING else given * coverage.sampled
    unused = min(max(1 - job.metrics[figure] / 100, 0.0), 1.0)
    return given, measured * unused, given - measured
