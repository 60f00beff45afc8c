"""The demo's jobs whose trouble was not their own: a GPU that failed, and a metadata storm."""

import random
from collections.abc import Callable

from racktel.demo.demo_job import DemoJob
from racktel.engine.polling.readings import Readings
from racktel.jobs.events.kinds import event_of
from racktel.jobs.events.model import Event
from racktel.model.series import Metric

_STORM = 20, 8  # from and until, in minutes before the demo
_CALM_LATENCY, _STORM_LATENCY = 0.0005, 0.018


def _in_the_storm(began: float, during: float, otherwise: float) -> Callable[[int, float], float]:
    return lambda _, minute: during if _STORM[0] > began - minute >= _STORM[1] else otherwise


def _reader(name: str, nodes: int, began: float, rack: str) -> DemoJob:
    cores, calls = _in_the_storm(began, 4, 60), _in_the_storm(began, 45, 300)
    return DemoJob(name, nodes, began, cores=cores, calls=calls, writes=lambda *_: 0, rack=rack)


TROUBLED_JOBS = {
    "7021": DemoJob("protein-fold", 2, 41, 26, gpus=(0.9, 0.9), exit_status=1, rack="90"),
    "7022": _reader("genome-search", 2, 43, "91"),
    "7023": _reader("image-stack", 1, 40, "92"),
    "7024": DemoJob(
        "list-all-files",
        2,
        36,
        30,
        calls=_in_the_storm(36, 9000, 30),
        writes=lambda *_: 0,
        rack="93",
    ),
}


def report_lustre(out: Readings, job: DemoJob, node: int, began: float, seconds: float) -> None:
    if job.calls:
        minute = (out.time_ns / 1e9 - began) / 60
        calls = round(job.calls(node, minute) * seconds * random.uniform(0.9, 1.1))
        latency = _in_the_storm(job.began, _STORM_LATENCY, _CALM_LATENCY)(node, minute)
        job.totals[node, "calls"] += calls
        job.totals[node, "waited"] += round(1e6 * calls * latency * random.uniform(0.9, 1.1))
        labels = {"filesystem": "scratch", "service": "mdc"}
        out.add(Metric.counter("lustre.rpc.requests"), job.totals[node, "calls"], **labels)
        waited = Metric.counter("lustre.rpc.wait_time", "s", integer=False)
        out.add(waited, job.totals[node, "waited"] / 1e6, **labels)


def gpu_failure(now: float) -> Event:
    """Half a minute before the end of 7021."""
    job = TROUBLED_JOBS["7021"]
    time, text = now - 60 * (job.began - job.minutes) - 30, "Xid 79, GPU has fallen off the bus."
    return event_of("gpu_lost", time, f"sim{job.rack}02", "gpu:1", text, simulated=True)
