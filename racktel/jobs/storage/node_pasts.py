"""Reads what has gone wrong on each node: its events, and the jobs that failed on it."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa

from racktel.jobs.events.kinds import REBOOTS
from racktel.jobs.events.model import EventFilter, Nature
from racktel.jobs.identity import hosts_of
from racktel.jobs.model import ENDED
from racktel.jobs.nodes import faults
from racktel.jobs.nodes.faults import Failure, NodePast, Outcomes, Symptom
from racktel.jobs.storage import events
from racktel.jobs.storage.queries import unindexed
from racktel.jobs.storage.schema import events as event_table
from racktel.jobs.storage.schema import hosts as host_table
from racktel.jobs.storage.schema import job_hosts, jobs

_WENT_WELL = ("COMPLETED", ENDED)
_COMMON_CAUSE_SECONDS, _COMMON_CAUSE_HOSTS = 600, 4
# Of unclear events, those that point at the host itself and not at a server or a program.
_OF_THE_HOST = ("host_silent", "unclean_reboot", "link_flap", "disk_timeout", "gpu_error")
_USUAL_SECONDS = 86400  # before a row of failures, to show how often its users' jobs fail
_j, _e = jobs.c, event_table.c


class PastReader:
    """`node_of` takes a cluster and a host. With no `hosts` it reads all."""

    def __init__(
        self,
        connection: sa.Connection,
        since: float,
        until: float,
        hosts: Sequence[str],
        node_of: Callable[[str, str], int],
    ) -> None:
        self._connection, self._since, self._until = connection, since, until
        self._hosts, self._node_of = hosts, node_of
        self._places: dict[int, str] = {}
        self._pasts: dict[int, NodePast] = defaultdict(NodePast)

    def read(self) -> dict[int, NodePast]:
        self._read_events()
        self._read_symptoms()
        self._read_crashes()
        for node, past in [*self._pasts.items()]:
            if len(faults.breakdowns(past)) >= faults.REPEATEDLY:
                past.good_ends = self._good_ends(node, self._places[node])
        self._read_failures()
        return self._pasts

    def _past(self, cluster: str, host: str) -> NodePast:
        self._places[node := self._node_of(cluster, host)] = host
        return self._pasts[node]

    def _read_events(self) -> None:
        def search(hosts: Sequence[str], **more: Any) -> set[str]:
            wanted = EventFilter(hosts, since=self._since, until=self._until, **more)
            found = events.search(self._connection, wanted, None)
            for event in found:
                past = self._past(event.cluster, event.host)
                past.events.append(event)
                past.simulated |= event.simulated
            return {event.host for event in found if not event.lasting}

        if with_errors := sorted(search(self._hosts, natures=[Nature.HARDWARE])):
            search(with_errors, kinds=REBOOTS)
            search(with_errors, natures=[Nature.RECOVERY])

    def _read_symptoms(self) -> None:
        # Wear goes on for years, so only silence keeps a node from being called ok.
        stands = (_e.kind == "host_silent") & (_e.latest > self._until)
        query = sa.select(_e.cluster, _e.host, sa.func.min(_e.summary).label("summary"))
        query = query.add_columns(sa.func.sum(_e["count"]).label("times"))
        query = query.add_columns(sa.func.max(sa.case((stands, 1), else_=0)).label("stands"))
        query = query.where(_e.latest >= self._since, _e.time <= self._until)
        query = query.where((_e.nature == Nature.WEAR.value) | _e.kind.in_(_OF_THE_HOST))
        if self._hosts:
            query = query.where(_e.host.in_(self._hosts))
        for row in self._connection.execute(query.group_by(_e.host, _e.cluster, _e.kind)):
            symptom = Symptom(row.summary, int(row.times), bool(row.stands))
            self._past(row.cluster, row.host).symptoms.append(symptom)

    def _read_crashes(self) -> None:
        """Nodes that fail together have lost their power, their switch or the controller."""
        query = sa.select(_j.latest, _j.key, _j.user, _j.cluster, _j.failed_node, _j.nodelist)
        query = query.where(_j.state == "NODE_FAIL", self._ended_then()).order_by(_j.latest)
        found = self._connection.execute(query).all()
        times = [row.latest for row in found]
        named = [hosts_of(row.failed_node or row.nodelist) for row in found]
        failed = [next(iter(hosts)) if len(hosts) == 1 else "" for hosts in named]
        for row, host in zip(found, failed, strict=True):
            first = bisect_left(times, row.latest - _COMMON_CAUSE_SECONDS)
            last = min(bisect_right(times, row.latest + _COMMON_CAUSE_SECONDS), first + 1000)
            if host and len({*failed[first:last]}) < _COMMON_CAUSE_HOSTS:
                self._past(row.cluster, host).crashes.append(Failure(row.key, row.latest, row.user))

    def _ended_then(self) -> sa.ColumnElement[bool]:
        return unindexed(self._connection, _j.latest).between(self._since, self._until)

    def _on(self, host: Any, *columns: Any) -> sa.Select[Any]:
        joined = job_hosts.join(jobs, _j.key == job_hosts.c.job)
        return sa.select(*columns).select_from(joined).where(job_hosts.c.host == host)

    def _state_is(self, *states: str) -> sa.ColumnElement[bool]:
        return unindexed(self._connection, _j.state).in_(states)

    def _good_ends(self, node: int, host: str) -> list[float]:
        query = self._on(host, _j.cluster, _j.latest)
        query = query.where(self._state_is(*_WENT_WELL), self._ended_then())
        found = self._connection.execute(query)
        return [row.latest for row in found if self._node_of(row.cluster, host) == node]

    def _read_failures(self) -> None:
        """Of each node on which every job has failed for a while."""
        rows: dict[tuple[int, str], list[sa.Row[Any]]] = defaultdict(list)
        for row in self._connection.execute(self._failed_lately()):
            rows[self._node_of(row.cluster, row.host), row.host].append(row)
        outcomes = cache(self._outcomes)
        for (node, host), own in rows.items():
            if len({row.user for row in own}) < faults.LEAST_FAILING_USERS:
                continue
            last_good = max(self._good_ends(node, host), default=0.0)
            own = [row for row in own if row.latest > last_good]
            # A node that was in all of the same jobs is as likely to blame.
            if not own or len(set.intersection(*(hosts_of(row.nodelist) for row in own))) > 1:
                continue
            since = min(row.latest for row in own) // 3600 * 3600
            meanwhile, usually = outcomes(since), outcomes(since - _USUAL_SECONDS)
            past = self._pasts[node]
            past.failures = [Failure(row.key, row.latest, row.user) for row in own]
            past.simulated |= any(row.simulated for row in own)
            past.odds = faults.odds_of_failing(Counter(row.user for row in own), meanwhile, usually)

    def _failed_lately(self) -> sa.Select[Any]:
        """Keys rise with time nearly always, so the index finds each host's last good job."""
        names = sa.select(host_table.c.name).distinct()
        hosts = (
            names.where(host_table.c.name.in_(self._hosts)) if self._hosts else names
        ).subquery()
        good = self._on(hosts.c.name, job_hosts.c.job)
        good = good.where(
            self._state_is(*_WENT_WELL), unindexed(self._connection, _j.latest) <= self._until
        )
        newest = good.order_by(job_hosts.c.job.desc()).limit(1).correlate(hosts).scalar_subquery()
        marks = sa.select(hosts.c.name, sa.func.coalesce(newest, -1).label("key")).cte("marks")
        marks = marks.prefix_with("MATERIALIZED")
        columns = _j["key", "latest", "user", "cluster", "nodelist", "simulated"]
        query = self._on(marks.c.name, job_hosts.c.host, *columns).join(marks, sa.true())
        return query.where(
            job_hosts.c.job > marks.c.key, self._state_is("FAILED"), self._ended_then()
        )

    def _outcomes(self, since: float) -> dict[str, Outcomes]:
        """By user."""
        failed = sa.func.sum(sa.case((_j.state == "FAILED", 1), else_=0))
        user = unindexed(self._connection, _j.user)
        query = sa.select(user, failed, sa.func.count()).group_by(user)
        query = query.where(
            _j.latest.between(since, self._until), self._state_is("FAILED", *_WENT_WELL)
        )
        return {row[0]: Outcomes(int(row[1]), row[2]) for row in self._connection.execute(query)}
