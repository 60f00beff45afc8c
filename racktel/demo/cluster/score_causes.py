"""Holds the causes that a job store names against what was planted at a troubled site."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict

from racktel.demo.cluster.world.breakdowns import Truth
from racktel.demo.cluster.world.model import SimulatedRun
from racktel.demo.cluster.world.troubled import EPISODES, TroubledSite
from racktel.jobs.model import Finding, Job, JobFilter, Rights, Severity
from racktel.jobs.store import JobStore

CAUSE_CHECKS = "causes", "innocent", "private"
Case = tuple[str, str, bool, str]  # check, subject, whether it is right, and a line about it
_BLAME = {"failed", "stall", "straggler", "imbalance", "idle_nodes", "idle_gpus", "timeout"}
_SLOWING_TOLERANCE = 0.25  # of the lost hours of a job that went on
_TIME_SLACK = 420  # two polls, and a clock that may be off by four minutes


def cause_cases(store: JobStore, troubled: TroubledSite) -> Iterator[Case]:
    jobs = {run: job for run in troubled.site.runs if (job := store.job(str(run.id)))}
    for run, job in jobs.items():
        found = {finding.code: finding for finding in job.findings}
        said = [f"{f.code} {f.severity.name} {f.lost_core_hours:.1f}" for f in job.findings]
        role = run.fault.name if run.fault else "healthy"
        detail = f"{run.id} ({role}; {_about(troubled)}): found {said}"
        truth = troubled.truths.get(run, Truth())
        for check, is_right in _hardware(store, run, truth, found):
            yield check, role if run in troubled.truths else "no fault", is_right, detail
        for check, subject, is_right in _storage(troubled, run, found):
            yield check, subject, is_right, detail
    yield from _episode(store, troubled, jobs)


def _about(troubled: TroubledSite) -> str:
    return f"{troubled.episode} on {troubled.site.storage and troubled.site.storage.kind}"


def _hardware(
    store: JobStore, run: SimulatedRun, truth: Truth, found: dict[str, Finding]
) -> Iterator[tuple[str, bool]]:
    fault = found.get("hardware_fault")
    hosts = (truth.host.name,) if truth.host else ()
    lost = store.report(JobFilter(id=str(run.id)), ()).total["lost_core_hours"]
    if truth.lost:
        hours = truth.lost * run.cpus * len(run.tasks) / 3600
        tolerance = _SLOWING_TOLERANCE if run.state == "COMPLETED" else 0.02
        is_found = fault is not None and fault.hosts == hosts and not _BLAME & found.keys()
        yield "causes", is_found and abs(float(lost or 0) - hours) <= tolerance * hours
        yield "innocent", not fault or fault.hosts == hosts
        return
    if hosts:
        yield "causes", bool(fault)
    is_harmless = not fault or (fault.severity is Severity.NOTE and fault.hosts == hosts)
    is_blamed = not truth.keeps or bool(found.keys() & truth.keeps)
    yield "innocent", is_harmless and not lost and is_blamed


def _storage(
    troubled: TroubledSite, run: SimulatedRun, found: dict[str, Finding]
) -> Iterator[tuple[str, str, bool]]:
    if run not in troubled.aggressors:
        yield "innocent", "not the aggressor", "storage_overload" not in found
    if run in troubled.victims:
        is_found = "storage_contention" in found and not found.keys() & {*_BLAME, "low_cpu"}
        yield "causes", "victim", is_found
    elif run not in (*troubled.touched, *troubled.aggressors):
        yield "innocent", "not a victim", "storage_contention" not in found
    if run is troubled.hung:
        yield "innocent", "own hang stays its own", "stall" in found


def _episode(
    store: JobStore, troubled: TroubledSite, jobs: dict[SimulatedRun, Job]
) -> Iterator[Case]:
    site, cause = troubled.site, EPISODES[troubled.episode]
    since, until = min(run.start for run in site.runs), max(run.end for run in site.runs)
    found = store.storage(JobFilter(since=since, until=until), now=until).slowdowns
    named = {load.id for one in found for load in one.aggressors}
    said = [
        f"{s.cause} {s.since - troubled.since:+.0f} {s.until - troubled.until:+.0f}" for s in found
    ]
    detail = f"{site.name} ({_about(troubled)}): found {said}, named {sorted(named)}"
    guilty = {str(run.id) for run in troubled.aggressors}
    yield "innocent", "not named", named <= guilty, detail
    is_told = guilty == {
        job.id for job in jobs.values() if any(f.code == "storage_overload" for f in job.findings)
    }
    is_timed = all(abs(one.since - troubled.since) < _TIME_SLACK for one in found)
    is_right = [one.cause for one in found] == [cause] * bool(cause) and is_timed
    is_right &= cause != "job" or (named == guilty and is_told)
    yield "causes" if cause else "innocent", troubled.episode, is_right, detail
    for run in troubled.victims:
        own = store.storage(JobFilter(since=since, until=until, rights=Rights(run.user)), now=until)
        text = json.dumps([asdict(own), [asdict(one) for one in jobs[run].findings]])
        others = (one for one in site.runs if one is not run)
        secrets = "|".join(f"{one.id}|{one.user}" for one in others)
        leaked = re.findall(rf"(?<![\w.])(?:{secrets})\b", text)
        yield "private", "victim learns no name", not leaked, f"{run.id} is told of {leaked}"
