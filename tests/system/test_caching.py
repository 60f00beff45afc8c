import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from racktel import caching
from racktel.caching import BoundedCache
from racktel.model.recognise import Recogniser
from racktel.system.turns import finish
from tests.otlp_data import gauge, metrics, point


def test_the_least_recently_used_goes_first():
    evicted = []
    cache = caching.BoundedCache(5, evicted.append)
    cache.put("a", 1, weight=2)
    cache.put("b", 2, weight=2)
    cache.get("a")
    cache.put("c", 3, weight=2)
    assert (evicted, cache.weight) == ([2], 4)


def test_a_new_value_pushes_out_those_long_unused(monkeypatch):
    cache, now = caching.BoundedCache(100), 0
    monkeypatch.setattr(caching.time, "monotonic", lambda: now)
    cache.put("ended job", 1)
    cache.put("running job", 2)
    now = 500
    cache.get("running job")
    now = 700
    cache.put("new job", 3)
    assert (cache.get("ended job"), cache.get("running job")) == (None, 2)


def test_only_the_thread_that_fills_a_cache_shrinks_it():
    evicted_by = []
    cache = BoundedCache(10_000, lambda value: evicted_by.append(threading.get_ident()))
    with ThreadPoolExecutor(1) as worker:
        owner = worker.submit(threading.get_ident).result()
        worker.submit(lambda: [cache.put(key, key) for key in range(4)]).result()
        caching.shrink_caches(0.5)
        assert len(cache) == 4
        assert worker.submit(cache.get, 3).result() == 3
    assert evicted_by == [owner, owner]


def test_what_has_not_lasted_goes_first_unless_it_may_yet_be_needed(monkeypatch):
    now = 0
    monkeypatch.setattr(caching.time, "monotonic", lambda: now)
    derived, totals = caches = BoundedCache(10_000), BoundedCache(10_000, patience=90)
    for now in 0, 10, 60:
        for cache, key in product(caches, ["steady", *range(7)] if now < 60 else ["steady"]):
            cache.put(key, now, 1000)
    now = 70
    caching.shrink_caches(0.5)
    assert [(len(cache), cache.get("steady")) for cache in caches] == [(4, 60)] * 2
    finish(caching.forgetting_passed())
    assert (len(derived), len(totals)) == (2, 4)
    now = 120
    finish(caching.forgetting_passed())
    assert (len(derived), len(totals), totals.get("steady")) == (1, 2, 60)


def test_what_is_in_steady_use_can_be_spared(monkeypatch):
    now = 0
    monkeypatch.setattr(caching.time, "monotonic", lambda: now)
    cache = BoundedCache(10_000)
    for now in range(0, 300, 10):
        cache.put("steady", now, 5000)
        cache.put("ended" if now < 100 else now, now, 100)
    now = 295
    caching.shrink_caches(0.1, spare_steady=True)
    assert (len(cache), cache.get("steady")) == (1, 290)


def test_a_cache_for_which_no_time_is_left_shrinks_when_it_is_next_used():
    cache = BoundedCache(10_000)
    for key in range(4):
        cache.put(key, key)
    caching.shrink_caches(0.5, seconds=0)
    assert (len(cache), cache.get(3), len(cache)) == (4, 3, 2)


def test_a_few_totals_outlast_any_shortage():
    totals = BoundedCache(10_000, patience=90)
    totals.put("work", 10)
    caching.shrink_caches(0)
    assert totals.get("work") == 10


def test_a_layout_has_not_recurred_because_a_queue_gave_its_message_back(monkeypatch):
    def scope(name, at):
        return bytes(metrics(gauge(name, point(1, at))).parts[0][1].encode())

    recogniser, now = Recogniser(), 0
    monkeypatch.setattr(caching.time, "monotonic", lambda: now)
    for now in 0, 10:
        recogniser.decode(scope("steady", 1 + now))
        recogniser.decode(scope("queued", 1))
    now = 11
    finish(caching.forgetting_passed())
    assert recogniser.recognise(scope("steady", 20))
    assert not recogniser.recognise(scope("queued", 1))
