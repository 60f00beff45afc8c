"""DAOS's telemetry segments, byte by byte. The writer and the `daos` source both follow this."""

import os
import struct
from enum import IntEnum
from typing import NamedTuple

ENGINE_KEY = 0x10242048  # engine N has this plus N
AGENT_INDEX = 256
AGENT_KEY = ENGINE_KEY + AGENT_INDEX
MAX_PID = 2**22  # a client's key is its pid
CLIENT_SEGMENT_BYTES = 638976
CLIENT_SIZES = (CLIENT_SEGMENT_BYTES, 647168)  # on x86_64 and aarch64

NEEDS_PRIVILEGE = "run as the daos_agent user or as root, or grant CAP_IPC_OWNER"
NEEDS_HOST_IPC = (
    "share the host's IPC namespace: `--ipc=host --pid=host` for Docker, `hostIPC` and `hostPID` "
    "for Kubernetes, no `PrivateIPC` for systemd"
)

# Our one addition, which DAOS ignores: an unlinked process names its job in the only child
# of this directory. The name carries the addition's version.
JOB_DIRECTORY = ".job-v1"

HEADER = struct.Struct("<QIB3xQQQQ")  # base, key, flags, total, free, first free byte, root
DELETED = 1  # header flag
FLAGS_AT, FREE_BYTES_AT, FIRST_FREE_AT = 12, 24, 32

NODE = struct.Struct("<QQQII")  # first child, next sibling, name, type, key
CHILD_AT, SIBLING_AT = 0, 8
METRIC = struct.Struct("<32xQQQQ")  # data; then stats, histogram, description, units
STATS_BYTES = 56
# Words of the stats; the sum of squares is a double.
STATS_MIN, STATS_MAX, STATS_SUM, STATS_SQUARES, STATS_SAMPLES = 0, 1, 2, 5, 6
HISTOGRAM = struct.Struct("<Qiiii")  # buckets; 2.6: count, ...; 2.8: flag, count, ...
BUCKET = struct.Struct("<QQQ")  # low, high (inclusive), counter node

MAX_NAME, MAX_DESCRIPTION, MAX_UNIT = 256, 128, 32  # with the closing NUL
CLOCK_BITS = 0x380


class NodeType(IntEnum):
    DIRECTORY = 0x001
    COUNTER = 0x002
    TIMESTAMP = 0x004
    SNAPSHOT = 0x008
    DURATION = 0x010
    GAUGE = 0x020
    STATS_GAUGE = 0x040
    LINK = 0x400
    MEMINFO = 0x800


class Architecture(NamedTuple):
    """The layouts differ only by the size of a mutex."""

    header_bytes: int
    node_bytes: int
    metric_at: int
    readable_at: int


X86_64 = Architecture(104, 88, 72, 81)
AARCH64 = Architecture(112, 96, 80, 89)


def agent_socket() -> str:
    folder = os.environ.get("DAOS_AGENT_DRPC_DIR") or "/var/run/daos_agent"
    return os.path.join(folder, "daos_agent.sock")
