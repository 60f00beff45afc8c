"""Runs the real compose file on a private engine, with stand-ins for the images it cannot pull."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
import tomllib

import yaml

from tests.support import ROOT, shared, unavailable

CANNOT_BE_HAD = {"grafana", "jaeger", "telegraf"}
_CLONE_NEWNET = 0x40000000
# What each real image does by default, as far as the compose file relies on it.
_STAND_INS = {
    "web": "",
    "prometheus": 'RUN install -d -o 65534 /prometheus\nUSER 65534\nENTRYPOINT ["prometheus"]',
    "influxdb": (
        "RUN mkdir -p /etc/influxdb && printf '"
        '[meta]\\ndir="/var/lib/influxdb/meta"\\n'
        '[data]\\ndir="/var/lib/influxdb/data"\\nwal-dir="/var/lib/influxdb/wal"\\n'
        "' >/etc/influxdb/influxdb.conf\n"
        'ENTRYPOINT ["influxd"]'
    ),
}


def copy_project(folder):
    """What a user would carry to a site with no network: the tree, and wheels for the base."""
    ignore = shutil.ignore_patterns("__pycache__", "*.whl")
    for name in "racktel", "receivers", "pipelines", "deploy":
        shutil.copytree(ROOT / name, folder / name, ignore=ignore)
    files = "pyproject.toml constraints.txt README.md LICENSE compose.yaml .dockerignore"
    for name in files.split():
        shutil.copy(ROOT / name, folder)
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    # The stand-in is this machine's Debian, whose Python may not be the one that runs the tests.
    run(
        *(sys.executable, "-m", "pip", "--python", "/usr/bin/python3", "download", "-q"),
        *("--only-binary=:all:", "-c", ROOT / "constraints.txt"),
        *("-d", folder / "deploy/wheels", "setuptools", *needed),
    )


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-5000:]}\n{done.stderr[-5000:]}"
    return done.stdout


@contextlib.contextmanager
def private_engine():
    """The environment that reaches the engine. Meanwhile this thread is in its network."""
    if os.geteuid():
        unavailable("root, for a private Docker engine")
    script = 'echo; echo "inside $$ $DOCKER_HOST $DOCKER_CONFIG $PATH"; exec cat'
    command = [shared("docker", "with-engine"), "sh", "-c", script]
    libc = ctypes.CDLL(None, use_errno=True)
    with (
        open("/proc/thread-self/ns/net") as outside,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as held,
    ):
        line = next((line for line in held.stdout if line.startswith("inside ")), None)
        assert line, "the engine did not start"
        _, pid, host, config, path = line.rstrip("\n").split(" ", 4)
        with open(f"/proc/{pid}/ns/net") as inside:
            assert libc.setns(inside.fileno(), _CLONE_NEWNET) == 0
        try:
            yield {
                "DOCKER_HOST": host,
                "DOCKER_CONFIG": config,
                "PATH": path,
                "DOCKER_BUILDKIT": "0",
            }
        finally:
            assert libc.setns(outside.fileno(), _CLONE_NEWNET) == 0


class Stack:
    def __init__(self, folder, environment):
        self._options = {"cwd": folder, "env": environment}
        self.services = yaml.safe_load((folder / "deploy/docker-compose.yml").read_text())[
            "services"
        ]

    def docker(self, *arguments, **options):
        return run("docker", *arguments, **self._options, **options)

    def compose(self, *arguments):
        return self.docker("compose", *arguments)

    def up(self):
        self.down()  # whatever an interrupted run left
        for service, steps in _STAND_INS.items():
            image = self.services[service]["image"]
            self.docker("build", "-t", image, "-", input=f"FROM stand-in:debian\n{steps}\n")
        wanted = sorted(self.services.keys() - CANNOT_BE_HAD)
        self.compose("up", "--wait", "--wait-timeout", "240", *wanted)

    def down(self):
        self.compose("down", "--volumes", "--remove-orphans", "--timeout", "1")
        self.docker("image", "rm", "--force", "racktel:local")
        self.docker("image", "prune", "--force")
