"""An upload that is cut leaves no cycle, which could be frozen and then hold its body for a day."""

import asyncio
import gc
import logging
import weakref

from racktel.net.http_server import BodyReader, HttpListener, IntakeSettings
from tests.engine.test_disk_queue import until


async def test_it_is_freed_without_a_collection():
    settings, requests = IntakeSettings(endpoint="127.0.0.1:0"), []

    async def handler(request):
        requests.append(weakref.ref(request))
        async with BodyReader(settings).body(request):
            raise AssertionError("it never arrives")

    listener = HttpListener(settings, {"/": handler}, logging.getLogger("test"))
    await listener.start()
    gc.disable()
    try:
        _, writer = await asyncio.open_connection("127.0.0.1", listener.port)
        writer.write(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 90000\r\n\r\n" + bytes(20_000))
        await until(lambda: requests)
        writer.close()
        await until(lambda: requests[0]() is None)
    finally:
        gc.enable()
        await listener.stop()
