"""The demo's simulated jobs."""

from racktel.demo.causes import TROUBLED_JOBS, gpu_failure
from racktel.demo.jobs import Cluster
from racktel.demo.slow_node import JOBS_ON_A_SLOW_NODE
from racktel.jobs.store import JobStore
from tests.job_data import START


def test_jobs_start_and_end_while_one_watches(tmp_path):
    cluster, states = Cluster(START), []
    with JobStore(str(tmp_path / "jobs.db")) as store:
        for seconds in range(0, 331, 15):
            store.add_batch(cluster.sample(START + seconds))
            if seconds in (0, 90, 330):
                store.settle()
                states.append({job.id: job.state for job in store.each() if job.id > "7100"})
        assert states[:2] == [{}, {"7101": "RUNNING", "7102": "RUNNING"}]
        assert [id for id, state in sorted(states[2].items()) if state == "ENDED"] == [
            "7101",
            "7102",
            "7103",
        ]
        assert [finding.code for finding in store.job("7103").findings] == ["failed"]
        assert store.job("7105").hosts == store.job("7101").hosts
        assert not any(job.shared for job in store.each())


def test_there_is_an_example_of_each_cause(tmp_path):
    cluster = Cluster(START, TROUBLED_JOBS)
    with JobStore(str(tmp_path / "jobs.db")) as store:
        for minute in range(-45, 1):
            store.add_batch(cluster.sample(START + 60 * minute))
        store.add_events([gpu_failure(START)])
        store.settle()
        assert {job.id: [one.code for one in job.findings] for job in store.each()} == {
            "7021": ["hardware_fault"],
            "7022": ["storage_contention"],
            "7023": ["storage_contention"],
            "7024": ["storage_overload"],
        }


def test_there_is_a_slow_node_that_no_single_job_shows(tmp_path):
    cluster = Cluster(START, JOBS_ON_A_SLOW_NODE)
    with JobStore(str(tmp_path / "jobs.db")) as store:
        for minute in range(-45, 1):
            store.add_batch(cluster.sample(START + 60 * minute))
        store.settle()
        worst, *others = store.nodes(now=START)
        assert (worst.host, worst.verdict, worst.simulated) == ("sim9404", "slow", True)
        assert {one.verdict for one in others} == {"ok"}
        assert not any(job.findings for job in store.each())
