import asyncio
import contextlib
import gc
import threading
import time
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import load
from racktel.caching import shrink_caches
from racktel.component import headroom as measuring
from racktel.component.budget import BUDGET, Claim, Pool
from racktel.component.growth import Owner
from racktel.component.headroom import MIB, Headroom, Misfit, OverShare
from racktel.component.senders import TARGET
from racktel.component.slicing import Needs, slicing
from racktel.errors import TooLarge, TryAgain
from racktel.model.batch import Batch
from racktel.model.resource import Resource
from racktel.model.signal import Signal
from racktel.system.turns import finish, mark_as_bulk, take_turn
from tests.component.test_passing_names import job_begins, labels  # noqa: F401
from tests.neighbours import requests as otlp


def fill(pool, peer, size):
    """Takes until it is refused."""
    with contextlib.suppress(TryAgain):
        while True:
            pool.take(Claim(peer), size)


def test_a_flood_leaves_room_for_small_requests_and_then_for_other_peers():
    pool = Pool(128 * MIB)
    fill(pool, "flood", 4 * MIB)
    assert pool.held == 112 * MIB
    pool.take(Claim("flood"), 10_000)
    fill(pool, "flood", 10_000)
    pool.take(Claim("other"), MIB)
    assert pool.held <= pool.capacity


async def test_a_stalled_body_gives_way_to_one_that_has_arrived():
    pool = Pool(10 * MIB)

    async def stall():
        with Claim("peer") as claim:
            claim.began -= 2
            async with claim.receiving(0):
                claim.hold(pool, 9 * MIB)
                await asyncio.Event().wait()

    stalled = asyncio.create_task(stall())
    await asyncio.sleep(0)
    with Claim("peer") as claim:
        claim.hold(pool, 5 * MIB)
        with pytest.raises(TryAgain, match="too slowly"):
            await stalled
        assert pool.held == 5 * MIB
    assert pool.held == 0


@pytest.fixture
def memory(monkeypatch):
    """A simulated process of 80 MiB under a limit of 480, whose size the test sets."""
    size = [80 * MIB]
    monkeypatch.setattr(measuring, "resident_bytes", lambda: size[0])
    monkeypatch.setattr(measuring.heap, "give_back", lambda: None)
    headroom = BUDGET.follow(Headroom(480 * MIB, 384 * MIB, 1e-9))
    yield size
    BUDGET.unfollow(headroom)
    assert BUDGET.promised == BUDGET.pool.held == 0


def send(sender, mib, memory=None, new=True):
    with Claim("127.0.0.1") as claim:
        claim.sender = sender
        claim.charge(int(mib * MIB), new)
        if memory:
            claim.expect_growth(int(mib * MIB))
            memory[0] += int(mib * MIB)


def test_the_sender_that_made_it_grow_is_refused_first_and_named(memory):
    with pytest.raises(OverShare, match="the series of greedy have taken 2.. MiB"):
        for _ in range(400):
            send("greedy", 1, memory)
    send("modest", 40)
    memory[0] = 90 * MIB  # its series have expired
    send("greedy", 100)
    with pytest.raises(TooLarge, match="300 MiB of memory, and one request may take 228"):
        send("modest", 300)


def test_a_large_request_is_not_retried_for_as_long_as_series_hold_the_memory(memory, monkeypatch):
    monkeypatch.setattr(measuring, "_IN_VAIN_SECONDS", 0)
    memory[0] = 300 * MIB  # such as a queue, which drains
    with pytest.raises(TryAgain, match="memory is short"):
        send("relay", 80)
    memory[0] = 80 * MIB
    send("greedy", 220, memory)
    with pytest.raises(TooLarge, match="only smaller requests fit"):
        send("relay", 80)
    send("relay", 40)


def test_a_shortage_is_not_blamed_on_the_largest_of_many_small_senders(memory):
    send("modest", 3, memory)
    memory[0] = 400 * MIB
    assert BUDGET.status()["shortage"].endswith("limit of 480")


def test_a_shortage_that_ended_does_not_count_towards_the_next(memory, monkeypatch):
    send("greedy", 220, memory)
    with pytest.raises(TryAgain):
        send("relay", 80)
    monkeypatch.setattr(measuring, "_IN_VAIN_SECONDS", 1e-9)
    send("relay", 1)
    with pytest.raises(TooLarge):
        send("relay", 80)
    memory[0] -= 60 * MIB
    send("relay", 80)
    memory[0] += 60 * MIB
    with pytest.raises(TryAgain):
        send("relay", 80)


def test_one_requests_retries_do_not_count_against_another_from_its_address(memory, monkeypatch):
    def undecoded(mib):
        with Claim("127.0.0.1") as claim:
            claim.raise_to(mib * MIB)

    send("greedy", 220, memory)
    monkeypatch.setattr(measuring, "_IN_VAIN_SECONDS", 1e-9)
    for mib, refusal in (80, TryAgain), (80, TooLarge), (120, TryAgain), (120, TooLarge):
        with pytest.raises(refusal):
            undecoded(mib)


def test_a_large_request_is_not_retried_for_ever_whatever_holds_the_memory(memory, monkeypatch):
    monkeypatch.setattr(measuring, "_IN_VAIN_ANYHOW_SECONDS", 0)
    memory[0] = 110 * MIB  # such as libraries, loaded since the start
    with pytest.raises(TooLarge, match="only smaller requests fit"):
        send("relay", 220)
    send("relay", 110)


def test_a_relay_is_not_left_retrying_the_small_requests_of_a_greedy_sender(memory, monkeypatch):
    monkeypatch.setattr(measuring, "_IN_VAIN_SECONDS", 0)
    send("greedy", 220, memory)
    send("modest", 25, memory)
    send("bystander", 8, memory)
    memory[0] = 385 * MIB
    with pytest.raises(TooLarge, match="the series of greedy .* no more fits"):
        send("greedy", 0.1)
    with pytest.raises(TooLarge, match="the series of modest"):
        send("modest", 0.1)
    send("newcomer", 0.1)
    send("bystander", 0.1)
    send("greedy", 0.1, new=False)
    memory[0] = 410 * MIB  # known layouts under new resources take memory too
    with pytest.raises(TooLarge):
        send("greedy", 0.1, new=False)
    send("newcomer", 0.1)


def test_invented_names_cannot_shut_out_a_known_sender_whose_layout_was_forgotten(
    memory, monkeypatch
):
    monkeypatch.setattr(measuring, "_IN_VAIN_SECONDS", 0)
    for _ in range(2):
        send("steady", 3)
    with pytest.raises(Misfit) as refusal:  # no 413, since it may be a new job
        for number in range(1000):
            send(f"invented {number}", 1, memory)
    assert not refusal.value.will_last
    send("steady", 3)


def test_who_is_still_served_as_memory_runs_out(memory):
    def served():
        attempts = {
            "large": lambda: send("a", 20, new=False),
            "new names": lambda: send(f"b{memory}", 1),
            "modest new names": lambda: send(f"c{memory}", 0.1),
            "new series": lambda: send("a", 0.1),
            "known series": lambda: send("a", 0.1, new=False),
            "own": lambda: BUDGET.headroom.admit_own(100_000),
        }
        for name, attempt in attempts.items():
            with contextlib.suppress(TryAgain):
                attempt()
                yield name

    counts = []
    in_order = ["large", "new names", "modest new names", "new series", "known series", "own"]
    for used in 300, 400, 440, 450, 460, 470, 481, 300:
        memory[0] = used * MIB
        names = list(served())
        assert names == in_order[6 - len(names) :]
        counts.append(len(names))
    assert counts == [6, 5, 4, 3, 2, 1, 0, 6]


def test_all_garbage_is_collected_only_once_everybody_has_been_refused_for_a_while(
    memory, monkeypatch
):
    monkeypatch.setattr(measuring.heap, "collect_all", lambda: memory.__setitem__(0, 90 * MIB))
    monkeypatch.setattr(measuring, "_REFUSING_SECONDS", 3600)
    memory[0] = 470 * MIB
    for _ in range(3):
        with pytest.raises(TryAgain):
            send("a", 0.1)
    monkeypatch.setattr(measuring, "_REFUSING_SECONDS", 0)
    BUDGET.headroom._next_relief = 0
    send("a", 0.1)
    assert memory == [90 * MIB]


@pytest.mark.parametrize("body_mib", [1, 15])
def test_many_bodies_that_arrive_at_once_leave_room_for_a_small_request(memory, body_mib):
    memory[0] = 384 * MIB
    with contextlib.ExitStack() as arriving, contextlib.suppress(TryAgain):
        for _ in range(500):
            arriving.enter_context(Claim("flood")).charge_arriving(MIB // 4, 4 * body_mib * MIB)
            memory[0] += MIB // 4
    assert memory[0] <= (432 if body_mib == 1 else 384) * MIB
    send("neighbour", 0.5, new=False)


def test_requests_in_flight_cannot_be_promised_the_same_memory(memory):
    memory[0] = 200 * MIB
    with Claim("a") as first:
        first.charge(100 * MIB)
        with pytest.raises(TryAgain, match="in flight"):
            send("b", 100)
    send("b", 100)


async def test_long_work_takes_turns_with_other_peers_and_smaller_work():
    order = []

    async def work(name, peer, size, steps):
        for _ in range(steps):
            await take_turn(peer, size)
            order.append(name)
            time.sleep(0.021)

    hogs = [work("hog", "a", 50 * MIB, 3) for _ in range(5)]
    await asyncio.gather(*hogs, work("small", "a", MIB, 1), work("other", "b", 90 * MIB, 1))
    assert {"small", "other"} <= set(order[:4])


async def test_many_bulk_exports_together_get_no_more_turns_than_one_ordinary():
    order = []

    async def work(name, steps):
        if name == "bulk":
            mark_as_bulk()
        for _ in range(steps):
            await take_turn()
            order.append(name)
            time.sleep(0.006)

    bulk = [asyncio.create_task(work("bulk", 3)) for _ in range(12)]
    asyncio.get_running_loop().call_soon(bulk[5].cancel)
    await asyncio.gather(work("ordinary", 5), *bulk, return_exceptions=True)
    assert order[:16].count("ordinary") == 5 and order.count("bulk") == 33


async def test_own_work_in_tiny_steps_does_not_wait_for_a_peer_at_each():
    hog_steps = 0

    async def hog():
        nonlocal hog_steps
        while True:
            await take_turn("a", 50 * MIB)
            hog_steps += 1
            time.sleep(0.005)

    other = asyncio.create_task(hog())
    while hog_steps < 10:
        await asyncio.sleep(0)
    for _ in range(1000):
        await take_turn()
    other.cancel()
    assert hog_steps < 100


def test_a_refused_request_is_freed_at_once(memory):
    memory[0] = 380 * MIB

    def refused():
        body = threading.Event()  # anything that a weak reference can watch
        try:
            send("greedy", 60)
        except TryAgain:
            return weakref.ref(body)

    gc.disable()
    try:
        assert refused()() is None
    finally:
        gc.enable()


async def test_a_flood_of_names_leaves_room_for_modest_newcomers_and_real_jobs(memory, labels):  # noqa: F811
    memory[0] = 385 * MIB
    with pytest.raises(Misfit):
        for number in range(100):
            send(f"invented{number}", 3, memory)
    memory[0] += 8 * MIB  # of something else
    send("modest", 0.1)
    labels.process(job_begins("n1", "7"))
    send("n1/7", 3)
    with pytest.raises(Misfit):
        send("n1/8", 3)


def test_a_scraped_page_does_not_answer_for_another_of_its_host_and_job(memory):
    def scrape(target, layout):
        about = {"host.name": "n1", "service.name": "prometheus", "service.instance.id": target}
        part = Resource.of(about), layout.frame(np.zeros(layout.count, np.uint64), 1)
        with Claim(target) as claim:
            batch = Batch(Signal.METRICS, [part], {TARGET: target})
            finish(slicing(batch, Needs(True, True, False), claim))
            return claim.sender

    greedy = scrape("http://n1:9100/metrics", load.layout(901))
    send(greedy, 220, memory)
    memory[0] = 380 * MIB
    with pytest.raises(OverShare, match="n1:9100"):
        scrape("http://n1:9100/metrics", load.layout(902))
    assert scrape("http://n1:9400/metrics", load.layout(903)) != greedy


def test_growth_is_held_against_who_brings_new_series_and_not_the_largest(memory):
    report = load.layout(900)

    def relay(*parts):
        with Claim("relay") as claim:
            claim.sender = "largest"
            slices = finish(slicing(Batch(Signal.METRICS, parts), Needs(True, True, False), claim))
            slices.mark_compiled()
            return claim.sender, slices.growth > 0

    def part(host, layout):
        return Resource.of({"host.name": host}), layout.frame(np.zeros(layout.count, np.uint64), 1)

    assert relay(part("steady", report)) == ("steady", True)
    assert relay(part("steady", report)) == ("largest", False)
    assert relay(part("steady", report), part("greedy", load.layout(9, "x"))) == ("greedy", True)
    assert relay(part("twin", report)) == ("twin", True)


@pytest.mark.parametrize("ranks", [20, 2000])
@pytest.mark.parametrize("known_by", ["user", "job", "host"])
def test_many_steady_senders_of_one_owner_leave_room_for_others(memory, known_by, ranks):
    def send_as(owner, number, mib):
        names = {
            "user": {"host.name": f"n{number}", "service.name": f"rank{number}"},
            "job": {"host.name": f"n{number}", "job.id": str(owner)},
            "host": {"host.name": f"n{owner}", "service.name": f"rank{number}"},
        }
        resource = Resource.of(names[known_by])
        with Claim("127.0.0.1") as claim:
            claim.sender = "/".join(resource.author)
            claim.owner = claim.owner_behind(
                resource.sent_by(owner) if known_by == "user" else resource
            )
            claim.charge(int(mib * MIB), True)
            claim.expect_growth(int(mib * MIB))
            memory[0] += int(mib * MIB)

    refusals = []
    for turn in range(3000):
        try:
            send_as(666, turn % ranks, 1)
        except Misfit as refusal:
            refusals.append(str(refusal))
    assert "666 have taken" in refusals[-1] or (known_by, ranks) == ("host", 2000)
    send_as(7, 0, 0.1)
    if (known_by, ranks) != ("host", 2000):  # a host's senders that took little are not refused
        send_as(8, 0, 20)
        memory[0] = 390 * MIB
        assert "666 has taken most" in BUDGET.status()["shortage"]


def _run_on_n1(memory, service, program):
    """As an old node relays it: with no uid."""
    resource = Resource.of({"host.name": "n1", "service.name": service})
    with Claim("10.0.0.1") as claim:
        claim.sender, claim.owner = f"n1/{service}", claim.owner_behind(resource, program)
        claim.charge(MIB, True)
        claim.expect_growth(MIB)
        memory[0] += MIB


def _fill_n1s_share(memory):
    with pytest.raises(Misfit, match="of n1 have taken"):
        for turn in range(400):
            _run_on_n1(memory, f"rank{turn % 20}", "app/flood")


def test_one_programs_many_names_do_not_use_up_the_share_of_its_hosts_others(memory):
    _fill_n1s_share(memory)
    for _ in range(12):
        _run_on_n1(memory, "backup", "backup/files")


def test_one_programs_many_names_are_waited_for_once(memory, monkeypatch):
    _fill_n1s_share(memory)
    later = time.monotonic() + 11
    monkeypatch.setattr(time, "monotonic", lambda: later)
    for rank in range(20):
        with pytest.raises(TooLarge, match="until series expire"):
            for _ in range(9):  # growth has faded a little
                _run_on_n1(memory, f"rank{rank}", "app/flood")
    with pytest.raises(TooLarge, match="until series expire"), Claim("10.0.0.1") as claim:
        claim.sender = "n1/unheard"  # in a relay's large request, whose series are not yet known
        claim.charge(150 * MIB, True)


def test_one_greedy_sender_does_not_use_up_the_share_of_its_owners_others(memory):
    def send_as(name):
        with Claim("127.0.0.1") as claim:
            claim.sender, claim.owner = name, Owner("uid 0", is_shared=False)
            claim.charge(MIB, True)
            claim.expect_growth(MIB)
            memory[0] += MIB

    with pytest.raises(Misfit, match="greedy"):
        for _ in range(400):
            send_as("greedy")
    for _ in range(5):
        send_as("backup")


def test_steady_series_do_not_count_as_new_once_the_caches_have_forgotten_them(memory):
    def report(prefix):
        batch = Batch.decode(Signal.METRICS, otlp.many_series("n1", 1200, prefix))
        with Claim("127.0.0.1") as claim:
            finish(slicing(batch, Needs(True, True, False), claim)).mark_compiled()

    for _ in range(4):
        report("steady.")
    shrink_caches(0)
    gc.collect()
    memory[0] = 400 * MIB
    BUDGET.headroom._growth.by_owner["n1"] = 200 * MIB
    BUDGET.headroom._growth.by_sender["n1"] = 10 * MIB
    with pytest.raises(Misfit, match="series of n1"):
        report("fresh.")
    report("steady.")


def test_a_sender_that_took_little_is_not_named_when_its_large_request_just_misses(memory):
    memory[0] = 340 * MIB
    send("steady", 4, memory)
    send("newcomer", 29.5)
    with pytest.raises(Misfit, match="memory is short"):
        send("steady", 29.5)


@pytest.fixture
def reporter(memory):
    """Beside a gRPC listener, so that known series are refused from 400 MiB on."""

    def report(host, count=2, prefix="", **more):
        batch = Batch.decode(Signal.METRICS, otlp.many_series(host, count, prefix, **more))
        with Claim("127.0.0.1") as claim:
            finish(slicing(batch, Needs(True, True, False), claim)).mark_compiled()

    with BUDGET.keeping_room_for(SimpleNamespace(largest=16 * MIB, may_hold=0)):
        yield report


@pytest.mark.parametrize("count", [2, 1200])
def test_memory_that_nobody_was_charged_for_does_not_shut_out_steady_senders(
    memory, reporter, count
):
    for _ in range(2):
        reporter("steady", count, "kept.")
    memory[0] = 420 * MIB
    reporter("new job")
    for number in range(1000):  # a flood uses up the allowance for new series
        with contextlib.suppress(TryAgain):
            reporter(f"invented{number}", 20)
    with pytest.raises(TryAgain):
        reporter("invented", 20)
    for _ in range(50):
        shrink_caches(0)
        gc.collect()
        reporter("steady", count, "kept.")
    memory[0] = 460 * MIB
    with pytest.raises(TryAgain):
        reporter("steady", count, "kept.")


def test_a_large_job_goes_on_reporting_once_a_flood_has_filled_the_room(memory, reporter):
    for _ in range(3):
        reporter("large", 20_000, "kept.")
    BUDGET.headroom._growth.by_sender["large"] = 50 * MIB
    memory[0] = BUDGET.headroom.soft_limit + 25 * MIB
    for number in range(3):
        BUDGET.headroom._next_relief = 0
        with pytest.raises(Misfit):
            reporter("flood", 20_000, f"{number}.")
        gc.collect()
        reporter("large", 20_000, "kept.")
    with pytest.raises(Misfit):
        reporter("large", 20_000, "fresh.")


def test_a_flood_and_a_known_sender_leave_some_of_the_allowance_to_a_new_job(memory, reporter):
    for _ in range(2):
        reporter("known", 2, "kept.")
    memory[0] = 420 * MIB
    refused = Counter()
    for number in range(1000):
        for host, prefix in (f"invented{number}", ""), ("known", f"{number}."):
            try:
                reporter(host, 20, prefix)
            except TryAgain:
                refused[host[:5]] += 1
    assert refused.keys() == {"inven", "known"}
    reporter("n1", job_id="7")


def test_requests_in_flight_borrow_little_of_the_room_for_grpc(memory, reporter):
    memory[0] = 420 * MIB
    with contextlib.ExitStack() as flood:
        with pytest.raises(TryAgain):
            for _ in range(7):
                flood.enter_context(Claim("127.0.0.1")).charge(MIB)
        send("neighbour", 0.01, new=False)
