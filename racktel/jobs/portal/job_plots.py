"""A job's timelines as plots, with its limits, findings and events on them."""

from collections.abc import Mapping, Sequence

from racktel.jobs.catalog import EACH_GPU, SIGNALS
from racktel.jobs.events.model import Event, Nature
from racktel.jobs.model import Job, Timeline
from racktel.jobs.portal.formats import amount, host_link
from racktel.jobs.portal.plots import Limit, Plot, PlotMark

_FURTHEST = 366 * 86400.0  # of accounting's times from the samples; beyond it they are wrong
_FEW_HOSTS = 4  # a finding about more singles none of them out


def plots_of(
    job: Job, timelines: Mapping[str, Timeline], events: Sequence[Event], now: float
) -> list[Plot]:
    """Those that show a finding come first."""
    shown = {name: timelines[name] for name in SIGNALS if name in timelines}
    if not shown:
        return []
    if "gpu" in shown and EACH_GPU.name in timelines:
        shown["gpu"] = timelines[EACH_GPU.name]
    axis = _axis(job, [*shown.values()], now)
    everywhere = []
    if job.start and job.time_limit:
        limit = job.start + job.time_limit + (job.suspended or 0)
        everywhere.append(PlotMark(limit, limit, "Time limit"))
    everywhere += [event_mark(event, axis[1]) for event in gravest_first(events)]
    order = dict.fromkeys([*(one.signal for one in job.findings if one.signal in shown), *shown])
    return [_plot(job, name, shown[name], axis, everywhere) for name in order]


def gravest_first(events: Sequence[Event]) -> list[Event]:
    """Among equals, the newest."""
    return sorted(events, key=lambda event: (-event.severity, -event.time))


def event_mark(event: Event, axis_end: float) -> PlotMark:
    until = max(axis_end, event.time) if event.stands else event.ended or event.until
    label = f"{event.host}: {event.summary or event.kind}"
    return PlotMark(event.time, until, label, event_tone(event))


def event_tone(event: Event) -> str:
    return "well" if event.nature is Nature.RECOVERY else event.severity.name.lower()


def _plot(
    job: Job, name: str, timeline: Timeline, axis: tuple[float, float], everywhere: list[PlotMark]
) -> Plot:
    marks = [
        PlotMark(
            finding.since,
            axis[1] if finding.until is None else finding.until,
            finding.title,
            finding.severity.name.lower(),
            f"#finding-{finding.code}" if finding.signal == name else "",
        )
        for finding in job.findings
        if finding.since is not None and finding.signal in (name, "")
    ]
    is_of_gpus = timeline.signal == EACH_GPU
    return Plot(
        name,
        timeline.signal.title,
        timeline.signal.unit,
        timeline.hosts,
        timeline.values,
        timeline.times,
        timeline.start,
        link_of=lambda row: host_link(row.partition(" ")[0]),
        noun="GPU" if is_of_gpus else "node",
        suspects=[
            host
            for finding in job.findings
            if finding.signal == name and len(finding.hosts) <= _FEW_HOSTS
            for host in finding.hosts
        ],
        limit=_limit(job, name),
        marks=[one for one in marks + everywhere if one.since <= axis[1] and one.until >= axis[0]],
        axis=axis,
    )


def _axis(job: Job, timelines: list[Timeline], now: float) -> tuple[float, float]:
    """The whole run, so that time without samples shows as such."""
    first = min(one.start for one in timelines)
    last = max(float(one.times[-1]) for one in timelines)
    # Samples that stopped long ago must not be squeezed to nothing.
    until = min(now, 2 * last - first) if job.end is None else job.end
    since = max(min(first, job.start or first), first - _FURTHEST)
    return since, max(last, min(until, last + _FURTHEST), since + 1)


def _limit(job: Job, signal: str) -> Limit | None:
    given = {"cpu": job.cpus, "memory": job.memory and job.memory / 2**30}.get(signal)
    if not given or not job.nodes:
        return None
    each = given / job.nodes
    words = "given" if job.nodes == 1 else "given, mean per node"
    return Limit(each, f"{amount(each, SIGNALS[signal].unit)} {words}")
