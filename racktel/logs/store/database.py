"""The log store's SQLite file. Calls block; one thread at a time may use a connection."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from racktel.errors import RacktelError
from racktel.logs.store.blocks import Block, Share
from racktel.logs.store.selection import BlockPage, BlockSelection, KeptBlock
from racktel.system.state_files import make_folder

FORMAT = 1
FILE_NAME = "logs.db"
MAX_SHARES = 200_000  # past that, a peer's further senders count as one
ROW_BYTES = 200  # what a block costs besides its data and names
_PAGE_BLOCKS, _PAGE_BYTES = 1000, 2**20
_SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS shares (
        id INTEGER PRIMARY KEY, peer TEXT, host TEXT, job TEXT, source TEXT, bytes INTEGER,
        UNIQUE (peer, host, job, source));
    CREATE TABLE IF NOT EXISTS blocks (
        id INTEGER PRIMARY KEY AUTOINCREMENT, share INTEGER, bytes INTEGER, received_ns INTEGER,
        host TEXT, job TEXT, source TEXT, cluster TEXT, user TEXT, inferred INTEGER,
        first_ns INTEGER, last_ns INTEGER, severity INTEGER, records INTEGER, data BLOB);
    CREATE INDEX IF NOT EXISTS by_share ON blocks (share);
    CREATE INDEX IF NOT EXISTS by_received ON blocks (received_ns);
    CREATE INDEX IF NOT EXISTS by_first ON blocks (first_ns);
    CREATE INDEX IF NOT EXISTS by_last ON blocks (last_ns);
    CREATE TRIGGER IF NOT EXISTS counted AFTER INSERT ON blocks BEGIN
        UPDATE shares SET bytes = bytes + new.bytes WHERE id = new.share;
    END;
    CREATE TRIGGER IF NOT EXISTS discounted AFTER DELETE ON blocks BEGIN
        UPDATE shares SET bytes = bytes - old.bytes WHERE id = old.share;
        DELETE FROM shares WHERE id = old.share AND bytes <= 0;
    END;
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
_ORDERS = {"oldest": ("first_ns", ">", ""), "newest": ("last_ns", "<", "DESC")}
_ORDERS["arrival"] = "id", ">", ""
_IS_THEIRS = """NOT inferred AND job != '' AND (user != '' AND user = ? OR EXISTS (
    SELECT 1 FROM temp.runs WHERE runs.job = blocks.job AND blocks.user IN ('', runs.user)
    AND (runs.cluster = '' OR blocks.cluster IN ('', runs.cluster))
    AND first_ns >= start_ns AND last_ns <= end_ns))"""


class DamagedLogStore(RacktelError):
    pass


class ReadableRun(NamedTuple):
    """More than an id, since ids are used again, by other users."""

    job: str
    cluster: str
    user: str
    start_ns: int
    end_ns: int


class LogRights(NamedTuple):
    """Of a reader who may see only what their own jobs wrote, and these runs."""

    user: str
    runs: list[ReadableRun]


class LogDatabase:
    """Raises RacktelError, or OSError as it opens."""

    def __init__(self, folder: Path, *, write: bool = False) -> None:
        self.path = folder / FILE_NAME
        self._shares: int | None = None  # counting is slow, so it is done once a transaction
        if write:
            make_folder(folder)
            if not self.path.exists():  # closing a descriptor would drop SQLite's locks
                os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600))
        with self._errors():
            address = f"file:{quote(os.fsencode(self.path))}?mode=rw"
            self.connection = sqlite3.connect(
                address, 30, uri=True, isolation_level=None, check_same_thread=False
            )
            try:
                self._prepare(write)
            except BaseException:
                self.connection.close()
                raise

    def _prepare(self, write: bool) -> None:
        if self.number("PRAGMA user_version") > FORMAT:
            raise RacktelError(f"{self.path} was written by a newer release of racktel")
        self.connection.execute("PRAGMA temp_store = MEMORY")
        if write:
            self.connection.executescript(
                "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
                "PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 1048576;" + _SCHEMA
            )

    def close(self) -> None:
        self.connection.close()

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            is_damaged = code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
            raise (DamagedLogStore if is_damaged else RacktelError)(
                f"{self.path}: {error}"
            ) from None

    @contextlib.contextmanager
    def transaction(self, kind: str = "IMMEDIATE") -> Iterator[sqlite3.Connection]:
        with self._errors(), self.connection:
            self.connection.execute(f"BEGIN {kind}")
            yield self.connection

    def number(self, query: str) -> int:
        return int(self.connection.execute(query).fetchone()[0] or 0)

    def used_bytes(self) -> int:
        pages = self.number("PRAGMA page_count") - self.number("PRAGMA freelist_count")
        return pages * self.number("PRAGMA page_size")

    def add(self, blocks: Iterable[Block], now_ns: int) -> None:
        """Within a transaction."""
        self._shares = None
        for block in blocks:
            names = *block.share[1:], block.cluster, block.user
            size = len(block.data) + sum(map(len, names)) + ROW_BYTES
            self.connection.execute(
                f"INSERT INTO blocks VALUES (NULL{', ?' * 14})",
                (self._share_id(block.share), size, now_ns, *names, *block[3:]),
            )

    def _share_id(self, share: Share) -> int:
        find = "SELECT id FROM shares WHERE (peer, host, job, source) = (?, ?, ?, ?)"
        if row := self.connection.execute(find, share).fetchone():
            return int(row[0])
        if self._shares is None:
            self._shares = self.number("SELECT count(*) FROM shares")
        if share.host and self._shares >= MAX_SHARES:
            return self._share_id(Share(share.peer, "", "", ""))
        self._shares += 1
        add = "INSERT INTO shares VALUES (NULL, ?, ?, ?, ?, 0)"
        return self.connection.execute(add, share).lastrowid or 0

    def page(self, selection: BlockSelection, rights: LogRights | None = None) -> BlockPage:
        """One short transaction, so that a reader at a pager does not hold up the writer."""
        column, beyond, direction = _ORDERS[selection.order]
        # The plus keeps SQLite to the index that gives the order.
        conditions = ["+last_ns >= ? AND +first_ns <= ? AND severity >= ? AND +id <= ?"]
        values: list[object] = [selection.since_ns, selection.until_ns, selection.severity]
        values.append(selection.up_to_id)
        for name, wanted in ("host", selection.hosts), ("job", selection.jobs):
            if wanted:
                conditions.append(f"{name} IN (SELECT value FROM json_each(?))")
                values.append(json.dumps(wanted))
        if selection.after:
            conditions.append(f"{column} {beyond}= ? AND ({column}, id) {beyond} (?, ?)")
            values += selection.after[0], *selection.after
        if rights:
            conditions.append(_IS_THEIRS)
            values.append(rights.user)
        query = f"""SELECT {column}, id, host, job, source, received_ns, data FROM blocks
            WHERE {" AND ".join(conditions)} ORDER BY {column} {direction}, id {direction}"""
        blocks: list[KeptBlock] = []
        room = _PAGE_BYTES
        with self.transaction("DEFERRED") as connection:
            if not self.number("PRAGMA user_version"):  # its writer is only just making it
                return BlockPage([], 0)
            if rights:
                self._note_runs(rights)
            with contextlib.closing(connection.execute(query, values)) as rows:
                for key, id, *rest in rows:
                    blocks.append(KeptBlock((key, id), *rest))
                    if (room := room - len(rest[-1])) < 0 or len(blocks) == _PAGE_BLOCKS:
                        break
            return BlockPage(
                blocks, self.number("SELECT max(seq) FROM sqlite_sequence"), bool(rights)
            )

    def _note_runs(self, rights: LogRights) -> None:
        run = self.connection.execute
        run("CREATE TEMP TABLE IF NOT EXISTS runs (job TEXT, cluster, user, start_ns, end_ns)")
        run("CREATE INDEX IF NOT EXISTS temp.by_job ON runs (job)")
        run("DELETE FROM temp.runs")
        self.connection.executemany("INSERT INTO temp.runs VALUES (?, ?, ?, ?, ?)", rights.runs)
