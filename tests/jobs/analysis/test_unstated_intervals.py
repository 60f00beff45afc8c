"""Senders that state no interval. The right answers come from the moments that were due."""

import random
from itertools import pairwise

import pytest

from racktel.jobs.reports import text
from racktel.jobs.reports.doubts import caveat
from tests.job_data import START, batch, reports, stored, working

WATTS = "redfish_power_powercontrol_power_consumed_watts"

pytestmark = pytest.mark.usefixtures("fixed_start")


def pushed(store, moments, length, id="7"):
    values = working(8, 8, more=lambda _: {"job.report.interval": 10})
    batches = reports(id, f"n{id}", range(0, length + 1, 10), values, end=length)
    about = {"host.name": f"n{id}", "job.id": id}
    return stored(store, batches + [batch(about, START + at, {WATTS: 360}) for at in moments], id)


@pytest.mark.parametrize("jitter", [0, 0.8])
@pytest.mark.parametrize("failing", [0.2, 0.5, 0.8])
def test_coverage_that_is_too_high_is_marked_as_rough(store, jitter, failing):
    for seed, turns in enumerate([5, 8, 12, 20, 40, 200]):
        chance, length = random.Random(seed), 30 * turns
        due = [0.37 + 30 * (turn + chance.uniform(0, jitter)) for turn in range(turns)]
        sent = [at for at in due if chance.random() > failing]
        pauses = [after - before for before, after in pairwise([0, *sent, length])]
        share = sum(pause for pause in pauses if pause <= 75) / length
        if coverage := pushed(store, sent, length, str(seed + 1)).coverage.get("energy_kwh"):
            assert coverage.is_rough or coverage.sampled <= share + 0.06


def test_a_figure_says_that_uneven_samples_may_hide_gaps(store):
    job = pushed(store, [5.1, 51.7, 112.2, 150.9, 221.4, 290.3], 300)
    assert caveat(job, "energy_kwh").startswith("an estimate, may hide gaps")
    assert text.as_json(job)["coverage"]["energy_kwh"]["rough"] and not caveat(job, "cpu_seconds")


@pytest.mark.parametrize("missed", [(), range(10, 20)])
def test_a_steady_timer_leaves_no_doubt(store, missed):
    job = pushed(store, [0.37 + 60 * turn for turn in range(40) if turn not in missed], 2400)
    assert not job.coverage["energy_kwh"].is_rough
    assert job.coverage["energy_kwh"].sampled == pytest.approx(0.725 if missed else 1)


def test_two_samples_at_a_time_do_not_make_the_outages_between_them_a_timer(store):
    chance = random.Random(1)
    firsts = [0.37 + 90 * turn for turn in range(40)]
    sent = [at for first in firsts for at in (first, first + chance.uniform(3, 11))]
    coverage = pushed(store, sent, 3600).coverage["energy_kwh"]
    assert coverage.sampled == pytest.approx(7 / 90, abs=0.02)


@pytest.mark.parametrize("polls, share", [([60, 120, 180], 1), ([30, 150, 210], 0.47)])
def test_three_reports_show_an_older_nodes_interval(store, polls, share):
    job = stored(store, reports("7", "n1", [7.123, *polls, 233.456], working(8, 8), end=233.456))
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(share, abs=0.01)
