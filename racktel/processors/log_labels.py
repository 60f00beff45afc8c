"""The `log_labels` processor."""

import math
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from racktel.api import Batch, BoundedCache, Context, Processor, Resource, Settings, Signal, setting
from racktel.jobs.events import records as events
from racktel.jobs.identity import job_of_process, same_host
from racktel.jobs.node.presence import KnowsLocalRuns, LocalRun
from racktel.logs import marks, records
from racktel.model import schema
from racktel.model.attributes import as_text, value_of
from racktel.model.batch import Chunk, Encoded, Part
from racktel.model.resource import HOST, JOB, PID, local_host_name

_MARKS = marks.WRITER, events.MARK
_CGROUP = "_SYSTEMD_CGROUP"
_OUT_OF_MEMORY = re.compile(r"oom-kill:[^ ]*?,task_memcg=([^,]*)")
_IN_CONTAINER = frozenset({"container.id", "k8s.pod.name", "k8s.pod.uid"})
_SPARE_BYTES = 2**17
_PROCESS_SECONDS = 5  # a process id can be used again


class LogLabelsSettings(Settings):
    root_path: str = setting("Where the host's / is, in a container.", default="/")
    behind_nodes: bool = setting(
        "Leave the marks on logs that the tier before has passed through `log_labels`, as the "
        "header `racktel-marks` says. The `otlp` receiver needs `include_metadata`.",
        default=False,
    )


class _Label(NamedTuple):
    job: str = ""
    is_inferred: bool = False


class LogLabelsProcessor(Processor[LogLabelsSettings]):
    """Sets `job.id` and `job.user` on this host's logs, from the `jobs` receiver.

    It also takes the marks `racktel.log.writer` and `racktel.events` off whatever does not come
    from `kernel_log` and `events`, so that no sender passes for those. See [Logs](logs.md#jobs).
    """

    signals = frozenset({Signal.LOGS})
    vouches = (marks.CHECKED,)

    def __init__(self, settings: LogLabelsSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._jobs: KnowsLocalRuns | None = None
        self._has_warned = False
        self._host = local_host_name().lower()
        self._processes: BoundedCache[int, tuple[float, str]] = BoundedCache(8192)

    def validate(self) -> None:
        sources = (c for c in self.context.components if isinstance(c, KnowsLocalRuns))
        self._jobs = next(sources, None)

    def process(self, batch: Batch) -> Batch:
        header, checked = marks.CHECKED
        is_checked = (
            self.settings.behind_nodes and batch.origin.get(f"metadata.{header}") == checked
        )
        if is_checked or batch.origin == events.FROM_EVENTS:
            return batch
        runs = self._jobs.job_runs() if self._jobs else []
        is_kernel_log = batch.origin == marks.FROM_KERNEL_LOG
        parts: list[Part] = []
        for resource, chunk in batch.parts:
            if not is_kernel_log and any(mark in resource.attributes for mark in _MARKS):
                resource = self._unmarked(resource)
            host = as_text(resource.attributes.get(HOST)).lower()
            if runs and (not host or same_host(host, self._host)):
                parts += self._labelled(resource, chunk, runs)
            else:
                parts.append((resource, chunk))
        return batch.with_parts(parts)

    def _unmarked(self, resource: Resource) -> Resource:
        if self.settings.behind_nodes and not self._has_warned:
            self._has_warned = True
            self.log.warning(
                "logs of %r claim to be events or the kernel's, and are kept as plain logs: the "
                "tier that sent them has no `log_labels` in a logs pipeline (see docs/events.md)",
                resource.author[0],
            )
        honest = {k: v for k, v in resource.attributes.items() if k not in _MARKS}
        return resource.with_attributes(honest)

    def _labelled(self, resource: Resource, chunk: Chunk, runs: list[LocalRun]) -> list[Part]:
        attributes = resource.attributes
        data, now_ns = bytes(chunk.encode()), time.time_ns()
        # A journal's entry can be old, and its process id another user's by now.
        pid = attributes.get(PID) if PID in attributes and b"journald." not in data else None
        if not _IN_CONTAINER.isdisjoint(attributes):
            pid = None  # the host's process of that number may be another user's
        if job := as_text(attributes.get(JOB)) or self._job_of_pid(pid):
            return [(_with_job(resource, _Label(job), runs), chunk)]
        scope = schema.scope_class(Signal.LOGS).FromString(data)
        is_kernels = attributes.get(marks.WRITER) == marks.KERNEL
        may_name_job = is_kernels or JOB.encode() in data or _CGROUP.encode() in data
        groups: dict[_Label, list[Any]] = {}
        alone: dict[int, _Label] = {}
        for record in scope.log_records:
            if may_name_job and (job := _job_named_by(record, is_kernels)):
                # Each job costs a copy of the resource. Past that, the record still names it.
                has_room = len(groups) * (len(resource.fields) + 500) < _SPARE_BYTES
                label = _Label(job) if has_room or _Label(job) in groups else _Label()
            else:
                tenth = records.time_of(record, now_ns) // 10**8
                label = alone.get(tenth) or alone.setdefault(tenth, _only_job(runs, tenth / 10))
            groups.setdefault(label, []).append(record)
        return [
            (
                _with_job(resource, label, runs),
                chunk if len(groups) == 1 else Encoded(records.only(scope, group), len(group)),
            )
            for label, group in groups.items()
        ]

    def _job_of_pid(self, pid: object) -> str:
        if type(pid) is not int:
            return ""
        known = self._processes.get(pid)
        if known is None or time.monotonic() - known[0] > _PROCESS_SECONDS:
            try:
                cgroups = Path(self.settings.root_path, f"proc/{pid}/cgroup").read_text("latin-1")
            except OSError:
                cgroups = ""
            known = self._processes.put(pid, (time.monotonic(), job_of_process(cgroups, {}) or ""))
        return known[1]


def _job_named_by(record: Any, is_kernels: bool) -> str:
    if is_kernels:
        found = _OUT_OF_MEMORY.match(record.body.string_value)
        return found and job_of_process(found[1], {}) or ""
    attributes = records.by_key(record.attributes)
    if JOB in attributes:
        return as_text(value_of(attributes[JOB]))
    cgroup = attributes.get(f"journald.{_CGROUP}") or records.journal_fields(record).get(_CGROUP)
    return cgroup and job_of_process(cgroup.string_value, {}) or ""


def _only_job(runs: list[LocalRun], moment: float) -> _Label:
    """By the line's own time: a backlog must not be put down to the job that runs now."""
    running = {run.id for run in runs if run.start <= moment <= (run.end or math.inf)}
    return _Label(running.pop(), True) if len(running) == 1 else _Label()


def _with_job(resource: Resource, label: _Label, runs: list[LocalRun]) -> Resource:
    if not label.job:
        return resource
    attributes = {**resource.attributes, JOB: label.job}
    users = {run.user for run in runs if run.id == label.job}
    if len(users) == 1 and (user := users.pop()):
        attributes[marks.USER] = user
    if label.is_inferred:
        attributes[marks.INFERRED] = True
    return resource if attributes == resource.attributes else resource.with_attributes(attributes)
