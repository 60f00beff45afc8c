"""What the CPUs' event counters show, from LIKWID, perf or TACC Stats."""

from __future__ import annotations

from typing import TYPE_CHECKING

from racktel.jobs.signals.declaration import (
    Feed,
    Figure,
    JobSignal,
    Quantity,
    average,
    counter,
    last_word,
    level,
    ratio,
)

if TYPE_CHECKING:
    from racktel.jobs.analysis.curves import Curve
    from racktel.jobs.analysis.host import HostCurves
    from racktel.jobs.analysis.usage import Usage

# LIKWID may give a metric for several scopes, in this label; the first that comes is taken.
SCOPE_LABEL = "type"
# Floating-point instructions are counted by the number of operations in each.
FLOP_WIDTHS = {64: (1, 2, 4, 8), 32: (1, 4, 8, 16)}

_CACHE_LINE = 64
_PRECISIONS = {64: "double", 32: "single"}


def _likwid(name: str, metrics: str, scale: float = 1e6, mean: bool = False) -> Quantity:
    """By ClusterCockpit's usual name, and that of LIKWID's own group.

    They are in millions unless their unit begins with G.
    """
    return level(name, *(Feed(one, scale, by=SCOPE_LABEL, mean=mean) for one in metrics.split()))


def _flop(host: HostCurves, bits: int) -> Curve | None:
    weights = {f"flop{bits}": 1} | {f"fp{bits}_{n}": n for n in FLOP_WIDTHS[bits]}
    return host.weighted(weights) or host.get(f"flop{bits}_rate")


def _flop_figures(bits: int) -> list[Figure]:
    def counts(usage: Usage) -> tuple[float, float, float] | None:
        """Operations, instructions, and scalar instructions."""
        names = {n: f"fp{bits}_{n}" for n in FLOP_WIDTHS[bits]}
        found = {n: usage.totals[name] for n, name in names.items() if name in usage.totals}
        operations = sum(n * count for n, count in found.items())
        return (operations, sum(found.values()), found[1]) if 1 in found and operations else None

    def vectorised(usage: Usage) -> float | None:
        return (found[0] - found[2]) / found[0] if (found := counts(usage)) else None

    def width(usage: Usage) -> float | None:
        return found[0] / found[1] if (found := counts(usage)) else None

    word = _PRECISIONS[bits]
    return [
        Figure(
            f"avg_flops_{bits}b",
            f"{word.title()}-precision rate",
            "GFLOP/s",
            average(f"flop{bits}"),
        ),
        Figure(f"vecpercent_{bits}b", f"Vectorised, {word} precision", "%", vectorised),
        Figure(f"avg_vector_width_{bits}b", f"Vector width, {word} precision", "", width),
    ]


def _page_hit_rate(usage: Usage) -> float | None:
    misses = ratio("dram_activates", "dram_accesses")(usage)
    return 1 - misses if misses else None


def _cycles_an_instruction(usage: Usage) -> float | None:
    counted = ratio("cycles", "instructions")(usage)
    return average("cpi_level")(usage) if counted is None else counted


def _clock(usage: Usage) -> float | None:
    if usage.nominal_ghz and (share := ratio("cycles", "reference_cycles")(usage)):
        return usage.nominal_ghz * 1e9 * share
    return average("clock")(usage)


FLOPS = JobSignal(
    "flops",
    "Floating-point rate",
    "GFLOP/s",
    quantities=[
        counter("flop64"),
        *(counter(f"fp{bits}_{n}") for bits, widths in FLOP_WIDTHS.items() for n in widths),
        _likwid("flop_rate", "flops_any"),
        _likwid("flop64_rate", "flops_dp likwid_dp_mflop_per_s"),
        _likwid("flop32_rate", "flops_sp likwid_sp_mflop_per_s"),
    ],
    curve=lambda host: host.sum(_flop(host, 64), _flop(host, 32)) or host.get("flop_rate"),
    more_curves={"flop64": lambda host: _flop(host, 64), "flop32": lambda host: _flop(host, 32)},
    figures=[*_flop_figures(64), *_flop_figures(32)],
)
MEMORY_BANDWIDTH = JobSignal(
    "memory_bandwidth",
    "Memory bandwidth",
    "GiB/s",
    quantities=[
        *map(
            counter, ("dram_accesses", "dram_activates", "loads", "l1_hits", "l2_hits", "llc_hits")
        ),
        _likwid("dram_rate", "mem_bw likwid_memory_bandwidth_mbytes_per_s"),
    ],
    curve=lambda host: host.weighted({"dram_accesses": _CACHE_LINE}) or host.get("dram_rate"),
    figures=[
        Figure("avg_mbw", "Memory bandwidth", "GiB/s", average("memory_bandwidth")),
        Figure("avg_page_hitrate", "DRAM page hit rate", "", _page_hit_rate),
        Figure("avg_loads", "Loads", "1/s", average("loads")),
        Figure("avg_l1loadhits", "L1 load hits", "1/s", average("l1_hits")),
        Figure("avg_l2loadhits", "L2 load hits", "1/s", average("l2_hits")),
        Figure("avg_llcloadhits", "Last-level cache load hits", "1/s", average("llc_hits")),
    ],
)
CPI = JobSignal(
    "cpi",
    "Cycles an instruction",
    "",
    quantities=[
        counter("cycles", Feed("perf.cycles")),
        counter("instructions", Feed("perf.instructions")),
        _likwid("cpi_level", "cpi likwid_cpi", scale=1, mean=True),
    ],
    curve=lambda host: host.get("cpi_level"),
    figures=[Figure("avg_cpi", "Cycles an instruction", "", _cycles_an_instruction)],
)
FREQUENCY = JobSignal(
    "frequency",
    "CPU clock",
    "GHz",
    quantities=[
        counter("reference_cycles"),
        last_word("nominal_ghz"),
        _likwid("clock", "clock likwid_clock_mhz", mean=True),
    ],
    curve=lambda host: host.get("clock"),
    figures=[Figure("avg_freq", "CPU clock", "GHz", _clock)],
)

SIGNALS = FLOPS, MEMORY_BANDWIDTH, CPI, FREQUENCY
