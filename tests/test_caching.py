from racktel import caching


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
