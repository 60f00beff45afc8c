"""OTLP/HTTP, with protobuf or JSON bodies."""

import math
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
from racktel.net.otlp_status import response_for, status_for

from .settings import HttpSettings

_PROTOBUF, _JSON = "application/x-protobuf", "application/json"


class OtlpHttpServer(HttpListener):
    def __init__(self, settings: HttpSettings, receiver: Receiver[Any]) -> None:
        routes = {
            "/" + getattr(settings, f"{signal}_url_path").lstrip("/"): partial(self._export, signal)
            for signal in Signal
        }
        super().__init__(settings, routes, receiver.log, context=receiver.context)
        self._ack_timeout = settings.ack_timeout
        self._outlet = receiver.context.outlet
        self._stats = receiver.stats
        self._reader = BodyReader(settings)

    async def _export(self, signal: Signal, request: web.BaseRequest) -> web.Response:
        if request.method != "POST":
            return web.Response(status=405, text="use POST\n", headers={"Allow": "POST"})
        content_type = request.headers.get("Content-Type", "").partition(";")[0].strip().lower()
        if content_type not in (_PROTOBUF, _JSON):
            return web.Response(status=415, text=f"Content-Type must be {_PROTOBUF} or {_JSON}\n")
        if not self._outlet.accepts(signal):
            return _reply(404, status_for(BadData(f"no pipeline takes {signal}"))[1], content_type)
        try:
            with Claim(request.remote or "", self._stats) as claim:
                body = await self._reader.read(request, claim)
                if content_type == _JSON:
                    steps = json_to_protobuf(body or b"{}", request_class(signal), claim.charge)
                    body = await claim.run(steps)
                batch = await claim.run(decoding(signal, body, origin_of(request), claim.charge))
                del body
                rejected = await self._outlet.deliver(batch, self._ack_timeout)
        except (BadData, TryAgain) as error:
            reply = _reply(*status_for(error), content_type)
            if isinstance(error, TryAgain) and error.retry_after:
                reply.headers["Retry-After"] = str(math.ceil(error.retry_after))
            return reply
        return _reply(200, response_for(signal, rejected), content_type)


def _reply(status: int, message: Any, content_type: str) -> web.Response:
    body = to_json(message) if content_type == _JSON else message.SerializeToString()
    return web.Response(status=status, body=body, content_type=content_type)
