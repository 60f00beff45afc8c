"""Keeps the process's memory close to what it holds."""

import asyncio
import ctypes
import gc
import time

_M_ARENA_MAX = -8
_TIDY_SECONDS = 30
_TIDY_SHARE = 0.001  # of a core, at most

_libc = ctypes.CDLL(None)


def use_one_arena() -> None:
    """Call before threads start: glibc would give each a heap, which the GIL makes pointless."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """Free unreachable cycles, and return the heap's free pages to the system."""
    gc.collect()
    trim()


def trim() -> None:
    if hasattr(_libc, "malloc_trim"):  # glibc only
        _libc.malloc_trim(0)


async def keep_tidy() -> None:
    """Full collections are otherwise rare here, so what ended jobs leave would pile up."""
    pause = 5.0  # the first time also returns what the start used
    while True:
        await asyncio.sleep(pause)
        began = time.thread_time()
        give_back()
        pause = max(_TIDY_SECONDS, (time.thread_time() - began) / _TIDY_SHARE)
