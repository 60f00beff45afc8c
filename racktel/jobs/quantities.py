"""What is sampled about a job on a host, whichever source it comes from."""

from enum import IntEnum


class Kind(IntEnum):
    COUNTER = 0
    OWN_COUNTER = 1  # counts for the job or its processes alone, and so begins at zero
    LEVEL = 2  # members add up; thinning keeps samples, so the mean survives
    PEAK = 3  # the largest member counts; thinning keeps maxima
    FACT = 4  # the channel's member is the content
    MARK = 5  # only the time matters


DAOS_SIZES = (
    *("256B", "512B"),
    *(f"{2**n}KB" for n in range(10)),
    *("1MB", "2MB", "4MB", "GT4MB"),
)
LUSTRE_METADATA_CALLS = frozenset(
    """open close mmap fsync setattr truncate flock getattr statfs alloc_inode setxattr listxattr
    removexattr readdir create lookup link unlink symlink mkdir rmdir mknod rename""".split()
)
# Floating-point instructions are counted by the number of operations in each.
FLOP_WIDTHS = {64: (1, 2, 4, 8), 32: (1, 4, 8, 16)}

# Units are seconds, bytes, joules, watts, degrees Celsius and plain counts.
_NAMES = {
    Kind.COUNTER: """
        cpu_user cpu_other disk ethernet fabric fabric_packets lnet lnet_messages
        mdc_requests mdc_wait osc_requests osc_wait lustre_read lustre_write lustre_transfers
        lustre_opens lustre_metadata instructions cycles reference_cycles flop64
        loads l1_hits l2_hits llc_hits dram_accesses dram_activates
        cpu_energy gpu_energy throttles""",
    Kind.OWN_COUNTER: "job_cpu job_io daos_read daos_write daos_metadata",
    Kind.LEVEL: """
        busy_share power job_gpu node_gpu nominal_ghz
        flop_rate flop64_rate flop32_rate dram_rate cpi_level clock""",
    # `heat` is how far the worst sensor is above its threshold.
    Kind.PEAK: """
        job_cpus node_cpus job_memory job_memory_peak job_memory_limit node_memory
        node_memory_total job_gpu_memory node_gpu_memory load15 temperature heat""",
    Kind.FACT: "info",
    Kind.MARK: "start end",
}
KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
KINDS |= {f"fp{bits}_{n}": Kind.COUNTER for bits, widths in FLOP_WIDTHS.items() for n in widths}
KINDS |= {
    f"daos_{what}/{operation}/{size}": Kind.OWN_COUNTER
    for what in ("count", "time")
    for operation in ("read", "write")
    for size in DAOS_SIZES
}
