"""Whatever steps aside, each sender's messages arrive once and in order. All data is simulated."""

import asyncio
import contextlib
import random
from collections import defaultdict
from functools import partial

import pytest

from racktel.brokers import intake, unsettled
from racktel.brokers.intake import BrokerReceiver
from racktel.brokers.reading import senders_of_otlp
from racktel.brokers.settings import ConsumerSettings
from racktel.component.headroom import MIB, Misfit, OverShare
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.testing import Recorder
from tests.brokers.servers import started, texts, until
from tests.neighbours import requests as otlp
from tests.otlp_data import logs


class Fickle(Recorder):
    def __init__(self, rng):
        super().__init__()
        self._rng = rng

    async def deliver(self, batch, timeout):
        await asyncio.sleep(self._rng.choice([0, 0, 0.003]))
        if self._rng.random() < 0.2:
            raise Misfit("memory is short")
        self.offer(batch)


class Fed(BrokerReceiver[ConsumerSettings]):
    @contextlib.asynccontextmanager
    async def session(self, inbox):
        self.inbox = inbox
        yield


@pytest.mark.parametrize("seed", range(6))
async def test_in_any_mix(seed, monkeypatch):
    monkeypatch.setattr(unsettled, "_RETRY_SECONDS", 0.002)
    monkeypatch.setattr(unsettled, "_SHARED_WORK", 60)
    monkeypatch.setattr(unsettled, "_MOST_KEPT_DECODED", 200 if seed % 2 else 2**20)
    monkeypatch.setattr(intake, "_ROUND_SECONDS", 0.001)
    rng, sent, settled = random.Random(seed), defaultdict(list), []

    async def settle(was_taken):
        settled.append(was_taken)

    async def decode(batch, cost, claim):
        claim.charge(cost)
        await asyncio.sleep(rng.choice([0, 0, 0.003]))
        if rng.random() < 0.1:
            raise Misfit("memory is short")
        return batch

    async with started(Fed, {"prefetch": rng.choice([1, 8, 32])}) as receiver:
        receiver.context.outlet = Fickle(rng)
        for number in range(100):
            batches = []
            for host in rng.sample("abcdef", rng.randint(1, 2)):
                own = [f"{host} {number}"] * rng.choice([1, 1, 1, 30])
                sent[host] += own
                batches.append(logs(*own, resource={"host.name": host}))
            batch = Batch.join(batches)
            decoder = partial(decode, batch, rng.choice([0, 0, 5 * MIB]))
            glance = partial(senders_of_otlp, Signal.LOGS, batch.encode(), MIB)
            receiver.inbox.put(unsettled.Message("", 1, decoder, settle, glance))
            await asyncio.sleep(rng.choice([0, 0, 0.002]))
        await until(lambda: len(settled) == 100, receiver)
    got = {host: [text for text in texts(receiver) if text[0] == host] for host in sent}
    assert got == sent and all(settled)


async def _deliveries(bodies):
    """The hosts in each, for messages that arrive at once."""
    settled = []

    async def decode(body, _claim):
        return Batch.decode(Signal.METRICS, body)

    async def settle(number, _was_taken):
        settled.append(number)

    async with started(Fed, {}) as receiver:
        for number, body in enumerate(bodies):
            work = partial(decode, body), partial(settle, number)
            glance = partial(senders_of_otlp, Signal.METRICS, body, MIB)
            receiver.inbox.put(unsettled.Message("", len(body), *work, glance))
        await until(lambda: len(settled) == len(bodies), receiver)
    assert settled == sorted(settled)  # as MQTT asks
    batches = receiver.context.outlet.batches
    return sorted("".join(resource.author[0] for resource, _ in one.parts) for one in batches)


async def test_small_messages_are_joined_but_not_with_one_that_may_be_costly(monkeypatch):
    monkeypatch.setattr(intake, "_ROUND_SECONDS", 60)
    a, b, c = (otlp.many_series(host, 3) for host in "abc")
    _, costly = otlp.COSTLY["exponential"]("x", 1)
    assert await _deliveries([a, b, costly, a, c]) == ["aabc", "x"]


class Crowded(Recorder):
    """One sender is over its share, and a new job has to try twice."""

    newcomer_tries = 0

    async def deliver(self, batch, timeout):
        if any(resource.author[0] == "greedy" for resource, _ in batch.parts):
            raise OverShare("its series have taken too much")
        self.newcomer_tries += 1
        if self.newcomer_tries < 3:
            raise Misfit("memory is short")
        self.offer(batch)


async def test_a_new_jobs_part_waits_while_its_neighbours_is_dropped():
    batch = Batch.join([logs(host, resource={"host.name": host}) for host in ("greedy", "new")])
    settled = []

    async def decode(_claim):
        return batch

    async def settle(was_taken):
        settled.append(was_taken)

    async with started(Fed, {}) as receiver:
        receiver.context.outlet = Crowded()
        receiver.inbox.put(unsettled.Message("", 1, decode, settle, list))
        await until(lambda: settled, receiver)
    assert texts(receiver) == ["new"]
    assert [one["sender"] for one in receiver.stats.losses.worst(9)] == ["greedy"]
