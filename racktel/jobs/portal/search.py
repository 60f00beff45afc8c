"""From a page's query string to a search of the store. The address is the whole of a search."""

import math
from collections.abc import Mapping
from datetime import UTC, tzinfo
from typing import Any, NamedTuple

from racktel.errors import BadData, ConfigError
from racktel.jobs.catalog import NUMBERS
from racktel.jobs.model import JobFilter
from racktel.jobs.portal.formats import state_named
from racktel.jobs.reports.filters import Range, parse_moment, parse_value

PAGE_SIZE = 50
MAX_PAGE = 1_000_000
MAX_TEXT = 256
MAX_WORDS = 8
MAX_RANGES = 12
TEXT_FIELDS = ("id", "user", "account", "queue", "host", "cluster", "application", "finding")
ENDS = ("min", "max", "under")  # before a figure's name; `under` leaves its value out


class SearchForm(NamedTuple):
    filter: JobFilter
    order: str
    page: int


def tidied(query: Mapping[str, str]) -> dict[str, str]:
    """Without blank terms, and with a form's `metric`, `min` and `max` as that figure's range."""
    given = {key: value.strip() for key, value in query.items() if value.strip()}
    typed = {end: given[end] for end in ("min", "max") if end in given}
    if metric := given.pop("metric", "").lower():
        for end in typed:
            given[f"{end}_{metric}"] = given.pop(end)
        if "max" in typed:
            given.pop(f"under_{metric}", None)
        if not typed and not any(f"{end}_{metric}" in given for end in ENDS):
            given["order"] = f"-{metric}"  # to choose a figure alone is to ask for its column
    return given


def ranged(query: Mapping[str, str]) -> list[str]:
    """The names of the figures that have a range."""
    parts = (key.partition("_") for key in query)
    return [*dict.fromkeys(name for end, _, name in parts if end in ENDS and name)]


def is_set(query: Mapping[str, str], key: str) -> bool:
    return query.get(key, "").lower() not in ("", "0", "false")


def parse_search(query: Mapping[str, str], zone: tzinfo = UTC) -> SearchForm:
    """Raises BadData."""
    given = tidied(query)
    if any(len(value) > MAX_TEXT or not value.isprintable() for value in given.values()):
        raise BadData(f"A search term must be printable text of at most {MAX_TEXT} characters.")
    if "min" in given or "max" in given:
        raise BadData("Choose the figure that the range is for.")
    order, figures = given.get("order", "-start").lower(), ranged(given)
    words = tuple(dict.fromkeys(given.get("q", "").split()))
    if len(words) > MAX_WORDS or len(figures) > MAX_RANGES:
        raise BadData(f"A search takes at most {MAX_WORDS} words and {MAX_RANGES} ranges.")
    for name in (*figures, order.removeprefix("-")):
        if name not in NUMBERS and (name != "start" or name in figures):
            raise BadData(f"There is no metric called {name[:MAX_TEXT]}.")
    texts: dict[str, Any] = {name: given.get(name, "") for name in TEXT_FIELDS}
    found = JobFilter(
        words=words,
        name_part=given.get("name", ""),
        any_case=any(texts[name] for name in ("user", "account", "queue")),
        state=state_named(given.get("state", "")),
        since=_moment(given, "since", zone),
        until=_moment(given, "until", zone),
        ranges={name: _range(given, name) for name in figures},
        with_findings=is_set(given, "findings"),
        lacking=tuple(dict.fromkeys(given.get("without", "").replace(",", " ").split())),
        **texts,
    )
    return SearchForm(found, order, page_in(given))


def page_in(query: Mapping[str, str]) -> int:
    text = query.get("page", "1").strip() or "1"
    if not (len(text) < 9 and text.isdecimal() and 1 <= int(text) <= MAX_PAGE):
        raise BadData(f"The page must be a number from 1 to {MAX_PAGE:,}.")
    return int(text)


def _range(given: Mapping[str, str], name: str) -> Range:
    try:
        low, high, under = (
            parse_value(name, given[key]) if (key := f"{end}_{name}") in given else None
            for end in ENDS
        )
    except ConfigError as error:
        raise BadData(f"{error}.") from None
    if under is not None:
        high = min(math.nextafter(under, -math.inf), math.inf if high is None else high)
    return low, high


def _moment(given: Mapping[str, str], key: str, zone: tzinfo) -> float | None:
    try:
        return parse_moment(given[key], key == "until", zone) if key in given else None
    except ConfigError:
        raise BadData(
            f"{key} must be a date such as 2026-01-31 or 2026-01, or an age such as 7d, "
            f"not {given[key]}."
        ) from None
