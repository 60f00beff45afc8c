"""The routes that give web pages."""

import re

from racktel.extensions.portal.visit import RouteReply, Visit
from racktel.jobs.portal import plots, render
from racktel.jobs.portal.views import NotFound, View, Views

_HEADINGS = {400: "That cannot be done", 403: "Not for you to see", 404: "Not found"}


def view(visit: Visit) -> View:
    views = Views(visit.store, visit.visitor.rights)
    match visit.route:
        case [] | ["jobs"]:
            return views.jobs(visit.query)
        case ["job", id]:
            return views.job(id, visit.query)
        case ["host", name]:
            return views.host(name, visit.query)
        case ["overview"]:
            return views.overview()
    raise NotFound("There is no such page.")


def answer(visit: Visit) -> RouteReply:
    shown = view(visit)
    return _csv(visit, shown) if "csv" in visit.query else _page(visit, 200, shown)


def failure(visit: Visit, status: int, message: str) -> RouteReply:
    """It never asks the store."""
    about = {"heading": _HEADINGS.get(status, "No answer just now"), "passing": status >= 500}
    return _page(visit, status, View("error.html", {"error": message}, about))


def _csv(visit: Visit, shown: View) -> RouteReply:
    plot = next((plot for plot in shown.plots if plot.id == visit.query["csv"]), None)
    if not plot:
        raise NotFound("This page has no such plot.")
    name = re.sub(r"[^\w.-]", "_", "-".join((*visit.route, plot.id)), flags=re.ASCII)
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return RouteReply(200, "text/csv", plots.as_csv(plot), headers)


def _page(visit: Visit, status: int, shown: View) -> RouteReply:
    root = "../" * (len(visit.path) - 1) or "./"
    return RouteReply(
        status, "text/html", render.html(shown, root, visit.query, visit.visitor.name)
    )
