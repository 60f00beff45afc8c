"""Exemplars and exponential buckets, from the real SDK and from generated requests."""

import json
import logging
import math
import random
import time
import urllib.request
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)
from opentelemetry.proto.metrics.v1.metrics_pb2 import ExponentialHistogramDataPoint
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View
from opentelemetry.sdk.trace import TracerProvider

from benchmarks.sdk_histograms import exports
from racktel.api import Context, Signal
from racktel.component.slicing import Needs
from racktel.component.stats import Stats
from racktel.engine.loading import load_config, read_configs
from racktel.exporters.prometheus import PrometheusExporter
from racktel.formats import varints
from racktel.formats.labels import Labeller, MappingSettings
from racktel.formats.prometheus import line_plan
from racktel.formats.prometheus import store as scraped
from racktel.formats.prometheus.native import Natives
from racktel.formats.prometheus.writer import Writer
from racktel.model import wire
from racktel.model.varying import steadied, steady_frame
from racktel.processors.filter import FilterProcessor
from racktel.system.turns import finish
from racktel.testing import Recorder, build
from tests.destinations import add_histogram, add_number, batch_of, scope_of
from tests.exporters.test_remote_write import NOW, WriteRequest, exporters, labels_of, store
from tests.support import eventually, fetch, free_port

__all__ = ["exporters", "store"]
TRACE, SPAN = bytes(range(16)), bytes(range(8))
IDS = {"trace_id": TRACE.hex(), "span_id": SPAN.hex()}


def written(request, max_bytes=3_000_000, steady=True):
    """All series of the requests for samples, and all of those for exemplars."""
    writer, batch = Writer(Labeller(MappingSettings(), {}), max_bytes), batch_of(request)
    parts = [(r, steadied(chunk)) for r, chunk in batch.parts] if steady else batch.frames()
    samples, exemplars = [], []
    for made in writer.requests((writer.target(r), chunk) for r, chunk in parts):
        samples += WriteRequest.FromString(bytes(made.encode())).series
        exemplars += WriteRequest.FromString(b"".join(made.exemplars)).series
    return samples, exemplars


def counter_with(*exemplars, name="calls", value=5, second=NOW):
    request = ExportMetricsServiceRequest()
    metric = add_number(scope_of(request, {"host.name": "n1"}), name, value, second, counter=True)
    for fields in exemplars:
        metric.sum.data_points[0].exemplars.add(**{"time_unix_nano": NOW * 10**9} | fields)
    return request


@given(st.lists(st.integers(0, 2**64 - 1) | st.integers(0, 300)))
def test_arrays_of_varints_are_those_of_the_wire_format(numbers):
    encoded = b"".join(map(wire.varint, numbers))
    assert varints.encode(np.array(numbers, np.uint64))[0] == encoded
    assert varints.decode(encoded).tolist() == numbers


@pytest.mark.parametrize("is_exponential", [False, True])
def test_an_sdks_exports_share_one_layout_although_their_lengths_differ(is_exponential):
    requests = list(exports(is_exponential, count=4, series=50))
    assert len({request.ByteSize() for request in requests}) > 1
    assert len({steady_frame(batch_of(one).parts[0][1]).layout for one in requests}) == 1


@pytest.mark.parametrize("tier", ["node", "cluster"])
def test_no_component_of_a_built_in_tier_needs_exemplars_in_layouts(tier, monkeypatch, tmp_path):
    monkeypatch.setenv("RACKTEL_STATE_DIR", str(tmp_path))
    for name in "LEAN", "CLUSTER", "REMOTE_WRITE", "BACKEND":
        monkeypatch.setenv(f"RACKTEL_{name}", "on" if name == "LEAN" else "http://127.0.0.1:1")
    for pipeline in load_config(read_configs([tier])).pipelines:
        if pipeline.signal is Signal.METRICS:
            processors, outlets = (
                [one.kind(one.settings, Context(one.section, one.id, Recorder())) for one in each]
                for each in (pipeline.processors, pipeline.exporters)
            )
            assert not Needs.of(processors, outlets).rests_in_layouts


@pytest.mark.parametrize("is_exponential", [False, True])
def test_a_filter_keeps_the_exemplars_and_the_layout_of_what_it_lets_pass(is_exponential):
    unwanted = 'datapoint.attributes["http.route"] == "/api/part1"'
    processor, layouts = build(FilterProcessor, {"metric_conditions": [unwanted]}), set()
    for request in exports(is_exponential, count=2, series=12):
        kept = processor.process(batch_of(request))
        layouts.add(steady_frame(kept.parts[0][1]).layout)
        (metric,) = request.resource_metrics[0].scope_metrics[0].metrics
        points = getattr(metric, metric.WhichOneof("data")).data_points
        del points[4:8]
        assert all(point.exemplars for point in points)
        assert ExportMetricsServiceRequest.FromString(kept.encode()) == request
    assert len(layouts) == 1


_exemplar = st.tuples(st.integers(-1, 4) | st.floats(-1, 4), st.binary(min_size=16, max_size=16))


@given(
    st.lists(st.lists(_exemplar, max_size=4), min_size=1, max_size=5),
    st.sampled_from([{}, {"host": "other"}]),
    st.sampled_from([{}, {"user": "u%s"}]),
    st.sampled_from([1024, 3_000_000]),
    st.booleans(),
)
def test_each_exemplar_goes_to_its_own_bucket(points, clash, attributes, max_bytes, steady):
    request, wanted = ExportMetricsServiceRequest(), Counter()
    scope = scope_of(request, {"host.name": "n1"})
    filtered = [{"key": k, "value": {"string_value": v}} for k, v in attributes.items()]
    for number, exemplars in enumerate(points):
        add_histogram(scope, f"h{number}", [1, 2.5], [1, 2, 3], NOW, clash if number % 2 else {})
        for at, (value, trace) in enumerate(exemplars):
            one = scope.metrics[-1].histogram.data_points[0].exemplars.add(trace_id=trace)
            one.time_unix_nano, one.span_id = (NOW - at) * 10**9, SPAN
            one.filtered_attributes.extend(
                type(one)(filtered_attributes=filtered).filtered_attributes
            )
            setattr(one, "as_int" if isinstance(value, int) else "as_double", value)
            bound = "1" if value <= 1 else "2.5" if value <= 2.5 else "+Inf"
            labels = frozenset((IDS | {"trace_id": trace.hex()} | attributes).items())
            wanted[f"h{number}_bucket", bound, value, (NOW - at) * 1000, labels] += 1
    samples, exemplars = written(request, max_bytes, steady)
    found = Counter()
    for series in exemplars:
        own = labels_of(series)
        assert own in map(labels_of, samples) and not series.samples
        for one in series.exemplars:
            labels = frozenset(labels_of(one).items())
            found[own["__name__"], own["le"], one.value, one.timestamp, labels] += 1
    assert found == wanted


def test_an_exemplar_that_a_store_would_refuse_is_cut_down_or_left_out():
    long = [{"key": "query", "value": {"string_value": "x" * 70}}]
    ids = {"trace_id": TRACE, "span_id": SPAN}
    request = counter_with(
        {"as_int": 1},
        {"as_int": 2, "filtered_attributes": long, **ids},
        {"as_double": math.nan, **ids},
        {"as_int": 4, "trace_id": b"short"},
        {"as_int": 5, "time_unix_nano": 0, **ids},
        ids,
    )
    (series,) = written(request)[1]
    assert [(one.value, labels_of(one)) for one in series.exemplars] == [(2, IDS)]


async def test_exemplars_that_are_left_out_are_counted(store):
    exporter, ids = store.exporter(), {"trace_id": TRACE, "span_id": SPAN}
    await exporter.send(batch_of(counter_with({"as_int": 1}, {"as_int": 2, **ids}, ids)))
    assert exporter.stats.errors["exemplar_left_out"] == 2
    await exporter.send(batch_of(counter_with(*[{"as_int": 1, **ids}] * 4100, second=NOW + 1)))
    assert exporter.stats.errors["exemplar_left_out"] == 2 + 4


def _counts(spans, deltas):
    """By OTLP's index, read as Prometheus's specification of native histograms says."""
    found, index, count, deltas = {}, 0, 0, iter(deltas)
    for span in spans:
        index += span.offset
        for _ in range(span.length):
            found[index - 1] = count = count + next(deltas)
            index += 1
    return found


_side = st.tuples(
    st.integers(-5000, 5000), st.lists(st.integers(0, 2) | st.integers(0, 2**40), max_size=20)
)


@given(
    st.lists(st.tuples(st.integers(-4, 20), st.integers(0, 9), _side, _side), min_size=1),
    st.sampled_from([1, 2]),
    st.sampled_from([1024, 3_000_000]),
    st.booleans(),
)
def test_native_buckets_are_the_exponential_ones(points, temporality, max_bytes, steady):
    request, wanted = ExportMetricsServiceRequest(), {}
    scope = scope_of(request, {})
    for number, (scale, zeros, *sides) in enumerate(points):
        body = scope.metrics.add(name=f"e{number}").exponential_histogram
        body.aggregation_temporality = temporality
        count = zeros + sum(sum(counts) for _, counts in sides)
        point = body.data_points.add(
            time_unix_nano=NOW * 10**9, scale=scale, zero_count=zeros, count=count, sum=number
        )
        merged = Counter(), Counter()
        for side, own, (offset, counts) in zip(
            (point.negative, point.positive), merged, sides, strict=True
        ):
            side.offset = offset
            side.bucket_counts.extend(counts)
            for index, one in enumerate(counts, offset):
                own[index // 2 ** max(scale - 8, 0)] += one
        wanted[f"e{number}"] = min(scale, 8), count, zeros, number, +merged[0], +merged[1]
    found = {}
    for series in written(request, max_bytes, steady)[0]:
        (one,) = series.native
        sides = _counts(one.negative_spans, one.negative_deltas), _counts(one.spans, one.deltas)
        found[labels_of(series)["__name__"]] = one.schema, one.count, one.zeros, one.sum, *sides
    assert found == wanted


@pytest.mark.parametrize(
    "counts",
    [
        b"\x10\x01\x10\x00\x10\xac\x02",
        b"\x12\x02\x01\x00\x12\x02\xac\x02",
        b"\x12\x02\x01\x00\x10\xac\x02",
    ],
    ids=["unpacked", "in two runs", "mixed"],
)
def test_buckets_read_alike_however_protobuf_lets_them_be_written(counts):
    rests = [wire.delimited(8, b"\x08\x03" + counts), b""]
    reference = ExponentialHistogramDataPoint.FromString(rests[0]).positive
    assert (reference.offset, reference.bucket_counts) == (-2, [1, 0, 300])
    request = ExportMetricsServiceRequest()
    body = scope_of(request, {}).metrics.add(name="e").exponential_histogram
    body.data_points.add(count=301), body.data_points.add()
    ((_, frame),) = batch_of(request).frames()
    natives, unfit = Natives.of(frame, np.arange(2), rests)
    assert [one.positive for one in natives.each()] == [{-2: 1, 0: 300}, {}] and not unfit.any()


def test_a_scrape_of_exponential_histograms_is_compiled_once_they_come_again(monkeypatch):
    compiled, compile_samples = [], line_plan.compile_samples
    monkeypatch.setattr(
        line_plan,
        "compile_samples",
        lambda *given: compiled.append(given) or compile_samples(*given),
    )
    settings = Labeller(MappingSettings(), {}), Stats(logging.getLogger()), 300, 10**6
    store, requests = scraped.SeriesStore(*settings), list(exports(True, count=6, series=3))
    for request in requests:
        store.update(batch_of(request), 0)
    assert sum(layout.has_exponentials for layout, _ in compiled) == 2
    fresh = scraped.SeriesStore(*settings)
    fresh.update(batch_of(requests[-1]), 0)
    assert b"".join(store.render(0)) == b"".join(fresh.render(0))


@pytest.mark.parametrize("status", [400, 500])
async def test_a_store_that_refuses_exemplars_keeps_the_samples(store, status):
    exporter, store.replies = store.exporter(), [(204, None), (status, "bad exemplar")]
    request = counter_with({"as_int": 1, "trace_id": TRACE})
    assert await exporter.send(batch_of(request)) is None
    assert store.samples("calls_total") == [(NOW, 5)]
    assert (store.attempts, exporter.stats.errors["exemplars"]) == (2, 1)


def test_open_metrics_has_its_own_names_times_and_end():
    settings = {
        "endpoint": "127.0.0.1:0",
        "enable_open_metrics": True,
        "add_metric_suffixes": False,
    }
    exporter = build(PrometheusExporter, settings)
    for name in "calls", "hits_total":
        request = counter_with({"as_int": 1, "trace_id": TRACE}, name=name)
        request.resource_metrics[0].scope_metrics[0].metrics[0].description = 'a "b"'
        exporter.consume(batch_of(request))
    text = b"".join(finish(exporter.store.render_in_steps(time.monotonic(), True, True))()).decode()
    ends = [line.rpartition('n1"} ')[2] for line in text.splitlines()]
    assert ends == [
        '# HELP calls a \\"b\\"',
        "# TYPE calls unknown",
        f"5 {NOW}.000",
        '# HELP hits a \\"b\\"',
        "# TYPE hits counter",
        f'5 {NOW}.000 # {{trace_id="{TRACE.hex()}"}} 1.0 {NOW}.000',
        "# EOF",
    ]


def _simulated_service(port):
    """Exports through the SDK, and returns each instrument's values by their traces."""
    exporter = OTLPMetricExporter(f"http://127.0.0.1:{port}/v1/metrics")
    views = [View(instrument_name="wait", aggregation=ExponentialBucketHistogramAggregation())]
    provider = MeterProvider([PeriodicExportingMetricReader(exporter, math.inf)], views=views)
    meter, tracer = provider.get_meter("service"), TracerProvider().get_tracer("service")
    instruments = {
        "took": meter.create_histogram("took").record,
        "wait": meter.create_histogram("wait").record,
        "calls": meter.create_counter("calls").add,
    }
    books, chance = {name: {} for name in instruments}, random.Random(1)
    for name, record in instruments.items():
        for route in range(120):  # enough for the request to be cut into slices
            with tracer.start_as_current_span("call") as span:
                record(value := chance.lognormvariate(4, 2), {"route": str(route)})
            books[name][f"{span.get_span_context().trace_id:032x}"] = str(route), value
    provider.force_flush()
    provider.shutdown()
    return books


@pytest.mark.parametrize("way", ["native", "folded", "scrape"])
def test_the_sdks_exemplars_reach_prometheus_through_the_tiers(processes, tmp_path, way):
    ports = {name: free_port() for name in ("node", "cluster", "served")}
    job = {"job_name": "racktel", "honor_labels": True, "scrape_interval": "1s"}
    job["static_configs"] = [{"targets": [f"127.0.0.1:{ports['served']}"]}]
    features = "exemplar-storage" + (",native-histograms" if way == "native" else "")
    flags = "--web.enable-remote-write-receiver", f"--enable-feature={features}"
    query = processes.prometheus({"scrape_configs": [job] if way == "scrape" else []}, *flags)
    api = f"http://127.0.0.1:{query.port}/api/v1"
    served = {"endpoint": f"127.0.0.1:{ports['served']}", "enable_open_metrics": True}
    written = {"endpoint": f"{api}/write", "native_histograms": way == "native"}
    last = {"prometheus": served, "prometheus_remote_write": written}
    last.pop("prometheus_remote_write" if way == "scrape" else "prometheus")
    onwards = {"otlp_http": {"endpoint": f"http://127.0.0.1:{ports['cluster']}"}}
    for tier, outlets in ("cluster", last), ("node", onwards):
        processors = ["job_labels", "cardinality"]
        pipeline = {"receivers": ["otlp"], "processors": processors, "exporters": [*outlets]}
        http = {"endpoint": f"127.0.0.1:{ports[tier]}"}
        config = {
            "receivers": {"otlp": {"protocols": {"http": http}}},
            "processors": dict.fromkeys(processors),
            "exporters": outlets,
            "service": {"pipelines": {"metrics": pipeline}},
        }
        processes.racktel(json.dumps(config, indent=1))
    books = _simulated_service(ports["node"])

    def stored(name):
        rows = json.loads(fetch(f"{api}/query_exemplars?query={name}"))["data"] or []
        return {
            one["labels"]["trace_id"]: (row["seriesLabels"]["route"], float(one["value"]))
            for row in rows
            for one in row["exemplars"]
        }

    wait = "wait" if way == "native" else "wait_bucket"
    names = {"took": "took_bucket", "calls": "calls_total", "wait": wait}
    eventually(lambda: {own: stored(name) for own, name in names.items()} == books)
    # Prometheus 3 spells a scraped bound as a float.
    counted = "histogram_count(wait)" if way == "native" else 'wait_bucket{le=~"64|64.0"}'
    wanted = {route: way == "native" or value <= 64 for route, value in books["wait"].values()}
    assert {labels["route"]: count for labels, count in query(counted)} == wanted
    if way == "scrape":
        with urllib.request.urlopen(f"http://{served['endpoint']}/metrics") as plain:
            assert b"trace_id" not in plain.read()
