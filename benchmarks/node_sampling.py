"""CPU that the node tier takes to sample `host`, `hpc` and `nvidia` at 1 Hz and export them.

    python -m benchmarks.node_sampling [--seconds 60] [--config site.yaml] [--node-exporter PATH]

It runs the built-in node tier, which sends to a sink in this process, on this machine's own /proc
and /sys and on generated roots whose counters move. The figure is the CPU time of all its threads.
"""

import argparse
import asyncio
import contextlib
import http.server
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

from benchmarks.hpc_root import Root
from benchmarks.rig import Result
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.net.compression import decompress

WARM_UP_SECONDS = 10
_SECONDS = 60
_OVERLAY = """
receivers:
  host: {collection_interval: 1s}
  hpc: {collection_interval: 1s}
  nvidia: {collection_interval: 1s}
  amdgpu: {collection_interval: 1s}
  spdk: {only_if: ""}
  daos: {only_if: ""}
"""
_PEER_COLLECTORS = """cpu cpufreq diskstats hwmon infiniband loadavg meminfo meminfo_numa mountstats
netdev nfs pressure rapl stat vmstat""".split()


class Sink(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    bodies: list[bytes] = []

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("/metrics"):  # the kernel's lines and events come here too
            self.bodies.append(body)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime((~pid << 3) | 2)  # the id of another process's CPU clock


@contextlib.contextmanager
def running(
    command: list[str], environment: dict[str, str], works: Callable[[], object]
) -> Iterator[int]:
    """Starting up is not part of the figure, however long it takes."""
    process = subprocess.Popen(command, env=os.environ | environment)
    try:
        deadline = time.monotonic() + 120
        while True:
            time.sleep(0.5)
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{command[0]} did not start")
            with contextlib.suppress(OSError):
                if works():
                    break
        time.sleep(WARM_UP_SECONDS)
        yield process.pid
    finally:
        process.terminate()
        process.wait()


def share_of_a_core(pid: int, seconds: int, each_second: Callable[[], object]) -> float:
    time.sleep(1.5 - time.time() % 1)  # between two polls
    began, used = time.monotonic(), cpu_seconds(pid)
    for second in range(1, seconds + 1):
        each_second()
        time.sleep(max(began + second - time.monotonic(), 0))
    return (cpu_seconds(pid) - used) / (time.monotonic() - began)


@contextlib.contextmanager
def serving_sink() -> Iterator[str]:
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Sink) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def measure(
    root: Root | None, folder: Path, seconds: int, configs: list[str]
) -> tuple[float, float]:
    """Its share of a core, and the points that it exported a second."""
    (overlay := folder / "overlay.yaml").write_text(_OVERLAY)
    listeners = "OTLP_GRPC", "OTLP_HTTP", "PROMETHEUS", "STATUS"
    environment = {f"RACKTEL_{name}": free_address() for name in listeners} | {
        "RACKTEL_ROOT": str(root.path) if root else "/",
        "RACKTEL_STATE_DIR": str(folder / "state"),
    }
    command = [sys.executable, "-m", "racktel", "run", "node", str(overlay), *configs]
    Sink.bodies.clear()
    with (
        serving_sink() as sink,
        running(command, environment | {"RACKTEL_CLUSTER": sink}, lambda: Sink.bodies) as pid,
    ):
        Sink.bodies.clear()
        began = time.monotonic()
        share = share_of_a_core(pid, seconds, root.advance if root else lambda: None)
        bodies, elapsed = list(Sink.bodies), time.monotonic() - began
    points = sum(Batch.decode(Signal.METRICS, decompress("zstd", b, 2**30)).items for b in bodies)
    if not points:
        sys.exit("nothing was exported")
    return share, points / elapsed


async def tier(rounds: int, wanted: Callable[[str], object]) -> AsyncIterator[Result]:
    """A new tier for each round: each draws its own send delay, and so sends more or less often."""
    if wanted(work := "Node sampling at 1 Hz"):
        shares = []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as name:
                share, _ = await asyncio.to_thread(measure, None, Path(name), _SECONDS, [])
            shares.append(100 * share)
        yield Result.of_rounds(work, "% of a core", shares, goal=0.5)


def measure_peer(program: str, root: Root | None, seconds: int) -> str:
    address, top = free_address(), root.path if root else ""
    command = [program, f"--web.listen-address={address}", "--log.level=error"]
    command += (
        f"--path.procfs={top}/proc",
        f"--path.sysfs={top}/sys",
        "--collector.disable-defaults",
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape() -> int:
        with opener.open(f"http://{address}/metrics") as reply:
            return int(reply.read().count(b"\nnode_"))

    with running(command + [f"--collector.{name}" for name in _PEER_COLLECTORS], {}, scrape) as pid:
        share = share_of_a_core(pid, seconds, scrape)
        return f"{share:6.2%} of a core, {scrape():6,} points/s scraped"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=int, default=_SECONDS, help="60 includes one discovery")
    parser.add_argument("--cpus", type=int, nargs="+", default=[0, 256], help="0 is this machine")
    parser.add_argument("--node-exporter", default=shutil.which("prometheus-node-exporter"))
    parser.add_argument("--config", nargs="+", default=[], help="YAML to merge over the tier")
    options = parser.parse_args()
    for cpus in options.cpus:
        with tempfile.TemporaryDirectory() as name:
            root = Root(Path(name, "root"), cpus) if cpus else None
            title = f"generated, {cpus} CPUs" if cpus else f"this machine, {os.cpu_count()} CPUs"
            share, points = measure(root, Path(name), options.seconds, options.config)
            result = f"{share:6.2%} of a core, {points:6,.0f} points/s exported"
            print(f"{title:22} racktel       {result} (load {os.getloadavg()[0]:.1f})", flush=True)
            if options.node_exporter:
                result = measure_peer(options.node_exporter, root, options.seconds)
                print(f"{title:22} node_exporter {result}", flush=True)


if __name__ == "__main__":
    main()
