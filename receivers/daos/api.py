"""Clients' metrics as plain objects, for programs and for `racktel daos metrics`."""

import logging
import math
import os
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from racktel.api import BadData
from racktel.shm.format import NEEDS_PRIVILEGE, NodeType

from .dump_folders import list_dump_files, read_dump_file
from .process import Process
from .segments import SharedLeaves
from .tracker import Tracker
from .tree import Leaf

_log = logging.getLogger("racktel.daos")
_PARSING_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class Stats:
    samples: int
    sum: int
    min: int
    max: int
    mean: float
    stddev: float


@dataclass(frozen=True, slots=True)
class Reading:
    """One metric. A timestamp's value is Unix seconds, a duration's or snapshot's nanoseconds."""

    path: str
    type: str
    value: int
    unit: str
    description: str
    stats: Stats | None
    # Each bucket's inclusive upper bound (None for the last) and its own count.
    buckets: tuple[tuple[int | None, int], ...]


@dataclass(frozen=True, slots=True)
class Client:
    """One process. Times are Unix seconds; what is not known is None."""

    pid: int
    jobid: str | None
    daos_jobid: str | None
    command: str | None
    running: bool
    started_at: int | None
    ended_at: float | None
    metrics: Mapping[str, Reading]  # by path below the process

    @property
    def bytes_read(self) -> int:
        return self._transferred("fetch")

    @property
    def bytes_written(self) -> int:
        return self._transferred("update")

    def _transferred(self, operation: str) -> int:
        ending = f"/xferred/{operation}"
        return sum(one.value for path, one in self.metrics.items() if path.endswith(ending))


class Reader:
    """For reading repeatedly. A client that exits between reads is kept for `retain` seconds."""

    def __init__(self, *, key_offset: int = 0, retain: float = 60.0, pid: int | None = None):
        self._tracker = Tracker(key_offset, retain, only_pid=pid, parsing_seconds=_PARSING_SECONDS)
        self._warned: set[str] = set()

    def read(self, jobid: str | None = None) -> list[Client]:
        """Raises PermissionError if there are clients, but none that this user may read."""
        self._tracker.sweep(self._warn)
        processes = [one for one in self._tracker.report() if not one.is_engine]
        if denied := self._tracker.denied:
            message = f"may not read {denied} DAOS shared memory segments; {NEEDS_PRIVILEGE}"
            if not processes:
                raise PermissionError(message)
            self._warn("permission", message)
        return _clients(processes, jobid)

    def close(self) -> None:
        self._tracker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _warn(self, reason: str, detail: str) -> None:
        if reason not in self._warned and reason != "unfinished_node":
            self._warned.add(reason)
            _log.warning("%s", detail)


def read_clients(jobid: str | None = None, *, key_offset: int = 0) -> list[Client]:
    """The clients on this node, or those with that job id (ours or DAOS's)."""
    with Reader(key_offset=key_offset) as reader:
        return reader.read(jobid)


def read_own(*, key_offset: int = 0) -> Client | None:
    """This process's metrics, or None if it has none in shared memory. Safe under `atexit`."""
    with Reader(key_offset=key_offset, pid=os.getpid()) as reader:
        try:
            clients = reader.read()
        except PermissionError:  # only the agent's segments can be closed to us
            return None
    return next((client for client in clients if client.running), None)


def read_dumps(path: str | os.PathLike[str], jobid: str | None = None) -> list[Client]:
    """One dump file, or a folder of them. A bad file raises BadData; in a folder it is logged."""
    path, shared, processes = os.fspath(path), SharedLeaves(), []
    is_folder = os.path.isdir(path)
    for file in list_dump_files(path) if is_folder else [os.path.realpath(path)]:
        try:
            process, is_whole = read_dump_file(file, shared)
        except BadData as error:
            if not is_folder:
                raise
            _log.warning("skipped: %s", ascii(str(error))[1:-1])
            continue
        if not is_whole:
            _log.warning("%a is cut short or still being written; taking its whole rows", file)
        processes.append(process)
    return _clients(processes, jobid)


def _clients(processes: list[Process], jobid: str | None) -> list[Client]:
    chosen = [one for one in processes if jobid is None or jobid in (one.job, one.daos_job)]
    return [
        Client(
            one.number,
            one.job,
            one.daos_job,
            one.command,
            one.retained_since is None,
            one.mark("started_at") or None,
            one.ended_at,
            {reading.path: reading for reading in _readings(one)},
        )
        for one in sorted(chosen, key=lambda one: (one.job or "", one.number))
    ]


def _readings(process: Process) -> Iterator[Reading]:
    words, at = process.words.tolist(), 0
    for prefix, leaves in process.shape:
        for leaf in leaves.items:
            yield _reading("/".join(prefix + leaf.path), leaf, words[at : at + leaf.words])
            at += leaf.words


def _reading(path: str, leaf: Leaf, words: list[int]) -> Reading:
    is_time = leaf.type in (NodeType.SNAPSHOT, NodeType.DURATION)
    value = words[0] * 10**9 + words[1] if is_time else words[0]
    stats = _stats(*words[2:7]) if leaf.has_stats else None
    bounds = (*leaf.bounds[:-1], None) if leaf.bounds else ()
    buckets = tuple(zip(bounds, words[7:], strict=False))
    return Reading(path, leaf.type.name.lower(), value, leaf.unit, leaf.description, stats, buckets)


def _stats(low: int, high: int, total: int, squares_bits: int, samples: int) -> Stats:
    mean = total / samples if samples else 0.0
    spread = struct.unpack("<d", struct.pack("<Q", squares_bits))[0] - samples * mean * mean
    deviation = math.sqrt(spread / (samples - 1)) if samples > 1 and 0 < spread < math.inf else 0.0
    return Stats(samples, total, low, high, mean, deviation)
