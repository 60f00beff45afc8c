"""Inputs and a stand-in server for the tests of remote write, InfluxDB and Zipkin."""

import contextlib

from aiohttp import web

from racktel.model.batch import Batch
from racktel.model.signal import Signal
from tests.support import free_port


def set_attributes(target, attributes):
    for key, value in (attributes or {}).items():
        target.attributes.add(key=key).value.string_value = value


def scope_of(request, resource, scope=""):
    entry = request.resource_metrics.add()
    set_attributes(entry.resource, resource)
    return entry.scope_metrics.add(scope={"name": scope})


def add_number(
    scope, name, value, second, attributes=None, counter=False, delta=False, ended=False
):
    metric = scope.metrics.add(name=name)
    if counter:
        metric.sum.is_monotonic = True
        metric.sum.aggregation_temporality = 1 if delta else 2
    points = (metric.sum if counter else metric.gauge).data_points
    point = points.add(time_unix_nano=second * 10**9, flags=int(ended))
    setattr(point, "as_int" if isinstance(value, int) else "as_double", value)
    set_attributes(point, attributes)
    return metric


def add_histogram(scope, name, bounds, counts, second, attributes=None):
    histogram = scope.metrics.add(name=name).histogram
    histogram.aggregation_temporality = 2
    point = histogram.data_points.add(
        time_unix_nano=second * 10**9,
        count=sum(counts),
        sum=1.5,
        explicit_bounds=bounds,
        bucket_counts=counts,
    )
    set_attributes(point, attributes)


def batch_of(request, signal=Signal.METRICS):
    return Batch.decode(signal, request.SerializeToString())


@contextlib.asynccontextmanager
async def serving(handler, auto_decompress=False):
    """The URL of a server that gives every request to `handler`."""
    runner = web.ServerRunner(web.Server(handler, auto_decompress=auto_decompress))
    await runner.setup()
    port = free_port()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        await runner.cleanup()
