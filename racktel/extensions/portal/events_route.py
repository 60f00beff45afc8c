"""/api/events."""

from typing import Any

from racktel.api import BadData
from racktel.extensions.portal.visit import Visit
from racktel.jobs.model import JobFilter
from racktel.jobs.portal.search import parse_search
from racktel.jobs.portal.views import NotFound
from racktel.jobs.remote.events import WhichEvents
from racktel.jobs.reports.events import as_json, event_filter

MAX_LIMIT = 10_000
_TEXTS = "host", "kind", "nature", "severity", "part", "cluster"


def events_for(visit: Visit) -> dict[str, Any]:
    query = visit.query
    dates = parse_search({key: query[key] for key in ("since", "until") if key in query}).filter
    given = query.get("limit", "100")
    if not (len(given) < 9 and given.isdecimal() and 0 < (limit := int(given)) <= MAX_LIMIT):
        raise BadData(f"limit must be from 1 to {MAX_LIMIT:,}.")
    wanted = event_filter(
        since=dates.since,
        until=dates.until,
        standing=query.get("standing", "0") not in ("", "0", "false"),
        **{key: query.get(key, "").strip() for key in _TEXTS},
    )
    whose = JobFilter(id=query.get("job", ""), rights=visit.visitor.rights)
    found = WhichEvents(filter=whose, events=wanted, limit=limit + 1).answer(visit.store)
    if found is None:
        raise NotFound("There is no such job.")
    return {"events": [*map(as_json, found[-limit:])], "more": len(found) > limit}
