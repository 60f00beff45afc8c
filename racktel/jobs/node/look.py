"""One look at the node: hooks' notes, the job id file, cgroups and /proc. It may block."""

import contextlib
import os
import pwd
import re
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from racktel.errors import BadData
from racktel.jobs.identity import JOB_ID
from racktel.jobs.node.cgroups import CgroupReading, Cgroups
from racktel.jobs.node.facts import Facts, facts_from
from racktel.jobs.node.machine import boot_id, node_cpu_seconds
from racktel.jobs.node.notes import FORMAT, MAX_NOTE_BYTES, NOTE_NAME, Note
from racktel.system.kernel_files import read_start
from racktel.system.textfile import read_text

_REWRITE_SECONDS = 0.3  # `echo id > file` leaves it empty for a moment
_PROCESSES_ASKED = 32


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
    all_jobs_cpu: tuple[int, float] | None = None
    # By cgroup name: the job id and the facts that its processes gave.
    identities: dict[str, tuple[str, Facts]] = field(default_factory=dict)
    has_cgroups: bool = False
    has_scheduler: bool = False
    again_soon: bool = False
    problems: list[tuple[str, str]] = field(default_factory=list)


class _Versioned(msgspec.Struct):
    format: int


class NodeReader:
    def __init__(self, root: Path, cgroup_root: Path, notes: Path, id_file: Path | None) -> None:
        self.cgroups = Cgroups(cgroup_root)
        self._root = root
        self._notes = notes
        self._id_file = id_file
        self._boot = boot_id(root)
        self._identities: dict[tuple[str, int], tuple[str, Facts]] = {}

    def look(self, seen_notes: set[str]) -> Look:
        look = Look(time.time(), self._boot)
        self._read_notes(look, seen_notes)
        self._read_id_file(look)
        look.cgroups = self.cgroups.jobs()
        look.all_jobs_cpu = self.cgroups.all_jobs_cpu()
        look.has_cgroups = bool(self.cgroups.bases)
        look.has_scheduler |= look.has_cgroups
        look.time, look.cpu = time.time(), node_cpu_seconds(self._root)
        if look.has_scheduler:
            look.cpus = len(re.findall(r"(?m)^cpu\d", self._proc("stat")))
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
        return read_start(self._root / "proc" / name).decode(errors="replace")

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

    def _read_id_file(self, look: Look) -> None:
        try:
            if self._id_file is None:
                raise FileNotFoundError
            look.file_time = self._id_file.stat().st_mtime
            look.has_scheduler = True
            words = read_text(self._id_file, MAX_NOTE_BYTES).split()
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
                why = f"{self._id_file}: `{words[0][:79]}` is neither a job id nor `-`"
                look.problems.append(("job_id_file", why))

    def _identify(self, usage: CgroupReading) -> tuple[str, Facts]:
        """Users control their environment, so the kernel and slurmstepd are asked first."""
        job, uid = usage.name if usage.name.isdecimal() else "", usage.uid
        environment: dict[str, str] = {}
        for pid in usage.pids()[:_PROCESSES_ASKED]:
            owner = re.search(r"(?m)^Uid:\s+(\d+)", self._proc(f"{pid}/status"))
            if step := re.match(r"slurmstepd: \[(\d+)\.", self._proc(f"{pid}/cmdline")):
                job = job or (step[1] if not owner or owner[1] == "0" else "")
                continue
            if owner and owner[1] != "0":
                uid = uid or owner[1]
            if "SLURM_JOB_ID" not in environment:
                pairs = (one.partition("=") for one in self._proc(f"{pid}/environ").split("\0"))
                environment = {key: value for key, _, value in pairs if key.startswith("SLURM")}
        if uid:
            environment["SLURM_JOB_UID"] = uid
            with contextlib.suppress(KeyError, OverflowError):
                environment["SLURM_JOB_USER"] = pwd.getpwuid(int(uid)).pw_name
        claimed = environment.get("SLURM_JOB_ID", "")
        job = job or (claimed if re.fullmatch(r"[0-9]{1,20}", claimed) else "")
        return job, facts_from(environment)
