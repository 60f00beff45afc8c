"""RACKTEL_LEAN: few series, and all that jobs, rules and dashboards read. The node is simulated."""

import asyncio
import re
import time

import numpy as np
import pytest

from benchmarks.hpc_root import Root
from racktel.component import Context
from racktel.demo.daos_client import SimulatedClient
from racktel.engine.loading import load_config, read_configs
from racktel.jobs.catalog import FEEDS
from racktel.jobs.signals.power import HEAT_THRESHOLDS
from racktel.jobs.store import JobStore
from racktel.model.batch import Batch
from racktel.model.layout import Layout
from racktel.model.points import points
from racktel.model.resource import HOST, JOB, Resource
from racktel.model.series import Metric, Scope, Series
from racktel.model.signal import Signal
from racktel.receivers.daos.source import DaosSource
from racktel.receivers.host.source import HostSource
from racktel.receivers.hpc.source import HpcSource
from racktel.shm import Publisher
from racktel.testing import Recorder, build
from tests.deploy.test_monitoring import BOARDS, RULES
from tests.support import eventually, fetch, free_port, parse_exposition, racktel

QUERIES = " ".join(
    [
        *(path.read_text() for path in (RULES / "alerts.yml", RULES / "recording.yml")),
        *(t["expr"] for board in BOARDS.values() for p in board["panels"] for t in p["targets"]),
        *(str(v["query"]) for board in BOARDS.values() for v in board["templating"]["list"]),
    ]
)
QUERIED = set(re.findall(r"\w+", QUERIES))
SECONDS = 600


@pytest.fixture
def root(tmp_path):
    """Its devices are given here, since a generated root copies those of the machine."""
    root = Root(tmp_path / "root", cpus=128)
    write_devices(root, 1)
    root.write("sys/class/net/eth0/flags", "0x1003")
    root.write("proc/cpuinfo", "model name : Simulated")
    for controller in range(4):
        for kind in "ce", "ue":
            root.write(f"sys/devices/system/edac/mc/mc{controller}/{kind}_count", 0)
    return root


def write_devices(root, count):
    root.write("proc/net/dev", "heading\nheading\neth0:" + f" {count * 10**6}" * 16)
    root.write("proc/diskstats", "8 0 sda" + f" {count * 1000}" * 17)


@pytest.fixture
def lean(monkeypatch):
    monkeypatch.setenv("RACKTEL_LEAN", "on")
    pipelines = load_config(read_configs(["node"])).pipelines
    (own,) = (one for each in pipelines for one in each.processors if one.id == "filter/lean")
    return own.kind(own.settings, Context(own.section, own.id, Recorder())).process


def test_a_node_has_at_most_600_series_and_every_one_that_is_queried(processes, root, tmp_path):
    def tier(name, *overlay, **variables):
        page = f"127.0.0.1:{free_port()}"
        variables = {"PROMETHEUS": page, "STATE_DIR": tmp_path / name, **variables}
        variables = {"OTLP_GRPC": "127.0.0.1:0", "OTLP_HTTP": "127.0.0.1:0", **variables}
        processes.racktel(*overlay, env={f"RACKTEL_{k}": v for k, v in variables.items()})
        return page

    def series(page, host):
        found = parse_exposition(fetch(f"http://{page}/metrics"), without=["instance"])
        own = ("host", host)
        found = {(name, labels - {own}) for name, labels in found if own in labels}
        # On a busy machine either node can have a read that times out, or miss a look at its jobs.
        chance = {
            "racktel_source_problems_total",
            "job_unwatched_time_seconds_total",
            "job_shared_time_seconds_total",
        }
        found = {one for one in found if one[0] not in chance}
        labelled = {name for name, labels in found if ("jobid", "7") in labels}
        assert {"cpu_usage_idle", "disk_used_percent", "lnet_errors_total"} <= labelled
        return found

    intake, pages = f"127.0.0.1:{free_port()}", {}
    cluster = tier("cluster", "cluster", OTLP_HTTP=intake)
    for host, switch in ("full", ""), ("lean", "on"):
        begun = racktel("jobs", "begin", 7, "--directory", tmp_path / host / "job-notes")
        assert begun.returncode == 0, begun.stderr
        pages[host] = tier(
            host,
            "node",
            "receivers: {spdk: {only_if: ''}, health: {only_if: ''}, daos: {only_if: ''},\n"
            "  host: {slow_interval: 0s}}",
            HOST=host,
            LEAN=switch,
            ROOT=root.path,
            INTERVAL="1s",
            CLUSTER=f"http://{intake}",
        )

    def compare():
        root.advance()  # CPU use needs two different readings
        for of_full, of_lean in (pages["full"], pages["lean"]), (cluster, cluster):
            full, few = series(of_full, "full"), series(of_lean, "lean")
            assert len(full) > 2800 and len(few) <= 600 and few <= full
            queried = {(name, labels) for name, labels in full if name in QUERIED}
            assert len({name for name, _ in queried}) > 45
            # Queries of CPU use ask for the total alone.
            lost = {(name, dict(labels).get("cpu", "")) for name, labels in queried - few}
            assert {name[:10] for name, _ in lost} == {"cpu_usage_"}
            assert "cpu-total" not in {cpu for _, cpu in lost}
        return True

    eventually(compare)
    assert all('cpu="cpu-total"' in one for one in re.findall(r"cpu_usage_\w+\S[^}]*", QUERIES))


async def polls_of_a_hot_job(root, start):
    settings = {"root_path": str(root.path)}
    sources = [build(HostSource, settings), build(HpcSource, settings)]
    for source in sources:
        await source.poll_now()
    resource, batches = Resource.of({HOST: "n1", JOB: "1"}), []
    for elapsed in range(0, SECONDS + 1, 10):
        root.advance()
        write_devices(root, 1 + elapsed)
        if elapsed == SECONDS // 2:
            with (root.path / "sys/class/hwmon/hwmon1/temp9_input").open("r+") as sensor:
                sensor.write("99000")
            root.write("sys/devices/system/cpu/cpu9/thermal_throttle/core_throttle_count", 5)
        marks = {"job.start_time": start}
        marks |= {"job.end_time": start + SECONDS} if elapsed == SECONDS else {}
        layout = Layout(Scope("job"), (Series.number(Metric.gauge(name)) for name in marks))
        frames = [layout.frame(np.array([*marks.values()], np.uint64), 0)]
        frames += [frame for one in sources for _, frame in (await one.poll_now()).frames()]
        times = (start + elapsed) * 10**9, start * 10**9
        parts = [(resource, frame.layout.frame(frame.values, *times)) for frame in frames]
        batches.append(Batch(Signal.METRICS, parts))
    for source in sources:
        await source.close()
    return batches


def test_a_job_has_the_same_figures_and_findings(root, lean, tmp_path):
    def job(name, batches):
        with JobStore(str(tmp_path / name)) as store:
            for batch in batches:
                store.add_batch(batch)
            store.settle()
            return store.runs("1")[0]

    batches = asyncio.run(polls_of_a_hot_job(root, int(time.time()) - SECONDS))
    full, few = job("full.db", batches), job("lean.db", map(lean, batches))
    assert lean(batches[1]).items < batches[1].items / 4
    assert {"hot_node", "throttled"} <= {finding.code for finding in full.findings}
    assert {"cpu_efficiency", "energy_kwh", "avg_ethbw", "avg_blockbw"} <= full.metrics.keys()
    assert full.metrics["max_temperature"] == 99 and full.demand.node_cpus == 128
    assert (few, few.coverage, few.demand) == (full, full.coverage, full.demand)


def names_in(batch):
    return {point.metric.name for point in points(batch)}


@pytest.mark.parametrize("scope, source", [("host", HostSource), ("hpc", HpcSource)])
def test_what_a_signal_reads_is_kept_on_any_hardware(lean, scope, source):
    read = {*FEEDS, *(name for names in HEAT_THRESHOLDS.values() for name in names)}
    read |= {"system.network.stacked", "system.disk.stacked"}
    labels = [(("cpu", "0"),), (("cpu", "cpu-total"),)]
    series = [Series.number(metric, own) for metric in source.metrics for own in labels]
    frame = Layout(Scope(f"racktel.{scope}"), series).frame(np.zeros(len(series), np.uint64), 1)
    batch = Batch(Signal.METRICS, [(Resource.of({}), frame)])
    assert names_in(lean(batch)) >= names_in(batch) & read > set()


def test_a_daos_client_keeps_what_is_read(lean, private_ipc):
    async def poll():
        source = build(DaosSource)
        try:
            return await source.poll_now()
        finally:
            await source.close()

    with Publisher("7") as publisher:
        SimulatedClient(publisher).transfer("WRITE", 4096, 100)
        batch = asyncio.run(poll())
    read = {*FEEDS, *QUERIED, *(name.removesuffix("_bucket") for name in QUERIED)}
    assert names_in(lean(batch)) >= names_in(batch) & read > {"client_io_latency_update_sum"}
    assert lean(batch).items < batch.items / 2


def test_other_senders_series_pass_whatever_their_names(lean):
    series = [Series.number(Metric.gauge(name)) for name in ("mem_dirty", "client_latency_max")]
    frame = Layout(Scope("an.application"), series).frame(np.zeros(2, np.uint64), 1)
    assert lean(Batch(Signal.METRICS, [(Resource.of({}), frame)])).items == 2
