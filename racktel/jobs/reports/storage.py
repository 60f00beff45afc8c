"""A report on the file systems, as text."""

from collections.abc import Iterator, Sequence

from racktel.jobs.file_systems import FileSystemLoad, JobLoad, Slowdown, StorageReport, title_of
from racktel.jobs.reports.text import aligned, printable, when
from racktel.jobs.units import counted, duration, number, size

_MINUTES = "%Y-%m-%d %H:%M"


def description(report: StorageReport) -> Iterator[str]:
    yield f"Load from {when(report.since, _MINUTES)} to {when(report.until, f'{_MINUTES} %Z')}"
    for load in report.file_systems:
        yield from _load(load)
    if not report.file_systems:
        yield "  No job is known to have used a Lustre, NFS or DAOS file system then."
    yield f"\nSlowdowns since {when(report.slowdowns_since, _MINUTES)}"
    for slowdown in report.slowdowns:
        yield from _slowdown(slowdown)
    if not report.slowdowns:
        yield "  None was seen."


def _load(load: FileSystemLoad) -> Iterator[str]:
    yield printable(title_of(load.name)).join(("\n  ", f": {counted(load.job_count, 'job')}"))
    waits = {"metadata": load.metadata_latency, "data": load.data_latency}
    if known := [f"{_milliseconds(wait)} for {name}" for name, wait in waits.items() if wait]:
        yield f"    Latency: {', '.join(known)}"
    if load.unknown_jobs:
        yield f"    The own load of {load.unknown_jobs:,} of them is not known: they share nodes."
    yield from _jobs(load.jobs, {})


def _slowdown(one: Slowdown) -> Iterator[str]:
    where = title_of(one.file_system) + f" of {one.cluster}" * bool(one.cluster)
    start = f"{when(one.since, _MINUTES)}, for {duration(one.until - one.since)}"
    yield f"\n  {start}: {printable(where)}{' (simulated)' * one.simulated}"
    yield (
        f"    A {one.service} request took {_milliseconds(one.latency)} instead of "
        f"{_milliseconds(one.usual_latency)}. That held up {counted(one.victim_count, 'job')}."
    )
    yield printable(f"    {one.evidence}" + f" It was {one.part} on {one.host}." * bool(one.host))
    roles = {load.key: "aggressor" for load in one.aggressors}
    roles |= {load.key: "victim" for load in one.victims}
    every = {load.key: load for load in (*one.aggressors, *one.heaviest, *one.victims)}
    yield from _jobs([*every.values()], roles)


def _milliseconds(seconds: float) -> str:
    return f"{number(1e3 * seconds)} ms"


def _jobs(loads: Sequence[JobLoad], roles: dict[int, str]) -> Iterator[str]:
    rows = [["JOB", "USER", "METADATA/s", "REQUESTS/s", "DATA/s", "SHARE", "ROLE", "NAME"]]
    for load in loads:
        rates = ["" if r is None else number(r) for r in (load.metadata_rate, load.request_rate)]
        rates.append("" if load.byte_rate is None else size(load.byte_rate))
        rates.append("" if load.share is None else f"{load.share:.0%}")
        name = load.name[:40] + " (simulated)" * load.simulated
        rows.append([c or "-" for c in (load.id, load.user, *rates, roles.get(load.key), name)])
    if loads:
        yield from aligned(rows if roles else [[*row[:6], row[7]] for row in rows], "    ")
