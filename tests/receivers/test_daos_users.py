"""What a user touches: the writer, dump files, the Python API and `racktel daos metrics`."""

import contextlib
import csv
import io
import json
import os
import random
import subprocess
import sys
import threading

import pytest

from racktel.caching import shrink_caches
from racktel.demo.daos_client import SimulatedClient
from racktel.errors import BadData
from racktel.model.points import points
from racktel.receivers.daos import read_clients, read_dumps, read_own, summarise
from racktel.receivers.daos.dump import parse_dump
from racktel.receivers.daos.dump_folders import DumpFolders, read_dump_file
from racktel.receivers.daos.segments import SharedLeaves
from racktel.receivers.daos.source import DaosSource
from racktel.shm import Publisher, sysv
from racktel.testing import build, value
from tests.support import RACKTEL, eventually, racktel

pytestmark = pytest.mark.usefixtures("private_ipc")
DUMP = """name,value,min,max,mean,sample_size,sum,std_dev
7/started_at,Mon May  4 10:00:00 2026
7/55/io/latency/update/1MB,9,2,9,5.000000,3,15,3.605551
7/55/io/latency/fetch/1MB,0
7/pool/p/xferred/update,12345
"""


def python(script):
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout


async def poll(source):
    return [point for point in points(await source.poll_now()) if point.value is not None]


def test_threads_lose_no_count():
    with Publisher() as publisher:
        sizes = publisher.histogram("sizes")

        def work(number):
            publisher.counter(f"own/{number}").add()
            for _ in range(2000):
                sizes.observe(3)

        threads = [threading.Thread(target=work, args=(n,)) for n in range(8)]
        for step in "start", "join":
            for thread in threads:
                getattr(thread, step)()
        metrics = read_own().metrics
    assert (metrics["sizes"].value, metrics["sizes"].stats.samples) == (48_000, 16_000)
    assert len(metrics) == 10 and read_own() is None


def test_forked_workers_count_from_zero_and_leave_only_their_dumps(tmp_path):
    python(f"""if True:
        import multiprocessing, os, threading
        from racktel.shm import Publisher
        publisher = Publisher("a/b", dump_dir={str(tmp_path)!r})
        count = publisher.counter("count")
        count.add(100)
        holder = threading.Thread(target=publisher._store.lock.acquire)
        holder.start(), holder.join()  # as if another thread were counting at the fork
        for amount in 1, 2, None:
            work = (lambda: count.add(amount)) if amount else os.getpid
            worker = multiprocessing.get_context("fork").Process(target=work)
            worker.start(), worker.join()
        publisher._store.lock = threading.RLock()""")
    clients = read_dumps(tmp_path, "a/b")
    assert sorted(client.metrics["count"].value for client in clients) == [1, 2, 100]
    assert len(os.listdir(tmp_path)) == 3 and not sysv.parse_listing(sysv.read_listing())


def test_a_profiler_reads_its_own_process_at_exit():
    script = """if True:
        import atexit
        from racktel.receivers.daos import read_own
        from racktel.shm import Publisher
        atexit.register(lambda: print(read_own().bytes_written))
        Publisher().counter("pool/p/xferred/update").add(42)"""
    assert python(script) == "42\n"


def test_a_segment_left_under_our_pid_is_replaced():
    script = """if True:
        import os
        from racktel.receivers.daos import read_own
        from racktel.shm import Publisher, segment
        if not os.fork():
            segment.SegmentWriter(os.getppid(), "old")
            os._exit(0)
        os.wait()
        with Publisher("new"):
            print(read_own().jobid)"""
    assert python(script) == "new\n"


def test_a_dump_holds_what_the_segment_did(tmp_path):
    with Publisher("job,1", dump_dir=tmp_path) as publisher:
        client = SimulatedClient(publisher)
        for size in 100, 5000, 5000, 5001:
            client.transfer("WRITE", size, size // 7)
        publisher.gauge("depth, now").set(3)
        publisher.gauge("unused", stats=True)
        live = read_own()
    [dumped] = read_dumps(tmp_path)
    assert (dumped.jobid, dumped.started_at) == ("job,1", live.started_at)
    assert dumped.metrics.keys() == live.metrics.keys()
    for path, one in live.metrics.items():
        other = dumped.metrics[path]
        assert (other.type, other.value, other.buckets) == (one.type, one.value, one.buckets), path
        assert not one.stats or other.stats.stddev == pytest.approx(one.stats.stddev)


async def test_each_dump_is_read_once_and_only_when_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("RACKTEL_STATE_DIR", str(tmp_path / "state"))
    settings = {"dump_folders": [str(tmp_path)], "retain": "0", "collection_interval": "24h"}
    source, file = build(DaosSource, settings), tmp_path / "my-job-7.csv"
    file.write_text(DUMP[:-3])
    (tmp_path / "bad-8.csv").write_text("no\n")
    os.mkfifo(tmp_path / "pipe-9.csv")
    await source.start()
    assert value(await poll(source), "racktel.daos.dumps") == 0
    await poll(source)
    assert source.stats.errors == {"bad_dump": 1}
    file.write_text(DUMP)
    found = await poll(source)
    assert value(found, "client_pool_xferred_update", pool="p") == 12345
    assert value(found, "client_io_latency_update_sumsquares") == pytest.approx(101)
    assert value(found, "client_io_latency_fetch_samples") == 0
    assert {p.resource.get("job.id") for p in found} == {"my-job", None}
    assert not [p for p in await poll(source) if p.metric.name.startswith("client")]
    await source.stop()

    restarted = build(DaosSource, settings)
    await restarted.start()
    assert value(await poll(restarted), "racktel.daos.dumps") == 0
    await restarted.stop()


async def test_a_dump_that_stays_cut_gives_its_whole_rows(tmp_path):
    (tmp_path / "j-7.csv").write_text(DUMP[:-3])
    os.utime(tmp_path / "j-7.csv", (1, 1))
    source = build(DaosSource, {"dump_folders": [str(tmp_path)]})
    names = {point.metric.name for point in await poll(source)}
    await source.close()
    assert "client_io_latency_update" in names and "client_pool_xferred_update" not in names
    assert source.stats.errors == {"partial_dump": 1}


async def test_a_client_with_a_segment_and_a_dump_counts_once(tmp_path):
    source = build(DaosSource, {"dump_folders": [str(tmp_path)]})
    with Publisher("both", dump_dir=tmp_path) as publisher:
        publisher.counter("count").add(4)
        await poll(source)
    assert value(await poll(source), "client_count") == 4
    await source.close()


def test_a_dump_that_is_met_first_or_much_later_counts_once(tmp_path):
    dumps = DumpFolders([str(tmp_path / "late")], retain=60)
    (tmp_path / "late").mkdir()
    for pid in 7, 8:
        (tmp_path / f"j-{pid}.csv").write_text(DUMP.replace("\n7/", f"\n{pid}/"))
    seven, eight = (read_dump_file(f"{tmp_path}/j-{n}.csv", SharedLeaves())[0] for n in (7, 8))
    assert dumps.not_dumped([seven]) == [seven]  # as if in memory
    shrink_caches(0)
    for file in tmp_path.glob("*.csv"):
        file.rename(tmp_path / "late" / file.name)
    dumps.scan(pytest.fail)
    assert [one.number for one in dumps.report()] == [8]
    assert dumps.not_dumped([seven, eight]) == [seven]


def test_a_touched_dump_is_old_news_but_a_reused_name_is_not(tmp_path):
    file = tmp_path / "j-7.csv"
    for second, (text, new) in enumerate([(DUMP, 1), (DUMP, 0), (DUMP.replace(":00 ", ":09 "), 1)]):
        file.write_text(text)
        os.utime(file, (second, second))
        dumps = DumpFolders([str(tmp_path)], retain=0)
        dumps.state_file = tmp_path / "state.json"
        dumps.scan(pytest.fail)
        assert dumps.files_read == new


def test_finished_jobs_are_listed_by_the_bytes_they_moved(tmp_path):
    (tmp_path / "a-7.csv").write_text(DUMP)
    (tmp_path / "b-7.csv").write_text(DUMP.replace("12345", "99999"))
    lines = racktel("daos", "metrics", "--dump", str(tmp_path)).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["JOB", "b", "a"]


def test_a_dump_as_an_editor_saves_it(tmp_path):
    (tmp_path / "j-7.csv").write_text(
        "\ufeffLast run\r\n" + DUMP.replace("name", "Name").replace("\n", "\r\n\r\n")
    )
    assert read_dumps(tmp_path / "j-7.csv")[0].bytes_written == 12345
    with pytest.raises(BadData, match="f:5: '1.2E4' is not a whole number"):
        parse_dump(DUMP.replace("12345", "1.2E4"), "f", 7)


def test_damaged_dumps_are_read_or_refused():
    rng, read = random.Random(2), 0
    pieces = [",", "/", "\n", "9" * 30, "-", "nan", "\n7/55/io/latency/fetch/1MB/0_inf,1", ""]
    for _ in range(2000):
        at = rng.randrange(len(DUMP))
        with contextlib.suppress(BadData):
            dump = parse_dump(
                DUMP[:at] + rng.choice(pieces) + DUMP[at + rng.randrange(3) :], "f", 7
            )
            assert len(dump.words) == sum(leaf.words for leaf in dump.leaves)
            read += 1
    assert 100 < read < 2000


@pytest.fixture
def job():
    """Two ranks under a job id that needs quoting; the second is ten times slower."""
    with Publisher('=a,"b"\x1b') as publisher:
        SimulatedClient(publisher).transfer("WRITE", 2**20, 1000)
        python("""if True:
            from racktel.demo.daos_client import *
            publisher = Publisher('=a,"b"\\x1b', retain=True)
            SimulatedClient(publisher).transfer("WRITE", 2**20, 10000)""")
        yield '=a,"b"\x1b'


def test_a_jobs_summary(job):
    summary = summarise(read_clients(job))
    assert (summary.processes, summary.running, summary.bytes_written) == (2, 1, 2**21)
    assert [rank.pid == os.getpid() for rank in summary.slowest] == [False, True]
    assert summary.latencies[0].mean_seconds == pytest.approx(5500 * 1.024e-6)
    shown = racktel("daos", "metrics", "--jobid", job, "--interval", "0.05").stdout
    assert "2.0 MiB" in shown and "write <= 1MB" in shown and "\x1b" not in shown
    missing = racktel("daos", "metrics", "--jobid", "other")
    assert missing.returncode == 1 and "no job 'other'; there are" in missing.stderr


def test_csv_and_json_are_valid(job):
    rows = list(csv.DictReader(io.StringIO(racktel("daos", "metrics", "--csv").stdout)))
    assert {row["jobid"] for row in rows} == {'\'=a,"b"\\x1b'}
    assert not any(None in row or None in row.values() for row in rows)
    assert sum(int(row["value"]) for row in rows if "xferred" in row["name"]) == 2**21
    [found] = json.loads(racktel("daos", "metrics", "--json").stdout)["jobs"]
    assert (found["jobid"], found["summary"]["file_calls"]) == (job, {"WRITE": 2})


def test_watch_shows_a_job_that_starts_later(processes):
    watch = processes.start(*RACKTEL, "daos", "metrics", "--watch", "--interval", "0.05")
    eventually(lambda: "no DAOS client" in watch.log.read_text())
    with Publisher("late") as publisher:
        publisher.counter("pool/p/xferred/fetch").add(2048)
        eventually(lambda: "2.0 KiB" in watch.log.read_text())
