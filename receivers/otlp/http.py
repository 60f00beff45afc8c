"""OTLP/HTTP, with protobuf or JSON bodies."""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web

from racktel.api import (
    BadData,
    BodyReader,
    HttpListener,
    Receiver,
    Signal,
    TryAgain,
    origin_of,
)
from racktel.component.budget import Claim
from racktel.model.decoding import decoding
from racktel.model.large_json import json_to_protobuf
from racktel.model.otlp_json import to_json
from racktel.model.schema import request_class
from racktel.net.http_server import encoding_of, ports_of
from racktel.net.otlp_status import response_for, status_for
from racktel.net.repeats import PlainReply

from .settings import HttpSettings

_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
_ALL_TAKEN = PlainReply(200, _PROTOBUF)


class OtlpHttpServer(HttpListener):
    takes_repeats = True

    def __init__(self, settings: HttpSettings, receiver: Receiver[Any]) -> None:
        routes = {
            "/" + getattr(settings, f"{signal}_url_path").lstrip("/"): partial(self._export, signal)
            for signal in Signal
        }
        super().__init__(settings, routes, receiver.log, context=receiver.context)
        self._ack_timeout = settings.ack_timeout
        self._largest_body = settings.max_request_body_size
        self._outlet = receiver.context.outlet
        self._stats = receiver.stats
        self._reader = BodyReader(settings)

    async def _export(self, signal: Signal, request: web.BaseRequest) -> web.Response:
        if request.method != "POST":
            return web.Response(status=405, text="use POST\n", headers={"Allow": "POST"})
        content_type = request.headers.get("Content-Type", "").partition(";")[0].strip().lower()
        if content_type not in (_PROTOBUF, _JSON):
            return web.Response(status=415, text=f"Content-Type must be {_PROTOBUF} or {_JSON}\n")
        take = partial(self._take, signal, content_type, origin_of(request), ports_of(request))
        answer = await take(partial(self._reader.read, request))
        if answer.status in (200, 503):  # so its head was in order
            unpack, encoding = self._reader.unpack, encoding_of(request)
            self.expect_repeats(
                request, lambda body: take(partial(unpack, encoding, body)), self._largest_body
            )
        return answer.response()

    async def _take(
        self,
        signal: Signal,
        content_type: str,
        origin: dict[str, str],
        ports: tuple[int, int] | None,
        read: Callable[[Claim], Awaitable[bytes]],
    ) -> PlainReply:
        if not self._outlet.accepts(signal):
            return _answer(404, status_for(BadData(f"no pipeline takes {signal}"))[1], content_type)
        try:
            with Claim(origin["client.address"], self._stats) as claim:
                claim.ports = ports
                body = await read(claim)
                if content_type == _JSON:
                    steps = json_to_protobuf(body or b"{}", request_class(signal), claim.charge)
                    body = await claim.run(steps)
                batch = await claim.run(decoding(signal, body, origin, claim.charge))
                del body
                claim.decoded = batch if content_type == _PROTOBUF else None
                rejected = await self._outlet.deliver(batch, self._ack_timeout)
        except (BadData, TryAgain) as error:
            wait = math.ceil(error.retry_after) if isinstance(error, TryAgain) else 0
            return _answer(*status_for(error), content_type, wait)
        if not rejected and content_type == _PROTOBUF:
            return _ALL_TAKEN
        return _answer(200, response_for(signal, rejected), content_type)


def _answer(status: int, message: Any, content_type: str, retry_after: int = 0) -> PlainReply:
    body = to_json(message) if content_type == _JSON else message.SerializeToString()
    return PlainReply(status, content_type, body, retry_after)
