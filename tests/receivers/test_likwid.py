"""The `likwid` source: on a stand-in library, and the real one on stand-in MSR files."""

import asyncio
import contextlib
import json
import os
import shutil
import struct
import subprocess
import threading
import time
from pathlib import Path

import pytest

from racktel.errors import ConfigError
from racktel.model.points import points
from racktel.receivers.likwid import source as source_module
from racktel.receivers.likwid.source import LikwidSource
from racktel.testing import build, poll, value
from tests.standins import compile_library
from tests.support import (
    RACKTEL,
    ROOT,
    eventually,
    fetch,
    free_port,
    parse_exposition,
    program,
    racktel,
    sample,
    unavailable,
)


def metric(name, calc, kind="hwthread", **more):
    return {"name": name, "calc": calc, "type": kind, "publish": True} | more


def one_set(event="A", *metrics):
    return {"events": {"PMC0": event}, "metrics": list(metrics) or [metric(event.lower(), "PMC0")]}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_library("likwid.c", tmp_path_factory.mktemp("likwid") / "liblikwid.so")


@pytest.fixture
def base(library, tmp_path):
    return {"liblikwid_path": library, "lockfile_path": str(tmp_path / "lock"), "duration": "10ms"}


@contextlib.asynccontextmanager
async def opened(settings):
    source = build(LikwidSource, settings)
    try:
        await source.open()
        yield source
    finally:
        await source.close()


async def polled(source):
    return [point for point in points(await source.poll_now()) if point.value is not None]


def by_id(found, name, kind):
    mine = (p for p in found if (p.metric.name, p.attributes.get("type")) == (name, kind))
    return {p.attributes.get("type-id"): p.value for p in mine}


def needs_root():
    if os.getuid():
        unavailable("root, to give the lock file away")


def test_scopes_and_totals(base, monkeypatch):
    monkeypatch.setattr(source_module, "memory_domains", lambda: {n: n % 4 * 2 for n in range(8)})
    totals = {f"send_{scope}_total_values": True for scope in ("core", "socket", "node")}
    metrics = [
        metric("rate", "PMC0/time", **totals),
        metric("first", "PMC0", "socket", send_node_total_values=True),
        metric("domain", "PMC0/time", "memoryDomain"),
        metric("hidden", "PMC0", "core", publish=False),
    ]
    overall = [metric("all", "hidden+first", "node")]
    found = poll(
        LikwidSource, base | {"eventsets": [one_set("A", *metrics)], "globalmetrics": overall}
    )
    # CPU n counts n + 1. Core c has CPUs c and c + 4, and socket 1 has cores 2 and 3.
    assert by_id(found, "rate", "hwthread") == {str(n): 2 * (n + 1) for n in range(8)}
    assert by_id(found, "rate", "core") == {"0": 12, "1": 16, "2": 20, "3": 24}
    assert by_id(found, "rate", "socket") == {"0": 28, "1": 44}
    assert by_id(found, "rate", "node") == {None: 72}
    assert by_id(found, "first", "socket") == {"0": 1, "1": 3}
    assert by_id(found, "first", "node") == {None: 4}
    assert by_id(found, "domain", "memoryDomain") == {"0": 12, "2": 16, "4": 20, "6": 24}
    assert by_id(found, "all", "node") == {None: 40}
    assert by_id(found, "hidden", "core") == {}


@pytest.mark.parametrize(("to_zero", "first"), [(False, None), (True, 0)])
def test_a_division_by_zero(base, to_zero, first):
    sets = [one_set("A", metric("m", "1/(PMC0-1)"))]
    found = poll(LikwidSource, base | {"eventsets": sets, "invalid_to_zero": to_zero})
    values = by_id(found, "m", "hwthread")
    assert (values.get("0"), values["1"]) == (first, 1)


def test_a_group_by_name_gives_shared_counters_their_socket(base, tmp_path):
    (tmp_path / "zen3").mkdir()
    (tmp_path / "zen3/MINE.txt").write_text(
        "EVENTSET\nPMC0 A\nDFC0 B\nMETRICS\nRate [MB/s] DFC0/time\nShare PMC0/DFC0\n"
    )
    found = poll(LikwidSource, base | {"groups": "mine", "groups_path": str(tmp_path)})
    assert by_id(found, "likwid_rate_mb_per_s", "socket") == {"0": 28, "1": 44}
    assert by_id(found, "likwid_share", "hwthread")["6"] == 7 / 22


def test_events_with_options_are_counted(base):
    events = {"PMC0:EDGEDETECT": "A", "PMC1": "B:THRESHOLD=0x2"}
    sets = [{"events": events, "metrics": [metric("both", "PMC0:EDGEDETECT+PMC1", "node")]}]
    assert value(poll(LikwidSource, base | {"eventsets": sets}), "both") == 72


async def test_a_crash_costs_one_measurement_and_a_leak_none(base):
    async with opened(base | {"eventsets": [one_set(e) for e in ("CRASH", "A", "LEAK")]}) as source:
        for count in 1, 2:
            found = await polled(source)
            assert len(by_id(found, "a", "hwthread")) == len(by_id(found, "leak", "hwthread")) == 8
            assert value(found, "racktel.source.problems", reason="measurement_failed") == count
            assert source._child._process is None  # it had grown
        assert "Segmentation fault" in source.stats.last_error


async def test_one_process_does_all_measuring_and_ends_with_the_source(base):
    async with opened(base | {"eventsets": [one_set("A"), one_set("B")]}) as source:
        process = source._child._process
        await polled(source), await polled(source)
        assert source._child._process is process
    assert process.returncode == 0 and Path(base["lockfile_path"]).exists()


def test_a_set_that_never_counts_is_a_fault_but_one_idle_event_is_not(base):
    idle = {"events": {"PMC0": "A", "PMC1": "ZERO"}, "metrics": [metric("idle", "PMC1", "node")]}
    found = poll(
        LikwidSource, base | {"eventsets": [one_set("ZERO"), idle], "invalid_to_zero": True}
    )
    assert value(found, "racktel.source.problems", reason="counters_zero") == 1
    assert (by_id(found, "zero", "hwthread"), value(found, "idle")) == ({}, 0)


def run_hook(name, lock, constraints="cpu&hwperf"):
    job = {"SLURM_JOB_UID": "54321", "SLURM_JOB_CONSTRAINTS": constraints, "LIKWID_LOCK": lock}
    job["RACKTEL_USER"] = "0"
    subprocess.run([ROOT / f"deploy/likwid/{name}.sh"], env=os.environ | job, check=True)


async def test_the_lock_is_handed_to_a_job_and_back(base, caplog):
    needs_root()
    lock = base["lockfile_path"]
    async with opened(base | {"eventsets": [one_set()]}) as source:
        run_hook("prolog", lock, "nohwperf")
        assert by_id(await polled(source), "a", "hwthread")
        run_hook("prolog", lock)
        for _ in range(3):
            found = await polled(source)
            assert value(found, "likwid.locked_out") == 1 and not by_id(found, "a", "hwthread")
        run_hook("epilog", lock)
        assert by_id(await polled(source), "a", "hwthread")
    assert caplog.text.count("not measuring while uid 54321 owns") == 1


async def test_a_measurement_is_abandoned_when_the_owner_changes(base):
    needs_root()
    slow = {"eventsets": [one_set()], "duration": "10m", "collection_interval": "1h"}
    async with opened(base | slow) as source:
        measuring = asyncio.create_task(polled(source))
        while not Path(base["lockfile_path"]).exists():
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.3)
        os.chown(base["lockfile_path"], 54321, -1)
        found = await measuring
    assert value(found, "likwid.abandoned") == value(found, "likwid.locked_out") == 1
    assert not by_id(found, "a", "hwthread")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"eventsets": [one_set("A", metric("ipc", "PMC0/PMC1"))]}, "`ipc`: unknown name `PMC1`"),
        ({"eventsets": [one_set()], "globalmetrics": [metric("g", "a/time")]}, "`g`: unknown"),
        ({"eventsets": [one_set(), one_set()]}, "`a` is published twice"),
        ({"eventsets": [one_set("A,B:PMC1")]}, "not a counter and an event"),
        ({"eventsets": [one_set()], "duration": "10s"}, "less than `collection_interval`"),
        ({"eventsets": [one_set("A", metric("a\0", "PMC0"))]}, "plain text"),
        ({}, "give `groups`"),
    ],
)
def test_wrong_settings_stop_the_start_by_name(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        build(LikwidSource, settings)


async def test_a_wrong_formula_in_the_collectors_file_costs_only_itself(base, tmp_path, caplog):
    good, bad = metric("good", "PMC0*0+7"), metric("bad", "PMC0/PMC9")
    overall = [metric("needs_bad", "bad*2"), metric("needs_good", "good*2")]
    path = tmp_path / "collectors.json"
    settings = base | {"collectors_file": str(path)}
    likwid = {"eventsets": [one_set("A", bad, good)], "globalmetrics": overall}
    path.write_text(json.dumps({"likwid": likwid}))
    async with opened(settings) as source:
        found = await polled(source)
    for name, values in ("good", {7}), ("needs_good", {14}), ("bad", set()), ("needs_bad", set()):
        assert set(by_id(found, name, "hwthread").values()) == values
    assert "`bad`: unknown name `PMC9`" in caplog.text and "`needs_bad`" in caplog.text
    path.write_text(json.dumps({"likwid": {"eventsets": [one_set("A", bad)]}}))
    with pytest.raises(ConfigError, match="`bad`: unknown name"):
        build(LikwidSource, settings)


def test_an_unknown_group_stops_the_start(base, tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text(json.dumps({"receivers": {"likwid": base | {"groups": "NO_SUCH"}}}))
    result = racktel("collect", config)
    assert result.returncode == 2 and "no group `NO_SUCH` for this CPU (zen3)" in result.stderr


# A /dev and a /run of its own, in which the real library finds plain files and no real lock.
_PRIVATE = """
for name in null zero urandom; do : > dev/$name; mount --bind /dev/$name dev/$name; done
mount --rbind dev /dev && mount --bind run /run && exec "$@"
"""
APERF = 0xC00000E8  # FIXC1 of AMD's Zen


@pytest.fixture
def real_likwid(processes, tmp_path):
    """Starts racktel on the real library. Returns its process, and a function that scrapes it."""
    needs_root()
    topology = subprocess.run([program("likwid-topology")], capture_output=True, text=True)
    if "Zen" not in topology.stdout:
        pytest.skip("the stand-in registers are those of AMD's Zen")
    (tmp_path / "run").mkdir()
    for cpu in range(os.sysconf("SC_NPROCESSORS_CONF")):
        (tmp_path / f"dev/cpu/{cpu}").mkdir(parents=True)
        with (tmp_path / f"dev/cpu/{cpu}/msr").open("wb") as file:
            file.truncate(0xC0020000)

    def start(**settings):
        port = free_port()
        config = {
            "receivers": {
                "likwid": {"collection_interval": "500ms", "duration": "200ms"} | settings
            },
            "exporters": {"prometheus": {"endpoint": f"127.0.0.1:{port}"}},
            "service": {
                "pipelines": {"metrics": {"receivers": "likwid", "exporters": "prometheus"}}
            },
        }
        (tmp_path / "c.yaml").write_text(json.dumps(config))
        private = program("unshare"), "--mount", "sh", "-ec", _PRIVATE, "sh"
        process = processes.start(*private, *RACKTEL, "run", "c.yaml", port=port)
        return process, lambda: parse_exposition(fetch(f"http://127.0.0.1:{port}/metrics"))

    return start


def children(pid):
    found = []
    for path in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{pid}\n" in path.read_text():
                found.append(int(path.parent.name))
    return found


@contextlib.contextmanager
def ticking(path, step):
    stop = threading.Event()

    def tick():
        with path.open("r+b", buffering=0) as file:
            for count in range(step, 2**60, step):
                os.pwrite(file.fileno(), struct.pack("<Q", count), APERF)
                time.sleep(0.01)
                if stop.is_set():
                    return

    thread = threading.Thread(target=tick)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("mode", ["direct", "accessdaemon"])
def test_the_real_library_counts_and_obeys_the_lock(real_likwid, tmp_path, mode):
    # An unknown event comes first, so a result that was fetched by position would be wrong.
    events = {"PMC0": "NO_SUCH_EVENT", "FIXC1": "ACTUAL_CPU_CLOCK", "PMC1:INVERT": "RETIRED_UOPS"}
    metrics = [metric("cycles", "FIXC1+0*PMC1:INVERT"), metric("none", "PMC0")]
    sets = [{"events": events, "metrics": metrics}]
    process, scrape = real_likwid(eventsets=sets, access_mode=mode)
    eventually(lambda: sample(scrape(), "racktel_source_problems_total", reason="counters_zero"))
    assert "NO_SUCH_EVENT:PMC0, ACTUAL_CPU_CLOCK:FIXC1" in process.log.read_text()
    lock = tmp_path / "run/likwid.lock"
    with ticking(tmp_path / "dev/cpu/0/msr", 1_000_003):
        assert eventually(lambda: sample(scrape(), "cycles", type_id="0")) % 1_000_003 == 0
        os.chown(lock, 54321, -1)
        eventually(lambda: sample(scrape(), "likwid_locked_out"))
        os.chown(lock, 0, -1)
        eventually(lambda: not sample(scrape(), "likwid_locked_out"))
        assert eventually(lambda: sample(scrape(), "cycles", type_id="0")) % 1_000_003 == 0
    assert "none" not in {name for name, _ in scrape()}
    (worker,) = children(process.pid)
    assert len(children(worker)) <= os.cpu_count()  # access daemons do not pile up


def test_the_real_library_measures_its_own_group(real_likwid, tmp_path):
    _, scrape = real_likwid(groups="CLOCK")
    with ticking(tmp_path / "dev/cpu/0/msr", 1_000_003):
        labels = {"type": "hwthread", "type_id": "0", "perf_group": "CLOCK"}
        assert eventually(lambda: sample(scrape(), "likwid_clock_mhz", **labels)) > 0


@pytest.mark.parametrize(("mode", "cause"), [("direct", "CAP_SYS_RAWIO"), ("perf_event", "built")])
def test_the_real_library_without_access_says_what_it_needs(real_likwid, tmp_path, mode, cause):
    shutil.rmtree(tmp_path / "dev/cpu")
    process, scrape = real_likwid(groups="CLOCK", access_mode=mode)
    eventually(lambda: sample(scrape(), "racktel_source_errors_total"))
    assert cause in process.log.read_text()
