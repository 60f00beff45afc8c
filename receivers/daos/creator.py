"""The process that made a segment: whether it still runs, and which job it belongs to."""

import os
import re
import time
from dataclasses import dataclass

from racktel.jobs.identity import job_of_daos_client, job_of_process
from racktel.shm.sysv import Listed
from racktel.system.kernel_files import decoded, read_start

_HIDDEN = -1  # start time of a process that exists, but that /proc does not show us
_CLOCK_SLACK_SECONDS = 2
_MAX_FILE_BYTES = 2**20
_MAX_JOB_CHARACTERS = 255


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
    program = decoded(_read(pid, "cmdline", 4096).partition(b"\0")[0]).rpartition("/")[2]
    command = decoded(_read(pid, "comm")).removesuffix("\n")
    creator.names = tuple(filter(None, (command, program)))
    pairs = (entry.partition("=") for entry in decoded(_read(pid, "environ")).split("\0") if entry)
    environment = {name: value[:_MAX_JOB_CHARACTERS] for name, _, value in pairs}
    creator.daos_job = environment.get(environment.get("DAOS_JOBID_ENV") or "DAOS_JOBID") or None
    creator.has_default_job = bool(environment) and not creator.daos_job
    creator.scheduler_job = job_of_process(decoded(_read(pid, "cgroup")), environment)
    return creator


def job_of(daos_job: str | None, pid: int, creator: Creator | None) -> str | None:
    if creator is None:
        return job_of_daos_client(daos_job, pid)
    return job_of_daos_client(
        daos_job,
        pid,
        is_chosen=creator.daos_job == daos_job,
        scheduler_job=creator.scheduler_job,
        command=next(iter(creator.names), None),
    )


def _may_have_attached(listed: Listed) -> bool:
    maps = _read(listed.creator_pid, "maps", 16 * _MAX_FILE_BYTES)
    if not maps:
        return listed.attached > 0
    return re.search(rb" %d +/SYSV" % listed.shmid, maps) is not None


def _read(pid: int, name: str, limit: int = _MAX_FILE_BYTES) -> bytes:
    return read_start(f"/proc/{pid}/{name}", limit)
