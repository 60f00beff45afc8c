"""Adds a job's clients up into the figures that a person asks for."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from .api import Client

_TICK_SECONDS = 1.024e-6  # DAOS's "us" are nanoseconds shifted right by 10
_DIRECTIONS = {"fetch": "read", "update": "write"}
_SIZED = re.compile(r"[0-9]+/io/latency/(fetch|update)/([^/]+)")
_OTHER_RPC = re.compile(r"[0-9]+/io/ops/([^/]+)/latency")
_FILE_CALL = re.compile(r"pool/.*/dfs/ops/([^/]+)")
_SIZE = re.compile(r"([0-9]{1,9})(B|KB|MB)")


@dataclass(frozen=True, slots=True)
class Latency:
    direction: str
    size: str  # the inclusive upper bound, as DAOS names it
    count: int
    mean_seconds: float
    min_seconds: float
    max_seconds: float


@dataclass(frozen=True, slots=True)
class Rank:
    pid: int
    bytes: int
    rpcs: int
    rpc_seconds: float

    @property
    def bytes_per_rpc_second(self) -> float:
        return self.bytes / self.rpc_seconds


@dataclass(frozen=True, slots=True)
class JobSummary:
    processes: int
    running: int
    seconds: float | None  # from the first start until now, or until the last exit if known
    bytes_read: int
    bytes_written: int
    rpcs: dict[str, int]  # successful ones, by operation
    file_calls: dict[str, int]
    latencies: list[Latency]
    slowest: list[Rank]  # all that did I/O, the fewest bytes for each second in RPCs first


def summarise(clients: Sequence[Client]) -> JobSummary:
    rpcs: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    sized: dict[tuple[str, str], list[tuple[int, int, int, int]]] = {}
    ranks = []
    for client in clients:
        count = ticks = 0
        for path, reading in client.metrics.items():
            stats = reading.stats
            if stats and stats.samples and (found := _SIZED.fullmatch(path)):
                row = stats.samples, stats.sum, stats.min, stats.max
                sized.setdefault((_DIRECTIONS[found[1]], found[2]), []).append(row)
                rpcs[found[1]] += stats.samples
                count, ticks = count + stats.samples, ticks + stats.sum
            elif stats and stats.samples and (found := _OTHER_RPC.fullmatch(path)):
                rpcs[found[1]] += stats.samples
            elif reading.value and (found := _FILE_CALL.fullmatch(path)):
                calls[found[1]] += reading.value
        if ticks:
            moved = client.bytes_read + client.bytes_written
            ranks.append(Rank(client.pid, moved, count, ticks * _TICK_SECONDS))
    latencies = [_latency(*key, rows) for key, rows in sized.items()]
    return JobSummary(
        len(clients),
        sum(client.running for client in clients),
        _seconds(clients),
        sum(client.bytes_read for client in clients),
        sum(client.bytes_written for client in clients),
        dict(rpcs.most_common()),
        dict(calls.most_common()),
        sorted(latencies, key=lambda one: (one.direction, _size_bytes(one.size))),
        sorted(ranks, key=lambda rank: rank.bytes_per_rpc_second),
    )


def _latency(direction: str, size: str, rows: list[tuple[int, int, int, int]]) -> Latency:
    counts, sums, lows, highs = zip(*rows, strict=True)
    ticks = sum(sums) / sum(counts), min(lows), max(highs)
    return Latency(direction, size, sum(counts), *(one * _TICK_SECONDS for one in ticks))


def _size_bytes(size: str) -> float:
    found = _SIZE.fullmatch(size)
    return int(found[1]) * {"B": 1, "KB": 2**10, "MB": 2**20}[found[2]] if found else float("inf")


def _seconds(clients: Sequence[Client]) -> float | None:
    starts = [client.started_at for client in clients if client.started_at]
    ends = [time.time() if client.running else client.ended_at or 0.0 for client in clients]
    is_known = all(ends) or any(client.running for client in clients)
    return max(ends) - min(starts) if starts and is_known and max(ends) > min(starts) else None
