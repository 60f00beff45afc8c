"""How much may be done in a broker's line, where all publishers wait for it."""

import asyncio
import time
from typing import TypeVar

from racktel.component.budget import Claim
from racktel.system.turns import Steps, with_pauses

T = TypeVar("T")

_BRIEF_SECONDS, _BRIEF_BYTES = 0.05, 2 * 2**20  # what decoding a message in the line may take
_STRETCH_SECONDS, _REST_SECONDS = 0.02, 0.002


class NotBrief(Exception):
    pass


class BriefClaim(Claim):
    """For work that all publishers wait for. Raises NotBrief once it turns out to be more."""

    def __init__(self, peer: str, most_bytes: int = _BRIEF_BYTES) -> None:
        super().__init__(peer)
        self._most_bytes = most_bytes
        self._cpu_began = time.thread_time()  # or on a busy machine, much would be decoded twice

    def charge(self, size: int, has_new_series: bool = False) -> None:
        if self.cost + size > self._most_bytes:
            raise NotBrief
        super().charge(size, has_new_series)

    async def turn(self) -> None:
        is_late = time.monotonic() > self.began + _BRIEF_SECONDS  # which is cheaper to ask
        if is_late and time.thread_time() > self._cpu_began + _BRIEF_SECONDS:
            raise NotBrief


class LinePace:
    """The line rests, but takes no turns: it would wait for every step of the work beside it."""

    def __init__(self) -> None:
        self._until = time.monotonic() + _STRETCH_SECONDS

    async def rest(self) -> None:
        if time.monotonic() > self._until:
            await asyncio.sleep(_REST_SECONDS)
            self._until = time.monotonic() + _STRETCH_SECONDS

    async def run(self, steps: Steps[T]) -> T:
        return await with_pauses(steps, self.rest)
