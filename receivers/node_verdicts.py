"""Gives each node's verdict as a metric."""

import os

from racktel.api import (
    Absent,
    BlockingCalls,
    Context,
    Duration,
    Metric,
    Readings,
    Secret,
    Source,
    SourceSettings,
    setting,
)
from racktel.jobs.nodes.model import NodeHealth
from racktel.jobs.store import JobStore
from racktel.model.resource import HOST

# The host is a label, not a resource: a resource would tell that the host is alive.
_NODE = "cluster, host, simulated"
VERDICT = Metric.gauge(
    "racktel.node.verdict",
    "",
    "1 for the node's verdict: `faulty`, `slow`, `unknown` or `ok`",
    labels=f"{_NODE}, verdict",
    integer=True,
)
SPEED = Metric.gauge("racktel.node.speed", "1", "Of a slow node, against its peers", labels=_NODE)


class NodeVerdictsSettings(SourceSettings):
    collection_interval: Duration = setting("How often to rank the nodes.", default=Duration(120))
    url: Secret = setting("The job store, as for the `job_store` exporter.", default=Secret())


class NodeVerdictsSource(Source[NodeVerdictsSettings]):
    """What [`racktel jobs nodes`](nodes.md) says of each node. Run it beside the job store."""

    metrics = VERDICT, SPEED

    def __init__(self, settings: NodeVerdictsSettings, context: Context) -> None:
        super().__init__(settings, context)
        # The tier's own host is no node, and the job store would take it for one.
        self.attributes = {HOST: ""}
        self._store = JobStore(settings.url.reveal(), create=False)
        self._calls = BlockingCalls("the job store does not answer")

    def _rank(self) -> list[NodeHealth]:
        database = self._store.database
        if database.is_sqlite and not os.path.exists(database.name):
            raise Absent(f"there is no job store at {database.name}")
        return self._store.nodes()

    async def collect(self, readings: Readings) -> None:
        for node in await self._calls.run(self._rank):
            labels = {"host": node.host} | ({"cluster": node.cluster} if node.cluster else {})
            labels |= {"simulated": "true"} if node.simulated else {}
            readings.add(VERDICT, 1, verdict=node.verdict.value, **labels)
            readings.add(SPEED, node.speed, **labels)

    async def close(self) -> None:
        self._calls.close()
        self._store.close()
