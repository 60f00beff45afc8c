"""InfiniBand, Omni-Path and RoCE ports."""

import itertools
import re
from functools import lru_cache, partial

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
# Where a port has none of those, its driver's own, in the order above. Those in one text add up.
_DRIVERS_TRAFFIC = (
    ("rx_bytes", "tx_bytes", "rx_pkts", "tx_pkts"),  # bnxt_re, efa
    ("rcvd_bytes", "sent_bytes", "rcvd_pkts", "sent_pkts"),  # rxe
    ("hw_rx_bytes_cnt", "hw_tx_bytes_cnt", "hw_rx_packets_cnt", "hw_tx_packets_cnt"),  # erdma
    ("rx_bytes_cnt", "tx_bytes_cnt", "rx_packets_cnt", "tx_packets_cnt"),
    (  # irdma
        "ip4InOctets ip6InOctets",
        "ip4OutOctets ip6OutOctets",
        "ip4InPkts ip6InPkts",
        "ip4OutPkts ip6OutPkts",
    ),
    (  # ionic
        "rx_rdma_ucast_bytes rx_rdma_mcast_bytes",
        "tx_rdma_ucast_bytes tx_rdma_mcast_bytes",
        "rx_rdma_ucast_pkts rx_rdma_mcast_pkts",
        "tx_rdma_ucast_pkts tx_rdma_mcast_pkts",
    ),
)
_INFO = {"board_id": "board_id", "firmware_version": "fw_ver", "hca_type": "hca_type"}


class Fabric(HpcPart):
    name = "infiniband"

    def discover(self) -> None:
        top = f"{self.root}/sys/class/infiniband"
        for device in names(top):
            info = tuple((label, text(f"{top}/{device}/{file}")) for label, file in _INFO.items())
            self.add_constants([(Column(metrics.FABRIC_INFO, (("device", device), *info)), 1)])
            ports = list(numbered(f"{top}/{device}/ports", ""))
            for port in ports:
                folder = f"{top}/{device}/ports/{port}"
                labels = ("device", device), ("port", port)
                counters = _Counters(self, folder, labels)
                self.readers += _Link(self.files, folder, labels), counters
                # Some drivers count for the whole device, which will do if it has one port.
                places = [folder, f"{top}/{device}"] if len(ports) == 1 else [folder]
                for index, column in counters.missing_traffic.items():
                    self._add_drivers_traffic(places, index, column)
                self.add_numbers(
                    (
                        f"{folder}/hw_counters/{name}",
                        Column(metrics.FABRIC_HARDWARE, (*labels, ("counter", name))),
                    )
                    for name in self.settings.infiniband_hw_counters
                )

    def _add_drivers_traffic(self, places: list[str], index: int, column: Column) -> None:
        for place, driver in itertools.product(places, _DRIVERS_TRAFFIC):
            files = ((f"{place}/hw_counters/{name}", column) for name in driver[index].split())
            if (parts := Numbers(self, files)).columns:
                self.readers.append(partial(_total, (column,), parts))
                return


def _total(columns: tuple[Column], parts: Numbers) -> Block:
    values = parts.values()
    return ((), []) if values is None else (columns, [sum(values)])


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
        self.missing_traffic: dict[int, Column] = {}  # by its place in _TRAFFIC
        for index, (metric, direction, name) in enumerate(_TRAFFIC):
            own = *labels, link_layer, ("direction", direction)
            choices = f"counters_ext/{name}_64", f"counters/{name}"
            if best := next((file for file in choices if file in files), None):
                self._widest.append(place := files.index(best))
                columns.append(Column(metric, own, columns[place].times))
            else:
                self.missing_traffic[index] = Column(metric, own)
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
