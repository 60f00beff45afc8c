"""What a scheduler has in service, as metrics that pass through pipelines to the job store."""

from racktel.jobs.identity import storable
from racktel.jobs.records import Capacity
from racktel.jobs.tracks import EARLIEST, LATEST
from racktel.model.layout import Frame
from racktel.model.series import Metric

SCHEDULER = "scheduler.name"  # marks the resource that has a cluster's state


def _metrics(whose: str, labels: str) -> tuple[Metric, Metric]:
    cpus = f"The {whose}'s CPUs: allocated, idle or unavailable"
    gpus = f"The {whose}'s GPUs, if it has any: in_service or unavailable"
    return (
        Metric.gauge(f"slurm.{whose}.cpus", "{cpu}", cpus, labels=labels, integer=True),
        Metric.gauge(f"slurm.{whose}.gpus", "{gpu}", gpus, labels=labels, integer=True),
    )


OF_CLUSTER, OF_QUEUE = _metrics("cluster", "state"), _metrics("queue", "queue, state")
ALL = (*OF_CLUSTER, *OF_QUEUE)
NAMES = frozenset(metric.name for metric in ALL)
# By what is counted, the states that are in service.
_IN_SERVICE = {"cpus": ("allocated", "idle"), "gpus": ("in_service",)}


def capacities_in(cluster: str, frame: Frame) -> list[Capacity]:
    """Raises ValueError for impossible values."""
    queues: dict[tuple[str, float], dict[tuple[str, object], float]] = {}
    values = frame.numbers()[frame.layout.first_cell[:-1]].tolist()
    for series, value, time_ns in zip(frame.layout.series, values, frame.times, strict=True):
        if series.ended or series.metric.name not in NAMES:
            continue
        _, whose, what = series.metric.name.split(".")
        labels, time = dict(series.attributes), int(time_ns) / 1e9
        queue = storable(labels.get("queue", ""))
        if (whose == "queue") == bool(queue):
            if not (0 <= value < 2**40 and EARLIEST < time < LATEST):
                raise ValueError(f"{series.metric.name} is {value} at {time}")
            queues.setdefault((queue, time), {})[what, labels.get("state")] = value
    found = []
    for (queue, time), given in queues.items():
        cpus, gpus = ([given.get((what, s)) for s in own] for what, own in _IN_SERVICE.items())
        if None not in cpus:  # a part of them would make the queue seem fuller than it is
            sums = (sum(filter(None, counts)) for counts in (cpus, gpus))
            found.append(Capacity(cluster, queue, time, *sums))
    return found
