"""Real Slurm accounting and real TACC Stats files."""

import json
from dataclasses import replace
from zoneinfo import ZoneInfo

import pytest

from racktel.jobs.importers.files import Importer
from racktel.jobs.ingest.tacc_messages import TaccMessages
from racktel.jobs.store import JobStore
from tests.support import racktel, shared

SLURM, TACC = shared("hpc", "slurm"), shared("hpc", "tacc")


def load(database, *paths):
    with JobStore(str(database)) as store:
        importer = Importer(store, pytest.fail, zone=ZoneInfo("America/Chicago"))
        for path in paths:
            importer.load(str(path))
            importer.flush()
        store.settle()
        return sorted((replace(job, key=0) for job in store.each()), key=lambda j: (j.id, j.start))


def test_the_stampede_job_reproduces_taccs_values(tmp_path):
    oracle = json.loads((TACC / "stampede-job-1835740-metrics.json").read_text())
    db = "--db", tmp_path / "jobs.db"
    loaded = racktel("jobs", "import", TACC / oracle["file"], "--nominal-ghz", 2.7, *db)
    assert loaded.returncode == 0, loaded.stderr
    job = json.loads(racktel("jobs", "show", oracle["job"], "--json", *db).stdout)
    assert (job["start"], job["end"], job["nodelist"]) == (
        oracle["begin"],
        oracle["end"],
        oracle["host"],
    )
    found = {name: job["metrics"][name] for name in oracle["metrics"]}
    assert len(found) == 21 and found == pytest.approx(oracle["metrics"], rel=1e-9)
    assert job["metrics"]["avg_fabricbw"] == pytest.approx(230.6, abs=0.05)
    assert job["findings"] == []


@pytest.mark.parametrize(
    "name, runtimes",
    [
        (
            "stampede-1.0.5-1380603606.txt.gz",
            {"1830387": 8454, "1835740": 8255, "1836440": 30, "1836456": 14},
        ),
        ("nehalem-2.0.0-1414794601.txt", {"20": 19.4}),
        ("hikari-2.3.3-1512058300.txt", {"1": 69.2}),
        ("local-file-mode.txt", {"4242": 4.1}),
        ("local-daemon.txt", {"4242": 7, "4243": 3, "4244": 3}),
    ],
)
def test_raw_files(tmp_path, name, runtimes):
    jobs = load(tmp_path / "jobs.db", TACC / name)
    assert {job.id: round(job.runtime, 1) for job in jobs} == runtimes
    for job in jobs:  # a missed wrap, a restart at a begin or an erratic counter would show here
        assert 0 <= job.metrics["cpu_efficiency"] <= 102
        assert 0.2 < job.metrics.get("avg_cpi", 1) < 20
    assert load(tmp_path / "jobs.db", TACC / name) == jobs


def test_daemon_messages_equal_the_file_made_of_them(tmp_path):
    messages = TaccMessages()
    with JobStore(str(tmp_path / "live.db")) as store:
        for line in (TACC / "local-amqp-messages.jsonl").read_text().splitlines():
            store.add_batch(messages.decode(json.loads(line)["body"].encode()))
    assert load(tmp_path / "live.db") == load(tmp_path / "file.db", TACC / "local-daemon.txt")


def test_local_times_epochs_and_json_agree(tmp_path):
    local = load(tmp_path / "1.db", SLURM / "sacct-steps-duplicates.txt")
    assert len(local) == 17
    assert local == load(tmp_path / "2.db", SLURM / "sacct-steps-duplicates-epoch.txt")
    for ours, theirs in zip(load(tmp_path / "3.db", SLURM / "sacct.json"), local, strict=True):
        lacking = {"uid": theirs.uid, "cancelled_by": theirs.cancelled_by, "cluster": ""}
        if theirs.id == "1002":  # its JSON wrongly says 0
            lacking["exit_code"] = ours.exit_code or "3:0"
            assert [finding.code for finding in ours.findings] == ["failed"]
            assert "exit code 3" in theirs.findings[0].evidence
            lacking["findings"] = theirs.findings
        assert replace(ours, metrics=theirs.metrics, **lacking) == theirs
        used = theirs.metrics.get("cpu_seconds", 0)
        assert ours.metrics.get("cpu_seconds", 0) == pytest.approx(used, abs=0.004)
        assert ours.metrics.get("max_rss") == theirs.metrics.get("max_rss")


def test_all_accounting_merges_in_either_order(tmp_path):
    files = sorted(path for path in SLURM.glob("sacct*") if "dst" not in path.name)
    jobs = load(tmp_path / "1.db", *files)
    backwards = load(tmp_path / "2.db", *reversed(files))
    assert [replace(job, metrics={}) for job in jobs] == [replace(j, metrics={}) for j in backwards]
    by_id = {job.id: job for job in jobs}
    assert (len(jobs), len(by_id)) == (20, 19)
    assert [by_id[id].name for id in ("1001", "1017", "1018")] == [
        "a|b c",
        "naïve `q`,x",
        "two\nlines",
    ]
    assert [by_id[id].raw_id for id in ("1004_0", "1004_7", "1007+1")] == ["1009", "1004", "1008"]
    assert (by_id["1013"].state, by_id["1013"].cancelled_by, by_id["1013"].hosts) == (
        "CANCELLED",
        "5002",
        [],
    )
    assert by_id["1016"].running and by_id["1005_[1,3,5,7,9%2]"].state == "PENDING"


def test_the_end_of_summer_time(tmp_path):
    jobs = load(tmp_path / "jobs.db", SLURM / "sacct-dst-fold.txt")
    assert [job.runtime for job in jobs] == [6, 61]
