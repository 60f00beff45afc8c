"""Tells the names that have lasted from those that are new, which are free to invent."""

import time
from itertools import islice

_MOST_NAMES = 2**15  # in each table


class FirstHeard(dict[int, float]):
    """By the hash of a name. The oldest are forgotten."""

    def note(self, name: int, now: float) -> float:
        """Returns when it was first heard."""
        if len(self) >= _MOST_NAMES:
            for oldest in list(islice(self, _MOST_NAMES // 4)):
                del self[oldest]
        return self.setdefault(name, now)


class KnownNames:
    """By the hash of a name. Those used only once cannot push out the known."""

    def __init__(self) -> None:
        self.known, self._others = FirstHeard(), FirstHeard()

    def meet(self, name: int, known_after: float) -> None:
        """For one that is not known. It is, if it was first met that many seconds ago."""
        if self.has_lasted(name, known_after):
            self.known.note(name, self._others.pop(name))
        else:
            self._others.note(name, time.monotonic())

    def has_met(self, name: int) -> bool:
        return name in self.known or name in self._others

    def has_lasted(self, name: int, seconds: float) -> bool:
        return name in self._others and time.monotonic() - self._others[name] >= seconds
