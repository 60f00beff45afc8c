"""Publish metrics from any Python program, in DAOS's shared-memory format.

with Publisher(job="ior-42") as publisher:
    written = publisher.counter("io/bytes_written")
    written.add(4096)
"""

from racktel.shm.instruments import Counter, Gauge, Histogram
from racktel.shm.publisher import Publisher

__all__ = ["Counter", "Gauge", "Histogram", "Publisher"]
