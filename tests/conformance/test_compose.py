"""`docker compose up`, as a user types it. The tests share one stack and run in this order."""

import http.server
import json
import re
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections import Counter

import pytest

from racktel.config.settings import Secret
from racktel.demo.jobs import JOBS
from racktel.net.http_client import basic_login
from tests.conformance.compose_stack import Stack
from tests.conformance.engine import copy_project, private_engine
from tests.support import ROOT, eventually, fetch, shared

shared("docker")
pytestmark = pytest.mark.timeout(1200)

INTERVAL = 2
OPI_QUERIES = {
    "mem_free": (2**20, 2**46),
    "cpu_usage_user": (0, 100),
    "dpu_num_blocks": (2**24, 2**24),
    "dpu_bytes_read": (4096, 2**50),
    "net_bytes_recv_total": (1, 2**40),
    "nginx_requests": (1, 10_000),
    "redfish_thermal_fans_reading_rpm": (5000, 8000),
    "disk_used_percent": (0.001, 100),
    "netstat_tcp_listen": (1, 100),
    "dns_query_result_code": (0, 0),
    "ethtool_duplex": (1, 1),
    "kernel_boot_time_total": (10**9, time.time()),
}


class Backend(http.server.BaseHTTPRequestHandler):
    """The user's existing OTLP backend."""

    seen = Counter()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.seen[self.path] += 1
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")
    copy_project(folder)
    with private_engine() as engine, http.server.HTTPServer(("", 0), Backend) as backend:
        threading.Thread(target=backend.serve_forever, daemon=True).start()
        variables = {
            "RACKTEL_BASE_IMAGE": "stand-in:debian",
            "RACKTEL_INTERVAL": f"{INTERVAL}s",
            "RACKTEL_JAEGER": "",
            "RACKTEL_BACKEND": f"http://host.docker.internal:{backend.server_port}",
        }
        stack = Stack(folder, engine | variables)
        try:
            stack.up()
            yield stack
        finally:
            stack.down()
            backend.shutdown()


@pytest.fixture(autouse=True)
def logs_of_a_failure(request, stack):
    failed = request.session.testsfailed
    yield
    if request.session.testsfailed > failed:
        print(stack.compose("logs", "--tail", "15", "sidecar", "node1", "cluster", "prometheus"))


def prometheus(expression):
    url = f"http://127.0.0.1:9091/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
    return json.loads(fetch(url))["data"]["result"]


def history(selector):
    """One series, by time in milliseconds."""
    (series,) = prometheus(f"{selector}[1h]")
    return {round(at * 1000): float(value) for at, value in series["values"]}


def influxdb(measurement, field, condition):
    text = f"SELECT {field} FROM {measurement} WHERE {condition}"
    asked = urllib.parse.urlencode({"db": "racktel", "epoch": "ms", "q": text})
    (result,) = json.loads(fetch(f"http://127.0.0.1:8086/query?{asked}"))["results"]
    return dict(row for series in result.get("series", []) for row in series["values"])


@pytest.mark.parametrize("name", OPI_QUERIES)
def test_opis_queries_answer(stack, name):
    low, high = OPI_QUERIES[name]
    for series in eventually(lambda: prometheus(f'{name}{{host="node1"}}')):
        assert low <= float(series["value"][1]) <= high, series


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("deploy/grafana/dashboards/*.json")), ids=lambda path: path.stem
)
def test_every_query_of_every_panel_returns_data(stack, path):
    board = json.loads(path.read_text())
    values = {"__rate_interval": "1m"}

    def filled(text):
        return re.sub(r"\$(\w+)", lambda found: values[found[1]], text)

    for variable in board["templating"]["list"]:
        if variable["type"] == "query":
            asked = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"]))
            found = eventually(lambda asked=asked: prometheus(asked[1]))
            # As in Grafana, a series without the label offers no value.
            first = min(filter(None, (series["metric"].get(asked[2]) for series in found)))
            values[variable["name"]] = variable["allValue"] if variable.get("includeAll") else first
    for panel in board["panels"]:
        for target in panel["targets"]:

            def answers(expression=target["expr"], legend=target["legendFormat"]):
                rows = [row for row in prometheus(filled(expression)) if row["value"][1] != "NaN"]
                assert rows, expression
                labels = {name for row in rows for name in row["metric"]}
                assert labels >= set(re.findall(r"\{\{(\w+)\}\}", legend)), legend
                return True

            eventually(answers)


def test_the_rules_see_the_stacks_jobs_and_hosts(stack):
    def named(label, expression):
        return {series["metric"].get(label) for series in prometheus(expression)}

    jobs = {"simulated-solver", "simulated-ior"}
    writing = "jobid:client_pool_xferred_update:rate1m > 0"
    eventually(lambda: named("jobid", writing) >= jobs, 180)  # a minute's rate needs no backlog
    eventually(lambda: named("host", "host:racktel_last_seen:timestamp") >= {"node1", "node2"})
    assert named("kind", "redfish_health") >= {"fan", "power_supply"}
    # Once the nodes are ranked, the simulated one whose GPU failed is rightly called faulty.
    firing = 'ALERTS{alertstate="firing"}'
    assert not prometheus(f'{firing} unless ALERTS{{alertname="NodeFaulty", host="sim9002"}}')


def test_applications_reach_prometheus_and_everything_reaches_the_backend(stack):
    point = {"asInt": "7", "timeUnixNano": str(time.time_ns())}
    scope = {"metrics": [{"name": "my.own", "gauge": {"dataPoints": [point]}}]}
    body = json.dumps({"resourceMetrics": [{"scopeMetrics": [scope]}]}).encode()
    headers = {"Content-Type": "application/json"}
    fetch(urllib.request.Request("http://127.0.0.1:4318/v1/metrics", body, headers))
    eventually(lambda: prometheus("my_own == 7") and prometheus("solver_steps_total > 0"))
    eventually(lambda: Backend.seen.keys() == {"/v1/metrics", "/v1/logs", "/v1/traces"})


def test_the_portal_shows_the_simulated_jobs_after_a_login(stack):
    url = "http://127.0.0.1:8080/api/jobs"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        fetch(url)
    login = {"Authorization": basic_login("admin", Secret("racktel"))}
    eventually(lambda: all(id in fetch(urllib.request.Request(url, None, login)) for id in JOBS))


def test_what_telegraf_would_send_arrives_in_both_stores(stack):
    line = "mem,host=telegraf free=12345i"
    stack.compose("exec", "web", "wget", "-qO-", f"--post-data={line}", "http://node1:8086/write")
    eventually(lambda: prometheus('mem_free{host="telegraf"} == 12345'))
    eventually(lambda: [*influxdb("mem", "free", "host = 'telegraf'").values()] == [12345])


def test_a_minute_without_the_cluster_tier_leaves_no_gap(stack):
    stack.compose("stop", "cluster")
    stopped = time.time()
    time.sleep(60)
    assert max(history('mem_free{host="node1"}')) < stopped * 1000
    stack.compose("start", "cluster")
    back = time.time() * 1000
    for selector in (
        'mem_free{host="node1"}',
        'mem_free{host="node2"}',
        'dpu_bytes_read{name="Simulated0"}',
        "engine_started_at",
        "solver_steps_total",
        'client_pool_xferred_update{jobid="simulated-solver"}',
    ):
        eventually(lambda selector=selector: max(history(selector)) > back, 120)
        times = [at for at in history(selector) if at > (stopped - 10) * 1000]
        longest = max(later - at for at, later in zip(times, times[1:], strict=False))
        # A loaded machine can make a collector skip a poll; an outage would cost thirty.
        assert longest <= 3100 * INTERVAL and len(times) > 60 / INTERVAL, selector
    lost = prometheus("otelcol_dropped_items > 0 or otelcol_errors{reason='out_of_order'}")
    assert not lost


@pytest.mark.parametrize(
    "selector, measurement, field, condition",
    [
        ('mem_free{host="node1"}', "mem", "free", "host = 'node1'"),
        ('net_bytes_recv_total{host="node2"}', "net", "bytes_recv", "host = 'node2'"),
        ('dpu_bytes_read{name="Simulated0"}', "dpu", "bytes_read", "\"name\" = 'Simulated0'"),
        ("nginx_requests", "nginx", "requests", "host = 'node1'"),
        (
            'redfish_thermal_fans_reading_rpm{member_id="0"}',
            "redfish_thermal_fans",
            "reading_rpm",
            "member_id = '0'",
        ),
    ],
)
def test_influxdb_holds_the_same_readings(stack, selector, measurement, field, condition):
    readings = history(selector)
    eventually(lambda: influxdb(measurement, field, condition).items() >= readings.items())


def test_the_override_file_merges(stack):
    files = "-f", "deploy/docker-compose.yml", "-f", "deploy/docker-compose.real.yml"
    services = json.loads(stack.compose(*files, "config", "--format", "json"))["services"]
    assert "spdk" in services["spdk"]["image"] and "mockup" in services["bmc"]["image"]
    assert "python" not in (services["bmc"].get("entrypoint") or [])


@pytest.mark.parametrize("bmc, simulated", [("", ["bmc"]), ("https://bmc.test", [])])
def test_the_override_file_calls_only_the_mockup_simulated(stack, bmc, simulated):
    files = "-f", "deploy/docker-compose.yml", "-f", "deploy/docker-compose.real.yml"
    command = "run", "--rm", "--no-deps", "node1", "validate", "/etc/racktel/node1.yaml"
    printed = stack.compose(*files, *command, RACKTEL_BMC=bmc)
    assert set(re.findall(r"-> resource/simulated-(\w+)", printed)) == set(simulated)
