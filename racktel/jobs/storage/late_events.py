"""Has jobs and surveys worked out again when an event that bears on them comes, or ends."""

from collections.abc import Sequence

import sqlalchemy as sa

from racktel.jobs.analysis.contention.blame import EVENT_LAG, EVENT_LEAD, STORAGE_PARTS
from racktel.jobs.events.model import Event, Nature
from racktel.jobs.model import RUNNING
from racktel.jobs.storage.file_system_uses import LOOK_BACK, ask_for_surveys
from racktel.jobs.storage.schema import job_hosts, jobs, slowdowns, tenancies
from racktel.jobs.storage.writing import ask_for_summaries

_NEAR = 900.0  # a node's samples, and so its tenancies, stop a while before a run that lost it

Change = tuple[Event, float, float]  # and the times about which the store now says otherwise


def follow(connection: sa.Connection, host: str, changes: Sequence[Change]) -> None:
    of_jobs = [
        (since, until)
        for event, since, until in changes
        if event.nature is Nature.HARDWARE
        or (event.nature is Nature.PROGRAM and event.job)
        or event.kind == "server_lost"
    ]
    if of_jobs:
        since, until = min(one[0] for one in of_jobs), max(one[1] for one in of_jobs)
        ask_for_summaries(connection, _there(connection, host, since - _NEAR, until + _NEAR))
    for event, since, until in changes:
        if event.part_type in STORAGE_PARTS and event.nature in (Nature.HARDWARE, Nature.UNCLEAR):
            own = slowdowns.c
            query = sa.select(own.file_system, own.since).where(
                own.until >= since - EVENT_LAG - LOOK_BACK,
                own.since <= until + EVENT_LEAD + LOOK_BACK,
            )
            ask_for_surveys(connection, [(name, at, at) for name, at in connection.execute(query)])


def _there(connection: sa.Connection, host: str, since: float, until: float) -> set[str]:
    """Tenancies are by the host's own clock, as its events are, however wrong that is."""
    by_the_host = sa.select(tenancies.c.raw_id).where(
        tenancies.c.host == host, tenancies.c.reported_until >= since, tenancies.c.since <= until
    )
    by_accounting = sa.select(jobs.c.raw_id).where(
        job_hosts.c.host == host,
        jobs.c.key == job_hosts.c.job,
        jobs.c.start <= until,
        (jobs.c.latest >= since) | (jobs.c.state == RUNNING),
    )
    return set(connection.scalars(sa.union(by_the_host, by_accounting))) - {""}
