"""The declared signals, built in and from plugins, as tables to look things up in."""

from collections import Counter
from collections.abc import Iterable

from racktel.errors import ConfigError
from racktel.jobs.model import Measure
from racktel.jobs.signals import compute, file_systems, hardware_counters, io, network, pace, power
from racktel.jobs.signals.declaration import Feed, JobSignal, OfCurve, Quantity, Sampling
from racktel.system import registry

# These have a column each in the store, and their order is that of the CSV export. Add none:
# every other figure is kept in one column for all, and so needs no migration.
COLUMN_FIGURES = """
    cpu_seconds cpu_efficiency memory_efficiency gpu_efficiency max_rss gpu_mem_hwm energy_kwh
    max_temperature daos_read_bytes daos_write_bytes lustre_read_bytes lustre_write_bytes
    avg_cpuusage mem_hwm max_load15 node_imbalance time_imbalance avg_gpuutil avg_cpi avg_freq
    avg_flops_64b avg_flops_32b vecpercent_64b vecpercent_32b avg_vector_width_64b
    avg_vector_width_32b avg_mbw avg_page_hitrate avg_loads avg_l1loadhits avg_l2loadhits
    avg_llcloadhits avg_blockbw avg_ethbw avg_fabricbw max_fabricbw max_packetrate
    avg_packetsize avg_lnetbw max_lnetbw avg_lnetmsgs avg_mdcreqs avg_mdcwait avg_oscreqs
    avg_oscwait avg_openclose max_mds
""".split()


def _refuse_repeats(what: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ConfigError(f"two signals declare the {what} `{name}`; remove the plugin")


DECLARED: list[JobSignal] = [
    *(one for group in (compute, hardware_counters, network, io, power) for one in group.SIGNALS),
    *pace.SIGNALS,
    *file_systems.SIGNALS,
    *(registry.load("signals", name) for name in registry.names("signals")),
]
_figures = [figure for signal in DECLARED for figure in signal.figures]
_quantities = [
    *(quantity for signal in DECLARED for quantity in signal.quantities),
    Quantity("info", Sampling.FACT),
    Quantity("start", Sampling.MARK),
    Quantity("end", Sampling.MARK),
]
_of_the_record = [
    Measure("runtime", "Run time", "s"),
    Measure("nodes", "Nodes", ""),
    Measure("wait", "Queue wait", "s"),
    Measure("node_hours", "Node hours", "h"),
    Measure("wasted_core_hours", "Wasted core hours", "h"),
]
_refuse_repeats("name", (signal.name for signal in DECLARED))
_refuse_repeats("quantity", (quantity.name for quantity in _quantities))
_refuse_repeats("figure", [one.name for one in _figures] + [one.name for one in _of_the_record])

QUANTITIES = {quantity.name: quantity for quantity in _quantities}
SAMPLING = {quantity.name: quantity.sampling for quantity in _quantities}
# By metric name: the quantities that its series go into.
FEEDS: dict[str, list[tuple[str, Feed]]] = {}
for _quantity in _quantities:
    for _feed in _quantity.feeds:
        FEEDS.setdefault(_feed.metric, []).append((_quantity.name, _feed))

FIGURES = {figure.name: figure for figure in _figures}
FIGURES = {name: FIGURES[name] for name in (*COLUMN_FIGURES, *FIGURES)}
# By figure: the curve whose samples say how much of a run it covers.
COVERED_BY = {
    figure.name: figure.covered_by
    or (figure.reduce.curve if isinstance(figure.reduce, OfCurve) else signal.name)
    for signal in DECLARED
    for figure in signal.figures
}
# Figures that are too small by whatever was not seen, where a mean bears a few missing minutes.
TOTALS = {name for name, figure in FIGURES.items() if figure.unit in ("s", "B", "kWh")}
MEMORY_PEAKS = {"mem_hwm", "memory_efficiency"}

# Timelines, in the order of a job's page.
SIGNALS = {one.name: Measure(one.name, one.title, one.unit) for one in DECLARED if one.plotted}
# A further timeline, whose rows are devices, named as in `n1 GPU 0`. Only pages ask for it.
EACH_GPU = Measure("each_gpu", SIGNALS["gpu"].title, SIGNALS["gpu"].unit)
TIMELINES = SIGNALS | {EACH_GPU.name: EACH_GPU}
METRICS = {name: Measure(name, one.title, one.unit) for name, one in FIGURES.items()}
# All that can be filtered by range, sorted by, and drawn as a histogram.
NUMBERS = {one.name: one for one in _of_the_record} | METRICS
