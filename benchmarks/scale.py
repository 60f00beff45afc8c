"""One process against many simulated nodes, and against many simulated BMCs."""

import asyncio
import json
import os
import resource
import statistics
import time
from collections import Counter

import aiohttp
from aiohttp import web

from benchmarks.fleet import INTERVAL, Fleet, Uplink, record, report
from benchmarks.on_the_node import tier_variables
from benchmarks.rig import RACKTEL, Result, Sink, started
from racktel.demo import bmc_tree
from racktel.demo.children import free_port
from racktel.jobs.storage import digest
from racktel.jobs.store import JobStore

_NODES = int(os.environ.get("BENCH_NODES", 2000))
_USUAL_JOB_MINUTES = 5
_JOB_MINUTES = int(os.environ.get("BENCH_JOB_MINUTES", _USUAL_JOB_MINUTES))
_WARM_UP_ROUNDS = 2
_NODES_WANTED = 5000


async def _nodes(recording, count, rounds):
    """CPU seconds of each round, and peak megabytes. Each node has a connection of its own.

    A round waits for the one before, so a machine that is too slow only takes longer.
    """
    fleet = Fleet(recording, int(time.time()), job_turns=_JOB_MINUTES * 60 // INTERVAL)
    points, costs, walls = 0, [], []

    def note(batch):
        nonlocal points
        points += batch.items

    async with Sink() as sink:
        variables = tier_variables(PROMETHEUS="", REMOTE_WRITE=f"http://{sink.http}/write")
        uplinks = [Uplink([variables["RACKTEL_OTLP_HTTP"]]) for _ in range(count)]
        pinned = ["taskset", "-c", str(max(os.sched_getaffinity(0))), *RACKTEL]
        async with started([*pinned, "cluster"], None, variables) as subject:
            await subject.ready()
            turns = range(_WARM_UP_ROUNDS + rounds)
            for turn in turns:
                before, began = subject.cpu(), time.monotonic()
                await report(fleet, uplinks, turn, acknowledged=note)
                await subject.until(lambda: sink.items >= points)
                costs.append(subject.cpu() - before)
                walls.append(time.monotonic() - began)
            peak = subject.megabytes("VmHWM")
            sent = {fleet.job(node, turn).id for node in range(count) for turn in turns}
            with JobStore(str(subject.log.with_name("jobs.db")), create=False) as store:
                summarised = store.count()
                # A summary and its removal from the inbox are one step, so this order misses none.
                await subject.until(
                    lambda: sent <= {*digest.waiting(store.database), *(j.id for j in store.each())}
                )
        for uplink in uplinks:
            uplink.close()
    retries, took = sum(uplink.retries for uplink in uplinks), [round(w, 1) for w in walls]
    print(f"  {summarised} of {len(sent)} jobs summarised; {retries} refusals; rounds of {took} s")
    return costs[_WARM_UP_ROUNDS:], peak


async def nodes(rounds, wanted):
    """The built-in cluster tier, with its job store in SQLite and remote write.

    A short run is dominated by every job's first summary. 30 rounds or more also hold whole jobs,
    and the summaries that are due every five minutes.
    """
    name = "Real nodes"
    name += "" if _JOB_MINUTES == _USUAL_JOB_MINUTES else f" with jobs of {_JOB_MINUTES} minutes"
    work = f"{name} for one core, calculated from the CPU time of {_NODES:,}"
    if not wanted(work):
        return
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    costs, peak = await _nodes(await record(), _NODES, rounds)
    each = [cost / _NODES * 1e3 for cost in costs]
    mean = statistics.mean(each)  # not the median, since summaries are worked out in bursts
    yield Result(work, "nodes", INTERVAL * 1e3 / mean, rounds=[INTERVAL * 1e3 / ms for ms in each])
    goal = INTERVAL * 1e3 / _NODES_WANTED
    yield Result(f"{name}: CPU for a report", "ms", mean, None, goal, each)
    yield Result(f"{name}: memory for {_NODES:,}", "MB", peak)


async def bmcs(rounds, wanted, count=1000, interval=60):
    """Each BMC has a port of its own and takes a second to answer."""
    work = f"{count:,} slow BMCs every {interval} s"
    if not wanted(work):
        return
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    bodies = {path: json.dumps(body) for path, body in bmc_tree.resources().items()}
    polls = Counter()

    async def answer(request):
        await asyncio.sleep(1)
        polls[request.host] += request.path.endswith("Thermal")
        return web.json_response(text=bodies[request.path.rstrip("/")])

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    for _ in range(count):
        await web.TCPSite(runner, "127.0.0.1", 0).start()
    served = f"127.0.0.1:{free_port()}"
    targets = [{"endpoint": f"http://127.0.0.1:{port}"} for _, port in runner.addresses]
    config = {
        "receivers": {"redfish": {"targets": targets, "collection_interval": f"{interval}s"}},
        "exporters": {"prometheus": {"endpoint": served}},
        "service": {
            "pipelines": {"metrics": {"receivers": ["redfish"], "exporters": ["prometheus"]}}
        },
    }
    async with started(RACKTEL, config) as subject:
        await subject.until(lambda: len(+polls) == count)
        await asyncio.sleep((30 - time.time()) % interval)  # midway between two polls
        before, polled = subject.cpu(), polls.copy()
        await asyncio.sleep(interval)
        share = (subject.cpu() - before) / interval * 100
        async with aiohttp.request("GET", f"http://{served}/metrics") as reply:
            lines = (await reply.text()).splitlines()
        up = sum(line.startswith("racktel_source_up") and line.endswith(" 1") for line in lines)
        missed = count - min(up, len(polls - polled))
        peak = subject.megabytes("VmHWM")
    await runner.cleanup()
    yield Result(f"{work}: not polled", "BMCs", missed, goal=0)
    yield Result(work, "% of a core", share)
    yield Result(f"{work}: memory", "MB", peak)
