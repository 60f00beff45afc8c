"""Writes a process's final values as a DAOS client does: `<job>-<pid>.csv`."""

import math
import os
import time
from collections.abc import Iterator

from racktel.shm.format import (
    STATS_MAX,
    STATS_MIN,
    STATS_SAMPLES,
    STATS_SQUARES,
    STATS_SUM,
    NodeType,
)
from racktel.shm.store import Store
from racktel.system.state_files import write_atomically

HEADER = "name,value,min,max,mean,sample_size,sum,std_dev"
_MAX_JOB_BYTES = 240  # a file name has at most 255


def write_dump(folder: str, job: str, pid: int, started_at: int, store: Store) -> None:
    name = os.fsdecode(os.fsencode(job.replace("/", "%2F"))[:_MAX_JOB_BYTES])
    rows = [HEADER, f"{pid}/started_at,{time.ctime(started_at)}", *_rows(pid, store), ""]
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, f"{name}-{pid}.csv")
    write_atomically(path, "\n".join(rows).encode(errors="backslashreplace"))


def _rows(pid: int, store: Store) -> Iterator[str]:
    words, doubles = store.segment.words, store.segment.doubles
    for metric, slots in store.metrics:
        name = "/".join((str(pid), *metric.path)).replace("\n", "_").replace("\r", "_")
        row = f"{name},{words[slots.value]}"
        if metric.kind is NodeType.STATS_GAUGE:
            low, high, total, count = (
                words[slots.stats + at] for at in (STATS_MIN, STATS_MAX, STATS_SUM, STATS_SAMPLES)
            )
            mean = total / count if count else 0.0
            row += f",{low},{high},{mean:f},{count},{total},"
            if count > 2:
                spread = doubles[slots.stats + STATS_SQUARES] - count * mean * mean
                row += f"{math.sqrt(max(spread, 0) / (count - 1)):f}"
        elif metric.kind is NodeType.GAUGE:
            row += ",,,,,,"  # the format has no types; this tells a reader that it is no counter
        yield row
        lows = [0, *(bound + 1 for bound in metric.bounds)]
        for low, bound, word in zip(lows, [*metric.bounds, "inf"], slots.buckets, strict=False):
            yield f"{name}/{low}_{bound},{words[word]}"
