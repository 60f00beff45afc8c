"""Runs whose totals can be worked out on paper."""

from datetime import UTC, datetime

from racktel.jobs.model import JobFilter
from racktel.jobs.records import Record


def at(text, zone=UTC):
    return datetime.fromisoformat(text).replace(tzinfo=zone).timestamp()


def run(id, start, hours, busy=None, cpus=10, **fields):
    """`busy` is the share of its CPUs that it used, if accounting knows; `hours` None: it runs."""
    start = at(start) if isinstance(start, str) else start
    usual = {"user": "user1", "account": "a", "queue": "q", "cluster": "c", "nodes": 1}
    usual |= {"submit": start, "start": start, "cpus": cpus, "state": "RUNNING"}
    if hours is not None:
        usual |= {"end": start + hours * 3600, "state": "COMPLETED"}
    if busy is not None:
        usual["cpu_seconds"] = busy * cpus * (hours * 3600 - fields.get("suspended", 0))
    return Record(str(id), str(id), exact_times=True, **usual | fields)


def figures(store, by, *names, now=None, compare=False, zone=UTC, **conditions):
    """By the row's keys, joined with commas."""
    by = by.split(",")
    report = store.report(JobFilter(**conditions), by, zone=zone, now=now, compare=compare)
    found = {",".join(row[key] for key in by): [row[n] for n in names] for row in report.rows}
    assert len(found) == len(report.rows)
    return {key: own if len(names) > 1 else own[0] for key, own in found.items()}
