"""Ranks 10,000 simulated nodes over a month: `python -m benchmarks.nodes [--db URL]`.

The store is filled with what the analysis would have left, since no samples are read to rank nodes.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np
import sqlalchemy as sa

from racktel.demo.cluster.world.lockstep import ParallelProgram, draw_program
from racktel.jobs.analysis.peers import Comparison
from racktel.jobs.events.kinds import event_of
from racktel.jobs.identity import nodelist_of
from racktel.jobs.model import Job, JobFilter, Rights
from racktel.jobs.nodes.model import MEASURES
from racktel.jobs.storage import comparisons, schema
from racktel.jobs.store import JobStore

_END, _DAYS, _ROUNDS = 1_769_904_000, 30, 300  # each node has a job in each round
_USERS, _APPLICATIONS = 400, 40
_SIZES = 1, 1, 1, 1, 3, 4, 4, 8, 8, 16, 16, 32, 64, 128
_SLOW_EVERY, _FAULTY_EVERY = 211, 499
_LIMIT_SECONDS = 5
_COLUMNS = {measure.name: column for column, measure in enumerate(MEASURES)}


def _name(node: int) -> str:
    return f"n{node:05}"


def _ratios(program: ParallelProgram, speeds: Any, clocks: Any, noise: np.random.Generator) -> Any:
    count = len(speeds)
    work = noise.normal(1, 0.01, count) * (1 + program.slope * np.linspace(0, 1, count))
    for place, extra in program.extra_work.items():
        work[min(place, count - 1)] *= 1 + extra
    ratios = np.full((count, len(MEASURES)), np.nan)
    turbo = 1 - 0.15 * work / work.max() * (program.waits != "loose")
    ratios[:, _COLUMNS["cpu_clock"]] = clocks * turbo * noise.normal(1, 0.01, count)
    ratios[:, _COLUMNS["throttling"]] = 1
    ratios[:, _COLUMNS["waited_for" if program.waits == "sleep" else "cpu_time"]] = (
        speeds / work if program.waits == "sleep" else 1
    )
    ratios /= np.median(ratios, axis=0)
    ratios[0, [_COLUMNS["waited_for"], _COLUMNS["cpu_time"]]] = np.nan
    return ratios


def _rounds(nodes: int, seed: int) -> Iterator[dict[sa.Table, list[dict[str, Any]]]]:
    chance, noise = Random(seed), np.random.default_rng(seed)
    programs = [draw_program(f"program{n}", chance) for n in range(_APPLICATIONS)]
    users = [(chance.sample(programs, 2), chance.betavariate(1, 7)) for _ in range(_USERS)]
    weights = np.cumsum(1 / np.arange(2, _USERS + 2)).tolist()
    clocks, speeds = noise.uniform(0.98, 1.02, nodes), noise.uniform(0.99, 1.01, nodes)
    clocks[7 :: 2 * _SLOW_EVERY], speeds[7 + _SLOW_EVERY :: 2 * _SLOW_EVERY] = 0.9, 0.9
    key, step = 0, _DAYS * 86400 / _ROUNDS
    for end in np.linspace(_END - (_ROUNDS - 1) * step, _END, _ROUNDS).tolist():
        rows: dict[sa.Table, list[dict[str, Any]]] = defaultdict(list)
        first = 0
        while first < nodes:
            taken = slice(first, first := min(first + chance.choice(_SIZES), nodes))
            hosts, key = [*map(_name, range(taken.start, taken.stop))], key + 1
            (user,) = chance.choices(range(_USERS), cum_weights=weights)
            program, has_failed = chance.choice(users[user][0]), chance.random() < users[user][1]
            row = dict.fromkeys("account queue name exit_code cancelled_by".split(), "")
            rows[schema.jobs].append(
                {**row, "key": key, "id": str(key), "raw_id": str(key), "cluster": "sim"}
                | {"user": f"user{user}", "state": "FAILED" if has_failed else "COMPLETED"}
                | {"began": end - step, "latest": end, "nodelist": nodelist_of(hosts)}
                | {"start": end - step, "end": end, "shared": False, "simulated": True}
            )
            rows[schema.job_hosts] += [{"host": host, "job": key} for host in hosts]
            if len(hosts) > 2:
                job = Job(key, "", cluster="sim", user=f"user{user}", end=end, simulated=True)
                ratios = _ratios(program, (speeds * clocks)[taken], clocks[taken], noise)
                found = comparisons.row_of(key, job, Comparison(hosts, ratios))
                rows[schema.comparisons].append(found | {"application": program.name})
        yield rows


def fill(store: JobStore, nodes: int, seed: int) -> None:
    with store.database.writing() as connection:
        for rows in _rounds(nodes, seed):
            for table, values in rows.items():
                connection.execute(table.insert(), values)
    store.add_samples([], {(_name(node), "sim"): _END for node in range(nodes)})
    wear = (
        event_of("memory_error_corrected", _END - day * 86400, _name(node), "memory:mc0")
        for node in range(0, nodes, 10)
        for day in range(_DAYS)
    )
    fans = (
        event_of("part_failed", _END - 3600, _name(node), "fan:1")
        for node in range(3, nodes, _FAULTY_EVERY)
    )
    store.add_events([*wear, *fans])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", help="It is filled only if it has no jobs.")
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    planted = {_name(node): "slow" for node in range(7, given.nodes, _SLOW_EVERY)}
    planted |= {_name(node): "faulty" for node in range(3, given.nodes, _FAULTY_EVERY)}
    with (
        tempfile.TemporaryDirectory() as folder,
        JobStore(given.db or f"{folder}/jobs.db") as store,
    ):
        if not store.overview().jobs:
            fill(store, given.nodes, given.seed)
        print(f"{given.nodes:,} simulated nodes, {store.overview().jobs:,} jobs")
        took = []
        for title, filter in (
            ("all nodes", JobFilter()),
            ("a user's nodes", JobFilter(rights=Rights("user5"))),
            ("one node", JobFilter(host=_name(7))),
        ):
            began, used = time.perf_counter(), time.process_time()
            store.nodes(filter, now=_END)
            took.append(time.perf_counter() - began)
            print(f"{title}: {took[-1]:.3f} s, {time.process_time() - used:.3f} s of CPU")
        accused: set[str] = set()
        for days in 27, 20, 10, 0:
            ill = [one for one in store.nodes(now=_END - days * 86400) if one.since]
            accused |= {one.host for one in ill if one.host not in planted}
        found = sum(planted.get(one.host) == one.verdict for one in ill)
        print(f"found {found} of {len(planted)}; wrongly accused on any of 4 days: {len(accused)}")
    raise SystemExit(took[0] > _LIMIT_SECONDS or bool(accused))


if __name__ == "__main__":
    main()
