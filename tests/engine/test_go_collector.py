"""Interoperation with the real OpenTelemetry Collector, which is built on first use."""

import json
import re
import subprocess
import time
import urllib.request

import pytest

from racktel.model.otlp_json import parse_json
from racktel.model.schema import request_class
from racktel.model.signal import Signal
from tests import otlp_data as data
from tests.support import ROOT, eventually, fetch, free_port, parse_exposition, program

pytestmark = pytest.mark.timeout(900)

RESOURCE = {"service.name": "app", "service.instance.id": "i-1", "os.type": "linux"}
HISTOGRAM = {"count": 6, "sum": 7.5, "explicitBounds": [0.5, 2e6], "bucketCounts": [1, 2, 3]}
SUMMARY = {"count": 4, "sum": 2, "quantileValues": [{"quantile": 0.5, "value": 3}]}
ITEMS = {
    Signal.METRICS: [
        data.gauge(
            "room.temperature", data.point(21.5, **{"sensor.id": 'a"é', "n": 3}), unit="Cel"
        ),
        data.gauge("cache.hits", data.point(0.25), unit="1"),
        data.counter("disk.io", data.point(2**53, 9, 1, device="sda"), unit="By"),
        data.counter("requests.total", data.point(3, 9, 1), unit="{request}", delta=True),
        {
            "name": "wait",
            "unit": "ms",
            "histogram": {"dataPoints": [HISTOGRAM], "aggregationTemporality": 2},
        },
        {"name": "rtt", "summary": {"dataPoints": [SUMMARY]}},
    ],
    Signal.LOGS: [{"body": {"stringValue": "héllo"}, "severityNumber": 9, "timeUnixNano": 5}],
    Signal.TRACES: [
        {"name": "step", "traceId": "A" * 21 + "Q==", "spanId": "A" * 10 + "E=", "status": {}}
    ],
}
WAYS = {
    "otlp_grpc/gzip": {"compression": "gzip"},
    "otlp_grpc/plain": {"compression": "none"},
    "otlp_http/gzip": {"compression": "gzip"},
    "otlp_http/zstd": {"compression": "zstd"},
    "otlp_http/json": {"compression": "none", "encoding": "json"},
}


@pytest.fixture
def start(processes, tmp_path):
    program("go")
    binary = subprocess.check_output([ROOT / "benchmarks/collector/build"], text=True).strip()

    def start(kind, exporters, signals=tuple(Signal)):
        """Returns its OTLP addresses by protocol."""
        addresses = {protocol: f"127.0.0.1:{free_port()}" for protocol in ("grpc", "http")}
        protocols = {protocol: {"endpoint": address} for protocol, address in addresses.items()}
        pipeline = {"receivers": ["otlp"], "exporters": list(exporters)}
        config = {"receivers": {"otlp": {"protocols": protocols}}, "exporters": exporters}
        config["service"] = {"pipelines": dict.fromkeys(signals, pipeline)}
        if kind == "racktel":
            processes.racktel(json.dumps(config) + "\n")
            return addresses
        config["service"]["telemetry"] = {"metrics": {"level": "none"}}
        (tmp_path / "peer.yaml").write_text(json.dumps(config))
        peer = processes.start(binary, "--config", tmp_path / "peer.yaml")
        eventually(lambda: "Everything is ready" in peer.log.read_text())
        return addresses

    return start


def request_of(signal):
    return data.request(signal, ITEMS[signal], RESOURCE, {"name": "lib", "version": "1"})


def post(addresses, signal, request):
    url, headers = (
        f"http://{addresses['http']}/v1/{signal}",
        {"Content-Type": "application/x-protobuf"},
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(urllib.request.Request(url, request.SerializeToString(), headers)).close()


def every_way_to(addresses):
    return {
        name: {"endpoint": f"http://{addresses[name[5:9]]}", "tls": {"insecure": True}, **settings}
        for name, settings in WAYS.items()
    }


def test_every_signal_goes_there_and_back_in_every_encoding(start, tmp_path):
    out = tmp_path / "out.json"
    last = start("racktel", {"file": {"path": str(out)}})
    first = start("racktel", every_way_to(start("go", every_way_to(last))))
    for signal in Signal:
        post(first, signal, request_of(signal))

    def scopes(request):
        """With their resources, whichever way requests were merged."""
        entries = (entry for _, listed in request.ListFields() for entry in listed)
        return [(e.resource, scope) for e in entries for scope in e.ListFields()[1][1]]

    def arrived(signal):
        lines = out.read_bytes().split(b"\n")[:-1]
        return [pair for line in lines for pair in scopes(parse_json(line, request_class(signal)))]

    for signal in Signal:
        eventually(lambda signal=signal: len(arrived(signal)) == len(WAYS) ** 2)
        assert arrived(signal) == scopes(request_of(signal)) * len(WAYS) ** 2


def test_both_give_the_same_prometheus_series(start):
    scrapes = []
    for kind in "racktel", "go":
        served = f"127.0.0.1:{free_port()}"
        addresses = start(kind, {"prometheus": {"endpoint": served}}, [Signal.METRICS])
        post(addresses, Signal.METRICS, request_of(Signal.METRICS))
        url = f"http://{served}/metrics"
        series = eventually(lambda url=url: parse_exposition(fetch(url)))
        # To Prometheus an empty label is no label.
        scrapes.append({(n, frozenset(p for p in ls if p[1])): v for (n, ls), v in series.items()})
    assert scrapes[0] == scrapes[1] and len(scrapes[0]) == 13


def test_the_user_that_a_node_passes_on_is_no_label_in_the_collector(start):
    served = f"127.0.0.1:{free_port()}"
    settings = {"endpoint": served, "resource_to_telemetry_conversion": {"enabled": True}}
    addresses = start("go", {"prometheus": settings}, [Signal.METRICS])
    batch = data.metrics(data.gauge("seen", data.point(5, time.time_ns())), resource=RESOURCE)
    signed = batch.with_parts((whose.sent_by(54_321), chunk) for whose, chunk in batch.parts)
    post(addresses, Signal.METRICS, signed.message())
    [line] = eventually(lambda: re.findall("seen{.*} 5", fetch(f"http://{served}/metrics")))
    assert '"linux"' in line and "54321" not in line
