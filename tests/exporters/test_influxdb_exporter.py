"""Line protocol, and the exporter against a real InfluxDB 1."""

import gzip
import json
import math
import urllib.parse
import urllib.request

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)

from racktel.errors import ConfigError, TryAgain
from racktel.exporters.influxdb import InfluxdbExporter
from racktel.formats.influx.line_protocol import LineWriter, lines
from racktel.formats.influx.parser import LineConverter, parse_lines
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.testing import build
from tests.destinations import add_histogram, add_number, batch_of, scope_of, serving
from tests.support import Processes, eventually, fetch, free_port, program


def readings():
    request = ExportMetricsServiceRequest()
    scope = scope_of(request, {"host.name": "n1"})
    add_number(scope, "mem_free", 2**62 + 1, 10)
    add_number(scope, "mem_used_percent", 12.5, 10)
    add_number(scope, "mem_dirty", math.nan, 10)
    add_number(scope, "mem_slab", 0, 10, ended=True)
    add_number(scope, "dpu_bytes_read", 4096, 10, {"name": "Malloc 0"})
    add_number(scope, "net_bytes_recv", 7, 10, {"host": "other"}, counter=True)
    add_number(scope, "solver.steps", 3, 10)
    add_histogram(scope, "wait", [0.5], [1, 2], 10)
    return batch_of(request)


def test_telegrafs_series_get_their_measurement_field_and_type_back():
    assert [line.removesuffix(" 10000000000\n") for line in lines(readings())] == [
        f"mem,host=n1 free={2**62 + 1}i,used_percent=12.5",
        r"dpu,name=Malloc\ 0,host=n1 bytes_read=4096.0",
        "solver.steps,host=n1 value=3i",
        "wait,host=n1 0.5=1.0,+Inf=3.0,sum=1.5,count=3.0",
        "net,host=other,resource_host=n1 bytes_recv=7i",
    ]


@pytest.mark.parametrize(
    "schema, expected",
    [
        ("telegraf-prometheus-v1", "net_bytes_recv,host=other,resource_host=n1 counter=7i"),
        ("telegraf-prometheus-v2", "prometheus,le=0.5,host=n1 wait_bucket=1.0"),
    ],
)
def test_the_collectors_schemas(schema, expected):
    text, lost = LineWriter(schema).text(*next(readings().frames()))
    assert expected in text and lost == 1


def test_points_share_a_line_only_if_they_share_a_time():
    request = ExportMetricsServiceRequest()
    scope = scope_of(request, {})
    for name, second in ("mem_free", 1), ("mem_used", 2), ("mem_free", 3):
        add_number(scope, name, second, second)
    assert list(lines(batch_of(request))) == [
        "mem free=1i 1000000000\n",
        "mem used=2i 2000000000\n",
        "mem free=3i 3000000000\n",
    ]


@pytest.fixture(scope="module")
def influxdb(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("influxdb"), free_port()
    (folder / "influxdb.conf").write_text(f"""
reporting-enabled = false
reporting-disabled = true
bind-address = "127.0.0.1:{free_port()}"
[meta]
dir = "{folder}/meta"
[data]
dir = "{folder}/data"
wal-dir = "{folder}/wal"
[http]
bind-address = "127.0.0.1:{port}"
""")
    processes = Processes(folder)
    processes.start(program("influxd"), "-config", folder / "influxdb.conf", port=port)

    def query(db, text):
        asked = urllib.parse.urlencode({"db": db, "q": text, "epoch": "s"})
        (result,) = json.loads(fetch(f"{query.url}/query?{asked}"))["results"]
        series = result.get("series", [])
        return [dict(zip(s["columns"], row, strict=True)) for s in series for row in s["values"]]

    query.url = f"http://127.0.0.1:{port}"
    eventually(lambda: fetch(f"{query.url}/ping") == "")
    yield query
    processes.stop_all()


async def send(batch, **options):
    exporter = build(InfluxdbExporter, options)
    try:
        return await exporter.send(batch)
    finally:
        await exporter.stop()


async def test_influxdb_holds_the_readings_and_a_type_conflict_costs_only_its_line(influxdb):
    db = 'my "lab"'
    options = {"endpoint": influxdb.url, "v1_compatibility": {"enabled": True, "db": db}}
    assert (await send(readings(), payload_max_lines=2, **options)).items == 1  # the NaN
    expected = {"time": 10, "free": 2**62 + 1, "host": "n1", "used_percent": 12.5}
    assert influxdb(db, "SELECT * FROM mem") == [expected]
    assert influxdb(db, 'SELECT "count" FROM wait') == [{"time": 10, "count": 3}]

    request = ExportMetricsServiceRequest()
    scope = scope_of(request, {})
    add_number(scope, "mem_free", 0.5, 20)
    add_number(scope, "cpu_usage_user", 1e-7, 20)
    rejected = await send(batch_of(request), **options)
    assert rejected.items == 1 and "conflict" in rejected.message
    assert influxdb(db, "SELECT * FROM cpu") == [{"time": 20, "usage_user": 1e-7}]


@pytest.mark.parametrize(
    "measurement, tags, fields",
    [
        ("zfs_pool", "", {"arc_hits": 3, "online": True, "slow": False, "used_percent": 1.5}),
        ("net_response", "", {"result_code": 0}),  # not `net`, with `response_result_code`
        ("dpu", "", {"cores": 8}),
        ("mem_used", ",hostname=n1,type=node", {"value": 2.5}),
        ("go_goroutines", "", {"gauge": 7.5}),
        ("prometheus", "", {"disk_seeks": 4.5}),
    ],
)
async def test_what_came_as_line_protocol_joins_its_own_history(
    influxdb, measurement, tags, fields
):
    written = ",".join(f"{k}={v}{'i' * (type(v) is int)}" for k, v in fields.items())
    options = {"endpoint": influxdb.url, "v1_compatibility": {"enabled": True, "db": "moved"}}
    parsed, _ = parse_lines(f"{measurement}{tags} {written} 20".encode(), "s", 0)
    received = LineConverter("influxdb").batch(parsed)
    relayed = Batch.decode(Signal.METRICS, received.message().SerializeToString())
    assert await send(relayed, **options) is None
    # InfluxDB would refuse the sender's own line if a field had changed its type.
    direct = f"{measurement} {written} 10".encode()
    urllib.request.urlopen(f"{influxdb.url}/write?db=moved&precision=s", direct).close()
    rows = influxdb("moved", f"SELECT *::field FROM {measurement}")
    assert rows == [{"time": 10, **fields}, {"time": 20, **fields}]


_awkward = st.text('ab ,="\\\n%#é\0', min_size=1, max_size=6) | st.just("time")


@settings(max_examples=40)
@given(_awkward, _awkward, st.dictionaries(_awkward, _awkward, max_size=1))
async def test_no_text_breaks_out_of_its_place(influxdb, name, host, attributes):
    request = ExportMetricsServiceRequest()
    add_number(scope_of(request, {"host.name": host}), name, 1, 10, attributes)
    assert len(list(lines(batch_of(request)))) == 1
    v1 = {"enabled": True, "db": "awkward"}
    assert await send(batch_of(request), endpoint=influxdb.url, v1_compatibility=v1) is None


async def test_the_v2_route_token_and_limits():
    seen, statuses = [], [404]

    async def handle(request):
        seen.append((request, gzip.decompress(await request.read()).decode()))
        return web.Response(status=statuses.pop() if statuses else 204)

    async with serving(handle) as url:
        options = {"endpoint": f"{url}/influx/", "org": "a&b", "bucket": "c", "token": "secret"}
        with pytest.raises(TryAgain, match="bucket"):
            await send(readings(), **options)
        seen.clear()
        await send(readings(), payload_max_lines=2, **options)
    request = seen[0][0]
    assert (request.path, dict(request.query)) == (
        "/influx/api/v2/write",
        {"org": "a&b", "bucket": "c"},
    )
    assert request.headers["Authorization"] == "Token secret"
    assert [body.count("\n") for _, body in seen] == [2, 2, 1]
    assert "".join(body for _, body in seen) == "".join(lines(readings()))


def test_it_says_what_is_missing():
    with pytest.raises(ConfigError, match="bucket"):
        build(InfluxdbExporter, {"endpoint": "http://127.0.0.1:1"})


@pytest.mark.parametrize("key", ["host\\", "host\0"])
def test_a_label_cannot_pass_for_another_once_written(key):
    request = ExportMetricsServiceRequest()
    point = scope_of(request, {"host.name": "n1"}).metrics.add(name="a").gauge.data_points.add()
    point.as_int, point.time_unix_nano = 1, 5
    point.attributes.add(key=key).value.string_value = "n2"
    [(resource, frame)] = batch_of(request).frames()
    assert LineWriter().text(resource, frame) == ("a,host_=n2,host=n1 value=1i 5\n", 0)


@pytest.mark.parametrize(
    "rest, options, query",
    [
        ("/api/v2/write?org=a%26b&bucket=c&precision=s", {}, {"org": "a&b", "bucket": "c"}),
        ("?orgID=0a1b", {"bucket": "c"}, {"orgID": "0a1b", "bucket": "c"}),
        ("?orgID=0a1b&bucket=d", {"org": "a", "bucket": "c"}, {"org": "a", "bucket": "c"}),
        ("/api/v3/write_lp?db=c", {}, {"bucket": "c"}),
    ],
)
async def test_the_endpoints_own_parameters_are_kept(rest, options, query):
    seen = []

    async def handle(request):
        seen.append((request.path, dict(request.query)))
        return web.Response(status=204)

    async with serving(handle) as url:
        await send(readings(), endpoint=url + rest, **options)
    assert seen == [("/api/v2/write", query)]


async def test_data_waits_while_influxdb_2_asks_for_an_organisation():
    async def handle(request):
        refusal = {"code": "invalid", "message": "Please provide either orgID or org"}
        return web.json_response(refusal, status=400)

    async with serving(handle) as url:
        with pytest.raises(TryAgain, match="InfluxDB 2 needs `org`"):
            await send(readings(), endpoint=url, bucket="c")


async def test_influxdb_1_takes_its_database_from_the_endpoint(influxdb):
    endpoint = f"{influxdb.url}/write?db=named&precision=s"
    await send(readings(), endpoint=endpoint, v1_compatibility={"enabled": True})
    assert influxdb("named", "SELECT used_percent FROM mem") == [{"time": 10, "used_percent": 12.5}]
