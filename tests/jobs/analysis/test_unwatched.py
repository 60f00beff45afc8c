"""A neighbour's storm in an absence of the collector that is too short for a gap."""

import pytest

from racktel.jobs.reports.doubts import caveat, without_findings
from tests.job_data import GIB, START, batch, codes, record, reports, stored, working

OPENS = "lustre.client.operations", ("operation", "open")
READ = "lustre.client.io", ("direction", "read")
LIMIT = "job.memory.limit"
LEFT, BACK = 600, 617.31

pytestmark = pytest.mark.usefixtures("fixed_start")


def run(store, length, cpus, says, is_restarted=True):
    """Of 16 CPUs. The node makes 10 calls a second, and 500,000 more just after `LEFT`."""
    polls = [at for at in range(10, length, 10) if not (is_restarted and LEFT < at < BACK)]
    heard = sorted([3.217, 3.251, *polls, *[BACK] * is_restarted, length - 0.533])
    values = working(cpus, cpus, more=lambda elapsed: says(elapsed + heard[0]))
    batches = reports("7", "n1", heard, values, end=heard[-1])
    for at in heard:
        counts = {OPENS: 10 * at + 500_000 * (at > LEFT + 1), "system_n_cpus": 16}
        batches.append(batch({"host.name": "n1", "job.id": "7"}, START + at, counts))
    store.add_records([record(start=3, end=length, cpus=cpus)])
    return stored(store, batches)


def counting(before, after):
    def says(at):
        away = after if at > LEFT + 1 else before
        return {"job.report.interval": 10} | ({"job.unwatched.time": away} if away else {})

    return says


def older(_):
    return {}


NODES = {"first": counting(0, 17), "again": counting(9, 26), "wiped": counting(700, 614)}


@pytest.mark.parametrize("length", [1200, 24_000])
@pytest.mark.parametrize("says", [*NODES.values(), older], ids=[*NODES, "older"])
def test_it_is_not_given_to_a_job_with_a_part_of_the_node(store, length, says):
    job = run(store, length, 12, says)
    assert not job.findings and not job.shared
    assert job.metrics["max_mds"] == pytest.approx(10)
    assert 0.95 < job.coverage["max_mds"].sampled < 1 and job.coverage["cpu_seconds"].sampled == 1


@pytest.mark.parametrize("length", [1200, 24_000])
@pytest.mark.parametrize("says", [counting(0, 17), older], ids=["today's", "older"])
def test_a_job_with_the_whole_node_had_no_neighbour(store, length, says):
    assert codes(run(store, length, 16, says)) == ["metadata_storm"]


@pytest.mark.parametrize("length", [1200, 24_000])
@pytest.mark.parametrize("says", [counting(0, 0), older], ids=["today's", "older"])
def test_with_no_absence_the_storm_is_the_jobs(store, length, says):
    job = run(store, length, 12, says, is_restarted=False)
    assert codes(job) == ["metadata_storm"] and job.coverage["max_mds"].sampled == 1


@pytest.mark.parametrize("away, found", [(4, []), (200, ["silent"])])
def test_a_short_restart_between_two_steps_is_no_silence(store, away, found):
    def values(elapsed):
        said = counting(0, away)(elapsed)
        return working(4, 4, more=lambda _: said)(min(elapsed, 600) + max(elapsed - 1000, 0))

    steps = reports("7", "n1", range(0, 601, 10), values, end=600)
    steps += reports("7", "n1", range(1000, 3001, 10), values, 0, 3000)
    assert codes(stored(store, steps)) == found


@pytest.mark.parametrize("back", [BACK, 650.31])
@pytest.mark.parametrize("early", [0, 3], ids=["at the return", "before it"])
@pytest.mark.parametrize("reason", ["cgroup_gone", "id_file", "epilog"])
def test_a_job_that_ends_in_an_absence_gets_nothing_of_its_successors(store, back, early, reason):
    def says(at):
        ended = {("job.ended", ("reason", reason)): 1} if at > LEFT else {}
        return counting(0, back - LEFT)(at) | ended

    heard = [*range(0, LEFT + 1, 10), back]
    batches = reports("7", "n1", heard, working(16, 16, more=says), end=back - early)
    for at in heard:
        counts = {OPENS: 10 * at + 900_000 * (at > LEFT), "system_n_cpus": 16}
        batches.append(batch({"host.name": "n1", "job.id": "7"}, START + at, counts))
    job = stored(store, batches)
    assert not job.findings and job.metrics["max_mds"] == pytest.approx(10)


def test_a_steady_job_did_not_slow_down_in_the_absence_in_which_it_ended(store):
    def values(at):
        return working(4, 4, more=counting(0, 17))(at) | {"job.cpu.time": 4 * min(at, LEFT + 1)}

    job = stored(store, reports("7", "n1", [*range(0, LEFT + 1, 10), BACK], values, end=BACK))
    assert job.metrics["time_imbalance"] == pytest.approx(1, abs=0.05)


def stormed(store, heard, read, storm_from, values, more=()):
    """The node's counts are `read` at other moments than the job is `heard` of."""
    batches = reports("7", "n1", heard, values, end=heard[-1])
    for at in read:
        counts = {OPENS: 10 * at + 500_000 * (at >= storm_from), **dict(more)}
        batches.append(batch({"host.name": "n1", "job.id": "7"}, START + at, counts))
    return stored(store, batches)


@pytest.mark.parametrize("storm_from", [600, 610], ids=["read after it", "read before it"])
@pytest.mark.parametrize("counted_at", [600, 600.97, None], ids=["due", "woken", "older"])
def test_a_hang_in_the_middle_of_a_poll_spoils_the_steps_on_both_sides(
    store, storm_from, counted_at
):
    def says(elapsed):
        away = {"job.unwatched.time": 0.9} if elapsed + 4 > (counted_at or 0) + 0.7 else {}
        return {"job.report.interval": 10, **away} if counted_at else {}

    read = [3.217, *range(10, 1200, 10), 1199.467]
    job = stormed(store, sorted([*read, 600.97]), read, storm_from, working(4, 4, more=says))
    assert not job.findings and job.metrics["max_mds"] == pytest.approx(10)


@pytest.mark.parametrize("has_prolog", [False, True])
def test_only_hooks_rule_out_a_second_job_on_cpus_that_were_all_given(store, has_prolog):
    def says(at):
        ending = "epilog" if has_prolog else "cgroup_gone"
        ended = {("job.ended", ("reason", ending)): 1} if at == 1200 else {}
        return counting(0, 17)(at) | {"job.suspended": 0} | ended

    heard = sorted({*range(0, 1201, 10), BACK} - {610})
    job = stormed(store, heard, heard, BACK, working(16, 16, more=says), {"system_n_cpus": 16})
    assert codes(job) == ["metadata_storm"] * has_prolog


def test_an_older_nodes_return_looks_like_an_end_and_what_leaps_there_is_not_the_jobs(store):
    heard = [3.217, *range(10, 601, 10), 606.94]
    job = stormed(store, heard, heard, 601, working(4, 4))
    assert not job.findings and job.metrics["max_mds"] == pytest.approx(10)


@pytest.mark.parametrize(
    "heard", [[3.217, 9.1], [3.217, 24.6], [3.217, 10, 16.94], [8.4, 10, 31.2]]
)
def test_an_older_node_that_hangs_soon_after_a_begin_gives_the_job_no_storm(store, heard):
    job = stormed(store, heard, heard, heard[-1], working(4, 4))
    assert not job.findings and job.metrics.get("max_mds", 10) == pytest.approx(10)


@pytest.mark.parametrize("heard", [[3.217, 9.1], [3.217, 10, 16.94]])
def test_a_brief_job_on_an_older_node_keeps_its_ordinary_counts(store, heard):
    job = stormed(store, heard, heard, 9999, working(4, 4))
    assert (job.metrics["max_mds"], job.coverage["max_mds"].sampled) == pytest.approx((10, 1))


@pytest.mark.parametrize("limit, cpus", [(8, None), (60, 16)])
def test_an_older_nodes_word_that_a_job_with_little_memory_has_all_cpus_is_not_taken(
    store, limit, cpus
):
    heard, values = range(0, 1201, 10), working(3.8, 16, more=lambda _: {LIMIT: limit * GIB})
    job = stormed(store, heard, heard, 9999, values, {"system_n_cpus": 16, "mem_total": 64 * GIB})
    assert (job.cpus, codes(job)) == (cpus, ["low_cpu"] * bool(cpus))


def test_an_older_node_that_wakes_just_before_a_poll_may_have_read_the_last_one_late(store):
    read = [3.217, *range(10, 1200, 10), 1199.467]
    job = stormed(store, sorted([*read, 609.97]), read, 600, working(4, 4))
    assert not job.findings and job.metrics["max_mds"] == pytest.approx(10)


@pytest.mark.parametrize("back", [606.94, 608.42])
def test_an_older_nodes_late_last_report_needs_no_known_successor_to_be_doubted(store, back):
    heard = [3.217, *range(10, 601, 10), back]
    batches = reports("7", "n1", heard, working(4, 4), end=603.28)
    for at in heard:
        counts = {OPENS: 10 * at + 900 * (at > 601)}
        batches.append(batch({"host.name": "n1", "job.id": "7"}, START + at, counts))
    assert stored(store, batches).metrics["max_mds"] == pytest.approx(10)


def test_a_job_whose_traffic_was_all_unwatched_is_not_said_to_have_done_no_work(store):
    def says(at):
        return {"job.report.interval": 10, "job.unwatched.time": at}

    heard = range(0, 1201, 10)
    [finding] = stormed(store, heard, heard, 600, working(0.01, 4, more=says)).findings
    assert (finding.title, finding.severity.name) == ("The job used almost no CPU time", "WARNING")


def test_an_end_that_is_reported_with_an_earlier_polls_time_is_in_that_absence(store):
    def says(at):
        return counting(0, 15)(at + 2) | {("job.ended", ("reason", "epilog")): at // LEFT}

    heard = range(0, LEFT + 1, 10)
    batches = reports("7", "n1", heard, working(16, 16, more=says), end=LEFT + 1.9)
    for at in heard:
        counts = {OPENS: 10 * at + 900_000 * (at == LEFT), "system_n_cpus": 16}
        batches.append(batch({"host.name": "n1", "job.id": "7"}, START + at, counts))
    job = stored(store, batches)
    assert not job.findings and job.metrics["max_mds"] == pytest.approx(10)


@pytest.mark.parametrize("is_older", [False, True])
def test_after_a_lost_epilog_only_an_absence_at_the_end_costs_the_last_interval(store, is_older):
    def says(at):
        return {} if is_older else {"job.report.interval": 10} | counting(0, 9)(at - 500)

    heard = sorted([3.217, *range(10, 1201, 10), *[607.3] * is_older])
    batches = reports("7", "n1", heard, working(4, 4, more=says))
    for at in heard:
        counts = {OPENS: 10 * min(at, 603) + 500_000 * (is_older and at > 603)}
        batches.append(batch({"host.name": "n1", "job.id": "7"}, START + at, counts))
    store.add_records([record(start=3, end=603, cpus=4)])
    job = stored(store, batches)
    assert not job.findings and (job.coverage["max_mds"].sampled == 1) != is_older


@pytest.mark.parametrize("counted_until, is_whole", [(30, False), (38.05, True)])
def test_cpu_time_that_an_older_node_lost_at_the_end_is_not_covered(store, counted_until, is_whole):
    def values(elapsed):
        return working(4, 4)(min(elapsed, counted_until - 2.02))

    job = stored(store, reports("7", "n1", [2.02, 10, 20, 30, 38.05], values, end=38.05))
    assert job.coverage["cpu_seconds"].sampled == pytest.approx(1 if is_whole else 0.777, abs=0.01)


@pytest.mark.parametrize("phase", range(10))
def test_a_timer_that_began_at_any_second_shows_no_absence(store, phase):
    heard = [phase + at for at in (*range(0, 601, 10), 600.123, 600.517)]
    job = stormed(store, heard, heard, 10_000, working(4, 4))
    assert job.coverage["max_mds"].sampled == pytest.approx(1, abs=0.002)


def test_a_final_total_that_bears_an_earlier_polls_time_holds_until_the_end(store):
    def values(at):
        return working(16, 16)(76 if at == 70 else at)

    job = stored(store, reports("7", "n1", range(0, 71, 10), values, end=76))
    assert job.metrics["cpu_efficiency"] == pytest.approx(100)


def test_a_total_is_a_lower_bound_if_the_collector_came_back_just_after_the_begin(store):
    heard = [1.79, *range(10, 271, 10)]
    batches = reports("7", "n1", heard, working(16, 16, more=counting(1.79, 1.79)), 0, 270)
    for at in heard:
        counts = {READ: 3e8 + 2e6 * at, "system_n_cpus": 16}
        batches.append(batch({"host.name": "n1", "job.id": "7"}, START + at, counts))
    assert stored(store, batches).coverage["lustre_read_bytes"].is_partial


def ends_unseen(more):
    """It uses 1 of 4 cores. The collector is away from `LEFT` until `BACK`, which seems its end."""

    def values(at):
        said = counting(0, BACK - LEFT)(at) | (more if at > LEFT else {})
        said |= {"job.suspended": 0, "job.memory.usage": GIB, "job.memory.peak": GIB}
        return working(1, 4, more=lambda _: said)(min(at, LEFT + 2)) | said

    return reports("7", "n1", [*range(0, LEFT + 1, 10), BACK], values, end=BACK)


def test_a_peak_of_memory_that_may_have_gone_with_its_cgroup_is_a_lower_bound(store):
    job = stored(store, ends_unseen({}))
    assert caveat(job, "mem_hwm").endswith("lower bound") and job.demand.memory is None


def test_cpu_in_use_is_no_surer_than_the_cpu_time_that_it_comes_from(store):
    batches = ends_unseen({"job.cpu.time": 660, "job.cpu.estimated_time": 60})
    assert caveat(stored(store, batches), "avg_cpuusage").startswith("an estimate")
    store.add_records([record(start=0, end=602, cpus=4, cpu_seconds=602)])
    job = stored(store, batches)
    assert job.metrics["avg_cpuusage"] == 1 and caveat(job, "avg_cpuusage") == "from accounting"


def test_readings_during_a_slow_epilog_cover_nothing_of_the_run(store):
    heard = [6, 10, 20, 20.4]
    said = counting(6, 6)(0) | {"job.cpu.time": 21, "job.cpu.estimated_time": 21}
    batches = reports("7", "n1", heard, working(0, 4, more=lambda _: said), 0, 20.4)
    batches += [batch({"host.name": "n1", "job.id": "7"}, START + at, {READ: 9e9}) for at in heard]
    store.add_records([record(start=0, end=5, cpus=4, cpu_seconds=19)])
    job = stored(store, batches)
    assert "lustre_read_bytes" not in job.metrics and not job.findings
    assert job.metrics["cpu_seconds"] == 19


def test_an_absence_in_which_a_job_may_have_been_suspended_is_not_covered(store):
    def values(at):
        said = {"job.report.interval": 10} | ({"job.unwatched.time": 20} if at > 40 else {})
        return working(4, 4, more=lambda _: said)(at - 15 * (at > 40))

    job = stored(store, reports("7", "n1", [0, 10, 20, 30, 40, 60, 70, 80], values, end=80))
    assert job.coverage["avg_cpuusage"].sampled == job.coverage["cpu_efficiency"].sampled == 0.75


@pytest.mark.parametrize("is_accounted", [False, True])
def test_an_older_nodes_overdue_poll_that_reports_the_end_is_not_the_jobs(store, is_accounted):
    def values(elapsed):
        return working(0.1, 4)(elapsed) | ({"job.cpu.time": 3} if elapsed > 10 else {})

    batches = reports("7", "n1", [9.41, 9.69, 10, 20], values, end=24.57)
    for at in 9.43, 10, 20, 24.57:
        counts = {OPENS: 160_000 * (at > 10)}
        batches.append(batch({"host.name": "n1", "job.id": "7"}, START + at, counts))
    store.add_records([record(start=9, end=18, cpus=4, cpu_seconds=0.9)] * is_accounted)
    job = stored(store, batches)
    assert not job.metrics.get("max_mds")
    assert caveat(job, "cpu_seconds").startswith(("an estimate", "from accounting")[is_accounted])


def test_an_older_nodes_long_absence_over_accountings_end_is_not_the_jobs(store):
    store.add_records([record(start=3, end=8, cpus=4, cpu_seconds=0.5)])
    heard = [3.31, 3.57, 48.57]
    job = stormed(store, heard, heard, 10, working(0.13, 4))
    assert job.metrics.get("max_mds", 0) < 11 and job.metrics["cpu_seconds"] == 0.5


def test_a_job_whose_cpus_are_unknown_is_not_called_healthy(store):
    heard, values = range(0, 1201, 10), working(3.8, 16, more=lambda _: {LIMIT: 8 * GIB})
    job = stormed(store, heard, heard, 9999, values, {"system_n_cpus": 16, "mem_total": 64 * GIB})
    assert without_findings(job) == (
        "Too little seen to judge",
        "It is not known how many CPUs it was given.",
    )


@pytest.mark.parametrize("has_io", [False, True])
def test_a_healthy_verdict_says_if_it_is_not_about_io(store, has_io):
    heard = range(0, 1201, 10)
    title, reason = without_findings(
        stormed(store, heard, heard[: 999 * has_io], 9999, working(4, 4))
    )
    assert (title, "I/O" in reason) == ("Nothing looks wrong", not has_io)


def test_an_older_node_that_first_sees_a_job_in_its_epilog_has_only_an_estimate(store):
    of_the_node = {"job.cpu.time": 5.7, "job.memory.usage": GIB, "mem_used": GIB}
    values = working(0, 4, more=lambda _: of_the_node)
    job = stored(store, reports("7", "n1", [16.3, 20, 28.4], values, 0.7, 28.4))
    assert caveat(job, "cpu_efficiency").startswith("an estimate")
    assert "mem_hwm" not in job.metrics and job.verdict == "too_little_seen"
