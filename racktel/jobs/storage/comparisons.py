"""Keeps how each run's nodes compared, in one row a run, so that a month is quick to read."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import numpy as np
import sqlalchemy as sa

from racktel.jobs.analysis.peers import Comparison
from racktel.jobs.model import Job
from racktel.jobs.nodes.model import MEASURES
from racktel.jobs.nodes.slowness import ComparedJob, Comparisons
from racktel.jobs.storage.schema import comparisons, job_hosts

_FORMAT = 1  # host names with spaces between, and for each a row of 16-bit floats
_c = comparisons.c


def row_of(key: int, job: Job, found: Comparison) -> dict[str, object]:
    return {
        "job": key,
        "format": _FORMAT,
        "time": job.end or job.last_seen or 0.0,
        "cluster": job.cluster.lower(),
        "user": job.user or ("" if job.uid is None else f"uid:{job.uid}"),
        "application": job.application,
        "simulated": job.simulated,
        "hosts": " ".join(found.hosts),
        "ratios": found.ratios.clip(0, 10).astype("<f2").tobytes(),
    }


def save(connection: sa.Connection, key: int, job: Job, found: Comparison | None) -> None:
    connection.execute(comparisons.delete().where(_c.job == key))
    if found:
        connection.execute(comparisons.insert(), row_of(key, job, found))


def read(
    connection: sa.Connection,
    since: float,
    until: float,
    hosts: Sequence[str],
) -> tuple[Comparisons, list[tuple[str, str]]]:
    """Of all jobs, or those on `hosts`. Also the host and the cluster of each node's number."""
    query = sa.select(*_c["job", "time", "user", "application", "simulated"])
    query = query.add_columns(_c.cluster, _c.hosts, _c.ratios).where(_c.format == _FORMAT)
    query = query.where(_c.time.between(since, until)).order_by(_c.time.desc(), _c.job.desc())
    if hosts:
        query = query.where(
            _c.job.in_(sa.select(job_hosts.c.job).where(job_hosts.c.host.in_(hosts)))
        )
    jobs, sizes, ratios = [], [], bytearray()
    nodes: list[int] = []
    counter = count()
    numbers: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(counter.__next__))
    for row in connection.execute(query.execution_options(yield_per=5000)):
        key, time, user, application, simulated, cluster, listed, data = row
        names = listed.split(" ")
        if len(data) == 2 * len(MEASURES) * len(names):
            jobs.append(ComparedJob(key, time, user, application, simulated))
            sizes.append(len(names))
            nodes += map(numbers[cluster].__getitem__, names)
            ratios += data
    table = np.frombuffer(ratios, "<f2").reshape(-1, len(MEASURES))
    places = {n: (host, cluster) for cluster, own in numbers.items() for host, n in own.items()}
    found = Comparisons(jobs, np.array(sizes, np.intp), np.array(nodes, np.int32), table)
    return found, [places[number] for number in range(len(places))]
