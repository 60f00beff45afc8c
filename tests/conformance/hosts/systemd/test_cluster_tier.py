"""Sign-in, the site's rules and mail, inside the cluster tier's sandbox."""

import json

import pytest

from tests.conformance.engine import run
from tests.conformance.hosts.host import patiently
from tests.support import program

pytestmark = pytest.mark.thorough

RULES = "findings: {too_long: {when: [runtime > 1m], title: Long for this site}}"
EAGER_DIGEST = """
extensions:
  job_mail:
    digest: {interval: 1s, wasted_core_hours: 0.01, wasted_percent: 1}
"""
SETTINGS = {
    "RACKTEL_TIER": "cluster",
    "RACKTEL_MUNGE": "true",
    "RACKTEL_JOB_RULES": "/etc/racktel/rules.yaml",
    "RACKTEL_MAIL_DIGEST": "true",
    "RACKTEL_MAIL_FROM": "help@site.test",
}


@pytest.fixture
def munged_and_mail_server(systemd_host):
    """This machine's munged, at its usual socket, and Python's SMTP server."""
    host, munged = systemd_host, program("munged")
    host.copy(munged, "/usr/sbin/")
    (library,) = (word for word in run("ldd", munged).split() if "/libmunge" in word)
    host.docker("cp", "--follow-link", library, f"{host.name}:/usr/lib/libmunge.so.2")
    host.sh("""
        install -d /etc/munge /run/munge /var/lib/munge
        head -c 64 /dev/urandom | install -m 600 /dev/stdin /etc/munge/munge.key
        systemd-run --unit munged munged --foreground
        systemd-run --unit smtp python3 -um smtpd -n -c DebuggingServer 127.0.0.1:25
        id user1 || useradd --uid 1000 user1
    """)
    yield
    host.sh("systemctl stop munged smtp")


def test_a_user_signs_in_and_is_mailed_a_finding_of_the_sites(service, munged_and_mail_server):
    host = service.host
    host.write("/etc/racktel/rules.yaml", RULES)
    service.start(EAGER_DIGEST, ["cluster-tier"], **SETTINGS)
    host.send_job("101", "http://127.0.0.1:4338/v1/metrics")

    def jobs_of(user):
        command = "/opt/racktel/bin/racktel jobs list --json --url http://127.0.0.1:8080"
        return json.loads(host.sh(f"runuser -u {user} -- {command}"))

    patiently(lambda: "too_long" in json.dumps(jobs_of("user1")))
    assert jobs_of("nobody") == []
    patiently(lambda: "To: user1@site.test" in host.sh("journalctl -o cat -u smtp"))

    host.sh("chmod 600 /etc/racktel/rules.yaml")
    assert host.attempt("systemctl reload racktel").returncode == 1
    assert "rules.yaml: Permission denied" in service.show("StatusText")
    host.sh("rm /etc/racktel/rules.yaml")
