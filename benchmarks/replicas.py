"""What a real node costs two cluster replicas, their PostgreSQL and their VictoriaMetrics."""

import argparse
import asyncio
import contextlib
import os
import resource
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psycopg
import uvloop

from benchmarks.fleet import INTERVAL, Fleet, Uplink, record, report
from benchmarks.on_the_node import tier_variables
from benchmarks.rig import RACKTEL, local_address, started
from tests.job_data import postgres

_WARM_UP_ROUNDS = 2
_TOTALS = """
SELECT pg_current_wal_lsn() - '0/0', pg_database_size(current_database()), xact_commit, deadlocks
FROM pg_stat_database WHERE datname = current_database()
"""
_KEPT = """
SELECT count(*), avg(length(data)),
  (SELECT sum(length(data)) FROM timelines) / count(*)::float,
  (SELECT count(DISTINCT raw_id) FROM inbox)
FROM tracks
"""


def family_cpu(pid):
    """Seconds of a process and its children, whether those run or have ended."""
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = stat.read_text().rpartition(")")[2].split()
            if pid in (int(stat.parent.name), int(fields[1])):
                ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


async def rows_inserted(address):
    with contextlib.suppress(aiohttp.ClientError):
        async with aiohttp.request("GET", f"http://{address}/metrics") as reply:
            lines = (await reply.text()).splitlines()
        return sum(
            int(one.split()[-1]) for one in lines if one.startswith("vm_rows_inserted_total")
        )
    return -1


async def main(count, rounds, with_victoria):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    fleet, address, sent = Fleet(await record(), int(time.time())), local_address(), Counter()

    def note(batch):
        sent["points"] += batch.items

    async with contextlib.AsyncExitStack() as stack:
        new_database = stack.enter_context(postgres(syncs=True))
        database = stack.enter_context(psycopg.connect(url := new_database(), autocommit=True))
        shared, victoria = {"PROMETHEUS": "", "JOBS_DB": url}, None
        if with_victoria:
            command = ["victoria-metrics", f"-httpListenAddr={address}", "-storageDataPath=data"]
            victoria = await stack.enter_async_context(started(command))
            shared["REMOTE_WRITE"] = f"http://{address}/api/v1/write"
        replicas, addresses = [], []
        for variables in tier_variables(**shared), tier_variables(**shared):
            tier = started([*RACKTEL, "cluster"], None, variables)
            replicas.append(await stack.enter_async_context(tier))
            addresses.append(variables["RACKTEL_OTLP_HTTP"])
            await replicas[-1].ready()
        uplinks = [Uplink(addresses[::-1] if node % 2 else addresses) for node in range(count)]

        def totals():
            log, size, commits, deadlocks = map(float, database.execute(_TOTALS).fetchone())
            return {
                "ms of both replicas' CPU": sum(one.cpu() for one in replicas) * 1e3,
                **({"ms of VictoriaMetrics's CPU": victoria.cpu() * 1e3} if victoria else {}),
                "ms of PostgreSQL's CPU": family_cpu(new_database.server.pid) * 1e3,
                "bytes of PostgreSQL's log": log,
                "bytes more in the database": size,
                "commits": commits,
                "deadlocks": deadlocks,
                "points": sent["points"],
            }

        for turn in range(_WARM_UP_ROUNDS + rounds):
            if turn == _WARM_UP_ROUNDS:
                before, began = totals(), time.monotonic()
            await report(fleet, uplinks, turn, acknowledged=note)
            async with asyncio.timeout(300):
                while victoria and await rows_inserted(address) < sent["points"]:
                    await asyncio.sleep(0.2)
        print(f"{rounds} rounds of {count} nodes took {time.monotonic() - began:.0f} s, of which")
        print(f"{rounds * INTERVAL} were planned; the load is {os.getloadavg()[0]:.1f}. A report:")
        for name, total in totals().items():
            print(f"{(total - before[name]) / count / rounds:12,.3f} {name}")
        tracks, track_bytes, timeline_bytes, waiting = database.execute(_KEPT).fetchone()
        print(
            f"{tracks} tracks of {track_bytes:,.0f} bytes, with {timeline_bytes:,.0f} of timelines"
        )
        print(f"{waiting} jobs have samples in the inbox")
        print(f"replicas' peak memory: {[round(one.megabytes('VmHWM')) for one in replicas]} MB")
        for uplink in uplinks:
            uplink.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--jobs-only", action="store_true", help="no remote write")
    options = parser.parse_args()
    uvloop.run(main(options.nodes, options.rounds, not options.jobs_only))
