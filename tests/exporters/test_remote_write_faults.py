"""One sender's bad samples cost only that sender, and are counted as each store treats them."""

import asyncio
import gc
import logging
import random
import sys
import time
import urllib.parse
from collections import Counter

import pytest

from racktel.component.stats import Stats
from racktel.engine.delivery.router import Route, Router
from racktel.engine.delivery.sender import Sender
from racktel.errors import TryAgain
from racktel.exporters.fault_search import MAX_REQUESTS
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from tests.destinations import serving
from tests.exporters.test_remote_write import (  # noqa: F401
    exporters,
    labels_of,
    shipped_storage_settings,
    store,
)
from tests.otlp_data import counter, gauge, metrics, point
from tests.remote_write_stores import Mimir, Prometheus3
from tests.support import eventually, fetch, free_port, program

# ruff: noqa: F811

SECOND = 10**9
NOW = (int(time.time()) - 300) * SECOND


def readings(host, at=NOW, series=range(100), value=1, name="g", **labels):
    own = (point(value, at, n=n, **labels) for n in series)
    return metrics(gauge(name, *own), resource={"host.name": host})


def blamed(rejected):
    lost = Counter()
    for loss in rejected.losses if rejected else ():
        if loss.blames_sender:
            lost[loss.part[0].attributes["host.name"]] += loss.items
    return lost


@pytest.fixture(params=[Prometheus3, Mimir])
async def backend(request, exporters):
    head = request.param()
    async with serving(head.handle) as url:
        head.exporter = lambda **settings: exporters(url, **settings)
        yield head


async def test_a_series_never_gets_a_second_value_for_a_time(store):
    exporter = store.exporter()
    for second in range(5):
        await exporter.send(readings("n1", NOW + second * SECOND, [0, 1], second))
    assert await exporter.send(readings("n1", NOW + SECOND, [0, 1], 1)) is None  # a repeat
    same_millisecond = readings("n1", NOW + SECOND + 999, [1, 2], 9)
    within = metrics(gauge("g", point(7, NOW), point(8, NOW + 1)), resource={"host.name": "n2"})
    told = await exporter.send(Batch.join([same_millisecond, within, readings("n3", NOW, [0])]))
    assert blamed(told) == {"n1": 1, "n2": 1} and {one.reason for one in told.losses} == {
        "duplicate"
    }
    written = [(*labels_of(s).values(), s.samples[0].timestamp) for s in store.series("g")]
    assert len(written) == len(set(written)) == 10 + 3


async def test_a_series_that_ends_at_the_time_of_its_last_value_still_ends(store):
    ended = metrics(gauge("g", point(0, NOW) | {"flags": 1}))
    assert (
        await store.exporter().send(Batch.join([metrics(gauge("g", point(1, NOW))), ended])) is None
    )
    assert [s.samples[0].timestamp - NOW // 10**6 for s in store.series("g")] == [0, 1]


async def test_a_batch_that_failed_half_way_is_not_kept_once_it_is_through(store):
    exporter = store.exporter(max_batch_size_bytes=2000, max_batch_request_parallelism=1)
    batch = Batch.join([readings(f"n{host}") for host in range(3)])
    holders = [sys.getrefcount(part) for part in batch.parts]
    store.replies = [*[(204, "")] * 8, (503, "busy")]
    with pytest.raises(TryAgain):
        await exporter.send(batch)
    assert await exporter.send_again(batch) is None
    gc.collect()
    assert [sys.getrefcount(part) for part in batch.parts] == holders


async def test_what_was_not_stored_is_no_repeat_when_it_comes_again(store):
    exporter = store.exporter()
    store.replies = [(503, "busy"), (400, "out of order sample")]
    with pytest.raises(TryAgain):
        await exporter.send(readings("n1", series=[0]))
    assert (await exporter.send(readings("n1", series=[0]))).items == 1
    assert await exporter.send(readings("n1", series=[0])) is None
    assert store.samples("g") == [(NOW // SECOND, 1)]


def delta(at, amount=1):
    return metrics(counter("done", point(amount, at, at - SECOND), delta=True))


async def test_deltas_add_up_in_any_order_and_once_each(store):
    rng, exporter = random.Random(3), store.exporter()
    ranks = [
        (NOW + turn * SECOND + rank * 1000, rank + 1) for turn in range(20) for rank in range(4)
    ]
    arrivals = sorted(ranks + rng.sample(ranks, 20), key=lambda r: r[0] + rng.randrange(5 * SECOND))
    for first in range(0, len(arrivals), 3):
        batches = [delta(*arrival) for arrival in arrivals[first : first + 3]]
        assert await exporter.send(Batch.join(batches)) is None
    written = [(s.samples[0].timestamp, s.samples[0].value) for s in store.series("done_total")]
    assert written[-1][1] == 20 * (1 + 2 + 3 + 4)
    assert written == sorted(written) and len(dict(written)) == len(set(written))


async def test_a_delta_too_late_to_tell_from_a_repeat_is_counted(store):
    exporter = store.exporter()
    for minutes in 10, 5, 0:
        await exporter.send(delta(NOW - minutes * 60 * SECOND))
    told = await exporter.send(delta(NOW - 600 * SECOND))
    assert [(one.reason, one.items) for one in told.losses] == [("late_delta", 1)]
    assert store.samples("done_total")[-1][1] == 3


async def test_the_counts_are_what_the_store_lacks(backend):
    # Another replica has written newer samples: one series of most hosts, and all of one host.
    newer = [readings(f"n{h}", NOW + SECOND, [7 * h]) for h in range(8)]
    await backend.exporter().send(Batch.join([*newer, readings("n8", NOW + SECOND)]))
    before = backend.count()
    told = await backend.exporter().send(Batch.join([readings(f"n{h}") for h in range(20)]))
    assert blamed(told) == {f"n{h}": 1 for h in range(8)} | {"n8": 100}
    assert backend.count() - before == 2000 - told.items


async def test_a_sender_at_fault_then_goes_apart_from_the_others(backend):
    await backend.exporter().send(readings("bad", NOW + 100 * SECOND))
    exporter = backend.exporter()
    for at in NOW, NOW + SECOND:
        backend.offered.clear()
        hosts = "n1", "bad", "n2"
        told = await exporter.send(Batch.join([readings(host, at) for host in hosts]))
        assert blamed(told) == {"bad": 100}
    assert {n for (labels, _), n in backend.offered.items() if ("host", "bad") not in labels} == {1}


async def test_a_backlog_past_the_window_costs_few_requests(backend):
    exporter = backend.exporter()
    await exporter.send(readings("live"))
    times = [NOW - (5 * 3600 + tick) * SECOND for tick in range(5)]
    told = await exporter.send(
        Batch.join([readings(f"n{h}", t, [0]) for t in times for h in range(99)])
    )
    assert told.items == 5 * 99 and backend.requests <= 4


async def test_a_flood_of_bad_senders_is_bounded_and_buries_nobody(backend):
    flood, good = [f"f{n}" for n in range(700)], [f"n{n}" for n in range(10)]
    await backend.exporter().send(Batch.join([readings(h, NOW + 9 * SECOND, [0]) for h in flood]))
    exporter = backend.exporter()
    await exporter.send(Batch.join([readings(host, NOW, [0]) for host in good]))
    hosts = random.Random(0).sample(flood + good, 710)
    told = await exporter.send(Batch.join([readings(host, NOW + SECOND, [0]) for host in hosts]))
    assert [backend.count(host) for host in good] == [2] * 10 and not blamed(told).keys() & {*good}
    assert backend.requests <= MAX_REQUESTS + 10
    assert told.items == 700 or (isinstance(backend, Mimir) and exporter.stats.errors["uncounted"])


@pytest.mark.parametrize("backend", [Mimir], indirect=True)
async def test_mimir_gets_good_points_only_once_more(backend):
    batches = [readings(f"n{h}", series=range(99)) for h in range(8)]
    batches += [readings(f"n{h}", series=[0], name="query", text="x" * 3000) for h in range(8)]
    told = await backend.exporter().send(Batch.join(batches))
    assert blamed(told) == {f"n{h}": 1 for h in range(8)} and backend.count() == 792
    assert max(backend.offered[key, NOW // 10**6] for key in backend.series) == 2


@pytest.mark.parametrize("backend", [Mimir], indirect=True)
async def test_mimirs_limit_names_no_series_and_a_backlog_is_not_sent_out_of_order(backend):
    backend.max_series = 45
    ticks = [readings(f"n{h}", NOW + t * SECOND, range(10)) for t in range(3) for h in range(5)]
    told = await backend.exporter().send(Batch.join(ticks))
    assert blamed(told) == {"n4": 15} and backend.count() == 135


@pytest.mark.parametrize("window", [False, True])
async def test_prometheus_2_and_each_waiting_sender_hears_of_its_own(processes, exporters, window):
    config = shipped_storage_settings() if window else {}
    query = processes.prometheus(config, "--web.enable-remote-write-receiver")
    url = f"http://127.0.0.1:{query.port}/api/v1/write"
    await exporters(url).send(readings("twice", series=[3, 50], value=2))
    sender = Sender(exporters(url), Signal.METRICS)
    router = Router({Signal.METRICS: [Route([], [sender], [])]})
    router.stats = Stats(logging.getLogger("test"))
    batches = {f"n{h}": readings(f"n{h}") for h in range(10)}
    batches |= {"twice": readings("twice"), "old": readings("old", NOW - 7 * 3600 * SECOND)}
    deliveries = asyncio.gather(*(router.deliver(batch, 60) for batch in batches.values()))
    sender.start()
    told = {host: one.items for host, one in zip(batches, await deliveries, strict=True) if one}
    await sender.stop(0)
    assert told == {"twice": 2, "old": 100}
    counted = sender.exporter.stats.losses.worst(9)
    assert {one["sender"]: one["dropped"]["rejected"] for one in counted} == told
    assert query("sum(count_over_time(g[1d]))")[0][1] == 1100


async def test_what_victoria_metrics_drops_in_silence_is_counted(processes, exporters, tmp_path):
    port = free_port()
    flags = f"-storageDataPath={tmp_path / 'vm'}", "-retentionPeriod=3d", "-search.disableCache"
    processes.start(
        program("victoria-metrics"), f"-httpListenAddr=127.0.0.1:{port}", *flags, port=port
    )
    exporter = exporters(f"http://127.0.0.1:{port}/api/v1/write", sample_future_limit="0s")
    days = {"now": 0, "backlog": -2, "old": -4, "ahead": 3}
    batch = Batch.join([readings(host, NOW + n * 86400 * SECOND) for host, n in days.items()])
    assert blamed(await exporter.send(batch)) == {"old": 100, "ahead": 100}

    def agrees():
        fetch(f"http://127.0.0.1:{port}/internal/force_flush")
        rows = fetch(f"http://127.0.0.1:{port}/api/v1/export?match[]={urllib.parse.quote('g')}")
        return Counter(host for host in days for row in rows.splitlines() if f'"{host}"' in row)

    eventually(lambda: agrees() == {"now": 100, "backlog": 100})
