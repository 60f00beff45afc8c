"""A costly sender's backlog does not hold up its neighbours. All data is simulated."""

import asyncio
import random
from collections import defaultdict

import pytest

from racktel.engine.delivery import lane, overtaking
from racktel.errors import TryAgain
from racktel.model.batch import Batch
from racktel.model.points import points
from tests.engine.test_disk_queue import until
from tests.engine.test_parallel import Distant, sending, tick

MANY = range(120)


@pytest.fixture(autouse=True)
def in_small(monkeypatch):
    """A window holds about two costly batches, and the others are read back from the disk."""
    monkeypatch.setattr(overtaking, "_COSTLY_WORK", 100)
    monkeypatch.setattr(overtaking, "_PERIOD_SECONDS", 0)
    monkeypatch.setattr(lane, "WINDOW_BYTES", 8000)
    monkeypatch.setattr(lane, "_MOVING_WINDOW_BYTES", 8000)


class Short(Distant):
    """A tier that is short of memory: it asks for requests with the bad host's data again."""

    refuses = True

    async def send(self, batch):
        if self.refuses and any(one.resource["host.name"] == "greedy" for one in points(batch)):
            raise TryAgain("memory is short")
        await super().send(batch)


async def flood_and_neighbour(router, to, is_relayed=False):
    for value in range(2):
        await router.deliver(tick("good", value, [0]), 60)
    await until(lambda: not to.sender.queue)
    for value in range(2, 12):
        both = [tick("greedy", value, MANY), tick("good", value, [0])]
        for one in [Batch.join(both)] if is_relayed else both:
            await router.deliver(one, 60)
    await until(lambda: to.got["good", 0] == [*range(12)])
    await until(lambda: to.sender.queue.items == 10 * len(MANY))


@pytest.mark.parametrize("consumers", [1, 4])
@pytest.mark.parametrize("is_relayed", [False, True])
async def test_a_neighbour_passes_a_backlog_that_cannot_move(tmp_path, consumers, is_relayed):
    queue = {"num_consumers": consumers, "batch": {"max_size": 130}}
    async with sending(Short, folder=tmp_path, **queue) as (router, to):
        await flood_and_neighbour(router, to, is_relayed)
        to.refuses = False
        await until(lambda: not to.sender.queue and not to.sender.queue.bytes)
        assert (to.got["greedy", 119], to.got["good", 0]) == ([*range(2, 12)], [*range(12)])


async def test_what_was_passed_is_still_there_after_a_restart(tmp_path):
    async with sending(Short, folder=tmp_path) as (router, to):
        await flood_and_neighbour(router, to)
    async with sending(folder=tmp_path) as (_, to):
        await until(lambda: not to.sender.queue)
        assert to.got["greedy", 119] == [*range(2, 12)]


@pytest.mark.parametrize("seed", range(8))
async def test_in_any_mix_each_series_arrives_once_and_in_order(tmp_path, seed, monkeypatch):
    rng, sent = random.Random(seed), defaultdict(list)
    monkeypatch.setattr(overtaking, "_MOST_MEMORY", rng.choice([3000, 2**20]))
    queue = {"num_consumers": rng.choice([1, 2, 5]), "batch": {"max_size": 400}}
    async with sending(folder=tmp_path, **queue) as (router, to):
        to.failure_rate = 0.15
        for value in range(60):
            batches = []
            for host in rng.sample("abcde", rng.randint(1, 2)):
                series = MANY if rng.random() < {"a": 0.8, "b": 0.2}.get(host, 0) else range(2)
                batches.append(tick(host, value, series))
                for n in series:
                    sent[host, n].append(value)
            if seed % 2:
                origin = {"client.address": "peer"}
                router.offer(Batch(batches[0].signal, Batch.join(batches).parts, origin))
            else:
                await router.deliver(Batch.join(batches), 60)
            await asyncio.sleep(rng.choice([0, 0, 0.002, 0.03]))
        await until(lambda: not to.sender.queue and not to.sender.queue.bytes)
        assert to.got == sent and not to.sender.queue.items and not to.stats.dropped
        assert to.stats.errors.keys() <= {"send_failed"}
