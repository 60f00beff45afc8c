"""A scheduler's records as metrics, so that they pass through pipelines to the job store."""

from typing import Any

from racktel.engine.polling.readings import Readings
from racktel.jobs.identity import storable
from racktel.jobs.records import Record
from racktel.model.hostlist import expand_hosts
from racktel.model.layout import Frame
from racktel.model.series import Metric

_TEXTS: tuple[str, ...] = (
    "id",
    "name",
    "user",
    "account",
    "queue",
    "state",
    "exit_code",
    "cancelled_by",
)
_TEXTS += ("gpu_types", "failed_node")
INFO = Metric.gauge(
    "slurm.job.info", "", "Always 1", labels=", ".join((*_TEXTS, "uid", "nodelist")), integer=True
)
# By the field of a Record.
_NUMBERS = {
    "submit": Metric.gauge("slurm.job.submit_time", "s", "When it was submitted"),
    "start": Metric.gauge("slurm.job.start_time", "s", "When it started"),
    "end": Metric.gauge("slurm.job.end_time", "s", "When it ended"),
    "time_limit": Metric.gauge("slurm.job.time_limit", "s", "Its time limit, if it has one"),
    "nodes": Metric.gauge("slurm.job.nodes", "{node}", "Nodes", integer=True),
    "cpus": Metric.gauge("slurm.job.cpus", "{cpu}", "CPUs allocated", integer=True),
    "requested_cpus": Metric.gauge("slurm.job.cpus.requested", "{cpu}", "CPUs asked", integer=True),
    "gpus": Metric.gauge("slurm.job.gpus", "{gpu}", "GPUs allocated", integer=True),
    "memory": Metric.gauge("slurm.job.memory.limit", "By", "Memory on all nodes", integer=True),
    "cpu_seconds": Metric.gauge("slurm.job.cpu.time", "s", "CPU time of its finished steps"),
    "max_rss": Metric.gauge("slurm.job.memory.max_rss", "By", "Its largest task", integer=True),
    "energy_joules": Metric.gauge("slurm.job.energy", "J", "Energy, if Slurm measures it"),
    "suspended": Metric.gauge("slurm.job.suspended_time", "s", "How long it was suspended"),
    "used_memory": Metric.gauge(
        "slurm.job.memory.used", "By", "The tasks of its largest step together", integer=True
    ),
    "concurrent_memory": Metric.gauge(
        "slurm.job.memory.concurrent", "By", "Steps that ran side by side, if more", integer=True
    ),
    "concurrent_tasks": Metric.gauge(
        "slurm.job.tasks.concurrent", "{task}", "Steps that ran side by side, if more", integer=True
    ),
    "tasks": Metric.gauge("slurm.job.tasks", "{task}", "Tasks of its widest step", integer=True),
}
ALL = (INFO, *_NUMBERS.values())
_FIELDS = {metric.name: name for name, metric in _NUMBERS.items()}


def add_record(readings: Readings, record: Record) -> None:
    """`readings` must be about this run alone."""
    uid = "" if record.uid is None else str(record.uid)
    texts = {name: getattr(record, name) for name in _TEXTS}
    readings.add(INFO, 1, **texts, uid=uid, nodelist=record.nodelist)
    for name, metric in _NUMBERS.items():
        readings.add(metric, getattr(record, name))


def records_in(raw_id: str, cluster: str, frame: Frame) -> list[Record]:
    """One, or none if the series have ended. Raises ValueError for impossible values."""
    given: dict[str, Any] = {}
    values = frame.numbers()[frame.layout.first_cell[:-1]].tolist()
    for series, value in zip(frame.layout.series, values, strict=True):
        if series.ended:
            continue
        if series.metric.name == INFO.name:
            labels = dict(series.attributes)
            given |= {name: storable(labels.get(name, "")) for name in _TEXTS}
            given["uid"] = int(str(labels["uid"])[:18]) if "uid" in labels else None
            given["nodelist"] = str(labels.get("nodelist", "")).replace("\0", "")
            expand_hosts(given["nodelist"])
        elif name := _FIELDS.get(series.metric.name):
            if not 0 <= value < (2**33 if name in ("submit", "start", "end") else 2**62):
                raise ValueError(f"{series.metric.name} is {value}")
            given[name] = int(value) if _NUMBERS[name].integer else value
    # A piece of a report that was cut before its times would pass for another run of the id.
    if not given.get("id") or given.keys().isdisjoint(("submit", "start", "end")):
        return []
    if given["nodelist"] and given.keys().isdisjoint(("start", "end")):
        return []
    return [Record(raw_id=raw_id, cluster=cluster, exact_times=True, **given)]
