import pytest

from racktel.jobs.storage import schema
from racktel.jobs.store import JobStore
from tests.job_data import postgres


@pytest.fixture(scope="package")
def postgres_url():
    """One database for all, since each new one costs most of a second."""
    with postgres() as new_database:
        yield new_database()


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    is_sqlite = request.param == "sqlite"
    url = str(tmp_path / "jobs.db") if is_sqlite else request.getfixturevalue("postgres_url")
    with JobStore(url) as opened:
        with opened.database.writing() as connection:
            for table in {*schema.metadata.sorted_tables} - {schema.version}:
                connection.execute(table.delete())
        yield opened
