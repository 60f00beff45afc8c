"""What each job asks of a Lustre server, from its targets' `job_stats`."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from racktel.api import (
    Absent,
    BlockingCalls,
    Context,
    Duration,
    Metric,
    Readings,
    Source,
    SourceSettings,
    setting,
)
from racktel.jobs.tracks import ANY_UID
from racktel.model.patterns import pattern
from racktel.system.kernel_files import names, text

from .hpc.metrics import node_metric


class _Author(NamedTuple):
    jobid: str
    uid: str = ""  # not known


OTHER = _Author("other")  # of all that have no series of their own
MAX_ENTRIES = 50_000  # of one target
_IDLE_SECONDS = 600
_LONGEST_ID = 31  # a client cuts an id there, and the real uid may go with it
_FADING = 0.8  # of a job's load, from one poll to the next

_PLACES = "proc/fs/lustre", "sys/kernel/debug/lustre"
_COMPONENTS = {"obdfilter": "ost", "mdt": "mdt"}
_TARGET = re.compile(r"(.+)-(?:OST|MDT)[0-9a-f]{4}")
# A metadata server has a link to every other target of its file system.
_LINK = re.compile(r"((.+?)-(?:OST|MDT)[0-9a-f]{4})-(?:osc|osp)-MDT[0-9a-f]{4}")
_COUNT = re.compile(
    rb"  (\w{1,40}): *\{ samples: *([1-9]\d{0,19})(?:, unit: *bytes,.*? sum: *(\d+))?"
)
# Each of these is counted under another name too.
_REPEATS = {"read", "write", "samedir_rename", "crossdir_rename", "rename_trylocks"}
_REPEATS |= {"parallel_rename_file", "parallel_rename_dir"}

# As lustre_exporter names them. The keys are those of an entry's counts.
_LABELS = "component, filesystem, target, jobid, uid"
_TRANSFERS = {
    f"{way} {what}": node_metric(f"lustre_job_{way}_{what}_total", unit, f"{words} {past}", _LABELS)
    for way, past in (("read", "read"), ("write", "written"))
    for what, unit, words in (("bytes", "By", "Bytes"), ("samples", "", "Requests that have"))
}
OPERATIONS = node_metric("lustre_job_stats_total", "", "Other requests", f"{_LABELS}, operation")
WATCHED = Metric.gauge(
    "lustre.target.watched",
    "",
    "1 if its jobs are counted here, 0 if this server only knows of it",
    labels="filesystem, target",
    integer=True,
)

_Counts = dict[str, int]
_Rises = dict[_Author, Counter[str]]


class LustreJobsSettings(SourceSettings):
    collection_interval: Duration = setting(
        "Polls fall on multiples of this on the wall clock.", default=Duration(60)
    )
    root_path: str = setting("Where the host's /proc and /sys are.", default="/")
    job_id: str = setting(
        "An RE2 expression whose first group is the scheduler's id in Lustre's, and whose group "
        "`uid` is the user's. An id that it does not match stays whole.",
        default=r"^(\d+)(?:[.:@](?P<uid>\d+)(?:[.:@][A-Za-z][\w-]*)?$|[.:@]|$)",
    )
    trust_ids: bool = setting(
        "Count I/O for a job whoever did it. For clients whose ids users cannot set.", default=False
    )
    max_jobs: int = setting(
        "Of a file system's OSTs, and of its MDTs. The least busy are summed as `other`.",
        default=300,
    )
    per_target: bool = setting("Report each target, rather than this server's sum.", default=False)

    def check(self) -> None:
        super().check()
        if not pattern(self.job_id).groups or not 1 <= self.max_jobs <= 10_000:
            raise ValueError("`job_id` needs a group, and `max_jobs` is from 1 to 10,000")


class _Group(NamedTuple):
    component: str
    filesystem: str
    target: str


class _Entry(NamedTuple):
    began: bytes  # as the server says, from Lustre 2.15 on
    counts: _Counts


@dataclass
class _JobTotals:
    totals: Counter[str] = field(default_factory=Counter)
    shown: set[str] = field(default_factory=set)
    load: float = 0.0
    active_at: float = 0.0


def _entries(lines: Iterable[bytes]) -> Iterator[tuple[str, _Entry]]:
    """Users choose their ids, and old servers print them raw, so this is not always YAML."""
    id, began, counts = None, b"", dict[str, int]()
    for line in lines:
        if line.startswith(b"- job_id:"):
            if id is not None:
                yield id, _Entry(began, counts)
            id, began, counts = line[9:200].strip().strip(b'"').decode(errors="replace"), b"", {}
        elif found := _COUNT.match(line):
            name = found[1].decode()
            if found[3] is not None and (way := name.removesuffix("_bytes")) in ("read", "write"):
                counts |= {f"{way} samples": int(found[2]), f"{way} bytes": int(found[3])}
            elif name not in _REPEATS and len(counts) < 64:
                counts[name] = int(found[2])
        elif line.startswith(b"  start_time:"):
            began = line.strip()
    if id is not None:
        yield id, _Entry(began, counts)


def _rise(before: _Entry | None, now: _Entry) -> _Counts:
    """A target forgets an idle job, and then counts it from zero."""
    old = before.counts if before and before.began == now.began else {}
    if any(now.counts.get(name, 0) < count for name, count in old.items()):
        old = {}
    return {name: n - old.get(name, 0) for name, n in now.counts.items() if n != old.get(name)}


class LustreJobsSource(Source[LustreJobsSettings]):
    """Each job's bytes and requests on a Lustre server. Quiet on other hosts.

    The counts are those since racktel began to watch, and only rise.
    """

    metrics = (*_TRANSFERS.values(), OPERATIONS, WATCHED)

    def __init__(self, settings: LustreJobsSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._calls = BlockingCalls(self.id)
        self._entries: dict[str, dict[str, _Entry]] = {}  # by target and Lustre's id
        self._jobs: dict[_Group, dict[_Author, _JobTotals]] = defaultdict(dict)

    async def collect(self, readings: Readings) -> None:
        if not (targets := self._targets()):
            raise Absent("this is no Lustre server")
        values, problems = await self._calls.run(self._sample, targets)
        for metric, value, labels in values:
            readings.add(metric, value, **labels)
        for problem in problems:
            readings.problem(*problem)

    async def close(self) -> None:
        self._calls.close()

    def _targets(self) -> dict[str, tuple[_Group, str]]:
        found: dict[str, tuple[_Group, str]] = {}
        for place in _PLACES:
            for folder, component in _COMPONENTS.items():
                for name in names(top := f"{self.settings.root_path}/{place}/{folder}"):
                    if (parts := _TARGET.fullmatch(name)) and "job_stats" in names(f"{top}/{name}"):
                        group = _Group(component, parts[1], name * self.settings.per_target)
                        found.setdefault(name, (group, f"{top}/{name}/job_stats"))
        return found

    def _sample(
        self, targets: dict[str, tuple[_Group, str]]
    ) -> tuple[list[tuple[Metric, int, dict[str, str]]], list[tuple[str, str]]]:
        problems = []
        rises: dict[_Group, _Rises] = {g: {} for g, _ in targets.values()}
        self._entries = {name: own for name, own in self._entries.items() if name in targets}
        for name, (group, path) in targets.items():
            try:
                if left_out := self._read(name, path, rises[group]):
                    problems.append(("too_many_entries", f"{name}: {left_out} ids were left out"))
            except OSError as error:
                problems.append(("unreadable", f"{path}: {error.strerror}"))
        self._jobs = {group: self._added(group, own) for group, own in rises.items()}
        return [*self._values(), *self._watched(targets)], problems

    def _watched(
        self, targets: dict[str, tuple[_Group, str]]
    ) -> Iterator[tuple[Metric, int, dict[str, str]]]:
        known = {name: group.filesystem for name, (group, _) in targets.items()}
        for place in "sys/fs/lustre", "proc/fs/lustre":
            for name in names(top := f"{self.settings.root_path}/{place}/osp"):
                if (link := _LINK.fullmatch(name)) and text(f"{top}/{name}/active") == "1":
                    known[link[1]] = link[2]
        for name, filesystem in sorted(known.items()):
            yield WATCHED, int(name in self._entries), {"filesystem": filesystem, "target": name}

    def _read(self, target: str, path: str, rises: _Rises) -> int:
        """What a target had counted when it was first read is of no known time, and is left out."""
        before, now, left_out = self._entries.get(target), {}, 0
        room = MAX_ENTRIES - len(before or ())
        with open(path, "rb") as file:
            for id, entry in _entries(file):
                room -= id not in (before or ())
                if room >= 0 or id in (before or ()):
                    now[id] = entry
                else:
                    left_out += 1
        self._entries[target] = now
        for id, entry in now.items() if before is not None else ():
            if rise := _rise((before or {}).get(id), entry):
                rises.setdefault(self._author(id), Counter()).update(rise)
        return left_out

    def _author(self, id: str) -> _Author:
        if not (found := pattern(self.settings.job_id).search(id)) or not found[1]:
            return _Author(id) if id else OTHER
        if self.settings.trust_ids:
            return _Author(found[1], ANY_UID)
        return _Author(found[1], len(id) < _LONGEST_ID and found.groupdict().get("uid") or "")

    def _added(self, group: _Group, rises: _Rises) -> dict[_Author, _JobTotals]:
        now, jobs = time.monotonic(), dict(self._jobs.get(group, {}))
        other = jobs.pop(OTHER, _JobTotals())
        other.totals.update(rises.pop(OTHER, ()))
        for job in jobs.values():
            job.load *= _FADING
        for id, rise in rises.items():
            job = jobs.setdefault(id, _JobTotals())
            job.totals.update(rise)
            job.load += sum(count for name, count in rise.items() if not name.endswith(" bytes"))
            job.active_at = now
        active = [id for id, job in jobs.items() if now - job.active_at < _IDLE_SECONDS]
        active.sort(key=lambda id: -jobs[id].load)
        for id in active[self.settings.max_jobs :]:
            other.totals.update(rises.get(id, ()))
        return {id: jobs[id] for id in sorted(active[: self.settings.max_jobs])} | {OTHER: other}

    def _values(self) -> Iterator[tuple[Metric, int, dict[str, str]]]:
        """A series is 0 in its first poll. Else no reader could tell that it has begun anew."""
        for group, jobs in self._jobs.items():
            for id, job in jobs.items():
                labels = group._asdict() | id._asdict()
                for name, total in sorted(job.totals.items()):
                    value = total if name in job.shown else 0
                    if name in _TRANSFERS:
                        yield _TRANSFERS[name], value, labels
                    else:
                        yield OPERATIONS, value, labels | {"operation": name}
                job.shown = set(job.totals)
