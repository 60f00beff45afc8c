"""The `daos` source."""

import asyncio
import os
import re
import time
from collections import deque
from typing import Literal
from urllib.parse import quote

from racktel.api import (
    Absent,
    BlockingCalls,
    Context,
    Duration,
    Metric,
    RacktelError,
    Readings,
    Source,
    SourceSettings,
    describe,
    setting,
)
from racktel.engine.polling.blocking import StillBlocked
from racktel.shm import sysv
from racktel.shm.format import NEEDS_HOST_IPC, NEEDS_PRIVILEGE, agent_socket
from racktel.system import paths

from .dump_folders import DumpFolders
from .exporting import FrameMaker
from .process import Process
from .tracker import MAX_RETAINED, Tracker

PROCESSES = Metric.gauge(
    "racktel.daos.processes",
    "",
    "Processes being reported: a running `client` or `engine`, or a client that has `exited`",
    labels="kind",
    integer=True,
)
EXITS = Metric.counter("racktel.daos.exits", "{process}", "Clients whose final values were taken")
DUMPS = Metric.counter("racktel.daos.dumps", "{file}", "Dump files read")
REMOVED = Metric.counter("racktel.daos.removed", "{segment}", "Segments removed by `cleanup`")

_IDLE_SLOWDOWN = 4
_SWEEPS_AFTER_CHANGE = 2  # a link follows its segment, and an exit its detach, a moment later
_PASSING_FAULTS = ("unfinished_node", "malformed_segment", "deferred")  # a poll finds them again


class DaosSettings(SourceSettings):
    names: Literal["2.8", "2.6"] = setting(
        "Whose exporter's names, types and labels to use, whatever version is running.",
        default="2.8",
    )
    key_offset: int = setting(
        "Added to every key. DAOS needs 0; others set `racktel.shm` programs apart from it.",
        default=0,
    )
    retain: Duration = setting(
        "How long a client's final values are reported after it exits.", default=Duration(60)
    )
    watch_interval: Duration = setting(
        "How often to look for new and exited clients between polls; four times as long while "
        "there are none. 0 looks only at polls.",
        default=Duration(0.25),
    )
    cleanup: bool = setting(
        "Remove exited clients' segments after `retain`, or at once when segments run short. "
        "For nodes where no daos_agent does.",
        default=False,
    )
    include_processes: list[str] = setting(
        "If given, report only clients whose whole command name matches one of these regular "
        "expressions.",
        default=[],
    )
    exclude_processes: list[str] = setting(
        "Do not report clients whose whole command name matches one of these.", default=[]
    )
    dump_folders: list[str] = setting(
        "Folders named by D_CLIENT_METRICS_DUMP_DIR. Each file is read once, and left in place.",
        default=[],
    )

    def check(self) -> None:
        super().check()
        if 0 < self.watch_interval < 0.01:
            raise ValueError("`watch_interval` must be 0, or at least 10ms")
        for pattern in self.include_processes + self.exclude_processes:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"`{pattern}` is not a regular expression: {error}") from None

    def wants(self, names: tuple[str, ...]) -> bool:
        def matches(patterns: list[str]) -> bool:
            return any(re.fullmatch(pattern, name) for pattern in patterns for name in names)

        is_included = not self.include_processes or matches(self.include_processes)
        return is_included and not matches(self.exclude_processes)


class DaosSource(Source[DaosSettings]):
    """Reads DAOS clients and engines, and `racktel.shm` programs, from shared memory and dumps.

    Their metrics keep DAOS's names, `client_*` and `engine_*`.
    """

    metrics = (PROCESSES, EXITS, DUMPS, REMOVED)

    def __init__(self, settings: DaosSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._tracker = Tracker(
            settings.key_offset, settings.retain, cleanup=settings.cleanup, is_wanted=settings.wants
        )
        self._dumps = DumpFolders(settings.dump_folders, settings.retain)
        self._exporter: FrameMaker | None = None
        self._has_found = bool(settings.dump_folders)
        self._sweeps = BlockingCalls("daos shared memory")
        self._scans = BlockingCalls("daos dump folders")
        self._lock = asyncio.Lock()
        self._watcher: asyncio.Task[None] | None = None
        self._problems: deque[tuple[str, str]] = deque(maxlen=4 * MAX_RETAINED)  # from threads

    async def start(self) -> None:
        # Only a running collector remembers: `racktel collect` must not use up its files.
        self._dumps.state_file = paths.state_directory() / f"dumps-{quote(self.id, '')}.json"
        if self.settings.watch_interval:
            self._watcher = asyncio.create_task(self._watch())
        await super().start()

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.gather(self._watcher, return_exceptions=True)
        if not self._sweeps.busy:
            self._tracker.close()
        self._sweeps.close()
        self._scans.close()

    async def collect(self, readings: Readings) -> None:
        tracker = self._tracker
        async with self._lock:
            await self._sweeps.run(tracker.sweep, self._note)
            processes, denied = tracker.report(), tracker.denied
            has_agent = tracker.has_agent
        if self.settings.dump_folders:
            processes = self._dumps.not_dumped(processes) + await self._read_dumps()
        has_socket = not self.settings.key_offset and os.path.exists(agent_socket())
        self._has_found |= bool(processes or denied or has_agent or has_socket or self._problems)
        self._has_found |= not tracker.is_idle  # clients that are left out by name
        if not self._has_found:
            raise Absent(_nothing_here())
        while self._problems:
            readings.problem(*self._problems.popleft())
        if denied:
            message = f"may not read {denied} DAOS shared memory segments; {NEEDS_PRIVILEGE}"
            if not processes:
                raise RacktelError(message)
            readings.problem("permission", message)
        elif has_socket and not (processes or has_agent or sysv.in_host_namespace()):
            message = f"daos_agent is here, but not its shared memory; {NEEDS_HOST_IPC}"
            readings.problem("ipc_namespace", message)
        if self._exporter is None:
            self._exporter = FrameMaker(self.settings.names, readings.resource.attributes)
        for resource, frame in self._exporter.frames(processes, readings.time_ns, readings.problem):
            readings.add_frame(resource, frame)
        engines = sum(process.is_engine for process in processes)
        exited = sum(process.retained_since is not None for process in processes)
        readings.add(PROCESSES, len(processes) - engines - exited, kind="client")
        readings.add(PROCESSES, engines, kind="engine")
        readings.add(PROCESSES, exited, kind="exited")
        readings.add(EXITS, tracker.exits)
        readings.add(DUMPS, self._dumps.files_read if self.settings.dump_folders else None)
        readings.add(REMOVED, tracker.cleaner.removed if tracker.cleaner else None)

    async def _read_dumps(self) -> list[Process]:
        """A folder on a file system that hangs must not cost the clients in memory their poll."""
        try:
            async with asyncio.timeout(self.poll_timeout * 0.6):
                await self._scans.run(self._dumps.scan, self._note)
        except (TimeoutError, StillBlocked):
            self._note("dump_folder", "a dump folder does not answer")
        return self._dumps.report()

    async def _watch(self) -> None:
        """Every creation, removal and exit changes the listing, so mostly one read is all."""
        tracker, sweeps_left = self._tracker, 0
        while True:
            slowdown = _IDLE_SLOWDOWN if tracker.is_idle else 1
            await asyncio.sleep(self.settings.watch_interval * slowdown)
            try:
                async with self._lock:
                    now_ns = time.time_ns()
                    if sysv.read_listing() != tracker.segments.listing or tracker.segments.deferred:
                        sweeps_left = _SWEEPS_AFTER_CHANGE
                    if sweeps_left:
                        sweeps_left -= 1
                        await self._sweeps.run(tracker.sweep, self._note_lasting)
                    else:
                        tracker.listed_at_ns = now_ns
            except Exception as error:  # the next poll meets the same fault, and reports it
                self.log.debug("cannot watch for clients: %s", describe(error))

    def _note(self, reason: str, detail: str) -> None:
        self._problems.append((reason, detail))

    def _note_lasting(self, reason: str, detail: str) -> None:
        if reason not in _PASSING_FAULTS:
            self._note(reason, detail)


def _nothing_here() -> str:
    hint = "" if sysv.in_host_namespace() else f"; to see the host's, {NEEDS_HOST_IPC}"
    return f"no DAOS agent, client or engine so far{hint}"
