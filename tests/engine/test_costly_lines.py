"""Costly senders do not wait for each other, whatever their names. All data is simulated."""

import asyncio
import random
import shutil
from collections import defaultdict

import pytest

from racktel.component.budget import BUDGET
from racktel.engine.delivery import costly_senders, lane, lane_set, line_choice, overtaking
from racktel.engine.delivery.costly_senders import CostlySenders
from racktel.engine.delivery.inspection import find_queues
from racktel.errors import TryAgain
from racktel.model.batch import Batch
from tests.engine.test_disk_queue import until
from tests.engine.test_overtaking import MANY, Short, in_small  # noqa: F401
from tests.engine.test_parallel import Distant, sending, tick


def of_user(user, host, value, series=MANY):
    batch = tick(host, value, series, scope=f"{host} {value}")  # so that its series are new
    return batch.with_parts((whose.sent_by(user), chunk) for whose, chunk in batch.parts)


@pytest.mark.parametrize("consumers", [1, 4])
async def test_a_large_job_passes_another_users_backlog(tmp_path, consumers):
    async with sending(Short, folder=tmp_path, num_consumers=consumers) as (router, to):
        for value in range(10):
            await router.deliver(of_user(666, "greedy", value), 60)
            for name in range(3):  # they take no more lines
                await router.deliver(of_user(666, f"other-{value}-{name}", 0), 60)
        assert len(to.sender.queue.costly_lines - {*line_choice.SIDE_LINES}) == 1
        to.failure_rate = 1
        for value in range(10):
            await router.deliver(of_user(7, "large", value), 60)
        assert len(to.sender.queue.costly_lines - {*line_choice.SIDE_LINES}) == 2
        to.failure_rate = 0
        await until(lambda: to.got["large", 119] == [*range(10)])
        to.refuses = False
        await until(lambda: not to.sender.queue)
        assert to.got["greedy", 119] == [*range(10)]


async def test_with_more_costly_users_than_lines_the_one_that_lags_moves_on(tmp_path, monkeypatch):
    monkeypatch.setattr(line_choice, "_LAG_NS", 0)
    async with sending(Short, folder=tmp_path) as (router, to):
        to.failure_rate = 1
        for user in range(20):
            await router.deliver(of_user(user, f"job-{user}", 0), 60)
        for value in range(30):
            await router.deliver(of_user(666, "busy", value), 60)
        lanes = to.sender.queue._acknowledged.by_line
        assert lanes[line_choice.COSTLY_LINES[-1]].items >= 20 * len(MANY)
        to.failure_rate = 0
        await until(lambda: not to.sender.queue)
        assert to.got["busy", 119] == [*range(30)]


async def test_after_a_kill_others_pass_a_flood_of_more_names_than_are_recent(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(costly_senders, "_MOST_RECENT", 4)
    async with sending(Short, folder=tmp_path / "running") as (router, to):
        to.failure_rate = 1
        await router.deliver(of_user(666, "greedy", 0), 60)
        for number in range(30):
            await router.deliver(of_user(666, f"invented-{number}", 0), 60)
        shutil.copytree(tmp_path / "running/test", tmp_path / "killed/test")
    async with sending(Short, folder=tmp_path / "killed") as (router, to):
        for number in range(30):
            await router.deliver(tick(f"invented-{number}", 1, [0]), 60)
        await router.deliver(tick("good", 0, [0]), 60)
        await until(lambda: to.got["good", 0] == [0])
        to.refuses = False
        await until(lambda: not to.sender.queue)
        assert all(to.got[f"invented-{number}", 0] == [0, 1] for number in range(30))


async def test_own_readings_pass_even_without_the_list_of_costly_senders(tmp_path):
    async with sending(Short, folder=tmp_path) as (router, to):
        await router.deliver(tick("greedy", 0, MANY), 60)
    next(tmp_path.rglob("senders")).unlink()
    async with sending(Short, folder=tmp_path) as (router, to):
        router.offer(of_user(0, "own", 0))
        await until(lambda: to.got["own", 119] == [0])


async def test_a_line_that_has_long_been_empty_is_closed_and_serves_again(tmp_path, monkeypatch):
    monkeypatch.setattr(lane_set, "_IDLE_SECONDS", 0)
    async with sending(folder=tmp_path) as (router, to):
        for value in range(3):
            await router.deliver(tick("large", value, MANY), 60)
            await until(lambda: not to.sender.queue)
            while to.sender.queue._acknowledged.costly:
                await router.deliver(tick("good", 0, [0]), 60)
            await until(lambda: not [*tmp_path.rglob("*costly/*.seg")])
        assert to.got["large", 119] == [0, 1, 2]


def saved(senders, content=b""):
    update = senders.take_update()
    return content if update is None else update.content if update.is_whole else content + update[0]


@pytest.mark.parametrize("seed", range(5))
def test_the_saved_senders_are_at_least_those_with_data_and_never_a_stranger(seed, monkeypatch):
    monkeypatch.setattr(costly_senders, "_MOST_RECENT", 300)
    rng, senders, content, ends = random.Random(seed), CostlySenders(b"", 0), b"", {}
    names = [rng.getrandbits(64) for _ in range(3000)]
    for end in range(1, 60):
        keys = set(rng.sample(names[:2000], rng.choice([1, 20, 200])))
        senders.add(keys, end, costly_senders.MOST_NAMES)
        ends |= dict.fromkeys(keys, end)
        content, head = saved(senders, content), rng.randrange(end)
        asked = set(rng.sample(names, rng.choice([10, 1000])))
        for one in senders, CostlySenders(content, end):
            found = one.waiting(asked, head)
            assert {key for key in asked if ends.get(key, 0) > head} <= found <= ends.keys()
            assert not one.waiting(asked, end)


class ByHost(Distant):
    orders_by_series = False  # its books take a host's scopes for one, as a store without them does

    def order_key(self, resource):
        return resource.attributes["host.name"]


@pytest.mark.parametrize("seed", range(6))
async def test_in_any_mix_of_users_and_restarts_each_series_arrives_in_order(
    tmp_path, seed, monkeypatch
):
    rng, sent, got = random.Random(seed), defaultdict(list), defaultdict(list)
    monkeypatch.setattr(costly_senders, "_MOST_RECENT", rng.choice([2, 100]))
    monkeypatch.setattr(line_choice, "_LAG_NS", rng.choice([0, 10**7, 10**10]))
    monkeypatch.setattr(overtaking, "_MOST_JUDGED", rng.choice([2, 100]))
    monkeypatch.setattr(lane_set, "_IDLE_SECONDS", rng.choice([0, 5]))
    queue = {"num_consumers": rng.choice([1, 2, 5]), "batch": {"max_size": 400}}
    for run in range(3):
        async with sending(ByHost, folder=tmp_path, **queue) as (router, to):
            to.failure = rng.choice([OSError("down"), TryAgain("busy", 0.001)])
            for value in range(40 * run, 40 * run + 40):
                if not value % 10:
                    to.failure_rate = rng.choice([0, 0.2, 1])
                batches = []
                for host in rng.sample(range(14), rng.randint(1, 3)):
                    series = MANY if rng.random() < 0.5 else range(2)
                    user = host if rng.random() < 0.8 else rng.randrange(14)  # a shared name
                    batches.append(of_user(user, f"n{host}", value, series))
                    for n in series:
                        sent[f"n{host}", n].append(value)
                await router.deliver(Batch.join(batches), 60)
                await asyncio.sleep(rng.choice([0, 0, 0.002, 0.02]))
            to.failure_rate = 1 if run < 2 else 0
            await until(
                lambda: (
                    not to.sender.dispatcher._flights and (to.failure_rate or not to.sender.queue)
                )
            )
        assert not to.stats.dropped and to.stats.errors.keys() <= {"send_failed"}
        for series, values in to.got.items():
            got[series] += values
    # What had passed the head of its line is repeated after a restart.
    assert {series: [*dict.fromkeys(own)] for series, own in got.items() if own} == sent
    assert not any(queue.summary()["items"] for queue in find_queues(tmp_path))


class Counting(Distant):
    most_items = 0

    async def send(self, batch):
        self.most_items = max(self.most_items, batch.items + sum(b.items for b in self.flying))
        await super().send(batch)


@pytest.mark.parametrize("consumers", [1, 4])
async def test_a_backlog_of_new_series_is_compiled_a_little_at_a_time(
    tmp_path, monkeypatch, consumers
):
    monkeypatch.setattr(lane, "WINDOW_BYTES", 2**23)
    monkeypatch.setattr(BUDGET.pool, "capacity", 4 * 2**20)
    async with sending(Counting, folder=tmp_path, num_consumers=consumers) as (router, to):
        to.failure_rate = 1
        for number in range(60):
            await router.deliver(of_user(666, f"invented-{number}", 0), 60)
        to.failure_rate = 0
        await until(lambda: not to.sender.queue)
    assert len(to.got) == 60 * len(MANY)
    assert 800 * to.most_items <= 2**19  # a compiled series takes about 800 bytes
