"""The `log_store` exporter."""

import asyncio
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from racktel.api import (
    Batch,
    BoundedCache,
    ByteSize,
    Context,
    Duration,
    Exporter,
    PushSettings,
    RacktelError,
    Rejected,
    Signal,
    describe,
    peer_of,
    setting,
    state_directory,
)
from racktel.jobs.access import AccessRule, RuleKeeper
from racktel.jobs.model import JobFilter, Rights
from racktel.logs.store.access import PURPOSE, LogDesk
from racktel.logs.store.blocks import sent_in, with_peer
from racktel.logs.store.database import LogRights, ReadableRun
from racktel.logs.store.keeper import Keeper
from racktel.system.local_sockets import LocalServer

if TYPE_CHECKING:
    from racktel.jobs.store import JobStore

_MOST_RUNS = 10_000  # of one user, and of the accounts that they lead; the newest first
_MARGIN_SECONDS = 300  # for clocks, and for a job's prolog and epilog
_RUNS_SECONDS = 10

_Runs = list[ReadableRun]


class LogStoreSettings(PushSettings):
    name: str = setting("Logs are kept in `logs/NAME` in the state directory.", default="default")
    max_bytes: ByteSize = setting(
        "The most to keep, compressed. Whoever holds the most loses their oldest first.",
        default=ByteSize(256 * 2**20),
    )
    max_age: Duration = setting("How long to keep a record.", default=Duration(7 * 86400))
    job_owners_read: bool = setting(
        "Let each user of this machine read what their own jobs wrote.", default=True
    )
    administrators: list[str] = setting(
        "Users who read all, as root and the portal's administrators do.", default=[]
    )

    def check(self) -> None:
        super().check()
        if not re.fullmatch(r"\w[\w.+-]{0,47}", self.name, re.ASCII):
            raise ValueError("`name` is up to 48 letters, digits and . _ + -")
        if self.max_bytes < 2**20 or self.max_age < 1:
            raise ValueError("`max_bytes` must be at least 1MiB, and `max_age` at least 1s")


class LogStoreExporter(Exporter[LogStoreSettings]):
    """Keeps logs on this machine, within a size and an age, for `racktel logs`."""

    signals = frozenset({Signal.LOGS})

    def __init__(self, settings: LogStoreSettings, context: Context) -> None:
        super().__init__(settings, context)
        folder = state_directory() / "logs" / settings.name
        self._keeper = Keeper(folder, settings.max_bytes, settings.max_age, self.log)
        self._thread = ThreadPoolExecutor(1, f"racktel-{self.id}")
        self._desk = LogDesk(folder, self._rights_of)
        self._server = LocalServer(PURPOSE, settings.name, self._desk.answer)
        self._runs: BoundedCache[Rights, tuple[float, _Runs]] = BoundedCache(8 * _MOST_RUNS)
        self._tidying: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._tidying = asyncio.create_task(self._keep_tidy())
        try:
            await self._server.start()
        except OSError as error:
            self.log.warning("users cannot read their jobs' logs: %s", describe(error))

    async def stop(self) -> None:
        await self._server.stop()
        self._desk.close()
        if self._tidying:
            self._tidying.cancel()
            await asyncio.wait(
                [asyncio.wrap_future(self._thread.submit(self._keeper.close))], timeout=5
            )
        self._thread.shutdown(wait=False, cancel_futures=True)

    def before_queue(self, batch: Batch) -> Batch:
        return with_peer(batch, peer_of(batch.origin))

    async def send(self, batch: Batch) -> Rejected | None:
        await self._in_thread(self._keeper.add, sent_in(batch))
        return None

    async def _keep_tidy(self) -> None:
        while True:
            try:
                await self._in_thread(self._keeper.tidy)
            except (RacktelError, OSError) as error:
                self.stats.error("upkeep", f"cannot delete old logs: {describe(error)}")
            await asyncio.sleep(min(self.settings.max_age / 4, 60))

    async def _in_thread(self, work: Callable[..., None], *arguments: Any) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def _rights_of(self, uid: int, user: str) -> LogRights | None:
        keepers = (one for one in self.context.components if isinstance(one, RuleKeeper))
        rule = next((keeper.access_rule for keeper in keepers), AccessRule())
        rights = rule.unix_visitor(uid, user).rights
        if rights is None or user in self.settings.administrators:
            return None
        if not self.settings.job_owners_read:
            raise RacktelError("this tier's logs are only for its administrators")
        return LogRights(user, self._runs_of(rights))

    def _runs_of(self, rights: Rights) -> _Runs:
        """As this tier's job store has them: a log names no account, and not always a user."""
        cached = self._runs.get(rights)
        if cached and time.monotonic() - cached[0] < _RUNS_SECONDS:
            return cached[1]
        runs: _Runs = []
        for other in self.context.components:
            if other.context.section == "exporters" and other.id.partition("/")[0] == "job_store":
                for some in {replace(rights, accounts=()), rights}:
                    runs += self._runs_in(other.store, some)  # type: ignore[attr-defined]
        return self._runs.put(rights, (time.monotonic(), runs), 1 + len(runs))[1]

    def _runs_in(self, store: "JobStore", rights: Rights) -> _Runs:
        now, runs = time.time(), []
        wanted = JobFilter(rights=rights, since=now - self.settings.max_age - _MARGIN_SECONDS)
        for job in store.each(wanted, limit=_MOST_RUNS):
            if job.start is not None:
                end = job.end or (now if job.running else job.last_seen or job.start)
                span = int((job.start - _MARGIN_SECONDS) * 1e9), int((end + _MARGIN_SECONDS) * 1e9)
                ids = {job.id, job.raw_id} - {""}
                runs += [ReadableRun(id, job.cluster, job.user, *span) for id in ids]
        return runs
