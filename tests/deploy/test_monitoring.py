"""The alerts and the panels' arithmetic, judged by promtool."""

import json
import re
import subprocess

import pytest
import yaml

from tests.support import ROOT, program

RULES = ROOT / "deploy/prometheus"
BOARDS = {p.stem: json.loads(p.read_text()) for p in ROOT.glob("deploy/grafana/dashboards/*.json")}
JOB_SAMPLES = 3


def promtool(folder, tests):
    files = [str(RULES / "alerts.yml"), str(RULES / "recording.yml")]
    document = {"rule_files": files, "evaluation_interval": "30s", "tests": tests}
    (folder / "test.yml").write_text(yaml.safe_dump(document))
    command = [program("promtool"), "test", "rules", folder / "test.yml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def samples(notation):
    for word in str(notation).split():
        if word == "stale" or "x" not in word:
            yield word
        else:
            first, step, more = re.fullmatch(r"([\d.]+)([-+]\d+)?x(\d+)", word).groups()
            yield from (str(float(first) + n * int(step or 0)) for n in range(int(more) + 1))


def under_changing_jobs(series):
    """As a node reports it: each job has a series of its own, which ends as the next begins."""
    if not re.search(r"\b(host|address)=", series["series"]) or "jobid" in series["series"]:
        yield series
        return
    values = list(samples(series["values"]))
    for first in range(0, len(values), JOB_SAMPLES):
        end = ["stale"] * (first + JOB_SAMPLES < len(values))
        own = ["_"] * first + values[first : first + JOB_SAMPLES] + end
        yield {"series": f'{series["series"][:-1]},jobid="{first}"}}', "values": " ".join(own)}


def test_every_alert_is_the_same_while_jobs_come_and_go(tmp_path):
    written = yaml.load((RULES / "rules_test.yml").read_text(), yaml.BaseLoader)  # 0x20 stays text
    tests = [test for test in written["tests"] if "alert_rule_test" in test]
    for test in tests:
        test["input_series"] = [s for one in test["input_series"] for s in under_changing_jobs(one)]
    promtool(tmp_path, tests)


def test_no_alert_fires_for_an_empty_site_and_the_manual_names_each(tmp_path):
    names = re.findall(r"alert: (\w+)", (RULES / "alerts.yml").read_text())
    quiet = [{"eval_time": "20m", "alertname": name} for name in names]
    promtool(tmp_path, [{"interval": "1m", "input_series": [], "alert_rule_test": quiet}])
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_rules_and_panels_name_only_series_that_are_reported():
    text = (RULES / "alerts.yml").read_text() + (RULES / "recording.yml").read_text()
    text += " ".join(t["expr"] for b in BOARDS.values() for p in b["panels"] for t in p["targets"])
    sources = "cpu|mem|net|disk|diskio|system|gpu|spdk|redfish|node|lustre|lnet|infiniband|DCGM"
    used = set(re.findall(rf"(?<![:\w])((?:{sources})_\w+)(?![:\w])", text))
    reported = set(re.findall(r"^\| `(\w+)`", (ROOT / "docs/reference.md").read_text(), re.M))
    assert len(used) > 60 and used - reported == set()


@pytest.mark.parametrize("name", BOARDS)
def test_every_query_of_nodes_data_heeds_the_cluster_selector(name):
    assert "cluster" in [variable["name"] for variable in BOARDS[name]["templating"]["list"]]
    queries = [target["expr"] for panel in BOARDS[name]["panels"] for target in panel["targets"]]
    assert [one for one in queries if "$cluster" not in one and "otelcol_" not in one] == []


def counted(metric, label, names):
    return [f'{metric}{{cluster="a",host="n",{label}="{name}"}} 0+60x10' for name in names.split()]


@pytest.mark.parametrize(
    "board, title, series, total",
    [
        (
            "fleet",
            "Most received",
            [
                *counted("net_bytes_recv_total", "interface", "eth0 eth1 bond0 br0 eth0.7 uplink"),
                'system_network_stacked{cluster="a",host="n",interface="uplink"} 1x10',
                'net_bytes_recv_total{cluster="b",host="n",interface="eth0"} 0+6000x10',
            ],
            2,
        ),
        (
            "fleet",
            "Most written to disks",
            [
                *counted(
                    "diskio_write_bytes_total", "name", "sda sda1 nvme0n1 nvme0n1p1 md0 drbd0"
                ),
                'system_disk_stacked{cluster="a",host="n",name="drbd0"} 1x10',
            ],
            2,
        ),
        (
            "gpus",
            "GPUs",
            [
                'gpu_info{cluster="a",host="amd",gpu="0",pci_bus_id="0000:c1:00.0"} 1x10',
                'gpu_info{cluster="a",host="nvidia",gpu="0"} 1x10',
                'gpu_up{cluster="a",host="nvidia",gpu="0"} 1x10',
                'gpu_up{cluster="a",host="nvidia",gpu="1"} 0x10',
            ],
            3,
        ),
        (
            "spdk",
            "Size of the lowest layer",
            [
                f'{metric}{{cluster="a",name="{name}"{more}}} {value}x10'
                for name, product in [("a", "NVMe disk"), ("b", "NVMe disk"), ("r", "Raid Volume")]
                for metric, more, value in [
                    ("dpu_num_blocks", "", 10),
                    ("dpu_block_size", "", 512),
                    ("spdk_bdev_info", f',product="{product}"', 1),
                ]
            ],
            2 * 5120,
        ),
    ],
)
def test_totals_count_each_byte_once_and_one_cluster_alone(tmp_path, board, title, series, total):
    (query,) = (p["targets"][0]["expr"] for p in BOARDS[board]["panels"] if p["title"] == title)
    for name, value in {"$cluster": "a", "$host": ".*", "$__rate_interval": "4m"}.items():
        query = query.replace(name, value)
    inputs = [dict(zip(("series", "values"), s.rsplit(" ", 1), strict=True)) for s in series]
    check = {"expr": f"round(sum({query}))", "eval_time": "8m", "exp_samples": [{"value": total}]}
    promtool(tmp_path, [{"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}])
