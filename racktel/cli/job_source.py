"""Where a command that reads jobs gets them."""

from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from racktel.jobs.store import JobStore

db_option = click.option(
    "--db",
    default="",
    metavar="URL",
    help="A file name, sqlite:///FILE or postgresql://USER@HOST/DATABASE. "
    "Default: $RACKTEL_JOBS_DB, or else jobs.db in the state directory.",
)


def open_store(db: str, create: bool = False) -> "JobStore":
    from racktel.jobs.store import JobStore

    store = click.get_current_context().with_resource(JobStore(db, create=create))
    store.database.open()
    return store
