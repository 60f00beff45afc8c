"""The CPUs and GPUs that the scheduler had to give, as stretches in which they were the same."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from racktel.jobs.records import Capacity
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.schema import capacities

LONGEST_GAP = 1800.0  # between two readings; of a longer one nothing is known

_c = capacities.c


class Available(NamedTuple):
    """In the part of a period that readings cover."""

    seconds: float
    cpu_seconds: float
    gpu_seconds: float


def add(database: Database, readings: Sequence[Capacity]) -> None:
    """A reading that comes twice, or late, changes nothing that is known already."""
    if not readings:
        return
    with database.writing() as connection:
        database.lock_jobs(connection, [capacities.name])
        for one in sorted(readings, key=lambda one: one.time):
            _add(connection, one)


def _add(connection: sa.Connection, new: Capacity) -> None:
    own = (_c.cluster == new.cluster.lower()) & (_c.queue == new.queue)
    query = capacities.select().where(own, _c.since <= new.time).order_by(_c.since.desc())
    last = connection.execute(query.limit(1)).first()
    if last and new.time <= last.until:
        return
    if last and new.time - last.until <= LONGEST_GAP:
        longer = capacities.update().where(own, _c.since == last.since).values(until=new.time)
        connection.execute(longer)
        if (last.cpus, last.gpus) == (new.cpus, new.gpus):
            return
    place = {"cluster": new.cluster.lower(), "queue": new.queue}
    stretch = {"since": new.time, "until": new.time, "cpus": new.cpus, "gpus": new.gpus}
    connection.execute(capacities.insert().values(place | stretch))


def expire(connection: sa.Connection, before: float) -> None:
    """With the jobs of that time gone, it would seem to have been idle."""
    connection.execute(capacities.delete().where(_c.until <= before))
    connection.execute(capacities.update().where(_c.since < before).values(since=before))


def clusters(connection: sa.Connection) -> list[str]:
    """Whose state was ever recorded, in lower case."""
    return [*connection.scalars(sa.select(_c.cluster).where(_c.queue == "").distinct())]


def available(
    connection: sa.Connection, edges: Sequence[float], of_queues: bool
) -> dict[tuple[int, str, str], Available]:
    """By the period's place, the cluster and the queue, which is empty for a whole cluster."""
    query = sa.select(_c.cluster, _c.queue, _c.since, _c.until, _c.cpus, _c.gpus).where(
        _c.until > edges[0], _c.since < edges[-1], _c.queue != "" if of_queues else _c.queue == ""
    )
    stretches: dict[tuple[str, str], list[Sequence[float]]] = {}
    for row in connection.execute(query.order_by(_c.cluster, _c.queue, _c.since)):
        stretches.setdefault((row[0], row[1]), []).append(row[2:])
    found = {}
    for place, own in stretches.items():
        since, until, cpus, gpus = np.array(own, np.float64).T
        times, sums = np.column_stack((since, until)).ravel(), []
        for level in 1.0, cpus, gpus:
            steps = np.column_stack((np.zeros_like(since), (until - since) * level)).ravel()
            sums.append(np.diff(np.interp(edges, times, np.cumsum(steps))).tolist())
        for period, amounts in enumerate(zip(*sums, strict=True)):
            if amounts[0] > 0:
                found[period, *place] = Available(*amounts)
    return found
