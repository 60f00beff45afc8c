"""Traffic between nodes."""

from __future__ import annotations

from racktel.jobs.signals.declaration import (
    Feed,
    Figure,
    JobSignal,
    average,
    counter,
    label_is,
    peak,
    ratio,
)

_SENT_OR_RECEIVED = label_is("direction", "transmit", "receive")

FABRIC = JobSignal(
    "fabric",
    "Fabric traffic",
    "MiB/s",
    quantities=[
        counter(
            "fabric",
            Feed("infiniband.io"),
            ib_sw="rx_bytes tx_bytes",
            ib_ext="port_xmit_data port_rcv_data",
            opa="portxmitdata portrcvdata",
            ib="port_xmit_data port_rcv_data",
        ),
        counter(
            "fabric_packets",
            Feed("infiniband.packets"),
            ib_sw="rx_packets tx_packets",
            ib_ext="port_xmit_pkts port_rcv_pkts",
            opa="portxmitpkts portrcvpkts",
            ib="port_xmit_packets port_rcv_packets",
        ),
    ],
    figures=[
        Figure("avg_fabricbw", "Fabric traffic", "MiB/s", average("fabric")),
        Figure("max_fabricbw", "Peak fabric traffic", "MiB/s", peak("fabric")),
        Figure("max_packetrate", "Peak fabric packets", "1/s", peak("fabric_packets")),
        Figure("avg_packetsize", "Fabric packet size", "MiB", ratio("fabric", "fabric_packets")),
    ],
)
ETHERNET = JobSignal(
    "ethernet",
    "Ethernet traffic",
    "MiB/s",
    quantities=[
        counter("ethernet", Feed("net_bytes_recv"), Feed("net_bytes_sent"), net="rx_bytes tx_bytes")
    ],
    figures=[Figure("avg_ethbw", "Ethernet traffic", "MiB/s", average("ethernet"))],
)
LNET = JobSignal(
    "lnet",
    "LNet traffic",
    "MiB/s",
    quantities=[
        counter("lnet", Feed("lnet.io", where=_SENT_OR_RECEIVED), lnet="tx_bytes rx_bytes"),
        counter(
            "lnet_messages", Feed("lnet.messages", where=_SENT_OR_RECEIVED), lnet="tx_msgs rx_msgs"
        ),
    ],
    figures=[
        Figure("avg_lnetbw", "LNet traffic", "MiB/s", average("lnet")),
        Figure("max_lnetbw", "Peak LNet traffic", "MiB/s", peak("lnet")),
        Figure("avg_lnetmsgs", "LNet messages", "1/s", average("lnet_messages")),
    ],
    plotted=False,
)

SIGNALS = FABRIC, ETHERNET, LNET
