"""What a run used: its hosts' curves, reduced to timelines and summary metrics."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from racktel.jobs.catalog import SIGNALS
from racktel.jobs.curves import Curve, HostCurves, summed
from racktel.jobs.model import IoSize, Timeline
from racktel.jobs.names import host_order
from racktel.jobs.quantities import DAOS_SIZES, FLOP_WIDTHS, KINDS, Kind
from racktel.jobs.tracks import BUCKETS, Floats

MIB, GIB = 2**20, 2**30
_CACHE_LINE = 64

# Metric: the curve, and what to divide by. Averages are over time and hosts.
_AVERAGES = {
    "avg_cpuusage": ("user", 1),
    "avg_blockbw": ("disk", MIB),
    "avg_ethbw": ("ethernet", MIB),
    "avg_fabricbw": ("fabric", MIB),
    "avg_lnetbw": ("lnet", MIB),
    "avg_lnetmsgs": ("lnet_messages", 1),
    "avg_mdcreqs": ("mdc_requests", 1),
    "avg_oscreqs": ("osc_requests", 1),
    "avg_openclose": ("lustre_opens", 1),
    "avg_flops_64b": ("flop64", 1e9),
    "avg_flops_32b": ("flop32", 1e9),
    "avg_mbw": ("memory_bandwidth", GIB),
    "avg_loads": ("loads", 1),
    "avg_l1loadhits": ("l1_hits", 1),
    "avg_l2loadhits": ("l2_hits", 1),
    "avg_llcloadhits": ("llc_hits", 1),
    "avg_cpi": ("cpi_level", 1),
    "avg_freq": ("clock", 1e9),
}
_PEAKS = {
    "mem_hwm": ("memory_peak", GIB),
    "gpu_mem_hwm": ("gpu_memory", GIB),
    "max_load15": ("load15", 1),
    "max_fabricbw": ("fabric", MIB),
    "max_packetrate": ("fabric_packets", 1),
    "max_lnetbw": ("lnet", MIB),
    "max_mds": ("lustre_metadata", 1),
    "max_temperature": ("temperature", 1),
}
_TOTALS = {
    "cpu_seconds": ("cpu", 1),
    "energy_kwh": ("power", 3.6e6),
    "daos_read_bytes": ("daos_read", 1),
    "daos_write_bytes": ("daos_write", 1),
    "lustre_read_bytes": ("lustre_read", 1),
    "lustre_write_bytes": ("lustre_write", 1),
}
_RATIOS = {
    "avg_cpi": ("cycles", "instructions", 1),
    "avg_mdcwait": ("mdc_wait", "mdc_requests", 1e6),
    "avg_oscwait": ("osc_wait", "osc_requests", 1e6),
    "avg_packetsize": ("fabric", "fabric_packets", 1 / MIB),
}
_PEAKED = {curve for curve, _ in _PEAKS.values()} | {"memory", "metadata", "heat"}
_DIVISORS = {"GiB": GIB, "GiB/s": GIB, "MiB/s": MIB, "GFLOP/s": 1e9, "GHz": 1e9, "%": 0.01}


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
        self._gpu_sums: list[float] = []
        self._slowdowns: list[float] = []
        self._nominal_ghz: float | None = None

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
            if name in _PEAKED:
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
            self._slowdowns.append(slowdown)
        self._add_gpus(host, found)
        self._add_cycles(host, found)

    def timelines(self) -> dict[str, Timeline]:
        timelines = {}
        for name, signal in SIGNALS.items():
            if rows := self._rows.get(name):
                hosts = tuple(sorted(rows, key=host_order))
                with np.errstate(over="ignore"):
                    values = np.array([rows[host] for host in hosts], np.float32)
                values /= _DIVISORS.get(signal.unit, 1)
                values[np.isinf(values)] = np.nan
                if not np.isnan(values).all():
                    start, times = float(self._edges[0]), self._edges[1:]
                    timelines[name] = Timeline(signal, hosts, start, times, values)
        return timelines

    def metrics(self) -> dict[str, float]:
        return {name: float(value) for name, value in self._metrics() if np.isfinite(value)}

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

    def _metrics(self) -> Iterator[tuple[str, float]]:
        totals = dict(self.totals)
        for name, (curve, divisor) in _AVERAGES.items():
            if means := self.means.get(curve):
                yield name, sum(means.values()) / len(means) / divisor
        for name, (curve, divisor) in _PEAKS.items():
            if peaks := self.peaks.get(curve):
                yield name, max(peaks.values()) / divisor
        for name, (curve, divisor) in _TOTALS.items():
            if curve in totals:
                yield name, totals[curve] / divisor
        for name, (above, below, factor) in _RATIOS.items():
            if above in totals and totals.get(below):
                yield name, totals[above] / totals[below] * factor
        if self._nominal_ghz and totals.get("cycles") and totals.get("reference_cycles"):
            yield "avg_freq", self._nominal_ghz * totals["cycles"] / totals["reference_cycles"]
        if totals.get("dram_activates") and totals.get("dram_accesses"):
            yield "avg_page_hitrate", 1 - totals["dram_activates"] / totals["dram_accesses"]
        for bits, widths in FLOP_WIDTHS.items():
            counts = {n: totals[f"fp{bits}_{n}"] for n in widths if f"fp{bits}_{n}" in totals}
            if 1 in counts and (flop := sum(n * count for n, count in counts.items())):
                yield f"vecpercent_{bits}b", 100 * (flop - counts[1]) / flop
                yield f"avg_vector_width_{bits}b", flop / sum(counts.values())
        yield from self._efficiencies()
        if self._slowdowns:
            yield "time_imbalance", min(self._slowdowns)
        if rows := self._rows.get("user"):
            yield "node_imbalance", _imbalance(np.array([*rows.values()]))

    def _efficiencies(self) -> Iterator[tuple[str, float]]:
        if self._cpu_capacity:
            yield "cpu_efficiency", 100 * self._cpu_used / self._cpu_capacity
        peaks = self.peaks["memory_peak"]
        if both := [host for host in peaks if host in self.memory_limits]:
            used = sum(peaks[host] for host in both)
            yield "memory_efficiency", 100 * used / sum(self.memory_limits[host] for host in both)
        if self.gpus:
            yield "gpu_efficiency", 100 * sum(self.gpus.values()) / len(self.gpus)
            yield "avg_gpuutil", 100 * sum(self._gpu_sums) / len(self._gpu_sums)

    def _add_gpus(self, host: str, found: HostCurves) -> None:
        if gpus := found.members.get("job_gpu") or found.members.get("node_gpu"):
            self.gpus |= {(host, name): curve.mean for name, curve in gpus.items()}
            inner = (c.values[1:-1] if len(c.values) > 2 else c.values for c in gpus.values())
            self._gpu_sums.append(sum(float(values.mean()) for values in inner))

    def _add_cycles(self, host: str, found: HostCurves) -> None:
        if given := found.members.get("nominal_ghz"):
            self._nominal_ghz = given[max(given)].peak  # members are the times of the imports
        if cycles := found.get("cycles"):
            nominal = (self._nominal_ghz or 0) * 1e9
            for name, below, factor in (
                ("cpi", found.get("instructions"), 1),
                ("frequency", found.get("reference_cycles"), nominal),
            ):
                if below and factor:
                    rates = below.on(self._edges)
                    ratio = cycles.on(self._edges) / np.where(rates > 0, rates, np.nan)
                    self._rows[name][host] = factor * ratio


def _curves(found: HostCurves) -> dict[str, Curve]:
    """Every counter, and each signal from the best source that the host has for it."""
    get: Callable[[str], Curve | None] = found.get
    cpu = get("job_cpu") or summed(get("cpu_user"), get("cpu_other"))
    if not cpu and (cpus := found.peak("node_cpus")):
        cpu = found.weighted({"busy_share": cpus})
    flop = {
        bits: found.weighted({f"flop{bits}": 1} | {f"fp{bits}_{n}": n for n in widths})
        or get(f"flop{bits}_rate")
        for bits, widths in FLOP_WIDTHS.items()
    }
    gpu = "job_gpu" if "job_gpu" in found.members else "node_gpu"
    plain = ("load15", "temperature", "heat", "cpi_level", "clock")
    curves = {q: get(q) for q in found.members if KINDS[q] <= Kind.OWN_COUNTER or q in plain}
    curves |= {
        "cpu": cpu,
        "user": get("cpu_user") or cpu,
        "memory": get("job_memory") or get("node_memory"),
        "gpu": found.weighted({gpu: 1 / len(found.members.get(gpu, "-"))}),
        "gpu_memory": get("job_gpu_memory") or get("node_gpu_memory"),
        "flop64": flop[64],
        "flop32": flop[32],
        "flops": summed(*flop.values()) or get("flop_rate"),
        "memory_bandwidth": found.weighted({"dram_accesses": _CACHE_LINE}) or get("dram_rate"),
        "cpi": get("cpi_level"),
        "frequency": get("clock"),
        "lustre": summed(get("lustre_read"), get("lustre_write")),
        "metadata": summed(get("lustre_metadata"), get("daos_metadata")),
        "disk": get("disk") or get("job_io"),
        "power": get("power") or summed(get("cpu_energy"), get("gpu_energy")),
    }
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
