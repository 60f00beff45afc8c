"""The process that made a segment: whether it still runs, and which job it belongs to."""

import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass

from racktel.shm.sysv import Listed

UNKNOWN_JOB = "unknown"
_HIDDEN = -1  # start time of a process that exists, but that /proc does not show us
_CLOCK_SLACK_SECONDS = 2
_MAX_FILE_BYTES = 2**20
_MAX_JOB_CHARACTERS = 255
_SCHEDULER_VARIABLES = ("SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID")
_SCHEDULER_CGROUP = re.compile(
    r"slurm[^\n]*?/job_([0-9]+)(?:/|$)|/pbs_jobs\.service/jobid/([^/\n]+)", re.MULTILINE
)


@dataclass(slots=True)
class Creator:
    pid: int
    start_ticks: int
    names: tuple[str, ...] = ()  # its command name, and its program's, which is not cut short
    daos_job: str | None = None  # as its environment sets it
    has_default_job: bool = False  # its environment could be read, and sets none
    scheduler_job: str | None = None

    @property
    def began_ns(self) -> int:
        if self.start_ticks == _HIDDEN:
            return 0
        boot_ns = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        return boot_ns + self.start_ticks * 10**9 // os.sysconf("SC_CLK_TCK")


def start_ticks(pid: int) -> int | None:
    """With the pid, this names one process for good. None if it has exited."""
    fields = _read(pid, "stat", 2048).rpartition(b")")[2].split(None, 20)
    if len(fields) > 19:
        is_gone = fields[0] in b"ZX" and int(fields[17]) <= 1  # threads can outlive the first
        return None if is_gone else int(fields[19])
    try:
        os.kill(pid, 0)  # sends nothing; /proc may be mounted with hidepid
    except ProcessLookupError:
        return None
    except PermissionError:
        pass
    return _HIDDEN


def find_creator(listed: Listed) -> Creator | None:
    """None if it has exited, even if another process has its pid by now."""
    pid = listed.creator_pid
    ticks = start_ticks(pid)
    if ticks is None:
        return None
    creator = Creator(pid, ticks)
    is_younger = creator.began_ns / 1e9 > listed.changed_at + _CLOCK_SLACK_SECONDS
    if is_younger and not _may_have_attached(listed):  # a step of the clock also makes it look so
        return None
    program = _text(_read(pid, "cmdline", 4096).partition(b"\0")[0]).rpartition("/")[2]
    command = _text(_read(pid, "comm")).removesuffix("\n")
    creator.names = tuple(filter(None, (command, program)))
    pairs = (entry.partition("=") for entry in _text(_read(pid, "environ")).split("\0") if entry)
    environment = {name: value[:_MAX_JOB_CHARACTERS] for name, _, value in pairs}
    creator.daos_job = environment.get(environment.get("DAOS_JOBID_ENV") or "DAOS_JOBID") or None
    creator.has_default_job = bool(environment) and not creator.daos_job
    creator.scheduler_job = scheduler_job(_text(_read(pid, "cgroup")), environment)
    return creator


def scheduler_job(cgroups: str, environment: Mapping[str, str]) -> str | None:
    """The cgroup comes first, since a process cannot choose its own."""
    if found := _SCHEDULER_CGROUP.search(cgroups):
        return found[1] or found[2]
    return next(filter(None, map(environment.get, _SCHEDULER_VARIABLES)), None)


def job_of(daos_job: str | None, pid: int, creator: Creator | None) -> str | None:
    """DAOS's id, unless it is the default `<hostname>-<pid>`, which makes each rank a job."""
    is_chosen = creator is not None and creator.daos_job == daos_job
    if daos_job and (is_chosen or not daos_job.endswith(f"-{pid}")):
        return daos_job
    if creator and (creator.scheduler_job or creator.names):
        return creator.scheduler_job or creator.names[0]
    return UNKNOWN_JOB if daos_job else None


def _may_have_attached(listed: Listed) -> bool:
    maps = _read(listed.creator_pid, "maps", 16 * _MAX_FILE_BYTES)
    if not maps:
        return listed.attached > 0
    return re.search(rb" %d +/SYSV" % listed.shmid, maps) is not None


def _read(pid: int, name: str, limit: int = _MAX_FILE_BYTES) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read(limit)
    except OSError:
        return b""


def _text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")
