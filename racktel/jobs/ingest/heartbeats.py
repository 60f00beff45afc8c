"""Notes when each host's own node tier was last heard."""

import time

from racktel.caching import BoundedCache
from racktel.jobs.identity import is_nodes_own, short_host, storable
from racktel.model.batch import Batch
from racktel.model.resource import CLUSTER, HOST, SIMULATED, Resource

_MAX_HOSTS = 100_000


class Heartbeats:
    def __init__(self) -> None:
        self._heard: dict[tuple[str, str], float] = {}
        self._hosts: BoundedCache[Resource, tuple[str, str]] = BoundedCache(16 * 2**20)

    def note(self, batch: Batch) -> None:
        now = time.time()
        for resource, _ in batch.parts:
            who = self._hosts.get(resource) or self._hosts.put(
                resource, _whose(resource), 200 + len(resource.encoded)
            )
            if who[0] and len(self._heard) < _MAX_HOSTS:
                self._heard[who] = now

    def take(self) -> dict[tuple[str, str], float]:
        """By host and cluster, since the last call."""
        heard, self._heard = self._heard, {}
        return heard


def _whose(resource: Resource) -> tuple[str, str]:
    given = resource.attributes
    if is_nodes_own(given) and not given.get(SIMULATED):
        return short_host(given.get(HOST, "")), storable(given.get(CLUSTER, ""))
    return "", ""
