"""The commands, as separate processes."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from racktel import __version__
from tests.support import RACKTEL, ROOT, eventually, free_port, parse_exposition, racktel, sample


@pytest.fixture
def devices(processes):
    port = free_port()
    processes.start(sys.executable, "-m", "racktel.demo.devices", f"127.0.0.1:{port}", port=port)
    return f"http://127.0.0.1:{port}"


def test_version_and_components():
    assert racktel("--version").stdout == f"racktel {__version__}\n"
    assert "redfish" in racktel("components").stdout
    assert "dpu_bytes_read" in racktel("components", "spdk").stdout


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("run no", ["plain,node", "plain,north.yaml"]),
        ("collect node /etc/", ["file,/etc/"]),
        ("components red", ["plain,redaction", "plain,redfish"]),
    ],
)
def test_the_shell_completes_tiers_files_and_components(words, offered, tmp_path):
    (tmp_path / "north.yaml").touch()
    asked = {"COMP_WORDS": f"racktel {words}", "COMP_CWORD": str(len(words.split()))}
    env = os.environ | asked | {"_RACKTEL_COMPLETE": "bash_complete"}
    assert subprocess.check_output(RACKTEL, env=env, cwd=tmp_path, text=True).split() == offered


def test_output_to_a_full_disk_is_one_line_and_status_1():
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*RACKTEL, "validate", "sidecar"], stdout=full, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (1, b"racktel: [Errno 28] No space left on device\n")


def test_the_reference_is_up_to_date():
    written = (ROOT / "docs/reference.md").read_text()
    assert racktel("components", "--markdown").stdout == written, "run `make docs`"


@pytest.mark.parametrize("command", ["run", "validate", "collect"])
def test_a_wrong_configuration_is_one_line_and_status_2(command, tmp_path):
    (tmp_path / "c.yaml").write_text("receivers:\n  daos:\n    nams: 2.6\n")
    result = racktel(command, "c.yaml", cwd=tmp_path)
    expected = "racktel: c.yaml:3: receivers.daos: unknown key `nams`; did you mean `names`?\n"
    assert (result.returncode, result.stderr) == (2, expected)


def test_collect_in_every_format(devices, tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text(f"receivers: {{spdk: {{endpoint: '{devices}'}}}}")

    def output(form):
        result = racktel("collect", config, "--format", form)
        assert result.returncode == 0, result.stderr
        return result.stdout

    series = parse_exposition(output("prometheus"))
    assert sample(series, "dpu_num_blocks", name="Simulated0") == 2**24
    assert "16777216" in output("table") and "=16777216" in output("influx")
    assert json.loads(output("otlp-json"))["resourceMetrics"]
    config.write_text(f"receivers: {{spdk: {{endpoint: 'http://127.0.0.1:{free_port()}'}}}}")
    result = racktel("collect", config)
    assert result.returncode == 1 and "cannot connect" in result.stderr


def test_sigterm_drains_what_waited_for_a_dead_destination(processes, devices, tmp_path):
    port, out = free_port(), tmp_path / "out.json"
    node = processes.racktel(f"""
receivers: {{spdk: {{endpoint: "{devices}", collection_interval: 24h}}}}
exporters:
  otlp_http:
    endpoint: http://127.0.0.1:{port}
    retry_on_failure: {{initial_interval: 1h, max_interval: 1h}}
service: {{pipelines: {{metrics: {{receivers: [spdk], exporters: [otlp_http]}}}}}}
""")
    eventually(lambda: "cannot send" in node.log.read_text())
    config = f"""
receivers: {{otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{port}"}}}}}}}}
exporters: {{file: {{path: {out}}}, debug: {{verbosity: normal}}}}
service: {{pipelines: {{metrics: {{receivers: [otlp], exporters: [file, debug]}}}}}}
"""
    cluster = processes.racktel(config)
    node.terminate()
    assert node.wait(30) == 0
    assert "dpu_bytes_read" in out.read_text() and "dpu_bytes_read" in cluster.log.read_text()
    (tmp_path / "again.yaml").write_text(config)
    second = racktel("run", tmp_path / "again.yaml")
    assert second.returncode == 1 and "cannot listen" in second.stderr


@pytest.mark.usefixtures("private_ipc")
def test_the_demo_shows_every_source_and_leaves_nothing_behind(processes):
    demo = processes.start(*RACKTEL, "demo", env={"COLUMNS": 120, "PYTHONIOENCODING": "ascii"})

    def last_summary_is_whole():
        assert demo.poll() is None, demo.log.read_text()
        last = demo.log.read_text().rpartition("At the cluster tier")[2]
        return "Sources up" in last and "waiting" not in last

    eventually(last_summary_is_whole, 120)
    [offered] = re.findall(r"-m racktel (jobs show .*)", demo.log.read_text())
    eventually(lambda: "stalled" in racktel(*offered.split()).stdout)
    lost_gpu, storage = (offered.replace("show 7005", w).split() for w in ("show 7021", "storage"))
    eventually(lambda: "fault of the hardware" in racktel(*lost_gpu).stdout)
    eventually(lambda: re.search(r"7024 .* aggressor", racktel(*storage).stdout))
    children = Path(f"/proc/{demo.pid}/task/{demo.pid}/children").read_text().split()
    keys = [int(line.split()[0]) for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    assert len(children) >= 9 and keys and min(keys) >= 0x4000_0000
    demo.send_signal(signal.SIGINT)
    assert demo.wait(90) == 0
    assert not any(Path(f"/proc/{pid}").exists() for pid in children)
    assert len(Path("/proc/sysvipc/shm").read_text().splitlines()) == 1


def test_the_engine_imports_no_receiver():
    sources = (ROOT / "racktel").rglob("*.py")
    assert [path for path in sources if "from racktel.receivers" in path.read_text()] == []
