"""What is asked of each shared file system, and how long it takes to answer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from racktel.jobs.file_systems import DAOS, LUSTRE, NFS
from racktel.jobs.signals.declaration import (
    Feed,
    JobSignal,
    Quantity,
    SeriesLabels,
    condition,
    counter,
    label_is,
    own_counter,
)
from racktel.jobs.signals.io import DAOS_METADATA_CALLS, DAOS_MICROSECOND

_NFS = "node_mountstats_nfs_"
_is_nfs_data = label_is("operation", "READ", "WRITE", "COMMIT")


def _is_nfs_metadata(labels: SeriesLabels) -> bool:
    return not _is_nfs_data(labels)


def _lustre(metric: str, service: str = "") -> Feed:
    feed = Feed(f"lustre.rpc.{metric}", part=lambda labels: f"{LUSTRE}:{labels.get('filesystem')}")
    return feed._replace(where=label_is("service", service)) if service else feed


def _nfs(metric: str, where: Callable[[SeriesLabels], bool] = lambda labels: True) -> Feed:
    """By server, since an export's path may hold a user's name."""

    def server(labels: SeriesLabels) -> str:
        return f"{NFS}:{labels.get('export', '').partition(':/')[0]}"

    return Feed(f"{_NFS}{metric}_total", where=where, part=server)


def _daos(metric: str) -> Feed:
    return Feed(
        metric,
        where=lambda labels: "pool" in labels,
        part=lambda labels: f"{DAOS}:{labels['pool']}",
    )


def _daos_latency(field: str, scale: float) -> list[Feed]:
    return [Feed(f"client_io_latency_{call}_{field}", scale) for call in ("fetch", "update")]


def _of_the_client(name: str, *feeds: Feed) -> Quantity:
    """Latency is the same for all jobs on a node. Whose the load is, the analysis decides."""
    return replace(condition(counter(name, *feeds)), is_kept_when_shared=True)


FILE_SYSTEMS = JobSignal(
    "file_systems",
    "Use of shared file systems",
    "",
    quantities=[
        _of_the_client(
            "fs_metadata", _lustre("requests", "mdc"), _nfs("operations_requests", _is_nfs_metadata)
        ),
        _of_the_client(
            "fs_requests", _lustre("requests", "osc"), _nfs("operations_requests", _is_nfs_data)
        ),
        _of_the_client(
            "fs_bytes", _lustre("io"), _nfs("total_read_bytes"), _nfs("total_write_bytes")
        ),
        # NFS's round trip leaves out the time in the client's own queue.
        _of_the_client(
            "fs_metadata_wait",
            _lustre("wait_time", "mdc"),
            _nfs("operations_response_time_seconds", _is_nfs_metadata),
        ),
        _of_the_client(
            "fs_data_wait",
            _lustre("wait_time", "osc"),
            _nfs("operations_response_time_seconds", _is_nfs_data),
        ),
        own_counter(
            "daos_pool_metadata", *(_daos(f"client_dfs_ops_{call}") for call in DAOS_METADATA_CALLS)
        ),
        own_counter(
            "daos_pool_bytes",
            _daos("client_pool_xferred_fetch"),
            _daos("client_pool_xferred_update"),
        ),
        # A DAOS client times its requests over all pools together.
        own_counter("daos_requests", *_daos_latency("samples", 1.0)),
        own_counter("daos_wait", *_daos_latency("sum", DAOS_MICROSECOND)),
    ],
    plotted=False,
)

SIGNALS = (FILE_SYSTEMS,)
