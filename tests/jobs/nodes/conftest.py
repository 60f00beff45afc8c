import pytest

from racktel.jobs.store import JobStore


@pytest.fixture
def store(tmp_path):
    with JobStore(str(tmp_path / "jobs.db")) as opened:
        yield opened
