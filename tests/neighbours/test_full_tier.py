"""Two faults at once: series have filled a node, and then the largest gRPC messages flood it."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

from tests.neighbours import requests as otlp
from tests.neighbours.tier import Tier

LIMIT_MIB = 400


def fill_with_series(node):
    """In small requests of many known senders, which are the last to be refused."""
    for number in range(60):
        assert node.post("/v1/metrics", otlp.many_series(f"full{number}", 1)) == "ok"
    turns = itertools.count()
    for series in 100, 12:
        refused = 0
        while refused < 30:
            turn = next(turns)
            body = otlp.many_series(f"full{turn % 60}", series, f"{turn}.{'x' * 1000}")
            refused += node.post("/v1/metrics", body) != "ok"


def test_grpc_messages_of_unknown_size_keep_a_full_node_under_its_limit(processes):
    lasting = {"processors": {"cardinality": {"max_series": 10**7}}}
    quiet = {"KERNEL_LOG": "", "EVENTS": "", "SPDK": f"unix://{processes.folder}/none"}
    node = Tier(processes, "node", LIMIT_MIB, lasting, {}, **quiet)
    node.wait_until_ready()
    assert "max_recv_msg_size_mib" not in node.process.log.read_text()
    small = otlp.request("good", otlp.scope(otlp.log_record("fine")))
    largest = otlp.request("bad", otlp.scope(otlp.log_record(os.urandom(8 * 10**6).hex())))
    assert node.post("/v1/logs", small) == "ok"
    fill_with_series(node)
    assert node.peak_mib() > LIMIT_MIB * 2 // 3

    def flood(number):
        with node.channel() as channel:
            node.export("logs", small.replace(b"good", b"evil"), channel=channel)  # earns it trust
            return [node.export("logs", largest, number < 2, channel) for _ in range(2)]

    with ThreadPoolExecutor(40) as senders:
        floods, answers = [senders.submit(flood, number) for number in range(40)], []
        while not all(one.done() for one in floods):
            answers.append(node.post("/v1/logs", small))
            time.sleep(0.01)
    assert not any("ok" in one.result() for one in floods)
    assert node.peak_mib() <= LIMIT_MIB and set(answers) == {"ok"}


def test_a_limit_too_tight_for_the_largest_grpc_messages_is_warned_of(processes):
    node = Tier(processes, "node", 256, {}, {}, KERNEL_LOG="", EVENTS="")
    node.wait_until_ready()
    assert "lower `max_recv_msg_size_mib`, or raise `limit_mib`" in node.process.log.read_text()
