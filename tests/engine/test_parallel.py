"""Several requests at once, and the other keys of `sending_queue`."""

import asyncio
import contextlib
import logging
import random
from collections import defaultdict

import pytest

from racktel.component.stats import Stats
from racktel.engine.delivery import planning
from racktel.engine.delivery.exporter import Exporter, PushSettings
from racktel.engine.delivery.lines import SendingLine
from racktel.engine.delivery.queue import Entry
from racktel.engine.delivery.router import Route, Router
from racktel.engine.delivery.sender import Sender
from racktel.errors import BadData, TryAgain
from racktel.exporters.file import FileExporter
from racktel.exporters.remote_write import RemoteWriteExporter
from racktel.extensions.file_storage import FileStorage
from racktel.model.batch import Batch
from racktel.model.points import points
from racktel.model.signal import Signal
from racktel.testing import build
from tests.engine.test_delivery import Destination, settle
from tests.engine.test_disk_queue import until
from tests.otlp_data import gauge, log_texts, logs, metrics, point
from tests.support import racktel


class Distant(Exporter[PushSettings]):
    """Takes a request at a random moment of its flight, so careless parallelism reorders."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.got, self.sizes, self.flying, self.most_flying = defaultdict(list), [], set(), 0
        self.rng, self.failure_rate, self.failure = random.Random(1), 0, OSError("down")

    async def send(self, batch):
        self.flying.add(batch)
        self.most_flying = max(self.most_flying, len(self.flying))
        try:
            await asyncio.sleep(self.rng.uniform(0.025, 0.05))
        finally:
            self.flying.remove(batch)
        if self.rng.random() < self.failure_rate:
            raise self.failure
        self.sizes.append(batch.items)
        if batch.signal is Signal.LOGS:
            for text in log_texts(batch):
                self.got[text.split()[0]].append(int(text.split()[1]))
            return
        if any(one.resource["host.name"] == "bad" for one in points(batch)):
            raise BadData("not from that host")
        for one in points(batch):
            self.got[one.resource["host.name"], one.attributes["n"]].append(one.value)


@contextlib.asynccontextmanager
async def sending(kind=Distant, signal=Signal.METRICS, folder=None, retry=(), timeout=30, **queue):
    queue |= {"storage": "disk"} if folder else {}
    retry = {"initial_interval": "5ms", "max_interval": "10ms", **dict(retry)}
    exporter = build(
        kind, {"sending_queue": queue, "retry_on_failure": retry, "timeout": f"{timeout}s"}
    )
    storage = build(FileStorage, {"directory": str(folder)}, "disk")
    storage.context.section, exporter.context.components = "extensions", [storage]
    sender = exporter.sender = Sender(exporter, signal)
    router = Router({signal: [Route([], [sender], [])]})
    router.stats = Stats(logging.getLogger("test"))
    sender.start()
    try:
        yield router, exporter
    finally:
        await sender.stop(0)
        await storage.stop()


def answer(line, batch, failure, seconds=0):
    line.note_answer([Entry(batch, None)], batch.parts, failure, seconds)


def tick(host, value, series=range(20), scope="app"):
    readings = gauge("g", *(point(value, value + 1, n=n) for n in series))
    return metrics(readings, resource={"host.name": host}, scope={"name": scope})


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("hosts", [1, 3, 12])
async def test_a_backlog_goes_in_parallel_and_each_series_stays_in_order(hosts, on_disk, tmp_path):
    keys = {"num_consumers": 5, "batch": {"max_size": 40}, "folder": on_disk and tmp_path}
    async with sending(**keys) as (router, far):
        ticks = range(60 // hosts)
        batches = [tick(f"n{host}", value) for value in ticks for host in range(hosts)]
        assert not any(await asyncio.gather(*(router.deliver(one, 60) for one in batches)))
        await until(lambda: not far.sender.queue)
    assert far.got == {(f"n{h}", n): [*ticks] for h in range(hosts) for n in range(20)}
    assert far.most_flying == 5 and max(far.sizes) <= 40


@pytest.mark.parametrize("seed", range(3))
async def test_failures_and_changing_series_neither_lose_nor_reorder(seed):
    rng, sent = random.Random(seed), defaultdict(list)
    async with sending(num_consumers=6, batch={"max_size": 60}) as (router, far):
        far.rng, far.failure_rate = rng, 0.15
        for value in range(40):
            series = sorted(rng.sample(range(20), rng.choice([5, 20, 20])))
            hosts = [f"n{host}" for host in rng.sample(range(3), rng.choice([1, 2]))]
            router.offer(Batch.join([tick(host, value, series) for host in hosts]))
            for key in ((host, n) for host in hosts for n in series):
                sent[key].append(value)
        await until(lambda: not far.sender.queue)
    assert far.got == sent and far.most_flying > 1 and not far.stats.dropped


async def test_a_fault_in_planning_is_reported_and_stops_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(planning.Planner, "plan", lambda *_: 1 / 0)
    async with sending(folder=tmp_path, num_consumers=4, batch={"max_size": 20}) as (router, to):
        for value in range(6):
            await router.deliver(tick("n1", value), 60)
        await until(lambda: to.got["n1", 0] == [*range(6)])
        assert to.stats.errors["internal"]


class Narrow(Distant):
    """Behind a link on which more than 200 kB do not arrive within `timeout`."""

    is_down = True

    async def send(self, batch):
        if self.is_down:
            raise OSError("down")
        if batch.size > 200_000:
            raise TimeoutError
        await super().send(batch)


async def test_a_backlog_that_times_out_as_one_request_drains_in_smaller_ones(tmp_path):
    async with sending(Narrow, folder=tmp_path, num_consumers=4) as (router, to):
        for value in range(30):
            await router.deliver(tick("n1", value, range(500), "racktel.host"), 60)
        to.is_down = False
        await until(lambda: to.got["n1", 499] == [*range(30)])
        assert len(to.sizes) < 30  # it still merges


async def test_requests_grow_again_at_a_destination_that_is_always_slow(tmp_path):
    async with sending(folder=tmp_path) as (_, to):
        line, timeout = SendingLine(to.settings), to.settings.timeout
        sent = tick("n1", 0)
        answer(line, sent, TimeoutError(), timeout)
        least = line.timely_bytes
        answer(line, sent, None, 0.9 * timeout)
        assert line.timely_bytes == least < to.settings.max_request_bytes
        for _ in range(50):
            answer(line, sent, None, timeout / 3)
        assert line.timely_bytes >= to.settings.max_request_bytes


async def test_a_hosts_own_scopes_are_not_cut_and_its_logs_stay_in_order():
    async with sending(num_consumers=5, batch={"max_size": 20}) as (router, far):
        for value in range(6):
            router.offer(tick("n1", value, scope="racktel.host"))
        await until(lambda: not far.sender.queue)
    assert far.most_flying == 1 and far.sizes == [20] * 6
    async with sending(signal=Signal.LOGS, num_consumers=5, batch={"max_size": 2}) as (router, far):
        for number in range(40):
            router.offer(logs(f"n{number % 4} {number}", resource={"host.name": f"n{number % 4}"}))
        await until(lambda: not far.sender.queue)
    assert far.got == {f"n{h}": list(range(h, 40, 4)) for h in range(4)} and far.most_flying == 4


async def test_a_sender_that_is_rejected_within_a_tiers_batch_costs_only_itself():
    async with sending() as (router, far):
        hosts = ["n1", "n2", "bad", "n3", "n4"]
        told = await router.deliver(Batch.join([tick(host, 1) for host in hosts]), 60)
    assert told.items == 20 and {host for host, _ in far.got} == set(hosts) - {"bad"}
    assert [(one["sender"], one["dropped"]) for one in far.stats.losses.worst(9)] == [
        ("bad", {"rejected": 20})
    ]


async def test_block_on_overflow_waits_for_room_until_the_deadline():
    keys = {"queue_size": 1, "block_on_overflow": True}
    async with sending(Destination, Signal.LOGS, **keys) as (router, destination):
        destination.open.clear()
        router.offer(logs("first"))
        with pytest.raises(TryAgain, match="is full"):
            await router.deliver(logs("hasty"), 0.05)
        patient = asyncio.create_task(router.deliver(logs("patient"), 60))
        await settle()
        destination.open.set()
        assert await patient is None and destination.texts == ["first", "patient"]


async def test_batch_holds_data_until_its_size_or_its_time():
    sizes = {"min_size": 3, "flush_timeout": "1h"}
    async with sending(Destination, Signal.LOGS, batch=sizes) as (router, destination):
        for text in "abc":
            assert not destination.requests
            router.offer(logs(text))
            await settle()
        await until(lambda: destination.requests == [["a", "b", "c"]])
    async with sending(Destination, Signal.LOGS, batch={"min_size": 3}) as (router, destination):
        await router.deliver(logs("alone"), 60)


def test_remote_write_queue_is_the_sending_queue_and_a_file_has_one_writer():
    keys = {"endpoint": "http://127.0.0.1:1", "remote_write_queue": {"num_consumers": 7}}
    keys["remote_write_queue"]["queue_size"] = 9
    exporter = build(RemoteWriteExporter, keys)
    assert (exporter.consumers, exporter.settings.sending_queue.queue_size) == (7, 9)
    assert build(FileExporter, {"path": "x", "sending_queue": {"num_consumers": 7}}).consumers == 1


def test_each_key_that_is_not_honoured_is_named(tmp_path):
    (tmp_path / "c.yaml").write_text("""
receivers: {otlp: {protocols: {http: }}}
exporters:
  otlp_http:
    endpoint: http://127.0.0.1:1
    max_conns_per_host: 3
    sending_queue: {wait_for_result: false, num_consumers: 4, block_on_overflow: true}
  file: {path: x, sending_queue: {num_consumers: 4, enabled: false}}
extensions: {file_storage: {fsync: false, compaction: {on_start: true}}}
service:
  extensions: [file_storage]
  pipelines: {logs: {receivers: [otlp], exporters: [otlp_http, file]}}
""")
    done = racktel("validate", tmp_path / "c.yaml")
    lines = [line for line in done.stderr.splitlines() if " is not honoured" in line]
    assert done.returncode == 0
    assert sorted(line.partition(" is not honoured")[0].split()[-1] for line in lines) == [
        "exporters.file.sending_queue.enabled",
        "exporters.file.sending_queue.num_consumers",
        "exporters.otlp_http.max_conns_per_host",
        "exporters.otlp_http.sending_queue.wait_for_result",
        "extensions.file_storage.compaction",
        "extensions.file_storage.fsync",
    ]


async def test_a_batch_with_too_many_scopes_to_plan_goes_alone_and_in_its_turn(monkeypatch):
    monkeypatch.setattr(planning, "MOST_PLANNED_PARTS", 3)
    hosts = [f"n{n}" for n in range(5)]
    async with sending(batch={"max_size": 40}) as (router, exporter):
        batches = []
        for value in range(6):
            ticks = [tick(host, value) for host in hosts]
            batches += [Batch.join(ticks)] if value % 2 else ticks
        await asyncio.gather(*(router.deliver(batch, 60) for batch in batches))
    assert exporter.got == {(host, n): list(range(6)) for host in hosts for n in range(20)}
