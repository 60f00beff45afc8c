"""Histograms with exemplars, as the Python SDK exports them, on their way to remote write."""

import random

import cramjam
from aiohttp import web
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.metrics import Histogram, MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation
from opentelemetry.sdk.trace import TracerProvider

from benchmarks import load as loads
from benchmarks.rig import RACKTEL, Result, Sink, go_collector, local_address, started
from racktel.model.signal import Signal
from racktel.model.views import view

_SENDERS, _EXPORTS, _SERIES = 10, 40, 100
_EXPORTS_PER_NEW_SERIES = 10
_CALLS = 400  # between two exports
_WRITE = view(
    "Write",
    Write={1: "series Series"},
    Series={2: "samples *bytes", 3: "exemplars *bytes", 4: "natives *bytes"},
)


def exports(is_exponential, count=_EXPORTS, series=_SERIES):
    """What a simulated web service exports, with every call traced. It gains routes as it runs."""
    wanted = {Histogram: ExponentialBucketHistogramAggregation()} if is_exponential else None
    reader, chance = InMemoryMetricReader(preferred_aggregation=wanted), random.Random(1)
    meter = MeterProvider([reader], shutdown_on_exit=False).get_meter("simulated.http")
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("simulated.http")
    duration = meter.create_histogram("http.server.duration", "ms", "How long calls took")
    for turn in range(count):
        known = range(series + turn // _EXPORTS_PER_NEW_SERIES)
        for n in [*known, *chance.choices(known, k=_CALLS - len(known))]:
            route = {"http.route": f"/api/part{n // 4}", "http.request.method": "GET"}
            with tracer.start_as_current_span("call"):
                took = chance.lognormvariate(3 + n % 3, 1)
                duration.record(took, route | {"http.response.status_code": 200 + n % 4})
        yield encode_metrics(reader.get_metrics_data())


class _Store(Sink):
    """Counts exemplars too."""

    exemplars = 0

    async def _post(self, request):
        plain = bytes(cramjam.snappy.decompress_raw(await request.content.read()))
        series = _WRITE.FromString(plain).series
        self.items += len(series.samples) + len(series.natives)
        self.exemplars += len(series.exemplars)
        return web.Response(status=204)


class _Instances:
    """Each sender is a new instance of the service in each round."""

    def __init__(self, requests, turn):
        self.bodies = []
        for request in requests:
            for sender in range(_SENDERS):
                resource = loads.host(turn * _SENDERS + sender).encoded
                request.resource_metrics[0].resource.ParseFromString(resource)
                self.bodies.append(request.SerializeToString())

    def request(self, number):
        return self.bodies[number]


def _points(requests):
    for request in requests:
        (metric,) = request.resource_metrics[0].scope_metrics[0].metrics
        yield from getattr(metric, metric.WhichOneof("data")).data_points


async def _costs(requests, is_peer, rounds):
    """Microseconds of CPU a point, in each round but the first."""
    points = list(_points(requests))
    samples = sum(len(p.bucket_counts) + 2 if hasattr(p, "bucket_counts") else 1 for p in points)
    exemplars = sum(len(point.exemplars) for point in points)
    address, costs = local_address(), []
    async with _Store() as store:
        writer = {"endpoint": f"http://{store.http}/write", "target_info": {"enabled": False}}
        writer |= {"remote_write_queue": {"enabled": False}} if is_peer else {}
        pipeline = {"receivers": ["otlp"], "exporters": ["prometheus_remote_write"]}
        config = {
            "receivers": {"otlp": {"protocols": {"http": {"endpoint": address}}}},
            "exporters": {"prometheus_remote_write": writer},
            "service": {"pipelines": {"metrics": pipeline}}
            | ({"telemetry": {"metrics": {"level": "none"}}} if is_peer else {}),
        }
        async with started(go_collector() if is_peer else RACKTEL, config) as subject:
            await subject.ready()
            async with loads.client("http", address, Signal.METRICS, "none") as send:
                for turn in range(rounds + 1):
                    load, before = _Instances(requests, turn), subject.cpu()
                    for first in range(0, len(load.bodies), _SENDERS):
                        await loads.send_all(send, load, range(first, first + _SENDERS), _SENDERS)
                    costs.append((subject.cpu() - before) / (_SENDERS * len(points)) * 1e6)
    sent = (rounds + 1) * _SENDERS
    if (store.items, store.exemplars) != (sent * samples, sent * exemplars):
        wanted, got = (sent * samples, sent * exemplars), (store.items, store.exemplars)
        raise RuntimeError(f"samples and exemplars: sent {wanted}, got {got}")
    return costs[1:]


async def write(rounds, wanted):
    for kind in "", "exponential ":
        work = f"An SDK's {kind}histograms with exemplars, to remote write"
        if wanted(work):
            requests = list(exports(bool(kind)))
            ours, peer = [await _costs(requests, is_peer, rounds) for is_peer in (False, True)]
            yield Result.of_rounds(work, "µs a point", ours, peer, 0.5)
