"""The routes that give web pages."""

from racktel.extensions.portal.visit import RouteReply, Visit
from racktel.jobs.portal import render
from racktel.jobs.portal.views import NotFound, View, Views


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
    return _page(visit, 200, view(visit))


def failure(visit: Visit, status: int, message: str) -> RouteReply:
    return _page(visit, status, View("error.html", {"error": message}))


def _page(visit: Visit, status: int, shown: View) -> RouteReply:
    root = "../" * (len(visit.path) - 1) or "./"
    return RouteReply(
        status, "text/html", render.html(shown, root, visit.query, visit.visitor.name)
    )
