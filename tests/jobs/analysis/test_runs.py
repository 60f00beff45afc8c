"""When a job ran, and which samples and records are the same run."""

import numpy as np
import pytest

from racktel.jobs.model import JobFilter
from racktel.jobs.portal.views import Views
from racktel.jobs.records import Record
from tests.job_data import GIB, START, codes, job_batches, record, reports, stored, working

WATTS = "redfish_power_powercontrol_power_consumed_watts"
ENERGY = "node_rapl_package_joules_total"


def ghost(elapsed):
    """An hour's work, on a node that never hears the epilog. Job 8 comes after five hours."""
    return {
        ("job.info", ("shared", str(18_000 <= elapsed < 21_600).lower())): 1,
        "job.cpu.time": 16 * min(elapsed, 3600),
        "job.cpu.count": 16,
        WATTS: 500,
    } | ({"job.memory.usage": GIB} if elapsed < 3600 else {})


@pytest.mark.parametrize("is_accounted", [True, False])
def test_a_lost_epilog_leaves_no_ghost(store, is_accounted):
    stored(store, reports("7", "n1", range(-36_000, 1, 30), ghost))
    later = working(16, 16, lambda _: True)
    stored(store, reports("8", "n1", range(-18_000, -14_399, 30), later, end=-14_400))
    if is_accounted:
        store.add_records([record(start=-36_000, end=-32_400, cpus=16)])
        store.settle()
    job = store.job("7")
    assert (job.runtime, job.findings, job.shared, job.verdict) == (3600, (), False, "healthy")
    assert job.metrics["cpu_efficiency"] == pytest.approx(100, rel=0.01)
    assert job.metrics["energy_kwh"] == pytest.approx(0.5, rel=0.01)
    assert not store.job("8").shared


@pytest.mark.parametrize("offset", range(0, 512, 64))
def test_a_ghosts_end_among_thinned_samples_is_no_silence(store, offset):
    first = offset - int(START) % 512 - 36_000  # thinning's buckets are aligned on the epoch
    job = stored(store, reports("7", "n1", range(first, first + 36_001, 60), ghost))
    assert (job.runtime, job.verdict) == (pytest.approx(3600, abs=60), "healthy")
    assert job.coverage["cpu_seconds"].sampled == 1


@pytest.mark.parametrize("wait", [3, 5, 8])
def test_the_wait_for_a_lost_epilog_costs_no_efficiency(store, wait):
    values = working(0, 16, more=lambda elapsed: {"job.cpu.time": 16 * min(elapsed, 100)})
    job = stored(store, reports("7", "n1", [0, 60, 100, 100 + wait], values, end=100))
    assert job.metrics["cpu_efficiency"] == pytest.approx(100, abs=0.6)


def test_power_holds_up_to_an_end_that_has_no_sample(store):
    def meter(elapsed):  # 400 W while the job runs, then 100
        return {ENERGY: 1e6 + 400 * min(elapsed, 30) + 100 * max(elapsed - 30, 0)}

    job = stored(store, reports("7", "n1", [0, 20, 65], working(4, 4, more=meter), end=30))
    assert job.metrics["energy_kwh"] == pytest.approx(400 * 30 / 3.6e6, rel=0.01)


@pytest.mark.parametrize(("doubt", "source"), [(1, "samples"), (200, "estimate")])
def test_cpu_time_that_was_divided_among_jobs_is_called_an_estimate(store, doubt, source):
    values = working(4, 4, more=lambda _: {"job.cpu.estimated_time": doubt})
    job = stored(store, reports("7", "n1", range(0, 601, 60), values, end=600))
    assert job.coverage["cpu_seconds"].source == source


def test_a_wrong_clock_does_not_put_a_node_of_a_requeued_run_into_the_run_before(store):
    for host, start, restarts in ("n1", 0, 0), ("n2", 0, 0), ("n1", 730, 1), ("n3", 540, 1):
        said = {"job.node.count": 2} | ({"job.restarts": 1} if restarts else {})
        values = working(4, 4, more=lambda _, said=said: said)
        stored(store, reports("7", host, range(start, start + 601, 60), values, end=start + 600))
    runs = sorted(store.runs("7"), key=lambda job: job.start)
    assert [job.hosts for job in runs] == [["n1", "n2"], ["n1", "n3"]]


def test_a_requeued_run_as_long_as_the_first_is_no_wrong_clock(store):
    again = working(4, 4, more=lambda _: {"job.restarts": 1})
    stored(store, reports("7", "n1", range(0, 601, 60), working(4, 4), end=600))
    stored(store, reports("7", "n2", range(900, 1501, 60), again, end=1500))
    assert sorted(job.nodelist for job in store.runs("7")) == ["n1", "n2"]


@pytest.mark.parametrize("order", [1, -1])
def test_an_arrays_task_that_accounting_first_shows_by_its_raw_id_is_one_run(store, order):
    early = Record("7", "7", name="allocation", start=START, end=START + 600, cpus=4)
    known = Record("5_2", "7", name="solver", start=START, end=START + 600, cpus=4)
    for one in [early, known][::order]:
        store.add_records([one])
    assert [(job.id, job.name) for job in store.each()] == [("5_2", "solver")]


def test_a_gap_shows_among_few_samples(store):
    job = stored(store, reports("7", "n1", [*range(0, 301, 60), 800], working(4, 4), end=800))
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(300 / 800)


def test_coverage_allows_for_an_end_that_was_not_seen(store):
    values = working(4, 4, more=lambda _: {"job.latest_end_time": START + 1200})
    job = stored(store, reports("7", "n1", range(0, 601, 60), values, end=600))
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(0.5)


def test_most_nodes_epilogs_end_the_run_on_the_one_that_missed_it(store):
    batches = job_batches(hosts=["n1", "n2"], steps=20)
    batches += job_batches(hosts=["n3"], cores=lambda _, share: 15.5 * (share < 0.5), ended=False)
    job = stored(store, batches)
    assert (job.state, job.runtime, job.findings) == ("ENDED", 600, ())


def test_a_cgroup_that_comes_back_continues_the_run(store):
    values = working(4, 4)
    stored(store, reports("7", "n1", range(0, 601, 60), values, end=600))
    assert stored(store, reports("7", "n1", range(660, 901, 60), values, start=0)).running
    job = stored(store, reports("7", "n1", range(960, 1201, 60), values, start=0, end=1200))
    assert (len(store.runs("7")), job.runtime, job.metrics["cpu_seconds"]) == (1, 1200, 4800)


def test_a_last_report_that_comes_after_the_next_start_counts_for_its_own_run(store):
    first = reports(
        "7", "n1", [*range(0, 301, 60), 1000], lambda t: working(4, 4)(min(t, 600)), end=600
    )
    stored(store, first + reports("7", "n1", range(1001, 1502, 50), working(4, 4), 901, end=1501))
    assert [job.metrics["cpu_seconds"] for job in store.runs("7")] == [2400, 2400]


@pytest.mark.parametrize("told_by", ["node", "accounting"])
def test_suspended_time_is_not_idle_time(store, told_by):
    def values(elapsed):
        said = {"job.suspended": float(600 <= elapsed < 3000)} if told_by == "node" else {}
        return working(16, 16)(elapsed - min(max(elapsed - 600, 0), 2400)) | said

    if told_by == "accounting":
        store.add_records([record(end=3600, suspended=2400, cpus=16)])
    job = stored(store, reports("7", "n1", range(0, 3601, 60), values, end=3600))
    assert (job.runtime, job.suspended, job.verdict) == (1200, 2400, "healthy")
    assert job.metrics["cpu_efficiency"] == pytest.approx(100)
    assert store.search(JobFilter(since=START + 3500)).total == 1


@pytest.mark.parametrize("skew", [-900, 45, 900])
@pytest.mark.parametrize("is_accounted", [True, False])
def test_a_skewed_clock_does_not_split_a_job(store, skew, is_accounted):
    if is_accounted:
        store.add_records([record(end=600, nodelist="n[1-3]", cpus=48)])
    stored(store, job_batches(hosts=["n3"], steps=20, start=START + skew))
    stored(store, job_batches(steps=20))
    (job,) = store.each()
    assert (job.start, job.runtime, job.nodes, job.verdict) == (START, 600, 3, "healthy")
    assert store.timelines(job)["cpu"].values == pytest.approx(15.5)


def test_a_job_that_is_requeued_on_other_nodes_has_two_runs(store):
    stored(store, job_batches(hosts=["n1"], steps=20, ended=False))
    stored(store, job_batches(hosts=["n2"], steps=20, start=START + 900))
    again = record(start=900, end=1500, nodelist="n2")
    store.add_records([record(end=700, state="NODE_FAIL"), again])
    store.settle()
    found = [(job.hosts, codes(job), job.metrics["cpu_seconds"]) for job in store.runs("7")]
    assert found == [(["n2"], [], 9300), (["n1"], ["node_failed"], 9300)]


@pytest.mark.parametrize("names", [("Frontera", "frontera", ""), ("", "FRONTERA", "Frontera")])
def test_a_cluster_is_one_however_it_is_spelt(store, names):
    for part, name in enumerate(names):
        about = {"cluster.name": name} if name else {}
        stored(store, job_batches(hosts=["n1"], steps=300, interval=4, resource=about)[part::3])
    store.add_records([record(cluster="frontera")])
    store.settle()
    (job,) = store.each(JobFilter(cluster="FronTera"))
    assert (job.nodes, job.metrics["cpu_seconds"]) == (1, pytest.approx(15.5 * 1200))
    assert (store.overview().jobs, len(store.overview().hosts)) == (1, 1)


@pytest.mark.parametrize(
    "records",
    [
        [record("4_2", raw_id="7")],
        [record("4_2", raw_id="7", start=-3600, end=-2400)],  # read in a wrong zone
        [record("4_2", raw_id=""), record("4_2", raw_id="7")],
        [Record("7", "7", state="PENDING", submit=START - 9), record(submit=START - 9)],
    ],
)
def test_every_address_that_was_shown_still_leads_to_the_run(store, records):
    first = stored(store, job_batches(hosts=["n1"]))
    shown = {(first.id, first.key)}
    for one in records:
        store.add_records([one])
        shown |= {(job.id, job.key) for job in store.each()}
        store.settle()
    (job,) = store.each()
    assert (job.key, job.state) == (first.key, "COMPLETED")
    for id, key in shown:
        assert Views(store, None).job(id, {"run": str(key)}).data["job"] == job


@pytest.mark.parametrize(
    ("first", "second", "said", "runs"),
    [
        (["n1"], ["n2"], None, 2),
        (["n1", "n2"], ["n3", "n4"], None, 2),
        (["n1", "n2"], ["n0", "n2"], None, 2),
        (["n1"], ["n2"], 1, 2),
        (["n1"], ["n2"], 2, 1),
        (["n1", "n2"], ["n3"], None, 1),
    ],
)
def test_the_size_of_a_job_tells_a_requeue_from_a_wrong_clock(store, first, second, said, runs):
    values = working(4, 4, more=lambda _: {"job.node.count": said} if said else {})
    for hosts, start in (first, 0), (second, 900):
        for host in hosts:
            moments = range(start, start + 601, 60)
            stored(store, reports("7", host, moments, values, end=start + 600))
    seconds = 2400 * len(first + second) / runs
    assert [job.metrics["cpu_seconds"] for job in store.runs("7")] == [seconds] * runs


def test_a_node_that_was_never_heard_counts_against_coverage_without_accounting(store):
    job = stored(store, job_batches(more=lambda *_: {"job.node.count": 8}))
    assert (job.nodes, job.verdict) == (8, "too_little_seen")
    assert job.coverage["cpu_seconds"].sampled == 0.25


def test_a_run_whose_end_never_came_is_not_called_covered(store):
    job = stored(store, job_batches(start=START - 86400, steps=240, ended=False))
    assert (job.state, job.coverage["cpu_seconds"].sampled) == ("UNKNOWN", 0.5)


def test_the_first_sample_since_the_end_closes_the_nodes_counters(store):
    """With no epilog, the job's label stays on the node's readings for a while."""
    joules = {0: 0, 30: 12_000, 34: 12_400}
    values = working(4, 4, more=lambda t: {"node_rapl_package_joules_total": joules[t]})
    job = stored(store, reports("7", "n1", joules, values, end=30))
    assert job.metrics["energy_kwh"] * 3.6e6 == pytest.approx(12_000)


def test_a_slow_clock_is_found_though_a_lost_epilog_makes_the_ends_agree(store):
    def more(elapsed):
        return {"net_bytes_recv": 2**20 * min(elapsed, 300)}

    store.add_records([record(end=300, nodelist="n[1-3]", cpus=12)])
    for host, start in ("n1", 0), ("n2", 0), ("n3", -60):
        job = stored(
            store, reports("7", host, range(start, 301, 30), working(4, 4, more=more), end=300)
        )
    assert job.metrics["avg_ethbw"] == pytest.approx(1)


def test_a_node_is_not_called_behind_for_a_step_that_ended_during_an_outage(store):
    stored(store, reports("7", "n1", range(0, 1201, 30), working(4, 4), end=1200))
    after = working(4, 4, more=lambda t: {"job.cpu.time": 4 * (t if t < 700 else t - 500)})
    moments = [*range(0, 181, 30), *range(900, 1201, 30)]
    assert codes(stored(store, reports("7", "n2", moments, after, end=1200))) == ["silent"]


def test_an_outage_is_a_gap_though_few_samples_came_around_it(store):
    moments = [0, 8, 428, 458, 488, 518, 535]
    job = stored(store, reports("7", "n1", moments, working(4, 4), end=535))
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(115 / 535, abs=0.001)


@pytest.mark.parametrize("clock", [0, -6, 6])
@pytest.mark.parametrize("wait", [3, 23])
def test_an_id_file_that_stays_until_the_next_job_adds_nothing(store, wait, clock):
    def more(elapsed):  # 400 W and 8 MiB/s while the job runs, then 100 W
        busy = min(elapsed, 30)
        said = {ENERGY: 1e6 + 300 * busy + 100 * elapsed, "infiniband.io": 2**23 * busy}
        return said | ({("job.ended", ("reason", "id_file")): 1} if elapsed > 30 else {})

    store.add_records([record(end=30)])
    moments = [clock, clock + 28, clock + 30 + wait]
    job = stored(store, reports("7", "n1", moments, working(0, 4, more=more), end=moments[-1]))
    assert job.metrics["energy_kwh"] == pytest.approx(400 * 30 / 3.6e6)
    assert job.metrics["avg_fabricbw"] == pytest.approx(8)


def test_the_samples_between_a_jobs_exit_and_its_epilog_are_no_slowdown(store):
    values = working(0, 4, more=lambda elapsed: {"job.cpu.time": 4 * min(elapsed, 600)})
    moments = [*range(0, 601, 10), 600.1, 600.3, 600.5]
    job = stored(store, reports("7", "n1", moments, values, end=600.5))
    assert job.metrics["time_imbalance"] == pytest.approx(1, abs=0.03)


def test_a_late_closing_sample_neither_thins_out_a_rate_nor_adds_energy(store):
    def more(elapsed):  # 400 W and 8 MiB/s while the job runs, then 100 W
        busy = min(elapsed, 30)
        return {ENERGY: 1e6 + 300 * busy + 100 * elapsed, "infiniband.io": 2**23 * busy}

    job = stored(store, reports("7", "n1", [0, 15, 34], working(0, 4, more=more), end=30))
    assert job.metrics["energy_kwh"] == pytest.approx(400 * 30 / 3.6e6)
    assert job.metrics["avg_fabricbw"] == pytest.approx(8)


@pytest.mark.parametrize("host", ["n1", "n2"])
def test_an_unseen_run_does_not_take_the_samples_of_the_jobs_next_run(store, host):
    def found():
        store.settle()
        runs = sorted(store.runs("7"), key=lambda job: job.start)
        return [(job.key, job.metrics.get("cpu_seconds")) for job in runs]

    store.add_records([record(end=600, state="REQUEUED", cpus=4)])
    again = working(4, 4, more=lambda _: {"job.restarts": 1} if host == "n1" else {})
    stored(store, reports("7", host, range(900, 1501, 60), again, end=1500))
    before = found()
    assert [cpu for _, cpu in before] == [None, 2400]
    store.add_records([record(start=900, end=1500, nodelist=host, cpus=4)])
    assert found() == before


def test_an_unseen_run_gives_back_the_samples_of_the_run_before(store):
    store.add_records([record(start=900, end=1500, nodelist="n2", cpus=4)])
    stored(store, reports("7", "n1", range(0, 601, 60), working(4, 4), end=600))
    store.add_records([record(end=600, state="REQUEUED", cpus=4)])
    store.settle()
    found = {job.nodelist: job.metrics.get("cpu_seconds") for job in store.runs("7")}
    assert found == {"n1": 2400, "n2": None}


@pytest.mark.parametrize("is_accounted", [False, True])
@pytest.mark.parametrize("used", [6 * 60, 6 * 87], ids=["as seen", "all"])
def test_a_killed_collectors_saved_time_does_not_cut_a_run_short(store, is_accounted, used):
    """It saved at 3 s, died after 60 and came back at 109. The job had ended at 87."""

    def more(elapsed):
        last = {"job.latest_end_time": START + 109, "job.cpu.time": used}
        return {ENERGY: 250 * elapsed} if elapsed <= 60 else last

    store.add_records([record(end=87, cpus=6)] * is_accounted)
    values = working(6, 6, more=more)
    job = stored(store, reports("7", "n1", [*range(0, 61, 10), 109], values, end=3))
    assert job.end == pytest.approx(START + (87 if is_accounted else used / 6), abs=0.01, rel=0)
    assert job.metrics["avg_cpuusage"] == pytest.approx(6, rel=0.01)
    assert np.nanmax(store.timelines(job)["cpu"].values) == pytest.approx(6)
    assert job.metrics["energy_kwh"] * 3.6e6 == pytest.approx(250 * 60)
    assert job.coverage["energy_kwh"].is_partial


@pytest.mark.parametrize("late", [0.3, 1])
def test_a_late_first_sample_marks_a_short_jobs_total(store, late):
    values = working(4, 4, more=lambda t: {ENERGY: 300 * t})
    job = stored(store, reports("7", "n1", [late, 10, 20, 25], values, start=0, end=25))
    assert job.coverage["energy_kwh"].is_partial == (late == 1)


def test_a_fast_clock_is_found_though_the_node_missed_the_end(store):
    """The collector was away for the job's last 20 s, and says when it last saw it."""
    store.add_records([record(end=600, cpus=4)])
    unseen = {"job.latest_end_time": START + 1500, "job.cpu.time": 4 * 580}
    values = working(4, 4, more=lambda t: {"net_bytes_recv": t} | (unseen if t > 600 else {}))
    job = stored(store, reports("7", "n1", [*range(60, 641, 20), 1500], values, end=640))
    times = store.timelines(job)["cpu"]
    assert (times.start, times.times[-1]) == pytest.approx((START, START + 580), abs=1, rel=0)


def test_one_of_many_nodes_that_missed_the_end_marks_the_totals(store):
    store.add_records([record(nodelist="n[1-9]", cpus=36)])
    said = {"job.latest_end_time": START + 2000, "job.cpu.time": 4 * 1140}
    values = working(4, 4, more=lambda t: said if t > 1200 else {ENERGY: 300 * t})
    batches = reports("7", "n1", [*range(0, 1141, 60), 2000], values, end=1140)
    for host in range(2, 10):
        batches += reports("7", f"n{host}", range(0, 1201, 60), values, end=1200)
    coverage = stored(store, batches).coverage["energy_kwh"]
    assert coverage.sampled > 0.99 and coverage.is_partial


def test_energy_up_to_an_end_far_from_any_sample_is_an_estimate(store):
    store.add_records([record(end=30)])
    values = working(0, 4, more=lambda t: {ENERGY: 1e6 + 300 * min(t, 30) + 100 * t})
    job = stored(store, reports("7", "n1", [0, 96], values, end=96))
    assert job.coverage["energy_kwh"].source == "estimate" and job.coverage["energy_kwh"].is_thin


@pytest.mark.parametrize(("quiet", "is_stall"), [(210, False), (600, True)])
def test_a_brief_quiet_end_on_a_shared_node_may_be_its_final_writes(store, quiet, is_stall):
    values = working(4, 4, lambda _: True, lambda t: {"job.cpu.time": 4 * min(t, 1800 - quiet)})
    job = stored(store, reports("7", "n1", range(0, 1801, 30), values, end=1800))
    assert ("stall" in codes(job)) == is_stall


def test_a_nodes_reading_opens_a_run_though_it_comes_with_the_last_report_of_the_one_before(store):
    def read(at):
        return {("lustre.client.io", ("direction", "read")): 1000 * at}

    first = working(4, 4, more=read)
    second = working(4, 4, more=lambda elapsed: read(elapsed + 600))
    batches = reports("7", "n1", [*range(0, 600, 60), 600.25], first, end=600)
    stored(store, batches + reports("7", "n1", range(660, 1201, 60), second, 600, 1200))
    later = max(store.runs("7"), key=lambda job: job.start)
    assert later.metrics["lustre_read_bytes"] == pytest.approx(600_000, rel=0.001)


def test_a_run_that_a_killed_collector_ends_too_early_lasts_as_its_samples_show(store):
    """It had saved its state at 60 s. Its report comes after the id has begun again."""
    batches = reports("7", "n1", range(0, 111, 10), working(8, 8))
    said = {"job.latest_end_time": START + 140}
    batches += reports("7", "n1", [170], lambda _: said, 0, 60)
    stored(store, batches + reports("7", "n1", range(171, 232, 10), working(2, 8), 140, 231))
    first = min(store.runs("7"), key=lambda job: job.start)
    assert (first.runtime, first.metrics["cpu_efficiency"]) == pytest.approx((110, 100))


@pytest.mark.parametrize("hosts", [["n1"], ["n1", "n2"]])
@pytest.mark.parametrize("clock", [-3600, -125, 280, 3600])
def test_a_node_with_a_wrong_clock_that_fell_silent_stays_in_its_requeued_run(store, hosts, clock):
    def told(restarts):
        said = {"job.node.count": len(hosts)} | ({"job.restarts": 1} if restarts else {})
        return working(4, 4, more=lambda _: said)

    for host in hosts:
        heard = range(clock, clock + (61 if host == "n1" else 121), 30)
        stored(store, reports("7", host, heard, told(0), end=None if host == "n1" else clock + 120))
        again = range(clock + 9000, clock + 9121, 30)
        stored(store, reports("7", host, again, told(1), end=clock + 9120))
    size = {"nodelist": ",".join(hosts), "cpus": 4 * len(hosts)}
    first = record(end=120, state="REQUEUED", **size)
    store.add_records([first, record(start=9000, end=9120, **size)])
    store.settle()
    runs = sorted(store.runs("7"), key=lambda job: job.start)
    assert [(job.state, job.hosts) for job in runs] == [("REQUEUED", hosts), ("COMPLETED", hosts)]
    assert all(job.metrics["cpu_seconds"] > 0 for job in runs)


def test_the_next_runs_first_reading_does_not_close_a_run_whose_node_fell_silent(store):
    first = working(4, 4, more=lambda elapsed: {ENERGY: 400 * elapsed})
    again = working(4, 4, more=lambda elapsed: {ENERGY: 330_000 + 400 * elapsed})
    stored(store, reports("7", "n1", range(0, 121, 60), first))
    stored(store, reports("7", "n1", range(1500, 2101, 60), again, 1500, 2100))
    store.add_records([record(end=600, state="REQUEUED"), record(start=1500, end=2100)])
    store.settle()
    job = min(store.runs("7"), key=lambda job: job.start)
    assert job.metrics["energy_kwh"] * 3.6e6 == pytest.approx(400 * 120)
    assert job.coverage["energy_kwh"].sampled == pytest.approx(120 / 600)


def test_energy_up_to_an_end_that_the_node_found_later_is_an_estimate(store):
    joules = {0: 0, 18: 4000, 48: 10_300}
    values = working(4, 4, more=lambda t: {ENERGY: joules[t], "job.report.interval": 30})
    job = stored(store, reports("7", "n1", joules, values, end=30))
    assert job.coverage["energy_kwh"].source == "estimate"
    assert job.coverage["energy_kwh"].sampled == pytest.approx(18 / 30, abs=0.01)


def test_reports_of_a_suspended_run_are_no_ground_to_blame_a_node(store):
    def values(cores_later):
        def at(elapsed):
            paused = min(max(elapsed - 240, 0), 750)
            used = 24 * min(elapsed, 240) + cores_later * max(elapsed - 990, 0)
            said = {"job.suspended": float(240 <= elapsed < 990), "job.suspended.time": paused}
            return working(0, 32)(elapsed) | said | {"job.cpu.time": used}

        return at

    stored(store, reports("7", "n1", range(0, 1261, 30), values(24), end=1260))
    # It is away when the job goes on, and can only guess its CPU time afterwards.
    job = stored(store, reports("7", "n2", [*range(0, 961, 30), 1260], values(4), end=1260))
    assert "imbalance" not in codes(job)


def test_cpu_time_that_a_killed_collector_guessed_blames_no_other_node(store):
    def values(elapsed):
        guess = {"job.cpu.time": 15_000, "job.cpu.estimated_time": 7800} if elapsed > 390 else {}
        return working(20, 32)(elapsed) | guess

    store.add_records([record(end=390, nodelist="n[1-2]", cpus=64)])
    stored(store, reports("7", "n1", range(0, 391, 30), values, end=390))
    job = stored(store, reports("7", "n2", [*range(0, 361, 30), 1400], values, end=1400))
    assert "imbalance" not in codes(job)
    assert np.nanmax(store.timelines(job)["cpu"].values) == pytest.approx(20)


@pytest.mark.parametrize("doubt, shown", [(2000, 2400), (300, 3600)])
def test_only_what_was_measured_overrules_the_accounting_of_a_killed_run(store, doubt, shown):
    store.add_records([record(end=600, state="REQUEUED", cpus=8, cpu_seconds=2400)])
    values = working(6, 8, more=lambda _: {"job.cpu.estimated_time": doubt})
    job = stored(store, reports("7", "n1", range(0, 601, 60), values, end=600))
    assert job.metrics["cpu_seconds"] == pytest.approx(shown)


@pytest.mark.parametrize("late, source", [(0, "samples"), (8, "estimate")])
def test_cpu_time_from_the_nodes_load_is_an_estimate_if_its_begin_was_missed(store, late, source):
    said = {("job.info", ("shared", "false")): 1, "job.report.interval": 30, "job.cpu.count": 4}
    said |= {("cpu_usage_user", ("cpu", "cpu-total")): 80, "system_n_cpus": 4}
    job = stored(store, reports("7", "n1", [late, 15, 30], lambda _: said, 0, 30))
    coverage = job.coverage["cpu_seconds"]
    assert (coverage.source, coverage.sampled) == (source, pytest.approx(1 - late / 30, abs=0.001))


def test_the_close_reports_of_a_restarted_collector_make_no_slowdown(store):
    heard = [*range(0, 100, 10), 196, 196.02, 196.6, *range(200, 331, 10)]
    read_at = {196.02: 196.4}  # a report bears the time at which its poll began

    def values(elapsed):
        return working(1, 1)(read_at.get(elapsed, elapsed))

    job = stored(store, reports("7", "n1", heard, values, end=330))
    assert job.metrics["time_imbalance"] == pytest.approx(1.1, abs=0.1)


def test_a_clock_that_is_ahead_by_the_time_between_two_runs_does_not_mix_them_up(store):
    store.add_records([record(end=120, state="REQUEUED"), record(start=269, end=389)])
    for start, cores in (269, 1), (538, 2):
        moments = range(start, start + 121, 30)
        stored(store, reports("7", "n1", moments, working(cores, 2), end=start + 120))
    found = [(job.state, job.metrics["cpu_seconds"]) for job in store.runs("7")]
    assert found == [("COMPLETED", 240), ("REQUEUED", 120)]


def test_an_older_nodes_short_job_with_a_lost_epilog_has_not_stalled(store):
    def values(at):
        return working(2, 2)(min(at, 20)) | ({"job.memory.usage": GIB} if at <= 20 else {})

    job = stored(store, reports("7", "n1", range(0, 361, 10), values))
    assert (job.runtime, job.findings) == (30, ())
