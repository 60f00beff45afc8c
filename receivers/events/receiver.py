"""The `events` receiver."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import msgspec

from racktel.api import (
    Batch,
    ConfigError,
    Context,
    Duration,
    RacktelError,
    Signal,
    Source,
    Target,
    describe,
    setting,
)
from racktel.jobs.events.kinds import event_of
from racktel.jobs.events.model import KERNEL, Event
from racktel.jobs.events.records import as_batch, digest
from racktel.jobs.node.machine import boot_id
from racktel.logs.follower import DeliverySettings, LogFollower
from racktel.logs.positions import Positions
from racktel.model.logs import LogRecord
from racktel.model.resource import local_host_name
from racktel.system import kernel_files

from .bmc import bmc_event
from .daos import daos_states
from .folding import LONGEST_FOLD, Folder
from .kernel import BEGINS_WITH_PROCESS, KERNEL_PATTERNS, job_named
from .patterns import first_match, read_patterns
from .readings import TargetWatch, doubted
from .witness import Witness

if TYPE_CHECKING:
    from racktel.health.results import CheckResult

_GATHER_SECONDS = 0.5  # events come in bursts
_UPDATE_SECONDS = 15  # between reports of a higher count
_MOST_IN_A_BATCH = 1000
_RECENT_BOOT = 3600  # with no memory of an earlier boot, an older one is no news


class EventsSettings(DeliverySettings):
    root_path: str = setting("Where the host's / is, in a container.", default="/")
    patterns_file: str = setting(
        "The site's own [patterns](events.md#your-own-patterns); a reload reads them again.",
        default="",
    )
    fold_window: Duration = setting(
        "A repeat within this of the one before only raises the event's count.",
        default=Duration(120),
    )
    max_per_hour: int = setting(
        "Events of one kind, host and job. Further ones become one that names no single part.",
        default=60,
    )

    def check(self) -> None:
        if self.max_per_hour < 1 or not 1 <= self.fold_window <= LONGEST_FOLD / 2:
            raise ValueError("`max_per_hour` is at least 1, and `fold_window` from 1s to 30m")


class _Memory(msgspec.Struct):
    boot: str
    is_running: bool  # still true at the next start, if the collector was never stopped
    sequence: int  # of the last kernel line that made an event
    standing: list[Event]
    unsent: list[Event]


class EventsReceiver(LogFollower[EventsSettings], Witness):
    """Makes [events](events.md) of reboots, and of what these receivers of its collector see:
    `kernel_log`, `redfish`, `spdk`, `health`, `hpc`, `nvidia` and `amdgpu`."""

    def __init__(self, settings: EventsSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._root, self._host = Path(settings.root_path), local_host_name()
        self._folder = Folder(settings.fold_window, settings.max_per_hour)
        self._memory = Positions(self, settings.storage, _Memory)
        self._site = read_patterns("")
        self._watches: WeakKeyDictionary[Target, TargetWatch] = WeakKeyDictionary()
        self._boot, self._sequence = "", -1
        self._has_recalled = False

    def validate(self) -> None:
        self._site = read_patterns(self.settings.patterns_file)
        with contextlib.suppress(ConfigError):  # a site's file may drop the tier's `file_storage`
            self._memory.storage()

    def see_kernel_line(self, text: str, time: float, sequence: int) -> None:
        self._recall()
        if sequence <= self._sequence or BEGINS_WITH_PROCESS.match(text):
            return  # after a kill, the last lines come again
        matched = first_match(self._site["kernel"], text) or first_match(KERNEL_PATTERNS, text)
        if matched and (event := matched[0].event(matched[1], time, self._host, KERNEL)):
            self._sequence = sequence
            job = job_named(matched[1], time, self._root)
            id = digest(self._boot or time, sequence)
            self._folder.add(replace(self._with_gpu_names(event), job=job, id=id))
            self._wake()

    def see_bmc_entry(self, host: str, bmc: str, entry: LogRecord, time: float) -> None:
        self._recall()
        if event := bmc_event(self._site["bmc"], host, entry, time):
            watches = (watch for target, watch in self._watches.items() if target.name == bmc)
            self._folder.add(doubted(event) if any(w.serves_several for w in watches) else event)
            self._wake()

    def see_poll(self, source: Source[Any], target: Target, batch: Batch, host: str = "") -> None:
        self._recall()
        if not (watch := self._watches.get(target)):
            watch = self._watches[target] = TargetWatch(source.id.partition("/")[0])
        self._take(
            watch.events(batch, host, time.time(), lambda *place: place in self._folder.standing)
        )

    def see_checks(self, results: "Sequence[CheckResult]") -> None:
        self._recall()
        self._take(daos_states(results, self._folder.faults(), self._host, time.time()))

    def _take(self, polled: Iterable[Event]) -> None:
        for event in polled:
            (self._folder.hold if event.lasting else self._folder.add)(event)
        self._wake()

    def _wake(self) -> None:
        if self._folder.has_news:
            self.woken.set()

    def _with_gpu_names(self, event: Event) -> Event:
        """The kernel knows a GPU by its address, and a job by its UUID."""
        for watch in self._watches.values() if event.part_type == "gpu" else ():
            for alias in event.aliases:
                if names := watch.gpus.get(alias):
                    return replace(event, part=names[0], aliases=names[1:])
        return event

    def _recall(self) -> None:
        """Other receivers may start, and see something, before this one does."""
        if self._has_recalled:
            return
        self._has_recalled, self._boot, saved = True, boot_id(self._root), None
        try:
            saved = self._memory.load(lock=False)
        except (RacktelError, OSError) as error:  # a node with no disk must still start
            self.log.warning("it remembers nothing across a restart: %s", describe(error))
        if saved:
            self._folder.restore(saved.standing, saved.unsent)
        if saved and saved.boot == self._boot:
            self._sequence = saved.sequence
        else:
            self._folder.forget_kernel()
            self._note_boot(saved)

    def _note_boot(self, saved: _Memory | None) -> None:
        booted = _boot_time(self._root)
        if self._boot and booted and (saved or time.time() - booted < _RECENT_BOOT):
            kind = "boot" if not saved else "unclean_reboot" if saved.is_running else "reboot"
            self._folder.add(event_of(kind, booted, self._host, source="boot", id=self._boot))

    async def start(self) -> None:
        self._recall()
        await self._save()
        await super().start()

    async def close(self) -> None:
        if self._has_recalled:
            await self._save()

    async def _save(self) -> None:
        faults, unsent = self._folder.faults(), [*self._folder.unsent.values()]
        await self._memory.save(
            _Memory(self._boot, not self.stopping, self._sequence, faults, unsent)
        )

    async def follow(self) -> None:
        while not self.stopping:
            await self.send_news()
            await self.rest(_UPDATE_SECONDS)
            if not self.stopping:
                await asyncio.sleep(_GATHER_SECONDS)
        await self.send_news()

    async def send_news(self) -> None:
        folder = self._folder
        if lost := folder.lost:
            folder.lost = 0
            self.stats.drop("too_many", Signal.LOGS, lost, "too many events wait for the pipeline")
        unsent, folder.has_news = [*folder.unsent.values()], False
        if unsent:
            await self._save()
            for first in range(0, len(unsent), _MOST_IN_A_BATCH):
                some = unsent[first : first + _MOST_IN_A_BATCH]
                await self.hand_on([as_batch(some, time.time_ns())], self._wait)
                folder.sent(some)
            await self._save()
        self._wake()

    async def _wait(self, seconds: float) -> None:
        """While the pipeline refuses, what happens meanwhile must still survive a kill."""
        await self._save()
        await self.rest(seconds)
        if not self.stopping:
            await asyncio.sleep(_GATHER_SECONDS)


def _boot_time(root: Path) -> float:
    for line in kernel_files.read_start(root / "proc/stat", 2**20).split(b"\n"):
        if line.startswith(b"btime ") and line[6:].isdigit():
            return float(line[6:])
    return 0.0
