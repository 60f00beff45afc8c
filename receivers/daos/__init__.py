"""DAOS clients and engines, read from their System V shared memory without libdaos.

for client in read_clients(jobid="880123"):
    print(client.pid, client.bytes_written)
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import Client, Reader, Reading, Stats, read_clients, read_dumps, read_own
    from .summary import JobSummary, summarise

__all__ = [
    "Client",
    "JobSummary",
    "Reader",
    "Reading",
    "Stats",
    "read_clients",
    "read_dumps",
    "read_own",
    "summarise",
]


def __getattr__(name: str) -> Any:
    """NumPy is loaded on first use, so that `racktel --help` stays quick."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import api, summary

    return getattr(api if hasattr(api, name) else summary, name)
