"""The question behind `jobs events` and /api/events."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from racktel.jobs.events.model import Event, EventFilter
from racktel.jobs.identity import short_host
from racktel.jobs.remote.question import Question
from racktel.jobs.storage.events import during, is_of

if TYPE_CHECKING:
    from racktel.jobs.store import JobStore

MAX_EVENTS = 100_000


@dataclass(frozen=True, kw_only=True)
class WhichEvents(Question[list[Event] | None]):
    """With `filter.id`, those of that job's last run; None if it is missing or someone else's."""

    name = "events"
    events: EventFilter = field(default_factory=EventFilter)
    limit: Annotated[int, Meta(ge=0, le=MAX_EVENTS + 1)] = 100

    def answer(self, store: "JobStore") -> list[Event] | None:
        wanted = replace(self.events, rights=self.filter.rights)
        if not self.filter.id:
            return store.events(wanted, self.limit)
        if not (runs := store.runs(self.filter.id, wanted.cluster, wanted.rights)):
            return None
        if (own := during(runs[0], wanted.rights)) is None:
            return []
        narrowed = replace(
            wanted,
            hosts=wanted.hosts or own.hosts,
            cluster=own.cluster,
            since=max(filter(None, (own.since, wanted.since)), default=None),
            until=min(filter(None, (own.until, wanted.until)), default=None),
        )
        hosts = {*map(short_host, own.hosts)}
        found = store.events(narrowed, self.limit)
        return [event for event in found if event.host in hosts and is_of(runs[0], event, own)]
