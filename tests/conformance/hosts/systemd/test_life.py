"""Reloads, restarts, upgrades and backups under real systemd, with nothing lost."""

import json
import re

import pytest

from racktel.system.service_files import parse_environment
from tests.conformance.hosts.host import manual, patiently

# Numbered log records, each sent until it is acknowledged. It prints those that were.
SENDER = """
import itertools, json, sys, time, urllib.request
for number in itertools.count():
    logs = [{"logRecords": [{"body": {"stringValue": f"record-{number}-"}}]}]
    body = json.dumps({"resourceLogs": [{"scopeLogs": logs}]}).encode()
    request = urllib.request.Request(sys.argv[1], body, {"Content-Type": "application/json"})
    while True:
        time.sleep(0.1)
        try:
            urllib.request.urlopen(request, timeout=20)
            break
        except OSError:
            pass
    print(number, flush=True)
"""
SINK = """
receivers: {otlp: {protocols: {http: {endpoint: "127.0.0.1:5000"}}}}
exporters: {file: {path: /root/arrived}}
service:
  pipelines:
    logs: {receivers: [otlp], exporters: [file]}
    metrics: {receivers: [otlp], exporters: [file]}
"""
TIERS = {
    "node": (4328, {"RACKTEL_CLUSTER": "http://127.0.0.1:5000"}),
    "cluster": (4338, {"RACKTEL_TIER": "cluster", "RACKTEL_BACKEND": "http://127.0.0.1:5000"}),
}


class Traffic:
    """The next tier is down until `all_arrives`, so everything must survive in the queue."""

    def __init__(self, host, port):
        self._sh = host.sh
        host.write("/root/sender.py", SENDER)
        host.write("/root/sink.yaml", SINK)
        host.sh(f"""
            rm -f /root/arrived /root/acknowledged
            systemd-run --unit sender -p StandardOutput=append:/root/acknowledged \
                python3 /root/sender.py http://127.0.0.1:{port}/v1/logs
        """)
        self.goes_on()

    def acknowledged(self):
        return set(self._sh("cat /root/acknowledged").split())

    def goes_on(self):
        before = self.acknowledged()
        patiently(lambda: len(self.acknowledged() - before) >= 3)

    def all_arrives(self, program="/opt/racktel/bin/racktel"):
        self._sh(f"systemctl stop sender; systemd-run --unit sink {program} run /root/sink.yaml")
        wanted = self.acknowledged()

        def arrived():
            return set(re.findall(r"record-(\d+)-", self._sh("cat /root/arrived")))

        patiently(lambda: arrived() >= wanted)
        self._sh("systemctl stop sink")


@pytest.fixture(autouse=True)
def no_traffic_is_left(systemd_host):
    yield
    systemd_host.attempt("systemctl stop sender sink")


def test_reloads_and_restarts_lose_nothing_and_a_wrong_file_fails_with_its_reason(service):
    host, (port, variables) = service.host, TIERS["node"]
    service.start(**variables)
    traffic, pid = Traffic(host, port), service.show("MainPID")

    host.write("/etc/racktel/site.yaml", "receivers: {daos: {colection_interval: 2s}}")
    assert host.attempt("systemctl reload racktel").returncode == 1
    why = "site.yaml:1: receivers.daos: unknown key `colection_interval`"
    assert why in service.show("StatusText") and service.says(why)
    assert why in host.attempt("racktel validate").stderr
    traffic.goes_on()

    host.write("/etc/racktel/site.yaml", "exporters: {otlp_http/cluster: {compression: gzip}}")
    host.sh("systemctl reload racktel")
    assert service.status()["reloads"] == 1 and service.show("StatusText") == "running"
    host.sh("echo RACKTEL_CLUSTER_NAME=other >>/etc/racktel/environment")
    assert host.attempt("systemctl reload racktel").returncode == 1
    assert "RACKTEL_CLUSTER_NAME changed" in service.show("StatusText")
    assert (service.show("MainPID"), service.show("ActiveState")) == (pid, "active")

    host.sh("systemctl restart racktel")
    traffic.goes_on()
    host.sh("systemctl kill --signal KILL racktel")
    traffic.goes_on()
    assert service.show("NRestarts") == "1"
    traffic.all_arrives()

    host.sh("systemctl stop racktel")
    down = host.attempt("racktel health --local")
    assert down.returncode == 1 and "collector localhost:13133: Down" in down.stdout


@pytest.mark.thorough
def test_a_wrong_file_stops_a_start_once_and_for_all(service):
    service.configure("receivers: {hots: }")
    assert service.host.attempt("systemctl start racktel").returncode == 1
    assert (service.show("ActiveState"), service.show("ExecMainStatus")) == ("failed", "2")


def test_the_environment_file_is_read_as_systemd_reads_it(systemd_host):
    text = (
        "\ufeffT_BOM=1\nT_A=plain  \r\n  T_B = spaced # no comment\n#T_C=1\n;T_D=1\nexport T_E=1\n"
        'T_F=\'a\\b"c\' "d\\"e\\$\\x"\nT_G=a\\ b\\\\c\\ \nT_H=one\\\ntwo\nT_I="two\nlines"\n'
        "T_J=\nT_K=it's \"so\"\nT_L=$HOME=ä\nT_A2=1\nT_A2=2\nT_NO_EQUALS\nT_M='open"
    )
    systemd_host.write("/root/variables", text)
    printed = systemd_host.sh("systemd-run -qP -p EnvironmentFile=/root/variables env -0")
    theirs = dict(line.split("=", 1) for line in printed.split("\0") if line.startswith("T_"))
    assert len(theirs) == 11 and parse_environment(text) == (theirs, [1, 6, 18])


@pytest.fixture
def released(service):
    """The host as the release's manual left it. Afterwards this tree is installed again."""
    service.sh("""
        systemctl stop racktel
        if [ ! -e /opt/release ]; then
            cp -al /opt/racktel /opt/release
            /opt/release/bin/python -m pip install -q --force-reinstall --no-deps ./release
        fi
        mv /opt/racktel /opt/this-tree && cp -al /opt/release /opt/racktel
        sed -i 1s/release/racktel/ /opt/racktel/bin/racktel
        cp release/deploy/systemd/racktel.service /etc/systemd/system/
        cp /etc/hosts /root/hosts; echo 127.0.0.1 localhost >/etc/hosts  # it needs ::1 if named
    """)
    yield
    service.sh("""
        systemctl stop racktel
        spent=$(mktemp -d /opt/spent.XXXX); mv /opt/racktel* $spent; mv /opt/this-tree /opt/racktel
        systemd-run rm -rf $spent  # which is slow, so the next test does not wait for it
        cp deploy/systemd/racktel.service /etc/systemd/system/; cat /root/hosts >/etc/hosts
    """)


def upgrade(host):
    commands = manual("upgrading.md", "Upgrade", 0) + manual("upgrading.md", "Upgrade", 1)
    host.sh(f"export PIP_COMPILE=0\n{commands}")  # compiling unused modules is most of an install
    assert "reloaded" in host.sh("racktel reload")  # which the release cannot


def run_job(host, id):
    host.send_job(id, "http://127.0.0.1:4338/v1/metrics")
    patiently(lambda: is_whole(host, id))


def is_whole(host, id, program="racktel", options=""):
    job = json.loads(host.sh(f"{program} jobs show {id} --json {options}"))
    return job["nodes"] == 2 and job["metrics"]["cpu_seconds"] == pytest.approx(2 * 15.5 * 1200)


def test_the_cluster_tier_is_upgraded_and_rolled_back_with_its_queue_and_jobs(service, released):
    host, (port, variables) = service.host, TIERS["cluster"]
    service.start(drop_ins=["cluster-tier"], **variables)
    traffic = Traffic(host, port)
    run_job(host, "101")
    upgrade(host)
    traffic.goes_on()
    assert is_whole(host, "101")
    run_job(host, "102")
    assert "upgrade racktel" in host.attempt("/opt/release/bin/racktel jobs list").stderr

    host.sh("".join(manual("upgrading.md", "Roll back", number) for number in range(3)))
    traffic.goes_on()
    assert is_whole(host, "101") and host.attempt("racktel reload").returncode == 2
    assert is_whole(host, "102", "/opt/racktel-2*/bin/racktel", "--db /var/lib/*/newer.*/jobs.db")
    run_job(host, "103")
    traffic.all_arrives()


@pytest.mark.thorough
def test_the_node_tier_is_upgraded_and_rolled_back_with_its_queue(service, released):
    host, (port, variables) = service.host, TIERS["node"]
    service.start(**variables)
    traffic = Traffic(host, port)
    upgrade(host)
    traffic.goes_on()
    traffic.all_arrives("/opt/release/bin/racktel")
    traffic = Traffic(host, port)
    host.sh(manual("upgrading.md", "Roll back", 0) + manual("upgrading.md", "Roll back", 2))
    traffic.goes_on()
    traffic.all_arrives("/opt/racktel-2*/bin/racktel")


@pytest.mark.thorough
def test_a_backup_restores_settings_jobs_and_the_queue(service):
    host, (port, variables) = service.host, TIERS["cluster"]
    service.start(drop_ins=["cluster-tier"], **variables)
    traffic = Traffic(host, port)
    run_job(host, "101")
    host.sh("systemctl stop sender; systemd-run --unit sender sleep inf")
    host.sh(manual("upgrading.md", "Back up"))
    service.configure()
    host.sh(manual("upgrading.md", "Restore"))
    assert is_whole(host, "101")
    run_job(host, "102")
    traffic.all_arrives()
