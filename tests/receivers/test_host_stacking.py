"""Devices whose bytes others count too, on the real kernel and in the layout of its /sys."""

import subprocess
import sys

import pytest

from racktel.receivers.host.source import HostSource
from racktel.testing import poll
from tests.support import ROOT, program, unavailable


def stacked(root, **settings):
    found = poll(HostSource, {"root_path": str(root), "parts": ["net", "diskio"], **settings})
    marks = [point for point in found if point.metric.name.endswith(".stacked")]
    assert all(point.value == 1 for point in marks)
    return {name for point in marks for name in point.attributes.values()}


@pytest.fixture
def root(tmp_path):
    """Each device's home under /sys/devices, and the entries in it."""
    net = {
        "pci0/net/eth0": [],
        "pci0/net/eth1": [],
        "pci0/net/ib0": ["type"],
        "virtual/net/bond0": ["lower_eth0", "lower_eth1"],
        "virtual/net/storage": ["lower_bond0"],
        "virtual/net/wg0": [],
    }
    block = {
        "pci0/sda": [],
        "pci0/sda/sda1": ["partition"],
        "pci0/pmem0": [],
        "pci0/nvme0c0n1": [],
        "virtual/nvme0n1": [],
        "virtual/md0": ["slaves/sda1", "slaves/nvme0n1"],
        "virtual/dm-0": ["slaves/md0"],
        "virtual/loop0": [],
    }
    for kind, devices in ("net", net), ("block", block):
        (tmp_path / "sys/class" / kind).mkdir(parents=True)
        for home, entries in devices.items():
            (folder := tmp_path / "sys/devices" / home).mkdir(parents=True)
            (tmp_path / "sys/class" / kind / folder.name).symlink_to(f"../../devices/{home}")
            for entry in entries:
                (folder / entry).parent.mkdir(exist_ok=True)
                (folder / entry).write_text("32\n")
    interfaces, disks = ([home.rpartition("/")[2] for home in homes] for homes in (net, block))
    (tmp_path / "proc/net").mkdir(parents=True)
    (tmp_path / "proc/net/snmp").write_text("")
    (tmp_path / "proc/net/dev").write_text(
        "\n\n" + "".join(f"{n}:{' 1' * 16}\n" for n in interfaces)
    )
    (tmp_path / "proc/diskstats").write_text("".join(f"8 0 {n}{' 1' * 11}\n" for n in disks))
    return tmp_path


def test_only_the_lowest_devices_are_left_unmarked(root):
    assert stacked(root) == {*"ib0 bond0 storage wg0 sda1 nvme0c0n1 md0 dm-0 loop0".split()}


def test_a_device_is_not_marked_if_none_below_it_is_reported(root):
    assert stacked(root, interfaces=["bond0", "storage"], devices=["md0", "dm-0"]) == {
        "storage",
        "dm-0",
    }


def test_a_real_bridge_rests_on_its_port():
    program("ip")
    script = """
        mount -t sysfs sysfs /sys && ip link add one type veth peer name two &&
        ip link add top type bridge && ip link set one master top || exit 99
        for name in one two top; do ip link set $name up; done
        exec "$0" -c 'from tests.receivers.test_host_stacking import *
print(*stacked("/", parts=["net"]))'
    """
    command = ["unshare", "--net", "--mount", "sh", "-c", script, sys.executable]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    if result.returncode == 99 or result.stderr.startswith("unshare"):
        unavailable("a network namespace with veth and a bridge")
    assert result.stdout == "top\n", result.stderr
