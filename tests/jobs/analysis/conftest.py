import pytest

from racktel.jobs.store import JobStore
from tests import job_data


@pytest.fixture
def store(tmp_path):
    with JobStore(str(tmp_path / "jobs.db")) as opened:
        yield opened


@pytest.fixture
def fixed_start(request, monkeypatch):
    """Thinning's buckets are aligned on the epoch, so what it keeps would vary with the clock."""
    for module in job_data, request.module:
        monkeypatch.setattr(module, "START", 1_767_225_600.0)
