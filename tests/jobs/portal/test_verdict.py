"""What a job's page says of how it went, and of what was and was not seen."""

import re
import time
from dataclasses import replace

import pytest

from racktel.jobs.portal import formats, render
from racktel.jobs.portal.views import Views
from racktel.jobs.store import JobStore
from tests.job_data import START, job_batches, record, reports, stored, working


@pytest.fixture
def store(tmp_path):
    with JobStore(str(tmp_path / "jobs.db")) as opened:
        yield opened


def about(store, id="7"):
    return Views(store, None).job(id, {}).extra["about"]


def seen(store):
    return {remark.title: remark.tone for remark in about(store).seen}


def test_only_a_job_that_was_seen_to_do_well_is_green(store):
    stored(store, job_batches())
    assert about(store).headline.tone == "well"
    assert seen(store) == {"Samples cover 100% of the job": "note", "No gaps": "note"}
    store.add_records([record(state="CANCELLED", nodelist="n[1-2]")])
    store.settle()
    assert about(store).headline[:2] == ("note", "It ended early: cancelled")


def test_uneven_samples_are_not_said_to_have_no_gaps(store):
    moments = [0, 47.3, 112.1, 150.6, 221.9, 270.2, 333.7, 391.4, 445.8, 513.3, 570.9]
    stored(store, reports("7", "n1", moments, working(8, 8), end=moments[-1]))
    assert seen(store) == {"Samples cover about 100% of the job": "note"}


def test_a_failed_job_from_before_there_was_a_finding_for_that_is_red(store, monkeypatch):
    store.add_records([record(state="FAILED")])
    search = store.search

    def without_findings(*arguments):
        found = search(*arguments)
        return found._replace(jobs=[replace(job, findings=()) for job in found.jobs])

    monkeypatch.setattr(store, "search", without_findings)
    assert about(store).headline[:2] == ("critical", "The job failed")


def test_a_running_job_whose_samples_have_stopped_is_not_green(store):
    stored(store, job_batches(ended=False, start=time.time() - 1200 - 1500))
    headline = about(store).headline
    assert headline.tone == "warning" and headline.title.startswith("No sample for 25 min")
    assert [tone for title, tone in seen(store).items() if "Last sample 25" in title] == ["warning"]


def test_a_summary_that_lags_behind_the_samples_is_no_silence(store):
    *earlier, newest = job_batches(hosts=["n1"], ended=False, start=time.time() - 2700, steps=90)
    stored(store, earlier[:40])
    store.add_batch(newest)
    assert about(store).headline.tone == "well"
    assert any(title.endswith("newer ones have arrived") for title in seen(store))


def test_gaps_missing_nodes_and_sharing_are_in_view(store):
    store.add_records([record(end=3000, nodelist="n[1-3]", cpus=48)])
    moments = range(0, 3001, 30)
    shared = working(16, 16, shared=lambda _: True)
    holed = reports("7", "n2", [at for at in moments if not 900 < at < 1500], shared, end=3000)
    stored(store, reports("7", "n1", moments, shared, end=3000) + holed)
    said = seen(store)
    assert set(said.values()) == {"warning"}
    assert [*said][:3] == [
        "Samples cover 60% of the job",
        "2 of 3 nodes sent samples",
        "Gaps of 10 min 00 s on n2",
    ]
    assert [*said][3].startswith("It shared a node")


@pytest.mark.parametrize(
    "start, end, reported, reason",
    [
        (0, 1200, None, "None of its nodes is known to report"),
        (0, 1200, -7200, "before it started"),
        (0, 4, 3000, "It ran for only 4 s"),
        (0, 1200, 3000, "holds no samples of this job"),
        ("now", None, "now", "only just started"),
    ],
)
def test_the_reason_for_no_plots(store, start, end, reported, reason):
    start, reported = (time.time() - START if at == "now" else at for at in (start, reported))
    store.add_records([record(start=start, end=end, state="COMPLETED" if end else "RUNNING")])
    store.add_samples([], {} if reported is None else {("n1", ""): START + reported})
    assert reason in about(store).why_no_plots


def test_samples_that_expired_are_not_said_never_to_have_come(store):
    stored(store, job_batches())
    store.expire(0, time.time())
    assert "older than the store keeps" in about(store).why_no_plots


def test_an_id_that_is_used_again_is_not_a_further_run(store):
    store.add_records([record(start=-9e6, end=-8.9e6, user="a"), record(user="a")])
    page = about(store)
    assert (len(page.runs), len(page.namesakes)) == (1, 1)


def test_labels_are_plain_words(store):
    def transfers(host, elapsed):
        return {("client_io_latency_update_samples", ("size", "GT4MB")): elapsed}

    stored(store, job_batches(more=transfers))
    page = render.html(Views(store, None).job("7", {}), "./", {}, "").decode()
    text = " ".join(re.sub("<[^>]*>", " ", page).split())
    assert "Write Over 4 MiB" in text and "CPU in use, mean per node 15.5 cores" in text
    assert [*map(formats.exit_words, ("0:0", "2:0", "0:125", "0:99", "odd"))] == [
        "With no error code",
        "With error code 2",
        "Killed for lack of memory",
        "Killed by signal 99",
        "odd",
    ]
