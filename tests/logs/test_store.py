import asyncio
import contextlib
import json
import os
import pwd
import random
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from racktel.cli.main import main
from racktel.errors import RacktelError
from racktel.exporters.job_store import JobStoreExporter
from racktel.exporters.log_store import LogStoreExporter
from racktel.extensions.portal import Portal
from racktel.jobs.node.presence import LocalRun
from racktel.jobs.records import Record
from racktel.logs import marks
from racktel.model.attributes import ValueMap
from racktel.model.logs import LogRecord, log_batch
from racktel.model.resource import Resource
from racktel.processors.log_labels import LogLabelsProcessor
from racktel.testing import build
from tests import collector
from tests.log_records import records, until
from tests.support import RACKTEL, eventually, free_port, racktel, unavailable

NOW = int(time.time())


def batch(resource, *items, origin=None):
    """Each item is a LogRecord, or just its body."""
    listed = (one if isinstance(one, LogRecord) else LogRecord(one) for one in items)
    return log_batch("test", ((Resource.of(resource), r) for r in listed), NOW * 10**9, origin)


def ago(seconds):
    return (NOW - seconds) * 10**9


@contextlib.asynccontextmanager
async def keeping(**keys):
    store = build(LogStoreExporter, keys)
    await store.start()
    store.keep = lambda one: store.send(store.before_queue(one))
    try:
        yield store
    finally:
        await store.stop()


def logs(*arguments, status=0):
    result = CliRunner().invoke(main, ["logs", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def messages(*arguments):
    return [json.loads(line)["message"] for line in logs("--json", *arguments).splitlines()]


def folder():
    return Path(os.environ["RACKTEL_STATE_DIR"], "logs/default")


async def test_records_are_found_by_host_job_time_severity_and_text():
    journal = ValueMap((("MESSAGE", "c: Lustre timeout"), ("PRIORITY", "4")))
    async with keeping() as store:
        late = LogRecord("d", ago(10), 0, "Error", (("job.id", 8),))
        await store.keep(batch({"host.name": "N1.site"}, late, LogRecord("a", ago(7200), 9)))
        await store.keep(batch({"host.name": "n2", "job.id": "7"}, LogRecord("b%", ago(60), 21)))
        await store.keep(batch({"host.name": "n3"}, LogRecord(journal, ago(30))))
    for arguments, wanted in {
        "": "abcd",
        "--host n1": "ad",
        "--host n[2-3].site": "bc",
        "--job 7 --job 8": "bd",
        "--job 7' --host n2": "",
        "--since 1h": "bcd",
        f"--since {NOW - 60} --until {NOW - 30}": "bc",
        "--severity warning": "bcd",
        "--severity ERROR": "bd",
        "--text lustre": "c",
        "--text %": "b",
        "--grep ^[ad]$": "ad",
        "-n 2": "cd",
        "-n 2 --host n1 --tier default": "ad",
        "-n 0": "",
    }.items():
        assert "".join(text[0] for text in messages(*arguments.split())) == wanted, arguments
    for wrong in "--severity=loud", "--grep=(", "--since=soon", "--host=n[1-":
        assert "racktel: " in logs(wrong, status=2)
    assert "sacct -X -n -j 7_2 -o JobIDRaw" in logs("--job=7_2")
    assert "keeps logs" in logs("--tier=other", status=1)


async def test_order_holds_over_many_pages_of_overlapping_blocks():
    dice = random.Random(1)
    times = dice.sample(range(100_000), 2400)
    parts = [
        part
        for n in range(0, len(times), 2)
        for part in batch({"n": n}, *(LogRecord(str(t), ago(t)) for t in times[n : n + 2])).parts
    ]
    async with keeping() as store:
        await store.keep(batch({}).with_parts(parts))
    wanted = [str(seconds) for seconds in sorted(times, reverse=True)]
    assert messages() == wanted
    assert messages("-n", "2200") == wanted[-2200:]


async def test_a_message_cannot_steer_the_terminal_or_pass_for_another():
    async with keeping() as store:
        await store.keep(batch({"host.name": "n1", "service.name": "[kernel]"}, "\x1b[2Ja\nb\r"))
    assert logs().partition(" ")[2] == "n1 kernel: \\x1b[2Ja\n    b\\r\n"


FLOODS = {
    "host": lambda n: ({"host.name": "n2"}, (), "10.0.0.1"),
    "job": lambda n: ({"host.name": "n1", "job.id": "9", "service.name": f"s{n}"}, (), "10.0.0.1"),
    "file": lambda n: ({"host.name": "n1"}, (("log.file.path", "/flood"),), "10.0.0.1"),
    "peer under many names": lambda n: ({"host.name": f"fake{n}"}, (), "10.0.0.2"),
}


@pytest.mark.parametrize("flood", FLOODS)
async def test_a_flood_pushes_out_only_its_own_logs(flood):
    dice = random.Random(2)
    quiet = [f"quiet {dice.randbytes(1000).hex()}" for _ in range(100)]
    async with keeping(max_bytes="1MiB") as store:
        await store.keep(batch({"host.name": "n1"}, *quiet, origin={"client.address": "10.0.0.1"}))
        for number in range(100):
            resource, attributes, peer = FLOODS[flood](number)
            noise = LogRecord(f"{number} {dice.randbytes(40_000).hex()}", attributes=attributes)
            await store.keep(batch(resource, noise, origin={"client.address": peer}))
        assert sum(file.stat().st_size for file in folder().iterdir()) < 2.5 * 2**20
    assert (folder() / "logs.db").stat().st_size <= 2**20
    assert messages("--text", "quiet") == quiet
    assert 15 < len(messages()) - len(quiet) < 25


async def test_a_source_for_each_record_does_not_multiply_a_large_resource():
    lines = [LogRecord("x", attributes=(("log.file.name", str(n)),)) for n in range(3000)]
    async with keeping() as store:
        await store.keep(batch({"large": os.urandom(100_000).hex()}, *lines))
    assert (folder() / "logs.db").stat().st_size < 2**20
    assert len(logs().splitlines()) == 3000


async def test_age_counts_from_arrival_and_frees_the_disk():
    async with keeping(max_age="1s") as store:
        future = LogRecord(os.urandom(500_000).hex(), ago(-86400))
        await store.keep(batch({}, future))
        await until(lambda: not messages())
    assert (folder() / "logs.db").stat().st_size < 100_000


async def test_a_damaged_store_is_set_aside_and_a_newer_one_refused():
    folder().mkdir(parents=True)
    (folder() / "logs.db").write_bytes(b"not a database" * 1000)
    async with keeping() as store:
        await store.keep(batch({}, "anew"))
    assert messages() == ["anew"]
    assert (folder() / "logs.db.damaged").exists()
    with contextlib.closing(sqlite3.connect(folder() / "logs.db")) as database:
        database.execute("PRAGMA user_version = 2")
    assert "newer release" in logs(status=1)
    async with keeping() as store:
        with pytest.raises(RacktelError, match="newer release"):
            await store.keep(batch({}, "refused"))


def as_nobody(*arguments):
    """The interpreter may lie where that user cannot read, so all is imported first."""
    if os.geteuid():
        unavailable("root, to act as another user")
    code = """import os, sys, racktel.cli.logs, racktel.cli.tap, racktel.engine.tap
import encodings.ascii, heapq, racktel.logs.showing, racktel.logs.store.access
import racktel.logs.store.search, racktel.model.patterns
from racktel.cli.main import main
main.get_command(None, sys.argv[1])
os.setgid(65534); os.setuid(65534); main()"""
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


async def test_a_user_reads_only_what_their_own_jobs_wrote():
    user, jobs = pwd.getpwuid(65534).pw_name, build(JobStoreExporter, name="job_store")
    jobs.context.section = "exporters"
    runs = ("5", user, 9000), ("5", "other", 3000), ("6", "other", 9000)
    jobs.store.add_records(
        [Record(id, user=u, submit=NOW - t, start=NOW - t, end=NOW - t + 600) for id, u, t in runs]
    )
    async with keeping() as store:
        store.context.components = [jobs]
        for resource, text, age in [
            ({"job.id": "5"}, "theirs, by accounting", 8900),
            ({"job.id": "1", marks.USER: user}, "theirs, by the node", 10),
            ({"job.id": "1", marks.USER: user, marks.INFERRED: True}, "the node's", 10),
            ({"job.id": "5"}, "the id was used again", 2900),
            ({"job.id": "5", marks.USER: "other"}, "the node knows better", 8900),
            ({"job.id": "6"}, "another's", 8900),
            ({marks.USER: user}, "no job", 10),
        ]:
            await store.keep(batch(resource, LogRecord(text, ago(age))))
        done = await asyncio.to_thread(as_nobody, "logs", "--json")
    await jobs.stop()
    seen = [json.loads(line)["message"] for line in done.stdout.splitlines()]
    assert seen == ["theirs, by accounting", "theirs, by the node"], done.stderr
    assert "Only the logs of jobs that you may see" in done.stderr
    assert [path.stat().st_mode & 0o077 for path in (folder(), folder() / "logs.db")] == [0, 0]
    assert len(messages()) == 7
    async with keeping(job_owners_read=False, administrators=[user]):
        assert len((await asyncio.to_thread(as_nobody, "logs")).stdout.splitlines()) == 7
    async with keeping(job_owners_read=False):
        done = await asyncio.to_thread(as_nobody, "logs")
    assert (done.returncode, "only for its administrators" in done.stderr) == (1, True)


async def test_the_portals_leaders_and_administrators_read_logs_too():
    user, jobs = pwd.getpwuid(65534).pw_name, build(JobStoreExporter, name="job_store")
    jobs.context.section = "exporters"
    runs = ("5", "physics", 9000), ("5", "art", 3000), ("6", "art", 9000)
    jobs.store.add_records(
        [
            Record(id, user="other", account=a, submit=NOW - t, start=NOW - t, end=NOW - t + 600)
            for id, a, t in runs
        ]
    )
    async with keeping() as store:
        for resource, text, age in [
            ({"job.id": "5", marks.USER: "other"}, "their account's", 8900),
            ({"job.id": "5", marks.USER: "other"}, "the id was used again", 2900),
            ({"job.id": "5", marks.USER: "third"}, "another's run", 8900),
            ({"job.id": "6"}, "another account's", 8900),
        ]:
            await store.keep(batch(resource, LogRecord(text, ago(age))))

        async def seen_with(**settings):
            portal = build(Portal, {"munge": {"enabled": True}} | settings)
            store.context.components = [jobs, portal]
            done = await asyncio.to_thread(as_nobody, "logs", "--json")
            return [json.loads(line)["message"] for line in done.stdout.splitlines()]

        assert await seen_with(leaders={"physics": [user]}) == ["their account's"]
        assert len(await seen_with(administrators=["uid:65534"])) == 4
    await jobs.stop()


class Jobs:
    def job_runs(self):
        return [LocalRun("1", "ann", NOW - 900, NOW - 100), LocalRun("2", "bo", NOW - 500, None)]


def labelled(one, root="/"):
    processor = build(LogLabelsProcessor, {"root_path": str(root)})
    processor.context.components = [Jobs()]
    processor.validate()
    processor.context.outlet.offer(processor.process(one))
    return {record.body: record.resource for record in records(processor)}


def test_logs_get_the_job_that_is_known(tmp_path):
    ann, bo = {"job.id": "1", "job.user": "ann"}, {"job.id": "2", "job.user": "bo"}
    cgroup = "/system.slice/slurmstepd.scope/job_1/step_0/user/task_0"
    by_time = [LogRecord(str(age), ago(age)) for age in (1000, 700, 300, 50)]
    in_journal = LogRecord("journal", ago(300), attributes=(("journald._SYSTEMD_CGROUP", cgroup),))
    assert labelled(batch({}, *by_time, in_journal)) == {
        "1000": {},
        "700": ann | {"job.inferred": True},
        "300": {},
        "50": bo | {"job.inferred": True},
        "journal": ann,
    }
    assert labelled(batch({"job.id": "1", "job.user": "bo"}, "named")) == {"named": ann}
    assert labelled(batch({"host.name": "switch9"}, "far")) == {"far": {"host.name": "switch9"}}
    (tmp_path / "proc/41").mkdir(parents=True)
    (tmp_path / "proc/41/cgroup").write_text(f"0::{cgroup}\n")
    old = LogRecord("j", ago(300), attributes=(("journald._SYSTEMD_CGROUP", "/sshd.service"),))
    assert labelled(batch({"process.pid": 41}, old), tmp_path) == {"j": {"process.pid": 41}}
    assert labelled(batch({"process.pid": 41}, "p"), tmp_path) == {"p": ann | {"process.pid": 41}}
    inside = {"process.pid": 41, "container.id": "c0ffee"}
    assert labelled(batch(inside, LogRecord("c", ago(300))), tmp_path) == {"c": inside}


def test_only_the_kernels_reader_can_mark_a_line_as_the_kernels():
    text = "oom-kill:constraint=CONSTRAINT_MEMCG,task_memcg=/slurm/uid_5/job_1/step_0,task=a,pid=9"
    line, mark = LogRecord(text, ago(300)), {marks.WRITER: "kernel"}
    real = labelled(batch(mark, line, origin=marks.FROM_KERNEL_LOG))
    assert real == {text: mark | {"job.id": "1", "job.user": "ann"}}
    assert labelled(batch(mark, line, origin={"metadata.receiver": "kernel_log"})) == {text: {}}


@pytest.mark.parametrize("tier", ["node", "cluster"])
def test_a_tier_with_nowhere_to_send_logs_keeps_them(processes, tmp_path, tier):
    address = f"127.0.0.1:{free_port()}"
    env = {"RACKTEL_OTLP_GRPC": "127.0.0.1:0", "RACKTEL_PROMETHEUS": "127.0.0.1:0"}
    env |= {"RACKTEL_OTLP_HTTP": address, "RACKTEL_ROOT": tmp_path}
    running = processes.racktel(tier, env=env)

    def send(text):
        assert collector.post(f"http://{address}/v1/logs", batch({}, text).encode()) == 200

    assert logs() == ""
    send("first")
    follower = processes.start(*RACKTEL, "logs", "--follow")
    eventually(lambda: "first" in follower.log.read_text())
    send("second")
    running.kill()
    eventually(lambda: "second" in follower.log.read_text())
    assert len(follower.log.read_text().splitlines()) == 2
    assert messages() == ["first", "second"]
    with contextlib.closing(sqlite3.connect(folder().parent / tier / "logs.db")) as database:
        assert database.execute("SELECT peer FROM shares").fetchall() == [("127.0.0.1",)]


def test_the_node_keeps_the_kernels_lines_and_believes_no_senders_mark(processes, tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/kmsg").touch()
    address = f"127.0.0.1:{free_port()}"
    env = {"RACKTEL_OTLP_GRPC": "127.0.0.1:0", "RACKTEL_PROMETHEUS": "127.0.0.1:0"}
    env |= {"RACKTEL_OTLP_HTTP": address, "RACKTEL_ROOT": tmp_path, "RACKTEL_KERNEL_LOG": "on"}
    processes.racktel("node", env=env)
    (tmp_path / "dev/kmsg").write_text("3,7,1,-;real\n")
    forged = batch({marks.WRITER: "kernel"}, "forged").encode()
    assert collector.post(f"http://{address}/v1/logs", forged) == 200
    assert eventually(lambda: logs("--text=real")).endswith(" ERROR [kernel]: real\n")
    assert logs("--text=forged").endswith(" test: forged\n")


@pytest.mark.parametrize(("tier", "name"), [("node", "CLUSTER"), ("cluster", "BACKEND")])
def test_a_tier_that_forwards_logs_keeps_none(tier, name):
    done = racktel("validate", tier, env=os.environ | {f"RACKTEL_{name}": "http://127.0.0.1:9"})
    assert f"log_store: RACKTEL_{name} is set" in done.stdout + done.stderr


def test_what_is_not_configured_is_not_loaded():
    code = """import sys
from racktel.engine.daemon import Service, load_config, read_configs
Service(load_config(read_configs([sys.argv[1]])))
print(*sys.modules)"""
    for tier, unwanted in ("sidecar", ("racktel.logs",)), ("node", ("racktel.logs.operators",)):
        loaded = subprocess.check_output([sys.executable, "-c", code, tier], text=True).split()
        unwanted += "racktel.receivers.filelog", "racktel.receivers.journald"
        assert [name for name in loaded if name.startswith(unwanted)] == []
