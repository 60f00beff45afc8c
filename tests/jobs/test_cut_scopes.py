"""However a host's reading is cut on its way, the job store adds up all of it, once."""

import asyncio
import random

import pytest

from racktel.exporters.job_store import JobStoreExporter
from racktel.jobs.ingest import cut_scopes
from racktel.jobs.ingest.live import Extractor
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.model.split import split
from racktel.system.turns import finish
from racktel.testing import build, running
from tests.job_data import START, batch
from tests.support import free_port

JOB = {"host.name": "n1", "job.id": "7"}


def reading(cpus, at=START, about=JOB):
    """What belongs together stands far apart. The host is 60% busy and has moved 300 bytes."""
    values = {
        ("net_bytes_recv", ("interface", "trunk")): 300,
        ("net_bytes_recv", ("interface", "eth0")): 100,
        ("node_hwmon_temp_celsius", ("sensor", "a")): 80,
    }
    for mode, share in ("user", 40), ("idle", 40), ("system", 15), ("steal", 0), ("nice", 5):
        names = ["cpu-total", *(f"cpu{n}" for n in range(cpus))]
        values |= {(f"cpu_usage_{mode}", ("cpu", name)): share for name in names}
    values |= {
        ("net_bytes_recv", ("interface", "eth1")): 200,
        ("system.network.stacked", ("interface", "trunk")): 1,
        ("node_hwmon_temp_crit_celsius", ("sensor", "a")): 95,
    }
    return batch(about, at, values)


def right(cpus, *times):
    figures = {"busy_share": 0.6, "ethernet": 300, "heat": -15, "node_cpus": cpus}
    return sorted((q, at, value) for q, value in figures.items() for at in times or [START])


def samples(batches):
    return sorted(
        (channel.quantity, at, round(value, 9))
        for one in Extractor().extract(Batch.join(batches)).samples
        for channel, at, value in zip(one.channels, one.times, one.values, strict=True)
        if channel.quantity != "temperature"
    )


@pytest.fixture
def store(tmp_path):
    exporter = build(JobStoreExporter, {"url": str(tmp_path / "jobs.db")})
    yield exporter
    exporter.store.close()


def selected(store, slices):
    return [store.select(one) for one in finish(store.rejoining(slices))]


@pytest.mark.parametrize("seed", range(10))
def test_readings_that_are_cut_anywhere_and_mixed_give_the_whole_figures(store, seed):
    rng = random.Random(seed)
    first, second = (split(reading(8, at), 2**20, rng.randint(1, 30)) for at in (START, START + 1))
    other = split(reading(4, about={"host.name": "n2", "job.id": "8"}), 2**20, 9)
    slices = [*first, *(first if seed % 2 else ()), *second]  # delivery is at least once
    for place, one in zip(
        sorted(rng.choices(range(len(slices)), k=len(other))), other, strict=True
    ):
        slices.insert(place + other.index(one), one)
    assert samples(selected(store, slices)) == sorted(right(8, START, START + 1) + right(4))
    assert not store.stats.errors


def test_a_scope_past_the_limit_is_counted_and_gives_no_partial_figure(store, monkeypatch):
    monkeypatch.setattr(cut_scopes, "MOST_SERIES", 20)
    slices = [*split(reading(4, about=JOB | {"job.id": "8"}), 2**20, 9)]
    assert samples(selected(store, slices + split(reading(30), 2**20, 9))) == right(4)
    assert [one["sender"] for one in store.stats.recent_losses()] == ["n1/7"]


def test_a_reading_that_spans_requests_is_reported_with_its_remedy(store):
    for one in reading(8), reading(8), reading(9):  # repeats are no cuts
        store.select(one)
    assert not store.stats.errors
    for one in split(reading(8, START + 1), 2**20, 30):
        store.select(one)
    assert "n1/7" in store.stats.last_error and "send_batch_max_size" in store.stats.last_error


@pytest.mark.parametrize("way", ["pushed", "best effort", "scraped", "relayed"])
async def test_a_host_of_2000_cpus_keeps_its_figures_through_the_tiers(tmp_path, monkeypatch, way):
    got, port = asyncio.Queue(), free_port()
    monkeypatch.setattr(JobStoreExporter, "send", lambda _, one: got.put(one))
    rewriting = "{metrics: {exclude: {match_type: strict, metric_names: [cpu_usage_steal]}}}"
    cluster = f"""
receivers: {{otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{port}"}}}}}}}}
processors: {{filter: {rewriting}, batch: {{send_batch_size: 50, send_batch_max_size: 50}}}}
exporters: {{job_store: {{url: {tmp_path}/jobs.db, best_effort: {way == "best effort"}}}}}
service:
  pipelines: {{metrics: {{receivers: [otlp], processors: [filter, batch], exporters: [job_store]}}}}
"""
    node = f"""
receivers: {{otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{free_port()}"}}}}}}}}
processors: {{filter: {rewriting}}}
exporters: {{otlp_http: {{endpoint: "http://127.0.0.1:{port}"}}}}
service:
  pipelines: {{metrics: {{receivers: [otlp], processors: [filter], exporters: [otlp_http]}}}}
"""
    sent = Batch.decode(Signal.METRICS, reading(2000).encode())
    async with running(cluster) as upper, running(node) as lower:
        tier = lower if way in ("scraped", "relayed") else upper
        outlet = tier.section("receivers")[0].context.outlet
        await (outlet.offer_foreign(sent, "n1") if way == "scraped" else outlet.deliver(sent, 60))
        assert samples([await got.get()]) == right(2000)


@pytest.mark.parametrize("best_effort", [False, True])
async def test_pieces_that_a_relay_has_thinned_are_joined_too(tmp_path, monkeypatch, best_effort):
    """Together they are then so small that this tier does not cut the request."""
    got = asyncio.Queue()
    monkeypatch.setattr(JobStoreExporter, "send", lambda _, one: got.put(one))
    cluster = f"""
receivers: {{otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{free_port()}"}}}}}}}}
exporters: {{job_store: {{url: {tmp_path}/jobs.db, best_effort: {best_effort}}}}}
service: {{pipelines: {{metrics: {{receivers: [otlp], exporters: [job_store]}}}}}}
"""
    sent = Batch.decode(Signal.METRICS, Batch.join(split(reading(8), 2**20, 9)).encode())
    async with running(cluster) as tier:
        await tier.section("receivers")[0].context.outlet.deliver(sent, 60)
        assert samples([await got.get()]) == right(8)
        assert not tier.section("exporters")[0].stats.errors
