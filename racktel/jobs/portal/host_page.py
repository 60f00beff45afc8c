"""A host: when it last reported, its jobs and events on one time axis, and the list of its jobs."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from racktel.jobs.events.model import Event, EventFilter
from racktel.jobs.identity import short_host
from racktel.jobs.model import Job, JobFilter, Rights
from racktel.jobs.periods import LAST_MOMENT
from racktel.jobs.portal import formats
from racktel.jobs.portal.job_plots import event_mark, event_tone, gravest_first
from racktel.jobs.portal.listing import listing
from racktel.jobs.portal.plots import MOST_MARKS, Plot, PlotMark
from racktel.jobs.portal.search import parse_search
from racktel.jobs.portal.view import NotFound, View
from racktel.jobs.records import same_cluster
from racktel.jobs.store import JobStore

SILENT_SECONDS = 300
MOST_SPANS = 200
MOST_EVENTS = 200
_USUAL_SECONDS = 7 * 86400


def host_page(store: JobStore, rights: Rights | None, typed: str, query: Mapping[str, str]) -> View:
    search = parse_search({**query, "host": typed})
    name, cluster, now = short_host(typed.strip()), search.filter.cluster, time.time()
    if not name:
        raise NotFound("There is no such page.")
    wanted, found = replace(search.filter, rights=rights), listing(store, rights, search)
    seen = [
        h.last_seen for h in store.hosts() if h.name == name and same_cluster(h.cluster, cluster)
    ]
    its_events = EventFilter(hosts=[name], cluster=cluster, rights=rights)
    newest_job = store.search(JobFilter(host=name, rights=rights), 1).jobs
    newest_event = store.events(its_events, 1)
    if not (seen or newest_job or newest_event):
        raise NotFound(f"Nothing is known of a host called {name}.")

    moments = [*seen, *(_end(job, now) for job in newest_job), *(e.until for e in newest_event)]
    since, until = _window(wanted, max(moments), now)
    events = store.events(replace(its_events, since=since, until=until), MOST_EVENTS + 1)
    jobs = store.search(replace(wanted, since=since, until=until), MOST_SPANS + 1).jobs
    last_seen = max(seen, default=None)
    judged = JobFilter(cluster=cluster, since=wanted.since, until=wanted.until, rights=rights)
    is_a_time = wanted.since is None or wanted.since < (
        now if wanted.until is None else wanted.until
    )
    data = {
        "verdicts": store.nodes(judged, hosts=[name]) if is_a_time else [],
        "host": name,
        "last_seen": last_seen,
        "events": events[-MOST_EVENTS:],
    }
    extra = {
        "listing": found,
        "is_silent": last_seen is not None and now - last_seen > SILENT_SECONDS,
        "window": (since, until),
        "event_tone": event_tone,
        "has_more_events": len(events) > MOST_EVENTS,
        "tones": formats.VERDICT_TONES,
        "sees_all": rights is None,
    }
    plot = _time_axis(jobs, events, since, until, now, is_chosen=wanted.since is not None)
    return View("host.html", data | found.data, extra, [plot] if plot.spans or plot.marks else [])


def _window(wanted: JobFilter, last_known: float, now: float) -> tuple[float, float]:
    """Unless dates are given, the last week; or the last in which anything is known of it."""
    until = wanted.until
    if until is None:
        is_gone = wanted.since is None and now - last_known > _USUAL_SECONDS
        until = last_known + 1 if is_gone else max(now, min(last_known + 1, now + 86400))
    since = until - _USUAL_SECONDS if wanted.since is None else wanted.since
    since = min(max(since, 0), LAST_MOMENT)
    return since, max(min(until, LAST_MOMENT), since + 1)


def _end(job: Job, now: float) -> float:
    return job.end or (now if job.running else job.last_seen or job.start or 0)


def _time_axis(
    jobs: Sequence[Job],
    events: Sequence[Event],
    since: float,
    until: float,
    now: float,
    is_chosen: bool,
) -> Plot:
    spans = [
        PlotMark(
            job.start,
            max(_end(job, now), job.start),
            f"{job.id} {job.name}".strip(),
            formats.state_tone(job.state),
            formats.job_link(job),
        )
        for job in jobs[:MOST_SPANS]
        if job.start is not None
    ]
    marks = [event_mark(event, until) for event in gravest_first(events)]
    notes = [f"Only the newest {MOST_SPANS} jobs are drawn."] * (len(jobs) > MOST_SPANS)
    notes += [f"Only the {MOST_MARKS} gravest events are drawn."] * (len(marks) > MOST_MARKS)
    first = min((mark.since for mark in (*spans, *marks)), default=since)
    if not is_chosen and since < first < until:
        since = max(since, first - (until - first) / 50)
    note = " ".join(notes)
    return Plot("time", "Jobs and events", spans=spans, marks=marks, axis=(since, until), note=note)
