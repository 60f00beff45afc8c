"""CPU an item, beside the Go Collector: same requests, same compression, same durability."""

import contextlib
from dataclasses import dataclass

import aiohttp

from benchmarks import load as loads
from benchmarks.rig import RACKTEL, Result, Sink, go_collector, local_address, started
from racktel.model.signal import Signal

_ITEMS_PER_ROUND = 400_000
_MAX_REQUESTS_PER_ROUND = 1500
_PEER_QUIET = {"telemetry": {"metrics": {"level": "none"}}}


@dataclass
class Case:
    work: str
    goal: float | None
    load: object
    protocol: str = "http"
    compression: str = "zstd"
    exporter: str = "otlp"  # or disk, remote_write
    senders: int = 16
    in_every_round: bool = False


def cases():
    for points, goals in (8000, (0.17, None)), (1000, (0.35, None)), (100, (0.6, 1.5)):
        gauges = loads.SdkGauges(points)
        for protocol, goal in zip(("HTTP", "gRPC"), goals, strict=True):
            work = f"Relay, {points:,} points a request, {protocol}"
            options = {"senders": 10, "in_every_round": points == 1000 and goal is not None}
            yield Case(work, goal, gauges, protocol.lower(), "none", **options)
    yield Case("Relay, 8,000 points, gRPC with gzip", 0.5, loads.Repeating(8000), "grpc", "gzip")
    yield Case("Relay, 80,000 points a request, HTTP", None, loads.Repeating(80_000), senders=4)
    yield Case("Synced disk queue, 1,000 points", 1, loads.Repeating(1000), exporter="disk")
    yield Case("Logs, 1,000 a request", 1, loads.Records(Signal.LOGS, 1000))
    yield Case("Spans, 1,000 a request", 1, loads.Records(Signal.TRACES, 1000))
    yield Case("Series that never repeat, 1,000 a request", 1, loads.NeverRepeating(1000))
    yield Case(
        "OTLP in, remote write out", 0.5, loads.Repeating(1000, 100), exporter="remote_write"
    )


def _exporter(case, sink, is_peer):
    """The peer waits for delivery before it acknowledges, as racktel does, and merges requests."""
    if case.exporter == "remote_write":
        settings = {"endpoint": f"http://{sink.http}/write", "target_info": {"enabled": False}}
        waiting = {"remote_write_queue": {"enabled": False}} if is_peer else {}
        return "prometheus_remote_write", settings | waiting
    queue = {"storage": "file_storage"} if case.exporter == "disk" else {}
    if is_peer:
        queue |= {"batch": {"flush_timeout": "20ms", "min_size": 8000, "sizer": "items"}}
        queue |= {} if case.exporter == "disk" else {"wait_for_result": True}
    settings = {"endpoint": f"http://{getattr(sink, case.protocol)}", "sending_queue": queue}
    settings |= {"compression": case.compression, "tls": {"insecure": True}}
    return f"otlp_{case.protocol}", settings


def _config(signal, protocol, address, exporter, is_peer):
    added = {"key": "cluster.name", "value": "bench", "action": "upsert"}
    pipeline = {"receivers": ["otlp"], "processors": ["resource"], "exporters": [exporter[0]]}
    config = {
        "receivers": {"otlp": {"protocols": {protocol: {"endpoint": address}}}},
        "processors": {"resource": {"attributes": [added]}},
        "exporters": dict([exporter]),
        "service": {"pipelines": {signal: pipeline}} | (_PEER_QUIET if is_peer else {}),
    }
    if "storage" in exporter[1].get("sending_queue", {}):
        config["extensions"] = {"file_storage": {"directory": ".", "fsync": True}}
        config["service"]["extensions"] = ["file_storage"]
    return config


@contextlib.asynccontextmanager
async def relaying(case, command, is_peer):
    """Yields the process, and a function that runs a round and gives its ns of CPU an item."""
    load, address, sent = case.load, local_address(), 0
    requests = max(16, min(_ITEMS_PER_ROUND // load.items, _MAX_REQUESTS_PER_ROUND))

    async def one_round():
        nonlocal sent
        before, sent = subject.cpu(), sent + requests
        await loads.send_all(send, load, range(sent - requests, sent), case.senders)
        await subject.until(lambda: sink.items >= sent * load.items)
        return (subject.cpu() - before) / (requests * load.items) * 1e9

    async with Sink() as sink:
        config = _config(
            load.signal, case.protocol, address, _exporter(case, sink, is_peer), is_peer
        )
        async with started(command, config) as subject:
            await subject.ready()
            async with loads.client(case.protocol, address, load.signal, case.compression) as send:
                await one_round()  # only to warm up
                yield subject, one_round
            if sink.items != sent * load.items:
                raise RuntimeError(f"{case.work}: sent {sent * load.items}, got {sink.items}")


async def _side_by_side(case, rounds):
    """Each side's costs, and its peak megabytes. They take turns, so both meet the same noise."""
    async with (
        relaying(case, RACKTEL, False) as (ours, our_round),
        relaying(case, go_collector(), True) as (peer, peer_round),
    ):
        pairs = [(await our_round(), await peer_round()) for _ in range(rounds)]
        return list(zip(*pairs, strict=True)), [one.megabytes("VmHWM") for one in (ours, peer)]


async def _scrape(is_peer, rounds, hosts=500, points=1000):
    """Each round updates every series once and scrapes once, uncompressed."""
    load, address, served, costs = (
        loads.Repeating(points, hosts),
        local_address(),
        local_address(),
        [],
    )
    exporter = "prometheus", {"endpoint": served, "metric_expiration": "1h"}
    config = _config(load.signal, "http", address, exporter, is_peer)
    async with started(go_collector() if is_peer else RACKTEL, config) as subject:
        await subject.ready()
        async with loads.client("http", address, load.signal, "zstd") as send:
            for turn in range(rounds + 1):
                before = subject.cpu()
                await loads.send_all(send, load, range(turn * hosts, (turn + 1) * hosts))
                plain = {"Accept-Encoding": "identity"}
                async with aiohttp.request(
                    "GET", f"http://{served}/metrics", headers=plain
                ) as reply:
                    lines = (await reply.read()).count(b"\nsimulated_metric")
                if lines != hosts * points:
                    raise RuntimeError(f"scraped {lines} series of {hosts * points}")
                costs.append((subject.cpu() - before) / lines * 1e9)
        return costs[1:], subject.megabytes("VmHWM")


async def relay(rounds, wanted):
    for case in cases():
        if wanted(case.work):
            costs, peaks = await _side_by_side(case, rounds)
            yield Result.of_rounds(case.work, "ns an item", *costs, case.goal, case.in_every_round)
            if case.exporter == "remote_write":
                yield Result(f"{case.work}: memory", "MB", *peaks, 1)


async def scrape(rounds, wanted):
    work = "OTLP in, 500,000 series scraped"
    if wanted(work):
        ours, peer = [await _scrape(is_peer, rounds) for is_peer in (False, True)]
        yield Result.of_rounds(work, "ns an item", ours[0], peer[0], 0.5)
        yield Result(f"{work}: memory", "MB", ours[1], peer[1], 1)
