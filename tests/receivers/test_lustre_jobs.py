"""A Lustre server's `job_stats`, printed as lprocfs_jobstats.c does, into the job store."""

import pytest

from racktel.jobs.ingest.live import Extractor
from racktel.jobs.model import Basis, Coverage
from racktel.jobs.store import JobStore
from racktel.model.batch import Batch
from racktel.model.points import points
from racktel.receivers.lustre_jobs import LustreJobsSource
from racktel.testing import build, poll, value
from tests.job_data import START, record, reports, working

MIB = 2**20


def ost_entry(id, written, began=None):
    start = f"  start_time:      {began}.012345678 secs.nsecs\n" if began else ""
    return (
        f"- job_id:          {id}\n  snapshot_time:   1510782606\n{start}"
        "  read_bytes:      { samples:           0, unit: bytes, min:        0, max:        0, "
        "sum:                0 }\n"
        f"  write_bytes:     {{ samples: {written:11}, unit: bytes, min:  1048576, max:  1048576, "
        f"sum: {written * MIB:16}, sumsq: 9, hist: {{ 1M: {written} }} }}\n"
        f"  write:           {{ samples: {written:11}, unit: usecs, min: 1, max: 9, sum: 77 }}\n"
    )


def mdt_entry(id, renames):
    names = "rename", "samedir_rename"
    lines = (f"  {name}: {{ samples: {renames:11}, unit:  reqs }}\n" for name in names)
    return f"- job_id:          {id}\n" + "".join(lines)


@pytest.fixture
async def server(tmp_path, monkeypatch):
    monkeypatch.setenv("RACKTEL_HOST", "oss1")
    source = build(LustreJobsSource, {"root_path": str(tmp_path), "max_jobs": 3}, "lustre_jobs")
    (poller,) = source._current_pollers(0)
    batches = []

    async def at(seconds, **targets):
        for name, entries in targets.items():
            kind = "mdt" if name.startswith("MDT") else "obdfilter"
            folder = tmp_path / f"proc/fs/lustre/{kind}/scratch-{name}"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "job_stats").write_text("job_stats:\n" + "".join(entries))
        batches.append(await poller.poll(round((START + seconds) * 1e9), 30))
        return [point for point in points(batches[-1]) if point.value is not None]

    at.batches = batches
    yield at
    await source.close()


def written(found):
    own = (one for one in found if one.metric.name == "lustre_job_write_bytes_total")
    return {one.attributes["jobid"]: one.value // MIB for one in own}


def test_other_hosts_are_quiet(tmp_path):
    assert poll(LustreJobsSource, {"root_path": str(tmp_path)}) == []


async def test_counts_only_rise_whatever_the_targets_forget(server):
    assert written(await server(0, OST0000=[ost_entry(7, 100, 1)], OST0001=[])) == {}
    others = [ost_entry('"7:n1"', 5), ost_entry("dd.0", 1), ost_entry("", 2)]
    await server(60, OST0000=[ost_entry(7, 110, 1)], OST0001=others)
    assert written(await server(120)) == {"7": 15, "dd.0": 1, "other": 2}
    found = await server(180, OST0000=[ost_entry(7, 200, 2)], OST0001=[ost_entry("7:n1", 1)])
    assert written(found)["7"] == 216
    assert value(found, "lustre_job_write_samples_total", jobid="7", component="ost") == 216


async def test_invented_ids_take_no_series_from_a_busy_job(server):
    await server(0, OST0000=[])
    for step in 1, 2, 3:
        flood = [ost_entry(f"{step}000{n}", 1) for n in range(2000)]
        found = await server(60 * step, OST0000=[*flood, ost_entry(7, 50 * step)])
    assert len(written(found)) == 4
    assert written(found)["7"] == 150 and written(found)["other"] == 3 * 1998


async def shared_node(server, tmp_path, more=lambda minute: [], has_mds=True):
    """The jobs 7 and 8 of the uid 1000; the first writes 2,100 MiB."""
    metadata = {"MDT0000": []} if has_mds else {}
    await server(-60, OST0000=[], **metadata)
    for minute in range(1, 24):  # the last writes come after the end
        done = min(minute, 21)
        entries = [ost_entry(id, done) for id in ("8.1000", "9.1000")]
        entries += [ost_entry('"7:1000:n1"', 100 * done), *more(minute)]
        metadata = {name: [mdt_entry("8.1000", 1000 * done)] for name in metadata}
        await server(60 * minute, OST0000=entries, **metadata)
    busy = working(4, 4, lambda elapsed: True)
    nodes = [one for id in "78" for one in reports(id, "n1", range(0, 1201, 30), busy, end=1200)]
    store = JobStore(str(tmp_path / "jobs.db"))
    for batch in *server.batches[::-1], *nodes, server.batches[5]:
        store.add_batch(Batch.decode(batch.signal, Extractor().relevant(batch)[0].encode()))
    store.settle()
    store.add_records([record(id, uid=1000) for id in ("7", "8", "10")])
    store.settle()
    return store


async def test_jobs_on_a_shared_node_get_their_own_io(server, tmp_path):
    with await shared_node(server, tmp_path) as store:
        writer, renamer = store.job("7"), store.job("8")
        assert sorted(job.id for job in store.each()) == ["10", "7", "8"]
        assert (writer.hosts, writer.shared, writer.end) == (["n1"], True, START + 1200)
        assert writer.metrics["lustre_write_bytes"] == 2100 * MIB
        assert writer.coverage["lustre_write_bytes"] == Coverage(1.0, Basis.SAMPLES)
        assert renamer.metrics["lustre_write_bytes"] == 21 * MIB
        assert renamer.metrics["lustre_served_requests"] == 21_000
        assert store.timelines(writer)["lustre_served"].values[0, 10] == pytest.approx(100 / 60)


async def test_another_user_cannot_book_io_to_a_job(server, tmp_path):
    chosen = "7", "7.1000", "7.1000.n1", "7.1000." + "n" * 30  # as SLURM_JOB_ID, by the uid 1001
    ids = ["7", *(f"{id}.1001"[:31] for id in chosen)]
    with await shared_node(server, tmp_path, lambda n: [ost_entry(id, n) for id in ids]) as store:
        assert store.job("7").metrics["lustre_write_bytes"] == 2100 * MIB


async def test_targets_that_nobody_watches_lower_the_coverage(server, tmp_path):
    for number, is_active in enumerate("11110"):
        link = tmp_path / f"sys/fs/lustre/osp/scratch-OST000{number}-osc-MDT0000"
        link.mkdir(parents=True)
        (link / "active").write_text(f"{is_active}\n")
    with await shared_node(server, tmp_path) as store:
        coverage = store.job("8").coverage
    assert coverage["lustre_write_bytes"].sampled == coverage["lustre_served_bytes"].sampled == 0.25
    assert coverage["lustre_served_requests"].sampled == 1


async def test_with_no_metadata_server_the_figures_are_estimates(server, tmp_path):
    with await shared_node(server, tmp_path, has_mds=False) as store:
        assert store.job("7").coverage["lustre_write_bytes"].source is Basis.ESTIMATE
