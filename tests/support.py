"""What many tests share: real processes on loopback, and reading Prometheus text."""

import fcntl
import functools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
RACKTEL = [sys.executable, "-m", "racktel"]

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_handed_out = set()


def unavailable(what):
    """In CI everything must be there."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def program(name):
    return shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin") or unavailable(name)


def shared(*parts):
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared", allow_module_level=True)
    return SHARED.joinpath(*parts)


@functools.cache
def _port_locks():
    """A byte for each port, so that tests in other processes do not choose the same one."""
    return os.open(f"{tempfile.gettempdir()}/racktel-ports-{os.getuid()}", os.O_CREAT | os.O_RDWR)


def free_port():
    """Below the range of outgoing connections, so that none takes it before it is used."""
    while True:
        port = 10000 + int.from_bytes(os.urandom(2)) % 22000
        with socket.socket() as probe:
            try:
                fcntl.lockf(_port_locks(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in _handed_out:
            _handed_out.add(port)
            return port


def eventually(check, seconds=60):
    """The first true result of `check`. Failed assertions and connections are tried again."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            result = check()
            assert result, f"still false after {seconds}s"
            return result
        except (AssertionError, OSError):
            if time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def fetch(url):
    with _opener.open(url, timeout=30) as reply:
        return reply.read().decode()


def racktel(*arguments, **options):
    command = [*RACKTEL, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


class Processes:
    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def start(self, *command, port=None, env=None):
        """Its output goes to `process.log`, a path. With `port`, wait until it listens."""
        log = self.folder / f"process{len(self.started)}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                stdout=output,
                stderr=output,
                env=os.environ | {key: str(value) for key, value in (env or {}).items()},
                cwd=self.folder,
            )
        process.log = log
        self.started.append(process)
        if port:
            eventually(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None, log.read_text()
        return process

    def racktel(self, *configs, env=None):
        """`racktel run`, once it is ready. A config is a name, a path, or YAML text."""
        names = []
        for config in map(str, configs):
            if "\n" in config:
                path = self.folder / f"config{len(self.started)}-{len(names)}.yaml"
                path.write_text(config)
                config = path
            names.append(config)
        process = self.start(*RACKTEL, "run", *names, env=env)
        eventually(lambda: process.poll() is not None or "ready:" in process.log.read_text())
        assert process.poll() is None, process.log.read_text()
        return process

    def prometheus(self, config, *flags):
        """A real Prometheus. Returns a function from a query to (labels, value) pairs."""
        port = free_port()
        path = self.folder / f"prometheus{port}.yml"
        path.write_text(json.dumps(config))
        self.start(
            program("prometheus"),
            f"--config.file={path}",
            f"--storage.tsdb.path={self.folder / f'tsdb{port}'}",
            f"--web.listen-address=127.0.0.1:{port}",
            "--query.lookback-delta=1h",  # tests fix their times when the whole suite is collected
            *flags,
        )
        eventually(lambda: fetch(f"http://127.0.0.1:{port}/-/ready"))

        def query(expression):
            url = f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(expression)}"
            rows = json.loads(fetch(url))["data"]["result"]
            return [(row["metric"], float(row["value"][1])) for row in rows]

        query.port = port
        return query

    def stop_all(self):
        for process in reversed(self.started):
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def parse_exposition(text, without=()):
    """{(name, frozenset of labels): value}. No series may come twice."""
    series = {}
    for line in text.split("\n"):
        if line and not line.startswith("#"):
            name, labels, value = re.fullmatch(r"([\w:]+)(?:\{(.*)\})? (\S+)", line).groups()
            pairs = re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', labels or "")
            key = name, frozenset(pair for pair in pairs if pair[0] not in without)
            assert key not in series, line
            series[key] = float(value)
    return series


def sample(series, name, /, **labels):
    """The value of the one series with that name and at least those labels."""
    found = [v for (n, own), v in series.items() if n == name and own >= labels.items()]
    assert len(found) == 1, f"{len(found)} series match {name} {labels}"
    return found[0]
