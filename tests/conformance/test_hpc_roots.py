"""The `hpc` source on captured roots, against node_exporter 1.5.0 and sums read from the files."""

import tarfile

import pytest

from racktel.receivers.hpc.source import HpcSource
from racktel.testing import poll, value
from tests.support import parse_exposition, racktel, shared

ROOTS = shared("hpc", "sysroots")
OURS = "infiniband memory_numa mountstats nfs rapl hwmon vmstat cpu_core cpu_package".split()


def unpack(name, folder):
    with tarfile.open(ROOTS / f"{name}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)
        archive.extractall(folder)
    return {"root_path": str(folder)}


@pytest.mark.parametrize("name", ["node-mlx4", "node-mlx5-opa"])
def test_every_series_of_node_exporter_has_its_value(name, tmp_path):
    unpack(name, tmp_path / "root")
    config = tmp_path / "hpc.yaml"
    config.write_text(f"receivers: {{hpc: {{root_path: {tmp_path / 'root'}}}}}")
    result = racktel("collect", config, "--format", "prometheus")
    assert (result.returncode, result.stderr) == (0, "")
    ours = parse_exposition(result.stdout, without=("host", "instance", "job"))
    theirs = parse_exposition((ROOTS / f"{name}.node_exporter-1.5.0.prom").read_text())
    expected = {
        (metric, frozenset(pair for pair in labels if pair[1])): number
        for (metric, labels), number in theirs.items()
        if metric.startswith(tuple(f"node_{prefix}_" for prefix in OURS))
    }
    assert len(expected) >= 90
    for key in expected.keys() - ours.keys():
        # node_exporter writes 0 for the procedures that this kernel does not list.
        assert (key[0], expected.pop(key)) == ("node_nfs_requests_total", 0), key
    assert {key: ours[key] for key in expected} == pytest.approx(expected, rel=1e-15)


def test_lustre_in_proc(tmp_path):
    points = poll(HpcSource, unpack("lustre-2.10", tmp_path))
    assert value(points, "lustre.client.io", direction="read") == 4194304
    assert value(points, "lustre.client.io", direction="write") == 93813797294080
    assert value(points, "lustre.client.operations", operation="open") == 136
    assert value(points, "lnet.io", direction="transmit") == 21201322992
    assert value(points, "lnet.io", direction="receive") == 53029565353720
    clients = tmp_path.glob("proc/fs/lustre/osc/*-osc-ffff*/stats")
    lines = [line.split() for path in clients for line in path.read_text().splitlines()]
    requests = sum(int(words[1]) for words in lines if words[0] == "req_waittime")
    assert value(points, "lustre.rpc.requests", service="osc") == requests


def test_lustre_in_debugfs(tmp_path):
    points = poll(HpcSource, unpack("lustre-2.14", tmp_path))
    calls = "lustre.client.operations"
    assert value(points, calls, filesystem="ai400x2", operation="open") == 35955554
    assert value(points, calls, filesystem="composed", operation="read") == 1000
    assert value(points, "lustre.client.io", filesystem="composed", direction="read") == 1048576000
    assert value(points, "lustre.client.io", filesystem="composed", direction="write") == 2048000
    assert value(points, "lustre.metadata.operations", operation="close") == 12
    assert value(points, "lnet.io", direction="transmit") == 21201322992
