"""Tells the names that have lasted from those that are new, which are free to invent."""

import time
from itertools import islice
from typing import Any

_MOST_NAMES = 2**15  # in each table


class KnownNames:
    """By the hash of a name. Those used only once cannot push out the known."""

    def __init__(self) -> None:
        self.known: dict[int, None] = {}
        self._first_seen: dict[int, float] = {}

    def meet(self, name: int, known_after: float) -> None:
        """For one that is not known. It is, if it was first met that many seconds ago."""
        if self.has_lasted(name, known_after):
            del self._first_seen[name]
            _remember(self.known, name, None)
        else:
            _remember(self._first_seen, name, time.monotonic())

    def has_lasted(self, name: int, seconds: float) -> bool:
        return name in self._first_seen and time.monotonic() - self._first_seen[name] >= seconds


def _remember(table: dict[int, Any], name: int, value: float | None) -> None:
    if len(table) >= _MOST_NAMES:
        for oldest in list(islice(table, _MOST_NAMES // 4)):
            del table[oldest]
    table.setdefault(name, value)
