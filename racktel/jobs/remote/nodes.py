"""The question behind `jobs nodes`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from racktel.jobs.nodes.model import NodeHealth, NodeVerdict
from racktel.jobs.remote.question import Question

if TYPE_CHECKING:
    from racktel.jobs.store import JobStore


@dataclass(frozen=True, kw_only=True)
class WhichNodes(Question[list[NodeHealth]]):
    name = "nodes"
    hosts: tuple[str, ...] = ()
    verdicts: tuple[NodeVerdict, ...] = ()

    def answer(self, store: "JobStore") -> list[NodeHealth]:
        return store.nodes(self.filter, hosts=self.hosts, verdicts=self.verdicts)
