"""How full the file systems are. A mount that hangs costs only itself."""

import asyncio
import contextlib
import os
import re
from collections import deque
from typing import NamedTuple

from racktel.api import BlockingCalls, Readings
from racktel.system.kernel_files import decoded, read_once

from . import metrics
from .part import Values
from .settings import HostSettings, matches

MAX_THREADS = 64

_PATIENCE = 0.1  # seconds before another thread takes over the remaining mounts
# These have no size; and asking autofs would mount what it stands for.
_NOT_STORAGE = frozenset(
    "autofs binfmt_misc bpf cgroup cgroup2 configfs debugfs devpts fusectl mqueue nsfs proc pstore"
    " rpc_pipefs securityfs selinuxfs sysfs tracefs".split()
)
_MOUNT = re.compile(rb"^\d+ \d+ (\S+) \S+ (\S+) (\S+) .*?- (\S+) (\S*)", re.MULTILINE)
_OCTAL_ESCAPE = re.compile(rb"\\([0-3][0-7]{2})")


class Mount(NamedTuple):
    place: str  # where this process reaches it
    labels: dict[str, str]
    is_local: bool


class Disks:
    """One thread asks all mounts in turn. If it sticks, another goes on with the rest."""

    def __init__(self, settings: HostSettings) -> None:
        self._settings = settings
        self._table = b""
        self._mounts: list[Mount] = []
        self._threads: list[BlockingCalls] = []
        self._being_asked: set[str] = set()

    async def read(self, readings: Readings) -> Values:
        values: Values = []
        mounts = self._current_mounts()
        answers = await self._ask_all([m.place for m in mounts if m.place not in self._being_asked])
        for mount in mounts:
            if mount.place not in answers:
                readings.problem("hung_mount", f"{mount.labels['path']} does not answer")
            elif isinstance(answer := answers[mount.place], OSError):
                # Other users' and other namespaces' mounts are out of reach, which is normal.
                if not isinstance(answer, PermissionError | FileNotFoundError):
                    detail = f"{mount.labels['path']}: {answer.strerror}"
                    readings.problem("unreadable_mount", detail)
            elif answer.f_blocks:
                values += [(metrics.DISK[f], v, mount.labels) for f, v in usage(answer).items()]
        return values

    def close(self) -> None:
        for thread in self._threads:
            thread.close()

    async def _ask_all(self, places: list[str]) -> dict[str, os.statvfs_result | OSError]:
        waiting = deque(places)
        answers: dict[str, os.statvfs_result | OSError] = {}
        calls: list[asyncio.Task[None]] = []
        try:
            async with asyncio.timeout(self._settings.blocking_timeout):
                while waiting and (thread := self._idle_thread()):
                    calls.append(asyncio.create_task(thread.run(self._ask, waiting, answers)))
                    await asyncio.wait(calls[-1:], timeout=_PATIENCE / len(calls))
                await asyncio.gather(*calls)
        except TimeoutError:
            pass
        finally:
            waiting.clear()
            for call in calls:
                call.cancel()
        idle = [thread for thread in self._threads if not thread.busy]
        for thread in idle[1:]:
            thread.close()
            self._threads.remove(thread)
        return dict(answers)

    def _idle_thread(self) -> BlockingCalls | None:
        if all(thread.busy for thread in self._threads) and len(self._threads) < MAX_THREADS:
            self._threads.append(BlockingCalls("statfs"))
        return next((thread for thread in self._threads if not thread.busy), None)

    def _ask(self, waiting: deque[str], answers: dict[str, os.statvfs_result | OSError]) -> None:
        with contextlib.suppress(IndexError):
            while place := waiting.popleft():
                self._being_asked.add(place)
                try:
                    answers[place] = os.statvfs(place)
                except OSError as error:
                    answers[place] = error
                finally:
                    self._being_asked.discard(place)

    def _current_mounts(self) -> list[Mount]:
        try:
            table = read_once(self._settings.path("proc/1/mountinfo"))
        except OSError:
            table = read_once(self._settings.path("proc/self/mountinfo"))
        if table != self._table:
            self._table, self._mounts = table, parse_mounts(table, self._settings)
        return self._mounts


def usage(status: os.statvfs_result) -> dict[str, float | None]:
    block = status.f_frsize or status.f_bsize
    free, used = status.f_bavail * block, (status.f_blocks - status.f_bfree) * block
    inodes_used = max(status.f_files - status.f_ffree, 0)
    return {
        "total": status.f_blocks * block,
        "free": free,
        "used": used,
        "used_percent": 100 * used / (used + free) if used + free else None,
        "inodes_total": status.f_files,
        "inodes_free": status.f_ffree,
        "inodes_used": inodes_used,
        "inodes_used_percent": 100 * inodes_used / status.f_files if status.f_files else None,
    }


def parse_mounts(table: bytes, settings: HostSettings) -> list[Mount]:
    """Local ones first, since they are the least likely to hang."""
    root = os.fsencode(settings.root_path.rstrip("/"))
    visible = {}  # a later mount hides an earlier one at the same place
    for number, escaped, options, kind, source in _MOUNT.findall(table):
        path = _unescaped(escaped)
        if (path + b"/").startswith(root + b"/"):
            path = path[len(root) :] or b"/"
        visible[path] = (
            decoded(number),
            options.split(b","),
            decoded(kind),
            decoded(_unescaped(source)),
        )
    mounts = []
    for path, (number, options, kind, source) in visible.items():
        wanted = matches(decoded(path), settings.mount_points or ["*"]) and b"\0" not in path
        if wanted and kind not in _NOT_STORAGE and kind not in settings.ignore_fs:
            mode = "rw" if b"rw" in options else "ro" if b"ro" in options else "unknown"
            labels = {"path": decoded(path), "fstype": kind, "mode": mode}
            labels |= _device_labels(source, number, settings)
            mounts.append(Mount(os.fsdecode(root + path), labels, source.startswith("/dev/")))
    return sorted(mounts, key=lambda mount: not mount.is_local)


def _unescaped(field: bytes) -> bytes:
    return _OCTAL_ESCAPE.sub(lambda found: bytes([int(found[1], 8)]), field)


def _device_labels(source: str, number: str, settings: HostSettings) -> dict[str, str]:
    labels = {"device": source.replace("/dev/", "")}
    if source.startswith("/dev/mapper/"):
        labels["label"] = source.removeprefix("/dev/mapper/")
    if source == "/dev/root" or "label" in labels:
        with contextlib.suppress(OSError, ValueError):
            link = os.readlink(settings.path(f"sys/dev/block/{number}"))
            labels["device"] = os.path.basename(link)
    return labels
