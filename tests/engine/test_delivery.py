"""The delivery contract, with exporters whose destination the test controls."""

import asyncio
import logging
import time

import pytest

from racktel.component import Processor, Rejected
from racktel.component.stats import Stats
from racktel.config.settings import Settings
from racktel.engine.delivery.backoff import Backoff
from racktel.engine.delivery.exporter import Exporter, PushSettings, RetrySettings
from racktel.engine.delivery.router import Route, Router
from racktel.engine.delivery.sender import Sender
from racktel.errors import BadData, TryAgain
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.net.otlp_status import http_error
from racktel.testing import build
from tests.otlp_data import log_texts, logs


class Destination(Exporter[PushSettings]):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.requests = []
        self.open = asyncio.Event()
        self.open.set()
        self.failures = []
        self.most_bytes, self.attempts = float("inf"), 0

    @property
    def texts(self):
        return [text for request in self.requests for text in request]

    async def send(self, batch):
        await self.open.wait()
        self.attempts += 1
        if len(batch.encode()) > self.most_bytes:
            raise http_error(413, b"", 0)
        if self.failures:
            raise self.failures.pop(0)
        if "poison" in log_texts(batch):
            raise BadData("no poison here")
        self.requests.append(log_texts(batch))
        return Rejected(1, "too old") if "old" in log_texts(batch) else None


@pytest.fixture
async def connect():
    senders = []

    def connect(*settings):
        quick = {"retry_on_failure": {"initial_interval": "10ms"}}
        new = [Sender(build(Destination, quick | one), Signal.LOGS) for one in settings]
        for sender in new:
            sender.start()
        senders.extend(new)
        router = Router({Signal.LOGS: [Route([], new, [])]})
        router.stats = Stats(logging.getLogger("test"))
        return router, *(sender.exporter for sender in new)

    connect.senders = senders
    yield connect
    for sender in senders:
        await sender.stop(0)


async def settle():
    await asyncio.sleep(0.02)


async def test_the_acknowledgement_waits_for_every_required_exporter(connect):
    router, quick, slow, optional = connect({}, {}, {"best_effort": True})
    slow.open.clear()
    optional.open.clear()
    delivery = asyncio.create_task(router.deliver(logs("a"), 30))
    await settle()
    assert quick.texts == ["a"] and not delivery.done()
    slow.open.set()
    assert await delivery is None
    assert (slow.texts, optional.texts) == (["a"], [])


async def test_what_arrives_during_a_send_is_merged_and_poison_goes_alone(connect):
    router, destination = connect({})
    destination.open.clear()
    first = asyncio.create_task(router.deliver(logs("first"), 30))
    await settle()
    rest = [asyncio.create_task(router.deliver(logs(t), 30)) for t in ("a", "b", "poison", "c")]
    await settle()
    destination.open.set()
    results = await asyncio.gather(first, *rest, return_exceptions=True)
    assert [isinstance(result, BadData) for result in results] == [False] * 3 + [True, False]
    assert destination.requests == [["first"], ["a", "b"], ["c"]]
    assert destination.stats.dropped == {("rejected", Signal.LOGS): 1}


async def test_one_senders_batch_that_is_too_large_arrives_in_parts_and_in_order(connect):
    router, destination = connect({})
    destination.most_bytes = 100_000
    texts = [f"{n:1000}" for n in range(700)]
    texts[300] = "x" * 200_000
    rejected = await router.deliver(logs(*texts), 30)
    assert rejected.items == 1 and destination.texts == texts[:300] + texts[301:]


async def test_halving_ends_when_even_a_small_request_is_too_large(connect):
    router, destination = connect({})
    destination.most_bytes = 0
    with pytest.raises(BadData, match="413"):
        await router.deliver(logs(*["x" * 1000] * 1000), 30)
    assert destination.attempts <= 20


async def test_a_run_of_rejections_does_not_cost_the_bad_senders_neighbours(connect):
    router, destination = connect({})
    poison = logs("poison", resource={"host.name": "bad"})
    for _ in range(5):
        with pytest.raises(BadData):
            await router.deliver(poison, 30)
    hosts = [f"n{n}" for n in range(50)]
    good = [logs(host, resource={"host.name": host}) for host in hosts]
    rejected = await router.deliver(Batch.join([poison, *good]), 30)
    assert rejected.items == 1 and destination.texts == hosts


async def test_a_full_exporter_refuses_before_any_other_gets_the_batch(connect):
    router, healthy, full = connect({}, {"sending_queue": {"queue_size": 1}})
    full.open.clear()
    router.offer(logs("polled"))
    for _ in range(3):
        with pytest.raises(TryAgain, match="full"):
            await router.deliver(logs("retried"), 30)
    await settle()
    assert healthy.texts == ["polled"]


async def test_a_refused_batch_is_taken_back_so_that_retries_do_not_pile_up(connect):
    router, destination = connect({})
    destination.open.clear()
    router.offer(logs("stuck"))
    await settle()
    with pytest.raises(TryAgain, match="in time"):
        await router.deliver(logs("late"), 0.01)
    await settle()
    destination.open.set()
    await router.deliver(logs("late"), 30)
    assert destination.texts == ["stuck", "late"]


async def test_failures_are_retried_and_a_hint_is_passed_to_senders(connect):
    router, destination = connect({})
    destination.failures = [OSError("down"), TryAgain("busy")]
    await router.deliver(logs("a"), 30)
    assert destination.texts == ["a"] and destination.stats.errors["send_failed"] == 2
    destination.failures = [TryAgain("busy", retry_after=100)]
    router.offer(logs("b"))
    await settle()
    with pytest.raises(TryAgain) as refusal:
        await router.deliver(logs("c"), 30)
    assert 90 < refusal.value.retry_after <= 150


async def test_polled_data_loses_its_oldest_and_counts_it(connect):
    router, destination = connect({"sending_queue": {"queue_size": 3}})
    for text in "abcde":
        router.offer(logs(text))
    await connect.senders[0].stop(time.monotonic() + 30)
    assert destination.texts == ["c", "d", "e"]
    assert destination.stats.dropped == {("queue_full", Signal.LOGS): 2}


async def test_a_large_batch_is_split_and_partial_success_reaches_the_sender(connect):
    router, destination = connect({"max_request_bytes": 1024})
    texts = [f"{n:0200}" for n in range(20)] + ["old"]
    assert await router.deliver(logs(*texts), 30) == Rejected(1, "too old")
    assert destination.texts == texts and len(destination.requests) >= 5


async def test_what_cannot_drain_at_shutdown_is_counted(connect):
    router, destination = connect({})
    destination.open.clear()
    router.offer(logs("a", "b"))
    await connect.senders[0].stop(time.monotonic() + 0.05)
    assert destination.stats.dropped == {("shutdown", Signal.LOGS): 2}


async def test_a_batch_processor_sets_the_size_of_requests(connect):
    class Sizes(Processor[Settings]):
        max_batch_items = 2

    router, destination = connect({})
    Route([build(Sizes)], connect.senders, [])
    for texts in "a", "b", "c", "defgh":
        router.offer(logs(*texts))
    await connect.senders[0].stop(time.monotonic() + 30)
    assert destination.texts == list("abcdefgh") and destination.requests[0] == ["a", "b"]
    assert max(map(len, destination.requests)) == 2


async def test_jitter_holds_polled_data_but_never_a_waiting_sender(connect, monkeypatch):
    monkeypatch.setattr("random.uniform", lambda low, high: high)
    router, destination = connect({"send_jitter": "1h"})
    router.offer(logs("polled"))
    await settle()
    assert destination.texts == []
    await router.deliver(logs("pushed"), 30)
    router.offer(logs("last"))
    await settle()
    assert destination.texts == ["polled", "pushed"]
    await connect.senders[0].stop(time.monotonic() + 30)
    assert destination.texts[-1] == "last"


def test_retries_are_spread_out_even_when_all_got_the_same_hint():
    waits = [Backoff(RetrySettings()).next_wait(hint=10) for _ in range(1000)]
    assert 10 <= min(waits) < 11 and 14 < max(waits) <= 15


async def test_senders_that_were_answered_together_share_the_next_request(connect, monkeypatch):
    monkeypatch.setattr("racktel.engine.delivery.dispatch._COMPANY_SECONDS", 600)
    monkeypatch.setattr("racktel.engine.delivery.dispatch._MOST_COMPANY_SECONDS", 600)
    router, destination = connect({})
    for text in "alone", "again":  # one sender waits for nobody
        await router.deliver(logs(text), 30)
    await asyncio.gather(*(router.deliver(logs(text), 30) for text in "ab"))
    early = asyncio.create_task(router.deliver(logs("c"), 30))
    await settle()
    await asyncio.gather(early, router.deliver(logs("d"), 30))
    assert destination.requests == [["alone"], ["again"], ["a", "b"], ["c", "d"]]


async def test_a_sender_whose_company_stays_away_goes_alone(connect):
    router, destination = connect({})
    await asyncio.gather(*(router.deliver(logs(text), 30) for text in "ab"))
    await router.deliver(logs("c"), 30)
    assert destination.requests == [["a", "b"], ["c"]]
