"""Plays the broker for each line of a siding that has messages."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from racktel.component import Component
from racktel.engine.delivery.records import Mark
from racktel.errors import describe

from .inbox import Inbox
from .siding import Siding
from .siding_line import SidingLine
from .unsettled import Envelope, Message

_WINDOW = 32
_READ_BYTES, _MOST_BYTES = 2**19, 2**20  # at once, and of one line's messages in hand
_REST_TIMES, _LONGEST_REST = 4, 1  # as long as it worked, while the broker's line needs the loop
_RETRY_SECONDS = 5


class SidingFeed:
    def __init__(
        self,
        owner: Component[Any],
        siding: Siding,
        message_of: Callable[[Envelope, Callable[[bool], Awaitable[None]]], Message],
        consume: Callable[[Inbox], Coroutine[Any, Any, None]],
    ) -> None:
        self._stats, self._siding = owner.stats, siding
        self._message_of, self._consume = message_of, consume
        self._tasks: dict[SidingLine, asyncio.Task[None]] = {}
        self._changed = {line: asyncio.Event() for line in siding.lines.values()}
        self.inboxes: set[Inbox] = set()
        self.wake()

    def wake(self) -> None:
        """Call when lines may have got messages."""
        for line, changed in self._changed.items():
            if line.has_unread:
                changed.set()
                if line not in self._tasks:
                    self._tasks[line] = asyncio.create_task(self._keep_feeding(line))

    async def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _keep_feeding(self, line: SidingLine) -> None:
        while True:
            self.inboxes.add(inbox := Inbox(_WINDOW, crowd=str(line.log.folder)))
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._consume(inbox))
                    await self._feed(line, inbox)
            except ExceptionGroup as errors:
                self._stats.error("siding", f"cannot drain it: {describe(errors.exceptions[0])}")
            self.inboxes.remove(inbox)
            line.rewind()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _feed(self, line: SidingLine, inbox: Inbox) -> None:
        changed, read_at = self._changed[line], time.monotonic()

        async def settle(end: Mark, _was_taken: bool) -> None:
            line.finish(end)
            changed.set()

        while True:
            changed.clear()
            await line.release()
            if self._siding.detours.open_those_due():
                self.wake()
            in_hand = [len(payload.body) for payload in line.in_hand]
            most_in_hand = 0 if self._siding.is_pressed else _WINDOW // 2
            if not line.has_unread or len(in_hand) > most_in_hand or sum(in_hand) > _MOST_BYTES:
                await changed.wait()
                continue
            if self._siding.is_pressed:
                busy = time.monotonic() - read_at
                await asyncio.sleep(min(_REST_TIMES * len(self.inboxes) * busy, _LONGEST_REST))
            read_at = time.monotonic()
            found, lost = await line.read(_READ_BYTES // (8 if self._siding.is_pressed else 1))
            if lost:
                self._stats.error("siding", f"{lost:,} messages in {line.log.folder} are damaged")
                self._stats.note_loss("siding")
            for end, envelope in found:
                message = self._message_of(envelope, partial(settle, end))
                message.can_return = False
                inbox.put(message)
