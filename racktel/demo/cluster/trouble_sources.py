"""What a troubled site has beyond its nodes' usual receivers: events, DAOS clients and a server."""

import asyncio
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from racktel.api import Batch, Metric, Readings, Resource, Source, SourceSettings, Target
from racktel.demo.cluster.clock import node_clock
from racktel.demo.cluster.world import file_servers, processors
from racktel.demo.cluster.world.file_servers import BYTES, CALLS, POOL, REQUEST_WAIT, REQUESTS
from racktel.demo.cluster.world.files import Files
from racktel.demo.cluster.world.model import SimulatedNode, Site
from racktel.health.results import CheckResult, HealthLevel
from racktel.model.resource import JOB, SIMULATED
from racktel.system import registry
from racktel.testing import Recorder, build

if TYPE_CHECKING:
    from receivers.events.receiver import EventsReceiver

_HEALTH = Metric.gauge("redfish.health", integer=True)
_DAOS_MICROSECOND = 1.024e-6


class SimulatedHealth(Source[SourceSettings]):
    """Reports what the `redfish` receiver would of a fan and a power supply."""

    node: SimulatedNode

    async def collect(self, readings: Readings) -> None:
        now = time.time() - self.node.skew
        for kind in "fan", "power_supply":
            health = 2 * (now >= self.node.failed_parts.get(kind, now + 1))
            name = f"Simulated {kind.replace('_', ' ')}"
            readings.add(_HEALTH, health, kind=kind, chassis="1", member_id="0", name=name)


class SimulatedDaosClients(Source[SourceSettings]):
    """Reports what the `daos` receiver and `rollup` would for each job."""

    site: Site
    node: SimulatedNode

    async def collect(self, readings: Readings) -> None:
        now = time.time() - self.node.skew
        for run, task in self.node.work:
            if self.site.storage and run.start <= now < run.end:
                done = file_servers.done(self.site.storage, run, task, now)
                own, waited = readings.about({JOB: str(run.id)}), done[REQUEST_WAIT]
                for name, value, labels in (
                    ("pool_xferred_update", done[BYTES], {"pool": POOL}),
                    ("dfs_ops_stat", done[CALLS], {"pool": POOL}),
                    ("io_latency_update_samples", done[REQUESTS], {"size": "1MB"}),
                    ("io_latency_update_sum", waited / _DAOS_MICROSECOND, {"size": "1MB"}),
                ):
                    own.add(Metric.counter(f"client_{name}"), round(value), **labels)


class SimulatedCounters(Source[SourceSettings]):
    """Reports what the `perf` receiver would."""

    node: SimulatedNode

    async def collect(self, readings: Readings) -> None:
        counted = processors.counted(self.node, time.time() - self.node.skew)
        readings.add(Metric.counter("perf.cycles"), round(counted.cycles))
        readings.add(Metric.counter("perf.instructions"), round(counted.instructions))


def more_sources(site: Site, node: SimulatedNode) -> Iterator[Source[Any]]:
    if node.processor and node.processor.has_counters:
        counters = build(SimulatedCounters, None, "perf")
        counters.node = node
        yield counters
    if node.failed_parts:
        health = build(SimulatedHealth, None, "redfish/health")
        health.node = node
        yield health
    if site.storage and site.storage.kind == "daos":
        clients = build(SimulatedDaosClients, None, "daos")
        clients.site, clients.node = site, node
        yield clients


class EventWatch:
    """The real `events` receiver, shown by hand what the other receivers would show it."""

    def __init__(self, root: str, outlet: Recorder) -> None:
        kind = registry.load("receivers", "events")
        self.receiver: EventsReceiver = build(kind, {"root_path": root}, "events")
        self.receiver.context.outlet = outlet
        self._targets: dict[str, Target] = {}
        self._lines = 0

    def see_line(self, text: str) -> None:
        self._lines += 1
        self.receiver.see_kernel_line(text, time.time(), self._lines)

    def see_poll(self, source: Source[Any], batch: Batch) -> None:
        if source.id.startswith(("nvidia", "redfish/")):
            target = self._targets.setdefault(source.id, next(iter(source.pollers.values())).target)
            self.receiver.see_poll(source, target, batch)


class _Server(Recorder):
    def __init__(self, send: Callable[[float, Batch], None]) -> None:
        super().__init__()
        self._send = send

    def offer(self, batch: Batch) -> None:
        parts = [
            (Resource.of({**r.attributes, SIMULATED: True}), chunk) for r, chunk in batch.parts
        ]
        self._send(time.time(), batch.with_parts(parts))


def play_server(site: Site, send: Callable[[float, Batch], None]) -> None:
    assert site.storage
    with (
        tempfile.TemporaryDirectory(prefix="racktel-simulated-") as root,
        patch.dict(os.environ, RACKTEL_HOST=site.storage.server),
        node_clock() as clock,
    ):
        storage, files, outlet = site.storage, Files(root), _Server(send)
        files.write("proc/stat", "btime 0")
        lines = sorted(storage.kernel_lines)

        async def play() -> None:
            watch = EventWatch(root, outlet)
            stats = build(
                registry.load("receivers", "lustre_jobs"), {"root_path": root}, "lustre_jobs"
            )
            last = int(max(run.end for run in site.runs)) + 120
            for now in range(int(storage.start // 60 * 60), last, 60):
                while lines and lines[0][0] <= now:
                    clock.now, text = lines.pop(0)
                    watch.see_line(text)
                clock.now = now
                if storage.has_job_stats:
                    file_servers.show_server(site, files, now)
                    outlet.offer(await stats.poll_now())
                if storage.rebuild:
                    is_busy = storage.rebuild[0] <= now < storage.rebuild[1]
                    pool = {"uuid": POOL, "rebuild": {"state": "busy" if is_busy else "done"}}
                    result = CheckResult("daos.pool", "tank", HealthLevel.OK, "", "", details=pool)
                    watch.receiver.see_checks([result])
                await watch.receiver.send_news()
            await stats.close()

        asyncio.run(play())
