"""One look at the node: hooks' notes, the job id file, cgroups and /proc. It may block."""

import contextlib
import os
import pwd
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from racktel.errors import BadData
from racktel.jobs.identity import JOB_ID
from racktel.jobs.node.cgroups import CgroupReading, Cgroups
from racktel.jobs.node.facts import Facts, facts_of_process
from racktel.jobs.node.machine import boot_id, node_cpu_seconds
from racktel.jobs.node.notes import FORMAT, MAX_NOTE_BYTES, NOTE_NAME, Note
from racktel.system import kernel_files
from racktel.system.textfile import read_text

_STEPD = re.compile(r"slurmstepd: \[(\d+)\.")
_REWRITE_SECONDS = 0.3  # `echo id > file` leaves it empty for a moment
_PROCESSES_ASKED = 32
_GLANCE_SECONDS = 0.05
_ONE_MOMENT_SECONDS = 0.5


@dataclass
class Look:
    time: float
    boot: str
    cpu: float | None = None
    cpus: int = 0
    memory: int | None = None
    memory_total: int | None = None
    notes: list[Note] = field(default_factory=list)  # those not seen before, oldest first
    note_names: set[str] | None = None
    file_job: str | None = None  # empty: no job; None: cannot tell just now
    file_time: float = 0.0
    cgroups: list[CgroupReading] = field(default_factory=list)
    # Cgroups as they were when a step of theirs last ended, by name and inode.
    parting: dict[tuple[str, int], CgroupReading] = field(default_factory=dict)
    all_jobs_cpu: tuple[int, float] | None = None
    huge_faults: int | None = None  # the node's, for cgroups that do not count their own
    booted: float | None = None
    freezer_time: float = 0.0  # when a job was last seen being frozen or thawed
    stepd_jobs: set[str] = field(default_factory=set)  # looked for only when a job begins
    # By cgroup name: the job id and the facts that its processes gave.
    identities: dict[str, tuple[str, Facts]] = field(default_factory=dict)
    has_cgroups: bool = False
    has_scheduler: bool = False
    # Cgroups that were made since the last look and are not among those read, as far as is known.
    unread: set[str] = field(default_factory=set)
    is_blind: bool = False  # no such cgroup would have been noticed
    is_late: bool = False  # a poll was missed since the last look
    again_soon: bool = False
    problems: list[tuple[str, str]] = field(default_factory=list)


class _Versioned(msgspec.Struct):
    format: int


class NodeReader:
    def __init__(
        self, root: Path, cgroup_root: Path, notes: Path, id_files: Sequence[Path]
    ) -> None:
        self.cgroups = Cgroups(cgroup_root)
        self._root = root
        self._notes = notes
        self._id_files = id_files
        self._boot = boot_id(root)
        self._identities: dict[tuple[str, int], tuple[str, Facts]] = {}
        self.job_folders: dict[Path, CgroupReading] = {}
        self._parting: dict[tuple[str, int], CgroupReading] = {}
        self._glanced: dict[Path, float] = {}
        self.freezer_time = 0.0

    def glance(self, folder: Path) -> None:
        """For when a step of that job has ended: its cgroup may be gone before the next look."""
        now, known = time.monotonic(), self.job_folders.get(folder)
        if known and now >= self._glanced.get(folder, 0.0) + _GLANCE_SECONDS:
            self._glanced[folder] = now
            with contextlib.suppress(OSError):
                if (fresh := known.again()) and fresh.cpu is not None:
                    self._parting[fresh.name, fresh.inode] = fresh

    def look(self, seen_notes: set[str], has_bare_jobs: bool = False) -> Look:
        """`has_bare_jobs` says that a running job has no cgroup to show that it is still there."""
        began = time.time()
        look = self._look(seen_notes, has_bare_jobs)
        if look.time - began > _ONE_MOMENT_SECONDS:  # a hang came between its readings
            first, look = look, self._look(seen_notes, has_bare_jobs)
            look.parting = first.parting | look.parting
            look.has_scheduler |= first.has_scheduler
        return look

    def _look(self, seen_notes: set[str], has_bare_jobs: bool) -> Look:
        look = Look(time.time(), self._boot)
        self._read_notes(look, seen_notes)
        self._read_id_file(look)
        look.has_scheduler |= bool(self.job_folders)  # it may have gone with its last job
        look.cgroups = self.cgroups.jobs()
        self.job_folders = {usage.main: usage for usage in look.cgroups}
        look.parting, self._glanced = self._parting.copy(), {}
        for key in look.parting.keys() - {(usage.name, usage.inode) for usage in look.cgroups}:
            del self._parting[key]
        look.freezer_time = self.freezer_time
        if any(usage.faults is not None and usage.huge_faults is None for usage in look.cgroups):
            huge = re.search(r"(?m)^thp_fault_alloc (\d{1,20})$", self._proc("vmstat"))
            look.huge_faults = int(huge[1]) if huge else 0
        if has_bare_jobs and any(note.kind == "begin" for note in look.notes):
            look.stepd_jobs = self._jobs_with_a_stepd()
        look.all_jobs_cpu = self.cgroups.all_jobs_cpu()
        look.has_cgroups = bool(self.cgroups.bases)
        look.has_scheduler |= look.has_cgroups
        look.time, look.cpu = time.time(), node_cpu_seconds(self._root)
        if look.has_scheduler:
            stat = self._proc("stat")
            look.cpus = len(re.findall(r"(?m)^cpu\d", stat))
            booted = re.search(r"\nbtime (\d{1,12})", stat)
            look.booted = float(booted[1]) if booted else None
            memory = dict(re.findall(r"(?m)^(Mem\w+): +(\d+) kB", self._proc("meminfo")))
            if {"MemTotal", "MemAvailable"} <= memory.keys():
                look.memory_total = int(memory["MemTotal"]) * 1024
                look.memory = look.memory_total - int(memory["MemAvailable"]) * 1024
        known, self._identities = self._identities, {}
        for usage in look.cgroups:
            key = usage.name, usage.inode
            look.identities[usage.name] = identity = known.get(key) or self._identify(usage)
            if "name" in identity[1].labels:
                self._identities[key] = identity
        return look

    def _proc(self, name: str) -> str:
        return kernel_files.read_start(self._root / "proc" / name).decode(errors="replace")

    def _jobs_with_a_stepd(self) -> set[str]:
        pids = kernel_files.numbered(str(self._root / "proc"), "")
        daemons = (pid for pid in pids if self._proc(f"{pid}/comm").startswith("slurmstepd"))
        titles = (_STEPD.match(self._proc(f"{pid}/cmdline")) for pid in daemons)
        return {title[1] for title in titles if title}

    def _read_notes(self, look: Look, seen: set[str]) -> None:
        try:
            names = set(os.listdir(self._notes))
        except FileNotFoundError:
            names = set()
        except OSError as error:
            look.problems.append(("hook_note", f"cannot read {self._notes}: {error.strerror}"))
            look.has_scheduler = True
            return
        look.note_names = names & seen
        for name in sorted(filter(NOTE_NAME.fullmatch, names - seen)):
            look.note_names.add(name)
            try:
                text = read_text(self._notes / name, MAX_NOTE_BYTES)
                if msgspec.json.decode(text, type=_Versioned).format != FORMAT:
                    raise BadData("another version of racktel wrote it")
                look.notes.append(msgspec.json.decode(text, type=Note))
            except (BadData, msgspec.MsgspecError, RecursionError) as error:
                look.problems.append(("hook_note", f"skipped {self._notes / name}: {error}"))
        look.has_scheduler |= bool(look.note_names)

    def _newest_id_file(self) -> tuple[float, Path]:
        found = []
        for path in self._id_files:
            with contextlib.suppress(FileNotFoundError):
                found.append((path.stat().st_mtime, path))
        if not found:
            raise FileNotFoundError
        return max(found)

    def _read_id_file(self, look: Look) -> None:
        try:
            look.file_time, path = self._newest_id_file()
            look.has_scheduler = True
            words = read_text(path, MAX_NOTE_BYTES).split()
        except FileNotFoundError:
            look.file_job, look.file_time = "", look.time
        except (BadData, OSError) as error:
            look.has_scheduler = True
            look.problems.append(("job_id_file", str(error)))
        else:
            if not words and 0 <= time.time() - look.file_time < _REWRITE_SECONDS:
                look.again_soon = True
            elif not words or words[0] in ("-", "0"):
                look.file_job = ""
            elif JOB_ID.fullmatch(words[0][:79]):
                look.file_job = words[0][:79]
            else:
                why = f"{path}: `{words[0][:79]}` is neither a job id nor `-`"
                look.problems.append(("job_id_file", why))

    def _identify(self, usage: CgroupReading) -> tuple[str, Facts]:
        """Users control their environment, so the kernel and slurmstepd are asked first."""
        job, uid = usage.name if usage.name.isdecimal() else "", usage.uid
        environment: dict[str, str] = {}
        for pid in usage.pids()[:_PROCESSES_ASKED]:
            owner = re.search(r"(?m)^Uid:\s+(\d+)", self._proc(f"{pid}/status"))
            if step := _STEPD.match(self._proc(f"{pid}/cmdline")):
                job = job or (step[1] if not owner or owner[1] == "0" else "")
                continue
            if owner and owner[1] != "0":
                uid = uid or owner[1]
            if "SLURM_JOB_ID" not in environment:
                pairs = (one.partition("=") for one in self._proc(f"{pid}/environ").split("\0"))
                environment = {k: v for k, _, v in pairs if k.startswith(("SLURM", "CUDA_VIS"))}
        environment.pop("SLURM_JOB_USER", None)
        environment["SLURM_JOB_UID"] = uid
        if uid:
            with contextlib.suppress(KeyError, OverflowError):
                environment["SLURM_JOB_USER"] = pwd.getpwuid(int(uid)).pw_name
        claimed = environment.get("SLURM_JOB_ID", "")
        job = job or (claimed if re.fullmatch(r"[0-9]{1,20}", claimed) else "")
        return job, facts_of_process(environment)
