"""Three real tiers under load while things go wrong, and the books that must balance afterwards.

    senders --> sidecar --> node --> link --> cluster --> destination

The node's queue is on a small tmpfs of its own, which can be filled; the cluster's is on disk.
Every item carries a number from which all its bytes follow, so the destination can tell whether
it was invented or altered. The messages are made and read by plain protobuf.
"""

import contextlib
import hashlib
import http.client
import itertools
import random
import re
import signal
import socket
import subprocess
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import eventually, free_port, program, unavailable

SIGNALS = ("metrics", "logs", "traces")
TIERS = ("sidecar", "node", "cluster")
ITEMS = 5  # in a request
_REQUESTS = {
    "metrics": ExportMetricsServiceRequest,
    "logs": ExportLogsServiceRequest,
    "traces": ExportTraceServiceRequest,
}


def numbered(kind, numbers):
    request = _REQUESTS[kind]()
    for number in numbers:
        digest = hashlib.sha256(f"{kind}{number}".encode()).digest()
        if kind == "metrics":
            entry = request.resource_metrics.add()
            metric = entry.scope_metrics.add().metrics.add(name="numbered")
            metric.gauge.data_points.add(
                time_unix_nano=number, as_int=int.from_bytes(digest[:7])
            ).attributes.add(key="slot").value.int_value = number % 7
        elif kind == "logs":
            entry = request.resource_logs.add()
            record = entry.scope_logs.add().log_records.add(time_unix_nano=number)
            record.body.string_value = digest.hex()
        else:
            entry = request.resource_spans.add()
            entry.scope_spans.add().spans.add(
                start_time_unix_nano=number, trace_id=digest[:16], span_id=digest[16:24], name="n"
            )
        entry.resource.attributes.add(key="host.name").value.string_value = f"node{number % 3}"
    return request


def items_in(kind, request):
    """Each item's number, with its resource and itself."""
    if kind == "metrics":
        for entry in request.resource_metrics:
            for metric in (m for scope in entry.scope_metrics for m in scope.metrics):
                yield metric.gauge.data_points[0].time_unix_nano, (entry.resource, metric)
    elif kind == "logs":
        for entry in request.resource_logs:
            for record in (r for scope in entry.scope_logs for r in scope.log_records):
                yield record.time_unix_nano, (entry.resource, record)
    else:
        for entry in request.resource_spans:
            for span in (s for scope in entry.scope_spans for s in scope.spans):
                yield span.start_time_unix_nano, (entry.resource, span)


def post(port, kind, numbers):
    """The HTTP status, or 0 without a reply."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        body = numbered(kind, numbers).SerializeToString()
        connection.request("POST", f"/v1/{kind}", body, {"Content-Type": "application/x-protobuf"})
        return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return 0
    finally:
        connection.close()


class Destination:
    """An OTLP/HTTP server. Set `status` or `delay`, or `close` it and `open` it again."""

    def __init__(self):
        self.port = free_port()
        self.status, self.delay = 200, 0.0
        self.refusals = 0
        self.arrived = {kind: [] for kind in SIGNALS}
        self.altered = []
        self._server = None
        self.open()

    def open(self):
        destination = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                length = int(self.headers["Content-Length"])
                if len(body := self.rfile.read(length)) < length:
                    return
                time.sleep(destination.delay)
                if (status := destination.status) == 200:
                    destination.take(self.path.rpartition("/")[2], body)
                else:
                    destination.refusals += 1
                with contextlib.suppress(OSError):
                    self.send_response(status)
                    self.send_header("Content-Length", "0")
                    self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def take(self, kind, body):
        for number, item in items_in(kind, _REQUESTS[kind].FromString(body)):
            if item != next(items_in(kind, numbered(kind, [number])))[1]:
                self.altered.append((kind, number))
            self.arrived[kind].append(number)

    def close(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None


class Link:
    """A TCP relay. Once cut it is silent, as a partition is; its old connections never recover."""

    def __init__(self, target):
        self.cut = False
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", free_port()))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _relay(self, near):
        with near, contextlib.suppress(OSError):
            with socket.create_connection(("127.0.0.1", self._target)) as far:
                threading.Thread(target=self._pump, args=[far, near], daemon=True).start()
                self._pump(near, far)

    def _pump(self, source, sink):
        lost = False
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                lost = lost or self.cut
                if not lost:
                    sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class SmallDisk:
    """A tmpfs in a mount namespace of its own, reached through the process that holds it."""

    def __init__(self, mount_point, size="16m"):
        mount_point.mkdir()
        script = f'mount -t tmpfs -o size={size} none "$0" && echo mounted && exec cat'
        self._holder = subprocess.Popen(
            [program("unshare"), "--map-root-user", "--mount", "sh", "-c", script, mount_point],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._holder.stdout.readline():
            unavailable("a mount namespace")
        self.path = Path(f"/proc/{self._holder.pid}/root{mount_point}")

    def fill(self):
        with (self.path / "filler").open("ab", buffering=0) as filler, contextlib.suppress(OSError):
            while True:
                filler.write(bytes(65536))

    def free(self):
        (self.path / "filler").unlink()

    def close(self):
        self._holder.communicate()


def tier_config(port, next_port, directory=None, compression="zstd"):
    storage = (
        f"extensions: {{file_storage: {{directory: '{directory}', timeout: 1000ms}}}}"
        if directory
        else ""
    )
    pipeline = "{receivers: [otlp], exporters: [otlp_http/next]}"
    return f"""
receivers:
  otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{port}", ack_timeout: 8000ms}}}}}}
exporters:
  otlp_http/next:
    endpoint: http://127.0.0.1:{next_port}
    compression: {compression}
    timeout: 3s
    retry_on_failure: {{initial_interval: 50ms, max_interval: 300ms}}
    sending_queue: {{storage: "{"file_storage" if directory else ""}"}}
{storage}
service:
  extensions: [{"file_storage" if directory else ""}]
  pipelines: {{metrics: {pipeline}, logs: {pipeline}, traces: {pipeline}}}
"""


class Trial:
    """Senders never repeat a request, so a retry cannot cover up a false acknowledgement."""

    def __init__(self, processes, seed):
        self.random = random.Random(seed)
        self.faults = Counter()
        self.statuses = Counter()
        self.sent = {kind: set() for kind in SIGNALS}
        self.acknowledged = {kind: set() for kind in SIGNALS}
        self._processes = processes
        self._numbers = itertools.count(1, ITEMS)
        self._done = threading.Event()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            folder = self._processes.folder
            self.ports = ports = {tier: free_port() for tier in TIERS}
            self.disk, self.destination, self.link = (
                cleanup.enter_context(contextlib.closing(make()))
                for make in (
                    lambda: SmallDisk(folder / "small"),
                    Destination,
                    lambda: Link(ports["cluster"]),
                )
            )
            cleanup.callback(self._processes.stop_all)
            texts = {
                "sidecar": tier_config(ports["sidecar"], ports["node"]),
                "node": tier_config(ports["node"], self.link.port, self.disk.path / "queue"),
                "cluster": tier_config(
                    ports["cluster"], self.destination.port, folder / "queue", "none"
                ),
            }
            self.configs = {tier: folder / f"{tier}.yaml" for tier in TIERS}
            for tier, text in texts.items():
                self.configs[tier].write_text(text)
            self.tiers = {tier: self._processes.racktel(self.configs[tier]) for tier in TIERS}
            self._senders = [
                threading.Thread(target=self._send, args=[kind, ports[tier]], daemon=True)
                for kind in SIGNALS
                for tier in TIERS  # the later tiers stay busy while an earlier one is down
            ]
            for sender in self._senders:
                sender.start()
            cleanup.callback(self._stop_senders)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def _send(self, kind, port):
        while not self._done.wait(0.03):
            first = next(self._numbers)
            numbers = range(first, first + ITEMS)
            self.sent[kind].update(numbers)
            status = post(port, kind, numbers)
            self.statuses[status] += 1
            if status == 200:
                self.acknowledged[kind].update(numbers)

    def _stop_senders(self):
        self._done.set()
        for sender in self._senders:
            sender.join()

    def pause(self, longest=0.5):
        time.sleep(self.random.uniform(0, longest))

    def kill(self, tier):
        self.pause()
        assert self.tiers[tier].poll() is None, self.tiers[tier].log.read_text()
        self.tiers[tier].kill()
        self.tiers[tier].wait()
        self.faults[f"kill -9 of the {tier}"] += 1
        self.tiers[tier] = self._processes.racktel(self.configs[tier])

    def reload(self, tier):
        def reloads():
            return self.tiers[tier].log.read_text().count("reloaded")

        self.pause()
        before = reloads()
        # Unchanged components would run on, so change the exporter and perhaps the others.
        text = self.configs[tier].read_text()
        for key in ["max_interval", *self.random.sample(["ack_timeout", "timeout", "none"], 2)]:
            text = re.sub(rf"\b({key}: )(\d+)ms", lambda m: f"{m[1]}{int(m[2]) + 1}ms", text)
        self.configs[tier].write_text(text)
        self.tiers[tier].send_signal(signal.SIGHUP)
        eventually(lambda: reloads() > before)
        self.faults["reload"] += 1

    @contextlib.contextmanager
    def partition(self):
        self.link.cut = True
        self.faults["partition"] += 1
        self.pause()
        yield
        self.link.cut = False

    @contextlib.contextmanager
    def slow_destination(self):
        self.destination.delay = self.random.choice([1, 4])  # within the timeout, or past it
        self.faults["slow destination"] += 1
        self.pause()
        yield
        self.destination.delay = 0

    @contextlib.contextmanager
    def dead_destination(self):
        self.destination.close()
        self.faults["dead destination"] += 1
        self.pause()
        yield
        self.destination.open()

    @contextlib.contextmanager
    def refused_login(self):
        before = self.destination.refusals
        self.destination.status = self.random.choice([401, 403])
        self.faults["refused login"] += 1
        eventually(lambda: self.destination.refusals > before)
        yield
        self.destination.status = 200

    @contextlib.contextmanager
    def full_disk(self):
        def refused():
            self.disk.fill()  # again, since delivery frees space
            first = next(self._numbers)
            self.sent["logs"].add(first)
            if (status := post(self.ports["node"], "logs", [first])) == 200:
                self.acknowledged["logs"].add(first)
            return status == 503

        eventually(refused)
        self.faults["full disk"] += 1
        yield
        self.disk.free()

    def outages(self):
        return [
            self.partition,
            self.slow_destination,
            self.dead_destination,
            self.refused_login,
            self.full_disk,
        ]

    def check_flow(self):
        """New data of each signal gets from the sidecar to the destination."""
        for kind in SIGNALS:
            number = next(self._numbers)
            self.sent[kind].add(number)
            eventually(lambda k=kind, n=number: post(self.ports["sidecar"], k, [n]) == 200)
            self.acknowledged[kind].add(number)
            eventually(lambda k=kind, n=number: n in reversed(self.destination.arrived[k]), 120)

    def balance(self):
        self._stop_senders()
        self.check_flow()  # queues keep their order, so all that is older has come by now
        books = Counter(altered=len(self.destination.altered))
        for kind in SIGNALS:
            arrived = set(self.destination.arrived[kind])
            books["acknowledged"] += len(self.acknowledged[kind])
            books["lost"] += len(self.acknowledged[kind] - arrived)
            books["invented"] += len(arrived - self.sent[kind])
            books["duplicates"] += len(self.destination.arrived[kind]) - len(arrived)
        logs = [process.log.read_text() for process in self._processes.started]
        books["tracebacks"] = sum(log.count("Traceback") for log in logs)
        books["drop reports"] = sum(log.count("dropped") for log in logs)
        books["final refusals"] = sum(n for s, n in self.statuses.items() if s not in (0, 200, 503))
        return dict(books)


MUST_BE_ZERO = ("lost", "invented", "altered", "tracebacks", "drop reports", "final refusals")
