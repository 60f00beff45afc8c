"""Made-up jobs as the node tier reports them, and a PostgreSQL to keep them in."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from racktel.jobs.records import Record
from racktel.model.batch import Batch
from racktel.model.hostlist import expand_hosts
from racktel.model.layout import Layout
from racktel.model.resource import Resource
from racktel.model.series import Metric, Scope, Series
from racktel.model.signal import Signal
from tests.support import eventually, unavailable

GIB = 2**30
START = float(int(time.time()) - 3600)

_layouts = {}


def batch(resource, at, values, start=0):
    """`values` maps a metric name, or (name, labels as pairs...), to a number."""
    keys = tuple((key,) if isinstance(key, str) else key for key in values)
    if keys not in _layouts:
        series = (Series.number(Metric.counter(name), tuple(rest), True) for name, *rest in keys)
        _layouts[keys] = Layout(Scope("test"), series)
    numbers = np.array([*values.values()], np.float64).view(np.uint64)
    frame = _layouts[keys].frame(numbers, round(at * 1e6) * 1000, round(start * 1e9))
    return Batch(Signal.METRICS, [(Resource.of(resource), frame)])


def job_batches(
    id="7",
    hosts=("n1", "n2"),
    cores=lambda host, share: 15.5,
    memory=lambda host, share: 8 * GIB,
    more=lambda host, elapsed: {},
    start=START,
    steps=40,
    interval=30,
    ended=True,
    resource=None,
):
    """A job with 16 cores and 32 GiB a node. `share` is how much of its time has passed."""
    batches = []
    for host in hosts:
        used = 0.0
        for step in range(steps + 1):
            used += cores(host, (step - 0.5) / steps) * interval if step else 0
            values = {
                ("job.info", ("user", "user1"), ("uid", 1000), ("shared", "false")): 1,
                "job.start_time": start,
                "job.cpu.time": used,
                "job.cpu.count": 16,
                "job.memory.usage": memory(host, step / steps),
                "job.memory.limit": 32 * GIB,
                **more(host, step * interval),
            }
            if ended and step == steps:
                values["job.end_time"] = start + steps * interval
            about = {"host.name": host, "job.id": id, **(resource or {})}
            batches.append(batch(about, start + step * interval, values))
    return batches


def stored(store, batches, id="7"):
    store.add_batch(Batch.join(batches))
    store.settle()
    return store.job(id)


@contextlib.contextmanager
def postgres(syncs=False):
    """A real server on a socket of its own. Yields a function that gives a new database's URL."""
    import psycopg

    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or unavailable("postgresql")
    folder = tempfile.mkdtemp(prefix="racktel-pg")
    options = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    if os.geteuid() == 0:  # it refuses to run as root
        shutil.chown(folder, "nobody")
        options["user"] = "nobody"
    initdb = [found[-1], "-D", "data", "-U", "racktel", "-A", "trust", "-E", "UTF8", "--no-sync"]
    subprocess.run([*initdb, "--no-locale"], check=True, **options)
    command = [found[-1].with_name("postgres"), "-D", "data", "-k", folder, "-h", ""]
    server = subprocess.Popen(command if syncs else [*command, "-F"], **options)
    names = (f"jobs{number}" for number in range(10**6))

    def connect():
        with contextlib.suppress(psycopg.OperationalError):
            return psycopg.connect(host=folder, user="racktel", dbname="postgres", autocommit=True)

    def new_database():
        name = next(names)
        with eventually(connect) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql://racktel@/{name}?host={folder}"

    new_database.server = server
    try:
        yield new_database
    finally:
        server.send_signal(2)  # SIGTERM would wait for clients
        server.wait(60)
        shutil.rmtree(folder)


def reports(id, host, moments, values, start=None, end=None, resource=None):
    """A job as the `jobs` receiver reports it at those moments, in seconds after START.

    `values` gives its series for the seconds since its start. The last report has the `end`.
    """
    moments = list(moments)
    start = moments[0] if start is None else start
    about = {"host.name": host, "job.id": id, **(resource or {})}
    batches = []
    for at in moments:
        own = {"job.start_time": START + start, **values(at - start)}
        if end is not None and at == moments[-1]:
            own["job.end_time"] = START + end
        batches.append(batch(about, START + at, own))
    return batches


def working(cores, cpus, shared=lambda elapsed: False, more=lambda elapsed: {}):
    return lambda elapsed: {
        ("job.info", ("shared", str(shared(elapsed)).lower())): 1,
        "job.cpu.time": cores * elapsed,
        "job.cpu.count": cpus,
        **more(elapsed),
    }


def record(id="7", start=0, end=1200, **fields):
    """Its times are in seconds after START."""
    usual = {"raw_id": id, "state": "COMPLETED", "nodelist": "n1", "exact_times": True} | fields
    usual.setdefault("nodes", len(expand_hosts(usual["nodelist"])))
    return Record(id, start=START + start, end=None if end is None else START + end, **usual)


def codes(job):
    return [finding.code for finding in job.findings]
