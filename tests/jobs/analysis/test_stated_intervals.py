"""Gaps by the interval that a source states. The right answers come from the polls' moments."""

import random
import time
from itertools import pairwise

import numpy as np
import pytest

from racktel.api import Metric, Source, SourceSettings
from racktel.jobs.analysis.points import Points
from racktel.jobs.analysis.rules_file import parse_rules
from racktel.jobs.analysis.stated import Stated
from racktel.jobs.ingest.live import Extractor
from racktel.jobs.store import JobStore
from racktel.model.batch import Batch
from racktel.model.points import points
from racktel.testing import build, value
from tests.job_data import START, batch, reports, stored, working

WATTS, INTERVAL = "redfish_power_powercontrol_power_consumed_watts", "racktel.source.interval"
ABOUT = {"host.name": "n1", "job.id": "7"}

pytestmark = pytest.mark.usefixtures("fixed_start")


def poll(at, interval, about=ABOUT):
    return [batch(about, START + at, {WATTS: 360}), batch(about, START + at, {INTERVAL: interval})]


def energy_coverage(store, polls, length, passed_on=10):
    values = working(8, 8, more=lambda _: {"job.report.interval": 10})
    heard = reports("7", "n1", range(0, length + 1, passed_on), values, end=length)
    queued, _ = Extractor().relevant(Batch.join(polls + heard))
    coverage = stored(store, [queued]).coverage.get("energy_kwh")
    return coverage.sampled if coverage else 0


@pytest.mark.parametrize("interval, share", [(10, 0), (30, 0), (120, 1), (300, 1)])
def test_two_readings_cover_a_job_only_if_no_more_were_due(store, interval, share):
    assert energy_coverage(store, poll(0, interval) + poll(240, interval), 240) == share


@pytest.mark.parametrize("interval", [2, 30])
@pytest.mark.parametrize("turns", [40, 1000])
@pytest.mark.parametrize("failing", [0.3, 0.6])
def test_polls_that_fail_at_random_leave_their_true_gaps(store, interval, turns, failing):
    chance, length = random.Random(1), turns * interval
    due = range(interval, length, interval)
    polled = [0, *(at for at in due if chance.random() > failing), length]
    pauses = [after - before for before, after in pairwise(polled)]
    share = sum(pause for pause in pauses if pause <= 2.5 * interval) / length
    polls = [one for at in polled for one in poll(at, interval)]
    assert energy_coverage(store, polls, length) == pytest.approx(share, abs=0.005)


@pytest.mark.parametrize("length", [1200, 28_800])
@pytest.mark.parametrize("away", [0, 120])
def test_a_changed_interval_holds_from_its_change_on(store, length, away):
    fast = [at for at in range(0, length * 3 // 4, 30) if not 60 < at < 60 + away]
    polls = [one for at in fast for one in poll(at, 30)]
    polls += [one for at in range(length * 3 // 4, length + 1, 300) for one in poll(at, 300)]
    assert energy_coverage(store, polls, length) == pytest.approx(1 - away / length, abs=1e-3)


@pytest.mark.parametrize("rules, share", [("", 0), ("intervals: {passed_on: 1m}", 1)])
def test_a_tier_that_passes_on_every_sixth_poll_makes_gaps_unless_the_site_says_so(
    tmp_path, rules, share
):
    polls = [one for at in range(0, 301, 60) for one in poll(at, 10)]
    with JobStore(str(tmp_path / "jobs.db"), rules=parse_rules(rules, "rules.yaml")) as store:
        assert energy_coverage(store, polls, 300, passed_on=60) == share
        assert store.job("7").coverage["cpu_seconds"].sampled == share


@pytest.mark.parametrize("every", [120, 3600])
def test_polls_that_fail_at_a_steady_pace_are_no_slower_timer(store, every):
    polls = [one for at in range(0, 14_401, every) for one in poll(at, 30)]
    assert energy_coverage(store, polls, 14_400) == 0


@pytest.mark.parametrize("interval", [1, 2, 10])
@pytest.mark.parametrize("turns", [100, 2000])
def test_equal_outages_of_a_node_are_no_slower_timer(store, interval, turns):
    heard = [turn * interval for turn in range(turns + 1) if not 5 < turn % 20 < 15]
    values = working(8, 8, more=lambda _: {"job.report.interval": interval})
    job = stored(store, reports("7", "n1", heard, values, end=turns * interval))
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(0.5, abs=0.005)


@pytest.mark.parametrize("interval", [5, 30])
@pytest.mark.parametrize("turns", [100, 1000])
def test_the_clock_shows_an_older_nodes_interval_however_many_reports_are_lost(
    store, interval, turns
):
    chance, length = random.Random(2), turns * interval
    heard = [0, *(at for at in range(interval, length, interval) if chance.random() < 0.5), length]
    pauses = [after - before for before, after in pairwise(heard)]
    share = sum(pause for pause in pauses if pause <= 2.5 * interval) / length
    job = stored(store, reports("7", "n1", heard, working(8, 8), end=length))
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("every", [40, 1800])
def test_nor_are_reports_that_get_through_at_a_steady_pace(store, every):
    values = working(8, 8, more=lambda _: {"job.report.interval": 10})
    job = stored(store, reports("7", "n1", range(0, 28_801, every), values, end=28_800))
    assert job.coverage["cpu_seconds"].sampled == 0 and job.verdict != "healthy"


@pytest.mark.parametrize("length", [1000, 30_000])
def test_a_nodes_longer_interval_hides_no_losses_from_before_its_change(store, length):
    change = length - 300
    heard = [at for at in range(0, change + 1, 10) if not 100 < at % 300 < 200]
    lost = sum(after - before for before, after in pairwise(heard) if after - before > 25)
    values = working(8, 8, more=lambda at: {"job.report.interval": 10 if at <= change else 60})
    heard += range(change + 60, length + 1, 60)
    job = stored(store, reports("7", "n1", heard, values, end=length))
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(1 - lost / length, abs=0.01)


def test_a_former_interval_does_not_cover_a_later_jobs_begin(store):
    values = working(8, 8, lambda _: True, lambda _: {"job.report.interval": 10})
    batches = reports("1", "n1", range(0, 601, 10), values, end=600)
    batches += reports("2", "n1", range(400, 461, 10), values, end=460)
    shared = {"host.name": "n1", "job.shared": "true"}
    batches += [one for at in (0, 60, 120) for one in poll(at, 60, shared)]
    batches += [one for at in range(420, 461, 5) for one in poll(at, 5, shared)]
    assert stored(store, batches, "2").coverage["energy_kwh"].sampled == pytest.approx(2 / 3, 1e-3)


def test_a_slow_targets_interval_is_not_that_of_the_poll_beside_it(store):
    polls = []
    for at in 0, 10, 20, 230, 240:
        polls += [*poll(at, 10), batch(ABOUT, START + at, {INTERVAL: 300})]
    assert energy_coverage(store, polls, 240) == pytest.approx(30 / 240)


@pytest.mark.parametrize("said", [0, -30, float("nan"), float("inf"), 1e12])
def test_an_impossible_interval_is_passed_over(store, said):
    polls = [one for at in (0, 30, 60, 210, 240) for one in poll(at, said)]
    assert energy_coverage(store, polls, 240) == pytest.approx(90 / 240)


def test_of_an_interval_that_changes_with_each_poll_the_shortest_counts():
    times = START + np.arange(0.0, 100_000, 10)
    assert Stated.of([Points(times, times - START + 10)]) == Stated(10)


def test_an_interval_with_no_readings_makes_no_job(store):
    assert stored(store, [batch(ABOUT, time.time(), {INTERVAL: 10})]) is None


async def test_a_source_states_its_interval_for_its_readings():
    class Meter(Source[SourceSettings]):
        attributes = ABOUT

        async def collect(self, readings):
            readings.add(Metric.gauge(WATTS), 360.0)

    polled = await build(Meter, {"collection_interval": "45s"}).poll_now()
    assert value([*points(polled)], INTERVAL) == 45
    [samples] = Extractor().extract(polled).samples
    assert [*zip((one[:2] for one in samples.channels), samples.values, strict=True)] == [
        (("power", ""), 360),
        (("source_interval", "power"), 45),
    ]
