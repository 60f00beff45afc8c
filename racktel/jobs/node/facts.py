"""What Slurm's environment variables say about a job on this node."""

import contextlib
import pwd
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from racktel.model.hostlist import expand_hosts

MAX_LABEL = 256
_MAX_GPUS = 256

_LABEL_VARIABLES = {
    "user": "SLURM_JOB_USER",
    "uid": "SLURM_JOB_UID",
    "account": "SLURM_JOB_ACCOUNT",
    "queue": "SLURM_JOB_PARTITION",
    "name": "SLURM_JOB_NAME",
}


@dataclass
class Facts:
    """What the scheduler says about a job."""

    labels: dict[str, str] = field(default_factory=dict)
    cpus: int = 0  # on this node; 0 is unknown
    gpus: list[int] = field(default_factory=list)  # by Slurm's own numbers
    sluid: str = ""
    gpu_uuids: list[str] = field(default_factory=list)
    lists_gpus: bool = False  # Slurm has spoken, so naming no GPU means that it has none
    restarts: int = 0
    exit: tuple[int, int] | None = None  # status and signal
    nodes: int = 0  # of the whole job; 0 is unknown

    def complete_from(self, other: "Facts") -> None:
        self.labels = other.labels | self.labels
        self.cpus = self.cpus or other.cpus
        self.gpus = self.gpus or other.gpus
        self.gpu_uuids = self.gpu_uuids or other.gpu_uuids
        self.lists_gpus |= other.lists_gpus
        self.restarts = max(self.restarts, other.restarts)
        self.nodes = max(self.nodes, other.nodes)
        self.exit = self.exit or other.exit
        self.sluid = self.sluid or other.sluid


def label_text(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text[:MAX_LABEL]).strip()


def facts_from(environment: Mapping[str, str], labels: Mapping[str, str | None] = {}) -> Facts:
    """From Slurm's variables; `labels` win over them."""
    found = {k: labels.get(k) or environment.get(name, "") for k, name in _LABEL_VARIABLES.items()}
    if not found["user"] and found["uid"].isdecimal():
        with contextlib.suppress(KeyError, OverflowError, ValueError):
            found["user"] = pwd.getpwuid(int(found["uid"])).pw_name
    gpus = environment.get("SLURM_JOB_GPUS", "").split(",")[:_MAX_GPUS]
    visible = environment.get("CUDA_VISIBLE_DEVICES", "").split(",")[:_MAX_GPUS]
    ending = re.fullmatch(r"([0-9]{1,3}):([0-9]{1,3})", environment.get("SLURM_JOB_EXIT_CODE2", ""))
    restarts = environment.get("SLURM_JOB_RESTART_COUNT") or environment.get(
        "SLURM_RESTART_COUNT", ""
    )
    nodes = environment.get("SLURM_JOB_NUM_NODES", "")
    return Facts(
        {key: text for key, value in found.items() if (text := label_text(value))},
        _cpus_here(environment),
        [int(gpu) for gpu in gpus if re.fullmatch(r"[0-9]{1,4}", gpu)],
        label_text(environment.get("SLURM_JOB_SLUID", "")),
        [name for name in visible if re.fullmatch(r"(GPU|MIG)-[\w/-]{1,80}", name, re.ASCII)],
        any(name.startswith("SLURM_JOB_") for name in environment),
        int(restarts) if re.fullmatch(r"[0-9]{1,6}", restarts) else 0,
        (int(ending[1]), int(ending[2])) if ending else None,
        int(nodes) if re.fullmatch(r"[0-9]{1,6}", nodes) else 0,
    )


def facts_of_process(environment: Mapping[str, str]) -> Facts:
    """From a process of the job. One that `srun` began has the first node's GPU numbers."""
    own = dict(environment)
    if "SLURM_STEP_ID" in own:
        own["SLURM_JOB_GPUS"] = own.get("SLURM_STEP_GPUS", "")
    else:
        own.setdefault("SLURM_JOB_CPUS_PER_NODE", own.get("SLURM_CPUS_ON_NODE", ""))
    facts = facts_from(own)
    facts.lists_gpus, facts.exit = "SLURM_JOB_ID" in own, None
    return facts


def _cpus_here(environment: Mapping[str, str]) -> int:
    """`56(x2),28` has a count for each host of the node list."""
    listed = environment.get("SLURM_JOB_CPUS_PER_NODE", "")
    runs = re.findall(r"([0-9]{1,6})(?:\(x([0-9]{1,6})\))?", listed)
    if len({count for count, _ in runs}) <= 1:
        return int(runs[0][0]) if runs else 0
    try:
        hosts = environment.get("SLURM_JOB_NODELIST") or environment.get("SLURM_NODELIST", "")
        place = expand_hosts(hosts).index(environment.get("SLURMD_NODENAME", ""))
    except ValueError:
        return 0
    for count, repeats in runs:
        if (place := place - int(repeats or 1)) < 0:
            return int(count)
    return 0
