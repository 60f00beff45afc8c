"""Whatever steps aside, each sender's messages arrive once and in order. All data is simulated."""

import asyncio
import contextlib
import random
from collections import defaultdict

import pytest

from racktel.brokers import aside
from racktel.brokers.intake import BrokerReceiver
from racktel.brokers.settings import ConsumerSettings
from racktel.component.headroom import Misfit
from racktel.model.batch import Batch
from racktel.testing import Recorder
from tests.brokers.servers import started, texts, until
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
    monkeypatch.setattr(aside, "_RETRY_SECONDS", 0.002)
    monkeypatch.setattr(aside, "_LONG_WORK", 40)
    monkeypatch.setattr(aside, "_MOST_KEPT_DECODED", 200 if seed % 2 else 2**20)
    rng, sent, settled = random.Random(seed), defaultdict(list), []

    async def settle(was_taken):
        settled.append(was_taken)

    async with started(Fed, {"prefetch": rng.choice([1, 8, 32])}) as receiver:
        receiver.context.outlet = Fickle(rng)
        for number in range(100):
            batches = []
            for host in rng.sample("abcdef", rng.randint(1, 2)):
                own = [f"{host} {number}"] * rng.choice([1, 1, 1, 30])
                sent[host] += own
                batches.append(logs(*own, resource={"host.name": host}))
            batch = Batch.join(batches)
            receiver.inbox.put(aside.Message("", 1, lambda _, b=batch: asyncio.sleep(0, b), settle))
            await asyncio.sleep(rng.choice([0, 0, 0.002]))
        await until(lambda: len(settled) == 100, receiver)
    got = {host: [text for text in texts(receiver) if text[0] == host] for host in sent}
    assert got == sent and all(settled)
