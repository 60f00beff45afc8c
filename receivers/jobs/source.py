"""The `jobs` receiver."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Coroutine
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from racktel.api import (
    Absent,
    BadData,
    BlockingCalls,
    Context,
    RacktelError,
    Readings,
    Source,
    SourceSettings,
    describe,
    setting,
    state_directory,
    write_atomically,
)
from racktel.engine.polling.poller import Poller
from racktel.jobs.identity import job_of_cgroup
from racktel.jobs.node import gres, presence
from racktel.jobs.node.amd_gpus import AnyGpus
from racktel.jobs.node.cgroups import FREEZER_FILES, CgroupReading, unread_cgroups
from racktel.jobs.node.executables import Executables
from racktel.jobs.node.gpu_owners import GpuOwners, GpuUse
from racktel.jobs.node.ledger import FORMAT, Ledger
from racktel.jobs.node.look import Look, NodeReader
from racktel.jobs.node.machine import boot_id
from racktel.jobs.node.notes import NOTE_NAME, default_folder
from racktel.jobs.node.tracked import EndReason, TrackedJob
from racktel.jobs.node.watcher import Watcher
from racktel.model.resource import JOB, local_host_name
from racktel.system.textfile import read_text

from .report import EXECUTABLE, INTERVAL, METRICS, report

_TACC_FILES = "/var/run/TACC_jobid", "/var/run/stats_jobid"
_SETTLE_SECONDS = 0.02  # Slurm makes a job's cgroups one controller after another
_PAUSE_SECONDS = 0.2
_SAMPLING_SECONDS = 2
_GPU_SECONDS = 2
_EXECUTABLES_SECONDS = 1
_SAVE_SECONDS = 60
_LATE_LOOK, _MISSED_LOOKS = 1.2, 2.5  # intervals
_KEPT_RUNS = 256
_MAX_STATE_BYTES = 64 * 2**20


class JobsSettings(SourceSettings):
    job_id_file: str = setting(
        f"TACC's file: a job's id, or `-`. By default {_TACC_FILES[1]} is read too. Empty "
        "switches it off.",
        default=_TACC_FILES[0],
    )
    hook_directory: str = setting(
        "Where `racktel jobs begin` and `end` leave notes; by default `job-notes` in the state "
        "directory.",
        default="",
    )
    state_file: str = setting(
        "What lets it carry on after a restart; by default in the state directory.", default=""
    )
    root_path: str = setting("Where the host's /proc and /sys are, in a container.", default="/")
    cgroup_root: str = setting("By default /sys/fs/cgroup under `root_path`.", default="")
    gres_file: str = setting(
        "Slurm's gres.conf, which says how it numbers GPUs; by default in its usual places.",
        default="",
    )
    sample_sources: bool = setting("Poll every source at each begin and end.", default=True)
    executables: bool = setting("Report the names of each job's busiest programs.", default=True)


class JobsSource(Source[JobsSettings]):
    """The jobs on this node and what each uses, from hooks, TACC's job id file and cgroups."""

    metrics = METRICS

    def __init__(self, settings: JobsSettings, context: Context) -> None:
        super().__init__(settings, context)
        root = Path(settings.root_path)
        self._notes = Path(settings.hook_directory or default_folder()).absolute()
        self._id_files = _id_files(settings.job_id_file.strip(), root)
        cgroup_root = Path(settings.cgroup_root or root / "sys/fs/cgroup")
        self._node = NodeReader(root, cgroup_root, self._notes, self._id_files)
        self._gpus, self._gpu_owners = AnyGpus(root), GpuOwners()
        usual = [root / place for place in gres.USUAL_PLACES]
        self._gres_files = [Path(settings.gres_file)] if settings.gres_file else usual
        self._gpu_order: gres.GpuOrder | list[int] | None = None
        self._host = local_host_name()
        self._reading, self._reading_gpus = BlockingCalls("jobs"), BlockingCalls("jobs-gpus")
        self._executables, self._reading_executables = Executables(root), BlockingCalls("jobs-exe")
        default_state = state_directory() / f"{quote(self.id, safe='')}.json"
        self._state_file = Path(settings.state_file or default_state)
        self._state_problem = ""
        self._ledger = self._load()
        self._saved: object = None
        self._save_at = 0.0
        # Known from the outset, so that the first poll of the other sources is labelled.
        same_boot = self._ledger.boot == boot_id(root)
        self.local_jobs = self._ledger.occupant_ids() if same_boot else frozenset()
        self.is_running = False  # `racktel collect` must not touch a running collector's state
        self._has_looked = False
        self._may_have_ended = False  # a cgroup has gone, and the other sources are not yet sampled
        self._last_gone: tuple[list[str], float] = [], 0.0  # whose it was, and when
        self._reported: list[TrackedJob] = []
        self._ended_runs: deque[presence.LocalRun] = deque(maxlen=_KEPT_RUNS)
        self._watcher: Watcher | None = None
        self._lacks_inotify = False
        self._woken, self._changed = asyncio.Event(), asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    def _load(self) -> Ledger:
        try:
            if self._state_file.exists():
                text = read_text(self._state_file, _MAX_STATE_BYTES)
                if (ledger := msgspec.json.decode(text, type=Ledger)).format == FORMAT:
                    return ledger
                raise BadData("another version of racktel wrote it")
        except (BadData, OSError, msgspec.MsgspecError, RecursionError) as error:
            self._state_problem = f"starting afresh, without {self._state_file}: {error}"
        return Ledger()

    def _save(self, state: bytes) -> None:
        self._state_file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._state_file, state)

    async def start(self) -> None:
        self.is_running = True
        names = {part for path in (self._notes, *self._id_files) for part in path.parts}

        def matters(name: str) -> bool:
            if name in FREEZER_FILES:
                self.freezer_written()
                return True
            is_job = job_of_cgroup(name) or NOTE_NAME.fullmatch(name)
            return bool(is_job) or name in names or "slurm" in name or name.startswith("uid_")

        try:
            self._watcher = Watcher(matters, self._woken.set, self.step_ended)
        except OSError as error:
            self._lacks_inotify = True
            self.log.warning("jobs are noticed only at each poll: inotify: %s", error.strerror)
        self._spawn(self._poll_when_woken())
        self._spawn(self._follow_changes())
        await super().start()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await super().stop()

    async def close(self) -> None:
        if self._watcher:
            self._watcher.close()
            self._watcher = None
        with contextlib.suppress(OSError, RacktelError):
            async with asyncio.timeout(_SAMPLING_SECONDS):
                if self.is_running and self._saved is not None:
                    await self._reading.run(self._save, msgspec.json.encode(self._ledger))
                await self._reading_gpus.run(self._gpus.close)
        self._reading.close()
        self._reading_gpus.close()
        self._reading_executables.close()

    async def collect(self, readings: Readings) -> None:
        ledger = self._ledger
        made = self._watcher.take_made() if self._watcher else set()
        look = await self._reading.run(self._node.look, ledger.seen_notes, ledger.has_bare_jobs())
        # Only now, so that a job's last report is made again if we die while making it.
        ledger.forget(self._reported)
        self._ended_runs += map(_run_of, self._reported)
        self._reported = []
        patience = max(60, 2 * self.settings.collection_interval)
        last_look = ledger.time
        look.is_late = look.time - last_look > _LATE_LOOK * self.settings.collection_interval
        look.is_blind = self._watcher.is_blind if self._watcher else self._lacks_inotify
        if self._watcher:  # a hang may have come in the middle of the look
            look.unread = unread_cgroups(made | self._watcher.made(), look.cgroups)
        members = ledger.update(look, patience, was_away=not self._has_looked)
        self._note_unwatched(look, last_look, made)
        if self._state_problem:
            look.problems.append(("state_file", self._state_problem))
            self._state_problem = ""
        self._react(look)
        gpus = await self._read_gpus(members, look)
        await self._read_executables(members, look)
        ids = set()
        for job in ledger.jobs:
            if job.id in ids:  # requeued: one resource cannot show both runs at once
                self._woken.set()
                continue
            ids.add(job.id)
            report(own := readings.about({JOB: job.id}), job, gpus.get(job.id))
            own.add(INTERVAL, float(self.settings.collection_interval))
            for name, seconds in self._executables.busiest(job).items():
                own.add(EXECUTABLE, seconds, executable=name)
            if job.end is not None:
                self._reported.append(job)
        await self._save_if_due(look)
        for reason, detail in look.problems:
            readings.problem(reason, detail)
        if not (look.has_scheduler or ledger.jobs or look.problems):
            raise Absent("no Slurm cgroup, note from a prolog, or job id file so far")

    def step_ended(self, job_folder: Path) -> None:
        self._node.glance(job_folder)

    def freezer_written(self) -> None:
        self._node.freezer_time = time.time()

    def job_runs(self) -> list[presence.LocalRun]:
        """The jobs that run here, after those that ended lately."""
        return [*self._ended_runs, *map(_run_of, self._ledger.jobs)]

    def _note_unwatched(self, look: Look, since: float, made: set[str]) -> None:
        """`made` has the names of the folders that appeared between the last look and this."""
        ledger = self._ledger
        is_late = look.time - since > _MISSED_LOOKS * self.settings.collection_interval
        if (since and is_late) or (self.is_running and not self._has_looked):
            ledger.note_absence(since)
        elif since:
            ledger.note_passers(since, unread_cgroups(made, look.cgroups), look.is_blind)
        if self._watcher and look.is_blind:
            why = "jobs are noticed only at each poll; raise fs.inotify.max_user_watches"
            look.problems.append(("inotify", why))

    def _react(self, look: Look) -> None:
        present = self._ledger.occupant_ids()
        if not (self.is_running and self._has_looked):
            self.local_jobs, self._has_looked = present, True
        elif present != self.local_jobs:
            self._changed.set()
        elif any(job.ending is EndReason.REQUEUED for job in self._ledger.jobs):
            self._may_have_ended = True  # the label stays, but the new run needs its first sample
            self._changed.set()
        elif gone := [j.id for j in self._ledger.jobs if j.missed and j.missed[1] == look.time]:
            # That is its end, should no epilog come. But a job may have thousands of steps.
            ids, at = self._last_gone
            if gone != ids or abs(look.time - at) >= self.settings.collection_interval:
                self._may_have_ended, self._last_gone = True, (gone, look.time)
                self._changed.set()
        if look.again_soon:
            self._woken.set()
        if self._watcher:
            folders = [self._notes, *{path.parent for path in self._id_files}]
            self._watcher.watch(
                [*folders, *self._node.cgroups.watched, *self._node.job_folders],
                [folder for usage in look.cgroups for folder in usage.freezers],
            )

    async def _read_gpus(
        self, members: list[tuple[TrackedJob, CgroupReading]], look: Look
    ) -> dict[str, list[GpuUse]]:
        jobs = [job for job in self._ledger.jobs if job.end is None and not job.is_suspended]

        def read() -> dict[str, list[GpuUse]]:
            if self._gpu_order is None or look.notes:  # Slurm may have been configured anew
                self._gpu_order = gres.gpu_order(self._gres_files, self._host)
            pids = {job.id: set(usage.pids()) for job, usage in members}
            # A suspended job keeps its memory on a GPU, but starts no work there.
            frozen = {pid for job, _ in members if job.is_suspended for pid in pids[job.id]}
            gpus = [gpu.without(frozen) for gpu in self._gpus.read()]
            return self._gpu_owners.uses(gpus, jobs, pids, self._gpu_order)

        if jobs and self._gpus.present():
            try:
                async with asyncio.timeout(_GPU_SECONDS):
                    return await self._reading_gpus.run(read)
            except (RacktelError, OSError) as error:
                look.problems.append(("gpu", f"no GPU figures: {describe(error)}"))
        return {}

    async def _read_executables(
        self, members: list[tuple[TrackedJob, CgroupReading]], look: Look
    ) -> None:
        """On a thread of its own, since asking about one job's stuck process can block."""
        due = self._executables.due(self._ledger.jobs, members, look.time)
        if due and self.settings.executables and not self._reading_executables.busy:
            with contextlib.suppress(RacktelError, OSError):
                async with asyncio.timeout(_EXECUTABLES_SECONDS):
                    await self._reading_executables.run(self._executables.look, due, look.time)

    async def _save_if_due(self, look: Look) -> None:
        ledger = self._ledger
        outline = [(job.id, job.end, job.inode) for job in ledger.jobs], bool(look.notes)
        is_due = outline != self._saved or (ledger.jobs and time.monotonic() >= self._save_at)
        if self.is_running and is_due and (look.has_scheduler or self._saved is not None):
            self._saved, self._save_at = outline, time.monotonic() + _SAVE_SECONDS
            try:
                await self._reading.run(self._save, msgspec.json.encode(ledger))
            except OSError as error:
                why = f"cannot write {self._state_file}: {error.strerror}; set `state_file`"
                look.problems.append(("state_file", why))

    async def _poll_when_woken(self) -> None:
        while await self._woken.wait():
            await asyncio.sleep(_SETTLE_SECONDS)
            self._woken.clear()
            await _sample(self)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _follow_changes(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            if await self.follow_change():
                self._changed.set()  # there may have been another change meanwhile
                await asyncio.sleep(_PAUSE_SECONDS)

    async def follow_change(self) -> bool:
        """A job's last sample is taken while the node still bears its label, its first after."""
        before, after = self.local_jobs, self._ledger.occupant_ids()
        may_have_ended, self._may_have_ended = self._may_have_ended, False
        if before and (before != after or may_have_ended):
            await self._sample_others()
        if before == after:
            return False
        self.local_jobs = after
        # With no job to sample for, only slow sources would keep the old label for long.
        await self._sample_others(slower_than=0 if after else self.settings.collection_interval)
        return True

    async def _sample_others(self, slower_than: float = 0) -> None:
        sources = (c for c in self.context.components if isinstance(c, Source) and c is not self)
        others = [  # of several targets, some may be on a slower clock than their source
            one
            for one in sources
            if one.settings.collection_interval > slower_than or len(one.pollers) > 1
        ]
        if others and self.settings.sample_sources:
            # A slow source is not waited for, and one that is stuck gets no second request.
            busy = {task.get_name() for task in self._tasks}
            tasks = {one.id: self._spawn(_sample(one)) for one in others if one.id not in busy}
            for name, task in tasks.items():
                task.set_name(name)
            if tasks:
                await asyncio.wait(tasks.values(), timeout=_SAMPLING_SECONDS)


def _run_of(job: TrackedJob) -> presence.LocalRun:
    return presence.LocalRun(job.id, job.facts.labels.get("user", ""), job.start, job.end)


def _id_files(given: str, root: Path) -> list[Path]:
    if given != _TACC_FILES[0]:
        return [Path(given).absolute()] if given else []
    # Under another root, /var/run may be a link that leads out of it.
    folders = [Path("/var/run"), *([root / "var/run", root / "run"] if root != Path("/") else [])]
    return [Path(folder, Path(file).name).absolute() for folder in folders for file in _TACC_FILES]


async def _sample(source: Source[Any]) -> None:
    """Each target's batch goes on at once: held for a slower one, its next could overtake it."""

    async def one(poller: Poller) -> None:
        source.context.outlet.offer(await poller.poll(time.time_ns(), source.poll_timeout))

    if len(source.pollers) > 1:
        await asyncio.gather(*map(one, source.pollers.values()))
    elif source.pollers:  # or it has not started yet
        source.context.outlet.offer(await source.poll_now())
