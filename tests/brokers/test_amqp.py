"""The AMQP exporter and receiver, with a real RabbitMQ."""

import asyncio
import contextlib
import signal
import threading

import aio_pika
import pytest

from racktel.component.budget import BUDGET
from racktel.errors import ConfigError, TryAgain
from racktel.exporters.amqp import AmqpExporter
from racktel.extensions.file_storage import FileStorage
from racktel.model.points import points
from racktel.receivers.amqp import AmqpReceiver
from racktel.testing import build
from tests.brokers import servers as brokers
from tests.brokers import stepping_aside
from tests.brokers.servers import Load, RabbitMq, started, texts, until
from tests.otlp_data import gauge, logs, metrics, point
from tests.support import eventually

pytestmark = pytest.mark.xdist_group("rabbitmq")


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    rabbit = RabbitMq(tmp_path_factory.mktemp("rabbitmq"))
    try:
        rabbit.start()
        yield rabbit
    finally:
        rabbit.kill()
        rabbit.mapper.kill()
        rabbit.mapper.wait()


@contextlib.asynccontextmanager
async def channel_of(broker):
    login = {"login": brokers.USER, "password": brokers.PASSWORD}
    async with await aio_pika.connect(host="127.0.0.1", port=broker.port, **login) as connection:
        yield await connection.channel()


@pytest.mark.parametrize("kind", ["classic", "quorum"])
async def test_otlp_waits_in_the_queue_and_passes_unchanged_over_tls(broker, kind, monkeypatch):
    collectors = stepping_aside.collectors_that_arrive(monkeypatch)
    settings = broker.tls_settings(queue=kind, queue_type=kind)
    sent = [metrics(gauge("g", point(2**62 + 1, cpu="0"))), logs("één")]
    async with started(AmqpExporter, settings) as exporter:
        for batch in sent:
            await exporter.send(batch)
    async with started(AmqpReceiver, settings) as receiver:
        await until(lambda: len(receiver.context.outlet.batches) == 2)
    assert [b.encode() for b in receiver.context.outlet.batches] == [b.encode() for b in sent]
    assert collectors == ["relay nœud-1"] * 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"password": "wrong"}, "ACCESS_REFUSED"),
        ({"tls": {}}, "certificate"),
        ({"declare": False, "queue": "missing"}, "no route to `missing`"),
        ({"exchange": "missing"}, "no exchange 'missing'"),
    ],
)
async def test_what_the_broker_does_not_keep_is_not_called_sent(broker, change, cause):
    async with started(AmqpExporter, broker.tls_settings(**change)) as exporter:
        with pytest.raises(TryAgain, match=cause) as error:
            await exporter.send(logs("a"))
    assert brokers.PASSWORD not in str(error.value)


@pytest.mark.parametrize("names", [{"queue": "größe"}, {"exchange": "x" * 128}])
def test_a_name_that_could_never_be_sent_stops_the_start(names):
    with pytest.raises(ConfigError, match=f"`{next(iter(names))}`"):
        build(AmqpExporter, names)


@pytest.mark.parametrize("patience", [0.0003, 0.001, 0.003])
def test_the_loop_can_end_when_closing_is_given_up_half_way(broker, monkeypatch, patience):
    monkeypatch.setattr("racktel.brokers.amqp._CLOSING_SECONDS", patience)

    async def consume_and_stop():
        async with started(AmqpReceiver, broker.tls_settings(queue="slow", queue_type="quorum")):
            pass

    running = threading.Thread(target=asyncio.run, args=[consume_and_stop()], daemon=True)
    running.start()
    running.join(60)
    assert not running.is_alive()


async def test_a_full_queue_is_tried_again(broker):
    async with channel_of(broker) as channel:
        limits = {"x-max-length": 1, "x-overflow": "reject-publish"}
        await channel.declare_queue("small", durable=True, arguments=limits)
    settings = broker.settings(queue="small", exchange="", declare=False)
    async with started(AmqpExporter, settings) as exporter:
        await exporter.send(logs("a"))
        with pytest.raises(TryAgain, match="full"):
            await exporter.send(logs("b"))


async def test_a_stuck_replica_gives_its_messages_to_another(broker):
    settings = broker.settings(queue="stuck")
    async with started(AmqpReceiver, settings) as stuck, started(AmqpExporter, settings) as out:
        stuck.context.outlet.refusal, stuck.give_back_after = TryAgain("full"), 0.2
        await out.send(logs("held"))
        await until(lambda: stuck.stats.errors["held"])
        async with started(AmqpReceiver, settings) as other:
            await until(lambda: texts(other) == ["held"])


async def test_a_deleted_queue_is_declared_again(broker):
    settings = broker.settings(queue="deleted")
    async with started(AmqpReceiver, settings) as receiver, channel_of(broker) as channel:
        await channel.queue_delete("deleted")
        async with started(AmqpExporter, settings) as exporter:
            await exporter.send(logs("after"))
        await until(lambda: texts(receiver) == ["after"])


async def test_tacc_samples_are_understood_and_bad_messages_block_nothing(broker):
    header = "$tacc_stats 2.3.5\n$hostname c1\n!cpu user,E,U=cs nice,E,U=cs system,E,U=cs\n"
    messages = [
        aio_pika.Message(b"\xff\xff", type="otlp.v1.logs"),
        aio_pika.Message(b"", type="otlp.v2.logs"),
        aio_pika.Message(f"{header}\n1700000000.000000 42 c1\ncpu 0 100 0 5\n".encode()),
        aio_pika.Message(b"\n1700000300.000000 42 c1\ncpu 0 900 0 7\n"),
        aio_pika.Message(logs("good").encode(), type="otlp.v1.logs"),
    ]
    async with started(AmqpReceiver, broker.settings(queue="tacc")) as receiver:
        async with channel_of(broker) as channel:
            for message in messages:
                await (await channel.get_exchange("amq.direct")).publish(message, "tacc")
        await until(lambda: texts(receiver) == ["good"])
    assert receiver.stats.errors == {"malformed": 2}
    batches = [batch for batch in receiver.context.outlet.batches if batch.signal == "metrics"]
    seen = {(p.resource["host.name"], p.time_ns // 10**9) for b in batches for p in points(b)}
    assert ("c1", 1700000300) in seen


def test_killing_the_broker_under_load_loses_nothing_acknowledged(broker, processes, tmp_path):
    settings = broker.settings(queue="load")
    outputs = [tmp_path / "a.json", tmp_path / "b.json"]
    replicas = [brokers.cluster_tier(processes, "amqp", settings, path) for path in outputs]
    with Load(brokers.node_tier(processes, "amqp", settings)) as load:
        eventually(lambda: all(map(brokers.records, outputs)))  # they share the queue
        replicas[0].kill()
        replicas[1].send_signal(signal.SIGSTOP)  # so that the broker holds a backlog
        try:
            load.wait_for(2000)
            broker.kill()
        finally:
            replicas[1].send_signal(signal.SIGCONT)
        assert len(load.acknowledged - brokers.records(*outputs)) > 500
        broker.start()
        load.wait_for(500)
    eventually(lambda: load.acknowledged <= brokers.records(*outputs))


async def test_large_messages_are_fetched_few_at_a_time_and_none_is_lost(broker, monkeypatch):
    monkeypatch.setattr(BUDGET.pool, "capacity", 8 * 250_000)
    settings = broker.settings(queue="large")
    sent = {f"{number}{'x' * 100_000}" for number in range(20)}
    async with started(AmqpExporter, settings | {"compression": "none"}) as exporter:
        for text in sent:
            await exporter.send(logs(text))
    receiver = build(AmqpReceiver, settings)
    receiver.context.outlet.refusal = TryAgain("the destination is down")
    await receiver.start()
    try:
        await until(lambda: receiver.stats.errors["connection"], receiver)
        receiver.context.outlet.refusal = None
        await until(lambda: set(texts(receiver)) == sent, receiver)
    finally:
        await receiver.stop()


async def test_a_message_that_waits_or_takes_long_holds_up_only_its_sender(broker):
    settings = broker.settings(queue="aside")
    await stepping_aside.others_pass_and_its_own_follow(AmqpReceiver, AmqpExporter, settings)
    await stepping_aside.others_pass_one_that_takes_long(AmqpReceiver, AmqpExporter, settings)


@pytest.mark.parametrize("will_last", [True, False])
async def test_too_many_that_wait_are_dropped_only_if_series_hold_the_memory(
    broker, monkeypatch, will_last
):
    monkeypatch.setattr("racktel.brokers.unsettled._PATIENCE_SECONDS", 0)
    settings = broker.settings(queue=f"flood-{will_last}")
    await stepping_aside.a_flood_loses_only_its_own(AmqpReceiver, AmqpExporter, settings, will_last)


@pytest.mark.parametrize(
    "scene",
    [
        stepping_aside.others_pass_many_that_take_long_to_decode,
        stepping_aside.others_pass_one_that_is_taken_in_parts,
    ],
)
async def test_no_long_work_is_done_in_the_line(broker, scene):
    await scene(AmqpReceiver, AmqpExporter, broker.settings(queue=scene.__name__))


async def test_a_daemons_samples_wait_for_its_large_message_and_the_schema_in_it(broker):
    def seen():
        batches = receiver.context.outlet.batches
        found = ((p.resource["host.name"], p.time_ns // 10**9) for b in batches for p in points(b))
        return list(dict.fromkeys(found))

    header = "$tacc_stats 2.3.5\n$hostname {}\n!cpu user,E,U=cs nice,E,U=cs system,E,U=cs{}\n"
    bodies = [
        header.format("c1", " idle,E,U=cs") + f"#{'.' * 2**20}\n1700000001 42 c1\ncpu 0 1 0 5 1\n",
        "\n1700000002 42 c1\ncpu 0 9 0 7 2\n",
        header.format("c2", "") + "\n1700000003 42 c2\ncpu 0 1 0 5\n",
    ]
    async with started(AmqpReceiver, broker.settings(queue="tacc-order")) as receiver:
        may_end = stepping_aside.hold_decoding(
            receiver, lambda batch: next(iter(points(batch))).time_ns == 1700000001 * 10**9
        )
        async with channel_of(broker) as channel:
            for body in bodies:
                await channel.default_exchange.publish(
                    aio_pika.Message(body.encode()), "tacc-order"
                )
        await until(lambda: seen() == [("c2", 1700000003)], receiver)
        may_end.set()
        await until(lambda: seen()[1:] == [("c1", 1700000001), ("c1", 1700000002)], receiver)
    assert not receiver.stats.errors


async def test_a_flooding_daemon_waits_in_the_siding_and_keeps_its_order(broker, tmp_path):
    times, flood_is_slow = {"c1": [], "c2": []}, True

    async def deliver(batch, _timeout):
        seen = dict.fromkeys((p.resource["host.name"], p.time_ns // 10**9) for p in points(batch))
        await asyncio.sleep(0.02 * flood_is_slow * sum(host == "c1" for host, _ in seen))
        for host, time in seen:
            times[host].append(time - 1_700_000_000)

    def sample(host, second):
        header = f"$tacc_stats 2.3.5\n$hostname {host}\n!cpu user,E,U=cs\n" * (not second)
        text = f"{header}\n{1_700_000_000 + second} 42 {host}\ncpu 0 {second}\n"
        return aio_pika.Message(text.encode())

    storage = build(FileStorage, {"directory": str(tmp_path)}, "file_storage")
    storage.context.section = "extensions"
    receiver = build(AmqpReceiver, broker.settings(queue="tacc-flood"))
    receiver.context.components, receiver.context.outlet.deliver = [storage], deliver
    await receiver.start()
    try:
        await until(lambda: receiver.connected, receiver)
        async with channel_of(broker) as channel:
            for one in sample("c2", 0), *(sample("c1", n) for n in range(1500)), sample("c2", 1):
                await channel.default_exchange.publish(one, "tacc-flood")
        await until(lambda: times["c2"] == [0, 1], receiver)
        assert len(times["c1"]) < 1200 and receiver.stats.siding()["most_of"] == "c1/tacc"
        flood_is_slow = False
        await until(lambda: times["c1"] == [*range(1500)], receiver)
    finally:
        await receiver.stop()
        await storage.stop()


async def test_a_huge_message_is_counted_and_never_held_whole(broker, monkeypatch):
    sizes = stepping_aside.sizes_that_arrive(monkeypatch)
    settings = broker.settings(queue="huge", max_message_bytes="300KiB")
    async with started(AmqpReceiver, settings) as receiver, channel_of(broker) as channel:
        for text in "x" * 20 * 2**20, "after":
            message = aio_pika.Message(logs(text).encode(), type="otlp.v1.logs")
            await channel.default_exchange.publish(message, "huge")
        await until(lambda: texts(receiver) == ["after"], receiver)
    assert max(sizes) == 300 * 2**10 + 1 and receiver.stats.errors == {"too_large": 1}
