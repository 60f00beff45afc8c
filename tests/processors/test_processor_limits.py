import asyncio
import time

import numpy as np
import pytest

from racktel.caching import BoundedCache
from racktel.component import headroom
from racktel.component.budget import BUDGET
from racktel.errors import ConfigError, TooLarge, TryAgain
from racktel.model.points import points
from racktel.model.signal import Signal
from racktel.processors.cardinality import CardinalityProcessor
from racktel.processors.memory_limiter import MemoryLimiter
from racktel.system import turns
from racktel.system.memory import available_bytes, resident_bytes
from racktel.testing import build
from tests.otlp_data import gauge, logs, metrics, point

MIB = 2**20


def series(name, ids, host="n1", ended=False):
    readings = (point(1, zone="a", id=i) | {"flags": int(ended)} for i in ids)
    return metrics(gauge(name, *readings), resource={"host.name": host})


def passed(cap, batch):
    return [p.attributes["id"] for p in points(cap.process(batch))]


def test_admitted_series_go_on_and_the_offender_is_named():
    cap = build(CardinalityProcessor, {"max_series": 5})
    assert passed(cap, series("good", [1, 2, 2])) == [1, 2, 2]
    assert passed(cap, series("flood", range(100), "n7")) == [0, 1, 2]
    assert passed(cap, series("good", [3, 2, 1])) == [2, 1]
    assert cap.stats.dropped["cardinality", Signal.METRICS] == 98
    assert "worst: flood from n7 (97 points, most varied label `id`); good" in cap.stats.last_error


def test_ended_and_silent_series_give_up_their_places():
    cap = build(CardinalityProcessor, {"max_series_per_metric": 2})
    assert passed(cap, series("a", [1, 2, 3])) == [1, 2]
    assert passed(cap, series("b", [1])) == [1]
    assert passed(cap, series("a", [1, 3], ended=True)) == [1]
    assert passed(cap, series("a", [2, 3, 4])) == [2, 3]
    cap.sweep(time.monotonic() + 301)
    assert cap.series == 0
    assert passed(cap, series("a", [7, 8, 9])) == [7, 8]


def test_one_resource_cannot_take_the_others_places():
    cap = build(CardinalityProcessor, {"max_series_per_resource": 2, "max_resources": 2})
    assert [passed(cap, series("a", range(9), host)) for host in "xyz"] == [[0, 1], [0, 1], []]


def limiter(room_mib):
    return build(
        MemoryLimiter, {"limit_mib": resident_bytes() // MIB + room_mib, "spike_limit_mib": 50}
    )


def test_data_is_refused_while_memory_is_short():
    limit, batch = limiter(100), logs("x" * MIB)
    assert limit.process(batch) is batch
    ballast = np.ones(200 * MIB, np.uint8)
    with pytest.raises(TryAgain, match="memory is short"):
        limit.process(batch)
    del ballast
    assert limit.process(batch) is batch
    with pytest.raises(TooLarge, match="smaller requests"):
        limit.process(logs("x" * 40 * MIB))


def test_caches_go_before_data_is_refused():
    limit, cache = limiter(250), BoundedCache(2**40)
    for key, size in enumerate((280 * MIB, 1)):
        cache.put(key, np.ones(size, np.uint8), size)
    assert limit.process(logs("x" * MIB)).items == 1
    assert len(cache) == 1


async def test_a_limit_that_would_refuse_everything_stops_the_start():
    assert 0 < build(MemoryLimiter).soft_limit < available_bytes()
    with pytest.raises(ConfigError, match="when idle"):
        await build(MemoryLimiter, {"limit_mib": 10}).start()


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/a/b", "memory/a/memory.limit_in_bytes")],
)
def test_the_limit_of_a_parent_cgroup_counts(tmp_path, line, file):
    for name, text in (("proc/self/cgroup", line), (f"sys/fs/cgroup/{file}", "1048576\n")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == MIB


def of_service(cap, host, service, count, pid=1):
    readings = (point(1, id=i) for i in range(count))
    resource = {"host.name": host, "service.name": service, "process.pid": pid}
    return len(passed(cap, metrics(gauge("g", *readings), resource=resource)))


def test_a_greedy_sender_gives_way_and_is_the_one_told():
    cap = build(CardinalityProcessor, {"max_series": 100})
    assert [of_service(cap, "n1", "greedy", 30, pid) for pid in range(5)] == [30, 30, 30, 10, 0]
    assert cap.rejected == (30, "new series of n1/greedy are over a limit of `test`")
    assert of_service(cap, "n1", "modest", 20) == 20
    assert sum(of_service(cap, "n1", "greedy", 30, pid) for pid in range(5)) == 80
    assert of_service(cap, "n1", "modest", 90) == 50
    assert cap.series == 100


def test_many_names_win_a_host_nothing_and_the_hosts_own_readings_come_first():
    cap = build(CardinalityProcessor, {"max_series": 100, "max_resources": 30})
    for name in range(25):
        of_service(cap, "n1", f"s{name}", 4)
    assert of_service(cap, "n2", "app", 80) == 50
    assert len(passed(cap, series("own", range(95)))) == 95
    assert cap.series == 100


async def test_a_reload_does_not_take_the_series_for_what_the_process_needs_idle(monkeypatch):
    monkeypatch.setattr(headroom, "resident_bytes", lambda: 80 * MIB)
    earlier = build(MemoryLimiter, {"limit_mib": 500})
    monkeypatch.setattr(headroom, "resident_bytes", lambda: 420 * MIB)
    later = build(MemoryLimiter, {"limit_mib": 500, "check_interval": "2s"})
    later.carry_on_from(earlier)
    await later.start()
    room = BUDGET.pool.capacity
    await later.stop()
    assert room == 320 * MIB


async def test_many_senders_expire_in_turns(monkeypatch):
    cap = build(CardinalityProcessor)
    for number in range(3000):
        cap.process(series("a", [1], f"n{number}"))
    monkeypatch.setattr(turns, "_SHORT_STEPS_SECONDS", 0)
    real = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + 301)
    assert passed(cap, series("a", [1], "n2999")) == [1] and cap.series > 2000
    while cap.series > 1:
        await asyncio.sleep(0.01)
    assert passed(cap, series("a", [1], "n2999")) == [1] and cap.series == 1
