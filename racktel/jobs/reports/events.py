"""Events as JSON and as text, and a search for them as people type it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from racktel.errors import BadData, ConfigError
from racktel.jobs.events.model import Event, EventFilter, Nature
from racktel.jobs.model import Severity
from racktel.jobs.reports.text import aligned, when
from racktel.jobs.units import duration
from racktel.model.hostlist import expand_hosts

MAX_HOSTS = 20_000
_MOST_WORDS = 100


def event_filter(
    host: str = "", kind: str = "", nature: str = "", severity: str = "", **exact: Any
) -> EventFilter:
    """`host` is a list such as n[1-4],gpu1; kinds and natures have commas between."""
    try:
        hosts = expand_hosts(host, MAX_HOSTS)
    except (ValueError, BadData) as error:
        raise ConfigError(f"`{host[:80]}` is not a list of hosts: {error}") from None
    natures, levels = {one.value: one for one in Nature}, {s.name.lower(): s for s in Severity}
    for given, known in (nature, natures), (severity, levels):
        for word in set(_words(given)) - known.keys():
            raise ConfigError(f"`{word[:80]}` is not one of {', '.join(known)}")
    return EventFilter(
        hosts=hosts,
        kinds=_words(kind),
        natures=[natures[word] for word in _words(nature)],
        severity=min((levels[word] for word in _words(severity)), default=None),
        **exact,
    )


def _words(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()[:_MOST_WORDS]


def as_json(event: Event) -> dict[str, Any]:
    return asdict(event) | {"severity": event.severity.name.lower()}


def listing(events: Sequence[Event]) -> Iterator[str]:
    rows = ["TIME HOST PART KIND NATURE COUNT LASTED JOB TEXT".split()]
    for event in events:
        seconds = (event.ended or event.until) - event.time
        lasted = "still" if event.stands else duration(seconds) if seconds >= 1 else ""
        cells = [when(event.time, "%Y-%m-%d %H:%M:%S"), event.host, event.part, event.kind]
        text = "(simulated) " * event.simulated + event.text
        rows.append([*cells, event.nature, str(event.count), lasted, event.job, text])
    return aligned(rows)
