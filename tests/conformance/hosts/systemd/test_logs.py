"""Logs on a host with real systemd, under the unit's confinement."""

import json

from tests.conformance.hosts.host import patiently


def test_a_line_written_to_the_journal_comes_back_even_across_a_kill(service):
    def kept():
        rows = service.sh("racktel logs --json --severity warn --text marmot").splitlines()
        return {(row["source"], row["message"]) for row in map(json.loads, rows)}

    def write(text):
        service.sh(f"systemd-run --wait --unit=den -p SyslogLevel=err echo {text}")

    service.start("", ["journal"], RACKTEL_JOURNAL="on")
    write("marmot one")
    assert [text for _, text in patiently(kept)] == ["marmot one"]
    service.sh("systemctl kill --signal=KILL racktel")
    write("marmot two")
    patiently(lambda: {text for _, text in kept()} == {"marmot one", "marmot two"})
    assert "marmot" in service.sh("racktel logs --host $(hostname) -n 1 --text marmot")
    assert "receivers.journald/system" in service.sh("racktel tap")
    as_a_user = service.sh("runuser -u nobody -- /opt/racktel/bin/racktel logs 2>&1")
    assert as_a_user.strip() == "Only the logs of jobs that you may see are shown."
