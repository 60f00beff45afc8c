"""A run's figures, timelines and findings, as a pure function of what is known about it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from racktel.jobs.analysis.accounting import facts_of, given_on_a_host, job_of, with_best_figures
from racktel.jobs.analysis.applications import busiest_first
from racktel.jobs.analysis.attribution import Surroundings, Tenancy
from racktel.jobs.analysis.contention.use import FileSystemUse
from racktel.jobs.analysis.demand import demand_of, sampled_demand
from racktel.jobs.analysis.findings.evidence import UNEVENTFUL, Circumstances, Evidence
from racktel.jobs.analysis.findings.rule import Rules, unadjusted
from racktel.jobs.analysis.host import HostCurves
from racktel.jobs.analysis.peers import Comparison, compare
from racktel.jobs.analysis.runs import Run
from racktel.jobs.analysis.served import ServedCurve, WatchedTargets, add_served
from racktel.jobs.analysis.usage import Usage
from racktel.jobs.catalog import COVERED_BY, MEMORY_PEAKS, TOTALS
from racktel.jobs.identity import nodelist_of
from racktel.jobs.model import (
    ENDED,
    RUNNING,
    UNKNOWN,
    WHOLLY_COVERED,
    Basis,
    Coverage,
    Job,
    Timeline,
)
from racktel.jobs.records import Record
from racktel.jobs.tracks import Track

# Stored with each job. Raise it whenever the same input would give another result.
VERSION = 16
SILENT_SECONDS = 2 * 3600  # then a job with no end and no accounting is no longer called running
_ROUNDING = 2.0  # accounting's times are whole seconds, and hooks run a moment off them
_OF_CPU_EFFICIENCY = "one_core", "low_cpu"


class Analysis(NamedTuple):
    job: Job
    timelines: dict[str, Timeline]
    tenancies: dict[str, list[Tenancy]]  # by host
    comparison: Comparison | None
    uses: list[FileSystemUse]


def analyse_run(
    record: Record,
    run: Run,
    track_of: Callable[[str], Track],
    surroundings_of: Callable[[str], Surroundings],
    rules: Rules,
    now: float,
    served: Sequence[ServedCurve] = (),
    circumstances: Circumstances = UNEVENTFUL,
    watched: WatchedTargets | None = None,
) -> Analysis:
    """`track_of` is asked for one host at a time, since a large job's tracks would fill memory."""
    usage, tenancies = Usage(*run.span), {}
    if not record.nodes and run.nodes > len(run.stays):
        record = msgspec.structs.replace(record, nodes=run.nodes)
    longest_first = sorted(run.stays.items(), key=lambda it: (it[1].start - it[1].finish, it[0]))
    given = given_on_a_host(record, len(run.stays), [stay.cpus for stay in run.stays.values()])
    intervals = rules.site.intervals
    with np.errstate(all="ignore"):
        for host, stay in longest_first:
            found = HostCurves(track_of(host), stay, surroundings_of(host), given, intervals)
            usage.add(host, found)
            tenancies[host] = found.tenancies()
        add_served(usage, served, watched or WatchedTargets(), record.uid)
        timelines = usage.timelines()
        job = facts_of(record, _seen(record.raw_id, run, usage, now))
        is_silent = job.end is None and run.last < now - SILENT_SECONDS
        job = replace(job, coverage=_coverage(job, usage, record, is_silent))
        shares = [presence.share for presence in usage.hosts.values() if presence.share]
        with_cache = max(usage.said["job_memory_with_cache"].values(), default=None)
        share, has_one_count = min(shares, default=None), "cpu_user" not in usage.means
        job = with_best_figures(job, record, share, with_cache, usage.cpu_doubt, has_one_count)
        demand = demand_of(job, record, sampled_demand(job, usage))
        job = replace(job, demand=demand, executables=busiest_first(usage.executables))
        uses = usage.file_system_uses()
        around = circumstances._replace(uses=uses)
        findings = rules.findings(job, usage, timelines, is_silent, record.requested_cpus, around)
        comparison = compare(Evidence(job, usage, timelines, rules.activity))
    job = rules.finished(replace(job, findings=findings))
    return Analysis(job, timelines | usage.each_gpu(), tenancies, comparison, uses)


def analyse_record(record: Record, rules: Rules, around: Circumstances = UNEVENTFUL) -> Job:
    """For a run with no samples."""
    job = job_of(record)
    job.__dict__["demand"] = demand_of(job, record)  # quicker than `replace`
    found = rules.findings(job, requested_cpus=record.requested_cpus, circumstances=around)
    return rules.finished(replace(job, findings=found) if found else job)


def with_share(job: Job, record: Record, share: float) -> Job:
    """For a run with no samples, which by accounting had that part of its nodes."""
    return with_best_figures(replace(job, shared=True), record, share) if share < 1 else job


def analyse_summary(record: Record | None, old: Job, rules: Rules) -> Job:
    """For a run whose samples are not at hand: what was made of them stands."""
    old = unadjusted(old)
    job = job_of(record, old) if record else old
    job = replace(job, executables=old.executables, demand=demand_of(job, record, old.demand))
    # Accounting may overturn the figure on which a finding rested.
    is_overturned = job.metrics.get("cpu_efficiency") != old.metrics.get("cpu_efficiency")
    doubted = _OF_CPU_EFFICIENCY if is_overturned else ()
    return rules.finished(replace(job, findings=rules.renewed(job, doubted)))


def _coverage(job: Job, usage: Usage, record: Record, is_silent: bool) -> dict[str, Coverage]:
    longest = (job.runtime or 0) + (usage.unseen_end if record.end is None else 0)
    if is_silent:  # it may have gone on for as long as it was waited for, or longer
        longest += SILENT_SECONDS
    nodes = max(job.nodes or 0, len(usage.hosts))
    # A host whose last reports are missing, though the run is over.
    is_cut_short = job.end is not None and any(
        one.end is None and (not one.heard or one.heard[-1][1] < job.end - _ROUNDING)
        for one in usage.hosts.values()
    )
    is_by_buckets = any(one.reporting.late_buckets for one in usage.hosts.values())
    coverage = {}
    for name in job.metrics:
        seconds = usage.seconds_sampled(name) / nodes
        missed = longest - seconds
        is_whole = seconds and missed <= _ROUNDING and COVERED_BY[name] not in usage.guessed
        sampled = 1.0 if is_whole else seconds / (seconds + max(missed, 0) or 1)
        source = Basis.ESTIMATE if COVERED_BY[name] in usage.estimated else Basis.SAMPLES
        has_hole = name in TOTALS and (is_cut_short or usage.unbroken[COVERED_BY[name]] < nodes)
        has_hole |= name in MEMORY_PEAKS and usage.may_lack_peak
        sampled = min(round(sampled, 4), 1 - 1e-4 * has_hole)
        is_rough = COVERED_BY[name] in usage.rough or (is_by_buckets and sampled < WHOLLY_COVERED)
        coverage[name] = Coverage(sampled, source, has_hole, is_rough and sampled > 0)
    return coverage


def _seen(raw_id: str, run: Run, usage: Usage, now: float) -> Job:
    facts, has_ended = usage.facts, run.has_ended
    uid = facts.get("uid", "")
    status, signal = (usage.said[f"job_exit_{name}"].values() for name in ("status", "signal"))
    exits = f"{max(status, default=0):.0f}:{max(signal, default=0):.0f}"
    is_complete = len(usage.cpus) == len(run.stays)
    rebooted = [host for host, presence in usage.hosts.items() if "reboot" in presence.endings]
    return Job(
        0,
        raw_id,
        cluster=run.cluster,
        name=facts.get("name", ""),
        user=facts.get("user", ""),
        uid=int(uid) if uid.isascii() and uid.isdigit() and len(uid) < 18 else None,
        account=facts.get("account", ""),
        queue=facts.get("queue", ""),
        state=ENDED if has_ended else UNKNOWN if run.last < now - SILENT_SECONDS else RUNNING,
        exit_code=exits if has_ended and (status or signal) else "",
        start=usage.start,
        end=usage.last if has_ended else None,
        last_seen=max((s.finish if s.overdue else s.last) - s.skew for s in run.stays.values()),
        nodes=len(run.stays),
        cpus=_whole(sum(usage.cpus.values())) if is_complete else None,
        gpus=_whole(sum(usage.said["job_gpus"].values())) or len(usage.gpus) or None,
        memory=_whole(sum(usage.memory_limits.values())),
        nodelist=nodelist_of(run.stays),
        shared=usage.shared,
        simulated=facts.get("simulated") == "true",
        metrics=usage.metrics(),
        daos_io=usage.daos_io(),
        suspended=usage.suspended or None,
        failed_node=nodelist_of(rebooted),
    )


def _whole(value: float) -> int | None:
    return round(value) if 0 < value < 2**62 else None
