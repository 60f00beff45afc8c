import subprocess
import sys

# In a process of its own, since it changes how the interpreter collects.
GROWING = """
import gc, weakref
from racktel.system import heap

class Thing:
    pass

heap._LONG_SECONDS = 0
heap.keep_collections_short()
plain, cyclic = Thing(), Thing()
cyclic.itself = cyclic
watched = weakref.ref(plain), weakref.ref(cyclic)
series, most = [], 0
for _ in range(20):
    series += [Thing() for _ in range(50_000)]
    most = max(most, len(gc.get_objects()))
del plain, cyclic
heap.give_back()
print(most, *(one() is None for one in watched))
heap.collect_all()
print(watched[1]() is None)
"""
REPLACING = """
import gc
from racktel.system import heap

heap._LONG_SECONDS = 0
series, most = [[[] for _ in range(1000)] for _ in range(400)], 0
heap.keep_collections_short()
heap.give_back()
for place in range(400):
    series[place] = [[] for _ in range(1000)]
    heap.note_new(1000 * 400)
    most = max(most, len(gc.get_objects()))
print(most)
"""


def test_a_collection_does_not_visit_all_series_and_frozen_garbage_is_freed_in_the_end():
    done = subprocess.run([sys.executable, "-c", GROWING], capture_output=True, text=True)
    most, *freed = done.stdout.split()
    assert int(most) < 150_000 and freed == ["True", "False", "True"], done.stderr


def test_series_that_replace_others_do_not_pile_up_for_one_collection():
    done = subprocess.run([sys.executable, "-c", REPLACING], capture_output=True, text=True)
    assert int(done.stdout) < 150_000, done.stderr
