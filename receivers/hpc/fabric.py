"""InfiniBand, Omni-Path and RoCE ports."""

import re
from functools import lru_cache

from racktel.model.attributes import Attributes
from racktel.system.kernel_files import OpenFiles, names, numbered, text

from . import metrics
from .part import Block, Column, HpcPart, Numbers, block_of

_WORD_BYTES = 4  # data counters count words, at any link width
_TRAFFIC = (
    (metrics.FABRIC_IO, "receive", "port_rcv_data"),
    (metrics.FABRIC_IO, "transmit", "port_xmit_data"),
    (metrics.FABRIC_PACKETS, "receive", "port_rcv_packets"),
    (metrics.FABRIC_PACKETS, "transmit", "port_xmit_packets"),
)
_INFO = {"board_id": "board_id", "firmware_version": "fw_ver", "hca_type": "hca_type"}


class Fabric(HpcPart):
    name = "infiniband"

    def discover(self) -> None:
        top = f"{self.root}/sys/class/infiniband"
        for device in names(top):
            info = tuple((label, text(f"{top}/{device}/{file}")) for label, file in _INFO.items())
            self.add_constants([(Column(metrics.FABRIC_INFO, (("device", device), *info)), 1)])
            for port in numbered(f"{top}/{device}/ports", ""):
                folder = f"{top}/{device}/ports/{port}"
                labels = ("device", device), ("port", port)
                self.readers += _Link(self.files, folder, labels), _Counters(self, folder, labels)
                self.add_numbers(
                    (
                        f"{folder}/hw_counters/{name}",
                        Column(metrics.FABRIC_HARDWARE, (*labels, ("counter", name))),
                    )
                    for name in self.settings.infiniband_hw_counters
                )


class _Link:
    """`4: ACTIVE`, `5: LinkUp` and `40 Gb/sec (4X QDR)`."""

    def __init__(self, files: OpenFiles, folder: str, labels: Attributes) -> None:
        self._files = files
        self._paths = [f"{folder}/{file}" for file in ("state", "phys_state", "rate")]
        kinds = metrics.PORT_STATE, metrics.PORT_PHYSICAL_STATE, metrics.PORT_RATE
        self._columns = tuple(Column(metric, labels) for metric in kinds)

    def __call__(self) -> Block:
        return block_of(zip(self._columns, map(self._value, self._paths), strict=True))

    def _value(self, path: str) -> int | None:
        try:
            return _leading_number(self._files.read(path))
        except OSError:  # `rate` fails while the link is down
            return None


@lru_cache(64)
def _leading_number(data: bytes) -> int | None:
    if found := re.match(rb"(\d{1,9}(?:\.\d+)?) Gb/sec", data):
        return round(float(found[1]) * 1e9 / 8)
    return int(found[1]) if (found := re.match(rb"(\d{1,9}):", data)) else None


class _Counters:
    """A port's counters, its traffic by the widest of them, and how many are stuck."""

    def __init__(self, part: HpcPart, folder: str, labels: Attributes) -> None:
        self._numbers = Numbers(
            part,
            (
                (f"{folder}/{file}", Column(metric, labels, _WORD_BYTES if metric.unit else 1))
                for file, (metric, _) in metrics.PORT_COUNTERS.items()
            ),
        )
        files = [path.removeprefix(f"{folder}/") for path in self._numbers.paths]
        self._maxima = [
            {2**width - 1 for width in metrics.PORT_COUNTERS[file][1]} for file in files
        ]
        columns = list(self._numbers.columns)
        self._widest = []
        link_layer = "link_layer", text(f"{folder}/link_layer")
        for metric, direction, name in _TRAFFIC:
            choices = f"counters_ext/{name}_64", f"counters/{name}"
            if best := next((file for file in choices if file in files), None):
                self._widest.append(place := files.index(best))
                own = *labels, link_layer, ("direction", direction)
                columns.append(Column(metric, own, columns[place].times))
        self._columns = (*columns, Column(metrics.FABRIC_SATURATED, labels))

    def __call__(self) -> Block:
        if not self._maxima:
            return (), []
        whole = self._numbers.values()
        values = self._numbers.each() if whole is None else whole
        stuck = [value in maxima for value, maxima in zip(values, self._maxima, strict=True)]
        if whole is not None and not any(stuck[place] for place in self._widest):
            return self._columns, [*whole, *(whole[place] for place in self._widest), sum(stuck)]
        # A stuck counter would read as an idle link.
        traffic = (None if stuck[place] else values[place] for place in self._widest)
        return block_of(zip(self._columns, [*values, *traffic, sum(stuck)], strict=True))
