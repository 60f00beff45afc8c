"""Takes out what has grown old."""

from typing import Any

import sqlalchemy as sa

from racktel.jobs.analysis.analyse import SILENT_SECONDS
from racktel.jobs.model import RUNNING, UNKNOWN, Job
from racktel.jobs.storage import capacity, lustre_targets
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.rows import job_in
from racktel.jobs.storage.schema import (
    dropped_samples,
    file_system_uses,
    hosts,
    jobs,
    slowdowns,
    tenancies,
    timelines,
    tracks,
)
from racktel.jobs.storage.writing import ask_for_summaries, chunks, delete
from racktel.jobs.tracks import NODE_PERIOD, NODE_PREFIX

_HOSTS_KEPT = 30 * 86400
_DROPPED_KEPT = 86400  # after the last of an id's was stored


def expire(database: Database, jobs_before: float, timelines_before: float) -> int:
    timelines_before = max(jobs_before, timelines_before)
    old = sa.select(jobs.c.key, jobs.c.nodelist).where(jobs.c.latest < jobs_before)
    deleted = 0
    while True:  # in pieces, so that other writers get their turns
        with database.writing() as connection:
            database.lock_all_jobs(connection)
            found = connection.execute(old.where(jobs.c.state != RUNNING).limit(1000))
            nodelists = {row.key: row.nodelist for row in found}
            delete(connection, nodelists)
        deleted += len(nodelists)
        if not nodelists:
            break
    with database.writing() as connection:
        database.lock_all_jobs(connection)
        _expire_samples(connection, timelines_before)
        capacity.expire(connection, jobs_before)
        lustre_targets.expire(connection, timelines_before)
        connection.execute(slowdowns.delete().where(slowdowns.c.until < jobs_before))
    return deleted


def _expire_samples(connection: sa.Connection, before: float) -> None:
    """What a job needs of its neighbours and its nodes stays as long as its own samples."""
    of_a_node = tracks.c.raw_id.startswith(NODE_PREFIX)
    ids = _older_tracks(before).where(~of_a_node)
    plotted = sa.select(jobs.c.key).where(jobs.c.raw_id.in_(ids), jobs.c.latest < before)
    connection.execute(timelines.delete().where(timelines.c.job.in_(plotted)))
    connection.execute(file_system_uses.delete().where(file_system_uses.c.job.in_(plotted)))
    connection.execute(dropped_samples.delete().where(dropped_samples.c.raw_id.in_(ids)))
    connection.execute(tracks.delete().where(tracks.c.raw_id.in_(ids)))

    def is_needed(host: sa.Column[Any], since: Any, until: Any) -> sa.Exists:
        other, samples = tenancies.alias(), tracks.alias()
        return sa.exists().where(
            other.c.host == host,
            other.c.reported_until > since,
            other.c.since < until,
            samples.c.raw_id == other.c.raw_id,
            samples.c.host == other.c.host,
        )

    latest, own = tracks.c.latest, tenancies.c
    needed = is_needed(tracks.c.host, latest - NODE_PERIOD, latest + NODE_PERIOD)
    connection.execute(tracks.delete().where(latest < before, of_a_node, ~needed))
    needed = is_needed(own.host, own.since, own.reported_until)
    connection.execute(tenancies.delete().where(own.reported_until < before, ~needed))


def _older_tracks(before: float) -> sa.Select[Any]:
    """The ids that have no later sample on any host."""
    other = tracks.alias()
    later = sa.exists().where(other.c.raw_id == tracks.c.raw_id, other.c.latest >= before)
    return sa.select(tracks.c.raw_id).where(tracks.c.latest < before, ~later).correlate(None)


def forget_dropped_samples(database: Database, now: float) -> None:
    """After this, a sample that belongs among them is taken for a repeat."""
    ids = sa.select(dropped_samples.c.raw_id).group_by(dropped_samples.c.raw_id)
    with database.reading() as connection:
        newest = sa.func.max(dropped_samples.c.stored)
        old = connection.scalars(ids.having(newest < now - _DROPPED_KEPT)).all()
    for some in chunks(old, 100):
        with database.writing() as connection:
            connection.execute(dropped_samples.delete().where(dropped_samples.c.raw_id.in_(some)))


def note_silence(database: Database, now: float) -> None:
    silent = (jobs.c.state == RUNNING) & (jobs.c.last_seen < now - SILENT_SECONDS)
    with database.writing() as connection:
        database.lock_all_jobs(connection)
        found = connection.execute(jobs.select().where(silent)).mappings()
        untold = [job for job in map(job_in, found) if not _is_called_silent(job)]
        ask_for_summaries(connection, {job.raw_id for job in untold})
        unaccounted = jobs.update().where(silent, jobs.c.record.is_(None))
        connection.execute(unaccounted.values(state=UNKNOWN))
    with database.writing() as connection:
        connection.execute(hosts.delete().where(hosts.c.last_seen < now - _HOSTS_KEPT))


def _is_called_silent(job: Job) -> bool:
    return any(finding.code == "silent" and finding.until is None for finding in job.findings)
