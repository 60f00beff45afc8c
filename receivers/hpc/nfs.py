"""The NFS client: each export from mountstats, and all of them from /proc/net/rpc/nfs."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from racktel.api import Metric
from racktel.model.attributes import Attributes
from racktel.system.kernel_files import text

from . import metrics
from .part import Block, Column, HpcPart, WhenChanged

_HEAD = re.compile(rb"(\S+) mounted on (\S+) with fstype nfs4?\b")
_MOUNTINFO = re.compile(r"^(?:\S+ ){4}(\S+) .* - nfs4? (\S+) .*\baddr=([^,\s]+)", re.MULTILINE)
# The kernel's sums of times can run backwards past zero; node_exporter keeps their low 53 bits.
_EXACT = 2**53 - 1
_PROCEDURES = {
    b"proc2": """Null GetAttr SetAttr Root Lookup ReadLink Read WrCache Write Create Remove Rename
        Link SymLink MkDir RmDir ReadDir FsStat""",
    b"proc3": """Null GetAttr SetAttr Lookup Access ReadLink Read Write Create MkDir SymLink MkNod
        Remove RmDir Rename Link ReadDir ReadDirPlus FsStat FsInfo PathConf Commit""",
    b"proc4": """Null Read Write Commit Open OpenConfirm OpenNoattr OpenDowngrade Close Setattr
        FsInfo Renew SetClientID SetClientIDConfirm Lock Lockt Locku Access Getattr Lookup
        LookupRoot Remove Rename Link Symlink Create Pathconf StatFs ReadLink ReadDir ServerCaps
        DelegReturn GetACL SetACL FsLocations ReleaseLockowner Secinfo FsidPresent ExchangeID
        CreateSession DestroySession Sequence GetLeaseTime ReclaimComplete LayoutGet GetDeviceInfo
        LayoutCommit LayoutReturn SecinfoNoName TestStateID FreeStateID GetDeviceList
        BindConnToSession DestroyClientID Seek Allocate DeAllocate LayoutStats Clone""",
}
# For each line of /proc/net/rpc/nfs, a column for each number after the first `skip`.
_CLIENT_LINES: dict[bytes, tuple[int, tuple[Column, ...]]] = {
    b"net": (
        1,
        (
            Column(metrics.NFS_PACKETS, (("protocol", "udp"),)),
            Column(metrics.NFS_PACKETS, (("protocol", "tcp"),)),
            Column(metrics.NFS_CONNECTIONS),
        ),
    ),
    b"rpc": (0, tuple(map(Column, metrics.NFS_RPC))),
} | {
    line: (
        1,
        tuple(
            Column(metrics.NFS_REQUESTS, (("proto", line[4:].decode()), ("method", method)))
            for method in methods.split()
        ),
    )
    for line, methods in _PROCEDURES.items()
}


def _client(data: bytes) -> Block:
    columns: tuple[Column, ...] = ()
    values: list[int] = []
    for name, *words in filter(None, map(bytes.split, data.splitlines())):
        skip, own = _CLIENT_LINES.get(name, (0, ()))
        numbers = words[skip : skip + len(own)]
        columns += own[: len(numbers)]
        values += map(int, numbers)
    return columns, values


class Nfs(HpcPart):
    name = "nfs"

    def discover(self) -> None:
        if os.path.exists(path := f"{self.root}/proc/net/rpc/nfs"):
            self.readers.append(WhenChanged(self.files, path, _client))
        path = self.of_host("mountstats")
        if re.search(r" with fstype nfs4?\b", text(path)):
            mounts = _MOUNTINFO.findall(text(path.removesuffix("stats") + "info"))
            self._addresses = {(export, place): address for place, export, address in mounts}
            self._exports: dict[Attributes, _Export] = {}
            self.readers.append(WhenChanged(self.files, path, self._parse))

    def _parse(self, data: bytes) -> Block:
        known, self._exports = self._exports, {}
        columns: tuple[Column, ...] = ()
        values: list[int] = []
        for entry in (b"\n" + data).split(b"\ndevice "):
            if not (head := _HEAD.match(entry)):
                continue
            top, _, operations = entry.partition(b"per-op statistics")
            lines = [line.split() for line in top.splitlines()]
            export, place = (part.decode(errors="replace") for part in head.groups())
            protocol = next((w[1] for w in lines if w[:1] == [b"xprt:"]), b"")
            labels = (
                ("export", export),
                ("protocol", protocol.decode(errors="replace")),
                ("mountaddr", self._addresses.get((export, place), "")),
            )
            if labels not in self._exports:  # a second mount repeats the same counters
                unused = self.settings.nfs_unused_operations
                one = self._exports[labels] = known.get(labels) or _Export(labels, unused)
                for own_columns, own_values in one.parse(lines, operations):
                    columns += own_columns
                    values += own_values
        return columns, values


class _Export:
    """One export. Most of its lines are as they were in the poll before."""

    def __init__(self, labels: Attributes, with_unused: bool) -> None:
        self._labels = labels
        self._with_unused = with_unused
        self._columns: dict[tuple[bytes, int], tuple[Column, ...]] = {}
        self._operations: dict[bytes, Block] = {}

    def parse(self, lines: list[list[bytes]], operations: bytes) -> Iterator[Block]:
        transports = []
        for name, *words in filter(None, lines):
            if kinds := _MOUNT_LINES.get(name):
                yield self._block(name, kinds, list(map(int, words)))
            elif name == b"xprt:":
                numbers = list(map(int, words[1:14]))
                if words[0] == b"udp":  # it has no connection to count or time
                    numbers[2:2] = 0, 0, 0
                transports.append(numbers[:10] if words[0] == b"rdma" else numbers)
        if transports:  # several with `nconnect`
            merged = [
                _MERGE.get(place, sum)(numbers)
                for place, numbers in enumerate(zip(*transports, strict=False))
            ]
            yield self._block(b"xprt:", metrics.NFS_TRANSPORT, merged)
        known, self._operations = self._operations, {}
        for line in operations.splitlines():
            block = self._operations[line] = known.get(line) or self._operation(line)
            yield block

    def _block(self, name: bytes, kinds: Sequence[Metric | None], numbers: list[int]) -> Block:
        key = name, len(numbers)
        if key not in self._columns:
            present = filter(None, kinds[: len(numbers)])
            self._columns[key] = tuple(Column(kind, self._labels) for kind in present)
        return self._columns[key], [n for n, kind in zip(numbers, kinds, strict=False) if kind]

    def _operation(self, line: bytes) -> Block:
        name, _, rest = line.partition(b":")
        numbers = list(map(int, rest.split()[:8]))
        if len(numbers) < 8 or not (numbers[0] or self._with_unused):
            return (), []
        numbers[5:] = [milliseconds & _EXACT for milliseconds in numbers[5:]]
        return _operation_columns(self._labels, name), numbers


_MOUNT_LINES: dict[bytes, Sequence[Metric | None]] = {
    b"age:": (metrics.NFS_AGE,),
    b"events:": metrics.NFS_EVENTS,
    b"bytes:": metrics.NFS_BYTES,
}
_MERGE: dict[int, Callable[[Sequence[int]], int]] = {4: min, 10: max}  # idle time, most slots


@lru_cache(4096)
def _operation_columns(labels: Attributes, name: bytes) -> tuple[Column, ...]:
    own = *labels, ("operation", name.strip().decode(errors="replace"))
    return tuple(Column(m, own, per=1 if m.integer else 1000) for m in metrics.NFS_OPERATION)
