"""CPU for one poll of 128 simulated DAOS clients, from shared memory to encoded OTLP.

The peer is the obvious Python program: walk each tree, hand every value to the OpenTelemetry
SDK, collect and encode. Both read the same segments in the same run.
"""

import argparse
import asyncio
import contextlib
import math
import os
import platform
import random
import statistics
import struct
import time
from collections import defaultdict

import uvloop
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from racktel.demo.daos_client import SimulatedClient
from racktel.model.split import split
from racktel.receivers.daos.names import name_of
from racktel.receivers.daos.source import DaosSource
from racktel.shm import Publisher
from racktel.shm.format import NodeType
from racktel.shm.segment import NATIVE, SegmentWriter
from racktel.testing import build

KEY_OFFSET = 0x6000_0000  # away from a real DAOS installation's keys


class PretendProcess(Publisher):
    """Lets one process publish as many."""

    def __init__(self, pid, job):
        self.pretended_pid = pid
        super().__init__(job, key_offset=KEY_OFFSET)

    def _create(self, key, size):
        return SegmentWriter(self.pretended_pid + KEY_OFFSET, str(self.pretended_pid), size)


@contextlib.contextmanager
def simulated_clients(count):
    """Yields the publishers, and a function that makes each do some I/O."""
    with contextlib.ExitStack() as stack:
        publishers = [
            stack.enter_context(PretendProcess(1000 + n, f"job{n % 2}")) for n in range(count)
        ]
        clients, rng = [SimulatedClient(p) for p in publishers], random.Random(0)

        def work():
            for client in clients:
                for call in ("READ", "WRITE") * 5:
                    client.transfer(call, 2 ** rng.randrange(8, 23), rng.randrange(50, 5000))

        yield publishers, work


class WalkAndSdk:
    def __init__(self, publishers):
        self.segments = [(p.pretended_pid, p._segment.memory) for p in publishers]
        self.reader = InMemoryMetricReader()
        self.meter = MeterProvider([self.reader]).get_meter("peer")
        self.values = defaultdict(list)
        self.names = {}  # translating a path once is only fair
        self.walk_all()
        for name in self.values:
            self.meter.create_observable_gauge(name, [lambda _, name=name: self.values[name]])

    def walk_all(self):
        self.values.clear()
        for pid, memory in self.segments:
            base, first_free = struct.unpack_from("<Q24xQ", memory)
            data = bytes(memory[: first_free - base])
            self.walk(data, base, struct.unpack_from("<Q", data, NATIVE.header_bytes)[0], (), pid)

    def walk(self, data, base, pointer, above, pid):
        while pointer:
            node = pointer - base
            child, pointer, name, kind = struct.unpack_from("<QQQI", data, node)
            path = (*above, data[name - base : data.index(0, name - base)].decode())
            if kind != NodeType.DIRECTORY:
                record = struct.unpack_from("<Q", data, node + NATIVE.metric_at)[0] - base
                self.observe(data, base, record, path, pid)
            self.walk(data, base, child, path, pid)

    def observe(self, data, base, record, path, pid):
        if path not in self.names:
            self.names[path] = name_of(path, False, "2.8")
        name, labels, thread = self.names[path]
        labels = dict(labels, pid=pid, tid=thread)
        value, stats, histogram = struct.unpack_from("<Q24xQQ", data, record)
        found = {"": value}
        if stats and not histogram:
            low, high, total, squares, n = struct.unpack_from("<QQQ16xdQ", data, stats - base)
            mean = total / n if n else 0.0
            spread = math.sqrt(max(squares - n * mean * mean, 0) / (n - 1)) if n > 1 else 0.0
            found |= {"_min": low, "_max": high, "_sum": total, "_samples": n}
            found |= {"_mean": mean, "_stddev": spread, "_sumsquares": squares}
        for suffix, number in found.items():
            self.values[name + suffix].append(Observation(number, labels))

    def poll(self):
        self.walk_all()
        encode_metrics(self.reader.get_metrics_data()).SerializeToString()
        return sum(map(len, self.values.values()))


async def measure(clients, rounds):
    with simulated_clients(clients) as (publishers, work):
        source = build(DaosSource, {"key_offset": KEY_OFFSET, "timeout": "60s"})
        peer = WalkAndSdk(publishers)

        async def ours():
            batch = await source.poll_now()
            encoded = sum(len(piece.encode()) for piece in split(batch, 4 * 2**20))
            return batch.items, encoded

        began = time.process_time()
        await ours()
        first = time.process_time() - began
        peer.poll()
        seconds = {"racktel": [], "walk and SDK": []}
        for _ in range(rounds):
            work()
            began = time.process_time()
            points, size = await ours()
            seconds["racktel"].append(time.process_time() - began)
            began = time.process_time()
            peer_points = peer.poll()
            seconds["walk and SDK"].append(time.process_time() - began)
        await source.close()
    ours, theirs = (statistics.median(times) for times in seconds.values())
    print(f"{clients} simulated clients; Python {platform.python_version()}, {os.cpu_count()} CPUs")
    print(f"walk and SDK {theirs * 1000:9.1f} ms  {peer_points:,} points (a point for each bucket)")
    print(f"racktel      {ours * 1000:9.1f} ms  {points:,} points, {size / 1e6:.1f} MB")
    print(f"ratio 1/{theirs / ours:.0f} (target 1/100); racktel's first poll {first * 1000:.0f} ms")


async def measure_idle(seconds):
    """The running source with default settings, and no client to read."""
    source = build(DaosSource, {"key_offset": KEY_OFFSET})
    await source.start()
    await asyncio.sleep(1)
    began = time.process_time()
    await asyncio.sleep(seconds)
    used = time.process_time() - began
    await source.stop()
    print(f"idle for {seconds:g}s: {used / seconds:.3%} of a core (target 0.1%)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--idle", type=float, metavar="SECONDS", help="measure only this")
    options = parser.parse_args()
    if options.idle:
        uvloop.run(measure_idle(options.idle))
    else:
        asyncio.run(measure(options.clients, options.rounds))
