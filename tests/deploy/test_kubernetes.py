"""What the manifests rely on, without a cluster."""

import json
import os
import time
import urllib.request

import pytest
import yaml

from racktel.receivers.spdk.source import SpdkSource
from racktel.testing import poll, value
from tests.support import ROOT, eventually, fetch, free_port, parse_exposition, racktel

MANIFESTS = [
    one
    for path in [*ROOT.glob("deploy/kubernetes/*.yaml"), *ROOT.glob("deploy/overlays/*/*.yaml")]
    if not path.stem.endswith("patch")
    for one in yaml.safe_load_all(path.read_text())
]


def send(port, count, **resource):
    point = {"asInt": count, "timeUnixNano": time.time_ns()}
    total = {"dataPoints": [point], "aggregationTemporality": 2, "isMonotonic": True}
    given = {"service.name": "solver"} | {k.replace("_", "."): v for k, v in resource.items()}
    attributes = [{"key": key, "value": {"stringValue": text}} for key, text in given.items()]
    scopes = [{"metrics": [{"name": "steps", "sum": total}]}]
    body = {"resourceMetrics": [{"resource": {"attributes": attributes}, "scopeMetrics": scopes}]}
    url, headers = f"http://127.0.0.1:{port}/v1/metrics", {"Content-Type": "application/json"}
    fetch(urllib.request.Request(url, json.dumps(body).encode(), headers))


def test_senders_in_different_pods_and_within_one_have_instances_of_their_own(processes):
    node, served, sidecars = free_port(), free_port(), [free_port(), free_port()]
    processes.racktel(f"""
        receivers: {{otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{node}"}}}}}}}}
        exporters: {{prometheus: {{endpoint: "127.0.0.1:{served}"}}}}
        service: {{pipelines: {{metrics: {{receivers: [otlp], exporters: [prometheus]}}}}}}
    """)
    for number, port in enumerate(sidecars):
        pod = {"POD_NAME": f"pod{number}", "POD_NAMESPACE": "team", "RACKTEL_HOST": "n1"}
        ports = {"RACKTEL_OTLP_HTTP": f"127.0.0.1:{port}", "RACKTEL_OTLP_GRPC": "127.0.0.1:0"}
        processes.racktel("sidecar", env=pod | ports | {"RACKTEL_NODE": f"http://127.0.0.1:{node}"})
        send(port, number)
        send(port, 10 + number, service_instance_id="n1/daos")
    send(port, 20, service_instance_id="mine")
    send(port, 30, container_name="a")
    send(port, 31, container_name="b")

    def instances():
        series = parse_exposition(fetch(f"http://127.0.0.1:{served}/metrics"))
        found = {
            n: dict(key[1])["instance"] for key, n in series.items() if key[0] == "steps_total"
        }
        return len(found) == 7 and found

    found = eventually(instances)
    assert found.pop(30) != (other := found.pop(31)) and other.startswith("team.pod1.")
    own = {10: "team.pod0/daos", 11: "team.pod1/daos", 20: "mine"}
    assert found == {0: "team.pod0", 1: "team.pod1"} | own


def test_only_spdks_usual_socket_may_be_missing_under_a_hosts_mount(tmp_path):
    assert poll(SpdkSource, {"endpoint": f"unix://{tmp_path}/var/tmp/spdk.sock"}) == []
    named = poll(SpdkSource, {"endpoint": f"unix://{tmp_path}/target.sock"})
    assert value(named, "racktel.source.up") == 0


@pytest.mark.parametrize("store, status", [("", 2), ("jobs.db", 2), ("postgresql://db/jobs", 0)])
def test_replicas_may_not_keep_jobs_in_sqlite(store, status):
    variables = {"RACKTEL_REPLICATED": "true", "RACKTEL_JOBS_DB": store}
    done = racktel("validate", "cluster", env=os.environ | variables)
    assert done.returncode == status and ("PostgreSQL" in done.stderr) == bool(status)


def test_the_policies_open_each_port_of_a_service_and_name_only_pods_that_exist():
    """The test cluster's network enforces none, so a wrong label would go unnoticed there."""
    specs = [(one["kind"], one["spec"]) for one in MANIFESTS if "spec" in one]
    pods = [spec["template"]["metadata"]["labels"] for _, spec in specs if "template" in spec]
    opened = []
    for spec in (spec for kind, spec in specs if kind == "NetworkPolicy"):
        for rule in spec.get("ingress", ()):
            peers = [peer for peer in rule.get("from", ()) if "podSelector" in peer]
            assert all(one["podSelector"]["matchLabels"] in pods for one in [spec, *peers])
            opened += [(spec["podSelector"]["matchLabels"], one["port"]) for one in rule["ports"]]
    services = [(s["selector"], s["ports"][0]["port"]) for kind, s in specs if kind == "Service"]
    assert len(services) == 3
    for selector, port in services:
        assert any(pod.items() <= selector.items() and port == open for pod, open in opened), port
