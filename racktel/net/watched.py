"""A value made from files, and made again when they change."""

import logging
import os
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from racktel.errors import RacktelError

T = TypeVar("T")

_log = logging.getLogger("racktel")


class Watched(Generic[T]):
    """The first `load` may raise. A later one that fails leaves the last good value in use.

    Files are looked at only when the value is asked for, and at most once in `interval` seconds.
    """

    def __init__(self, paths: Iterable[str], load: Callable[[], T], interval: float = 1.0) -> None:
        self._paths = [path for path in paths if path]
        self._load = load
        self._interval = interval
        self._next_look = time.monotonic() + interval
        self._seen = self._fingerprint()
        self._value = load()

    def _fingerprint(self) -> list[tuple[int, ...]]:
        marks: list[tuple[int, ...]] = []
        for path in self._paths:
            try:
                found = os.stat(path)
                marks.append((found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
            except (OSError, ValueError):
                marks.append(())
        return marks

    def get(self) -> T:
        if self._paths and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + self._interval
            if (marks := self._fingerprint()) != self._seen:
                self._seen = marks
                try:
                    self._value = self._load()
                    _log.info("read again: %s", ", ".join(self._paths))
                except RacktelError as error:
                    _log.warning("%s; what was read before stays in use", error)
        return self._value
