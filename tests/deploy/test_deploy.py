"""The files under deploy/, and the privileges that they grant."""

import configparser
import os
import re
import subprocess
import sys

import dns.message
import dns.rcode
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from racktel.demo import resolver
from tests.support import (
    RACKTEL,
    ROOT,
    eventually,
    parse_exposition,
    program,
    racktel,
    sample,
    unavailable,
)

DEPLOY = ROOT / "deploy"


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)


def unit():
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(DEPLOY / "systemd/racktel.service")
    return parser["Service"]


def test_the_alert_and_recording_rules():
    done = run(program("promtool"), "test", "rules", DEPLOY / "prometheus/rules_test.yml")
    assert done.returncode == 0, done.stdout + done.stderr
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "prometheus/alerts.yml").read_text())
    tested = re.findall(r"alertname: (\w+)", (DEPLOY / "prometheus/rules_test.yml").read_text())
    assert set(alerts) == set(tested)


def test_the_dashboards_are_what_the_generator_writes(tmp_path):
    done = run(sys.executable, DEPLOY / "grafana/generate.py", tmp_path)
    assert done.returncode == 0, done.stderr
    committed = {path.name: path.read_text() for path in (DEPLOY / "grafana/dashboards").iterdir()}
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == committed


def test_the_compose_file_is_pinned_unprivileged_and_on_loopback():
    services = yaml.safe_load((DEPLOY / "docker-compose.yml").read_text())["services"]
    for name, service in services.items():
        assert re.fullmatch(r"racktel:local|\S+:v?\d+\.\d+\.\d+\S*", service["image"]), name
        assert not service.keys() & {"privileged", "cap_add", "network_mode"}, name
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ())), name
        for source in (volume.partition(":")[0] for volume in service.get("volumes", ())):
            assert not source.startswith(("/", ".")) or (DEPLOY / source).exists(), source


@pytest.mark.parametrize("name", ["sidecar", "node1", "node2", "cluster"])
def test_each_compose_collector_has_a_valid_configuration(name):
    done = racktel("validate", DEPLOY / f"compose/{name}.yaml")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["sidecar", "node", "cluster"])
def test_each_kubernetes_container_has_a_valid_configuration(name, tmp_path):
    objects = list(yaml.safe_load_all((DEPLOY / f"kubernetes/{name}.yaml").read_text()))
    for one in objects:
        for file, text in one.get("data", {}).items():
            (tmp_path / file).write_text(text)
    (pod,) = (
        one["spec"]["template"]["spec"] for one in objects if "template" in one.get("spec", ())
    )
    container = (pod.get("initContainers") or pod["containers"])[0]
    variables = {
        variable["name"]: re.sub(r"\$\(\w+\)", "127.0.0.1", variable.get("value", "127.0.0.1"))
        for variable in container["env"]
    }
    configs = [one.replace("/etc/racktel", str(tmp_path)) for one in container["args"][1:]]
    done = racktel("validate", *configs, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    # Data must be refused before the kernel ends the container. 0 follows the container's limit.
    source = ROOT / f"pipelines/{name}.yaml" if configs == [name] else tmp_path / f"{name}.yaml"
    assert "memory_limiter" in source.read_text()
    default = re.search(r"RACKTEL_MEMORY_MIB:-(\d+)", source.read_text())
    if refused_at := int(variables.get("RACKTEL_MEMORY_MIB", default[1] if default else 0)):
        assert refused_at < int(container["resources"]["limits"]["memory"].removesuffix("Mi"))
    granted = container["securityContext"]["capabilities"]
    assert granted == {"drop": ["ALL"]} | ({"add": ["IPC_OWNER"]} if name == "node" else {})


@pytest.mark.parametrize("tier", ["sidecar", "node", "cluster"])
def test_the_example_site_file_fits_every_tier(tier):
    done = racktel("validate", tier, DEPLOY / "systemd/etc/racktel/site.yaml")
    assert done.returncode == 0, done.stderr


def test_systemd_accepts_the_unit_with_every_drop_in(tmp_path):
    text = (DEPLOY / "systemd/racktel.service").read_text()
    (tmp_path / "racktel.service").write_text(text.replace("/opt/racktel/bin/racktel", RACKTEL[0]))
    (tmp_path / "racktel.service.d").mkdir()
    for path in (DEPLOY / "systemd/drop-ins").iterdir():
        (tmp_path / "racktel.service.d" / path.name).write_text(path.read_text())
    done = run(program("systemd-analyze"), "verify", tmp_path / "racktel.service")
    assert done.returncode == 0 and "racktel" not in done.stderr, done.stderr
    assert unit()["RemoveIPC"] == unit()["PrivateIPC"] == "no" and "DynamicUser" not in unit()


def as_user(uid, *capabilities):
    """The checkout and its Python may lie where only root can look, hence the one capability that
    is always there. It opens files, and does nothing for shared memory."""
    granted = ",".join(["-all", "+dac_read_search", *(f"+{name}" for name in capabilities)])
    sets = [f"--{name}={granted}" for name in ("inh-caps", "ambient-caps", "bounding-set")]
    user = [f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "--no-new-privs"]
    return [program("setpriv"), *user, *sets]


def test_the_units_capability_reads_other_users_segments_without_root(
    processes, private_ipc, tmp_path
):
    if os.geteuid():
        unavailable("root, to become other users")
    processes.start(*as_user(61001), sys.executable, "-m", "racktel.demo.rank", "theirs", 0)
    processes.start(*as_user(61002), sys.executable, "-m", "racktel.demo.daos_engine", 3)
    config = tmp_path / "daos.yaml"
    config.write_text("receivers: {daos: {}}")
    collect = [*RACKTEL, "collect", config, "--format", "prometheus"]
    granted = unit()["AmbientCapabilities"].lower().replace("cap_", "").split()
    assert granted == ["ipc_owner"]

    def reads_both():
        series = parse_exposition(run(*as_user(61003, *granted), *collect).stdout)
        assert sample(series, "engine_pool_xferred_fetch", rank="3", target="0") > 0
        return sample(series, "client_pool_xferred_update", jobid="theirs") > 0

    eventually(reads_both)
    refused = run(*as_user(61003), *collect)
    assert "client_" not in refused.stdout and "CAP_IPC_OWNER" in refused.stderr


@pytest.mark.parametrize(
    "name, kind, code, answers",
    [(".", "NS", "NOERROR", 1), ("a.test", "A", "NOERROR", 1), ("a.invalid", "A", "NXDOMAIN", 0)],
)
def test_the_resolver_answers_by_itself(name, kind, code, answers):
    reply = dns.message.from_wire(resolver.answer(dns.message.make_query(name, kind).to_wire()))
    assert (dns.rcode.to_text(reply.rcode()), len(reply.answer)) == (code, answers)


@given(st.integers(0, 24), st.binary(max_size=8))
def test_the_resolver_survives_damaged_packets(at, noise):
    packet = dns.message.make_query("a.test", "A", id=7).to_wire()
    damaged = packet[:at] + noise + packet[at + len(noise) :]
    reply = resolver.answer(damaged)
    assert reply is None or reply[:2] == damaged[:2]
