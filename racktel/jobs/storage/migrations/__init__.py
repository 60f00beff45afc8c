"""Alembic revisions, numbered like the schema's versions.

The version is kept only in our own table, which every release reads, and not in Alembic's too.
Readers see an older store through `older_schema`, so a revision may add tables and columns that
can be empty, but must not rename or reinterpret any.
"""

import threading
from pathlib import Path

import sqlalchemy as sa

from racktel.jobs.storage import schema

FOLDER = Path(__file__).parent

_one_at_a_time = threading.Lock()  # Alembic's `op` is one object for the whole process


def migrate(connection: sa.Connection) -> None:
    """The caller holds the write lock. A step that fails is rolled back with all the others."""
    found = schema.stored_version(connection)
    if not found:
        schema.metadata.create_all(connection, checkfirst=False)
        connection.execute(schema.version.insert().values(version=schema.VERSION))
    elif found < schema.VERSION:
        _upgrade(connection, found)
        connection.execute(schema.version.update().values(version=schema.VERSION))


def _upgrade(connection: sa.Connection, found: int) -> None:
    from alembic.operations import Operations
    from alembic.runtime.migration import MigrationContext
    from alembic.script import ScriptDirectory

    newest_first = ScriptDirectory(FOLDER).iterate_revisions(str(schema.VERSION), str(found))
    with _one_at_a_time, Operations.context(MigrationContext.configure(connection)):
        for revision in reversed(list(newest_first)):
            revision.module.upgrade()
