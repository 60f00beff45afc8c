"""Line protocol: its grammar, its metrics, and the write routes."""

import asyncio
import gzip
import random

import aiohttp
import pytest

from racktel.errors import TooLarge, TryAgain
from racktel.formats.influx.parser import LineConverter, parse_lines
from racktel.model.batch import Batch
from racktel.model.points import points
from racktel.model.signal import Signal
from racktel.receivers.influxdb.receiver import InfluxdbReceiver
from racktel.testing import build, value
from tests.support import program

NOW = 1_700_000_000_123_456_789


def convert(text, converter=None):
    lines, errors = parse_lines(text.encode(), "", NOW)
    assert not errors
    return (converter or LineConverter("influxdb")).batch(lines)


@pytest.mark.parametrize(
    "text, measurement, tags, fields",
    [
        (r"a\ b\,c=d,k\==v\ \, f\ \==1", "a b,c=d", {"k=": "v ,"}, {"f =": 1.0}),
        (r"m,d=C:\dir,t=a\\ b f=1.", "m", {"d": r"C:\dir", "t": r"a\ b"}, {"f": 1.0}),
        ('"m",t="q" "f"=.5', '"m"', {"t": '"q"'}, {'"f"': 0.5}),
        ('m s="a, b=\n\\"\\\\\\n",f=1', "m", {}, {"s": 'a, b=\n"\\\\n', "f": 1.0}),
        (
            "m   a=-1i,b=2u,c=1e3,d=T,e=false",
            "m",
            {},
            {"a": -1, "b": 2, "c": 1e3, "d": True, "e": False},
        ),
        ("\ufeff# note\r\n\r\n m,ü=é f=1,f=2 \r\n", "m", {"ü": "é"}, {"f": 2.0}),
    ],
)
def test_grammar(text, measurement, tags, fields):
    (line,), errors = parse_lines(text.encode(), "", NOW)
    assert (line.measurement, dict(line.tags), line.fields) == (measurement, tags, fields)
    assert list(map(type, line.fields.values())) == list(map(type, fields.values()))
    assert line.time_ns == NOW and not errors


@pytest.mark.parametrize(
    "bad, cause",
    [
        *((b"m f=" + v, "not a number") for v in (b"+1", b"NaN", b"inf", b"1_0", b"-1u", b"")),
        (b"m", "no fields"),
        (b"m,t=1 17", "expected field=value"),
        (b",t=1 f=1", "no measurement"),
        (b"m,t= f=1", "needs a name and a value"),
        (b"m,t=a=b f=1", "not escaped"),
        (b"m,t=1,t=2 f=1", "comes twice"),
        (b"m f=9223372036854775808i", "64 bits"),
        (b"m f=" + b"9" * 5000 + b"u", "64 bits"),
        (b"m f=1e999", "a double"),
        (b'm s="open 1', "not closed"),
        (b"m f=1 12:00", "not a timestamp"),
        (b"m f=1 -5", "not from 1970"),
        (b"m,t=\xff f=1", "not UTF-8"),
        (b"m" * 70_000 + b" f=1", "longer than"),
        (b"m " + b"f" * 70_000 + b"=1", "name is longer than"),
        (b'm a=1,s="x,y",b=1x,c=2', "the field `b` has `1x`"),
    ],
    ids=lambda given: str(given)[:30],
)
def test_a_bad_line_is_named_and_costs_no_other(bad, cause):
    lines, (error,) = parse_lines(b'a s="x\ny"\n' + bad + b'\nb f=1\nc s="z"', "", NOW)
    assert [(line.number, line.measurement) for line in lines] == [(1, "a"), (4, "b"), (5, "c")]
    assert error.number == 3 and cause in error.cause


def test_names_types_and_resources():
    text = """
        net,host=a,interface=eth0 bytes_recv=9007199254740993i,huge=18446744073709551615u
        net,host=a,interface=all tcp_activeopens=1i
        system,host=a uptime=5i,load1=0.5,uptime_format="5 s",on=true
        temp,host=a value=21
        mine,host=a done=1i
        flops_any,cluster=c,hostname=n1,type=hwthread,type-id=23 value=1203.3 1740027951
    """
    converter = LineConverter("influxdb", ["mine_*"])
    found = list(points(convert(text, converter)))
    counters = {point.metric.name for point in found if point.metric.monotonic}
    assert counters == {"net_bytes_recv", "net_huge", "system_uptime", "mine_done"}
    assert value(found, "net_bytes_recv") == 2**53 + 1 and value(found, "net_huge") == 2.0**64
    assert (value(found, "temp_value"), value(found, "system_on")) == (21, 1)
    assert converter.strings_skipped == 1 and found[0].resource["host.name"] == "a"
    flops = found[-1]
    assert (flops.metric.name, flops.time_ns) == ("flops_any", 1740027951 * 10**9)
    assert flops.attributes == {"type": "hwthread", "type-id": "23"}
    assert (flops.resource["host.name"], flops.resource["cluster.name"]) == ("n1", "c")


def test_hosts_and_times_share_a_layout_whatever_the_order():
    text = "m,host=a x=3,y=4 2\nn,host=a z=1 1\nm,host=a y=2,x=1 1\nn,host=a z=2 2\n"
    batch = convert(text + "n,host=b z=5 1\nm,host=b x=6 1\nm,host=b y=7 1")
    assert len({frame.layout for _, frame in batch.frames()}) == 1
    found = [(p.value, p.time_ns) for p in points(batch) if p.metric.name == "m_x"]
    assert found == [(1, 1), (3, 2), (6, 1)]


@pytest.mark.parametrize(
    "body",
    [
        b"x\n" * 100_001,
        (b"m " + b",".join(b"f%d=1" % n for n in range(1000)) + b"\n") * 251,
        b"m,t=" + b"x" * 60_000 + b" " + b",".join(b"f%d=1" % n for n in range(2000)),
        (b"m " + b"f=1," * 1000 + b"g=1e999\n") * 250,
    ],
    ids=["lines", "fields", "tags", "repeated and refused fields"],
)
def test_limits(body):
    with pytest.raises(TooLarge):
        parse_lines(body, "", NOW)


def test_fuzz():
    dice, converter, taken = random.Random(1), LineConverter("influxdb"), 0
    for _ in range(3000):
        line = bytearray(rb'm\ x,host=a,t=b\,c i=1i,f=2.5e3,b=t,s="q\"",u=3u 1700000000')
        for _ in range(dice.randrange(1, 4)):
            at = dice.randrange(len(line))
            line[at : at + dice.randrange(3)] = bytes([dice.choice(b' ,="\\\n\r#-9ie\xff\0')])
        lines, errors = parse_lines(line + b"\ngood f=1", "s", NOW)
        assert lines[-1].measurement == "good" and all(error.cause for error in errors)
        batch = converter.batch(lines)
        assert Batch.decode(Signal.METRICS, batch.encode()).items == batch.items
        taken += not errors
    assert 0 < taken < 3000


@pytest.fixture
async def server():
    receiver = build(InfluxdbReceiver, {"endpoint": "127.0.0.1:0", "max_request_body_size": "1MiB"})
    await receiver.start()
    async with aiohttp.ClientSession(f"http://127.0.0.1:{receiver.listener.port}") as receiver.web:
        receiver.taken = lambda: [p for b in receiver.context.outlet.batches for p in points(b)]
        yield receiver
    await receiver.stop()


@pytest.mark.parametrize("route", ["/write?db=d", "/api/v2/write?bucket=b&org=o"])
async def test_every_precision_gzipped_and_chunked(server, route):
    async def pieces():
        for byte in gzip.compress(b"m f=1 7"):
            yield bytes([byte])

    units = {"n": 1, "ns": 1, "u": 10**3, "us": 10**3, "ms": 10**6, "s": 10**9}
    units |= {"m": 60 * 10**9, "h": 3600 * 10**9}
    for unit in units:
        headers = {"Content-Encoding": "gzip"}
        reply = await server.web.post(f"{route}&precision={unit}", data=pieces(), headers=headers)
        assert reply.status == 204
    assert [point.time_ns for point in server.taken()] == [7 * ns for ns in units.values()]


@pytest.mark.parametrize("route, key", [("/write", "error"), ("/api/v2/write", "message")])
async def test_refusals(server, route, key):
    async def post(body, query=""):
        reply = await server.web.post(route + query, data=body)
        return reply.status, (await reply.json())[key]

    padding = b"#" * 600_000
    assert await post(b"m f=1\nbad\nm g=2\n" + padding) == (
        400,
        "partial write: line 2: it has no fields",
    )
    assert len(server.taken()) == 2 and server.stats.dropped["malformed", Signal.METRICS] == 1
    assert "unknown precision" in (await post(b"m f=1", "?precision=days"))[1]
    assert (await post(b"x\n" * 100_001))[0] == 413
    server.context.outlet.refusal = TryAgain("the queue is full")
    assert await post(b"m f=1\nbad") == (503, "the queue is full")


async def test_influxdbs_own_client_imports_a_file(server, tmp_path):
    (tmp_path / "dump").write_text(
        "# DDL\nCREATE DATABASE d\n# DML\n# CONTEXT-DATABASE: d\nmem,host=a free=5i 1700000000\n"
    )
    place = "-host", "127.0.0.1", "-port", str(server.listener.port)
    importing = "-import", "-path", tmp_path / "dump", "-precision", "s"
    client = await asyncio.create_subprocess_exec(program("influx"), *place, *importing)
    assert await client.wait() == 0
    assert [(p.metric.name, p.value, p.time_ns) for p in server.taken()] == [
        ("mem_free", 5, 1700000000 * 10**9)
    ]
    assert (await server.web.post("/query", data={"q": 'CREATE DATABASE "d"'})).status == 200
    assert (await server.web.get("/query?q=SELECT+1")).status == 400
