"""Parses the file that a client writes at exit. It is unquoted, has no types, and may be cut."""

import math
import re
import struct
import time
from typing import NamedTuple

import numpy as np

from racktel.api import BadData
from racktel.model.template import Words
from racktel.shm.dump import HEADER
from racktel.shm.format import NodeType

from .tree import MAX_BUCKETS, MAX_DEPTH, Leaf, Path

MAX_DUMP_BYTES = 4 * 2**20
MAX_DUMP_ROWS = 20_000
FILE_NAME = re.compile(r"(.+)-([0-9]{1,7})\.csv", re.IGNORECASE | re.DOTALL)

_LAST_BOUND = 2**64 - 1
_BUCKET = re.compile(r"[0-9]{1,20}_([0-9]{1,20}|inf)(_.*)?")
_NUMBER = re.compile(r"(-?([0-9]+\.?[0-9]*(e[-+]?[0-9]+)?|nan|inf))?", re.IGNORECASE)
_WITH_STATS = re.compile(
    r"[0-9]+/io/(ops/[^/]+/(active|latency)|latency/[^/]+/[^/]+)|pool/.*/dfs/(read|write)_bytes"
)
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
_CTIME = re.compile(r"\w{3} (\w{3}) +(\d\d?) (\d\d):(\d\d):(\d\d) (\d{4})")


class Dump(NamedTuple):
    leaves: tuple[Leaf, ...]
    words: Words
    is_whole: bool


def parse_dump(text: str, name: str, pid: int) -> Dump:
    """A last line with no line end is left out: its number may be cut short."""
    *lines, rest = text.split("\n")
    if len(lines) > MAX_DUMP_ROWS:
        raise BadData(f"{name} has more than {MAX_DUMP_ROWS:,} rows")
    rows = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip(", \t")]
    headers = (
        n for n, (_, line) in enumerate(rows) if line.lower().replace(" ", "").rstrip(",") == HEADER
    )
    header = next(headers, None)  # there may be a title above it
    if rows and header is None:
        raise BadData(f"{name}: no line is a dump's header, `{HEADER}`, with commas and no quotes")
    metrics: list[tuple[Leaf, list[int]]] = []
    for number, line in rows[(header or 0) + 1 :]:
        try:
            _add_row(metrics, line, pid)
        except (ValueError, OverflowError) as error:
            raise BadData(f"{name}:{number}: {error}, in {line[:200]!a}") from None
    whole = [one for one in metrics if not one[0].bounds or one[0].bounds[-1] == _LAST_BOUND]
    words = np.array([word for _, own in whole for word in own], np.uint64)
    is_whole = bool(whole) and not rest.strip() and len(whole) == len(metrics)
    return Dump(tuple(leaf for leaf, _ in whole), words, is_whole)


def _add_row(metrics: list[tuple[Leaf, list[int]]], line: str, pid: int) -> None:
    name, fields = _split(line)
    owner, _, below = name.partition("/")
    path: Path = tuple(below.split("/"))
    if owner != str(pid) or not below or len(path) > MAX_DEPTH or len(below) > 2048:
        raise ValueError(f"expected a row such as `{pid}/<metric>,<value>`")
    bucket = _BUCKET.fullmatch(path[-1])
    if bucket and metrics and metrics[-1][0].path == path[:-1] and metrics[-1][0].has_stats:
        parent, words = metrics[-1]
        high = _LAST_BOUND if bucket[1] == "inf" else _whole(bucket[1])
        if len(parent.bounds) >= MAX_BUCKETS or float(high) <= float(max((-1, *parent.bounds))):
            raise ValueError(f"buckets must rise, and number at most {MAX_BUCKETS}")
        metrics[-1] = parent._replace(bounds=(*parent.bounds, high)), [*words, _whole(fields[0])]
        return
    if moment := _CTIME.fullmatch(fields[0]):
        kind, words = NodeType.TIMESTAMP, [_seconds(moment), 0]
    else:
        kind, words = _kind(below, fields), [_whole(fields[0]), 0]
    if kind is NodeType.STATS_GAUGE:
        words += _stats(fields)
    metrics.append((Leaf(path, kind, "", "", kind is NodeType.STATS_GAUGE, ()), words))


def _split(line: str) -> tuple[str, list[str]]:
    """From the right, since a name may hold commas."""
    for count in 7, 6:
        name, *fields = (field.strip() for field in line.rsplit(",", count))
        if len(fields) == count and all(map(_NUMBER.fullmatch, fields[1:])):
            if fields[0] and (_NUMBER.fullmatch(fields[0]) or _CTIME.fullmatch(fields[0])):
                return name, fields
    name, _, value = line.rpartition(",")
    return name.strip(), [value.strip()]


def _kind(path: str, fields: list[str]) -> NodeType:
    """DAOS's own metrics are known by name. racktel.shm pads the row of a plain gauge."""
    if any(fields[1:]) or _WITH_STATS.fullmatch(path):
        return NodeType.STATS_GAUGE
    if path.startswith(("pool/", "net/")):
        is_gauge = "/active_rpcs/" in path or path.endswith("/mount_time")
    else:
        is_gauge = len(fields) > 1
    return NodeType.GAUGE if is_gauge else NodeType.COUNTER


def _stats(fields: list[str]) -> list[int]:
    if not any(fields[1:]):
        return [0] * 5
    low, high, samples, total = (_whole(fields[at]) for at in (1, 2, 4, 5))
    deviation = float(fields[6] or 0) if len(fields) > 6 else 0.0
    if samples <= 2:  # no deviation is written, but the samples are the minimum and maximum
        squares = float(sum(one * one for one in (low, high)[:samples]))
    else:
        spread = deviation * deviation if math.isfinite(deviation) else 0.0
        squares = spread * (samples - 1) + total * total / samples
    return [low, high, total, struct.unpack("<Q", struct.pack("<d", squares))[0], samples]


def _whole(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", text) or int(text) > _LAST_BOUND:
        raise ValueError(f"{text[:40]!a} is not a whole number from 0 to 2^64 - 1")
    return int(text)


def _seconds(moment: re.Match[str]) -> int:
    """C's `ctime` text: English, and in the local time zone."""
    if moment[1].lower() not in _MONTHS:
        raise ValueError(f"`{moment[0]}` is not a time such as `Mon May  4 10:00:00 2026`")
    day, hour, minute, second, year = map(int, moment.groups()[1:])
    month = _MONTHS.index(moment[1].lower()) + 1
    return max(0, int(time.mktime((year, month, day, hour, minute, second, 0, 0, -1))))
