"""Keeps events, and finds them. They may come twice, late and in any order."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

import sqlalchemy as sa

from racktel.errors import ConfigError
from racktel.jobs.events.kinds import POLLED_SOURCES, REBOOTS
from racktel.jobs.events.model import Event, EventFilter, Nature
from racktel.jobs.events.records import id_of
from racktel.jobs.identity import short_host, storable
from racktel.jobs.model import RUNNING, Job, Rights, Severity
from racktel.jobs.storage import late_events
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.queries import covered
from racktel.jobs.storage.schema import events, job_hosts, jobs
from racktel.jobs.storage.writing import chunks

MAX_OF_A_HOST = 10_000
# Around a run, an event that names its job is still its own: the scheduler counts whole seconds,
# by another clock.
LEEWAY = 60.0
UNCONFIRMED_SECONDS = 6 * 3600
_STANDS = 1e18  # `latest` of an event that nothing has ended
_FIELDS = [field.name for field in fields(Event)]
_c = events.c


def add(database: Database, new: Sequence[Event]) -> int:
    """Returns how many older events made room for them."""
    by_host: dict[str, dict[tuple[str, str], Event]] = {}
    for event in sorted(new, key=lambda event: (event.count, event.until)):
        event = replace(event, host=short_host(event.host), id=id_of(event), ended=None)
        by_host.setdefault(event.host, {})[event.cluster, event.id] = event
    evicted = 0
    for hosts in chunks(sorted(by_host), 200):
        with database.writing() as connection:
            database.lock_jobs(connection, [f"events of {host}" for host in hosts])
            for host in hosts:
                own = [*by_host[host].values()]
                before = _snapshot(connection, host, own)
                _upsert(database, connection, own)
                if any(event.lasting or event.ends or event.kind in REBOOTS for event in own):
                    _note_ends(connection, host, min(event.time for event in own))
                changes = _changes(before, _snapshot(connection, host, own))
                late_events.follow(connection, host, [*changes])
                evicted += _make_room(connection, host)
    return evicted


def _snapshot(connection: sa.Connection, host: str, new: list[Event]) -> dict[int, sa.RowMapping]:
    """By key, the rows that those events can make or change."""
    since, until = min(event.time for event in new), max(event.time for event in new)
    query = events.select().where(_c.host == host, _c.latest >= since)
    query = query.where(_c.lasting | (_c.time <= until))
    return {row["key"]: row for row in connection.execute(query).mappings()}


def _changes(
    before: dict[int, sa.RowMapping], after: dict[int, sa.RowMapping]
) -> Iterator[late_events.Change]:
    for key, row in after.items():
        was = before[key]["latest"] if key in before else row["time"]
        if key not in before or was != row["latest"]:
            yield _event(row), min(was, row["latest"]), max(was, row["latest"])


def _upsert(database: Database, connection: sa.Connection, own: list[Event]) -> None:
    insert = database.upsert(events)
    later = insert.excluded
    connection.execute(
        insert.on_conflict_do_update(
            index_elements=["host", "cluster", "id"],
            set_={name: later[name] for name in ("count", "until", "latest", "ended")},
            where=sa.tuple_(later["count"], later.until) > sa.tuple_(_c["count"], _c.until),
        ),
        [_row(event) for event in own],
    )


def _row(event: Event) -> dict[str, Any]:
    row = {k: storable(v) if isinstance(v, str) else v for k, v in asdict(event).items()}
    lists = {name: _joined(row[name]) for name in ("aliases", "ends")}
    latest = _STANDS if event.lasting else event.until
    return row | lists | {"severity": int(event.severity), "latest": latest}


def _joined(names: Sequence[str]) -> str:
    """Each between two line ends, so that SQL can find a whole one."""
    return "\n".join(["", *(storable(name).replace("\n", " ") for name in names), ""])


def _event(row: sa.RowMapping) -> Event:
    given = {name: row[name] for name in _FIELDS}
    given |= {name: tuple(filter(None, row[name].split("\n"))) for name in ("aliases", "ends")}
    given["severity"], given["nature"] = Severity(row["severity"]), Nature(row["nature"])
    return Event(**given)


def _note_ends(connection: sa.Connection, host: str, since: float) -> None:
    """Of the lasting events that anything from `since` on may have ended."""
    query = events.select().where(_c.host == host, _c.lasting, _c.latest >= since)
    faults = [_event(row) for row in connection.execute(query).mappings()]
    if not faults:
        return
    query = events.select().where(_c.host == host, _c.until >= min(f.until for f in faults))
    query = query.where((_c.ends != _joined(())) | _c.kind.in_(REBOOTS))
    later: dict[tuple[str, str, str], list[Event]] = {}  # by cluster, kind ended and part
    for event in map(_event, connection.execute(query).mappings()):
        ended = [(kind, name) for kind in event.ends for name in (event.part, *event.aliases)]
        for kind, name in [("", "")] if event.kind in REBOOTS else ended:
            later.setdefault((event.cluster, kind, name), []).append(event)
    for fault in faults:
        keys = [(fault.cluster, fault.kind, fault.part), (fault.cluster, "", "")]
        moments = (m for key in keys for one in later.get(key, ()) for m in (one.time, one.until))
        end = min((moment for moment in moments if moment >= fault.until), default=None)
        if end and end != fault.ended:
            same = _c.host == host, _c.cluster == fault.cluster, _c.id == fault.id
            connection.execute(events.update().where(*same), {"ended": end, "latest": end})


def _make_room(connection: sa.Connection, host: str) -> int:
    """The commonest kind loses its oldest, so that a flood takes no other kind's history."""
    of_host, evicted = _c.host == host, 0
    over = (connection.scalar(sa.select(sa.func.count()).where(of_host)) or 0) - MAX_OF_A_HOST
    while evicted < over:
        kinds = sa.select(_c.kind).where(of_host).group_by(_c.kind)
        commonest = connection.scalar(kinds.order_by(sa.func.count().desc()).limit(1))
        oldest = sa.select(_c.key).where(of_host, _c.kind == commonest).order_by(_c.latest)
        gone = events.delete().where(_c.key.in_(oldest.limit(over - evicted)))
        evicted += connection.execute(gone).rowcount
    return evicted


def end_unconfirmed(database: Database, now: float) -> None:
    """A polled fault that has long gone unseen ends where it was last seen, until it is again."""
    lapsed = _c.source.in_(POLLED_SOURCES), _c.until < now - UNCONFIRMED_SECONDS, ~_c.simulated
    with database.writing() as connection:
        update = events.update().where(_c.latest >= _STANDS, *lapsed)
        ended = connection.execute(update.values(ended=_c.until, latest=_c.until).returning(events))
        for event in map(_event, ended.mappings().all()):
            late_events.follow(connection, event.host, [(event, event.until, _STANDS)])


def expire(database: Database, before: float) -> None:
    """An event that still holds is kept."""
    old = sa.select(_c.key).where(_c.latest < before).limit(5000)
    while True:  # in pieces, so that other writers get their turns
        with database.writing() as connection:
            if not connection.execute(events.delete().where(_c.key.in_(old))).rowcount:
                return


def search(connection: sa.Connection, filter: EventFilter, limit: int | None) -> list[Event]:
    """The newest `limit`, oldest first."""
    if limit is not None and not 0 <= limit < 2**31:
        raise ConfigError("the number of events must be 0 or more, and below 2^31")
    query = events.select().where(*_conditions(filter)).order_by(_c.time.desc(), _c.key.desc())
    if filter.rights is None:
        query = query.add_columns(sa.true().label("is_own"))
    else:
        is_own = _ran_there(filter.rights, LEEWAY).where(jobs.c.raw_id == _c.job, _c.job != "")
        # A kind that programs cause tells of somebody's work even if no job is known.
        is_public = (_c.nature != Nature.PROGRAM.value) & _ran_there(filter.rights, 0)
        query = query.add_columns(is_own.label("is_own")).where(is_own | is_public)
    hosts = sorted({short_host(host) for host in filter.hosts})
    queries = [query.where(_c.host.in_(some)) for some in chunks(hosts)] or [query]
    rows = [row for one in queries for row in connection.execute(one.limit(limit)).mappings()]
    rows.sort(key=lambda row: (row["time"], row["key"]), reverse=True)
    return [_event(r) if r["is_own"] else _event(r).for_others() for r in reversed(rows[:limit])]


def hosts_with(connection: sa.Connection, filter: EventFilter) -> set[str]:
    """The hosts that have such an event. It heeds no rights."""
    query = sa.select(_c.host).distinct().where(*_conditions(filter))
    queries = [query.where(_c.host.in_(some)) for some in chunks(filter.hosts)] or [query]
    return {host for one in queries for host in connection.scalars(one)}


def during(job: Job, rights: Rights | None) -> EventFilter | None:
    """The events of a run's hosts in its time. None if either is unknown."""
    if job.start is None or not job.nodelist:
        return None
    end = None if job.running else job.end or job.last_seen or job.start
    until = None if end is None else end + LEEWAY
    return EventFilter(job.hosts, job.cluster, job.start - LEEWAY, until, rights=rights)


def is_of(job: Job, event: Event, found_by: EventFilter) -> bool:
    """Of what `during` finds: the leeway is only for events that name the job."""
    until = _STANDS if found_by.until is None else found_by.until - LEEWAY
    return bool(event.job and event.job == job.raw_id) or event.overlaps(job.start or 0, until)


def _ran_there(rights: Rights, leeway: float) -> sa.Exists:
    ours, theirs = sa.func.lower(jobs.c.cluster), sa.func.lower(_c.cluster)
    return sa.exists().where(
        job_hosts.c.host == _c.host,
        jobs.c.key == job_hosts.c.job,
        covered(rights, lambda column: column),
        (ours == theirs) | (ours == "") | (theirs == ""),
        jobs.c.start <= _c.latest + leeway,
        (jobs.c.latest >= _c.time - leeway) | (jobs.c.state == RUNNING),
    )


def _conditions(filter: EventFilter) -> Iterator[sa.ColumnElement[bool]]:
    if filter.cluster:
        yield sa.func.lower(_c.cluster).in_(["", storable(filter.cluster).lower()])
    if filter.since is not None:
        yield _c.latest >= filter.since
    if filter.until is not None:
        yield _c.time <= filter.until
    if filter.kinds:
        yield _c.kind.in_([storable(kind) for kind in filter.kinds])
    if filter.natures:
        yield _c.nature.in_([str(nature) for nature in filter.natures])
    if filter.severity:
        yield _c.severity >= int(filter.severity)
    if filter.standing:
        yield _c.latest >= _STANDS
    if name := storable(filter.part).lower():
        part, aliases = sa.func.lower(_c.part), sa.func.lower(_c.aliases)
        is_alias = aliases.contains(_joined([name]), autoescape=True)
        yield (part == name) | part.startswith(f"{name}:", autoescape=True) | is_alias
