"""The `hpc` source on generated roots, and on this machine's System V memory and tmpfs."""

import ctypes
import os
import random
import resource
import shutil
import tempfile
import threading

import pytest

from benchmarks.hpc_root import Root
from racktel.model.points import points
from racktel.receivers.hpc import files, hwmon
from racktel.receivers.hpc.source import HpcSource
from racktel.testing import build, poll, value

PORT = "sys/class/infiniband/mlx5_0/ports/1"
LLITE = "sys/kernel/debug/lustre/llite"


class Node:
    def __init__(self, path):
        self.root = Root(path, 4, storage_targets=2)
        self.write = self.root.write
        self.source = None

    def start(self, **settings):
        self.source = build(HpcSource, {"root_path": str(self.root.path)} | settings)

    async def poll(self):
        if self.source is None:
            self.start()
        return [p for p in points(await self.source.poll_now()) if p.value is not None]


@pytest.fixture
async def node(tmp_path):
    made = Node(tmp_path)
    yield made
    if made.source:
        await made.source.close()


def names(found):
    return {point.metric.name for point in found}


def test_an_empty_root_is_quiet_and_a_missing_one_is_an_error(tmp_path):
    assert poll(HpcSource, {"root_path": str(tmp_path)}) == []
    assert value(poll(HpcSource, {"root_path": str(tmp_path / "typo")}), "racktel.source.up") == 0


async def test_parts_can_be_chosen(node):
    node.start(parts=["rapl", "lnet"], exclude="lnet")
    found = {name for name in names(await node.poll()) if not name.startswith("racktel")}
    assert found == {"node_rapl_package_joules_total", "node_rapl_dram_joules_total"}


async def test_moving_values_keep_their_layout_even_across_discovery(node):
    node.start(discovery_interval="0")
    first = next((await node.source.poll_now()).frames())[1]
    node.root.advance()
    second = next((await node.source.poll_now()).frames())[1]
    assert second.layout is first.layout and (second.values != first.values).sum() > 100
    assert not node.source.stats.errors


async def test_rapl_wraps_at_its_own_range(node):
    node.start(discovery_interval="0")
    joules = []
    for microjoules in 262143328000, 150, 1000150, 50:
        node.write("sys/class/powercap/intel-rapl:1/energy_uj", microjoules)
        joules.append(value(await node.poll(), "node_rapl_package_joules_total", index="1"))
    assert joules == [262143.328, 262143.329, 262144.329, 524286.65775]


async def test_a_file_that_fails_just_in_a_discovery_is_read_again_at_the_next_poll(node):
    meter, joules = "sys/class/powercap/intel-rapl:1/energy_uj", "node_rapl_package_joules_total"
    await node.poll()
    for _ in range(2):
        node.write(meter, "")
        node.source._turns[0].discover_at = 0
        assert sum(point.metric.name == joules for point in await node.poll()) == 1
        node.write(meter, 262143328000)
        assert value(await node.poll(), joules, index="1") == 262143.328


async def test_lnet_message_counts_wrap_but_a_reset_is_a_reset(node):
    sent = []
    for messages, size in (2**32 - 1, 10**12), (4, 10**12 + 5), (2, 100):
        node.write("sys/kernel/debug/lnet/stats", f"0 1 0 {messages} 0 0 0 {size} 0 0 0")
        sent.append(value(await node.poll(), "lnet.messages", direction="transmit"))
    assert sent == [2**32 - 1, 2**32 + 4, 2]


async def test_the_widest_fabric_counter_is_used_and_a_stuck_one_is_no_traffic_figure(node):
    for file in "port_rcv_data", "port_xmit_data":
        node.write(f"{PORT}/counters/{file}", 2**32 - 1)
    node.write(f"{PORT}/counters_ext/port_rcv_data_64", 2**55 + 1)
    found = await node.poll()
    assert value(found, "infiniband.io", device="mlx5_0") == 2**57 + 4
    assert value(found, "infiniband.saturated_counters", device="mlx5_0") == 2
    node.write(f"{PORT}/counters_ext/port_rcv_data_64", 2**62)
    assert value(await node.poll(), "infiniband.io", device="mlx5_0") == float(2**64)


async def test_a_file_that_stops_reading_is_absent_and_comes_back(node):
    name = "node_infiniband_symbol_error_total"
    counts = []
    for text in 3, "N/A (no PMA)", 4:
        node.write(f"{PORT}/counters/symbol_error", text)
        counts.append([p.value for p in await node.poll() if p.metric.name == name])
    assert counts == [[3, 0], [0], [4, 0]]


async def test_lustre_follows_a_remount_and_leaves_out_a_servers_links(node):
    line = "snapshot_time 1.0 secs.nsecs\nread_bytes 2 samples [bytes] 1 9 {} 99"
    node.write("proc/fs/lustre/osc/scratch-OST0000-osc-MDT0000/stats", line.format(5))
    node.start(lustre_per_target=True)
    targets = {
        p.attributes["target"] for p in await node.poll() if p.metric.name == "lustre.rpc.io"
    }
    assert targets == {"OST0000", "OST0001"}
    shutil.rmtree(node.root.path / LLITE)
    node.write(f"{LLITE}/my-fs-ffff000000000001/stats", line.format(10))
    assert "lustre.client.io" not in names(await node.poll())
    assert value(await node.poll(), "lustre.client.io", filesystem="my-fs", direction="read") == 10


async def test_lustre_without_debugfs_says_once_what_it_needs(node):
    shutil.rmtree(node.root.path / "sys/kernel")
    node.write("sys/fs/lustre/llite/scratch-ffff88105db50000/uuid", "x")
    node.start(discovery_interval="0")
    await node.poll()
    assert value(await node.poll(), "racktel.source.problems", reason="lustre_denied") == 1
    assert "debugfs" in node.source.stats.last_error


async def test_energy_that_only_root_may_read_says_so(node, monkeypatch):
    real = os.open

    def guarded(path, *rest):
        if path.endswith("energy_uj"):
            raise PermissionError(13, "Permission denied")
        return real(path, *rest)

    monkeypatch.setattr(files.os, "open", guarded)
    assert "node_cpu_scaling_frequency_hertz" in names(await node.poll())
    assert "energy_uj needs root" in node.source.stats.last_error


async def test_nfs_sums_several_connections_and_can_leave_out_unused_operations(node):
    node.write(
        "proc/self/mountstats",
        "device fs:/home mounted on /home with fstype nfs4 statvers=1.1\n"
        "\txprt:\ttcp 1 0 1 0 9 100 99 0 5 0 8 1 1\n\txprt:\ttcp 2 0 1 0 3 50 50 0 5 0 6 1 1\n"
        "\tper-op statistics\n\tNULL: 0 0 0 0 0 0 0 0 0\n\tREAD: 7 7 0 1 1 1 2500 3000 0",
    )
    node.start(nfs_unused_operations=False)
    found = await node.poll()
    assert value(found, "node_mountstats_nfs_transport_sends_total", mountaddr="10.0.0.1") == 150
    assert value(found, "node_mountstats_nfs_transport_maximum_rpc_slots") == 8
    assert value(found, "node_mountstats_nfs_operations_response_time_seconds_total") == 2.5


async def test_a_part_that_hangs_holds_up_no_other(node, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(hwmon.Hwmon, "read", lambda self: release.wait() and [])
    node.start(timeout="2s")
    node.source._turns.reverse()  # so that all the others wait behind it
    try:
        for count in 1, 2:
            found = await node.poll()
            assert value(found, "racktel.source.problems", reason="hwmon_stuck") == count
            assert {"lnet.io", "infiniband.io"} <= names(found)
    finally:
        release.set()


async def test_damaged_files_never_cost_another_part(node):
    noise = random.Random(6)
    paths = sorted(p for p in node.root.path.rglob("*") if p.is_file() and "rapl" not in str(p))
    node.start(discovery_interval="0")
    for _ in range(25):
        for path in noise.sample(paths, 25):
            data = path.read_bytes()
            at = noise.randrange(len(data) + 1)
            junk = noise.choice([b"", b"\n", b" -", b"9" * 400, noise.randbytes(9)])
            path.write_bytes(data[:at] + junk + data[at + noise.randrange(30) :])
        found = await node.poll()
        assert value(found, "racktel.source.up") == 1, node.source.stats.last_error
        assert "node_rapl_dram_joules_total" in names(found)


async def test_few_descriptors_give_the_same_values_and_none_is_left_open(node, monkeypatch):
    def values(found):
        return [(p.metric, p.attributes, p.value) for p in found if "racktel" not in p.metric.name]

    def held():
        links = (os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd"))
        return [link for link in links if link.startswith(str(node.root.path))]

    plenty = values(await node.poll())
    await node.source.close()
    assert not held()
    monkeypatch.setattr(resource, "getrlimit", lambda _: (32, 32))
    node.start()
    assert values(await node.poll()) == plenty and len(held()) <= 24


def test_system_v_memory_of_this_machine(private_ipc):
    assert ctypes.CDLL(None).shmget(0, 2**20, 0o600) >= 0
    found = poll(HpcSource, {"parts": "sysv"})
    assert value(found, "sysv.objects", kind="shm") == 1
    assert value(found, "sysv.shm.size") == value(found, "sysv.shm.unattached") == 2**20


def test_tmpfs_of_this_machine():
    with tempfile.TemporaryFile(dir="/dev/shm", buffering=0) as file:
        file.write(bytes(2**22))
        found = poll(HpcSource, {"parts": "tmpfs"})
    assert value(found, "tmpfs.usage", mountpoint="/dev/shm") >= 2**22
    assert value(found, "tmpfs.limit", mountpoint="/dev/shm") == shutil.disk_usage("/dev/shm").total


@pytest.mark.parametrize(
    "folder, files",
    [
        ("ports/1/", {"rx_bytes": 7000, "tx_bytes": 9000}),
        ("ports/1/", {"ip4InOctets": 6000, "ip6InOctets": 1000, "ip4OutOctets": 9000}),
        ("", {"hw_rx_bytes_cnt": 7000, "hw_tx_bytes_cnt": 9000}),
    ],
)
async def test_a_port_with_only_its_drivers_counters_has_traffic(node, folder, files):
    node.write("sys/class/infiniband/own0/ports/1/counters/port_rcv_data", "N/A (no PMA)")
    for name, count in files.items():
        node.write(f"sys/class/infiniband/own0/{folder}hw_counters/{name}", count)
    node.write(f"{PORT}/counters/port_rcv_data", 5)
    node.write(f"{PORT}/hw_counters/rx_bytes", 1)
    found = await node.poll()
    ways = "receive", "transmit"
    assert [value(found, "infiniband.io", device="own0", direction=w) for w in ways] == [7000, 9000]
    assert value(found, "infiniband.io", device="mlx5_0", direction="receive") == 20
