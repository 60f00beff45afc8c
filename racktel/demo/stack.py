"""Starts the three built-in tiers and the simulators as separate processes, and watches them."""

import contextlib
import json
import math
import os
import signal
import sys
import tempfile
import threading
import time
import webbrowser
from pathlib import Path

from rich.console import Console
from rich.live import Live

from racktel.demo.children import Children, free_port
from racktel.demo.summary import scrape, summarise
from racktel.shm import sysv
from racktel.shm.format import MAX_PID

JOB = "simulated-ior"
_RANKS = 4
_REAL_SOURCES = ("host", "hpc", "nvidia", "jobs", "health")
_REFRESH_SECONDS = 2
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def run_demo(seconds: float | None, history: int = 0) -> None:
    # Far from DAOS's fixed keys and from every pid, and from another demo's.
    key_offset = 0x4000_0000 + os.getpid() % 128 * MAX_PID
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="racktel-demo-") as folder:
        children = Children(Path(folder))
        try:
            if history:
                _add_history(Path(folder), history)
            ports = _start(children, Path(folder), key_offset)
            _watch(children, ports, folder, seconds)
        except KeyboardInterrupt:
            pass
        finally:
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            children.stop()
            for name, process in children.processes.items():
                if name.startswith("rank"):  # one that was killed could not remove its own
                    with contextlib.suppress(OSError):
                        sysv.remove(sysv.find(process.pid + key_offset))


def _add_history(folder: Path, jobs: int) -> None:
    from racktel.demo.cluster.history import add_history

    print(f"Simulating about {jobs:,} past jobs...", file=sys.stderr, flush=True)
    add_history(folder / "jobs.db", jobs, time.time())


def _start(children: Children, folder: Path, key_offset: int) -> dict[str, int]:
    ports = {"cluster": free_port(8889), "node": free_port(9464), "devices": free_port()}
    ports |= {"sidecar grpc": free_port(4317), "sidecar http": free_port(4318)}
    ports |= {
        f"{tier} {way}": free_port() for tier in ("node", "cluster") for way in ("grpc", "http")
    }
    ports["portal"] = free_port(8080)
    for tier, usual in ("node", 13133), ("sidecar", 13134), ("cluster", 13135):
        ports[f"{tier} status"] = free_port(usual)
    address = {name: f"127.0.0.1:{port}" for name, port in ports.items()}

    def start_tier(tier: str, overrides: object, **variables: str) -> None:
        (folder / f"{tier}-demo.yaml").write_text(json.dumps(overrides))
        variables |= {
            "OTEL_RESOURCE_ATTRIBUTES": "racktel.simulated=true",
            "RACKTEL_HOST": "simulated-node",
            "RACKTEL_STATE_DIR": str(folder),
            "RACKTEL_SEND_JITTER": "0",
            "RACKTEL_STATUS": address[f"{tier} status"],
            "RACKTEL_INTERVAL": "2s",
            "RACKTEL_OTLP_GRPC": address[f"{tier} grpc"],
            "RACKTEL_OTLP_HTTP": address[f"{tier} http"],
            "RACKTEL_PROMETHEUS": address.get(tier, ""),
        }
        children.start(tier, ["racktel", "run", tier, f"{tier}-demo.yaml"], variables)

    children.start("devices", ["racktel.demo.devices", address["devices"]], {})
    start_tier("cluster", {}, RACKTEL_PORTAL=address["portal"])
    children.wait_for_port(ports["devices"])
    children.wait_for_port(ports["cluster grpc"])
    children.start("jobs", ["racktel.demo.jobs", f"http://{address['cluster http']}"], {})
    # This machine's real readings would otherwise be labelled as simulated.
    receivers: dict[str, object] = {name: {"only_if": False} for name in _REAL_SOURCES}
    start_tier(
        "node",
        {"receivers": receivers | {"daos": {"key_offset": key_offset}}},
        RACKTEL_CLUSTER=f"http://{address['cluster http']}",
        RACKTEL_SPDK=f"http://{address['devices']}",
        RACKTEL_BMC=f"http://{address['devices']}",
        RACKTEL_BMC_INTERVAL="2s",
    )
    start_tier("sidecar", {}, RACKTEL_NODE=f"http://{address['node http']}")
    for rank in range(_RANKS):
        children.start(f"rank{rank}", ["racktel.demo.rank", JOB, str(key_offset)], {})
    children.wait_for_port(ports["sidecar grpc"])
    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{address['sidecar grpc']}"}
    children.start("application", ["racktel.demo.application"], endpoint)
    return ports


def _watch(children: Children, ports: dict[str, int], folder: str, seconds: float | None) -> None:
    console = Console(highlight=False, soft_wrap=True)
    portal = f"http://127.0.0.1:{ports['portal']}/"
    script = sys.argv[0]  # after `make demo` it is not on the PATH
    command = f"{sys.executable} -m racktel" if script.endswith(".py") else script
    console.print(
        "racktel is running as three tiers: sidecar -> node -> cluster. All data is simulated.\n"
        f"  Start here: the jobs        {portal}\n"
        f"  Everything, for Prometheus  http://127.0.0.1:{ports['cluster']}/metrics\n"
        f"  The node's own view         http://127.0.0.1:{ports['node']}/metrics\n"
        f"  Send your own OTLP to       127.0.0.1:{ports['sidecar grpc']} (gRPC)"
        f" or http://127.0.0.1:{ports['sidecar http']}\n"
        f"  Each process's log          {folder}\n"
        f"In another terminal: {command} status\n"
        f"                     {command} jobs show 7005 --db {folder}/jobs.db\n"
        f"                     {command} jobs storage --db {folder}/jobs.db\n"
        f"                     {command} jobs nodes -n 5 --db {folder}/jobs.db\n"
        "Press Ctrl-C to stop.\n",
        markup=False,
    )
    if console.is_terminal and (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        threading.Timer(_REFRESH_SECONDS, webbrowser.open, [portal]).start()
    end = time.monotonic() + (math.inf if seconds is None else seconds)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            children.check()
            table = summarise(scrape(ports["cluster"]))
            if console.is_terminal:
                live.update(table, refresh=True)
            else:
                console.print(table)
            if time.monotonic() >= end:
                return
            time.sleep(_REFRESH_SECONDS)
