"""What a run used: its hosts' curves, reduced to timelines and summary metrics."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from racktel.jobs.analysis.contention.use import FileSystemUsage, FileSystemUse
from racktel.jobs.analysis.curves import Curve
from racktel.jobs.analysis.host import HostCurves
from racktel.jobs.analysis.reporting import UNSTATED, Reporting
from racktel.jobs.catalog import (
    COVERED_BY,
    DECLARED,
    EACH_GPU,
    FIGURES,
    QUANTITIES,
    SIGNALS,
    TOTALS,
)
from racktel.jobs.identity import host_order
from racktel.jobs.model import IoSize, Timeline
from racktel.jobs.signals.compute import LIFE
from racktel.jobs.signals.declaration import REPORTS, UNIT_SIZES, Sampling
from racktel.jobs.signals.file_systems import FILE_SYSTEMS
from racktel.jobs.signals.io import DAOS_SIZES
from racktel.jobs.signals.pace import hardware_of
from racktel.jobs.stretches import Floats, Stretches, length, outside, overlaps, united
from racktel.jobs.thinning import HANDOVER, SHORTEST_INTERVAL
from racktel.jobs.tracks import BUCKETS, RECENT_STEP, RECENT_STEPS

MIB, GIB = 2**20, 2**30

_NEGLIGIBLE = 0.02  # of a job's CPU time
_EPILOG_SECONDS = 5.0
_HIDDEN_ABSENCE = 10.0  # seconds, between two polls
_DOUBTFUL_SHARE = 0.1  # of the CPU time that a run was given on a host
_GUESSED_SHARE = 0.025  # of a stay; even a wrong guess of its power then changes the energy little
_FEW_READINGS = 60  # of watts, between which a dip or a burst can change the energy by some percent
_HOLE_SHARE = 0.015  # of a short stay, in which even a late first sample matters
_NO_CURVE = {
    *(name for name, quantity in QUANTITIES.items() if quantity.is_final),
    *(quantity.name for quantity in (*LIFE.quantities, *FILE_SYSTEMS.quantities)),
}
_OF_TOTALS = {COVERED_BY[name] for name in TOTALS}
_HIGH_WATER = {
    signal.name
    for signal in DECLARED
    if signal.quantities and signal.quantities[0].sampling is Sampling.PEAK
}
# Signals that can be cycles over another counter.
_RATIOS = {"cpi": "instructions", "frequency": "reference_cycles"}


class Presence(NamedTuple):
    """A run on one host. Times are corrected for the host's clock."""

    start: float
    end: float | None
    began: bool  # the node saw it start
    heard: Stretches  # when the node reported on it
    shared: Stretches  # when the node had another job
    paused: Stretches
    share: float | None  # its mean part of the node
    endings: set[str]  # why the node says that it ended
    reporting: Reporting = UNSTATED  # its stretches are by the host's own clock
    lone_reports: Sequence[float] = ()  # outside `heard`
    unwatched: Stretches = ()  # when the node may have had another job


class Usage:
    """Add the host with the longest stay first: its sample times become the timelines'.

    It holds only what is the run's own, or apportioned to it.
    """

    def __init__(self, start: float, last: float) -> None:
        self.start, self.last = start, last
        self.hosts: dict[str, Presence] = {}
        self.facts: dict[str, str] = {}
        self.executables: Counter[str] = Counter()  # CPU seconds that were seen of each
        # Curve name, then host.
        self.means: dict[str, dict[str, float]] = defaultdict(dict)
        self.peaks: dict[str, dict[str, float]] = defaultdict(dict)
        self.spans: dict[str, dict[str, float]] = defaultdict(dict)  # seconds that a mean is over
        self.totals: dict[str, float] = defaultdict(float)
        self.sampled: dict[str, float] = defaultdict(float)  # seconds, over all hosts
        self.unbroken: Counter[str] = Counter()  # hosts whose samples cover all of their stay
        self.estimated: set[str] = set()  # curves that are not wholly measured
        self.guessed: set[str] = set()  # of those, the ones that lack seconds, however few
        self.rough: set[str] = set()  # curves that may have more gaps than show
        self.may_lack_peak = False  # of its memory
        self.cpu_doubt = 0.0  # seconds, over all hosts
        self.cpu_in_doubt: set[str] = set()  # hosts that may have counted much of others' time
        self.said: dict[str, dict[str, float]] = defaultdict(dict)  # quantities with no curve
        self.unseen_end = np.inf  # for how long the run may have gone on, by the surest host
        self.cpus: dict[str, float] = {}
        self.hardware: dict[str, str] = {}  # equal for hosts of one kind
        self.memory_limits: dict[str, float] = {}
        self.gpus: dict[tuple[str, str], float] = {}  # mean utilisation of each host's GPUs
        self._edges: Floats = np.empty(0)
        self._rows: dict[str, dict[str, Floats]] = defaultdict(dict)
        self._gpu_rows: dict[tuple[str, str], Floats] = {}
        self.gpu_sums: list[float] = []  # for each host, over its GPUs
        self.slowdowns: list[float] = []  # for each host, its later CPU use over its earlier
        self.nominal_ghz: float | None = None
        self.skews: dict[str, float] = {}  # how far each host's clock is ahead
        self.gpu_names: dict[
            str, set[str]
        ] = {}  # its GPUs' numbers and UUIDs, where they are known
        self.file_systems = FileSystemUsage(start, last)

    def add(self, host: str, found: HostCurves) -> None:
        curves, stay = _curves(found), found.stay
        if not self.hosts:
            self._edges = _edges(curves.get("cpu"), stay.skew, self.start, self.last)
        edges = self._edges + stay.skew
        self.hosts[host] = _presence(found)
        self.hardware[host] = hardware_of(found)
        self.facts = found.facts | self.facts
        self.executables.update(found.highest_of_each("job_executable"))
        self.sampled[REPORTS] += _covered(found.hearing.reported, found)
        self.unbroken[REPORTS] += _is_unbroken(found.hearing.heard, found)
        reduced: dict[int, tuple[float, float, float, float]] = {}  # one curve may have two names
        for name, curve in curves.items():
            if id(curve) not in reduced:
                # Of DAOS's size classes, only the totals are shown.
                peak = 0.0 if "/" in name else curve.peak
                reduced[id(curve)] = curve.total, curve.span, peak, _sampled(curve, found)
            total, span, self.peaks[name][host], sampled = reduced[id(curve)]
            self.means[name][host] = total / span if span > 0 else curve.mean
            self.spans[name][host] = span
            self.totals[name] += total
            self.sampled[name] += sampled
            if name in _OF_TOTALS:
                self.unbroken[name] += _is_unbroken(curve.sampled, found)
            if name in SIGNALS or name == "user":
                self._rows[name][host] = curve.on(edges, means=name not in _HIGH_WATER)
        self.rough.update(name for name, curve in curves.items() if curve.is_rough)
        for name in _NO_CURVE.intersection(found.quantities):
            self.said[name][host] = found.last(name) or 0.0
        if peak := max(found.last("job_memory_peak") or 0, self.peaks["memory"].get(host, 0)):
            self.peaks["memory_peak"][host] = peak
        self.may_lack_peak |= found.may_lack_peak
        latest_end = found.last("job_latest_end") or stay.finish
        self.unseen_end = min(self.unseen_end, max(latest_end - stay.finish, 0.0))
        if found.memory_limit:
            self.memory_limits[host] = found.memory_limit
        if found.cpus:
            self.cpus[host] = found.cpus
        if (slowdown := _slowdown(curves.get("user"), found.watch.maybe_over_from)) is not None:
            self.slowdowns.append(slowdown)
        self._add_guesses(host, found, curves)
        self._add_gpus(host, found, edges)
        self._add_cycles(host, found, edges)
        self.skews[host] = stay.skew
        if found.gpus or "job_gpus" in found.quantities:
            self.gpu_names[host] = {
                n.lower() for n in (*found.labels("job_gpu_names"), *found.gpus)
            }
        self.file_systems.add(host, found, curves)

    def file_system_uses(self) -> list[FileSystemUse]:
        steps = np.diff(self._edges)
        return self.file_systems.uses(float(np.percentile(steps, 75)) if len(steps) else 0.0)

    def add_whole(self, name: str, curve: Curve, share: float) -> None:
        """A counter of that share of the whole run, which no host has. Add it after the hosts."""
        self.totals[name], self.sampled[name] = curve.total, share * curve.span * len(self.hosts)
        self.unbroken[name] = len(self.hosts)
        if name in SIGNALS:
            self._rows[name] = {"servers": curve.on(self._edges)}

    @property
    def shared(self) -> bool:
        return any(presence.shared for presence in self.hosts.values())

    @property
    def suspended(self) -> float:
        return max((length(presence.paused) for presence in self.hosts.values()), default=0.0)

    def seconds_sampled(self, figure: str) -> float:
        """Over all hosts."""
        return self.sampled.get(COVERED_BY[figure]) or self.sampled.get(
            _RATIOS.get(COVERED_BY[figure], ""), 0.0
        )

    def timelines(self) -> dict[str, Timeline]:
        timelines = {}
        for name, signal in SIGNALS.items():
            if rows := self._rows.get(name):
                hosts = tuple(sorted(rows, key=host_order))
                with np.errstate(over="ignore"):
                    values = np.array([rows[host] for host in hosts], np.float32)
                values /= UNIT_SIZES.get(signal.unit, 1)
                values[np.isinf(values)] = np.nan
                if not np.isnan(values).all():
                    start, times = float(self._edges[0]), self._edges[1:]
                    timelines[name] = Timeline(signal, hosts, start, times, values)
        return timelines

    def each_gpu(self) -> dict[str, Timeline]:
        """Empty unless a host has several: its mean would hide one that idles."""
        if len(self._gpu_rows) <= len(self.gpu_sums):
            return {}
        gpus = sorted(self._gpu_rows, key=lambda gpu: [*map(host_order, gpu)])
        shares = np.array([self._gpu_rows[gpu] for gpu in gpus]).clip(0, 1)
        names = tuple(f"{host} GPU {name}" for host, name in gpus)
        values = (shares / UNIT_SIZES[EACH_GPU.unit]).astype(np.float32)
        start, times = float(self._edges[0]), self._edges[1:]
        return {EACH_GPU.name: Timeline(EACH_GPU, names, start, times, values)}

    def metrics(self) -> dict[str, float]:
        reduced = ((one, one.reduce(self)) for one in FIGURES.values() if one.reduce)
        return {
            figure.name: float(value / UNIT_SIZES.get(figure.unit, 1))
            for figure, value in reduced
            if value is not None and np.isfinite(value)
        }

    def daos_io(self) -> tuple[IoSize, ...]:
        found = []
        for operation in ("read", "write"):
            for size in DAOS_SIZES:
                count = self.totals.get(f"daos_count/{operation}/{size}", 0)
                seconds = self.totals.get(f"daos_time/{operation}/{size}")
                if 1 <= count < 2**63:
                    latency = None if seconds is None else seconds / count
                    found.append(IoSize(operation, size, round(count), latency))
        return tuple(found)

    def cpu_share(self) -> float | None:
        """Of the CPU time that it was given, where and while it was measured."""
        spans = {host: span for host, span in self.spans["cpu"].items() if host in self.cpus}
        given = sum(self.cpus[host] * span for host, span in spans.items())
        used = sum(self.means["cpu"][host] * span for host, span in spans.items())
        return used / given if given else None

    def imbalance(self) -> float | None:
        rows = self._rows.get("user")
        return _imbalance(np.array([*rows.values()])) if rows else None

    def _add_guesses(self, host: str, found: HostCurves, curves: dict[str, Curve]) -> None:
        """What was guessed is an estimate, and no sample covers it."""
        stay, power, cpu = found.stay, curves.get("power"), curves.get("cpu")
        if power and _is_estimate(power, found):
            self.estimated.add("power")
            self._take_off("power", min(_guessed_seconds(found), _sampled(power, found)))
        guessed = _held_at_the_begin(cpu, found) if cpu else 0.0
        doubt, used = (found.last(name) or 0 for name in ("job_cpu_doubt", "job_cpu"))
        if cpu and used and stay.end and not found.reporting.stated:
            # An older node gives a job whatever ran in the absence in which it ended. One that is
            # too short to show must at least not overrule accounting.
            since = stay.start if found.was_over_when_seen else found.watch.maybe_over_from
            doubt = max(doubt, _used_since(cpu, since))
            self.cpu_doubt += max(_used_since(cpu, stay.finish - _HIDDEN_ABSENCE) - doubt, 0)
        self.cpu_doubt += doubt
        if doubt > _DOUBTFUL_SHARE * (found.cpus or 1) * (stay.finish - stay.start):
            self.cpu_in_doubt.add(host)
        sampled, is_in_doubt = _sampled(cpu, found) if cpu else 0.0, doubt > _NEGLIGIBLE * used
        if is_in_doubt:
            guessed += sampled * doubt / max(used, doubt)
        if guessed or is_in_doubt:
            for name in ("cpu",) if "cpu_user" in curves else ("cpu", "user"):
                self.estimated.add(name)
                self._take_off(name, min(guessed, sampled))

    def _take_off(self, name: str, seconds: float) -> None:
        if seconds:
            self.guessed.add(name)
            self.sampled[name] -= seconds

    def _add_gpus(self, host: str, found: HostCurves, edges: Floats) -> None:
        if found.gpus:
            self._gpu_rows |= {(host, name): curve.on(edges) for name, curve in found.gpus.items()}
            self.gpus |= {(host, name): curve.mean for name, curve in found.gpus.items()}
            self.gpu_sums.append(sum(map(_inner_mean, found.gpus.values())))

    def _add_cycles(self, host: str, found: HostCurves, edges: Floats) -> None:
        if given := found.members("nominal_ghz"):
            self.nominal_ghz = given[max(given)].peak  # members are the times of the imports
        if cycles := found.get("cycles"):
            factors = {"cpi": 1.0, "frequency": (self.nominal_ghz or 0) * 1e9}
            for name, quantity in _RATIOS.items():
                if (below := found.get(quantity)) and factors[name]:
                    rates = below.on(edges)
                    ratio = cycles.on(edges) / np.where(rates > 0, rates, np.nan)
                    self._rows[name][host] = factors[name] * ratio


def _curves(found: HostCurves) -> dict[str, Curve]:
    """Every quantity, and each signal from the best source that the host has for it."""
    curves = {name: found.get(name) for name in found.quantities if name not in _NO_CURVE}
    for signal in DECLARED:
        if signal.curve:
            curves[signal.name] = signal.curve(found)
        for name, curve_of in signal.more_curves.items():
            curves[name] = curve_of(found)
    return {name: curve for name, curve in curves.items() if curve}


def _presence(found: HostCurves) -> Presence:
    stay = found.stay
    heard, shared, paused, unwatched = (
        [(since - stay.skew, until - stay.skew) for since, until in stretches]
        for stretches in (found.hearing.heard, found.company, found.paused, found.watch.absences)
    )
    end = None if stay.end is None else stay.end - stay.skew
    start, lone = stay.start - stay.skew, [time - stay.skew for time in found.hearing.lone_reports]
    rest = found.share, found.labels("job_ended"), found.reporting, lone, unwatched
    return Presence(start, end, stay.began, heard, shared, paused, *rest)


def _sampled(curve: Curve, found: HostCurves) -> float:
    return _covered(curve.sampled, found) + curve.margin * (not found.reporting.doubtful)


def _covered(sampled: Stretches, found: HostCurves) -> float:
    doubtful = found.reporting.doubtful
    lacking = united(found.paused, doubtful) if doubtful else found.paused
    return length(outside(sampled, lacking))


def _is_unbroken(sampled: Stretches, found: HostCurves) -> bool:
    """A stay with no end may have readings on their way, and only lags."""
    stay = found.stay
    until = sampled[-1][1] if sampled and stay.end is None else stay.finish
    if stay.latest_end and not stay.overdue:  # it went on while the collector was away
        until = max(until, stay.held_until or stay.latest_end)
    holes = outside([(stay.start, until)], united(sampled, found.paused))
    longest = min(max(_HOLE_SHARE * (until - stay.start), SHORTEST_INTERVAL), HANDOVER)
    if found.last("job_unwatched_time"):  # a job may read all its input in its first second
        longest = SHORTEST_INTERVAL
    return all(until - since <= longest for since, until in holes)


def _is_estimate(power: Curve, found: HostCurves) -> bool:
    is_bridged = not power.cumulative and outside(power.gaps, power.skipped)
    is_sparse = not (power.cumulative or power.is_thinned) and len(power.times) < _FEW_READINGS
    return bool(found.dividing or is_bridged or is_sparse or _guessed_seconds(found))


def _guessed_seconds(found: HostCurves) -> float:
    """An end that was learnt later has no sample, so a meter's reading there is a guess."""
    stay, heard = found.stay, found.hearing.heard
    unseen = stay.finish - (heard[-1][1] if heard else stay.start) if stay.overdue else 0.0
    unseen = max(unseen, found.hearing.unmetered_end)
    return unseen if unseen > _GUESSED_SHARE * (stay.finish - stay.start) else 0.0


def _held_at_the_begin(cpu: Curve, found: HostCurves) -> float:
    """With no counter, the node's first reading stands for the time in which it was away."""
    stay, seconds = found.stay, found.hearing.unwatched_begin
    is_held = not cpu.cumulative and cpu.times[0] <= stay.start
    least = max(_GUESSED_SHARE * (stay.finish - stay.start), HANDOVER)
    return seconds if is_held and seconds > least else 0.0


def _used_since(cpu: Curve, moment: float) -> float:
    return float(cpu.totals[-1] - np.interp(moment, cpu.times, cpu.totals))


def _inner_mean(gpu: Curve) -> float:
    """TACC's mean leaves out the samples at the begin and the end."""
    if gpu.is_thinned or gpu.skipped:
        return gpu.mean
    return float((gpu.values[1:-1] if len(gpu.values) > 2 else gpu.values).mean())


def _edges(clock: Curve | None, skew: float, start: float, last: float) -> Floats:
    """The sample times themselves where they can serve, so that nothing is interpolated."""
    last = max(last, start + 1e-3)
    even = np.linspace(start, last, int(np.clip((last - start) / 2, 1, BUCKETS)) + 1)
    if not clock or length(clock.extent) < 0.9 * (last - start) or len(clock.times) < 2:
        return even
    times = clock.times - skew
    usual = float(np.percentile(np.diff(times), 75))
    if unseen := united(clock.gaps, clock.skipped):  # other hosts may have reported meanwhile
        even = even[:: max(int(usual / (even[1] - even[0])), 1)]
        times = np.union1d(times, even[1:][overlaps(unseen, even + skew) > 0.99 * np.diff(even)])
    shortest = min(usual / (4 if clock.is_thinned else 20), RECENT_STEP / 2)
    edges = [times[0]]
    for time in times[1:].tolist():
        if time - edges[-1] >= shortest:
            edges.append(time)
    edges[-1] = times[-1]
    if len(edges) > BUCKETS + 3 + RECENT_STEPS * (usual > RECENT_STEP):
        edges = [edges[round(n * (len(edges) - 1) / BUCKETS)] for n in range(BUCKETS + 1)]
    return np.array(edges)


def _imbalance(rates: Floats) -> float:
    """TACC's node_imbalance: how far the worst host is behind the busiest, on average."""
    busiest = np.fmax.reduce(rates, axis=0)
    behind = (busiest - rates) / np.where(busiest > 0, busiest, np.nan)
    known = np.isfinite(behind).sum(axis=1)
    return float((np.nansum(behind, axis=1) / np.maximum(known, 1)).max())


def _slowdown(user: Curve | None, until: float) -> float | None:
    """TACC's time_imbalance, with its quirk: the earlier mean lacks one interval."""
    if not user or user.skipped:
        return None
    # A node samples several times between a job's exit and its epilog. The first ends the work.
    count = int(user.times.searchsorted(min(user.times[-1] - _EPILOG_SECONDS, until))) + 1
    if count < 5:
        return None
    # The rate between two samples at a hook or a restart is noise, and would count for long.
    lengths = np.diff(user.times[:count], prepend=-np.inf)
    kept = np.flatnonzero(lengths >= min(HANDOVER, float(np.median(lengths)) / 4))
    if (count := len(kept)) < 5:
        return None
    times, totals = user.times[kept], user.totals[kept]
    rates = np.diff(totals) / np.diff(times) if user.cumulative else user.values[kept[1:]]
    middles = (times[1:] + times[:-1]) / 2
    areas = np.append(0.0, np.cumsum((rates[1:] + rates[:-1]) / 2 * np.diff(middles)))
    splits = np.arange(2, count - 2)
    before = areas[splits - 1] / (middles[splits] - middles[0])
    after = (areas[-1] - areas[splits]) / (middles[-1] - middles[splits])
    ratios = after[before > 0] / before[before > 0]
    return float(ratios.min()) if len(ratios) else None
