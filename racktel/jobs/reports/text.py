"""Jobs as JSON and as text for a terminal."""

import textwrap
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

import numpy as np

from racktel.jobs.advice.model import Guidance
from racktel.jobs.analysis.hours import hours_of
from racktel.jobs.catalog import METRICS, NUMBERS
from racktel.jobs.model import Job, Timeline, Verdict
from racktel.jobs.reports.doubts import SHARING, caveat, short_caveat, without_findings
from racktel.jobs.reports.guidance import advice_text, usual_rows, usual_title
from racktel.jobs.units import counted, duration, number, size, with_unit

_BARS = "▁▂▃▄▅▆▇█"
_PLOT_WIDTH = 40
_TEXT_WIDTH = 96


def as_json(job: Job, guidance: Guidance | None = None) -> dict[str, Any]:
    document: dict[str, Any] = asdict(job) | {"verdict": job.verdict}
    del document["demand"], document["standard_findings"]
    document |= asdict(guidance) if guidance else {}
    for coverage in document["coverage"].values():
        del coverage["has_hole"]  # `sampled` is then under 1
        if coverage.pop("is_rough"):
            coverage["rough"] = True
    for finding in document["findings"]:
        finding["severity"] = finding["severity"].name.lower()
    return document


def printable(text: str) -> str:
    """Users' text must not steer the terminal of whoever reads it."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def when(seconds: float | None, form: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    return "" if seconds is None else datetime.fromtimestamp(seconds).astimezone().strftime(form)


def _runtime(job: Job) -> str:
    if job.runtime is None and job.running and job.start:
        return duration(max(time.time() - job.start, 0))
    return "" if job.runtime is None else duration(job.runtime)


def aligned(rows: Sequence[Sequence[str]], indent: str = "") -> Iterator[str]:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield indent + "  ".join(map(str.ljust, row, widths)).rstrip()


def listing(jobs: Iterable[Job], metrics: Sequence[str] = ()) -> Iterator[str]:
    """With a further column for each of `metrics`."""
    extra = [name for name in metrics if name not in ("runtime", "nodes", "cpu_efficiency")]
    head = "JOB USER ACCOUNT QUEUE STATE START RUNTIME NODES CPU".split()
    rows = [[*head, *extra, "FINDINGS", "NAME"]]
    for job in jobs:
        known = {"wait": job.wait, "node_hours": job.node_hours, **hours_of(job), **job.metrics}
        efficiency = job.metrics.get("cpu_efficiency")
        cells = [job.id, job.user, job.account, job.queue, job.state]
        cells += [when(job.start, "%Y-%m-%d %H:%M"), _runtime(job), str(job.nodes or "")]
        cells.append("" if efficiency is None else f"{efficiency:.0f}%")
        cells[-1] += short_caveat(job, "cpu_efficiency")
        for name in extra:
            value = known.get(name)
            cells.append("" if value is None else with_unit(value, NUMBERS[name].unit))
            cells[-1] += short_caveat(job, name)
        cells.append(",".join(finding.code for finding in job.findings))
        if job.verdict is Verdict.TOO_LITTLE_SEEN and job.last_seen:
            cells[-1] = "(too little seen)"
        cells.append(job.name[:40] + " (simulated)" * job.simulated)
        rows.append([cell or "-" for cell in cells])
    return aligned(rows)


def description(
    job: Job, timelines: Mapping[str, Timeline], guidance: Guidance | None = None
) -> Iterator[str]:
    yield printable(f"Job {job.id} {job.name}".strip()) + "  (simulated)" * job.simulated
    yield from aligned([row for row in _facts(job) if row[1]], "  ")
    yield "\nFindings"
    for finding in job.findings:
        yield f"  {finding.severity.name}: {printable(finding.title)}"
        for text in filter(None, (finding.evidence, finding.advice)):
            yield textwrap.indent(textwrap.fill(printable(text), _TEXT_WIDTH - 4), "    ")
        if finding.link:
            yield f"    {printable(finding.link)}"
    if not job.findings:
        yield "  {}. {}".format(*without_findings(job)).rstrip()
    if job.metrics:
        yield "\nUse" + f" (a node was shared: {SHARING})" * job.shared
        rows = [
            (METRICS[name].title, with_unit(value, METRICS[name].unit), name, caveat(job, name))
            for name, value in job.metrics.items()
        ]
        yield from aligned(rows, "  ")
    if timelines:
        yield "\nOver time (mean of the nodes)"
        yield from aligned([_plot(timeline) for timeline in timelines.values()], "  ")
    if job.daos_io:
        yield "\nDAOS transfers"
        table = [("", "up to", "count", "mean latency")]
        for row in job.daos_io:
            latency = "" if row.latency is None else f"{number(row.latency * 1e3)} ms"
            table.append(
                (row.operation, row.size.replace("GT", "over "), f"{row.count:,}", latency)
            )
        yield from aligned(table, "  ")
    if guidance and guidance.usual:
        yield f"\n{printable(usual_title(guidance.usual))}"
        yield from aligned([("", "this job", "usual"), *usual_rows(guidance.usual)], "  ")
    if guidance and guidance.advice:
        yield "\nNext run"
        yield from advice_text(guidance.advice)


def _facts(job: Job) -> list[tuple[str, str]]:
    state = job.state + f" by uid {job.cancelled_by}" * bool(job.cancelled_by)
    given = [counted(n, noun) for n, noun in ((job.cpus, "CPU"), (job.gpus, "GPU")) if n]
    limit = f" of {duration(job.time_limit)}" if job.time_limit and job.start else ""
    nodes = counted(job.nodes, "node") if job.nodes else ""
    return [
        ("User", job.user),
        ("Account", job.account),
        ("Queue", job.queue),
        ("Cluster", job.cluster),
        ("Application", job.application),
        ("Raw id", job.raw_id if job.raw_id != job.id else ""),
        ("State", state + f", exit code {job.exit_code}" * (job.exit_code not in ("", "0:0"))),
        ("Submitted", when(job.submit)),
        ("Started", when(job.start)),
        ("Ended", when(job.end)),
        ("Last sample", when(job.last_seen) if job.end is None else ""),
        ("Run time", _runtime(job) + limit),
        ("Suspended", duration(job.suspended) if job.suspended else ""),
        ("Nodes", f"{nodes}: {job.nodelist}" if job.nodelist else nodes),
        ("Given", ", ".join([*given, *([size(job.memory)] if job.memory else [])])),
    ]


def condensed(timeline: Timeline) -> Timeline:
    """The mean of its hosts, with a value for each character of a plot."""
    width = min(_PLOT_WIDTH, len(timeline.times))
    known = (part[np.isfinite(part)] for part in np.array_split(timeline.values, width, axis=1))
    means = np.array([[part.mean() if len(part) else np.nan for part in known]], np.float32)
    times = np.array([part[-1] for part in np.array_split(timeline.times, width)])
    return replace(timeline, hosts=("",), times=times, values=means)


def _plot(timeline: Timeline) -> tuple[str, str, str]:
    means = [None if np.isnan(v) else max(float(v), 0.0) for v in condensed(timeline).values[0]]
    top = max(mean or 0.0 for mean in means)
    bars = (" " if mean is None else _BARS[round(7 * mean / (top or 1))] for mean in means)
    return timeline.signal.title, "".join(bars), f"up to {with_unit(top, timeline.signal.unit)}"
