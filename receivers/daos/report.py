"""What `racktel daos metrics` prints."""

import csv
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TextIO

from .api import Client
from .summary import JobSummary, summarise

NO_JOB = "-"
_SLOWEST = 5
_OTHER_METRICS = 40
_COLUMNS = (
    "jobid,daos_jobid,pid,name,type,value,min,max,mean,sample_size,sum,std_dev,unit,description"
)


class Rates(NamedTuple):
    """Bytes a second."""

    read: float
    written: float


def by_job(clients: Sequence[Client]) -> dict[str, list[Client]]:
    jobs: dict[str, list[Client]] = {}
    for client in clients:
        jobs.setdefault(client.jobid or NO_JOB, []).append(client)
    return jobs


def rates(before: Sequence[Client], now: Sequence[Client], seconds: float) -> dict[str, Rates]:
    earlier = {(one.pid, one.started_at): (one.bytes_read, one.bytes_written) for one in before}
    found = {}
    for job, clients in by_job(now).items():
        read = written = 0
        for client in clients:
            was_read, was_written = earlier.get((client.pid, client.started_at), (0, 0))
            read += max(client.bytes_read - was_read, 0)
            written += max(client.bytes_written - was_written, 0)
        found[job] = Rates(read / seconds, written / seconds)
    return found


def job_list(clients: Sequence[Client], now: Mapping[str, Rates]) -> Iterator[str]:
    """The busiest job first: now, and then in all."""
    rows = [["JOB", "RUNNING", "EXITED", "READ/S", "WRITE/S", "READ", "WRITTEN", "COMMAND"]]
    jobs = by_job(clients)
    moved = {
        job: (sum(one.bytes_read for one in own), sum(one.bytes_written for one in own))
        for job, own in jobs.items()
    }
    for job in sorted(jobs, key=lambda job: (-sum(now.get(job, ())), -sum(moved[job]))):
        own = jobs[job]
        running = sum(client.running for client in own)
        speeds = [_bytes(rate) for rate in now[job]] if job in now else ["-", "-"]
        commands = ",".join(sorted({one.command for one in own if one.command})[:3]) or "-"
        counts = str(running), str(len(own) - running)
        rows.append([job, *counts, *speeds, *map(_bytes, moved[job]), commands])
    return _table(rows)


def job_summary(jobid: str, clients: Sequence[Client], now: Mapping[str, Rates]) -> Iterator[str]:
    job = summarise(clients)
    span = f", over {job.seconds:,.0f} s" if job.seconds else ""
    processes = "1 process" if job.processes == 1 else f"{job.processes} processes"
    yield f"Job {_printable(jobid)}: {processes} ({job.running} running){span}"
    yield from _section("Bandwidth", _bandwidth(job, now))
    for title, counts in ("File operations", job.file_calls), ("Object RPCs", job.rpcs):
        pairs = [[name.lower(), f"{count:,}"] for name, count in counts.items()]
        yield from _section(title, [["", "COUNT"], *pairs])
    latencies = [
        [
            f"{one.direction} {'> ' + one.size[2:] if one.size[:2] == 'GT' else '<= ' + one.size}",
            f"{one.count:,}",
            *map(_time, (one.mean_seconds, one.min_seconds, one.max_seconds)),
        ]
        for one in job.latencies
    ]
    yield from _section("Latency by I/O size", [["", "RPCS", "MEAN", "MIN", "MAX"], *latencies])
    slowest = [
        [
            f"pid {one.pid}",
            f"{_bytes(one.bytes_per_rpc_second)}/s",
            _time(one.rpc_seconds / one.rpcs),
            _time(one.rpc_seconds),
            _bytes(one.bytes),
        ]
        for one in job.slowest[:_SLOWEST]
    ]
    heading = ["", "WHILE IN RPCS", "MEAN LATENCY", "TIME IN RPCS", "MOVED"]
    yield from _section("Slowest ranks", [heading, *slowest])
    yield from _section("Other counters", [["", "TOTAL"], *_other_counters(clients)])


def write_json(clients: Sequence[Client], out: TextIO) -> None:
    jobs = [
        {
            "jobid": own[0].jobid,
            "summary": dataclasses.asdict(summarise(own)),
            "processes": [dataclasses.asdict(client) for client in own],
        }
        for own in by_job(clients).values()
    ]
    out.write(json.dumps({"version": 1, "jobs": jobs}) + "\n")


def write_csv(clients: Sequence[Client], out: TextIO) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(_COLUMNS.split(","))
    for client in clients:
        owner = _cell(client.jobid), _cell(client.daos_jobid), client.pid
        for one in client.metrics.values():
            stats: tuple[object, ...] = ("",) * 6
            if (own := one.stats) and own.samples:
                stats = own.min, own.max, own.mean, own.samples, own.sum, own.stddev
            texts = _cell(one.unit), _cell(one.description)
            writer.writerow((*owner, _cell(one.path), one.type, one.value, *stats, *texts))
            low = 0
            for high, count in one.buckets:
                name = _cell(f"{one.path}/{low}_{'inf' if high is None else high}")
                writer.writerow((*owner, name, "bucket", count, *("",) * 8))
                low = (high or 0) + 1


def _bandwidth(job: JobSummary, now: Mapping[str, Rates]) -> list[list[str]]:
    rows = [["", "TOTAL", "AVERAGE", "NOW"]]
    for index, (name, total) in enumerate((("read", job.bytes_read), ("write", job.bytes_written))):
        average = f"{_bytes(total / job.seconds)}/s" if job.seconds else "-"
        current = f"{_bytes(sum(one[index] for one in now.values()))}/s" if now else "-"
        rows.append([name, _bytes(total), average, current])
    return rows


def _other_counters(clients: Sequence[Client]) -> list[list[str]]:
    """Those of a `racktel.shm` program, which has names of its own."""
    totals: dict[str, int] = {}
    for client in clients:
        for path, one in client.metrics.items():
            if one.type == "counter" and not path.startswith(("pool/", "net/")):
                totals[path] = totals.get(path, 0) + one.value
    return [[path, f"{total:,}"] for path, total in totals.items()][:_OTHER_METRICS]


def _section(title: str, rows: list[list[str]]) -> Iterator[str]:
    if len(rows) > 1:
        yield ""
        yield from _table([[title, *rows[0][1:]], *([f"  {row[0]}", *row[1:]] for row in rows[1:])])


def _table(rows: list[list[str]]) -> Iterator[str]:
    rows = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        yield "  ".join((first.ljust(widths[0]), *cells))


def _printable(text: str) -> str:
    """Any user can choose a job id, which must not steer an administrator's terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _cell(text: str | None) -> str:
    """A spreadsheet would run text that starts like a formula."""
    text = _printable(text or "")
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def _bytes(amount: float) -> str:
    for unit in "B", "KiB", "MiB", "GiB", "TiB":
        if amount < 1024:
            return f"{amount:.{0 if unit == 'B' else 1}f} {unit}"
        amount /= 1024
    return f"{amount:.1f} PiB"


def _time(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:,.1f} s"
