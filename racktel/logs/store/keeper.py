"""Keeps a log store within its size and age. Whoever holds the most gives way first."""

import contextlib
import logging
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from racktel.logs.store.blocks import Sent, Share, blocks_of
from racktel.logs.store.database import FILE_NAME, DamagedLogStore, LogDatabase

_SLACK = 0.02  # of the size; freeing more than is needed makes it rare
_STEP_BYTES = 16 * 2**20  # in one transaction, which the write-ahead log must hold
_EXPIRED_AT_ONCE = 500
_REPORT_SECONDS = 600


class Keeper:
    """Its calls block, and raise RacktelError or OSError. The file is made on first use."""

    def __init__(self, folder: Path, max_bytes: int, max_age: float, log: logging.Logger) -> None:
        self._folder, self._max_bytes, self._max_age, self._log = folder, max_bytes, max_age, log
        self._database: LogDatabase | None = None
        self._report_at = 0.0

    def add(self, sent: list[Sent]) -> None:
        """Returns once it is synced."""
        now_ns = time.time_ns()
        with self._opened() as database:
            with database.transaction() as connection:
                database.add((block for one in sent for block in blocks_of(one, now_ns)), now_ns)
                is_over = self._make_room(database, connection)
            while is_over:
                with database.transaction() as connection:
                    is_over = self._make_room(database, connection)

    def tidy(self) -> None:
        """Age counts from arrival, since senders' clocks can be wrong."""
        if not (self._folder / FILE_NAME).exists():
            return
        expire = (
            "DELETE FROM blocks WHERE id IN (SELECT id FROM blocks WHERE received_ns < ? LIMIT ?)"
        )
        before_ns, has_more = max(time.time_ns() - int(self._max_age * 1e9), 0), True
        with self._opened() as database:
            while has_more:
                with database.transaction() as connection:
                    expired = connection.execute(expire, (before_ns, _EXPIRED_AT_ONCE)).rowcount
                    has_more = expired > 0 or self._make_room(database, connection)

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[LogDatabase]:
        path = self._folder / FILE_NAME
        if not path.exists():  # someone has deleted it, and writes would go nowhere
            self.close()
        try:
            self._database = self._database or LogDatabase(self._folder, write=True)
            yield self._database
        except DamagedLogStore:
            self.close()
            self._log.error("%s is damaged; it is now %s.damaged, and logs start anew", path, path)
            path.replace(f"{path}.damaged")
            for suffix in "-wal", "-shm":
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            raise

    def _make_room(self, database: LogDatabase, connection: sqlite3.Connection) -> bool:
        """Returns whether more must go."""
        if (excess := database.used_bytes() - self._max_bytes) <= 0:
            return False
        if time.monotonic() >= self._report_at:
            self._report_at = time.monotonic() + _REPORT_SECONDS
            most = "SELECT host, job, source FROM shares ORDER BY bytes DESC LIMIT 1"
            names = filter(None, connection.execute(most).fetchone() or ())
            self._log.info("the store is full, so old logs go; %r holds the most", "/".join(names))
        changes = connection.total_changes
        _free(connection, (), min(excess + self._max_bytes * _SLACK, _STEP_BYTES))
        return connection.total_changes > changes and database.used_bytes() > self._max_bytes


def _free(connection: sqlite3.Connection, path: tuple[str, ...], amount: float) -> int:
    """Takes from the largest below `path` until they are level. Returns the bytes freed."""
    within = " AND ".join(["1", *(f"{level} = ?" for level in Share._fields[: len(path)])])
    if len(path) == len(Share._fields):
        return _free_oldest(connection, f"(SELECT id FROM shares WHERE {within})", path, amount)
    level = Share._fields[len(path)]
    query = f"SELECT {level}, sum(bytes) FROM shares WHERE {within} GROUP BY 1 ORDER BY 2 DESC"
    held = connection.execute(query, path).fetchall()
    line, freed = _level_line([size for _, size in held], amount), 0
    for name, size in held:
        # Blocks go whole, so the first can give enough for all.
        if size <= line or freed >= amount:
            break
        freed += _free(connection, (*path, name), size - line)
    return freed


def _level_line(sizes: list[int], amount: float) -> float:
    """The height above which the sizes, largest first, add up to `amount`."""
    total = 0
    for count, (size, following) in enumerate(zip(sizes, [*sizes[1:], 0], strict=False), 1):
        total += size
        if total - count * following >= amount:
            return (total - amount) / count
    return 0


def _free_oldest(
    connection: sqlite3.Connection, share: str, path: tuple[str, ...], amount: float
) -> int:
    last = freed = 0
    oldest = f"SELECT id, bytes FROM blocks WHERE share = {share} ORDER BY id"
    with contextlib.closing(connection.execute(oldest, path)) as rows:
        while freed < amount and (row := rows.fetchone()):
            last, freed = row[0], freed + row[1]
    connection.execute(f"DELETE FROM blocks WHERE share = {share} AND id <= ?", (*path, last))
    return freed
