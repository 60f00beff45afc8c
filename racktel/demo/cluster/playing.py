"""Plays each node's events on its files, with the collector watching, and notes what it sends."""

import asyncio
import math
import os
import sys
import tempfile
from collections import defaultdict
from enum import IntEnum, auto
from pathlib import Path
from random import Random
from typing import Any, NamedTuple
from unittest.mock import patch

from racktel.api import Batch, Signal
from racktel.demo.cluster.clock import SimulatedClock, node_clock
from racktel.demo.cluster.collector import NodeCollector, run_hook
from racktel.demo.cluster.trouble_sources import more_sources, play_server
from racktel.demo.cluster.world import books
from racktel.demo.cluster.world.files import Files
from racktel.demo.cluster.world.kernel import SimulatedKernel
from racktel.demo.cluster.world.model import Outage, SimulatedNode, SimulatedRun, Site, Task
from racktel.demo.cluster.world.nvml import SimulatedNvml
from racktel.demo.cluster.world.slurmd import Slurmd, variables

HOOK_SECONDS = 0.1  # the prolog comes so long before the start, and the epilog after the end
_WAKING_SECONDS = 0.002
_REPEATED = 0.01  # of all batches, as after an answer that was lost
_LAST_GLANCE = 0.7  # how often the collector is quick enough for one
_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class Delivery(NamedTuple):
    time: float  # when it reaches the cluster tier
    batch: Batch


class _Event(IntEnum):
    """Those of one moment happen in this order."""

    DOWN = auto()
    STEP_ENDS = auto()
    EPILOG = auto()
    PROLOG = auto()
    STEP_STARTS = auto()
    FREEZER = auto()
    KERNEL_LINE = auto()
    UP = auto()
    TICK = auto()


def play(site: Site) -> list[Delivery]:
    """All that the site's nodes send, in the order of arrival. Other threads see its clock."""
    deliveries: list[Delivery] = []
    for node in site.nodes:
        with (
            tempfile.TemporaryDirectory(prefix="racktel-simulated-", dir=_IN_MEMORY) as root,
            patch.dict(os.environ, RACKTEL_HOST=f"{node.name}.site.example"),
            node_clock() as clock,
        ):
            player = _Player(site, node, root, clock, deliveries)
            real, sys.modules["pynvml"] = sys.modules.get("pynvml"), player.nvml  # type: ignore[assignment]
            try:
                asyncio.run(player.play())
            finally:
                del sys.modules["pynvml"]
                sys.modules.update({"pynvml": real} if real else {})
    if site.storage:  # some of what the server says comes much later than the nodes' word
        late = Random(site.seed).choice([1, 1, 2400])
        play_server(site, lambda sent, batch: deliveries.append(Delivery(sent + late, batch)))
    return sorted(deliveries, key=lambda delivery: delivery.time)


def _events(site: Site, node: SimulatedNode) -> dict[float, list[tuple[_Event, Any]]]:
    events: dict[float, list[tuple[_Event, Any]]] = defaultdict(list)
    ticks: set[int] = set()

    def poll_through(start: float, end: float) -> None:
        """A node with nothing to do is not polled, to save time."""
        first, last = ((moment + node.skew) / site.interval for moment in (start, end))
        ticks.update(range(math.floor(first) - 1, math.ceil(last) + 2))

    for work in node.work:
        run, task = work
        poll_through(run.start, run.end + 900 * task.loses_epilog)
        if not task.loses_prolog:
            events[run.start - HOOK_SECONDS].append((_Event.PROLOG, work))
        if not task.loses_epilog:
            events[run.end + HOOK_SECONDS].append((_Event.EPILOG, work))
        edges = [0, *(task.pause or ()), run.slots] if site.cgroups else []
        for first, last in zip(edges[::2], edges[1::2], strict=True):
            events[run.at(first)].append((_Event.STEP_STARTS, work))
            events[run.at(last)].append((_Event.STEP_ENDS, work))
        for slot in run.suspended or ():
            events[run.at(slot) + _WAKING_SECONDS].append((_Event.FREEZER, work))
    for moment, text in node.kernel_lines:
        events[moment].append((_Event.KERNEL_LINE, text))
    for outage in node.outages:
        if outage.kind != "loss":
            events[outage.start].append((_Event.DOWN, outage))
            events[outage.end].append((_Event.UP, outage))
            poll_through(outage.end, outage.end)
    for tick in ticks:
        events[tick * site.interval - node.skew].append((_Event.TICK, None))
    return events


class _Player:
    def __init__(
        self,
        site: Site,
        node: SimulatedNode,
        root: str,
        clock: SimulatedClock,
        deliveries: list[Delivery],
    ) -> None:
        self._site, self._node, self._clock, self._deliveries = site, node, clock, deliveries
        self._chance = Random(f"{site.seed}/{node.name}")
        self._files, self.nvml = Files(root), SimulatedNvml(node)
        self._events = _events(site, node)
        self._now = min(self._events)
        self._collector: NodeCollector | None = None
        self._is_up = True
        self._boot(self._now - self._chance.uniform(1e3, 1e6))

    def _boot(self, moment: float) -> None:
        self._kernel = SimulatedKernel(self._site, self._node, self._files, moment)
        self._slurmd = Slurmd(self._site, self._node, self._files)

    async def play(self) -> None:
        self._clock.now = self._now + self._node.skew
        self._start_collector()
        for now, events in sorted(self._events.items()):
            self._now, self._clock.now = now, now + self._node.skew
            self._show()
            for kind, subject in sorted(events, key=lambda event: event[0]):
                if kind is _Event.DOWN:
                    await self._go_down(subject)
                elif kind is _Event.UP:
                    self._come_up(subject)
                elif kind is _Event.KERNEL_LINE:
                    if self._collector and self._collector.events:
                        self._collector.events.see_line(subject)
                elif kind is not _Event.TICK and self._is_up:
                    self._schedule(kind, *subject)
            self._clock.now += _WAKING_SECONDS
            if self._collector:
                await self._collector.poll(any(kind >= _Event.UP for kind, _ in events))
        if self._collector:
            await self._collector.end(in_order=True)

    def _show(self) -> None:
        self._kernel.show(self._now)
        self._slurmd.show(self._now)
        if self._node.gpu_minors:
            self.nvml.show(self._kernel.booted, self._now)

    def _schedule(self, kind: _Event, run: SimulatedRun, task: Task) -> None:
        site, ended = self._site, kind is _Event.EPILOG
        if kind is _Event.STEP_STARTS:
            self._slurmd.start_step(run, task, self._now)
        elif kind is _Event.FREEZER:
            if self._collector:
                self._collector.jobs.freezer_written()
        elif kind is _Event.STEP_ENDS:
            folder, is_quick = self._slurmd.folder_of(task), self._chance.random() < _LAST_GLANCE
            if folder and self._collector and site.contains and is_quick:
                self._collector.jobs.step_ended(Path(folder))
            self._slurmd.end_step(task, self._now)
        elif not site.cgroups:
            self._slurmd.announce("-" if ended else run.id, self._now)
        elif site.has_hooks:
            given = variables(site, run, task, ended)
            run_hook(self._files.root, "end" if ended else "begin", given)

    async def _go_down(self, outage: Outage) -> None:
        if self._collector:
            await self._collector.end(in_order=outage.kind == "stop")
        self._collector, self._is_up = None, outage.kind != "crash"

    def _come_up(self, outage: Outage) -> None:
        if outage.kind == "crash":
            self._is_up = True
            self._boot(self._now - 30)
            self._show()
        self._start_collector()

    def _start_collector(self) -> None:
        site, node = self._site, self._node
        cluster = self._chance.choice([site.name, site.name, site.name.title(), ""])

        def watts() -> float:
            """The mean over the last ten seconds."""
            return books.node_joules(site, node, self._now - 10, self._now) / 10

        self._collector = NodeCollector(
            self._files.root,
            site.interval,
            cluster,
            bool(node.gpu_minors),
            watts if site.has_bmcs else None,
            self._send,
            more_sources(site, node),
            site.has_events,
        )

    def _send(self, batch: Batch) -> None:
        now, node, chance = self._now, self._node, self._chance
        if any(one.kind == "loss" and one.start <= now < one.end for one in node.outages):
            return
        sent = max([now, *(end for start, end in node.delays if start <= now < end)])
        if batch.signal is Signal.LOGS:  # they have a queue of their own
            self._deliveries.append(Delivery(sent + 9000, batch))
            sent += chance.choice([0, 0, 7200])
        self._deliveries.append(Delivery(sent + chance.uniform(0, 5), batch))
        if chance.random() < _REPEATED:
            self._deliveries.append(Delivery(sent + chance.uniform(5, 600), batch))
