"""Many simulated nodes, each of which repeats what one real node tier sent.

The node tier runs for some seconds on a generated host with a job. Its series and their values are
then sent under other hosts' and jobs' names, with counters that go on rising.
"""

import asyncio
import random
import re
import shutil
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from aiohttp import web

from benchmarks.hpc_root import Root
from benchmarks.on_the_node import tier_variables
from benchmarks.rig import RACKTEL, Sink, started
from racktel.model.batch import Batch
from racktel.model.layout import Frame, Layout
from racktel.model.resource import HOST, INSTANCE, JOB, Resource
from racktel.model.signal import Signal
from racktel.net.compression import compress, decompress

INTERVAL = 10
_SECOND, _MILLISECOND = 10**9, 10**6
_CHANGE_SECONDS = 3  # after a poll, a job begins or ends
_POLLS_RECORDED = 3
_USERS = 50
_CPUS = 128
_CGROUP = "sys/fs/cgroup/system.slice/slurmstepd.scope/job_1"
_CGROUP_FILES = {
    "cpu.stat": "usage_usec 1000",
    "cpuset.cpus": f"0-{_CPUS - 1}",
    "memory.current": 2**37,
    "memory.peak": 2**37,
    "memory.max": 2**38,
    "memory.stat": "active_file 4096\ninactive_file 4096\npgfault 1",
    "memory.events": "max 0\noom_kill 0",
    "io.stat": "8:0 rbytes=4096 wbytes=4096",
}
_REQUEST_HEAD = (
    b"POST /v1/metrics HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/x-protobuf\r\n"
    b"Content-Encoding: zstd\r\nContent-Length: %d\r\n\r\n"
)


class Recording(NamedTuple):
    polls: list[list[tuple[str, Frame]]]  # each has the same layouts, by the name of their source
    last_report: Frame  # of the job, which says that it has ended


class _Recorder(Sink):
    def __init__(self):
        super().__init__()
        self.by_time = defaultdict(list)
        self.last_report = None

    async def _post(self, request):
        body = await request.content.read()
        if request.path.endswith("/metrics"):
            batch = Batch.decode(Signal.METRICS, decompress("zstd", body, 2**30))
            for resource, frame in batch.frames():
                live = {one.metric.name for one in frame.layout.series if not one.ended}
                if "job.end_time" in live:
                    self.last_report = frame
                elif live and JOB in resource.attributes:
                    source = resource.attributes[INSTANCE].partition("/")[2]
                    self.by_time[int(frame.times[0])].append((source, frame))
        return web.Response(content_type="application/x-protobuf")

    def usual_polls(self):
        """Not those of the start, or those to which a source on a slower clock has added."""
        alike = defaultdict(list)
        for parts in [*self.by_time.values()][:-1]:
            parts.sort(key=lambda part: (part[0], -part[1].items))
            sizes = tuple((source, frame.items) for source, frame in parts)
            large = {source for source, items in sizes if items > _CPUS}
            if large == {"host", "hpc"} and "jobs/1" in dict(sizes):
                alike[sizes].append(parts)
        return max(alike.values(), key=len, default=[])


async def record():
    absent = {"receivers": {"spdk": {"only_if": ""}, "daos": {"only_if": ""}}}
    with tempfile.TemporaryDirectory() as folder:
        root = Root(Path(folder), _CPUS)
        root.write("sys/fs/cgroup/cgroup.controllers", "cpu cpuset io memory")
        for name, text in _CGROUP_FILES.items():
            root.write(f"{_CGROUP}/{name}", text)
        async with _Recorder() as sink:
            variables = tier_variables(CLUSTER=f"http://{sink.http}", INTERVAL="1s", ROOT=folder)
            async with started([*RACKTEL, "node"], absent, variables) as node:

                async def keep_busy():
                    while True:
                        root.advance()
                        await asyncio.sleep(0.3)

                busy = asyncio.create_task(keep_busy())
                try:
                    await node.until(lambda: len(sink.usual_polls()) >= _POLLS_RECORDED, 90)
                    polls = sink.usual_polls()
                    shutil.rmtree(root.path / _CGROUP)
                    await node.until(lambda: sink.last_report, 90)
                finally:
                    busy.cancel()
    return Recording(polls, sink.last_report)


class _Scope:
    """One recorded scope. Its gauges go round their recorded values."""

    def __init__(self, source, frames):
        self.source, self.layout = source, frames[0].layout
        self._starts = frames[0].starts
        self._numbers = [frame.numbers() for frame in frames]
        rises = [one.metric.monotonic for one in self.layout.series]
        self._rises = np.repeat(rises, np.diff(self.layout.first_cell))
        self._step = np.maximum(self._numbers[-1] - self._numbers[0], 0)

    def frame(self, age, time_ns):
        gauges = self._numbers[age % len(self._numbers)]
        numbers = np.where(self._rises, self._numbers[0] + age * self._step, gauges)
        return _frame(self.layout, numbers, time_ns, self._starts)


def _frame(layout, numbers, time_ns, start_ns):
    bits = np.where(layout.float_cells, numbers.view(np.int64), numbers.astype(np.int64))
    return layout.frame(bits.view(np.uint64), time_ns, start_ns)


@cache
def _of_user(layout, user):
    def named(one):
        is_info = one.metric.name == "job.info"
        return one._replace(attributes=(("user", user), *one.attributes)) if is_info else one

    return Layout(layout.scope, map(named, layout.series))


class Job(NamedTuple):
    id: str
    user: str
    start: int
    end: int
    busy_cores: int  # on each node


class Fleet:
    """Every `job_turns` polls, each group of `job_nodes` is idle for one and starts a new job."""

    def __init__(self, recording, first_time, job_nodes=16, job_turns=30):
        self._first_time, self._job_nodes, self._job_turns = first_time, job_nodes, job_turns
        self._scopes = [
            _Scope(parts[0][0], [frame for _, frame in parts])
            for parts in zip(*recording.polls, strict=True)
            if parts[0][0] != "jobs/1"
        ]
        self._report = dict(recording.polls[0])["jobs/1"]
        self._last_report = recording.last_report

    def job(self, node, turn):
        """The one that runs, or is about to."""
        group = node // self._job_nodes
        number = (turn + group) // self._job_turns
        idle_at = self._first_time + (number * self._job_turns - group) * INTERVAL
        start = idle_at + _CHANGE_SECONDS
        end = start + (self._job_turns - 1) * INTERVAL
        user = f"user{(group + number) % _USERS}"
        return Job(str(100_000 * (number + 1) + group), user, start, end, 100 + group % 20)

    def requests(self, node, turn):
        """A poll. As on a real node, a job's begin or end brings another, and ends old series."""
        job, now = self.job(node, turn), self._first_time + turn * INTERVAL
        if now < job.start:
            before = self.job(node, turn - 1)
            yield self._batch(node, None, now, self._ends(node, before, before.end))
            yield self._batch(node, job, job.start, self._ends(node, None, now))
            return
        yield self._batch(node, job, now)
        if now + _CHANGE_SECONDS == job.end:
            yield self._batch(node, job, job.end)

    def _batch(self, node, job, now, ends=()):
        age = 1000 + 37 * node + now - self._first_time
        parts = [
            (_resource(node, scope.source, job), scope.frame(age, now * _SECOND))
            for scope in self._scopes
        ]
        if job:
            parts.append((_resource(node, f"jobs/{job.id}", job), self._job_frame(job, now)))
        return Batch(Signal.METRICS, [*ends, *parts])

    def _job_frame(self, job, now):
        recorded = self._last_report if now == job.end else self._report
        layout, elapsed = _of_user(recorded.layout, job.user), now - job.start
        own = {"job.start_time": job.start, "job.end_time": job.end, "job.latest_end_time": job.end}
        own |= {"job.cpu.time": job.busy_cores * elapsed, "job.node.time": elapsed}
        own |= {"job.io": 10**6 * elapsed, "job.report.interval": INTERVAL}
        pairs = zip(layout.series, recorded.numbers(), strict=True)
        numbers = np.array([own.get(one.metric.name, number) for one, number in pairs], np.float64)
        return _frame(layout, numbers, now * _SECOND, job.start * _SECOND)

    def _ends(self, node, job, last):
        layouts = [(scope.source, scope.layout) for scope in self._scopes]
        if job:
            layouts.append((f"jobs/{job.id}", _of_user(self._last_report.layout, job.user)))
        at = last * _SECOND + _MILLISECOND
        return [
            (_resource(node, source, job), one.ended.frame(np.zeros(one.cells, np.uint64), at))
            for source, one in layouts
        ]


def host_name(node):
    return f"n{node:05}"


def _resource(node, source, job):
    host = host_name(node)
    return Resource.of({HOST: host, INSTANCE: f"{host}/{source}"} | ({JOB: job.id} if job else {}))


class Uplink:
    """One node's connection. It is a bare client, or the simulation would be the bottleneck."""

    def __init__(self, addresses):
        self._addresses, self._streams = addresses, None
        self.retries = 0

    async def deliver(self, batch):
        """Returns once a replica has acknowledged it. After a failure the next one is tried."""
        body = compress("zstd", batch.encode())
        while not await self._post(body):
            self.close()
            self.retries += 1
            self._addresses = [*self._addresses[1:], self._addresses[0]]
            await asyncio.sleep(0.2)

    async def _post(self, body):
        try:
            if not self._streams:
                self._streams = await asyncio.open_connection(*self._addresses[0].split(":"))
            reader, writer = self._streams
            writer.write(_REQUEST_HEAD % len(body) + body)
            head = await reader.readuntil(b"\r\n\r\n")
            answer = await reader.readexactly(
                int(re.search(rb"(?i)content-length: (\d+)", head)[1])
            )
        except (OSError, asyncio.IncompleteReadError):
            return False
        if head.startswith(b"HTTP/1.1 200") and answer:
            raise RuntimeError(f"a part was rejected: {answer}")
        return head.startswith(b"HTTP/1.1 200")

    def close(self):
        if self._streams:
            self._streams[1].close()
        self._streams = None


async def report(fleet, uplinks, turn, seconds=INTERVAL, acknowledged=lambda batch: None):
    """Every node sends one turn's requests, each at its own time within those seconds."""
    loop, slots = asyncio.get_running_loop(), asyncio.Semaphore(256)

    async def send(node):
        for batch in fleet.requests(node, turn):
            await uplinks[node].deliver(batch)
            acknowledged(batch)
        slots.release()

    order = random.Random(0).sample(range(len(uplinks)), len(uplinks))
    began = loop.time()
    async with asyncio.TaskGroup() as sending:
        for place, node in enumerate(order):
            await asyncio.sleep(max(began + seconds * place / len(uplinks) - loop.time(), 0))
            await slots.acquire()
            sending.create_task(send(node))
