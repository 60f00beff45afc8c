"""What a sender is told when a plugin's handler raises."""

import logging

import aiohttp
import pytest

from racktel.api import BadData, HttpListener, ListenerSettings, TooLarge, TryAgain


@pytest.mark.parametrize(
    "error, answer",
    [
        (BadData("no such field"), (400, "no such field\n", None)),
        (TooLarge("too long"), (413, "too long\n", None)),
        (TryAgain("full", 7), (503, "full\n", "7")),
        (KeyError("secret"), (503, "internal error\n", None)),
    ],
)
async def test_only_what_may_succeed_later_is_retryable(error, answer):
    async def handler(request):
        raise error

    settings = ListenerSettings(endpoint="127.0.0.1:0")
    listener = HttpListener(settings, {"/": handler}, logging.getLogger("test"))
    await listener.start()
    try:
        async with aiohttp.request("POST", f"http://127.0.0.1:{listener.port}/") as reply:
            assert (reply.status, await reply.text(), reply.headers.get("Retry-After")) == answer
    finally:
        await listener.stop()
