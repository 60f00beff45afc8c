"""Whatever happens to the job store, monitoring goes on and the store catches up."""

import asyncio
import contextlib
import random
import shutil
import socket
import sqlite3
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from racktel.errors import BadData
from racktel.exporters.job_store import JobStoreExporter
from racktel.jobs.catalog import FEEDS
from racktel.jobs.identity import SHARED
from racktel.jobs.ingest.live import Extractor
from racktel.jobs.signals.power import HEAT_THRESHOLDS
from racktel.jobs.store import JobStore
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.testing import build, running
from tests.engine.test_disk_queue import until
from tests.job_data import START, batch, job_batches, postgres
from tests.support import eventually, fetch, free_port


@pytest.fixture(scope="module")
def new_database():
    with postgres() as make:
        yield make


@pytest.mark.parametrize("about", [{"job.id": "7"}, {SHARED: True}, {}])
def test_what_is_queued_gives_the_store_the_same_as_the_whole(about):
    names = [*FEEDS, "job.info", "job.start_time", "job.end_time", "system.network.stacked"]
    names += [*HEAT_THRESHOLDS, *(name for own in HEAT_THRESHOLDS.values() for name in own)]
    labels = [("interface", "bond0"), ("interface", "eth0"), ("direction", "read"), ("gpu", "0")]
    for seed in range(20):
        rng = random.Random(seed)
        chosen = rng.sample(names, len(names) // 2) + [f"other.{n}" for n in range(30)]
        values = {(name, *rng.sample(labels, 1)): START + rng.random() for name in chosen * 2}
        whole = batch({"host.name": "n1", **about}, START, values)
        relevant, hosts = Extractor().relevant(whole)
        queued = Batch.decode(Signal.METRICS, relevant.encode())
        expected, found = Extractor().extract(whole), Extractor().extract(queued)
        assert (found.samples, found.unusable) == (expected.samples, expected.unusable)
        assert hosts.keys() == expected.hosts.keys() and b"other." not in relevant.encode()
        assert about or not relevant.items


def test_hosts_that_share_a_layout_keep_their_own_points():
    def report(host, at, cpu, memory):
        values = {"job.start_time": at - 5, "job.cpu.time": cpu, "job.memory.usage": memory}
        return batch({"host.name": host, "job.id": "7"}, at, values)

    reports = [report("n1", START, 1, 2), report("n2", START + 1, float("nan"), 4)]
    found = Extractor().extract(Batch.join([*reports, report("n3", START + 2, 5, 6)]))
    points = {
        (one.host, channel.quantity): (at - START, value)
        for one in found.samples
        for channel, at, value in zip(one.channels, one.times, one.values, strict=True)
    }
    assert found.unusable == 1
    assert points == {
        ("n1", "start"): (-5, 1),
        ("n1", "job_cpu"): (0, 1),
        ("n1", "job_memory"): (0, 2),
        ("n2", "start"): (-4, 1),
        ("n2", "job_memory"): (1, 4),
        ("n3", "start"): (-3, 1),
        ("n3", "job_cpu"): (2, 5),
        ("n3", "job_memory"): (2, 6),
    }


def config(folder, url, port, queue=""):
    return f"""
receivers: {{otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{port}"}}}}}}}}
exporters:
  file: {{path: {folder}/metrics}}
  job_store:
    url: "{url}"
    retry_on_failure: {{initial_interval: 10ms, max_interval: 50ms}}
    sending_queue: {{storage: file_storage, {queue}}}
extensions: {{file_storage: {{directory: {folder}/queue}}}}
service:
  extensions: [file_storage]
  pipelines: {{metrics: {{receivers: [otlp], exporters: [file, job_store]}}}}
"""


@contextlib.asynccontextmanager
async def tier(folder, url, queue=""):
    async with running(config(folder, url, free_port(), queue)) as service:
        outlet = service.section("receivers")[0].context.outlet
        yield (lambda one: outlet.deliver(one, 60)), service.senders["job_store", Signal.METRICS]


def job(id, **more):
    return Batch.join(job_batches(id, hosts=("n1",), steps=3, **more))


async def has_jobs(url, *ids):
    def check():
        with JobStore(str(url)) as store:
            return sorted(one.id for one in store.each()) == list(ids)

    await asyncio.to_thread(eventually, check)


async def test_while_the_store_is_locked_metrics_go_on_and_jobs_catch_up(tmp_path):
    path = tmp_path / "jobs.db"
    async with tier(tmp_path, path, "queue_size: 2") as (deliver, sender):
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as importer:
            importer.execute("BEGIN IMMEDIATE")
            for number in range(20):
                assert await deliver(batch({"host.name": "idle"}, START, {"g": number})) is None
            assert not sender.queue
            answers = [await deliver(job(id)) for id in "123"]
            assert answers[:2] == [None, None] and "`job_store` is full" in answers[2].message
            sender.check_room([job("4")])  # so the tier is still ready
        await has_jobs(path, "1", "2")
        assert len((tmp_path / "metrics").read_text().splitlines()) == 23
        (loser,) = sender.exporter.stats.losses.worst(9)
        assert (loser["sender"], loser["dropped"]) == ("n1/3", {"queue_full": answers[2].items})
    with JobStore(str(path)) as store:
        assert [host.name for host in store.overview().hosts] == ["idle", "n1"]


async def test_no_name_is_too_long_and_a_refused_value_costs_only_its_job(tmp_path, new_database):
    url, rng = new_database(), random.Random(0)
    long = ["".join(chr(rng.randrange(0x20000, 0x2A000)) for _ in range(600)) for _ in range(3)]
    async with tier(tmp_path, url) as (deliver, sender):
        await deliver(
            Batch.join(job_batches(long[0], long[1:2], resource={"cluster.name": long[2]}))
        )
        await has_jobs(url, long[0][:200])
        with sender.exporter.store.database.writing() as connection:
            connection.exec_driver_sql("ALTER TABLE inbox ADD CHECK (raw_id <> '2')")
        await deliver(Batch.join([job(id) for id in "123"]))
        await has_jobs(url, "1", "3", long[0][:200])
        await until(lambda: not sender.queue)
        assert sender.status()["dead_letters"] == 1
        assert [one["sender"] for one in sender.exporter.stats.losses.worst(9)] == ["n1/2"]


async def test_a_fault_of_ours_with_one_batch_is_not_retried_for_ever(tmp_path, monkeypatch):
    exporter = build(JobStoreExporter, {"url": str(tmp_path / "jobs.db")})
    monkeypatch.setattr(exporter.store, "add_samples", lambda _: int(float("inf")))
    with pytest.raises(BadData, match="OverflowError"):
        await exporter.send(job("1"))
    await exporter.stop()


async def test_a_database_file_that_vanishes_is_not_written_on(tmp_path):
    path = tmp_path / "state/jobs.db"
    async with tier(tmp_path, path) as (deliver, sender):
        await deliver(job("1"))
        await has_jobs(path, "1")
        shutil.rmtree(path.parent)
        await deliver(job("2"))
        await until(lambda: sender.exporter.stats.errors["store_lost"] and not sender.queue)
    await has_jobs(path, "2")


def test_a_database_that_hangs_does_not_hang_a_stop(processes, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as visitors:
        url = f"postgresql://u@127.0.0.1:{silent.getsockname()[1]}/x?connect_timeout=3600"
        port, pages = free_port(), free_port()
        portal = f"""
extensions: {{portal: {{endpoint: "127.0.0.1:{pages}", url: "{url}"}}}}
service: {{extensions: [file_storage, portal]}}
"""
        process = processes.racktel(config(tmp_path, url, port), portal)
        body, headers = job("1").encode(), {"Content-Type": "application/x-protobuf"}
        fetch(urllib.request.Request(f"http://127.0.0.1:{port}/v1/metrics", body, headers))
        visitors.submit(fetch, f"http://127.0.0.1:{pages}/")
        silent.settimeout(60)
        with contextlib.ExitStack() as held:
            for _ in "writer", "summaries", "portal":
                held.enter_context(silent.accept()[0])
            process.terminate()
            assert process.wait(60) == 0
    assert list(tmp_path.glob("queue/job_store/metrics/acknowledged/*.seg"))
