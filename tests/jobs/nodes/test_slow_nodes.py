"""What a slow node shows in each kind of program, and what only looks like it."""

import pytest

from racktel.demo.cluster.trial import try_fleet
from racktel.errors import ConfigError
from racktel.jobs.analysis.rules_file import parse_rules
from racktel.jobs.events.kinds import event_of
from racktel.jobs.model import JobFilter
from tests.job_data import START
from tests.jobs.nodes.jobs import NOW, accused, clock, run, sleeping, sound, spinning, verdicts


def counted(host, elapsed):
    """All spin at one clock, but n4's memory holds it back."""
    rate = 9e10 if host == "n4" else 1e11
    return 16, {"perf.cycles": 5e10 * elapsed, "perf.instructions": rate * elapsed}


def robbed(host, elapsed):
    return (14.4 if host == "n4" else 16), {}


def on_gpus(host, elapsed):
    """One of n4's two GPUs is slow. Each node has a third, which idles."""
    clocks = 1e9, 9e8 if host == "n4" else 1e9, 2e8
    shown = {("gpu.clock", ("gpu", str(n)), ("domain", "sm")): one for n, one in enumerate(clocks)}
    return 2, shown | {("job.gpu.utilization", ("gpu", gpu)): 1 for gpu in "01"}


@pytest.mark.parametrize(
    "shows, words",
    [
        (sleeping, "waited for it, being 90% as busy in 6 of 6 jobs (6 users)"),
        (spinning, "CPU clock was 90%"),
        (counted, "did 90% of its peers' work"),
        (robbed, "got 90% of the CPU time"),
        (on_gpus, "GPU's clock was 90%"),
    ],
)
def test_a_node_a_tenth_slower_is_found(store, shows, words):
    for number in range(6):
        run(store, number, shows)
    assert accused(store, now=START + 800) == {}
    worst, *others = store.nodes(now=NOW)
    assert (worst.host, worst.verdict, worst.jobs, worst.speed) == ("n4", "slow", 6, 0.9)
    assert words in worst.evidence and [job.id for job in worst.examples] == [*"65432"]
    assert {one.host: one.verdict for one in others}["n3"] == "ok"
    assert store.nodes(JobFilter(host="N4.site.example"), now=NOW) == [worst]
    assert accused(store) == {"n4": "slow"} and accused(store, now=NOW + 31 * 86400) == {}


EVERY = [f"n{n}" for n in range(1, 7)]


def heavier(on):
    return lambda host, _: (15 if host == on else 13.5, {})


@pytest.mark.parametrize(
    "shows, more",
    [
        pytest.param(sleeping, {"user": "one"}, id="one user's uneven program"),
        pytest.param(sleeping, {"hosts": EVERY}, id="many users of one uneven program"),
        pytest.param(heavier("n1"), {"hosts": EVERY}, id="a first node with more to do"),
        pytest.param(
            lambda host, _: (15 if host in ("n5", "n6") else 16, {}),
            {},
            id="the last nodes have a rank fewer",
        ),
        pytest.param(heavier("n6"), {}, id="a last node with more to do"),
        pytest.param(lambda host, _: (12 if host == "n4" else 13.5, {}), {}, id="a faster node"),
        pytest.param(
            lambda host, _: (16, clock(2.5e9, "old") if host == "n4" else clock(3e9)),
            {},
            id="another kind",
        ),
        pytest.param(
            lambda host, _: (8, clock(2e9)) if host == "n4" else (16, clock(3e9)),
            {},
            id="the low clock of idle cores",
        ),
        pytest.param(
            lambda host, _: (16, clock(0 if host == "n4" else 3e9)), {}, id="a dead sensor"
        ),
    ],
)
def test_what_only_looks_slow(store, shows, more):
    for number in range(9):
        run(store, number, shows, **more)
    assert accused(store) == {}


def test_the_first_nodes_have_a_rank_more_in_many_applications(store):
    def shows(number):
        seen = (
            "job.executable.seen_time",
            ("executable", ("lmp", "wrf.exe", "vasp_std")[number % 3]),
        )
        return lambda host, elapsed: (14 if host in ("n1", "n2") else 13, {seen: elapsed})

    for number in range(9):
        run(store, number, shows(number), hosts=EVERY)
    assert accused(store) == {}


def test_a_repair_shows_after_five_jobs_whichever_measure_they_take(store):
    for number in range(17):
        run(store, number, sleeping if number < 6 else spinning if number < 12 else sound)
    assert verdicts(store, now=START + 400 * 16)["n4"] == "slow"
    (repaired,) = store.nodes(hosts=["n4"], now=NOW)
    assert repaired.verdict == "ok" and "It was slow until" in repaired.evidence


def test_clusters_are_told_apart_and_data_without_one_joins_its_host(store):
    for number in range(6):
        run(store, number, spinning, resource={"cluster.name": ["Alpha", "alpha", ""][number % 3]})
    store.settle()
    assert [(n.cluster, n.jobs) for n in store.nodes(hosts=["n4"], now=NOW)] == [("alpha", 6)]
    for number in range(6, 12):
        run(store, number, sound, resource={"cluster.name": "beta"})
    assert verdicts(store, filter=JobFilter(cluster="BETA"))["n4"] == "ok"


def test_only_accounting_may_name_the_cluster(store):
    for number in range(6):
        run(store, number, spinning, cluster="Alpha")
    store.add_events([event_of("gpu_lost", START, "n5", "gpu:0")])
    store.settle()
    found = [(one.host, one.cluster, one.verdict, one.jobs) for one in store.nodes(now=NOW)]
    assert found[:2] == [("n5", "alpha", "faulty", 6), ("n4", "alpha", "slow", 6)]
    assert len(found) == 6


def test_the_sites_rules_and_retention(store):
    for number in range(6):
        run(store, number, spinning)
    store.settle()
    store.expire(jobs_before=0, timelines_before=NOW)
    list(store.reanalyse(store.keys()))
    assert accused(store) == {"n4": "slow"}
    store.kept_rules.replace(parse_rules("nodes: {behind_share: 0.85}", "rules"))
    assert accused(store) == {}
    store.expire(NOW, NOW)
    assert not any(one.jobs for one in store.nodes(now=NOW))
    with pytest.raises(ConfigError, match="between 0 and 1"):
        parse_rules("nodes: {behind_share: 90}", "rules")


def test_a_simulated_fleet(tmp_path):
    score = try_fleet(tmp_path, seed=1, number=0, direct=True)
    assert score.misses == [] and score.count("nodes") == (2, 2)
