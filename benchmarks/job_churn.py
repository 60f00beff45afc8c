"""The node tier's memory over 10,000 simulated jobs, in minutes instead of weeks.

Jobs come in waves. Each has its hooks' notes and a DAOS client, and counts once the tier has sent
its DAOS totals and its end. Whatever the tier remembers for a time, it forgets 60 times sooner.
"""

import asyncio
import contextlib
import itertools
import random
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks.daos_to_otlp import KEY_OFFSET, PretendProcess
from benchmarks.on_the_node import tier_variables
from benchmarks.rig import Sink, started
from racktel.demo.daos_client import POOL, SimulatedClient
from racktel.jobs.node.facts import Facts
from racktel.jobs.node.notes import leave_note
from racktel.model.batch import Batch
from racktel.model.resource import JOB
from racktel.model.signal import Signal

_WAVES = 1, 8, 241  # a job that is alone puts its label on all of the node's series
_WHOLE_EVERY = 16  # reading a whole client's tree is most of what a job costs
_ROWS = 8
_FORGETTING_SECONDS = 11
# No setting says how long caches keep what is unused, so their clock runs faster. A signal brings
# forward the collection of garbage that the tier makes by itself every minute or so.
_TIER = """
import ctypes, signal, sys, time, types, racktel.caching, racktel.system.heap
class Heap(ctypes.Structure):
    _fields_ = [("mallinfo2", ctypes.c_size_t * 10)]
heap = ctypes.CDLL(None).mallinfo2
heap.restype = Heap
def tidy(*_):
    racktel.system.heap.give_back()
    sys._debugmallocstats()
    *_, mapped, _, _, in_use, _, _ = heap().mallinfo2
    print(f"tidied: {mapped + in_use}", flush=True)
signal.signal(signal.SIGUSR1, tidy)
racktel.caching.time = types.SimpleNamespace(monotonic=lambda: 60 * time.monotonic())
import racktel.__main__
"""
_SOONER = {
    "receivers": {
        "daos": {"key_offset": KEY_OFFSET, "retain": "1s", "collection_interval": "1s"},
        "spdk": {"only_if": ""},
    },
    "processors": {
        "rollup": {"linger": "2s", "member_timeout": "5s"},
        "cardinality": {"expiration": "5s"},
    },
    "exporters": {"prometheus": {"metric_expiration": "5s"}},
}


class JobSink(Sink):
    """Notes the jobs whose DAOS totals, and whose ends, have come."""

    def __init__(self):
        super().__init__()
        self.with_daos, self.ended = set(), set()

    async def _call(self, kind, request, _):
        for resource, chunk in Batch.decode(kind, request).parts:
            if kind is Signal.METRICS and (job := resource.attributes.get(JOB)):
                data = bytes(chunk.encode())
                if b"client_pool_xferred_update" in data:
                    self.with_daos.add(job)
                if b"job.end_time" in data:
                    self.ended.add(job)
        return b""


def _do_io(publisher, job):
    size = 2 ** random.randrange(8, 23)
    if job % _WHOLE_EVERY == 1:
        SimulatedClient(publisher).transfer("WRITE", size, 100)
    else:  # one metric of the process and one of a thread, which `rollup` remembers apart
        publisher.counter(f"pool/{POOL}/xferred/update", "Simulated bytes moved").add(size)
        publisher.gauge("1/io/latency/update/4KB", "Simulated latency", stats=True).set(100)


def _leave_notes(folder, kind, jobs):
    """They appear together, or the tier would poll after each. The last prunes the folder."""
    *most, last = jobs
    with tempfile.TemporaryDirectory(dir=folder.parent) as aside:
        for job in most:
            leave_note(Path(aside), kind, job, Facts({"user": f"simulated{job}"}))
        for note in Path(aside).iterdir():
            note.rename(folder / note.name)
    leave_note(folder, kind, last, Facts({"user": f"simulated{last}"}))


async def _run_wave(numbers, node, sink, notes):
    jobs = {str(number) for number in numbers}
    _leave_notes(notes, "begin", jobs)
    with contextlib.ExitStack() as clients:
        for job in jobs:
            _do_io(clients.enter_context(PretendProcess(1000 + int(job), job)), int(job))
        await node.until(lambda: jobs <= sink.with_daos)
    _leave_notes(notes, "end", jobs)
    await node.until(lambda: jobs <= sink.ended)


async def _tidied(node):
    """Megabytes afterwards: in use from malloc, in small objects, and in the arenas of those."""

    def sizes(pattern):
        return re.findall(pattern + r" +([\d,]+)\n", node.log.read_text())

    before = len(sizes("tidied:"))
    node.process.send_signal(signal.SIGUSR1)
    await node.until(lambda: len(sizes("tidied:")) > before)
    # With PYTHONMALLOC=malloc there are no arenas.
    found = (sizes(one) or ["0"] for one in ("tidied:", "in allocated blocks +=", "/arena +="))
    return [f"{int(own[-1].replace(',', '')) / 1e6:.1f}" for own in found]


async def churn(jobs, footprint, per_second=None):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # hooks sync each note
        (notes := Path(folder, "notes")).mkdir()
        await _measure(jobs, footprint, notes, per_second)


async def _measure(jobs, footprint, notes, per_second):
    config = _SOONER | {
        "receivers": _SOONER["receivers"] | {"jobs": {"hook_directory": str(notes)}}
    }
    async with JobSink() as sink:
        variables = tier_variables(CLUSTER=f"http://{sink.http}", INTERVAL="10s")
        metrics = f"http://{variables['RACKTEL_PROMETHEUS']}/metrics"
        command = [sys.executable, "-c", _TIER, "run", "node"]
        async with started(command, config, variables) as node:
            await node.ready()
            print("| Jobs | Seconds | Busy: MB | At rest: MB | files | segments ", end="")
            print("| From malloc: MB | Small objects: MB | Their arenas: MB |")
            numbers, began = itertools.count(1), time.monotonic()
            for row in range(1, _ROWS + 1):
                busy = 0
                while len(sink.ended) < jobs * row / _ROWS:
                    next_at = time.monotonic() + (sum(_WAVES) / per_second if per_second else 0)
                    for size in _WAVES:
                        await _run_wave(itertools.islice(numbers, size), node, sink, notes)
                    async with aiohttp.request("GET", metrics, raise_for_status=True) as reply:
                        await reply.read()
                    busy = max(busy, node.megabytes("RssAnon"))
                    await asyncio.sleep(next_at - time.monotonic())
                await asyncio.sleep(_FORGETTING_SECONDS)
                # Caches drop old entries only when they get new ones.
                await _run_wave([next(numbers)], node, sink, notes)
                sizes, seconds = await _tidied(node), time.monotonic() - began
                cells = len(sink.ended), round(seconds), f"{busy:.1f}", footprint(node), *sizes
                print("|", " | ".join(map(str, cells)), "|", flush=True)
            print(*re.findall(r".* (?:WARNING|ERROR) .*\n", node.log.read_text()), sep="", end="")
