"""Peak memory of a real collector under overload and under floods of new series.

The destination takes a fixed number of bytes a second. Senders do not wait for answers or back
off. Peak memory is the kernel's own high-water mark. Exits with 1 if a limit was passed.
"""

import argparse
import asyncio
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import numpy as np
from aiohttp import web

from racktel.model.batch import Batch
from racktel.model.layout import Layout
from racktel.model.resource import Resource
from racktel.model.series import Metric, Scope, Series
from racktel.model.signal import Signal
from tests.support import Processes, free_port

MIB = 2**20
POINTS = 5000
MARK = b"@@@@@@@@"
CONFIG = """
receivers:
  otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{port}"}}}}}}
processors:
  memory_limiter: {{limit_mib: {limit}}}
  cardinality: {{max_series: 100000}}
exporters:
  prometheus: {{endpoint: "127.0.0.1:{scrape}"}}
  otlp_http:
    endpoint: "http://127.0.0.1:{destination}"
    compression: none
    sending_queue: {{max_bytes: 8GiB}}  # so that the limiter, not this bound, is what is tried
service:
  shutdown_timeout: 1s
  pipelines:
    metrics: {{receivers: [otlp], processors: [{processors}], exporters: [prometheus, otlp_http]}}
"""
# Name, processors, what is new in each request, and the destination's bytes a second.
SCENARIOS = (
    ("ten times the load, no limiter", "", "", 2 * MIB),
    ("ten times the load", "memory_limiter", "", 2 * MIB),
    ("new series, no limiter", "", "series", 0),
    ("new series", "memory_limiter", "series", 0),
    ("new series, with the cap", "memory_limiter, cardinality", "series", 0),
    ("new resources", "memory_limiter", "resources", 0),
)


def template(new):
    """A request in which each MARK is to be replaced."""
    metric, mark = Metric.gauge("load"), MARK.decode()

    def frame(count, label):
        series = (Series.number(metric, (("id", f"{label}{n}"),)) for n in range(count))
        return Layout(Scope("benchmark"), series).frame(np.ones(count, np.uint64), time.time_ns())

    if new == "resources":
        small = frame(5, "")
        parts = [(Resource.of({"host.name": f"{mark}{n}"}), small) for n in range(POINTS // 5)]
    else:
        parts = [(Resource.of({"host.name": "n1"}), frame(POINTS, mark if new else "steady"))]
    return Batch(Signal.METRICS, parts).encode()


async def run(processes, limit, seconds, name, processors, new, capacity):
    forwarded, answers = 0, Counter()

    async def take(request):
        nonlocal forwarded
        size = len(await request.content.read())
        await asyncio.sleep(size / capacity if capacity else 0)
        forwarded += size
        return web.Response(content_type="application/x-protobuf")

    ports = {"port": free_port(), "scrape": free_port(), "destination": free_port()}
    destination = web.ServerRunner(web.Server(take), shutdown_timeout=1)
    await destination.setup()
    await web.TCPSite(destination, "127.0.0.1", ports["destination"]).start()
    collector = processes.racktel(CONFIG.format(limit=limit, processors=processors, **ports))
    request, sending = template(new), set()
    rate = 10 * capacity / len(request) if capacity else 20  # requests a second

    async def send(number):
        body = request.replace(MARK, b"%08d" % number)
        url = f"http://127.0.0.1:{ports['port']}/v1/metrics"
        try:
            async with session.post(url, data=body) as reply:
                answers[reply.status] += 1
        except aiohttp.ClientError:
            answers["failed"] += 1

    headers = {"Content-Type": "application/x-protobuf"}
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        began = time.monotonic()
        for number in range(int(rate * seconds)):
            await asyncio.sleep(began + number / rate - time.monotonic())
            sending.add(asyncio.create_task(send(number)))
        await asyncio.wait(sending, timeout=20)
        status = Path(f"/proc/{collector.pid}/status").read_text()
        for task in sending:
            task.cancel()
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024
    collector.kill()
    await destination.cleanup()
    offered = len(sending) * len(request) / MIB
    print(
        f"{name:32} peak {peak:5.0f} MiB; offered {len(sending) * POINTS:,} points, "
        f"{offered:.0f} MiB; forwarded {forwarded / MIB:.0f} MiB; answers {dict(answers)}",
        flush=True,
    )
    return not processors or peak < limit


async def main(options):
    print(f"limit {options.limit_mib} MiB, {options.seconds} s each")
    with tempfile.TemporaryDirectory() as folder:
        processes = Processes(Path(folder))
        try:
            chosen = [one for one in SCENARIOS if re.search(options.only, one[0])]
            held = [await run(processes, options.limit_mib, options.seconds, *s) for s in chosen]
        finally:
            processes.stop_all()
    return 0 if all(held) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit-mib", type=int, default=256)
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--only", default="", help="a pattern for the scenarios' names")
    sys.exit(asyncio.run(main(parser.parse_args())))
