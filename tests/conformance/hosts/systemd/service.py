"""racktel's unit on the test host."""

import json

from tests.conformance.hosts.host import patiently
from tests.support import parse_exposition


class Service:
    def __init__(self, host):
        self.host, self.sh = host, host.sh

    def configure(self, site="", drop_ins=(), **variables):
        """Stopped, with no data, and with these settings alone."""
        self.sh(f"""
            systemctl stop racktel; systemctl reset-failed
            rm -rf /var/lib/racktel/*
            cd /etc/systemd/system; rm -rf racktel.service.d; mkdir racktel.service.d
            for name in {" ".join(drop_ins)}; do
                cp /source/deploy/systemd/drop-ins/$name.conf racktel.service.d
            done
            systemctl daemon-reload
        """)
        variables = {"RACKTEL_INTERVAL": "1s", "RACKTEL_SEND_JITTER": "0"} | variables
        lines = [f"{name}={value}\n" for name, value in variables.items()]
        self.host.write("/etc/racktel/environment", "".join(lines))
        self.host.write("/etc/racktel/site.yaml", site)

    def start(self, site="", drop_ins=(), **variables):
        self.configure(site, drop_ins, **variables)
        self.sh("systemctl start racktel")

    def show(self, name):
        return self.sh(f"systemctl show racktel --value -p {name}").strip()

    def log(self):
        """Of the present run."""
        return self.sh(f"journalctl -o cat _SYSTEMD_INVOCATION_ID={self.show('InvocationID')}")

    def says(self, text):
        return patiently(lambda: text in self.log())

    def metrics(self):
        return parse_exposition(self.sh("curl -sSf http://127.0.0.1:9464/metrics"))

    def status(self, port=13133):
        return json.loads(self.sh(f"curl -sSf http://127.0.0.1:{port}/status"))
