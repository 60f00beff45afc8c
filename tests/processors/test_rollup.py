import asyncio
import statistics
import sys
import time
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from racktel.errors import ConfigError
from racktel.model.batch import Batch
from racktel.model.layout import Frame, Layout
from racktel.model.points import points
from racktel.model.resource import Resource
from racktel.model.series import Kind, Metric, Scope, Series
from racktel.model.signal import Signal
from racktel.processors.rollup.group import Group
from racktel.processors.rollup.processor import RollupProcessor
from racktel.testing import build
from tests.support import eventually, fetch, free_port, parse_exposition, sample

SECOND = 10**9
DAOS = Scope("racktel.daos")


def counter(name, value, **labels):
    series = Series.number(Metric.counter(name), tuple(labels.items()), isinstance(value, float))
    return [(series, [value])]


def gauge(name, value):
    return [(Series.number(Metric.gauge(name), (), isinstance(value, float)), [value])]


def histogram(name, buckets, total, bounds=(10.0,)):
    cells = [sum(buckets), float(total), 0, 0, *buckets]
    return [(Series.histogram(Metric.histogram(name), (), bounds), cells)]


def stats(name, samples, totals=counter):
    """A DAOS stats gauge. In 2.6 naming its totals are gauges."""
    return [
        *gauge(name, samples[-1] if samples else 0),
        *gauge(f"{name}_min", min(samples, default=0)),
        *gauge(f"{name}_max", max(samples, default=0)),
        *gauge(f"{name}_mean", statistics.fmean(samples or [0])),
        *gauge(f"{name}_stddev", float(statistics.stdev(samples)) if len(samples) > 1 else 0.0),
        *totals(f"{name}_sum", sum(samples)),
        *totals(f"{name}_sumsquares", float(sum(x * x for x in samples))),
        *counter(f"{name}_samples", len(samples)),
    ]


class Rig:
    """Times are seconds from the rollup's start. Frames go over the wire, as from a sidecar."""

    def __init__(self, **settings):
        self.rollup = build(RollupProcessor, {"min_interval": "0s", **settings}, "rollup")
        self.zero = time.time_ns()
        self.seen = {}

    def batch(self, pid, at, readings, start=0.001, ended=False, scope=DAOS, start_ns=None, **more):
        layout = Layout(scope, [series for series, _ in readings])
        layout = layout.ended if ended else layout
        cells = [np.array(cell).view(np.uint64) for _, cells in readings for cell in cells]
        start_ns = self.zero + int(start * SECOND) if start_ns is None else start_ns
        frame = layout.frame(np.array(cells), self.zero + int(at * SECOND), start_ns)
        own = {"process.pid": pid, "service.instance.id": f"n1/{pid}"} if pid else {}
        resource = Resource.of({"host.name": "n1", "job.id": "7", **own, **more})
        return Batch.decode(Signal.METRICS, Batch(Signal.METRICS, [(resource, frame)]).encode())

    def send(self, *arguments, **options):
        return self.note(self.rollup.process(self.batch(*arguments, **options)))

    def note(self, batch):
        self.points = list(points(Batch.decode(Signal.METRICS, batch.encode())))
        self.seen |= {point.metric.name: point.value for point in self.points}
        return self.seen

    def wait(self, seconds):
        self.rollup.tick(time.monotonic() + seconds)
        batches = self.rollup.context.outlet.batches
        while batches:
            self.note(batches.pop(0))
        return self.seen


def test_totals_survive_exits_restarts_repeats_and_late_readings():
    rig = Rig()
    rig.send(1, 10, counter("ops", 5))
    assert rig.send(2, 10, counter("ops", 7)) == {"ops": 12}
    assert rig.send(2, 10, counter("ops", 7)) == {"ops": 12}
    assert rig.send(1, 30, counter("ops", 9)) == {"ops": 16}
    assert rig.send(1, 20, counter("ops", 6)) == {"ops": 16}
    assert rig.send(2, 30, counter("ops", 0), ended=True) == {"ops": 16}
    assert rig.send(2, 40, counter("ops", 8)) == {"ops": 17}  # back after a failed poll
    assert rig.send(2, 50, counter("ops", 20), start=45) == {"ops": 37}  # the pid again
    assert rig.send(1, 50, counter("ops", 2)) == {"ops": 39}  # daos_metrics --reset


def test_integers_stay_exact_and_become_doubles_only_past_2_to_63():
    rig = Rig()
    rig.send(1, 1, counter("bytes", 2**62 + 1))
    assert rig.send(2, 1, counter("bytes", 2**62 - 2))["bytes"] == 2**63 - 1
    assert rig.send(2, 2, counter("bytes", 2.0**63))["bytes"] == float(2**63 + 2**62)


@pytest.mark.parametrize("totals", [counter, gauge])
def test_statistics_are_those_of_all_samples(totals):
    rig = Rig()
    rig.send(1, 1, stats("io_latency", [30, 50], totals))
    rig.send(2, 1, stats("io_latency", [], totals))
    rig.send(3, 2, stats("io_latency", [90, 20, 44], totals))
    rig.send(3, 3, stats("io_latency", [], totals), ended=True)
    seen = rig.send(1, 4, stats("io_latency", [30, 50], totals))
    everything = stats("io_latency", [30, 50, 90, 20, 44])
    assert seen == pytest.approx({series.metric.name: cells[0] for series, cells in everything})


def test_a_reading_in_mid_update_leaves_no_false_minimum():
    rig = Rig()
    torn = stats("latency", [])[:-1] + counter("latency_samples", 1)
    rig.send(1, 1, torn)
    assert rig.send(1, 2, stats("latency", [40]))["latency_min"] == 40


def test_levels_add_while_alive_and_timestamps_do_not():
    def client(active, started):
        return stats("io_active", [active]) + gauge("client_started_at", started) + gauge("t", 5)

    rig = Rig(gauges={"^t$": "max"})
    rig.send(1, 1, client(3, 1000))
    rig.send(3, 1, client(0, 0))
    seen = rig.send(2, 1, client(4, 1005))
    assert (seen["io_active"], seen["client_started_at"], seen["t"]) == (7, 1000, 5)
    seen = rig.send(1, 2, client(0, 0), ended=True)
    assert (seen["io_active"], seen["client_started_at"]) == (4, 1000)


def test_a_wrapped_gauge_and_a_nan_do_not_swamp_the_rest():
    rig = Rig()
    rig.send(1, 1, gauge("active", 3) + counter("seconds", 1.5))
    seen = rig.send(2, 1, gauge("active", 2.0**64) + counter("seconds", float("nan")))
    assert seen == {"active": 3, "seconds": 1.5}


def test_histograms_add_and_reset_as_a_whole():
    rig = Rig()
    rig.send(1, 1, histogram("size", [1, 5], 100))
    rig.send(2, 1, histogram("size", [2, 0], 8))
    assert rig.send(1, 2, histogram("size", [3, 0], 9))["size"] == (11, 117, (10,), (6, 5))
    # Only a bucket shows this reset, since the count is already higher again.
    assert rig.send(2, 2, histogram("size", [1, 3], 40))["size"] == (15, 157, (10,), (7, 8))
    unknown = histogram("size", [1, 0], float("nan"))
    assert rig.send(2, 3, unknown)["size"] == (16, 157, (10,), (8, 8))


def test_other_buckets_pass_unmerged():
    rig = Rig()
    rig.send(1, 1, histogram("size", [1, 5], 100))
    rig.send(2, 1, histogram("size", [2, 0], 8, bounds=(4.0,)))
    assert [point.resource["process.pid"] for point in rig.points] == [2]
    assert rig.rollup.stats.errors["conflict"] == 1


def test_a_layout_may_grow_and_shrink():
    rig = Rig()
    rig.send(1, 1, counter("a", 5))
    assert rig.send(1, 2, counter("b", 2) + counter("a", 6)) == {"a": 6, "b": 2}
    assert rig.send(1, 3, counter("a", 7)) == {"a": 7, "b": 2}
    assert rig.send(1, 4, counter("b", 3) + counter("a", 7)) == {"a": 7, "b": 3}


async def test_running_members_count_whole_on_the_first_run_but_not_after_a_restart():
    for expected in 500, 0:
        rig = Rig()
        await rig.rollup.start()
        assert rig.send(1, 1, counter("ops", 500), start=-60) == {"ops": expected}
        await rig.rollup.stop()


def test_a_member_older_than_the_collector_adds_only_increments():
    rig = Rig()
    assert rig.send(1, 1, counter("ops", 500), start=-60) == {"ops": 0}
    assert rig.send(1, 2, counter("ops", 503), start=-60) == {"ops": 3}
    rounded = rig.rollup._started_ns // SECOND * SECOND
    assert rig.send(2, 2, counter("ops", 10), start_ns=rounded) == {"ops": 13}
    assert Rig(earlier_members="whole").send(1, 1, counter("ops", 500), start=-60) == {"ops": 500}


def test_output_names_collector_and_start_and_its_times_rise():
    rig = Rig(collector="c1")
    found = []
    for pid, job in ((1, "7"), (2, "7"), (3, "8")):
        rig.send(pid, 0.002, counter("ops", 1), **{"job.id": job, "daos.job.id": f"n1-{pid}"})
        found += rig.points
    first, second, other = found
    instance = first.resource["service.instance.id"]
    assert instance.startswith(f"c1/rollup/{first.start_ns // 10**6}/")
    assert first.resource.keys() == {
        "host.name",
        "job.id",
        "racktel.collector",
        "service.instance.id",
    }
    assert (second.resource, second.value) == (first.resource, 2)
    assert second.time_ns >= first.time_ns + 10**6
    assert other.resource["service.instance.id"] != instance


def test_zeros_can_be_left_out_but_a_real_zero_minimum_stays():
    rig = Rig(omit_zeros=True)
    readings = counter("idle", 0) + stats("unused", []) + stats("used", [0]) + gauge("level", 2)
    assert rig.send(1, 1, readings).keys() == {s.metric.name for s, _ in stats("used", [])} | {
        "level"
    }
    rig.send(1, 2, gauge("level", 0))
    assert {p.metric.name: p.value for p in rig.points}["level"] == 0


def test_what_is_not_to_be_merged_passes_byte_for_byte():
    rig = Rig()
    for batch in (
        rig.batch(None, 1, counter("engine_ops", 1)),
        rig.batch(1, 1, counter("requests", 1), scope=Scope("app")),
    ):
        assert rig.rollup.process(batch).encode() == batch.encode()
    delta = [(Series.number(Metric("sent", Kind.SUM, monotonic=True, delta=True)), [4])]
    rig.send(1, 1, delta + counter("ops", 1))
    assert {p.metric.name: "process.pid" in p.resource for p in rig.points} == {
        "sent": True,
        "ops": False,
    }


def test_series_end_after_the_last_member_and_the_forgotten_are_not_counted_twice():
    rig = Rig()
    rig.send(1, 1, counter("ops", 5))
    assert rig.wait(200) == {"ops": 5}
    rig.send(1, 2, counter("ops", 0), ended=True)
    assert rig.wait(60) == {"ops": 5}
    assert rig.wait(130) == {"ops": None}
    rig.wait(400)
    assert (rig.rollup._groups, rig.rollup._aliases, rig.rollup._weight) == ({}, {}, 0)
    rig.send(1, 500, counter("ops", 5))
    assert rig.send(1, 510, counter("ops", 6)) == {"ops": 1}


def test_a_forgotten_process_costs_older_ones_nothing():
    rig = Rig()
    rig.send(1, 1, counter("ops", 5), start=0.002)
    rig.send(2, 1, counter("ops", 7), start=0.5)
    [group] = rig.rollup._groups.values()
    list(group.members.values())[1].seen -= 1000
    rig.wait(0)
    assert rig.send(1, 2, counter("ops", 5) + counter("new", 100), start=0.002)["new"] == 100
    assert rig.send(1, 2, counter("ops", 30), start=0.002, **{"thread.id": 9})["ops"] == 42
    assert rig.send(2, 2, counter("ops", 7), start=0.5)["ops"] == 42


def test_a_member_forgotten_long_ago_is_not_counted_twice(monkeypatch):
    monkeypatch.setattr("racktel.processors.rollup.processor._MAX_FORGOTTEN", 1)
    rig = Rig()
    for pid in 1, 2, 3:
        rig.send(pid, 1, counter("ops", 5))
    rig.wait(301)
    assert [rig.send(pid, 2, counter("ops", 5))["ops"] for pid in (1, 2, 3)] == [15] * 3


def test_a_silent_member_stops_counting_as_a_level():
    rig = Rig()
    rig.send(1, 1, gauge("active", 5) + stats("latency", [9]))
    seen = rig.wait(301)
    assert (seen["active"], seen["latency_min"]) == (0, 9)
    assert rig.wait(303)["active"] is None


def test_past_the_limit_members_pass_unmerged():
    rig = Rig(max_values=400)
    for pid in range(1, 6):
        rig.send(pid, 1, counter("ops", 1))
    assert rig.points[0].resource["process.pid"] == 5
    assert rig.rollup.stats.errors["full"]
    assert rig.send(1, 2, counter("ops", 11))["ops"] == 12


async def test_held_back_snapshots_follow_by_timer_and_at_stop():
    rig = Rig(min_interval="200ms")
    sent = rig.rollup.context.outlet.batches
    await rig.rollup.start()
    for pid in (1, 2):
        rig.send(pid, 1, counter("ops", 1))
    while rig.seen != {"ops": 2}:
        await asyncio.sleep(0.02)
        if sent:
            rig.note(sent.pop())
    rig = Rig(min_interval="1h")
    rig.send(1, 1, counter("ops", 1))
    assert rig.send(2, 1, counter("ops", 1)) == {"ops": 1}
    await rig.rollup.stop()
    assert rig.note(rig.rollup.context.outlet.batches[0]) == {"ops": 2}


def test_a_bad_pattern_is_refused():
    with pytest.raises(ConfigError, match="not a regular expression"):
        build(RollupProcessor, {"gauges": {"(": "sum"}})


_STEP = st.tuples(
    st.integers(1, 3),
    st.sampled_from(["work", "work", "work", "repeat", "end", "restart"]),
    st.lists(st.integers(0, 10**6), max_size=3),
)


@given(st.lists(_STEP, min_size=1, max_size=25))
def test_any_history_gives_the_statistics_of_all_samples(steps):
    rig, everything, own, starts, history = Rig(), [], {}, {}, []
    for at, (pid, action, samples) in enumerate(steps, 1):
        if action == "repeat" and history:
            batch = history[sum(samples) % len(history)]
        elif action == "end":
            batch = rig.batch(pid, at, stats("latency", []), ended=True)
        else:
            if action == "restart" or pid not in own:
                own[pid], starts[pid] = [], at - 0.5
            own[pid] += samples
            everything += samples
            batch = rig.batch(pid, at, stats("latency", own[pid]), start=starts[pid])
        history.append(batch)
        seen = rig.note(rig.rollup.process(batch))
        if own:
            expected = {s.metric.name: cells[0] for s, cells in stats("latency", everything)}
            assert seen == pytest.approx(expected, abs=1e-3)


def test_statistics_without_their_totals_are_not_added_up():
    rig = Rig()
    rig.send(1, 1, stats("io_active", [4, 6])[:4])
    seen = rig.send(2, 1, stats("io_active", [2, 3])[:4])
    assert (seen["io_active"], seen["io_active_min"], seen["io_active_max"]) == (9, 2, 6)
    assert [p.metric.name for p in rig.points if "process.pid" in p.resource] == ["io_active_mean"]


def test_ranks_in_shared_memory_become_one_set_beside_their_own(processes, private_ipc):
    own, merged = free_port(), free_port()
    processes.racktel(f"""
        receivers: {{daos: {{collection_interval: 200ms}}}}
        processors: {{rollup: {{omit_zeros: true, min_interval: 0s}}}}
        exporters:
          prometheus/own: {{endpoint: "127.0.0.1:{own}"}}
          prometheus/merged: {{endpoint: "127.0.0.1:{merged}"}}
        service:
          pipelines:
            metrics/own: {{receivers: [daos], exporters: [prometheus/own]}}
            metrics: {{receivers: [daos], processors: [rollup], exporters: [prometheus/merged]}}
    """)
    rank = """if True:
        import sys, time
        from racktel.demo.daos_client import SimulatedClient
        from racktel.shm import Publisher
        with Publisher("job7") as publisher:
            SimulatedClient(publisher).transfer("READ", 1000, int(sys.argv[1]))
            time.sleep(120)
    """
    for microseconds in (100, 300):
        processes.start(sys.executable, "-c", rank, microseconds)

    def scrape(port):
        return parse_exposition(fetch(f"http://127.0.0.1:{port}/metrics"))

    def is_merged():
        series = scrape(merged)
        assert sample(series, "client_pool_xferred_fetch", jobid="job7") == 2000
        assert sample(series, "client_io_latency_fetch_mean", jobid="job7") == 200
        assert sample(series, "client_io_latency_fetch_min", jobid="job7") == 100
        return sum(name == "client_pool_xferred_fetch" for name, _ in scrape(own)) == 2

    eventually(is_merged)


def test_a_process_that_changes_job_gives_each_only_its_share():
    rig, totals = Rig(), {}
    steps = [(1, "idle", 100), (2, "a", 105), (3, "a", 107), (2, "idle", 105), (4, "idle", 108)]
    steps += [(5, "b", 118), (6, "idle", 118), *((7 + n, f"j{n}", 118) for n in range(10))]
    for at, job, ops in [*steps, (20, "a", 119)]:
        rig.send(1, at, counter("ops", ops) + gauge("active", 1), **{"job.id": job})
        totals |= {p.resource["job.id"]: p.value for p in rig.points if p.metric.name == "ops"}
    assert {job: ops for job, ops in totals.items() if ops} == {"idle": 101, "a": 8, "b": 10}


def test_a_start_at_the_readings_own_time_is_unknown_except_from_daos():
    rig = Rig(scopes=["*"])
    assert rig.send(1, 1.5, counter("dumped", 9), start=1.5)["dumped"] == 9
    for at, ops in ((1.5, 9), (2.5, 11)):
        rig.send(2, at, counter("ops", ops), start=at, scope=Scope("app"))
    assert rig.seen["ops"] == 2


_READING = st.tuples(
    st.integers(1, 3),
    st.sampled_from(["work"] * 20 + ["late", "end", "reset", "restart", "move", "grow", "odd"]),
    st.lists(st.integers(0, 30), max_size=2),
)


@settings(max_examples=40)
@given(st.lists(st.lists(_READING, min_size=2, max_size=5), min_size=4, max_size=10))
def test_members_taken_together_give_what_they_give_one_by_one(polls):
    together, one_by_one = Rig(omit_zeros=True), Rig(omit_zeros=True)
    own, starts, jobs, layouts, grown = {}, {}, {}, {}, set()
    for at, readings in enumerate(polls, 1):
        parts = []
        for pid, action, samples in readings:
            own[pid] = samples if action in ("reset", "restart") else own.get(pid, []) + samples
            starts |= {pid: at - 0.5} if action == "restart" else {}
            jobs |= {pid: str(at % 2)} if action == "move" else {}
            grown ^= {pid} if action == "grow" else set()
            mine, odd = own[pid], [2.0**64, float("nan"), -0.0][at % 3]
            series = counter("more", len(mine)) if pid in grown else []
            series += stats("latency", mine) + histogram("size", [len(mine), 0], sum(mine) - 20)
            series += gauge("active", odd if action == "odd" else float(len(samples)))
            series += gauge("duration", pid) + gauge("closed_at", sum(samples))
            options = {"ended": action == "end", "job.id": jobs.get(pid, "0")}
            when = at - 2 * (action == "late") + len(parts) // 3 / 10
            batch = together.batch(pid, when, series, starts.get(pid, 0.5), **options)
            [(resource, frame)] = batch.frames()
            layout = layouts.setdefault(frame.layout.series, frame.layout)
            parts.append((resource, Frame(layout, frame.row)))
        batch = Batch(Signal.METRICS, parts)
        together.note(together.rollup.process(batch))
        with mock.patch.object(Group, "is_steady", return_value=False):
            one_by_one.note(one_by_one.rollup.process(batch))
        found, expected = (
            {(p.resource["job.id"], p.metric.name): p.value for p in rig.points}
            for rig in (together, one_by_one)
        )
        assert found == expected
