"""The OTLP receiver and exporters, with the official SDK as the independent client."""

import asyncio
import gzip
import json
import urllib.request
from pathlib import Path

import aiohttp
import grpc
import pytest
import zstandard
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from benchmarks.load import Repeating
from racktel.component import Rejected
from racktel.errors import BadData, TryAgain
from racktel.exporters.otlp_grpc import OtlpGrpcExporter
from racktel.exporters.otlp_http import OtlpHttpExporter
from racktel.model.points import points
from racktel.model.signal import Signal
from racktel.net import grpc_connections
from racktel.receivers.otlp.receiver import OtlpReceiver
from racktel.testing import build, running, value
from tests.otlp_data import log_texts, logs
from tests.support import free_port

PROTOBUF = {"Content-Type": "application/x-protobuf"}
LOGS_CALL = "/opentelemetry.proto.collector.logs.v1.LogsService/Export"


@pytest.fixture
async def receiver():
    protocols = {
        "grpc": {"endpoint": "127.0.0.1:0", "max_recv_msg_size_mib": 1},
        "http": {"endpoint": "127.0.0.1:0", "max_request_body_size": "1MiB"},
    }
    receiver = build(OtlpReceiver, {"protocols": protocols})
    await receiver.start()
    receiver.grpc, receiver.http = (f"127.0.0.1:{receiver.servers[p].port}" for p in protocols)
    receiver.outlet = receiver.context.outlet
    yield receiver
    await receiver.stop()


async def post(receiver, body, headers, path="/v1/logs", method="POST"):
    url = f"http://{receiver.http}{path}"
    async with aiohttp.request(method, url, data=body, headers=headers) as reply:
        return reply.status, reply.headers, await reply.read()


def use_sdk(protocol, address):
    from importlib import import_module

    def exporter(module, name, path):
        kind = getattr(
            import_module(f"opentelemetry.exporter.otlp.proto.{protocol}.{module}"), name
        )
        return kind(endpoint=f"http://{address}" + (path if protocol == "http" else ""))

    reader = PeriodicExportingMetricReader(
        exporter("metric_exporter", "OTLPMetricExporter", "/v1/metrics")
    )
    meters, traces, records = MeterProvider([reader]), TracerProvider(), LoggerProvider()
    spans = exporter("trace_exporter", "OTLPSpanExporter", "/v1/traces")
    traces.add_span_processor(SimpleSpanProcessor(spans))
    lines = exporter("log_exporter", "OTLPLogExporter", "/v1/logs")
    records.add_log_record_processor(SimpleLogRecordProcessor(lines))
    with traces.get_tracer("t").start_as_current_span("work") as span:
        meters.get_meter("m").create_counter("done").add(3, {"kind": "é"})
        records.get_logger("l").emit(body="hello")
    for provider in meters, traces, records:
        provider.shutdown()
    return span.get_span_context().trace_id


@pytest.mark.parametrize("compression", ["gzip", "none"])
@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_the_sdk_sends_all_signals(receiver, protocol, compression, monkeypatch):
    if compression != "none":
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", compression)
    trace_id = await asyncio.to_thread(use_sdk, protocol, getattr(receiver, protocol))
    got = {batch.signal: batch for batch in receiver.outlet.batches}
    assert value(list(points(got[Signal.METRICS])), "done", kind="é") == 3
    assert log_texts(got[Signal.LOGS]) == ["hello"]
    [span] = got[Signal.TRACES].message().resource_spans[0].scope_spans[0].spans
    assert int.from_bytes(span.trace_id) == trace_id
    assert got[Signal.LOGS].origin["client.address"] == "127.0.0.1"


async def test_leaked_grpc_channels_make_way_for_a_new_sender(monkeypatch):
    monkeypatch.setattr(grpc_connections, "_CHECK_SECONDS", 0.05)
    listener = {"endpoint": "127.0.0.1:0", "max_connections": 10}
    receiver = build(OtlpReceiver, {"protocols": {"grpc": listener}})
    await receiver.start()
    address = f"127.0.0.1:{receiver.servers['grpc'].port}"
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.initial_reconnect_backoff_ms", 100)]
    channels = [grpc.aio.insecure_channel(address, options) for _ in range(25)]
    try:
        for channel in [*channels, channels[0]]:  # the first has had to reconnect
            await channel.unary_unary(LOGS_CALL)(
                logs("a").encode(), timeout=60, wait_for_ready=True
            )
        assert len(receiver.context.outlet.batches) == 26
        assert receiver.stats.losses.worst(2)[0]["refused"]["too_many_connections"] >= 15
    finally:
        await asyncio.gather(*(channel.close() for channel in channels))
        await receiver.stop()


EXPORTERS = [
    (OtlpGrpcExporter, "grpc", {}),
    (OtlpHttpExporter, "http", {}),
    (OtlpHttpExporter, "http", {"compression": "zstd", "encoding": "json"}),
]


@pytest.mark.parametrize(("kind", "protocol", "settings"), EXPORTERS)
async def test_every_outcome_crosses_a_hop(receiver, kind, protocol, settings):
    exporter = build(kind, {"endpoint": f"http://{getattr(receiver, protocol)}", **settings})
    await exporter.start()
    try:
        assert await exporter.send(logs("a")) is None
        assert log_texts(receiver.outlet.batches[0]) == ["a"]
        receiver.outlet.refusal = TryAgain("later", 7)
        with pytest.raises(TryAgain, match="later") as refusal:
            await exporter.send(logs("a"))
        assert refusal.value.retry_after == 7
        receiver.outlet.refusal = BadData("never")
        with pytest.raises(BadData, match="never"):
            await exporter.send(logs("a"))
        with pytest.raises(BadData, match="413|RESOURCE_EXHAUSTED"):
            await exporter.send(logs("a" * 2**21))  # small on the wire

        async def partly(batch, timeout):
            return Rejected(1, "too old")

        receiver.outlet.deliver = partly
        assert await exporter.send(logs("a", "b")) == Rejected(1, "too old")
        await receiver.stop()
        with pytest.raises(TryAgain):
            await exporter.send(logs("a"))
    finally:
        await exporter.stop()


async def test_http_statuses(receiver):
    good = logs("a").encode()
    assert (await post(receiver, b"", PROTOBUF))[0] == 200
    assert (await post(receiver, None, {}, method="GET"))[0] == 405
    assert (await post(receiver, good, {"Content-Type": "text/plain"}))[0] == 415
    assert (await post(receiver, good, PROTOBUF, "/v2"))[0] == 404
    stream = zstandard.ZstdCompressor(write_content_size=False)
    for encoding, body, status in [
        ("br", good, 400),
        ("gzip", gzip.compress(good)[:-9], 400),
        ("gzip", gzip.compress(good) * 2, 200),
        ("zstd", stream.compress(good) * 2, 200),
        ("zstd", stream.compress(good * 999)[:-4], 400),
        ("zstd", stream.compress(bytes(2**28)), 413),
        ("", bytes(2**20 + 1), 413),
    ]:
        reply = await post(receiver, body, PROTOBUF | {"Content-Encoding": encoding})
        assert reply[0] == status, encoding
    status, _, body = await post(receiver, b"\xff\xff", PROTOBUF)
    details = status_pb2.Status.FromString(body).details
    assert status == 400 and details[0].Is(error_details_pb2.BadRequest.DESCRIPTOR)


async def test_json_ids_are_hexadecimal_and_errors_are_json(receiver):
    def spans(trace_id):
        span = {"traceId": trace_id, "spanId": "EEE19B7EC3C1B174", "kind": 2, "novel": 1}
        return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})

    headers = {"Content-Type": "application/json; charset=utf-8"}
    status, _, body = await post(receiver, spans("5b" * 16), headers, "/v1/traces")
    assert (status, body) == (200, b"{}")
    [span] = receiver.outlet.batches[0].message().resource_spans[0].scope_spans[0].spans
    assert (span.trace_id, span.span_id.hex()) == (b"\x5b" * 16, "eee19b7ec3c1b174")
    for wrong, cause in (
        (spans("5b"), "32 hexadecimal"),
        ("[" * 100_000, "nested"),
        ("[]", "object"),
    ):
        status, _, body = await post(receiver, wrong, headers, "/v1/traces")
        assert status == 400 and cause in json.loads(body)["message"]


async def test_with_the_destination_down_a_grpc_sender_is_refused_before_its_deadline():
    config = f"""
receivers: {{otlp: {{protocols: {{grpc: {{endpoint: "127.0.0.1:0"}}}}}}}}
exporters: {{otlphttp: {{endpoint: "http://127.0.0.1:{free_port()}"}}}}
service: {{pipelines: {{logs: {{receivers: [otlp], exporters: [otlphttp]}}}}}}
"""
    async with running(config) as service:
        port = service.section("receivers")[0].servers["grpc"].port
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            with pytest.raises(grpc.aio.AioRpcError) as error:
                await channel.unary_unary(LOGS_CALL)(logs("a").encode(), timeout=4)
    assert error.value.code() == grpc.StatusCode.UNAVAILABLE


def test_a_relay_loads_numpy_only_once_it_is_busy(processes):
    ports = {name: free_port() for name in ("OTLP_GRPC", "OTLP_HTTP", "STATUS", "NEXT")}
    variables = {f"RACKTEL_{name}": f"127.0.0.1:{port}" for name, port in ports.items()}
    processes.racktel(f"""
        receivers: {{otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{ports["NEXT"]}"}}}}}}}}
        exporters: {{file: {{path: /dev/null, format: proto}}}}
        service: {{pipelines: {{metrics: {{receivers: [otlp], exporters: [file]}}}}}}
    """)
    variables["RACKTEL_NODE"] = f"http://127.0.0.1:{ports['NEXT']}"
    maps = Path(f"/proc/{processes.racktel('sidecar', env=variables).pid}/maps")
    url = f"http://127.0.0.1:{ports['OTLP_HTTP']}/v1/metrics"
    for count, loaded in (100, False), (20_000, True):
        body = Repeating(count).request(0)
        for _ in range(4):
            request = urllib.request.Request(url, body, {"Content-Type": "application/x-protobuf"})
            urllib.request.urlopen(request).close()
        assert ("numpy" in maps.read_text()) == loaded
