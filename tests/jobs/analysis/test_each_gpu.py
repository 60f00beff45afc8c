"""A timeline with a row for each GPU."""

import pytest

from tests.job_data import job_batches, stored


def with_gpus(*loads):
    return job_batches(
        more=lambda *_: {("job.gpu.utilization", ("gpu", str(n))): x for n, x in enumerate(loads)}
    )


def test_each_gpu_has_a_row_of_its_own(store):
    job = stored(store, with_gpus(0.9, 0))
    (each,) = store.timelines(job, ["each_gpu"]).values()
    assert each.hosts == ("n1 GPU 0", "n1 GPU 1", "n2 GPU 0", "n2 GPU 1")
    assert each.values[:, 5] == pytest.approx([90, 0, 90, 0])
    assert "each_gpu" not in store.timelines(job)


def test_one_gpu_a_host_is_not_stored_twice(store):
    assert [*store.timelines(stored(store, with_gpus(0.9)), ["gpu", "each_gpu"])] == ["gpu"]
