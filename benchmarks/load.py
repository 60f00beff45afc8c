"""Simulated OTLP requests, and clients that send them."""

import asyncio
import contextlib
import random
import time
from functools import cached_property

import aiohttp
import grpc
import numpy as np
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.metrics import Observation
from opentelemetry.sdk import resources as sdk_resources
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from racktel.model import schema
from racktel.model.batch import Batch
from racktel.model.layout import Layout
from racktel.model.resource import Resource
from racktel.model.series import Metric, Scope, Series
from racktel.model.signal import Signal
from racktel.net.compression import compress

_SERIES_PER_METRIC = 50
_COLLECTIONS = 4
_MARK = "########"


def host(number, **more):
    name = f"node{number:05}"
    identity = {"service.name": "simulated", "service.instance.id": name, "host.name": name}
    return Resource.of(identity | more)


def layout(points, device="dev"):
    """Half gauges and half counters, with two attributes each."""
    series = []
    for n in range(points):
        family, member = divmod(n, _SERIES_PER_METRIC)
        declare = Metric.counter if family % 2 else Metric.gauge
        attributes = ("device", f"{device}{member // 2}"), ("direction", ("in", "out")[member % 2])
        metric = declare(f"simulated.metric.{family}", "By", "A simulated reading")
        series.append(Series.number(metric, attributes, is_float=not family % 2))
    return Layout(Scope("bench"), series)


class Repeating:
    """The same series from each of `hosts` hosts in turn, with new times and values."""

    signal = Signal.METRICS

    def __init__(self, items, hosts=16):
        self.items, self.hosts = items, hosts
        self.layout, self.began = layout(items), time.time_ns()
        self.rates = np.random.default_rng(0).integers(1, 10**6, items)

    def encode(self, resource, layout, turn):
        counts = self.rates * (turn + 1)
        values = np.where(layout.float_cells, (counts / 8).view(np.int64), counts).view(np.uint64)
        frame = layout.frame(values, self.began + (turn + 1) * 10**6, self.began)
        return Batch(self.signal, [(resource, frame)]).encode()

    def request(self, number):
        return self.encode(host(number % self.hosts), self.layout, number)


class NeverRepeating(Repeating):
    """Each request's series are new."""

    def __init__(self, items):
        super().__init__(items)
        self.layout = layout(items, _MARK)

    def request(self, number):
        return super().request(number).replace(_MARK.encode(), b"%08d" % number)


class SdkGauges:
    """What OpenTelemetry's Python SDK exports for gauges: a few collections, from each host."""

    signal = Signal.METRICS

    def __init__(self, items, hosts=10):
        self.items, self.hosts = items, hosts

    @cached_property
    def requests(self):
        reader, rng = InMemoryMetricReader(), random.Random(0)
        about = sdk_resources.Resource.create(dict(host(0).attributes))
        provider = MeterProvider([reader], about, shutdown_on_exit=False)

        def observe(_options):
            for member in range(_SERIES_PER_METRIC):
                labels = {"device": f"dev{member // 2}", "direction": ("in", "out")[member % 2]}
                yield Observation(rng.random() * 10**6, labels)

        meter = provider.get_meter("bench")
        for family in range(self.items // _SERIES_PER_METRIC):
            name = f"simulated.metric.{family}"
            meter.create_observable_gauge(name, [observe], "By", "A simulated reading")
        exports = [encode_metrics(reader.get_metrics_data()) for _ in range(_COLLECTIONS)]
        return [
            export.SerializeToString().replace(b"node00000", b"node%05d" % number)
            for export in exports
            for number in range(self.hosts)
        ]

    def request(self, number):
        return self.requests[number % len(self.requests)]


class Records:
    """Log records or spans with three attributes; a few different requests in turn."""

    def __init__(self, signal, items):
        self.signal, self.items = signal, items
        self.requests = [self._build(random.Random(seed)) for seed in range(16)]

    def _build(self, rng):
        request, now = schema.request_class(self.signal)(), time.time_ns()
        is_log = self.signal is Signal.LOGS
        entry = (request.resource_logs if is_log else request.resource_spans).add()
        entry.resource.ParseFromString(host(rng.randrange(99)).encoded)
        scope = (entry.scope_logs if is_log else entry.scope_spans).add()
        for n in range(self.items):
            ids = {"trace_id": rng.randbytes(16), "span_id": rng.randbytes(8)}
            if is_log:
                item = scope.log_records.add(time_unix_nano=now + n, severity_number=9, **ids)
                item.body.string_value = f"simulated step {n} converged to {rng.random()}"
            else:
                times = {"start_time_unix_nano": now + n, "end_time_unix_nano": now + 10**6 + n}
                item = scope.spans.add(name="simulated step", kind=1, **times, **ids)
            item.attributes.add(key="rank").value.int_value = rng.randrange(128)
            item.attributes.add(key="phase").value.string_value = rng.choice(["read", "solve"])
            item.attributes.add(key="file").value.string_value = f"/scratch/run/{rng.random():.6f}"
        return request.SerializeToString()

    def request(self, number):
        return self.requests[number % len(self.requests)]


@contextlib.asynccontextmanager
async def client(protocol, address, signal, compression):
    """Yields a function that sends one request, and raises unless it is acknowledged."""
    if protocol == "grpc":
        packing = grpc.Compression.Gzip if compression == "gzip" else None
        async with grpc.aio.insecure_channel(address, compression=packing) as channel:
            yield channel.unary_unary(f"/{schema.grpc_service(signal)}/Export")
        return
    headers = {"Content-Type": "application/x-protobuf"}
    headers |= {} if compression == "none" else {"Content-Encoding": compression}
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:

        async def send(request):
            url = f"http://{address}/v1/{signal}"
            async with session.post(url, data=compress(compression, request)) as reply:
                await reply.read()

        yield send


async def send_all(send, load, numbers, senders=16):
    numbers = iter(numbers)

    async def sender():
        for number in numbers:
            await send(load.request(number))

    await asyncio.gather(*(sender() for _ in range(senders)))
