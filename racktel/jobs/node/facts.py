"""What Slurm's environment variables say about a job on this node."""

import contextlib
import pwd
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from racktel.model.hostlist import expand_hosts

MAX_LABEL = 256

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
    gpus: list[int] = field(default_factory=list)
    sluid: str = ""

    def complete_from(self, other: "Facts") -> None:
        self.labels = other.labels | self.labels
        self.cpus = self.cpus or other.cpus
        self.gpus = self.gpus or other.gpus
        self.sluid = self.sluid or other.sluid


def label_text(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text[:MAX_LABEL]).strip()


def facts_from(environment: Mapping[str, str], labels: Mapping[str, str | None] = {}) -> Facts:
    """From Slurm's variables; `labels` win over them."""
    found = {k: labels.get(k) or environment.get(name, "") for k, name in _LABEL_VARIABLES.items()}
    if not found["user"] and found["uid"].isdecimal():
        with contextlib.suppress(KeyError, OverflowError, ValueError):
            found["user"] = pwd.getpwuid(int(found["uid"])).pw_name
    gpus = environment.get("SLURM_JOB_GPUS", "").split(",")[:256]
    return Facts(
        {key: text for key, value in found.items() if (text := label_text(value))},
        _cpus_here(environment),
        [int(gpu) for gpu in gpus if re.fullmatch(r"[0-9]{1,4}", gpu)],
        label_text(environment.get("SLURM_JOB_SLUID", "")),
    )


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
