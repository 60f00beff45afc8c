"""Whose a reading is, on nodes that have several jobs."""

import itertools

import numpy as np
import pytest

from racktel.jobs.identity import SHARED, SHARING
from racktel.jobs.importers.files import Importer
from racktel.jobs.reports.doubts import caveat, short_caveat
from racktel.jobs.storage.digest import digest, waiting
from racktel.jobs.store import JobStore
from racktel.jobs.tracks import NODE_PREFIX
from racktel.model.batch import Batch
from tests.job_data import START, batch, codes, job_batches, record, reports, stored, working

WATTS = "redfish_power_powercontrol_power_consumed_watts"
OPENS = "lustre.client.operations", ("operation", "open")
MIB = 2**20


def node(moments, values, jobs_at):
    """The node's own readings, as `job_labels` leaves them."""
    batches = []
    for at in moments:
        there = jobs_at(at)
        label = {"job.id": there[0]} if len(there) == 1 else {"job.shared": True}
        batches.append(batch({"host.name": "n1", **label}, START + at, values(at)))
    return batches


def visited(length, interval):
    """Job 7 has 12 CPUs. Job 8 has 4 for the second quarter, and makes 50,000 calls a second."""
    since, until = length // 4, length // 2
    moments = range(0, length + 1, interval)

    def values(at):
        stormy = min(max(at - since, 0), until - since)
        return {OPENS: 10 * at + 50_000 * stormy, WATTS: 400}

    quiet = working(12, 12, lambda elapsed: since <= elapsed < until or elapsed == length)
    return (
        reports("7", "n1", moments, quiet, end=length),
        reports(
            "8", "n1", range(since, until + 1, interval), working(4, 4, lambda _: True), end=until
        ),
        node(moments, values, lambda at: ["7", "8"] if since < at < until else ["7"]),
    )


@pytest.mark.parametrize("length, interval", [(1200, 30), (24000, 20)])
def test_a_neighbours_storm_is_not_the_jobs_and_energy_is_divided_by_cpus(store, length, interval):
    job = stored(store, [*itertools.chain(*visited(length, interval))])
    assert job.shared and not job.findings
    assert job.metrics["max_mds"] == pytest.approx(10)
    assert job.coverage["max_mds"].sampled == pytest.approx(0.75, abs=0.01)
    calls = store.timelines(job)["metadata"]
    during = (calls.times > START + 0.27 * length) & (calls.times <= START + length / 2)
    assert np.isnan(calls.values[0, during]).all() and np.nanmax(calls.values) < 11
    whole, other = 400 * length / 3.6e6, store.job("8")
    assert other.metrics["energy_kwh"] == pytest.approx(whole / 16)
    assert job.metrics["energy_kwh"] == pytest.approx(whole * 15 / 16)
    assert job.coverage["energy_kwh"].source == "estimate" and "max_mds" not in other.metrics


@pytest.mark.parametrize("length", [1200, 24_000])
@pytest.mark.parametrize("is_older, lost", [(False, 10), (False, 100), (True, 100)])
@pytest.mark.parametrize("is_known", [False, True])
@pytest.mark.usefixtures("fixed_start")
def test_a_neighbour_whose_reports_were_all_lost_is_not_taken_for_the_job(
    store, length, is_older, lost, is_known
):
    heard = [at for at in range(0, length + 1, 10) if not 600 < at <= 600 + lost]
    stay = 0.8 * lost

    def said(at):
        counted = {"job.shared.time": stay} if at > 600 else {}
        return {} if is_older else {"job.report.interval": 10, **counted}

    quiet = reports("7", "n1", heard, working(12, 12, lambda at: at == length, said), end=length)
    calls = node(heard, lambda at: {OPENS: 10 * at + 50_000 * stay * (at > 600)}, lambda _: ["7"])
    if is_known:
        stored(store, reports("8", "n1", [602, 602 + stay], working(4, 4), end=602 + stay))
    job = stored(store, quiet + calls)
    assert job.shared and not job.findings and job.metrics["max_mds"] == pytest.approx(10)
    assert 0.9 < job.coverage["max_mds"].sampled <= 1 - lost / length + 1e-4


@pytest.mark.parametrize("is_known", [False, True])
def test_an_older_nodes_last_word_on_company_counts_though_no_report_is_missed(store, is_known):
    heard = range(0, 1201, 60)
    quiet = reports("7", "n1", heard, working(12, 12, lambda at: at == 1200), end=1200)
    calls = node(heard, lambda at: {OPENS: 10 * at + 1_500_000 * (at > 600)}, lambda _: ["7"])
    if is_known:
        stored(store, reports("8", "n1", [610, 640], working(4, 4), end=640))
    job = stored(store, quiet + calls)
    assert job.shared and not job.findings
    assert job.metrics.get("max_mds") == (pytest.approx(10) if is_known else None)


@pytest.mark.parametrize("cpus, is_older, is_its_own", [(12, 0, 0), (16, 0, 1), (16, 1, 0)])
def test_the_nodes_counts_of_an_absence_are_only_a_whole_node_jobs(
    store, cpus, is_older, is_its_own
):
    heard = [at for at in range(0, 1201, 10) if not 600 < at < 700]
    values = working(cpus, cpus, more=lambda _: {} if is_older else {"job.report.interval": 10})

    def counts(at):
        return {OPENS: 10 * at + 5_000_000 * (at > 600), "system_n_cpus": 16}

    calls = node(heard, counts, lambda _: ["7"])
    job = stored(store, reports("7", "n1", heard, values, end=1200) + calls)
    assert not job.shared and codes(job) == ["metadata_storm"] * is_its_own


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))])
def test_energy_is_the_same_whichever_sender_is_late(store, order):
    senders = visited(1200, 60)
    for index in order:
        stored(store, senders[index])
    found = [store.job(id).metrics["energy_kwh"] * 3.6e6 for id in "78"]
    assert found == pytest.approx([450_000, 30_000])


def test_a_short_jobs_energy_is_of_its_own_seconds_however_many_readings_its_node_has(store):
    """Job 9 raises the node from 200 to 1,000 W for 30 s, and has half of the CPUs then."""
    since, until, batches = 2013, 2043, []
    moments = sorted([*range(0, 4001, 10), since, until])
    for at in moments:
        joules = 200 * at + 800 * min(max(at - since, 0), until - since)
        sharing = "7,8,9" if since <= at < until else "7,8"
        about = {"host.name": "n1", SHARED: True, SHARING: sharing}
        batches.append(batch(about, START + at, {"node_rapl_package_joules_total": joules}))
    for id in "78":
        batches += reports(id, "n1", moments, working(2, 2, lambda _: True), end=4000)
    batches += reports("9", "n1", [since, until], working(4, 4, lambda _: True), end=until)
    stored(store, batches)
    assert store.job("9").metrics["energy_kwh"] * 3.6e6 == pytest.approx(15_000)


def test_an_ended_jobs_energy_does_not_wait_for_its_nodes_turn(store):
    own, visitor, of_the_node = visited(1200, 60)
    store.add_batch(Batch.join([*own, *visitor, *of_the_node]))
    for id in "787":
        digest(store.database, [id], store.rules, START + 1200)
    assert any(id.startswith(NODE_PREFIX) for id in waiting(store.database))
    found = [store.job(id).metrics["energy_kwh"] * 3.6e6 for id in "78"]
    assert found == pytest.approx([450_000, 30_000])


def test_energy_that_has_come_in_part_is_marked_until_the_rest_comes(store):
    moments = range(0, 6001, 60)
    own = reports("7", "n1", moments, working(4, 4, lambda _: True), end=6000)
    other = reports("8", "n1", moments, working(4, 4, lambda _: True), end=6000)
    of_the_node = node(moments, lambda at: {WATTS: 400}, lambda at: ["7", "8"])
    job = stored(store, [*own, *other, *of_the_node[:-5]])
    assert job.metrics["energy_kwh"] * 3.6e6 == pytest.approx(200 * 5700)
    assert caveat(job, "energy_kwh") == "an estimate, covers 95% of the job"
    assert short_caveat(job, "energy_kwh") == " (95% seen)"
    assert "only a part of the run for 2 of 2 jobs" in store.report().notes[0]
    job = stored(store, of_the_node[-5:])
    assert caveat(job, "energy_kwh") == "an estimate" and not store.report().notes


def test_senders_that_give_each_job_the_nodes_readings_give_out_no_more_than_it_did(store):
    def more(elapsed):
        return {"node_rapl_package_joules_total": 300 * elapsed, OPENS: 20_000 * elapsed}

    def values(cpus):
        return lambda t: {"job.cpu.time": cpus * t, "job.cpu.count": cpus, **more(t)}

    moments = range(0, 1201, 60)
    for id, cpus in ("7", 2), ("8", 6):
        stored(store, reports(id, "n1", moments, values(cpus), end=1200))
    jobs = [store.job(id) for id in "78"]
    assert [job.metrics["energy_kwh"] for job in jobs] == pytest.approx([0.025, 0.075])
    assert all(job.shared and not job.findings for job in jobs)


def test_tacc_stats_counters_are_nobodys_while_two_jobs_have_the_node(tmp_path):
    lines = ["$tacc_stats 2.3.5", "$hostname n1", "!llite open,E close,E"]
    for step in range(13):
        ids = "7,8" if 4 <= step <= 8 else "7"
        marks = {0: "%begin 7", 4: "%begin 8", 8: "%end 8", 12: "%end 7"}
        lines += ["", f"{START + 600 * step} {ids} n1", *[marks.get(step)] * (step in marks)]
        lines.append(f"llite /scratch {600 * step + 10**8 * min(max(step - 4, 0), 4)} 0")
    (tmp_path / "raw").write_text("\n".join(lines) + "\n")
    with JobStore(str(tmp_path / "jobs.db")) as store:
        importer = Importer(store, pytest.fail)
        importer.load(str(tmp_path / "raw"))
        importer.flush()
        store.settle()
        job = store.job("7")
        assert job.shared and not job.findings and job.metrics["max_mds"] == pytest.approx(1)


def test_slurms_energy_for_a_shared_node_is_divided_too(store):
    for id, cpus in ("7", 2), ("8", 6):
        stored(
            store,
            reports(id, "n1", range(0, 1201, 60), working(cpus, cpus, lambda _: True), end=1200),
        )
        store.add_records([record(id, cpus=cpus, energy_joules=3.6e6)])
    store.settle()
    assert [store.job(id).metrics["energy_kwh"] for id in "78"] == pytest.approx([0.25, 0.75])


def test_accounting_alone_tells_which_jobs_must_divide_a_nodes_energy(store):
    for id, cpus, start, end in ("7", 2, 0, 1200), ("8", 6, 600, 1200), ("9", 1, 1200, 1800):
        store.add_records([record(id, start, end, cpus=cpus, energy_joules=3000 * (end - start))])
        store.settle()
    assert not any(step.changes for step in store.reanalyse(store.keys()))
    found = [(job.metrics["energy_kwh"], job.shared) for job in store.each(order="start")]
    assert found == [(0.625, True), (0.375, True), (0.5, False)]


@pytest.mark.parametrize(
    "metric, busy, given, found, efficiency",
    [
        ("gpu.utilization", (0, 0), None, [], None),
        ("gpu.utilization", (0, 0), 0, [], None),
        ("job.gpu.utilization", (0, 0), 0, [], None),  # as the first release's nodes report them
        ("gpu.utilization", (0.9, 0), 1, [], 90),
        ("gpu.utilization", (0.9, 0), 2, ["idle_gpus"], 45),
        ("job.gpu.utilization", (0, 0), None, ["idle_gpus"], 0),
    ],
)
def test_a_job_answers_only_for_the_gpus_that_it_was_given(
    store, metric, busy, given, found, efficiency
):
    gpus = {(metric, ("gpu", str(n))): share for n, share in enumerate(busy)}
    store.add_records([record(gpus=given)])
    job = stored(store, job_batches(hosts=["n1"], more=lambda *_: gpus))
    assert (codes(job), job.metrics.get("gpu_efficiency")) == (found, pytest.approx(efficiency))


def test_a_meter_that_restarts_from_its_register_adds_no_energy(store):
    def more(host, elapsed):
        return {"node_rapl_package_joules_total": 300 * elapsed + (1e7 if elapsed < 600 else 5e4)}

    job = stored(store, job_batches(hosts=["n1"], more=more))
    assert job.metrics["energy_kwh"] == pytest.approx(0.1 * 39 / 40)  # a guess could be too high
    assert job.coverage["energy_kwh"].sampled == 39 / 40


def test_accounting_beats_the_estimate_of_a_collector_that_was_away_at_the_end(store):
    store.add_records([record(end=3000, cpus=2, cpu_seconds=4200)])
    values = working(
        0, 2, lambda _: True, lambda t: {"job.cpu.time": 5000 if t > 2400 else 1.4 * t}
    )
    job = stored(store, reports("7", "n1", [*range(0, 2401, 60), 3000], values, end=3000))
    assert (job.metrics["cpu_seconds"], job.coverage["cpu_seconds"].source) == (4200, "accounting")


def test_cpu_time_that_the_node_could_only_estimate_is_not_covered(store):
    values = working(2, 2, more=lambda t: {"job.cpu.estimated_time": 600} if t == 1200 else {})
    job = stored(store, reports("7", "n1", range(0, 1201, 60), values, end=1200))
    assert job.coverage["cpu_seconds"].sampled == 0.75


def test_the_allocation_is_the_schedulers(store):
    store.add_records([record(cpus=2, memory=2**34)])
    job = stored(store, job_batches(hosts=["n1"], cores=lambda *_: 2))
    assert (job.cpus, job.findings) == (2, ())
    assert (job.metrics["cpu_efficiency"], job.metrics["memory_efficiency"]) == pytest.approx(
        (100, 50)
    )


@pytest.mark.parametrize(
    "shares, stacked",
    [
        ({"eth0": 60, "eth1": 40, "bond0": 100, "bond0.7": 100, "br0": 100, "veth1a": 9}, ()),
        ({"bond0": 100, "vlan7": 100}, ()),
        ({"eth0": 100, "uplink": 100}, ("uplink",)),
    ],
)
def test_stacked_interfaces_count_once(store, shares, stacked):
    def more(host, elapsed):
        sent = {("net_bytes_sent", ("interface", n)): s * MIB * elapsed for n, s in shares.items()}
        return sent | {("system.network.stacked", ("interface", name)): 1 for name in stacked}

    assert stored(store, job_batches(more=more)).metrics["avg_ethbw"] == pytest.approx(100)


@pytest.mark.parametrize(
    "names", ["sda sda1 dm-0 md0 loop0", "nvme0n1 nvme0c0n1 nvme0n1p2", "rbd0"]
)
def test_stacked_disks_count_once(store, names):
    def more(host, elapsed):
        return {("diskio_write_bytes", ("name", name)): MIB * elapsed for name in names.split()}

    assert stored(store, job_batches(more=more)).metrics["avg_blockbw"] == pytest.approx(1)


def test_a_daos_client_outside_any_job_is_no_job(store):
    about = {"host.name": "n1", "job.id": "python", "daos.job.id": "n1-41", "process.pid": 41}
    stored(store, [batch(about, START + t, {"client_pool_xferred_fetch": t}) for t in (0, 60)])
    assert not [*store.each()]


def test_a_neighbour_whose_last_reports_are_lost_keeps_its_share_until_its_accounted_end(store):
    moments, shared = range(0, 1201, 60), working(4, 4, lambda _: True)
    store.add_records([record("7", cpus=4), record("8", cpus=4)])
    batches = reports("7", "n1", moments, shared, end=1200) + reports(
        "8", "n1", moments[:11], shared
    )
    job = stored(store, batches + node(moments, lambda _: {WATTS: 400}, lambda _: ["7", "8"]))
    assert job.metrics["energy_kwh"] == pytest.approx(200 * 1200 / 3.6e6)


def test_a_job_between_two_steps_and_its_neighbour_do_not_both_get_that_energy(store):
    """The node says that job 7 is alone while job 8 has no cgroup."""
    moments = range(0, 1201, 30)
    steps = [at for at in moments if not 300 < at < 900]
    batches = reports("7", "n1", moments, working(4, 4, lambda at: at in steps), end=1200)
    batches += reports("8", "n1", steps, working(1, 4, lambda _: True), end=1200)
    batches += node(
        moments,
        lambda at: {"node_rapl_package_joules_total": 300 * at},
        lambda at: ["7", "8"] if at in steps else ["7"],
    )
    stored(store, batches)
    assert [store.job(id).metrics["energy_kwh"] for id in "78"] == pytest.approx([0.05, 0.05])


def test_company_at_a_steps_end_is_of_the_past_and_not_of_the_time_until_the_next(store):
    def values(at):  # a lost epilog's ghost was there for a moment at its start
        return working(8, 8, shared=lambda at: at in (0, 100, 400))(at)

    ghost = reports("6", "n1", [-500, -400, 0.5], lambda _: working(8, 8)(100), -500, 0.5)
    store.add_records([record("6", -500, -400, cpus=8)])
    steps = reports("7", "n1", [0, 1, *range(10, 101, 10)], values, end=100)
    steps += reports("7", "n1", range(110, 401, 10), values, 0, 400)
    assert not stored(store, ghost + steps).shared
