"""The `hpc` source: it runs its parts on one thread, and moves on when one of them hangs."""

import asyncio
import contextlib
import os
import time
from collections import deque

from racktel.api import (
    Absent,
    BlockingCalls,
    Context,
    RacktelError,
    Readings,
    Scope,
    describe,
)

from ..events.witness import WitnessedSource
from . import metrics
from .cpu import Frequency, Model, Rapl, Throttling
from .edac import Edac
from .fabric import Fabric
from .hwmon import Hwmon
from .lustre import Lnet, Lustre
from .memory import Numa, SystemV, Tmpfs, Vmstat
from .nfs import Nfs
from .part import Block, HpcPart
from .settings import HpcSettings
from .table import SeriesTable

# Those that wait for firmware or a bus come last.
PARTS = (
    Rapl,
    Frequency,
    Throttling,
    Model,
    Numa,
    Vmstat,
    Edac,
    SystemV,
    Tmpfs,
    Nfs,
    Lnet,
    Lustre,
    Fabric,
    Hwmon,
)
_RETRY_SECONDS = 10  # the longest that a failing part waits for a new discovery


class _Turn:
    """A part, and how its last turn went."""

    def __init__(self, part: HpcPart) -> None:
        self.part = part
        self.running = False
        self.blocks: list[Block] = []
        self.discover_at = 0.0
        self.said_denied = ""

    def take(self) -> None:
        part, now = self.part, time.monotonic()
        self.running, self.blocks = True, []
        try:
            if now >= self.discover_at or part.changed:
                self.discover_at = now + part.settings.discovery_interval
                part.files.close()
                part.readers, part.denied, part.changed = [], "", False
                part.discover()
            self.blocks = part.read()
        except Exception as error:
            part.faults.append(describe(error))
            self.discover_at = min(self.discover_at, now + _RETRY_SECONDS)
        finally:
            self.running = False


def _take_turns(waiting: deque[_Turn]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            waiting.popleft().take()


class HpcSource(WitnessedSource[HpcSettings]):
    """Fabrics, Lustre, NFS, NUMA, energy and sensors of an HPC node. It finds what is there."""

    metrics = metrics.ALL

    def __init__(self, settings: HpcSettings, context: Context) -> None:
        super().__init__(settings, context)
        chosen = set(settings.parts or (kind.name for kind in PARTS)) - set(settings.exclude)
        self._turns = [_Turn(kind(settings)) for kind in PARTS if kind.name in chosen]
        self._calls = BlockingCalls(self.id)
        self._table = SeriesTable(Scope("racktel.hpc"))

    async def collect(self, readings: Readings) -> None:
        finished = await self._read_parts()
        for turn in self._turns:
            part = turn.part
            if turn not in finished:
                readings.problem(f"{part.name}_stuck", f"{part.name}: a read has not returned")
                continue
            while part.faults:
                readings.problem(f"{part.name}_failed", f"{part.name}: {part.faults.pop()}")
            if part.denied and part.denied != turn.said_denied:
                readings.problem(f"{part.name}_denied", f"{part.name}: {part.denied}")
            turn.said_denied = part.denied
        if blocks := [block for turn in finished for block in turn.blocks]:
            self._table.add_to(readings, blocks)
        elif not os.path.isdir(root := self.settings.root_path):
            raise RacktelError(f"`root_path` {root} is not a folder")
        elif not any(t.part.readers or t.part.denied or t.running for t in self._turns):
            raise Absent(f"none of its parts is under {root}")

    async def _read_parts(self) -> list[_Turn]:
        """One hand-off for all. A part that hangs keeps that thread, and the rest get a new one."""
        rest = [turn for turn in self._turns if not turn.running]
        finished = list(rest)
        patience = self.poll_timeout / 2
        while rest:
            waiting = deque(rest)
            try:
                async with asyncio.timeout(patience):
                    await self._calls.run(_take_turns, waiting)
                break
            except TimeoutError:
                rest = []
                with contextlib.suppress(IndexError):  # the old thread may wake and take one too
                    while True:
                        rest.append(waiting.popleft())
                self._calls.close()
                self._calls = BlockingCalls(self.id)
                patience /= 2
        return [turn for turn in finished if not turn.running]

    async def close(self) -> None:
        self._calls.close()
        if not self._calls.busy:
            for turn in self._turns:
                if not turn.running:
                    turn.part.files.close()
