"""Events reach the job store under the deployments' own configurations, not the built-in tiers."""

import json

import pytest
import yaml

from racktel.jobs.store import JobStore
from tests.receivers.events.rig import boot
from tests.support import ROOT, eventually, free_port

DEPLOY = ROOT / "deploy"
ANY_PORT = {"endpoint": "127.0.0.1:0"}
LEFT_OUT = {"only_if": "off"}


def overlay(**sections):
    return json.dumps(sections) + "\n"


def compose_cluster():
    return [DEPLOY / "compose/cluster.yaml", overlay(exporters={"influxdb": LEFT_OUT})]


def kubernetes_cluster():
    config_map = next(yaml.safe_load_all((DEPLOY / "kubernetes/cluster.yaml").read_text()))
    return [config_map["data"]["cluster.yaml"], DEPLOY / "overlays/postgres/jobs.yaml"]


@pytest.mark.parametrize(
    "node, cluster", [("node1", compose_cluster), ("node2", kubernetes_cluster)]
)
def test_a_nodes_boot_is_an_event_in_the_job_store(processes, tmp_path, node, cluster):
    address, database = f"127.0.0.1:{free_port()}", str(tmp_path / "jobs.db")
    here = overlay(
        receivers={"otlp": {"protocols": {"http": {"endpoint": address}}}},
        exporters={"prometheus_remote_write": LEFT_OUT, "job_store": {"url": database}},
        extensions={"health_check": ANY_PORT, "portal": LEFT_OUT},
    )
    variables = {"POD_IP": "::1", "RACKTEL_REMOTE_WRITE": "http://127.0.0.1:1"}
    variables |= {"RACKTEL_JOBS_DB": database, "RACKTEL_PORTAL_PASSWORD": "secret"}
    variables |= {"RACKTEL_TLS_CERT": "", "RACKTEL_TLS_KEY": ""}
    processes.racktel(*cluster(), here, env=variables)

    boot(tmp_path, "a", age=60)
    path = DEPLOY / f"compose/{node}.yaml"
    only_events = dict.fromkeys(yaml.safe_load(path.read_text())["receivers"], LEFT_OUT)
    here = overlay(
        receivers=only_events | {"events": {"root_path": str(tmp_path)}},
        exporters={"otlp_http/cluster": {"endpoint": f"http://{address}"}},
        extensions={"health_check": ANY_PORT},
    )
    variables = {"RACKTEL_HOST": node, "RACKTEL_STATE_DIR": tmp_path / "node"}
    processes.racktel(path, here, env=variables)
    with JobStore(database) as store:
        assert [(one.host, one.kind) for one in eventually(store.events)] == [(node, "boot")]
