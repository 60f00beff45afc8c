"""The `daos` source."""

import asyncio
from typing import Literal

from racktel.component import Context
from racktel.config.settings import setting
from racktel.errors import RacktelError
from racktel.model.series import Metric
from racktel.polling.readings import Readings
from racktel.polling.source import Source, SourceSettings

from .discovery import discover
from .exporting import Exporter
from .segments import Segments

PROCESSES = Metric.gauge(
    "racktel.daos.processes", "", "Clients and engines being read", labels="kind", integer=True
)
_PROCESSES_PER_TURN = 64
_PRIVILEGE = "run as the daos_agent user or as root, or grant CAP_IPC_OWNER"


class DaosSettings(SourceSettings):
    names: Literal["2.8", "2.6"] = setting(
        "Whose exporter's names, types and labels to use, whatever version is running.",
        default="2.8",
    )
    key_offset: int = setting(
        "Added to every key. DAOS needs 0; others set `racktel.shm` programs apart from it.",
        default=0,
    )


class DaosSource(Source[DaosSettings]):
    """Reads DAOS clients and engines, and `racktel.shm` programs, from shared memory.

    Their metrics keep DAOS's names, `client_*` and `engine_*`.
    """

    metrics = (PROCESSES,)

    def __init__(self, settings: DaosSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._segments = Segments()
        self._exporter: Exporter | None = None

    async def close(self) -> None:
        self._segments.close()

    async def collect(self, readings: Readings) -> None:
        segments, processes = self._segments, []
        segments.begin(readings.problem)
        for process in discover(segments, self.settings.key_offset, readings.problem):
            processes.append(process)
            if len(processes) % _PROCESSES_PER_TURN == 0:
                await asyncio.sleep(0)  # parsing a new job's trees takes a while
        segments.end()
        if segments.denied:
            denied = f"may not read {len(segments.denied)} shared memory segments; {_PRIVILEGE}"
            if not processes:
                raise RacktelError(denied)
            readings.problem("permission", denied)
        if self._exporter is None:
            self._exporter = Exporter(self.settings.names, readings.resource.attributes)
        for resource, frame in self._exporter.frames(processes, readings.time_ns, readings.problem):
            readings.add_frame(resource, frame)
        engines = sum(process.is_engine for process in processes)
        readings.add(PROCESSES, len(processes) - engines, kind="client")
        readings.add(PROCESSES, engines, kind="engine")
