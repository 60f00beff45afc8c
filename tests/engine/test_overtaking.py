"""A costly sender's backlog does not hold up its neighbours. All data is simulated."""

import asyncio
import random
import shutil
from collections import defaultdict

import pytest

from racktel.api import frame_of
from racktel.engine.delivery import costly_senders, lane, lines, overtaking
from racktel.engine.delivery.exporter import PushSettings
from racktel.engine.delivery.inspection import find_queues
from racktel.engine.delivery.queue import Entry
from racktel.errors import TryAgain
from racktel.model.batch import Batch
from racktel.model.points import points
from racktel.model.signal import Signal
from racktel.net.otlp_status import http_error
from tests.engine.test_disk_queue import until
from tests.engine.test_parallel import Distant, answer, sending, tick
from tests.neighbours import requests as otlp
from tests.otlp_data import gauge, metrics, point

MANY = range(120)


@pytest.fixture(autouse=True)
def in_small(monkeypatch):
    """A window holds about two costly batches, and the others are read back from the disk."""
    monkeypatch.setattr(overtaking, "_COSTLY_WORK", 100)
    monkeypatch.setattr(overtaking, "_PERIOD_SECONDS", 0)
    monkeypatch.setattr(overtaking, "_BURST_SECONDS", 0)
    monkeypatch.setattr(overtaking, "LASTING_SECONDS", 1e-9)
    monkeypatch.setattr(lane, "WINDOW_BYTES", 8000)
    monkeypatch.setattr(lane, "_MOVING_WINDOW_BYTES", 8000)


class Short(Distant):
    """A tier that is short of memory: it asks for requests with the bad host's data again."""

    refuses, retry_after = True, 0

    async def send(self, batch):
        if self.refuses and any(one.resource["host.name"] == "greedy" for one in points(batch)):
            raise TryAgain("memory is short", self.retry_after)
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


@pytest.mark.parametrize("consumers", [1, 4])
@pytest.mark.parametrize("series", [range(2), MANY], ids=["ordinary", "costly"])
async def test_within_a_line_others_pass_whom_the_destination_puts_off(tmp_path, consumers, series):
    async with sending(Short, folder=tmp_path, num_consumers=consumers) as (router, to):
        to.retry_after = 0.01
        for value in range(2):  # the largest is innocent
            both = tick("greedy", value, series), tick("large", value, range(len(series) + 1))
            await router.deliver(Batch.join(both), 60)
        await until(lambda: to.got["large", 0] == [0, 1])
        to.refuses = False
        await until(lambda: not to.sender.queue)
        assert to.got["greedy", 0] == to.got["large", 0] == [0, 1]


async def test_others_pass_a_sender_whose_one_batch_is_more_than_is_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(overtaking, "_COSTLY_WORK", 10**6)
    monkeypatch.setattr(lane, "WINDOW_BYTES", 10**7)
    async with sending(Short, folder=tmp_path, num_consumers=1) as (router, to):
        to.retry_after = 0.001
        await router.deliver(tick("greedy", 0, [0], scope="x" * 100_000), 60)
        await until(lambda: to.stats.errors["send_failed"] > 3)
        await router.deliver(tick("good", 0, [0]), 60)
        await until(lambda: to.got["good", 0] == [0])


class Crowded(Distant):
    """A tier that is short of memory: it takes small requests, whoever they are from."""

    async def send(self, batch):
        if batch.size > 40_000:
            raise TryAgain("memory is short", 0.001)
        await super().send(batch)


async def test_a_backlog_of_many_senders_goes_in_small_requests_if_large_ones_wait(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(overtaking, "_COSTLY_WORK", 10**6)
    async with sending(Crowded, folder=tmp_path) as (router, to):
        monkeypatch.setattr(lane, "WINDOW_BYTES", 10**7)
        await asyncio.gather(*(router.deliver(tick(f"n{n}", 0), 60) for n in range(300)))
        await until(lambda: to.got["n299", 0] == [0])


class Full(Distant):
    """A tier that is short of memory: it takes no name of a flood, however little it brings."""

    is_full = True

    async def send(self, batch):
        if self.is_full and any("new" in one.resource["host.name"] for one in points(batch)):
            raise TryAgain("memory is short", 0.001)
        await super().send(batch)


@pytest.mark.parametrize("consumers", [1, 4])
async def test_others_pass_any_number_of_small_newcomers(tmp_path, monkeypatch, consumers):
    monkeypatch.setattr(overtaking, "_COSTLY_WORK", 10**6)
    monkeypatch.setattr(lane, "WINDOW_BYTES", 10**7)
    async with sending(Full, folder=tmp_path, num_consumers=consumers) as (router, to):
        for value in range(5):
            new = [tick(f"new{number}", value, [0]) for number in range(20 * bool(value))]
            others = [tick(host, value, range(5)) for host in ("n1", "n2")]
            others.append(tick(f"job{value}", value, [0], scope="solver"))
            await router.deliver(Batch.join(new + others), 60)
            hosts = "n1", "n2", f"job{value}"
            await until(lambda: all(value in to.got[host, 0] for host in hosts))  # noqa: B023
        to.is_full = False
        await until(lambda: to.got["new19", 0] == [1, 2, 3, 4] and not to.sender.queue)
        assert to.got["n1", 0] == [*range(5)]


@pytest.mark.parametrize("was_taken", [False, True], ids=["new names", "known names"])
async def test_others_pass_a_flood_that_fills_whole_requests(tmp_path, monkeypatch, was_taken):
    monkeypatch.setattr(overtaking, "_COSTLY_WORK", 10**6)
    monkeypatch.setattr(lane, "WINDOW_BYTES", 10**7)

    def decoded(host, value, scope):
        batch = tick(host, value, range(5), scope)
        return batch.with_parts((resource, frame_of(chunk)) for resource, chunk in batch.parts)

    async with sending(Full, folder=tmp_path, num_consumers=1) as (router, to):
        for value in range(not was_taken, 2):
            to.is_full = bool(value)
            flood = Batch.join([decoded(f"new{number}", value, "flood") for number in range(400)])
            await router.deliver(flood, 60)
            await until(lambda: to.stats.errors["send_failed"] > 3 or not to.sender.queue)
        await router.deliver(decoded("n1", 0, "solver"), 60)
        await until(lambda: to.got["n1", 0] == [0])


def test_who_is_put_off_again_after_others_have_passed_sits_out():
    line, refusal = lines.SendingLine(PushSettings()), TryAgain("memory is short", 1)
    good, flood = tick("n1", 0), Batch.join([tick(f"new{n}", 0, range(5)) for n in range(50)])
    flood = flood.with_parts((resource, frame_of(chunk)) for resource, chunk in flood.parts)
    answer(line, good, None)
    for failure in refusal, None, None, refusal, refusal, None, None, None:
        answer(line, Batch.join([good, flood]) if failure else good, failure)
    assert not line.suspects.listed and all(map(line.suspects.leaves_out, flood.parts))
    assert not line.suspects.leaves_out(good.parts[0])
    answer(line, good, refusal)  # so the cause is another
    assert not line.suspects.is_benching


def test_a_rate_limit_leaves_nobody_out_and_merges_no_less():
    line = lines.SendingLine(PushSettings())
    for _ in range(5):
        answer(line, tick("n1", 0), http_error(429, b"", 2))
        answer(line, tick("n1", 0), None)
    assert not line.leaves_any_out and line.timely_bytes > 2**30


class Rationing(Distant):
    """It takes only the request that follows its wait, and small senders always have more."""

    has_waited, refusals = False, 0

    async def send(self, batch):
        self.has_waited = not self.has_waited
        if not self.has_waited:
            return await super().send(batch)
        self.refusals += 1
        await self.router.deliver(tick(f"small {self.refusals}", 0, [0]), 60)
        raise TryAgain("too many requests", 0.001)


@pytest.mark.parametrize("consumers", [1, 4])
async def test_a_rate_limit_does_not_starve_the_largest_sender(tmp_path, consumers):
    async with sending(Rationing, folder=tmp_path, num_consumers=consumers) as (router, to):
        to.router = router
        await router.deliver(tick("large", 0), 60)
        await until(lambda: to.got["large", 0] or to.refusals > 10)
        assert to.got["large", 0] == [0]


class Choking(Distant):
    """It asks for a long rest after the bad host's first request, or never answers the second."""

    default_consumers, asked = 2, 0

    async def send(self, batch):
        if any(one.resource["host.name"] == "greedy" for one in points(batch)):
            self.asked += 1
            if self.asked == 1:
                raise TryAgain("not that sender", self.rest)
            await asyncio.Event().wait()
        await super().send(batch)


@pytest.mark.parametrize("consumers", [1, 2])
@pytest.mark.parametrize(("rest", "asked"), [(300, 1), (0, 2)])
async def test_a_neighbour_waits_for_neither_a_costly_retry_nor_its_answer(
    tmp_path, rest, asked, consumers
):
    async with sending(Choking, folder=tmp_path, num_consumers=consumers) as (router, to):
        to.rest = rest
        await router.deliver(tick("greedy", 0, MANY), 60)
        await until(lambda: to.asked == asked)
        await router.deliver(tick("good", 0, [0]), 60)
        await until(lambda: to.got["good", 0] == [0])
        assert to.asked == asked and to.stats.errors["send_failed"] == 1


class Stumbling(Distant):
    """It never answers the bad host, and fails once for the good one."""

    default_consumers = 2
    is_asked = has_failed = False

    async def send(self, batch):
        if any(one.resource["host.name"] == "greedy" for one in points(batch)):
            self.is_asked = True
            await asyncio.Event().wait()
        if not self.has_failed:
            self.has_failed = True
            raise TryAgain("not now", 0.001)
        await super().send(batch)


@pytest.mark.parametrize("consumers", [1, 2])
async def test_a_neighbours_retry_does_not_wait_for_a_costly_answer(tmp_path, consumers):
    async with sending(Stumbling, folder=tmp_path, num_consumers=consumers) as (router, to):
        await router.deliver(tick("greedy", 0, MANY), 60)
        await until(lambda: to.is_asked)
        await router.deliver(tick("good", 0, [0]), 60)
        await until(lambda: to.got["good", 0] == [0])
        assert to.stats.errors["send_failed"] == 1


async def test_the_pause_between_small_requests_uses_up_no_turn(tmp_path):
    async with sending(Short, folder=tmp_path) as (router, to):
        await router.deliver(tick("greedy", 0, MANY), 60)
        for value in range(3):
            await router.deliver(tick("good", value, [0]), 60)
            await until(lambda: to.sender.queue.items == len(MANY))
        assert to.got["good", 0] == [0, 1, 2]


async def sent_after_a_start(folder):
    async with sending(folder=folder) as (_, to):
        await until(lambda: not to.sender.queue and not to.sender.queue.bytes)
        assert not to.stats.dropped
        return to.got["greedy", 119], to.got["good", 0]


async def test_restarts_send_what_was_passed_and_not_what_passed_it(tmp_path):
    """A store that wants samples in order would refuse the repeats, and new data with them."""
    async with sending(Short, folder=tmp_path) as (router, to):
        await flood_and_neighbour(router, to)
    async with sending(Short, folder=tmp_path) as (router, to):
        await until(lambda: to.stats.errors["send_failed"])
    assert await sent_after_a_start(tmp_path) == ([*range(2, 12)], [])


async def test_what_may_be_a_repeat_shares_no_request_with_newer_data(tmp_path):
    async with sending(Short, folder=tmp_path) as (router, to):
        await router.deliver(tick("greedy", 0, range(2)), 60)
    async with sending(Short, folder=tmp_path, num_consumers=1) as (router, to):
        await router.deliver(tick("greedy", 1, range(3)), 60)
        failures = to.stats.errors["send_failed"]
        await until(lambda: to.stats.errors["send_failed"] > failures + 1)
        to.refuses = False
        await until(lambda: not to.sender.queue)
        assert to.sizes == [2, 3]


async def test_what_has_passed_takes_no_room_and_is_not_listed(tmp_path):
    async with sending(Short, folder=tmp_path, max_bytes="1MiB") as (router, to):
        await router.deliver(tick("greedy", 0, MANY), 60)
        for value in range(120):  # together, about twice the queue
            noise = random.Random(value).randbytes(16_000).hex()
            await router.deliver(tick("good", value, [0], scope=noise), 60)
            await until(lambda: len(to.sender.queue) <= 5)
        await until(lambda: to.got["good", 0] == [*range(120)])
    assert [queue.summary()["items"] for queue in find_queues(tmp_path)] == [len(MANY)]


async def test_a_long_outages_backlog_passes_the_flood_also_after_a_kill(tmp_path):
    async with sending(Short, folder=tmp_path / "running") as (router, to):
        to.failure_rate = 1
        for value in range(200):
            await router.deliver(tick("greedy", value, MANY), 60)
            await router.deliver(tick("good", value, [0]), 60)
        shutil.copytree(tmp_path / "running/test", tmp_path / "killed/test")
    async with sending(Short, folder=tmp_path / "killed") as (router, to):
        await router.deliver(tick("greedy", 200, [119]), 60)  # small, but it must not pass its own
        await router.deliver(tick("good", 200, [0]), 60)
        await until(lambda: to.got["good", 0] == [*range(201)])
        to.refuses = False
        await until(lambda: not to.sender.queue)
        assert to.got["greedy", 119] == [*range(201)]


@pytest.mark.parametrize("fault", ["altered", "cut", "deleted"])
async def test_without_its_list_of_costly_senders_a_queue_keeps_their_order(tmp_path, fault):
    async with sending(Short, folder=tmp_path) as (router, to):
        await flood_and_neighbour(router, to)
    (path,) = tmp_path.rglob("senders")
    own = path.read_bytes()
    path.unlink()
    if fault != "deleted":
        path.write_bytes({"altered": own[:2] + b"\xff" * 4 + own[6:], "cut": own[:-1]}[fault])
    async with sending(folder=tmp_path) as (router, to):
        await router.deliver(tick("greedy", 12, [119]), 60)
        await until(lambda: not to.sender.queue)
        assert to.got["greedy", 119] == [*range(2, 13)]


async def test_known_and_new_senders_pass_one_that_invents_many_names(tmp_path, monkeypatch):
    monkeypatch.setattr(costly_senders, "_MOST_RECENT", 3)
    async with sending(Short, folder=tmp_path) as (router, to):
        await flood_and_neighbour(router, to)
        for number in range(10):
            await router.deliver(tick(f"invented-{number}", 0, MANY), 60)
        await router.deliver(tick("invented-9", 1, [0]), 60)
        await router.deliver(tick("good", 12, [0]), 60)
        await router.deliver(tick("newcomer", 0, [0]), 60)
        await until(lambda: to.got["good", 0] == [*range(13)] and to.got["newcomer", 0] == [0])
        to.refuses = False
        await until(lambda: not to.sender.queue)
        assert to.got["invented-9", 0] == [0, 1]


async def test_a_new_sender_is_not_costly_for_a_new_flooder_at_its_address(tmp_path, monkeypatch):
    monkeypatch.setattr(overtaking, "_PERIOD_SECONDS", 3600)
    async with sending(Short, folder=tmp_path) as (router, to):
        await router.deliver(tick("greedy", 0, MANY), 60)
        await router.deliver(tick("good", 0, [0]), 60)
        await until(lambda: to.got["good", 0] == [0])


async def test_a_new_job_passes_invented_names_at_its_address(tmp_path, monkeypatch):
    def decoded(host, scope):
        batch = tick(host, 0, range(40), scope)
        return batch.with_parts((resource, frame_of(chunk)) for resource, chunk in batch.parts)

    monkeypatch.setattr(overtaking, "_PERIOD_SECONDS", 3600)
    async with sending(Short, folder=tmp_path) as (router, to):
        to.failure_rate = 1
        await router.deliver(tick("greedy", 0, MANY), 60)
        await router.deliver(Batch.join([decoded(f"invented-{n}", "a") for n in range(9)]), 60)
        await router.deliver(decoded("good", "b"), 60)
        assert to.sender.queue._acknowledged.ordinary.items == 40


async def test_a_flood_of_modest_requests_is_costly_before_the_line_lags(tmp_path, monkeypatch):
    monkeypatch.setattr(overtaking, "_LAG_NS", 10**15)
    monkeypatch.setattr(overtaking, "_PERIOD_SECONDS", 3600)
    async with sending(Short, folder=tmp_path) as (router, to):
        to.failure_rate = 1
        for n in range(9):
            batch = tick(f"invented-{n}", 0, range(20 * n, 20 * n + 20))
            await router.deliver(batch.with_parts((r, frame_of(c)) for r, c in batch.parts), 60)
        assert to.sender.queue.costly_lines


async def test_one_scraped_target_is_not_costly_for_another_of_its_job(tmp_path, monkeypatch):
    def page(instance, series):
        readings = gauge("g", *(point(0, 1, n=n) for n in series))
        return metrics(readings, resource={"host.name": "n1", "service.instance.id": instance})

    monkeypatch.setattr(overtaking, "_PERIOD_SECONDS", 3600)
    async with sending(Short, folder=tmp_path) as (router, to):
        to.failure_rate = 1
        await router.offer_foreign(page("bad", MANY), "bad:9100")
        await router.offer_foreign(page("good", [0]), "good:9100")
        assert to.sender.queue._polled.by_line[1].items == len(MANY)


async def test_a_slow_flood_of_names_is_costly_once_the_line_lags(tmp_path, monkeypatch):
    monkeypatch.setattr(overtaking, "_LAG_NS", 0)
    async with sending(Short, folder=tmp_path) as (router, to):
        to.failure_rate = 1
        for number in range(9):
            await router.deliver(tick(f"invented-{number}", 0, range(20)), 60)
        assert to.sender.queue.costly_lines


async def test_a_young_name_is_no_part_of_a_later_flood_of_its_kind(tmp_path, monkeypatch):
    monkeypatch.setattr(overtaking, "LASTING_SECONDS", 60)
    monkeypatch.setattr(overtaking, "_ELDER_SECONDS", 0)
    async with sending(Short, folder=tmp_path) as (router, to):
        to.failure_rate = 1
        for value in range(2):
            await router.deliver(tick("good", value, [0]), 60)
        await router.deliver(Batch.join([tick(f"new{n}", 0, [0]) for n in range(200)]), 60)
        await router.deliver(tick("good", 2, [0]), 60)
        assert to.sender.queue._acknowledged.ordinary.items == 3


async def test_a_young_job_is_no_slow_flood_however_long_the_line_lags(tmp_path, monkeypatch):
    monkeypatch.setattr(overtaking, "_LAG_NS", 0)
    monkeypatch.setattr(overtaking, "LASTING_SECONDS", 60)
    async with sending(Short, folder=tmp_path) as (router, to):
        to.failure_rate = 1
        for value in range(30):
            await router.deliver(tick("job", value, [0]), 60)
        assert not to.sender.queue.costly_lines


@pytest.mark.parametrize("any_size_seconds", [0, 5])
def test_costly_requests_take_about_a_second_longer_than_ordinary_ones(
    any_size_seconds, monkeypatch
):
    """The destination gets through 100 kB of costly data a second."""
    turns, entry = lines.CostlyTurns(), Entry(tick("greedy", 0, MANY), None)
    assert turns.most_bytes(1, True) <= 2**18  # at a start, ordinary data is about to come
    monkeypatch.setattr(lines, "_START_SECONDS", 0)
    assert lines.CostlyTurns().most_bytes(1, True) > 2**40
    for _ in range(10):
        turns.note_taken([], 0, any_size_seconds)
        sent = [entry] * int(turns.most_bytes(1, True) // entry.batch.size)
        turns.note_taken(sent, 1, any_size_seconds + len(sent) * entry.batch.size / 100_000)
    assert 50_000 < turns.most_bytes(1, True) < 125_000


@pytest.mark.parametrize(
    "kind, one",
    [(9, otlp.histogram_point(50, n=0)), (10, otlp.exponential_point(n=0))],
    ids=["classic", "exponential"],
)
async def test_a_few_histograms_are_as_costly_as_their_buckets(tmp_path, kind, one):
    request = otlp.request("greedy", otlp.scope(otlp.metric("h", one, one, one, kind=kind)))
    batch = Batch.decode(Signal.METRICS, request)
    async with sending(Short, folder=tmp_path) as (router, to):
        await router.deliver(batch.with_parts((r, frame_of(own)) for r, own in batch.parts), 60)
        await router.deliver(tick("good", 0, [0]), 60)
        await until(lambda: to.got["good", 0] == [0])


async def test_a_scraped_target_passes_a_costly_one(tmp_path, monkeypatch):
    monkeypatch.setattr(overtaking, "_PERIOD_SECONDS", 3600)
    async with sending(Short, folder=tmp_path) as (router, to):
        await router.offer_foreign(tick("greedy", 0, MANY), "greedy:9100")
        await router.offer_foreign(tick("good", 0, [0]), "good:9100")
        await until(lambda: to.got["good", 0] == [0])


async def test_nothing_passes_a_reading_that_a_full_disk_left_in_memory(tmp_path):
    async with sending(Short, folder=tmp_path) as (router, to):
        queue = to.sender.queue
        router.offer(Batch.join([tick("greedy", 0, [0]), tick("good", 0, [0])]))
        queue._polled.ordinary.bypass_disk()
        await router.deliver(tick("greedy", 1, MANY), 60)
        router.offer(tick("good", 1, [0]))
        await until(lambda: len(queue._polled.ordinary.window) == 2 or to.got)
        failures = to.stats.errors["send_failed"]
        await until(lambda: to.stats.errors["send_failed"] > failures + 2)
        to.refuses = False
        await until(lambda: not queue)
        assert to.got["good", 0] == [0, 1]


@pytest.mark.parametrize("seed", range(8))
async def test_in_any_mix_each_series_arrives_once_and_in_order(tmp_path, seed, monkeypatch):
    rng, sent = random.Random(seed), defaultdict(list)
    monkeypatch.setattr(costly_senders, "_MOST_RECENT", rng.choice([1, 100]))
    queue = {"num_consumers": rng.choice([1, 2, 5]), "batch": {"max_size": 400}}
    async with sending(folder=tmp_path, **queue) as (router, to):
        to.failure_rate = 0.15
        to.failure = rng.choice([OSError("down"), TryAgain("busy", 0.001)])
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
