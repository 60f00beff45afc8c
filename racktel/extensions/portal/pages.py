"""The routes that give web pages."""

import re

from racktel.api import BadData, ConfigError
from racktel.extensions.portal.visit import RouteReply, Visit
from racktel.jobs.portal import address, plots, render
from racktel.jobs.portal.cause_pages import nodes_page, storage_page
from racktel.jobs.portal.formats import segment
from racktel.jobs.portal.report_page import report_page
from racktel.jobs.portal.user_page import user_page
from racktel.jobs.portal.view import FoundElsewhere
from racktel.jobs.portal.views import NotFound, View, Views

_HEADINGS = {400: "That cannot be done", 403: "Not for you to see", 404: "Not found"}


def view(visit: Visit) -> View:
    store, rights = visit.store, visit.visitor.rights
    views = Views(store, rights)
    match visit.route:
        case [] | ["jobs"]:
            return views.jobs(visit.query)
        case ["job", id]:
            return views.job(id, visit.query)
        case ["host", name]:
            return views.host(name, visit.query)
        case ["overview"]:
            return views.overview()
        case ["report"]:
            return report_page(store, rights, visit.query)
        case ["nodes"]:
            return nodes_page(store, rights, visit.query)
        case ["storage"]:
            return storage_page(store, rights, visit.query)
        case ["user", name]:
            return user_page(store, rights, name, visit.query)
        case ["me"] if visit.visitor.name:
            return user_page(store, rights, visit.visitor.name, visit.query)
        case ["sign-out"]:
            return View("sign_out.html", {})
    raise NotFound("There is no such page.")


def answer(visit: Visit) -> RouteReply:
    if (tidy := address.tidied(visit.query)) != visit.query:
        here = segment(visit.path[-1])
        return _see_other(f"./{here}{address.link(tidy).removesuffix('?')}")
    try:
        shown = view(visit)
    except FoundElsewhere as found:
        return _see_other(_root(visit) + found.link)
    except (BadData, ConfigError) as error:
        if visit.route not in ([], ["jobs"]):
            raise
        # With the form, so that one slip does not cost the whole search.
        return _page(visit, 400, View("jobs.html", {"error": str(error)}))
    if shown.moved_to:
        return _see_other(_root(visit) + shown.moved_to)
    return _csv(visit, shown) if "csv" in visit.query else _page(visit, 200, shown)


def _see_other(link: str) -> RouteReply:
    return RouteReply(303, "text/plain", b"", {"Location": link})


def failure(visit: Visit, status: int, message: str) -> RouteReply:
    """It never asks the store."""
    about = {"heading": _HEADINGS.get(status, "No answer just now"), "passing": status >= 500}
    return _page(visit, status, View("error.html", {"error": message}, about))


def _csv(visit: Visit, shown: View) -> RouteReply:
    wanted = visit.query["csv"]
    if wanted in shown.tables:
        body = shown.tables[wanted]().encode(errors="replace")
    elif plot := next((plot for plot in shown.plots if plot.id == wanted), None):
        body = plots.as_csv(plot)
    else:
        raise NotFound("This page has no such plot.")
    name = re.sub(r"[^\w.-]", "_", "-".join((*visit.route, wanted)), flags=re.ASCII)
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return RouteReply(200, "text/csv", body, headers)


def _root(visit: Visit) -> str:
    return "../" * (len(visit.path) - 1) or "./"


def _page(visit: Visit, status: int, shown: View) -> RouteReply:
    body = render.html(shown, _root(visit), visit.query, visit.visitor.name, visit.sign_out)
    return RouteReply(status, "text/html", body)
