"""The `host` source: cheap parts in every poll, costly ones on a slower clock."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

from racktel.api import (
    Absent,
    BlockingCalls,
    Context,
    RacktelError,
    Readings,
    Source,
    Target,
    describe,
)
from racktel.model.attributes import Value
from racktel.model.resource import INSTANCE, local_host_name
from racktel.system.kernel_files import KernelFile

from . import metrics
from .devices import DiskIo, Net
from .disk import Disks
from .ethtool import Ethtool
from .machine import Cpu, Kernel, Load, Mem, Pressure
from .part import HostPart, Joiner, ProcStat, Values
from .settings import HostSettings
from .sockets import count_sockets, protocol_counters

# Each group becomes one frame.
_GROUPS: tuple[tuple[type[HostPart], ...], ...] = (
    (Cpu, Mem, Kernel, Pressure, Load),
    (Net, DiskIo),
)


class HostSource(Source[HostSettings]):
    """Reads CPUs, memory, network, disks, sockets, pressure and load, under Telegraf's names.

    A part that fails is counted in `racktel_source_problems_total`, and the others go on.
    """

    metrics = metrics.ALL
    warm_up_seconds = 0.5

    def __init__(self, settings: HostSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._stat = ProcStat(KernelFile(settings.path("proc/stat")))
        self._groups = [
            (
                Joiner(),
                [kind(settings, self._stat) for kind in kinds if kind.name in settings.parts],
            )
            for kinds in _GROUPS
        ]
        self._slow = SlowParts(settings, {INSTANCE: f"{local_host_name()}/{self.id}"})
        self._slow_turn = -1

    def targets(self) -> Sequence[Target]:
        return [self, self._slow] if self._slow.parts else [self]

    async def close(self) -> None:
        self._slow.close()
        self._stat.file.close()
        for _, parts in self._groups:
            for part in parts:
                part.close()

    async def collect(self, readings: Readings) -> None:
        """These files never block, so they are read on the loop: a thread would cost more."""
        self._stat.forget()
        anything = False
        for joiner, parts in self._groups:
            shapes, cells = [], []
            for part in list(parts):
                try:
                    cells.append(part.read())
                    shapes.append(part.shape)
                except Absent as reason:
                    self.log.info("skipped %s: %s", part.name, reason)
                    parts.remove(part)
                except Exception as error:
                    readings.problem(part.name, f"{part.name}: {describe(error)}")
            if shapes:
                anything = True
                readings.add_frame(readings.resource, joiner.frame(shapes, cells, readings.time_ns))
        if not anything:
            if not os.path.isdir(proc := self.settings.path("proc")):
                raise RacktelError(f"there is no {proc}; mount the host's / at `root_path`")
            if any(parts for _, parts in self._groups):
                raise RacktelError("no part could be read")

    def is_due(self, target: Target, time_ns: int) -> bool:
        if target is not self._slow or not self.settings.slow_interval:
            return True
        last_turn = self._slow_turn
        self._slow_turn = time_ns // round(self.settings.slow_interval * 1e9)
        return self._slow_turn != last_turn

    def interval_of(self, target: Target) -> float:
        own = self.settings.slow_interval if target is self._slow else 0
        return max(own or 0, self.settings.collection_interval)


class SlowParts:
    """The parts that are costly or can block. Their series are on the source's own resource."""

    name = "slow"

    def __init__(self, settings: HostSettings, attributes: Mapping[str, Value]) -> None:
        self.attributes = attributes
        self.parts: dict[str, Callable[[Readings], Awaitable[Values]]] = {}
        self._settings = settings
        self._disks = Disks(settings)
        self._threads: list[BlockingCalls] = []
        if "disk" in settings.parts:
            self.parts["disk"] = self._disks.read
        if "net" in settings.parts and settings.protocol_stats:
            self.parts["protocol_stats"] = self._protocol_stats
        if "netstat" in settings.parts:
            self._on_a_thread("netstat", partial(count_sockets, settings))
        if "ethtool" in settings.parts:
            self._on_a_thread("ethtool", Ethtool(settings).read)

    async def collect(self, readings: Readings) -> None:
        reads = (read(readings) for read in self.parts.values())
        outcomes = await asyncio.gather(*reads, return_exceptions=True)
        for name, outcome in zip(self.parts, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                readings.problem(name, f"{name}: {describe(outcome)}")
            else:
                for metric, value, labels in outcome:
                    readings.add(metric, value, **labels)
        if all(isinstance(outcome, BaseException) for outcome in outcomes):
            raise RacktelError("no part could be read")

    def close(self) -> None:
        self._disks.close()
        for thread in self._threads:
            thread.close()

    async def _protocol_stats(self, readings: Readings) -> Values:
        return protocol_counters(self._settings)

    def _on_a_thread(self, name: str, function: Callable[[], Values]) -> None:
        thread = BlockingCalls(name)

        async def read(readings: Readings) -> Values:
            async with asyncio.timeout(self._settings.blocking_timeout):
                return await thread.run(function)

        self._threads.append(thread)
        self.parts[name] = read
