"""Reads `sacct --json` a job at a time, in the forms of Slurm 21.08 to 26.05."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from racktel.errors import BadData
from racktel.jobs.identity import storable
from racktel.jobs.importers.slurm import values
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
    while stream.take("{"):  # several runs of sacct may have been appended to one file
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


def _tres(value: Any, path: str, kind: str, name: str = "") -> int | None:
    for entry in _list(value, path):
        if _text(entry, "type") == kind and _text(entry, "name") == name:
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
    steps = _list(job, "steps")
    status = _number(job, "exit_code.return_code")
    signal = _number(job, "exit_code.signal.signal_id") or _number(job, "exit_code.signal.id")
    minutes, memory = _number(job, "time.limit"), _tres(job, "tres.allocated", "mem")
    largest = (_tres(step, "tres.requested.max", "mem") or 0 for step in steps)
    # Slurm 22.05 leaves the job's own total at 0.
    cpu_seconds = _cpu_seconds(job) or sum(map(_cpu_seconds, steps))
    state = (storable(states[0]) if states else _text(job, "state.current")).upper()
    # Slurm 22.05 gives a failed job's status as 0.
    has_exit = status or signal or (status is not None and state != "FAILED")
    return Record(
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
        gpus=_tres(job, "tres.allocated", "gres", "gpu"),
        memory=min(memory * 2**20, 2**62) if memory else None,
        nodelist=nodelist,
        cpu_seconds=cpu_seconds or None,
        max_rss=max(largest, default=0) or None,
        energy_joules=_tres(job, "tres.allocated", "energy"),
    )
