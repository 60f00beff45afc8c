"""A private Docker engine, and the project as it would be carried to a site with no network."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib

from tests.support import ROOT, shared, unavailable

_CLONE_NEWNET = 0x40000000
_VARIABLES = "DOCKER_HOST", "DOCKER_CONFIG", "PATH", "DOCKER_BUILDKIT"


def copy_project(folder):
    """The tree, and wheels for the base image."""
    ignore = shutil.ignore_patterns("__pycache__", "*.whl")
    for name in "racktel", "receivers", "pipelines", "deploy":
        shutil.copytree(ROOT / name, folder / name, ignore=ignore)
    files = "pyproject.toml constraints.txt README.md LICENSE compose.yaml .dockerignore"
    for name in files.split():
        shutil.copy(ROOT / name, folder)
    shutil.copytree(_wheels(), folder / "deploy/wheels", dirs_exist_ok=True)


def _wheels():
    """They are downloaded once for each list of dependencies."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = project["dependencies"] + project["optional-dependencies"]["postgres"]
    # The stand-in is this machine's Debian, whose Python may not be the one that runs the tests.
    python, constraints = "/usr/bin/python3", ROOT / "constraints.txt"
    inputs = repr((needed, constraints.read_text(), run(python, "-V")))
    kept = ROOT / "build/test-wheels" / hashlib.sha256(inputs.encode()).hexdigest()[:16]
    if not kept.exists():
        shutil.rmtree(kept.parent, ignore_errors=True)
        run(
            *(sys.executable, "-m", "pip", "--python", python, "download", "-q"),
            *("--only-binary=:all:", "-c", constraints),
            *("-d", kept.with_suffix(".part"), "setuptools", *needed),
        )
        kept.with_suffix(".part").rename(kept)
    return kept


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-5000:]}\n{done.stderr[-5000:]}"
    return done.stdout


@contextlib.contextmanager
def private_engine():
    """The environment that reaches the engine. Meanwhile this thread is in its network.

    Tests that are themselves run under with-engine use that one.
    """
    if os.geteuid():
        unavailable("root, for a private Docker engine")
    if os.environ.get("ENGINE_INSIDE"):
        yield {name: os.environ[name] for name in _VARIABLES}
        return
    script = f'echo; echo "inside $$ {" ".join("$" + name for name in _VARIABLES)}"; exec cat'
    command = [shared("docker", "with-engine"), "sh", "-c", script]
    libc = ctypes.CDLL(None, use_errno=True)
    with contextlib.ExitStack() as stack:
        # All engines would use the same socket and folder.
        turn = stack.enter_context(open(f"{tempfile.gettempdir()}/racktel-test-engine.lock", "w"))
        fcntl.flock(turn, fcntl.LOCK_EX)
        outside = stack.enter_context(open("/proc/thread-self/ns/net"))
        held = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        line = next((line for line in held.stdout if line.startswith("inside ")), None)
        assert line, "the engine did not start"
        _, pid, host, config, rest = line.rstrip("\n").split(" ", 4)
        with open(f"/proc/{pid}/ns/net") as inside:
            assert libc.setns(inside.fileno(), _CLONE_NEWNET) == 0
        try:
            yield dict(zip(_VARIABLES, [host, config, *rest.rsplit(" ", 1)], strict=True))
        finally:
            assert libc.setns(outside.fileno(), _CLONE_NEWNET) == 0


if __name__ == "__main__":  # fetches what the tests would, ahead of them
    _wheels()
    with private_engine():
        pass
    run(shared("docker", "test-host"), "prepare")
