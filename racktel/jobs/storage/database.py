"""Connections and transactions: all that differs between SQLite and PostgreSQL."""

import contextlib
import math
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from racktel.errors import BadData, ConfigError, RacktelError
from racktel.jobs.storage import migrations, older_schema, schema
from racktel.system.paths import create_for_the_service, state_directory, why_not_writable
from racktel.system.state_files import require_device

URL_VARIABLE = "RACKTEL_JOBS_DB"
_BUSY_SECONDS = 120
_STEPS_UNCHECKED = 500_000  # of SQLite's, between two looks at a deadline; each takes the GIL
_LOCKS = 0x7261636B  # the name space of our advisory locks
# Without these, a call to a server that lost power would wait for hours.
_CONNECTION = {
    "connect_timeout": 10,
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
    "tcp_user_timeout": 60_000,
}
# Compiling a query takes PostgreSQL longer than it saves. And it expects far more groups than
# there are, so it would sort the jobs instead of hashing them.
_FOR_TOTALS = ("jit", "off"), ("enable_sort", "off"), ("work_mem", "64MB")
_DENIED = "SQLITE_CANTOPEN", "SQLITE_READONLY"
_ABOUT_THE_DATA = ("22", "54")  # classes of SQLSTATE: a bad value, and one past a limit


class StoreError(RacktelError):
    """The database cannot be reached, read or written."""


class Unstorable(StoreError, BadData):
    """The database works, and will never take one of these values."""


def resolve_url(text: str) -> sa.URL:
    """From a URL, a file name, or nothing."""
    text = text or os.environ.get(URL_VARIABLE, "")
    if not text:
        text = os.path.join(state_directory(), "jobs.db")
    if "://" not in text:
        return sa.URL.create("sqlite", database=os.path.expanduser(text))
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("unknown")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername == "sqlite" and url.database not in (None, "", ":memory:") and not url.host:
        return url
    raise ConfigError(
        "the job store must be a file name, sqlite:///FILE or postgresql://USER@HOST/DATABASE"
    )


class Database:
    def __init__(self, url: str, create: bool) -> None:
        resolved = resolve_url(url)
        self.is_sqlite = resolved.drivername == "sqlite"
        self._create = create
        self._ready = False
        self._file: os.stat_result | None = None  # that SQLite's connections have open
        self.times_replaced = 0
        self._of_thread = threading.local()
        if self.is_sqlite:
            self.name = resolved.database or ""
            self._engine = sa.create_engine(
                resolved, connect_args={"timeout": _BUSY_SECONDS, "isolation_level": None}
            )
            sa.event.listen(self._engine, "connect", _tune_sqlite)
            return
        self.name = resolved.set(drivername="postgresql", query={}).render_as_string()
        try:
            self._engine = sa.create_engine(
                resolved,
                pool_pre_ping=True,
                connect_args={k: v for k, v in _CONNECTION.items() if k not in resolved.query},
            )
        except ImportError:
            raise ConfigError("PostgreSQL needs: pip install 'racktel[postgres]'") from None

    def close(self) -> None:
        self._engine.dispose()
        self._file = None

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """It never migrates: the store's writers may still be of an older release."""
        self._follow_file()
        is_current = self._ready or self.open() == schema.VERSION
        with self._connection() as connection, self._bounded(connection):
            if not is_current:
                older_schema.fill_gaps(connection)
            yield connection

    @contextlib.contextmanager
    def reading_until(self, deadline: float) -> Iterator[None]:
        """This thread's reads raise StoreError once `time.monotonic()` has passed the deadline."""
        self._of_thread.deadline = deadline
        try:
            yield
        finally:
            del self._of_thread.deadline

    @contextlib.contextmanager
    def _bounded(self, connection: sa.Connection) -> Iterator[None]:
        deadline: float | None = getattr(self._of_thread, "deadline", None)
        if deadline is None:
            yield
        elif self.is_sqlite:
            driver: Any = connection.connection.driver_connection
            driver.set_progress_handler(lambda: time.monotonic() > deadline, _STEPS_UNCHECKED)
            try:
                yield
            finally:
                driver.set_progress_handler(None, 0)
        else:
            left = max(math.ceil(1000 * (deadline - time.monotonic())), 1)
            connection.exec_driver_sql(f"SET LOCAL statement_timeout = {left}")
            yield

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """For reading much in several statements, all of which see the store at one moment."""
        with self.reading() as connection:
            if self.is_sqlite:  # past `older_schema`, which takes each statement for a query
                connection.connection.cursor().execute("BEGIN")
            else:
                connection.rollback()
                connection.execution_options(isolation_level="REPEATABLE READ")
                connection.execute(sa.select(*(sa.func.set_config(*s, True) for s in _FOR_TOTALS)))
            with self._bounded(connection):  # the rollback took PostgreSQL's time limit with it
                yield connection

    @property
    def is_current(self) -> bool:
        """Whether it was found to have today's tables."""
        return self._ready

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        self.prepare()
        file = self._file
        with self._transaction() as connection:
            yield connection
        if file and not self._is_at_path(file):
            raise StoreError(f"job store {self.name}: it was moved or deleted during a write")

    def _is_at_path(self, file: os.stat_result) -> bool:
        try:
            return os.path.samestat(file, os.stat(self.name))
        except OSError:
            return False

    def _follow_file(self) -> None:
        """SQLite goes on writing to a file that was deleted, where nobody will find the data."""
        if (file := self._file) and not self._is_at_path(file):
            try:
                require_device(Path(self.name).absolute(), file.st_dev)
            except OSError as error:
                raise StoreError(f"job store {self.name}: {error.strerror}") from None
            self._ready = False
            self.times_replaced += 1
            self.close()

    def lock_all_jobs(self, connection: sa.Connection) -> None:
        """Until the transaction ends. With SQLite a writer is alone anyway."""
        if not self.is_sqlite:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_LOCKS, 0)))

    def lock_jobs(self, connection: sa.Connection, raw_ids: Iterable[str]) -> None:
        if not self.is_sqlite:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock_shared(_LOCKS, 0)))
            # In one order, or replicas could deadlock.
            for number in sorted(zlib.crc32(raw_id.encode()) >> 1 or 1 for raw_id in raw_ids):
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_LOCKS, number)))

    def upsert(self, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    def prepare(self) -> None:
        """For writers: bring the tables up to date, on first use."""
        self._follow_file()
        if not self._ready and self.open() < schema.VERSION:
            self._migrate()

    def open(self) -> int:
        """The store's version, after making a new one if that is allowed."""
        if self.is_sqlite and not os.path.exists(self.name):
            if not self._create:
                raise self._missing()
            Path(self.name).parent.mkdir(parents=True, exist_ok=True)
            create_for_the_service(Path(self.name))
        with self._connection() as connection:
            found = schema.stored_version(connection)
            if not found and not self._create:
                raise self._missing()
            if not found and self.is_sqlite:
                _let_readers_pass_writers(connection)
        if not found:
            self._migrate()
        elif found == schema.VERSION:
            self._ready = True
        return found or schema.VERSION

    def _migrate(self) -> None:
        with self._transaction() as connection:
            self.lock_all_jobs(connection)
            migrations.migrate(connection)
        self._ready = True

    def _missing(self) -> StoreError:
        return StoreError(
            f"there is no job store at {self.name}; name one with --db or {URL_VARIABLE}, "
            "or fill one with `racktel jobs import`"
        )

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as connection:
                if self.is_sqlite and not self._file:
                    with contextlib.suppress(OSError):
                        self._file = os.stat(self.name)
                yield connection
        except sa.exc.TimeoutError:
            raise StoreError(f"job store {self.name}: all connections are busy") from None
        except sa.exc.DBAPIError as error:  # its own text would quote the statement's values
            cause = " ".join(str(error.orig).split())[:300]
            if getattr(error.orig, "sqlite_errorname", "").startswith(_DENIED):
                cause += why_not_writable(Path(self.name))
            kind = Unstorable if _is_about_the_data(error) else StoreError
            raise kind(f"job store {self.name}: {cause}") from error

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        with self._connection() as connection, connection.begin():
            if self.is_sqlite:  # a read lock that is raised later fails at once instead of waiting
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection


def _is_about_the_data(error: sa.exc.DBAPIError) -> bool:
    state = getattr(error.orig, "sqlstate", None) or ""
    if isinstance(error, sa.exc.IntegrityError):
        return state != "23505"  # a key that exists: another replica may just have written it
    return isinstance(error, sa.exc.DataError) or state.startswith(_ABOUT_THE_DATA)


def _tune_sqlite(connection: sqlite3.Connection, _: Any) -> None:
    connection.execute("PRAGMA cache_size = -65536")
    connection.execute("PRAGMA synchronous = FULL")


def _let_readers_pass_writers(connection: sa.Connection) -> None:
    # This statement does not wait for a replica that is creating the same file.
    for attempts_left in reversed(range(100)):
        try:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            return
        except sa.exc.OperationalError as error:
            if not attempts_left or "locked" not in str(error.orig):
                raise
            time.sleep(0.1)
