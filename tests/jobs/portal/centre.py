"""A made-up centre whose books are kept here, for tests of lists and reports."""

import random
import time

from racktel.jobs.records import Record

NOW = int(time.time())
DAY = 86400
ODD_NAME = '<b>50%_Größe</b> "x"'


def _record(id, user, account, name, start, runtime, nodes=1, used=None, **fields):
    """`used` is the share of its CPUs that it used, where accounting knows."""
    usual = {"raw_id": id, "state": "COMPLETED", "queue": "batch", "nodelist": f"c[1-{nodes}]"}
    return Record(
        id,
        user=user,
        account=account,
        name=name,
        submit=start - 1 - start % 4000,
        start=start,
        end=runtime and start + runtime,
        exact_times=True,
        nodes=nodes,
        cpus=16 * nodes,
        cpu_seconds=used and used * 16 * nodes * runtime,
        **usual | fields,
    )


def _records():
    chance = random.Random(5)
    for number in range(160):
        yield _record(
            str(100 + number),
            *chance.choice(
                [("user1", "physics"), ("user1", "art"), ("user2", "physics"), ("Ann", "art")]
            ),
            f"{chance.choice(['Lattice', 'render'])}-{number}",
            NOW - 20 * DAY + 9000 * number,
            chance.choice([60, 600, 3600, 7200, chance.randrange(1, 40_000)]),
            chance.choice([1, 1, 2, 3, 4, 9]),
            chance.choice([None, 0.125, 0.5, 0.9375]),
            state=chance.choice(["COMPLETED"] * 5 + ["FAILED", "OUT_OF_MEMORY", "TIMEOUT"]),
            queue=chance.choice(["batch", "debug"]),
            time_limit=DAY,
        )
    for number, id in enumerate(["12_1", "12_2", "12_10", "13+0", "13+1"]):
        yield _record(id, "user2", "art", "parts", NOW - DAY, 900, raw_id=str(20 + number))
    yield _record("30", "", "", ODD_NAME, NOW - DAY, 100)
    yield _record("31", "ann", "art", "other", NOW - DAY, 100)
    yield _record("40", "user1", "physics", "long", NOW - 50_000, None, 2, state="RUNNING")


RECORDS = [*_records()]
VISIBLE = {
    "admin": RECORDS,
    "user1": [one for one in RECORDS if one.user == "user1"],
    "leader": [one for one in RECORDS if one.account == "physics"],
}


def runtime(record):
    return (record.end or time.time()) - record.start


def waste(record):
    """In core hours."""
    return record.cpu_seconds and (record.cpus * runtime(record) - record.cpu_seconds) / 3600
