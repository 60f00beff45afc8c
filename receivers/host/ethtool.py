"""Link settings and driver statistics, through the SIOCETHTOOL ioctl."""

import ctypes
import errno
import fcntl
import mmap
import os
import re
import socket
import struct
from typing import NamedTuple

from racktel.api import Metric
from racktel.system.kernel_files import decoded

from . import metrics
from .interfaces import IFF_LOOPBACK, IFF_UP
from .part import Values
from .settings import HostSettings, matches

SIOCGIFFLAGS, SIOCETHTOOL = 0x8913, 0x8946
GSET, GDRVINFO, GLINK, GSTRINGS, GSTATS = 0x1, 0x3, 0xA, 0x1B, 0x1D
MAX_STATISTICS = 65_536

_STRING_SET_OF_STATISTICS = 1
_NAME_BYTES = 32
_IFREQ_BYTES = 40
_DRVINFO = struct.Struct("4x32s144xI")  # the driver's name, and how many statistics it has
_SETTINGS = struct.Struct("12xHB3xB9xH")  # low half of the speed, duplex, autoneg, high half
_UNKNOWN_SPEEDS = (0xFFFF, 0xFFFFFFFF)
_PER_QUEUE = re.compile(r"^\[\d+\]|^(?:[rt]x|ch|q)[-_]?\d+[._](?!to_|bytes_phy|byte_)|queue[-_]?\d")


class _Names(NamedTuple):
    driver: bytes
    total: int
    wanted: list[tuple[int, Metric]]


class Ethtool:
    """It sees this process's network namespace, whatever `root_path` is. Calls can block."""

    def __init__(self, settings: HostSettings) -> None:
        self._settings = settings
        self._names: dict[str, _Names] = {}

    def read(self) -> Values:
        settings, values = self._settings, []
        known, self._names = self._names, {}
        # The kernel writes as many statistics as the driver has by then, whatever we ask for.
        # Pages that it does not touch cost nothing.
        size = mmap.PAGESIZE + MAX_STATISTICS * _NAME_BYTES
        with socket.socket(type=socket.SOCK_DGRAM) as handle, mmap.mmap(-1, size) as buffer:
            for _, name in socket.if_nameindex():
                if _is_chosen(name, settings):
                    try:
                        values += self._read(Card(handle, name, buffer), known.get(name))
                    except OSError as error:
                        if error.errno != errno.ENODEV:  # it went away just now
                            raise OSError(f"{name}: {error.strerror}") from None
        return values

    def _read(self, card: "Card", names: _Names | None) -> Values:
        if not card.is_up() or not card.ask(GDRVINFO):
            return []
        driver, total = _DRVINFO.unpack_from(card.buffer)
        labels = {"interface": card.name, "driver": decoded(driver.partition(b"\0")[0])}
        link = {}
        if card.ask(GSET):
            low, link["duplex"], link["autoneg"], high = _SETTINGS.unpack_from(card.buffer)
            speed = high << 16 | low
            link["speed"] = -1 if speed in _UNKNOWN_SPEEDS else speed
        if card.ask(GLINK):
            link["link"] = card.word(1)
        values: Values = [(metrics.ETHTOOL[field], value, labels) for field, value in link.items()]
        if not 0 < total <= MAX_STATISTICS // 2:
            return values
        if names is None or (names.driver, names.total) != (driver, total):
            names = _Names(driver, total, self._wanted(card, total))
        if card.ask(GSTATS, total) and card.word(1) == total:
            self._names[card.name] = names
            numbers = struct.unpack_from(f"{total}Q", card.buffer, 8)
            values += [(metric, numbers[at], labels) for at, metric in names.wanted]
        return values

    def _wanted(self, card: "Card", total: int) -> list[tuple[int, Metric]]:
        if not card.ask(GSTRINGS, _STRING_SET_OF_STATISTICS, total) or card.word(2) != total:
            return []
        places = {}
        for at in range(total):
            start = 12 + at * _NAME_BYTES
            field = decoded(card.buffer[start : start + _NAME_BYTES].partition(b"\0")[0]).strip()
            if self._settings.ethtool_per_queue or not is_per_queue(field):
                places[field] = at
        return [
            (at, metrics.driver_statistic(field))
            for field, at in places.items()
            if field and field not in metrics.ETHTOOL
        ]


def is_per_queue(statistic: str) -> bool:
    """Such as rx3_bytes or tx_queue_0_drops, but not the size class rx_64_bytes_phy."""
    return bool(_PER_QUEUE.search(statistic))


def _is_chosen(name: str, settings: HostSettings) -> bool:
    if name in settings.ethtool_include:
        return True
    included = matches(name, settings.ethtool_include or ["*"])
    return included and not matches(name, settings.ethtool_exclude)


class Card:
    def __init__(self, handle: socket.socket, name: str, buffer: mmap.mmap) -> None:
        self.name = name
        self.buffer = buffer
        self._handle = handle
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        self._request = struct.pack("16sP", os.fsencode(name), address).ljust(_IFREQ_BYTES, b"\0")

    def is_up(self) -> bool:
        reply = fcntl.ioctl(self._handle, SIOCGIFFLAGS, self._request)
        return bool(struct.unpack_from("H", reply, 16)[0] & (IFF_UP | IFF_LOOPBACK) == IFF_UP)

    def ask(self, *words: int) -> bool:
        """Whether the driver answered. Its answer is in `buffer`."""
        struct.pack_into(f"{len(words)}I", self.buffer, 0, *words)
        try:
            fcntl.ioctl(self._handle, SIOCETHTOOL, self._request)
        except OSError as error:
            if isinstance(error, PermissionError) or error.errno == errno.ENODEV:
                raise
            return False
        return True

    def word(self, index: int) -> int:
        return int(struct.unpack_from("I", self.buffer, 4 * index)[0])
