"""Folds repeats, bounds storms, and remembers which faults stand. It does no I/O."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from racktel.jobs.events.model import KERNEL, Event, Nature
from racktel.jobs.events.records import id_of

LONGEST_FOLD = 3600.0
STORM_SECONDS = 3600.0
CONFIRM_SECONDS = 900.0  # how often the store hears that a polled fault is still there
MAX_KEPT = 50_000  # unsent events, open folds and standing faults, each

_Place = tuple[str, str]  # host and part


class Folder:
    def __init__(self, window: float, max_per_hour: int) -> None:
        self._window, self._max_per_hour = window, max_per_hour
        self.standing: dict[_Place, dict[str, Event]] = {}  # and by kind
        self.unsent: dict[tuple[str, str], Event] = {}  # by host and id
        self.has_news = False  # more than a higher count is unsent
        self.lost = 0
        self._folds: dict[tuple[str, ...], Event] = {}
        self._made: Counter[tuple[str, ...]] = Counter()
        self._storm_period = 0.0

    def restore(self, standing: Iterable[Event], unsent: Iterable[Event]) -> None:
        for event in standing:
            self.standing.setdefault((event.host, event.part), {})[event.kind] = event
        for event in unsent:
            self._send(event, is_news=True)

    def faults(self) -> list[Event]:
        return [event for own in self.standing.values() for event in own.values()]

    def add(self, event: Event) -> None:
        """Something happened once, or `count` times."""
        has_ended = self._end_faults(event)
        if event.nature is Nature.RECOVERY and not has_ended:
            return  # drivers also say that a link is up when it never was down
        key = _key(event)
        if not self._continues(key, event) and not self._has_room(event, has_ended):
            event = _as_storm(event)
            key = _key(event)
        if earlier := self._continues(key, event):
            until = max(earlier.until, event.until)
            event = replace(earlier, until=until, count=earlier.count + event.count)
        else:
            event = replace(event, id=id_of(event))
        self._folds.pop(key, None)
        self._folds[key] = event
        if len(self._folds) > MAX_KEPT:
            del self._folds[next(iter(self._folds))]
        if event.lasting and len(self.standing) < MAX_KEPT:
            self.standing.setdefault((event.host, event.part), {})[event.kind] = event
        self._send(event, is_news=not earlier)

    def hold(self, event: Event) -> None:
        """A poll found a part in that state, perhaps as the one before did."""
        own = self.standing.get((event.host, event.part), {})
        if not (known := own.get(event.kind)):
            self.add(event)
        elif event.time - known.until >= CONFIRM_SECONDS:
            own[event.kind] = replace(known, until=event.time)
            self._send(own[event.kind], is_news=False)

    def forget_kernel(self) -> None:
        """After a reboot, which ends its faults in the store too."""
        kept = [event for event in self.faults() if event.source != KERNEL]
        self.standing = {}
        self.restore(kept, ())

    def sent(self, events: Iterable[Event]) -> None:
        for event in events:
            if self.unsent.get((event.host, event.id)) is event:  # else it was repeated meanwhile
                del self.unsent[event.host, event.id]

    def _end_faults(self, event: Event) -> bool:
        ended = False
        for part in (event.part, *event.aliases) if event.ends else ():
            own = self.standing.get((event.host, part), {})
            for kind in own.keys() & event.ends:
                del own[kind]
                ended = True
            if not own:
                self.standing.pop((event.host, part), None)
        return ended

    def _continues(self, key: tuple[str, ...], event: Event) -> Event | None:
        earlier = self._folds.get(key)
        if not earlier or not 0 <= event.time - earlier.time <= LONGEST_FOLD:
            return None
        return earlier if event.time - earlier.until <= self._window else None

    def _has_room(self, event: Event, has_ended: bool) -> bool:
        """Each kind and job has its own allowance, so that no storm hides another's first event."""
        if has_ended and not event.lasting:
            return True  # there are no more recoveries than faults, which would stand for ever
        if not 0 <= event.time - self._storm_period + self._window < STORM_SECONDS:
            self._storm_period, self._made = event.time, Counter()
        author = event.host, event.kind, event.job
        if author not in self._made and len(self._made) >= MAX_KEPT:
            return False
        self._made[author] += 1
        return self._made[author] <= self._max_per_hour

    def _send(self, event: Event, *, is_news: bool) -> None:
        if len(self.unsent) < MAX_KEPT or (event.host, event.id) in self.unsent:
            self.unsent[event.host, event.id] = event
            self.has_news |= is_news
        else:
            self.lost += 1


def _key(event: Event) -> tuple[str, ...]:
    return event.host, event.kind, event.part, event.job, event.source, event.summary


def _as_storm(event: Event) -> Event:
    """All that are past the allowance become one, which no longer says which part it was."""
    summary = f"Too many events of the kind {event.kind} to list each"
    return replace(event, part=event.part_type, aliases=(), summary=summary, lasting=False, ends=())
