"""CPU for one poll of simulated DAOS clients: read, rolled up, encoded and compressed."""

import argparse
import asyncio
import statistics
import time

import cramjam

from benchmarks.daos_to_otlp import KEY_OFFSET, simulated_clients
from racktel.processors.rollup.processor import RollupProcessor
from racktel.receivers.daos.source import DaosSource
from racktel.testing import build


async def measure(clients, rounds, omit_zeros):
    rollup = build(RollupProcessor, {"min_interval": "0s", "omit_zeros": omit_zeros})
    with simulated_clients(clients) as (_, work):
        source = build(DaosSource, {"key_offset": KEY_OFFSET, "timeout": "60s"})
        steps = []
        for _ in range(rounds + 1):
            work()
            began = time.process_time()
            batch = await source.poll_now()
            read = time.process_time()
            merged = rollup.process(batch)
            rolled = time.process_time()
            size = len(cramjam.zstd.compress(merged.encode(), level=1))
            done = time.process_time()
            steps.append((read - began, rolled - read, done - rolled, done - began))
        await source.close()
    read, rolled, sent, total = (statistics.median(s) * 1000 for s in zip(*steps[1:], strict=True))
    print(
        f"omit_zeros={omit_zeros}: {batch.items:,} points in, {merged.items:,} out, {size:,} bytes"
    )
    print(f"  read {read:.1f} ms, rollup {rolled:.1f} ms, encode and compress {sent:.1f} ms")
    print(f"  all {total:.1f} ms; first rollup {steps[0][1] * 1000:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    for omit in (False, True):
        asyncio.run(measure(options.clients, options.rounds, omit))
