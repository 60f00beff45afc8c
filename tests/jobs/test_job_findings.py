"""Each finding on a job that has just that fault, and none on jobs that have none."""

import math
import random

import pytest

from racktel.jobs.records import Record
from racktel.jobs.store import JobStore
from tests.job_data import GIB, START, batch, job_batches, stored

SENSOR = "redfish_thermal_temperatures"
chance = random.Random(1)


@pytest.fixture
def store(tmp_path):
    with JobStore(str(tmp_path / "jobs.db")) as opened:
        yield opened


def gpus(*busy):
    return {("job.gpu.utilization", ("gpu", str(n))): share for n, share in enumerate(busy)}


def temperature(celsius):
    cpu = ("name", "CPU1")
    return {
        (f"{SENSOR}_reading_celsius", cpu): celsius,
        (f"{SENSOR}_upper_threshold_critical", cpu): 90,
    }


def daos(size, count):
    return {
        ("client_io_latency_update_samples", ("size", size)): count,
        ("client_io_latency_update_sum", ("size", size)): count * 1000,
        "client_pool_xferred_update": count * 2**20,
    }


def lustre(operation, count, moved=0):
    return {
        ("lustre.client.operations", ("operation", operation)): count,
        ("lustre.client.io", ("direction", "write")): moved,
    }


HEALTHY = {
    "steady": {},
    "noisy": {
        "cores": lambda *_: chance.uniform(12, 16),
        "memory": lambda *_: chance.uniform(6, 9) * GIB,
    },
    "one thread a core of two": {"cores": lambda *_: 8},
    "slow start": {"cores": lambda host, share: 0 if share < 0.2 else 16},
    "loads its data": {"memory": lambda host, share: min(share * 3, 1) * 20 * GIB},
    "levels off": {"memory": lambda host, share: (1 - math.exp(-5 * share)) * 20 * GIB},
    "one step up": {"memory": lambda host, share: (4 if share < 0.5 else 20) * GIB},
    "on GPUs": {"cores": lambda *_: 1, "more": lambda *_: gpus(0.9, 0.8)},
    "warm": {"more": lambda *_: temperature(80) | {"node_cpu_core_throttles_total": 12}},
    "large I/O": {"more": lambda host, elapsed: daos("1MB", 100 * elapsed)},
    "final checkpoint": {
        "cores": lambda host, share: 16 if share < 0.75 else 0.2,
        "more": lambda host, elapsed: daos("1MB", 100 * max(elapsed - 900, 0)),
    },
    "too short to tell": {"steps": 2, "interval": 1, "cores": lambda *_: 0},
}
SICK = [
    ("idle_nodes", "n2 kept at most 0.01", {"cores": lambda host, _: 16 if host == "n1" else 0.01}),
    ("idle_nodes", "n[1-2]", {"cores": lambda *_: 0}),
    ("idle_gpus", "2 GPUs on n[1-2]", {"more": lambda *_: gpus(0.9, 0)}),
    ("one_core", "1.00 of 16 cores", {"cores": lambda *_: 1}),
    ("low_cpu", "3.00 of 16 cores", {"cores": lambda *_: 3}),
    ("imbalance", "n2 only 7", {"cores": lambda host, _: 16 if host == "n1" else 7}),
    ("stall", "10 min 00 s after the start", {"cores": lambda _, share: 16 * (share < 0.5)}),
    ("stall", "then recovered", {"cores": lambda _, share: 16 * (not 0.3 < share < 0.7)}),
    ("stall", "On n2, 15 min", {"cores": lambda host, share: 16 * (host == "n1" or share < 0.75)}),
    ("stall", "GPU use fell from 90", {"more": lambda _, elapsed: gpus(0.9 * (elapsed < 600))}),
    ("memory_limit", "31 GiB of 32 GiB", {"memory": lambda *_: 31 * GIB}),
    (
        "memory_growth",
        "reaches 32 GiB in 20 min",
        {"memory": lambda _, share: 16 * share * GIB, "ended": False},
    ),
    ("metadata_storm", "6,000 calls", {"more": lambda _, elapsed: lustre("open", 3000 * elapsed)}),
    ("metadata_storm", "4,000 calls", {"more": lambda _, t: {"client_dfs_ops_stat": 2000 * t}}),
    ("tiny_io", "100% of 240,000", {"more": lambda _, elapsed: daos("512B", 100 * elapsed)}),
    ("tiny_io", "80 B each", {"more": lambda _, t: lustre("write", 500 * t, 40_000 * t)}),
    (
        "hot_node",
        "n2 it was 5 °C",
        {"more": lambda h, t: temperature(95 if (h, t) == ("n2", 90) else 60)},
    ),
    ("throttled", "CPUs", {"more": lambda _, t: {"node_cpu_package_throttles_total": t // 600}}),
]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_has_no_findings(store, name):
    assert stored(store, job_batches(**HEALTHY[name])).findings == ()


@pytest.mark.parametrize("code, evidence, shape", SICK, ids=[row[0] for row in SICK])
def test_a_fault_gives_its_finding_and_no_other(store, code, evidence, shape):
    job = stored(store, job_batches(**shape))
    assert [finding.code for finding in job.findings] == [code]
    assert evidence in job.findings[0].evidence
    assert job.findings[0].signal in store.timelines(job)


def test_accounting_alone_gives_findings(store):
    def record(id, state, used):
        return Record(id, state=state, start=START, end=START + 1000, cpus=8, cpu_seconds=used)

    cases = ("OUT_OF_MEMORY", 0), ("COMPLETED", 990), ("COMPLETED", 7900), ("CANCELLED", 0)
    store.add_records([record(str(n), *case) for n, case in enumerate(cases)])
    found = [[finding.code for finding in job.findings] for job in store.each(order="start")]
    assert found == [["out_of_memory"], ["one_core"], [], []]


def test_daos_counts_a_jobs_processes_whole_and_an_older_daemon_from_the_jobs_start(store):
    batches = job_batches(hosts=["n1"])
    for pid, began, before in ((1, START + 40, 0), (2, START + 40, 0), (3, START - 9000, 5000)):
        about = {"host.name": "n1", "job.id": "7", "process.pid": pid}
        for elapsed, count in ((60, 10), (600, 100), (1260, 200)):  # the last is retained
            batches.append(batch(about, START + elapsed, daos("1MB", before + count), began))
    job = stored(store, batches)
    assert job.metrics["daos_write_bytes"] == 590 * 2**20
    (row,) = job.daos_io
    assert (row.operation, row.size, row.count) == ("write", "1MB", 590)
    assert row.latency == pytest.approx(1.024e-3)


def test_a_reset_counter_or_a_new_device_makes_no_spike(store):
    def more(host, elapsed):
        ports = {("infiniband.io", ("port", "1")): elapsed % 600 * 2**20 + 2**20 * 30}
        return ports | ({("infiniband.io", ("port", "2")): 0} if elapsed >= 900 else {})

    def late_disk(host, elapsed):
        disks = {("diskio_read_bytes", ("name", name)): elapsed * 2**20 for name in ("sda", "sda1")}
        return disks | (
            {("diskio_read_bytes", ("name", "sdb")): 1e15} if 300 < elapsed < 900 else {}
        )

    assert stored(store, job_batches(more=more)).metrics["max_fabricbw"] == pytest.approx(1)
    job = stored(store, job_batches("8", more=late_disk), "8")
    assert job.metrics["avg_blockbw"] == pytest.approx(1)


def test_likwid_metrics_count_once_however_many_scopes_they_come_in(store):
    def more(host, elapsed):
        threads = [(("type", "hwthread"), ("type-id", str(n))) for n in range(4)]
        values = {("flops_dp", *labels): 500 for labels in threads}
        values |= {("flops_dp", ("type", "node")): 2000}
        return values | {("clock", *labels): 2400 for labels in threads}

    metrics = stored(store, job_batches(more=more)).metrics
    assert (metrics["avg_flops_64b"], metrics["avg_freq"]) == pytest.approx((2, 2.4))
