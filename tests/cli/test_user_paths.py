"""docs/tiers.md, followed with the built-in tiers and nothing but their variables.

RACKTEL_UNDER_TEST may name another installation's command, such as a bundle's.
"""

import json
import os
import shlex
import ssl
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from racktel.net.tls import ServerTls, load_server
from tests.job_data import postgres
from tests.otlp_data import logs
from tests.support import RACKTEL, eventually, fetch, free_port, parse_exposition, sample

COMMAND = shlex.split(os.environ.get("RACKTEL_UNDER_TEST", "")) or RACKTEL


@pytest.fixture
def tier(processes, tmp_path):
    def tier(name, **given):
        ports = {key: f"127.0.0.1:{free_port()}" for key in ("OTLP_HTTP", "PROMETHEUS", "STATUS")}
        state = tmp_path / f"state{len(processes.started)}"
        own = ports | {"OTLP_GRPC": "127.0.0.1:0", "STATE_DIR": state, "INTERVAL": "1s"} | given
        env = {f"RACKTEL_{key}": str(value) for key, value in own.items()}
        process = processes.start(*COMMAND, "run", name, env=env)
        eventually(lambda: process.poll() is not None or "ready:" in process.log.read_text())
        assert process.poll() is None, process.log.read_text()
        process.own, process.env = own, os.environ | env
        process.scrape = lambda: parse_exposition(fetch(f"http://{own['PROMETHEUS']}/metrics"))
        return process

    return tier


def command(process, *words):
    done = subprocess.run([*COMMAND, *words], env=process.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_backend_gets_the_token_and_what_came_while_it_was_away(tier):
    received, port, token = [], free_port(), 'Bearer a$b"c$$'

    class Backend(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            received.append((self.path, self.headers["Authorization"]))
            self.send_response(200)
            self.end_headers()

    cluster = tier("cluster", BACKEND=f"http://127.0.0.1:{port}", BACKEND_AUTHORIZATION=token)
    url, kind = f"http://{cluster.own['OTLP_HTTP']}/v1/logs", "application/x-protobuf"
    assert fetch(urllib.request.Request(url, logs("kept").encode(), {"Content-Type": kind})) == ""
    with ThreadingHTTPServer(("127.0.0.1", port), Backend) as backend:
        threading.Thread(target=backend.serve_forever, daemon=True).start()
        assert eventually(lambda: received) == [("/v1/logs", token)]
        backend.shutdown()
    assert "a$b" not in cluster.log.read_text() + command(cluster, "status")


def test_a_node_says_what_it_found_and_serves_it(tier, processes):
    port = free_port()
    processes.start(sys.executable, "-m", "racktel.demo.devices", f"127.0.0.1:{port}", port=port)
    node = tier("node", SPDK=f"http://127.0.0.1:{port}", BMC=f"http://127.0.0.1:{port}")
    wanted = {"dpu_bytes_read", "redfish_thermal_fans_reading_rpm", "mem_free", "cpu_usage_user"}
    eventually(lambda: wanted <= {name for name, _ in node.scrape()})
    eventually(lambda: "found" in node.log.read_text())
    log = node.log.read_text()
    assert "RACKTEL_CLUSTER is not set" in log and "jobs: skipped: no Slurm" in log
    assert "Traceback" not in log


def test_certificates_load_on_the_bundles_python_which_has_no_memfd_create(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    pair = str(tmp_path / "host.pem")
    trustme.CA().issue_cert("n1").private_key_and_cert_chain_pem.write_to_path(pair)
    context = load_server(ServerTls(cert_file=pair, key_file=pair), print)
    assert context.protocol is ssl.PROTOCOL_TLS_SERVER


def test_a_job_reaches_postgresql_over_mutual_tls_although_its_replica_dies(tier, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    certificate = authority.issue_cert("127.0.0.1", common_name="n1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "host.crt")
    certificate.private_key_pem.write_to_path(tmp_path / "host.key")
    tls = {"TLS_CA": "ca.crt", "TLS_CERT": "host.crt", "TLS_KEY": "host.key"}
    with postgres() as new_database:
        database = new_database()
        replicas = [tier("cluster", JOBS_DB=database, **tls) for _ in range(2)]
        urls = ",".join(f"https://{replica.own['OTLP_HTTP']}" for replica in replicas)
        node = tier("node", CLUSTER=urls, HOST="n1", **tls)
        command(node, "jobs", "begin", "42", "--user", "someone")

        def has_the_job(replica):
            return any(("jobid", "42") in labels for _, labels in replica.scrape())

        [first] = eventually(lambda: list(filter(has_the_job, replicas)))
        [second] = [replica for replica in replicas if replica is not first]
        first.kill()
        eventually(lambda: sample(second.scrape(), "mem_free", host="n1", jobid="42"))
        command(node, "jobs", "end", "42")

        def ended():
            job = json.loads(command(second, "jobs", "show", "42", "--json"))
            return job["state"] == "ENDED" and job

        job = eventually(ended)
        assert (job["user"], job["nodelist"]) == ("someone", "n1")
        assert job["metrics"]["cpu_seconds"] > 0
        node.terminate()
        second.terminate()
        assert (node.wait(30), second.wait(30)) == (0, 0)
