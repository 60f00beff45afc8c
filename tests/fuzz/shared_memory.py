"""A segment is refused as bad data, or else yields valid OTLP under both namings."""

import numpy as np

from racktel.errors import BadData
from racktel.model.batch import Batch
from racktel.model.resource import Resource
from racktel.model.signal import Signal
from racktel.receivers.daos.names import name_of
from racktel.receivers.daos.plan import ExportedLeaf, ExportPlan
from racktel.receivers.daos.tree import parse_header, parse_tree
from racktel.shm import Publisher
from racktel.shm import format as layout

_KEY_OFFSET = 0x6100_0000  # away from a real DAOS installation's keys
_MAX_NODES = 2000


def seeds():
    def small(publisher):
        publisher.counter("pool/p/ops/fetch", "Fetches", "ops").add(3)
        publisher.gauge("140/io/latency/update/4KB", "Latency", "us", stats=True).set(9)
        publisher.gauge("140/io/latency/update_min/4KB").set(1)
        publisher.gauge("net/tcp/hg/active/ctx_0").set(2)

    def with_buckets(publisher):
        publisher.histogram("pool/p/container/c/dfs/read_bytes", "Sizes", "bytes").observe(700)

    found = []
    for fill in (small, with_buckets):
        with Publisher("job", key_offset=_KEY_OFFSET) as publisher:
            fill(publisher)
            memory = publisher._segment.memory
            base, *_, first_free, _ = layout.HEADER.unpack_from(memory)
            found.append(bytes(memory[: first_free - base]))
    return found


def mutate(data, rng):
    """Change one word: to another of the segment, which is often a pointer, or to an extreme."""
    if len(data) < 16:
        return data
    words = np.frombuffer(data, np.uint64, len(data) // 8).copy()
    other = int(words[rng.randrange(len(words))])
    choices = [other, other, (other + 8) % 2**64, 0, 1 << rng.randrange(12), 2**63, 2**64 - 1]
    words[rng.randrange(len(words))] = rng.choice(choices)
    return words.tobytes()


def check(data):
    # The kernel's listing is not under the writer's control, so take it to agree.
    size = int.from_bytes(data[16:24], "little")
    header = parse_header(data[: layout.HEADER.size], 0, size)
    if header is None or header.used > 2**16:
        return
    data = data[: header.used].ljust(header.used, b"\0")
    try:
        tree = parse_tree(data, header, _MAX_NODES)
    except BadData:
        return
    words = np.frombuffer(data, np.uint64)
    assert all(0 <= word < len(words) for word in tree.structure_words + tree.value_words)
    assert len(tree.value_words) == sum(leaf.words for leaf in tree.leaves)
    values = words[np.array(tree.value_words, np.intp)]
    for version, is_engine in (("2.8", False), ("2.6", True)):
        members = [
            ExportedLeaf(*name_of(leaf.path, is_engine, version)[:2], leaf) for leaf in tree.leaves
        ]
        plan = ExportPlan(members, version)
        frame = plan.layout.unsigned_frame(plan.fill(values[None, :])[0], 2, 1)
        batch = Batch(Signal.METRICS, [(Resource.of({"job.id": tree.job}), frame)])
        assert Batch.decode(Signal.METRICS, batch.encode()).items == plan.layout.count
        identities = {(one.metric.name, one.attributes) for one in plan.layout.series}
        assert len(identities) == plan.layout.count
