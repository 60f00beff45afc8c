"""The `redfish` source: keeps the list of BMCs."""

import asyncio
import os
from collections.abc import Sequence
from typing import ClassVar
from urllib.parse import urlsplit

from racktel.api import BadData, ClientTls, Context, HttpClient, Signal, Target
from racktel.model.resource import local_host_name
from racktel.system.textfile import read_text

from ..events.witness import WitnessedSource
from . import metrics
from .bmc import Bmc
from .event_logs import EventLogs
from .settings import MAX_FILE_BYTES, RedfishSettings, parse_targets

MAX_REPLY_BYTES = 8 * 2**20


class RedfishSource(WitnessedSource[RedfishSettings]):
    """Reads temperatures, fans, voltages, power, supplies and health from BMCs.

    Series also get `rack`, `row`, `room` and `datacenter` where the chassis has a location.
    In a logs pipeline it also passes on each entry of their event logs, once.
    """

    metrics = metrics.ALL
    signals: ClassVar[frozenset[Signal]] = frozenset({Signal.METRICS, Signal.LOGS})

    def __init__(self, settings: RedfishSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._clients: list[tuple[ClientTls, HttpClient]] = []
        self._bmcs: dict[str, Bmc] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._file_version: object = self._version_on_disk()
        self._load()
        self._event_logs = EventLogs(self, self.targets, self.host_of)

    async def start(self) -> None:
        if self.context.outlet.accepts(Signal.LOGS):
            self._event_logs.start()
        if self.context.outlet.accepts(Signal.METRICS):
            await super().start()

    def targets(self) -> Sequence[Bmc]:
        version = self._version_on_disk()
        if version != self._file_version:
            self._load()
            self._file_version = version
            self.log.info("read %s again: %d BMCs", self.settings.targets_file, len(self._bmcs))
        return list(self._bmcs.values())

    def host_of(self, target: Target) -> str:
        """Of several BMCs that name no host, none is known to be this machine's."""
        assert isinstance(target, Bmc)
        if target.endpoint.host or self._without_host == 1:
            return target.endpoint.host or local_host_name()
        return urlsplit(target.name).netloc

    async def close(self) -> None:
        await self._event_logs.stop()
        await asyncio.gather(*(bmc.close() for bmc in self._bmcs.values()), *self._closing)
        for _, client in self._clients:
            await client.close()

    def _version_on_disk(self) -> object:
        try:
            status = os.stat(self.settings.targets_file)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def _load(self) -> None:
        path = self.settings.targets_file
        text = read_text(path, MAX_FILE_BYTES) if path else ""
        from_file = parse_targets(text, path, self._bad_line)
        try:
            endpoints = self.settings.endpoints(from_file)
        except ValueError as error:
            raise BadData(f"{path}: {error}") from None
        self._without_host = sum(not endpoint.host for endpoint in endpoints)
        known, self._bmcs = self._bmcs, {}
        for endpoint in endpoints:
            if endpoint.url in known and known[endpoint.url].endpoint == endpoint:
                self._bmcs[endpoint.url] = known.pop(endpoint.url)
            else:
                self._bmcs[endpoint.url] = Bmc(endpoint, self._client(endpoint.tls), self.settings)
        for bmc in known.values():
            task = asyncio.create_task(bmc.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)

    def _bad_line(self, cause: str) -> None:
        self.stats.error("bad_line", f"{cause}; the other lines are used")

    def _client(self, tls: ClientTls) -> HttpClient:
        """One for each TLS setting: loading the authorities takes tens of milliseconds."""
        for known, client in self._clients:
            if known == tls:
                return client
        self._clients.append((tls, HttpClient(tls, MAX_REPLY_BYTES)))
        return self._clients[-1][1]
