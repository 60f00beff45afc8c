"""Times are judged at intake, for each sender."""

import logging
import time
from types import SimpleNamespace

import pytest

from racktel.component.stats import Stats
from racktel.engine.delivery.clocks import Clocks
from racktel.model.batch import Batch, frame_of
from racktel.model.points import points
from racktel.model.signal import Signal
from racktel.testing import running
from tests.otlp_data import counter, gauge, metrics, point
from tests.support import free_port

HOUR = 3600 * 10**9


def reading(host, at, name="g"):
    return metrics(gauge(name, point(1, at)), resource={"host.name": host})


def collector(more=""):
    return running(f"""
receivers: {{otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{free_port()}"}}}}}}}}
exporters: {{prometheus: {{endpoint: "127.0.0.1:{free_port()}"}}}}
service: {{{more} pipelines: {{metrics: {{receivers: [otlp], exporters: [prometheus]}}}}}}
""")


async def test_only_the_sender_that_is_ahead_loses_and_is_named():
    now = time.time_ns()
    hosts = {"right": now, "backlog": now - 72 * HOUR, "drifting": now + HOUR // 60}
    batch = Batch.join([reading(*pair) for pair in (hosts | {"wrong": now + 24 * HOUR}).items()])
    async with collector() as service:
        (receiver,), (exporter,) = service.section("receivers"), service.section("exporters")
        told = await receiver.context.outlet.deliver(batch, 30)
        assert told.items == 1 and "wrong are up to 24 hours ahead" in told.message
        assert exporter.store.series == len(hosts)
        (loser,) = receiver.stats.losses.worst(10)
        assert (loser["sender"], loser["dropped"]) == ("wrong", {"clock_ahead": 1})
        assert receiver.stats.items["accepted", Signal.METRICS] == 3
    async with collector("max_clock_ahead: 0s,") as service:
        assert await service.section("receivers")[0].context.outlet.deliver(batch, 30) is None


@pytest.mark.parametrize("decoded", [False, True])
@pytest.mark.parametrize("kind", ["gauge", "sum", "histogram", "exponentialHistogram", "summary"])
def test_one_point_is_found_among_the_others_of_any_kind(kind, decoded):
    now = time.time_ns()
    odd = {"name": "odd", kind: {"dataPoints": [{"timeUnixNano": 2**64 - 1}]}}
    batch = metrics(gauge("before", point(1, now)), odd, counter("timeless", point(1, 0)))
    if decoded:
        batch = batch.with_parts((resource, frame_of(chunk)) for resource, chunk in batch.parts)
    kept, told = Clocks().judge(batch, Stats(logging.getLogger("test")))
    assert told.items == 1 and [one.metric.name for one in points(kept)] == ["before", "timeless"]


def judged(monkeypatch, readings, start=1_800_000_000):
    """`readings` are our seconds since the start, and the time of the data that comes then."""
    clocks, stats, answers = Clocks(), Stats(logging.getLogger("test")), []
    for elapsed, at in readings:
        clock = SimpleNamespace(
            monotonic=lambda e=elapsed: e, time_ns=lambda e=elapsed: (start + e) * 10**9
        )
        monkeypatch.setattr("racktel.engine.delivery.clocks.time", clock)
        kept, told = clocks.judge(reading("n1", at), stats)
        assert kept.items == 1
        answers.append(told)
    return answers


def test_a_clock_that_stays_behind_is_warned_but_a_backlog_is_not(monkeypatch):
    day_ago, seconds = (1_800_000_000 - 86400) * 10**9, range(0, 60, 10)
    assert not any(judged(monkeypatch, [(s, day_ago + 50 * s * 10**9) for s in seconds]))
    told = judged(monkeypatch, [(s, day_ago + s * 10**9) for s in seconds])[-1]
    assert told.items == 0 and "n1 stay 24 hours behind" in told.message
    in_milliseconds = [(s, (1_800_000_000 + s) * 1000) for s in seconds]
    assert "nanoseconds" in judged(monkeypatch, in_milliseconds)[-1].message


def test_a_collector_whose_own_clock_is_unset_judges_nobody(monkeypatch):
    assert judged(monkeypatch, [(0, time.time_ns())], start=100) == [None]
