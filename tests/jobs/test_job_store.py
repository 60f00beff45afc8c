"""The job store. Every test runs on SQLite and on a real PostgreSQL."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from racktel.errors import ConfigError, RacktelError
from racktel.exporters.job_store import JobStoreExporter
from racktel.jobs.analysis.analyse import SILENT_SECONDS
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.model import JobFilter
from racktel.jobs.records import Record
from racktel.jobs.storage import queries, schema
from racktel.jobs.storage.retention import note_silence
from racktel.jobs.store import JobStore
from racktel.jobs.tracks import BUCKETS, Track
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.testing import build
from tests.job_data import GIB, START, batch, job_batches, postgres, reports, stored, working
from tests.support import eventually


@pytest.fixture(scope="module")
def new_postgres():
    with postgres() as new_database:
        yield new_database


@pytest.fixture(params=["sqlite", "postgresql"])
def new_url(request, tmp_path):
    if request.param == "postgresql":
        return request.getfixturevalue("new_postgres")
    names = iter(range(100))
    return lambda: f"sqlite:///{tmp_path}/{next(names)}.db"


@pytest.fixture
def store(new_url):
    with JobStore(new_url()) as opened:
        yield opened


def record(id="7", **fields):
    usual = {"raw_id": id, "user": "user1", "state": "COMPLETED", "nodelist": "n[1-2]", "nodes": 2}
    times = {"submit": START - 60, "start": START, "end": START + 1200, "exact_times": True}
    return Record(id, **usual | times | fields)


def contents(store):
    return [
        (
            replace(job, key=0),
            job.coverage,
            {
                name: (t.hosts, t.times.tobytes(), t.values.tobytes())
                for name, t in store.timelines(job).items()
            },
        )
        for job in store.each()
    ]


def rows_in(store, table):
    with store.database.reading() as connection:
        return connection.execute(table.select()).all()


def test_a_job_shows_while_it_runs_and_after_it_ends(store):
    batches = job_batches(hosts=["n1.example.org"], resource={"racktel.simulated": True})
    job = stored(store, batches[:21])
    assert (job.state, job.runtime, job.end, job.user, job.uid) == (
        "RUNNING",
        600,
        None,
        "user1",
        1000,
    )
    assert store.overview()[1:] == (1, 1, 0)
    ended = stored(store, batches[21:])
    assert (ended.key, ended.state, ended.end) == (job.key, "ENDED", START + 1200)
    assert ended.simulated and ended.hosts == ["n1"]
    assert ended.metrics["cpu_seconds"] == pytest.approx(15.5 * 1200)
    assert ended.metrics["cpu_efficiency"] == pytest.approx(100 * 15.5 / 16)
    assert (ended.metrics["mem_hwm"], ended.metrics["memory_efficiency"]) == (8, 25)
    cpu = store.timelines(ended)["cpu"]
    assert cpu.values == pytest.approx(np.full((1, 40), 15.5))
    assert cpu.times[-1] == START + 1200
    assert [host.name for host in store.overview().hosts] == ["n1"]


def test_duplicate_late_and_shuffled_data_give_the_same_job(new_url):
    chance = random.Random(1)
    batches = job_batches(
        steps=500,
        interval=7,
        cores=lambda host, share: chance.uniform(0, 16),
        memory=lambda host, share: chance.uniform(1, 20) * GIB,
    )
    with JobStore(new_url()) as clean, JobStore(new_url()) as messy:
        clean.add_records([record(end=START + 3500)])
        stored(clean, batches)
        mess = batches + chance.sample(batches, 300)
        chance.shuffle(mess)
        for first in range(0, len(mess), 150):
            stored(messy, mess[first : first + 150])
            if first == 450:
                messy.add_records([record(end=START + 3500)])
        messy.add_records([record(end=None, state="RUNNING")])
        messy.settle()
        assert len(contents(clean)) == 1
        assert contents(messy) == contents(clean)


def test_thinning_bounds_the_size_and_keeps_totals_and_peaks(store):
    def memory(host, share):
        return 31 * GIB if share == 0.3335 else GIB

    job = stored(store, job_batches(hosts=["n1"], steps=2000, interval=1, memory=memory))
    (row,) = rows_in(store, schema.tracks)
    assert np.bincount(Track.unpack(row.data).index).max() <= BUCKETS + 3
    assert len(store.timelines(job)["memory"].times) <= BUCKETS + 2
    assert job.metrics["cpu_seconds"] == pytest.approx(31_000)
    assert job.metrics["mem_hwm"] == 31
    assert not rows_in(store, schema.inbox)


def test_replicas_write_at_once(new_url):
    url, batches = new_url(), [b for id in "789" for b in job_batches(id, steps=12)]

    def replica(number):
        with JobStore(url) as own:
            for first in range(number * 4, len(batches), 12):
                stored(own, batches[first : first + 6])
                own.add_records([record(id, end=START + 360) for id in "789"])
            own.settle()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(replica, range(3)))
    with JobStore(url) as store:
        found = {job.id: job.metrics["cpu_seconds"] for job in store.each()}
        assert found == dict.fromkeys("789", pytest.approx(2 * 15.5 * 360))
        assert store.overview().jobs == 3


@pytest.mark.parametrize("accounting_first", [True, False])
def test_an_array_task_joins_its_samples_by_raw_id(store, accounting_first):
    records = [record("4_2", raw_id=""), record("4_2", raw_id="7", cluster="c", name="a\nb")]
    if accounting_first:
        store.add_records(records)
    stored(store, job_batches())
    store.add_records(records)
    store.settle()
    (job,) = store.each()
    assert (job.id, job.cluster, job.name, job.wait) == ("4_2", "c", "a\nb", 60)
    assert job.metrics["avg_cpuusage"] == pytest.approx(15.5)
    assert store.job("7") == store.job("4_2") == store.search(JobFilter(host="n2")).jobs[0]


def test_a_requeued_id_has_a_run_for_each_start_and_clusters_stay_apart(store):
    first = job_batches(steps=10, cores=lambda *_: 4, resource={"cluster.name": "a"})
    again = job_batches(steps=10, start=START + 308, resource={"cluster.name": "a"})
    other = job_batches(steps=10, start=START + 9, hosts=["n1"], resource={"cluster.name": "b"})
    stored(store, again + other)
    stored(store, first)
    found = [(j.cluster, j.start - START, j.metrics["avg_cpuusage"]) for j in store.runs("7")]
    assert found == [
        ("a", 308, pytest.approx(15.5, 1e-4)),
        ("b", 9, pytest.approx(15.5, 1e-4)),
        ("a", 0, pytest.approx(4, 1e-4)),
    ]
    assert store.job("7", "b").nodes == 1


def test_a_restarted_collector_and_a_bmc_elsewhere_belong_to_the_same_run(store):
    batches = job_batches(hosts=["n1"], resource={"cluster.name": "a"})
    about = {"host.name": "n1", "job.id": "7"}
    batches.append(batch(about, START + 500, {"job.start_time": START + 499}))
    watts = {"redfish_power_powercontrol_power_consumed_watts": 300}
    batches += [batch(about, START + elapsed, watts) for elapsed in range(0, 1500, 60)]
    stored(store, batches)
    (job,) = store.each()
    assert (job.start, job.runtime) == (START, 1200)
    assert job.metrics["energy_kwh"] == pytest.approx(0.1)


@pytest.mark.parametrize("few", [3, 30_000])
def test_search(store, monkeypatch, few):
    monkeypatch.setattr(queries, "_FEW", few)  # both ways of using the indexes
    store.add_records(
        [
            record(
                str(n),
                user=f"u'{n % 2}%",
                queue="gpu" if n == 3 else "cpu",
                account=f"a{n % 5}",
                state="TIMEOUT" if n == 4 else "COMPLETED",
                start=START + 100 * n,
                end=START + 110 * n,
                nodelist=f"n[1-{n}]",
                nodes=n,
            )
            for n in range(1, 11)
        ]
    )

    def ids(order="start", **conditions):
        return [int(job.id) for job in store.search(JobFilter(**conditions), order=order).jobs]

    assert ids(user="u'1%", queue="cpu") == [1, 5, 7, 9]
    assert ids(account="a0") == [5, 10]
    assert ids(state="timeout") == ids(with_findings=True) == [4]
    assert ids(host="N9.example.org", order="-nodes") == [10, 9]
    assert ids(since=START + 325, until=START + 550) == [3, 4, 5]
    assert ids(ranges={"runtime": (20, 60), "nodes": (None, 5)}) == [2, 3, 4, 5]
    assert ids(order="avg_cpi") == [*range(1, 11)]
    page = store.search(limit=3, offset=8)
    assert ([job.id for job in page.jobs], page.total, page.more) == (["2", "1"], 10, False)
    histograms = store.histograms(JobFilter(user="u'0%"))
    assert [(h.signal.name, sum(h.counts)) for h in histograms] == [
        ("runtime", 5),
        ("nodes", 5),
        ("wait", 5),
    ]
    with pytest.raises(ConfigError, match="did you mean `mem_hwm`"):
        ids(ranges={"memhwm": (1, 2)})


def test_retention_takes_timelines_first_and_then_everything(store):
    stored(store, job_batches() + job_batches("8", start=START + 2000, steps=5))
    assert store.expire(0, START + 1500) == 0
    assert store.job("7").metrics and not store.timelines(store.job("7"))
    assert store.expire(START + 1500, 0) == 1
    assert not store.job("7") and store.timelines(store.job("8"))
    assert store.expire(time.time(), 0) == 1
    assert not any(rows_in(store, t) for t in (schema.tracks, schema.timelines, schema.job_hosts))


def test_a_job_whose_nodes_fall_silent_is_no_longer_running(store):
    assert stored(store, job_batches(ended=False)).running
    note_silence(store.database, time.time() + SILENT_SECONDS)
    assert store.job("7").state == "UNKNOWN"


async def test_the_exporter_keeps_jobs_up_to_date_and_counts_what_it_cannot_use(new_url):
    url = new_url()
    exporter = build(JobStoreExporter, {"url": url, "retention": "30d"})
    exporter.store.add_records([record("1", start=START - 86400 * 40, end=START - 86400 * 39)])
    await exporter.start()
    about = {"host.name": "n1", "job.id": "7"}
    odd = [
        batch(about, START + 5, {"job.cpu.time": np.nan, "job.end_time": 1e300}),
        batch({"host.name": "idle"}, START, {"mem_used": 1}),
        batch({"host.name": "n1", "job.id": "n1-4711"}, START, {"client_pool_xferred_fetch": 1}),
        batch({"host.name": "n1", "job.id": "dfuse"}, START, {"client_pool_xferred_fetch": 1}),
        batch(about, START, {("job.info", ("name", "nul\0")): 1}),
    ]
    await exporter.send(Batch.decode(Signal.METRICS, Batch.join(job_batches() + odd).encode()))
    with JobStore(url) as store:
        await asyncio.to_thread(eventually, lambda: [job.id for job in store.each()] == ["7"])
        await exporter.stop()
        assert (store.job("7").runtime, store.job("7").name) == (1200, "nul\ufffd")
        assert [host.name for host in store.overview().hosts] == ["idle", "n1", "n2"]
    assert exporter.stats.dropped == {("unusable", Signal.METRICS): 2}
    assert not exporter.stats.errors


async def test_a_database_that_is_down_is_retried_and_its_password_stays_secret(tmp_path):
    exporter = build(JobStoreExporter, {"url": f"postgresql://me:hunter2@/x?host={tmp_path}"})
    await exporter.start()
    with pytest.raises(RacktelError, match="job store postgresql://me") as refusal:
        await exporter.send(job_batches()[0])
    await exporter.stop()
    assert "hunter2" not in str(refusal.value) + exporter.stats.last_error


class Meddling(Rules):
    """Runs `meddle` in the middle of the first analysis, as another replica might."""

    def __init__(self, meddle):
        super().__init__()
        self.meddle = meddle

    def findings(self, *arguments, **named):
        meddle, self.meddle = self.meddle, lambda: None
        meddle()
        return super().findings(*arguments, **named)


def test_analysis_holds_no_lock_and_never_overwrites_a_newer_result(new_url):
    url, batches = new_url(), job_batches(hosts=("n1",))
    with JobStore(url) as other:

        def finish():
            other.add_records([record(name="late")])
            stored(other, batches[10:])

        with JobStore(url, rules=Meddling(finish)) as slow:
            job = stored(slow, batches[:10])
        with JobStore(new_url()) as alone:
            expected = stored(alone, batches)
        assert (job.name, job.last_seen) == ("late", expected.last_seen)
        assert (
            stored(other, batches[:1]).metrics["avg_cpuusage"] == expected.metrics["avg_cpuusage"]
        )


def test_accounting_is_analysed_without_the_lock_too(new_url):
    url = new_url()
    with JobStore(url) as other:
        meddling = Meddling(lambda: other.add_records([record(name="first", account="a9")]))
        with JobStore(url, rules=meddling) as slow:
            assert slow.add_records([record(name="second", account="")]) == 0
        assert [(job.name, job.account) for job in other.each()] == [("second", "a9")]


@pytest.mark.parametrize(("before", "seconds"), [(0, 4 * 600), (10**6, 3.9 * 600)])
def test_more_cpu_time_than_the_node_has_gives_way_to_the_nodes_own(store, before, seconds):
    """As a node of the first release reports if its hooks read another /proc."""
    node = {("cpu_usage_user", ("cpu", "cpu-total")): 48.75, "system_n_cpus": 8}
    values = working(4, 8, more=lambda elapsed: node | {"job.cpu.time": before + 4 * elapsed})
    job = stored(store, reports("7", "n1", range(0, 601, 30), values, end=600))
    assert job.metrics["cpu_seconds"] == pytest.approx(seconds)


def test_impossible_cpu_time_is_absent_on_a_node_of_unknown_size(store):
    values = working(4, 8, more=lambda elapsed: {"job.cpu.time": 10**8 + 4 * elapsed})
    job = stored(store, reports("7", "n1", range(0, 601, 30), values, end=600))
    assert "cpu_seconds" not in job.metrics and job.verdict == "too_little_seen"


@pytest.mark.parametrize(
    "node_cpus",
    [lambda elapsed: 16 if elapsed < 500 else 2, lambda _: 2],
    ids=["CPUs go offline", "the collector's container shows two"],
)
@pytest.mark.parametrize("interval", [30, 600])
def test_true_cpu_time_stands_though_the_node_shows_fewer_cpus(store, node_cpus, interval):
    def more(elapsed):
        return {"system_n_cpus": node_cpus(elapsed), ("cpu_usage_user", ("cpu", "cpu-total")): 1}

    moments = sorted({5, *range(0, 601, interval)})
    job = stored(store, reports("7", "n1", moments, working(12, 1, more=more), end=600))
    assert job.metrics["cpu_seconds"] == 12 * 600
