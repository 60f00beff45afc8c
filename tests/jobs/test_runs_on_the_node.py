"""How the node ends runs and divides itself between them, on simulated files and a set clock."""

import asyncio
import errno
import os
import shutil
import sys
import time
from types import SimpleNamespace

import pytest

from racktel.demo.cluster.clock import wall_clock
from racktel.jobs.node.cgroups import Cgroups
from racktel.jobs.store import JobStore
from racktel.model.resource import Resource
from racktel.receivers.jobs.source import JobsSource
from racktel.testing import build, points, poll, value
from tests.jobs.test_jobs_on_the_node import SCOPE, Counting, FakeNode, until

GIB = 2**30
START = 1_790_000_000


class ClockedNode(FakeNode):
    def __init__(self, root, clock):
        self.clock, clock.now = clock, START
        super().__init__(root)
        self.settings["collection_interval"] = "10s"

    def v2(self, name, cpu, files=(), scope=SCOPE):
        super().v2(name, cpu, files, scope)
        os.utime(self.root / "sys/fs/cgroup" / scope / name, (time.time(), time.time()))

    async def at(self, seconds):
        self.clock.now = START + seconds
        return await self.jobs()

    def memory(self, need, cache, peak, faults, limit=64, hits=0):
        """In GiB; `faults` is how much memory they brought."""
        stat = f"inactive_file {int(cache * GIB)}\n"
        if faults is not None:
            stat += f"pgfault {faults * GIB // os.sysconf('SC_PAGE_SIZE')}\nthp_fault_alloc 0\n"
        files = {"memory.current": int((need + cache) * GIB), "memory.peak": peak * GIB}
        files |= {"memory.stat": stat, "memory.max": limit * GIB, "memory.events": f"max {hits}\n"}
        self.v2("job_1", 1, files)


@pytest.fixture
async def node(tmp_path):
    with wall_clock() as clock:
        node = ClockedNode(tmp_path, clock)
        await node.restart()
        yield node
        await node.source.stop()


@pytest.mark.parametrize("paced", [False, True])
async def test_jobs_that_end_together_keep_their_own_cpu_time(node, paced):
    """Unpaced, their CPUs tell them apart; paced, their recent use of as many CPUs each."""
    for job, cpus in ("1", 4 if paced else 1), ("2", 4):
        node.hook("begin", job, CPUS_PER_NODE=str(cpus))
        node.v2(f"job_{job}", 0)
    node.v2("", 1000)
    await node.at(0)
    if paced:
        node.v2("job_1", 20), node.v2("job_2", 80), node.v2("", 1100)
        await node.at(20)
    node.remove("job_1"), node.remove("job_2"), node.v2("", 1190)
    node.clock.now = START + 38
    node.hook("end", "1"), node.hook("end", "2")
    jobs = await node.at(38)
    assert [jobs[job]["cpu.time"] for job in "12"] == pytest.approx([38, 152])
    assert ("cpu.estimated_time" in jobs["1"]) == paced  # with every CPU busy there is no doubt


async def test_the_time_with_company_is_counted_though_no_look_fell_in_it(node):
    node.hook("begin", "1", CPUS_PER_NODE="7")
    assert "shared.time" not in (await node.at(1))["1"]
    for kind, at in ("begin", 10), ("end", 65):
        node.clock.now = START + at
        node.hook(kind, "2", CPUS_PER_NODE="1")
    assert (await node.at(70))["1"]["shared.time"] == pytest.approx(55)


@pytest.mark.parametrize("strangers_cpu, shared", [(0, None), (1, None), (40, 100)])
async def test_with_no_prolog_the_cpu_time_of_an_absence_tells_of_company(
    node, strangers_cpu, shared
):
    node.v2("job_1", 0), node.v2("", 1000)
    await node.at(0)
    node.v2("job_1", 90), node.v2("", 1090 + strangers_cpu)
    job = (await node.at(100))["1"]
    assert (job["cpu.time"], job.get("shared.time")) == (90, shared and pytest.approx(shared, 0.01))


@pytest.mark.parametrize("is_wiped, unwatched", [(False, 12), (True, 32)])
async def test_a_restart_is_counted_however_short(node, is_wiped, unwatched):
    node.v2("job_1", 0)
    node.source.is_running = True
    await node.at(0)
    assert "unwatched.time" not in (await node.at(20))["1"]
    await node.source.stop()
    if is_wiped:
        (node.root / "state.json").unlink()
    node.source = build(JobsSource, node.settings, "jobs")
    node.source.is_running = True
    for at in 32, 40:
        assert (await node.at(at))["1"]["unwatched.time"] == pytest.approx(unwatched, abs=0.1)


@pytest.mark.parametrize(
    "passer, is_missed",
    [("uid_1/job_2", True), ("uid_2/job_2", True), ("uid_1/job_1/step_0", False)],
)
async def test_a_cgroup_that_comes_and_goes_while_the_collector_hangs_is_noticed(
    tmp_path, passer, is_missed
):
    node = FakeNode(tmp_path)
    node.cgroup("cpuacct/slurm/uid_1/job_1", {"cpuacct.usage": 0})
    await node.source.start()
    await until(lambda: node.source.local_jobs)
    before = (await node.jobs())["1"].get("unwatched.time")
    node.cgroup(f"cpuacct/slurm/{passer}", {"cpuacct.usage": 0})
    shutil.rmtree(tmp_path / "sys/fs/cgroup/cpuacct/slurm" / passer)
    after = (await node.jobs())["1"].get("unwatched.time")
    await node.source.stop()
    assert (after != before) == is_missed


@pytest.mark.parametrize("lag, is_late", [(0.3, False), (3, True)])
async def test_a_successor_that_is_noticed_late_spoils_a_jobs_last_sample(node, lag, is_late):
    node.hook("begin", "1")
    await node.at(1), await node.at(10)
    node.clock.now = START + 12
    node.hook("end", "1"), node.hook("begin", "2")
    jobs = await node.at(12 + lag)
    assert ("unwatched.time" in jobs["1"], "unwatched.time" in jobs["2"]) == (is_late, False)


async def test_a_look_at_a_cgroup_that_has_lost_its_files_loses_no_cpu_time(node):
    node.v2("job_1", 76), node.v2("", 1076)
    await node.at(0)
    (node.root / "sys/fs/cgroup" / SCOPE / "job_1/cpu.stat").unlink()
    node.v2("", 1114)
    await node.at(10)
    node.remove("job_1")
    assert (await node.at(10.3))["1"]["cpu.time"] == pytest.approx(114)


async def test_with_no_inotify_no_time_between_two_looks_is_watched(node, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(f"{JobsSource.__module__}.Watcher", refuse)
    node.v2("job_1", 0)
    await node.source.start()
    await node.at(0), await node.at(10)
    assert (await node.at(20))["1"]["unwatched.time"] == pytest.approx(20, abs=0.1)


async def test_with_no_prolog_what_a_job_gets_for_an_absence_is_in_doubt(node):
    node.v2("job_1", 10), node.v2("", 1000)
    await node.at(0)
    node.remove("job_1"), node.v2("", 1066)  # 33 s of that were a later job's
    job = (await node.at(75))["1"]
    assert abs(job["cpu.time"] - 43) <= job["cpu.estimated_time"]


@pytest.mark.parametrize("has_prologs", [False, True], ids=["no prologs", "a slow epilog"])
@pytest.mark.parametrize("has_successor", [False, True])
async def test_a_successors_cpu_time_in_a_short_hang_is_not_passed_off_as_known(
    node, monkeypatch, has_prologs, has_successor
):
    def hook(kind, job):
        if has_prologs:
            node.hook(kind, job, CPUS_PER_NODE="4")

    hook("begin", "1"), node.v2("job_1", 10), node.v2("", 1000)
    for timer in "_keep_time", "_poll_when_woken":  # it hangs
        monkeypatch.setattr(node.source, timer, asyncio.Event().wait)
    await node.source.start()
    await node.at(0)
    node.clock.now = START + 8
    node.remove("job_1"), node.v2("", 1008), hook("end", "1")
    if has_successor:
        hook("begin", "2"), node.v2("job_2", 12), node.remove("job_2"), node.v2("", 1020)
    job = (await node.at(15))["1"]
    assert abs(job["cpu.time"] - 18) <= job.get("cpu.estimated_time", 0)
    assert ("cpu.estimated_time" in job) == has_successor


@pytest.mark.parametrize("successor_since, doubt", [(5, 11), (10.8, None)])
async def test_the_nodes_cpu_time_is_in_doubt_if_a_successor_was_at_work_in_it(
    node, successor_since, doubt
):
    node.v2("job_1", 10)
    await node.at(0)
    node.clock.now = START + successor_since
    node.remove("job_1"), node.v2("job_2", 11 - successor_since), node.busy(111)
    assert (await node.at(11))["1"].get("cpu.estimated_time") == doubt


async def test_a_hang_between_a_jobs_cgroup_and_its_parent_loses_no_cpu_time(node, monkeypatch):
    def hang(cgroups):
        monkeypatch.undo()
        node.clock.now = START + 19
        node.remove("job_1"), node.v2("", 1018)
        return cgroups.all_jobs_cpu()

    node.v2("job_1", 10), node.v2("", 1000)
    await node.at(0)
    node.v2("job_1", 20), node.v2("", 1010)
    monkeypatch.setattr(Cgroups, "all_jobs_cpu", hang)
    assert (await node.at(10))["1"]["cpu.time"] == 28


async def test_a_successor_whose_prolog_is_lost_in_an_absence_is_not_ruled_out(node):
    node.source.is_running = True
    node.hook("begin", "1", CPUS_PER_NODE="4"), node.v2("job_1", 10), node.v2("", 1000)
    await node.at(0)
    node.clock.now = START + 4
    node.remove("job_1"), node.hook("end", "1"), node.v2("", 1012), node.hook("end", "2")
    await node.restart()
    job = (await node.at(9))["1"]
    assert abs(job["cpu.time"] - 14) <= job["cpu.estimated_time"]


async def test_a_job_that_is_first_seen_in_its_epilog_has_only_an_estimate(node):
    node.v2("", 1000)
    await node.at(0)
    node.clock.now = START + 1
    node.hook("begin", "1", CPUS_PER_NODE="4"), node.busy(112), node.v2("", 1010)
    job = (await node.at(8))["1"]
    assert (job["cpu.time"], job["cpu.estimated_time"]) == (12, 12)


@pytest.mark.parametrize("back, earliest", [(7, 7), (22, 0)])
async def test_an_end_in_a_missed_poll_is_given_as_a_range(node, back, earliest):
    node.v2("job_1", 10)
    await node.at(0)
    node.remove("job_1")
    job = (await node.at(back))["1"]
    ends = job["end_time"], job.get("latest_end_time", job["end_time"])
    assert ends == (START + earliest, START + back)


async def test_a_last_peak_counts_though_the_kernels_statistics_are_behind(node):
    """As Linux shows it when a task exits within 2 s of their last update."""
    node.memory(1, 0, 1, 1)
    await node.at(0)
    node.memory(0, 0, 8, 2)
    with (node.root / "sys/fs/cgroup" / SCOPE / "job_1/memory.stat").open("a") as stat:
        stat.write(f"anon {2 * GIB}\n")
    assert (await node.at(10))["1"]["memory.peak"] == 8 * GIB


@pytest.mark.parametrize("lag, is_late", [(0.1, False), (0.7, True)])
async def test_an_end_that_is_noticed_late_leaves_the_last_interval_unwatched(node, lag, is_late):
    node.hook("begin", "1"), node.v2("job_1", 0)
    await node.at(0)
    node.clock.now = START + 6
    node.remove("job_1"), node.hook("end", "1")
    assert ("unwatched.time" in (await node.at(6 + lag))["1"]) == is_late


@pytest.mark.parametrize("faults, peak, is_lower_bound", [(1, 1, True), (8, 8, False)])
async def test_a_last_rise_that_no_faults_explain_makes_the_peak_a_lower_bound(
    node, faults, peak, is_lower_bound
):
    def script(second):
        readings = {0: (1, 0, 1, 1), 10: (0, 0, 8, faults)}
        node.memory(*readings[second]) if second in readings else node.remove("job_1")

    job = await stored_after(node, script, 20)
    assert (job.metrics["mem_hwm"], job.coverage["mem_hwm"].has_hole) == (peak, is_lower_bound)


async def test_what_the_node_did_between_the_prolog_and_the_cgroup_is_not_the_jobs(node):
    node.hook("begin", "1", CPUS_PER_NODE="1")
    node.busy(108)
    assert "cpu.time" not in (await node.at(1))["1"]
    node.v2("job_1", 1)
    assert (await node.at(2))["1"]["cpu.time"] == 1


async def test_a_half_removed_v1_cgroup_gives_nothing_to_a_neighbour(node):
    for job, cpus in ("1", "1"), ("2", "7"):
        node.hook("begin", job, CPUS_PER_NODE=cpus)
        node.cgroup(f"cpuacct/slurm/uid_0/job_{job}", {"cpuacct.usage": 0})
        node.cgroup(f"memory/slurm/uid_0/job_{job}", {"memory.usage_in_bytes": 1})
    node.cgroup("cpuacct/slurm", {"cpuacct.usage": 0})
    await node.at(0)
    for path in "cpuacct/slurm/uid_0", "memory/slurm/uid_0/job_1":
        shutil.rmtree(node.root / "sys/fs/cgroup" / path)
    node.cgroup("cpuacct/slurm", {"cpuacct.usage": 160 * 10**9})
    jobs = await node.at(20)
    assert [jobs[job]["cpu.time"] for job in "12"] == pytest.approx([20, 140])
    await node.at(30)
    assert await node.at(40) == {}


async def test_a_cgroup_is_read_once_more_when_its_last_step_ends(tmp_path):
    node = FakeNode(tmp_path)
    node.v2("job_1", 1, {"step_batch/cgroup.procs": ""})
    await node.source.start()
    await until(lambda: node.source.local_jobs)
    reader = node.source._node
    node.v2("job_1", 9, {"memory.current": 5, "memory.peak": 70})
    node.remove("job_1/step_batch")
    await until(lambda: reader._parting or node.source._ledger.jobs[0].cpu == 9)
    node.remove("job_1")

    def sent():
        found = (point for batch in node.source.context.outlet.batches for point in points(batch))
        return {point.metric.name: point.value for point in found if point.value is not None}

    await until(lambda: "job.end_time" in sent())
    await node.source.stop()
    assert (sent()["job.cpu.time"], sent()["job.memory.peak"]) == (9, 70)


async def test_the_allocation_is_the_schedulers_and_never_the_inherited_cpuset(node):
    everything = {"cpuset.cpus": "", "cpuset.cpus.effective": "0-7", "step_0/cgroup.procs": "42"}
    node.v2("job_1", 1, everything)
    assert "cpu.count" not in (await node.at(1))["1"]
    node.write("proc/42/environ", "SLURM_JOB_ID=1\0SLURM_CPUS_ON_NODE=2\0")
    assert (await node.at(2))["1"]["cpu.count"] == 2
    node.hook("begin", "2", CPUS_PER_NODE="6")
    node.v2("job_2", 1, {"cpuset.cpus": "0-1"})
    jobs = await node.at(3)
    assert [(jobs[job]["cpu.count"], jobs[job]["node.share"]) for job in "12"] == [
        (2, 0.25),
        (6, 0.75),
    ]


async def stored_after(node, script, last, is_away=lambda _: False):
    """Job 1, once the node has looked every 10 s. `script` changes its files at each of those."""
    with JobStore(str(node.root / "jobs.db")) as store:
        for second in range(0, last + 1, 10):
            node.clock.now = START + second
            script(second)
            if not is_away(second):
                batch = await node.source.poll_now()
                named = (
                    (Resource.of({**whose.attributes, "host.name": "n1"}), chunk)
                    for whose, chunk in batch.parts
                )
                store.add_batch(batch.with_parts(named))
        store.settle()
        return store.job("1")


@pytest.mark.parametrize("is_away", [False, True])
async def test_the_time_between_two_steps_is_covered_only_while_the_collector_watches(
    node, is_away
):
    def script(second):
        if second in (0, 400):
            node.hook("end" if second else "begin", "1", CPUS_PER_NODE="8")
        if second <= 30 or 360 <= second < 400:
            node.v2("job_1", 8 * (second % 360), {"step_0/cgroup.procs": ""})
        elif second in (40, 400):
            node.remove("job_1")

    job = await stored_after(node, script, 400, lambda second: is_away and 80 < second < 350)
    assert (job.coverage["cpu_seconds"].sampled < 0.3) == is_away
    assert ("stall" in [finding.code for finding in job.findings]) != is_away


async def test_a_vanished_cgroup_ends_a_run_whose_epilog_is_lost(node):
    node.hook("begin", "1", CPUS_PER_NODE="2")
    node.v2("job_1", 1, {"step_batch/cgroup.procs": ""})
    await node.at(3590)
    node.remove("job_1")
    assert "end_time" not in (await node.at(3600))["1"]
    node.clock.now += 1
    node.hook("begin", "2", CPUS_PER_NODE="2")
    assert (await node.at(3601))["2"]["info"]["shared"] == "false"
    assert node.source.local_jobs == {"2"}
    ghost = (await node.at(3610))["1"]
    assert (ghost["end_time"], ghost["node.time"]) == (START + 3600, pytest.approx(3600, abs=1))
    assert ghost["ended.cgroup_gone"] == 1 and ghost["info"]["shared"] == "false"


async def test_an_end_that_nobody_saw_is_given_as_a_range(node):
    node.v2("job_1", 1)
    await node.at(10)
    node.remove("job_1")
    job = (await node.at(5000))["1"]
    assert (job["end_time"], job["latest_end_time"]) == (START + 10, START + 5000)


@pytest.mark.parametrize("has_stepd", [False, True])
async def test_with_no_cgroups_a_ghost_ends_when_its_cpus_are_given_away(node, has_stepd):
    node.hook("begin", "1", CPUS_PER_NODE="8")
    await node.at(100)
    if has_stepd:  # the node is oversubscribed
        node.write("proc/77/comm", "slurmstepd\n")
        node.write("proc/77/cmdline", "slurmstepd: [1.batch]\0")
    node.clock.now += 1
    node.hook("begin", "2", CPUS_PER_NODE="8")
    jobs = await node.at(102)
    assert ("ended.displaced" in jobs["1"]) != has_stepd
    assert jobs["2"]["info"]["shared"] == str(has_stepd).lower()


async def test_a_run_goes_on_with_its_next_step_and_ends_with_its_epilog(node):
    step = {"step_0/cgroup.procs": ""}
    node.hook("begin", "1")
    node.v2("job_1", 5, step)
    await node.at(10)
    node.remove("job_1")
    await node.at(20)
    assert "end_time" in (await node.at(30))["1"] and await node.at(40) == {}
    node.v2("job_1", 2, step)
    job = (await node.at(50))["1"]
    assert (job["start_time"], job["cpu.time"]) == (START, 7) and "end_time" not in job
    node.remove("job_1")
    node.hook("end", "1", EXIT_CODE2="0:9")
    job = (await node.at(60))["1"]
    assert (job["end_time"], job["ended.epilog"], job["exit.signal"]) == (START + 50, 1, 9)


async def test_a_reboot_ends_only_the_jobs_that_were_still_running(node):
    node.source.is_running = True
    node.hook("begin", "1"), node.hook("begin", "2")
    await node.at(10)
    node.clock.now += 5
    node.hook("end", "2")
    node.write("proc/sys/kernel/random/boot_id", "another")
    node.write("proc/stat", f"cpu  1 0 0 0 0 0 0\ncpu0 0\nbtime {START + 300}\n")
    await node.restart()
    jobs = await node.at(400)
    assert (jobs["2"]["end_time"], jobs["2"]["ended.epilog"]) == (START + 15, 1)
    assert (jobs["1"]["end_time"], jobs["1"]["latest_end_time"]) == (START + 10, START + 300)
    assert jobs["1"]["ended.reboot"] == 1 and "cpu.time" not in jobs["1"]


async def test_a_suspended_job_has_no_share_of_the_node(node):
    def job_1(cpu, frozen):
        steps = {"step_batch/user/cgroup.freeze": frozen, "step_extern/user/cgroup.freeze": 0}
        node.v2("job_1", cpu, steps)

    job_1(0, 0)
    await node.at(0)
    job_1(20, 0)
    await node.at(10)
    job_1(26, 1), node.v2("job_2", 0)
    jobs = await node.at(20)
    assert (jobs["1"]["suspended"], jobs["1"]["node.share"], jobs["2"]["node.share"]) == (1, 0, 1)
    assert node.source.local_jobs == {"2"} and jobs["2"]["info"]["shared"] == "false"
    await node.at(100)
    job_1(30, 0)
    job = (await node.at(110))["1"]
    assert (job["suspended"], job["suspended.time"]) == (0, 95)  # from second 13 to 108


async def test_a_suspension_is_not_drawn_through_the_collectors_absence(node):
    node.source.is_running = True
    node.hook("begin", "1")
    node.v2("job_1", 0, {"step_batch/user/cgroup.freeze": 1})
    await node.at(0)
    suspended = (await node.at(10))["1"]["suspended.time"]
    node.clock.now = START + 600
    node.remove("job_1"), node.hook("end", "1")
    await node.restart()
    job = (await node.at(700))["1"]
    assert (job["end_time"], job["suspended.time"]) == (START + 600, suspended)


@pytest.mark.parametrize("name", ["TACC_jobid", "stats_jobid"])
def test_taccs_files_need_no_setting(tmp_path, name):
    FakeNode(tmp_path).write(f"run/{name}", "4711\n")
    found = poll(JobsSource, {"root_path": str(tmp_path)})
    assert value(found, "job.info") == 1 and found[0].resource["job.id"] == "4711"


# Each reading is need, cache, the kernel's peak, memory brought by faults, limit and hits of it.
@pytest.mark.parametrize(
    ("readings", "peak"),
    [
        pytest.param([(1, 11, 12, 1), (1, 0, 12, 1), (1, 0, 15, 15)], 15, id="spike after cache"),
        pytest.param([(1, 11, 12, None), (1, 0, 12, None), (1, 0, 15, None)], 15, id="no faults"),
        pytest.param([(1, 15, 16, 1, 16, 5), (1, 1, 16, 15, 16, 9)], 15, id="spike evicts cache"),
        pytest.param([(1, 0, 1, 1), (1, 0, 13, 1)], 1, id="cache between polls"),
        pytest.param([(1, 0, 1, 1), (1, 0, 13, 1), (1, 0, 13, 13)], 13, id="faults lag"),
        pytest.param([(1, 0, 1, 1), *[(1, 0, 13, 1)] * 2, (1, 0, 13, 40)], 1, id="later faults"),
        pytest.param([(1, 0, 13, 1)], 1, id="cache before the first poll"),
        pytest.param([(1, 0, 1, 1), (1, 12, 13, 40)], 1, id="cache and many faults"),
        pytest.param([(1, 15, 16, 1, 16, 5), (1, 0, 16, 1, 16, 9)], 1, id="full cache deleted"),
    ],
)
async def test_the_peak_is_need_and_not_cache(node, readings, peak):
    for turn, reading in enumerate(readings):
        node.memory(*reading)
        job = (await node.at(10 * turn))["1"]
    assert (job["memory.peak"], job["memory.kernel_peak"]) == (peak * GIB, readings[-1][2] * GIB)


def simulate_gpus(node, monkeypatch, cards, pids=()):
    """`cards` are (PCI bus, minor, MIG slices) in NVML's order. A handle is (card, slice)."""

    def refuse():
        raise LookupError

    def processes(handle):
        if cards[handle[0]][2] and handle[1] is None:
            refuse()
        return [SimpleNamespace(pid=pid, usedGpuMemory=7) for pid, at in pids if at == handle]

    nvml = SimpleNamespace(
        NVMLError=LookupError,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=lambda i: (i, None) if cards[i][1] is not None else refuse(),
        nvmlDeviceGetPciInfo=lambda h: SimpleNamespace(domain=0, bus=cards[h[0]][0], device=0),
        nvmlDeviceGetMinorNumber=lambda h: cards[h[0]][1],
        nvmlDeviceGetUUID=lambda h: f"GPU-{h[0]}" if h[1] is None else "MIG-{}-{}".format(*h),
        nvmlDeviceGetMigMode=lambda h: [1, 1] if cards[h[0]][2] else refuse(),
        nvmlDeviceGetMaxMigDeviceCount=lambda h: 7,
        nvmlDeviceGetMigDeviceHandleByIndex=lambda h, n: (h[0], range(cards[h[0]][2])[n]),
        nvmlDeviceGetUtilizationRates=lambda h: (
            refuse() if cards[h[0]][2] else SimpleNamespace(gpu=90 * bool(processes(h)))
        ),
        nvmlDeviceGetComputeRunningProcesses=processes,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setenv("RACKTEL_HOST", "n1")
    node.write("dev/nvidiactl", "")


def gpus_of(job):
    return [key.split(".")[-1] for key in job if key.startswith("gpu.info")]


CARDS = [(0x20, 2, 0), (0x10, 1, 0), (0x30, 0, 0)]


@pytest.mark.parametrize(
    ("gres", "pids", "uuid"),
    [
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-2]", [], "GPU-1"),
        ("Name=gpu Type=a100 File=/dev/nvidia[0-2]  # AutoDetect=nvml", [], "GPU-2"),
        (
            "\ufeffname=gpu file=/dev/nvidia2\r\n\r\nNAME=gpu \\\r\n File=/dev/nvidia0\r\n",
            [],
            "GPU-0",
        ),
        ("AutoDetect=nvml\nNodeName=n[1-4] AutoDetect=off Name=gpu File=/dev/nvidia0", [], "GPU-2"),
        ("NodeName=m[1-4] Name=gpu File=/dev/nvidia[0-2]", [], "GPU-1"),
        (None, [], "GPU-1"),
        (None, [(11, (2, None))], "GPU-2"),
    ],
)
async def test_slurms_gpu_number_is_read_in_slurms_order(node, monkeypatch, gres, pids, uuid):
    simulate_gpus(node, monkeypatch, CARDS, pids)
    await node.restart()
    if gres:
        node.write("etc/slurm/gres.conf", gres)
    node.hook("begin", "1", GPUS="0")
    node.v2("job_1", 1, {"step_0/cgroup.procs": "11"})
    assert gpus_of((await node.at(1))["1"]) == [uuid]


async def test_a_job_that_was_given_no_gpu_has_none_even_on_a_whole_node(node, monkeypatch):
    simulate_gpus(node, monkeypatch, CARDS)
    node.hook("begin", "1", CPUS_PER_NODE="8")
    job = (await node.at(60))["1"]
    assert {key: number for key, number in job.items() if "gpu" in key} == {"gpu.count": 0}


@pytest.mark.parametrize("is_suspended", [True, False])
async def test_a_suspended_job_takes_no_part_of_a_gpus_work(node, monkeypatch, is_suspended):
    simulate_gpus(node, monkeypatch, [(1, 0, 0)], [(11, (0, None)), (22, (0, None))])
    for job, frozen in ("1", int(is_suspended)), ("2", 0):
        node.hook("begin", job, GPUS="0")
        steps = {"step_0/cgroup.procs": job * 2, "step_0/user/cgroup.freeze": frozen}
        node.v2(f"job_{job}", 1, steps)
    assert (await node.at(1))["2"].get("gpu.utilization.0") == (0.9 if is_suspended else None)


async def test_a_lost_gpu_does_not_renumber_the_others(node, monkeypatch):
    simulate_gpus(node, monkeypatch, cards := list(CARDS))
    node.hook("begin", "1", GPUS="1")
    assert gpus_of((await node.at(1))["1"]) == ["GPU-0"]
    cards[1] = 0x10, None, 0
    assert gpus_of((await node.at(2))["1"]) == ["GPU-0"]


async def test_mig_slices_count_as_gpus_and_uuids_name_them(node, monkeypatch):
    simulate_gpus(node, monkeypatch, [(1, 0, 3), (2, 1, 0)], [(11, (0, 1)), (22, (1, None))])
    for job, number in ("1", "1"), ("2", "3"):
        node.hook("begin", job, GPUS=number)
    for job in "123":
        node.v2(f"job_{job}", 1, {"step_0/cgroup.procs": job * 2})
    # A step on this node has the first node's number.
    step = "SLURM_JOB_ID=3\0SLURM_STEP_ID=0\0SLURM_JOB_GPUS=3\0CUDA_VISIBLE_DEVICES=MIG-0-2\0"
    node.write("proc/33/environ", step)
    jobs = await node.at(1)
    assert [gpus_of(jobs[job]) for job in "123"] == [["MIG-0-1"], ["GPU-1"], ["MIG-0-2"]]
    assert jobs["1"]["gpu.memory.usage.0/1"] == 7 and "gpu.utilization.0/1" not in jobs["1"]
    assert jobs["2"]["gpu.utilization.1"] == 0.9


async def test_freezing_a_job_wakes_the_receiver(tmp_path):
    node = FakeNode(tmp_path)
    node.v2("job_1", 1, {"step_batch/user/cgroup.freeze": 0})
    await node.source.start()
    for frozen in 1, 0:
        await until(lambda frozen=frozen: node.source.local_jobs == ({"1"} if frozen else set()))
        node.cgroup(f"{SCOPE}/job_1", {"step_batch/user/cgroup.freeze": frozen})
    await until(lambda: node.source.local_jobs == {"1"})
    await node.source.stop()


async def test_the_same_id_written_again_much_later_is_a_new_run(node):
    for second in 0, 30, 600:
        node.write("jobid", "7")
        os.utime(node.root / "jobid", (START + second, START + second))
        job = (await node.at(second))["7"]
        assert job["start_time"] == START and ("ended.requeued" in job) == (second == 600)
        await node.at(second + 1)
    assert (await node.at(610))["7"]["start_time"] == START + 600


@pytest.mark.parametrize("offset", [-90, 10**6])
@pytest.mark.parametrize("late", [0, 30])
async def test_a_hook_that_reads_another_proc_adds_no_cpu_time(node, offset, late):
    node.busy(10**5)
    await node.at(0)
    node.seconds -= offset * (1 + late)
    node.hook("begin", "1")
    await node.at(late)
    node.busy(10**5 + 40)
    assert "cpu.time" not in (await node.at(late + 10))["1"]
    assert "another /proc/stat" in node.source.stats.last_error


async def test_other_sources_are_sampled_when_a_cgroup_goes_but_not_at_every_step(node):
    """If the epilog is lost, that sample closes the node's counters."""
    await (other := build(Counting)).poll_now()
    node.source.context.components, node.source.is_running = [node.source, other], True
    node.hook("begin", "1", NUM_NODES="3")
    polls = []
    for second in 0, 2, 4, 20:
        node.v2("job_1", 1)
        assert (await node.at(second))["1"]["node.count"] == 3
        await node.source.follow_change()
        node.remove("job_1")
        await node.at(second + 1)
        await node.source.follow_change()
        polls.append(other.polls)
    assert polls == [2, 2, 2, 3]


async def test_what_is_left_over_after_a_long_absence_is_only_an_estimate(node):
    """A job whose prolog was lost may have used it."""
    node.v2("", 1000)
    await node.at(0)
    node.hook("begin", "1", CPUS_PER_NODE="2")
    node.clock.now = START + 500
    node.hook("end", "1")
    node.v2("", 4000)
    job = (await node.at(600))["1"]
    assert job["cpu.time"] == job["cpu.estimated_time"] == pytest.approx(1000)


async def test_a_hooks_count_stands_though_cpus_went_offline_while_the_collector_was_away(node):
    await node.at(0)
    node.hook("begin", "1", CPUS_PER_NODE="16")
    node.clock.now = START + 600
    node.busy(100 + 15 * 600)  # it now shows eight
    node.hook("end", "1")
    assert (await node.at(601))["1"]["cpu.time"] == 15 * 600


async def test_other_sources_are_sampled_when_the_same_id_begins_again(node):
    await (other := build(Counting)).poll_now()
    node.source.context.components, node.source.is_running = [node.source, other], True
    node.write("jobid", "7")
    polls = []
    for second, written in (0, 0), (300, 0), (600, 600), (601, 600):
        os.utime(node.root / "jobid", (START + written, START + written))
        await node.at(second)
        await node.source.follow_change()
        polls.append(other.polls)
    assert polls == [1, 1, 2, 2]


@pytest.mark.parametrize("was_away", [False, True])
async def test_cpu_time_since_an_id_file_changed_unseen_is_not_passed_off_as_known(node, was_away):
    def name(job, second):
        node.write("jobid", job)
        os.utime(node.root / "jobid", (START + second, START + second))

    node.source.is_running = True
    name("1", 0)
    await node.at(0)
    name("2", 10)
    node.busy(220)
    if was_away:
        await node.restart()
    jobs = await node.at(30)
    for job in jobs["1"], jobs["2"]:
        assert ("cpu.time" not in job) if was_away else job["cpu.estimated_time"] == 8 * 20


async def test_a_run_goes_on_with_a_step_that_began_while_the_collector_was_away(node):
    node.source.is_running, step = True, {"step_0/cgroup.procs": ""}
    node.hook("begin", "1")
    node.v2("job_1", 5, step)
    await node.at(10)
    node.remove("job_1")
    await node.at(20)
    assert "end_time" in (await node.at(30))["1"]
    node.clock.now += 10
    node.v2("job_1", 2, step)
    await node.restart()
    job = (await node.at(300))["1"]
    assert (job["start_time"], job["cpu.time"]) == (START, 7) and "end_time" not in job


async def test_a_step_that_ended_between_two_looks_keeps_its_cpu_time(node):
    node.hook("begin", "1", CPUS_PER_NODE="8")
    node.v2("job_1", 1), node.v2("", 1001)
    await node.at(0)
    folder = node.root / "sys/fs/cgroup" / SCOPE / "job_1"
    folder.rename(node.root / "removed")  # so that the next has another inode
    node.v2("job_1", 40), node.v2("", 1120)
    assert (await node.at(20))["1"]["cpu.time"] == 120
