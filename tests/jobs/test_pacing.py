"""When summaries are worked out, on a simulated clock."""

from collections import defaultdict
from itertools import pairwise

from racktel.jobs.storage.pacing import Backlog, Pacing


def simulate(jobs, cost, seconds, ends=None, replicas=1):
    """Each job has new samples every second. Returns the times of each one's summaries."""
    pacings, ends = [Pacing(0) for _ in range(replicas)], dict(ends or {})
    oldest, made = {str(job): 0 for job in range(jobs)}, defaultdict(list)
    for now in range(seconds):
        for pacing in pacings:
            waiting = {
                job: Backlog(key, now >= ends.get(job, seconds)) for job, key in oldest.items()
            }
            overdue, optional = pacing.choose(waiting, now)
            for job in overdue + optional:
                if job not in overdue:
                    if not pacing.has_spare_time:
                        break
                    pacing.spend_spare_time(cost)
                made[job].append(now)
                oldest[job] += 1
                pacing.summarised(job, now, cost, now)
                if waiting[job].is_urgent:
                    del oldest[job]
    return made


def waits(times):
    return [later - earlier for earlier, later in pairwise(times)]


def test_in_a_small_cluster_a_summary_follows_at_once_and_then_each_fiftieth_of_the_run():
    times = simulate(2, 0.005, 1000, {"0": 900})["0"]
    assert (times[0], times[-1]) == (0, 900)
    assert all(wait <= at / 50 + 1 for at, wait in zip(times, waits(times), strict=False))


def test_a_large_cluster_meets_the_deadlines_and_spends_little_more():
    made = simulate(100, 0.3, 1000, {"7": 500, "99": 500})
    assert all(any(12 <= at <= 13 for at in times) for times in made.values())
    assert max(max(waits(times)) for times in made.values()) <= 302
    assert all(500 <= made[job][-1] <= 512 for job in ("7", "99"))
    needed, spare = 100 * 4, (2 + 0.02 * 1000) / 0.3
    assert sum(map(len, made.values())) <= needed + spare + 1


def test_replicas_do_not_repeat_each_others_summaries():
    made = simulate(100, 1, 1000, replicas=4)
    needed, spare = 100 * 4, 4 * (2 + 0.02 * 1000)
    assert sum(map(len, made.values())) <= needed + spare + 4
    assert max(max(waits(times), default=0) for times in made.values()) <= 302


def test_a_job_that_failed_waits_half_a_minute_even_if_it_has_ended():
    pacing, waiting = Pacing(0), {"1": Backlog(1, True)}
    pacing.failed("1", 0)
    assert pacing.choose(waiting, 29) == ([], [])
    assert pacing.choose(waiting, 41) == (["1"], [])


def test_a_job_that_has_ended_goes_before_running_ones_that_are_late():
    pacing, waiting = Pacing(0), {str(job): Backlog(job, False) for job in range(100)}
    pacing.choose(waiting, 0)
    waiting["ended"] = Backlog(100, True)  # Slurm's mail waits 70 s for it
    pacing.choose(waiting, 100)
    assert pacing.choose(waiting, 112).overdue[0] == "ended"
    # But ends that keep coming do not keep the others waiting for ever.
    waiting["later"] = Backlog(101, True)
    pacing.choose(waiting, 400)
    assert pacing.choose(waiting, 412).overdue[-1] == "later"
