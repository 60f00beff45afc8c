"""Remote write: decoded by protobuf itself, and written to real Prometheus and VictoriaMetrics."""

import json
import math
import struct
import time
import urllib.parse
import urllib.request
from unittest.mock import Mock

import cramjam
import pytest
import yaml
from aiohttp import web
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)

from racktel.errors import BadData, ConfigError, TryAgain
from racktel.exporters.remote_write import RemoteWriteExporter
from racktel.formats.labels import Labeller, MappingSettings
from racktel.formats.prometheus.store import render_batch
from racktel.formats.prometheus.writer import Writer
from racktel.model.batch import Batch
from racktel.testing import build
from tests.destinations import add_histogram, add_number, batch_of, scope_of, serving
from tests.support import ROOT, eventually, fetch, free_port, parse_exposition, program

STALE = struct.pack("<Q", 0x7FF0000000000002)
NOW = int(time.time()) - 300


def _write_request_class():
    kinds = descriptor_pb2.FieldDescriptorProto
    messages = {
        "Label": [(1, "name", "string"), (2, "value", "string")],
        "Sample": [(1, "value", "double"), (2, "timestamp", "int64")],
        "Exemplar": [(1, "labels", "*Label"), (2, "value", "double"), (3, "timestamp", "int64")],
        "Span": [(1, "offset", "sint32"), (2, "length", "uint32")],
        "Histogram": [
            (1, "count", "uint64"),
            (3, "sum", "double"),
            (4, "schema", "sint32"),
            (6, "zeros", "uint64"),
            (8, "negative_spans", "*Span"),
            (9, "negative_deltas", "*sint64"),
            (11, "spans", "*Span"),
            (12, "deltas", "*sint64"),
        ],
        "Series": [
            (1, "labels", "*Label"),
            (2, "samples", "*Sample"),
            (3, "exemplars", "*Exemplar"),
            (4, "native", "*Histogram"),
        ],
        "Metadata": [(1, "type", "int32"), (2, "name", "string")],
        "WriteRequest": [(1, "series", "*Series"), (3, "metadata", "*Metadata")],
    }
    file = descriptor_pb2.FileDescriptorProto(name="write.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, field, kind in fields:
            label = kinds.LABEL_REPEATED if kind[0] == "*" else kinds.LABEL_OPTIONAL
            added, kind = message.field.add(name=field, number=number, label=label), kind.strip("*")
            if kind in messages:
                added.type_name = f".{kind}"
            else:
                added.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("WriteRequest"))


WriteRequest = _write_request_class()


def labels_of(series):
    names = [label.name for label in series.labels]
    assert names == sorted(set(names)) and all(label.value for label in series.labels)
    return {label.name: label.value for label in series.labels}


def gauge(value, second, host="n1", name="temperature", **options):
    request = ExportMetricsServiceRequest()
    add_number(scope_of(request, {"host.name": host}), name, value, second, **options)
    return batch_of(request)


class Store:
    """Keeps what it accepts, and answers from `replies` until they run out."""

    def __init__(self):
        self.requests, self.replies, self.attempts = [], [], 0

    async def handle(self, request):
        self.attempts += 1
        self.headers = request.headers
        body = bytes(cramjam.snappy.decompress_raw(await request.read()))
        status, text = self.replies.pop(0) if self.replies else (204, None)
        if status == 204:
            self.requests.append(WriteRequest.FromString(body))
        return web.Response(status=status, text=text)

    def series(self, name):
        every = (one for request in self.requests for one in request.series)
        return [one for one in every if labels_of(one)["__name__"] == name]

    def samples(self, name):
        return [(s.timestamp // 1000, s.value) for one in self.series(name) for s in one.samples]


@pytest.fixture
async def exporters():
    built = []

    def make(endpoint, **settings):
        built.append(build(RemoteWriteExporter, {"endpoint": endpoint, **settings}))
        return built[-1]

    yield make
    for exporter in built:
        await exporter.stop()


@pytest.fixture
async def store(exporters):
    fake = Store()
    async with serving(fake.handle) as url:
        fake.exporter = lambda **settings: exporters(url, **settings)
        yield fake


_words = st.text("abé ", min_size=0, max_size=200)
_point_keys = st.sampled_from(["Aa", "dev", "host", "i", "job", "jobid", "le", "pid", "zone"])
_resource_keys = st.sampled_from(["host.name", "job.id", "process.pid", "service.name", "rack"])


@given(
    st.dictionaries(_resource_keys, _words),
    st.lists(st.tuples(st.dictionaries(_point_keys, _words), st.integers(0, 2**53)), max_size=8),
    st.sampled_from([1, 1024, 3_000_000]),
)
def test_it_writes_the_series_that_a_scrape_shows(resource, points, max_bytes):
    request = ExportMetricsServiceRequest()
    scope = scope_of(request, resource)
    for index, (attributes, value) in enumerate(points):
        add_number(scope, f"m{index}", value, NOW, attributes, counter=index % 2)
        add_histogram(scope, f"h{index}", [1, 2.5], [1, index, 3], NOW, attributes)
    batch = batch_of(request)
    writer = Writer(Labeller(MappingSettings(), {}), max_bytes)
    written, counted = {}, 0
    for made in writer.requests((writer.target(r), frame) for r, frame in batch.frames()):
        counted += made.points
        for series in WriteRequest.FromString(bytes(made.encode())).series:
            labels = labels_of(series)
            assert series.samples[0].timestamp == NOW * 1000
            written[labels.pop("__name__"), frozenset(labels.items())] = series.samples[0].value
    assert written == parse_exposition(b"".join(render_batch(batch)).decode())
    assert round(counted) == batch.items


async def test_each_series_is_in_order_and_only_an_end_is_stale(store):
    request = ExportMetricsServiceRequest()
    scope = scope_of(request, {"host.name": "n1"})
    for second in 30, 10, 20:
        add_number(scope, "temperature", second, second)
    late_first = [gauge(0, 50, ended=True), gauge(math.nan, 40), batch_of(request)]
    await store.exporter().send(Batch.join(late_first))
    samples = store.samples("temperature")
    assert [second for second, _ in samples] == [10, 20, 30, 40, 50]
    assert [struct.pack("<d", value) == STALE for _, value in samples] == [False] * 4 + [True]


async def test_a_retry_neither_repeats_what_was_taken_nor_adds_a_delta_twice(store):
    exporter = store.exporter(max_batch_size_bytes=1024, max_batch_request_parallelism=1)
    deltas = [gauge(2, second, name="calls", counter=True, delta=True) for second in range(1, 41)]
    store.replies = [(204, None), (500, "disk full")]
    with pytest.raises(TryAgain, match="disk full"):
        await exporter.send(Batch.join(deltas))
    await exporter.send(Batch.join(deltas))
    assert store.samples("calls_total") == [(second, 2 * second) for second in range(1, 41)]
    assert max(request.ByteSize() for request in store.requests) <= 1024
    await exporter.send(deltas[3])
    assert store.samples("calls_total")[-1] == (40, 80)


async def test_deltas_that_come_once_a_day_add_up(store, monkeypatch):
    exporter = store.exporter()
    for day in range(3):
        monkeypatch.setattr("racktel.caching.time", Mock(monotonic=Mock(return_value=day * 86400)))
        for name in "other", "calls":
            await exporter.send(gauge(5, day + 1, name, name, counter=True, delta=True))
    assert store.samples("calls_total") == [(1, 5), (2, 10), (3, 15)]


async def test_parallel_requests_keep_a_series_in_order(store):
    batches = [gauge(s, s, host=f"n{host}") for s in range(1, 21) for host in range(20)]
    await store.exporter(max_batch_size_bytes=1024).send(Batch.join(batches))
    by_host = {}
    for series in store.series("temperature"):
        by_host.setdefault(labels_of(series)["host"], []).append(series.samples[0].value)
    assert by_host == {f"n{host}": list(range(1, 21)) for host in range(20)}


async def test_external_labels_target_info_metadata_and_headers(store):
    exporter = store.exporter(
        external_labels={"site": "a"},
        send_metadata=True,
        http={"headers": {"X-Scope-OrgID": "hpc", "content-encoding": "gzip"}},
    )
    for second in NOW, NOW + 10, NOW + 60:
        request = ExportMetricsServiceRequest()
        resource = {"service.instance.id": "i", "os.type": "linux"}
        add_number(scope_of(request, resource), "calls", 1, second, counter=True)
        await exporter.send(batch_of(request))
    assert store.samples("target_info") == [(NOW, 1), (NOW + 60, 1)]
    info = {"__name__": "target_info", "instance": "i", "os_type": "linux", "site": "a"}
    assert labels_of(store.series("target_info")[0]) == info
    assert [(one.name, one.type) for one in store.requests[0].metadata] == [("calls_total", 1)]
    assert store.headers["X-Scope-OrgID"] == "hpc"
    assert store.headers.getall("Content-Encoding") == ["snappy"]


def exponential(second, scale=0, delta=False):
    request = ExportMetricsServiceRequest()
    histogram = (
        scope_of(request, {"host.name": "n1"}).metrics.add(name="wait").exponential_histogram
    )
    histogram.aggregation_temporality = 1 if delta else 2
    point = histogram.data_points.add(time_unix_nano=second * 10**9, count=37, sum=99, scale=scale)
    point.positive.offset = 3
    point.positive.bucket_counts.extend([10, 0, 0, 20, 5, 2])
    return batch_of(request)


async def test_native_histograms(store):
    exporter = store.exporter()
    await exporter.send(exponential(1, delta=True))
    await exporter.send(exponential(2, scale=1, delta=True))
    await exporter.send(exponential(3, scale=20))
    assert (await exporter.send(exponential(4, scale=-5))).items == 1
    first, added, fine = (series.native[0] for series in store.series("wait"))
    assert [(span.offset, span.length) for span in first.spans] == [(4, 1), (2, 3)]
    assert list(first.deltas) == [10, 10, -15, -3]
    assert (added.schema, added.count, added.sum) == (0, 74, 198)
    assert list(added.deltas) == [10, 25, -33, 18, -15, -3]
    assert (fine.schema, list(fine.deltas)) == (8, [37])


async def test_what_cannot_be_written_is_counted_and_costs_nothing_else(store):
    exporter = store.exporter(sample_age_limit="1h", sample_future_limit="10m")
    bad = [gauge(1, NOW - 7200), gauge(1, NOW, host="h" * 20_000), gauge(1, NOW, name="")]
    bad.append(gauge(1, NOW + 7200))
    assert (await exporter.send(Batch.join([*bad, gauge(7, NOW)]))).items == 4
    assert store.samples("temperature") == [(NOW, 7)]
    for status, error in (429, TryAgain), (401, TryAgain), (400, BadData), (404, BadData):
        store.replies = [(status, "no")]
        with pytest.raises(error):
            await exporter.send(gauge(1, NOW))


def one_frame(**seconds):
    request = ExportMetricsServiceRequest()
    scope = scope_of(request, {"host.name": "n1"})
    for name, second in seconds.items():
        add_number(scope, name, 1, second)
    return batch_of(request)


async def test_the_limits_on_time_drop_points_and_not_their_frame(store):
    exporter = store.exporter(sample_age_limit="2h", sample_future_limit="5m")
    batch = one_frame(old=NOW - 9000, good=NOW, ahead=NOW + 9000, timeless=0)
    assert (await exporter.send(batch)).items == 2
    sent = {labels_of(one)["__name__"] for request in store.requests for one in request.series}
    assert sent == {"good", "timeless"}


async def test_a_retry_does_not_repeat_the_old_part_of_a_frame(store):
    exporter, batch = store.exporter(), one_frame(good=NOW, old=1)
    store.replies = [(204, None), (503, "busy")]
    with pytest.raises(TryAgain):
        await exporter.send(batch)
    assert await exporter.send(batch) is None
    assert (store.samples("old"), store.samples("good")) == ([(1, 1)], [(NOW, 1)])


async def test_what_was_rejected_before_a_retry_is_still_counted_once(store):
    exporter, batch = store.exporter(), one_frame(good=NOW, old=1)
    store.replies = [(400, "too old sample"), (503, "busy")]
    with pytest.raises(TryAgain):
        await exporter.send(batch)
    assert (await exporter.send(batch)).items == 1
    assert await exporter.send(gauge(1, NOW)) is None


async def test_a_small_request_cannot_swell_without_end(store, monkeypatch):
    monkeypatch.setattr("racktel.formats.samples.MAX_LAYOUT_TEXT", 11_000)
    request = ExportMetricsServiceRequest()
    points = scope_of(request, {}).metrics.add(name="n" * 1000).gauge.data_points
    for second in range(1, 101):
        points.add(as_int=1, time_unix_nano=second * 10**9)
    assert (await store.exporter().send(batch_of(request))).items == 90
    assert len(store.samples("n" * 1000)) == 10


def test_the_collectors_wal_is_not_silently_ignored():
    with pytest.raises(ConfigError, match="file_storage"):
        build(RemoteWriteExporter, {"endpoint": "http://127.0.0.1:1", "wal": {"directory": "w"}})


def history(port, selector):
    query = urllib.parse.urlencode({"query": f"{selector}[1h]"})
    rows = json.loads(fetch(f"http://127.0.0.1:{port}/api/v1/query?{query}"))["data"]["result"]
    return [(round(at) - NOW, float(value)) for row in rows for at, value in row["values"]]


def shipped_storage_settings():
    return {
        "storage": yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())[
            "storage"
        ]
    }


async def test_prometheus_takes_a_backlog_after_a_failover(processes, exporters):
    flags = "--web.enable-remote-write-receiver", "--enable-feature=native-histograms"
    query = processes.prometheus(shipped_storage_settings(), *flags)
    url = f"http://127.0.0.1:{query.port}/api/v1/write"
    survivor, returning = exporters(url), exporters(url)
    assert await survivor.send(gauge(9, NOW + 90)) is None
    backlog = Batch.join([gauge(step, NOW + 10 * step) for step in range(9)])
    assert await returning.send(backlog) is None
    assert await returning.send(backlog) is None  # delivery is at least once
    assert history(query.port, "temperature") == [(10 * step, step) for step in range(10)]

    # Past the window Prometheus 2 answers 500, which must not be retried for ever.
    assert (await returning.send(gauge(1, NOW - 30 * 86400))).items == 1
    # A wrong clock costs neither the rest of its frame nor other hosts.
    mixed = Batch.join([one_frame(old=1, good=NOW), gauge(3, NOW, host="n2", name="other")])
    assert (await returning.send(mixed)).items == 1
    assert (history(query.port, "good"), history(query.port, "other")) == ([(0, 1)], [(0, 3)])

    await survivor.send(exponential(NOW + 100))
    assert query("histogram_count(wait)") == [({"host": "n1"}, 37)]
    assert query("histogram_fraction(8, 16, wait)")[0][1] == pytest.approx(10 / 37)
    await survivor.send(gauge(5, NOW + 200))
    assert query("temperature")[0][1] == 5
    await survivor.send(gauge(0, NOW + 210, ended=True))
    assert query("temperature") == []


async def test_a_stock_prometheus_rejects_a_backlog_and_gets_histograms(processes, exporters):
    query = processes.prometheus({}, "--web.enable-remote-write-receiver")
    exporter = exporters(f"http://127.0.0.1:{query.port}/api/v1/write")
    await exporter.send(gauge(9, NOW + 90))
    rejected = await exporter.send(Batch.join([gauge(1, NOW), gauge(2, NOW + 10)]))
    assert rejected.items == 2 and "out of order" in rejected.message
    assert exporter.stats.errors["out_of_order"] == 1
    assert await exporter.send(exponential(NOW + 100)) is None
    # Prometheus 2 refuses native histograms, and late versions of 3 take them.
    folded, native = query('wait_bucket{le="16"}'), query("histogram_count(wait)")
    assert [[count for _, count in rows] for rows in (folded, native)] in ([[10], []], [[], [37]])


async def test_victoria_metrics_through_the_command_after_a_failover(processes, tmp_path):
    port, otlp = free_port(), free_port()
    processes.start(
        program("victoria-metrics"),
        f"-httpListenAddr=127.0.0.1:{port}",
        f"-storageDataPath={tmp_path / 'vm'}",
        "-search.disableCache",
        port=port,
    )
    processes.racktel(f"""
receivers: {{otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{otlp}"}}}}}}}}
exporters:
  prometheusremotewrite:
    endpoints: ["http://127.0.0.1:{free_port()}/down", "http://127.0.0.1:{port}/api/v1/write"]
service: {{pipelines: {{metrics: {{receivers: [otlp], exporters: [prometheusremotewrite]}}}}}}
""")
    for steps in [3, 4], [0, 1, 2]:
        body = Batch.join([gauge(step, NOW + 10 * step) for step in steps]).encode()
        headers = {"Content-Type": "application/x-protobuf"}
        fetch(urllib.request.Request(f"http://127.0.0.1:{otlp}/v1/metrics", body, headers))

    def stored():
        fetch(f"http://127.0.0.1:{port}/internal/force_flush")
        return history(port, 'temperature{host="n1"}') == [(10 * s, s) for s in range(5)]

    eventually(stored)
