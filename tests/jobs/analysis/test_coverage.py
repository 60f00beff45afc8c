"""How much of a job a figure covers, which source it is from, and what thinning leaves of it."""

import json
import random
import time
from datetime import UTC
from itertools import accumulate

import numpy as np
import pytest
import sqlalchemy as sa

from racktel.errors import ConfigError
from racktel.jobs.analysis.rules_file import parse_rules
from racktel.jobs.importers.files import Importer
from racktel.jobs.ingest.tacc_messages import TaccMessages
from racktel.jobs.model import Coverage
from racktel.jobs.portal import render
from racktel.jobs.portal.views import Views
from racktel.jobs.reports import text
from racktel.jobs.reports.doubts import caveat, without_findings
from racktel.jobs.storage import schema
from racktel.jobs.storage.retention import forget_dropped_samples
from racktel.jobs.store import JobStore
from tests.job_data import GIB, START, codes, job_batches, record, reports, stored, working
from tests.jobs.test_job_store import contents

WATTS = "redfish_power_powercontrol_power_consumed_watts"
TACC_HEADER = "$tacc_stats 2.3.5\n$hostname n1\n!cpu user,E,U=cs idle,E,U=cs\n"
OPENS = "lustre.client.operations", ("operation", "open")


def page(store, view):
    return render.html(view(Views(store, None)), "./", {}, "").decode()


def hours(store):
    names = "core_hours", "wasted_core_hours", "unmeasured_core_hours"
    with store.database.reading() as connection:
        return tuple(connection.execute(sa.select(*(schema.jobs.c[n] for n in names))).one())


def test_accounting_beats_two_nodes_of_eight(store):
    store.add_records([record(nodelist="n[1-8]", cpus=128, cpu_seconds=0.23 * 128 * 1200)])
    job = stored(store, job_batches(cores=lambda *_: 15))
    assert job.metrics["cpu_efficiency"] == pytest.approx(23)
    shown = json.loads(json.dumps(text.as_json(job)))["coverage"]
    assert shown.keys() == job.metrics.keys()
    assert shown["cpu_efficiency"] == {"sampled": 0.25, "source": "accounting"}
    assert shown["mem_hwm"] == {"sampled": 0.25, "source": "samples"}
    assert job.findings[0].code == "silent" and len(job.findings[0].hosts) == 6
    assert hours(store) == pytest.approx((128 / 3, 0.77 * 128 / 3, 0))


def test_accounting_beats_ten_minutes_of_three_hours(store):
    store.add_records([record(end=10_800, cpus=16, cpu_seconds=8640, energy_joules=360_000)])
    job = stored(
        store, job_batches(hosts=["n1"], steps=20, more=lambda *_: {WATTS: 58}, ended=False)
    )
    assert (job.metrics["cpu_efficiency"], job.metrics["energy_kwh"]) == pytest.approx((5, 0.1))
    assert job.coverage["energy_kwh"].sampled == pytest.approx(600 / 10_800, abs=1e-3)


def test_samples_beat_accounting_that_missed_killed_tasks(store):
    store.add_records([record(state="CANCELLED", cpus=16, cpu_seconds=3)])
    job = stored(store, job_batches(hosts=["n1"]))
    assert job.metrics["cpu_seconds"] == pytest.approx(15.5 * 1200)
    assert job.coverage["cpu_seconds"] == Coverage(1, "samples")


def test_thin_coverage_is_shown_with_the_figure_and_is_not_called_healthy(store):
    store.add_records([record(end=480, cpus=16)])
    job = stored(store, job_batches(hosts=["n1"], steps=8, cores=lambda *_: 8, ended=False))
    assert (job.findings, job.verdict) == ((), "too_little_seen")
    for shown in "\n".join(text.description(job, {})), page(store, lambda v: v.job("7", {})):
        assert "Too little seen" in shown and "covers 50% of the job" in shown
        assert "Nothing looks wrong" not in shown
    for listed in "\n".join(text.listing([job])), page(store, lambda views: views.jobs({})):
        assert "(50% seen)" in listed
    assert hours(store) == pytest.approx((16 * 480 / 3600, 8 * 240 / 3600, 16 * 240 / 3600))


@pytest.mark.parametrize("length, interval", [(3000, 30), (60_000, 30)])
def test_a_gap_stays_a_gap(store, length, interval):
    since, until = 0.3 * length, 0.7 * length
    moments = [at for at in range(0, length + 1, interval) if not since < at < until]
    values = working(16, 16, more=lambda _: {WATTS: 500, "job.memory.usage": GIB})
    job = stored(store, reports("7", "n1", moments, values, end=length))
    assert job.metrics["cpu_seconds"] == 16 * length  # a counter still tells its total
    assert job.metrics["energy_kwh"] == pytest.approx(0.6 * 500 * length / 3.6e6, rel=0.01)
    for name in "cpu_seconds", "mem_hwm", "energy_kwh":
        assert job.coverage[name].sampled == pytest.approx(0.6, abs=0.01)
    for timeline in store.timelines(job).values():
        widths = np.diff(timeline.times, prepend=timeline.start)
        assert widths[np.isnan(timeline.values[0])].sum() == pytest.approx(0.4 * length, rel=0.05)
    (silent,) = job.findings
    assert (silent.code, silent.hosts) == ("silent", ("n1",))
    assert (silent.since - START, silent.until - START) == pytest.approx((since, until), abs=60)


@pytest.mark.parametrize(
    "said, max_rss, peak",
    [
        ({"job.memory.peak": 15}, None, 15),
        ({}, 15, 15),
        ({"job.memory.peak": 1, "job.memory.kernel_peak": 13}, 13, 1),  # the rest is page cache
    ],
)
def test_peak_memory_is_the_best_that_is_known(store, said, max_rss, peak):
    store.add_records([record(cpus=16, memory=16 * GIB, max_rss=max_rss and max_rss * GIB)])
    more = {name: value * GIB for name, value in said.items()}
    job = stored(store, job_batches(hosts=["n1"], memory=lambda *_: GIB, more=lambda *_: more))
    assert (job.metrics["mem_hwm"], job.metrics["memory_efficiency"]) == (peak, 100 * peak / 16)


def a_day():
    """A minute's storm, a load that is in step with any thinning, and a counter that restarts."""

    def more(elapsed):
        return {
            OPENS: 50_000 * min(max(elapsed - 40_000, 0), 64),
            WATTS: 900 if (elapsed + START) % 256 < 32 else 100,
            "infiniband.io": 2**20 * (elapsed % 9600 or 9600),
        }

    return reports("7", "n1", range(0, 86_401, 32), working(16, 16, more=more), end=86_400)


def test_totals_and_peaks_are_exact_in_a_long_job_in_any_order(tmp_path):
    batches, chance = a_day(), random.Random(1)
    shuffled = chance.sample(batches + batches[::7], len(batches) + len(batches[::7]))
    orders = {
        "at once": [batches],
        "in turn": [batches[first : first + 300] for first in range(0, len(batches), 300)],
        "interleaved": [batches[::3], batches[1::3], batches[2::3]],
        "shuffled": [shuffled[first::5] for first in range(5)],
    }
    results = []
    for name, parts in orders.items():
        with JobStore(str(tmp_path / name)) as store:
            for part in parts:
                job = stored(store, part)
            results.append(contents(store))
        assert (job.metrics["max_mds"], codes(job)) == (50_000, ["metadata_storm"])
        assert job.findings[0].since <= START + 40_000 < job.findings[0].until
        assert job.metrics["energy_kwh"] == pytest.approx(0.2 * 24, rel=1e-3)
        assert job.metrics["avg_fabricbw"] == pytest.approx(1, rel=1e-6)
        assert results[-1] == results[0], name


def test_repeats_change_nothing_after_the_dropped_samples_are_forgotten(store):
    batches = a_day()
    stored(store, batches)
    before = contents(store)
    forget_dropped_samples(store.database, time.time() + 2 * 86_400)
    with store.database.reading() as connection:
        assert not connection.execute(schema.dropped_samples.select()).all()
    stored(store, batches[500:1500])
    assert contents(store) == before


@pytest.mark.parametrize("lost", [None, 0, 100], ids=["none", "opening", "closing"])
@pytest.mark.parametrize("hosts", [2, 40])
def test_a_total_that_lacks_one_nodes_edge_says_so_however_little_time_that_is(store, hosts, lost):
    def more(elapsed):
        read = "lustre.client.io", ("direction", "read")
        said = {read: GIB * (elapsed > 0), "node_rapl_package_joules_total": 300 * elapsed}
        return said if host or elapsed / 30 != lost else {}

    batches = []
    for host in range(hosts):
        batches += reports("7", f"n{host}", range(0, 3001, 30), working(4, 4, more=more), end=3000)
    job = stored(store, batches)
    assert job.metrics["lustre_read_bytes"] == GIB * (hosts - (lost == 0))
    lines = {line.split()[0]: line for line in text.description(job, {}) if line.strip()}
    shown = lines["Read"], lines["Energy"], page(store, lambda views: views.job("7", {}))
    for one in shown:
        assert ("covers over 99% of the job, so it is a lower bound" in one) == (lost is not None)
    assert ("seen)" in [*text.listing([job], ["lustre_read_bytes"])][1]) == (lost is not None)
    assert (text.as_json(job)["coverage"]["lustre_read_bytes"]["sampled"] < 1) == (lost is not None)
    assert bool(store.report().notes) == (lost is not None)
    assert not caveat(job, "cpu_seconds") and not caveat(job, "cpu_efficiency")


def test_a_slow_prolog_marks_no_total(store):
    store.add_records([record(start=-8, end=1200)])
    job = stored(store, job_batches(hosts=["n1"]))
    assert job.coverage["cpu_seconds"].sampled < 1 and not caveat(job, "cpu_seconds")


def test_energy_covers_only_the_time_for_which_all_its_meters_were_read(store):
    def more(host, elapsed):
        gpu = {"gpu.energy": 900 * elapsed} if elapsed <= 600 else {}
        return {"node_rapl_package_joules_total": 300 * elapsed} | gpu

    job = stored(store, job_batches(hosts=["n1"], more=more))
    assert job.metrics["energy_kwh"] * 3.6e6 == pytest.approx(300 * 1200 + 900 * 600)
    assert caveat(job, "energy_kwh") == "covers 50% of the job, so it is a lower bound"


@pytest.mark.parametrize(
    "heard, sampled",
    [([0, 60, 120, 180], 1), ([599.9, 600], 0), ([0, 60, 540, 600], 0.2), ([0, 300, 600], 0)],
)
def test_a_few_samples_cover_no_pause_that_is_long_for_their_node(store, heard, sampled):
    def more(elapsed):
        return {"job.report.interval": 60, "node_rapl_package_joules_total": 300 * elapsed}

    job = stored(store, reports("7", "n1", heard, working(4, 4, more=more), 0, heard[-1]))
    assert job.metrics["cpu_seconds"] == pytest.approx(4 * heard[-1])
    for name in "cpu_seconds", "energy_kwh":
        assert job.coverage[name].sampled == pytest.approx(sampled, abs=0.001)


@pytest.mark.parametrize(
    "heard, sampled",
    [
        ([0, 4, 14, 24, 30], 1),
        ([0, 20], 1),
        ([0, 4, 14, 74, 80], 20 / 80),
        ([0, 70], 0),
        ([0, 4, 14, 74, 134, 140], 20 / 140),  # two outages of one length
        ([0, 4, 14, 72, 130, 188, 190], 16 / 190),
        ([0, 25, 85, 145, 160], 1),  # it is set to 60 s
        ([0, 25, 85, 145, 445, 460], 160 / 460),
        ([0, 0.8, 6, 66, 126, 186, 190], 1),  # a report follows each hook
        ([0, 6, 16, 86, 96, 176, 186, 293, 296, 306, 311], 54 / 311),
        ([0, *(42 * n + at for n in range(10) for at in (4, 37))], 85 / 415),  # stopped for 33 s
    ],
)
@pytest.mark.usefixtures("fixed_start")
def test_a_node_that_states_no_interval_is_believed_only_as_far_as_shown(store, heard, sampled):
    job = stored(store, reports("7", "n1", heard, working(4, 4), 0, heard[-1]))
    assert job.metrics["cpu_seconds"] == pytest.approx(4 * heard[-1])
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(sampled, abs=0.001)
    assert (text.as_json(job)["verdict"] == "healthy") == (sampled == 1)


def test_a_job_that_ran_wholly_while_an_older_node_was_away_is_not_covered(store):
    job = stored(store, reports("7", "n1", [90], lambda _: working(8, 8)(30), 0, 30))
    assert (job.metrics["cpu_seconds"], job.coverage["cpu_seconds"].sampled) == (240, 0)


@pytest.mark.parametrize("says", [{"job.report.interval": 10}, {"mem_used": 8 * GIB}])
@pytest.mark.parametrize(("asked", "peak"), [(4, None), (100, 8)])
def test_the_memory_of_a_node_without_cgroups_is_no_small_jobs(store, says, asked, peak):
    memory = {f"job.memory.{n}": 8 * GIB for n in ("usage", "peak")} | {
        "job.memory.limit": 128 * GIB
    }
    store.add_records([record(end=600, nodelist="n1", cpus=8, memory=asked * GIB)])
    values = working(8, 8, more=lambda _: memory | says)
    job = stored(store, reports("7", "n1", range(0, 601, 10), values, end=600))
    assert job.metrics.get("mem_hwm") == peak and "memory_limit" not in codes(job)


def test_a_source_that_is_slower_than_the_jobs_receiver_has_no_gaps_for_that(store):
    def more(elapsed):
        return {"job.report.interval": 10} | ({} if elapsed % 300 else {WATTS: 600})

    job = stored(store, reports("7", "n1", range(0, 601, 10), working(4, 4, more=more), end=600))
    assert job.metrics["energy_kwh"] == pytest.approx(0.1)
    # Three readings may be all that got through.
    assert job.coverage["energy_kwh"] == Coverage(1, "estimate", is_rough=True)


def stating(interval):
    return lambda elapsed: {"job.report.interval": interval(elapsed)}


def test_a_job_that_is_first_heard_of_after_its_end_is_not_called_healthy(store):
    job = stored(store, reports("7", "n1", [70], working(8, 8, more=stating(lambda _: 10)), 0, 60))
    assert job.coverage["cpu_seconds"].sampled == 0
    assert text.as_json(job)["verdict"] == "too_little_seen"


def test_an_interval_that_is_lowered_makes_no_gaps_of_the_time_before(store):
    moments, more = [0, 60, *range(120, 301, 10)], stating(lambda at: 60 if at < 120 else 10)
    job = stored(store, reports("7", "n1", moments, working(8, 8, more=more), end=300))
    assert job.coverage["cpu_seconds"].sampled == 1


@pytest.mark.parametrize(("unseen", "sampled"), [(0, 1), (300, 0.5)])
def test_the_time_between_two_steps_is_covered_if_no_cpu_time_went_unseen(store, unseen, sampled):
    def more(at):
        used = 4 * min(at, 100) + (unseen + 4 * (at - 300)) * (at >= 300)
        return {"job.report.interval": 10, "job.cpu.time": used}

    values = working(0, 4, more=more)
    batches = reports("7", "n1", range(0, 101, 10), values, end=100)
    job = stored(store, batches + reports("7", "n1", range(300, 401, 10), values, 0, 400))
    assert job.coverage["cpu_seconds"].sampled == sampled


def tacc_records(job, heard):
    lines = []
    for at in heard:
        lines += [f"{START + at} {job} n1", f"cpu 0 {100 * (at + 10_000)} 0"]
        lines += [f"%begin {job}"] * (at == heard[0]) + [f"%end {job}"] * (at == heard[-1])
    return "\n".join([*lines, ""])


@pytest.mark.parametrize(
    "heard, sampled",
    [
        ([0, 250], 1),
        ([0, 100, 700, 1300, 1400], 1),  # by cron
        ([0, 600, 1200], 1),
        ([0, 100, 700, 800], 0.25),
        ([0, 12, 42, 72, 372, 400], 0.25),
        ([0, 850], 0),
        ([0, 500, 1100, 1130, 1700, 2300, 2400], 1),  # and once by hand
        ([0, 800, 1715, 2600, 3520, 4400, 5300, 6210, 7100, 8000, 8200], 1),
        ([0, 300, 3900, 7500, 7800], 600 / 7800),
        ([300 * n + 3000 * (n // 5) for n in range(100)], 80 * 300 / (99 * 300 + 19 * 3000)),
    ],
)
def test_tacc_stats_pauses_are_gaps_by_the_interval_that_it_shows(store, heard, sampled):
    job = stored(store, [TaccMessages().decode((TACC_HEADER + tacc_records("7", heard)).encode())])
    assert job.coverage["cpu_efficiency"].sampled == pytest.approx(sampled, abs=0.001)


@pytest.mark.parametrize("is_file", [False, True])
@pytest.mark.parametrize(
    "interval, heard, sampled", [(60, [0, 60, 660, 700], 1 / 7), (900, [0, 800, 1700, 2200], 1)]
)
def test_a_short_tacc_stats_run_is_judged_by_its_hosts_earlier_records(
    store, tmp_path, is_file, interval, heard, sampled
):
    earlier = range(-11 * interval, 0, interval)
    text = TACC_HEADER + tacc_records("6", earlier) + tacc_records("7", heard)
    if is_file:
        (tmp_path / "raw").write_text(text)
        importer = Importer(store, pytest.fail, zone=UTC)
        importer.load(str(tmp_path / "raw"))
        importer.flush()
    job = stored(store, [TaccMessages().decode((TACC_HEADER if is_file else text).encode())])
    assert job.coverage["cpu_efficiency"].sampled == pytest.approx(sampled, abs=0.001)


def tacc_job(store, heard, earlier=()):
    said = TACC_HEADER + (tacc_records("6", earlier) if earlier else "") + tacc_records("7", heard)
    return stored(store, [TaccMessages().decode(said.encode())])


@pytest.mark.parametrize(
    "heard",
    [
        [0, 60, 660, 700],  # cron's ten minutes, or an outage of a daemon that samples each minute
        [0, 60, 780, 1500, 1530],
        [0, 800, 1700, 2200],
        [0, 1700, 3500, 5300, 7100, 8100],
        [0, 600, 3000, 5400, 7800, 8200],  # three equal outages, or a timer of 40 minutes
    ],
)
def test_a_tacc_stats_run_that_shows_no_interval_is_neither_healthy_nor_silent(store, heard):
    job = tacc_job(store, heard)
    assert job.metrics["cpu_seconds"] == pytest.approx(heard[-1])
    assert job.verdict == "too_little_seen"


def test_a_pause_that_is_too_long_for_any_likely_interval_is_a_silence(store):
    (finding,) = tacc_job(store, [0, 200, 7400, 7500]).findings
    assert (finding.code, finding.since, finding.until) == ("silent", START + 200, START + 7400)


@pytest.mark.parametrize("hours", [6, 168])
@pytest.mark.usefixtures("fixed_start")
def test_long_pauses_that_alternate_with_short_ones_are_not_covered(store, hours):
    job = tacc_job(store, [at for at in range(0, hours * 3600 + 1, 60) if at % 600 <= 60])
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(0.1, abs=0.02)
    assert job.verdict == "too_little_seen"


def test_equal_outages_do_not_replace_the_interval_that_a_host_has_shown(store):
    job = tacc_job(store, [0, 60, 660, 1260, 1860, 1900], range(-360, 0, 60))
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(100 / 1900, abs=0.001)


@pytest.mark.parametrize(
    "interval, heard, sampled, found",
    [
        ("60s", [0, 60, 660, 700], 1 / 7, ["silent"]),
        ("10m", [0, 60, 660, 700], 1, []),
        ("30m", [0, 1700, 3500, 4000], 1, []),
    ],
)
def test_the_site_can_say_how_often_tacc_stats_samples(tmp_path, interval, heard, sampled, found):
    rules = parse_rules(f"intervals: {{tacc_stats: {interval}}}", "rules.yaml")
    with JobStore(str(tmp_path / "jobs.db"), rules=rules) as store:
        job = tacc_job(store, heard)
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(sampled, abs=0.001)
    assert [finding.code for finding in job.findings] == found


def test_the_site_can_say_how_often_its_older_nodes_report(tmp_path):
    rules = parse_rules("intervals: {older_nodes: 60s}", "rules.yaml")
    with JobStore(str(tmp_path / "jobs.db"), rules=rules) as store:
        assert (
            stored(store, reports("7", "n1", [0, 50, 90], working(4, 4), 0, 90)).verdict
            == "healthy"
        )


@pytest.mark.parametrize("interval", ["0s", "25h"])
def test_an_interval_that_no_sender_keeps_is_refused(interval):
    with pytest.raises(ConfigError, match="`tacc_stats` must be from 1s to 24h"):
        parse_rules(f"intervals: {{tacc_stats: {interval}}}", "rules.yaml")


@pytest.mark.parametrize("earlier", [(), range(-3000, 0, 300)])
@pytest.mark.parametrize("phases", [[(300, 36), (10, 180), (300, 30)], [(60, 200), (600, 9)]])
def test_a_timer_that_is_changed_during_a_run_makes_no_gaps(store, phases, earlier):
    heard = [0, *accumulate(pause for pause, count in phases for _ in range(count))]
    job = tacc_job(store, heard, earlier)
    assert (job.verdict, job.coverage["cpu_seconds"].sampled) == ("healthy", 1)


@pytest.mark.parametrize("rules", ["", "intervals: {tacc_stats: 300s}"])
def test_hourly_samples_of_a_host_that_should_send_more_are_a_silence(tmp_path, rules):
    with JobStore(str(tmp_path / "jobs.db"), rules=parse_rules(rules, "rules.yaml")) as store:
        job = tacc_job(store, range(0, 36_001, 3600), range(-3000, 0, 300))
    assert (codes(job), job.coverage["cpu_seconds"].sampled) == (["silent"], 0)


def test_samples_that_cover_nothing_are_not_said_to_be_absent(store):
    assert "too far apart" in without_findings(tacc_job(store, [0, 800, 1700]))[1]


def test_a_silence_with_a_sample_in_it_is_not_said_to_have_none(store):
    job = tacc_job(store, [0, 300, 600, 900, 3000, 7000, 7300, 7400])
    assert "n1 sent only 1 in 1 h 4" in job.findings[0].evidence


def test_an_interval_that_a_host_has_since_shortened_excuses_no_outage(store):
    heard = [at for at in range(0, 3601, 60) if not 1200 < at < 2400]
    job = tacc_job(store, heard, range(-6000, 0, 600))
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(2 / 3, abs=0.001)


def share_seen(heard, interval):
    pauses = np.diff(heard)
    return pauses[pauses <= 2.5 * interval].sum() / heard[-1]


@pytest.mark.parametrize("says", [{"job.report.interval": 10}, {}])
@pytest.mark.parametrize(
    "hours, period, outage", [(1, 180, 60), (1, 180, 120), (8, 1800, 600), (12, 360, 120)]
)
@pytest.mark.usefixtures("fixed_start")
def test_recurring_outages_survive_thinning(store, says, hours, period, outage):
    heard = [at for at in range(0, hours * 3600 + 1, 10) if not 30 < at % period < 30 + outage]
    values = working(8, 8, more=lambda _: says)
    job = stored(store, reports("7", "n1", heard, values, end=heard[-1]))
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(share_seen(heard, 10), abs=0.04)
    assert job.verdict != "healthy"


@pytest.mark.parametrize("hours, period", [(2, 360), (8, 1800), (24, 1800), (24, 7200)])
@pytest.mark.usefixtures("fixed_start")
def test_recurring_outages_stay_gaps_in_thinned_timelines(store, hours, period):
    def more(elapsed):
        return {"job.report.interval": 10, "job.memory.usage": GIB, WATTS: 360}

    every = range(0, hours * 3600 + 1, 10)
    heard = [at for at in every if not 30 < at % period < 30 + period / 3]
    batches = reports("7", "n1", heard, working(8, 8, more=more), end=heard[-1])
    batches += reports("7", "n2", every, working(8, 8, more=more), end=heard[-1])
    job = stored(store, batches)
    assert job.metrics["energy_kwh"] == pytest.approx(0.36 * hours * 5 / 3, rel=0.02)
    for timeline in store.timelines(job).values():
        blank = np.isnan(timeline.values) @ np.diff(timeline.times, prepend=timeline.start)
        assert blank / heard[-1] == pytest.approx([1 / 3, 0], abs=0.1)  # whole steps


@pytest.mark.usefixtures("fixed_start")
def test_a_source_that_went_on_through_a_nodes_outages_keeps_its_thinned_timeline(store):
    def values(elapsed):
        is_away = 30 < elapsed % 1800 < 630
        return {WATTS: 360} | (
            {} if is_away else working(8, 8, more=stating(lambda _: 10))(elapsed)
        )

    job = stored(store, reports("7", "n1", range(0, 28_801, 10), values, end=28_800))
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(2 / 3, abs=0.02)
    assert job.coverage["energy_kwh"] == Coverage(1, "samples")
    assert np.isfinite(store.timelines(job)["power"].values).all()


@pytest.mark.parametrize("seed", range(20))
def test_a_timer_with_much_jitter_makes_no_silence(store, seed):
    chance = random.Random(seed)
    for host in "n1", "n2", "n3", "n4":
        heard = [0, *(at + chance.randrange(590) for at in range(600, 6600, 600)), 7200]
        said = (TACC_HEADER + tacc_records("7", heard)).replace("n1", host)
        job = stored(store, [TaccMessages().decode(said.encode())])
    assert not job.findings


@pytest.mark.parametrize("days, interval", [(14, 300), (2, 60)])
@pytest.mark.usefixtures("fixed_start")
def test_recurring_outages_of_tacc_stats_survive_thinning(store, days, interval):
    heard = [at for at in range(0, days * 86400 + 1, interval) if not 3600 < at % 7200 < 6000]
    job = tacc_job(store, heard, range(-10 * interval, 0, interval))
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(2 / 3, abs=0.02)
    assert "none for 40 min" in job.findings[0].evidence and "more such" in job.findings[0].evidence


@pytest.mark.parametrize("says", [{"job.report.interval": 60}, {}])
@pytest.mark.usefixtures("fixed_start")
def test_a_slow_steady_pace_with_reports_in_between_has_no_gaps_when_thinned(store, says):
    rng = random.Random(1)
    heard = sorted({*range(0, 43_201, 60), *(rng.randrange(43_200) for _ in range(100))})
    values = working(8, 8, more=lambda _: says)
    assert stored(store, reports("7", "n1", heard, values, end=43_200)).verdict == "healthy"


@pytest.mark.parametrize("length", [900, 9000])
def test_an_outdated_total_from_a_restarted_collector_is_not_counted_again(store, length):
    saved = working(8, 8)(length - 20)
    batches = reports("7", "n1", range(0, length + 1, 30), working(8, 8))
    batches += reports("7", "n1", [length + 900], lambda _: saved, 0, length)
    assert stored(store, batches).metrics["cpu_seconds"] == pytest.approx(8 * length)


def test_an_old_node_that_is_stopped_out_of_step_with_its_timer_is_not_covered(store):
    resumed = range(0, 631, 42)  # it runs for 9 s, and reports at once
    heard = sorted({*resumed, *(at for at in range(0, 640, 10) if at % 42 < 9)})
    job = stored(store, reports("7", "n1", heard, working(8, 8), end=heard[-1]))
    assert job.coverage["cpu_seconds"].sampled < 9 / 42 and job.verdict == "too_little_seen"


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "hours, interval, jitter, period",
    [(6, 600, 60, 86400), (6, 60, 10, 86400), (24, 60, 10, 86400), (24, 600, 300, 7200)],
)
@pytest.mark.usefixtures("fixed_start")
def test_an_hours_outage_shows_though_the_timer_jitters(
    store, seed, hours, interval, jitter, period
):
    chance, end = random.Random(seed), hours * 3600
    timed = (at + chance.randrange(jitter) for at in range(interval, end, interval))
    heard = [0, *(at for at in timed if not 2000 < at % period < 5600), end]
    missing = sum(pause for pause in np.diff(heard) if pause > 3000)
    job = tacc_job(store, heard)
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(1 - missing / end, abs=0.01)
    assert [finding.code for finding in job.findings] == ["silent"]


def test_idle_gpus_says_how_much_was_not_seen(store):
    said = {"job.report.interval": 10, ("job.gpu.utilization", ("gpu", "0")): 0}
    heard = [at for at in range(0, 1001, 10) if not 400 < at < 600]
    job = stored(store, reports("7", "n1", heard, working(8, 8, more=lambda _: said), end=1000))
    assert job.findings[0].code == "idle_gpus" and "cover 80%" in job.findings[0].evidence
