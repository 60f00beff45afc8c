"""The notes that a prolog and an epilog leave for the collector.

Each is a file that never changes, so a hook waits for nobody and a collector that was down finds
them later. A note holds the node's CPU time at that moment, which makes short jobs exact.
"""

import contextlib
import json
import os
import pwd
import re
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from racktel.errors import BadData
from racktel.paths import state_directory

FORMAT = 1
KEPT_NOTES = 2000
MAX_NOTE_BYTES = 64 * 2**10
MAX_LABEL = 256
JOB_ID = re.compile(r"[\w.+:@\[\]-]{1,79}", re.ASCII)
NOTE_NAME = re.compile(r"(\d{19})-(begin|end)-(.+)\.json")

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


@dataclass
class Note:
    kind: str  # begin or end
    job: str
    time: float
    boot: str
    node_cpu: float | None
    facts: Facts


def default_folder() -> Path:
    return state_directory() / "job-notes"


def node_cpu_seconds(root: Path = Path("/")) -> float | None:
    """The time that all CPUs have been busy since the boot."""
    try:
        with open(root / "proc/stat", "rb") as file:
            user, nice, system, _, _, irq, softirq = map(int, file.readline().split()[1:8])
    except (OSError, ValueError):
        return None
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def boot_id(root: Path = Path("/")) -> str:
    try:
        return (root / "proc/sys/kernel/random/boot_id").read_text().strip()
    except (OSError, ValueError):
        return ""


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
    from racktel.hostlist import expand_hosts

    try:
        hosts = environment.get("SLURM_JOB_NODELIST") or environment.get("SLURM_NODELIST", "")
        place = expand_hosts(hosts).index(environment.get("SLURMD_NODENAME", ""))
    except ValueError:
        return 0
    for count, repeats in runs:
        if (place := place - int(repeats or 1)) < 0:
            return int(count)
    return 0


def leave_note(folder: Path, kind: str, job: str, facts: Facts) -> None:
    """Raises BadData or OSError."""
    if not JOB_ID.fullmatch(job) or job == "-":
        raise BadData(
            f"`{label_text(job)[:80]}` is not a job id: 1 to 79 letters, digits or .+:@[]_-"
        )
    now_ns, cpu = time.time_ns(), node_cpu_seconds()
    if cpu is not None and kind == "end":
        cpu -= time.process_time()  # starting this hook was not the job's work
    note = {"format": FORMAT} | asdict(Note(kind, job, now_ns / 1e9, boot_id(), cpu, facts))
    umask = os.umask(0o022)  # the collector need not be root
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Hooks run as root, in a folder that the collector's user may own: follow no link in it.
        inside = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            _write(inside, f"{now_ns:019d}-{kind}-{job}.json", json.dumps(note))
            _prune(inside)
        finally:
            os.close(inside)
    finally:
        os.umask(umask)


def _write(folder: int, name: str, text: str) -> None:
    partial = f".{name}.partial"
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
    try:
        with open(descriptor, "w") as file:
            file.write(text)
        os.rename(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        os.unlink(partial, dir_fd=folder)
        raise


def _prune(folder: int) -> None:
    """Old notes go, except the begins of jobs that have not ended."""
    notes = [found for name in sorted(os.listdir(folder)) if (found := NOTE_NAME.fullmatch(name))]
    latest = {found[3]: found for found in notes}
    for age, found in enumerate(reversed(notes)):
        is_open = found[2] == "begin" and latest[found[3]] is found
        if age >= KEPT_NOTES * (2 if is_open else 1):
            with contextlib.suppress(FileNotFoundError):  # another hook was quicker
                os.unlink(found[0], dir_fd=folder)
