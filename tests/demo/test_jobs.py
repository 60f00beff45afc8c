"""The demo's simulated jobs."""

from racktel.demo.jobs import Cluster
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
