"""The `jobs` source and the hooks, on a simulated /proc and /sys."""

import asyncio
import json
import random
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from racktel.engine.polling.source import Source, SourceSettings
from racktel.jobs.node import notes as hooks
from racktel.jobs.node.facts import facts_from
from racktel.jobs.node.last_moments import share_out
from racktel.jobs.node.notes import leave_note
from racktel.jobs.node.tracked import TrackedJob
from racktel.model.points import points
from racktel.model.series import Metric
from racktel.processors.job_labels import JobLabelsProcessor
from racktel.receivers.jobs.source import JobsSource
from racktel.testing import build
from tests.support import ROOT, racktel

MIB = 2**20
SCOPE = "system.slice/slurmstepd.scope"
SLUID = "sEKNKTV3WPV500"


class FakeNode:
    def __init__(self, root):
        self.root = root
        self.write("proc/meminfo", "MemTotal: 4096 kB\nMemAvailable: 1024 kB\n")
        self.write("proc/sys/kernel/random/boot_id", hooks.boot_id())
        self.busy(100)
        self.settings = {
            "root_path": str(root),
            "job_id_file": str(root / "jobid"),
            "hook_directory": str(root / "notes"),
            "state_file": str(root / "state.json"),
            "collection_interval": "24h",
        }
        self.source = build(JobsSource, self.settings, "jobs")

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(str(text))

    def busy(self, seconds):
        self.seconds = seconds
        cores = "".join(f"cpu{n} 0\n" for n in range(8))
        self.write("proc/stat", f"cpu  {seconds * 100} 0 0 999 999 0 0 0 0 0\n{cores}")

    def hook(self, kind, job, **variables):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hooks, "node_cpu_seconds", lambda: self.seconds)
            patch.setattr(time, "process_time", lambda: 0)
            facts = facts_from({f"SLURM_JOB_{key}": value for key, value in variables.items()})
            leave_note(self.root / "notes", kind, job, facts)
        time.sleep(0.003)

    def cgroup(self, path, files):
        for name, text in files.items():
            self.write(f"sys/fs/cgroup/{path}/{name}", text)

    def v2(self, name, cpu, files=(), scope=SCOPE):
        self.cgroup("", {"cgroup.controllers": "cpu memory"})
        self.cgroup(f"{scope}/{name}", {"cpu.stat": f"usage_usec {cpu * 10**6}\n", **dict(files)})

    def remove(self, name):
        shutil.rmtree(self.root / "sys/fs/cgroup" / SCOPE / name)

    async def jobs(self):
        """{job: {metric: value}}, with `info` for the attributes."""
        found = {}
        for point in points(await self.source.poll_now()):
            if point.value is not None and "job.id" in point.resource:
                own = found.setdefault(point.resource["job.id"], {})
                if point.metric.name == "job.info":
                    own["info"] = point.attributes
                else:
                    own[".".join([point.metric.name[4:], *point.attributes.values()])] = point.value
        assert not [poller.error for poller in self.source.pollers.values() if poller.error]
        return found

    async def restart(self):
        await self.source.stop()
        self.source = build(JobsSource, self.settings, "jobs")


@pytest.fixture
async def node(tmp_path):
    node = FakeNode(tmp_path)
    yield node
    await node.source.stop()


async def until(check):
    async with asyncio.timeout(30):
        while not check():
            await asyncio.sleep(0.01)


async def test_a_job_between_two_polls_has_exact_totals(node):
    assert await node.jobs() == {} and node.source.pollers[node.source].absent
    node.busy(110)
    node.hook("begin", "7", USER="user1", UID="5001", PARTITION="normal", CPUS_PER_NODE="4(x2)")
    node.busy(117)
    node.hook("end", "7")
    node.hook("end", "8")  # it never began here
    node.busy(140)
    [(name, job)] = (await node.jobs()).items()
    assert job["info"] == {"user": "user1", "uid": "5001", "queue": "normal", "shared": "false"}
    assert (name, job["cpu.time"], job["cpu.count"]) == ("7", 7, 4)
    assert job["start_time"] < job["end_time"]
    assert await node.jobs() == {}


async def test_a_requeued_id_is_two_runs_and_company_hides_the_nodes_figures(node):
    for kind, busy in ("begin", 100), ("end", 103), ("begin", 110):
        node.busy(busy)
        node.hook(kind, "7")
    node.busy(111)
    assert (await node.jobs())["7"]["cpu.time"] == 3
    second = (await node.jobs())["7"]
    assert second["cpu.time"] == 1 and "end_time" not in second
    node.hook("begin", "8")
    for job in (await node.jobs()).values():
        assert job["info"]["shared"] == "true" and not {"cpu.time", "memory.usage"} & job.keys()


@pytest.mark.parametrize("text", ["12\n", "\ufeff12\r\n", "\n 12 and more"])
async def test_the_job_id_file(node, text):
    node.write("jobid", "-\n")
    assert await node.jobs() == {}
    node.write("jobid", text)
    job = (await node.jobs())["12"]
    assert (job["cpu.time"], job["memory.usage"], job["cpu.count"]) == (0, 3 * MIB, 8)
    node.busy(130)
    node.write("jobid", "13")
    jobs = await node.jobs()
    assert (jobs["12"]["cpu.time"], jobs["12"]["info"]["shared"]) == (30, "false")
    assert "end_time" in jobs["12"] and "end_time" not in jobs["13"]
    node.write("jobid", "<b>")
    assert "end_time" not in (await node.jobs())["13"]
    assert "neither a job id" in node.source.stats.last_error
    (node.root / "jobid").unlink()
    assert "end_time" in (await node.jobs())["13"]


@pytest.mark.parametrize(
    "scope",
    [SCOPE, "hpc.slice/node001_slurmstepd.scope", f"kubepods/pod1/c0ffee/{SCOPE}"],
)
async def test_v2_layouts_on_a_shared_node(node, scope):
    files = {
        "memory.current": 90 * MIB,
        "memory.stat": f"anon 1\nactive_file {10 * MIB}\ninactive_file {20 * MIB}\n",
        "memory.peak": 100 * MIB,
        "memory.max": 128 * MIB,
        "cpuset.cpus": "0-1,4\n",
        "io.stat": "8:0 rbytes=5 wbytes=7 rios=1\n8:16 rbytes=1 wbytes=1 dbytes=9\n",
        "step_0/cpu.stat": "usage_usec 99000000\n",
    }
    node.v2("job_1", 12, files, scope)
    node.v2("job_2", 3, {"memory.max": "max\n"}, scope)
    node.v2("system", 50, scope=scope)
    jobs = await node.jobs()
    assert jobs.keys() == {"1", "2"} and "memory.limit" not in jobs["2"]
    del jobs["1"]["start_time"], jobs["1"]["node.time"], jobs["1"]["shared.time"]
    assert jobs["1"] == {
        "info": {"shared": "true"},
        "cpu.time": 12,
        "cpu.count": 3,
        "memory.usage": 60 * MIB,
        "memory.peak": 70 * MIB,
        "memory.limit": 128 * MIB,
        "memory.cache": 30 * MIB,
        "memory.kernel_peak": 100 * MIB,
        "node.share": 0.5,
        "suspended": 0,
        "suspended.time": 0,
        "io.read": 6,
        "io.write": 8,
        "report.interval": 86400,
    }


@pytest.mark.parametrize("base", ["slurm", "slurm_node001", "docker/c0ffee/slurm"])
async def test_v1_layouts(node, base):
    job = f"{base}/uid_0/job_5"
    node.cgroup(f"cpu,cpuacct/{job}", {"cpuacct.usage": 4 * 10**9, "step_batch/cpuacct.usage": 1})
    node.cgroup(
        f"memory/{job}", {"memory.usage_in_bytes": 9, "memory.limit_in_bytes": 2**63 - 4096}
    )
    node.cgroup(f"cpuset/{job}", {"cpuset.cpus": "2-3"})
    found = (await node.jobs())["5"]
    assert found["info"] == {"uid": "0", "user": "root", "shared": "false"}
    assert (found["cpu.time"], found["memory.usage"], found["cpu.count"]) == (4, 9, 2)
    assert "memory.limit" not in found


@pytest.mark.parametrize("told_by", ["prolog", "slurmstepd", "environment"])
async def test_a_sluid_is_mapped_to_its_job(node, told_by):
    node.v2(SLUID, 2, {"step_0/user/task_0/cgroup.procs": "41\n42\n"})
    claimed = "77" if told_by == "environment" else "666"
    node.write("proc/42/environ", f"SLURM_JOB_ID={claimed}\0SLURM_JOB_NAME=a\nb\0SLURM_JOB_UID=0\0")
    node.write("proc/42/status", "Uid:\t5001\t5001\n")
    if told_by == "prolog":
        node.hook("begin", "77", SLUID=SLUID)
    elif told_by == "slurmstepd":
        node.write("proc/41/cmdline", "slurmstepd: [77.0]\0")
    [(name, job)] = (await node.jobs()).items()
    assert (name, job["cpu.time"], job["info"]["name"], job["info"]["uid"]) == (
        "77",
        2,
        "a b",
        "5001",
    )


async def test_a_job_that_awaits_its_cgroup_is_not_given_the_nodes_memory(node):
    node.v2("system", 0)
    node.hook("begin", "7")
    assert not {"memory.usage", "memory.limit"} & (await node.jobs())["7"].keys()
    node.v2("job_7", 1, {"memory.current": 5})
    assert (await node.jobs())["7"]["memory.peak"] == 5


async def test_time_used_after_the_last_reading_is_found_in_the_parent_or_the_node(node):
    node.v2("", 1000)
    node.v2("job_1", 10)
    node.v2("job_2", 20)
    await node.jobs()
    node.remove("job_1")
    node.v2("job_2", 23)
    node.v2("", 1008)
    jobs = await node.jobs()
    assert (jobs["1"]["cpu.time"], jobs["2"]["cpu.time"]) == (15, 23) and "end_time" in jobs["1"]
    await node.jobs()
    await asyncio.sleep(0.2)
    node.remove("")
    node.busy(101)
    assert (await node.jobs())["2"]["cpu.time"] == 24


async def test_a_restart_carries_on_and_a_reboot_ends_the_job(node):
    node.write("jobid", "5")
    await node.source.start()
    await until(lambda: node.source.context.outlet.batches)
    start = (await node.jobs())["5"]["start_time"]
    await node.restart()
    assert node.source.local_jobs == {"5"}
    node.busy(140)
    job = (await node.jobs())["5"]
    assert (job["cpu.time"], job["start_time"]) == (40, start)
    node.write("proc/sys/kernel/random/boot_id", "another")
    (node.root / "jobid").unlink()
    await node.restart()
    assert "end_time" in (await node.jobs())["5"]


async def test_damaged_files_cost_only_themselves(node):
    node.hook("begin", "7", USER="user1")
    [note] = (node.root / "notes").iterdir()
    good, chance = note.read_bytes(), random.Random(7)
    for number in range(200):
        damaged = bytearray(good.replace(b'"7"', b'"8"'))
        damaged[chance.randrange(len(damaged))] = chance.choice(b'\0\xff"[{-e9 ')
        (note.parent / f"{number:019d}-begin-8.json").write_bytes(damaged)
        files = dict.fromkeys(
            ["cpu.stat", "memory.max", "io.stat", "cpuset.cpus"], damaged[:number]
        )
        node.v2(f"job_{100 + number % 5}", 0, files)
    node.write("state.json", '{"format": 99}')
    await node.restart()
    assert (await node.jobs())["7"]["info"]["user"] == "user1"
    assert node.source.stats.errors["hook_note"] > 50 and node.source.stats.errors["state_file"]


async def test_gpus_go_to_the_jobs_that_use_them_or_were_given_them(node, monkeypatch):
    """NVML is simulated."""

    def process(pid, size):
        return SimpleNamespace(pid=pid, usedGpuMemory=size, smUtil=size, timeStamp=1)

    running = [[process(11, 5)], [], [process(11, 10), process(22, 60)], []]
    nvml = SimpleNamespace(
        NVMLError=LookupError,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 4,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetMinorNumber=int,
        nvmlDeviceGetUtilizationRates=lambda gpu: SimpleNamespace(gpu=[90, 0, 70, 0][gpu]),
        nvmlDeviceGetMemoryInfo=lambda gpu: {}[gpu],
        nvmlDeviceGetComputeRunningProcesses=running.__getitem__,
        nvmlDeviceGetProcessUtilization=lambda gpu, since: running[gpu],
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    node.write("dev/nvidiactl", "")
    node.hook("begin", "1", GPUS="0,1")
    node.v2("job_1", 1, {"step_0/cgroup.procs": "11"})
    node.v2("job_2", 1, {"step_0/cgroup.procs": "22"})
    jobs = await node.jobs()
    used = {job: {k[16:]: v for k, v in jobs[job].items() if "gpu.util" in k} for job in jobs}
    assert used == {"1": {"0": 0.9, "1": 0, "2": 0.1}, "2": {"2": 0.6}}
    assert jobs["2"]["gpu.memory.usage.2"] == 60


class Counting(Source[SourceSettings]):
    polls = 0

    async def collect(self, readings):
        self.polls += 1
        readings.add(Metric.gauge("polls", integer=True), self.polls)


async def test_a_begin_and_an_end_sample_every_source_under_the_jobs_label(node):
    other, labels = build(Counting, {"collection_interval": "24h"}), build(JobLabelsProcessor)
    labels.context.components = node.source.context.components = [node.source, other]
    labels.validate()
    seen = []
    other.context.outlet.offer = lambda batch: seen.extend(
        (p.resource.get("job.id"), p.value)
        for p in points(labels.process(batch))
        if p.metric.name == "polls"
    )
    await other.start()
    await node.source.start()
    await until(lambda: seen and node.source.pollers and node.source.pollers[node.source].absent)
    node.hook("begin", "7")
    await until(lambda: len(seen) == 3)
    node.hook("end", "7")
    await until(lambda: not node.source.local_jobs)
    other.context.outlet.offer(await other.poll_now())
    await other.stop()
    assert seen == [(None, 1), (None, None), ("7", 2), ("7", 3), ("7", None), (None, 4)]


def test_hooks_exit_0_whatever_happens(tmp_path):
    env = {"RACKTEL_STATE_DIR": str(tmp_path)}
    for arguments in [], ["../x"], ["1", "--nonsense"], ["1", "--directory", "/dev/null/x"]:
        result = racktel("jobs", "begin", *arguments, env=env)
        assert result.returncode == 0 and "not recorded" in result.stderr
    assert not list(tmp_path.iterdir())
    for settings in "RACKTEL=/nowhere", "exit 3", "if (":
        (tmp_path / "hooks.env").write_text(settings)
        env |= {"RACKTEL_HOOK_SETTINGS": tmp_path / "hooks.env", "RACKTEL": "/bin/false"}
        assert subprocess.run([ROOT / "deploy/slurm/epilog.sh"], env=env).returncode == 0


def test_notes_are_pruned_but_a_long_jobs_begin_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(hooks, "KEPT_NOTES", 4)
    uneven = {"SLURM_JOB_CPUS_PER_NODE": "8(x2),3", "SLURM_NODELIST": "n[1-3]"}
    leave_note(tmp_path, "begin", "long", facts_from(uneven | {"SLURMD_NODENAME": "n3"}))
    for job in "123":
        for kind in "begin", "end":
            leave_note(tmp_path, kind, job, facts_from({}))
    notes = [json.loads(path.read_text()) for path in sorted(tmp_path.iterdir())]
    assert [note["job"] for note in notes] == ["long", "2", "2", "3", "3"]
    assert notes[0]["facts"]["cpus"] == 3


def test_a_job_that_began_unwatched_gets_no_guess_for_what_its_cgroup_has_counted():
    ended, begun = TrackedJob("1", 0, end=20, cpus=1), TrackedJob("2", 29, cpus=1, inode=7)
    begun.cgroup_cpu = begun.total_cpu = 6.0
    share_out(15.0, [ended, begun], 0, SimpleNamespace(time=35, cpus=8))
    assert (ended.total_cpu, begun.total_cpu) == pytest.approx((15, 6), abs=0.01)
