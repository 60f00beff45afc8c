"""A quick sample of the cluster simulator, and whether its scorer can tell right from wrong."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from racktel.demo.cluster.feeding import feed
from racktel.demo.cluster.history import add_history
from racktel.demo.cluster.playing import play
from racktel.demo.cluster.score import CHECKS, score_site
from racktel.demo.cluster.score_causes import CAUSE_CHECKS
from racktel.demo.cluster.trial import try_site, try_troubled_site
from racktel.demo.cluster.world.books import keep_books
from racktel.demo.cluster.world.model import NODE_CPUS
from racktel.demo.cluster.world.scheduler import make_site
from racktel.jobs.model import Finding, Severity
from racktel.jobs.store import JobStore

START = 1_767_225_600


def altered(store, change):
    return SimpleNamespace(
        runs=lambda id: [change(job) for job in store.runs(id)], report=store.report
    )


@pytest.mark.parametrize(("number", "cgroups"), [(4, "v2"), (11, "v1"), (0, "")])
def test_a_sample_of_jobs_agrees_with_the_books(tmp_path, number, cgroups):
    site = make_site(100, number, 16, START, longest=50)
    assert site.cgroups == cgroups
    with JobStore(str(tmp_path / "jobs.db")) as store:
        feed(store, site, play(site))
        score = score_site(store, site)
        assert not score.misses and all(score.count(check)[1] for check in CHECKS)
        assert all(job.simulated for job in store.each())

        def inflate(job):
            return replace(job, metrics={name: 1.05 * x for name, x in job.metrics.items()})

        def accuse(job):
            return replace(job, findings=(Finding("tiny_io", Severity.WARNING, "", "", ""),))

        inflated, accused = (score_site(altered(store, one), site) for one in (inflate, accuse))
        assert inflated.count("totals")[0] == 0 and not inflated.passes("conservation")
        assert accused.count("healthy")[0] == accused.count("faults")[0] == 0


def test_the_books_still_agree_when_requests_are_cut(tmp_path):
    score = try_site(tmp_path, 100, 11, jobs=16, longest=50, cuts=True)
    assert not score.misses and all(score.count(check)[1] for check in CHECKS)


@pytest.mark.parametrize("number", [1, 6], ids=["a rebuild", "a storm on a shared node"])
def test_planted_causes_are_found_and_nobody_else_is_named(tmp_path, number):
    score = try_troubled_site(tmp_path, 1, number)
    assert not score.misses and all(score.count(check)[1] for check in CAUSE_CHECKS)


def test_the_demos_history_is_over_before_it_starts(tmp_path):
    add_history(tmp_path / "jobs.db", 3, START)
    with JobStore(str(tmp_path / "jobs.db")) as store:
        jobs = [*store.each()]
    assert len(jobs) >= 3
    assert all(job.simulated and job.metrics and START - 86400 < job.end < START for job in jobs)


@pytest.mark.parametrize("number", range(5))
def test_no_node_is_given_out_twice_and_the_books_balance(number):
    site = make_site(100, number, 40, START, longest=100)
    for node in site.nodes:
        for moment in (run.start + 0.5 for run, _ in node.work):
            there = [(r, t) for r, t in node.work if any(a <= moment < b for a, b in r.active)]
            gpus = [gpu for _, task in there for gpu in task.gpus]
            assert sum(run.cpus for run, _ in there) <= NODE_CPUS and len(gpus) == len(set(gpus))
    books = keep_books(site)
    assert sum(entry.joules for entry in books.runs.values()) == pytest.approx(
        sum(joules for _, joules in books.nodes.values())
    )
