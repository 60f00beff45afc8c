"""The time to drain a backlog into a backend 200 ms away, beside the Go Collector."""

import asyncio
import time

from benchmarks import load as loads
from benchmarks.rig import RACKTEL, Result, Sink, go_collector, local_address, started

_ROUND_TRIP = 0.2
_CONSUMERS = 10
_CASES = (  # what, points in a request, hosts, requests, and the most points that racktel may merge
    ("40 hosts, 1,000 points a request", 1000, 40, 400, 1000),
    ("1 host, 1,000 points a request", 1000, 1, 400, 1000),
    ("40 hosts, 50,000 points a request", 50_000, 40, 60, 0),
    ("40 hosts, requests merged", 1000, 40, 400, 0),
)


class DistantSink(Sink):
    async def _post(self, request):
        await asyncio.sleep(_ROUND_TRIP)
        return await super()._post(request)


async def _drain(is_peer, points, hosts, requests, max_size):
    """Both queue on disk and acknowledge at once. The Collector sends requests as they came."""
    load, address = loads.Repeating(points, hosts), local_address()
    queue = {"storage": "file_storage", "num_consumers": _CONSUMERS}
    queue |= {} if is_peer else {"batch": {"max_size": max_size}}
    async with DistantSink() as sink:
        exporter = {"endpoint": f"http://{sink.http}", "compression": "zstd"}
        config = {
            "receivers": {"otlp": {"protocols": {"http": {"endpoint": address}}}},
            "exporters": {"otlp_http": exporter | {"sending_queue": queue}},
            "extensions": {"file_storage": {"directory": ".", "fsync": True}},
            "service": {
                "extensions": ["file_storage"],
                "pipelines": {"metrics": {"receivers": ["otlp"], "exporters": ["otlp_http"]}},
                "telemetry": {"metrics": {"level": "none"}},
            },
        }
        async with started(go_collector() if is_peer else RACKTEL, config) as subject:
            await subject.ready()
            async with loads.client("http", address, load.signal, "zstd") as send:
                began = time.monotonic()
                await loads.send_all(send, load, range(requests), 4)
                await subject.until(lambda: sink.items >= requests * points)
                return time.monotonic() - began


async def drain(rounds, wanted):
    for name, *case in _CASES:
        if wanted(work := f"Backend 200 ms away, {name}"):
            pairs = [[await _drain(peer, *case) for peer in (False, True)] for _ in range(rounds)]
            yield Result.of_rounds(work, "s", *zip(*pairs, strict=True), 1.2)
