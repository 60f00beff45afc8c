"""What racktel takes from a node's jobs: the built-in tiers, and host sampling beside its peers."""

import asyncio
import contextlib
import itertools
import os
import statistics
import time
from pathlib import Path

import aiohttp

from benchmarks import load as loads
from benchmarks.daos_to_otlp import KEY_OFFSET, simulated_clients
from benchmarks.rig import RACKTEL, Result, Sink, local_address, started

_WINDOW = 10
_PARTS = ["cpu", "mem", "net", "disk", "diskio", "kernel", "pressure", "load"]
_EXPORTER_PARTS = "cpu meminfo netdev filesystem diskstats netstat stat pressure loadavg"
_TELEGRAF_INPUTS = ["cpu", "mem", "net", "disk", "diskio", "system"]


def tier_variables(**more):
    names = "OTLP_GRPC", "OTLP_HTTP", "PROMETHEUS", "STATUS", "PORTAL"
    variables = {name: local_address() for name in names} | {"SEND_JITTER": "0"} | more
    return {f"RACKTEL_{name}": value for name, value in variables.items()}


async def _share(subject, rounds, each_second=None):
    return statistics.median(await _shares(subject, rounds, each_second))


async def _shares(subject, rounds, each_second=None):
    """Each round's share of a core, in percent, after a window for warming up."""
    shares = []
    for _ in range(rounds + 1):
        before, began = subject.cpu(), time.monotonic()
        for second in range(_WINDOW):
            if each_second:
                await each_second()
            await asyncio.sleep(began + second + 1 - time.monotonic())
        shares.append((subject.cpu() - before) / (time.monotonic() - began) * 100)
    return shares[1:]


async def sidecar(rounds, wanted):
    if not wanted("Sidecar"):
        return
    starts = []
    for _ in range(rounds):
        async with started([*RACKTEL, "sidecar"], env=tier_variables()) as subject:
            began = time.monotonic()
            await subject.ready()
            starts.append(time.monotonic() - began)
    yield Result("Sidecar: ready", "s", statistics.median(starts), goal=1)
    async with Sink() as sink:
        variables = tier_variables(NODE=f"http://{sink.http}")
        async with started([*RACKTEL, "sidecar"], env=variables) as subject:
            await subject.ready()
            yield Result("Sidecar: idle", "% of a core", await _share(subject, rounds), goal=0.1)
            address, numbers = variables["RACKTEL_OTLP_GRPC"], itertools.count()
            for points in 1000, 10_000:
                load = loads.Repeating(points)
                async with loads.client("grpc", address, load.signal, "none") as send:
                    await _share(subject, 1, lambda load=load: send(load.request(next(numbers))))
                work = f"Sidecar relaying {points:,} points a second: memory"
                yield Result(work, "MB", subject.megabytes(), goal=70)


async def daos(rounds, wanted):
    for count, goals in (128, (20, 150)), (1280, (None, None)):
        work = f"{count:,} DAOS clients"
        if not wanted(work):
            continue
        with simulated_clients(count) as (_, do_io):

            async def busy():
                do_io()

            async with Sink() as sink:
                config = {
                    "receivers": {"daos": {"key_offset": KEY_OFFSET, "collection_interval": "1s"}},
                    "processors": {"rollup": None},
                    "exporters": {
                        "otlp_http": {"endpoint": f"http://{sink.http}", "compression": "zstd"}
                    },
                }
                stages = {section: list(config[section]) for section in config}
                config["service"] = {"pipelines": {"metrics": stages}}
                async with started(RACKTEL, config) as subject:
                    await subject.until(lambda: sink.items)
                    milliseconds = [10 * one for one in await _shares(subject, rounds, busy)]
                yield Result.of_rounds(
                    f"{work} read, rolled up, sent", "ms a poll", milliseconds, goal=goals[0]
                )
                variables = tier_variables(CLUSTER=f"http://{sink.http}", INTERVAL="1s")
                config = {"receivers": {"daos": {"key_offset": KEY_OFFSET}}}
                async with started([*RACKTEL, "node"], config, variables) as subject:
                    await subject.ready()
                    await _share(subject, 1, busy)
                    await _scrape(variables["RACKTEL_PROMETHEUS"])
                    yield Result(
                        f"Node tier with {work}: memory", "MB", subject.megabytes(), goal=goals[1]
                    )


async def _scrape(address):
    async with aiohttp.request("GET", f"http://{address}/metrics", raise_for_status=True) as reply:
        await reply.read()


async def host(rounds, wanted):
    """All run at once. The peers' binaries are named by TELEGRAF and NODE_EXPORTER."""
    if not wanted("Host sampling"):
        return
    async with Sink() as sink, Sink() as other_sink, contextlib.AsyncExitStack() as stack:
        config = {
            "receivers": {
                "host": {"collection_interval": "1s", "slow_interval": "1s", "parts": _PARTS}
            },
            "exporters": {"otlp_http": {"endpoint": f"http://{sink.http}", "compression": "zstd"}},
            "service": {
                "pipelines": {"metrics": {"receivers": ["host"], "exporters": ["otlp_http"]}}
            },
        }
        ours = await stack.enter_async_context(started(RACKTEL, config))
        await ours.until(lambda: sink.items)
        shares = {"racktel": _share(ours, rounds)}
        if binary := os.environ.get("TELEGRAF"):
            lines = ["[agent]", 'interval = "1s"', 'flush_interval = "1s"']
            lines += [f"[[inputs.{name}]]" for name in _TELEGRAF_INPUTS]
            lines += ["[[inputs.kernel]]", 'collect = ["psi"]', "[[outputs.opentelemetry]]"]
            lines += [f'service_address = "{other_sink.grpc}"']
            path = Path(ours.log.parent, "telegraf.conf")
            path.write_text("\n".join(lines))
            peer = await stack.enter_async_context(started([binary, "--config", path]))
            await peer.until(lambda: other_sink.items)
            shares["Telegraf"] = _share(peer, rounds)
        if binary := os.environ.get("NODE_EXPORTER"):
            address = local_address()
            flags = [
                f"--collector.{name}" for name in ("disable-defaults", *_EXPORTER_PARTS.split())
            ]
            flags += [f"--web.listen-address={address}", "--web.disable-exporter-metrics"]
            peer = await stack.enter_async_context(started([binary, *flags]))
            await peer.until(lambda: "Listening" in peer.log.read_text())
            shares["node_exporter"] = _share(peer, rounds, lambda: _scrape(address))
        measured = dict(zip(shares, await asyncio.gather(*shares.values()), strict=True))
    own = measured.pop("racktel")
    for name, share in measured.items():
        yield Result(f"Host sampling at 1 Hz, beside {name}", "% of a core", own, share, 1)
    if not measured:
        yield Result("Host sampling at 1 Hz", "% of a core", own)
