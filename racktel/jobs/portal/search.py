"""From a page's query string to a search of the store."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from racktel.errors import BadData
from racktel.jobs.catalog import NUMBERS
from racktel.jobs.model import JobFilter

PAGE_SIZE = 50
MAX_PAGE = 2000
MAX_TEXT = 256
TEXT_FIELDS = ("id", "user", "account", "queue", "host", "state", "name", "cluster", "finding")


class SearchForm(NamedTuple):
    filter: JobFilter
    order: str
    page: int


def parse_search(query: Mapping[str, str]) -> SearchForm:
    """Raises BadData. A range is `metric`, `min` and `max`, or `min_<name>` and `max_<name>`."""
    given = {key: value.strip() for key, value in query.items() if value.strip()}
    if any(len(value) > MAX_TEXT or not value.isprintable() for value in given.values()):
        raise BadData(f"A search term must be printable text of at most {MAX_TEXT} characters.")
    if metric := given.get("metric"):
        given |= {f"{end}_{metric}": given[end] for end in ("min", "max") if end in given}
    ranges = {
        name: (_number(given, f"min_{name}"), _number(given, f"max_{name}"))
        for name in (key[4:] for key in given if key.startswith(("min_", "max_")))
    }
    order = given.get("order", "-start")
    for name in (*ranges, order.removeprefix("-")):
        if name not in NUMBERS and (name != "start" or name in ranges):
            raise BadData(f"There is no metric called {name}.")
    page = _number(given, "page") or 1
    if not 1 <= page <= MAX_PAGE:
        raise BadData(f"The page must be from 1 to {MAX_PAGE:,}; narrow the search to see more.")
    texts: dict[str, Any] = {name: given.get(name, "") for name in TEXT_FIELDS}
    found = JobFilter(
        since=_moment(given, "since"),
        until=_moment(given, "until"),
        ranges=ranges,
        with_findings=given.get("findings", "0") not in ("0", "false"),
        **texts | {"state": texts["state"].upper()},
    )
    return SearchForm(found, order, int(page))


def _number(given: Mapping[str, str], key: str) -> float | None:
    if key not in given:
        return None
    try:
        if math.isfinite(number := float(given[key])):
            return number
    except ValueError:
        pass
    raise BadData(f"{key} must be a number, not {given[key]}.")


def _moment(given: Mapping[str, str], key: str) -> float | None:
    if key not in given:
        return None
    try:
        moment = datetime.fromisoformat(given[key])
        if key == "until" and len(given[key]) <= len("2026-01-31"):
            moment += timedelta(days=1)  # the whole of that day
    except (ValueError, OverflowError):
        raise BadData(f"{key} must be a date such as 2026-01-31, not {given[key]}.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
