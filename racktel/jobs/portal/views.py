"""What each page shows to one visitor. The HTML and the JSON API both come from these."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from racktel.errors import RacktelError
from racktel.jobs.model import RUNNING, JobFilter, Page, Rights
from racktel.jobs.portal.job_page import in_order, job_page
from racktel.jobs.portal.plots import Plot
from racktel.jobs.portal.search import PAGE_SIZE, SearchForm, parse_search
from racktel.jobs.store import JobStore

SILENT_SECONDS = 300


class NotFound(RacktelError):
    pass


class View(NamedTuple):
    template: str
    data: dict[str, Any]  # for the template, and as JSON
    extra: Mapping[str, Any] = {}  # for the template alone
    plots: Sequence[Plot] = ()  # likewise; and each as CSV, at the page's address with `csv=ID`


class Views:
    """`rights` say whose jobs may be seen; None is everyone's. Searches go through `_own`."""

    def __init__(self, store: JobStore, rights: Rights | None) -> None:
        self._store = store
        self._rights = rights

    def _own(self, wanted: JobFilter) -> JobFilter:
        return replace(wanted, rights=self._rights)

    def _find(self, wanted: JobFilter, limit: int, offset: int = 0, order: str = "-start") -> Page:
        return self._store.search(self._own(wanted), limit, offset, order)

    def _listing(self, search: SearchForm) -> dict[str, Any]:
        found = self._find(search.filter, PAGE_SIZE, (search.page - 1) * PAGE_SIZE, search.order)
        histograms = self._store.histograms(self._own(search.filter)) if found.total else []
        return found._asdict() | {"page": search.page, "histograms": histograms}

    def jobs(self, query: Mapping[str, str]) -> View:
        search = parse_search(query)
        if word := parse_search({"id": query.get("q", "")}).filter.id:
            # One box takes a job id, a user, a host, an account, a queue or a job's name.
            for field in "id", "user", "host", "account", "queue", "name":
                term: dict[str, Any] = {field: word}
                narrowed = replace(search.filter, **term)
                if self._find(narrowed, 1).jobs:
                    break
            search = search._replace(filter=narrowed)
        return View("jobs.html", self._listing(search))

    def job(self, id: str, query: Mapping[str, str]) -> View:
        wanted = parse_search({"id": id, "cluster": query.get("cluster", "")}).filter
        runs = in_order(self._find(wanted, 100).jobs if wanted.id else [], id)
        addresses = {str(key): run for run in runs for key in run.former_keys}
        addresses |= {str(run.key): run for run in runs}
        chosen = addresses.get(query["run"]) if "run" in query else next(iter(runs), None)
        if chosen is None:  # the same answer whether it is missing or someone else's
            raise NotFound(f"There is no job {id} that you may see.")
        others = [run for run in runs if run is not chosen]
        timelines = self._store.timelines(chosen)
        about = job_page(self._store, self._rights, chosen, runs, timelines, time.time())
        data = {"job": chosen, "timelines": timelines, "other_runs": others}
        return View("job.html", data, {"about": about}, about.plots)

    def host(self, name: str, query: Mapping[str, str]) -> View:
        listing = self._listing(parse_search({**query, "host": name}))
        seen = [host.last_seen for host in self._store.overview().hosts if host.name == name]
        if not seen and not listing["total"]:
            raise NotFound(f"Nothing is known of a host called {name}.")
        last_seen = max(seen, default=None)
        return View("host.html", {"host": name, "last_seen": last_seen} | listing)

    def overview(self) -> View:
        everything, limit = self._store.overview(), time.time() - SILENT_SECONDS
        counts = everything.jobs, everything.running, everything.with_findings
        if self._rights is not None:
            filters = JobFilter(), JobFilter(state=RUNNING), JobFilter(with_findings=True)
            counts = tuple(self._find(one, 1).total for one in filters)  # type: ignore[assignment]
        return View(
            "overview.html",
            {
                **dict(zip(("jobs", "running", "with_findings"), counts, strict=True)),
                "reporting": [host for host in everything.hosts if host.last_seen >= limit],
                "silent": [host for host in everything.hosts if host.last_seen < limit],
            },
        )
