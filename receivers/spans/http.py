"""Takes spans of another format over HTTP."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from aiohttp import web

from racktel.api import (
    BadData,
    Batch,
    BodyReader,
    HttpListener,
    IntakeSettings,
    Receiver,
    Signal,
    TooLarge,
    TryAgain,
    off_loop,
    origin_of,
)
from racktel.component.budget import Claim
from racktel.model.decoding import decoding

# From a body to an OTLP request.
Translate = Callable[[bytes], bytes]

_COST_PER_BYTE = 30  # of memory, while the spans are Python's objects
_LARGE_BODY = 2**15


async def translated(
    translate: Translate, body: bytes, origin: Mapping[str, str], claim: Claim
) -> Batch:
    claim.raise_to(_COST_PER_BYTE * len(body))
    await claim.turn()
    request = translate(body) if len(body) < _LARGE_BODY else await off_loop(translate, body)
    return await claim.run(decoding(Signal.TRACES, request, origin, claim.charge))


class SpanListener(HttpListener):
    """`formats` is by path, then by content type. The empty type stands for all others."""

    def __init__(
        self,
        settings: IntakeSettings,
        formats: Mapping[str, Mapping[str, Translate]],
        receiver: Receiver[Any],
    ) -> None:
        routes = {path: partial(self._post, by_type) for path, by_type in formats.items()}
        super().__init__(settings, routes, receiver.log, context=receiver.context)
        self._receiver = receiver
        self._ack_timeout = settings.ack_timeout
        self._reader = BodyReader(settings)

    async def _post(
        self, by_type: Mapping[str, Translate], request: web.BaseRequest
    ) -> web.Response:
        if request.method != "POST":
            return web.Response(status=405, text="use POST\n", headers={"Allow": "POST"})
        if not (translate := by_type.get(request.content_type, by_type.get(""))):
            return web.Response(status=415, text=f"Content-Type must be {' or '.join(by_type)}\n")
        try:
            with Claim(request.remote or "", self._receiver.stats) as claim:
                body = await self._reader.read(request, claim)
                batch = await translated(translate, body, origin_of(request), claim)
                del body
                await self._receiver.context.outlet.deliver(batch, self._ack_timeout)
        except TryAgain as error:
            wait = {"Retry-After": str(math.ceil(error.retry_after or 1))}
            return web.Response(status=503, text=f"{error}\n", headers=wait)
        except BadData as error:
            return web.Response(
                status=413 if isinstance(error, TooLarge) else 400, text=f"{error}\n"
            )
        return web.Response(status=202)
