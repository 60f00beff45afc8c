"""Reads `sacct --json` a job at a time, in the forms of Slurm 21.08 to 26.05."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from racktel.errors import BadData
from racktel.jobs.identity import storable
from racktel.jobs.importers.slurm import values
from racktel.jobs.importers.slurm.rows import is_surroundings
from racktel.jobs.importers.slurm.usage import StepUsage, add_steps, set_gpus
from racktel.jobs.records import Record
from racktel.jobs.tracks import EARLIEST, LATEST

MAX_JOB_CHARACTERS = 256 * 2**20  # a step takes about 10 kB
_READ = 2**20
_NO_VALUE = 0xFFFFFFFE
_BLANK = re.compile(r"[\s,:]*")


class _Stream:
    """Hands out the values of one large document without holding all of it."""

    def __init__(self, read: Callable[[int], str]) -> None:
        self._read = read
        self._text, self._at = "", 0
        self._counted = 0
        self._line = 1
        self._decoder = json.JSONDecoder(strict=False)

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def peek(self) -> str:
        """The next character that is no separator; empty at the end."""
        while True:
            blank = _BLANK.match(self._text, self._at)
            self._at = blank.end() if blank else self._at
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def next_document(self) -> bool:
        """Passes over what a terminal showed around it."""
        while self.peek() not in ("{", ""):
            while self._text.find("\n", self._at) < 0 and self._more():
                pass
            line = self._text[self._at : self._at + 2**16].partition("\n")[0]
            if not is_surroundings(line):
                break
            self._at += len(line)
        return self.take("{")

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = self._decoder.raw_decode(self._text, self._at)
                return value
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                cut_short = len(self._text) - error.pos < 20 or "Unterminated" in error.msg
                if not (cut_short and self._more()):
                    cause = "the file ends too early" if cut_short else error.msg
                    raise BadData(f"the JSON is broken at line {line}: {cause}") from None
            except (RecursionError, ValueError):
                raise BadData(f"line {self.line} nests too deeply or has a huge number") from None

    def _more(self) -> bool:
        pending = len(self._text) - self._at
        if pending > MAX_JOB_CHARACTERS:
            raise BadData(f"the job at line {self.line} is over {MAX_JOB_CHARACTERS:,} characters")
        more = self._read(max(_READ, pending))
        self._line, self._counted = self.line, 0
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def json_records(
    read: Callable[[int], str], problem: Callable[[int, str], None], cluster: str = ""
) -> Iterator[Record]:
    """Raises BadData where the text stops being JSON, after the jobs before that."""
    stream, has_jobs = _Stream(read), False
    while stream.next_document():  # several runs of sacct may have been appended to one file
        while not stream.take("}"):
            if stream.value() != "jobs" or not stream.take("["):
                stream.value()
                continue
            has_jobs = True
            while not stream.take("]"):
                line, job = stream.line, stream.value()
                try:
                    yield _record(job, cluster)
                except ValueError as error:
                    problem(line, str(error))
    if stream.peek():
        raise BadData(f"the JSON is broken at line {stream.line}: there is text after its end")
    if not has_jobs:
        raise BadData("it is JSON, but has no list of `jobs` as `sacct --json` writes")


def _at(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text(value: Any, path: str) -> str:
    found = _at(value, path)
    return storable(found) if isinstance(found, str) else ""


def _number(value: Any, path: str) -> int | None:
    found = _at(value, path)
    if isinstance(found, dict):
        is_set = found.get("set", True) and not found.get("infinite")
        found = found.get("number") if is_set else None
    if found is not None and (isinstance(found, bool) or not isinstance(found, int | float)):
        raise ValueError(f"`{path}` is not a number")
    if found is None or not 0 <= found < 2**62 or found in (_NO_VALUE, _NO_VALUE + 1):
        return None
    return int(found)


def _time(job: Any, name: str) -> float | None:
    seconds = _number(job, f"time.{name}")
    if seconds and not EARLIEST < seconds < LATEST:
        raise ValueError(f"`time.{name}` is not a date from 1970 to 2242")
    return float(seconds) if seconds else None


def _list(value: Any, path: str) -> list[Any]:
    found = _at(value, path)
    return found if isinstance(found, list) else []


def _tres(value: Any, path: str, kind: str) -> int | None:
    for entry in _list(value, path):
        if _text(entry, "type") == kind:
            return _number(entry, "count") or None
    return None


def _cpu_seconds(value: Any) -> float:
    seconds, micro = (_number(value, f"time.total.{unit}") for unit in ("seconds", "microseconds"))
    return (seconds or 0) + (micro or 0) / 1e6


def _shown_id(job: Any, raw: int) -> str:
    if array := _number(job, "array.job_id"):
        task = _number(job, "array.task_id")
        return f"{array}_{task}" if task is not None else f"{array}_[{_text(job, 'array.task')}]"
    if leader := _number(job, "het.job_id"):
        return f"{leader}+{_number(job, 'het.job_offset') or 0}"
    return str(raw)


def _record(job: Any, cluster: str) -> Record:
    raw = _number(job, "job_id")
    if not raw:
        raise ValueError("the job has no `job_id`")
    submit, start, end = (_time(job, name) for name in ("submission", "start", "end"))
    if not (submit or start or end):
        raise ValueError("the job has no time of submission, start or end")
    listed = _at(job, "nodes")
    try:
        nodelist, nodes = values.nodelist(listed if isinstance(listed, str) else "")
    except ValueError as error:
        raise ValueError(f"`nodes` {error}") from None
    states = [s for s in _list(job, "state.current") if isinstance(s, str)]
    status = _number(job, "exit_code.return_code")
    signal = _number(job, "exit_code.signal.signal_id") or _number(job, "exit_code.signal.id")
    minutes, memory = _number(job, "time.limit"), _tres(job, "tres.allocated", "mem")
    state = (storable(states[0]) if states else _text(job, "state.current")).upper()
    # Slurm 22.05 gives a failed job's status as 0.
    has_exit = status or signal or (status is not None and state != "FAILED")
    record = Record(
        storable(_shown_id(job, raw)),
        str(raw),
        _text(job, "cluster") or cluster,
        _text(job, "name"),
        _text(job, "user") or _text(job, "association.user"),
        account=_text(job, "account"),
        queue=_text(job, "partition"),
        state=state,
        exit_code=f"{status or 0}:{signal or 0}" if has_exit else "",
        submit=submit,
        start=start,
        end=end,
        exact_times=True,
        time_limit=60.0 * minutes if minutes else None,
        nodes=nodes or _tres(job, "tres.requested", "node"),
        cpus=_tres(job, "tres.allocated", "cpu"),
        requested_cpus=_number(job, "required.CPUs") or None,
        memory=min(memory * 2**20, 2**62) if memory else None,
        nodelist=nodelist,
        cpu_seconds=_cpu_seconds(job) or None,  # Slurm 22.05 has it only on the steps
        energy_joules=_tres(job, "tres.allocated", "energy"),
        suspended=_suspended(job, start, end),
        failed_node=_text(job, "failed_node"),
    )
    generic = [one for one in _list(job, "tres.allocated") if _text(one, "type") == "gres"]
    if _list(job, "tres.allocated"):
        set_gpus(record, ((_text(one, "name"), _number(one, "count")) for one in generic))
    add_steps(record, [_step(step) for step in _list(job, "steps")])
    return record


def _suspended(job: Any, start: float | None, end: float | None) -> float | None:
    given, elapsed = _number(job, "time.suspended"), _number(job, "time.elapsed")
    if start and given and given >= start:  # while a job is suspended, it says since when
        given = None
    if given is None and start and end and elapsed:
        return max(end - start - elapsed, 0.0)
    return None if given is None else float(given)


def _step(step: Any) -> StepUsage:
    """What Slurm's JSON calls `requested` is what sacct calls TRESUsageIn."""
    name = _text(step, "step.id") or _text(step, "step.id.step_id")
    return StepUsage(
        name.rpartition(".")[2],
        _number(step, "tasks.count"),
        max_rss=_tres(step, "tres.requested.max", "mem"),
        mean_rss=_tres(step, "tres.requested.average", "mem"),
        total_rss=_tres(step, "tres.requested.total", "mem"),
        cpu_seconds=_cpu_seconds(step),
        energy_joules=_number(step, "statistics.energy.consumed"),
        start=_number(step, "time.start"),
        end=_number(step, "time.end"),
    )
