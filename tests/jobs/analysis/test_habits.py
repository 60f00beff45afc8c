"""Ways of working that look like faults to a rule that watches one signal."""

import pytest

from racktel.jobs.model import Severity
from tests.job_data import codes, job_batches, record, reports, stored, working

MIB = 2**20
WRITES = "lustre.client.io", ("direction", "write")
UNLINKS = "lustre.client.operations", ("operation", "unlink")
GPU = "job.gpu.utilization", ("gpu", "0")


def until_two_thirds(cores, then):
    return lambda host, share: cores if share < 2 / 3 else then


@pytest.mark.parametrize(
    "cpu_seconds, found",
    [
        (lambda t: 0.99 * t, ["one_core"]),
        (lambda t: 1.1 * t, []),
        (lambda t: 1.4 * min(t, 600) + 0.5 * max(t - 600, 0), []),
    ],
    ids=["serial", "both at 55%", "both in two phases"],
)
def test_two_cores_that_work_half_the_time_are_not_one(store, cpu_seconds, found):
    def values(elapsed):
        return {"job.cpu.time": cpu_seconds(elapsed), "job.cpu.count": 2}

    assert codes(stored(store, reports("7", "n1", range(0, 1201, 60), values, end=1200))) == found


@pytest.mark.parametrize("cores, found", [(0.99, ["one_core"]), (1.1, [])])
def test_nor_are_they_by_accounting(store, cores, found):
    store.add_records([record(cpus=2, cpu_seconds=1200 * cores)])
    assert codes(store.job("7")) == found


@pytest.mark.parametrize("cpus, found", [(2, []), (16, ["one_core"])])
def test_a_job_that_asked_for_one_cpu_does_not_answer_for_the_cores_other_thread(
    store, cpus, found
):
    store.add_records([record(cpus=cpus, requested_cpus=1, cpu_seconds=1200)])
    assert codes(store.job("7")) == found
    sampled = stored(store, reports("7", "n1", range(0, 1201, 60), working(1, cpus), end=1200))
    assert codes(sampled) == found


@pytest.mark.parametrize(
    "series, rate",
    [
        (WRITES, 100 * MIB),
        (UNLINKS, 500),
        ("net_bytes_sent", 100 * MIB),
        ("infiniband.io", 100 * MIB),
    ],
    ids=["to Lustre", "removing files", "to NFS", "to GPFS"],
)
@pytest.mark.parametrize("is_writing", [True, False])
def test_a_job_whose_first_node_writes_the_results_has_not_stalled(store, series, rate, is_writing):
    def more(host, elapsed):
        return {series: rate * max(elapsed - 780, 0) * (host == "n0" and is_writing)}

    hosts = [f"n{number}" for number in range(12)]
    job = stored(store, job_batches(hosts=hosts, cores=until_two_thirds(16, 0.01), more=more))
    assert codes(job) == ([] if is_writing else ["stall"])


def test_the_other_nodes_messages_do_not_hide_one_that_stopped(store):
    def more(host, elapsed):
        return {"infiniband.io": 100 * MIB * (min(elapsed, 780) if host == "n2" else elapsed)}

    def cores(host, share):
        return 16 * (host == "n1" or share < 2 / 3)

    stall = stored(store, job_batches(cores=cores, more=more)).findings[0]
    assert (stall.code, stall.hosts, stall.title) == ("stall", ("n2",), "1 of 2 nodes stalled")


def test_a_copy_over_the_network_is_work(store):
    def more(host, elapsed):
        return {"net_bytes_recv": 100 * MIB * elapsed}

    job = stored(store, job_batches(hosts=["n1"], cores=lambda *_: 0.1, more=more))
    assert codes(job) == ["low_cpu"]


@pytest.mark.parametrize("cores, found", [(15, []), (2, ["stall"]), (0, ["stall"])])
def test_gpus_may_rest_while_the_cpus_take_over(store, cores, found):
    def more(host, elapsed):
        return {GPU: 0.9 * (elapsed < 800)}

    assert codes(stored(store, job_batches(cores=until_two_thirds(2, cores), more=more))) == found


def test_a_serial_ending_is_not_called_a_hang_outright(store):
    (finding,) = stored(store, job_batches(cores=until_two_thirds(16, 1))).findings
    assert (finding.code, finding.severity) == ("stall", Severity.WARNING)
    assert "may have" in finding.title and "serial" in finding.evidence


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("worked, code", [(0, "idle_nodes"), (600, "stall")])
def test_a_finding_admits_that_a_shared_node_hides_the_jobs_io(store, worked, code, is_shared):
    values = working(0, 8, lambda _: is_shared, lambda t: {"job.cpu.time": 8 * min(t, worked)})
    (finding,) = stored(store, reports("7", "n1", range(0, 1201, 60), values, end=1200)).findings
    assert finding.code == code and ("node is shared" in finding.evidence) == is_shared
    assert finding.severity == (Severity.WARNING if is_shared else Severity.CRITICAL)


@pytest.mark.parametrize("has_silent_node", [False, True])
def test_an_io_rank_is_known_beside_one_other_node(store, has_silent_node):
    def node(host, cores, mib, end=1200):
        values = working(cores, 32, more=lambda elapsed: {WRITES: mib * MIB * elapsed})
        return reports("7", host, range(0, (end or 30) + 1, 30), values, end=end)

    silent = node("n3", 1, 0, None) if has_silent_node else []
    job = stored(store, node("n1", 13, 150) + node("n2", 26, 60) + silent)
    assert codes(job) == ["silent"] * has_silent_node


def test_an_io_rank_is_known_in_a_job_that_was_mostly_suspended(store):
    def node(cores, mib):
        def values(elapsed):
            ran = elapsed - min(max(elapsed - 360, 0), 3600)
            more = {"job.suspended": float(360 <= elapsed < 3960), WRITES: mib * MIB * ran}
            return working(cores, 32)(ran) | more

        return values

    nodes = {"n1": node(10, 135), **dict.fromkeys(["n2", "n3", "n4"], node(29, 80))}
    sent = (reports("7", n, range(0, 4201, 60), values, end=4200) for n, values in nodes.items())
    assert codes(stored(store, sum(sent, []))) == []
