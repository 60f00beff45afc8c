"""Failures, silence and stragglers, with their hosts and times."""

import random
import time

import pytest

from racktel.jobs.analysis.analyse import SILENT_SECONDS
from racktel.jobs.storage import digest
from racktel.jobs.storage.retention import note_silence
from tests.job_data import START, codes, job_batches, record, stored

HOSTS = [f"n{number}" for number in range(1, 97)]


@pytest.mark.parametrize(
    "exit_code, words",
    [("3:0", "exit code 3"), ("0:11", "SIGSEGV"), ("137:0", "SIGKILL"), ("127:0", "not find")],
)
def test_a_failed_job_says_how(store, exit_code, words):
    store.add_records([record(state="FAILED", exit_code=exit_code)])
    for job in store.job("7"), stored(store, job_batches(hosts=["n1"])):
        (finding,) = job.findings
        assert (finding.code, finding.hosts, finding.since) == ("failed", ("n1",), START + 1200)
        assert words in finding.evidence


def test_an_epilog_tells_of_a_failure_without_accounting(store):
    job = stored(store, job_batches(more=lambda _, t: {"job.exit.status": 2} if t == 1200 else {}))
    assert (codes(job), job.exit_code) == (["failed"], "2:0")


def test_slurms_mark_for_a_lack_of_memory_is_no_signal(store):
    ended = {"job.exit.status": 0, "job.exit.signal": 125}
    job = stored(store, job_batches(more=lambda _, t: ended if t == 1200 else {}))
    assert codes(job) == ["out_of_memory"]


def test_the_node_that_failed_is_named_and_the_others_are_not_blamed_for_waiting(store):
    store.add_records([record(state="NODE_FAIL", nodelist="n[1-3]")])
    waiting = job_batches(cores=lambda _, share: 16 * (share < 0.5))
    (finding,) = stored(store, waiting + job_batches(hosts=["n3"], steps=20, ended=False)).findings
    assert (finding.code, finding.hosts, finding.since) == ("node_failed", ("n3",), START + 600)


@pytest.mark.parametrize("is_accounted", [True, False])
def test_a_job_from_which_nothing_comes_is_called_silent(store, is_accounted):
    store.add_records([record(end=None, state="RUNNING", nodelist="n[1-2]")] * is_accounted)
    assert stored(store, job_batches(ended=False)).verdict == "healthy"
    later = time.time() + SILENT_SECONDS
    note_silence(store.database, later)
    digest.digest(store.database, [*digest.waiting(store.database)], store.rules, later)
    (finding,) = store.job("7").findings
    assert (finding.code, finding.hosts, finding.since) == ("silent", ("n1", "n2"), START + 1200)
    note_silence(store.database, later)
    assert not digest.waiting(store.database)


def noisy(speed):
    chance = random.Random(1)
    return lambda host, share: 15 * speed(host, share) * chance.gauss(1, 0.02)


def test_one_node_of_96_at_three_quarters_is_named(store):
    cores = noisy(lambda host, _: 0.75 if host == "n41" else 1)
    (finding,) = stored(store, job_batches(hosts=HOSTS, cores=cores)).findings
    assert (finding.code, finding.hosts) == ("straggler", ("n41",))


@pytest.mark.parametrize("hours", [2, 48])
def test_a_node_that_drops_to_a_tenth_for_a_quarter_of_an_hour_is_named(store, hours):
    cores = noisy(lambda host, share: 0.1 if host == "n5" and 1 < share * hours < 1.25 else 1)
    job = stored(store, job_batches(hosts=HOSTS[:6], cores=cores, steps=12 * hours, interval=300))
    (finding,) = job.findings
    assert (finding.code, finding.hosts) == ("straggler", ("n5",))
    assert START < finding.since < START + 4050 < finding.until < START + 9000


@pytest.mark.parametrize("everyones", [0, 2**29])
def test_a_node_that_does_the_io_is_no_straggler(store, everyones):
    def more(host, elapsed):
        rate = everyones + 2**26 * (host == "n1")
        return {("lustre.client.io", ("direction", "write")): rate * elapsed}

    cores = noisy(lambda host, _: 0.4 if host == "n1" else 1)
    assert stored(store, job_batches(hosts=HOSTS[:8], cores=cores, more=more)).verdict == "healthy"


def test_the_node_with_most_of_the_work_and_its_io_shows_an_imbalance(store):
    def more(host, elapsed):
        return {("lustre.client.io", ("direction", "write")): 2**26 * elapsed * (host == "n1")}

    cores = noisy(lambda host, _: 1 if host == "n1" else 0.4)
    assert codes(stored(store, job_batches(hosts=HOSTS[:3], cores=cores, more=more))) == [
        "imbalance"
    ]


def test_a_node_that_only_read_the_input_can_be_a_straggler(store):
    def more(host, elapsed):
        read = 2**28 * min(elapsed, 120) * (host == "n1")
        return {("lustre.client.io", ("direction", "read")): read}

    cores = noisy(lambda host, _: 0.7 if host == "n1" else 1)
    assert codes(stored(store, job_batches(hosts=HOSTS[:8], cores=cores, more=more))) == [
        "straggler"
    ]


@pytest.mark.parametrize("hours", [20, 160])
def test_a_hang_in_the_last_90_minutes_is_a_stall(store, hours):
    def cores(host, share):
        return 16 * (share * hours < hours - 1.5)

    (finding,) = stored(store, job_batches(cores=cores, steps=6 * hours, interval=600)).findings
    assert (finding.code, finding.hosts) == ("stall", ("n1", "n2"))
    assert finding.until - finding.since == pytest.approx(5400, abs=1200)


def test_a_job_30_seconds_old_is_not_accused(store):
    idle = {("job.gpu.utilization", ("gpu", "0")): 0}
    young = job_batches(steps=6, interval=5, cores=lambda *_: 0, more=lambda *_: idle, ended=False)
    job = stored(store, young)
    assert (job.findings, job.verdict) == ((), "too_little_seen")
