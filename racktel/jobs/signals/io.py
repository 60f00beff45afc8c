"""DAOS, Lustre and local disks."""

from __future__ import annotations

from racktel.jobs.signals.declaration import (
    REPORTS,
    Feed,
    Figure,
    JobSignal,
    Quantity,
    average,
    counter,
    label_is,
    own_counter,
    peak,
    ratio,
    total,
)

DAOS_SIZES = (
    *("256B", "512B"),
    *(f"{2**n}KB" for n in range(10)),
    *("1MB", "2MB", "4MB", "GT4MB"),
)

DAOS_MICROSECOND = 1.024e-6
DAOS_METADATA_CALLS = """chmod chown create getsize getxattr lsxattr mkdir open opendir readdir
    readlink rename rmxattr setattr setxattr stat symlink sync truncate unlink""".split()
_LUSTRE_METADATA_CALLS = sorted(
    """open close mmap fsync setattr truncate flock getattr statfs alloc_inode setxattr listxattr
    removexattr readdir create lookup link unlink symlink mkdir rmdir mknod rename""".split()
)


def _daos(operation: str, call: str, title: str, figure_title: str) -> JobSignal:
    name = f"daos_{operation}"
    by_size = [
        own_counter(
            f"daos_{what}/{operation}/{size}",
            Feed(f"client_io_latency_{call}_{field}", scale, label_is("size", size)),
        )
        for field, what, scale in (("samples", "count", 1.0), ("sum", "time", DAOS_MICROSECOND))
        for size in DAOS_SIZES
    ]
    return JobSignal(
        name,
        title,
        "MiB/s",
        quantities=[own_counter(name, Feed(f"client_pool_xferred_{call}")), *by_size],
        figures=[Figure(f"{name}_bytes", figure_title, "B", total(name), REPORTS)],
    )


def _lustre_calls(*operations: str) -> Feed:
    return Feed("lustre.client.operations", where=label_is("operation", *operations))


def _lustre_bytes(direction: str) -> Quantity:
    feed = Feed("lustre.client.io", where=label_is("direction", direction))
    return counter(f"lustre_{direction}", feed, llite=f"{direction}_bytes")


def _lustre_requests(service: str) -> list[Quantity]:
    own = label_is("service", service)
    return [
        counter(f"{service}_requests", Feed("lustre.rpc.requests", where=own), **{service: "reqs"}),
        counter(f"{service}_wait", Feed("lustre.rpc.wait_time", where=own), **{service: "wait"}),
    ]


DAOS_READ = _daos("read", "fetch", "DAOS reads", "Read from DAOS")
DAOS_WRITE = _daos("write", "update", "DAOS writes", "Written to DAOS")
LUSTRE = JobSignal(
    "lustre",
    "Lustre reads and writes",
    "MiB/s",
    quantities=[
        _lustre_bytes("read"),
        _lustre_bytes("write"),
        counter("lustre_transfers", _lustre_calls("read", "write")),
        *_lustre_requests("osc"),
    ],
    curve=lambda host: host.sum("lustre_read", "lustre_write"),
    figures=[
        Figure("lustre_read_bytes", "Read from Lustre", "B", total("lustre_read")),
        Figure("lustre_write_bytes", "Written to Lustre", "B", total("lustre_write")),
        Figure("avg_oscreqs", "Lustre object requests", "1/s", average("osc_requests")),
        Figure(
            "avg_oscwait", "Wait for an object request", "us", ratio("osc_wait", "osc_requests")
        ),
    ],
)
METADATA = JobSignal(
    "metadata",
    "Metadata calls",
    "1/s",
    quantities=[
        own_counter(
            "daos_metadata", *(Feed(f"client_dfs_ops_{call}") for call in DAOS_METADATA_CALLS)
        ),
        counter("lustre_opens", _lustre_calls("open", "close"), llite="open close"),
        counter(
            "lustre_metadata",
            _lustre_calls(*_LUSTRE_METADATA_CALLS),
            llite=" ".join(_LUSTRE_METADATA_CALLS),
        ),
        *_lustre_requests("mdc"),
    ],
    curve=lambda host: host.sum("lustre_metadata", "daos_metadata"),
    figures=[
        Figure("avg_mdcreqs", "Lustre metadata requests", "1/s", average("mdc_requests")),
        Figure(
            "avg_mdcwait", "Wait for a metadata request", "us", ratio("mdc_wait", "mdc_requests")
        ),
        Figure("avg_openclose", "Lustre opens and closes", "1/s", average("lustre_opens")),
        Figure("max_mds", "Peak Lustre metadata calls", "1/s", peak("lustre_metadata")),
    ],
)
# These have no feeds: a server names the job in a label, which ingest/lustre_servers.py reads.
LUSTRE_SERVED = JobSignal(
    "lustre_served",
    "Lustre reads and writes, at the servers",
    "MiB/s",
    quantities=[own_counter("lustre_served_read"), own_counter("lustre_served_write")],
    figures=[
        Figure("lustre_served_bytes", "Moved by Lustre's servers", "B", total("lustre_served"))
    ],
)
METADATA_SERVED = JobSignal(
    "lustre_served_metadata",
    "Lustre metadata requests, at the servers",
    "1/s",
    quantities=[own_counter("lustre_served_metadata")],
    figures=[
        Figure(
            "lustre_served_requests",
            "Lustre metadata requests served",
            "",
            total("lustre_served_metadata"),
        )
    ],
)
DISK = JobSignal(
    "disk",
    "Local disk traffic",
    "MiB/s",
    quantities=[
        counter(
            "disk",
            Feed("diskio_read_bytes"),
            Feed("diskio_write_bytes"),
            block="rd_sectors wr_sectors",
        ),
        own_counter("job_io", Feed("job.io")),
    ],
    curve=lambda host: (
        host.first("job_io", "disk") if host.company else host.first("disk", "job_io")
    ),
    figures=[Figure("avg_blockbw", "Local disk traffic", "MiB/s", average("disk"))],
)

SIGNALS = DAOS_READ, DAOS_WRITE, LUSTRE, METADATA, LUSTRE_SERVED, METADATA_SERVED, DISK
