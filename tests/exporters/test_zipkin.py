import json

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from racktel.errors import TryAgain
from racktel.exporters.zipkin import ZipkinExporter
from racktel.model import wire
from racktel.model.signal import Signal
from racktel.testing import build
from tests.destinations import batch_of, serving, set_attributes


def spans():
    request = ExportTraceServiceRequest()
    entry = request.resource_spans.add()
    set_attributes(entry.resource, {"service.name": "solver", "host.name": "n1"})
    scope = entry.scope_spans.add(scope={"name": "io"})
    span = scope.spans.add(
        trace_id=b"\1" * 16,
        span_id=b"\2" * 8,
        parent_span_id=b"\3" * 8,
        name="read",
        kind=3,
        start_time_unix_nano=5_000_000,
        end_time_unix_nano=5_000_300,
        status={"code": 2, "message": "no pool"},
    )
    peer = {"peer.service": "daos", "network.peer.address": "192.0.2.1", "server.port": "10001"}
    set_attributes(span, peer)
    set_attributes(span.events.add(name="retry", time_unix_nano=5_000_100), {"why": "busy"})
    scope.spans.add(name="has no ids")
    request.resource_spans.add().scope_spans.add().spans.add(trace_id=b"\4" * 16, span_id=b"\5" * 8)
    return batch_of(request, Signal.TRACES)


async def sent(status=202, **settings):
    bodies = []

    async def handle(request):
        bodies.append(await request.read())
        return web.Response(status=status)

    async with serving(handle, auto_decompress=True) as url:
        exporter = build(ZipkinExporter, {"endpoint": f"{url}/api/v2/spans", **settings})
        try:
            assert (await exporter.send(spans())).items == 1
        finally:
            await exporter.stop()
    return bodies[0]


async def test_json():
    full, bare = json.loads(await sent(compression="gzip"))
    tags = full.pop("tags")
    assert full == {
        "traceId": "01" * 16,
        "id": "02" * 8,
        "parentId": "03" * 8,
        "kind": "CLIENT",
        "name": "read",
        "timestamp": 5000,
        "duration": 1,
        "localEndpoint": {"serviceName": "solver"},
        "remoteEndpoint": {"serviceName": "daos", "ipv4": "192.0.2.1", "port": 10001},
        "annotations": [{"timestamp": 5000, "value": '"retry":{"why":"busy"}'}],
    }
    expected = {"error": "no pool", "otel.status_code": "ERROR", "otel.scope.name": "io"}
    assert tags.items() >= (expected | {"host.name": "n1"}).items()
    assert bare["localEndpoint"] == {"serviceName": "<missing service name>"}


async def test_proto():
    def fields(message):
        return [(key >> 3, message[start:end]) for key, start, end in wire.fields(message)]

    (_, full), _ = fields(await sent(format="proto"))
    span = dict(fields(full))
    assert [span[n] for n in range(1, 6)] == [b"\1" * 16, b"\3" * 8, b"\2" * 8, b"\1", b"read"]
    assert int.from_bytes(span[6], "little") == 5000
    assert dict(fields(span[9]))[2] == bytes([192, 0, 2, 1])


async def test_a_server_error_is_retried():
    with pytest.raises(TryAgain):
        await sent(status=500)
