"""The messages that have arrived for one line."""

import asyncio
from collections import deque

from racktel.errors import TryAgain

from .unsettled import Message


class Inbox:
    """Of one connection, or one line of the siding. It is filled on the event loop."""

    def __init__(self, window: int, crowd: str = "") -> None:
        self.window = window  # how many the broker sends before any is settled
        self.crowd = crowd  # if set, its senders take their turns on the loop as one, by this name
        self.messages: deque[Message] = deque()
        self.lost = ""
        self.changed = asyncio.Event()
        self.is_idle = asyncio.Event()  # none is being passed on
        self.is_idle.set()

    def put(self, message: Message) -> None:
        self.messages.append(message)
        self.changed.set()

    def lose(self, reason: str) -> None:
        self.lost = self.lost or reason
        self.changed.set()

    async def wait(self, seconds: float) -> None:
        """Before another try, which is pointless once the connection is lost."""
        if self.lost:
            raise TryAgain(self.lost)
        await asyncio.sleep(seconds)
