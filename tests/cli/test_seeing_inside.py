"""`racktel tap` and `racktel collect --pipeline`."""

import asyncio
import json
import os
import signal
from pathlib import Path

from racktel.engine.tap import MAX_WAITING, PURPOSE, TapServer
from racktel.system import local_sockets
from racktel.testing import running
from tests import collector
from tests.log_records import until
from tests.logs.test_store import as_nobody, batch
from tests.support import RACKTEL, eventually, free_port, racktel

RELAY = """
receivers: {otlp: {protocols: {http: {endpoint: "127.0.0.1:%d"}}}}
processors: {resource: {attributes: [{key: site, value: %s, action: upsert}]}}
exporters: {nop: {}}
service: {pipelines: {logs: {receivers: [otlp], processors: [resource], exporters: [nop]}}}
"""


def test_a_tap_shows_what_passes_each_component_even_after_a_reload(processes, tmp_path):
    port, config = free_port(), tmp_path / "relay.yaml"
    config.write_text(RELAY % (port, "rome"))
    assert "no tier is running" in racktel("tap").stderr
    tier = processes.racktel(config)
    listed = racktel("tap", "--tier", "relay").stdout.split()
    assert sorted(listed) == ["exporters.nop", "processors.resource@logs", "receivers.otlp"]
    wrong = racktel("tap", "receivers.oltp")
    assert (wrong.returncode, "did you mean `receivers.otlp`" in wrong.stderr) == (2, True)
    before = processes.start(*RACKTEL, "tap", "otlp", "--count=1", "--items=1")
    given = processes.start(*RACKTEL, "tap", "nop", "--count=1", "--json")
    after = processes.start(*RACKTEL, "tap", "resource", "--text=oslo", "--count=1")

    def send_until_done(*taps):
        request = batch({"host.name": "n1"}, "hello\x1b", "more").encode()
        assert collector.post(f"http://127.0.0.1:{port}/v1/logs", request) == 200
        return all(tap.poll() == 0 for tap in taps)

    eventually(lambda: send_until_done(before, given) and "Watching" in after.log.read_text())
    title, resource, line = before.log.read_text().splitlines()[1:]
    assert "receivers.otlp: 1 of 2 log records" in title
    assert (resource, line.strip()) == ("host.name=n1", "hello\\x1b")
    assert "rome" in str(json.loads(given.log.read_text().splitlines()[1])["resourceLogs"])
    config.write_text(RELAY % (port, "oslo"))
    tier.send_signal(signal.SIGHUP)
    eventually(lambda: send_until_done(after))
    assert "host.name=n1 site=oslo" in after.log.read_text()
    refused = as_nobody("tap", "otlp")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "only the tier's own user and root" in refused.stderr


async def test_a_tap_that_is_not_read_holds_little_and_leaves_nothing():
    async with running(RELAY % (0, "rome")) as service:
        server, (receiver,) = TapServer((), lambda: service.members), service.section("receivers")
        await server.start()
        assert receiver.stats.taps == []
        with next(local_sockets.listeners(PURPOSE)).connect() as connection:
            local_sockets.send(connection, b"\nreceivers.otlp")
            await until(lambda: receiver.stats.taps)
            for _ in range(300):
                await receiver.context.outlet.deliver(batch({}, "x" * 50_000), 60)
                await asyncio.sleep(0.002)
            assert 0 < len(receiver.stats.taps[0].__self__._waiting) <= MAX_WAITING
        await until(lambda: not receiver.stats.taps)
        await server.stop()


def test_collect_shows_a_poll_after_the_pipelines_processors(tmp_path):
    site = tmp_path / "site.yaml"
    site.write_text("""
processors:
  filter: {metrics: {metric: ['IsMatch(name, "mem")']}}
  resource: {attributes: [{key: site, value: rome, action: upsert}]}
service: {pipelines: {metrics: {receivers: [otlp, host], processors: [resource, filter, rollup]}}}
""")
    plain = racktel("collect", "node", site, "--pipeline", "metrics/local").stdout
    done = racktel("collect", "node", site, "--pipeline", "metrics")
    assert done.returncode == 0, done.stderr
    assert ("  mem" in plain, "site=rome" in plain) == (True, False)
    assert ("  mem" in done.stdout, "site=rome" in done.stdout) == (False, True)
    assert not Path(os.environ["RACKTEL_STATE_DIR"], "rollup-v1").exists()
    for name, hint in ("metric", "did you mean `metrics`"), ("logs", "use `racktel tap`"):
        wrong = racktel("collect", "node", "--pipeline", name)
        assert (wrong.returncode, hint in wrong.stderr) == (2, True)
