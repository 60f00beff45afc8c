"""A flooder during an outage, and what is left of a queue for the others. All data is simulated."""

import asyncio
import contextlib
import itertools
import random
import threading
import tracemalloc

import pytest

from racktel.engine.delivery import admission, shares
from racktel.engine.delivery.holdings import WHOLE, BacklogHolders, QueueHoldings
from racktel.engine.delivery.records import Mark
from racktel.errors import TryAgain
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from tests.engine.test_delivery import connect as connect
from tests.engine.test_disk_queue import (
    drained,
    dropped,
    labels,
    noise,
    queue_in,
    stored_bytes,
    until,
)
from tests.neighbours import requests as otlp
from tests.neighbours.tier import Server, Tier
from tests.otlp_data import logs
from tests.support import eventually, free_port, racktel

SIZE = 2**17
_numbers = itertools.count()


def data(host, job="1", peer="10.0.0.1", size=1000):
    text = noise(f"{host}/{job} {next(_numbers)}", size)
    batch = logs(text, resource={"host.name": host, "job.id": job})
    return Batch(batch.signal, batch.parts, {"client.address": peer} if peer else {})


def count(texts, sender):
    return sum(text.startswith(f"{sender} ") for text in texts)


async def flood(router, make):
    """How many were taken, and the refusal."""
    try:
        for number in range(1000):
            await router.deliver(make(number), 60)
    except TryAgain as error:
        return number, str(error)
    pytest.fail("nothing was refused")


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(shares, "_RETURN_SECONDS", 0)


@pytest.fixture
async def outage(tmp_path):
    async with queue_in(tmp_path, is_open=False, max_bytes=SIZE) as ends:
        yield ends


async def test_neighbours_that_come_after_a_flooder_get_in(outage, tmp_path):
    router, destination = outage
    taken, why = await flood(router, lambda _: data("n1", "bad"))
    assert "n1/bad" in why and stored_bytes(tmp_path) > 0.65 * SIZE
    for _ in range(3):
        for good in data("n1", "good"), data("n2"), data("n3", peer="10.0.0.3"):
            await router.deliver(good, 60)
            assert (await flood(router, lambda _: data("n1", "bad")))[0] == 0
    texts = await drained(destination)
    assert [count(texts, one) for one in ("n1/bad", "n1/good", "n2/1", "n3/1")] == [taken, 3, 3, 3]
    await router.deliver(data("n1", "bad"), 60)
    assert not dropped(destination)


async def test_on_a_node_several_flooders_leave_room_for_a_modest_neighbour(outage, monkeypatch):
    monkeypatch.setattr(shares, "is_node", lambda: True)
    router, _ = outage
    for job in [*"012345", "good"] * 2:
        await router.deliver(data("n1", job, size=10), 60)
    for _ in range(6):
        await flood(router, lambda n: data("n1", str(n % 6), size=300))
    for _ in range(5):
        await router.deliver(data("n1", "good", size=300), 60)


async def test_equal_senders_fill_the_queue_but_keep_its_bound(outage, tmp_path):
    await flood(outage[0], lambda n: data(f"n{n % 20}", peer=f"10.0.0.{n % 20}"))
    assert 0.88 * SIZE < stored_bytes(tmp_path) <= SIZE


@pytest.mark.parametrize("invent", [lambda n: data(f"h{n}"), lambda n: data("n1", f"j{n}")])
async def test_invented_names_share_one_share(outage, no_waiting, invent):
    router, _ = outage
    for _ in range(2):
        await router.deliver(data("n1", "known"), 60)
    assert "new senders at 10.0.0.1" in (await flood(router, invent))[1]
    late = data("n1", "late")
    with contextlib.suppress(TryAgain):
        await router.deliver(late, 60)
    await router.deliver(late, 60)  # it comes back under the same name, as no invented one does
    for number in range(1000, 1020):  # nor is it enough to send each of them again
        await flood(router, lambda n, name=number: invent(name + 100 * (n > 0)))
        await flood(router, lambda n, name=number: invent(name + 200 * (n > 0)))
    await router.deliver(data("n1", "known"), 60)
    await router.deliver(data("n2", peer="10.0.0.2"), 60)


async def test_a_name_does_not_become_known_by_having_two_scopes(outage):
    await outage[0].deliver(Batch.join([data("n1"), data("n1")]), 60)
    assert not outage[1].sender.queue._admission.shares._names.known


async def test_a_newcomer_that_keeps_trying_gets_a_share_of_its_own(
    outage, no_waiting, monkeypatch
):
    router, _ = outage
    await flood(router, lambda n: data("n1", f"j{n}"))
    await flood(router, lambda _: data("n1", "late"))
    assert "new senders" in (await flood(router, lambda _: data("n1", "late")))[1]
    monkeypatch.setattr(shares, "_KNOWN_SECONDS", 0)
    with contextlib.suppress(TryAgain):
        await router.deliver(data("n1", "late"), 60)
    await router.deliver(data("n1", "late"), 60)


async def test_names_that_are_used_in_turn_leave_room_for_other_hosts_and_peers(
    outage, monkeypatch
):
    router, _ = outage
    monkeypatch.setattr(shares, "_KNOWN_SECONDS", 0)
    assert "for n1," in (await flood(router, lambda n: data("n1", f"j{n % 20}", size=200)))[1]
    await router.deliver(data("n2"), 60)
    assert "for 10.0.0.1," in (await flood(router, lambda n: data(f"h{n % 2}", size=200)))[1]
    await router.deliver(data("n3", peer="10.0.0.3"), 60)


async def test_a_restart_gives_a_flooder_no_new_share(tmp_path):
    async with queue_in(tmp_path, is_open=False, max_bytes=SIZE) as (router, _):
        taken, _ = await flood(router, lambda _: data("bad"))
    async with queue_in(tmp_path, is_open=False, max_bytes=SIZE) as (router, _):
        assert (await flood(router, lambda _: data("bad")))[0] == 0
        await router.deliver(data("good"), 60)
    (path,) = tmp_path.glob("**/acknowledged/holders")
    for damaged in "", "[1]", '{"bound": [], "spans": 7}':
        path.write_text(damaged)
        async with queue_in(tmp_path, is_open=False, max_bytes=SIZE) as (router, _):
            await router.deliver(data("good"), 60)
    async with queue_in(tmp_path, max_bytes=SIZE) as (router, destination):
        texts = await drained(destination)
        assert (count(texts, "bad/1"), count(texts, "good/1")) == (taken, 4)


async def test_polled_data_does_not_take_what_a_flooder_left(outage):
    router, destination = outage
    await flood(router, lambda _: data("bad"))
    for _ in range(60):
        router.offer(data("own", peer=""))
    await until(lambda: dropped(destination))
    for _ in range(3):
        await router.deliver(data("good"), 60)


async def test_a_relays_request_goes_by_whose_most_of_it_is(outage):
    router, destination = outage
    await flood(router, lambda _: data("bad"))

    def relayed(bad, good):
        one = data("bad", size=bad)
        return one.with_parts([*one.parts, *data("good", size=good).parts])

    await router.deliver(relayed(10, 500), 60)
    with pytest.raises(TryAgain, match="bad/1"):
        await router.deliver(held := relayed(1000, 10), 60)
    await drained(destination)
    await router.deliver(held, 60)
    assert count(await drained(destination), "good/1") == 2 and not dropped(destination)


async def test_a_queue_that_gives_way_drops_only_the_flooders_part(outage):
    router, destination = outage
    destination.sender.gives_way = True
    while not await router.deliver(data("bad"), 60):
        pass
    one = data("bad", size=50_000)
    told = await router.deliver(one.with_parts([*one.parts, *data("good").parts]), 60)
    assert told.items == 1 and count(await drained(destination), "good/1") == 1
    losses = [(one["sender"], one["dropped"]) for one in destination.stats.losses.worst(9)]
    assert losses == [("bad/1", {"queue_full": 2})]


async def test_a_blocked_flooder_waits_alone(tmp_path):
    async with queue_in(tmp_path, False, max_bytes=SIZE, block_on_overflow=True) as (router, to):
        to.sender.blocks = False
        await flood(router, lambda _: data("bad"))
        to.sender.blocks = True
        blocked = asyncio.create_task(router.deliver(data("bad"), 60))
        await router.deliver(data("good"), 60)
        assert not blocked.done()
        await drained(to)
        assert await blocked is None


async def crowd(router, batches):
    """Their deliveries, once each is queued or refused."""
    tasks = []
    for batch in batches:
        tasks.append(asyncio.create_task(router.deliver(batch, 60)))
        for _ in range(5):
            await asyncio.sleep(0)
    return tasks


async def test_a_memory_queue_has_shares_too(connect):
    router, destination = connect({"sending_queue": {"max_bytes": SIZE}})
    destination.open.clear()
    tasks = await crowd(router, [*(data("bad") for _ in range(80)), data("good")])
    destination.open.set()
    *bad, good = await asyncio.gather(*tasks, return_exceptions=True)
    assert good is None and 30 < bad.count(None) < 50 and "bad/1" in str(bad[-1])
    assert not connect.senders[0].queue._held


async def test_so_has_the_memory_in_front_of_a_slow_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(admission, "MAX_STAGED_BYTES", SIZE)
    async with queue_in(tmp_path) as (router, destination):
        stuck = threading.Event()
        destination.sender.queue._writer.call(stuck.wait, 60)
        tasks = await crowd(router, [*(data("bad") for _ in range(80)), data("good")])
        stuck.set()
        *bad, good = await asyncio.gather(*tasks, return_exceptions=True)
        assert good is None and "too slow" in str(bad[-1])


@pytest.mark.parametrize("peers", [1, 1000])
@pytest.mark.parametrize("on_disk", [False, True])
async def test_a_flood_with_no_sender_to_refuse_spares_the_own_readings(
    outage, connect, on_disk, peers
):
    router, destination = outage if on_disk else connect({"sending_queue": {"max_bytes": SIZE}})
    destination.sender = router.routes[Signal.LOGS][0].senders[0]
    destination.open.clear()
    router.offer(data("own", peer=""))
    for number in range(300):
        router.offer(data("bad", peer=f"10.1.{number % peers}"))
        if number % 30 == 0:
            router.offer(data("own", peer=""))
            await asyncio.sleep(0.06 * on_disk)  # so that some of it is written
    destination.open.set()
    texts = await drained(destination)
    assert count(texts, "own/1") == 11 and count(texts, "bad/1") > 25
    (loser,) = destination.stats.losses.worst(9)
    assert loser["sender"] == "bad/1"
    assert loser["dropped"] == {"queue_full": 300 - count(texts, "bad/1")}


async def test_a_huge_scrape_target_spares_the_others(outage):
    router, destination = outage
    for _ in range(5):
        await router.offer_foreign(data("n1", "scrape", peer=""), "small")
        for _ in range(40):
            await router.offer_foreign(data("n1", "scrape", peer="", size=1500), "huge")
    assert sum(len(text) < 2500 for text in await drained(destination)) == 5


async def test_a_lone_polled_sender_still_loses_its_oldest(outage):
    router, destination = outage
    batches = [data("udp") for _ in range(200)]
    for batch in batches:
        router.offer(batch)
    await until(lambda: dropped(destination))
    kept = labels(await drained(destination))
    assert len(kept) > 80 and kept[-1] == f"udp/1 {next(_numbers) - 1}"


def test_the_books_stay_small_and_keep_the_flooder():
    held, flooder = QueueHoldings(), shares.Account(shares.Level.SENDER, "p", "bad")
    backlog, senders = BacklogHolders(held, Mark(40_000, 2**63, 2**63)), 40_000
    tracemalloc.start()
    for number in range(senders):
        owners = {flooder: 0.5, shares.Account(shares.Level.SENDER, "p", f"h{number}"): 0.5}
        backlog.add(owners, WHOLE // senders, number + 1)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert size < 6 * 2**20 and held[flooder] == pytest.approx(WHOLE / 2)
    backlog.release(senders)
    assert not held


def test_on_the_tiers_as_shipped(processes):
    """Only the queues are made small. The cluster tier's backend is down, so both fill."""
    arrived, port = [], free_port()
    small = {
        "sending_queue": {"max_bytes": "256KiB"},
        "retry_on_failure": {"max_interval": "200ms"},
    }
    overlay = {"exporters": {"otlp_http/backend": small | {"compression": "none"}}}
    cluster = Tier(processes, "cluster", 400, overlay, {}, BACKEND=f"http://127.0.0.1:{port}")
    uplink = f"http://127.0.0.1:{cluster.ports['http']}"
    node = Tier(
        processes, "node", 400, {"exporters": {"otlp_http/cluster": small}}, {}, CLUSTER=uplink
    )

    def send(tier, host, text):
        return tier.post("/v1/traces", otlp.request(host, otlp.scope(otlp.span(text))))

    def fill(tier):
        return not all(
            send(tier, "bad", random.randbytes(2000).hex()) == "ok" for _ in range(20)
        ) and not any(send(tier, "bad", "x" * size) == "ok" for size in (2000, 200, 20) * 5)

    for tier in cluster, node:
        tier.wait_until_ready()
        eventually(lambda tier=tier: fill(tier))
        for number in range(20):
            assert send(tier, "good", f"[{tier.name} {number}]") == "ok"
        assert send(tier, "bad", "x" * 2000).startswith("503")
        status = racktel("status", f"127.0.0.1:{tier.ports['status']}")
        assert status.returncode == 1 and "bad is over its share" in status.stdout
        losses = [one for part in tier.get("/status")["components"] for one in part["losses"]]
        assert {one["sender"] for one in losses if one["refused"]} == {"bad"}
    with contextlib.closing(Server(lambda _, body: arrived.append(body) or b"", port)):
        wanted = [f"[{tier} {n}]".encode() for tier in ("cluster", "node") for n in range(20)]
        eventually(lambda: all(one in b"".join(arrived) for one in wanted))
