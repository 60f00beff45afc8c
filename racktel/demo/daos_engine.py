"""A simulated DAOS engine, in real shared memory: `python -m racktel.demo.daos_engine RANK`.

A second argument is added to the segment's key, to keep it apart from a real engine's.
"""

import random
import signal
import sys
import time

from racktel.demo.daos_client import POOL
from racktel.shm.format import (
    ENGINE_KEY,
    STATS_MAX,
    STATS_MIN,
    STATS_SAMPLES,
    STATS_SQUARES,
    STATS_SUM,
    NodeType,
)
from racktel.shm.segment import SegmentWriter, Slots

_TARGETS = 4
_SIZES = {"4KB": 4096, "1MB": 2**20}
_CAPACITIES = {"scm": 2**34, "nvme": 2**40}  # of one target


class SimulatedEngine:
    def __init__(self, segment: SegmentWriter, rank: int) -> None:
        self._segment = segment
        self._slots: dict[str, Slots] = {}
        for path in "started_at", "servicing_at":
            self._set(path, int(time.time()), NodeType.TIMESTAMP)
        self._set("rank", rank)
        self._add("events/dead_ranks", 0)
        service = {"total_ranks": 1, "degraded_ranks": 0, "open_pool_handles": 3}
        service["draining_targets"] = 0
        for name, value in (service | {"total_targets": _TARGETS, "disabled_targets": 0}).items():
            self._set(f"pool/{POOL}/svc/{name}", value)
        for target in range(_TARGETS):
            self._set(f"mem/total_mem/xs_{target}", 400 * 2**20)
            self._add(f"net/ofi+tcp/req_timeout/ctx_{target}", 0)
            self._add(f"pool/{POOL}/ops/migrate/tgt_{target}", 0)
            self._add(f"pool/{POOL}/resent/tgt_{target}", 0)
            for tier, capacity in _CAPACITIES.items():
                self._set(f"pool/{POOL}/vos_space/{tier}_total/tgt_{target}", capacity)
                self._set(f"pool/{POOL}/vos_space/{tier}_used/tgt_{target}", capacity // 3)

    def serve(self) -> None:
        """Count one request of each kind on each target."""
        for target in range(_TARGETS):
            for call in "fetch", "update":
                name, size = random.choice(list(_SIZES.items()))
                self._add(f"pool/{POOL}/ops/{call}/tgt_{target}", 1)
                self._add(f"pool/{POOL}/xferred/{call}/tgt_{target}", size)
                self._sample(f"io/ops/{call}/active/tgt_{target}", random.randint(0, 4))
                microseconds = int(random.lognormvariate(0, 0.3) * (40 + size / 4000))
                self._sample(f"io/latency/{call}/{name}/tgt_{target}", microseconds)

    def _slots_of(self, path: str, kind: NodeType) -> Slots:
        if path not in self._slots:
            self._slots[path] = self._segment.metric(path.split("/"), kind, "Simulated")
        return self._slots[path]

    def _set(self, path: str, value: int, kind: NodeType = NodeType.GAUGE) -> None:
        self._segment.words[self._slots_of(path, kind).value] = value

    def _add(self, path: str, amount: int) -> None:
        self._segment.words[self._slots_of(path, NodeType.COUNTER).value] += amount

    def _sample(self, path: str, value: int) -> None:
        self._set(path, value, NodeType.STATS_GAUGE)
        words, stats = self._segment.words, self._slots[path].stats
        words[stats + STATS_MIN] = min(value, words[stats + STATS_MIN] or value)
        words[stats + STATS_MAX] = max(value, words[stats + STATS_MAX])
        words[stats + STATS_SUM] += value
        self._segment.doubles[stats + STATS_SQUARES] += value * value
        words[stats + STATS_SAMPLES] += 1


def main(rank: int, key_offset: int = 0) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that the segment is removed
    segment = SegmentWriter(ENGINE_KEY + key_offset, "ID: 0")
    try:
        engine = SimulatedEngine(segment, rank)
        while True:
            for _ in range(random.randint(5, 15)):
                engine.serve()
            time.sleep(0.5)
    finally:
        segment.remove()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
