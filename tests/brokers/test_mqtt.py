"""The MQTT exporter and receiver, with a real Mosquitto."""

import asyncio
import contextlib
import random
import time

import pytest
from paho.mqtt import publish

from racktel.brokers.cockpit import CockpitWriter
from racktel.brokers.intake import Inbox
from racktel.component.budget import BUDGET
from racktel.errors import BadData, ConfigError, TryAgain
from racktel.exporters.mqtt import MqttExporter
from racktel.formats.influx.parser import parse_lines
from racktel.model.points import points
from racktel.model.signal import Signal
from racktel.receivers.mqtt import MqttReceiver
from racktel.testing import build, value
from tests.brokers import servers as brokers
from tests.brokers import stepping_aside
from tests.brokers.servers import Load, Mosquitto, started, texts, until
from tests.otlp_data import gauge, logs, metrics, point
from tests.support import eventually


@contextlib.contextmanager
def mosquitto(folder, extra=""):
    broker = Mosquitto(folder, extra)
    broker.start()
    try:
        yield broker
    finally:
        broker.kill()


@pytest.fixture
def broker(tmp_path):
    with mosquitto(tmp_path) as running:
        yield running


def send_raw(broker, *messages):
    login = {"username": brokers.USER, "password": brokers.PASSWORD}
    publish.multiple([(*m, 1, False) for m in messages], "127.0.0.1", broker.port, auth=login)


@pytest.mark.parametrize("version", ["5", "3.1.1"])
async def test_otlp_passes_unchanged_over_tls(broker, version, monkeypatch):
    collectors = stepping_aside.collectors_that_arrive(monkeypatch)
    settings = broker.tls_settings(protocol_version=version)
    sent = [metrics(gauge("g", point(2**62 + 1, cpu="0"))), logs("één")]
    async with started(MqttReceiver, settings) as receiver, started(MqttExporter, settings) as out:
        for batch in sent:
            await out.send(batch)
        await until(lambda: len(receiver.context.outlet.batches) == 2)
    assert [b.encode() for b in receiver.context.outlet.batches] == [b.encode() for b in sent]
    assert collectors == ["relay nœud-1" * (version == "5")] * 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"password": "wrong"}, "refused the connection: Not authorized"),
        ({"tls": {}}, "certificate"),
        ({"topic": "forbidden"}, "refused a message to `forbidden/v1/logs`: Not authorized"),
        ({}, "nobody subscribes to `racktel/v1/logs`"),
    ],
)
async def test_what_the_broker_does_not_keep_is_not_called_sent(broker, change, cause):
    async with started(MqttExporter, broker.tls_settings(**change)) as exporter:
        with pytest.raises(TryAgain, match=cause):
            await exporter.send(logs("a"))


async def test_a_message_is_acknowledged_only_after_the_next_stage(broker):
    async with started(MqttExporter, broker.settings()) as exporter:
        async with started(MqttReceiver, broker.settings()) as first:
            first.context.outlet.refusal = TryAgain("full")
            await exporter.send(logs("held"))
            await until(lambda: first.stats.errors["held"])
        await exporter.send(logs("while away"))
        async with started(MqttReceiver, broker.settings()) as second:
            await until(lambda: len(texts(second)) == 2)
        async with started(MqttReceiver, broker.settings()) as third:
            await exporter.send(logs("last"))
            await until(lambda: texts(third))
    assert (texts(first), texts(second), texts(third)) == ([], ["held", "while away"], ["last"])


async def test_bad_messages_are_counted_and_block_nothing(broker):
    noise = random.Random(1)
    junk = [noise.randbytes(50) for _ in range(40)] + [b"\x28\xb5\x2f\xfd?", b"x" * 3000]
    async with started(MqttReceiver, broker.settings(max_message_bytes=2000)) as receiver:
        send_raw(
            broker,
            *(("racktel/v1/logs", body) for body in junk),
            ("racktel/lines", b"no fields\nclock,hostname=n1,type=node value=7 1740027951\n"),
            ("racktel/v1/logs", logs("good").encode()),
        )
        await until(lambda: texts(receiver) == ["good"])
    assert receiver.stats.errors == {"malformed": 41, "too_large": 1}
    assert receiver.stats.dropped == {("malformed", Signal.METRICS): 1}
    (only,) = points(next(b for b in receiver.context.outlet.batches if b.signal is Signal.METRICS))
    assert (only.metric.name, only.value, only.time_ns) == ("clock", 7, 1740027951 * 10**9)


async def test_data_that_is_rejected_for_good_is_counted_and_passed(broker):
    async with started(MqttReceiver, broker.settings(prefetch=1)) as receiver:
        receiver.context.outlet.refusal = BadData("no")
        send_raw(broker, *[("racktel/v1/logs", logs("a").encode())] * 3)
        await until(lambda: receiver.stats.dropped["rejected", Signal.LOGS] == 3)


async def test_line_protocol_goes_in_batches_to_the_client_id(broker):
    flops = [point(1.5, 10**18, **{"type": "hwthread", "type-id": str(n)}) for n in range(5)]
    batch = metrics(gauge("flops_any", *flops, unit="MF/s"), resource={"host.name": "n1"})
    lines = {"format": "line_protocol", "client_id": "n1", "batch_size": 2, "meta_as_tags": "unit"}
    async with (
        started(MqttReceiver, broker.settings(topics="n1", prefetch=1)) as receiver,
        started(MqttExporter, broker.settings(**lines)) as exporter,
    ):
        await exporter.send(batch)
        batches = receiver.context.outlet.batches
        await until(lambda: [one.items for one in batches] == [2, 2, 1])
    assert value(list(points(batches[2])), "flops_any", unit="MF/s", **{"type-id": "4"}) == 1.5


def test_lines_have_clustercockpits_tags_and_users_text_stays_text():
    batch = metrics(
        gauge("mem used", point(3, 2 * 10**9), point("Infinity", 1, x="y"), unit="By"),
        gauge("ecc", point(1.0, 10**9, gpu="2", type="corrected", hostname="a,b=c \n\\")),
        resource={"host.name": "n1", "cluster.name": "fritz"},
    )
    lines, left_out = CockpitWriter(["unit"], 10**9).lines(batch)
    assert lines[0] == "mem\\ used,cluster=fritz,hostname=n1,type=node,unit=By value=3i 2\n"
    parsed, errors = parse_lines("".join(lines).encode(), "s", 0)
    assert (len(parsed), errors, left_out) == (2, [], 1)
    assert dict(parsed[1].tags) == {
        "cluster": "fritz",
        "hostname": "n1",
        "type": "accelerator",
        "type-id": "2",
        "metric_type": "corrected",
        "metric_hostname": "a,b=c \\n",
    }


def test_two_services_of_a_host_do_not_share_a_line():
    writer, written = CockpitWriter([], 1), ""
    for instance in "a", "b":
        resource = {"host.name": "n1", "service.name": "app", "service.instance.id": instance}
        written += "".join(writer.lines(metrics(gauge("up", point(1, 0)), resource=resource))[0])
    lines, _ = parse_lines(written.encode(), "ns", 0)
    assert [dict(line.tags)["service.instance.id"] for line in lines] == ["a", "b"]
    assert lines[0].time_ns > 10**18  # a point without a time is of now


async def test_messages_keep_to_the_brokers_size_limit(tmp_path):
    sent = [f"{n:0100}" for n in range(200)]
    with mosquitto(tmp_path, "max_packet_size 2000") as broker:
        async with (
            started(MqttReceiver, broker.settings()) as receiver,
            started(MqttExporter, broker.settings(compression="none")) as exporter,
        ):
            await exporter.send(logs(*sent))
            await until(lambda: texts(receiver) == sent)
            with pytest.raises(BadData, match="over the broker's limit"):
                await exporter.send(logs("x" * 3000))


async def test_flush_delay_spaces_messages_that_are_not_full(broker):
    settings = broker.settings(flush_delay="300ms", require_subscriber=False)
    async with started(MqttExporter, settings) as exporter:
        began = time.monotonic()
        await exporter.send(logs("a"))
        await exporter.send(logs("b"))
    assert time.monotonic() - began > 0.29


async def test_what_a_killed_broker_had_not_saved_is_replayed_unprompted(broker):
    async with started(MqttExporter, broker.settings(replay_window="5m")) as exporter:
        async with started(MqttReceiver, broker.settings()):
            pass
        await exporter.send(logs("only in its memory"))
        await asyncio.to_thread(broker.kill)
        (broker.folder / "mosquitto.db").unlink(missing_ok=True)
        await asyncio.to_thread(broker.start)
        async with started(MqttReceiver, broker.settings()) as receiver:
            await until(lambda: texts(receiver) == ["only in its memory"])


def test_killing_the_broker_under_load_loses_nothing_acknowledged(broker, processes, tmp_path):
    output = tmp_path / "out.json"
    cluster = brokers.cluster_tier(processes, "mqtt", broker.settings(), output)
    port = brokers.node_tier(processes, "mqtt", broker.settings(), disk_queue=True)
    with Load(port) as load:
        load.wait_for(1000)
        broker.kill()
        load.wait_for(500)  # onto the disk queue
        broker.start()
        arrived = len(brokers.records(output))
        eventually(lambda: len(brokers.records(output)) > arrived + 1000)
        cluster.kill()  # now messages pile up in the broker
        load.wait_for(1000)
        broker.kill()
        broker.start()
        brokers.cluster_tier(processes, "mqtt", broker.settings(), output)
        load.wait_for(500)
    eventually(lambda: load.acknowledged <= brokers.records(output))


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        (MqttExporter, {"endpoint": "mqtt://u:secret@b"}, "not in `endpoint`"),
        (MqttExporter, {"endpoint": "http://b"}, "such as mqtt://host:port"),
        (MqttExporter, {"tls": {"ca_file": "ca.pem"}}, "begins with mqtts://"),
        (MqttExporter, {"topic": "a/#"}, "no `\\+` or `#`"),
        (MqttExporter, {"timeout": "0"}, "must be above 0"),
        (MqttReceiver, {"topics": ["a/#/b"]}, "no topic filter"),
        (MqttReceiver, {"prefetch": 0}, "from 1 to 1000"),
    ],
)
def test_wrong_settings_are_named(kind, settings, cause):
    with pytest.raises(ConfigError, match=cause) as error:
        build(kind, settings)
    assert "secret" not in str(error.value)


async def test_large_messages_stay_with_the_broker_while_the_pipeline_is_full(broker, monkeypatch):
    monkeypatch.setattr(BUDGET.pool, "capacity", 8 * 250_000)
    fetched, put = [], Inbox.put
    monkeypatch.setattr(Inbox, "put", lambda *given: fetched.append(put(*given)))
    sent = [f"{number}{'x' * 100_000}" for number in range(20)]
    async with started(MqttReceiver, broker.settings(max_message_bytes="150KiB")) as receiver:
        receiver.context.outlet.refusal = TryAgain("the destination is down")
        messages = [("racktel/v1/logs", logs(text).encode()) for text in sent]
        await asyncio.to_thread(send_raw, broker, *messages)
        await until(lambda: receiver.stats.errors["held"] > 1 and len(fetched) >= 3)
        assert len(fetched) == 3
        receiver.context.outlet.refusal = None
        await until(lambda: texts(receiver) == sent, receiver)


@pytest.mark.parametrize("version", ["5", "3.1.1"])
async def test_a_backlog_of_large_messages_is_taken_after_an_absence(broker, monkeypatch, version):
    """The broker sends it ahead of its answer to the subscription."""
    monkeypatch.setattr(BUDGET.pool, "capacity", 8 * 250_000)
    settings = broker.settings(protocol_version=version, max_message_bytes="150KiB")
    async with started(MqttReceiver, settings):
        pass
    sent = [f"{number}{'x' * 100_000}" for number in range(20)]
    send_raw(broker, *[("racktel/v1/logs", logs(text).encode()) for text in sent])
    async with started(MqttReceiver, settings) as receiver:
        await until(lambda: texts(receiver) == sent, receiver)
        assert not receiver.stats.errors


async def test_a_message_that_waits_or_takes_long_holds_up_only_its_sender(broker):
    settings = broker.settings()
    await stepping_aside.others_pass_and_its_own_follow(MqttReceiver, MqttExporter, settings)
    await stepping_aside.others_pass_one_that_takes_long(MqttReceiver, MqttExporter, settings)


@pytest.mark.parametrize("will_last", [True, False])
async def test_too_many_that_wait_are_dropped_only_if_series_hold_the_memory(
    broker, monkeypatch, will_last
):
    monkeypatch.setattr("racktel.brokers.unsettled._PATIENCE_SECONDS", 0)
    settings = broker.settings()
    await stepping_aside.a_flood_loses_only_its_own(MqttReceiver, MqttExporter, settings, will_last)


@pytest.mark.parametrize(
    "scene",
    [
        stepping_aside.others_pass_many_that_take_long_to_decode,
        stepping_aside.others_pass_one_that_is_taken_in_parts,
    ],
)
async def test_no_long_work_is_done_in_the_line(broker, scene):
    await scene(MqttReceiver, MqttExporter, broker.settings())


async def test_a_hosts_lines_keep_their_order_and_times_while_others_pass(broker):
    def seen():
        batches = receiver.context.outlet.batches
        return [one for batch in batches for one in points(batch) if one.metric.name == "turn_v"]

    large = "".join(f"m,host=a,id={number} v=1\n" for number in range(10_000))
    bodies = f"{large}turn,host=a v=1", "turn,host=a v=2", "turn,host=b v=3", "turn v=4"
    async with started(MqttReceiver, broker.settings()) as receiver:
        may_end = stepping_aside.hold_decoding(receiver, lambda batch: batch.items > 1)
        await asyncio.to_thread(send_raw, broker, *(("racktel/lines", one) for one in bodies))
        await until(lambda: {one.value for one in seen()} == {3, 4}, receiver)
        may_end.set()
        await until(lambda: [one.value for one in seen()[2:]] == [1, 2], receiver)
    assert seen()[2].time_ns < seen()[3].time_ns


@pytest.mark.parametrize("version", ["5", "3.1.1"])
async def test_a_huge_message_is_counted_and_never_held_whole(broker, monkeypatch, version):
    sizes = stepping_aside.sizes_that_arrive(monkeypatch)
    settings = broker.tls_settings(max_message_bytes="100KiB", protocol_version=version)
    async with started(MqttReceiver, settings) as receiver:
        sent = "x" * 20 * 2**20, "after"
        send_raw(broker, *[("racktel/v1/logs", logs(text).encode()) for text in sent])
        await until(lambda: texts(receiver) == ["after"], receiver)
        await until(lambda: receiver.stats.errors, receiver)
    assert max(sizes) < 2**20
    assert receiver.stats.errors == {"too_large": 1}


async def test_bad_lines_are_held_against_their_host_and_too_many_against_the_publisher(broker):
    lines = ["m,host=good v=1", "m,host=bad v=", "m,host=good w=2", *["junk"] * 10**6]
    async with started(MqttReceiver, broker.settings()) as receiver:
        send_raw(broker, ("racktel/lines", "\n".join(lines).encode()))
        await until(lambda: receiver.stats.errors["too_large"], receiver)
    assert sum(one.items for one in receiver.context.outlet.batches) == 2
    lost = {one["sender"]: one["dropped"]["malformed"] for one in receiver.stats.losses.worst(9)}
    assert lost.pop("racktel/lines") < 130_000 and lost == {"bad": 1}


async def test_the_connection_outlasts_a_long_pause_in_reading(broker, monkeypatch):
    monkeypatch.setattr(BUDGET.pool, "capacity", 8 * 250_000)
    settings = broker.settings(keep_alive="3s", max_message_bytes="150KiB")
    sent = [f"{number}{'x' * 100_000}" for number in range(8)]
    async with started(MqttReceiver, settings) as receiver:
        receiver.context.outlet.refusal = TryAgain("its destination is down")
        send_raw(broker, *[("racktel/v1/logs", logs(text).encode()) for text in sent])
        await asyncio.sleep(11)  # Mosquitto allows 4.5 s of silence, and looks every 5 s
        receiver.context.outlet.refusal = None
        await until(lambda: len(texts(receiver)) >= len(sent), receiver)
    assert texts(receiver) == sent and not receiver.stats.errors["connection"]
