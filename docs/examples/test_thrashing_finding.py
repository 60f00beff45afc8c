from racktel.jobs.store import JobStore
from racktel.testing import simulate_job


def test_only_the_node_that_pages_is_named(tmp_path):
    def series(host, seconds):
        return {"node_vmstat_pgmajfault": {"n1": 3, "n2": 900}[host] * seconds}

    with JobStore(str(tmp_path / "jobs.db")) as store:
        job = simulate_job(store, series, hosts=["n1", "n2"])
    assert [(finding.code, finding.hosts) for finding in job.findings] == [("thrashing", ("n2",))]
