import ctypes
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support import Processes, unavailable

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

CLONE_NEWIPC = 0x08000000


@pytest.fixture(autouse=True)
def private_state(tmp_path_factory, monkeypatch):
    """No test touches the machine's own queues, job store or default ports."""
    monkeypatch.setenv("RACKTEL_STATE_DIR", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setenv("RACKTEL_CONFIG_DIR", "")
    monkeypatch.setenv("RACKTEL_STATUS", "127.0.0.1:0")
    monkeypatch.setenv("RACKTEL_PORTAL", "127.0.0.1:0")
    monkeypatch.setenv("RACKTEL_SEND_JITTER", "0")
    monkeypatch.setenv("RACKTEL_KERNEL_LOG", "off")
    monkeypatch.setenv("RACKTEL_EVENTS", "off")
    monkeypatch.setenv("RACKTEL_NODE_VERDICTS", "off")


@pytest.fixture
def processes(tmp_path):
    started = Processes(tmp_path)
    yield started
    started.stop_all()


@pytest.fixture
def private_ipc():
    """This thread and its children get System V keys of their own, which vanish afterwards."""
    libc = ctypes.CDLL(None, use_errno=True)
    original = os.open("/proc/thread-self/ns/ipc", os.O_RDONLY)
    try:
        if libc.unshare(CLONE_NEWIPC):
            unavailable("an IPC namespace (run as root, or under `unshare --map-root-user --ipc`)")
        yield
        assert libc.setns(original, CLONE_NEWIPC) == 0
    finally:
        os.close(original)
