"""Where trouble comes from: the nodes, worst first, and who loads the file systems."""

from collections.abc import Mapping

from racktel.jobs.file_systems import FileSystemLoad, title_of
from racktel.jobs.model import Rights
from racktel.jobs.portal.address import Pager
from racktel.jobs.portal.formats import VERDICT_TONES
from racktel.jobs.portal.nodes_form import nodes_for
from racktel.jobs.portal.search import page_in
from racktel.jobs.portal.storage_form import storage_for
from racktel.jobs.portal.view import View
from racktel.jobs.store import JobStore


def nodes_page(store: JobStore, rights: Rights | None, query: Mapping[str, str]) -> View:
    found = nodes_for(store, rights, query)
    extra = {
        "pager": Pager(page_in(query), len(found.nodes)),
        "has_clusters": len({node.cluster for node in found.nodes} - {""}) > 1,
        "tones": VERDICT_TONES,
        "sees_all": rights is None,
    }
    return View("nodes.html", {"nodes": found.nodes, "counts": found.counts}, extra)


def storage_page(store: JobStore, rights: Rights | None, query: Mapping[str, str]) -> View:
    report = storage_for(store, rights, query)
    extra = {
        "pager": Pager(page_in(query), len(report.slowdowns), 20),
        "title_of": title_of,
        "rate": _rate,
        "sees_all": rights is None,
    }
    return View("storage.html", {"report": report}, extra)


def _rate(load: FileSystemLoad, name: str) -> float | None:
    """A sum of 0 is shown only if some job is known to have had that reading."""
    total: float | None = getattr(load, name)
    return total if total or any(getattr(job, name) is not None for job in load.jobs) else None
