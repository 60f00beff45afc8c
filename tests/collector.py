"""The Go Collector's output for our own inputs is kept in files, as CI cannot afford its build.

With OTELCOL naming its binary, each file is checked against it; OTELCOL_WRITE=1 rewrites them.
"""

import contextlib
import json
import os
import tempfile
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from racktel.model.otlp_json import to_json
from racktel.model.schema import request_class
from racktel.model.signal import Signal
from tests.support import Processes, eventually

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def expected(path, produce):
    """The JSON in that file. `produce(binary)` gets the same from the Go Collector."""
    if binary := os.environ.get("OTELCOL"):
        made = json.loads(json.dumps(produce(binary)))
        if os.environ.get("OTELCOL_WRITE"):
            rows = ",\n".join(json.dumps(row, ensure_ascii=False, sort_keys=True) for row in made)
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"[\n{rows}\n]\n" if isinstance(made, list) else json.dumps(made))
        assert made == json.loads(path.read_text())
    return json.loads(path.read_text())


@contextlib.contextmanager
def collecting(binary, signal, receivers, processors=None, env=None):
    """Runs one pipeline, in racktel if there is no binary. Yields the requests that leave it."""
    received = []

    class Destination(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append(request_class(signal).FromString(body))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Destination)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    exporter = {"endpoint": f"http://127.0.0.1:{server.server_port}", "compression": "none"}
    if binary:
        exporter["sending_queue"] = {"enabled": False}  # so that an answer means it has arrived
    config = {"receivers": receivers, "processors": processors or {}}
    config["exporters"] = {"otlp_http": exporter}
    pipeline = {stage: list(members) for stage, members in config.items()}
    config["service"] = {"pipelines": {signal: pipeline}}
    config["service"]["telemetry"] = {"metrics": {"level": "none"}}
    text = json.dumps(config).replace("$", "$$") + "\n"
    with tempfile.TemporaryDirectory() as folder, server:
        processes = Processes(Path(folder))
        try:
            if binary:
                Path(folder, "peer.yaml").write_text(text)
                peer = processes.start(binary, "--config", "peer.yaml", env=env)
                ready = "Everything is ready"
                eventually(lambda: peer.poll() is not None or ready in peer.log.read_text())
                assert peer.poll() is None, peer.log.read_text()
            else:
                processes.racktel(text, env=env)
            yield received
        finally:
            processes.stop_all()
            server.shutdown()


def post(url, body, content_type="application/x-protobuf"):
    """The reply's status."""
    request = urllib.request.Request(url, body, {"Content-Type": content_type})
    try:
        with _opener.open(request, timeout=30) as reply:
            return reply.status
    except urllib.error.HTTPError as refusal:
        return refusal.code


def items(signal, requests):
    """Each point, record or span with all that is known of it, however they were grouped."""
    word, field = {
        Signal.METRICS: ("Metrics", "metrics"),
        Signal.LOGS: ("Logs", "logRecords"),
        Signal.TRACES: ("Spans", "spans"),
    }[signal]
    found = []
    for request in requests:
        for entry in _plain(json.loads(to_json(request))).get(f"resource{word}", ()):
            for scope in entry.get(f"scope{word}", ()):
                about = {"resource": entry.get("resource", {}), "scope": scope.get("scope", {})}
                found += [about | one for item in scope.get(field, ()) for one in _points(item)]
    return sorted(found, key=lambda item: json.dumps(item, sort_keys=True))


def _points(item):
    for kind in "gauge", "sum", "histogram", "exponentialHistogram", "summary":
        if kind in item:
            points = item[kind].pop("dataPoints", ())
            return [item | {"point": point} for point in points]
    return [item]


def _plain(node):
    """Attributes as mappings, and no empty messages: neither order nor presence means anything."""
    if isinstance(node, list):
        if node and all(isinstance(one, dict) and "key" in one for one in node):
            return {one["key"]: _plain(one.get("value", {})) for one in node}
        return [_plain(one) for one in node]
    if not isinstance(node, dict):
        return node
    if list(node) == ["stringValue"]:
        return node["stringValue"]
    plain = {key: _plain(value) for key, value in node.items()}
    return {key: value for key, value in plain.items() if value != {} or key.endswith("Value")}
