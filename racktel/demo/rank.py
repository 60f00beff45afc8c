"""One process of a simulated job: `python -m racktel.demo.rank JOB KEY_OFFSET`."""

import random
import signal
import sys
import time

from racktel.demo.daos_client import SimulatedClient
from racktel.shm import Publisher


def main(job: str, key_offset: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that the segment is removed
    with Publisher(job, key_offset=key_offset) as publisher:
        client = SimulatedClient(publisher)
        while True:
            client.calls["OPEN"].add()
            for _ in range(random.randint(10, 30)):
                size = random.choice((4096, 2**20, 2**20, 2**22))
                latency = int(random.lognormvariate(0, 0.3) * (80 + size / 3000))
                client.transfer(random.choice(("WRITE", "WRITE", "READ")), size, latency)
            time.sleep(0.2)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
