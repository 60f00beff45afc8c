"""One user's hours and waste, and what they can change."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from racktel.jobs.advice.model import Advice
from racktel.jobs.advice.similar import stem
from racktel.jobs.analysis.hours import hours_of
from racktel.jobs.model import RUNNING, Finding, Job, JobFilter, Rights
from racktel.jobs.portal import trends
from racktel.jobs.portal.report_form import OWN_TERMS, report_for
from racktel.jobs.portal.report_page import columns_of, measured
from racktel.jobs.portal.search import parse_search
from racktel.jobs.portal.view import NotFound, View
from racktel.jobs.store import JobStore
from racktel.jobs.totals import Report, Row

MOST_FINDINGS = 6
MOST_SCRIPTS = 3
_CANDIDATES = 50  # of the most wasteful jobs, among which different scripts are looked for
_TRIES, _TRIES_A_SCRIPT = 6, 2  # each reads the owner's history
_BY_WASTE = "-wasted_core_hours"
# Findings that no change to a job would mend.
_OF_THE_MACHINE = frozenset(
    {"node_failed", "hardware_fault", "storage_contention", "hot_node", "throttled", "silent"}
)


class Habit(NamedTuple):
    """A finding over all of a user's jobs, in the words of the job that wasted most."""

    totals: Row
    finding: Finding
    example: Job


class ScriptAdvice(NamedTuple):
    job: Job
    wasted_core_hours: float | None
    advice: Advice


def user_page(store: JobStore, rights: Rights | None, typed: str, given: Mapping[str, str]) -> View:
    query = trends.with_dates({key: given[key] for key in given if key not in OWN_TERMS})
    wanted = replace(parse_search(query | {"user": typed}).filter, rights=rights)
    theirs = JobFilter(user=wanted.user, any_case=True, rights=rights)
    newest = store.search(theirs, 1).jobs if wanted.user else []
    if not newest and not (wanted.user and (rights is None or rights.user == wanted.user)):
        # The same answer whether they have none or only jobs that are hidden.
        raise NotFound(f"There are no jobs of {typed} that you may see.")
    query["user"] = name = newest[0].user if newest else wanted.user
    by_finding = report_for(store, rights, query | {"by": "finding", "order": _BY_WASTE})
    period = trends.period_for(by_finding)
    report = report_for(store, rights, query | {"by": period, "compare": "1" * ("since" in query)})
    data = {
        "user": name,
        "report": report,
        "running": store.count(replace(theirs, state=RUNNING)),
        "habits": [*_habits(store, wanted, by_finding, of_the_machine=False)],
        "machine_troubles": [*_habits(store, wanted, by_finding, of_the_machine=True)],
        "scripts": _scripts(store, wanted),
    }
    extra = {
        "dated": query,
        "date_choices": trends.date_choices(given),
        "columns": columns_of(report),
        "measured": measured,
        "jobs_link": partial(trends.jobs_link, query, by_finding),
        "sees_part": rights is not None and rights.user != name,
    }
    plots = [plot for plot in trends.trends(query, report) if plot.id.endswith("-hours")]
    return View("user.html", data, extra, plots)


def _habits(
    store: JobStore, wanted: JobFilter, by_finding: Report, of_the_machine: bool
) -> Iterator[Habit]:
    rows = [
        row
        for row in by_finding.rows
        if row["finding"] and (row["finding"] in _OF_THE_MACHINE) == of_the_machine
    ]
    rows.sort(key=lambda row: (-row["wasted_core_hours"], -row["core_hours"]))
    for row in rows[:MOST_FINDINGS]:
        code = row["finding"]
        worst = store.by_key(store.keys(replace(wanted, finding=code), order=_BY_WASTE, limit=1))
        for job in worst:
            yield from (Habit(row, one, job) for one in job.findings if one.code == code)


def _scripts(store: JobStore, wanted: JobFilter) -> list[ScriptAdvice]:
    """Of each script, the most wasteful run for which there are lines to paste."""
    found: dict[str, ScriptAdvice] = {}
    tried: Counter[str] = Counter()
    for job in store.each(wanted, _BY_WASTE, _CANDIDATES):
        script = stem(job.name)
        if job.end is None or script in found or tried[script] == _TRIES_A_SCRIPT:
            continue
        tried[script] += 1
        if (advice := store.guidance(job, wanted.rights).advice) and advice.lines:
            found[script] = ScriptAdvice(job, hours_of(job)["wasted_core_hours"], advice)
        if len(found) == MOST_SCRIPTS or tried.total() == _TRIES:
            break
    return [*found.values()]
