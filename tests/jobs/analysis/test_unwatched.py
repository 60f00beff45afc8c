"""A neighbour's storm in an absence of the collector that is too short for a gap."""

import pytest

from tests.job_data import START, batch, codes, record, reports, stored, working

OPENS = "lustre.client.operations", ("operation", "open")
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
    assert 0.96 < job.coverage["max_mds"].sampled < 1 and job.coverage["cpu_seconds"].sampled == 1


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
def test_a_whole_node_is_the_jobs_only_until_an_end_that_may_have_come_early(
    store, back, early, reason
):
    def says(at):
        ended = {("job.ended", ("reason", reason)): 1} if at > LEFT else {}
        return counting(0, back - LEFT)(at) | ended

    heard = [*range(0, LEFT + 1, 10), back]
    batches = reports("7", "n1", heard, working(16, 16, more=says), end=back - early)
    for at in heard:
        counts = {OPENS: 10 * at + 900_000 * (at > LEFT), "system_n_cpus": 16}
        batches.append(batch({"host.name": "n1", "job.id": "7"}, START + at, counts))
    assert codes(stored(store, batches)) == ["metadata_storm"] * (reason == "epilog")


def test_a_steady_job_did_not_slow_down_in_the_absence_in_which_it_ended(store):
    def values(at):
        return working(4, 4, more=counting(0, 17))(at) | {"job.cpu.time": 4 * min(at, LEFT + 1)}

    job = stored(store, reports("7", "n1", [*range(0, LEFT + 1, 10), BACK], values, end=BACK))
    assert job.metrics["time_imbalance"] == pytest.approx(1, abs=0.05)
