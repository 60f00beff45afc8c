"""The node and cluster tiers for an hour, while simulated clients and jobs come and go.

Prints each tier's descriptors, attached segments and private memory as it goes. The rest of
its resident memory is libraries, which the kernel may page out and so hide a leak.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import sys
import time
from pathlib import Path

import aiohttp

from benchmarks.daos_to_otlp import KEY_OFFSET
from benchmarks.job_churn import churn
from benchmarks.on_the_node import tier_variables
from benchmarks.rig import RACKTEL, started

_JOBS_AT_ONCE = 2
_RANKS = 4


async def run_jobs(numbers, state):
    async def start(*arguments):
        variables = os.environ | {"RACKTEL_STATE_DIR": state}
        return await asyncio.create_subprocess_exec(sys.executable, "-m", *arguments, env=variables)

    while True:
        job = str(next(numbers))
        await (await start("racktel", "jobs", "begin", job, "--user", "simulated")).wait()
        ranks = [await start("racktel.demo.rank", job, str(KEY_OFFSET)) for _ in range(_RANKS)]
        try:
            await asyncio.sleep(random.uniform(10, 50))
        finally:
            for rank in ranks:
                rank.terminate()
            await asyncio.gather(*(rank.wait() for rank in ranks))
        await (await start("racktel", "jobs", "end", job)).wait()


def footprint(subject):
    proc = Path(f"/proc/{subject.process.pid}")
    attached = (proc / "maps").read_text().count("/SYSV")
    files = len(list((proc / "fd").iterdir()))
    return f"{subject.megabytes('RssAnon'):.1f} | {files} | {attached}"


async def main(minutes):
    cluster_variables = tier_variables()
    forward = f"http://{cluster_variables['RACKTEL_OTLP_HTTP']}"
    node_variables = tier_variables(CLUSTER=forward, INTERVAL="5s")
    overrides = {"receivers": {"daos": {"key_offset": KEY_OFFSET}}}
    async with contextlib.AsyncExitStack() as stack:
        cluster = await stack.enter_async_context(
            started([*RACKTEL, "cluster"], None, cluster_variables)
        )
        node = await stack.enter_async_context(
            started([*RACKTEL, "node"], overrides, node_variables)
        )
        await cluster.ready()
        await node.ready()
        numbers, state = itertools.count(1), str(node.log.parent)
        jobs = [asyncio.create_task(run_jobs(numbers, state)) for _ in range(_JOBS_AT_ONCE)]
        print("| Minute | Node: MB | files | segments | Cluster: MB | files | segments | series |")
        began = time.monotonic()
        for minute in range(1, minutes + 1):
            await asyncio.sleep(began + 60 * minute - time.monotonic())
            for variables in node_variables, cluster_variables:
                url = f"http://{variables['RACKTEL_PROMETHEUS']}/metrics"
                async with aiohttp.request("GET", url, raise_for_status=True) as reply:
                    series = (await reply.read()).count(b"} ")
            print(f"| {minute} | {footprint(node)} | {footprint(cluster)} | {series} |", flush=True)
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)
        print(f"{next(numbers) - 1} jobs of {_RANKS} processes ran")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--jobs", type=int, help="instead, this many at speed, on the node tier")
    parser.add_argument("--per-second", type=float, help="at most so many, for an even load")
    options = parser.parse_args()
    if options.jobs:
        asyncio.run(churn(options.jobs, footprint, options.per_second))
    else:
        asyncio.run(main(options.minutes))
