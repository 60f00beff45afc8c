"""Polls Slurm's accounting with sacct."""

import asyncio
import secrets
import shutil
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from racktel.api import (
    Absent,
    Context,
    Duration,
    RacktelError,
    Readings,
    Source,
    SourceSettings,
    Target,
    TooLarge,
    run_command,
    setting,
)
from racktel.jobs.importers.slurm.text import SacctText
from racktel.jobs.ingest import scheduler_metrics
from racktel.jobs.records import Record
from racktel.model import resource as keys

from . import state
from .programs import MAX_OUTPUT_BYTES, output_of

MAX_JOBS = 10_000  # ended ones in a poll; the next poll carries on from there

# Users write only the name, so it comes last.
_FIELDS = """JobID JobIDRaw Cluster User UID Account Partition State ExitCode Submit Start End
Timelimit NNodes NCPUS ReqCPUS ReqMem AllocTRES TotalCPU MaxRSS ConsumedEnergyRaw NodeList
Suspended NTasks TRESUsageInTot JobName""".split()
_NEWER_FIELDS = ("FailedNode",)  # sacct refuses a field that it does not know
_ENDED_STATES = "BF,CA,CD,DL,F,NF,OOM,PR,TO"


class SlurmSettings(SourceSettings):
    collection_interval: Duration = setting("How often to ask Slurm.", default=Duration(60))
    sacct: str = setting("The program: a name on PATH, or a path.", default="sacct")
    clusters: list[str] = setting("Slurm's names for them. Empty means the local one.", default=[])
    lookback: Duration = setting(
        "How far back the first poll looks, to cover the time the collector was down.",
        default=Duration(86400),
    )
    overlap: Duration = setting(
        "How far each poll reaches into the one before, since records reach slurmdbd late.",
        default=Duration(300),
    )
    state: bool = setting(
        "Report nodes and queues too, with the sinfo, squeue and scontrol that lie beside sacct.",
        default=True,
    )


class SlurmSource(Source[SlurmSettings]):
    """Slurm's record of each running or just ended job, and the state of its nodes and queues.

    Run it once a cluster, as a user who may see all jobs. Each job is a resource with `job.id`
    (the raw id) and `cluster.name`; a cluster's state is one with `scheduler.name`. The `job_store`
    exporter keeps the jobs, and from the state what a report needs for utilisation.
    """

    metrics = (*scheduler_metrics.ALL, *state.METRICS)

    def __init__(self, settings: SlurmSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._since = time.time() - settings.lookback
        self._reported_to = 0.0  # while a backlog is worked off: the last end that was reported
        self._fields = _FIELDS
        self._knows_fields = False
        clusters = dict.fromkeys(settings.clusters or [""]) if settings.state else {}
        self._states = [state.ClusterState(settings.sacct, cluster) for cluster in clusters]

    def targets(self) -> Sequence[Target]:
        return [self, *self._states]

    async def collect(self, readings: Readings) -> None:
        program = shutil.which(self.settings.sacct)
        if not program:
            if "/" in self.settings.sacct:
                raise RacktelError(f"{self.settings.sacct} is not a program")
            raise Absent(f"there is no {self.settings.sacct} on PATH")
        began = time.time()
        if not self._knows_fields:
            offered = await run_command((program, "--helpformat"), max_bytes=MAX_OUTPUT_BYTES)
            newer = [name for name in _NEWER_FIELDS if name in offered.stdout.split()]
            self._fields = [*_FIELDS[:-1], *newer, _FIELDS[-1]]
            self._knows_fields = not offered.status
        # Jobs that were cancelled while they waited show only when asked for by state.
        selections = (), (f"--state={_ENDED_STATES}",)
        delimiter = f"<{secrets.token_hex(4)}>"  # so that no job's name can pass for a row
        outputs = [await self._sacct(program, f"--delimiter={delimiter}", *s) for s in selections]
        records, problems = await asyncio.to_thread(_parse, outputs, delimiter)
        for problem in problems:
            readings.problem("bad_line", problem)
        ended = sorted((r for r in records if (r.end or 0) > self._reported_to), key=_end)
        last = _end(ended[MAX_JOBS - 1]) if len(ended) > MAX_JOBS else 0.0
        running = [record for record in records if record.end is None and record.start]
        for count, record in enumerate(
            (*running, *(r for r in ended if _end(r) <= last or not last))
        ):
            job = record.raw_id or record.id
            run = f"{self.id}/{record.cluster}/{job}/{record.start or record.submit or 0:.0f}"
            about = {keys.JOB: job, keys.INSTANCE: run}
            about |= {keys.CLUSTER: record.cluster} if record.cluster else {}
            scheduler_metrics.add_record(readings.about(about), record)
            if count % 500 == 499:
                await asyncio.sleep(0)
        self._since, self._reported_to = last or began - self.settings.overlap, last

    async def _sacct(self, program: str, *extra: str) -> str:
        since = datetime.fromtimestamp(max(self._since, 0), UTC).strftime("%Y-%m-%dT%H:%M:%S")
        clusters = ",".join(self.settings.clusters)
        arguments = (
            *("--allusers", "--duplicates", "--parsable2", "--noconvert"),
            f"--format={','.join(self._fields)}",
            *(f"--starttime={since}", "--endtime=now", *extra),
            *([f"--clusters={clusters}"] if clusters else []),
        )
        try:
            return await output_of(program, arguments)
        except TooLarge:
            why = f"sacct wrote over {MAX_OUTPUT_BYTES:,} bytes; shorten `lookback`"
            raise TooLarge(why) from None


def _end(record: Record) -> float:
    return record.end or 0.0


def _parse(outputs: list[str], delimiter: str) -> tuple[list[Record], list[str]]:
    problems: list[str] = []
    runs = {}
    for output in outputs:
        parser = SacctText(
            lambda line, cause: problems.append(f"line {line} of sacct: {cause}"),
            delimiters=[delimiter],
        )
        for record in parser.records(enumerate(output.split("\n"), 1)):
            runs[record.cluster, record.raw_id or record.id, record.start or record.submit] = record
    return [*runs.values()], problems
