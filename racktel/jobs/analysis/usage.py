"""What a run used: its hosts' curves, reduced to timelines and summary metrics."""

from collections import defaultdict

import numpy as np

from racktel.jobs.analysis.curves import Curve, HostCurves
from racktel.jobs.catalog import DECLARED, FIGURES, SIGNALS
from racktel.jobs.identity import host_order
from racktel.jobs.model import IoSize, Timeline
from racktel.jobs.signals.declaration import UNIT_SIZES
from racktel.jobs.signals.io import DAOS_SIZES
from racktel.jobs.tracks import BUCKETS, Floats

MIB, GIB = 2**20, 2**30


class Usage:
    """Add the host with the longest stay first: its sample times become the timelines'."""

    def __init__(self, start: float, last: float) -> None:
        self.start, self.last = start, last
        self.hosts: list[str] = []
        self.facts: dict[str, str] = {}
        # Curve name, then host.
        self.means: dict[str, dict[str, float]] = defaultdict(dict)
        self.peaks: dict[str, dict[str, float]] = defaultdict(dict)
        self.totals: dict[str, float] = defaultdict(float)
        self.cpus: dict[str, float] = {}
        self.memory_limits: dict[str, float] = {}
        self.gpus: dict[tuple[str, str], float] = {}  # mean utilisation of each host's GPUs
        self._cpu_capacity = 0.0  # seconds that the hosts in `cpus` could have used
        self._cpu_used = 0.0
        self._edges: Floats = np.empty(0)
        self._rows: dict[str, dict[str, Floats]] = defaultdict(dict)
        self.gpu_sums: list[float] = []  # for each host, over its GPUs
        self.slowdowns: list[float] = []  # for each host, its later CPU use over its earlier
        self.nominal_ghz: float | None = None

    def add(self, host: str, found: HostCurves) -> None:
        curves = _curves(found)
        if not self.hosts:
            self._edges = _edges(curves.get("cpu"), self.start, self.last)
        self.hosts.append(host)
        shared = "true" in (self.facts.get("shared"), found.facts.get("shared"))
        self.facts = found.facts | self.facts | ({"shared": "true"} if shared else {})
        for name, curve in curves.items():
            self.means[name][host] = curve.mean
            self.totals[name] += curve.total
            if "/" not in name:  # of DAOS's size classes, only the totals are shown
                self.peaks[name][host] = curve.peak
            if name in SIGNALS or name == "user":
                self._rows[name][host] = curve.on(self._edges)
        if peak := max(found.peak("job_memory_peak") or 0, self.peaks["memory"].get(host, 0)):
            self.peaks["memory_peak"][host] = peak
        if limit := found.peak("job_memory_limit", "node_memory_total"):
            self.memory_limits[host] = limit
        if cpus := found.peak("job_cpus", "node_cpus"):
            self.cpus[host] = cpus
            if cpu := curves.get("cpu"):
                self._cpu_capacity += cpus * cpu.span
                self._cpu_used += cpu.total
        if "user" in curves and (slowdown := _slowdown(curves["user"])) is not None:
            self.slowdowns.append(slowdown)
        self._add_gpus(host, found)
        self._add_cycles(host, found)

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
        """Of the CPU time that it was given."""
        return self._cpu_used / self._cpu_capacity if self._cpu_capacity else None

    def imbalance(self) -> float | None:
        rows = self._rows.get("user")
        return _imbalance(np.array([*rows.values()])) if rows else None

    def _add_gpus(self, host: str, found: HostCurves) -> None:
        if gpus := found.members.get("job_gpu") or found.members.get("node_gpu"):
            self.gpus |= {(host, name): curve.mean for name, curve in gpus.items()}
            inner = (c.values[1:-1] if len(c.values) > 2 else c.values for c in gpus.values())
            self.gpu_sums.append(sum(float(values.mean()) for values in inner))

    def _add_cycles(self, host: str, found: HostCurves) -> None:
        if given := found.members.get("nominal_ghz"):
            self.nominal_ghz = given[max(given)].peak  # members are the times of the imports
        if cycles := found.get("cycles"):
            nominal = (self.nominal_ghz or 0) * 1e9
            for name, below, factor in (
                ("cpi", found.get("instructions"), 1),
                ("frequency", found.get("reference_cycles"), nominal),
            ):
                if below and factor:
                    rates = below.on(self._edges)
                    ratio = cycles.on(self._edges) / np.where(rates > 0, rates, np.nan)
                    self._rows[name][host] = factor * ratio


def _curves(found: HostCurves) -> dict[str, Curve]:
    """Every quantity, and each signal from the best source that the host has for it."""
    curves = {quantity: found.get(quantity) for quantity in found.members}
    for signal in DECLARED:
        if signal.curve:
            curves[signal.name] = signal.curve(found)
        curves |= {name: curve_of(found) for name, curve_of in signal.more_curves.items()}
    return {name: curve for name, curve in curves.items() if curve}


def _edges(clock: Curve | None, start: float, last: float) -> Floats:
    """The sample times themselves where they can serve, so that nothing is interpolated."""
    last = max(last, start + 1e-3)
    if not clock or clock.span < 0.9 * (last - start) or len(clock.times) < 2:
        return np.linspace(start, last, int(np.clip((last - start) / 2, 1, BUCKETS)) + 1)
    shortest = float(np.percentile(np.diff(clock.times), 75)) / 20
    edges = [clock.times[0]]
    for time in clock.times[1:].tolist():
        if time - edges[-1] >= shortest:
            edges.append(time)
    edges[-1] = clock.times[-1]
    if len(edges) > BUCKETS + 3:
        return np.array([*edges[: -1 : -(-len(edges) // BUCKETS)], edges[-1]])
    return np.array(edges)


def _imbalance(rates: Floats) -> float:
    """TACC's node_imbalance: how far the worst host is behind the busiest, on average."""
    busiest = np.fmax.reduce(rates, axis=0)
    behind = (busiest - rates) / np.where(busiest > 0, busiest, np.nan)
    known = np.isfinite(behind).sum(axis=1)
    return float((np.nansum(behind, axis=1) / np.maximum(known, 1)).max())


def _slowdown(user: Curve) -> float | None:
    """TACC's time_imbalance, with its quirk: the earlier mean lacks one interval."""
    if len(user.times) < 5:
        return None
    rates = user.on(user.times)
    middles = (user.times[1:] + user.times[:-1]) / 2
    areas = np.append(0.0, np.cumsum((rates[1:] + rates[:-1]) / 2 * np.diff(middles)))
    splits = np.arange(2, len(user.times) - 2)
    before = areas[splits - 1] / (middles[splits] - middles[0])
    after = (areas[-1] - areas[splits]) / (middles[-1] - middles[splits])
    ratios = after[before > 0] / before[before > 0]
    return float(ratios.min()) if len(ratios) else None
