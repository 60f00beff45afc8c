"""Two cluster tiers on real PostgreSQL and VictoriaMetrics, with the node tier's own traffic."""

import json
import math
import time
import urllib.parse
from collections import Counter

import psycopg
import pytest

from benchmarks.fleet import INTERVAL, Fleet, Uplink, host_name, record, report
from benchmarks.on_the_node import tier_variables
from racktel.jobs.storage import schema
from racktel.jobs.store import JobStore
from racktel.jobs.tracks import Track
from tests.job_data import postgres
from tests.support import eventually, fetch, free_port, program

NODES, JOB_NODES, JOB_TURNS, TURNS = 4, 2, 8, 9


class Books:
    """What the senders were told is safe."""

    def __init__(self):
        self.points = Counter()  # by host, job and millisecond
        self.cpu_times = {}

    def note(self, batch):
        for resource, frame in batch.frames():
            about = resource.attributes
            key = about["host.name"], about.get("job.id"), int(frame.times[0]) // 10**6
            for series, value in zip(frame.layout.series, frame.numbers(), strict=True):
                self.points[key] += not series.ended
                if series.metric.name == "job.cpu.time" and not series.ended:
                    self.cpu_times[key] = value


def stored(victoria):
    fetch(f"{victoria}/internal/force_flush")
    query = urllib.parse.urlencode({"match[]": '{host=~"n.+",__name__!="target_info"}'})
    found, seen = Books(), set()
    for row in map(json.loads, fetch(f"{victoria}/api/v1/export?{query}").splitlines()):
        labels = row["metric"]
        name = frozenset(labels.items())
        for at, value in zip(row["timestamps"], row["values"], strict=True):
            # Delivery is at least once, and a series' end is a sample without a value.
            if value is not None and not math.isnan(value) and (name, at) not in seen:
                seen.add((name, at))
                key = labels["host"], labels.get("jobid"), at
                found.points[key] += 1
                if labels["__name__"] == "job_cpu_time_seconds_total":
                    found.cpu_times[key] = value
    return found


def cpu_times_in(store):
    with store.database.reading() as connection:
        rows = connection.execute(schema.tracks.select()).all()
    found = {}
    for row in rows:
        track = Track.unpack(row.data)
        for channel in (one for one in track.channels if one.quantity == "job_cpu"):
            own = track.points(channel)
            for at, value in zip(track.times[own], track.values[own], strict=True):
                found[row.host, row.raw_id, round(at * 1000)] = value
    return found


async def test_jobs_stay_whole_and_nothing_is_lost_when_a_replica_is_killed(processes, tmp_path):
    fleet = Fleet(await record(), int(time.time()) - TURNS * INTERVAL, JOB_NODES, JOB_TURNS)
    port, books = free_port(), Books()
    victoria = f"http://127.0.0.1:{port}"
    command = program("victoria-metrics"), f"-httpListenAddr=127.0.0.1:{port}"
    command += (f"-storageDataPath={tmp_path / 'victoria'}",)
    quick = "{retry_on_failure: {initial_interval: 100ms, max_interval: 500ms}}"
    overlay = f"exporters:\n  prometheus_remote_write: {quick}\n"
    with postgres() as new_database, JobStore(url := new_database()) as store:
        store.database.prepare()
        shared = {"PROMETHEUS": "", "JOBS_DB": url, "REMOTE_WRITE": f"{victoria}/api/v1/write"}
        settings = [tier_variables(STATE_DIR=tmp_path / name, **shared) for name in "ab"]
        doomed, _ = (processes.racktel("cluster", overlay, env=own) for own in settings)
        addresses = [own["RACKTEL_OTLP_HTTP"] for own in settings]
        # Each job has a node on each replica.
        uplinks = [Uplink(addresses[::-1] if node % 2 else addresses) for node in range(NODES)]

        async def send(turns):
            for turn in turns:
                await report(fleet, uplinks, turn, 0, books.note)

        await send(range(3))
        eventually(lambda: store.count() == 2 and all(job.nodes == 2 for job in store.each()))
        # It dies with acknowledged data that only its own disk has: neither store takes any yet.
        with psycopg.connect(url) as blocker:
            blocker.execute("LOCK TABLE inbox")
            await send(range(3, 6))
            doomed.kill()
            doomed.wait()
        processes.start(*command, port=port)
        await send(range(6, TURNS))
        assert sum(uplink.retries for uplink in uplinks) >= NODES // 2
        jobs = {fleet.job(node, 0): node for node in range(0, NODES, JOB_NODES)}
        eventually(lambda: all(store.job(sent.id).state == "ENDED" for sent in jobs))
        assert cpu_times_in(store).items() < books.cpu_times.items()

        processes.racktel("cluster", overlay, env=settings[0])
        eventually(lambda: cpu_times_in(store) == books.cpu_times)
        for sent, first in jobs.items():
            [job] = store.runs(sent.id)
            assert list(job.hosts) == [host_name(first + n) for n in range(JOB_NODES)]
            assert (job.user, job.start, job.end) == (sent.user, sent.start, sent.end)
            used = JOB_NODES * sent.busy_cores * (sent.end - sent.start)
            assert job.metrics["cpu_seconds"] == pytest.approx(used)
            assert job.coverage["cpu_seconds"].sampled == 1
            cpu = store.timelines(job)["cpu"]
            assert len(cpu.values) == JOB_NODES
            assert cpu.values == pytest.approx(sent.busy_cores)

        def everything():
            found = stored(victoria)
            return found.points.total() >= books.points.total() and found

        found = eventually(everything)
        assert (found.points, found.cpu_times) == (+books.points, books.cpu_times)
        assert books.points.total() > 2500 * NODES * TURNS
        for uplink in uplinks:
            uplink.close()
        processes.stop_all()
