"""A run's figures, timelines and findings, as a pure function of what is known about it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from racktel.jobs.analysis.accounting import job_of
from racktel.jobs.analysis.curves import HostCurves
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.analysis.runs import Run
from racktel.jobs.analysis.usage import Usage
from racktel.jobs.identity import nodelist_of
from racktel.jobs.model import ENDED, RUNNING, UNKNOWN, Job, Timeline
from racktel.jobs.records import Record
from racktel.jobs.tracks import Track

# Stored with each job. Raise it whenever the same input would give another result.
VERSION = 1
SILENT_SECONDS = 2 * 3600  # then a job with no end and no accounting is no longer called running


class Analysis(NamedTuple):
    job: Job
    timelines: dict[str, Timeline]


def analyse_run(
    record: Record, run: Run, track_of: Callable[[str], Track], rules: Rules, now: float
) -> Analysis:
    """`track_of` is asked for one host at a time, since a large job's tracks would fill memory."""
    end = run.end
    usage = Usage(run.start, run.last if end is None else end)
    longest_first = sorted(
        run.stays.items(),
        key=lambda item: (item[1].start - (item[1].end or item[1].last), item[0]),
    )
    with np.errstate(all="ignore"):
        for host, stay in longest_first:
            usage.add(host, HostCurves(track_of(host), stay))
        timelines = usage.timelines()
        job = job_of(record, _seen(record.raw_id, run, usage, now))
        return Analysis(replace(job, findings=rules.findings(job, usage, timelines)), timelines)


def analyse_record(record: Record, rules: Rules) -> Job:
    """For a run with no samples."""
    job = job_of(record)
    found = rules.findings(job)
    return replace(job, findings=found) if found else job


def _seen(raw_id: str, run: Run, usage: Usage, now: float) -> Job:
    facts, end = usage.facts, run.end
    silent = run.last < now - SILENT_SECONDS
    uid = facts.get("uid", "")
    return Job(
        0,
        raw_id,
        cluster=run.cluster,
        name=facts.get("name", ""),
        user=facts.get("user", ""),
        uid=int(uid) if uid.isascii() and uid.isdigit() and len(uid) < 18 else None,
        account=facts.get("account", ""),
        queue=facts.get("queue", ""),
        state=ENDED if end is not None else UNKNOWN if silent else RUNNING,
        start=run.start,
        end=end,
        last_seen=run.last,
        nodes=len(run.stays),
        cpus=_whole(sum(usage.cpus.values())),
        gpus=len(usage.gpus) or None,
        memory=_whole(sum(usage.memory_limits.values())),
        nodelist=nodelist_of(run.stays),
        shared=facts.get("shared") == "true",
        simulated=facts.get("simulated") == "true",
        metrics=usage.metrics(),
        daos_io=usage.daos_io(),
    )


def _whole(value: float) -> int | None:
    return round(value) if 0 < value < 2**62 else None
