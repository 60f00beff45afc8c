"""What the disk queue costs, and why it is not SQLite: python -m benchmarks.disk_queue

It stores the same compressed requests in racktel's log and in SQLite (WAL, synchronous=FULL),
a sync for each, and then damages the files as a crash left them. TMPDIR must be on the
disk to be measured.
"""

import contextlib
import os
import random
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from racktel.engine.delivery.payloads import pack
from racktel.engine.delivery.records import Payload
from racktel.engine.delivery.segments import SegmentLog
from racktel.model.batch import Batch
from tests.otlp_data import gauge, metrics, point

POINTS, ROUNDS, BACKLOG, TRIALS = 1000, 3000, 500, 100


def request(rng: random.Random) -> Batch:
    points = (point(rng.randrange(10**9), 10**18, device=f"d{n}", op="read") for n in range(POINTS))
    batch: Batch = metrics(gauge("io.bytes", *points), resource={"host.name": "node1"})
    return batch


class Log:
    def __init__(self, folder: Path) -> None:
        self.log = SegmentLog(folder)

    def put(self, payload: Payload, forget_older: bool) -> None:
        self.log.append_and_release([payload], self.log.tail if forget_older else self.log.head)

    @staticmethod
    def recover(folder: Path) -> tuple[list[bytes], bool]:
        log = SegmentLog(folder)
        bodies = [r.payload.body for r in log.records(log.head) if r.payload.intact]
        return bodies, len(bodies) < log.waiting.batches


class Sqlite:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.db = sqlite3.connect(folder / "queue.db")
        self.db.executescript(
            "pragma locking_mode=exclusive; pragma journal_mode=wal; pragma synchronous=full;"
            "pragma secure_delete=off; create table queue (id integer primary key, body blob)"
        )

    def put(self, payload: Payload, forget_older: bool) -> None:
        with self.db:
            row = self.db.execute("insert into queue (body) values (?)", [payload.body]).lastrowid
            if forget_older:
                self.db.execute("delete from queue where id < ?", [row])

    @staticmethod
    def recover(folder: Path) -> tuple[list[bytes], bool]:
        """Row by row, so that one bad page need not end the reading."""
        bodies, complained = [], False
        with contextlib.closing(sqlite3.connect(folder / "queue.db")) as db:
            for row in range(1, BACKLOG + 1):
                try:
                    bodies += [b for (b,) in db.execute("select body from queue where id=?", [row])]
                except sqlite3.Error:
                    complained = True
        return bodies, complained


def flip_a_bit(path: Path, rng: random.Random) -> None:
    data = bytearray(path.read_bytes())
    data[rng.randrange(len(data))] ^= 1
    path.write_bytes(data)


def cut_a_page(path: Path, rng: random.Random) -> None:
    os.truncate(path, max(0, path.stat().st_size - 4096))


def compare(kind: type[Log] | type[Sqlite], folder: Path, payloads: list[Payload]) -> None:
    store = kind(folder / "busy")
    cpu, wall = time.process_time(), time.monotonic()
    for number in range(ROUNDS):
        store.put(payloads[number % len(payloads)], forget_older=True)
    cpu, wall = (
        (t1 - t0) / ROUNDS for t0, t1 in [(cpu, time.process_time()), (wall, time.monotonic())]
    )
    print(f"{kind.__name__}: {cpu * 1e6:.0f} us of CPU and {wall * 1e6:.0f} us in all for a commit")
    store = kind(folder / "backlog")
    for payload in payloads:
        store.put(payload, forget_older=False)
    damages: list[Callable[[Path, random.Random], None]] = [flip_a_bit, cut_a_page]
    for damage in damages:
        rng, losses, silent = random.Random(1), [], 0
        for _ in range(TRIALS):
            copy = shutil.copytree(folder / "backlog", folder / "copy")
            files = sorted(copy.iterdir())
            damage(rng.choices(files, [file.stat().st_size for file in files])[0], rng)
            bodies, complained = kind.recover(copy)
            losses.append(len({payload.body for payload in payloads} - set(bodies)))
            silent += bool(losses[-1]) and not complained
            shutil.rmtree(copy)
        print(
            f"  {damage.__name__}: of {BACKLOG} batches, mean {sum(losses) / TRIALS:.1f} and "
            f"at most {max(losses)} lost or altered; unreported in {silent} of {TRIALS} trials"
        )


def main() -> None:
    rng = random.Random(1)
    batches = [request(rng) for _ in range(BACKLOG)]
    payloads = [pack(batch) for batch in batches]
    print(f"a request: {POINTS} points, {batches[0].size} bytes, {len(payloads[0].body)} stored")
    for kind in Log, Sqlite:
        with tempfile.TemporaryDirectory() as folder:
            compare(kind, Path(folder), payloads)


if __name__ == "__main__":
    main()
