"""Over-requests, and the lines for the next run."""

import json

import msgspec
import pytest

from racktel.demo.cluster.following import follow_advice
from racktel.jobs.advice.model import Guidance
from racktel.jobs.analysis.rules_file import parse_rules
from racktel.jobs.model import Rights
from racktel.jobs.store import JobStore
from tests.job_data import GIB, START, batch, codes, job_batches, postgres, stored
from tests.jobs.advice.runs import DAY, HOUR, advice_for, command, next_script, ran

MIB = 2**20


def test_accounting_alone_gives_both_findings_and_a_report_that_ends_with_the_lines(store):
    store.add_records([ran()])
    assert codes(store.job("7")) == ["memory_overrequest", "time_overrequest"]
    assert "can miss a brief peak" in store.job("7").findings[0].evidence
    script = next_script(store)
    assert 10 * GIB <= script.memory < 16 * GIB and 4 * HOUR <= script.seconds <= 5 * HOUR
    assert script.cpus == 4
    show = "jobs", "show", "7", "--db", store.database.name
    assert tuple(command(*show).stdout.splitlines()[-2:]) == advice_for(store).lines
    document = json.loads(command(*show, "--json").stdout)
    assert msgspec.convert(document, Guidance) == store.guidance(store.job("7"))


def test_where_nodes_report_accounting_alone_does_not_call_memory_unused(store):
    stored(store, job_batches("1", hosts=["n1"]), "1")
    store.add_records([ran(7, day=1), ran(8, day=1, nodelist="n2"), ran(9, day=-1)])
    noted = [id for id in "789" if "memory_overrequest" in codes(store.job(id))]
    assert noted == ["8", "9"]  # on a host that has no collector, and before any had one


def test_a_leader_learns_nothing_of_the_owners_runs_in_other_accounts(store):
    leader, own = Rights("pi", accounts=("lab",)), {"name": "lammps"}
    store.add_records([ran(account="lab", **own)])
    alone = store.guidance(store.job("7"), leader)
    store.add_records([ran(n, gib=20, day=-n, account="other", **own) for n in range(10, 20)])
    assert store.guidance(store.job("7"), leader) == alone
    whole = store.guidance(store.job("7"), Rights("user1"))
    assert whole == store.guidance(store.job("7")) and whole.usual and whole.advice.runs == 11


def test_a_fitting_request_is_left_alone(store):
    store.add_records([ran(hours=14, gib=40)])
    assert codes(store.job("7")) == [] and advice_for(store).lines == ()


@pytest.mark.parametrize(
    ("earlier", "is_cut"), [((), False), ((1,) * 6, True), ((0.4, 1) * 3, False)]
)
def test_a_modest_excess_is_cut_only_after_several_like_runs(store, earlier, is_cut):
    sizes = enumerate((1, *earlier))
    store.add_records([ran(7 + n, hours=5 * size, gib=16 * size, day=-n) for n, size in sizes])
    script = next_script(store)
    assert (script.seconds < DAY, script.memory < 64 * GIB) == (is_cut, is_cut)
    for one in advice_for(store).requests[1:]:
        assert ("the margin is wide" in one.reason) != is_cut


def test_like_runs_narrow_the_margin_and_one_large_among_thousands_is_covered(store):
    store.add_records([ran()])
    alone = next_script(store)
    store.add_records([ran(100 + n, name=f"case{n}", day=-n / 1000) for n in range(1500)])
    steady = next_script(store)
    assert steady.memory < alone.memory and steady.seconds < alone.seconds
    store.add_records([ran(8, gib=20, day=-30), ran(9, hours=7, day=-31, state="CANCELLED")])
    assert next_script(store).memory >= 25 * GIB and next_script(store).seconds >= 10.5 * HOUR


@pytest.mark.parametrize(
    "difference",
    [{"user": "user2"}, {"name": "other"}, {"nodelist": "n[1-2]"}, {"gpus": 1}, {"day": -70}],
)
def test_other_users_and_other_work_do_not_count(store, difference):
    store.add_records([ran()])
    before = advice_for(store)
    store.add_records([ran(8, hours=20, gib=50, **difference)])
    assert advice_for(store) == before


def test_jobs_of_unknown_owners_are_not_each_others(store):
    store.add_records([ran(user=""), ran(8, gib=50, user="")])
    assert advice_for(store).runs == 1


def test_the_same_request_for_the_same_application_counts_under_another_name(store):
    store.add_records([ran(name="vasp-water"), ran(8, gib=30, name="vasp-benzene")])
    assert next_script(store).memory > 30 * GIB


@pytest.mark.parametrize("state", ["FAILED", "CANCELLED", "NODE_FAIL", "TIMEOUT", "OUT_OF_MEMORY"])
def test_a_job_that_did_not_finish_gets_no_less_of_anything(store, state):
    store.add_records([ran(n, day=-n / 10, cores=1) for n in range(10, 15)])
    store.add_records([ran(state=state, cores=1, hours=24 if state == "TIMEOUT" else 1)])
    script = next_script(store)
    assert script.cpus == 4 and not {"memory_overrequest", "time_overrequest"} & {
        *codes(store.job("7"))
    }
    assert script.seconds == (2 * DAY if state == "TIMEOUT" else DAY)
    assert script.memory == (120 if state == "OUT_OF_MEMORY" else 64) * GIB  # all that a node has


def test_a_similar_run_that_hit_a_limit_stops_the_cut(store):
    hit = ran(8, state="OUT_OF_MEMORY", day=-1), ran(9, hours=24, state="TIMEOUT", day=-2)
    store.add_records([ran(), *hit])
    assert advice_for(store).lines == ()


@pytest.mark.parametrize(("earlier", "is_raised"), [(0.95, False), (0.5, True)])
def test_a_limit_rises_before_uneven_runs_reach_it(store, earlier, is_raised):
    store.add_records([ran(n, hours=18 * earlier, gib=48 * earlier, day=-n) for n in (1, 2, 3)])
    store.add_records([ran(hours=18, gib=48)])
    script = next_script(store)
    assert (script.seconds > DAY, script.memory > 64 * GIB) == (is_raised, is_raised)
    for one in advice_for(store).requests[1:]:  # nobody has told it the queue's limits
        assert ("If the queue gives less" in one.reason) == is_raised


def test_a_requeued_job_may_need_all_of_its_runs_time(store):
    store.add_records([ran(hours=6, day=-1, state="REQUEUED"), ran(hours=1)])
    assert next_script(store).seconds > 7 * HOUR


def test_advice_stays_within_the_queue(store):
    store.kept_rules.replace(parse_rules("advice: {queues: {batch: {time: 30h}}}", "rules"))
    serial = ran(8, hours=20, cores=1, name="serial")
    store.add_records([ran(hours=24, state="TIMEOUT"), serial])
    assert next_script(store).seconds == 30 * HOUR and next_script(store, "8").cpus == 4


@pytest.mark.parametrize(
    "whole", [{"cpus": 128, "cores": 120}, {"cpus": 16, "requested_cpus": 4, "cores": 15}]
)
def test_memory_that_comes_with_a_node_is_not_over_requested(store, whole):
    store.add_records([ran(**whole)])
    assert "memory_overrequest" not in codes(store.job("7"))
    assert next_script(store).memory == 64 * GIB


@pytest.mark.parametrize(("node_cpus", "is_blamed"), [(16, False), (128, True)])
def test_samples_tell_a_whole_node(store, node_cpus, is_blamed):
    def node(host, elapsed):
        return {("system_n_cpus", ("n_cpus", node_cpus)): node_cpus}

    job = stored(store, job_batches(memory=lambda *_: 2 * GIB, more=node))
    assert ("memory_overrequest" in codes(job)) == is_blamed == bool(advice_for(store).lines)


@pytest.mark.parametrize(("limit", "peak"), [(400 * MIB, None), (60 * GIB, 2 * MIB)])
def test_the_systems_memory_is_not_taken_for_a_jobs(store, limit, peak):
    """Alone on its node, and too brief for a reading of its cgroup's memory."""
    values = {"job.start_time": START, "job.cpu.time": 0, "mem_used": 695 * MIB}
    values |= {"mem_total": 64 * GIB, **({"job.memory.peak": peak} if peak else {})}
    about = {"host.name": "n1", "job.id": "7"}
    store.add_records([ran(hours=2 / HOUR, gib=2 / 1024, memory=limit)])
    job = stored(store, [batch(about, START + second, values) for second in (0, 1, 2)])
    assert job.metrics.get("mem_hwm", 0) <= 2 / 1024 and "memory_limit" not in codes(job)
    assert advice_for(store).lines == ()


def test_thin_coverage_gives_no_advice(store):
    batches = job_batches(hosts=["n1"], cores=lambda *_: 1, memory=lambda *_: GIB)
    job = stored(store, batches[:10] + batches[-2:])
    assert "memory_overrequest" not in codes(job) and advice_for(store).lines == ()
    stored(store, batches)
    assert advice_for(store).lines[:2] == ("#SBATCH --ntasks=1", "#SBATCH --cpus-per-task=1")


def test_fewer_cpus_keep_the_memory_and_get_the_time_that_bursts_would_take(store):
    """It may have used all 16 CPUs for a fifth of its time."""
    store.add_records([ran(hours=10, gib=40, cores=4, cpus=16, time_limit=12 * HOUR)])
    script = next_script(store)
    assert 4 < script.cpus <= 8 and "#SBATCH --mem=64G" in advice_for(store).lines
    assert script.seconds > (8 + 2 * 16 / script.cpus) * HOUR


def test_samples_can_hide_bursts_too(store):
    store.add_records([ran(hours=1 / 3, cores=3, cpus=16, time_limit=1440)])
    stored(store, job_batches(hosts=["n1"], cores=lambda *_: 3))
    script = next_script(store)
    assert script.cpus == 4 and script.seconds > 1200 * 3 / 4 + 1200 * 13 / 16


def test_a_job_with_gpus_keeps_its_cpus(store):
    store.add_records([ran(hours=1 / 3, cores=1, cpus=16, gpus=1)])
    stored(store, job_batches(hosts=["n1"], cores=lambda *_: 1))
    assert next_script(store).cpus == 16


def test_ranks_are_never_taken_away(store):
    store.add_records(
        [ran(cpus=16, tasks=16, cores=2), ran(8, cpus=16, tasks=4, cores=2, name="b")]
    )
    assert next_script(store).cpus == 16 and next_script(store, "8").cpus == 4
    assert "#SBATCH --ntasks=4" in advice_for(store, "8").lines


def test_unevenly_placed_tasks_may_all_lie_on_one_node(store):
    tasks = {"cpus": 9, "tasks": 9, "cores": 9, "used_memory": 9 * GIB, "gib": 1}
    store.add_records([ran(nodelist="n[1-2]", memory=128 * GIB, **tasks)])
    assert 8 * GIB < next_script(store).memory < 64 * GIB


@pytest.mark.parametrize("side_by_side", [True, False])
def test_steps_that_run_side_by_side_add_up(store, side_by_side):
    """With one task, four steps that mostly wait would have to take turns."""
    lines = ["JobID|User|State|Start|End|NNodes|AllocCPUS|NTasks|ReqMem|MaxRSS|TotalCPU"]
    lines += ["7|user1|COMPLETED|1767225600|1767229600|1|4||64G||10:00"]
    for step in range(4):
        start = 1767225600 + 1000 * step * (not side_by_side)
        lines += [f"7.{step}||COMPLETED|{start}|{start + 1000}|1|1|1||5G|02:30"]
    command("jobs", "import", "-", "--db", store.database.name, input="\n".join(lines) + "\n")
    [memory] = [one for one in advice_for(store).requests if one.resource == "memory"]
    assert next_script(store).cpus == (4 if side_by_side else 1)
    assert ((memory.advised or memory.given) > 20 * GIB) == side_by_side
    assert ("memory_overrequest" in codes(store.job("7"))) != side_by_side


def test_unused_gpus_go_and_the_type_stays(store):
    def gpus(host, elapsed):
        use = {("job.gpu.utilization", ("gpu", str(n))): 0.9 * (n == 0) for n in range(4)}
        return use | {"job.gpu.count": 4}

    store.add_records([ran(hours=1 / 3, cores=15.5, cpus=16, gpus=4, gpu_types="a100=4")])
    assert next_script(store).gpus == 4
    stored(store, job_batches(hosts=["n1"], more=gpus))
    assert advice_for(store).lines[-1] == "#SBATCH --gres=gpu:a100:1"


def test_a_job_that_has_not_ended_has_no_advice(store):
    assert store.guidance(stored(store, job_batches(ended=False))).advice is None


def test_postgresql_gives_the_same(store):
    runs = [ran(n, name="gmx", user=f"user{n % 8}", cores=n % 4 + 0.5) for n in range(1, 30)]
    rules = parse_rules("advice: {time_margin: 5}", "rules")
    with postgres() as new_url, JobStore(new_url()) as other:
        for one in store, other:
            one.kept_rules.replace(rules)
            one.add_records(runs)
        found = other.guidance(other.job("7"))
        assert found == store.guidance(store.job("7")) and found.usual.users == 5
        assert next_script(other).seconds >= 5 * HOUR


@pytest.mark.parametrize(("users", "runs", "sampled"), [(40, 6, False), (5, 3, True)])
def test_following_it_in_the_simulator_cuts_waste_and_ends_no_job(store, users, runs, sampled):
    trial = follow_advice(store, 100, users, runs, sampled)
    before, after = trial.stubborn, trial.advised
    assert not trial.harmed and after.ended_at_a_limit <= before.ended_at_a_limit
    for name in "core hours", "GiB hours", "hours of time limit":
        assert after.waste[name] < 0.95 * before.waste[name]
    if sampled:
        assert all(job.application for job in store.each())
