"""Between jobs and the rows that hold them."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from racktel.jobs.analysis.hours import hours_of
from racktel.jobs.catalog import COLUMN_FIGURES, METRICS, TIMELINES
from racktel.jobs.model import Basis, Coverage, Demand, Finding, IoSize, Job, Timeline
from racktel.jobs.packing import pack, unpack
from racktel.jobs.records import Record
from racktel.jobs.storage import finding_codes

_HAVE_COLUMNS = frozenset(COLUMN_FIGURES)
_NOTED = ("executables", "demand", "standard_findings")
_NOT_COLUMNS = ("key", "metrics", "findings", "daos_io", "coverage", "former_keys")
_PLAIN = tuple(field.name for field in fields(Job) if field.name not in _NOT_COLUMNS + _NOTED)


class _Details(NamedTuple):
    coverage: list[tuple[float, Basis, list[str]]]
    former_keys: tuple[int, ...]
    with_holes: tuple[str, ...] = ()
    rough: tuple[str, ...] = ()


class _Notes(NamedTuple):
    executables: tuple[str, ...] = ()
    demand: Demand | None = None
    standard_findings: tuple[Finding, ...] | None = None


def row_of(
    job: Job, record: Record | None, columns: Iterable[str] = COLUMN_FIGURES
) -> dict[str, Any]:
    """`columns` are the figures to set; naming fewer makes a large insert quicker."""
    own = job.__dict__
    row = {name: own[name] for name in _PLAIN}
    for name in columns:
        row[name] = job.metrics.get(name)
    row["figures"] = {k: v for k, v in job.metrics.items() if k not in _HAVE_COLUMNS} or None
    row["began"] = job.start or job.end or job.submit or 0.0
    row["latest"] = job.end or job.last_seen or row["began"]
    row["severity"] = int(job.findings[0].severity) if job.findings else None
    row["finding_codes"] = finding_codes.joined(job.findings)
    row["record"] = record and pack(record)
    row["report"] = pack((job.findings, job.daos_io)) if job.findings or job.daos_io else None
    has_details = job.coverage or job.former_keys
    row["details"] = (
        _pack_details(tuple(job.coverage.items()), job.former_keys) if has_details else None
    )
    # Without samples, the record has all that these are made from.
    row["notes"] = pack([own[name] for name in _NOTED]) if job.last_seen else None
    energy = job.coverage.get("energy_kwh")
    row["lacks_energy"] = True if energy and energy.is_partial else None
    row.update(hours_of(job))
    return row


@lru_cache(64)  # jobs that only accounting knows nearly all have the same
def _pack_details(coverages: tuple[tuple[str, Coverage], ...], former: tuple[int, ...]) -> bytes:
    """Figures that share their coverage are listed together."""
    alike: dict[Coverage, list[str]] = {}
    for name, coverage in coverages:
        alike.setdefault(coverage, []).append(name)
    groups = [(one.sampled, one.source, names) for one, names in alike.items()]
    holes = [name for name, one in coverages if one.has_hole]
    return pack((groups, former, holes, [name for name, one in coverages if one.is_rough]))


def job_in(row: Mapping[Any, Any]) -> Job:
    findings: tuple[Finding, ...] = ()
    daos_io: tuple[IoSize, ...] = ()
    if row["report"]:
        findings, daos_io = unpack(row["report"], tuple[tuple[Finding, ...], tuple[IoSize, ...]])
    figures = {name: row[name] for name in COLUMN_FIGURES if row[name] is not None}
    # Those of a plugin that is not installed here have no title or unit to be shown with.
    figures |= {name: value for name, value in (row["figures"] or {}).items() if name in METRICS}
    groups, former_keys, holes, rough = (
        unpack(row["details"], _Details) if row["details"] else ([], (), (), ())
    )
    covered = {
        name: Coverage(share, source, name in holes, name in rough)
        for share, source, names in groups
        for name in names
    }
    plain: dict[str, Any] = {name: row[name] for name in _PLAIN} | {
        name: row[name] or "" for name in ("failed_node", "application")
    }
    if row["notes"]:
        plain |= unpack(row["notes"], _Notes)._asdict()
    return Job(
        key=row["key"],
        metrics=figures,
        findings=findings,
        daos_io=daos_io,
        coverage={name: covered[name] for name in figures if name in covered},
        former_keys=former_keys,
        **plain,
    )


def pack_timeline(timeline: Timeline) -> bytes:
    times, values = timeline.times.astype("<f8"), timeline.values.astype("<f4")
    return pack((timeline.hosts, timeline.start, times.tobytes(), values.tobytes()))


def unpack_timeline(signal: str, data: bytes) -> Timeline:
    hosts, start, times, values = unpack(data, tuple[tuple[str, ...], float, bytes, bytes])
    table = np.frombuffer(values, "<f4").reshape(len(hosts), -1)
    return Timeline(TIMELINES[signal], hosts, start, np.frombuffer(times, "<f8"), table)
