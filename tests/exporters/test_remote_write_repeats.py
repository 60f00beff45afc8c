"""What a crash or a timeout repeats, to a real Prometheus with no out-of-order window."""

import asyncio
import contextlib
import itertools
import json
import random
import time
import urllib.parse
from collections import Counter

import aiohttp
import cramjam
import pytest
from aiohttp import web

from racktel.engine.delivery.sender import Sender
from racktel.errors import TryAgain
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from tests.destinations import serving
from tests.exporters.test_remote_write import exporters  # noqa: F401
from tests.exporters.test_remote_write_faults import NOW, SECOND, blamed, readings
from tests.otlp_data import counter, gauge, metrics, point
from tests.remote_write_stores import Mimir
from tests.support import eventually, fetch, free_port

# ruff: noqa: F811


class Front:
    """A proxy before Prometheus, which can withhold its answers or stand in for remote read."""

    def __init__(self, port, session):
        self.base, self.session = f"http://127.0.0.1:{port}", session
        self.requests = Counter()
        self.instead_of_read = None
        self.withholds, self.has_withheld = False, asyncio.Event()
        self.going_on = asyncio.Event()

    async def handle(self, request):
        kind, body = request.path.rpartition("/")[2], await request.read()
        self.requests[kind] += 1
        if kind == "read" and self.instead_of_read:
            return web.Response(**self.instead_of_read)
        headers = {key: request.headers[key] for key in ("Content-Type", "Content-Encoding")}
        async with self.session.post(self.base + request.path, data=body, headers=headers) as reply:
            answer = web.Response(status=reply.status, body=await reply.read())
        if self.withholds:
            self.has_withheld.set()
            await self.going_on.wait()
        return answer

    def samples(self, name="g"):
        """(host, n, second, value) of all that Prometheus has."""
        page = fetch(f"{self.base}/api/v1/query?query={urllib.parse.quote(name + '[1d]')}")
        return {
            (one["metric"]["host"], int(one["metric"]["n"]), at - NOW // SECOND, float(value))
            for one in json.loads(page)["data"]["result"]
            for at, value in one["values"]
        }


@pytest.fixture
async def front(request, processes, exporters):
    config = {"global": {"external_labels": getattr(request, "param", {})}}
    flags = "--web.enable-remote-write-receiver", "--enable-feature=native-histograms"
    async with aiohttp.ClientSession() as session:
        proxy = Front(processes.prometheus(config, *flags).port, session)
        async with serving(proxy.handle) as url:
            proxy.url = f"{url.rstrip('/')}/api/v1/write"
            proxy.exporter = lambda **own: exporters(proxy.url, **{"timeout": "10m"} | own)
            yield proxy
            proxy.going_on.set()


def report(host, second, series, value=None):
    points = [point(value or second * n, NOW + second * SECOND, n=n) for n in series]
    return metrics(gauge("g", *points), resource={"host.name": host, "os.type": "x"})


def reports(rng, hosts, seconds):
    """Of several sizes, with series that come and go. Also the samples that they hold."""
    sizes = {f"{hosts}.{n}+(x)": rng.choice([1, 3, 20, 70]) for n in range(12)}
    plan = [
        (host, second, [n for n in range(size) if n % 3 or rng.random() < 0.7] or [0])
        for second in seconds
        for host, size in sizes.items()
        if rng.random() < 0.9
    ]
    samples = {(host, n, at, at * n) for host, at, series in plan for n in series}
    return [report(*one) for one in plan], samples


def reasons(told):
    counts = Counter()
    for loss in told.losses if told else ():
        counts[loss.reason] += loss.items
    return counts


@pytest.mark.parametrize(
    "front", [{}, {"site": "north", "host": "h.3+(x)", "n": "1"}], indirect=True
)
async def test_crashes_at_random_cost_no_sample_no_blame_and_three_requests_or_so(front):
    rng = random.Random(13)
    queue, samples = reports(rng, "h", range(200))
    head = 0
    while head < len(queue):
        end, size = head + rng.randrange(1, 400), rng.choice([20_000, 3_000_000])
        front.requests.clear()
        restarted = front.exporter(max_batch_size_bytes=size)
        assert await restarted.send_again(Batch.join(queue[head:end])) is None
        assert not restarted.stats.errors
        assert size < 10**6 or front.requests.total() <= 4
        head = rng.randrange(head, end) if end < len(queue) else end  # the ledger lags
    assert front.samples() == samples


async def test_among_repeats_a_sender_that_is_out_of_order_is_named_for_just_that(front):
    queue, samples = reports(random.Random(1), "h", range(0, 60, 2))
    ahead = [report("bad", at, range(30)) for at in (10, 20)]
    await front.exporter().send(Batch.join([*queue[:200], *ahead]))
    other_value = report("bad", 20, [40], value=1)
    await front.exporter().send(other_value)
    late = report("bad", 15, range(30)), report("bad", 20, [40]), report("bad", 21, [0])
    told = await front.exporter().send_again(Batch.join([*queue, *ahead, *late]))
    assert blamed(told) == {"bad": 31} and reasons(told) == {"rejected": 31}
    assert {one for one in front.samples() if one[0] != "bad"} == samples
    assert sum(one[0] == "bad" for one in front.samples()) == 62


@pytest.mark.parametrize("front", [{}, {"site": "north"}], indirect=True)
async def test_the_same_sample_of_a_series_with_one_more_label_is_no_repeat(front):
    twin = metrics(gauge("g", point(1, NOW, n=0, more="x")), resource={"host.name": "n1"})
    await front.exporter().send(Batch.join([twin, readings("n1", NOW + SECOND, [0])]))
    assert blamed(await front.exporter().send_again(readings("n1", NOW, [0]))) == {"n1": 1}


@pytest.mark.parametrize("front", [{"site": "north"}], indirect=True)
async def test_external_labels_are_found_though_some_series_skipped_the_repeated_reading(front):
    queue = [report("n1", 0, range(4)), report("n1", 1, [2, 3]), report("n1", 2, range(4))]
    await front.exporter().send(Batch.join(queue))
    assert await front.exporter().send_again(queue[1]) is None


@pytest.mark.parametrize("own", ["north", "south"])
@pytest.mark.parametrize("front", [{"site": "north"}], indirect=True)
async def test_external_labels_are_found_though_some_series_have_them_already(front, own):
    def mixed(second):
        at = NOW + second * SECOND
        has, lacks = gauge("a", point(1, at, site=own)), gauge("g", point(1, at, n=0, more="x"))
        return metrics(has, lacks, resource={"host.name": "n1"})

    await front.exporter().send(Batch.join([mixed(0), mixed(1)]))
    assert await front.exporter().send_again(mixed(0)) is None


async def test_what_a_node_repeats_after_its_own_crash_is_not_held_against_it(front):
    queue = [report("n1", second, range(3)) for second in range(250)]
    tier = front.exporter()
    await tier.send(Batch.join(queue[:200]))  # more than the tier remembers
    assert await tier.send(Batch.join(queue)) is None
    assert len(front.samples()) == 750


async def test_histograms_deltas_and_ends_of_series_are_repeated_without_blame(front):
    def kinds(second):
        at = NOW + second * SECOND
        native = {"time_unix_nano": at, "count": 2, "sum": second, "zero_count": 2}
        histogram = {"aggregation_temporality": 2, "data_points": [native]}
        return metrics(
            counter("done", point(1, at, at - SECOND, n=0), delta=True),
            gauge("g", point(1, at, n=0) | {"flags": second % 2}),
            {"name": "latency", "exponential_histogram": histogram},
            resource={"host.name": "n1"},
        )

    await front.exporter().send(Batch.join([kinds(second) for second in range(6)]))
    told = await front.exporter().send_again(Batch.join([kinds(at) for at in range(2, 9)]))
    # Prometheus 2.42 reads out no native histograms.
    assert not blamed(told) and reasons(told) in ({}, {"unconfirmed": 3})
    assert {one[2] for one in front.samples("done_total")} == set(range(9))
    assert {one[2] for one in front.samples()} == set(range(0, 9, 2))


@pytest.mark.parametrize("can_be_read", [True, False])
async def test_a_sender_retries_what_was_stored_but_not_answered(front, can_be_read):
    front.instead_of_read = None if can_be_read else {"status": 404}
    exporter, front.withholds = front.exporter(), True
    sending = asyncio.create_task(
        exporter.send(Batch.join([report("n1", at, range(3)) for at in range(5)]))
    )
    await front.has_withheld.wait()
    sending.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await sending
    front.withholds = False
    await front.exporter().send(report("bad", 9, range(3)))
    retry = [report(host, at, range(3)) for at in range(8) for host in ("n1", "bad")]
    told = await exporter.send(Batch.join(retry))
    assert blamed(told) == {"bad": 24}
    assert reasons(told)["unconfirmed"] == (0 if can_be_read else 12)
    assert sum(one[0] == "n1" for one in front.samples()) == 24


@pytest.mark.parametrize(
    "answer",
    [
        {"status": 404},
        {"status": 403},
        {"status": 200},
        {"status": 200, "text": "<html>Log in</html>"},
        {"status": 200, "body": bytes(cramjam.snappy.compress_raw(b"\x0a\x7f\x0a\x7f\x0a"))},
        {"status": 200, "body": b"\xff\xff\xff\xff\x0f"},
        {"status": 502},
    ],
)
async def test_without_remote_read_new_samples_arrive_and_repeats_are_unconfirmed(front, answer):
    front.instead_of_read = answer
    queue, samples = reports(random.Random(2), "h", range(6))
    await front.exporter().send(Batch.join(queue[:40]))
    before, restarted = len(front.samples()), front.exporter()
    for _ in range(3 if answer["status"] == 502 else 0):  # which might have passed
        with pytest.raises(TryAgain, match="remote read failed: HTTP 502"):
            await restarted.send_again(Batch.join(queue))
    told = await restarted.send_again(Batch.join(queue))
    assert not blamed(told) and 0 < reasons(told)["unconfirmed"] == told.items <= before
    assert "remote read failed" in told.message and front.samples() == samples


async def test_without_remote_read_a_repeated_reading_costs_under_two_requests(front):
    front.instead_of_read = {"status": 404}
    queue = [report(f"n{host}", at, range(8)) for at in range(23) for host in range(50)]
    await front.exporter().send(Batch.join(queue[:1000]))
    told = await front.exporter().send_again(Batch.join(queue))
    assert reasons(told) == {"unconfirmed": 8 * 950} and front.requests["write"] < 2000
    assert len(front.samples()) == 8 * len(queue)


async def test_a_search_among_repeats_that_runs_out_of_time_drops_nothing(front, monkeypatch):
    front.instead_of_read = {"status": 404}
    queue, samples = reports(random.Random(3), "h", range(6))
    await front.exporter().send(Batch.join(queue[:40]))
    restarted = front.exporter()
    with monkeypatch.context() as patch, pytest.raises(TryAgain):
        clock = type("Slow", (), {"monotonic": itertools.count(0, 20).__next__, "time": time.time})
        patch.setattr("racktel.exporters.fault_search.time", clock)
        await restarted.send_again(Batch.join(queue))
    assert not blamed(await restarted.send_again(Batch.join(queue)))
    assert front.samples() == samples


async def test_mimirs_refusal_of_a_repeat_blames_nobody(exporters):
    head = Mimir()
    queue = [report(f"n{n}", at, range(3)) for at in range(6) for n in range(3)]
    async with serving(head.handle) as url:
        await exporters(url).send(Batch.join(queue[:12]))
        told = await exporters(url).send_again(Batch.join(queue[:6]))
    assert not blamed(told) and reasons(told) == {"unconfirmed": 18}


async def test_after_a_failover_the_next_endpoint_expects_repeats(front, exporters):
    front.instead_of_read = {"status": 404}
    batch = Batch.join([report("n1", at, range(3)) for at in range(3)])
    await front.exporter().send(batch)
    exporter = exporters(f"http://127.0.0.1:{free_port()}/api/v1/write", endpoints=[front.url])
    sender = Sender(exporter, Signal.METRICS)
    sender.start()
    await sender.submit(batch)
    await sender.stop(0)
    assert exporter.stats.dropped == {("unconfirmed", Signal.METRICS): 6}
    assert exporter.stats.losses.worst(9) == []


@pytest.mark.parametrize("can_be_read", [True, False])
async def test_the_status_of_a_tier_that_was_killed(front, processes, tmp_path, can_be_read):
    front.instead_of_read = None if can_be_read else {"status": 404}
    otlp, status = free_port(), free_port()
    config = f"""
        receivers: {{otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{otlp}"}}}}}}}}
        exporters:
          prometheus_remote_write:
            {{endpoint: "{front.url}", sending_queue: {{storage: file_storage}}}}
        extensions:
          file_storage: {{directory: "{tmp_path}"}}
          health_check: {{endpoint: "127.0.0.1:{status}"}}
        service:
          extensions: [file_storage, health_check]
          pipelines: {{metrics: {{receivers: [otlp], exporters: [prometheus_remote_write]}}}}
    """

    async def push(host, seconds):
        body = Batch.join([report(host, at, range(3)) for at in seconds]).encode()
        url, kind = f"http://127.0.0.1:{otlp}/v1/metrics", "application/x-protobuf"
        async with front.session.post(url, data=body, headers={"Content-Type": kind}) as reply:
            assert reply.status == 200

    def once_drained():
        found = json.loads(fetch(f"http://127.0.0.1:{status}/status"))
        [own] = [one for one in found["components"] if one["queues"]]
        return not own["queues"][0]["batches"] and own

    tier, front.withholds = await asyncio.to_thread(processes.racktel, config), True
    await push("n1", range(5))
    await front.has_withheld.wait()
    await push("n1", range(5, 8))
    tier.kill()
    tier.wait()
    front.withholds = False
    await asyncio.to_thread(processes.racktel, config)
    own = await asyncio.to_thread(eventually, once_drained)
    assert own["losses"] == [] and len(front.samples()) == 24
    assert [(one["reason"], one["sender"]) for one in own["losing"]] == (
        [] if can_be_read else [("unconfirmed", "")]
    )
    await push("n1", [-1])
    own = await asyncio.to_thread(eventually, once_drained)
    assert [(one["sender"], one["dropped"]) for one in own["losses"]] == [("n1", {"rejected": 3})]
