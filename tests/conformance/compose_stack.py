"""Runs the real compose file on a private engine, with stand-ins for the images it cannot pull."""

import yaml

from tests.conformance.engine import run

CANNOT_BE_HAD = {"grafana", "jaeger", "telegraf"}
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


class Stack:
    def __init__(self, folder, environment):
        self._options = {"cwd": folder, "env": environment}
        self.services = yaml.safe_load((folder / "deploy/docker-compose.yml").read_text())[
            "services"
        ]

    def docker(self, *arguments, **options):
        return run("docker", *arguments, **self._options | options)

    def compose(self, *arguments, **variables):
        return self.docker("compose", *arguments, env=self._options["env"] | variables)

    def up(self):
        self.down()  # whatever an interrupted run left
        self.docker("image", "rm", "--force", "racktel:local")
        self.docker("image", "prune", "--force")
        for service, steps in _STAND_INS.items():
            image = self.services[service]["image"]
            self.docker("build", "-t", image, "-", input=f"FROM stand-in:debian\n{steps}\n")
        self.compose("up", "--wait", "--wait-timeout", "240", "node1")  # alone, with no image yet
        wanted = sorted(self.services.keys() - CANNOT_BE_HAD - {"image"})
        self.compose("up", "--wait", "--wait-timeout", "240", "--no-build", *wanted)

    def down(self):
        """The image's layers stay, so the Kubernetes tests need not build them again."""
        self.compose("down", "--volumes", "--remove-orphans", "--timeout", "1")
