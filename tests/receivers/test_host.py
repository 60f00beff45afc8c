"""The `host` source, on a tree that the test writes and on the real kernel."""

import asyncio
import os
import random
import socket
import subprocess
import sys
import threading

import pytest

from racktel.model.points import points
from racktel.receivers.host.ethtool import is_per_queue
from racktel.receivers.host.source import HostSource
from racktel.system.kernel_files import KernelFile
from racktel.testing import build, poll, value
from tests.support import RACKTEL, parse_exposition, program, racktel, sample, unavailable

STAT_END = "intr 900 1 2\nctxt 77\nbtime 1700000000\nprocesses 55\n"
PSI = "some avg10=1.50 avg60=0.25 avg300=0.00 total=99\nfull avg10=0.00 avg60=0 avg300=0 total=7\n"
TREE = {
    "proc/stat": "cpu  0 0 0 0 0 0 0 0 0 0\ncpu0 0 0 0 0 0 0 0 0 0 0\n" + STAT_END,
    "proc/meminfo": "MemTotal: 1000 kB\nMemFree: 400 kB\nMemAvailable: 700 kB\nBuffers: 50 kB\n"
    "Cached: 200 kB\nSReclaimable: 100 kB\nHugePages_Total: 3\nHugepagesize: 2048 kB\n",
    "proc/loadavg": "1.50 0.75 0.25 2/300 4242\n",
    "proc/uptime": "1234.56 99.00\n",
    "proc/pressure/cpu": PSI,
    "proc/pressure/io": PSI,
    "proc/diskstats": " 7 0 loop0 0 0 0 0 0 0 0 0 0 0 0\n 8 0 sda 1 2 3 4 5 6 7 8 9 10 11 0 0\n",
    "proc/net/dev": "head\nhead\n"
    + "".join(
        f"{name:>6}:{first} 2 3 4 0 0 0 0 5 6 7 8 0 0 0 0\n"
        for name, first in (("lo", 1), ("eth0", 2**64 - 1), ("eth0:1", 9), ("off0", 1))
    ),
    "sys/class/net/lo/flags": "0x9\n",
    "sys/class/net/eth0/flags": "0x1003\n",
    "sys/class/net/off0/flags": "0x1002\n",
    "proc/net/snmp": "Tcp: MaxConn ActiveOpens\nTcp: -1 12\n",
    "proc/net/tcp": "head\n"
    + "   0: 0100007F:0050 00000000:0000 0A 00000000:00000000 00:00000000 0\n" * 2
    + "   2: 0100007F:0050 0100007F:9C40 01 00000000:00000000 00:00000000 0\n",
    "proc/net/tcp6": f"head\n   0: {'0' * 32}:0016 {'0' * 32}:0000 0A 00000000:00000000 0\n",
    "proc/net/udp": "head\n  12: 00000000:0035 00000000:0000 07 00000000:00000000 0\n",
    "proc/net/unix": "head\n0000: 00000002 00000000 00000000 0002 01   101 /dev/log\n"
    "0000: 00000003 00000000 00000000 0001 03 102\n0000: 00000003 00000000 00000000 0001 03 103\n",
    "proc/1/mountinfo": "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
    "2 1 0:5 / /tmp rw - tmpfs tmpfs rw\n"
    "3 1 0:6 / /auto rw - autofs systemd-1 rw\n"
    "4 1 253:0 / /my\\040data ro shared:1 - xfs /dev/mapper/vg-data rw\n",
    "my data/file": "",
}
NO_ETHTOOL = "cpu mem net disk diskio netstat kernel pressure load".split()


@pytest.fixture
def root(tmp_path):
    for name, content in TREE.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    return tmp_path


@pytest.fixture
async def host(root):
    sources = []

    def make(**settings):
        sources.append(build(HostSource, {"root_path": str(root), "parts": NO_ETHTOOL} | settings))
        return sources[-1]

    yield make
    for source in sources:
        await source.stop()


async def read(source):
    return [point for point in points(await source.poll_now()) if point.value is not None]


def labels(found, name, key):
    return {point.attributes[key] for point in found if point.metric.name == name}


async def test_telegrafs_formulas(host, root):
    source = host()
    found = await read(source)
    expected = {
        "mem_cached": 300 * 1024, "mem_used": 250 * 1024, "mem_used_percent": 25,
        "mem_available_percent": 70, "mem_huge_pages_total": 3, "mem_huge_page_size": 2**21,
        "kernel_boot_time": 1700000000, "kernel_interrupts": 900, "kernel_context_switches": 77,
        "system_load5": 0.75, "system_n_cpus": 1, "system_uptime": 1234,
        "diskio_read_bytes": 3 * 512, "diskio_write_bytes": 7 * 512, "diskio_io_time": 10,
        "net_tcp_maxconn": -1, "net_tcp_activeopens": 12, "netstat_tcp_listen": 2,
        "netstat_tcp_established": 1, "netstat_udp_socket": 2, "netstat_tcp_none": 1,
    }  # fmt: skip
    assert {name: value(found, name) for name in expected} == expected
    assert not [p for p in found if p.metric.name.startswith(("cpu_", "mem_high"))]
    assert labels(found, "net_bytes_recv", "interface") == {"eth0", "eth0:1"}
    assert value(found, "net_bytes_recv", interface="eth0") == 2.0**64
    assert value(found, "net_drop_out", interface="eth0") == 8
    assert value(found, "pressure_avg10", resource="cpu") == 1.5
    assert value(found, "pressure_total", resource="io", type="full") == 7
    assert labels(found, "disk_total", "path") == {"/", "/my data"}
    status = os.statvfs(root)
    size = value(found, "disk_total", label="vg-data", mode="ro", fstype="xfs")
    assert size == status.f_blocks * status.f_frsize
    used, free, percent = (
        value(found, f"disk_{f}", device="sda1") for f in ("used", "free", "used_percent")
    )
    assert percent == 100 * used / (used + free)
    assert not source.stats.errors and len({str(point.resource) for point in found}) == 1


async def test_cpu_shares_with_guests_and_cpus_that_come_or_stand_still(host, root):
    source = host(parts=["cpu"])
    await read(source)
    busy = "50 10 20 100 10 4 4 2 30 6"
    (root / "proc/stat").write_text(f"cpu  {busy}\ncpu0 {busy}\ncpu7 {busy}\n")
    found = await read(source)
    shares = {p.metric.name[10:]: p.value for p in found if p.attributes.get("cpu") == "cpu0"}
    assert shares == {
        "user": 10, "nice": 2, "system": 10, "idle": 50, "iowait": 5, "irq": 2, "softirq": 2,
        "steal": 1, "guest": 15, "guest_nice": 3,
    }  # fmt: skip
    assert labels(found, "cpu_usage_idle", "cpu") == {"cpu-total", "cpu0"}
    later = "50 10 20 200 10 4 4 2 30 6"
    (root / "proc/stat").write_text(f"cpu  {busy}\ncpu0 {busy}\ncpu7 {later}\n")
    assert value(await read(source), "cpu_usage_idle") == 100
    assert not source.stats.errors


async def test_a_damaged_file_costs_only_its_part(host, root):
    source, dice = host(), random.Random(4)
    names = [name for name in TREE if name != "proc/meminfo"]
    for _ in range(150):
        name = dice.choice(names)
        damaged = bytearray(TREE[name].encode())
        at = dice.randrange(len(damaged) + 1)
        damaged[at : at + dice.randrange(20)] = dice.choice(
            [b"", b"\xff", b" -1 ", b"\n", b"9" * 30]
        )
        (root / name).write_bytes(damaged)
        assert value(await read(source), "mem_free") == 400 * 1024
        (root / name).write_text(TREE[name])
    (root / "proc/meminfo").write_text("nonsense")
    found = await read(source)
    assert value(found, "racktel.source.problems", reason="mem") == 1
    assert value(found, "system_load1") == 1.5 and value(found, "netstat_tcp_listen") == 2


def test_a_wrong_root_says_so(tmp_path):
    (tmp_path / "host.yaml").write_text(f"receivers: {{host: {{root_path: {tmp_path}}}}}")
    result = racktel("collect", tmp_path / "host.yaml")
    assert result.returncode == 1 and "mount the host's / at `root_path`" in result.stderr


async def test_hung_mounts_cost_only_themselves(host, root, monkeypatch):
    hung = [f"5 1 8:2 / /hung{n} rw - ext4 /dev/sdb{n} rw\n" for n in range(3)]
    (root / "proc/1/mountinfo").write_text("".join(hung) + TREE["proc/1/mountinfo"])
    released, asked, real = threading.Event(), [], os.statvfs

    def statvfs(path):
        if "/hung" in path:
            asked.append(path)
            released.wait()
        return real(root)

    monkeypatch.setattr(os, "statvfs", statvfs)
    source = host()
    try:
        for _ in range(3):
            found = await read(source)
            assert value(found, "mem_free") and value(found, "netstat_tcp_listen")
        assert labels(found, "disk_free", "path") == {"/", "/my data"}
        assert len(asked) == 3 and "/hung2 does not answer" in source.stats.last_error
    finally:
        released.set()
    while len(labels(await read(source), "disk_free", "path")) < 5:
        await asyncio.sleep(0.01)


async def test_slow_parts_skip_turns_without_ending_their_series(host):
    source = host(collection_interval="10ms", slow_interval="1000d")
    await source.start()

    def values(name):
        batches = source.context.outlet.batches
        return [p.value for batch in batches for p in points(batch) if p.metric.name == name]

    while len(values("mem_free")) < 10 or not values("netstat_tcp_listen"):
        await asyncio.sleep(0.05)
    assert values("netstat_tcp_listen") == [2]


def test_a_kernel_table_of_several_pages_is_read_whole_each_time():
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(100)]
    file = KernelFile("/proc/net/tcp")
    try:
        assert file.read().count(b" 0A ") >= 90 and file.read().count(b" 0A ") >= 90
    finally:
        for opened in (file, *listeners):
            opened.close()


def test_this_machine():
    found = poll(HostSource, {"parts": ["mem", "load"]})
    assert value(found, "mem_total") == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert value(found, "system_n_cpus") == os.sysconf("SC_NPROCESSORS_ONLN")


def test_prometheus_names_and_ethtool_on_a_real_interface(tmp_path):
    ip = program("ip")
    setup = f"{ip} link add eth0 type veth peer name off0 && {ip} link set eth0 up"
    if subprocess.run(["unshare", "--net", "sh", "-c", setup], capture_output=True).returncode:
        unavailable("a network namespace with veth")
    (tmp_path / "host.yaml").write_text("receivers: {host: {interfaces: [eth*], ignore_fs: []}}")
    collect = [*RACKTEL, "collect", tmp_path / "host.yaml", "--format", "prometheus"]
    command = ["unshare", "--net", "sh", "-c", f'{setup} && exec "$@"', "sh", *collect]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    series = parse_exposition(text)
    assert sample(series, "ethtool_duplex", interface="eth0", driver="veth") == 1
    assert (sample(series, "ethtool_speed"), sample(series, "ethtool_link")) == (10000, 0)
    assert sample(series, "ethtool_peer_ifindex") > 1 and "queue_0" not in text
    assert sample(series, "net_bytes_recv_total") == sample(series, "netstat_tcp_listen") == 0
    assert sample(series, "kernel_boot_time_total") > 10**9 and "\ndisk_used_percent{" in text
    assert 0 <= sample(series, "cpu_usage_user", cpu="cpu-total") <= 100


def test_netlink_and_proc_count_the_same_sockets(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/net").symlink_to("/proc/self/net")
    script = """
import socket, sys
from racktel.receivers.host.settings import HostSettings
from racktel.receivers.host.sockets import count_sockets, tcp_states_by_netlink
first = socket.create_server(("127.0.0.1", 0), reuse_port=True, backlog=500)
twin = socket.create_server(first.getsockname(), reuse_port=True, backlog=500)
clients = [socket.create_connection(first.getsockname()) for _ in range(300)]
assert tcp_states_by_netlink() == {1: 600, 10: 1}
by_proc = count_sockets(HostSettings(root_path=sys.argv[1]))
assert by_proc == count_sockets(HostSettings())
"""
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        unavailable("a network namespace")
    setup = f'{program("ip")} link set lo up && exec "$@"'
    subprocess.run(
        ["unshare", "--net", "sh", "-c", setup, "sh", sys.executable, "-c", script, tmp_path],
        check=True,
    )


def test_which_statistics_are_of_one_queue():
    of_queues = "rx0_packets", "ch12_arm", "tx_queue_3_drops", "queue_0_tx_cnt", "rx-2.bytes"
    of_cards = "rx_64_bytes_phy", "rx_65_to_127_bytes_phy", "rx_prio0_bytes", "tx_queue_stopped"
    assert all(map(is_per_queue, of_queues)) and not any(map(is_per_queue, of_cards))
