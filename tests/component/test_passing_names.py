"""A sender that changes its name with each request, and its neighbours. All data is simulated."""

import asyncio
import logging
import re
from types import SimpleNamespace

import pytest

from racktel.caching import BoundedCache
from racktel.component import headroom
from racktel.component.budget import BUDGET, Claim
from racktel.component.contenders import Circle
from racktel.component.headroom import MIB, Headroom
from racktel.component.stats import Stats
from racktel.formats.labels import Labeller, MappingSettings
from racktel.formats.prometheus.store import SeriesStore
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.processors.cardinality import CardinalityProcessor
from racktel.processors.job_labels import JobLabelsProcessor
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


def report(host, metric="g", series=3, peer="10.0.0.1", who=None, **names):
    readings = gauge(metric, *(point(1, who=who or host, n=n) for n in range(series)))
    names = {key.replace("_", "."): name for key, name in names.items()}
    parts = metrics(readings, resource={"host.name": host} | names).parts
    return Batch(Signal.METRICS, parts, {"client.address": peer} if peer else {})


@pytest.fixture
async def labels():
    """The cluster tier's `job_labels`."""
    processor = build(JobLabelsProcessor, {})
    await processor.start()
    yield processor
    await processor.stop()


def nodes_own(host):
    return report(host, "cpu", who=f"own_{host}", service_instance_id=f"{host}/host")


def job_begins(host, job):
    about = {"host.name": host, "job.id": job, "service.instance.id": f"{host}/jobs/{job}"}
    return metrics(gauge("job.info", point(1)), resource=about, scope={"name": "racktel.jobs"})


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


@pytest.mark.parametrize("invented", ["job_id", "service_name", "service_instance_id"])
@pytest.mark.parametrize("metric", [lambda _: "g", "m{}".format, lambda n: f"m{n // 5}"])
async def test_a_real_job_keeps_its_first_report_however_much_a_flood_looks_like_it(
    memory, labels, invented, metric
):
    page = Page()
    for batch in nodes_own("n1"), job_begins("n1", "7"):
        labels.process(batch)
    page.take(report("n1", series=40, who="honest", job_id="8"))
    labels.process(job_begins("n1", "8"))  # which may come after its first data
    for number in range(600):
        names = {"job_id": "7"} | {invented: f"bad{number}"}
        page.take(report("n1", metric(number), who=f"bad{number}", **names))
    assert "honest" in (hosts := page.hosts()) and len(hosts) < 200
    assert "n1/8" not in {one["sender"] for one in page.stats.losses.worst(1000)}


def test_a_service_whose_instances_never_last_costs_no_other_service(memory):
    page = Page()
    for name in "honest", "honest_too":
        page.take(report("n1", who=name, service_name=name))
    for number in range(600):
        names = {"service_name": "tool", "service_instance_id": number}
        page.take(report("n1", who=f"bad{number}", **names))
    assert {"honest", "honest_too"} < (hosts := page.hosts()) and len(hosts) < 200


async def test_nodes_behind_one_proxy_are_all_kept_unless_they_never_report_again(memory, labels):
    page, memory.used = Page(), 88 * MIB

    def start(numbers):
        for number in numbers:
            for batch in nodes_own(f"n{number}"), report(f"n{number}"):
                page.take(labels.process(batch))

    start(range(300))
    assert len(page.hosts()) == 600
    page.now += 40
    start(range(300, 400))
    assert 200 <= len(page.hosts()) < 500


async def test_the_only_job_on_a_node_does_not_answer_for_a_service_there(memory, labels):
    page = Page()
    for batch in nodes_own("n1"), job_begins("n1", "7"):
        labels.process(batch)
    page.take(labels.process(report("n1", who="honest", job_id="7", service_name="solver")))
    for number in range(600):
        page.take(labelled := labels.process(report("n1", service_name=f"bad{number}")))
    assert labelled.parts[0][0].attributes["job.id"] == "7" and "honest" in page.hosts()
    assert all(one["sender"].startswith("n1/bad") for one in page.stats.losses.worst(1000))
    assert "n1/7" not in page.stats.last_error
    assert b"job_origin" not in b"".join(page.store.render(page.now))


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


def test_each_user_of_one_resource_is_passed_on_and_no_attribute_is_added(labels, monkeypatch):
    monkeypatch.setattr(labels, "_local", SimpleNamespace(local_jobs=frozenset({"7"})))
    batch = metrics(gauge("g", point(1)), resource={"service.name": "app"})
    for user in 2001, 2002, 2001:
        with Claim("127.0.0.1") as claim:
            claim.user = user
            [(resource, _)] = labels.process(batch).parts
        assert resource.user == user and resource.author == ("", "app")
        assert resource.attributes == {"service.name": "app", "job.id": "7"}


@pytest.mark.parametrize(
    "user, who", [("uid 2001", "uid 2001 at n (uid 0)"), ("uid 0", "n (uid 0)")]
)
def test_the_user_behind_a_relay_is_named_for_invented_hosts(user, who):
    assert Circle("n (uid 0)", user=user).blame("flooded") == f"{who} has flooded"
