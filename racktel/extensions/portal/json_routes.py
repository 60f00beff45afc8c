"""The routes under /api/. Each page's data is there too, under the page's own path."""

from collections.abc import Callable

import msgspec

from racktel.extensions.portal import pages
from racktel.extensions.portal.events_route import events_for
from racktel.extensions.portal.visit import RouteReply, Visit
from racktel.jobs.portal import render
from racktel.jobs.portal.nodes_form import nodes_for
from racktel.jobs.portal.report_form import report_for
from racktel.jobs.portal.storage_form import storage_for

# Those that are no page's data, by path. Each returns what msgspec can write.
_ROUTES: dict[tuple[str, ...], Callable[[Visit], object]] = {
    ("events",): events_for,
    ("nodes",): lambda visit: nodes_for(visit.store, visit.visitor.rights, visit.query),
    ("report",): lambda visit: report_for(visit.store, visit.visitor.rights, visit.query),
    ("storage",): lambda visit: storage_for(visit.store, visit.visitor.rights, visit.query),
}


def answer(visit: Visit) -> RouteReply:
    route = _ROUTES.get(tuple(visit.route))
    body = msgspec.json.encode(route(visit)) if route else render.json(pages.view(visit))
    return RouteReply(200, "application/json", body)


def failure(visit: Visit, status: int, message: str) -> RouteReply:
    return RouteReply(status, "application/json", msgspec.json.encode({"error": message}))
