"""Ranks jobs by their load on each file system, and lists its slowdowns, for one asker."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from racktel.errors import ConfigError
from racktel.jobs.analysis.contention.model import Involvement
from racktel.jobs.analysis.contention.use import OWN, FileSystemUse, latencies
from racktel.jobs.file_systems import (
    DAOS,
    LUSTRE,
    NFS,
    FileSystemLoad,
    JobLoad,
    Slowdown,
    StorageReport,
)
from racktel.jobs.identity import storable
from racktel.jobs.model import RUNNING, JobFilter
from racktel.jobs.packing import unpack
from racktel.jobs.records import same_cluster
from racktel.jobs.storage.file_system_uses import BLOCK, use_in
from racktel.jobs.storage.queries import Search
from racktel.jobs.storage.schema import file_system_uses, involvements, jobs, slowdowns
from racktel.jobs.stretches import Floats

MAX_JOBS, MAX_SLOWDOWNS, MAX_USES = 1000, 20, 100_000
_NOW_SECONDS, _SLOWDOWNS_SECONDS = 900, 86400
_FACTS = "key", "id", "cluster", "user", "account", "name"
_c = file_system_uses.c


class _Asked(NamedTuple):
    connection: sa.Connection
    listed: sa.ColumnElement[bool]  # the jobs that the answer may name
    limit: int
    is_administrator: bool


class _Ranked(NamedTuple):
    whole: FileSystemLoad  # with no jobs
    listed: list[JobLoad]  # the heaviest first


def report(
    connection: sa.Connection, filter: JobFilter, file_system: str, limit: int, now: float
) -> StorageReport:
    if not 1 <= limit <= MAX_JOBS:
        raise ConfigError(f"the number of jobs must be from 1 to {MAX_JOBS:,}")
    until = now if filter.until is None else min(filter.until, now)
    since = until - _NOW_SECONDS if filter.since is None else filter.since
    if since >= until:
        raise ConfigError("`since` must lie in the past, and before `until`")
    earliest = until - _SLOWDOWNS_SECONDS if filter.since is None else since
    whose = Search(connection, replace(filter, since=None, until=None), "-start").unindexed
    asked = _Asked(connection, sa.and_(sa.true(), *whose), limit, filter.rights is None)
    loads = []
    query = sa.select(_c.file_system).distinct().where(_c.until > since, _c.since < until)
    for name in sorted(connection.scalars(query.where(_named(_c.file_system, file_system)))):
        whole, listed = _ranked(asked, name, filter.cluster, since, until)
        if listed:
            loads.append(replace(whole, jobs=tuple(listed[:limit])))
    own = slowdowns.c
    query = sa.select(own.data).where(own.until > earliest, own.since < until)
    query = query.where(_named(own.file_system, file_system)).order_by(own.since.desc())
    if whose:  # only those during which such a job used the file system
        meanwhile = _c.file_system == own.file_system, _c.until > own.since, _c.since < own.until
        query = query.where(sa.exists().where(*meanwhile, jobs.c.key == _c.job, asked.listed))
    found = (
        unpack(data, Slowdown) for data in connection.scalars(query.limit(MAX_SLOWDOWNS)).all()
    )
    shown = [_with_jobs(asked, one) for one in found if same_cluster(one.cluster, filter.cluster)]
    return StorageReport(since, until, tuple(loads), earliest, tuple(shown))


def _named(column: sa.ColumnElement[str], name: str) -> sa.ColumnElement[bool]:
    name = storable(name)
    return column.in_([name, *(f"{k}:{name}" for k in (LUSTRE, NFS, DAOS))]) if name else sa.true()


def _ranked(asked: _Asked, name: str, cluster: str, since: float, until: float) -> _Ranked:
    columns = _c.data, *jobs.c[*_FACTS, "simulated", "state"], asked.listed.label("is_listed")
    query = sa.select(*columns).join(jobs, jobs.c.key == _c.job)
    query = query.where(_c.file_system == name, _c.until > since, _c.since < until)
    rows: list[tuple[Any, bool, bool]] = []
    rates, waits = [], []
    found = asked.connection.execute(query.execution_options(yield_per=1000))
    for row in (row for row in found if same_cluster(row.cluster, cluster)):
        if len(rows) == MAX_USES:
            raise ConfigError(f"over {MAX_USES:,} jobs used {name} then; ask for a shorter time")
        use = use_in(name, row.data)
        means = use.mean(since, until)
        rows.append((row[1:-3], row.simulated, row.is_listed))
        rates.append(means[OWN] * _presence(use, row.state == RUNNING, since, until))
        waits.append(latencies(means))
    table = np.array(rates).reshape(-1, 3)
    totals = np.nansum(table, axis=0)
    shares = np.fmax.reduce(table / np.where(totals > 0, totals, np.nan), axis=1)
    listed = [
        JobLoad(*rows[at][0], *_known([*table[at], shares[at]]), bool(rows[at][1]))  # type: ignore[call-arg]
        for at in np.argsort(-np.nan_to_num(shares, nan=-1), kind="stable").tolist()
        if rows[at][2]
    ]
    metadata, data = (_median(own) for own in np.array(waits).reshape(-1, 2).T)
    unknown = int(np.isnan(table).all(axis=1).sum())
    calls, requests, moved = totals.tolist()
    whole = FileSystemLoad(name, calls, requests, moved, metadata, data, len(rows), unknown, ())
    return _Ranked(whole, listed)


def _presence(use: FileSystemUse, is_running: bool, since: float, until: float) -> float:
    """The share of that time in which it ran, so that jobs' rates add up. A summary lags behind."""
    last = until if is_running else min(use.edges[-1], until)
    return float(last - max(use.edges[0], since)) / (until - since)


def _known(values: Iterable[Any]) -> list[float | None]:
    return [float(value) if np.isfinite(value) else None for value in values]


def _median(values: Floats) -> float | None:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else None


def _with_jobs(asked: _Asked, slowdown: Slowdown) -> Slowdown:
    name, own = slowdown.file_system, involvements.c
    listed = _ranked(asked, name, slowdown.cluster, slowdown.since, slowdown.until).listed
    loads = {load.key: load for load in listed}
    query = sa.select(own.data, *jobs.c[*_FACTS, "simulated"]).join(jobs, jobs.c.key == own.job)
    query = query.where(own.file_system == name, own.block == slowdown.since // BLOCK, asked.listed)
    sides: tuple[list[JobLoad], list[JobLoad]] = [], []
    for row in asked.connection.execute(query.order_by(own.job)):
        one = unpack(row.data, Involvement)
        if one.since == slowdown.since and same_cluster(row.cluster, slowdown.cluster):
            # Its load goes with its timelines, and the verdict stays.
            bare = JobLoad(*row[1:-1], None, None, None, None, row.simulated)  # type: ignore[call-arg]
            sides[one.is_aggressor].append(loads.get(row.key, bare))
    victims, aggressors = (_heaviest(side, asked.limit) for side in sides)
    slowdown = slowdown if asked.is_administrator else replace(slowdown, host="", part="")
    heaviest = _heaviest([load for load in listed if load.share], asked.limit)
    return replace(slowdown, aggressors=aggressors, victims=victims, heaviest=heaviest)


def _heaviest(loads: Sequence[JobLoad], limit: int) -> tuple[JobLoad, ...]:
    return tuple(sorted(loads, key=lambda load: -(load.share or 0))[:limit])
