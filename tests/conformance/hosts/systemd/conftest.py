import pytest

from tests.conformance.hosts.host import booted, manual
from tests.conformance.hosts.systemd.service import Service


@pytest.fixture(scope="package")
def systemd_host(engine, chores, project):
    """A host without IPv6, on which racktel was installed by the manual's commands."""
    as_on_a_host = "--sysctl=net.ipv4.ip_unprivileged_port_start=1024"  # Docker opens them to all
    with booted("systemd", engine, chores, project, as_on_a_host, NO_IPV6="1") as host:
        host.sh("printf '::1 localhost\\n127.0.0.1 localhost\\n' >/etc/hosts")
        host.sh(manual("deployment.md", "systemd"))
        host.sh("curl -sSf http://localhost:13133/ready")
        yield host


@pytest.fixture
def service(systemd_host):
    """The test starts it as it needs, with `service.start(...)`."""
    yield Service(systemd_host)
    print(systemd_host.sh("journalctl -n 60 --no-pager -u racktel"))  # shown if the test failed
