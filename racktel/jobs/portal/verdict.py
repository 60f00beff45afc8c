"""What a job's page says first: how it went, and how much of it was seen."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from racktel.jobs.model import FAILURES, WELL_COVERED, YOUNG_SECONDS, Job, Timeline, Verdict
from racktel.jobs.portal.formats import ago, amount, duration, state_words
from racktel.jobs.reports import doubts
from racktel.jobs.units import counted

_BRIEF = 60.0  # a job this short may fit between two samples
_STALE = 300.0, 1800.0  # the least and the most silence after which samples are overdue
_CUT_SHORT = {"CANCELLED", "PREEMPTED", "REQUEUED", "DEADLINE", "REVOKED"}


class Remark(NamedTuple):
    tone: str
    title: str
    text: str = ""


def is_waiting(job: Job) -> bool:
    return job.start is None and job.end is None


def headline(
    job: Job, timelines: Mapping[str, Timeline], has_newer: bool, now: float
) -> Remark | None:
    """None where its findings say it. `has_newer`: the store has samples that `job` lacks."""
    if job.state in FAILURES and not job.findings:
        return Remark("critical", "The job failed", doubts.without_findings(job)[1])
    if job.findings:
        return None
    if is_waiting(job):
        waited = f"It has waited {duration(max(round(now - job.submit), 0))}." if job.submit else ""
        return Remark("note", "The job has not started", waited)
    if job.last_seen and not has_newer and _is_overdue(job, timelines, now):
        silence = duration(round(now - job.last_seen))
        return Remark("warning", f"No sample for {silence}", "What it does now is not known.")
    title, reason = doubts.without_findings(job)
    if job.verdict is not Verdict.HEALTHY:
        return Remark("note", title, reason)
    if job.state in _CUT_SHORT:
        return Remark("note", f"It ended early: {state_words(job.state)}", f"{title} until then.")
    return Remark("well", title, reason)


def what_was_seen(
    job: Job, timelines: Mapping[str, Timeline], has_newer: bool, now: float
) -> Iterator[Remark]:
    if job.last_seen is None:
        return
    is_covered = True
    if job.coverage:
        best = max(job.coverage.values(), key=lambda one: one.sampled)
        coverage = job.coverage.get("cpu_seconds", best)
        tone = "note" if (is_covered := coverage.sampled >= WELL_COVERED) else "warning"
        share = "about " * coverage.is_rough + amount(100 * coverage.sampled, "%")
        yield Remark(tone, f"Samples cover {share} of the job")
        is_covered &= not coverage.is_rough
    if timeline := next(iter(timelines.values()), None):
        heard = max(len(one.hosts) for one in timelines.values())
        if heard < (job.nodes or 0):
            yield Remark("warning", f"{heard:,} of {job.nodes:,} nodes sent samples")
        gaps = _gaps(timeline)
        # A plot is drawn through pauses that may only be its sender's interval.
        if gaps.tone == "warning" or is_covered:
            yield gaps
    if has_newer and job.end is None:
        yield Remark(
            "note", f"Last sample shown {ago(job.last_seen, now)}; newer ones have arrived"
        )
    elif job.end is None or job.end - job.last_seen > _STALE[0]:
        before_end = job.end and f"{duration(job.end - job.last_seen)} before its end"
        tone = "warning" if before_end or _is_overdue(job, timelines, now) else "note"
        yield Remark(tone, f"Last sample {before_end or ago(job.last_seen, now)}")
    if job.shared:
        yield Remark("warning", f"It shared a node with other jobs: {doubts.SHARING}")


def _gaps(timeline: Timeline) -> Remark:
    """Nodes neither start nor report in step, so the first and the last interval do not count."""
    missed = np.isnan(timeline.values[:, 1:-1]) @ np.diff(timeline.times)[:-1]
    if not (count := int(np.count_nonzero(missed))):
        return Remark("note", "No gaps")
    worst = f"{duration(round(missed.max()))} on {timeline.hosts[missed.argmax()]}"
    where = f"Gaps on {counted(count, 'node')}, the most" if count > 1 else "Gaps of"
    return Remark("warning", f"{where} {worst}")


def _is_overdue(job: Job, timelines: Mapping[str, Timeline], now: float) -> bool:
    steps = [np.median(np.diff(one.times, prepend=one.start)) for one in timelines.values()]
    patience = float(np.clip(2.5 * max(steps, default=0), *_STALE))
    return job.end is None and now - (job.last_seen or now) > patience


def why_no_plots(job: Job, has_newer: bool, last_report: float | None, now: float) -> str:
    """`last_report` is when any of its hosts last reported anything."""
    if job.start is None:
        return "They begin when the job starts." if job.end is None else "The job never started."
    if has_newer:
        return "Samples have arrived, and will be shown shortly."
    elapsed = (job.end or now) - job.start
    is_young = job.end is None and elapsed < YOUNG_SECONDS
    if job.last_seen is not None:
        was_sampled = any(one.sampled for one in job.coverage.values())
        if not job.running and (was_sampled or (job.metrics and not job.coverage)):
            return "Its samples are older than the store keeps them. Its figures remain."
        if is_young:
            return "The job has only just started. A plot needs two samples."
        return "Its nodes said that it ran, but sent too few readings of it for a plot."
    if last_report is None:
        return "None of its nodes is known to report to racktel. Only accounting tells of it."
    if last_report < job.start - _STALE[0]:
        return f"Its nodes last reported {ago(last_report, now)}, before it started."
    if is_young:
        return "The job has only just started, and its first samples have not arrived."
    if elapsed < _BRIEF:
        return f"It ran for only {duration(elapsed)}, and no sample fell in that time."
    return "Its nodes report to racktel, but the store holds no samples of this job."
