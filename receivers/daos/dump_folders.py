"""Takes each file in the dump folders once, and reports it as a client that has just exited."""

import itertools
import json
import os
import stat
import time
from collections.abc import Sequence
from pathlib import Path

from racktel.api import BadData, TooLarge, describe, write_atomically
from racktel.system.textfile import decode_text, read_text

from .creator import job_of
from .dump import FILE_NAME, MAX_DUMP_BYTES, parse_dump
from .process import Process
from .segments import Problem, SharedLeaves
from .tracker import MAX_RETAINED

MAX_FILES = 100_000  # in one folder
MAX_CLAIMS = 100_000
_READING_SECONDS = 2.0  # in one poll
_WRITING_SECONDS = 60.0  # after this long, a file that is cut short will stay so
_STATE_VERSION = 1


def read_dump_file(path: str, shared: SharedLeaves) -> tuple[Process, bool]:
    """The client, and whether the file was whole. Raises BadData."""
    named = FILE_NAME.fullmatch(_printable(os.path.basename(path)))
    if not named:
        raise BadData(f"{path}: a dump is named <job>-<pid>.csv")
    try:
        # Any user may write to the folder: follow no link, and wait on no pipe.
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise BadData(f"{path} is not a plain file")
            raw = file.read(MAX_DUMP_BYTES + 1)
    except OSError as error:
        raise BadData(f"cannot read {path}: {error.strerror}") from error
    if len(raw) > MAX_DUMP_BYTES:
        raise TooLarge(f"{path} is larger than the limit of {MAX_DUMP_BYTES:,} bytes")
    daos_job, pid = named[1].replace("%2F", "/"), int(named[2])
    dump = parse_dump(decode_text(raw, path), path, pid)
    process = Process(False, pid, f"{pid}~{named[1]}", job_of(daos_job, pid, None), daos_job)
    process.shape, process.words = [((), shared.of(dump.leaves))], dump.words
    process.retained_since, process.ended_at = time.monotonic(), status.st_mtime
    return process, dump.is_whole


def list_dump_files(folder: str) -> dict[str, list[int]]:
    """Each file's path, with its size and time."""
    files: dict[str, list[int]] = {}
    with os.scandir(folder) as entries:
        for count, entry in enumerate(entries):
            if count >= MAX_FILES:
                raise TooLarge(f"{folder} has more than {MAX_FILES:,} files; delete old dumps")
            if FILE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                try:
                    status = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                files[entry.path] = [status.st_size, status.st_mtime_ns]
    return files


class DumpFolders:
    """`scan` blocks. With a `state_file`, what was read is remembered across restarts."""

    def __init__(self, folders: Sequence[str], retain: float) -> None:
        self.state_file: Path | None = None
        self.files_read = 0
        self._folders = list(dict.fromkeys(map(os.path.abspath, folders)))
        self._retain = retain
        self._shared = SharedLeaves()
        # By folder and path: size, time and the client's start.
        self._read: dict[str, dict[str, list[int]]] | None = None
        self._is_saved = True
        self._retained: dict[str, Process] = {}
        # Whether each client was first met as a dump. No cache: to forget is to count twice.
        self._claims: dict[int, bool] = {}

    def not_dumped(self, in_memory: list[Process]) -> list[Process]:
        """A 2.6 client has both a segment and a dump. Only the one that is met first counts."""
        # A list first, since a scan that overran may still be adding.
        if (excess := len(self._claims) - MAX_CLAIMS) > 0:
            for key in list(itertools.islice(self._claims, excess)):
                del self._claims[key]
        return [one for one in in_memory if one.is_engine or self._claim(one, is_dump=False)]

    def _claim(self, process: Process, is_dump: bool) -> bool:
        started = process.mark("started_at")
        key = (started or 0) << 32 | process.number
        return not started or self._claims.setdefault(key, is_dump) == is_dump

    def scan(self, problem: Problem) -> None:
        if self._read is None:
            self._read = self._load(problem)
        oldest = time.monotonic() - self._retain
        self._retained = {
            path: process
            for path, process in self._retained.items()
            if not process.is_reported or (process.retained_since or 0) > oldest
        }
        deadline = time.monotonic() + _READING_SECONDS
        for folder in self._folders:
            try:
                files = list_dump_files(folder)
            except (OSError, TooLarge) as error:
                problem("dump_folder", f"cannot list dumps: {describe(error)}")
                continue
            before = self._read.get(folder, {})
            read = {path: mark for path, mark in before.items() if path in files}
            changed = [path for path, mark in files.items() if read.get(path, [])[:2] != mark]
            for path in sorted(changed, key=lambda path: files[path][1]):
                if time.monotonic() > deadline or len(self._retained) >= MAX_RETAINED:
                    break  # the rest wait for a later poll
                mark = read.get(path, [])
                counted = mark[2:] if mark[:1] == files[path][:1] else []
                if (started := self._take(path, counted, problem)) is not None:
                    read[path] = files[path] + started
            self._is_saved &= read == before
            self._read[folder] = read
        self._save(problem)

    def report(self) -> list[Process]:
        processes = list(self._retained.values())  # a scan that overran may still be adding
        for process in processes:
            process.is_reported = True
        return processes

    def _take(self, path: str, counted: list[int], problem: Problem) -> list[int] | None:
        """None to come back later; else the start of the client counted from this file, if any.

        `counted` is the last such answer if the size is the same, as when it was only touched.
        """
        try:
            process, is_whole = read_dump_file(path, self._shared)
        except BadData as error:
            problem("bad_dump", str(error))
            # Permissions can be put right.
            return None if isinstance(error.__cause__, OSError) else counted
        if not is_whole:
            if abs(time.time() - (process.ended_at or 0)) < _WRITING_SECONDS:
                return None
            problem("partial_dump", f"{path} is cut short; taking its whole rows")
        started, earlier = process.mark("started_at"), self._retained.get(path)
        if earlier and earlier.mark("started_at") == started:  # it was cut at the end of a row
            earlier.shape, earlier.words = process.shape, process.words
            earlier.is_reported = False
        elif [started] != counted and self._claim(process, is_dump=True):
            # No collector has counted any of it, however long ago the process began.
            process.not_before_ns = time.time_ns()
            process.instance += f"~{started}"
            self._retained[path] = process
            self.files_read += 1
        return [started] if started else []

    def _load(self, problem: Problem) -> dict[str, dict[str, list[int]]]:
        if self.state_file is None or not os.path.exists(self.state_file):
            return {}
        try:
            state = json.loads(read_text(self.state_file, 2**28))
            if state["version"] != _STATE_VERSION:
                raise BadData(f"it is of version {state['version']}, not {_STATE_VERSION}")
            saved = {folder: state["folders"].get(folder, {}) for folder in self._folders}
            return {name: {k: list(v) for k, v in own.items()} for name, own in saved.items()}
        except (BadData, ValueError, LookupError, TypeError, AttributeError) as error:
            problem("dump_state", f"reading all dumps again: {self.state_file}: {describe(error)}")
            return {}

    def _save(self, problem: Problem) -> None:
        if self.state_file is None or self._is_saved:
            return
        try:
            self.state_file.parent.mkdir(parents=True, exist_ok=True)
            state = {"version": _STATE_VERSION, "folders": self._read}
            write_atomically(self.state_file, json.dumps(state).encode())
            self._is_saved = True
        except OSError as error:
            problem("dump_state", f"dumps will be read again after a restart: {describe(error)}")


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")
