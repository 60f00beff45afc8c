"""Starts the collectors under test, measures them from outside, and counts what they send."""

import asyncio
import contextlib
import ctypes
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import cramjam
import grpc
from aiohttp import web

from racktel.demo.children import free_port
from racktel.model import schema
from racktel.model.signal import Signal
from racktel.model.views import view
from racktel.net.compression import decompress

RACKTEL = (sys.executable, "-m", "racktel", "run")


@dataclass
class Result:
    """`goal` is the most that ours may be: a multiple of the peer's if there is one."""

    work: str
    unit: str
    ours: float
    peer: float | None = None
    goal: float | None = None
    rounds: Sequence[float] = ()  # the figure of each
    in_every_round: bool = False  # the goal is for the worst round, not the median

    @classmethod
    def of_rounds(cls, work, unit, ours, peer=None, goal=None, in_every_round=False):
        """`ours` and `peer` have one measurement for each round."""
        figures = [one / other for one, other in zip(ours, peer, strict=True)] if peer else ours
        medians = statistics.median(ours), statistics.median(peer) if peer else None
        return cls(work, unit, *medians, goal, list(figures), in_every_round)

    @property
    def is_missed(self):
        judged = max(self.rounds) if self.in_every_round else self.figure
        return self.goal is not None and judged > self.goal

    @property
    def figure(self):
        return self.ours / self.peer if self.peer else self.ours


@cache
def go_collector():
    """The command that runs the Go Collector on a file. It is built on first use."""
    build = Path(__file__).parent / "collector/build"
    given = os.environ.get("OTELCOL")
    return given or subprocess.check_output([build], text=True).strip(), "--config"


class Subject:
    """A running process. Its CPU time is that of all its threads."""

    def __init__(self, process, log):
        self.process, self.log = process, log
        clock = ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock))
        self._clock = clock.value

    def cpu(self):
        return time.clock_gettime(self._clock)

    def megabytes(self, field="VmRSS"):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6

    async def until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(
                    f"gave up on {self.process.args}:\n{self.log.read_text()[-2000:]}"
                )
            await asyncio.sleep(0.01)

    async def ready(self):
        await self.until(lambda: re.search(r"ready[:.]", self.log.read_text()))


@contextlib.asynccontextmanager
async def started(command, config=None, env=None):
    """Runs in a scratch folder on disk, which is also its state directory."""
    with tempfile.TemporaryDirectory(prefix="racktel-bench-", dir="/var/tmp") as name:
        log = Path(name, "log")
        if config is not None:
            Path(name, "config.yaml").write_text(json.dumps(config))
            command = [*command, "config.yaml"]
        variables = os.environ | {"RACKTEL_STATE_DIR": name} | (env or {})
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, cwd=name, env=variables, stdout=output, stderr=output
            )
        try:
            yield Subject(process, log)
        finally:
            process.terminate()
            try:
                await asyncio.to_thread(process.wait, 30)
            except subprocess.TimeoutExpired:
                process.kill()


def local_address():
    return f"127.0.0.1:{free_port()}"


@cache
def _write_request_class():
    """A WriteRequest whose series merge into one, so that its samples are one list."""
    return view("Write", Write={1: "series Series"}, Series={2: "samples *bytes"})


class Sink:
    """A destination for OTLP and remote write that counts items."""

    def __init__(self):
        self.items = 0
        self.http, self.grpc = local_address(), local_address()

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._post, auto_decompress=False))
        await self._runner.setup()
        await web.TCPSite(self._runner, *self.http.split(":")).start()
        self._server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
        for signal in Signal:
            export = {"Export": grpc.unary_unary_rpc_method_handler(partial(self._call, signal))}
            handler = grpc.method_handlers_generic_handler(schema.grpc_service(signal), export)
            self._server.add_generic_rpc_handlers([handler])
        self._server.add_insecure_port(self.grpc)
        await self._server.start()
        return self

    async def __aexit__(self, *_):
        await self._server.stop(0)
        await self._runner.cleanup()

    async def _call(self, signal, request, _):
        for entry in schema.envelope_class().FromString(request).entries:
            self.items += sum(schema.count_items(signal, scope) for scope in entry.scopes)
        return b""

    async def _post(self, request):
        body = await request.content.read()
        if request.path == "/write":
            plain = bytes(cramjam.snappy.decompress_raw(body))
            self.items += len(_write_request_class().FromString(plain).series.samples)
        else:
            plain = decompress(request.headers.get("Content-Encoding", ""), body, 2**30)
            await self._call(Signal(request.path.rpartition("/")[2]), plain, None)
        return web.Response(content_type="application/x-protobuf")
