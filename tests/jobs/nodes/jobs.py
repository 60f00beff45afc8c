"""Parallel jobs on the nodes n1 to n6, one after another."""

from racktel.model.batch import Batch
from tests.job_data import START, job_batches, record

NOW = START + 86400
_SECONDS = 360


def run(store, number, shows, user=None, hosts=None, resource=None, cluster=""):
    """`shows` gives a host's busy cores, of 16, and more series for the seconds gone by."""
    hosts = hosts or [f"n{n}" for n in range(1 + number % 2, 7)]
    id, start = str(number + 1), 400 * number
    fields = {"user": user or f"user{number}", "nodelist": ",".join(hosts), "cpus": 16 * len(hosts)}
    store.add_records([record(id, start, start + _SECONDS, cluster=cluster, **fields)])
    batches = job_batches(
        id,
        hosts,
        cores=lambda host, _: shows(host, 0)[0],
        more=lambda host, elapsed: shows(host, elapsed)[1],
        start=START + start,
        steps=4,
        interval=_SECONDS / 4,
        resource=resource,
    )
    store.add_batch(Batch.join(batches))


def clock(hertz, model="new"):
    return {
        ("node_cpu_scaling_frequency_hertz", ("cpu", "0")): hertz,
        ("system.cpu.info", ("model", model)): 1,
    }


def sleeping(host, elapsed):
    """The others sleep while n4 does its part at nine tenths of their speed."""
    return (15 if host == "n4" else 13.5), {}


def spinning(host, elapsed):
    return 16, clock(2.7e9 if host == "n4" else 3e9)


def sound(host, elapsed):
    return 16, clock(3e9)


def verdicts(store, **more):
    store.settle()
    return {one.host: one.verdict for one in store.nodes(**{"now": NOW} | more)}


def accused(store, **more):
    return {host: one for host, one in verdicts(store, **more).items() if one in ("slow", "faulty")}
