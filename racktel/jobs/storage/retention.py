"""Takes out what has grown old."""

from typing import Any

import sqlalchemy as sa

from racktel.jobs.analysis.analyse import SILENT_SECONDS
from racktel.jobs.model import RUNNING, UNKNOWN
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.schema import hosts, jobs, timelines, tracks
from racktel.jobs.storage.writing import delete

_HOSTS_KEPT = 30 * 86400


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
        plotted = sa.select(jobs.c.key).where(jobs.c.raw_id.in_(_older_tracks(timelines_before)))
        plotted = plotted.where(jobs.c.latest < timelines_before)
        connection.execute(timelines.delete().where(timelines.c.job.in_(plotted)))
        connection.execute(
            tracks.delete().where(tracks.c.raw_id.in_(_older_tracks(timelines_before)))
        )
    return deleted


def _older_tracks(before: float) -> sa.Select[Any]:
    """The ids that have no later sample on any host."""
    other = tracks.alias()
    later = sa.exists().where(other.c.raw_id == tracks.c.raw_id, other.c.latest >= before)
    return sa.select(tracks.c.raw_id).where(tracks.c.latest < before, ~later).correlate(None)


def note_silence(database: Database, now: float) -> None:
    silent = jobs.update().where(
        jobs.c.state == RUNNING, jobs.c.record.is_(None), jobs.c.last_seen < now - SILENT_SECONDS
    )
    with database.writing() as connection:
        database.lock_all_jobs(connection)
        connection.execute(silent.values(state=UNKNOWN))
    with database.writing() as connection:
        connection.execute(hosts.delete().where(hosts.c.last_seen < now - _HOSTS_KEPT))
