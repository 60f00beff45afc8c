"""`racktel status` and `validate` tell the truth."""

import json
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from racktel.component.senders import SenderPeers
from racktel.model.batch import Batch
from tests.neighbours import requests as otlp
from tests.neighbours.tier import Tier
from tests.otlp_data import gauge, metrics, point
from tests.support import RACKTEL, eventually, fetch, free_port, parse_exposition, racktel, sample


class Collector:
    def __init__(self, processes, **receivers):
        self.ports = {"http": free_port()}
        self.address = f"127.0.0.1:{free_port()}"
        http = {"endpoint": f"127.0.0.1:{self.ports['http']}"}
        receivers["otlp"] = {"protocols": {"http": http}}
        pipeline = {"receivers": [*receivers], "processors": ["cardinality"], "exporters": ["nop"]}
        config = {
            "receivers": receivers,
            "processors": {"cardinality": {"max_series": 1000}},
            "exporters": {"nop": {}},
            "extensions": {"health_check": {"endpoint": self.address}},
            "service": {"extensions": ["health_check"], "pipelines": {"metrics": pipeline}},
        }
        processes.racktel(json.dumps(config) + "\n")

    def send(self, service, series):
        return Tier.post(self, "/v1/metrics", otlp.many_series("n1", series, service_name=service))

    def problems(self):
        return json.loads(fetch(f"http://{self.address}/status"))["health"]["problems"]


def test_a_drop_names_its_sender_and_an_absent_source_is_no_fault(processes, tmp_path):
    collector = Collector(processes, nvidia={"root_path": str(tmp_path)})
    assert collector.send("greedy", 900) == "ok"
    assert racktel("status", collector.address).returncode == 0
    assert "new series of n1/greedy are over a limit" in collector.send("greedy", 1500)
    assert collector.send("modest", 100) == "ok"
    shown = racktel("status", collector.address)
    assert shown.returncode == 1
    dropped = "dropped 500 metric points (cardinality) of n1/greedy"
    assert f"problem: processor cardinality (metrics): {dropped}" in shown.stdout
    rows = {
        line.split()[0]: line.split()[2:] for line in shown.stdout.split("\n") if line[:3] == "n1/"
    }
    assert rows == {"n1/greedy": ["500", "-", "cardinality"], "n1/modest": ["-", "-"]}
    own = parse_exposition(fetch(f"http://{collector.address}/metrics"))
    assert sample(own, "otelcol_problems", problem="dropping") == 1
    assert sample(own, "otelcol_problems", problem="source") == 0
    assert sample(own, "otelcol_sender_losses", sender="n1/greedy") == 500
    assert json.loads(fetch(f"http://{collector.address}/live"))["live"]


@pytest.mark.parametrize(
    "processors, name", [(["resourcedetection"], "n1/bad"), ([], "127.0.0.1/bad")]
)
def test_a_sender_with_no_host_has_one_name_from_intake_to_exporter(
    processes, tmp_path, processors, name
):
    collector, address = SimpleNamespace(ports={"http": free_port()}), f"127.0.0.1:{free_port()}"
    http = {"endpoint": f"127.0.0.1:{collector.ports['http']}"}
    store = {"endpoint": f"http://127.0.0.1:{free_port()}", "sample_age_limit": "1m"}
    store["sending_queue"] = {"storage": "file_storage"}
    pipeline = {"receivers": ["otlp"], "processors": processors}
    pipeline["exporters"] = ["prometheus_remote_write"]
    extensions = {
        "health_check": {"endpoint": address},
        "file_storage": {"directory": f"{tmp_path}"},
    }
    config = {
        "receivers": {"otlp": {"protocols": {"http": http}}},
        "processors": dict.fromkeys(processors),
        "exporters": {"prometheus_remote_write": store},
        "extensions": extensions,
        "service": {"extensions": [*extensions], "pipelines": {"metrics": pipeline}},
    }
    processes.racktel(json.dumps(config) + "\n", env={"RACKTEL_HOST": "n1"})
    for seconds in 86400, *range(-600, -580):
        own = gauge("g", point(1, time.time_ns() + seconds * 10**9))
        Tier.post(collector, "/v1/metrics", metrics(own, resource={"service.name": "bad"}).encode())

    def rows():
        lines = racktel("status", address).stdout.partition("SENDER")[2].split("\n\n")[0]
        return {line.split()[0]: line.split()[2:] for line in lines.split("\n")[1:] if line}

    eventually(lambda: rows() == {name: ["21", "-", "clock_ahead,", "rejected"]})


class PickyBackend(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(503 if b"unwanted" in body else 200)
        self.end_headers()

    def log_message(self, *_):
        pass


def test_a_sender_that_the_destination_fails_for_is_named_under_its_signal(processes, tmp_path):
    collector, address = SimpleNamespace(ports={"http": free_port()}), f"127.0.0.1:{free_port()}"
    backend = ThreadingHTTPServer(("127.0.0.1", 0), PickyBackend)
    threading.Thread(target=backend.serve_forever, daemon=True).start()
    exporter = {"endpoint": f"http://127.0.0.1:{backend.server_port}", "compression": "none"}
    exporter["sending_queue"] = {"storage": "file_storage"}
    exporter["retry_on_failure"] = {"initial_interval": "10ms"}
    pipeline = {"receivers": ["otlp"], "exporters": ["otlp_http"]}
    extensions = {
        "health_check": {"endpoint": address},
        "file_storage": {"directory": str(tmp_path)},
    }
    http = {"endpoint": f"127.0.0.1:{collector.ports['http']}"}
    config = {
        "receivers": {"otlp": {"protocols": {"http": http}}},
        "exporters": {"otlp_http": exporter},
        "extensions": extensions,
        "service": {
            "extensions": [*extensions],
            "pipelines": {"metrics": pipeline, "logs": pipeline},
        },
    }
    processes.racktel(json.dumps(config) + "\n")

    def is_named():
        for service in "unwanted", "welcome":
            Tier.post(collector, "/v1/metrics", otlp.many_series("n1", 3, service_name=service))
        problems = json.loads(fetch(f"http://{address}/status"))["health"]["problems"]
        assert all(one["cause"].startswith("metrics: ") for one in problems)
        return [one["sender"] for one in problems if one["sender"]]

    try:
        assert eventually(is_named) == ["n1/unwanted"]
        shown = racktel("status", address)
    finally:
        backend.shutdown()
        backend.server_close()
    assert shown.returncode == 1 and "fails or is slow for n1/unwanted" in shown.stdout


def test_a_name_that_two_peers_use_is_held_against_neither():
    peers = SenderPeers()
    own, shared = (metrics(gauge("g", point(1)), resource={"service.name": n}) for n in "ab")
    for batch, address in (own, "10.0.0.1"), (shared, "10.0.0.1"), (shared, "10.0.0.2"):
        peers.note(Batch(batch.signal, batch.parts, {"client.address": address}))
    assert peers.origin_of(own.parts[0][0]) == {"client.address": "10.0.0.1"}
    assert peers.origin_of(shared.parts[0][0]) == {}


def test_sources_that_keep_failing_are_problems_until_they_answer(processes):
    port = free_port()
    scrape = {"targets": [f"127.0.0.1:{port}"], "collection_interval": "100ms"}
    broker = {"endpoint": f"mqtt://127.0.0.1:{free_port()}"}
    collector = Collector(processes, prometheus=scrape, mqtt=broker)
    eventually(lambda: len(collector.problems()) == 2)
    shown = racktel("status", collector.address)
    assert shown.returncode == 1
    assert f"problem: receiver prometheus: http://127.0.0.1:{port}/metrics: " in shown.stdout
    assert "problem: receiver mqtt: no connection to" in shown.stdout
    (processes.folder / "metrics").write_text("a 1\n")
    processes.start(RACKTEL[0], "-m", "http.server", "-b", "127.0.0.1", port, port=port)
    eventually(lambda: [one["component"] for one in collector.problems()] == ["receiver mqtt"])


def test_watching_shows_rates_and_outlives_the_collector(processes):
    collector = Collector(processes)
    watch = processes.start(*RACKTEL, "status", "--watch", "--interval", 0.2, collector.address)
    eventually(lambda: "receiver otlp" in watch.log.read_text())
    collector.send("app", 700)
    eventually(lambda: "\nn1/app " in watch.log.read_text())
    rates = [
        line.split()[2] for line in watch.log.read_text().split("\n") if "receiver otlp" in line
    ]
    assert rates[0] == "0.0" != rates[-1]
    processes.started[0].kill()
    eventually(lambda: "cannot connect" in watch.log.read_text())
    watch.send_signal(signal.SIGINT)
    assert watch.wait(60) == 0


KEYS = """
receivers:
  otlp: {protocols: {http: {endpoint: "127.0.0.1:0", transport: %s}}}
processors:
  batch: {metadata_keys: %s}
  batch/unused: {timeout: 5s}
exporters: {nop: }
service: {pipelines: {logs: {receivers: [otlp], processors: [batch], exporters: [nop]}}}
"""


def test_keys_that_are_not_honoured_warn_and_strict_refuses_them(processes, tmp_path):
    (path := tmp_path / "c.yaml").write_text(KEYS % ("tcp6", "[tenant]"))
    lenient, strict = racktel("validate", path), racktel("validate", "--strict", path)
    assert (lenient.returncode, strict.returncode) == (0, 2)
    for text in lenient.stderr, strict.stderr, processes.racktel(path).log.read_text():
        assert text.count("is not honoured: ") == 2
        assert "c.yaml:5: processors.batch.metadata_keys is not honoured: requests with" in text
    path.write_text(KEYS % ("tcp", "[]"))
    assert racktel("validate", "--strict", path).returncode == 0


@pytest.mark.parametrize("tier", ["sidecar", "node", "cluster"])
def test_the_built_in_tiers_are_honoured(tier):
    assert racktel("validate", "--strict", tier).returncode == 0
