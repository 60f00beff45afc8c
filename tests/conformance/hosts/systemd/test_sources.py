"""Every source inside the unit's sandbox: the same as outside it, or denied with its remedy."""

import json
import re

import pytest

from tests.conformance.hosts.host import manual, patiently
from tests.standins import compile_library
from tests.support import ROOT, parse_exposition, sample

SPDK = """
import sys, time
sys.path.insert(0, "/root")
from pathlib import Path
from fake_spdk import FakeSpdk
Path("/var/tmp/spdk.sock").unlink(missing_ok=True)
with FakeSpdk({"spdk_get_version": {"version": "simulated"}}, "/var/tmp/spdk.sock"):
    time.sleep(3600)
"""


def in_the_sandbox(service, command, drop_ins=()):
    """What a command prints when the unit runs it in place of racktel."""
    service.configure(drop_ins=drop_ins)
    service.host.write("/opt/probe", command)
    service.host.write(
        "/etc/systemd/system/racktel.service.d/probe.conf",
        "[Service]\nType=oneshot\nRestart=no\nExecStart=\nExecStart=-/bin/sh /opt/probe\n"
        "StandardOutput=truncate:/root/printed\n",
    )
    return service.sh("systemctl daemon-reload; systemctl start racktel; cat /root/printed")


def test_the_node_tier_reports_under_the_unit_what_root_sees_outside(service):
    service.sh("""
        mkdir -p /scratch; mountpoint -q /scratch || mount -t tmpfs -o size=8m tmpfs /scratch
        systemd-run --unit rank --uid nobody /opt/racktel/bin/python -m racktel.demo.rank theirs 0
    """)
    service.start()
    patiently(lambda: sample(service.metrics(), "client_pool_xferred_update") > 0)
    outside = parse_exposition(service.host.attempt("racktel collect --format prometheus").stdout)
    inside = service.metrics()
    service.sh("systemctl stop rank")

    def named(series):
        """Less what processors add, and what tells of the collector's own work."""
        return {
            (name, frozenset(pair for pair in labels if pair[0] not in ("jobid", "job")))
            for name, labels in series
            if not name.startswith(("target_info", "client_", "racktel_source_problems"))
        }

    assert named(inside) ^ named(outside) == set()
    for name in "mem_total", "system_n_cpus", "kernel_boot_time_total":
        assert sample(inside, name) == pytest.approx(sample(outside, name), abs=1)
    assert not any(dict(labels).get("state") == "Not Checked" for _, labels in inside)
    assert [one["last_error"] for one in service.status()["components"] if one["errors"]] == []


@pytest.mark.thorough
def test_spdk_is_denied_with_its_remedy_and_read_after_the_manuals_recipe(service):
    host = service.host
    host.copy(ROOT / "tests/fake_spdk.py", "/root/fake_spdk.py")
    host.write("/root/spdk.py", SPDK)
    host.write("/etc/systemd/system/spdk.service", "[Service]\nExecStart=python3 /root/spdk.py\n")
    service.start()
    service.says("no SPDK socket")
    try:
        host.sh("systemctl start spdk")
        service.says("the drop-ins spdk.conf and spdk-target.conf")
        patiently(lambda: sample(service.metrics(), "racktel_source_up", receiver="spdk") == 0)
        host.sh(manual("deployment.md", "Privileges"))
        patiently(lambda: sample(service.metrics(), "spdk_info", version="simulated"))
    finally:
        host.sh("systemctl stop spdk; rm -f /var/tmp/spdk.sock")


@pytest.mark.thorough
def test_a_gpu_driver_that_is_installed_later_is_found(service, tmp_path):
    service.start(STANDIN_FAULT="/nothing")
    service.says("there is no NVIDIA driver")
    pid = service.show("MainPID")
    service.host.copy(compile_library("nvml.c", tmp_path / "libnvidia-ml.so.1"), "/usr/lib/")
    try:
        patiently(lambda: sample(service.metrics(), "gpu_utilization_ratio") == 0.87)
        assert service.show("MainPID") == pid
    finally:
        service.sh("rm /usr/lib/libnvidia-ml.so.1")


@pytest.mark.thorough
def test_energy_counters_are_denied_with_their_remedy_and_read_with_it(service):
    service.sh("""
        zone=/opt/simulated/sys/class/powercap/intel-rapl:0; mkdir -p $zone; cd $zone
        echo package-0 >name; echo 5000000 >energy_uj; echo 262143328850 >max_energy_range_uj
        chmod 400 energy_uj
    """)
    site = "receivers: {hpc: {root_path: /opt/simulated}}"
    service.start(site)
    service.says("root-only-files.conf")
    assert not [name for name, _ in service.metrics() if "joules" in name]
    service.start(site, ["root-only-files"])
    patiently(lambda: sample(service.metrics(), "node_rapl_package_joules_total") == 5)


@pytest.mark.thorough
def test_the_kernels_log_is_denied_with_its_remedy_and_makes_events_once_it_can_be_read(service):
    """A file stands in for the device, which the test host may not open."""
    service.sh("install -D -m 600 /dev/null /opt/simulated/dev/kmsg")
    site = "receivers: {kernel_log: {root_path: /opt/simulated}}"
    service.start(site)
    printed = service.sh("racktel status")
    assert re.search(r"kernel_log .* skipped\n", printed) and "kernel-log.conf" in printed
    service.sh("chmod 644 /opt/simulated/dev/kmsg")
    service.start(site, ["kernel-log"])
    line = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus."
    service.sh(f"echo '4,7,1,-;{line}' >>/opt/simulated/dev/kmsg")
    patiently(lambda: "gpu_lost" in service.sh("racktel logs --json"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "protocol, variable",
    [("UDP", "RACKTEL_SYSLOG"), ("HTTP", "RACKTEL_OTLP_HTTP"), ("gRPC", "RACKTEL_OTLP_GRPC")],
)
def test_a_low_port_is_refused_with_its_remedy_and_opened_with_it(service, protocol, variable):
    variables = {variable: "localhost:514", "RACKTEL_CLUSTER": "http://127.0.0.1:5000"}
    service.configure(**variables)
    assert service.host.attempt("systemctl start racktel").returncode == 1
    service.says("low-ports.conf")
    service.start(drop_ins=["low-ports"], **variables)
    service.says(f"listening for {protocol} on localhost:514")


@pytest.mark.thorough
def test_hardware_counters_are_denied_with_their_remedy(service):
    site = (
        "receivers: {perf: {events: [cpu_migrations]}}\n"
        "service: {pipelines: {metrics/perf: {receivers: [perf], exporters: [prometheus]}}}"
    )
    service.start(site)
    service.says("hardware-counters.conf")
    assert not [name for name, _ in service.metrics() if "migrations" in name]


@pytest.mark.thorough
def test_likwids_drop_in_lets_a_setuid_daemon_become_root_and_make_its_socket(service):
    service.sh("install -m 4755 /usr/bin/id /opt/daemon")
    probe = "/opt/daemon -un; touch /tmp/likwid-1 2>/dev/null && rm /tmp/likwid-1 && echo socket"
    assert in_the_sandbox(service, probe).split() == ["racktel"]
    for others in [], ["hardware-counters", "kernel-log", "nvidia"]:
        printed = in_the_sandbox(service, probe, ["likwid-daemon", *others])
        assert printed.split() == ["root", "socket"]
    service.sh("rm /opt/daemon")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("deploy/systemd/drop-ins/*.conf")), ids=lambda path: path.stem
)
def test_racktel_starts_with_each_drop_in(service, path):
    service.sh("groupadd -f spdk; groupadd -f docker")
    service.start(drop_ins=[path.stem])
    assert json.loads(service.sh("curl -sSf http://127.0.0.1:13133/ready"))["ready"]
    assert "ignoring" not in service.sh("systemd-analyze verify racktel.service 2>&1").lower()
