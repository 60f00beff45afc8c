"""Drains a faulty node in Slurm. Whatever is in doubt, it leaves the node alone."""

import asyncio
import contextlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from racktel.errors import RacktelError, describe
from racktel.jobs.identity import short_host
from racktel.jobs.model import JobFilter
from racktel.jobs.nodes.model import NodeHealth, NodeVerdict
from racktel.jobs.records import same_cluster
from racktel.jobs.remote.nodes import WhichNodes
from racktel.jobs.remote.question import JobSource
from racktel.jobs.reports.text import printable
from racktel.system.commands import run_command
from racktel.system.state_files import make_folder, write_atomically

MARK = "racktel: "  # begins the reason of every drain of ours
_LONGEST_REASON = 200
_SLURM_SECONDS = 10
_MAX_OUTPUT_BYTES = 64 * 2**20
# Any other state, or sign after one, such as a pending reboot's, is somebody's decision.
_IN_SERVICE = re.compile(r"(idle|allocated|mixed|completing|planned|reserved)[+*-]?")


@dataclass(frozen=True)
class DrainPolicy:
    is_on: bool
    limit: int
    verdicts: tuple[NodeVerdict, ...]


class _SlurmNode(NamedTuple):
    name: str
    state: str
    reason: str

    @property
    def is_in_service(self) -> bool:
        return bool(_IN_SERVICE.fullmatch(self.state)) and self.reason in ("", "none")


class _LastOut(msgspec.Struct):
    """When the node was last seen drained, with its fault known."""

    time: float
    version: int = 1


class NodeCheck:
    """`folder` keeps what tells that an administrator has put the node back."""

    def __init__(
        self, source: JobSource, node: str, cluster: str, policy: DrainPolicy, folder: Path
    ) -> None:
        self._source, self._host, self._cluster = source, short_host(node), cluster
        self._policy = policy
        self._note = folder / f"health-check-{self._host.replace('/', '_')}.json"

    def run(self) -> tuple[str, bool]:
        """What it found and did, and whether that is news. Raises RacktelError."""
        found = self._source.ask(WhichNodes(hosts=(self._host,)))
        if not self._cluster and any(self._is_ill(one) and one.cluster for one in found):
            self._cluster = _cluster_name()  # another cluster may have a node of this name
        own = next((one for one in found if same_cluster(one.cluster, self._cluster)), None)
        if own is None:
            where = f" in the cluster {self._cluster}" * bool(self._cluster)
            return f"Nothing is known of {self._host}{where}.", bool(found)
        said = f"{self._host} is {own.verdict}. {own.evidence}"
        if own.verdict not in self._policy.verdicts:
            return printable(said), self._is_ill(own)
        return printable(f"{said} {self._act(own)}"), True

    @staticmethod
    def _is_ill(node: NodeHealth) -> bool:
        return node.verdict in (NodeVerdict.FAULTY, NodeVerdict.SLOW)

    def _act(self, own: NodeHealth) -> str:
        if not self._policy.is_on:
            return "Not drained, since RACKTEL_DRAIN is not set."
        question = WhichNodes(
            filter=JobFilter(cluster=self._cluster), verdicts=self._policy.verdicts
        )
        ill = {one.host for one in self._source.ask(question)}
        nodes = _slurm_nodes()  # last, so that an administrator has the least time to come between
        if (node := nodes.get(self._host)) is None:
            return "Not drained: Slurm has no such node in any partition."
        if not node.is_in_service:
            if node.state.startswith(("drain", "fail")):  # from others it may return by itself
                self._note_out()
            return f"Left as it is: Slurm has it {node.state} ({node.reason})."
        if (own.since or 0) <= self._last_out():
            return "Not drained: it was put back in service with this fault."
        if self._host not in ill:
            return "Not drained until the list of all nodes says so too."
        # All nodes check at once, so those that are about to drain themselves count as well.
        drained = {host for host, one in nodes.items() if one.reason.startswith(MARK)}
        waiting = {host for host in ill & nodes.keys() if nodes[host].is_in_service}
        if len(drained | waiting) > self._policy.limit:
            return (
                f"Not drained: {len(drained):,} drained and {len(waiting):,} more to drain are "
                f"over the limit of {self._policy.limit:,}."
            )
        reason = printable(f"{MARK}{own.verdict}: {own.evidence}").replace('"', "'")
        changes = f"NodeName={node.name}", "State=DRAIN", f"Reason={reason[:_LONGEST_REASON]}"
        _slurm("scontrol", "update", *changes)
        self._note_out()
        return "Drained."

    def _last_out(self) -> float:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._note.read_bytes(), type=_LastOut).time
        return -1.0

    def _note_out(self) -> None:
        try:
            make_folder(self._note.parent, 0o755)
            write_atomically(self._note, msgspec.json.encode(_LastOut(time.time())))
        except OSError as error:
            raise RacktelError(
                f"{self._host} is out of service, but will be drained again if it is resumed with "
                f"this fault: cannot write {self._note}: {describe(error)}"
            ) from None


def _slurm_nodes() -> dict[str, _SlurmNode]:
    lines = _slurm("sinfo", "--all", "--local", "--noheader", "--Node", "--format=%N|%T|%E")
    rows = (line.split("|", 2) for line in lines.splitlines() if line.count("|") >= 2)
    return {short_host(name): _SlurmNode(name, state, why.strip()) for name, state, why in rows}


def _cluster_name() -> str:
    found = re.search(r"^ClusterName\s*= *(\S+)", _slurm("scontrol", "show", "config"), re.M)
    if not found:
        raise RacktelError("Slurm does not say its cluster's name; set RACKTEL_CLUSTER_NAME")
    return found[1]


def _slurm(*command: str) -> str:
    # These would narrow the answer, and so hide drained nodes from the limit.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SINFO_")}
    running = run_command(
        command, max_bytes=_MAX_OUTPUT_BYTES, seconds=_SLURM_SECONDS, environment=environment
    )
    try:
        ran = asyncio.run(running)
    except OSError as error:
        raise RacktelError(f"cannot run {command[0]}: {describe(error)}") from None
    if ran.status:
        cause = " ".join(ran.stderr[-500:].split())
        raise RacktelError(f"{command[0]} ended with status {ran.status}: {cause}")
    return ran.stdout
