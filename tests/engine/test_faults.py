"""Real processes: nothing that was acknowledged is lost, whatever goes wrong."""

import contextlib
import json
import os
import re
import signal

import pytest

from tests.faults import MUST_BE_ZERO, Destination, Trial, post, tier_config
from tests.support import RACKTEL, eventually, free_port, program, racktel


@pytest.fixture
def destination():
    with contextlib.closing(Destination()) as server:
        yield server


@pytest.fixture
def tier(processes, destination, tmp_path):
    """Starts a collector with a disk queue, and has its `port` and `directory`."""

    def start():
        return processes.racktel(start.config)

    start.port, start.directory = free_port(), tmp_path / "queue"
    start.config = tmp_path / "tier.yaml"
    start.config.write_text(tier_config(start.port, destination.port, start.directory, "none"))
    return start


def test_all_that_was_acknowledged_arrives_unaltered(processes):
    with Trial(processes, seed=1) as trial:
        trial.check_flow()
        trial.kill("sidecar")
        with trial.partition():
            trial.kill("node")
            trial.reload("node")
        with trial.dead_destination():
            trial.kill("cluster")
        with trial.slow_destination():
            trial.reload("cluster")
        with trial.refused_login():
            trial.reload("sidecar")
        with trial.full_disk():
            trial.kill("node")
        books = trial.balance()
    assert books["acknowledged"] > 100
    assert {key: books[key] for key in MUST_BE_ZERO} == dict.fromkeys(MUST_BE_ZERO, 0)


def test_the_sync_comes_before_the_acknowledgement(processes, tier, destination, tmp_path):
    """The page cache outlives kill -9, so only the order of system calls can show this."""
    destination.close()
    trace = tmp_path / "trace"
    tracer = processes.start(
        *(program("strace"), "-f", "--seccomp-bpf", "-y", "-o", trace),
        *("-e", "trace=write,writev,sendto,sendmsg,fsync,fdatasync"),
        *("-e", "inject=fdatasync:delay_enter=50000"),  # an early reply would win the race
        *(*RACKTEL, "run", tier.config),
        port=tier.port,
    )
    try:
        assert [post(tier.port, "logs", [n]) for n in range(1, 6)] == [200] * 5
    finally:
        holder = (tier.directory / "racktel.lock").read_text()
        os.kill(int(holder.split()[1]), signal.SIGTERM)
        tracer.wait(60)
    events, unfinished = "", {}
    for line in trace.read_text().splitlines():
        thread, call = line.split(maxsplit=1)
        if "HTTP/1.1 200" in call:
            events += "A"  # when it begins; the others count when they end
        elif call.endswith("<unfinished ...>"):
            unfinished[thread] = call
            continue
        call = unfinished.pop(thread, "") + call
        if re.match(r"write\(\d+<.*\.seg>", call):
            events += "w"
        elif re.match(r"fdatasync\(\d+<.*\.seg>.* = 0", call):
            events += "s"
        elif re.match(r"fsync\(\d+<.*/acknowledged>.* = 0", call):
            events += "d"  # the new file's name
    assert events == "d" + "wsA" * 5


def test_a_truncated_queue_is_reported_and_the_rest_arrives(tier, destination):
    destination.close()
    process = tier()
    for number in range(1, 11):
        assert post(tier.port, "logs", [number]) == 200
    process.kill()
    process.wait()
    (segment,) = tier.directory.rglob("*.seg")
    os.truncate(segment, segment.stat().st_size * 75 // 100)
    listing = racktel("queue", "list", "--json", "-d", tier.directory)
    assert listing.returncode == 1 and "3 batches (3 items)" in listing.stderr
    assert json.loads(listing.stdout)[0]["damaged_batches"] == 3
    destination.open()
    process = tier()
    assert "truncated or damaged: its last 3 batches (3 items) are lost" in process.log.read_text()
    assert post(tier.port, "logs", [11]) == 200
    eventually(lambda: 11 in destination.arrived["logs"])
    assert destination.arrived["logs"] == [1, 2, 3, 4, 5, 6, 7, 11]


def test_dead_letters_are_shown_replayed_and_purged_from_the_command_line(tier, destination):
    def queue(*arguments):
        result = racktel("queue", *arguments, "--config", tier.config)
        assert result.returncode == 0, result.stderr
        return result.stdout

    process = tier()
    second = racktel("run", tier.config)
    assert second.returncode == 1 and f"in use by process {process.pid}" in second.stderr
    destination.status = 400
    assert post(tier.port, "logs", [1, 2]) == 200
    eventually(lambda: "dropped 2 log records (rejected)" in process.log.read_text())
    assert re.search(r"otlp_http/next/logs .* dead  2 items  HTTP 400", queue("show", "--dead"))
    destination.status = 200
    assert "1 dead letters (2 items) queued again" in queue("replay", "logs")
    eventually(lambda: destination.arrived["logs"] == [1, 2])

    destination.close()
    assert post(tier.port, "traces", [3]) == post(tier.port, "metrics", [4]) == 200
    assert "1 waiting batches (1 items) deleted" in queue("purge", "traces", "--yes")
    process.terminate()
    assert process.wait(60) == 0
    assert re.search(r"next/metrics +1 +1 +\d+ +\d{4}-\S+ +0 +0 +no", queue("list"))
    assert '"timeUnixNano":"4"' in queue("show", "--format", "otlp-json")
    unasked = racktel("queue", "purge", "-d", tier.directory, input="")
    assert unasked.returncode == 2 and "--yes" in unasked.stderr
    assert "1 waiting batches (1 items) deleted" in queue("purge", "metrics", "--yes")
    assert not list(tier.directory.rglob("*.seg"))
