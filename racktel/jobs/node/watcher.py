"""Wakes the source when a job comes or goes, through inotify: an idle node costs nothing."""

import asyncio
import contextlib
import ctypes
import errno
import os
import struct
from collections.abc import Callable, Iterable
from pathlib import Path

_CREATE, _DELETE = 0x100, 0x200
# With CLOSE_WRITE and MOVED_TO.
_EVENTS = 0x008 | 0x080 | _CREATE | _DELETE
_MOST_NAMES = 1024
_HEADER = struct.Struct("iIII")


class Watcher:
    """`matters` judges the name of what changed. Raises OSError if inotify is not to be had.

    `step_ended` is called at once with a job's folder when one of its steps' is removed.
    """

    def __init__(
        self,
        matters: Callable[[str], bool],
        wake: Callable[[], None],
        step_ended: Callable[[Path], None] = lambda folder: None,
    ) -> None:
        self._step_ended = step_ended
        self._matters = matters
        self._wake = wake
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._watches: dict[int, Path] = {}
        self._made: set[str] = set()
        self.is_blind = False  # the kernel has no watches left for some folder
        self._descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        asyncio.get_running_loop().add_reader(self._descriptor, self._read)

    def watch(self, folders: Iterable[Path], passing: Iterable[Path] = ()) -> None:
        """These and no others. For one of `folders` that is not there, its nearest parent.

        `passing` come and go too often for each new one to be worth a look.
        """
        watches, self.is_blind = {}, False
        for folder in folders:
            for path in folder, *folder.parents:
                watch = self._libc.inotify_add_watch(self._descriptor, bytes(path), _EVENTS)
                if watch >= 0:
                    watches[watch] = path
                    break
                self.is_blind |= ctypes.get_errno() == errno.ENOSPC
        if watches.keys() - self._watches:
            self._wake()  # something may have appeared there before the watch began
        for path in passing:
            if (watch := self._libc.inotify_add_watch(self._descriptor, bytes(path), _EVENTS)) >= 0:
                watches[watch] = path
        for watch in self._watches.keys() - watches:
            self._libc.inotify_rm_watch(self._descriptor, watch)
        self._watches = watches

    def made(self) -> set[str]:
        """The names that matter of what was made since `take_made`, though it may have gone."""
        self._read()
        return self._made

    def take_made(self) -> set[str]:
        made, self._made = self.made(), set()
        return made

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            events, offset = os.read(self._descriptor, 2**16), 0
            while offset < len(events):
                watch, kind, _, length = _HEADER.unpack_from(events, offset)
                offset += _HEADER.size + length
                name = os.fsdecode(events[offset - length : offset].rstrip(b"\0"))
                if name.startswith("step_") and kind & _DELETE and watch in self._watches:
                    self._step_ended(self._watches[watch])
                elif self._matters(name):
                    if kind & _CREATE and len(self._made) < _MOST_NAMES:
                        self._made.add(name)
                    self._wake()

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)
