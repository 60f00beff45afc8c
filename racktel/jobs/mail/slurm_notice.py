"""What slurmctld tells its MailProg, and the report that goes into that mail."""

import re
import time
from collections.abc import Callable, Iterator, Mapping

from racktel.errors import RacktelError
from racktel.jobs.model import JobFilter, Rights
from racktel.jobs.remote.ending import EndedJob, WhichJobEnded
from racktel.jobs.remote.question import JobSource
from racktel.jobs.reports import text
from racktel.jobs.units import counted

# The job's name is its user's text, so only what stands before and after it can be believed.
_SUBJECT = re.compile(
    r"(?:Slurm|SLURM) (?:Array (?:Task|(?P<summary>Summary)) )?"
    r"Job_id=(?P<id>[0-9]{1,20})(?:_(?:[0-9]+|\*) \((?P<raw_id>[0-9]{1,20})\))? "
    r"Name=(?P<name>.*) (?P<event>Began|Ended|Failed|Requeued|Reached|Invalid|StageOut)\b"
    r"(?:, Run time (?P<runtime>[0-9:-]+))?(?:, (?P<state>[A-Z_]+)\b)?",
    re.DOTALL,
)
_RUNTIME = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{2}):([0-9]{2}):([0-9]{2})")
_LONGEST_PAUSE = 8.0


def question_for(subject: str, environment: Mapping[str, str]) -> WhichJobEnded | None:
    """None unless the mail tells of the end of a job that ran."""
    found = _SUBJECT.match(subject)
    if not found or found["event"] not in ("Ended", "Failed"):
        return None
    if found["summary"]:
        wanted = JobFilter(parts_of=found["id"])
    elif found["runtime"]:
        wanted = JobFilter(id=found["raw_id"] or found["id"])
    else:
        return None
    user, uid = environment.get("SLURM_JOB_USER", ""), _number(environment, "SLURM_JOB_UID")
    runtime = _RUNTIME.fullmatch(found["runtime"] or "")
    units = zip(runtime.groups("0"), (86400, 3600, 60, 1), strict=True) if runtime else ()
    return WhichJobEnded(
        filter=wanted,
        cluster=environment.get("SLURM_CLUSTER_NAME", ""),
        owner=Rights(user, uid) if user or uid is not None else None,
        job_name=found["name"].encode(errors="replace").decode(),
        state=found["state"] or "",
        runtime=sum(int(count) * seconds for count, seconds in units) if runtime else None,
        task_count=_number(environment, "SLURM_ARRAY_TASK_COUNT") or 0,
    )


def _number(environment: Mapping[str, str], name: str) -> int | None:
    given = environment.get(name, "")
    return int(given) if re.fullmatch(r"[0-9]{1,10}", given) else None


def report_for(
    question: WhichJobEnded, source: JobSource, seconds: float, complain: Callable[[str], None]
) -> str:
    """Waits that long at most for the job's last data. Empty if the job is not known."""
    deadline, pause, ended = time.monotonic() + seconds, 1.0, EndedJob()
    try:
        while not (ended := source.ask(question)).is_complete and ended.sees_all:
            if (left := deadline - time.monotonic()) <= 0:
                break
            time.sleep(min(pause, left))
            pause = min(pause * 1.5, _LONGEST_PAUSE)
    except RacktelError as error:
        complain(str(error))
    else:
        if not ended.sees_all:
            complain("Slurm's user is not among the portal's administrators")
        elif not ended.shown:
            complain(f"this run is not {source.place}")
    return "".join(f"{line}\n" for line in _lines(ended))


def _lines(ended: EndedJob) -> Iterator[str]:
    if not (shown := ended.shown):
        return
    if ended.tasks:
        total = sum(ended.task_states.values())
        states = ", ".join(f"{count:,} {state}" for state, count in ended.task_states.items())
        yield text.printable(f"This array has {counted(total, 'known task')}: {states}.") + "\n"
        yield from text.listing(ended.tasks)
        if total > len(ended.tasks):
            yield f"and {total - len(ended.tasks):,} more, with no graver findings"
        yield "\nThe task that ended last:\n"
    if shown.job.end is None:
        yield "The job's last readings had not arrived when this was written.\n"
    yield from shown.report()
    yield "\n" + text.printable(f"Later figures: racktel jobs show {shown.job.id}")
