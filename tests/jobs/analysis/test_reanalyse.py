"""Today's rules over stored jobs."""

import json

import pytest

from racktel.jobs.analysis.analyse import analyse_summary
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.analysis.findings.waste import FewCoresSettings
from racktel.jobs.analysis.hours import hours_of
from racktel.jobs.model import Finding, Job, Severity
from racktel.jobs.storage import schema
from racktel.jobs.store import JobStore
from tests.job_data import START, codes, job_batches, record, stored
from tests.jobs.analysis.test_attribution import visited
from tests.jobs.test_job_store import Meddling, contents
from tests.support import racktel

STRICT = Rules({"few_cores": FewCoresSettings(low_share=0.99)})


def reanalysed(store, rules=None):
    with JobStore(store.database.name, rules=rules) as own:
        return [new.id for step in own.reanalyse(own.keys()) for _, new in step.changes]


def test_new_rules_reach_old_jobs_and_the_same_rules_change_nothing(store):
    store.add_records([record("8", cpus=16, cpu_seconds=18_000)])
    stored(store, job_batches())
    before = contents(store)
    assert not reanalysed(store) and contents(store) == before
    assert sorted(reanalysed(store, STRICT)) == ["7", "8"]
    assert [codes(job) for job in store.each()] == [["low_cpu"], ["low_cpu"]]


def test_expired_timelines_make_no_figure_worse(store):
    store.add_records([record(state="FAILED", nodelist="n[1-2]", cpus=32, cpu_seconds=9)])
    batches = job_batches(cores=lambda *_: 3)
    before = stored(store, batches)
    store.expire(0, START + 9000)
    assert not reanalysed(store)
    after = stored(store, batches[:2])  # and neither does a straggling repeat
    assert (after, after.coverage) == (before, before.coverage)
    assert codes(after) == ["failed", "low_cpu"]


@pytest.mark.parametrize(
    "cpus, efficiency, found, wasted",
    [(16, 12.5, ["low_cpu"], 14), (12, 16.67, ["low_cpu"], 10), (2, 100, [], 0)],
    ids=["confirmed", "corrected", "overturned"],
)
def test_accounting_speaks_for_an_earlier_releases_job_whose_timelines_are_gone(
    cpus, efficiency, found, wasted
):
    metrics = {"cpu_seconds": 7200.0, "cpu_efficiency": 12.5}
    low_cpu = Finding("low_cpu", Severity.NOTE, "", "", "")
    old = Job(1, "7", last_seen=START + 3600, metrics=metrics, findings=(low_cpu,))
    accounted = record(end=3600, cpus=cpus, cpu_seconds=7200)
    job = analyse_summary(accounted, old, Rules())
    assert job.metrics["cpu_efficiency"] == pytest.approx(efficiency, abs=0.01)
    assert codes(job) == found
    hours = hours_of(job)
    assert (hours["wasted_core_hours"], hours["unmeasured_core_hours"]) == pytest.approx(
        (wasted, 0)
    )
    again = analyse_summary(accounted, job, Rules())
    assert (again, again.coverage) == (job, job.coverage)


def test_a_neighbours_expiry_does_not_change_a_jobs_energy(store):
    before = stored(store, [one for sender in visited(1200, 60) for one in sender])
    store.expire(0, START + 900)
    assert not store.timelines(store.job("8")) and not reanalysed(store)
    assert store.job("7").metrics == before.metrics
    store.expire(0, START + 9000)
    with store.database.reading() as connection:
        assert not any(
            connection.execute(t.select()).all() for t in (schema.tracks, schema.tenancies)
        )


def test_it_never_overwrites_what_a_running_tier_saves_meanwhile(store):
    batches = job_batches(hosts=["n1"])
    stored(store, batches[:20])
    reanalysed(store, Meddling(lambda: stored(store, batches[20:])))
    assert store.job("7").metrics["cpu_seconds"] == pytest.approx(15.5 * 1200)


def test_the_command_carries_on_where_it_was_stopped_and_names_a_damaged_job(store):
    store.add_records([record(str(n), start=n, state="FAILED") for n in range(600)])
    with store.database.writing() as connection:
        connection.execute(schema.jobs.update().values(analysis_version=None, report=None))
        connection.execute(schema.jobs.update().where(schema.jobs.c.id == "3").values(record=b"?"))
    assert next(store.reanalyse(store.keys())).count == 500
    done = racktel("jobs", "reanalyse", "--outdated", "--db", store.database.name)
    assert (done.returncode, done.stdout) == (1, "Reanalysed 99 jobs: 99 changed.\n")
    assert "job 3 stays as it was" in done.stderr
    shown = json.loads(racktel("jobs", "show", "4", "--json", "--db", store.database.name).stdout)
    assert (shown["findings"][0]["code"], shown["verdict"]) == ("failed", "findings")
