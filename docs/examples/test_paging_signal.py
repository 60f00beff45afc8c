from racktel.jobs.model import JobFilter
from racktel.jobs.store import JobStore
from racktel.testing import simulate_job


def test_a_counter_becomes_figures_and_a_timeline(tmp_path):
    with JobStore(str(tmp_path / "jobs.db")) as store:
        job = simulate_job(store, lambda host, seconds: {"node_vmstat_pgmajfault": 30 * seconds})
        assert job.metrics["avg_paging"] == job.metrics["max_paging"] == 30
        assert (store.timelines(job)["paging"].values == 30).all()
        assert store.search(JobFilter(ranges={"avg_paging": (20, 40)})).jobs == [job]
        assert store.search(JobFilter(ranges={"avg_paging": (40, None)})).jobs == []
