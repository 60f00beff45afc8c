"""A cluster's nodes and queues, from sinfo and squeue."""

import asyncio
import os
import re
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from racktel.api import Absent, Metric, RacktelError, Readings
from racktel.jobs.ingest import scheduler_state
from racktel.model import resource as keys
from racktel.model.attributes import Value

from .programs import output_of

MAX_REASON = 200


def _count(name: str, unit: str, description: str, labels: str) -> Metric:
    return Metric.gauge(name, unit, description, labels=labels, integer=True)


NODES = _count("slurm.cluster.nodes", "{node}", "Nodes by state", "state")
QUEUE_NODES = _count("slurm.queue.nodes", "{node}", "A queue's nodes by state", "queue, state")
OUT_SINCE = Metric.gauge(
    "slurm.node.reason_time",
    "s",
    "When a node was drained or set down, and why",
    labels="node, state, reason",
)
JOBS = _count("slurm.queue.jobs", "{job}", "Jobs and array tasks by state", "queue, state")
JOB_CPUS = _count("slurm.queue.job_cpus", "{cpu}", "CPUs that they have or ask for", "queue, state")
PENDING = _count("slurm.queue.pending_jobs", "{job}", "Why jobs wait", "queue, reason")
LONGEST_WAIT = Metric.gauge(
    "slurm.queue.longest_wait", "s", "Since its oldest pending job was submitted", labels="queue"
)
METRICS = (
    NODES,
    QUEUE_NODES,
    OUT_SINCE,
    *scheduler_state.ALL,
    JOBS,
    JOB_CPUS,
    PENDING,
    LONGEST_WAIT,
)

_NODE_FIELDS = "%N", "%R", "%T", "%C", "%G", "%H", "%E"
_JOB_FIELDS = "%P", "%T", "%C", "%V", "%r"
# Given as 0 where no node or job has them, so that a graph falls instead of ending.
_NODE_STATES = "allocated", "mixed", "idle", "draining", "drained", "down"
_JOB_STATES = "pending", "running"
_CPU_STATES = "allocated", "idle", "unavailable"
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,()]+)?:(\d+)(?=[(,]|$)")


class _Node(NamedTuple):
    state: str
    cpus: tuple[int, ...]  # by _CPU_STATES
    gpus: int
    since: str
    reason: str


class ClusterState:
    """A target of its own, so that slurmctld and slurmdbd each fail alone."""

    attributes: Mapping[str, Value] = {}

    def __init__(self, sacct: str, cluster: str) -> None:
        """`cluster` is empty for the local one."""
        self.name = f"state of {cluster}" if cluster else "state"
        self._sacct, self._cluster = sacct, cluster
        self._choice = f"--clusters={cluster}" if cluster else "--local"

    async def collect(self, readings: Readings) -> None:
        sinfo, squeue = self._program("sinfo"), self._program("squeue")
        self._cluster = self._cluster or await self._local_name()
        mark = f"<{secrets.token_hex(4)}>"  # a reason may hold any character
        options = "--all", "--noheader", self._choice
        nodes = await output_of(sinfo, (*options, "--Node", _format(_NODE_FIELDS, mark)))
        # Beyond four digits, a count of CPUs would be shortened to such as 10K.
        more = "--noconvert", "--array", _format(_JOB_FIELDS, mark)
        jobs = await output_of(squeue, (*options, *more))
        by_queue = await asyncio.to_thread(_nodes_by_queue, nodes, mark)
        work = await asyncio.to_thread(_Work, jobs, mark)
        about = readings.about({keys.CLUSTER: self._cluster, scheduler_state.SCHEDULER: "slurm"})
        _add_nodes(about, by_queue)
        work.add_to(about, [*by_queue])

    def _program(self, name: str) -> str:
        """Beside sacct, so that all are of one installation."""
        sacct = shutil.which(self._sacct)
        if not (sacct and (found := shutil.which(name, path=os.path.dirname(sacct) or "."))):
            raise Absent(f"there is no {name} beside {self._sacct}")
        return found

    async def _local_name(self) -> str:
        settings = await output_of(self._program("scontrol"), ("show", "config"))
        if found := re.search(r"^ClusterName\s*=\s*(\S+)", settings, re.MULTILINE):
            return found[1]
        raise RacktelError("`scontrol show config` names no cluster")


def _format(fields: tuple[str, ...], mark: str) -> str:
    return f"--format={mark}{mark.join(fields)}{mark}"


def _rows(output: str, mark: str, width: int) -> Iterator[list[str]]:
    """What stands between the rows, such as a line that names the cluster, is passed over."""
    cells = output.split(mark)[1:]
    if len(cells) % (width + 1):
        raise RacktelError("Slurm's answer ends within a row")
    return (cells[first : first + width] for first in range(0, len(cells), width + 1))


def _first_word(text: str) -> str:
    """States end in marks such as `*` and `~`, and reasons in lists of nodes."""
    return re.split(r"\W", text.strip()[:40], maxsplit=1)[0]


def _nodes_by_queue(output: str, mark: str) -> dict[str, dict[str, _Node]]:
    queues: dict[str, dict[str, _Node]] = {}
    for name, queue, state, cpus, gres, since, reason in _rows(output, mark, len(_NODE_FIELDS)):
        if not re.fullmatch(r"\d+(/\d+){3}", cpus):
            raise RacktelError(f"sinfo gives the CPUs of {name[:80]} as `{cpus[:80]}`")
        own = queues.setdefault(queue, {})
        if name and name != "n/a":  # a queue with no nodes has a row too
            counts = tuple(map(int, cpus.split("/")[:3]))
            gpus = sum(map(int, _GPUS.findall(gres)))
            why = "" if reason == "none" else " ".join(reason.split())[:MAX_REASON]
            own[name] = _Node(_first_word(state).lower(), counts, gpus, since, why)
    return queues


def _add_nodes(readings: Readings, by_queue: dict[str, dict[str, _Node]]) -> None:
    every = {name: node for nodes in by_queue.values() for name, node in nodes.items()}
    for queue, nodes in ("", every), *sorted(by_queue.items()):
        of_cluster, of_queue = (
            (NODES, *scheduler_state.OF_CLUSTER),
            (QUEUE_NODES, *scheduler_state.OF_QUEUE),
        )
        by_state, cpus, gpus = of_queue if queue else of_cluster
        states = Counter(node.state for node in nodes.values())
        for state in sorted({*_NODE_STATES, *states}):
            readings.add(by_state, states[state], queue=queue, state=state)
        for place, state in enumerate(_CPU_STATES):
            count = sum(node.cpus[place] for node in nodes.values())
            readings.add(cpus, count, queue=queue, state=state)
        total = sum(node.gpus for node in nodes.values())
        out = sum(node.gpus for node in nodes.values() if not any(node.cpus[:2]))
        for state, count in (("in_service", total - out), ("unavailable", out)) if total else ():
            readings.add(gpus, count, queue=queue, state=state)
    for name, node in sorted(every.items()):
        if node.reason:
            since = float(node.since) if node.since.isdecimal() else float("nan")
            readings.add(OUT_SINCE, since, node=name, state=node.state, reason=node.reason)


class _Work:
    """A job that waits in several queues counts in each."""

    def __init__(self, output: str, mark: str) -> None:
        self._jobs, self._cpus, self._reasons = (Counter[tuple[str, str]]() for _ in range(3))
        self._oldest: dict[str, int] = {}
        # An array's tasks are alike, and may be most of the rows.
        alike = Counter(map(tuple, _rows(output, mark, len(_JOB_FIELDS))))
        for (queues, shown_state, cpus, submitted, reason), count in alike.items():
            if not cpus.isdecimal():
                raise RacktelError(f"squeue gives a job's CPUs as `{cpus[:80]}`")
            state = _first_word(shown_state).lower()
            for queue in queues.split(","):
                self._jobs[queue, state] += count
                self._cpus[queue, state] += count * int(cpus)
                if state == "pending":
                    self._reasons[queue, _first_word(reason)] += count
                    if submitted.isdecimal():
                        self._oldest[queue] = min(self._oldest.get(queue, 2**62), int(submitted))

    def add_to(self, readings: Readings, queues: list[str]) -> None:
        usual = ((queue, state) for queue in queues for state in _JOB_STATES)
        for queue, state in sorted({*usual, *self._jobs}):
            readings.add(JOBS, self._jobs[queue, state], queue=queue, state=state)
            readings.add(JOB_CPUS, self._cpus[queue, state], queue=queue, state=state)
        for (queue, reason), count in sorted(self._reasons.items()):
            readings.add(PENDING, count, queue=queue, reason=reason)
        for queue, submitted in sorted(self._oldest.items()):
            readings.add(LONGEST_WAIT, max(readings.time_ns / 1e9 - submitted, 0), queue=queue)
