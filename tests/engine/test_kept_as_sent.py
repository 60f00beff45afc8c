"""A disk queue keeps a request's own bytes only if they still say what the batch holds."""

import pytest
import zstandard

from racktel.engine.delivery.payloads import pack, unpack
from racktel.model import wire
from racktel.model.signal import Signal
from tests.net.test_repeats import connected, post
from tests.otlp_data import logs

CHANGES = {
    "none": lambda batch: batch.with_parts(batch.parts),
    "resource": lambda batch: batch.with_parts(
        (resource.with_attributes({"a": "b"}), chunk) for resource, chunk in batch.parts
    ),
    "records": lambda batch: logs("[redacted]"),
}


@pytest.mark.parametrize("change, padding", [*((name, 0) for name in CHANGES), ("none", 500)])
async def test_it_reads_back_as_what_was_queued(change, padding):
    plain = logs("secret " * 100).encode() + wire.delimited(15, bytes(padding)) * bool(padding)
    body, queued = zstandard.ZstdCompressor(write_checksum=True).compress(plain), []

    async def deliver(batch, _timeout):
        queued.append((batch := CHANGES[change](batch), pack(batch)))

    async with connected() as one:
        one.receiver.context.outlet.deliver = deliver
        assert await one.status(post(body, "Content-Encoding: zstd")) == 200
    [(batch, payload)] = queued
    assert unpack(Signal.LOGS, payload).encode() == batch.encode()
    assert (payload.body == body) is (change == "none" and not padding)
