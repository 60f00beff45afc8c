"""Shares the portal's few workers, so that one visitor's script cannot shut out the others."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator

from racktel.api import TryAgain
from racktel.jobs.access import Visitor

MAX_WAITING = 64
MAX_WAITING_OF_ONE = 16


class VisitorTurns:
    def __init__(self) -> None:
        self._waiting: Counter[object] = Counter()
        self._locks: dict[object, asyncio.Lock] = {}

    @contextlib.asynccontextmanager
    async def turn(self, visitor: Visitor) -> AsyncIterator[None]:
        """A visitor has one request worked on at a time. Raises TryAgain."""
        is_known = visitor.name or visitor.uid is not None
        who = (visitor.name or visitor.uid) if is_known else object()
        if self._waiting.total() >= MAX_WAITING or self._waiting[who] >= MAX_WAITING_OF_ONE:
            raise TryAgain("too busy", retry_after=2)
        self._waiting[who] += 1
        try:
            async with self._locks.setdefault(who, asyncio.Lock()):
                yield
        finally:
            self._waiting[who] -= 1
            if not self._waiting[who]:
                del self._waiting[who], self._locks[who]
