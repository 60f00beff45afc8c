"""The `jobs` receiver."""

import asyncio
import contextlib
import time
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
    Metric,
    RacktelError,
    Readings,
    Source,
    SourceSettings,
    describe,
    setting,
    state_directory,
    write_atomically,
)
from racktel.jobs.identity import job_of_cgroup
from racktel.jobs.node import presence
from racktel.jobs.node.cgroups import CgroupReading
from racktel.jobs.node.gpus import Gpu, Gpus, share_of
from racktel.jobs.node.ledger import FORMAT, Ledger, TrackedJob
from racktel.jobs.node.look import Look, NodeReader
from racktel.jobs.node.machine import boot_id
from racktel.jobs.node.notes import NOTE_NAME, default_folder
from racktel.jobs.node.watcher import Watcher
from racktel.model.resource import JOB
from racktel.system.textfile import read_text

INFO = Metric.gauge(
    presence.INFO,
    "",
    "1 for each job on the node",
    labels="user, uid, account, queue, name, shared",
    integer=True,
)
START = Metric.gauge(presence.START_TIME, "s", "When it began here, in Unix time")
END = Metric.gauge(presence.END_TIME, "s", "When it ended here; in its last report only")
CPU_TIME = Metric.counter("job.cpu.time", "s", "CPU time since it began", integer=False)
CPU_COUNT = Metric.gauge("job.cpu.count", "{cpu}", "CPUs that it was given here", integer=True)
MEMORY = Metric.gauge("job.memory.usage", "By", "Memory, less the page cache", integer=True)
PEAK = Metric.gauge("job.memory.peak", "By", "The most that it has used", integer=True)
LIMIT = Metric.gauge("job.memory.limit", "By", "The most that it may use", integer=True)
IO = Metric.counter("job.io", "By", "Traffic to local block devices", labels="direction")
GPU_USE = Metric.gauge("job.gpu.utilization", "1", "Share of time busy, 0 to 1", labels="gpu")
GPU_MEMORY = Metric.gauge("job.gpu.memory.usage", "By", "GPU memory", labels="gpu", integer=True)

_SETTLE_SECONDS = 0.02  # Slurm makes a job's cgroups one controller after another
_PAUSE_SECONDS = 0.2
_SAMPLING_SECONDS = 2
_GPU_SECONDS = 2
_SAVE_SECONDS = 60
_MAX_STATE_BYTES = 64 * 2**20


class JobsSettings(SourceSettings):
    job_id_file: str = setting(
        "TACC's file: a job's id, or `-`. Empty switches it off.", default="/var/run/TACC_jobid"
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
    sample_sources: bool = setting("Poll every source at each begin and end.", default=True)


class JobsSource(Source[JobsSettings]):
    """The jobs on this node and what each uses, from hooks, TACC's job id file and cgroups."""

    metrics = (INFO, START, END, CPU_TIME, CPU_COUNT, MEMORY, PEAK, LIMIT, IO, GPU_USE, GPU_MEMORY)

    def __init__(self, settings: JobsSettings, context: Context) -> None:
        super().__init__(settings, context)
        root, id_file = Path(settings.root_path), settings.job_id_file.strip()
        self._notes = Path(settings.hook_directory or default_folder()).absolute()
        self._id_file = Path(id_file).absolute() if id_file else None
        cgroup_root = Path(settings.cgroup_root or root / "sys/fs/cgroup")
        self._node = NodeReader(root, cgroup_root, self._notes, self._id_file)
        self._gpus = Gpus(root)
        self._reading, self._reading_gpus = BlockingCalls("jobs"), BlockingCalls("jobs-gpus")
        default_state = state_directory() / f"{quote(self.id, safe='')}.json"
        self._state_file = Path(settings.state_file or default_state)
        self._state_problem = ""
        self._ledger = self._load()
        self._saved: object = None
        self._save_at = 0.0
        # Known from the outset, so that the first poll of the other sources is labelled.
        same_boot = self._ledger.boot == boot_id(root)
        self.local_jobs = self._ledger.running_ids() if same_boot else frozenset()
        self._is_running = self._has_looked = False
        self._reported: set[int] = set()
        self._watcher: Watcher | None = None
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
        self._is_running = True  # `racktel collect` must not touch a running collector's state
        paths = [self._notes, *filter(None, [self._id_file])]
        names = {part for path in paths for part in path.parts}

        def matters(name: str) -> bool:
            is_job = job_of_cgroup(name) or NOTE_NAME.fullmatch(name)
            return bool(is_job) or name in names or "slurm" in name or name.startswith("uid_")

        try:
            self._watcher = Watcher(matters, self._woken.set)
        except OSError as error:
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
                if self._saved is not None:
                    await self._reading.run(self._save, msgspec.json.encode(self._ledger))
                await self._reading_gpus.run(self._gpus.close)
        self._reading.close()
        self._reading_gpus.close()

    def _forget_reported(self) -> None:
        """Only now, so that a job's last report is made again if we die while making it."""
        self._ledger.jobs = [job for job in self._ledger.jobs if id(job) not in self._reported]
        self._reported = set()

    async def collect(self, readings: Readings) -> None:
        ledger = self._ledger
        look = await self._reading.run(self._node.look, ledger.seen_notes)
        self._forget_reported()
        members = ledger.update(look, patience=max(60, 2 * self.settings.collection_interval))
        if self._state_problem:
            look.problems.append(("state_file", self._state_problem))
            self._state_problem = ""
        self._react(look)
        gpus, pids = await self._read_gpus(members, look)
        ids = set()
        for job in ledger.jobs:
            if job.id in ids:  # requeued: one resource cannot show both runs at once
                self._woken.set()
                continue
            ids.add(job.id)
            _report(readings.about({JOB: job.id}), job, gpus, pids.get(job.id, set()))
            if job.end is not None:
                self._reported.add(id(job))
        await self._save_if_due(look)
        for reason, detail in look.problems:
            readings.problem(reason, detail)
        if not (look.has_scheduler or ledger.jobs or look.problems):
            raise Absent("no Slurm cgroup, note from a prolog, or job id file so far")

    def _react(self, look: Look) -> None:
        running = self._ledger.running_ids()
        if not (self._is_running and self._has_looked):
            self.local_jobs, self._has_looked = running, True
        elif running != self.local_jobs:
            self._changed.set()
        if look.again_soon:
            self._woken.set()
        if self._watcher:
            folders = [self._notes, *([self._id_file.parent] if self._id_file else [])]
            self._watcher.watch([*folders, *self._node.cgroups.watched])

    async def _read_gpus(
        self, members: list[tuple[TrackedJob, CgroupReading]], look: Look
    ) -> tuple[list[Gpu], dict[str, set[int]]]:
        def read() -> tuple[list[Gpu], dict[str, set[int]]]:
            return self._gpus.read(), {job.id: set(usage.pids()) for job, usage in members}

        if self._ledger.running_ids() and self._gpus.present():
            try:
                async with asyncio.timeout(_GPU_SECONDS):
                    return await self._reading_gpus.run(read)
            except (RacktelError, OSError) as error:
                look.problems.append(("gpu", f"no GPU figures: {describe(error)}"))
        return [], {}

    async def _save_if_due(self, look: Look) -> None:
        ledger = self._ledger
        outline = [(job.id, job.end, job.inode) for job in ledger.jobs], bool(look.notes)
        is_due = outline != self._saved or (ledger.jobs and time.monotonic() >= self._save_at)
        if self._is_running and is_due and (look.has_scheduler or self._saved is not None):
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
        """A job's last sample is taken while the node still bears its label, its first after."""
        while await self._changed.wait():
            self._changed.clear()
            before, after = self.local_jobs, self._ledger.running_ids()
            if before == after:
                continue
            if len(before) == 1:
                await self._sample_others()
            self.local_jobs = after
            if len(before) != 1 or after - before:
                await self._sample_others()
            self._changed.set()  # there may have been another change meanwhile
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _sample_others(self) -> None:
        others = [c for c in self.context.components if isinstance(c, Source) and c is not self]
        if others and self.settings.sample_sources:
            # A slow source is not waited for, and one that is stuck gets no second request.
            busy = {task.get_name() for task in self._tasks}
            tasks = {one.id: self._spawn(_sample(one)) for one in others if one.id not in busy}
            for name, task in tasks.items():
                task.set_name(name)
            if tasks:
                await asyncio.wait(tasks.values(), timeout=_SAMPLING_SECONDS)


async def _sample(source: Source[Any]) -> None:
    if source.pollers:  # or it has not started yet
        source.context.outlet.offer(await source.poll_now())


def _report(readings: Readings, job: TrackedJob, gpus: list[Gpu], pids: set[int]) -> None:
    labels = dict(sorted(job.facts.labels.items()))
    readings.add(INFO, 1, **labels | {"shared": "true" if job.shared else "false"})
    readings.add(START, job.start)
    readings.add(END, job.end)
    readings.add(CPU_TIME, job.cpu)
    readings.add(CPU_COUNT, job.cpus)
    readings.add(MEMORY, job.memory)
    readings.add(PEAK, job.peak)
    readings.add(LIMIT, job.limit)
    for direction, size in zip(("read", "write"), job.io or (), strict=False):
        readings.add(IO, size, direction=direction)
    for gpu in gpus if job.end is None else ():
        if share := share_of(gpu, pids, job.facts.gpus, job.owns_node):
            readings.add(GPU_USE, share[0], gpu=str(gpu.index))
            readings.add(GPU_MEMORY, share[1], gpu=str(gpu.index))
