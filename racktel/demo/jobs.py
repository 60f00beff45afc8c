"""Simulated jobs, healthy and sick: `python -m racktel.demo.jobs OTLP_HTTP_URL`.

It first sends the last three quarters of an hour, so that the portal has something to show.
From then on a short job starts every minute, and one ends.
"""

import asyncio
import math
import random
import sys
import time
from collections.abc import Mapping
from dataclasses import replace

from racktel.demo.causes import TROUBLED_JOBS, gpu_failure, report_lustre
from racktel.demo.demo_job import DemoJob
from racktel.demo.slow_node import JOBS_ON_A_SLOW_NODE, report_clock
from racktel.engine.polling.readings import Arrangement, Poll, Readings
from racktel.errors import TryAgain
from racktel.jobs.events.records import as_batch
from racktel.logs.marks import CHECKED
from racktel.model import resource as keys
from racktel.model.batch import Batch
from racktel.model.layout import Frame
from racktel.model.resource import Resource
from racktel.model.series import PROMETHEUS_NAME, Kind, Metric, Scope
from racktel.model.signal import Signal
from racktel.net.http_client import HttpClient
from racktel.net.tls import ClientTls

_CORES, _MEMORY = 64, 256 * 2**30
_HISTORY_SECONDS, _PAST_STEP, _LIVE_STEP = 2700, 60, 15

JOBS = {
    "7001": DemoJob("weather-model", 4, 44),
    "7002": DemoJob(
        "fluid-solver", 4, 43, 30, lambda node, minute: 0.05 if node else 60, writes=lambda *_: 0
    ),
    "7003": DemoJob(
        "mesh-refine",
        6,
        42,
        math.inf,
        lambda node, minute: 62 - 9 * (node - 1) * (node > 1),
        lambda node, minute: min(0.2 + minute * (0.013 - node / 600), 0.97),
    ),
    "7004": DemoJob("train-surrogate", 2, 38, cores=lambda *_: 12, gpus=(0.93, 0.0, 0.0, 0.0)),
    "7005": DemoJob(
        "lattice",
        24,
        40,
        36,
        lambda node, minute: 0.1 if minute > 22 else 62 - node % 5,
        writes=lambda *_: 0,
    ),
    "7006": DemoJob(
        "postprocess", 1, 25, 14, lambda *_: 1, writes=lambda *_: 4000, write_size=("4KB", 4096)
    ),
    "7007": DemoJob("molecules", 2, 20, 12),
}
# They take turns, each on a rack of its own, so none may last as many minutes as there are.
_SHORT_JOBS = (
    DemoJob("quick-look", 2, 0, 1.5, rack="80"),
    DemoJob("assemble", 4, 0, 3.5, rack="81"),
    DemoJob("new-build", 1, 0, 1, exit_status=139, rack="82"),
    DemoJob("fit-model", 1, 0, 3, gpus=(0.9, 0.85), rack="83"),
)
_FIRST_SHORT_ID = 7101


def _daos(name: str) -> Metric:
    return Metric(name, Kind.SUM, monotonic=True, metadata=((PROMETHEUS_NAME, name),), integer=True)


def _report_job(out: Readings, job: DemoJob, node: int, began: float, seconds: float) -> None:
    minute = (out.time_ns / 1e9 - began) / 60
    job.totals[node, "cpu"] += round(job.cores(node, minute) * seconds * random.uniform(970, 1000))
    user = f"sim-user{len(job.name) % 3 + 1}"
    out.add(
        Metric.gauge("job.info"),
        1,
        user=user,
        account="demo",
        queue="batch",
        name=job.name,
        shared="false",
    )
    out.add(Metric.gauge("job.start_time", "s"), began)
    out.add(Metric.gauge("job.end_time", "s"), out.time_ns / 1e9 if minute >= job.minutes else None)
    out.add(Metric.gauge("job.exit.status"), job.exit_status if minute >= job.minutes else None)
    out.add(Metric.counter("job.cpu.time", "s", integer=False), job.totals[node, "cpu"] / 1000)
    out.add(Metric.gauge("job.cpu.count"), _CORES)
    share = job.memory(node, minute) * min(minute / 2, 1) * random.uniform(0.995, 1)
    out.add(Metric.gauge("job.memory.usage", "By"), share * _MEMORY)
    out.add(Metric.gauge("job.memory.limit", "By"), _MEMORY)
    for index, load in enumerate(job.gpus):
        utilisation = load * random.uniform(0.93, 1)
        out.add(Metric.gauge("job.gpu.utilization", "1"), utilisation, gpu=str(index))


def _report_daos(out: Readings, job: DemoJob, node: int, began: float, seconds: float) -> None:
    label, size = job.write_size
    job.totals[node, "writes"] += round(
        job.writes(node, (out.time_ns / 1e9 - began) / 60) * seconds
    )
    writes = job.totals[node, "writes"]
    out.add(_daos("client_pool_xferred_update"), writes * size, pool="simulated")
    out.add(_daos("client_io_latency_update_samples"), writes, size=label)
    out.add(_daos("client_io_latency_update_sum"), writes * (90 + size // 3000), size=label)


def _report_bmc(out: Readings, job: DemoJob, node: int, began: float, seconds: float) -> None:
    watts = 180 + 7 * job.cores(node, (out.time_ns / 1e9 - began) / 60) + 350 * sum(job.gpus)
    metric = Metric.gauge("redfish_power_powercontrol_power_consumed_watts")
    out.add(
        metric, round(watts * random.uniform(0.98, 1.02)), member_id="0", name="Simulated server"
    )


_REPORTS = {
    "racktel.jobs": _report_job,
    "racktel.daos": _report_daos,
    "racktel.redfish": _report_bmc,
    "racktel.hpc": report_lustre,
    "racktel.hpc.cpufreq": report_clock,
}


class Cluster:
    def __init__(self, now: float, jobs: Mapping[str, DemoJob] = JOBS) -> None:
        self._now = now
        self._layouts: dict[str, dict[tuple[Resource, int], Arrangement]] = {}
        self._sampled_at: dict[str, float] = {}
        self._jobs = {id: replace(job) for id, job in jobs.items()}
        self._short_jobs = 0

    def _start_short_jobs(self, moment: float) -> None:
        while (minute := self._short_jobs + _LIVE_STEP / 60) <= (moment - self._now) / 60:
            job = _SHORT_JOBS[self._short_jobs % len(_SHORT_JOBS)]
            self._jobs[str(_FIRST_SHORT_ID + self._short_jobs)] = replace(job, began=-minute)
            self._short_jobs += 1

    def sample(self, moment: float) -> Batch:
        parts: list[tuple[Resource, Frame]] = []
        due = []
        self._start_short_jobs(moment)
        for id, job in [*self._jobs.items()]:
            began = self._now - 60 * job.began
            last = self._sampled_at.get(id, began)
            if last >= began + 60 * job.minutes:
                del self._jobs[id], self._sampled_at[id]
            elif began <= moment:
                self._sampled_at[id] = moment
                due.append((id, job, began, moment - last))
        for scope, report in _REPORTS.items():
            poll = Poll(Scope(scope), int(moment * 1e9), print, self._layouts.get(scope, {}))
            for id, job, began, seconds in due:
                for node in range(job.nodes):
                    host = f"sim{job.rack or id[-1]}{node + 1:02}"
                    about = {keys.HOST: host, keys.JOB: id, keys.INSTANCE: f"{host}/{scope}"}
                    readings = poll.readings(Resource.of({**about, keys.SIMULATED: True}))
                    report(readings, job, node, began, seconds)
            for resource, frame in poll.finish():
                job = self._jobs[str(resource.attributes[keys.JOB])]
                frame.starts[:] = int((self._now - 60 * job.began) * 1e9)
                parts.append((resource, frame))
            self._layouts[scope] = poll.arrangements
        return Batch(Signal.METRICS, parts)


async def _post(client: HttpClient, url: str, batch: Batch) -> None:
    """It stands in for nodes' tiers, which vouch for their events in a header."""
    headers, body = dict([("Content-Type", "application/x-protobuf"), CHECKED]), batch.encode()
    while True:
        try:
            if (await client.request("POST", url, headers, body)).status < 500:
                return
        except TryAgain as error:
            print(error, file=sys.stderr, flush=True)
        await asyncio.sleep(1)


async def main(endpoint: str) -> None:
    now, base = float(int(time.time())), endpoint.rstrip("/")
    client, moment = HttpClient(ClientTls()), now - _HISTORY_SECONDS
    cluster = Cluster(now, JOBS | TROUBLED_JOBS | JOBS_ON_A_SLOW_NODE)
    await _post(client, f"{base}/v1/logs", as_batch([gpu_failure(now)], time.time_ns()))
    while True:
        await _post(client, f"{base}/v1/metrics", cluster.sample(moment))
        moment += _PAST_STEP if moment < now else _LIVE_STEP
        await asyncio.sleep(moment - time.time())


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
