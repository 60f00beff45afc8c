"""Answers a connection's small requests without aiohttp, once it has seen one like them.

An exporter sends the same head each time, except for the body's length. So nothing is parsed here:
a head is compared, byte for byte, with one that aiohttp has parsed. All else goes to aiohttp.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import NamedTuple

from aiohttp import HttpVersion11, web

from racktel.net.acceptor import Accepted, Phase
from racktel.net.gathering import gather

_LONGEST_HEAD = 4096
_LARGEST_BODY, _LENGTH_DIGITS = 2**17, 6
# A slower body goes to aiohttp, where it is charged to the memory budget as it arrives.
_BODY_SECONDS = 0.02
_UNHURRIED_SECONDS = 2.0  # a sender that pauses so long is not slowed by a short wait
_NOT_PLAIN = "Transfer-Encoding", "Expect", "Upgrade"


class PlainReply(NamedTuple):
    status: int
    content_type: str
    body: bytes = b""
    retry_after: int = 0

    def response(self) -> web.Response:
        reply = web.Response(status=self.status, body=self.body, content_type=self.content_type)
        if self.retry_after:
            reply.headers["Retry-After"] = str(self.retry_after)
        return reply


# Given a body as it was sent. It must not raise, and None leaves the request to aiohttp.
Answerer = Callable[[bytes], Awaitable[PlainReply | None]]


class _Pattern(NamedTuple):
    before: bytes  # the head, up to the body's length
    after: bytes
    largest_body: int
    answerer: Answerer

    def body_in(self, data: bytes) -> tuple[int, int] | None:
        """Where the body starts and ends, if `data` begins with such a head."""
        if data.startswith(self.before):
            at = len(self.before)
            digits = data[at : at + _LENGTH_DIGITS + 1].partition(b"\r")[0]
            at += len(digits)
            if digits.isdigit() and data.startswith(self.after, at):
                start, length = at + len(self.after), int(digits)
                if length <= self.largest_body:
                    return start, start + length
        return None


class Repeats(asyncio.Protocol):
    """Stands between one connection and aiohttp's protocol for it."""

    def __init__(
        self,
        handler: web.RequestHandler,
        connection: Accepted,
        transport: asyncio.Transport,
        answering: set[asyncio.Task[None]],
    ) -> None:
        self.idle_since = 0.0  # set while aiohttp does not time the connection
        self._handler = handler
        self._connection = connection
        self._transport = transport
        self._answering = answering
        self._loop = asyncio.get_running_loop()
        self._pattern: _Pattern | None = None  # set only while aiohttp is between requests
        # What aiohttp was given since it was last known to be between requests.
        self._passed, self._passed_first = 0, b""
        self._held = b""  # a request's beginning, or what followed the one being answered
        self._is_busy = False
        self._patience: asyncio.TimerHandle | None = None

    def expect(self, request: web.BaseRequest, answerer: Answerer, largest_body: int) -> None:
        """Call as `request`'s handler returns."""
        length = request.content_length
        if not (length and request.keep_alive and request.version == HttpVersion11):
            return
        head, blank, _ = self._passed_first.partition(b"\r\n\r\n")
        head += blank
        # If aiohttp has had any other bytes, nobody knows where the next request begins.
        if not blank or self._passed != len(head) + length or not request.content.is_eof():
            return
        lines = [f"{request.method} {request.raw_path} HTTP/1.1".encode(errors="replace")]
        lines += map(b": ".join, request.raw_headers)
        if head != b"\r\n".join(lines) + blank or any(n in request.headers for n in _NOT_PLAIN):
            return
        name, digits = b"\r\ncontent-length: ", b"%d" % length
        if (at := head.lower().find(name + digits + b"\r\n")) > 0:
            before, after = head[: at + len(name)], head[at + len(name) + len(digits) :]
            self._pattern = _Pattern(before, after, min(largest_body, _LARGEST_BODY), answerer)
            self._passed, self._passed_first = 0, b""

    def stand_aside(self) -> None:
        self._pattern = None

    def data_received(self, data: bytes) -> None:
        if self._held:
            data, self._held = self._held + data, b""
        if self._is_busy:
            self._held = data
            self._transport.pause_reading()
            return
        pattern = self._pattern
        if not (pattern and (body := pattern.body_in(data))) or len(data) > body[1]:
            self._pass_on(data)
        elif len(data) < body[1]:
            self._held = data
            if not self._patience:
                self._connection.enter(Phase.RECEIVING)
                self._patience = self._loop.call_later(_BODY_SECONDS, self._pass_on, b"")
        else:
            if self._patience:
                self._patience.cancel()
                self._patience = None
            idle_since, self._is_busy, self.idle_since = self.idle_since, True, 0.0
            is_unhurried = 0 < idle_since < time.monotonic() - _UNHURRIED_SECONDS
            self._connection.enter(Phase.BUSY)
            answering = self._answer(pattern.answerer, data, body[0], is_unhurried)
            self._task = self._loop.create_task(answering)
            self._answering.add(self._task)

    async def _answer(
        self, answerer: Answerer, data: bytes, start: int, is_unhurried: bool
    ) -> None:
        transport = self._transport
        self._handler.keep_alive(True)  # stops its timer, which would take this for idleness
        try:
            if is_unhurried:
                await gather()
            answer = await answerer(data[start:])
        finally:
            self._answering.discard(self._task)
            self._is_busy, self.idle_since = False, time.monotonic()
            self._connection.enter(Phase.IDLE)
            del self._task
        if transport.is_closing():
            return
        if answer:
            transport.write(_encoded(answer, int(time.time())))
            if transport.get_write_buffer_size():  # aiohttp waits for a client that does not read
                self._pattern = None
        if self._held:
            transport.resume_reading()
        if self._held or not answer:
            data, self._held = (b"" if answer else data) + self._held, b""
            self._pass_on(data)

    def _pass_on(self, data: bytes) -> None:
        if self._patience:
            self._patience.cancel()
            self._patience = None
            self._connection.enter(Phase.IDLE)
            data, self._held = self._held + data, b""
        self._pattern = None
        if self._passed < _LONGEST_HEAD:
            self._passed_first += data[: _LONGEST_HEAD - self._passed]
        self._passed += len(data)
        if not self._transport.is_closing():  # aiohttp would fail on a request of a lost connection
            self._handler.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._patience:
            self._patience.cancel()
        self._pattern, self._patience, self._held = None, None, b""
        self._handler.connection_lost(exc)

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()


@lru_cache(maxsize=8)
def _encoded(answer: PlainReply, second: int) -> bytes:
    retry = f"Retry-After: {answer.retry_after}\r\n" if answer.retry_after else ""
    return (
        f"HTTP/1.1 {answer.status} {HTTPStatus(answer.status).phrase}\r\n"
        f"Content-Type: {answer.content_type}\r\nContent-Length: {len(answer.body)}\r\n"
        f"{retry}Date: {formatdate(second, usegmt=True)}\r\n\r\n"
    ).encode() + answer.body
