"""The most memory that a job needed. The kernel's peak sees every spike, but counts cache too."""

import os
from dataclasses import replace

from racktel.jobs.node.cgroups import CgroupReading
from racktel.jobs.node.tracked import MemoryMark, TrackedJob

_PAGE = os.sysconf("SC_PAGE_SIZE")
_HUGE_PAGE = _PAGE * _PAGE // 8  # what one page of 8-byte table entries maps
_AT_LIMIT = 0.98


def add_memory(job: TrackedJob, usage: CgroupReading, node_huge_faults: int | None) -> None:
    job.memory, job.limit = usage.memory, usage.limit or job.limit
    before = job.memory_mark or MemoryMark(cache=job.most_cache)
    job.memory_mark = now = MemoryMark(
        usage.memory or 0,
        usage.cache,
        usage.peak or 0,
        usage.faults or 0,
        node_huge_faults if usage.huge_faults is None else usage.huge_faults,
        usage.limit_hits or 0,
        usage.oom_kills or 0,
    )
    job.most_cache = max(job.most_cache, usage.cache)
    if usage.oom_kills is not None:
        job.oom_kills = (job.oom_kills or 0) + max(now.oom_kills - before.oom_kills, 0)
    if usage.peak is not None:
        job.kernel_peak = max(job.kernel_peak or 0, usage.peak)
    if usage.peak is not None or usage.memory is not None:
        job.peak = max(job.peak or 0, now.need, _spike(before, now, usage))
    is_unexplained = now.peak > before.peak and now.peak - now.cache > (job.peak or 0)
    job.possible_peak = now.peak - now.cache if is_unexplained else None
    if is_unexplained and not before.is_held:
        # The count of faults may lag, so the next reading gets to explain the rise too.
        job.memory_mark = replace(before, cache=now.cache, oom_kills=now.oom_kills, is_held=True)


def _spike(before: MemoryMark, now: MemoryMark, usage: CgroupReading) -> int:
    """The need at the highest point between two readings, or 0 if nothing speaks of one."""
    has_risen = now.peak > before.peak
    is_at_limit = usage.limit is not None and now.peak >= _AT_LIMIT * usage.limit
    if usage.faults is None or (usage.is_stale and has_risen):
        # At the limit, need pushes cache out. Below it, the cache may have gone afterwards.
        cache = now.cache if is_at_limit else max(before.cache, now.cache)
        return now.peak - cache if has_risen else 0
    if not has_risen and not (is_at_limit and now.limit_hits > before.limit_hits):
        return 0
    # A process gets memory only by page faults, while reading and writing files causes none.
    faults = max(now.faults - before.faults, 0)
    huge = min(max((now.huge_faults or 0) - (before.huge_faults or 0), 0), faults)
    return min(now.peak - now.cache, before.need + faults * _PAGE + huge * _HUGE_PAGE)
