"""Sign-in, the site's rules, mail and the job store's place, inside the cluster tier's sandbox."""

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
SACCT = """JobID|User|State|Start|End|NodeList|AllocCPUS
5|user1|COMPLETED|2026-01-05T10:00:00|2026-01-05T11:00:00|n1|4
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


def test_the_tier_writes_to_a_store_that_root_began_with_an_import(service):
    service.start(drop_ins=["cluster-tier"], RACKTEL_TIER="cluster")
    service.configure(drop_ins=["cluster-tier"], RACKTEL_TIER="cluster")
    service.host.write("/root/sacct.txt", SACCT)
    service.sh("racktel jobs import /root/sacct.txt; systemctl start racktel")
    service.host.send_job("101", "http://127.0.0.1:4338/v1/metrics")
    patiently(lambda: len(json.loads(service.sh("racktel jobs list --json"))) == 2)


def test_a_store_in_another_folder_is_refused_with_its_remedy_and_opened_with_it(service):
    service.sh("install -d -o racktel /srv/jobs")
    service.configure(RACKTEL_TIER="cluster", RACKTEL_JOBS_DB="/srv/jobs/jobs.db")
    assert service.host.attempt("systemctl start racktel").returncode == 1
    service.says("ReadWritePaths=/srv/jobs")
    drop_in = "/etc/systemd/system/racktel.service.d/jobs.conf"
    service.host.write(drop_in, "[Service]\nReadWritePaths=/srv/jobs\n")
    service.sh("systemctl daemon-reload; systemctl restart racktel; test -s /srv/jobs/jobs.db")
