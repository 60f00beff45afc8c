"""Whoever crowds a broker's line waits on disk, and the others pass. All data is simulated."""

import asyncio
import gzip
import itertools
import random
import shutil
import time
from collections import defaultdict

import pytest
import zstandard
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from racktel.brokers import (
    crowding,
    data_times,
    floods,
    siding,
    unsettled,
)
from racktel.brokers.bystanders import Bystanders
from racktel.brokers.line_accounts import LineAccounts
from racktel.brokers.portions import packing, surveying
from racktel.brokers.unsettled import Envelope, Portion
from racktel.component import budget
from racktel.errors import ConfigError, TryAgain
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.system.turns import finish
from racktel.testing import build
from receivers.amqp import AmqpReceiver
from receivers.mqtt import MqttReceiver
from tests.brokers.line import (
    FLOODS,
    PADDING,
    Line,
    Slow,
    flooded,
    good,
    make_quick,
    of,
    one,
    receiving,
)
from tests.brokers.servers import until
from tests.neighbours import requests as otlp
from tests.otlp_data import logs

NOW = time.time_ns()


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    make_quick(monkeypatch)


@pytest.mark.parametrize(
    "flood, kind", list(zip(FLOODS, [MqttReceiver, AmqpReceiver] * 2, strict=True))
)
async def test_the_others_pass_a_flood_and_it_arrives_later(flood, kind, tmp_path):
    line, outlet = Line(), Slow(0)
    async with receiving(line, outlet, tmp_path, kind) as receiver:
        line.publish(*flooded(FLOODS[flood]))
        await until(lambda: line.is_empty, receiver)
        assert of(outlet, "good") == list(range(20)) and len(of(outlet, "bad")) < 500
        outlet.allowance, outlet.seconds = 10**6, 0
        await until(lambda: len(outlet.texts) >= 1020, receiver)
        await until(lambda: not list(tmp_path.rglob("*.seg")), receiver)
    assert sorted(of(outlet, "bad")) == list(range(1000)) and not line.rejected


async def test_a_crowd_of_many_names_gets_few_turns_on_the_loop(tmp_path, monkeypatch):
    line, outlet, peers = Line(), Slow(0), set()
    async with receiving(line, outlet, tmp_path) as receiver:
        line.publish(*flooded(FLOODS["new names"]))
        await until(lambda: line.is_empty, receiver)

        async def take_turn(peer, _size):
            peers.add(peer)

        monkeypatch.setattr(budget, "take_turn", take_turn)
        monkeypatch.setattr(budget, "TRIFLE", 0)
        monkeypatch.setattr(unsettled.Unsettled, "may_decode", lambda *_: False)
        outlet.allowance, outlet.seconds = 10**6, 0
        await until(lambda: len(outlet.texts) >= 1020, receiver)
    assert 0 < len(peers) <= 8  # the siding's lines


async def test_a_neighbour_in_the_same_messages_passes_too(tmp_path):
    line, outlet = Line(), Slow(0)
    bodies = (one("n1", f"bad {n}", "8", PADDING * 8) + good(n) for n in range(500))
    async with receiving(line, outlet, tmp_path) as receiver:
        line.publish(*map(gzip.compress, bodies))
        await until(lambda: line.is_empty, receiver)
        assert of(outlet, "good") == list(range(500)) and len(of(outlet, "bad")) < 250
        outlet.allowance, outlet.seconds = 10**6, 0
        await until(lambda: len(outlet.texts) >= 1000, receiver)
    assert of(outlet, "bad") == list(range(500))


@pytest.mark.parametrize("settings", [{}, {"max_siding_bytes": 0}])
async def test_after_a_restart_later_messages_follow_those_on_disk(settings, tmp_path):
    line, outlet = Line(), Slow(0)
    async with receiving(line, outlet, tmp_path) as receiver:
        line.publish(*flooded(FLOODS["one sender"]))
        await until(lambda: line.is_empty, receiver)
    async with receiving(line, outlet, tmp_path, **settings) as receiver:
        line.publish(one("n2", "bad 1000"), good(20))
        await until(lambda: 20 in of(outlet, "good"), receiver)
        outlet.allowance, outlet.seconds = 10**6, 0
        await until(lambda: len(outlet.texts) >= 1022, receiver)
    assert of(outlet, "bad") == list(range(1001))


@pytest.mark.parametrize("flood", ["one sender", "new names"])
async def test_a_full_siding_drops_only_the_floods_messages_and_counts_them(flood, tmp_path):
    line, outlet = Line(), Slow(0)
    async with receiving(line, outlet, tmp_path, max_siding_bytes=60_000) as receiver:
        line.publish(*flooded(FLOODS[flood]))
        await until(lambda: line.is_empty, receiver)
        assert sum(path.stat().st_size for path in tmp_path.rglob("*.seg")) < 60_000 + 32 * 2500
        outlet.allowance, outlet.seconds = 10**6, 0
        await until(lambda: len(outlet.texts) + line.rejected >= 1020, receiver)
    assert of(outlet, "good") == list(range(20))
    dropped = receiver.stats.dropped["overflow", Signal.LOGS]
    assert dropped == line.rejected == 1000 - len(of(outlet, "bad")) > 0
    assert not any(one["sender"].startswith("n1") for one in receiver.stats.losses.worst(2000))


async def test_a_fleet_that_catches_up_in_bursts_loses_nothing_to_a_full_siding(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(crowding, "_STARTING_SECONDS", 180)
    line, outlet = Line(), Slow(10**6)
    async with receiving(line, outlet, tmp_path, max_siding_bytes=40_000) as receiver:
        line.publish(*(one(f"n{n // 40}", f"bad {n}") for n in range(1600)))
        await until(lambda: len(outlet.texts) + line.rejected >= 1600, receiver)
    assert sorted(of(outlet, "bad"), key=lambda n: n // 40) == list(range(1600))


@pytest.mark.parametrize("hosts, waited", [(1, 0), (50, 0), (1, 60)])
async def test_a_backlog_that_fills_the_siding_loses_nothing(hosts, waited, tmp_path):
    line, outlet = Line(), Slow(0)
    line.waited_ns = waited * 10**9  # in the receiver, and not with the broker
    async with receiving(line, outlet, tmp_path, max_siding_bytes=40_000) as receiver:
        line.publish(*flooded(lambda n: one(f"r{n % hosts}", f"bad {n}", "8", age=60)))
        await until(lambda: receiver.stats.siding()["is_full"], receiver)
        assert receiver.stats.siding()["most_of"] == ("r0/8" if hosts == 1 else "job 8")
        outlet.allowance, outlet.seconds = 10**6, 0
        await until(lambda: len(outlet.texts) + line.rejected >= 1020, receiver)
    assert sorted(of(outlet, "bad")) == list(range(1000))


@pytest.mark.parametrize(
    "age, is_flood",
    [(lambda _: 86400, True), (lambda _: None, True), (lambda n: 86400 - 5 * n, False)],
    ids=["a wrong clock", "no times", "a backlog"],
)
async def test_old_data_is_a_flood_unless_it_catches_up(age, is_flood, tmp_path, monkeypatch):
    monkeypatch.setattr(data_times, "_WATCH_SECONDS", 0.05)
    line, outlet, numbers = Line(), Slow(0), itertools.count()

    def flood(_):
        return one("n2", f"bad {(n := next(numbers))}", age=age(n))

    async with receiving(line, outlet, tmp_path, max_siding_bytes=400_000) as receiver:
        while not (line.rejected or receiver.stats.siding()["is_full"]):
            line.publish(*flooded(flood, 50))
            await until(lambda: line.is_empty or receiver.stats.siding()["is_full"], receiver)
    assert bool(line.rejected) == is_flood


OLD_FLOODS = {
    "fast times": lambda n: one("n2", f"bad {n}", age=10**6 - 5 * n),
    "a replay in a loop": lambda n: one("n2", f"bad {n}", age=86400 - n % 97 * 60),
    "three hosts": lambda n: one(f"y{n % 3}", f"bad {n}", age=10**6 - 5 * n),
}


@pytest.mark.parametrize("flood", OLD_FLOODS)
async def test_a_host_that_brings_more_than_any_backlog_floods_whatever_its_times(flood, tmp_path):
    line, outlet = Line(), Slow(0)
    limits = {"max_siding_bytes": 200_000, "max_backlog_bytes": 20_000}
    async with receiving(line, outlet, tmp_path, **limits) as receiver:
        line.publish(*flooded(OLD_FLOODS[flood], 3000))
        await until(lambda: line.is_empty, receiver)
        assert of(outlet, "good") == list(range(60)) and line.rejected
        outlet.allowance, outlet.seconds = 10**6, 0
        await until(lambda: len(outlet.texts) + line.rejected >= 3060, receiver)
    assert receiver.stats.dropped["overflow", Signal.LOGS] == 3000 - len(of(outlet, "bad"))
    assert not any(one["sender"].startswith("n1") for one in receiver.stats.losses.worst(10))


@pytest.mark.parametrize("outage", ["the job's nodes'", "the receiver's"])
async def test_a_backlog_that_is_no_one_hosts_fault_may_be_of_any_size(outage, tmp_path):
    def bodies():
        for n in range(1500):
            age = 10**6 - 500 * n
            if not n % 20:
                yield one("n1", f"good {n}", "7", age=age * is_everybodys)
            yield one("r" if is_everybodys else f"r{n % 50}", f"bad {n}", "8", age=age)

    line, outlet, is_everybodys = Line(), Slow(0), outage == "the receiver's"
    limits = {"max_siding_bytes": 100_000, "max_backlog_bytes": 20_000}
    async with receiving(line, outlet, tmp_path) as receiver:  # the job's nodes are known from it
        for number in range(50):
            line.publish(one(f"r{number}", "earlier"))
            await until(lambda: line.is_empty, receiver)
    outlet.texts.clear()
    async with receiving(line, outlet, tmp_path, **limits) as receiver:
        line.publish(*bodies())
        await until(lambda: receiver.stats.siding()["is_full"], receiver)
        outlet.allowance = 10**6
        await until(lambda: len(outlet.texts) + line.rejected >= 1575, receiver)
    assert sorted(of(outlet, "bad")) == list(range(1500))


def test_the_first_items_time_is_read_without_decoding():
    pairs = {f"label{n}": n for n in range(30)}
    point = otlp.nested(1, otlp.labels(7, pairs), otlp.fixed(3, 1_700_000_000 * 10**9))
    for points, expected in (point, 1.7e9), (otlp.nested(1, otlp.labels(7, pairs)), 0):
        body = otlp.request("n1", otlp.scope(otlp.metric("g", points)))
        [portion] = finish(surveying(Envelope(Signal.METRICS, "", NOW, body), 2**24))
        assert portion.time == expected
        assert data_times.time_in_scope(Signal.METRICS, otlp.metric("g", points)[:-20]) is None
    for text, expected in (b" 1700000000123\n", 1.7e9), (b"\r\n", 0), (b" 17", None):
        assert data_times.time_in_lines(b"# x\nm,host=a v=1234567890" + text) == expected


@pytest.mark.parametrize("comes, excess", [(900, 0), (3000, 200_000)])
def test_only_what_comes_faster_than_it_drains_is_excess(comes, excess):
    accounts, head, tail = LineAccounts(b"", 1000), 0, 500_000
    accounts.add(0, "job", tail, False)
    accounts.forget_before(head, tail)
    for _ in range(100):
        accounts.forget_before(head := head + 1000, tail)
        for _ in range(comes // 100):
            accounts.add(tail, "job", 100, True)
            tail += 100
    assert LineAccounts(accounts.encode(), 1000).excess["job"] == excess


async def test_a_mark_on_new_names_narrows_to_those_that_go_on():
    judge = crowding.Crowding()
    judge.hear((Signal.LOGS, (host, "")) for host in "ab")
    judge.note_line(True)
    for hosts, name in (map(str, range(20)), "new names"), ("ab" * 10, "b"):
        for host in hosts:
            judge.sample(portion := Portion((Signal.LOGS, (host, "")), (0, 0)))
        await asyncio.sleep(0.03)
        judge.judge()
        assert judge.marked_party(portion).name == name


async def test_what_piles_up_while_a_destination_puts_it_off_is_no_flood(tmp_path, monkeypatch):
    monkeypatch.setattr(floods, "_WORKING_SECONDS", 0.2)
    line, outlet = Line(), Slow(0)
    async with receiving(line, outlet, tmp_path, max_siding_bytes=400_000) as receiver:
        for number in range(200):
            line.publish(*flooded(FLOODS["one sender"], 50 if number else 200))
            await until(lambda: line.is_empty or receiver.stats.siding()["is_full"], receiver)
            await asyncio.sleep(0 if number else 0.3)
            if receiver.stats.siding()["is_full"]:
                break
    assert not line.rejected and number < 199


async def test_a_flood_that_filled_it_is_still_known_after_a_restart(tmp_path):
    line, outlet = Line(), Slow(0)
    for _ in range(2):
        async with receiving(line, outlet, tmp_path, max_siding_bytes=60_000) as receiver:
            line.publish(*flooded(FLOODS["one sender"]))
            await until(lambda: line.is_empty, receiver)
    assert of(outlet, "good") == [*range(20)] * 2


async def test_a_line_that_a_job_has_left_is_not_its_home_any_more(tmp_path):
    line, outlet = Line(), Slow(10**6)
    async with receiving(line, outlet, tmp_path) as receiver:
        for host in "job", "flooder", "job":
            line.publish(*flooded(lambda n, host=host: one(host, f"bad {n}"), 400))
            await until(lambda: line.is_empty, receiver)
            if outlet.allowance:
                await until(lambda: not list(tmp_path.rglob("*.seg")), receiver)
            outlet.allowance = 0
        assert {path.parent.name for path in tmp_path.rglob("*.seg")} == {"1", "2"}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_lines_are_cut_between_hosts_if_each_has_one(pack):
    lines = [f"m,host={'ab'[n % 500 == 7]} v={n} {NOW}\n" for n in range(5000)]
    body = pack("".join(lines).rstrip().encode())
    for portion in (portions := finish(surveying(Envelope(None, "", NOW, body), 2**24))):
        packed = finish(packing(body, [portion], 2**24))
        text = zstandard.ZstdDecompressor().decompressobj().decompress(packed).decode()
        assert text.split() == "".join(x for x in lines if f"={portion.author[1][0]} " in x).split()
    assert [portion.is_live for portion in portions] == [True, True]
    quoted = pack(b'm,host=a s="x\nm,host=b y" 1\nm,host=c v=1 1')
    portions = finish(surveying(Envelope(None, "", NOW, quoted), 2**24))
    assert portions and not any(portion.spans or portion.is_live for portion in portions)


async def test_a_sender_alone_stays_with_the_broker(tmp_path):
    line, outlet = Line(), Slow(0)
    async with receiving(line, outlet, tmp_path) as receiver:
        line.publish(*map(FLOODS["one sender"], range(300)))
        await until(lambda: len(outlet.texts) == 300, receiver)
    assert not any(path.is_dir() for path in tmp_path.glob("sidings/*/*"))


async def test_without_a_disk_all_wait_in_the_line_and_nothing_is_lost(tmp_path):
    line, outlet = Line(), Slow(0)
    async with receiving(line, outlet, tmp_path) as receiver:
        (tmp_path / "sidings").write_text("in the way")
        line.publish(*flooded(FLOODS["one sender"], 400))
        await until(lambda: line.is_empty, receiver)
    assert of(outlet, "bad") == list(range(400))
    assert "cannot write the siding" in receiver.stats.last_error


async def test_what_is_deleted_from_it_is_counted(tmp_path):
    line, outlet = Line(), Slow(0)
    async with receiving(line, outlet, tmp_path) as receiver:
        line.publish(*flooded(FLOODS["one sender"]))
        await until(lambda: line.is_empty, receiver)
        shutil.rmtree(tmp_path / "sidings")
        outlet.allowance, outlet.seconds = 10**6, 0
        line.publish(one("n2", "bad 1000"))
        await until(lambda: 1000 in of(outlet, "bad"), receiver)
    assert f"{1001 - len(of(outlet, 'bad')):,} messages" in receiver.stats.last_error
    assert [loss["reason"] for loss in receiver.stats.recent_losses()] == ["siding"]


async def test_while_the_destination_is_down_they_stay_with_the_broker(tmp_path, monkeypatch):
    async def refuse(_batch, _timeout):
        raise TryAgain("it is down")

    monkeypatch.setattr(siding, "_STUCK_SECONDS", 0)
    line, outlet = Line(), Slow(0)
    outlet.deliver = refuse
    async with receiving(line, outlet, tmp_path) as receiver:
        line.publish(*flooded(FLOODS["one sender"], 100))
        await until(lambda: receiver.stats.errors["held"] > 2, receiver)
    assert len(line.waiting) == 102


@pytest.mark.parametrize("seed", range(4))
async def test_each_senders_order_holds_in_any_mix(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(crowding, "_MARK_SECONDS", 0.05)
    rng, sent, counter = random.Random(seed), defaultdict(list), itertools.count()
    line, outlet = Line(), Slow(10**6)
    outlet.seconds = 0.0005
    async with receiving(line, outlet, tmp_path) as receiver:
        for _ in range(8):
            hosts = [*"abcdefghijkl", *[rng.choice("abc")] * rng.choice([0, 30])]
            for _ in range(100):
                body = b""
                for host in rng.choices(hosts, k=rng.choice([1, 1, 3])):
                    sent[host].append(text := f"bad {next(counter)} {host}")
                    body += one(host, text)
                line.publish(rng.choice([bytes, zstandard.compress])(body))
            await asyncio.sleep(rng.choice([0, 0.1]))
        total = next(counter)
        await until(lambda: len(outlet.texts) >= total, receiver)
    assert {host: [text for text in outlet.texts if text[-1] == host] for host in sent} == sent
    assert any(path.is_dir() for path in tmp_path.glob("sidings/*/*"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstandard.compress])
def test_portions_are_cut_exactly_across_pieces(pack):
    rng = random.Random(1)
    entries = [(rng.choice("abc"), rng.choice([1, 50, 4000])) for _ in range(30)]
    plain = [otlp.many_series(host, count) for host, count in entries]
    body = pack(b"".join(plain))
    portions = finish(surveying(Envelope(Signal.METRICS, "", 0, body), 2**24))
    assert len(portions) == 3 and len({portion.kin for portion in portions}) == 1
    for portion in portions:
        packed = finish(packing(body, [portion], 2**24))
        own = (
            b for b, (host, _) in zip(plain, entries, strict=True) if host == portion.author[1][0]
        )
        assert zstandard.ZstdDecompressor().decompressobj().decompress(packed) == b"".join(own)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_damaged_message_is_never_cut(pack):
    body = pack(Batch.join([logs("x" * 99, resource={"host.name": h}) for h in "ab"]).encode())
    portions = finish(surveying(Envelope(Signal.LOGS, "", 0, body[:-5]), 2**24))
    assert portions and not any(portion.spans for portion in portions)


async def test_a_default_storage_that_cannot_be_had_does_not_stop_the_start(tmp_path, caplog):
    (tmp_path / "file").touch()
    line, outlet = Line(), Slow(0)
    async with receiving(line, outlet, tmp_path / "file" / "queue") as receiver:
        line.publish(good(0))
        await until(lambda: outlet.texts, receiver)
    assert "there is no siding" in caplog.text


def test_a_storage_that_is_named_must_be_there():
    build(MqttReceiver).validate()
    with pytest.raises(ConfigError, match="file_storage/other"):
        build(MqttReceiver, {"storage": "file_storage/other"}).validate()


@pytest.mark.parametrize("names, age", [(12, 0), (12, 10**6), (10**6, 0)])
async def test_another_user_of_a_floods_program_on_its_host_loses_nothing(names, age, tmp_path):
    def of_service(name, text, age=0):
        request = ExportLogsServiceRequest.FromString(one("n2", text, age=age))
        request.resource_logs[0].resource.attributes.add(
            key="service.name"
        ).value.string_value = name
        return request.SerializeToString()

    def bodies():
        for n in range(4000):
            yield of_service(f"b{n % names}", f"bad {n}", age and age - 5 * n)
            if not n % 100:
                yield from (good(n), of_service("mate", f"mate {n}"))

    line, outlet = Line(), Slow(0)
    limits = {"max_siding_bytes": 200_000, "max_backlog_bytes": 20_000}
    async with receiving(line, outlet, tmp_path, **limits) as receiver:
        line.publish(*bodies())
        await until(lambda: line.is_empty, receiver)
        outlet.allowance, outlet.seconds = 10**6, 0
        await until(lambda: len(outlet.texts) + line.rejected >= 4080, receiver)
    assert line.rejected and of(outlet, "mate") == list(range(0, 4000, 100))


def test_a_slight_sender_passes_a_flood_with_which_it_shares_only_a_new_name(monkeypatch):
    monkeypatch.setattr(crowding.Crowding, "is_crowded", True)
    judge = floods.Floods(crowding.Crowding(), {}, 2**30, 2**30)
    slight = Portion((Signal.METRICS, ("good", "")), (0, 0), size=200)
    unlike = [
        Portion((Signal.METRICS, (f"x{n}", "")), (n, n), size=75_000 * 4 ** (n % 5))
        for n in range(15)
    ]
    judge.note_new([slight, *unlike])
    judge.judge()
    assert judge.party_of(unlike[4:5]).breadth is crowding.Breadth.NEW_NAMES
    assert judge.party_of([slight]) is None


def test_a_jobs_first_message_stands_out_of_a_flood_of_new_names():
    party, judge = crowding.Party(crowding.Breadth.NEW_NAMES, "new names"), Bystanders()

    def is_spared(name, job=""):
        judge.note(party, one := Portion((Signal.LOGS, ("n2", name)), (0, 0), job, size=1000))
        return judge.includes_any(party, [one])

    assert not any(is_spared(f"x{number}") for number in range(100))
    assert is_spared("mate", job="7")
