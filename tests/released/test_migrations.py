"""Who migrates a release's job store, and what is left if that fails."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from racktel.errors import RacktelError
from racktel.jobs.model import JobFilter
from racktel.jobs.records import Record
from racktel.jobs.storage import migrations, schema
from racktel.jobs.storage.database import resolve_url
from racktel.jobs.store import JobStore
from tests.released import RELEASES
from tests.support import racktel

pytestmark = pytest.mark.parametrize("release", RELEASES[:1], ids=lambda folder: folder.name)


@pytest.fixture
def url(old_store):
    return old_store[0]


@pytest.fixture
def engine(url):
    made = sa.create_engine(resolve_url(url))
    yield made
    made.dispose()


def shape(engine):
    with engine.connect() as connection:
        columns = [column["name"] for column in sa.inspect(connection).get_columns("jobs")]
        return connection.scalar(sa.select(schema.version.c.version)), columns


def test_readers_leave_it_as_it_is_and_follow_a_writers_migration(url, engine):
    before = shape(engine)
    assert "101" in racktel("jobs", "list", "--db", url, check=True).stdout
    with JobStore(url) as reader, JobStore(url) as writer:
        assert reader.search(JobFilter(host="n1"), order="-cpu_seconds").jobs[0].id == "101"
        assert reader.histograms() and reader.overview().running == 1
        assert shape(engine) == before
        writer.add_records([Record("7", "7")])
        assert shape(engine)[0] == schema.VERSION
        assert reader.job("7").id == "7"


@pytest.mark.filterwarnings("ignore:.*expression-based index")
def test_replicas_migrate_once_to_exactly_the_tables_of_a_new_store(url, engine):
    def write(number):
        with JobStore(url) as store:
            return store.add_records([Record(f"9{number}", f"9{number}")])

    with ThreadPoolExecutor(6) as replicas:
        assert list(replicas.map(write, range(6))) == [1] * 6
    with engine.connect() as connection:
        # Alembic does not heed that an index is declared for SQLite alone.
        apart = {*schema.TOTALS_ORDERS, *["jobs_survey"] * (connection.dialect.name != "sqlite")}
        others = {"include_object": lambda _, name, *rest: name not in apart}
        context = MigrationContext.configure(connection, opts=others)
        assert compare_metadata(context, schema.metadata) == []
        if connection.dialect.name == "sqlite":  # Alembic cannot compare an expression's index
            made = set(connection.scalars(sa.text("SELECT sql FROM sqlite_master")))
            for index in (one for one in schema.jobs.indexes if one.name in schema.TOTALS_ORDERS):
                assert str(sa.schema.CreateIndex(index).compile(connection)) in made
    assert ScriptDirectory(migrations.FOLDER).get_heads() == [str(schema.VERSION)]


def test_a_step_that_fails_rolls_back_the_steps_before_it(url, engine, monkeypatch):
    before, add_column, calls = shape(engine), Operations.add_column, []

    def fail_the_second(self, *arguments):
        calls.append(arguments)
        return self.execute("nonsense") if len(calls) == 2 else add_column(self, *arguments)

    monkeypatch.setattr(Operations, "add_column", fail_the_second)
    with JobStore(url) as store:
        with pytest.raises(RacktelError, match="syntax"):
            store.add_records([Record("7", "7")])
        assert shape(engine) == before and store.job("101").user == "user1"


def test_a_store_from_a_newer_release_is_refused(url, engine):
    with engine.begin() as connection:
        connection.execute(schema.version.update().values(version=99))
    with JobStore(url) as store:
        for use in lambda: store.job("101"), lambda: store.add_records([Record("7", "7")]):
            with pytest.raises(RacktelError, match="schema version 99.*upgrade racktel"):
                use()


@pytest.mark.parametrize("has_expired", [False, True])
def test_reanalysing_keeps_every_job_its_address_and_its_figures(url, has_expired):
    with JobStore(url) as store:
        store.settle()
        if has_expired:
            store.expire(0, 2**33)
        before = {job.key: job for job in store.each()}
        racktel("jobs", "reanalyse", "--db", url, check=True)
        after = {job.key: job for job in store.each()}
        assert after.keys() == before.keys() and not store.keys(outdated=True)
    for key, old in before.items():
        kept = {name: after[key].metrics.get(name) for name in old.metrics}
        assert kept == pytest.approx(old.metrics), old.id
