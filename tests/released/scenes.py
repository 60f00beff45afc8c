"""The inputs from which a release's files are made, and so the values that they must give back."""

import dataclasses
import gzip
import http.client
import http.server
import json
import threading

from racktel.model.signal import Signal
from racktel.receivers.redfish.log_entries import FINGERPRINT_BYTES
from tests.otlp_data import counter, point, request

START = 1_780_000_000.0
SIGNALS = Signal.METRICS, Signal.LOGS, Signal.TRACES
UNSENT = "first", "second"
BMC, BMC_LOG = "https://bmc1", "/redfish/v1/Managers/1/LogServices/Sel"
BMC_ENTRIES = [bytes([number]) * FINGERPRINT_BYTES for number in (3, 1, 2)]

ACCOUNTING = f"""\
JobID|JobIDRaw|User|Account|Partition|State|ExitCode|Submit|Start|End|NNodes|NCPUS|TotalCPU|NodeList
200_1|201|user2|a2|long|COMPLETED|0:0|{START - 60:.0f}|{START:.0f}|{START + 3600:.0f}|1|8|55:00|n7
202|202|user2|a2|long|OUT_OF_MEMORY|0:125|{START - 5:.0f}|{START:.0f}|{START + 9:.0f}|2|4|00:20|\
n[8-9]
"""
TACC_HEADER = """$tacc_stats 2.3.5
$hostname c1.example.org
!cpu user,E,U=cs nice,E,U=cs system,E,U=cs idle,E,U=cs
!intel_skx CTL0,C CTL1,C CTR0,E,W=48 CTR1,E,W=48 \
FIXED_CTR0,E,W=48 FIXED_CTR1,E,W=48 FIXED_CTR2,E,W=48
!net rx_bytes,E,U=B tx_bytes,E,U=B
"""


def tacc(step):
    seconds = 600 * step
    lines = [f"\n{START + seconds:.6f} 5 c1.example.org"]
    lines += {0: ["%begin 5"], 10: ["%end 5"]}.get(step, [])
    counts = " ".join(str(rate * 10**9 * seconds) for rate in (1, 3, 6, 3, 2))
    for cpu in range(2):
        lines += [f"cpu {cpu} {seconds * 90} 0 {seconds} 0"]
        lines += [f"intel_skx {cpu} {0x4301C7} {0x4340C7} {counts}"]
    return "\n".join([*lines, f"net eth0 {seconds * 2**20} 0\n"])


def contents(store):
    """Every job and timeline as plain JSON data, by job id."""
    found = {
        job.id: dataclasses.asdict(job)
        | {
            "timelines": {
                name: [line.hosts, line.start, line.times.tolist(), line.values.tolist()]
                for name, line in store.timelines(job).items()
            }
        }
        for job in store.each()
    }
    return json.loads(json.dumps(found), parse_constant=str)


def message(signal, name):
    at = int(START) * 10**9
    item = {
        Signal.METRICS: counter(name, point(2**53 + 1, at, 1, disk="ü"), point(0.1, at, 1)),
        Signal.LOGS: {"timeUnixNano": at, "body": {"stringValue": f"{name}\nü"}},
        Signal.TRACES: {"name": name, "traceId": "A" * 21 + "Q==", "spanId": "A" * 10 + "E="},
    }[signal]
    return request(signal, [item], {"host.name": name}, {"name": "fixture"})


def call(port, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request(method, path, body, headers or {})
        reply = connection.getresponse()
        return reply.status, reply.read()
    finally:
        connection.close()


def post(port, signal, sent):
    headers = {"Content-Type": "application/x-protobuf"}
    assert call(port, "POST", f"/v1/{signal}", sent.SerializeToString(), headers)[0] == 200


class Backend(http.server.ThreadingHTTPServer):
    """Answers every OTLP request with `status`, and keeps (signal, body) in `received`."""

    def __init__(self, status):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.status, self.received, self.port = status, [], self.server_address[1]
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(self.server.status)
        self.server.received.append((Signal(self.path.rpartition("/")[2]), body))
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def queue_config(folder, port, backend):
    return f"""
extensions:
  file_storage: {{directory: {folder}}}
receivers:
  otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{port}"}}}}}}
exporters:
  otlp_http/up:
    endpoint: http://127.0.0.1:{backend}
    compression: gzip
    sending_queue: {{storage: file_storage}}
service:
  shutdown_timeout: 100ms
  extensions: [file_storage]
  pipelines:
    metrics: &all {{receivers: [otlp], exporters: [otlp_http/up]}}
    logs: *all
    traces: *all
"""


def state_config(dumps, port):
    return f"""
receivers:
  jobs: {{collection_interval: 200ms}}
  daos: {{collection_interval: 200ms, dump_folders: [{dumps}]}}
processors:
  rollup: {{collector: node1}}
exporters:
  prometheus: {{endpoint: "127.0.0.1:{port}"}}
service:
  pipelines:
    metrics: {{receivers: [jobs, daos], processors: [rollup], exporters: [prometheus]}}
"""
