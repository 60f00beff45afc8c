"""`deltatocumulative`, beside the Go Collector and on its own."""

import time
from pathlib import Path

from racktel.api import Signal
from racktel.processors.cumulative.processor import DeltaToCumulativeProcessor
from racktel.testing import build, points
from tests import otlp_data as data
from tests.collector import collecting, expected, items, post
from tests.support import free_port


def delta(name, *found):
    return data.counter(name, *found, delta=True)


def distribution(kind, end, **fields):
    point = {"startTimeUnixNano": end - 10, "timeUnixNano": end, **fields}
    return {"name": kind, kind: {"aggregationTemporality": 1, "dataPoints": [point]}}


def histogram(end, counts, bounds, **fields):
    shape = {"count": sum(counts), "bucketCounts": counts, "explicitBounds": bounds}
    return distribution("histogram", end, **shape, **fields)


def exponential(end, scale, offset, counts):
    buckets = {"offset": offset, "bucketCounts": counts}
    shape = {"count": sum(counts) + 1, "zeroCount": 1, "scale": scale, "positive": buckets}
    return distribution("exponentialHistogram", end, sum=2.5, **shape)


ROUNDS = [
    [
        delta("jobs", data.point(2**53, 20, 10, a="x", b="y"), data.point(1, 20, 10, a="z")),
        delta("seconds", data.point(0.5, 20, 10)),
        data.counter("already", data.point(7, 20, 1)),
        data.gauge("level", data.point(3, 20)),
        histogram(20, [1, 2], [5], sum=9, min=1, max=7),
        exponential(20, 3, 5, [1, 2, 3]),
    ],
    [
        delta("jobs", data.point(1, 30, 20, b="y", a="x"), data.point(5, 40, 30, a="x", b="y")),
        delta("seconds", data.point(0.25, 50, 40)),
        histogram(30, [4, 0], [5], sum=2, min=0.5, max=0.5),
        exponential(30, 3, 7, [1, 0, 4]),
    ],
    [
        delta("jobs", data.point(9, 35, 30, a="x", b="y"), data.point(9, 60, 5, a="z")),
        histogram(40, [1, 1], [5], sum=6),
        exponential(40, 2, 1, [5, 5]),
    ],
    [histogram(50, [1, 1], [5], sum=1, min=0, max=99), delta("jobs", data.point(2, 70, 60, a="z"))],
    [histogram(60, [1, 0, 1], [1, 2], sum=3)],
    [histogram(70, [1, 1, 0], [1, 2], sum=2)],
]


def through(binary):
    endpoint = f"127.0.0.1:{free_port()}"
    receivers = {"otlp": {"protocols": {"http": {"endpoint": endpoint}}}}
    with collecting(binary, Signal.METRICS, receivers, {"deltatocumulative": {}}) as received:
        for number, metrics in enumerate(ROUNDS):
            for host in ("a", "b") if number == 1 else ("a",):
                request = data.request(Signal.METRICS, metrics, {"host.name": host})
                assert post(f"http://{endpoint}/v1/metrics", request.SerializeToString()) == 200
    return items(Signal.METRICS, received)


def test_totals_are_the_collectors():
    assert through(None) == expected(Path(__file__).parent / "expected/cumulative.json", through)


def totals(processor, host, *found):
    batch = data.metrics(delta("n", *found), resource={"host.name": host})
    return [point.value for point in points(processor.process(batch))]


def test_a_retried_delta_counts_once_and_its_total_still_gets_out():
    processor = build(DeltaToCumulativeProcessor)
    sent = [(1, 20, 10), (2, 30, 20), (2, 30, 20), (7, 30, 20), (4, 40, 30)]
    assert [totals(processor, "a", data.point(*one)) for one in sent] == [[1], [3], [3], [], [7]]
    assert processor.stats.dropped == {("out_of_order", Signal.METRICS): 1}


def test_a_flood_of_series_costs_only_its_sender_and_stale_ones_make_room(monkeypatch):
    processor = build(DeltaToCumulativeProcessor, {"max_streams_per_sender": 2, "max_streams": 3})
    assert totals(processor, "a", *(data.point(n, 20, 10, n=n) for n in range(5))) == [0, 1]
    assert totals(processor, "b", *(data.point(n, 20, 10, n=n) for n in (8, 9))) == [8]
    assert processor.stats.dropped == {("stream_limit", Signal.METRICS): 4}
    began = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: began + 200)
    assert totals(processor, "a", data.point(1, 30, 20, n=1)) == [2]
    monkeypatch.setattr(time, "monotonic", lambda: began + 400)
    assert totals(processor, "a", data.point(1, 40, 30, n=0), data.point(1, 40, 30, n=1)) == [1, 3]
