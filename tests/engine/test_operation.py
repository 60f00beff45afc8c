"""Reloads, probes, own metrics, `racktel status` and systemd, mostly with real processes."""

import asyncio
import http.client
import json
import signal
import socket
import subprocess
import threading
import urllib.error

import pytest
import trustme

from racktel.config.document import parse_document
from racktel.engine.loading import load_config
from racktel.engine.telemetry import report
from racktel.errors import RacktelError
from racktel.testing import running
from tests.net.test_security import issue
from tests.otlp_data import logs
from tests.support import eventually, fetch, free_port, parse_exposition, program, racktel, sample


def relay(port, to, *, status=None, disk=None, mark="a", listener=None, exporter=None):
    """A tier for logs. `to` is a port or a file."""
    if isinstance(to, int):
        retry = {"initial_interval": "50ms", "max_interval": "200ms"}
        out = {"otlp_http": {"endpoint": f"http://127.0.0.1:{to}", "retry_on_failure": retry}}
        out["otlp_http"] |= {"sending_queue": {"storage": "file_storage" if disk else ""}}
        out["otlp_http"] |= exporter or {}
    else:
        out = {"file": {"path": str(to), "flush_interval": "50ms"}}
    extensions = {"health_check": {"endpoint": f"127.0.0.1:{status}"}} if status else {}
    extensions |= {"file_storage": {"directory": str(disk)}} if disk else {}
    http = {"endpoint": f"127.0.0.1:{port}"} | (listener or {})
    marking = {"attributes": [{"key": "mark", "action": "upsert", "value": mark}]}
    pipeline = {"receivers": ["otlp"], "processors": ["resource"], "exporters": list(out)}
    return {
        "receivers": {"otlp": {"protocols": {"http": http}}},
        "processors": {"resource": marking},
        "exporters": out,
        "extensions": extensions,
        "service": {"extensions": list(extensions), "pipelines": {"logs": pipeline}},
    }


def text(config):
    return json.dumps(config) + "\n"


def post(port, line):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        headers = {"Content-Type": "application/x-protobuf"}
        connection.request("POST", "/v1/logs", logs(line).encode(), headers)
        return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return 0
    finally:
        connection.close()


def written(path):
    """{line: mark}"""
    return {
        record["body"]["stringValue"]: entry["resource"]["attributes"][0]["value"]["stringValue"]
        for line in path.read_text().split("\n")[:-1]
        for entry in json.loads(line)["resourceLogs"]
        for scope in entry["scopeLogs"]
        for record in scope["logRecords"]
    }


def reload(process, path, config):
    """Returns the log's verdict."""

    def verdicts():
        lines = process.log.read_text().splitlines()
        return [line for line in lines if "reloaded:" in line or "reload failed" in line]

    before = len(verdicts())
    path.write_text(config if isinstance(config, str) else text(config))
    process.send_signal(signal.SIGHUP)
    return eventually(lambda: verdicts()[before:])[0]


def probe(port, path):
    try:
        return 200, json.loads(fetch(f"http://127.0.0.1:{port}{path}"))
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


@pytest.mark.parametrize("on_disk", [False, True])
def test_reloads_under_load_lose_nothing(processes, tmp_path, on_disk):
    port, status, last = free_port(), free_port(), free_port()
    out, path = tmp_path / "out.json", tmp_path / "tier.yaml"
    end = relay(last, out)
    del end["service"]["pipelines"]["logs"]["processors"]
    processes.racktel(text(end))
    common = {"status": status, "disk": on_disk and tmp_path / "queue"}
    path.write_text(text(relay(port, last, **common)))
    tier = processes.racktel(path)
    answers, done = {}, threading.Event()

    def send(name):
        while not done.wait(0.005):
            line = f"{name}-{len(answers)}"
            answers[line] = post(port, line)

    def flows(mark):
        eventually(lambda: post(port, f"check-{mark}") == 200)
        assert eventually(lambda: written(out).get(f"check-{mark}")) == mark[0]

    senders = [threading.Thread(target=send, args=(name,)) for name in "xyz"]
    for sender in senders:
        sender.start()
    try:
        flows("a")
        verdict = reload(tier, path, relay(port, last, **common, mark="b"))
        assert verdict.endswith("started processors.resource")
        changed = relay(port, last, **common, mark="c", exporter={"compression": "zstd"})
        assert "exporters.otlp_http" in reload(tier, path, changed)
        flows("c")
        assert 0 not in answers.copy().values(), "an unchanged listener stays open"
        assert "tier.yaml:1" in reload(tier, path, "receivers: [")
        assert "cannot listen" in reload(tier, path, relay(last, last, **common, mark="d"))
        flows("c2")
        assert "cannot listen" in probe(status, "/")[1]["reload_error"]
        changed = relay(port, last, **common, mark="e", listener={"ack_timeout": "9s"})
        assert "receivers.otlp" in reload(tier, path, changed)
        flows("e")
    finally:
        done.set()
        for sender in senders:
            sender.join()
    acknowledged = {line for line, code in answers.items() if code == 200}
    eventually(lambda: acknowledged and acknowledged <= written(out).keys())
    own = parse_exposition(fetch(f"http://127.0.0.1:{status}/metrics"))
    assert sample(own, "otelcol_config_reloads", result="failure") == 2
    assert sample(own, "otelcol_receiver_accepted_log_records") >= len(acknowledged)
    assert "Traceback" not in tier.log.read_text()


async def test_polled_data_that_waits_in_memory_survives_reloads(tmp_path):
    port, last, out = free_port(), free_port(), tmp_path / "out.json"

    def loaded(config):
        return load_config(parse_document(text(config), "config"))

    async with running(text(relay(last, out))) as end:
        async with running(text(relay(port, free_port()))) as service:
            service.section("receivers")[0].context.outlet.offer(logs("waiting"))
            with pytest.raises(RacktelError, match="cannot listen"):
                await service.reload(loaded(relay(last, free_port())))
            assert await service.reload(loaded(relay(port, last))) == ["exporters.otlp_http"]
            await asyncio.to_thread(eventually, lambda: "waiting" in written(out))
        await end.reload(loaded(relay(last, out, mark="b")))
    assert "waiting" in written(out), "an unchanged file exporter does not start its file anew"


def test_probes_metrics_and_status_tell_of_an_outage(processes, tmp_path):
    port, status, own_port, last = (free_port() for _ in range(4))
    config = relay(port, last, status=status)
    config["receivers"]["spdk"] = {"only_if": "${env:NO_SUCH_VARIABLE:-}"}
    config["extensions"]["pprof"] = {"endpoint": ":1888", "anything": [1]}
    config["service"]["extensions"].append("pprof")
    reader = {"pull": {"exporter": {"prometheus": {"host": "127.0.0.1", "port": own_port}}}}
    config["service"]["telemetry"] = {"metrics": {"readers": [reader]}}
    tier = processes.racktel(text(config))
    assert "left out receivers.spdk: NO_SUCH_VARIABLE is not set" in tier.log.read_text()
    assert tier.log.read_text().count("pprof: ignored") == 1
    assert probe(status, "/ready")[0] == 200

    with socket.create_connection(("127.0.0.1", port)) as waiting:
        body = logs("a").encode()
        head = f"POST /v1/logs HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n"
        waiting.sendall(f"{head}Content-Type: application/x-protobuf\r\n\r\n".encode() + body)
        eventually(lambda: probe(status, "/ready")[0] == 503)
    code, verdict = probe(status, "/")
    assert (code, verdict["status"], probe(status, "/live")[0]) == (200, "degraded", 200)
    assert verdict["failing"][0]["endpoints"][0]["endpoint"] == f"http://127.0.0.1:{last}"
    shown = racktel("status", f"127.0.0.1:{status}")
    assert shown.returncode == 1
    assert "degraded, refusing data" in shown.stdout and "cannot connect" in shown.stdout

    processes.racktel(text(relay(last, tmp_path / "out.json")))
    eventually(lambda: post(port, "b") == 200)
    eventually(lambda: probe(status, "/ready")[0] == 200)
    shown = racktel("status", f"127.0.0.1:{status}", "--json")
    [exporter] = [c for c in json.loads(shown.stdout)[0]["components"] if c["id"] == "otlp_http"]
    assert shown.returncode == 0 and exporter["rate"] > 0
    page = fetch(f"http://127.0.0.1:{own_port}/metrics")
    own = parse_exposition(page)
    assert sample(own, "otelcol_exporter_sent_log_records", exporter="otlp_http") >= 1
    assert sample(own, "otelcol_errors", component="otlp_http", reason="send_failed") >= 1
    assert sample(own, "otelcol_exporter_failing_since_seconds", data_type="logs") == 0
    check = [program("promtool"), "check", "metrics"]  # 3 is lint: the names are the Collector's
    assert subprocess.run(check, input=page, text=True, capture_output=True).returncode in (0, 3)

    for address, why in (own_port, "is not racktel's"), (free_port(), "cannot connect"):
        shown = racktel("status", f"127.0.0.1:{address}")
        assert shown.returncode == 1 and why in shown.stderr


async def test_a_tier_that_a_balancer_has_left_idle_becomes_ready_again():
    port, status = free_port(), free_port()
    config = relay(port, free_port(), status=status, listener={"ack_timeout": "100ms"})
    async with running(text(config)):
        assert await asyncio.to_thread(post, port, "a") == 503
        await asyncio.to_thread(eventually, lambda: probe(status, "/ready")[1]["failing"])
        await asyncio.to_thread(eventually, lambda: probe(status, "/ready")[0] == 200)
        assert (await asyncio.to_thread(probe, status, "/ready"))[1]["status"] == "degraded"


async def test_a_destination_that_rejects_everything_is_not_healthy(tmp_path):
    port, status, last = free_port(), free_port(), free_port()
    wrong = {"logs_endpoint": f"http://127.0.0.1:{last}/wrong/path"}
    config = relay(port, last, status=status, disk=tmp_path, exporter=wrong)
    async with running(text(relay(last, tmp_path / "out"))), running(text(config)) as service:
        assert report.health(service.status())["status"] == "ok"
        for line in "abc":
            assert await asyncio.to_thread(post, port, line) == 200
        [failing] = await asyncio.to_thread(eventually, lambda: probe(status, "/")[1]["failing"])
        assert failing["since"] and "HTTP 404" in failing["error"]
        assert "every batch of logs is rejected" in report.page(service.status(), "")
        exporter = service.section("exporters")[0]
        object.__setattr__(exporter.settings, "logs_endpoint", "")
        assert await asyncio.to_thread(post, port, "d") == 200
        await asyncio.to_thread(eventually, lambda: probe(status, "/")[1]["status"] == "ok")


async def test_a_disk_queue_keeps_a_tier_ready_and_drops_have_reasons(tmp_path):
    port, status = free_port(), free_port()
    async with running(text(relay(port, free_port(), status=status, disk=tmp_path))) as service:
        assert await asyncio.to_thread(post, port, "a") == 200
        await asyncio.to_thread(eventually, lambda: probe(status, "/ready")[1]["failing"])
        assert (await asyncio.to_thread(probe, status, "/ready"))[0] == 200
        service.section("exporters")[0].stats.drop("queue_full", logs("a").signal, 7)
        own = parse_exposition(await asyncio.to_thread(fetch, f"http://127.0.0.1:{status}/metrics"))
    assert sample(own, "otelcol_dropped_items", reason="queue_full", data_type="logs") == 7
    assert sample(own, "otelcol_exporter_enqueue_failed_log_records") == 7
    assert sample(own, "otelcol_exporter_queue_items") == 1


def test_systemd_is_told_and_status_speaks_mutual_tls(processes, tmp_path):
    authority, status = trustme.CA(), free_port()
    files = issue(tmp_path, "both", authority)
    config = relay(free_port(), tmp_path / "out.json", status=status)
    config["extensions"]["health_check"]["tls"] = files | {"client_ca_file": files["ca_file"]}
    config["service"]["telemetry"] = {"logs": {"encoding": "json"}}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        name = f"racktel-test-{status}"
        systemd.bind("\0" + name)
        systemd.settimeout(60)
        heard = []

        def listen():
            while "STOPPING=1" not in heard:
                heard.append(systemd.recv(4096).decode().split("\n")[0])

        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        env = {"NOTIFY_SOCKET": "@" + name, "WATCHDOG_USEC": 600_000}
        tier = processes.racktel(text(config), env=env)
        options = [f"--{k.replace('_', '-')}={v}" for k, v in files.items() if k.endswith("file")]
        assert racktel("status", f"127.0.0.1:{status}", *options).returncode == 0
        assert "client certificate" in racktel("status", f"127.0.0.1:{status}", options[2]).stderr
        tier.send_signal(signal.SIGHUP)
        eventually(lambda: heard.count("READY=1") == 2 and heard.count("WATCHDOG=1") > 2)
        tier.terminate()
        assert tier.wait(30) == 0
        listener.join()
    states = [word for word in heard if word != "WATCHDOG=1"]
    assert states == ["READY=1", "RELOADING=1", "READY=1", "STOPPING=1"]
    messages = [json.loads(line)["msg"] for line in tier.log.read_text().splitlines()]
    assert "a TLS handshake failed: peer did not return a certificate" in messages
