"""The notes that a prolog and an epilog leave for the collector.

Each is a file that never changes, so a hook waits for nobody and a collector that was down finds
them later. A note holds the node's CPU time at that moment, which makes short jobs exact.
"""

import contextlib
import json
import os
import re
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from racktel.errors import BadData
from racktel.jobs.identity import JOB_ID
from racktel.jobs.node.facts import Facts, label_text
from racktel.jobs.node.machine import boot_id, node_cpu_seconds
from racktel.system.paths import state_directory
from racktel.system.state_files import write_atomically

FORMAT = 1
KEPT_NOTES = 2000
MAX_NOTE_BYTES = 64 * 2**10
NOTE_NAME = re.compile(r"(\d{19})-(begin|end)-(.+)\.json")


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


def leave_note(folder: Path, kind: str, job: str, facts: Facts) -> None:
    """Raises BadData or OSError."""
    if not JOB_ID.fullmatch(job) or job == "-":
        raise BadData(
            f"`{label_text(job)[:80]}` is not a job id: 1 to 79 letters, digits or .+:@[]_-"
        )
    cpu = node_cpu_seconds()
    if cpu is not None and kind == "end":
        cpu -= time.process_time()  # starting this hook was not the job's work
    write_note(folder, Note(kind, job, time.time(), boot_id(), cpu, facts))


def write_note(folder: Path, note: Note) -> None:
    content = json.dumps({"format": FORMAT} | asdict(note)).encode()
    umask = os.umask(0o022)  # the collector need not be root
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Hooks run as root, in a folder that the collector's user may own: follow no link in it.
        inside = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            name = f"{time.time_ns():019d}-{note.kind}-{note.job}.json"
            write_atomically(name, content, mode=0o644, inside=inside)
            _prune(inside)
        finally:
            os.close(inside)
    finally:
        os.umask(umask)


def _prune(folder: int) -> None:
    """Old notes go, except the begins of jobs that have not ended."""
    notes = [found for name in sorted(os.listdir(folder)) if (found := NOTE_NAME.fullmatch(name))]
    latest = {found[3]: found for found in notes}
    for age, found in enumerate(reversed(notes)):
        is_open = found[2] == "begin" and latest[found[3]] is found
        if age >= KEPT_NOTES * (2 if is_open else 1):
            with contextlib.suppress(FileNotFoundError):  # another hook was quicker
                os.unlink(found[0], dir_fd=folder)
