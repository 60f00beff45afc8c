"""Syslog: both RFCs, both framings, both transports."""

import asyncio
import contextlib
import random
import resource
import socket
import ssl
from datetime import UTC, datetime, timedelta, timezone

import pytest
import trustme

from racktel.errors import BadData, ConfigError, TryAgain
from racktel.model.logs import log_batch
from racktel.model.resource import Resource
from racktel.model.signal import Signal
from racktel.receivers.syslog.framing import Framer
from racktel.receivers.syslog.parser import Parser
from racktel.receivers.syslog.receiver import SyslogReceiver
from racktel.testing import build
from tests.log_records import records, until
from tests.support import program

LOCAL = {"listen_address": "127.0.0.1:0"}
MODERN = (
    "<165>1 2024-05-01T12:00:00.000001+02:00 n1 app - ID7 "
    '[a@1 q="x\\"y\\]z\\\\" path="C:\\dir" ip="1" ip="2"][b] \ufeffhällo'
)


def ns(*moment):
    return int(datetime(*moment, tzinfo=UTC).timestamp()) * 10**9


def parse(text, zone=UTC):
    return Parser("auto", zone, True).parse(text, ns(2025, 1, 1))


def test_rfc_5424():
    record = parse(MODERN)
    attributes = dict(record.attributes)
    data = {name: dict(own.items) for name, own in attributes.pop("structured_data").items}
    assert data == {"a@1": {"q": 'x"y]z\\', "path": "C:\\dir", "ip": ("1", "2")}, "b": {}}
    assert attributes == {
        "priority": 165, "facility": 20, "version": 1, "hostname": "n1", "appname": "app",
        "msg_id": "ID7", "message": "hällo",
    }  # fmt: skip
    assert record[:4] == (MODERN, ns(2024, 5, 1, 10) + 1000, 10, "notice")
    assert parse("<0>1 - - - - - -")[1:4] == (0, 21, "emerg")


@pytest.mark.parametrize(
    "text, time_ns, host, program, pid",
    [
        ("Dec 31 23:59:59 n1 sshd[42]: hi: you", ns(2024, 12, 31, 22, 59, 59), "n1", "sshd", "42"),
        ("Jan  1 01:00:05 kernel: hi: you", ns(2025, 1, 1, 0, 0, 5), None, "kernel", None),
        ("Feb 29 01:00:00 fe80::1 x: hi: you", ns(2024, 2, 29), "fe80::1", "x", None),
        ("2024-05-01T12:00:00Z n1 a/b[7]: hi: you", ns(2024, 5, 1, 12), "n1", "a/b", "7"),
        ("cron: hi: you", 0, None, "cron", None),
    ],
)
def test_rfc_3164(text, time_ns, host, program, pid):
    record = parse(f"<14>{text}", timezone(timedelta(hours=1)))
    found = [dict(record.attributes).get(k) for k in ("hostname", "appname", "proc_id", "message")]
    assert (record.time_ns, found) == (time_ns, [host, program, pid, "hi: you"])


@pytest.mark.parametrize(
    "text, cause",
    [
        ("hello", "priority such as"),
        ("<192>x", "above 191"),
        ("<1>1 - host", "expected version, time"),
        ("<1>1 2024-13-01T00:00:00Z h a p m -", "no such time"),
        ("<1>Feb 30 00:00:00 h a: x", "no such time"),
        ('<1>1 - h a p m [id k="open] x', "structured data `id`"),
        ("<1>1 - h a p m text", "expected structured data"),
        ("<1>1 - h a p m " + "[a]" * 1001, "more than 1,000"),
    ],
    ids=lambda given: given[:30],
)
def test_causes(text, cause):
    with pytest.raises(BadData, match=cause):
        parse(text)


def test_framing_is_the_same_however_the_stream_is_cut():
    stream = (
        b"<1>a\n7 <1>b\nb\r4 <1>c\n\n60 <1>" + b"\n" * 57 + b"<1>" + b"x" * 60 + b"\n"
        b"12 monkeys\n<1>d\r\n9 <1>cut"
    )
    dice = random.Random(2)
    for _ in range(200):
        framer, found, at = Framer(50, 50, b"\n", False), [], 0
        while at < len(stream):
            step = dice.choice([1, 1, 2, 7, 200])
            found += framer.feed(stream[at : at + step])
            at += step
            assert framer.held <= 53
        found = [m if isinstance(m, bytes) else None for m in (*found, *framer.finish())]
        assert found == [b"<1>a", b"<1>b\nb\r", b"<1>c", None, None, b"12 monkeys", b"<1>d\r", None]


def test_fuzz():
    dice, taken = random.Random(3), []
    for _ in range(4000):
        text = list(dice.choice([MODERN, "<14>Feb 28 2024 01:00:00.5 n1 sshd[42]: hi"]))
        for _ in range(dice.randrange(1, 4)):
            at = dice.randrange(len(text))
            text[at : at + dice.randrange(3)] = dice.choice(' []"\\=<>-:09T\n\0٣ſ')
        try:
            taken.append((Resource.of({}), parse("".join(text))))
        except BadData as error:
            assert str(error)
    message = log_batch("test", taken, 1).message()
    assert 0 < len(message.resource_logs[0].scope_logs[0].log_records) == len(taken) < 4000


@pytest.fixture
async def listening():
    started = []

    async def start(**settings):
        started.append(build(SyslogReceiver, {"udp": LOCAL, "tcp": LOCAL} | settings))
        await started[-1].start()
        return started[-1]

    yield start
    for receiver in started:
        await receiver.stop()


def connect(receiver, transport):
    client = socket.socket(type=socket.SOCK_DGRAM if transport == "udp" else socket.SOCK_STREAM)
    client.connect(("127.0.0.1", receiver.listeners[transport].port))
    return client


@pytest.mark.parametrize("rfc", ["--rfc3164", "--rfc5424"])
@pytest.mark.parametrize("how", ["--udp", "--tcp", "--tcp --octet-count"])
async def test_util_linux_logger(listening, rfc, how):
    receiver = await listening(attributes={"site": "a"}, resource={"cluster.name": "c"})
    port = receiver.listeners[how[2:5]].port
    arguments = f"-n 127.0.0.1 -P {port} {rfc} {how} -t job --id=7 -p local0.err".split()
    logger = await asyncio.create_subprocess_exec(program("logger"), *arguments, "disk [sda] died")
    assert await logger.wait() == 0
    await until(lambda: records(receiver))
    (record,) = records(receiver)
    expected = {
        "message": "disk [sda] died",
        "appname": "job",
        "proc_id": "7",
        "facility": 16,
        "site": "a",
    }
    assert record.attributes.items() >= expected.items() and record.severity == (17, "err")
    assert record.resource == {"host.name": record.attributes["hostname"], "cluster.name": "c"}


@pytest.mark.parametrize("transport, which", [("udp", "a packet"), ("tcp", "message 2")])
async def test_a_bad_message_costs_no_other(listening, transport, which):
    strict, lenient = await listening(), await listening(on_error="send")
    for receiver in strict, lenient:
        with connect(receiver, transport) as client:
            for message in b"<14>one\n", b"\xff junk\n", b"<14>two":
                client.send(message)
    await until(lambda: len(records(strict)) == 2 and len(records(lenient)) == 3)
    assert [record.body for record in records(strict)] == ["<14>one", "<14>two"]
    assert strict.stats.dropped == {("malformed", Signal.LOGS): 1}
    assert f"{which} from 127.0.0.1: it does not start with a priority" in strict.stats.last_error
    assert "priority" in records(lenient)[1].attributes["syslog.error"]


async def test_bytes_that_are_not_text_are_spelt_out_up_to_a_limit(listening):
    receiver = await listening()
    with connect(receiver, "tcp") as client:
        sent = b"<14>%b\xff\n<14>%b\n" % (b"a" * 70_000, b"\xff" * 70_000)
        await asyncio.to_thread(client.sendall, sent)
    await until(lambda: len(records(receiver)) == 2)
    bodies = [record.body[4:] for record in records(receiver)]
    assert bodies == ["a" * 70_000 + "\\xff", "\ufffd" * 70_000]


async def test_packets_that_the_kernel_dropped_are_counted(listening):
    receiver = await listening()
    with connect(receiver, "udp") as client:
        for _ in range(400):  # more than any buffer, and the loop reads none meanwhile
            client.send(b"<14>" + b"x" * 60_000)
        await asyncio.sleep(0.1)
        client.send(b"<14>last")
    await receiver.stop()
    lost = receiver.stats.dropped["socket_full", Signal.LOGS]
    assert lost and lost + len(records(receiver)) == 401


@pytest.mark.parametrize("ending", ["room again", "stop"])
async def test_tcp_loses_nothing_while_the_pipeline_is_full(listening, ending):
    receiver = await listening(retry_on_failure={"initial_interval": "10ms"})
    receiver.context.outlet.refusal = TryAgain("full")
    with connect(receiver, "tcp") as client:
        client.send(b"<14>one\n<14>two\n")
        await until(lambda: receiver.stats.errors["refused"] > 1)
        if ending == "stop":
            await receiver.stop()
        receiver.context.outlet.refusal = None
        await until(lambda: records(receiver))
    assert [record.attributes["message"] for record in records(receiver)] == ["one", "two"]


@pytest.mark.parametrize(
    "opening, crowd_before", [(b"<14>hello\n", 0), (b"", 40), (b"<14>unfinished", 40)]
)
async def test_a_crowd_at_the_same_address_does_not_close_a_working_connection(
    listening, opening, crowd_before
):
    """Syslog has no acknowledgements, so a closed connection costs its sender a message."""
    receiver = await listening(tcp=LOCAL | {"max_connections": 30})
    with contextlib.ExitStack() as held:

        async def crowd(size):
            for _ in range(size):
                held.enter_context(connect(receiver, "tcp")).send(opening)
                await asyncio.sleep(0.002)

        async def say(text):
            good.send(b"<14>" + text.encode() + b"\n")
            await until(lambda: f"<14>{text}" in [one.body for one in records(receiver)])

        await crowd(crowd_before)
        good = held.enter_context(connect(receiver, "tcp"))
        await say("before")
        await crowd(80)
        await until(lambda: receiver.stats.errors["too_many_connections"] == 51 + crowd_before)
        await say("after")


async def test_a_crowd_that_is_being_read_gives_way_to_one_that_waits(listening, monkeypatch):
    receiver = await listening()
    with contextlib.ExitStack() as held:
        good = held.enter_context(connect(receiver, "tcp"))
        good.send(b"<14>before\n")
        await until(lambda: records(receiver))
        receiver.context.outlet.refusal = TryAgain("full")
        for _ in range(29):
            held.enter_context(connect(receiver, "tcp")).send(b"<14>busy\n")
        await until(lambda: receiver.stats.errors["refused"] >= 29)
        monkeypatch.setattr(resource, "getrlimit", lambda _: (45, 45))  # 30 are for connections
        held.enter_context(connect(await listening(), "tcp"))
        await until(lambda: receiver.stats.errors["too_many_connections"])
        receiver.context.outlet.refusal = None
        good.send(b"<14>after\n")
        await until(lambda: "<14>after" in [one.body for one in records(receiver)])


async def test_tls_with_nul_trailers(listening, tmp_path):
    authority, pem = trustme.CA(), str(tmp_path / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    tcp = LOCAL | {"tls": {"cert_file": pem, "key_file": pem}, "add_attributes": True}
    receiver = await listening(tcp=tcp, non_transparent_framing_trailer="NUL")
    authority.configure_trust(context := ssl.create_default_context())
    port = receiver.listeners["tcp"].port
    _, writer = await asyncio.open_connection("127.0.0.1", port, ssl=context)
    writer.write(b"<14>two\nlines\0")
    await until(lambda: records(receiver))
    writer.close()
    attributes = records(receiver)[0].attributes
    assert (attributes["message"], attributes["net.peer.ip"]) == ("two\nlines", "127.0.0.1")


def test_wrong_settings():
    with pytest.raises(ConfigError, match="name `udp:`, `tcp:` or both"):
        build(SyslogReceiver, {"protocol": "rfc3164"})
    with pytest.raises(ConfigError, match="not a time zone"):
        build(SyslogReceiver, {"udp": LOCAL, "location": "Moon/Base"})


CODE = "%LINK-3-UPDOWN"
EVENING = ns(2024, 3, 8, 19, 46, 3)


@pytest.mark.parametrize(
    "header, host, program, time_ns",
    [
        (
            f"412: leaf1: Mar  8 2024 19:46:03.295 UTC: {CODE}: ",
            "leaf1",
            CODE,
            EVENING + 295 * 10**6,
        ),
        (f"412: leaf1: 000123: *Mar  8 20:46:03 CET: {CODE}: ", "leaf1", CODE, EVENING),
        (f"412: .Mar  8 19:46:03: {CODE}: ", None, CODE, EVENING),
        (f"412: 10.0.0.1: 1w2d: {CODE}: ", "10.0.0.1", CODE, 0),
        (f"412: leaf1: {CODE}: ", "leaf1", CODE, 0),
        (f"wlc1: *apfTask_3: Mar 08 19:46:03.000: {CODE}: ", "wlc1", CODE, EVENING),
        (f"wlc1: *A LONG-Name: Mar 08 19:46:03.000: {CODE}: ", "wlc1", CODE, EVENING),
        (
            f"412: AP:00aa.00bb.00cc: *Mar  8 19:46:03.000: {CODE}: ",
            "00aa.00bb.00cc",
            CODE,
            EVENING,
        ),
        (f"412: {CODE}: ", None, CODE, 0),
        (f": 2024 Mar  8 14:46:03 EST: {CODE}: ", None, CODE, EVENING),
        (f"leaf1: 2024 Mar  8 19:46:03 XYZT: {CODE}: ", "leaf1", CODE, EVENING),
        (f"2024 Mar  8 19:46:03 leaf1 {CODE}: ", "leaf1", CODE, EVENING),
        ("9: leaf1 RP/0/RSP0/CPU0:Mar  8 19:46:03.0 : ifmgr[20]: ", "leaf1", "ifmgr", EVENING),
        (f"Mar 08 2024 19:46:03 leaf1 : {CODE}: ", "leaf1", CODE, EVENING),
        (f"Mar  8 19:46:03 leaf1: {CODE}: ", "leaf1", CODE, EVENING),
        (f"Mar  8 19:46:09 leaf1 412: Mar  8 19:46:03: {CODE}: ", "leaf1", CODE, EVENING),
        ("Mar  8 19:46:03 2024 leaf1 %%10IFNET/3/PHY: ", "leaf1", "%%10IFNET/3/PHY", EVENING),
        ("2024-03-09 03:46:03+08:00 leaf1 %%01IF/4/A(l)[0]:", "leaf1", "%%01IF/4/A(l)", EVENING),
        ("Mar  8 2024 21:46:03+02:00 DST leaf1 %%01IF/3/A:", "leaf1", "%%01IF/3/A", EVENING),
        ("Mar  8 2024 11:46:03.000.1-08:00 leaf1 %%01IF/3/A:", "leaf1", "%%01IF/3/A", EVENING),
        ("Mar  8 19:46:03 2024 leaf1:  %%10IF/3/A: ", "leaf1", "%%10IF/3/A", EVENING),
        (f"Mar  8 19:46:03: leaf1: %STKUNIT0-M:CP {CODE}: ", "leaf1", CODE, EVENING),
        ("leaf1 %%10IF/3/A(l): ", "leaf1", "%%10IF/3/A(l)", 0),
        (f"412: 2001:db8::1: Mar  8 19:46:03: {CODE}: ", "2001:db8::1", CODE, EVENING),
        (f"412: 00:01:02: {CODE}: ", None, CODE, 0),
        ("Mar  8 19:46:03 UTC 2024 leaf1 Ebra: ", "leaf1", "Ebra", EVENING),
        ("Mar  8 19:46:03 CRON: ", None, "CRON", EVENING),
    ],
)
def test_switches_keep_their_host_time_severity_and_text(header, host, program, time_ns):
    record = parse(f"<187>{header}port 1: down")
    found = [dict(record.attributes).get(key) for key in ("hostname", "appname", "message")]
    assert found == [host, program, "port 1: down"]
    assert (record.time_ns, record.severity_text) == (time_ns, "err")


def test_without_a_priority_huaweis_code_gives_the_severity():
    line = "Mar  8 2024 19:46:03 leaf1 %%01IFNET/4/IF_STATE(l)[0]:down"
    assert Parser("auto", UTC, False).parse(line, 0).severity_text == "warning"


def test_a_programs_text_is_not_taken_for_a_switchs_header():
    found = dict(parse(f"<14>Mar  8 19:46:03 leaf1 Ebra: {CODE}: down").attributes)
    assert (found["hostname"], found["appname"]) == ("leaf1", "Ebra")
    assert Parser("auto", UTC, False).parse(f"412: {CODE}: down", 0).severity_text == "err"
