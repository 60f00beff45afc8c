"""A sender that changes its name with each request, and its neighbours. All data is simulated."""

import asyncio
import logging
import re

import pytest

from racktel.caching import BoundedCache
from racktel.component import headroom
from racktel.component.budget import BUDGET, Claim
from racktel.component.headroom import MIB, Headroom
from racktel.component.stats import Stats
from racktel.formats.labels import Labeller, MappingSettings
from racktel.formats.prometheus.store import SeriesStore
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.processors.cardinality import CardinalityProcessor
from racktel.testing import build
from tests.otlp_data import gauge, metrics, point


@pytest.fixture
def memory(monkeypatch):
    """A process with 8 MiB of room, of which 5 are taken. An eighth holds about 150 names."""
    size = [80 * MIB]
    monkeypatch.setattr(headroom, "resident_bytes", lambda: size[0])
    followed = BUDGET.follow(Headroom(90 * MIB, 88 * MIB, 1e-9))
    followed.used = size[0] = 85 * MIB
    yield followed
    BUDGET.unfollow(followed)


def report(host, metric="g", series=3, peer="10.0.0.1"):
    readings = gauge(metric, *(point(1, who=host, n=n) for n in range(series)))
    parts = metrics(readings, resource={"host.name": host}).parts
    return Batch(Signal.METRICS, parts, {"client.address": peer} if peer else {})


class Page:
    def __init__(self, max_series=10**6):
        self.stats, self.now = Stats(logging.getLogger()), 1000.0
        self.store = SeriesStore(Labeller(MappingSettings(), {}), self.stats, 300, max_series)

    def take(self, batch, after=0.01):
        self.now += after
        assert self.store.update(batch, self.now) is None

    def flood(self, metric=lambda _: "g", first=0):
        for number in range(first, first + 600):
            self.take(report(f"bad{number}", metric(number)))

    def hosts(self):
        page = b"".join(self.store.render(self.now)).decode()
        return set(re.findall(r'who="(\w+)"', page))


def test_invented_names_make_way_for_each_other_and_cost_no_neighbour(memory):
    page = Page()
    neighbours = {
        "other_program": report("other_program", "h"),
        "other_peer": report("other_peer", peer="10.0.0.2"),
        "own": report("own", peer=""),
        "steady": report("steady"),
    }
    page.take(neighbours["steady"])
    page.now += 20
    for batch in neighbours.values():
        page.take(batch)
    page.flood()
    hosts = page.hosts()
    assert hosts >= {*neighbours, "bad599"} and 100 < len(hosts) < 200
    assert page.stats.dropped["passing_name", Signal.METRICS] == 3 * (604 - len(hosts))
    assert all(one["sender"].startswith("bad") for one in page.stats.losses.worst(1000))
    assert "10.0.0.1 has brought" in page.stats.last_error


def test_a_newcomer_that_looks_the_same_is_kept_from_its_second_report(memory):
    page = Page()
    page.flood(lambda number: f"invented{number}")
    page.take(report("new"))
    assert "new" in page.hosts()
    page.flood(lambda number: f"invented{number}", 600)
    assert "new" not in page.hosts()
    assert "new" not in {one["sender"] for one in page.stats.losses.worst(2000)}  # it was scraped
    page.take(report("new"))
    page.flood(lambda number: f"invented{number}", 1200)
    assert "new" in page.hosts()


def test_names_that_last_a_few_seconds_gain_nothing(memory):
    page = Page()
    for number in range(40):
        for _ in range(2):
            page.take(report(f"bad{number}", series=1000), after=3)
    assert len(page.hosts()) < 10


def test_an_honest_job_that_looks_the_same_shields_no_invented_name(memory):
    page = Page()
    for _ in range(2):
        page.take(report("honest"), after=20)
        page.take(report("honest_too"))
    page.flood()
    assert {"honest", "honest_too"} < (hosts := page.hosts()) and len(hosts) < 200


def test_nobody_makes_way_while_there_is_memory(memory):
    memory.used = 83 * MIB
    page = Page()
    page.flood()
    assert len(page.hosts()) == 600


def test_after_a_start_every_node_is_new_and_all_are_kept(memory):
    page = Page()
    for number in range(600):
        page.take(report(f"n{number}", peer=f"10.0.{number // 4}.1"))
    assert len(page.hosts()) == 600 and not page.stats.dropped


def test_many_small_names_take_no_places_from_a_large_sender():
    page, cap = Page(1000), build(CardinalityProcessor, {"max_series": 1000})
    large = report("large", "h", 500)
    with Claim("10.0.0.1"):
        for batch in large, *(report(f"bad{number}") for number in range(600)), large:
            page.take(batch)
            assert cap.process(batch).items == batch.items
    assert b"".join(page.store.render(page.now)).count(b'who="large"') == 500


def test_invented_names_do_not_use_up_the_resources_that_may_be_counted():
    cap = build(CardinalityProcessor, {"max_resources": 100})
    with Claim("10.0.0.1"):
        for number in range(300):
            cap.process(report(f"bad{number}"))
        assert cap.process(report("new", "h")).items == 3


async def test_new_names_make_the_caches_forget_what_served_once(memory):
    cache = BoundedCache(10**6)
    for number in range(1000):
        cache.put(number, number)
        memory.note_new_series(f"bad{number}", MIB // 64)
        await asyncio.sleep(0.001)
    assert len(cache) < 600 and cache.get(999) and cache.get(0) is None
