"""Surveys file systems where their uses or their servers' events have changed.

Like a job's summary, a survey holds no lock, and is saved only if nobody else got to it first.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sqlalchemy as sa

from racktel.errors import describe
from racktel.jobs.analysis.contention.blame import STORAGE_PARTS
from racktel.jobs.analysis.contention.model import ContentionSettings
from racktel.jobs.analysis.contention.survey import RunUse, Surveyed, survey
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.events.model import Event, EventFilter, Nature
from racktel.jobs.packing import pack
from racktel.jobs.records import same_cluster
from racktel.jobs.storage import events
from racktel.jobs.storage.database import Database, StoreError
from racktel.jobs.storage.file_system_uses import BLOCK, LOOK_AHEAD, LOOK_BACK, use_in
from racktel.jobs.storage.schema import file_system_uses, involvements, jobs, slowdowns, surveys_due
from racktel.jobs.storage.writing import ask_for_summaries, chunks

_MOST_EVENTS = 2000  # of one type of part in a survey's time


def survey_due(
    database: Database, rules: Rules, seconds: float = math.inf, problems: list[str] | None = None
) -> int:
    """Works for about that long at most, on what has waited longest. Returns how many it did.

    With `problems`, a survey that fails is noted there and given up, and the others go on.
    """
    rule = rules.by_name.get("storage_contention")
    settings = rule.settings if rule else ContentionSettings()
    due, began, done = surveys_due.c, time.monotonic(), 0
    query = sa.select(due.file_system, due.block).group_by(due.file_system, due.block)
    with database.reading() as connection:
        waiting = connection.execute(query.order_by(sa.func.min(due.key))).all()
    for name, block in waiting:
        try:
            _survey_block(database, name, block, settings)
        except Exception as error:
            if problems is None or isinstance(error, StoreError):
                raise
            problems.append(f"cannot survey {name}: {describe(error)}")
            with database.writing() as connection:
                connection.execute(surveys_due.delete().where(_at(surveys_due, name, block)))
        done += 1
        if time.monotonic() - began > seconds:
            break
    return done


def _at(table: sa.Table, name: str, block: int) -> sa.ColumnElement[bool]:
    return (table.c.file_system == name) & (table.c.block == block)


def _survey_block(database: Database, name: str, block: int, settings: ContentionSettings) -> None:
    asked = sa.select(surveys_due.c.key).where(_at(surveys_due, name, block))
    wanted = block * BLOCK, (block + 1) * BLOCK
    window = wanted[0] - LOOK_BACK, wanted[1] + LOOK_AHEAD
    with database.reading() as connection:
        keys = set(connection.scalars(asked))
        rows = _uses(connection, name, wanted, window)
        known = _events(connection, window) if len(rows) > 1 else []
    with np.errstate(all="ignore"):
        found = [*_by_cluster(name, rows, known, window, wanted, settings)]
    with database.writing() as connection:
        database.lock_jobs(connection, [f"survey of {name}"])
        if keys and keys <= set(connection.scalars(asked)):
            for some in chunks(sorted(keys)):
                connection.execute(surveys_due.delete().where(surveys_due.c.key.in_(some)))
            _save(connection, name, block, found)


def _uses(
    connection: sa.Connection, name: str, wanted: tuple[int, int], window: tuple[int, int]
) -> Sequence[Any]:
    own = file_system_uses.c

    def during(since: float, until: float) -> sa.ColumnElement[bool]:
        return (own.file_system == name) & (own.until > since) & (own.since < until)

    if not connection.scalar(sa.select(sa.exists().where(during(*wanted)))):
        return []
    query = sa.select(own.job, own.data, jobs.c.user, jobs.c.cluster, jobs.c.simulated)
    query = query.join(jobs, jobs.c.key == own.job).where(during(*window))
    return connection.execute(query.order_by(jobs.c.began, jobs.c.raw_id)).all()


def _events(connection: sa.Connection, window: tuple[int, int]) -> list[Event]:
    wanted = EventFilter(
        since=window[0], until=window[1], natures=(Nature.HARDWARE, Nature.UNCLEAR)
    )
    return [
        event
        for part in STORAGE_PARTS
        for event in events.search(connection, replace(wanted, part=part), _MOST_EVENTS)
    ]


def _by_cluster(
    name: str,
    rows: Sequence[Any],
    known: list[Event],
    window: tuple[int, int],
    wanted: tuple[int, int],
    settings: ContentionSettings,
) -> Iterator[Surveyed]:
    """Two clusters may each have a file system of that name."""
    runs = [(r.cluster, RunUse(r.job, r.user, use_in(name, r.data), r.simulated)) for r in rows]
    for cluster in sorted({row.cluster.lower() for row in rows} - {""}) or [""]:
        own = [run for theirs, run in runs if same_cluster(theirs, cluster)]
        for slowdown, involved in survey(own, known, window, wanted, settings):
            yield Surveyed(replace(slowdown, cluster=cluster), involved)


def _save(connection: sa.Connection, name: str, block: int, found: list[Surveyed]) -> None:
    place = {"file_system": name, "block": block}
    connection.execute(slowdowns.delete().where(_at(slowdowns, name, block)))
    for slowdown, _ in found:
        times = {"since": slowdown.since, "until": slowdown.until}
        connection.execute(slowdowns.insert(), place | times | {"data": pack(slowdown)})
    query = sa.select(involvements.c.job, involvements.c.data).where(_at(involvements, name, block))
    old = {(row.job, row.data) for row in connection.execute(query)}
    new = {(key, pack(one)) for _, involved in found for key, one in involved.items()}
    if old == new:
        return
    connection.execute(involvements.delete().where(_at(involvements, name, block)))
    if new:
        rows = [place | {"job": key, "data": data} for key, data in sorted(new)]
        connection.execute(involvements.insert(), rows)
    # A job that is newly in or out is blamed wrongly until its turn; the others' figures can wait.
    turned = {key for key, _ in old} ^ {key for key, _ in new}
    for every, urgent in (turned, True), ({key for key, _ in old ^ new} - turned, False):
        for keys in chunks(sorted(every)):
            changed = connection.scalars(sa.select(jobs.c.raw_id).where(jobs.c.key.in_(keys)))
            ask_for_summaries(connection, set(changed), urgent)
