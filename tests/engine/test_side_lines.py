"""A destination that fails or is slow for one sender's data. All data is simulated."""

import asyncio
import itertools
import random
import shutil
import time
from collections import defaultdict

import pytest

from racktel.engine.delivery import (
    disk_queue,
    dispatch,
    lane,
    lane_set,
    overtaking,
    planning,
    queue_writer,
    segments,
    side_moves,
    triage,
)
from racktel.engine.delivery.exporter import Exporter, PushSettings
from racktel.engine.delivery.inspection import find_queues
from racktel.engine.delivery.lines import SendingLine
from racktel.engine.delivery.sender import Sender
from racktel.engine.delivery.side_lines import SideLines
from racktel.errors import BadData, RateLimited, TryAgain, Unreachable
from racktel.model.batch import Batch
from racktel.model.points import points
from racktel.model.signal import Signal
from racktel.testing import build
from tests.engine.test_disk_queue import until
from tests.engine.test_endpoints import ReplicaSettings
from tests.engine.test_parallel import Distant, answer, sending, tick

FAILURES = {
    "503": TryAgain("HTTP 503"),
    "429": RateLimited("HTTP 429", 0.001),
    "put off": TryAgain("memory is short", 0.001),
    "timeout": TimeoutError(),
}


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(triage, "_SLOW_SECONDS", 0.3)
    monkeypatch.setattr(dispatch, "_OVERDUE_SECONDS", 0.2)
    monkeypatch.setattr(lane, "_STUCK_NS", 10**8)
    monkeypatch.setattr(dispatch, "_DURABLE_SPACING", 0.005)


class Picky(Distant):
    """Requests with an `odd` host's data raise `trouble`, or else wait for it to be set."""

    default_consumers, trouble, odd = 2, None, {"odd"}

    def order_key(self, resource):
        return resource.attributes["host.name"]

    async def send(self, batch):
        if self.trouble and any(one.resource["host.name"] in self.odd for one in points(batch)):
            if isinstance(self.trouble, Exception):
                raise self.trouble
            await self.trouble()
        await super().send(batch)


def everybody(value, hosts=3):
    return Batch.join([tick(host, value, [0]) for host in ("odd", *map(str, range(hosts)))])


def has_all(to, values, hosts=3):
    return all(to.got[str(host), 0] == [*values] for host in range(hosts))


async def until_apart(router, to, hosts=3, send=None):
    """Returns how many rounds were sent."""
    for value in range(500):
        await (send or router.deliver)(everybody(value, hosts), 60)
        await asyncio.sleep(0.03)
        if to.sender.status()["kept_apart"]:
            return value + 1
    raise AssertionError("nobody was kept apart")


@pytest.mark.parametrize(("consumers", "hosts"), [(1, 3), (4, 100)])
@pytest.mark.parametrize("kind", FAILURES)
async def test_others_go_on_while_one_senders_data_keeps_failing(tmp_path, consumers, hosts, kind):
    async with sending(Picky, folder=tmp_path, num_consumers=consumers) as (router, to):
        to.trouble = FAILURES[kind]
        rounds = await until_apart(router, to, hosts)
        await until(lambda: has_all(to, range(rounds), hosts) and to.sender.queue.items == rounds)
        assert to.sender.status()["kept_apart"] == ["odd"]
        to.trouble = None
        await until(lambda: not to.sender.queue)
        await router.deliver(everybody(rounds, hosts), 60)
        await until(lambda: to.got["odd", 0] == [*range(rounds + 1)])
        assert not to.sender.status()["kept_apart"] and not to.stats.dropped


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("consumers", [1, 4])
async def test_others_wait_for_one_slow_answer_and_no_more(tmp_path, consumers, on_disk):
    async def slow_once_and_then_never():
        to.trouble = asyncio.Event().wait
        await asyncio.sleep(0.6)

    async with sending(Picky, folder=on_disk and tmp_path, num_consumers=consumers) as (router, to):
        to.trouble = slow_once_and_then_never
        for value in range(6):
            router.offer(everybody(value))
            await until(lambda: has_all(to, range(value + 1)))  # noqa: B023
        assert to.got["odd", 0] == [0]


async def test_a_sender_that_is_always_slow_is_named_and_loses_nothing(tmp_path):
    async with sending(Picky, folder=tmp_path, num_consumers=1) as (router, to):
        to.trouble = lambda: asyncio.sleep(0.6)
        rounds = await until_apart(router, to)
        assert to.sender.status()["kept_apart"] == ["odd"]
        await until(lambda: has_all(to, range(rounds)) and to.got["odd", 0] == [*range(rounds)])


async def test_an_exporter_that_takes_one_call_at_a_time_never_gets_two(tmp_path):
    class Serial(Picky):
        default_consumers, calls, most_calls = 1, 0, 0

        async def send(self, batch):
            self.calls += 1
            self.most_calls = max(self.most_calls, self.calls)
            await super().send(batch)
            self.calls -= 1

    async with sending(Serial, folder=tmp_path) as (router, to):
        to.trouble = lambda: asyncio.sleep(0.5)
        rounds = await until_apart(router, to)
        await until(lambda: has_all(to, range(rounds)) and to.got["odd", 0] == [*range(rounds)])
        assert to.most_calls == 1


async def test_a_backlog_passes_and_a_restart_repeats_none_of_it(tmp_path, monkeypatch):
    monkeypatch.setattr(lane, "WINDOW_BYTES", 20_000)
    monkeypatch.setattr(lane, "_MOVING_WINDOW_BYTES", 20_000)
    async with sending(Picky, folder=tmp_path) as (router, to):
        to.failure_rate = 1
        for value in range(200):
            await router.deliver(everybody(value), 60)
    async with sending(Picky, folder=tmp_path) as (router, to):
        to.trouble = FAILURES["503"]
        await until(lambda: has_all(to, range(200)) and to.sender.queue.items == 200)
    assert [queue.summary()["items"] for queue in find_queues(tmp_path)] == [200]
    async with sending(Picky, folder=tmp_path) as (router, to):
        await router.deliver(everybody(200), 60)
        await until(lambda: not to.sender.queue)
        assert has_all(to, [200]) and to.got["odd", 0] == [*range(201)]


async def test_a_large_job_passes_but_the_odd_senders_costly_data_keeps_its_place(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(overtaking, "_COSTLY_WORK", 3000)
    async with sending(Picky, folder=tmp_path) as (router, to):
        to.trouble = FAILURES["503"]
        rounds = await until_apart(router, to)
        monkeypatch.setattr(overtaking, "_MOST_JUDGED", 1)  # so that they share a record
        both = [tick(host, rounds, range(3100)) for host in ("odd", "large")]
        await router.deliver(Batch.join(both), 60)
        await until(lambda: to.got["large", 0])
        to.trouble = None
        await until(lambda: to.got["odd", 0] == [*range(rounds + 1)])


async def test_one_who_recovers_does_not_wait_for_one_who_does_not(tmp_path):
    async with sending(Picky, folder=tmp_path) as (router, to):
        to.trouble, to.odd, rounds = FAILURES["503"], {"odd", "0"}, 0
        while len(to.sender.status()["kept_apart"]) < 2 and rounds < 500:
            await router.deliver(everybody(rounds), 60)
            await asyncio.sleep(0.03)
            rounds += 1
        to.odd = {"odd"}
        await until(lambda: has_all(to, range(rounds)))
        assert to.sender.status()["kept_apart"] == ["odd"]


async def test_others_pass_within_a_batch_that_is_too_large_to_plan(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "MOST_PLANNED_PARTS", 10)
    async with sending(Picky, folder=tmp_path) as (router, to):
        to.trouble = FAILURES["503"]
        await router.deliver(everybody(0, 40), 60)
        await until(lambda: has_all(to, [0], 40))


async def test_on_a_full_disk_nothing_passes_its_own_older_data(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    async with sending(Picky, folder=tmp_path) as (router, to):
        to.trouble = FAILURES["503"]
        rounds = await until_apart(router, to)
        await until(lambda: to.sender.queue.items == rounds)
        with monkeypatch.context() as patched:
            patched.setattr(segments.SegmentLog, "append_and_release", full)
            router.offer(everybody(rounds))
            await until(lambda: has_all(to, range(rounds + 1)))
        to.trouble = None
        await until(lambda: to.got["odd", 0] == [*range(rounds + 1)])


@pytest.mark.parametrize(
    ("failure", "seconds"), [(Unreachable("refused"), 0), (OSError("down"), 0), (None, 25)]
)
def test_trouble_for_everybody_blames_nobody_and_divides_few_requests(failure, seconds):
    line, waiting, divided = SendingLine(PushSettings()), everybody(0, 50), 0
    for _ in range(100):
        group = line.triage.groups and line.triage.take_turn(waiting.parts, ())
        parts = [part for part in waiting.parts if not group or line.triage.group_of(part) is group]
        answer(line, waiting.with_parts(parts), failure, seconds)
        divided += bool(group)
        assert not line.triage.at_fault_since(0)
    assert divided <= (0 if failure else 10)


@pytest.mark.parametrize("seed", range(6))
async def test_in_any_mix_of_trouble_and_restarts_each_series_arrives_once_and_in_order(
    tmp_path, seed, monkeypatch
):
    rng, sent, got = random.Random(seed), defaultdict(list), defaultdict(list)
    monkeypatch.setattr(overtaking, "_COSTLY_WORK", rng.choice([1000, 10**6]))
    monkeypatch.setattr(triage, "_FAILURES_TO_BLAME", 1)
    monkeypatch.setattr(lane_set, "_IDLE_SECONDS", rng.choice([0, 5]))
    hosts, consumers = [f"n{number}" for number in range(8)], rng.choice([1, 2, 5])
    for run in range(3):
        async with sending(Picky, folder=tmp_path, num_consumers=consumers) as (router, to):
            for value in range(45 * run, 45 * run + 45):
                if not value % 15:
                    to.trouble = rng.choice([*FAILURES.values()])
                    to.odd = rng.sample(hosts, rng.randint(1, 3))
                sizes = {host: rng.choice([1] * 9 + [400]) for host in rng.sample(hosts, 3)}
                batch = Batch.join([tick(host, value, range(n)) for host, n in sizes.items()])
                await router.deliver(batch, 60)
                for host in sizes:
                    sent[host].append(value)
                await asyncio.sleep(rng.choice([0, 0.01, 0.05]))
            to.trouble, to.odd = (to.trouble, hosts) if run < 2 else (None, ())
            await until(
                lambda: not to.sender.dispatcher._flights and (to.trouble or not to.sender.queue)
            )
        assert not to.stats.dropped and to.stats.errors.keys() <= {"send_failed"}
        for host in hosts:
            got[host] += to.got[host, 0]
    assert got == sent


async def test_others_pass_though_every_tenth_sender_fails(tmp_path):
    async with sending(Picky, folder=tmp_path) as (router, to):
        to.trouble, to.odd = FAILURES["503"], {"odd", *map(str, range(0, 100, 10))}
        await router.deliver(everybody(0, 100), 60)
        await until(lambda: all(to.got[str(host), 0] for host in range(100) if host % 10))


async def hanging(router, to):
    """The odd host's first request never ends, and the others' data passes it."""
    to.trouble = asyncio.Event().wait
    await router.deliver(tick("odd", 0, [0]), 60)
    await until(lambda: to.sender.dispatcher._flights)
    for value in range(5):
        await router.deliver(everybody(value + 1), 60)
        await until(lambda: has_all(to, range(1, value + 2)))  # noqa: B023


@pytest.mark.parametrize("end", ["stop", "kill", "damage"])
async def test_a_restart_repeats_nothing_that_has_passed_a_hanging_request(
    tmp_path, monkeypatch, end
):
    monkeypatch.setattr(queue_writer, "_LEFTOVERS_SECONDS", 0)
    folder, copy = tmp_path / "queue", tmp_path / "copy"
    async with sending(Picky, folder=folder) as (router, to):
        await hanging(router, to)
        await until(lambda: all(one.pieces for one in [*to.sender.queue._lanes[0].window][1:]))
        await router.deliver(tick("odd", 6, [0]), 60)  # what is left is noted with each write
        await asyncio.sleep(0.3)
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.sock*", "control*"))
    if end == "damage":
        [file] = folder.rglob("leftovers")
        file.write_bytes(file.read_bytes()[:-1])
    async with sending(Picky, folder=copy if end == "kill" else folder) as (_, to):
        await until(lambda: not to.sender.queue)
        assert to.got["odd", 0] == [*range(7)] and not to.stats.dropped
        assert has_all(to, range(1, 6) if end == "damage" else [])


async def test_a_large_job_passes_a_hanging_request_but_not_its_own_data_there(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(overtaking, "_COSTLY_WORK", 3000)
    answered = asyncio.Event()
    async with sending(Picky, folder=tmp_path, num_consumers=4) as (router, to):
        to.trouble = answered.wait
        await router.deliver(tick("odd", 0, [0]), 60)
        await until(lambda: to.sender.dispatcher._flights)
        to.trouble = None
        monkeypatch.setattr(overtaking, "_MOST_JUDGED", 1)  # so that they share a record
        await router.deliver(Batch.join([tick(h, 1, range(3100)) for h in ("odd", "large")]), 60)
        await until(lambda: to.got["large", 0])
        answered.set()
        await until(lambda: to.got["odd", 0] == [0, 1])


async def test_others_pass_several_senders_that_hang(tmp_path):
    async def slow_once_and_then_never():
        to.trouble = asyncio.Event().wait
        await asyncio.sleep(1)

    async with sending(Picky, folder=tmp_path, num_consumers=1) as (router, to):
        to.trouble, to.odd = slow_once_and_then_never, {"odd", "3", "4"}
        for value in range(4):
            await router.deliver(everybody(value, 5), 60)
            await until(lambda: has_all(to, range(value + 1)))  # noqa: B023


async def test_without_a_disk_others_are_not_refused_for_one_senders_rate_limit():
    async with sending(Picky) as (router, to):
        to.trouble = FAILURES["429"]
        rounds = await until_apart(
            router, to, send=lambda batch, _: asyncio.sleep(0, router.offer(batch))
        )
        to.trouble, failures = RateLimited("HTTP 429", 60), to.stats.errors["send_failed"]
        await until(lambda: to.stats.errors["send_failed"] > failures)
        assert not await router.deliver(tick("0", rounds, [0]), 5)
        assert not to.sender.dispatcher.is_known_to_fail


@pytest.mark.parametrize("seed", range(5))
def test_a_destination_that_is_slow_at_random_gets_nobody_named(seed):
    line, waiting, rng = SendingLine(PushSettings()), everybody(0, 4), random.Random(seed)
    for _ in range(1000):
        group = line.triage.groups and line.triage.take_turn(waiting.parts, ())
        parts = [part for part in waiting.parts if not group or line.triage.group_of(part) is group]
        answer(line, waiting.with_parts(parts), None, 5 if rng.random() < 0.3 else 0.01)
        assert not line.triage.surely_at_fault


async def test_new_data_in_the_place_of_a_lost_log_is_not_taken_for_delivered(tmp_path):
    async with sending(Picky, folder=tmp_path) as (router, to):
        await hanging(router, to)
    for file in [*tmp_path.rglob("*.seg"), *tmp_path.rglob("ledger")]:
        file.unlink()
    async with sending(Picky, folder=tmp_path) as (router, to):
        to.failure_rate = 1
        for value in range(20):
            await router.deliver(everybody(value), 60)
    async with sending(Picky, folder=tmp_path) as (_, to):
        await until(lambda: has_all(to, range(20)))


@pytest.mark.parametrize("kind", [*FAILURES, "hang"])
async def test_new_data_passes_what_one_sender_left_before_a_restart(tmp_path, kind):
    async with sending(Picky, folder=tmp_path) as (router, to):
        to.failure_rate = 1
        await router.deliver(tick("odd", 0, [0]), 60)
    async with sending(Picky, folder=tmp_path, num_consumers=1) as (router, to):
        to.trouble = FAILURES.get(kind, asyncio.Event().wait)
        await router.deliver(everybody(1), 60)
        await until(lambda: has_all(to, [1]))


@pytest.mark.parametrize("kind", FAILURES)
async def test_others_are_found_behind_a_backlog_of_one_sender_alone(tmp_path, narrow_view, kind):
    async with sending(Picky, folder=tmp_path) as (router, to):
        to.failure_rate = 1
        for value in range(60):
            await router.deliver(tick("odd", value, [0]), 60)
        await router.deliver(everybody(60), 60)
        to.trouble, to.failure_rate = FAILURES[kind], 0
        await until(lambda: has_all(to, [60]))
        to.trouble = None
        await until(lambda: to.got["odd", 0] == [*range(61)])


async def test_a_full_disk_drains_though_nothing_can_be_moved_aside(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    async with sending(Picky, folder=tmp_path) as (router, to):
        to.failure_rate = 1
        await router.deliver(everybody(0), 60)
        monkeypatch.setattr(segments.SegmentLog, "append_and_release", full)
        monkeypatch.setattr(queue_writer, "probe", full)
        to.trouble, to.failure_rate = FAILURES["503"], 0
        await until(lambda: to.sender.queue.disk_error)
        to.trouble = None
        await until(lambda: to.got["odd", 0] == [0] and has_all(to, [0]))


async def test_who_recovers_leaves_a_shared_side_line_and_the_other_stays_named(tmp_path):
    async with sending(Picky, folder=tmp_path) as (router, to):
        to.trouble, to.odd, rounds = FAILURES["503"], {"odd", *"01234"}, 0
        while len(to.sender.dispatcher._ordinary.triage.at_fault_since(0)) < 6 and rounds < 500:
            await router.deliver(everybody(rounds, 6), 60)
            await asyncio.sleep(0.03)
            rounds += 1
        to.odd = {"odd"}
        await until(lambda: has_all(to, range(rounds), 6))
        await until(lambda: to.sender.status()["kept_apart"] == ["odd"])
        parts = everybody(0, 6).parts
        assert [*to.sender.queue.side_lines.lines_for(parts, lambda _: False)] == [
            parts[0][0].order_key
        ]


@pytest.fixture
def narrow_view(monkeypatch):
    """A backlog of a few dozen batches is more than a sender can look through."""
    for module, name in (
        (lane, "WINDOW_BYTES"),
        (lane, "_MOVING_WINDOW_BYTES"),
        (disk_queue, "_MAX_READ_AHEAD"),
        (disk_queue, "WINDOW_BYTES"),
    ):
        monkeypatch.setattr(module, name, 5000)
    monkeypatch.setattr(side_moves, "_LEAST_PAUSE", 0.05)
    monkeypatch.setattr(side_moves, "_LONGEST_PAUSE", 0.5)


async def crowd_side_lines(router, to, hosts, values):
    """Each host's backlog is moved aside before the next one's, so that it hides that."""
    rounds, lanes = itertools.count(), to.sender.queue._acknowledged
    for host in hosts:
        for value in values:
            await router.deliver(tick(host, value, [0]), 60)
        async with asyncio.timeout(20):
            while sum(one.items for one in lanes.costly) < len(values) * (hosts.index(host) + 1):
                await router.deliver(tick("ok", next(rounds), [0]), 60)
                await asyncio.sleep(0.02)


@pytest.mark.parametrize("recovering", ["0", "5"])
@pytest.mark.parametrize("kind", FAILURES)
async def test_who_recovers_is_found_behind_a_backlog_in_a_shared_side_line(
    tmp_path, narrow_view, kind, recovering
):
    async with sending(Picky, folder=tmp_path) as (router, to):
        to.trouble, to.odd = FAILURES[kind], {*"012345"}
        await crowd_side_lines(router, to, "012345", range(30))
        to.odd = to.odd - {recovering}
        await until(lambda: to.got[recovering, 0] == [*range(30)])
        to.trouble = None
        await until(lambda: has_all(to, range(30), 6) and not to.sender.queue)
        assert not to.stats.dropped


@pytest.mark.parametrize("seed", range(4))
async def test_data_that_moves_between_side_lines_keeps_its_order_through_restarts(
    tmp_path, narrow_view, seed
):
    rng, hosts, got, sent = random.Random(seed), "0123456", defaultdict(list), 20
    for run in range(8):
        async with sending(Picky, folder=tmp_path) as (router, to):
            to.trouble, to.odd = FAILURES["503"], {*hosts}
            if not run:
                await crowd_side_lines(router, to, hosts, range(sent))
            to.odd = rng.sample(hosts, 6) if run < 7 else ()
            for _ in range(rng.randint(3, 12)):
                await router.deliver(Batch.join([tick(h, sent, [0]) for h in hosts]), 60)
                await asyncio.sleep(0.03)
                sent += 1
            to.odd = hosts if run < 7 else ()
            await until(
                lambda: not to.sender.dispatcher._flights and (to.odd or not to.sender.queue)
            )
        for host in hosts:
            got[host] += to.got[host, 0]
    assert got == {host: [*range(sent)] for host in hosts}
    assert [*tmp_path.rglob("emptying")]


@pytest.mark.parametrize("kind", FAILURES)
async def test_others_are_soon_found_behind_the_backlogs_of_many(tmp_path, narrow_view, kind):
    """A wait that had grown even twice would outlast the test."""
    hosts = [f"bad{number}" for number in range(6)]
    async with sending(Picky, folder=tmp_path) as (router, to):
        to.trouble, to.odd = Unreachable("refused"), {*hosts, "0"}
        for value in range(30):
            await router.deliver(Batch.join([tick(host, value, [0]) for host in hosts]), 60)
        await router.deliver(tick("0", 0, [0]), 60)
    retry = {"multiplier": 1000, "max_interval": "1h"}
    async with sending(Picky, folder=tmp_path, retry=retry) as (router, to):
        to.trouble, to.odd = FAILURES[kind], hosts
        await until(lambda: to.got["0", 0])


def test_a_search_parts_a_sender_that_is_put_off_from_the_rest_of_its_group():
    line, waiting = SendingLine(PushSettings()), everybody(0, 11)
    for _ in range(2):
        answer(line, waiting, FAILURES["503"])
    for _ in range(20):
        for group in line.triage.groups:
            parts = [part for part in waiting.parts if line.triage.group_of(part) is group]
            is_odd = waiting.parts[0] in parts
            answer(line, waiting.with_parts(parts), FAILURES["put off"] if is_odd else None)
    assert line.triage.at_fault_since(0) == {waiting.parts[0][0].author}


def test_a_sender_that_was_moved_only_to_make_way_rests_after_each_failure():
    line, batch = SendingLine(PushSettings()), tick("odd", 0, [0])
    line.triage.hides_data = True
    for _ in range(6):
        answer(line, batch, FAILURES["503"])
    assert line.triage.is_own_failure(batch.parts, FAILURES["503"])
    assert line.triage.take_turn(batch.parts, ()) is None


async def test_what_was_rejected_just_before_a_stop_still_becomes_a_dead_letter(tmp_path):
    class Rejecting(Picky):
        async def send(self, batch):
            if any(one.resource["host.name"] == "bad" for one in points(batch)):
                raise BadData("not from that host")
            self.is_asked = True
            await super().send(batch)

    async with sending(Rejecting, folder=tmp_path) as (router, to):
        to.trouble, to.is_asked = asyncio.Event().wait, False
        await router.deliver(Batch.join([tick("bad", 0, [0]), tick("odd", 0, [0])]), 60)
        await until(lambda: to.is_asked)
    async with sending(Rejecting, folder=tmp_path) as (_, to):
        await until(lambda: not to.sender.queue)
        assert (to.got["odd", 0], to.sender.queue.dead_letters) == ([0], 1)


async def test_who_was_moved_aside_in_an_outage_is_not_named_and_loses_nothing(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(SideLines, "hides_data", lambda *_: True)
    async with sending(Picky, folder=tmp_path) as (router, to):
        to.trouble, to.odd = FAILURES["503"], {"odd", *"0123456789"}
        await router.deliver(everybody(0, 10), 60)
        await until(lambda: to.stats.errors["send_failed"] > 150)
        assert to.sender.queue.side_lines and not to.sender.status()["kept_apart"]
        to.trouble = None
        await until(lambda: has_all(to, [0], 10))


async def test_others_wait_out_one_timeout_and_not_one_for_each_step_of_the_search(tmp_path):
    waits = []

    async def hang():
        began = time.monotonic()
        try:
            await asyncio.Event().wait()
        finally:
            waits.append(time.monotonic() - began)

    async with sending(Picky, folder=tmp_path, timeout=2) as (router, to):
        to.trouble = hang
        await router.deliver(everybody(0, 200), 60)
        await until(lambda: has_all(to, [0], 200))
        assert len(waits) > 1 and sum(seconds > 1.9 for seconds in waits) == 1
        to.trouble = None
        await until(lambda: to.got["odd", 0] == [0])


@pytest.mark.parametrize("end", ["stop", "kill"])
async def test_a_request_that_hung_until_a_restart_is_not_made_again(tmp_path, end):
    folder, copy = tmp_path / "queue", tmp_path / "copy"
    async with sending(Picky, folder=folder, timeout=3600) as (router, to):
        to.trouble, to.parting_seconds = asyncio.Event().wait, 0
        await router.deliver(everybody(0, 100), 60)
        await until(lambda: any(folder.rglob("unanswered")))
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.sock*", "control*"))

    class StillPicky(Picky):
        trouble = staticmethod(asyncio.Event().wait)

    folder = copy if end == "kill" else folder
    async with sending(StillPicky, folder=folder, timeout=3600) as (router, to):
        await until(lambda: has_all(to, [0], 100) and to.sender.queue.side_lines)
        await router.deliver(tick("0", 1, [0]), 60)
        await until(lambda: not any(folder.rglob("unanswered")))


async def test_a_request_that_hangs_on_every_endpoint_costs_one_timeout():
    tries, got = [], []

    class Replica(Exporter[ReplicaSettings]):
        default_consumers = 2

        async def send(self, batch):
            hosts, began = [one.resource["host.name"] for one in points(batch)], time.monotonic()
            try:
                await asyncio.sleep(3600 if "odd" in hosts else 0)
            finally:
                tries.append(time.monotonic() - began)
            got.extend(hosts)

    retry = {"initial_interval": "5ms"}
    settings = {"endpoints": ["a", "b", "c"], "timeout": "2s", "retry_on_failure": retry}
    sender = Sender(build(Replica, settings), Signal.METRICS)
    sender.start()
    sender.offer(everybody(0))
    await until(lambda: sorted(got) == ["0", "1", "2"])
    assert sum(seconds > 1.9 for seconds in tries) == 1
    assert [one["state"] for one in sender.status()["endpoints"]] == [
        "failing",
        "active",
        "standby",
    ]
    await sender.stop(0)
