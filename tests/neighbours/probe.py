"""Prints the CPU seconds that a tier uses during each probe: probe.py PID PORT

It is a process of its own, since a thread would also wait for whoever builds a large request.
"""

import sys
import time
from http.client import HTTPConnection


def main(pid, port):
    clock = (~pid << 3) | 2  # what clock_getcpuclockid gives
    while True:
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        used, began = time.clock_gettime(clock), time.monotonic()
        connection.request("GET", "/live")
        assert connection.getresponse().status == 200
        # Two busy threads use more CPU than time passes.
        print(min(time.clock_gettime(clock) - used, time.monotonic() - began), flush=True)
        connection.close()
        time.sleep(0.1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
