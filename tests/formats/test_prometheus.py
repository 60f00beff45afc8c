import logging
import subprocess
from time import time_ns

import pytest

from racktel.component.stats import Stats
from racktel.formats.labels import Labeller, MappingSettings
from racktel.formats.prometheus.store import SeriesStore, _Table
from racktel.model.signal import Signal
from tests.otlp_data import counter, gauge, metrics, point
from tests.support import parse_exposition, program, sample


class Store(SeriesStore):
    def __init__(self, max_series=1000):
        self.stats = Stats(logging.getLogger("test"))
        super().__init__(Labeller(MappingSettings(), {}), self.stats, 300, max_series)

    def put(self, *items, now=0, **where):
        self.update(metrics(*items, **where), now)

    def text(self, now=0):
        return b"".join(self.render(now)).decode()

    def scrape(self, now=0):
        return parse_exposition(self.text(now))


def histogram(name, counts, time=1, temporality=2):
    body = {"count": sum(counts), "sum": 7.5, "explicitBounds": [0.5, 2e6], "bucketCounts": counts}
    points = [body | {"timeUnixNano": time}]
    return {
        "name": name,
        "histogram": {"dataPoints": points, "aggregationTemporality": temporality},
    }


def test_every_type_gives_text_that_promtool_parses():
    store = Store()
    exponential = {"count": 9, "sum": 1, "zeroCount": 1, "scale": 1, "timeUnixNano": 1}
    exponential |= {"positive": {"offset": 1, "bucketCounts": [2, 1, 4]}}
    exponential |= {"negative": {"bucketCounts": [1]}}
    summary = {"count": 4, "sum": 2, "quantileValues": [{"quantile": 0.5, "value": 3}]}
    store.put(
        gauge("odd", point("Infinity", text='a"b\\c\nd'), description="two\nlines"),
        counter("io", point(2**53), unit="By", description="x"),
        histogram("wait", [1, 2, 3]),
        {"name": "e", "exponentialHistogram": {"dataPoints": [exponential]}},
        {"name": "s", "summary": {"dataPoints": [summary]}},
        resource={"service.name": "app", "service.instance.id": "1", "os.type": "linux"},
        scope={"name": "lib"},
    )
    series = store.scrape()
    assert sample(series, "odd", text='a\\"b\\\\c\\nd', otel_scope_name="lib") == float("inf")
    assert sample(series, "io_bytes_total", job="app", instance="1") == 2**53
    assert [sample(series, "wait_bucket", le=le) for le in ("0.5", "2e+06", "+Inf")] == [1, 3, 6]
    bounds = "0", "1", "2", "4", "+Inf"
    assert [sample(series, "e_bucket", le=le) for le in bounds] == [2, 2, 4, 9, 9]
    assert (sample(series, "s", quantile="0.5"), sample(series, "s_count")) == (3, 4)
    assert sample(series, "target_info", os_type="linux", job="app") == 1
    command = [program("promtool"), "check", "metrics"]
    check = subprocess.run(command, input=store.text(), capture_output=True, text=True)
    assert check.returncode in (0, 3) and "error" not in check.stderr  # 3: advice on style


def test_deltas_add_up_once_each():
    store = Store()
    for time, amount in (1, 5), (2, 7), (2, 7):
        store.put(counter("c", point(amount, time), delta=True), histogram("h", [1, 0, 1], time, 1))
    store.put(counter("c", point(1, 3), point(2, 4), delta=True))
    series = store.scrape()
    assert sample(series, "c_total") == 15
    assert (sample(series, "h_bucket", le="0.5"), sample(series, "h_sum")) == (2, 15)


def test_series_merge_across_layouts_and_go_when_they_end_or_expire():
    store = Store()
    store.put(gauge("g", point(1, 5, d="a"), point(2, 5, d="b")))
    store.put(gauge("g", point(3, 6, d="b"), point(4, 6, d="c")), now=200)
    store.put(gauge("g", point(9, 4, d="b")), now=200)
    assert sorted(store.scrape(200).values()) == [1, 3, 4]
    store.put(gauge("g", point(0, 7, d="c") | {"flags": 1}), now=200)
    assert list(store.scrape(400).values()) == [3]
    assert store.scrape(600) == {} and store.series == 0


@pytest.mark.parametrize("key", ["host.name", "job.id", "process.pid", "container.id"])
def test_two_resources_never_collide(key):
    store = Store()
    for name in "12":
        store.put(gauge("g", point(int(name), host="1", pid="1")), resource={key: name})
    assert sorted(v for (name, _), v in store.scrape().items() if name == "g") == [1, 2]


def test_a_name_has_one_type_and_the_series_limit_is_counted():
    store = Store(max_series=7)
    store.put(histogram("x", [1, 1, 1]))
    store.put(gauge("x", point(1)), gauge("x_count", point(1, a="b")))
    store.put(gauge("y", point(1)))
    assert {name for name, _ in store.scrape()} == {"x_bucket", "x_sum", "x_count"}
    assert store.stats.errors["type_conflict"] == 2
    assert store.stats.dropped == {("max_series", Signal.METRICS): 1}


def test_a_gauge_cannot_overwrite_a_histograms_count():
    store = Store()
    store.put(histogram("wait", [1, 2, 3]))
    store.put(gauge("wait_count", point(99, time=5)))
    assert sample(store.scrape(), "wait_count") == 6 and store.stats.errors["type_conflict"]


def test_a_line_never_has_one_label_twice():
    """As when one collector scrapes another. Prometheus would refuse the whole scrape."""
    store = Store()
    store.put(gauge("g", point(1, host="b", resource_host="c")), resource={"host.name": "a"})
    line = 'g{host="b",resource_host="c",resource_resource_host="a"} 1'
    assert line in store.text().splitlines()


def test_a_delta_that_comes_late_is_counted():
    store = Store()
    store.put(histogram("h", [1, 0, 0], time=9, temporality=1))
    store.put(histogram("h", [1, 0, 0], time=5, temporality=1))
    assert store.stats.dropped == {("late_delta", Signal.METRICS): 1}


def test_long_resource_labels_cannot_swell_a_scrape():
    store, many = Store(), [point(1, n=str(n)) for n in range(200)]
    store.put(gauge("g", *many), resource={"service.instance.id": "x" * 2**20})
    assert store.stats.dropped == {("max_series", Signal.METRICS): 200} and not store.text()
    for now in 0, 1000, 2000:  # what expires makes room
        store.put(gauge(f"g{now}", *many[:40]), resource={"host.name": "x" * 2**20}, now=now)
        sizes = [len(chunk) for chunk in store.render(now)]
        assert sum(sizes) > 40 * 2**20 and max(sizes) < 9 * 2**20


def test_points_that_name_many_hosts_are_placed_together(monkeypatch):
    inserts, insert = [], _Table.insert
    monkeypatch.setattr(_Table, "insert", lambda *given: inserts.append(insert(*given)))
    store, peers = Store(), gauge("g", *(point(n, host=f"n{n}") for n in range(300)))
    for host in "n1", "n2":
        store.put(peers, resource={"host.name": host})
    lines = store.text().splitlines()
    assert len(lines) == 602 and len(inserts) <= 4
    assert {'g{host="n1"} 1', 'g{host="n1",resource_host="n2"} 1', 'g{host="n2"} 2'} < set(lines)


def test_late_deltas_of_other_processes_are_added_once():
    store = Store()
    for at, amount in (20, 1), (10, 2), (20, 4), (10, 2), (30, 8), (20, 1):
        store.put(counter("c", point(amount, at, at - 5), delta=True))
    assert sample(store.scrape(), "c_total") == 15 and not store.stats.dropped


def test_a_clock_that_is_set_back_is_followed_but_a_backlog_is_not():
    second, wall = 10**9, time_ns()
    ahead, stepped, backlog = Store(), Store(), Store()
    ahead.put(gauge("g", point(40, wall + 300 * second)))
    ahead.put(gauge("g", point(90, wall)))
    assert sample(ahead.scrape(), "g") == 90
    for store, seconds_between in (stepped, 10), (backlog, 0.1):
        store.put(gauge("g", point(40, wall)))
        for step in 1, 2, 3:
            at = wall - (3600 - 10 * step) * second
            store.put(gauge("g", point(90 + step, at)), now=step * seconds_between)
    assert (sample(stepped.scrape(), "g"), sample(backlog.scrape(), "g")) == (93, 40)
    assert stepped.stats.errors == {"clock_step": 1}


def test_stragglers_are_no_step_of_the_clock():
    store, began = Store(), time_ns() - 3600 * 10**9
    for second in 0, 60, 120:
        store.put(gauge("g", point(second + 2, began + (second + 2) * 10**9)), now=second + 2)
        store.put(gauge("g", point(second, began + second * 10**9)), now=second + 3)
    assert not store.stats.errors
    assert sample(store.scrape(), "g") == 122


@pytest.mark.parametrize("varied", ["process.pid", "service.name"])
@pytest.mark.parametrize("host", ["n1", "n2"])
def test_a_greedy_sender_makes_way_and_is_told(varied, host):
    store, series = Store(max_series=1000), gauge("g", *(point(1, n=n) for n in range(100)))
    greedy = [{"host.name": "n1", "service.name": "greedy", varied: f"g{n}"} for n in range(12)]
    answers = [store.update(metrics(series, resource=one), 0) for one in greedy]
    assert [told.items for told in answers if told] == [100, 100]
    modest = gauge("modest", *(point(1, n=n) for n in range(60)))
    about = {"host.name": host, "service.name": "good"}
    for now in 2, 4:
        assert store.update(metrics(modest, resource=about), now) is None
        answers = [store.update(metrics(series, resource=one), now + 1) for one in greedy]
    assert "n1/g" in answers[-1].message and "fair share" in answers[-1].message
    served = [name for name, _ in store.scrape(5)]
    assert served.count("modest") == 60 and len(served) == store.series <= 1000
    assert all(one["sender"].startswith("n1/g") for one in store.stats.losses.worst(99))
    assert "n1/good" not in {one["sender"] for one in store.stats.losses.worst(99)}


def test_a_histogram_makes_way_whole():
    store = Store(max_series=50)
    store.put(*(histogram(f"h{n}", [1, 1, 1]) for n in range(10)), resource={"host.name": "n1"})
    store.put(gauge("g", point(1, n=1), point(1, n=2)), resource={"host.name": "n2"})
    assert len(store.scrape()) == 45 + 2
