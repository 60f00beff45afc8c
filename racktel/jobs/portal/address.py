"""A page's address as its controls need it: each changes some terms and keeps all others."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import urlencode

from racktel.errors import ConfigError
from racktel.jobs.catalog import NUMBERS
from racktel.jobs.portal import formats
from racktel.jobs.portal.search import ENDS, PAGE_SIZE, is_set, ranged
from racktel.jobs.portal.search import tidied as tidied
from racktel.jobs.reports.filters import parse_value

STATES = """
    RUNNING PENDING COMPLETED FAILED TIMEOUT OUT_OF_MEMORY CANCELLED NODE_FAIL PREEMPTED REQUEUED
    SUSPENDED BOOT_FAIL DEADLINE ENDED UNKNOWN
""".split()
_TITLES = {
    "q": "Search",
    "id": "Job",
    "name": "Name has",
    **{name: name.capitalize() for name in ("user", "account", "queue", "host", "state")},
    **{name: name.capitalize() for name in ("cluster", "application", "finding")},
    "verdict": "Verdict",
    "file_system": "File system",
    "since": "From",
    "until": "To",
}
_END_WORDS = {"min": "at least", "max": "at most", "under": "under"}


class ShownCondition(NamedTuple):
    words: str
    without: str  # the link that removes it


class Pager(NamedTuple):
    page: int
    total: int
    size: int = PAGE_SIZE

    @property
    def last_page(self) -> int:
        return max(math.ceil(self.total / self.size), 1)

    @property
    def rows(self) -> slice:
        return slice((self.page - 1) * self.size, min(self.page * self.size, self.total))


def link(query: Mapping[str, str], /, **changes: object) -> str:
    """A change to None or to empty text removes the term."""
    merged = {**query, **changes}
    return "?" + urlencode({key: value for key, value in merged.items() if value not in (None, "")})


def kept(query: Mapping[str, str], *fields: str) -> list[tuple[str, str]]:
    """What a form with those fields must carry along, unseen."""
    return [(key, value) for key, value in query.items() if key not in (*fields, "page")]


def is_day(text: str) -> bool:
    """A browser's date field would drop anything else."""
    return not text or bool(re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text))


def state_in(query: Mapping[str, str]) -> str:
    return formats.state_named(query.get("state", ""))


def conditions(query: Mapping[str, str]) -> Iterator[ShownCondition]:
    """Even those that cannot be read, so that they can be removed."""

    def shown(words: str, *keys: str, **changes: str) -> ShownCondition:
        return ShownCondition(words, link(query, **dict.fromkeys(("page", *keys)), **changes))

    for key, title in _TITLES.items():
        if key in query:
            text = formats.state_words(state_in(query)) if key == "state" else query[key]
            yield shown(f"{title}: {text}", key)
    if is_set(query, "findings"):
        yield shown("With findings", "findings")
    lacking = query.get("without", "").replace(",", " ").split()
    for name in lacking:
        yield shown(f"No {name}", without=",".join(other for other in lacking if other != name))
    for name in ranged(query):
        ends = {end: key for end in ENDS if (key := f"{end}_{name}") in query}
        bounds = [f"{_END_WORDS[end]} {_bound(name, query[key])}" for end, key in ends.items()]
        if [*ends] == ["min", "max"] and query[ends["min"]] == query[ends["max"]]:
            bounds = [_bound(name, query[ends["min"]])]
        title = formats.label(name) if name in NUMBERS else name
        yield shown(f"{title}: {', '.join(bounds)}", *ends.values())


def _bound(name: str, text: str) -> str:
    """With its unit, but as it was typed if that has one or if rounding would change it."""
    try:
        value, unit = parse_value(name, text), NUMBERS[name].unit
        words = formats.round_amount(value, unit)
        return words if parse_value(name, words) == value else text
    except (KeyError, ConfigError):
        return text
