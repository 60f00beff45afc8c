"""Finds the runs that a job is compared with: its owner's, and its application's."""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from racktel.jobs.advice import usual
from racktel.jobs.advice.model import Advice, Guidance, Usual
from racktel.jobs.advice.similar import is_same_work
from racktel.jobs.advice.sizing import PastRun, advise
from racktel.jobs.analysis.conditions import figure_of
from racktel.jobs.analysis.demand import demand_of, has_finished, is_whole_node
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.model import ENDED, WELL_COVERED, Job, Rights
from racktel.jobs.packing import unpack
from racktel.jobs.records import Record
from racktel.jobs.storage.queries import covered
from racktel.jobs.storage.rows import job_in
from racktel.jobs.storage.schema import jobs

MAX_SEARCHED = 50_000  # of a user's runs, or of an application's
_NEWEST, _LARGEST = 100, 10  # of those that are comparable, and by each measure
_WEEK, _USUAL_WEEKS = 7 * 86400, 13
_c = jobs.c
_MEASURES = (
    _c.runtime,
    _c.mem_hwm,
    _c.max_rss,
    _c.memory_efficiency * _c.memory,
    _c.cpu_efficiency * _c.cpus,
    _c.gpu_efficiency * _c.gpus,
    sa.case((_c.state == "OUT_OF_MEMORY", _c.memory)),
)


def guidance(
    connection: sa.Connection, job: Job, rules: Rules, rights: Rights | None = None
) -> Guidance:
    if job.start is None:
        return Guidance()
    owners = _of_the_owner(job)
    if rights and not rights.owns(job):  # a leader may not see their runs in other accounts
        owners &= covered(rights, lambda column: column)
    is_advised = job.end is not None and rules.site.advice.enabled
    return Guidance(
        _advice(connection, job, owners, rules) if is_advised else None,
        _usual(connection, job, owners, rules.site.advice.least_users) if job.application else None,
    )


def _of_the_owner(job: Job) -> sa.ColumnElement[bool]:
    if job.user:
        return _c.user == job.user
    return (_c.user == "") & (_c.uid == job.uid) if job.uid is not None else _c.key == job.key


def _in_its_cluster(job: Job) -> sa.ColumnElement[bool]:
    return sa.func.lower(_c.cluster).in_(("", job.cluster.lower())) if job.cluster else sa.true()


def _advice(
    connection: sa.Connection, job: Job, owners: sa.ColumnElement[bool], rules: Rules
) -> Advice:
    settings = rules.site.advice
    start = job.start or 0.0
    same_request = (_c.cpus == job.cpus) & (_c.memory == job.memory)
    same_request &= _c.time_limit == job.time_limit
    query = sa.select(_c.key, _c.name, _c.application, same_request, *_MEASURES).where(
        owners,
        _c.began.between(start - settings.history, start + settings.history),
        _in_its_cluster(job),
        _c.nodes + 0 == job.nodes,  # a sum has no index, and the owner's is the one to use
        _c.start.is_not(None),
        (sa.func.coalesce(_c.gpus, 0) > 0) == bool(job.gpus),
    )
    comparable, alike = [], set()
    for row in connection.execute(query.order_by(_c.began.desc()).limit(MAX_SEARCHED)):
        key, name, application, has_same_request = row[:4]
        if is_same_work(job, name, application or ""):
            alike.add(key)
            comparable.append(row)
        elif has_same_request and job.application and application == job.application:
            comparable.append(row)
    wanted = jobs.select().where(_c.key.in_({job.key, *_telling(comparable)}))
    runs = {}
    for stored in connection.execute(wanted).mappings():
        one, record = job_in(stored), stored["record"] and unpack(stored["record"], Record)
        demand = demand_of(one, record, one.demand)
        is_alike = one.key in alike or one.key == job.key
        runs[one.key] = PastRun(replace(one, demand=demand), demand, has_finished(one), is_alike)
    own = runs.pop(job.key, None) or PastRun(job, demand_of(job, None), False)
    usual_cpus = rules.by_name["memory_overrequest"].settings.whole_node_cpus
    return advise(own, [*runs.values()], settings, is_whole_node(own.job, usual_cpus))


def _telling(rows: Sequence[Sequence[Any]]) -> set[int]:
    """The keys of the newest, and of those that needed most: an array may have thousands."""
    keys = {row[0] for row in rows[:_NEWEST]}
    for place in range(-len(_MEASURES), 0):
        known = ((row[place], row[0]) for row in rows if row[place])
        keys.update(key for _, key in heapq.nlargest(_LARGEST, known))
    return keys


def _usual(
    connection: sa.Connection, job: Job, owners: sa.ColumnElement[bool], least_users: int
) -> Usual | None:
    """Each user counts once. The span moves by weeks, so no run can be told by its leaving it."""
    week = (job.start or 0.0) // _WEEK
    is_cpu_seen = _c.unmeasured_core_hours <= (1 - WELL_COVERED) * _c.core_hours
    is_gpu_seen = _c.unmeasured_gpu_hours <= (1 - WELL_COVERED) * _c.gpu_hours
    columns: dict[str, sa.ColumnElement[Any]] = {name: _c[name] for name in usual.FIGURES}
    for name in "cpu_efficiency", "memory_efficiency", "mem_hwm", "gpu_efficiency":
        columns[name] = sa.case((is_gpu_seen if name[:3] == "gpu" else is_cpu_seen, _c[name]))
    finished = sa.select(_c.user, *(column.label(name) for name, column in columns.items())).where(
        _c.application == job.application,
        _c.began.between((week - _USUAL_WEEKS) * _WEEK, (week + 1) * _WEEK),
        _in_its_cluster(job),
        (_c.state + "").in_(("COMPLETED", ENDED)),  # likewise, to use the application's index
        (sa.func.coalesce(_c.gpus, 0) > 0) == bool(job.gpus),
        _c.key != job.key,
    )
    finished = finished.order_by(_c.began.desc()).limit(MAX_SEARCHED)
    runs = finished.where(_c.user.not_in(("", job.user))).subquery()
    means = sa.select(*(sa.func.avg(runs.c[name]) for name in columns)).group_by(runs.c.user)
    rows = [tuple(row) for row in connection.execute(means)]
    users, least = len(rows) // least_users * least_users, least_users
    if not users:
        rows = [row[1:] for row in connection.execute(finished.where(owners))]
        users, least = 1, usual.LEAST_OWN_RUNS
    figures = []
    for place, name in enumerate(columns):
        if len(values := [float(row[place]) for row in rows if row[place] is not None]) >= least:
            figures.append(usual.usual_figure(name, values, figure_of(job, name)))
    return Usual(job.application, users, tuple(figures)) if figures else None
