"""What each page shows to one visitor. The HTML and the JSON API both come from these."""

import re
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from racktel.jobs.identity import short_host
from racktel.jobs.model import RUNNING, JobFilter, Rights
from racktel.jobs.portal import address
from racktel.jobs.portal.formats import host_link
from racktel.jobs.portal.host_page import SILENT_SECONDS, host_page
from racktel.jobs.portal.job_page import MOST_RUNS, in_order, job_page
from racktel.jobs.portal.listing import listing
from racktel.jobs.portal.search import parse_search
from racktel.jobs.portal.view import FoundElsewhere
from racktel.jobs.portal.view import NotFound as NotFound
from racktel.jobs.portal.view import View as View
from racktel.jobs.store import JobStore

_KEY = re.compile(r"[0-9]{1,18}")


class Views:
    """`rights` say whose jobs may be seen; None is everyone's."""

    def __init__(self, store: JobStore, rights: Rights | None) -> None:
        self._store = store
        self._rights = rights

    def jobs(self, query: Mapping[str, str]) -> View:
        search = parse_search(query)
        found = listing(self._store, self._rights, search)
        data, extra = found.data, {"listing": found}
        return View("jobs.html", data, extra, moved_to=self._host_meant(query, found.total))

    def _host_meant(self, query: Mapping[str, str], total: int) -> str:
        """The link to a host, if the search is for its name and finds nothing else."""
        if set(query) != {"q"} or len(query["q"].split()) != 1:
            return ""
        name = short_host(query["q"].strip())
        on_host = self._store.search(JobFilter(host=name, rights=self._rights), 0)
        if not on_host.total and self._store.last_report([name]) is None:
            return ""
        return host_link(name) if on_host.more or on_host.total == total else ""

    def job(self, id: str, query: Mapping[str, str]) -> View:
        wanted = parse_search({"id": id, "cluster": query.get("cluster", "")}).filter
        own = replace(wanted, rights=self._rights)
        runs = in_order(self._store.search(own, MOST_RUNS).jobs if wanted.id else [], id)
        addresses = {str(key): run for run in runs for key in run.former_keys}
        addresses |= {str(run.key): run for run in runs}
        chosen = addresses.get(query["run"]) if "run" in query else next(iter(runs), None)
        if chosen is None and len(runs) == MOST_RUNS and _KEY.fullmatch(query["run"]):
            older = self._store.by_key([int(query["run"])], self._rights)
            chosen = next((run for run in older if id in (run.id, run.raw_id)), None)
            runs += [chosen] if chosen else []
        if chosen is None and wanted.id and "run" not in query:
            # sbatch prints an array's id, which none of its tasks need have.
            if self._store.search(replace(own, id="", parts_of=wanted.id), 1).jobs:
                link = address.link({"q": wanted.id, "cluster": wanted.cluster})
                raise FoundElsewhere(f"Job {id} has parts, each with an id of its own.", link)
        if chosen is None:  # the same answer whether it is missing or someone else's
            raise NotFound(f"There is no job {id} that you may see.")
        others = [run for run in runs if run is not chosen]
        timelines = self._store.timelines(chosen)
        about = job_page(self._store, self._rights, chosen, runs, timelines, time.time())
        data = {"job": chosen, "timelines": timelines, "other_runs": others}
        return View("job.html", data, {"about": about}, about.plots)

    def host(self, name: str, query: Mapping[str, str]) -> View:
        return host_page(self._store, self._rights, name, query)

    def overview(self) -> View:
        everything, limit = self._store.overview(), time.time() - SILENT_SECONDS
        names = Counter(host.name for host in everything.hosts)
        counts = everything.jobs, everything.running, everything.with_findings
        if self._rights is not None:
            filters = JobFilter(), JobFilter(state=RUNNING), JobFilter(with_findings=True)
            own = (self._store.count(replace(one, rights=self._rights)) for one in filters)
            counts = tuple(own)  # type: ignore[assignment]
        return View(
            "overview.html",
            {
                **dict(zip(("jobs", "running", "with_findings"), counts, strict=True)),
                "reporting": [host for host in everything.hosts if host.last_seen >= limit],
                "silent": [host for host in everything.hosts if host.last_seen < limit],
            },
            {"namesakes": {name for name, count in names.items() if count > 1}},
        )
