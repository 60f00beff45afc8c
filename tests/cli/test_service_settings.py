"""Commands see what the service runs, and `validate` finds all that is wrong with it."""

import json
import os
import subprocess

import pytest

from racktel.config.document import parse_document
from racktel.engine.checking import check_config
from racktel.engine.loading import load_config
from racktel.errors import ConfigError
from tests.support import RACKTEL, eventually, fetch, free_port, program, racktel, unavailable

PIPELINE = """
receivers: {otlp: {protocols: {http: {endpoint: "127.0.0.1:0"}}}}
exporters: {debug: }
service: {pipelines: {logs: {receivers: [otlp], exporters: [debug]}}}
"""


@pytest.fixture
def etc(tmp_path, monkeypatch):
    monkeypatch.setenv("RACKTEL_CONFIG_DIR", str(tmp_path))
    monkeypatch.delenv("RACKTEL_STATUS")
    (tmp_path / "site.yaml").write_text("")
    return tmp_path


def mistakes(text):
    with pytest.raises(ConfigError) as caught:
        check_config(parse_document(text, "f"))
    return str(caught.value).splitlines()


def test_every_mistake_is_listed_once_and_nothing_that_follows_from_one():
    found = mistakes("""\
receivers:
  hots:
  spdk: {endpont: x, usename: y, health_interval: soon}
  likwid:
exporters:
  otlp_http: {endpont: "http://a"}
service:
  pipelines:
    metrics: {receivers: [hots, spdk, likwid], exporters: [otlp_http, nowhere]}
    logs: {receivers: [spdk], exporters: [otlp_http]}
  shutdown_timeout: never
""")
    expected = [
        "f:2: receivers: unknown type `hots`",
        "f:3: receivers.spdk: unknown key `endpont`",
        "f:3: receivers.spdk: unknown key `usename`",
        "f:3: receivers.spdk.health_interval: expected a duration",
        "f:6: exporters.otlp_http: unknown key `endpont`",
        "f:9: service.pipelines.metrics.exporters: `nowhere` is not defined",
        "f:10: service.pipelines.logs: `spdk` does not handle logs",
        "f:11: service.shutdown_timeout: expected a duration",
        "receivers.likwid: give `groups`",
    ]
    assert [line[: len(start)] for line, start in zip(found, expected, strict=True)] == expected


def test_the_list_of_mistakes_has_an_end():
    found = mistakes("receivers: {spdk: {" + ", ".join(f"k{n}: 1" for n in range(5000)) + "}}")
    assert len(found) == 101 and found[-1] == "stopped after 100 mistakes"


@pytest.mark.parametrize(
    "block, complaint",
    [
        ("redfsh: {only_if: no}", "unknown type `redfsh`"),
        ('redfish: {only_if: no, pasword: "${env:UNSET:-}"}', "unknown key `pasword`"),
        ('redfish: {only_if: no, targets: [{endpont: "${env:UNSET}"}]}', "unknown key `endpont`"),
        ('spdk: {only_if: no, endpoint: "${env:UNSET}", timeout: 5}', "expected a duration"),
    ],
)
def test_a_component_that_is_left_out_is_checked_but_does_not_stop_a_start(block, complaint):
    text = PIPELINE.replace("receivers: {", f"receivers: {{{block}, ", 1)
    (found,) = mistakes(text)
    assert complaint in found
    assert load_config(parse_document(text, "f")).pipelines


def test_what_a_left_out_component_refers_to_may_be_missing():
    block = 'spdk: {only_if: no, endpoint: "${env:UNSET:-}", password: "${file:/not/here}"}'
    text = PIPELINE.replace("receivers: {", f"receivers: {{{block}, ", 1)
    assert "receivers.spdk" in check_config(parse_document(text, "f")).left_out


@pytest.mark.parametrize("given", [[], ["cluster"]])
def test_validate_takes_the_services_tier_variables_and_site_file(etc, given):
    (etc / "environment").write_bytes(
        b"RACKTEL_TIER=cluster\r\nRACKTEL_BACKEND='http://a'\r\nexport RACKTEL_PORTAL=\r\n"
    )
    done = racktel("validate", *given)
    assert done.returncode == 0 and "job_store" in done.stdout, done.stderr
    assert "left out exporters.otlp_http/backend" not in done.stdout
    assert "environment:3: systemd ignores this line" in done.stderr
    (etc / "site.yaml").write_text("exporters: {job_store: {ulr: x}}")
    assert "site.yaml:1: exporters.job_store: unknown key" in racktel("validate", *given).stderr


def test_other_files_and_the_shell_are_not_overruled(etc):
    (etc / "environment").write_text("RACKTEL_INTERVAL=often\n")
    assert racktel("validate", "node").returncode == 2
    assert racktel("validate", "sidecar").stderr == ""
    done = racktel("validate", env=os.environ | {"RACKTEL_INTERVAL": "5s"})
    assert done.returncode == 0 and "your shell overrides RACKTEL_INTERVAL" in done.stderr


def test_collect_reads_what_the_service_reads(etc):
    (etc / "own.yaml").write_text("receivers: {host: {parts: [mem]}}")
    (etc / "environment").write_text(f"RACKTEL_TIER={etc}/own.yaml\nRACKTEL_HOST=c401-101\n")
    assert 'mem_free{host="c401-101"' in racktel("collect", "--format", "prometheus").stdout


def collectors(done):
    findings = json.loads(done.stdout)["findings"]
    return {one["subject"]: one["state"] for one in findings if one["check"] == "collector"}


def test_health_is_not_healthy_while_the_service_is_down(etc, processes):
    address, own = f"127.0.0.1:{free_port()}", etc / "own.yaml"
    own.write_text(PIPELINE)
    (etc / "site.yaml").write_text(
        f'extensions: {{health_check: {{endpoint: "{address}"}}}}\n'
        "service: {extensions: [health_check]}"
    )
    (etc / "environment").write_text(f"RACKTEL_TIER={own}\n")
    down = racktel("health", "--local", "--json")
    assert down.returncode == 1 and collectors(down)[address] == "Down"
    processes.racktel(own, etc / "site.yaml")
    assert collectors(racktel("health", "--local", "--json"))[address] == "Healthy"


def without_ipv6(tmp_path, script):
    """In a network of its own, where `localhost` still names ::1 first."""
    if os.geteuid():
        unavailable("root, for a network namespace")
    (tmp_path / "hosts").write_text("::1 localhost\n127.0.0.1 localhost\n")
    prepare = (
        f"mount --bind {tmp_path}/hosts /etc/hosts; {program('ip')} link set lo up; "
        "echo 1 >/proc/sys/net/ipv6/conf/lo/disable_ipv6; "
    )
    return ["unshare", "--net", "--mount", "--ipc", "sh", "-c", prepare + script]


def test_health_without_a_service_wants_some_tier_to_answer(tmp_path, monkeypatch):
    monkeypatch.delenv("RACKTEL_STATUS")
    for options, expected in ("", {"": "Down"}), ("--collector none", {}):
        command = without_ipv6(tmp_path, f"{' '.join(RACKTEL)} health --local --json {options}")
        assert collectors(subprocess.run(command, capture_output=True)) == expected


@pytest.mark.parametrize("tier", ["sidecar", "node", "cluster"])
def test_the_tiers_start_without_ipv6(tier, tmp_path, processes, monkeypatch):
    monkeypatch.delenv("RACKTEL_STATUS")
    command = without_ipv6(tmp_path, f"exec {' '.join(RACKTEL)} run {tier}")
    process = processes.start(*command, env={"RACKTEL_SYSLOG": "localhost:5514"})
    eventually(lambda: process.poll() is not None or "ready:" in process.log.read_text())
    assert process.poll() is None, process.log.read_text()
    inside = ["nsenter", f"--target={process.pid}", "--net", "--mount"]
    asked = subprocess.run([*inside, *RACKTEL, "status", "--json"], capture_output=True)
    assert json.loads(asked.stdout)[0]["pid"] == process.pid


def test_reload_says_how_it_went(tmp_path, processes, monkeypatch):
    monkeypatch.setenv("RUNTIME_DIRECTORY", str(tmp_path))
    file, port = tmp_path / "c.yaml", free_port()
    file.write_text(PIPELINE)
    processes.racktel(file)
    file.write_text(PIPELINE.replace("debug: ", "debug: {a: 1, b: 2}"))
    done = racktel("reload")
    assert done.returncode == 1 and "key `a`" in done.stderr and "key `b`" in done.stderr
    status = f'extensions: {{health_check: {{endpoint: "127.0.0.1:{port}"}}}}\n'
    file.write_text(status + PIPELINE.replace("service: {", "service: {extensions: health_check, "))
    done = racktel("reload", env=os.environ | {"MAINPID": "1", "RACKTEL_BMC_PASSWORD": "s3cret"})
    assert done.returncode == 1 and "RACKTEL_BMC_PASSWORD changed" in done.stderr
    assert "s3cret" not in done.stderr
    assert racktel("reload").returncode == 0
    assert json.loads(fetch(f"http://127.0.0.1:{port}/status"))["failed_reloads"] == 2
