"""Where a command that reads jobs gets them: a database, or the cluster tier."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from racktel.errors import ConfigError

if TYPE_CHECKING:
    from racktel.jobs.remote.question import JobSource
    from racktel.jobs.store import JobStore

F = TypeVar("F", bound=Callable[..., Any])

db_option = click.option(
    "--db",
    default="",
    metavar="URL",
    help="A file name, sqlite:///FILE or postgresql://USER@HOST/DATABASE. "
    "Default: $RACKTEL_JOBS_DB, or else jobs.db in the state directory.",
)
_url_option = click.option(
    "--url",
    default="",
    metavar="URL",
    help="Ask the cluster tier's portal instead, as the user you are. "
    "Default: $RACKTEL_JOBS_URL, unless a database is named.",
)


def source_options(command: F) -> F:
    """Adds `db` and `url`, for `open_source`."""
    return db_option(_url_option(command))


def open_store(db: str, create: bool = False) -> "JobStore":
    from racktel.jobs.store import JobStore

    store = click.get_current_context().with_resource(JobStore(db, create=create))
    store.database.open()
    return store


def open_source(db: str, url: str, seconds: float = 120) -> "JobSource":
    """`seconds` is how long the cluster tier may take over an answer."""
    from racktel.jobs.remote.client import URL_VARIABLE, RemoteJobs
    from racktel.jobs.remote.question import LocalJobs

    if db and url:
        raise ConfigError("give --db or --url, not both")
    if not (db or url or os.environ.get("RACKTEL_JOBS_DB")):
        url = os.environ.get(URL_VARIABLE, "")
    if url:
        return click.get_current_context().with_resource(RemoteJobs(url, seconds))
    return LocalJobs(open_store(db))
