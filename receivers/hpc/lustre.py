"""The Lustre client and LNet, in /proc up to Lustre 2.10 and in debugfs from 2.12.

These files are not kept open: that would pin Lustre's modules, and `lustre_rmmod` would fail.
"""

import os
import re
from collections.abc import Callable, Iterator
from typing import TypeAlias

from racktel.api import BadData
from racktel.model.attributes import Attributes
from racktel.system.kernel_files import names, read_once

from . import metrics
from .part import READING_EVERYTHING, Block, Column, HpcPart

_PLACES = "proc/fs/lustre", "sys/kernel/debug/lustre"
_NEEDS_DEBUGFS = f"its statistics need debugfs at /sys/kernel/debug, and {READING_EVERYTHING}"
# The suffix is a kernel address, new at each mount. `*-osc-MDT0000` is a server's link, no mount.
_MOUNT = re.compile(r"(.+?)(?:-((?:OST|MDT)[0-9a-f]{4})-(?:osc|mdc))?-[0-9a-f]{8,16}")
# name count samples [unit] [min max sum [sum of squares]]
_COUNTS = rb" +(\d{1,20}) samples \[(\w*)\](?: \d+ \d+ (\d{1,20}))?"
_ANY_LINE = re.compile(rb"\n(\w+)" + _COUNTS)
_RPC_LINE = re.compile(rb"\n(req_waittime|read_bytes|write_bytes)" + _COUNTS)
_DIRECTIONS = {b"read_bytes": "read", b"write_bytes": "write"}
# `read` and `write` are counted by their byte lines, which every version has.
_NO_CALLS = {b"read", b"write", b"opencount", b"openclosetime", b"getxattr_hits"}
_NO_CALLS |= {b"dirty_pages_hits", b"dirty_pages_misses", b"osc_read", b"osc_write"}

_Lines: TypeAlias = dict[bytes, tuple[int, bytes, int]]  # name: count, unit, sum
_Describe: TypeAlias = Callable[[Attributes, _Lines], Iterator[tuple[Column, int]]]
_ZERO = 0, b"", 0  # a counter that is still zero has no line


def _llite(labels: Attributes, lines: _Lines) -> Iterator[tuple[Column, int]]:
    for name, direction in _DIRECTIONS.items():
        calls, _, size = lines.get(name, _ZERO)
        yield Column(metrics.LUSTRE_IO, (*labels, ("direction", direction))), size
        yield Column(metrics.LUSTRE_OPERATIONS, (*labels, ("operation", direction))), calls
    for name, (calls, unit, total) in lines.items():
        own = *labels, ("operation", name.decode())
        if name not in _NO_CALLS and unit not in (b"bytes", b"pages"):
            yield Column(metrics.LUSTRE_OPERATIONS, own), calls
        if unit.startswith(b"usec") and name != b"openclosetime":
            yield Column(metrics.LUSTRE_OPERATION_TIME, own, per=10**6), total


def _requests(labels: Attributes, lines: _Lines, service: str) -> Iterator[tuple[Column, int]]:
    requests, _, waited = lines.get(b"req_waittime", _ZERO)
    own = *labels, ("service", service)
    yield Column(metrics.LUSTRE_RPC_REQUESTS, own), requests
    yield Column(metrics.LUSTRE_RPC_WAIT, own, per=10**6), waited


def _osc(labels: Attributes, lines: _Lines) -> Iterator[tuple[Column, int]]:
    yield from _requests(labels, lines, "osc")
    for name, direction in _DIRECTIONS.items():
        own = *labels, ("direction", direction)
        yield Column(metrics.LUSTRE_RPC_IO, own), lines.get(name, _ZERO)[2]


def _mdc(labels: Attributes, lines: _Lines) -> Iterator[tuple[Column, int]]:
    return _requests(labels, lines, "mdc")


def _metadata(labels: Attributes, lines: _Lines) -> Iterator[tuple[Column, int]]:
    for name, (calls, _, _) in lines.items():
        yield Column(metrics.LUSTRE_METADATA, (*labels, ("operation", name.decode()))), calls


_KINDS: tuple[tuple[str, str, re.Pattern[bytes], _Describe], ...] = (
    ("llite", "stats", _ANY_LINE, _llite),
    ("osc", "stats", _RPC_LINE, _osc),
    ("mdc", "stats", _RPC_LINE, _mdc),
    ("mdc", "md_stats", _ANY_LINE, _metadata),
)


class Lustre(HpcPart):
    name = "lustre"

    def discover(self) -> None:
        for kind, file, pattern, describe in _KINDS:
            paths = {
                name: path
                for place in _PLACES
                for name in names(f"{self.root}/{place}/{kind}")
                if os.path.exists(path := f"{self.root}/{place}/{kind}/{name}/{file}")
            }
            groups: dict[Attributes, list[str]] = {}
            for name, path in paths.items():
                if found := _MOUNT.fullmatch(name):
                    target = found[2] if self.settings.lustre_per_target and found[2] else ""
                    labels = ("filesystem", found[1]), ("target", target)
                    groups.setdefault(labels, []).append(path)
            self.readers += [_Sum(self, *group, pattern, describe) for group in groups.items()]
            if kind == "llite" and not groups and names(f"{self.root}/sys/fs/lustre/llite"):
                self.denied = f"Lustre is mounted, but {_NEEDS_DEBUGFS}"


class _Sum:
    """The sum of some `stats` files. If one fails there is none: a dip would read as a reset."""

    def __init__(
        self,
        part: HpcPart,
        labels: Attributes,
        paths: list[str],
        pattern: re.Pattern[bytes],
        describe: _Describe,
    ) -> None:
        self._part, self._labels, self._paths = part, labels, paths
        self._pattern, self._describe = pattern, describe
        self._found: object = None
        self._block: Block = (), []

    def __call__(self) -> Block:
        try:
            found = self._pattern.findall(b"\n".join([b"", *map(read_once, self._paths)]))
        except FileNotFoundError:  # unmounted
            self._part.changed = True
            return (), []
        except OSError as error:
            self._part.faults.append(str(error))
            return (), []
        if found != self._found:
            lines: _Lines = {}
            for name, count, unit, total in found:
                before = lines.get(name, _ZERO)
                lines[name] = before[0] + int(count), unit, before[2] + int(total or 0)
            pairs = list(self._describe(self._labels, lines))
            self._block = tuple(column for column, _ in pairs), [value for _, value in pairs]
            self._found = found
        return self._block


_WAYS = [(("direction", way),) for way in ("transmit", "receive", "route", "drop")]
_LNET_COLUMNS = (
    Column(metrics.LNET_ALLOCATED),
    Column(metrics.LNET_ERRORS),
    *(Column(metrics.LNET_MESSAGES, way) for way in _WAYS),
    *(Column(metrics.LNET_IO, way) for way in _WAYS),
)


class Lnet(HpcPart):
    name = "lnet"
    _messages = (0, 0, 0, 0)  # with their wraps added back
    _bytes = 0

    def discover(self) -> None:
        for place in "proc/sys/lnet/stats", "sys/kernel/debug/lnet/stats":
            if os.path.exists(path := f"{self.root}/{place}"):
                self._path = path
                self.readers.append(self._read)
                return
        if os.path.isdir(f"{self.root}/sys/module/lnet"):
            self.denied = f"LNet is loaded, but {_NEEDS_DEBUGFS}"

    def _read(self) -> Block:
        words = read_once(self._path).split()[:11]
        if len(words) < 11 or not all(map(bytes.isdigit, words)):
            raise BadData(f"{self._path} does not hold eleven numbers")
        allocated, _, errors, *counts = map(int, words)
        # Message counts have 32 bits and byte counts 64, so only a reset makes the bytes fall.
        before = self._messages if sum(counts[4:]) >= self._bytes else (0, 0, 0, 0)
        a, b, c, d = (old + (new - old) % 2**32 for old, new in zip(before, counts, strict=False))
        self._messages, self._bytes = (a, b, c, d), sum(counts[4:])
        return _LNET_COLUMNS, [allocated, errors, *self._messages, *counts[4:]]
