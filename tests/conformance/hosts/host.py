"""A container that ../shared/docker/test-host has booted, and the manual's commands for it."""

import base64
import contextlib
import itertools
import os
import re
import subprocess
import time

from racktel.model.batch import Batch
from tests.conformance.engine import run
from tests.job_data import job_batches
from tests.support import ROOT, eventually, shared

RELEASE = "61cba75"


def manual(page, heading, number=0):
    """A block of shell commands from the manual, as it stands under that heading."""
    text = (ROOT / "docs" / page).read_text()
    section = re.split(r"^##+ ", re.split(f"^#+ {heading}\n", text, flags=re.M)[1], flags=re.M)[0]
    return re.findall(r"^```sh\n(.*?)^```", section, re.S | re.M)[number]


def patiently(check, seconds=180):
    """As `eventually`, with rests between the tries: each starts programs."""
    rests = itertools.chain([0], itertools.repeat(1))
    return eventually(lambda: time.sleep(next(rests)) or check(), seconds)


class Host:
    """Commands run as root in /source, a copy of the project."""

    def __init__(self, name, environment):
        self.name, self._environment = name, environment

    def docker(self, *arguments, **options):
        return run("docker", *map(str, arguments), env=self._environment, **options)

    def _shell(self, script, input=""):
        options = ["-e", "PIP_NO_INDEX=1", "-e", "PIP_FIND_LINKS=/source/deploy/wheels"]
        if input:  # Docker can fail to pass on its end, and a reader would then wait for good
            options.append("-i")
            script = f"exec < <(head -c {len(input.encode())})\n{script}"
        return "exec", "-w", "/source", *options, self.name, "bash", "-ec", script

    def sh(self, script, input=""):
        """Its output. Every command must succeed."""
        return self.docker(*self._shell(script, input), input=input)

    def attempt(self, script):
        """For a command that may fail."""
        command = ["docker", *self._shell(script)]
        options = {"capture_output": True, "text": True, "input": "", "timeout": 600}
        return subprocess.run(command, env=self._environment, **options)

    def write(self, path, text):
        self.sh(f"mkdir -p {os.path.dirname(path)}; cat >{path}", input=text)

    def copy(self, source, path):
        self.docker("cp", source, f"{self.name}:{path}")

    def send_job(self, id, curl_options, hosts=("n1", "n2")):
        """A job that ran for 1,200 s on 15.5 cores a host, as those hosts would report it."""
        body = Batch.join(job_batches(id, hosts)).message().SerializeToString()
        curl = "curl -sSf -H Content-Type:application/x-protobuf --data-binary @-"
        self.sh(f"base64 -d | {curl} {curl_options}", input=base64.b64encode(body).decode())

    def apply(self, manifest):
        return self.sh("kubectl apply -f -", input=manifest)


@contextlib.contextmanager
def booted(kind, engine, chores, project, *arguments, **variables):
    """With RACKTEL_TEST_KEEP set it is left running, to be looked into."""
    host = Host(f"{kind}-{os.getpid()}", engine)
    try:
        environment = os.environ | engine | variables
        run(shared("docker", "test-host"), kind, host.name, *arguments, env=environment)
        host.copy(project, "/source")
        yield host
    finally:
        if not os.environ.get("RACKTEL_TEST_KEEP"):
            chores(host.docker, "rm", "--force", "--volumes", host.name)
