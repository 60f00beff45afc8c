"""Child processes that cannot outlive the demo."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from racktel.errors import RacktelError

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def free_port(preferred: int = 0) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", preferred))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port


class Children:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, arguments: list[str], variables: Mapping[str, str]) -> None:
        """Run `python -m` with the arguments. The user's own settings must not steer the demo."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RACKTEL_", "OTEL_"))}
        with self._log(name).open("wb") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                env=inherited | dict(variables),
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C reaches only us, and we stop them in order
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )

    def wait_for_port(self, port: int) -> None:
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            self.check()
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return
            time.sleep(0.05)
        raise RacktelError(f"nothing came up on port {port} within a minute")

    def check(self) -> None:
        for name, process in self.processes.items():
            if process.poll() is not None:
                last_words = self._log(name).read_text(errors="replace")[-1500:]
                raise RacktelError(f"the demo's {name} stopped:\n{last_words}")

    def stop(self) -> None:
        """Last started, first stopped, so that each tier drains into the next."""
        for process in reversed(self.processes.values()):
            process.terminate()
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _log(self, name: str) -> Path:
        return self._folder / f"{name}.log"
