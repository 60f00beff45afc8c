"""One process against many simulated nodes, and against many simulated BMCs."""

import asyncio
import itertools
import json
import os
import re
import resource
import statistics
import time
from collections import Counter

import aiohttp
import numpy as np
from aiohttp import web

from benchmarks import load as loads
from benchmarks.on_the_node import tier_variables
from benchmarks.rig import RACKTEL, Result, Sink, local_address, started
from racktel.demo import bmc_tree
from racktel.demo.children import free_port
from racktel.model.batch import Batch
from racktel.model.layout import Layout
from racktel.model.series import Metric, Scope, Series
from racktel.model.signal import Signal
from racktel.net.compression import compress

_INTERVAL = 10
_SERIES = 500
_DEVICE_SETS = 500
_JOB_INTERVALS = 30  # each node changes its job this often, at a time of its own
_REQUEST_HEAD = (
    b"POST /v1/metrics HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/x-protobuf\r\n"
    b"Content-Encoding: zstd\r\nContent-Length: %d\r\n\r\n"
)
_JOB_LEVELS = {"job.cpu.count": 64, "job.memory.limit": 2**38, "job.memory.usage": 2**36}
_JOB_RATES = {"job.cpu.time": 60, "job.io": 1e6, "infiniband.io": 1e9, "net_bytes_recv": 1e5}
_JOB_RATES |= {"client_pool_xferred_fetch": 1e8, "client_pool_xferred_update": 1e8}
_JOB_LAYOUT = Layout(
    Scope("bench.job"),
    [Series.number(Metric.gauge(name), (), True) for name in (*_JOB_LEVELS, *_JOB_RATES)],
)


def _job_request(about, turn, first_ns):
    """The few of a node's series that the job store keeps."""
    totals = [rate * turn * _INTERVAL for rate in _JOB_RATES.values()]
    values = np.array([*_JOB_LEVELS.values(), *totals], np.float64).view(np.uint64)
    frame = _JOB_LAYOUT.frame(values, first_ns + turn * _INTERVAL * 10**9)
    return Batch(Signal.METRICS, [(about, frame)]).encode()


async def _post(reader, writer, body):
    """Whether it was acknowledged."""
    writer.write(_REQUEST_HEAD % len(body) + body)
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(re.search(rb"Content-Length: (\d+)", head)[1]))
    return head.startswith(b"HTTP/1.1 200")


async def _nodes(count, rounds, whole_tier):
    """Share of its one core, and peak megabytes. Each node has a connection of its own."""
    load, address = loads.Repeating(_SERIES - _JOB_LAYOUT.count), local_address()
    layouts = [loads.layout(load.items, f"d{n:x}-") for n in range(_DEVICE_SETS)]
    first_ns = time.time_ns()

    def body(node, turn):
        job = f"{node // 16}-{(turn + node // 16) // _JOB_INTERVALS}"
        about = loads.host(node, **{"job.id": job})
        request = load.encode(about, layouts[node % _DEVICE_SETS], turn)
        return compress("zstd", request + _job_request(about, turn, first_ns))

    # Made beforehand, and sent by a bare client, or the simulation would be the bottleneck.
    bodies = [[body(node, turn) for node in range(count)] for turn in range(rounds + 2)]
    connections, slots, refusals = {}, asyncio.Semaphore(256), 0

    async def report(node, turn):
        nonlocal refusals
        if node not in connections:
            connections[node] = await asyncio.open_connection(*address.split(":"))
        while not await _post(*connections[node], bodies[turn][node]):
            refusals += 1
            await asyncio.sleep(1)
        slots.release()

    async with Sink() as sink:
        config = {
            "receivers": {"otlp": {"protocols": {"http": {"endpoint": address}}}},
            "exporters": {
                "prometheus_remote_write": {
                    "endpoint": f"http://{sink.http}/write",
                    "sending_queue": {"storage": "file_storage"},
                }
            },
            "extensions": {"file_storage": {"directory": "."}},
            "service": {
                "extensions": ["file_storage"],
                "pipelines": {
                    "metrics": {"receivers": ["otlp"], "exporters": ["prometheus_remote_write"]}
                },
            },
        }
        store = f"http://{sink.http}/write"
        variables = tier_variables(OTLP_HTTP=address, PROMETHEUS="", REMOTE_WRITE=store)
        pinned = ["taskset", "-c", str(max(os.sched_getaffinity(0))), *RACKTEL]
        launch = ([*pinned, "cluster"], None, variables) if whole_tier else (pinned, config)
        async with started(*launch) as subject:
            await subject.ready()
            costs, walls = [], []
            for turn in range(rounds + 2):
                before, began = subject.cpu(), time.monotonic()
                async with asyncio.TaskGroup() as reports:
                    for node in range(count):
                        if (early := began + _INTERVAL * node / count - time.monotonic()) > 0:
                            await asyncio.sleep(early)
                        await slots.acquire()
                        reports.create_task(report(node, turn))
                total = (turn + 1) * count * _SERIES
                await subject.until(lambda total=total: sink.items >= total)
                costs.append((subject.cpu() - before) / _INTERVAL * 100)
                walls.append(time.monotonic() - began)
            if sink.items != total:
                raise RuntimeError(f"sent {total} points, got {sink.items}")
            peak = subject.megabytes("VmHWM")
        for _, writer in connections.values():
            writer.close()
    print(f"  {count} nodes: {refusals} refusals; rounds took {[round(w, 1) for w in walls]} s")
    return statistics.median(costs[2:]), peak


async def nodes(rounds, wanted):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for whole_tier, count in itertools.product((False, True), (1000, 10_000)):
        work = f"{count:,} nodes, " + ("with the job store too" if whole_tier else "remote write")
        goals = (100, 2**30 / 1e6) if count == 10_000 and not whole_tier else (None, None)
        if wanted(work):
            share, peak = await _nodes(count, rounds, whole_tier)
            yield Result(work, "% of a core", share, goal=goals[0])
            yield Result(f"{work}: memory", "MB", peak, goal=goals[1])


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
