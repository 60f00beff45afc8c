"""The `prometheus` source, on pages that the test writes and on a real Prometheus's own."""

import math
import random

import pytest
from aiohttp import web

from racktel.errors import BadData, ConfigError, TooLarge
from racktel.formats.prometheus.store import render_batch
from racktel.model.batch import Batch
from racktel.model.points import points
from racktel.model.resource import Resource, local_host_name
from racktel.model.signal import Signal
from racktel.receivers.prometheus.exposition import PageReader
from racktel.receivers.prometheus.source import PrometheusSource
from racktel.testing import build, value
from tests.log_records import until
from tests.support import fetch, parse_exposition

PAGE = r"""# HELP ops Operations\nso far
# TYPE ops counter
ops{path="a \"b\" {c}, \\",job="theirs"} 5
a:rule  { x = "1" , }	+Inf	1700000000000
# TYPE wait histogram
wait_bucket{le="+Inf"} 9
wait_bucket{le="0.5"} 2
wait_bucket{le="1"} 6
wait_sum 7.5
wait_count 9
# TYPE gc summary
gc{quantile="0.5"} 0.25
gc_sum 3
gc_count 4
# TYPE partial histogram
partial_bucket{le="1"} 1
"""


def as_batch(frame):
    return Batch(Signal.METRICS, [(Resource.of({}), frame)])


def test_types_escapes_and_times():
    reader = PageReader({}, frozenset(), 100)
    frame = reader.read(("\ufeff" + PAGE.replace("\n", "\r\n")).encode(), 1)
    found = {point.metric.name: point for point in points(as_batch(frame))}
    assert found["ops"].metric.monotonic and found["ops"].metric.description.count("\n") == 1
    assert found["ops"].attributes["path"] == 'a "b" {c}, \\' and found["ops"].time_ns == 1
    assert found["a:rule"][2:5] == ({"x": "1"}, math.inf, 1700000000 * 10**9)
    assert found["wait"].value == (9, 7.5, (0.5, 1), (2, 4, 3))
    assert found["gc"].value == (4, 3, (0.5,), (0.25,))
    assert found["partial_bucket"][2:4] == ({"le": "1"}, 1) and not reader.errors
    again = reader.read(PAGE.replace("} 5", "} 6").encode(), 2)
    assert again.layout is frame.layout and value(list(points(as_batch(again))), "ops") == 6


@pytest.mark.parametrize(
    "bad, cause",
    [
        ("x", "expected a number"),
        ("x 1_0", "expected a number"),
        ("x{a=1} 1", 'expected name="value"'),
        ('x{a="1",a="2"} 1', "comes twice"),
        ("9x 1", "not a metric's name"),
        ("good 3", "came before"),
        ("x 1 -5", "not in milliseconds"),
    ],
)
def test_a_bad_line_is_named_and_costs_no_other(bad, cause):
    reader = PageReader({}, frozenset(), 100)
    frame = reader.read(f"good 1\n{bad}\nlast 2".encode(), 1)
    assert frame.numbers().tolist() == [1, 2]
    assert len(reader.errors) == 1 and "line 2: " in reader.errors[0] and cause in reader.errors[0]


def test_pages_that_are_refused_whole():
    reader = PageReader({}, frozenset(), 2)
    with pytest.raises(TooLarge, match="sample_limit"):
        reader.read(b"a 1\nb 1\nc 1\n", 1)
    with pytest.raises(BadData, match="not Prometheus's text format: line 1"):
        reader.read(b"<html>\n<p>hello there</p>", 1)


@pytest.mark.filterwarnings("error")
def test_fuzz():
    dice, reader = random.Random(5), PageReader({}, frozenset(), 100)
    for _ in range(1000):
        page = bytearray(PAGE.encode())
        for _ in range(dice.randrange(1, 5)):
            at = dice.randrange(len(page))
            junk = dice.choice([*b'{ } " \\ , = # - NaN Inf 1e300 \xff'.split(), b" ", b"\n", b""])
            page[at : at + dice.randrange(4)] = junk
        batch = as_batch(reader.read(b"good 1\n" + page, 1))
        assert value(list(points(Batch.decode(Signal.METRICS, batch.encode()))), "good") == 1


async def test_a_real_exporters_page_comes_out_as_it_went_in(processes):
    address = f"127.0.0.1:{processes.prometheus({}).port}"
    page, reader = fetch(f"http://{address}/metrics"), PageReader({}, frozenset(), 10_000)
    served = b"".join(render_batch(as_batch(reader.read(page.encode(), 1)))).decode()

    def comparable(text):
        def normal(labels):
            return frozenset((k, float(v) if k == "le" else v) for k, v in labels if v)

        return {(n, normal(own)): str(v) for (n, own), v in parse_exposition(text).items()}

    assert comparable(served) == comparable(page) and "_bucket{" in page and not reader.errors
    source = build(PrometheusSource, {"targets": [address]})
    found = list(points(await source.poll_now()))
    await source.close()
    assert value(found, "up") == value(found, "prometheus_build_info") == 1


@pytest.fixture
async def exporter():
    async def handle(request):
        requests.append(request)
        return web.Response(text=PAGE, status=500 if request.path == "/broken" else 200)

    requests, runner = [], web.ServerRunner(web.Server(handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield runner.addresses[0][1], requests
    await runner.cleanup()


async def test_the_collectors_form(exporter):
    port, requests = exporter
    static = [{"targets": [f"127.0.0.1:{port}"], "labels": {"rack": "r1"}}]
    often = {"job_name": "daos", "scrape_interval": "20ms", "params": {"key": ["hush"]}}
    often |= {"authorization": {"credentials": "token"}, "static_configs": static}
    seldom = {"job_name": "other", "metrics_path": "/broken", "static_configs": static}
    config = {"global": {"scrape_interval": "1000d"}, "scrape_configs": [often, seldom]}
    source = build(PrometheusSource, {"config": config})
    await source.start()
    await until(lambda: len(source.context.outlet.batches) > 5 and source.stats.errors)
    await source.stop()
    assert [request.path for request in requests].count("/broken") == 1
    asked = next(request for request in requests if request.path == "/metrics")
    assert (asked.query["key"], asked.headers["Authorization"]) == ("hush", "Bearer token")
    found = [point for batch in source.context.outlet.batches for point in points(batch)]
    ups = {(p.resource["service.name"], p.value) for p in found if p.metric.name == "up"}
    assert ups == {("daos", 1), ("other", 0)} and "hush" not in repr(found)
    ops = next(point for point in found if point.metric.name == "ops")
    assert ops.resource["service.instance.id"] == f"{local_host_name()}:{port}"
    assert (ops.attributes["rack"], ops.attributes["exported_job"]) == ("r1", "theirs")


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({}, "name what to scrape"),
        ({"targets": ["ftp://x"]}, "not a URL"),
        ({"targets": ["n[1-30000]:1"]}, "more than 20,000"),
        ({"config": {"scrape_configs": [{"job_name": "j", "dns_sd_configs": []}]}}, "unknown key"),
    ],
)
def test_wrong_settings(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        build(PrometheusSource, settings)


def test_one_variable_can_name_several_pages():
    source = build(PrometheusSource, {"targets": "http://a:1/m?k=x,y, https://b:2/m"})
    assert [page.url for page in source.settings.pages()] == ["http://a:1/m?k=x,y", "https://b:2/m"]


OPENMETRICS = "application/openmetrics-text; version=1.0.0"
WITH_EXEMPLARS = r"""# HELP calls Calls made
# TYPE calls counter
calls_total 8 # {trace="%s"} 1
calls_total{at="a # {b} 1"} 9 1790000000.25 # {trace="}"} 1 1790000000.1
calls_created 1.7e9
# TYPE wait histogram
# UNIT wait seconds
wait_bucket{le="1.0"} 2 # {} 0.5
wait_bucket{le="+Inf"} 3 # {trace="x"} 7 1790000000
wait_count 3
wait_sum 8
# TYPE "disk.free" gauge
{"disk.free","mount.point"="/"} 4 1790000001
# EOF
"""


@pytest.mark.parametrize("content_type", [OPENMETRICS, "text/plain"])
def test_openmetrics_with_exemplars_and_times_in_seconds(content_type):
    reader = PageReader({}, frozenset(), 100)
    frame = reader.read((WITH_EXEMPLARS % "ab").encode(), 1, True, content_type)
    found = [(p.metric.name, p.attributes, p.value, p.time_ns) for p in points(as_batch(frame))]
    assert not reader.errors and found == [
        ("wait", {}, (3, 8, (1,), (2, 1)), 1),
        ("calls_total", {}, 8, 1),
        ("calls_total", {"at": "a # {b} 1"}, 9, 1790000000_250000000),
        ("calls_created", {}, 1.7e9, 1),
        ("disk_free", {"mount_point": "/"}, 4, 1790000001 * 10**9),
    ]
    assert frame.layout.series[1].metric.description == "Calls made"
    again = reader.read((WITH_EXEMPLARS % "cd").encode(), 2, True, content_type)
    assert again.layout is frame.layout


def test_the_last_number_of_a_page_that_is_cut_short_is_not_believed():
    reader = PageReader({}, frozenset(), 100)
    assert reader.read(b"a 1\nb 12", 1, True, OPENMETRICS).numbers().tolist() == [1]
    assert "line 2: the page is cut short" in reader.errors[0]


@pytest.mark.parametrize("low, count", [(0.5, 2.5), (4, 3), (-1, 3)])
def test_counts_that_no_histogram_can_hold_keep_their_values(low, count):
    page = '# TYPE h histogram\nh_bucket{{le="1"}} {0}\nh_bucket{{le="+Inf"}} {1}\nh_count {1}\n'
    reader = PageReader({}, frozenset(), 100)
    reader.read((page.format(1, 2) + PAGE).encode(), 1)
    found = list(points(as_batch(reader.read((page.format(low, count) + PAGE).encode(), 2))))
    assert (value(found, "h_bucket", le="1"), value(found, "h_count")) == (low, count)
    assert value(found, "wait") == (9, 7.5, (0.5, 1), (2, 4, 3)) and not reader.errors
