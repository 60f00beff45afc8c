"""Outages in long runs. The right answers come from the moments at which samples were made."""

import random
from itertools import pairwise

import numpy as np
import pytest

from racktel.jobs.analysis.rules_file import parse_rules
from racktel.jobs.analysis.timers import clock_step
from racktel.jobs.reports.doubts import caveat
from racktel.jobs.store import JobStore
from racktel.jobs.thinning import joined, thinned
from racktel.jobs.tracks import Channel, Track
from tests.job_data import GIB, START, batch, reports, stored, working

WATTS = "redfish_power_powercontrol_power_consumed_watts"
LENGTH = 28_800

pytestmark = pytest.mark.usefixtures("fixed_start")


def moments(interval, period=LENGTH, away=0):
    every = range(0, LENGTH + 1, interval)
    return [at for at in every if at == LENGTH or not 25 < at % period < 25 + away]


def covered(heard, interval):
    pauses = (after - before for before, after in pairwise(heard))
    return sum(pause for pause in pauses if pause <= 2.5 * interval) / LENGTH


def long_job(store, heard, polled=(), says_interval=True):
    noise = random.Random(1)

    def more(_):
        said = {"job.report.interval": 10} if says_interval else {}
        return said | {"job.memory.usage": 4 * GIB + noise.randrange(2**24)}

    batches = reports("7", "n1", heard, working(8, 8, more=more), end=LENGTH)
    about = {"host.name": "n1", "job.id": "7"}
    return stored(store, batches + [batch(about, START + at, {WATTS: 360}) for at in polled])


@pytest.mark.parametrize("period, away", [(1800, 600), (300, 60), (120, 80), (60, 35)])
@pytest.mark.parametrize("says_interval", [True, False])
def test_cpu_and_memory_have_the_same_gaps_of_the_true_length(store, period, away, says_interval):
    job = long_job(store, heard := moments(10, period, away), says_interval=says_interval)
    for figure in "cpu_efficiency", "mem_hwm":
        assert job.coverage[figure].sampled == pytest.approx(covered(heard, 10), abs=0.015)
    blank = {name: np.isnan(one.values).tolist() for name, one in store.timelines(job).items()}
    assert blank.get("cpu") == blank.get("memory")


@pytest.mark.parametrize("interval, period, away", [(30, 300, 30), (60, 600, 60), (120, 600, 60)])
def test_a_slow_source_that_missed_no_poll_has_none_of_the_nodes_gaps(
    store, interval, period, away
):
    job = long_job(store, moments(10, period, away), moments(interval))
    assert job.coverage["energy_kwh"].sampled == 1
    assert job.metrics["energy_kwh"] == pytest.approx(0.36 * 8)


@pytest.mark.parametrize("period, away", [(1800, 600), (600, 200)])
def test_a_sources_own_recurring_outages_are_gaps(store, period, away):
    job = long_job(store, moments(10), polled := moments(30, period, away))
    share = covered(polled, 30)
    assert job.coverage["cpu_efficiency"].sampled == 1
    assert job.coverage["energy_kwh"].sampled == pytest.approx(share, abs=0.015)
    assert job.metrics["energy_kwh"] == pytest.approx(0.36 * 8 * share, rel=0.02)


def kept_by_the_first_release(heard):
    firsts = {(START + at) // 256: at for at in reversed(heard)}
    return sorted({*firsts.values(), LENGTH})


@pytest.mark.parametrize("rules", ["", "intervals: {older_nodes: 10s}"])
@pytest.mark.parametrize("away", [0, 500])
def test_what_the_first_releases_store_dropped_is_no_gap_but_an_outage_shows(tmp_path, rules, away):
    heard = moments(10, 1700, away)
    kept = kept_by_the_first_release(heard)
    with JobStore(str(tmp_path / "jobs.db"), rules=parse_rules(rules, "rules.yaml")) as store:
        job = long_job(store, kept, kept, says_interval=False)
        cpu = store.timelines(job)["cpu"]
    share = covered(heard, 10)
    blank = np.isnan(cpu.values[0]) @ np.diff(cpu.times, prepend=cpu.start)
    assert blank / LENGTH == pytest.approx(1 - share, abs=0.1)  # whole steps
    for figure in "cpu_efficiency", "energy_kwh":
        assert job.coverage[figure].sampled == pytest.approx(share, abs=0.04)
    assert job.metrics["energy_kwh"] == pytest.approx(0.36 * 8 * share, rel=0.06)
    assert job.verdict == ("too_little_seen" if away else "healthy")
    assert ("covers about" in caveat(job, "energy_kwh")) == bool(away)


def test_in_the_first_releases_store_a_source_has_outages_of_its_own(store):
    polled = moments(30, 1100, 300)
    job = long_job(
        store, kept_by_the_first_release(moments(10)), kept_by_the_first_release(polled), False
    )
    assert job.coverage["cpu_efficiency"].sampled == 1
    assert job.coverage["energy_kwh"].sampled == pytest.approx(covered(polled, 30), abs=0.1)


def with_hooks(timed, every, until=LENGTH):
    chance = random.Random(2)
    return sorted({*timed, *(chance.uniform(1, until - 1) for _ in range(until // every))})


def test_samples_that_hooks_add_for_a_while_make_no_gaps_of_a_slow_timers_pauses(store):
    heard, polled = (with_hooks(moments(interval), 12, 17_000) for interval in (10, 120))
    assert long_job(store, heard, polled).coverage["energy_kwh"].sampled == 1


def test_samples_that_hooks_add_hide_no_outages(store):
    heard = [at for at in with_hooks(moments(10), 10) if at == LENGTH or not 25 < at % 120 < 65]
    job = long_job(store, heard)
    assert job.coverage["cpu_efficiency"].sampled == pytest.approx(covered(heard, 10), abs=0.04)


@pytest.mark.parametrize("interval", [30, 240], ids=["thinned", "whole"])
@pytest.mark.parametrize("hooks_every", [20, 200])
@pytest.mark.parametrize("turns, missed", [(9, 0), (9, 3), (8, 4), (15, 10)])
def test_a_polled_sources_short_outages_show_among_the_samples_of_hooks(
    store, interval, hooks_every, turns, missed
):
    hooks = with_hooks([], hooks_every * interval // 30)
    polled = sorted({*moments(interval), *hooks, *(at + 0.13 for at in hooks)})
    period, away = turns * interval + 7, missed * interval
    polled = [at for at in polled if at == LENGTH or not 25 < at % period < 25 + away]
    job = long_job(store, sorted({*moments(10), *hooks}), polled)
    assert job.coverage["energy_kwh"].sampled == pytest.approx(covered(polled, interval), abs=0.05)


@pytest.mark.parametrize("interval", [30, 240], ids=["thinned", "whole"])
@pytest.mark.parametrize("turns, missed", [(9, 0), (9, 3), (8, 4)])
def test_so_do_those_of_a_sender_with_a_timer_of_its_own(store, interval, turns, missed):
    noise = random.Random(3)
    sent = moments(interval, turns * interval + 7, missed * interval)
    sent = [at + noise.uniform(0, 0.3) for at in sent]
    job = long_job(store, with_hooks(moments(10), 20), sent)
    assert job.coverage["energy_kwh"].sampled == pytest.approx(covered(sent, interval), abs=0.05)


@pytest.mark.parametrize("shortest, longest", [(20, 140), (5, 120), (1, 60)])
def test_a_sender_with_uneven_pauses_has_no_gaps(store, shortest, longest):
    chance = random.Random(4)
    sent = np.cumsum([chance.uniform(shortest, longest) for _ in range(LENGTH // shortest)])
    job = long_job(store, moments(10), sent[sent < LENGTH].tolist())
    assert job.metrics["energy_kwh"] == pytest.approx(0.36 * 8, rel=0.005)


@pytest.mark.parametrize("interval", [30, 240], ids=["thinned", "whole"])
@pytest.mark.parametrize("turns, missed", [(12, 5), (10, 5), (15, 11)])
def test_much_jitter_hides_no_frequent_outages(store, interval, turns, missed):
    noise = random.Random(6)
    sent = moments(interval, turns * interval, missed * interval)
    sent = [at + noise.uniform(0, 0.8 * interval) for at in sent[:-1]] + [LENGTH]
    job = long_job(store, moments(10), sent)
    assert job.coverage["energy_kwh"].sampled == pytest.approx(covered(sent, interval), abs=0.02)


@pytest.mark.parametrize("interval", [20, 60])
@pytest.mark.parametrize("jitter", [0, 0.5], ids=["polled", "pushed"])
def test_outages_of_many_lengths_in_one_step_add_up(store, interval, jitter):
    chance, sent = random.Random(7), [0]
    while sent[-1] < LENGTH - 12 * interval:
        sent += [sent[-1] + interval, sent[-1] + chance.randint(5, 11) * interval]
    sent = [at + chance.uniform(0, jitter) for at in sent] + [LENGTH]
    job = long_job(store, moments(10), sent)
    assert job.coverage["energy_kwh"].sampled == pytest.approx(covered(sent, interval), abs=0.01)


def test_a_slower_timer_for_a_while_hides_no_outages_at_other_times(store):
    fast = [at + 0.017 for at in moments(30, 900, 150) if at < LENGTH / 2]
    slow = [at + 0.017 for at in moments(120) if at >= LENGTH / 2]
    job = long_job(store, moments(10), fast + slow)
    assert job.coverage["energy_kwh"].sampled == pytest.approx(covered(fast, 30) + 0.5, abs=0.02)


@pytest.mark.parametrize(
    "polled, seconds",
    [
        ([0, 30, 180, 210, 240], 90),
        ([0.3, 30.1, 180.2, 210.4, 239.6], 90),
        ([0, 30, 60, 90, 120, 150, 180, 204], 204),  # the poll at 210 s failed
        ([0, 30, 60, 90, 120, 150, 180, 210], 240),
        ([0, 120, 240], 240),
        ([0.3, 120.1, 239.9], 240),
        ([0.3, 239.9], 0),
    ],
)
def test_a_short_jobs_few_readings_cover_only_the_time_that_their_timer_explains(
    store, polled, seconds
):
    values = working(8, 8, more=lambda _: {"job.report.interval": 10})
    batches = reports("7", "n1", range(0, 241, 10), values, end=240)
    batches += [batch({"host.name": "n1", "job.id": "7"}, START + at, {WATTS: 9}) for at in polled]
    coverage = stored(store, batches).coverage.get("energy_kwh")
    assert (coverage.sampled if coverage else 0) == pytest.approx(seconds / 240, abs=0.01)


@pytest.mark.parametrize("first, second", [(30, 120), (120, 30), (10, 60)])
def test_a_changed_interval_makes_no_gaps_among_the_samples_of_hooks(store, first, second):
    def timed(interval):
        return [at - START % interval for at in moments(interval)[1:]]

    hooks = with_hooks([], 60)
    polled = [at for at in timed(first) if at < LENGTH / 2]
    polled += [at for at in timed(second) if at >= LENGTH / 2]
    job = long_job(store, sorted({*moments(10), *hooks}), sorted({*polled, *hooks}))
    assert job.coverage["energy_kwh"].sampled > 0.995


@pytest.mark.parametrize("interval", [1, 2, 5])
@pytest.mark.parametrize("turns", [100, 600])
def test_outages_show_at_short_intervals(store, interval, turns):
    end = turns * interval
    hooks = with_hooks([], 6 * interval, end)
    polled = sorted({*range(0, end + 1, interval), *hooks})
    polled = [at for at in polled if not 3 < at / interval % 20 < 10]
    values = working(8, 8, more=lambda _: {"job.report.interval": 10})
    batches = reports("7", "n1", sorted({*range(0, end + 1, 10), *hooks}), values, end=end)
    batches += [batch({"host.name": "n1", "job.id": "7"}, START + at, {WATTS: 9}) for at in polled]
    assert stored(store, batches).coverage["energy_kwh"].sampled == pytest.approx(0.65, abs=0.03)


def test_in_the_first_releases_store_a_skipped_turn_is_no_outage(store):
    chance = random.Random(5)
    polled = [at for at in moments(30) if at % 60 == 0 or chance.random() < 0.5]
    kept = map(kept_by_the_first_release, (moments(10), polled))
    assert long_job(store, *kept, says_interval=False).coverage["energy_kwh"].sampled == 1


@pytest.mark.parametrize("away", [0, 1], ids=["healthy", "down"])
def test_a_short_jobs_energy_does_not_need_the_readings_that_lie_with_its_neighbour(store, away):
    visits = [(at + 0.37, at + 114.81) for at in range(200, 2000, 300)]
    values = working(8, 8, lambda _: True, lambda _: {"job.report.interval": 10})
    batches = reports("1", "n1", range(0, 2401, 10), values, end=2400)
    for number, (since, until) in enumerate(visits, 2):
        heard = [since, *range(int(since) + 10, int(until), 10), until]
        batches += reports(str(number), "n1", heard, values, since, until)
    for at in range(0, 2401, 30):
        is_shared = any(since < at < until for since, until in visits)
        about = {"job.shared": "true", "job.ids": "1,2"} if is_shared else {"job.id": "1"}
        if not (away and 1050 < at < 1200):
            batches.append(batch({"host.name": "n1", **about}, START + at, {WATTS: 360}))
    job = stored(store, batches, "5")
    share = (visits[3][1] - 1200) / (visits[3][1] - visits[3][0]) if away else 1
    assert job.coverage["energy_kwh"].sampled == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("digits", [0, 1, 2, 3])
def test_times_that_are_only_rounded_show_no_timer(digits):
    times = START + np.cumsum(np.random.default_rng(1).uniform(30, 90, 2000))
    assert clock_step(times.round(digits)) == 0


@pytest.mark.parametrize("seed", range(5))
def test_each_step_keeps_its_pauses_however_the_samples_arrive(seed):
    chance = np.random.default_rng(seed)
    times = START + chance.choice([0.2, 3, 10, 10, 10, 47, 900], 3000).cumsum()
    index, values = chance.integers(0, 2, 3000, np.int32), chance.random(3000)

    def added(track, part):
        new = Track([Channel("power"), Channel("job_gpu")], index[part], times[part], values[part])
        return Track.unpack(thinned(joined([*track, new]).track).track.pack())

    whole, piecemeal = added([], slice(None)), []
    for first in range(0, 3000, 170):
        piecemeal = [added(piecemeal, slice(first, first + 170))]
    for track in whole, *piecemeal:
        places, counts, seconds = track.pauses
        assert counts.sum() == track.dropped + len(set(places)) > 2000
        steps = np.diff(track.times, prepend=0) * (track.longest > 0)
        assert np.bincount(places, seconds, len(steps)) == pytest.approx(steps, abs=1)
