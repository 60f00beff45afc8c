"""The job store at a large site's size, with simulated jobs.

    python -m benchmarks.job_store [--jobs 1000000] [--nodes 4000] [--db URL] [--folder DIR]

It imports accounting and raw files at two sizes, adds one large job that is still running, and
times what the list and job pages ask for. A PostgreSQL database must be empty.
"""

import argparse
import asyncio
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from racktel.extensions.portal import Portal
from racktel.jobs.model import JobFilter
from racktel.jobs.store import JobStore
from racktel.model.batch import Batch
from racktel.model.layout import Layout
from racktel.model.resource import Resource
from racktel.model.series import Metric, Scope, Series
from racktel.model.signal import Signal
from racktel.testing import build

NOW = int(time.time())
YEAR = 365 * 86400
LARGE_JOB = "99999999"
CODES = "gromacs lammps vasp wrf namd openfoam cp2k orca amber run".split()
BAD_NODE = 2718
STEPS, INTERVAL = 120, 64


def write_accounting(path: Path, jobs: int) -> None:
    chance = random.Random(1)
    with path.open("w") as file:
        file.write(
            "JobID|User|Account|Partition|Submit|Start|End|Timelimit|State|NCPUS|TotalCPU|"
            "NodeList|JobName\n"
        )
        for number in range(jobs):
            start = NOW - YEAR - 86400 + YEAR * number // jobs
            runtime = min(int(chance.lognormvariate(7, 1.5)) + 1, 86400)
            nodes, first = min(int(chance.paretovariate(1.3)), 256), chance.randrange(3700)
            user = min(int(chance.paretovariate(0.5)), 2000)
            used = int(runtime * nodes * 64 * chance.betavariate(4, 1))
            state = chance.choices(("COMPLETED", "FAILED", "TIMEOUT"), (90, 8, 2))[0]
            name = f"{CODES[(user + number % 3) % len(CODES)]}-{number % 500}"
            file.write(
                f"{number + 1}|user{user}|project{user % 200}|queue{number % 4}|"
                f"{start - chance.randrange(7200)}|{start}|{start + runtime}|1-00:00:00|{state}|"
                f"{nodes * 64}|{used // 3600}:{used // 60 % 60:02d}:{used % 60:02d}|"
                f"n[{first:04d}-{first + nodes - 1:04d}]|{name}\n"
            )


def write_raw_files(folder: Path, hosts: int) -> None:
    """A day of each host: a sample every ten minutes, and a new job every two hours."""
    folder.mkdir()
    for host in range(hosts):
        lines = [f"$tacc_stats 2.3.5\n$hostname r{host}.example"]
        lines.append("!cpu user,E,U=cs nice,E,U=cs system,E,U=cs idle,E,U=cs")
        lines.append("!intel_skx FIXED_CTR0,E,W=48 FIXED_CTR1,E,W=48 FIXED_CTR2,E,W=48")
        for step in range(144):
            job = f"r{host // 4}x{step // 12}"
            lines.append(f"\n{NOW - 86400 + 600 * step}.000000 {job} r{host}.example")
            lines += {0: [f"%begin {job}"], 11: [f"%end {job}"]}.get(step % 12, [])
            for cpu in range(48):
                cycles = step * 1_500_000_000_000 % 2**48
                lines.append(f"cpu {cpu} {step * 59_000} 0 {step * 500} {step * 500}")
                lines.append(f"intel_skx {cpu} {cycles} {cycles} {cycles}")
        (folder / str(host)).write_text("\n".join(lines) + "\n")


def measure_import(what: str, path: Path, url: str) -> None:
    began = time.monotonic()
    command = [sys.executable, "-m", "racktel", "jobs", "import", str(path), "--db", url]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, used = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"`{' '.join(command)}` failed")
    print(
        f"import {what}: {used.ru_utime + used.ru_stime:.1f} s CPU, "
        f"{time.monotonic() - began:.1f} s wall, {used.ru_maxrss / 1024:.0f} MiB",
        flush=True,
    )


def add_large_job(store: JobStore, nodes: int) -> None:
    start = NOW - STEPS * INTERVAL
    fixed = {"job.start_time": start, "job.cpu.count": 64, "job.memory.limit": 2**38}
    levels = {
        "job.memory.usage": 2**36,
        "job.gpu.utilization": 0.8,
        "job.gpu.memory.usage": 2**35,
        "redfish_power_powercontrol_power_consumed_watts": 900,
        "redfish_thermal_temperatures_reading_celsius": 60,
    }
    rates = {"job.cpu.time": 60, "infiniband.io": 1e9, "net_bytes_recv": 1e5, "job.io": 1e6}
    rates |= {"client_pool_xferred_fetch": 1e8, "client_pool_xferred_update": 1e8}
    rates |= {"client_dfs_ops_open": 5}
    names = (*fixed, *levels, *rates)
    layout = Layout(Scope("benchmark"), (Series.number(Metric.gauge(n), (), True) for n in names))
    resources = [Resource.of({"host.name": f"n{n:04d}", "job.id": LARGE_JOB}) for n in range(nodes)]
    noise = partial(np.random.default_rng(1).normal, 1, 0.02)
    totals, taking = np.zeros((nodes, len(rates))), 0.0
    pace = np.ones_like(totals)
    pace[BAD_NODE % nodes, 0] = 0.5  # of its CPUs
    for step in range(STEPS + 1):
        now = [*levels.values()] * noise((nodes, len(levels)))
        table = np.hstack((np.tile([*fixed.values()], (nodes, 1)), now, totals)).view(np.uint64)
        frames = [layout.frame(row, (start + step * INTERVAL) * 10**9) for row in table]
        began = time.process_time()
        store.add_batch(Batch(Signal.METRICS, zip(resources, frames, strict=True)))
        taking += time.process_time() - began
        totals += [*rates.values()] * noise(totals.shape) * pace * INTERVAL
        if step >= STEPS - 1:
            began = time.process_time()
            store.settle()
            summary = time.process_time() - began
    print(f"take a sample of a node: {taking / (STEPS + 1) / nodes * 1e6:.0f} us CPU")
    print(f"summarise {nodes:,} nodes again: {summary:.1f} s CPU", flush=True)


def measure(what: str, ask: Callable[[], object]) -> None:
    walls, cpus = [], []
    for _ in range(5):
        wall, cpu = time.monotonic(), time.process_time()
        ask()
        walls.append(time.monotonic() - wall)
        cpus.append(time.process_time() - cpu)
    wall, cpu = statistics.median(walls), statistics.median(cpus)
    print(f"{what:62}{cpu * 1e3:6.0f} ms CPU{wall * 1e3:6.0f} ms wall", flush=True)


def measure_pages(store: JobStore) -> None:
    def list_page(wanted: JobFilter, order: str = "-start", offset: int = 0) -> None:
        store.survey(wanted, 50, offset, order)

    def job_page() -> None:
        job = store.job(LARGE_JOB)
        assert job and store.timelines(job)

    wasteful = {"cpu_efficiency": (None, 30), "nodes": (4, None)}
    rare = JobFilter(user="user2", state="FAILED", ranges={"nodes": (8, None)})
    for what, wanted, *rest in (
        ("all jobs", JobFilter()),
        ("all jobs, page 100", JobFilter(), "-start", 9900),
        ("all jobs by run time, the last page", JobFilter(), "-runtime", store.count() - 50),
        ("all jobs by waste", JobFilter(), "-wasted_core_hours"),
        ("a user's name as a word", JobFilter(words=("USER1",))),
        ("part of a name as a word", JobFilter(words=("groma",))),
        ("a range that most jobs meet", JobFilter(ranges={"cpu_efficiency": (50, None)})),
        (
            "the same, of a figure that only the table has",
            JobFilter(ranges={"cpu_seconds": (100, None)}),
        ),
        ("all jobs by node hours", JobFilter(), "-node_hours"),
        ("the busiest user", JobFilter(user="user1")),
        ("the busiest user by run time", JobFilter(user="user1"), "-runtime"),
        ("a rare user", JobFilter(user="user900")),
        ("a host", JobFilter(host="n2000")),
        ("a queue's failed jobs", JobFilter(queue="queue1", state="FAILED")),
        ("with findings", JobFilter(with_findings=True)),
        ("the last week", JobFilter(since=NOW - 7 * 86400)),
        ("a day, half a year ago", JobFilter(since=NOW - 181 * 86400, until=NOW - 180 * 86400)),
        ("4 nodes or more, under 30% CPU", JobFilter(ranges=wasteful)),
        ("wide conditions that few meet together", rare),
        ("the same by run time", rare, "-runtime"),
    ):
        measure(f"list and histograms: {what}", partial(list_page, wanted, *rest))
    measure("the large job with all its timelines", job_page)
    measure("overview", store.overview)


async def measure_portal(url: str) -> None:
    """Whole pages over HTTP. The portal runs in this process, so its CPU time is counted."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    portal = build(Portal, {"endpoint": f"127.0.0.1:{port}", "url": url})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(path: str) -> None:
        with opener.open(f"http://127.0.0.1:{port}{path}") as reply:
            reply.read()

    await portal.start()
    try:
        large = f"/job/{LARGE_JOB}"
        paths = large, f"{large}?csv=cpu", f"/api{large}"
        lists = "/jobs", "/jobs?user=user1", "/host/n0002", "/report", "/user/user9"
        for path in (*lists, *paths):
            await asyncio.to_thread(measure, f"portal: {path}", partial(fetch, path))
    finally:
        await portal.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--nodes", type=int, default=4000)
    parser.add_argument("--db", default="")
    parser.add_argument("--folder", help="Keep the files here. If it has them, only time pages.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(options.folder or temporary)
        folder.mkdir(exist_ok=True)
        url = options.db or str(folder / "jobs.db")
        with JobStore(url) as store:
            if not (folder / "accounting").exists():
                for jobs, target in (
                    (options.jobs // 10, f"{folder}/small.db"),
                    (options.jobs, url),
                ):
                    write_accounting(folder / "accounting", jobs)
                    measure_import(f"{jobs:,} jobs", folder / "accounting", target)
                for hosts in (max(options.nodes // 200, 1), max(options.nodes // 20, 10)):
                    write_raw_files(raw := folder / f"raw{hosts}", hosts)
                    measure_import(f"{hosts} days of a 48-core node", raw, f"{raw}.db")
                add_large_job(store, options.nodes)  # last: a child inherits our peak memory
            measure_pages(store)
        asyncio.run(measure_portal(url))


if __name__ == "__main__":
    main()
