"""The names, titles and units of everything that is kept about a job."""

from racktel.jobs.model import Signal


def _table(*rows: tuple[str, str, str]) -> dict[str, Signal]:
    return {row[0]: Signal(*row) for row in rows}


# Timelines, in the order of a job's page.
SIGNALS = _table(
    ("cpu", "CPU in use", "cores"),
    ("memory", "Memory in use", "GiB"),
    ("gpu", "GPU utilisation", "%"),
    ("gpu_memory", "GPU memory in use", "GiB"),
    ("flops", "Floating-point rate", "GFLOP/s"),
    ("memory_bandwidth", "Memory bandwidth", "GiB/s"),
    ("cpi", "Cycles an instruction", ""),
    ("frequency", "CPU clock", "GHz"),
    ("fabric", "Fabric traffic", "MiB/s"),
    ("ethernet", "Ethernet traffic", "MiB/s"),
    ("daos_read", "DAOS reads", "MiB/s"),
    ("daos_write", "DAOS writes", "MiB/s"),
    ("lustre", "Lustre reads and writes", "MiB/s"),
    ("metadata", "Metadata calls", "1/s"),
    ("disk", "Local disk traffic", "MiB/s"),
    ("power", "Power", "W"),
    ("temperature", "Hottest sensor", "°C"),
)

# Each is a column of the jobs table, so a new one needs a migration.
METRICS = _table(
    ("cpu_seconds", "CPU time", "s"),
    ("cpu_efficiency", "CPU efficiency", "%"),
    ("memory_efficiency", "Memory efficiency", "%"),
    ("gpu_efficiency", "GPU efficiency", "%"),
    ("max_rss", "Peak memory of the largest task", "GiB"),
    ("gpu_mem_hwm", "Peak GPU memory on a node", "GiB"),
    ("energy_kwh", "Energy", "kWh"),
    ("max_temperature", "Highest temperature", "°C"),
    ("daos_read_bytes", "Read from DAOS", "B"),
    ("daos_write_bytes", "Written to DAOS", "B"),
    ("lustre_read_bytes", "Read from Lustre", "B"),
    ("lustre_write_bytes", "Written to Lustre", "B"),
    # From here on the names are TACC Stats'. Averages are for one node.
    ("avg_cpuusage", "CPU in use", "cores"),
    ("mem_hwm", "Peak memory on a node", "GiB"),
    ("max_load15", "Highest 15-minute load", ""),
    ("node_imbalance", "Imbalance between nodes", ""),
    ("time_imbalance", "Later CPU use over earlier", ""),
    ("avg_gpuutil", "GPU utilisation, summed over a node", "%"),
    ("avg_cpi", "Cycles an instruction", ""),
    ("avg_freq", "CPU clock", "GHz"),
    ("avg_flops_64b", "Double-precision rate", "GFLOP/s"),
    ("avg_flops_32b", "Single-precision rate", "GFLOP/s"),
    ("vecpercent_64b", "Vectorised, double precision", "%"),
    ("vecpercent_32b", "Vectorised, single precision", "%"),
    ("avg_vector_width_64b", "Vector width, double precision", ""),
    ("avg_vector_width_32b", "Vector width, single precision", ""),
    ("avg_mbw", "Memory bandwidth", "GiB/s"),
    ("avg_page_hitrate", "DRAM page hit rate", ""),
    ("avg_loads", "Loads", "1/s"),
    ("avg_l1loadhits", "L1 load hits", "1/s"),
    ("avg_l2loadhits", "L2 load hits", "1/s"),
    ("avg_llcloadhits", "Last-level cache load hits", "1/s"),
    ("avg_blockbw", "Local disk traffic", "MiB/s"),
    ("avg_ethbw", "Ethernet traffic", "MiB/s"),
    ("avg_fabricbw", "Fabric traffic", "MiB/s"),
    ("max_fabricbw", "Peak fabric traffic", "MiB/s"),
    ("max_packetrate", "Peak fabric packets", "1/s"),
    ("avg_packetsize", "Fabric packet size", "MiB"),
    ("avg_lnetbw", "LNet traffic", "MiB/s"),
    ("max_lnetbw", "Peak LNet traffic", "MiB/s"),
    ("avg_lnetmsgs", "LNet messages", "1/s"),
    ("avg_mdcreqs", "Lustre metadata requests", "1/s"),
    ("avg_mdcwait", "Wait for a metadata request", "us"),
    ("avg_oscreqs", "Lustre object requests", "1/s"),
    ("avg_oscwait", "Wait for an object request", "us"),
    ("avg_openclose", "Lustre opens and closes", "1/s"),
    ("max_mds", "Peak Lustre metadata calls", "1/s"),
)

# All that can be filtered by range, sorted by, and drawn as a histogram.
NUMBERS = {
    **_table(
        ("runtime", "Run time", "s"),
        ("nodes", "Nodes", ""),
        ("wait", "Queue wait", "s"),
        ("node_hours", "Node hours", "h"),
    ),
    **METRICS,
}
