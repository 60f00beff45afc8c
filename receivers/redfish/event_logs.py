"""Follows the BMCs' event logs. A position is saved only after its entries were delivered."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from racktel.api import BadData, RacktelError, Receiver, Resource, Signal, describe, state_directory
from racktel.model.logs import LogRecord, log_batch
from racktel.model.resource import HOST, INSTANCE, local_host_name

from ..events.witness import witness
from .bmc import Bmc
from .client import ROOT, UnreadableResource
from .log_entries import LogReader, News, as_record, find_logs
from .log_position import Position
from .settings import RedfishSettings
from .walker import Abilities, Walker, identity

_ACK_SECONDS = 30
_LONGEST_ABSENCE = 7 * 86400
_STOP_SECONDS = 5
_INCOMPLETE_RETRY_SECONDS = 300


class EventLogs:
    """Runs beside the polls: logs are a BMC's slowest replies, and must not delay its sensors."""

    def __init__(
        self,
        receiver: Receiver[RedfishSettings],
        bmcs: Callable[[], Sequence[Bmc]],
        host_of: Callable[[Bmc], str],
    ) -> None:
        self._host_of = host_of
        self._receiver = receiver
        self._bmcs = bmcs
        self._folder = Path(receiver.settings.event_logs.directory or state_directory() / "redfish")
        self._followers: dict[str, Follower] = {}
        self._passes: dict[str, asyncio.Task[None]] = {}
        self._clock: asyncio.Task[None] | None = None

    def start(self) -> None:
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        if not (self._folder.is_dir() and os.access(self._folder, os.W_OK)):
            raise RacktelError(
                f"cannot keep the event logs' positions in {self._folder};"
                " set `event_logs.directory` or RACKTEL_STATE_DIR to a folder that we may write"
            )
        self._clock = asyncio.create_task(self._keep_time())

    async def stop(self) -> None:
        tasks = [*self._passes.values(), self._clock] if self._clock else []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        # A delivery that is cut off before its position is saved would be repeated.
        if deliveries := [one.delivery for one in self._followers.values() if one.delivery]:
            await asyncio.wait(deliveries, timeout=_STOP_SECONDS)
            for delivery in deliveries:
                delivery.cancel()

    async def _keep_time(self) -> None:
        settings = self._receiver.settings
        while True:
            self._begin_passes()
            await asyncio.sleep(settings.event_logs.interval or settings.collection_interval)

    def _begin_passes(self) -> None:
        self._passes = {url: task for url, task in self._passes.items() if not task.done()}
        try:
            bmcs = self._bmcs()
        except RacktelError as error:
            self._receiver.stats.error("targets", f"keeping the known targets: {error}")
            bmcs = [follower.bmc for follower in self._followers.values()]
        known, self._followers = self._followers, {}
        for bmc in bmcs:
            follower = known.get(bmc.name)
            if follower is None or follower.bmc is not bmc:
                follower = Follower(bmc, self._receiver, self._folder)
            self._followers[bmc.name] = follower
            follower.host = self._host_of(bmc)
            if bmc.name not in self._passes:
                self._passes[bmc.name] = asyncio.create_task(follower.catch_up())


class Follower:
    """The logs of one BMC."""

    def __init__(self, bmc: Bmc, receiver: Receiver[RedfishSettings], folder: Path) -> None:
        self.bmc = bmc
        self.host = ""  # whose events its entries are
        self.delivery: asyncio.Task[None] | None = None
        self._receiver = receiver
        self._settings = receiver.settings.event_logs
        self._position = Position(folder, receiver.id, bmc.name)
        self._is_loaded = False
        self._is_saved = True
        self._links: list[str] = []
        self._discover_at = 0.0
        self._read_at: dict[str, float] = {}  # when the last pass over each log began
        host = local_host_name()
        instance = f"{host}/{receiver.id}/{bmc.name}"
        self._resource = Resource.of({HOST: host, INSTANCE: instance, **bmc.attributes})

    async def catch_up(self) -> None:
        try:
            await self._prepare()
            for link in self._links:
                try:
                    await self._read(link)
                except UnreadableResource as failure:
                    self._report("unreadable_log", failure)
        except Exception as error:
            self._receiver.log.debug("reading event logs failed", exc_info=True)
            self._report("event_logs", error)

    def _report(self, reason: str, error: Exception) -> None:
        self._receiver.stats.error(reason, f"{self.bmc.name}: event logs: {describe(error)}")

    async def _prepare(self) -> None:
        if not self._is_loaded:
            try:
                await asyncio.to_thread(self._position.load)
            except BadData as error:
                self._report("position", BadData(f"{error}; entries may be sent again"))
            self._is_loaded = True
        if not self._is_saved:
            await self._save()
        if time.monotonic() >= self._discover_at:
            walker = Walker(self.bmc.client, Abilities())
            found = await find_logs(walker, self._settings.skip)
            pause: float = self._receiver.settings.discovery_interval
            if not all(failure.lasting for failure in walker.failures):
                found = list(dict.fromkeys(found + self._links))
                pause = min(pause, _INCOMPLETE_RETRY_SECONDS) if found else 0
                self._report("unreadable_log", walker.failures[0])
            self._links, self._discover_at = found, time.monotonic() + pause

    async def _read(self, link: str) -> None:
        log = identity(link).removeprefix(ROOT).removesuffix("/Entries")
        reader = LogReader(self.bmc.client, self._position.known(log), self._settings.max_entries)
        began = time.time()
        news = await reader.read(link)
        if news.entries:
            self.delivery = asyncio.create_task(self._deliver(log, news))
            await asyncio.shield(self.delivery)
        self._read_at[log] = began
        if news.is_cut:
            self._report("log_too_long", RacktelError(f"{log} is too long; read only part of it"))

    async def _deliver(self, log: str, news: News) -> None:
        now_ns, address = time.time_ns(), urlsplit(self.bmc.name).hostname or ""
        records = [as_record(one, log, address, now_ns) for one in news.entries]
        batch = log_batch("racktel.redfish", ((self._resource, one) for one in records), now_ns)
        try:
            await self._receiver.context.outlet.deliver(batch, _ACK_SECONDS)
        except BadData as error:  # sending them again cannot help
            self._receiver.stats.drop("rejected", Signal.LOGS, batch.items, str(error))
        self._show(log, records, now_ns / 1e9)
        self._position.advance(log, news.present, 2 * self._settings.max_entries)
        await self._save()

    def _show(self, log: str, records: list[LogRecord], now: float) -> None:
        """A BMC's clock is often hours off, so an entry's time must lie between two passes.

        What a log held before it was ever read cannot be dated, and makes no event.
        """
        since = self._read_at.get(log)
        if since is None and not self._position.known(log):
            return
        events = witness(self._receiver.context)
        for record in records:
            claimed = record.time_ns / 1e9
            if since is not None:
                moment = claimed if since <= claimed <= now else now
            elif now - _LONGEST_ABSENCE <= claimed <= now:  # it came while racktel was stopped
                moment = claimed
            else:
                continue
            events.see_bmc_entry(self.host, self.bmc.name, record, moment)

    async def _save(self) -> None:
        self._is_saved = False
        try:
            await asyncio.to_thread(self._position.save)
            self._is_saved = True
        except OSError as error:
            self._report("position", error)
