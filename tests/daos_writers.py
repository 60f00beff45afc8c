"""Writers in processes of their own: `python -m tests.daos_writers hold|swarm ...`."""

import os
import sys
import time

from racktel.shm import Publisher, sysv
from racktel.shm.format import NodeType
from racktel.shm.segment import SegmentWriter

POOL = "0a1b2c3d-0000-4000-8000-000000000001"
POOL_KEYS = 0x7000_0000


def hold():
    """A client laid out as DAOS's, with no job in memory. It adds each number read from stdin."""
    pid = os.getpid()
    root, pool = SegmentWriter(pid, str(pid)), SegmentWriter(POOL_KEYS + pid, POOL, 16080)
    root.words[root.metric(["started_at"], NodeType.TIMESTAMP).value] = int(time.time())
    written = pool.metric(["xferred", "update"], NodeType.COUNTER).value
    link = root.link(["pool", POOL], pool.key)
    print(flush=True)
    for line in sys.stdin:
        if line.strip() == "prune":  # what a 2.6 agent does to a running client
            pool.remove()
            root.words[link.value] = 0
            root.remove()
        else:
            pool.words[written] += int(line)
        print(flush=True)


def swarm(count):
    """Writer n counts n bytes and exits at once."""
    for number in range(1, count + 1):
        while len(sysv.parse_listing(sysv.read_listing())) >= sysv.segment_limit() - 1:
            time.sleep(0.02)
        if not os.fork():
            Publisher("swarm", retain=True).counter(f"pool/{POOL}/xferred/update").add(number)
            os._exit(0)
        assert os.wait()[1] == 0


if __name__ == "__main__":
    swarm(int(sys.argv[2])) if sys.argv[1] == "swarm" else hold()
