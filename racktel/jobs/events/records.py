"""Events as OTLP log records, both ways."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from racktel.jobs.events.model import WHOLE_HOST, Event, Nature
from racktel.jobs.identity import JOB_ID, short_host, storable
from racktel.jobs.model import Severity
from racktel.model import schema
from racktel.model.attributes import Value, as_text, value_of
from racktel.model.batch import Batch
from racktel.model.logs import LogRecord, SeverityNumber, log_batch
from racktel.model.resource import CLUSTER, HOST, SIMULATED, Resource
from racktel.model.signal import Signal

SCOPE = "racktel.events"
# On the resource of events. A tier takes it off whatever a sender brings that may not set it.
MARK = "racktel.events"
# A batch's origin cannot be forged: a sender's headers arrive there under `metadata.`.
FROM_EVENTS = MappingProxyType({"receiver": "events"})
KIND_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
MAX_NAMES = 16  # aliases of one part, or kinds that one event ends

_PREFIX = "racktel.event."
_EARLIEST = 946_684_800  # the year 2000
_MOST_AHEAD = 86400
_NUMBERS = {
    Severity.NOTE: SeverityNumber.INFO,
    Severity.WARNING: SeverityNumber.WARN,
    Severity.CRITICAL: SeverityNumber.ERROR,
}


def id_of(event: Event) -> str:
    """One that is the same whenever the event is reported, for an event that was given none."""
    return event.id or digest(event.kind, event.part, event.job, event.time)


def digest(*facts: object) -> str:
    return hashlib.blake2b(ascii(facts).encode(), digest_size=10).hexdigest()


def as_batch(events: Iterable[Event], now_ns: int) -> Batch:
    return log_batch(SCOPE, ((_resource(e), _record(e)) for e in events), now_ns, FROM_EVENTS)


def _resource(event: Event) -> Resource:
    optional: dict[str, Value] = {CLUSTER: event.cluster, SIMULATED: event.simulated}
    given = {key: value for key, value in optional.items() if value}
    return Resource.of({HOST: event.host, MARK: True, **given})


def _record(event: Event) -> LogRecord:
    facts: dict[str, Value] = {
        "id": id_of(event),
        "kind": event.kind,
        "nature": event.nature.value,
        "part": event.part,
        "aliases": event.aliases,
        "summary": event.summary,
        "source": event.source,
        "job": event.job,
        "count": event.count,
        "until": float(event.until),
        "lasting": event.lasting,
        "ends": event.ends,
    }
    attributes = tuple((_PREFIX + key, value) for key, value in facts.items() if value)
    severity = _NUMBERS[event.severity], event.severity.name.lower()
    return LogRecord(event.text, round(event.time * 1e6) * 1000, *severity, attributes)


def only_events(batch: Batch) -> Batch:
    return batch.with_parts(part for part in batch.parts if part[0].attributes.get(MARK) is True)


def events_in(batch: Batch, now: float) -> tuple[list[Event], int]:
    """With the number of records that are marked as events, and are none."""
    found, unusable = [], 0
    for resource, chunk in only_events(batch).parts:
        for record in schema.scope_class(Signal.LOGS).FromString(bytes(chunk.encode())).log_records:
            try:
                found.append(_event(resource.attributes, record, now))
            except ValueError:
                unusable += 1
    return found, unusable


def _event(about: Mapping[str, Value], record: Any, now: float) -> Event:
    given = {pair.key: value_of(pair.value) for pair in record.attributes[:64]}

    def text(key: str) -> str:
        return storable(as_text(given.get(_PREFIX + key)))

    def names(key: str) -> tuple[str, ...]:
        value = given.get(_PREFIX + key)
        return tuple(map(storable, value[:MAX_NAMES])) if isinstance(value, tuple) else ()

    host, time = short_host(as_text(about.get(HOST))), record.time_unix_nano // 1000 / 1e6
    until, count = given.get(_PREFIX + "until", time), given.get(_PREFIX + "count", 1)
    if not (host and KIND_NAME.fullmatch(text("kind")) and isinstance(until, int | float)):
        raise ValueError
    if not (_EARLIEST < time < now + _MOST_AHEAD and until < now + _MOST_AHEAD):
        raise ValueError
    if type(count) is not int or count < 1 or not JOB_ID.fullmatch(text("job") or "0"):
        raise ValueError
    reached = [level for level, number in _NUMBERS.items() if record.severity_number >= number]
    return Event(
        time,
        host,
        text("part") or WHOLE_HOST,
        text("kind"),
        max(reached, default=Severity.NOTE),
        storable(as_text(value_of(record.body))),
        # A later release may know more of them.
        next((nature for nature in Nature if nature == text("nature")), Nature.UNCLEAR),
        text("summary") or text("kind").replace("_", " ").capitalize(),
        until,
        count,
        names("aliases"),
        lasting=given.get(_PREFIX + "lasting") is True,
        ends=names("ends"),
        job=text("job"),
        cluster=storable(as_text(about.get(CLUSTER))),
        source=text("source"),
        simulated=about.get(SIMULATED) in (True, "true"),
        id=text("id")[:64],
    )
