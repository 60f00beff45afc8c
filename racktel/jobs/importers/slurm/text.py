"""Makes records of the rows that sacct prints."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import tzinfo
from typing import TypeVar

from racktel.errors import BadData
from racktel.jobs.identity import storable
from racktel.jobs.importers.slurm import values
from racktel.jobs.importers.slurm.columns import TACC_COLUMNS, TIME_COLUMNS
from racktel.jobs.importers.slurm.rows import RowReader, SacctRow
from racktel.jobs.importers.slurm.usage import StepUsage, add_steps, set_gpus
from racktel.jobs.records import Record

T = TypeVar("T")

MAX_OPEN_JOBS = 1000  # a spreadsheet may have sorted steps away from their job by that many
_MAX_STRAY_STEPS = 100_000

_USED = frozenset(
    TACC_COLUMNS
    + """jobidraw cluster uid exitcode allocnodes reqnodes alloccpus ncpus alloctres allocgres
    reqmem totalcpu usercpu systemcpu maxrss averss ntasks tresusageintot consumedenergy
    consumedenergyraw elapsed elapsedraw suspended timelimitraw failednode""".split()
)
_OF_JOBS_ONLY = ("user", "partition", "timelimit", "reqmem")
_OF_STEPS_ONLY = ("ntasks", "maxrss")
_MIB = 2**20
_ROUNDING = 60  # a spreadsheet may keep only a time's minutes


class SacctText:
    """A bad row is passed to `problem` with its line number, and costs nothing else.

    Give `delimiters` only for text that comes straight from sacct.
    """

    def __init__(
        self,
        problem: Callable[[int, str], None],
        zone: tzinfo | None = None,
        cluster: str = "",
        delimiters: Iterable[str] = (),
    ) -> None:
        self._problem = problem
        self._clock = values.Clock(zone)
        self._cluster = cluster
        self._reader = RowReader(problem, _USED, next(iter(delimiters), ""))
        self._open: dict[str, tuple[Record | None, list[StepUsage]]] = {}  # by id, oldest first
        self._strays: dict[str, list[StepUsage]] = {}  # steps that came before their job
        self._last_job: dict[str, str] = {}

    def records(self, lines: Iterable[tuple[int, str]]) -> Iterator[Record]:
        """A job's steps are added to its record."""
        try:
            for row in self._reader.rows(lines):
                try:
                    yield from self._take(row)
                except ValueError as error:
                    self._problem(row.line, str(error))
        except BadData:
            yield from self._close(*self._open)
            raise
        yield from self._close(*self._open)

    def _close(self, *ids: str) -> Iterator[Record]:
        for record, steps in map(self._open.pop, ids):
            if record:
                add_steps(record, steps)
                yield record

    def _take(self, row: SacctRow) -> Iterator[Record]:
        cells = row.cells
        id_column = "jobid" if cells.get("jobid") else "jobidraw"
        shown = cells.get(id_column, "")
        found = values.JOB_ID.fullmatch(shown)
        if not found:
            raise ValueError(f"`{shown[:40]}` is not a job id")
        job, step = found[1], found[2]
        if step == ".0" and cells.get("user") and job not in self._open:
            step = None  # written by a program that took the ids for decimals
        if step or (job in self._open and self._looks_like_step(cells)):
            cells.update(dict.fromkeys(row.cut_short, ""))
            self._add_step(job, (step or ".0")[1:], cells)
            return
        if id_column in row.cut_short:
            raise ValueError(f"sacct cut the id `{shown}` short; run it with --parsable2")
        self._blank_what_is_cut(row)
        if job in self._open or len(self._open) >= MAX_OPEN_JOBS:
            yield from self._close(job if job in self._open else next(iter(self._open)))
        steps = self._strays.pop(job, [])
        self._open[job], self._last_job = (None, steps), cells  # a bad row's steps are no one's
        self._open[job] = self._record(storable(job), cells), steps

    def _looks_like_step(self, cells: dict[str, str]) -> bool:
        """A spreadsheet takes `7.0` for a number, and saves it as `7`."""
        job = self._last_job
        if any(cells.get(name) for name in _OF_JOBS_ONLY[:2]):
            return False
        lacks = any(job.get(name) and not cells.get(name) for name in _OF_JOBS_ONLY)
        return lacks or any(cells.get(name) and not job.get(name) for name in _OF_STEPS_ONLY)

    def _blank_what_is_cut(self, row: SacctRow) -> None:
        """A name still tells something, and a state can be completed."""
        cut = [name for name in row.cut_short if name in _USED and name not in ("jobname", "state")]
        if cut:
            row.cells.update(dict.fromkeys(cut, ""))
            cause = f"sacct cut {', '.join(cut)} short, so the job is kept without"
            self._problem(row.line, f"{cause}; run it with --parsable2")

    def _add_step(self, job: str, name: str, row: dict[str, str]) -> None:
        if job not in self._open and len(self._strays) >= _MAX_STRAY_STEPS:
            self._strays.clear()
        steps = self._open[job][1] if job in self._open else self._strays.setdefault(job, [])
        steps.append(StepUsage(is_unreadable=True))  # which stands if a cell is bad
        has_one_task = name == "batch" or _first(row, "alloccpus", "ncpus") == 1
        steps[-1] = StepUsage(
            name,
            _first(row, "ntasks") or (1 if has_one_task or name == "extern" else None),
            _field(row, "maxrss", values.amount),
            _field(row, "averss", values.amount),
            _field(_tres(row, "tresusageintot"), "mem", values.amount),
            _cpu_seconds(row),
            _energy(row),
        )
        if name.isdigit():  # the others last as long as the job
            with contextlib.suppress(ValueError):
                start = _field(row, "start", lambda text: self._clock.read(text, None))
                end = _field(row, "end", lambda text: self._clock.read(text, start))
                steps[-1] = steps[-1]._replace(start=start, end=end)

    def _record(self, shown: str, row: dict[str, str]) -> Record:
        raw = row.get("jobidraw", "").removesuffix(".0") or (shown if shown.isdigit() else "")
        state, cancelled_by = _field(row, "state", values.state) or ("", "")
        nodelist, listed = _field(row, "nodelist", values.nodelist) or ("", 0)
        tres = _tres(row, "alloctres")
        record = Record(
            shown,
            storable(raw),
            storable(row.get("cluster", "")) or self._cluster,
            storable(row.get("jobname", "")),
            storable(row.get("user", "")),
            _field(row, "uid", values.count),
            storable(row.get("account", "")),
            storable(row.get("partition", "")),
            state,
            _field(row, "exitcode", values.exit_code) or "",
            cancelled_by,
            time_limit=_field(row, "timelimit", values.duration) or None,
            nodes=listed or _first(row, "nnodes", "allocnodes") or _first(tres, "node"),
            cpus=_first(row, "alloccpus", "ncpus") or _first(tres, "cpu"),
            requested_cpus=_first(row, "reqcpus"),
            nodelist=nodelist,
            cpu_seconds=_cpu_seconds(row),
            max_rss=_field(row, "maxrss", values.amount) or None,
            energy_joules=_field(row, "consumedenergyraw", values.joules)
            or _field(tres, "energy", values.joules)
            or _energy(row),
            failed_node=storable(row.get("failednode", "")),
        )
        record.nodes = record.nodes or _first(row, "reqnodes")
        if record.time_limit is None and (minutes := _first(row, "timelimitraw")):
            record.time_limit = 60.0 * minutes
        record.memory = _field(tres, "mem", _memory) or _requested_memory(row, record)
        if tres or row.get("allocgres"):
            set_gpus(record, _generic_resources(row, tres))
        self._set_times(record, row)
        return record

    def _set_times(self, record: Record, row: dict[str, str]) -> None:
        read = self._clock.read
        submit = record.submit = _field(row, "submit", read)
        start = record.start = _field(row, "start", lambda text: read(text, submit))
        end = record.end = _field(row, "end", lambda text: read(text, start or submit))
        if submit is None and start is None and end is None:
            raise ValueError("the job has no time of submission, start or end")
        record.exact_times = any(row.get(name, "").isdigit() for name in TIME_COLUMNS)
        elapsed = _first(row, "elapsedraw") or _field(row, "elapsed", values.duration)
        record.suspended = _field(row, "suspended", values.duration)
        span = (elapsed or 0) + (record.suspended or 0)
        if start is None or elapsed is None:
            pass
        elif "end" not in row and record.state not in ("RUNNING", "SUSPENDED"):
            record.end = start + min(span, 2**30)
        elif end is not None and not record.exact_times:
            if end - start == span - 3600:  # the end is in the second of two like hours
                record.end = start + span
            elif end - start == span + 3600 and read(row["start"], start + 1) == end - span:
                record.start = end - span
        if record.start is None or record.end is None:
            return
        if record.end < record.start:
            raise ValueError(f"End `{row['end'][:40]}` is before Start `{row['start'][:40]}`")
        if record.suspended is None and elapsed:  # Elapsed leaves that time out
            missing = record.end - record.start - elapsed
            record.suspended = missing if missing >= _ROUNDING else 0.0


def _field(row: dict[str, str], name: str, parse: Callable[[str], T]) -> T | None:
    text = row.get(name)
    if not text:
        return None
    try:
        return parse(text)
    except ValueError as error:
        raise ValueError(f"{name} `{text[:40]}` {error}") from None


def _first(row: dict[str, str], *names: str) -> int | None:
    for name in names:
        if name in row and (count := _field(row, name, values.count)):
            return count
    return None


def _tres(row: dict[str, str], name: str) -> dict[str, str]:
    items = (item.partition("=") for item in row.get(name, "").lower().split(","))
    return {kind.strip(): count for kind, has_count, count in items if has_count}


def _generic_resources(row: dict[str, str], tres: dict[str, str]) -> list[tuple[str, int | None]]:
    """Until Slurm 20.02 they could stand in AllocGRES alone, as `gpu:2` or `gpu:k80:2`."""
    given = {name[5:]: text for name, text in tres.items() if name.startswith("gres/gpu")}
    if not given and "allocgres" in row:
        given = dict(re.findall(r"\b(gpu(?::[\w.-]{1,64})?):([0-9]+)\b", row["allocgres"]))
    return [(name, _first(given, name)) for name in given if name.partition(":")[0] == "gpu"]


def _cpu_seconds(row: dict[str, str]) -> float | None:
    """Zero is what `sacct --allocations` gives for every job."""
    if total := _field(row, "totalcpu", values.duration):
        return total
    user, system = (_field(row, name, values.duration) for name in ("usercpu", "systemcpu"))
    return None if user is None or system is None else user + system or None


def _energy(row: dict[str, str]) -> int | None:
    return (
        _field(row, "consumedenergyraw", values.joules)
        or _field(row, "consumedenergy", values.joules)
        or None
    )


def _memory(text: str) -> int | None:
    return values.amount(text, _MIB)


def _requested_memory(row: dict[str, str], record: Record) -> int | None:
    """Before Slurm 21.08 it is given for each node or each CPU."""
    asked = _field(row, "reqmem", _memory)
    if not asked:
        return None
    each = {"n": record.nodes, "c": record.cpus or record.requested_cpus}
    return min(asked * (each.get(row["reqmem"][-1].lower(), 1) or 0), 2**62) or None
