"""Clients that start, exit and are pruned, as real processes with simulated I/O."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from racktel.errors import ConfigError
from racktel.jobs.identity import job_of_process
from racktel.model.points import points
from racktel.receivers.daos import creator, tracker
from racktel.receivers.daos.source import DaosSource
from racktel.shm import sysv
from racktel.shm.format import AGENT_KEY, CLIENT_SEGMENT_BYTES
from racktel.shm.segment import SegmentWriter
from racktel.testing import build, value
from tests.support import ROOT, eventually, fetch, free_port, parse_exposition, sample, unavailable

pytestmark = pytest.mark.usefixtures("private_ipc")
WRITERS = [sys.executable, "-m", "tests.daos_writers"]
WRITTEN = "client_pool_xferred_update"


class Writer:
    def __init__(self, **environment):
        self.process = subprocess.Popen(
            [*WRITERS, "hold"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env=environment,
            text=True,
        )
        self.pid = self.process.pid
        assert self.process.stdout.readline()

    def do(self, what):
        print(what, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline()

    def exit(self):
        if self.process.returncode is None:
            self.process.communicate()


@pytest.fixture
async def node():
    class Node:
        writers, sources = [], []

        def writer(self, **environment):
            self.writers.append(Writer(**environment))
            return self.writers[-1]

        def source(self, **settings):
            self.sources.append(build(DaosSource, settings))
            return self.sources[-1]

    yield (made := Node())
    for writer in made.writers:
        writer.exit()
    for source in made.sources:
        await source.stop()


def segments():
    return sysv.parse_listing(sysv.read_listing())


async def written(source):
    found = points(await source.poll_now())
    return {p.resource["process.pid"]: p for p in found if p.metric.name == WRITTEN}


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def register(pid, job, key=0xF000_0001, agent=None):
    agent = agent or SegmentWriter(AGENT_KEY, "ID: 256")
    segment = SegmentWriter(key, job)
    agent.link([job], key)
    segment.link([str(pid)], pid)
    return agent


async def test_a_client_that_lives_between_two_polls_and_is_pruned_at_exit(node):
    source = node.source(collection_interval="24h", watch_interval="10ms", retain="0")
    await source.start()
    await until(lambda: source.context.outlet.batches)
    polled_ns = time.time_ns()
    writer = node.writer(DAOS_JOBID="short")
    await until(lambda: [one.attached for one in segments()] == [2, 2])
    writer.do(7)
    writer.do("prune")
    writer.exit()
    await until(lambda: not segments())  # we detached, with no poll
    point = (await written(source))[writer.pid]
    assert (point.value, point.resource["job.id"]) == (7, "short")
    assert point.start_ns >= polled_ns - 20 * 10**6  # a process's start is in clock ticks
    assert (await written(source))[writer.pid].value is None
    assert not await written(source)


async def test_final_values_are_kept_for_retain_without_an_attachment(node):
    source, writer = node.source(retain="1h"), node.writer()
    await written(source)
    writer.do(5)
    writer.exit()
    for _ in range(2):
        assert (await written(source))[writer.pid].value == 5
        assert [one.attached for one in segments()] == [0, 0]


@pytest.mark.parametrize("seen_before", [True, False])
async def test_a_running_client_that_was_pruned_keeps_reporting(node, seen_before):
    source, writer = node.source(retain="0"), node.writer(DAOS_JOBID_ENV="MINE", MINE="long")
    if seen_before:
        await written(source)
    writer.do("prune")
    for total in 3, 6, 9:
        writer.do(3)
        point = (await written(source))[writer.pid]
        assert (point.value, point.resource["job.id"]) == (total, "long")


@pytest.mark.parametrize("is_linked", [True, False])
@pytest.mark.parametrize("environment", [{"SLURM_JOB_ID": "4711"}, {"HOME": "/"}])
async def test_the_default_job_id_gives_way(node, monkeypatch, environment, is_linked):
    # The tests may themselves run in a scheduler's cgroup.
    monkeypatch.setattr(creator, "job_of_process", lambda _, env: job_of_process("", env))
    writer = node.writer(**environment)
    default = f"{socket.gethostname()}-{writer.pid}"
    if is_linked:
        register(writer.pid, default)
    resource = (await written(node.source()))[writer.pid].resource
    command = Path(f"/proc/{writer.pid}/comm").read_text().strip()
    assert resource["job.id"] == environment.get("SLURM_JOB_ID", command)
    assert resource["daos.job.id"] == default


@pytest.mark.parametrize(
    ("cgroup", "job"),
    [
        ("4:memory:/slurm/uid_7/job_12/step_0/task_1\n", "12"),
        ("0::/system.slice/n1_slurmstepd.scope/job_13/step_batch/user/task_0\n", "13"),
        ("0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_0\n", "99"),
        ("0::/user.slice/job_5/x\n", "99"),
    ],
)
def test_the_cgroup_names_the_job_before_the_environment_does(cgroup, job):
    assert job_of_process(cgroup, {"SLURM_JOB_ID": "99"}) == job


async def test_a_link_left_by_the_last_holder_of_a_pid_does_not_name_the_job(node):
    writer = node.writer(DAOS_JOBID="new")
    register(writer.pid, "old", 0xF000_0002, register(writer.pid, "new"))
    assert (await written(node.source()))[writer.pid].resource["job.id"] == "new"


def test_a_process_younger_than_the_segment_is_not_its_creator():
    listed = sysv.Listed(1, 12345, 1, os.getpid(), 0, 0, 0, changed_at=1000)
    assert creator.find_creator(listed) is None
    attached = SegmentWriter(100, "100")  # so it must be the clock that stepped
    assert creator.find_creator(listed._replace(shmid=attached.shmid)).pid == os.getpid()


async def test_cleanup_takes_only_dead_clients_telemetry(node):
    live, dead = node.writer(), node.writer()
    dead.exit()
    foreign = f"from racktel.shm import sysv; sysv.create(77, {CLIENT_SEGMENT_BYTES}, 0o600)"
    subprocess.run([sys.executable, "-c", foreign], check=True)
    for settings in {"retain": "0"}, {"retain": "1h", "cleanup": True}:
        await written(node.source(**settings))
        assert len(segments()) == 5
    assert dead.pid in await written(node.source(retain="0", cleanup=True))
    assert sorted(one.creator_pid == live.pid for one in segments()) == [False, True, True]
    assert 77 in [one.key for one in segments()]


async def test_clients_are_chosen_by_name(node):
    writer = node.writer()
    assert writer.pid in await written(node.source(include_processes=["python.*"]))
    assert not await written(node.source(include_processes=["ior", "pyth"]))
    assert not await written(node.source(exclude_processes=["python.*"]))
    with pytest.raises(ConfigError, match="not a regular expression"):
        node.source(exclude_processes=["("])


async def test_exits_past_the_limit_are_counted(node, monkeypatch):
    monkeypatch.setattr(tracker, "MAX_RETAINED", 2)
    subprocess.run([*WRITERS, "swarm", "3"], cwd=ROOT, check=True)
    found = list(points(await node.source().poll_now()))
    assert value(found, "racktel.source.problems", reason="too_many_exits") == 1


def test_only_segments_that_look_like_daos_give_the_permission_message():
    if os.geteuid():
        unavailable("root, to become another user")
    script = """if True:
        import os
        from racktel.receivers.daos import read_clients
        os.setgid(65534), os.setuid(65534)
        print(read_clients())"""

    def read():
        return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    sysv.create(5432001 % 2**22, 56, 0o600)
    assert read().stdout == "[]\n"
    sysv.create(100, CLIENT_SEGMENT_BYTES, 0o600)
    assert "1 DAOS shared memory segments; run as the daos_agent user" in read().stderr


async def test_a_node_without_daos_is_skipped_until_a_client_comes(node, tmp_path, monkeypatch):
    monkeypatch.setenv("DAOS_AGENT_DRPC_DIR", str(tmp_path))
    source = node.source(retain="0")
    assert not list(points(await source.poll_now()))
    assert source.pollers[source].absent.startswith("no DAOS agent, client or engine")
    writer = node.writer()
    assert writer.pid in await written(source)
    writer.exit()
    for _ in range(3):
        found = list(points(await source.poll_now()))
    assert value(found, "racktel.daos.exits") == 1


async def test_an_agent_in_another_ipc_namespace_is_noticed(node, tmp_path, monkeypatch):
    monkeypatch.setenv("DAOS_AGENT_DRPC_DIR", str(tmp_path))
    source = node.source()
    await source.poll_now()
    assert not source.stats.errors
    (tmp_path / "daos_agent.sock").touch()
    await source.poll_now()
    assert "--ipc=host" in source.stats.last_error


def test_every_byte_of_1000_short_lived_writers_is_in_the_rollup(processes):
    Path("/proc/sys/kernel/shmmni").write_text("256")  # of this test's namespace, so they run short
    port = free_port()
    collector = processes.racktel(f"""
        receivers:
          daos: {{collection_interval: 1s, retain: 2s, cleanup: true, watch_interval: 50ms}}
        processors: {{rollup: }}
        exporters: {{prometheus: {{endpoint: "127.0.0.1:{port}"}}}}
        service:
          pipelines:
            metrics: {{receivers: [daos], processors: [rollup], exporters: [prometheus]}}
    """)
    subprocess.run([*WRITERS, "swarm", "1000"], cwd=ROOT, check=True, timeout=200)

    def is_over():
        series = parse_exposition(fetch(f"http://127.0.0.1:{port}/metrics"))
        assert sample(series, "racktel_daos_exits_total") == 1000
        assert sample(series, "racktel_daos_processes", kind="exited") == 0
        assert sample(series, WRITTEN, jobid="swarm") == 1000 * 1001 // 2
        return not segments()

    eventually(is_over)
    assert "SYSV" not in Path(f"/proc/{collector.pid}/maps").read_text()
