"""Keeps the process's memory close to what it holds, and its garbage collections short.

A collection holds the loop while it visits every object. Series are many objects with no cycles,
so once a collection takes long, its survivors are frozen: later ones pass them over. Frozen objects
are still freed with their last reference. Only a cycle among them has to wait for `collect_all`.
"""

import asyncio
import ctypes
import gc
import math
import time

_M_ARENA_MAX = -8
_TIDY_SECONDS = 30
_TIDY_SHARE = 0.001  # of a core, at most
_YOUNG_OBJECTS = 15_000  # new ones, between two collections
_YOUNG_BYTES = 8 * 2**20  # of new series and names, as they are charged
_LONG_SECONDS = 0.02
_COLLECT_ALL_SECONDS = 86_400

_libc = ctypes.CDLL(None)
_room_for_young = math.inf  # until collections are kept short


def use_one_arena() -> None:
    """Call before threads start: glibc would give each a heap, which the GIL makes pointless."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def keep_collections_short() -> None:
    """Call once, when the start is over."""
    began = 0.0

    def freeze_if_long(phase: str, collection: dict[str, int]) -> None:
        global _room_for_young
        nonlocal began
        if phase == "start":
            began, _room_for_young = time.thread_time(), _YOUNG_BYTES
        elif collection["generation"] and time.thread_time() - began > _LONG_SECONDS:
            gc.freeze()

    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, 0, 0)  # so that no generation grows large unseen
    gc.callbacks.append(freeze_if_long)


def note_new(size: int) -> None:
    """Python counts new objects less freed ones, so those that replace others pile up unseen."""
    global _room_for_young
    _room_for_young -= size
    if _room_for_young < 0:
        gc.collect()


def collect_all() -> None:
    """Also the frozen cycles."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    trim()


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
    all_due = time.monotonic() + _COLLECT_ALL_SECONDS
    while True:
        await asyncio.sleep(pause)
        if time.monotonic() > all_due:
            all_due = time.monotonic() + _COLLECT_ALL_SECONDS
            collect_all()
        began = time.thread_time()
        give_back()
        pause = max(_TIDY_SECONDS, (time.thread_time() - began) / _TIDY_SHARE)
