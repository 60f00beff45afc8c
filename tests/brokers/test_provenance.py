"""Names in the data neither hide a flood nor make a bystander part of it. Data is simulated."""

import contextlib
import itertools
import random
import time
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from racktel.brokers import crowding, known_hosts, overruns, siding
from racktel.brokers.backlogs import Backlogs
from racktel.brokers.bystanders import Bystanders
from racktel.brokers.crowding import Breadth, Party
from racktel.brokers.known_hosts import KnownHosts, save_hosts
from racktel.brokers.portions import surveying
from racktel.brokers.provenance import Provenance
from racktel.brokers.unsettled import Envelope, Portion
from racktel.component.accounts import WITNESSES
from racktel.component.budget import Claim
from racktel.model.signal import Signal
from racktel.processors.resourcedetection import ResourceDetectionProcessor
from racktel.system.turns import finish
from racktel.testing import build
from tests.brokers.line import Line, Slow, good, make_quick, of, one, receiving
from tests.brokers.servers import until
from tests.otlp_data import logs

LIMITS = {"max_siding_bytes": 200_000, "max_backlog_bytes": 20_000}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    make_quick(monkeypatch)


def by(user, body):
    """As docs/architecture.md says that a node marks it."""
    request = ExportLogsServiceRequest.FromString(body)
    request.resource_logs[0].resource.MergeFromString(b"\x8d\xd3\x0e" + user.to_bytes(4, "little"))
    return request.SerializeToString()


def old(host, number):
    return one(host, f"bad {number}", age=10**6 - 5 * number)


async def through(bodies, folder, count, known=()):
    """The line must empty while the siding does not drain."""
    line, outlet = Line(), Slow(0)
    async with receiving(line, outlet, folder, **LIMITS) as receiver:
        for host in known:
            line.publish(one(host, "earlier"))
            await until(lambda: line.is_empty, receiver)
        line.publish(*bodies)
        await until(lambda: line.is_empty, receiver)
        outlet.allowance, outlet.seconds = 10**6, 0
        dropped = receiver.stats.dropped
        await until(lambda: len(outlet.texts) + dropped.total() >= count + len(known), receiver)
    assert dropped["overflow", Signal.LOGS] == 4000 - len(of(outlet, "bad")) > 0
    return outlet


INVENTIONS = {
    "a script, fifty hosts": lambda n: old(f"x{n % 50}", n),
    "a script, ever new hosts": lambda n: old(f"x{n}", n),
    "a script, one host after another": lambda n: old(f"x{n // 100}", n),
    "through a relay": lambda n: (old(f"x{n % 50}", n), "relay r1"),
    "a user behind a relay": lambda n: (by(2001, old(f"x{n % 50}", n)), "relay r1"),
    "a node's user, real hosts": lambda n: (by(2001, old(f"k{n % 50}", n)), "node n2"),
}


@pytest.mark.parametrize("flood", INVENTIONS)
@pytest.mark.parametrize("names_have_lasted", [False, True])
async def test_whoever_invents_hosts_has_one_backlog(
    flood, names_have_lasted, tmp_path, monkeypatch
):
    if names_have_lasted:
        monkeypatch.setattr("racktel.brokers.crowding.LASTING_SECONDS", 0)
    monkeypatch.setattr(known_hosts, "LASTING_SECONDS", 60 * ("real" not in flood))
    known = [f"k{number}" for number in range(50)] * ("real" in flood)
    bodies = (
        body
        for n in range(4000)
        for body in [(good(n // 50), "node n1")] * (n % 50 == 0) + [INVENTIONS[flood](n)]
    )
    assert of(await through(bodies, tmp_path, 4080, known), "good") == list(range(80))


@pytest.mark.parametrize(
    "flood, mate",
    [
        (lambda n: one(f"x{n}", f"bad {n}"), lambda n: (one(f"m{n}", f"mat {n}"), "relay r1")),
        (
            lambda n: (by(2001, one("n2", f"bad {n}")), "node n2"),
            lambda n: (by(2002, one("n2", f"mat {n}")), "node n2"),
        ),
        (
            lambda n: (by(0, one("n2", f"bad {n}", f"{n}")), "node n2"),
            lambda n: (by(0, one("n3", f"mat {n}", f"{n}")), "node n3"),
        ),
        (lambda n: one("n2", f"bad {n}"), lambda n: (by(2002, one("n2", f"mat {n}")), "node n2")),
    ],
    ids=["as new and as small", "the same names", "the same uid elsewhere", "its name is taken"],
)
async def test_a_bystander_that_only_its_provenance_sets_apart_loses_nothing(
    flood, mate, tmp_path, monkeypatch
):
    monkeypatch.setattr(known_hosts, "LASTING_SECONDS", 60)
    bodies = (
        body
        for n in range(4000)
        for body in [flood(n), *[(good(n), "node n1"), mate(n)] * (n % 100 == 0)]
    )
    assert of(await through(bodies, tmp_path, 4080), "mat") == list(range(0, 4000, 100))


async def test_two_users_under_one_name_in_one_message_are_told_apart(tmp_path):
    def body(n):
        mate = by(2002, one("n2", f"mat {n}")) * (n % 100 == 0)
        own = by(2001, one("n2", f"bad {n}"))
        return (mate + own if n % 200 else own + mate), "node n2"

    bodies = (b for n in range(4000) for b in [body(n), *[good(n)] * (n % 100 == 0)])
    assert of(await through(bodies, tmp_path, 4080), "mat") == list(range(0, 4000, 100))


async def test_the_others_pass_a_relays_backlog_of_known_hosts_and_it_all_arrives(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("racktel.brokers.crowding.LASTING_SECONDS", 0)
    line, outlet = Line(), Slow(0)
    async with receiving(line, outlet, tmp_path, max_backlog_bytes=20_000) as receiver:
        for number in range(100):
            line.publish((one(f"k{number % 50}", "earlier"), "relay r1"))
            await until(lambda: line.is_empty, receiver)
        for n in range(1000):
            line.publish((old(f"k{n % 50}", n), "relay r2"), *[good(n)] * (n % 50 == 0))
        await until(lambda: line.is_empty, receiver)
        assert len(of(outlet, "good")) == 20 and len(of(outlet, "bad")) < 500
        outlet.allowance, outlet.seconds = 10**6, 0
        await until(lambda: len(outlet.texts) >= 1120, receiver)
    assert sorted(of(outlet, "bad")) == list(range(1000))


def test_a_light_provenance_is_spared_even_if_the_floods_own_small_names_block_the_line():
    party, judge = Party(Breadth.NEW_NAMES, "new names"), Bystanders()

    def is_spared(name, size, collector):
        portion = Portion((Signal.LOGS, ("n2", name)), (0, 0), size=size)
        portion.provenance = Provenance(collector)
        judge.note(party, portion)
        return judge.includes_any(party, [portion], is_blocked=True)

    for number in range(2000):
        spared = is_spared("big", 1000, "relay r1"), is_spared(f"x{number % 100}", 1000, "relay r1")
    assert not any(spared) and is_spared("x1", 1000, "relay r2")


@pytest.mark.parametrize(
    "lags, user, is_known",
    [
        ([0, 0], None, True),
        ([0], None, False),
        ([3600, 3605], None, True),  # a wrong clock
        ([86400, 50000, 9000], None, False),
        ([0, 0, 0], 2001, False),
    ],
)
def test_a_host_is_known_once_its_own_data_has_kept_pace_for_a_minute(
    lags, user, is_known, tmp_path, monkeypatch
):
    monkeypatch.setattr(known_hosts, "LASTING_SECONDS", 60)
    hosts, author, began = KnownHosts(), (Signal.LOGS, ("n1", "")), time.time()
    for minute, lag in enumerate(lags):
        now = began + 61 * minute
        clock = SimpleNamespace(time=lambda now=now: now, monotonic=lambda now=now: now)
        monkeypatch.setattr(known_hosts, "time", clock)
        assert hosts.wants_to_see([author])
        hosts.note([Portion(author, (0, 0), user=user, is_live=not lag, time=now - lag)])
    save_hosts(tmp_path / "hosts", hosts.take_update() or {})
    (restarted := KnownHosts()).load(tmp_path / "hosts")
    assert ("n1" in restarted) == is_known


@pytest.mark.parametrize("content", [b"", b"[" * 10**5, b'{"format": 2, "hosts": {"n1": 1}}'])
def test_an_unsound_file_of_hosts_only_means_that_none_is_known(content, tmp_path):
    (tmp_path / "hosts").write_bytes(content)
    (hosts := KnownHosts()).load(tmp_path / "hosts")
    assert "n1" not in hosts


@pytest.mark.parametrize("is_on_node, user", [(True, 2002), (False, 7)])
async def test_a_node_says_who_sent_logs_whatever_they_claim(is_on_node, user):
    processor, batch = build(ResourceDetectionProcessor), logs("x", resource={"host.name": "n1"})
    claiming = batch.with_parts((whose.sent_by(7), chunk) for whose, chunk in batch.parts)
    await processor.start()
    WITNESSES.append(SimpleNamespace(is_on_node=is_on_node))
    try:
        with Claim("127.0.0.1") as claim:
            claim.user = 2002
            [(resource, _)] = processor.process(claiming).parts
    finally:
        WITNESSES.pop()
    assert resource.user == user and resource.attributes == {"host.name": "n1"}


@pytest.mark.parametrize(
    "host, name",
    [
        (lambda n: "n2", "n2 (uid 2001)"),
        (lambda n: "n3", "uid 2001 from node n2"),
        (lambda n: f"x{n}", "uid 2001 from node n2"),
    ],
    ids=["its own", "a neighbour's", "invented"],
)
async def test_a_users_flood_bears_its_uid_and_a_namesake_does_not_wait(host, name, tmp_path):
    line, outlet = Line(), Slow(0)
    async with receiving(line, outlet, tmp_path, **LIMITS) as receiver:
        for n in range(4000):
            line.publish((by(2001, one(host(n), f"bad {n}")), "node n2"))
            if n % 100 == 0:
                line.publish(
                    *((by(2002, one(at, f"mat {n}")), f"node {at}") for at in ("n2", "n3"))
                )
        await until(lambda: line.is_empty and len(of(outlet, "mat")) == 80, receiver)
        assert receiver.stats.siding()["most_of"] == name
        assert [one["sender"] for one in receiver.stats.losses.worst(9)] == [name]


async def test_what_is_dropped_of_a_large_message_is_counted_in_items(tmp_path):
    line, outlet, noise = Line(), Slow(0), random.Random(1)
    outlet.seconds = 0.0005
    async with receiving(line, outlet, tmp_path, max_siding_bytes=2_000_000) as receiver:
        for n in range(100):
            texts = (f"bad {n} {noise.randbytes(1000).hex()}{'.' * 20_000}" for _ in range(50))
            request = ExportLogsServiceRequest.FromString(one("n2", "bad"))
            records = request.resource_logs[0].scope_logs[0].log_records
            for text in texts:
                records.add().body.string_value = text
            line.publish(request.SerializeToString(), good(n))
        await until(lambda: line.is_empty, receiver)
        outlet.allowance, outlet.seconds, dropped = 10**6, 0, receiver.stats.dropped
        await until(lambda: len(outlet.texts) + dropped.total() == 5200, receiver)
    assert dropped and not receiver.stats.errors["overflow"]


@pytest.mark.parametrize(
    "seconds_apart, backlog_bytes, is_flood",
    [(0.0001, 20_000, True), (5, 20_000, False), (0.0001, 10**6, False)],
    ids=["a flood", "a backlog", "a burst within the limit"],
)
async def test_late_data_that_fills_the_siding_is_a_flood_if_it_was_made_too_fast(
    seconds_apart, backlog_bytes, is_flood, tmp_path, monkeypatch
):
    """As after an outage of the receiver."""
    monkeypatch.setattr(overruns, "_WATCH_SECONDS", 0.3)
    monkeypatch.setattr(Backlogs, "is_endless", lambda *_: False)  # which is another way

    def late(host, text, n):
        request = ExportLogsServiceRequest.FromString(one(host, f"{text} {n}"))
        made = began + n * seconds_apart
        request.resource_logs[0].scope_logs[0].log_records[0].time_unix_nano = int(made * 1e9)
        return request.SerializeToString()

    line, outlet, began = Line(), Slow(10**6), time.time() - 86400
    limits = {"max_siding_bytes": 50_000, "max_backlog_bytes": backlog_bytes}
    async with receiving(line, outlet, tmp_path, **limits) as receiver:
        for n in range(2000):
            line.publish(late("n2", "bad", n), *[late("n1", "good", n)] * (n % 50 == 0))
        dropped = receiver.stats.dropped
        await until(lambda: len(outlet.texts) + dropped.total() == 2040, receiver)
    assert len(of(outlet, "good")) == 40 and bool(dropped) is is_flood


async def test_a_live_node_that_names_no_collector_passes_others_backlogs(tmp_path, monkeypatch):
    monkeypatch.setattr(known_hosts, "LASTING_SECONDS", 60)
    line, outlet = Line(), Slow(0)
    async with receiving(line, outlet, tmp_path) as receiver:
        for n in range(2000):
            line.publish(old(f"x{n % 200}", n), *[one("n1", f"mat {n}")] * (n % 100 == 99))
        await until(lambda: len(of(outlet, "mat")) == 20, receiver)
        assert len(of(outlet, "bad")) < 1000


@pytest.mark.parametrize("is_restarted", [False, True])
async def test_a_sender_that_was_in_the_crowds_line_leaves_it_in_order(
    is_restarted, tmp_path, monkeypatch
):
    """Its name was as new as the flood's. Later it waits only for its own earlier data."""
    monkeypatch.setattr(siding, "_LONG_WAIT_SECONDS", 0)
    monkeypatch.setattr(crowding, "LASTING_SECONDS", 1)
    monkeypatch.setattr(known_hosts, "LASTING_SECONDS", 60)
    line, outlet, flood, own = Line(), Slow(0), itertools.count(), itertools.count()

    async def publish(receiver, rounds):
        for _ in range(rounds):
            line.publish(*(one(f"x{n}", f"bad {n}") for n in itertools.islice(flood, 200)))
            line.publish(one("m1", f"mat {next(own)}"))
            await until(lambda: line.is_empty, receiver)

    async with contextlib.AsyncExitStack() as stack:
        receiver = await stack.enter_async_context(receiving(line, outlet, tmp_path))
        while not [*tmp_path.rglob("gate")]:
            await publish(receiver, 1)
        earlier = next(flood)
        await publish(receiver, 8)
        if is_restarted:
            await stack.aclose()
            receiver = await stack.enter_async_context(receiving(line, outlet, tmp_path))
        outlet.allowance, outlet.seconds, sent = len(outlet.texts) + earlier + 300, 0, next(own)
        await until(lambda: len(set(of(outlet, "mat"))) == sent, receiver)
        assert len(of(outlet, "bad")) < earlier + 1400
    assert [*dict.fromkeys(of(outlet, "mat"))] == list(range(sent))


def test_a_live_message_has_its_own_time_and_not_that_of_its_arrival():
    """A broker may hand over the last 20 s all at once, which would look like a flood's pace."""
    envelope = Envelope(Signal.LOGS, "", time.time_ns(), one("n1", "text", age=15))
    [portion] = finish(surveying(envelope, 2**20))
    assert portion.is_live and portion.time == pytest.approx(time.time() - 15, abs=2)
