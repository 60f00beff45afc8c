"""Ranks the nodes from what the store holds."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import fields, replace

import numpy as np
import sqlalchemy as sa

from racktel.errors import ConfigError
from racktel.jobs.identity import hosts_of, short_host
from racktel.jobs.model import JobFilter, Rights
from racktel.jobs.nodes.faults import NodePast
from racktel.jobs.nodes.model import JobLink, NodeHealth, NodeSettings, NodeVerdict
from racktel.jobs.nodes.slowness import Pace, paces
from racktel.jobs.nodes.verdicts import Judged, judge
from racktel.jobs.records import same_cluster
from racktel.jobs.storage import comparisons
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.node_pasts import PastReader
from racktel.jobs.storage.queries import Search, covered, unindexed
from racktel.jobs.storage.schema import events, hosts, jobs
from racktel.jobs.storage.writing import chunks

USUAL_SECONDS = 30 * 86400
_AHEAD_SECONDS = 3600  # a node's clock may be ahead of ours
_CONDITIONS = ("since", "until", "cluster", "host", "rights")
_FEW_HOSTS = 100
_EXAMPLES = 5
# A ranking that took long is used again, so that all who ask get a tenth of a core at most.
_COSTLY_SECONDS, _REST_FACTOR = 1.0, 10


class NodeRanking:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._ranking = threading.Lock()
        self._kept: tuple[float, NodeSettings, list[Judged]] | None = None

    def nodes(
        self,
        filter: JobFilter,
        wanted: Sequence[str],
        verdicts: Collection[NodeVerdict],
        settings: NodeSettings,
        now: float | None,
    ) -> list[NodeHealth]:
        _check(filter)
        names = {short_host(name) for name in (*wanted, filter.host) if name}
        until = (time.time() if now is None else now) if filter.until is None else filter.until
        since = until - USUAL_SECONDS if filter.since is None else filter.since
        if since > until:
            raise ConfigError("the time to look at ends before it begins")
        latest = until + _AHEAD_SECONDS if filter.until is None and now is None else until

        def rank() -> list[Judged]:
            with self._database.reading() as connection:
                few = sorted(names) if len(names) <= _FEW_HOSTS else []
                return _ranked(connection, since, until, latest, few, settings)

        is_usual = (filter.since, filter.until, now) == (None, None, None)
        found = (
            self._shared(rank, settings)
            if is_usual and not 0 < len(names) <= _FEW_HOSTS
            else rank()
        )
        found = [
            one
            for one in found
            if (not names or one.health.host in names)
            and (not verdicts or one.health.verdict in verdicts)
            and same_cluster(one.health.cluster, filter.cluster)
        ]
        with self._database.reading() as connection:
            if filter.rights:
                used = _used(connection, JobFilter(since=since, until=latest, rights=filter.rights))
                found = [one for one in found if _is_among(one.health, used)]
            return [*_with_examples(connection, found, filter.rights)]

    def _shared(self, rank: Callable[[], list[Judged]], settings: NodeSettings) -> list[Judged]:
        with self._ranking:
            if self._kept and time.monotonic() < self._kept[0] and self._kept[1] == settings:
                return self._kept[2]
            began = time.thread_time()
            found = rank()
            took = time.thread_time() - began
            expiry = time.monotonic() + _REST_FACTOR * took
            self._kept = (expiry, settings, found) if took > _COSTLY_SECONDS else None
            return found


def _check(filter: JobFilter) -> None:
    for field in fields(filter):
        if field.name not in _CONDITIONS and getattr(filter, field.name):
            raise ConfigError(f"nodes are judged by all their jobs, and not by `{field.name}`")


class _Numbers:
    """Gives each node a number. Data that names no cluster is of the only one that has the host."""

    def __init__(self, seen: Iterable[tuple[str, str]]) -> None:
        self.places: list[tuple[str, str]] = []  # each number's host and cluster
        self._numbers: dict[tuple[str, str], int] = {}
        self._clusters: dict[str, set[str]] = defaultdict(set)
        for host, cluster in seen:
            if cluster:
                self._clusters[host].add(cluster.lower())

    def of(self, cluster: str, host: str) -> int:
        known, cluster = self._clusters[host], cluster.lower()
        if cluster and not known:  # only accounting names it
            known.add(cluster)
            if (number := self._numbers.pop((host, ""), None)) is not None:
                self._numbers[host, cluster], self.places[number] = number, (host, cluster)
        place = host, cluster or (min(known) if len(known) == 1 else "")
        if place not in self._numbers:
            self._numbers[place] = len(self.places)
            self.places.append(place)
        return self._numbers[place]


def _ranked(
    connection: sa.Connection,
    since: float,
    until: float,
    latest: float,
    few: Sequence[str],
    settings: NodeSettings,
) -> list[Judged]:
    reporting = sa.select(hosts.c.name, hosts.c.cluster, hosts.c.last_seen)
    with_events = sa.select(events.c.host, events.c.cluster).distinct()
    if few:
        reporting = reporting.where(hosts.c.name.in_(few))
        with_events = with_events.where(events.c.host.in_(few))
    heard = connection.execute(reporting).all()
    compared, places = comparisons.read(connection, since, latest, few)
    named = ((row[0], row[1]) for row in (*heard, *connection.execute(with_events)))
    numbers = _Numbers([*places, *named])
    renumbered = np.array([numbers.of(cluster, host) for host, cluster in places], np.int32)
    compared = compared._replace(nodes=renumbered[compared.nodes])
    for host, cluster, last_seen in heard:
        if last_seen >= since:
            numbers.of(cluster, host)
    pasts = PastReader(connection, since, latest, few, numbers.of).read()
    speeds = paces(compared, len(numbers.places), settings)
    unseen, clean = Pace(0, False), NodePast()
    found = (
        judge(host, cluster, speeds.get(node, unseen), pasts.get(node, clean), until, settings)
        for node, (host, cluster) in enumerate(numbers.places)
        if not few or host in few
    )
    return sorted(found, key=lambda one: one.rank)


def _used(connection: sa.Connection, filter: JobFilter) -> dict[str, set[str]]:
    """The hosts of the matching jobs, each with the clusters that those name."""
    query = sa.select(jobs.c.cluster, jobs.c.nodelist).where(
        *Search(connection, filter, "-start").where
    )
    used: dict[str, set[str]] = {}
    for cluster, nodelist in connection.execute(query.distinct()):
        for host in hosts_of(nodelist):
            used.setdefault(host, set()).add(cluster)
    return used


def _is_among(node: NodeHealth, used: dict[str, set[str]]) -> bool:
    return any(same_cluster(node.cluster, cluster) for cluster in used.get(node.host, ()))


def _with_examples(
    connection: sa.Connection, found: list[Judged], rights: Rights | None
) -> Iterator[NodeHealth]:
    query = sa.select(jobs.c.key, jobs.c.id)
    if rights:
        query = query.where(covered(rights, lambda column: unindexed(connection, column)))
    keys = sorted({key for one in found for key in one.examples})
    shown = {
        key: JobLink(key, id)
        for some in chunks(keys)
        for key, id in connection.execute(query.where(jobs.c.key.in_(some)))
    }
    for one in found:
        links = [shown[key] for key in dict.fromkeys(one.examples) if key in shown]
        yield replace(one.health, examples=tuple(links[:_EXAMPLES])) if links else one.health
