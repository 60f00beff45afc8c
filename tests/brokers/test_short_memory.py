"""Another's series hold the memory, under the real limiter. Its size and the data are simulated."""

import pytest
import zstandard

from racktel.brokers import unsettled
from racktel.component import headroom
from racktel.component.budget import COPIES, current_claim
from racktel.component.headroom import MIB
from racktel.model.batch import Batch
from racktel.testing import Recorder
from tests.brokers.servers import started, texts, until
from tests.brokers.test_bystanders import message_of
from tests.brokers.test_order import Fed
from tests.component.test_budget import memory, send  # noqa: F401
from tests.otlp_data import logs


class Charging(Recorder):
    async def deliver(self, batch, timeout):
        claim, (resource, _) = current_claim(), max(batch.parts, key=lambda part: part[1].items)
        claim.sender = resource.author[0]
        claim.charge(COPIES * batch.size, True)
        self.offer(batch)


async def _received(batches, **settings):
    """The texts, whether each message was taken, and who lost any."""
    settled = []
    async with started(Fed, settings) as receiver:
        receiver.context.outlet = Charging()
        for batch in batches:
            receiver.inbox.put(message_of(zstandard.compress(batch.encode()), settled))
        await until(lambda: len(settled) == len(batches), receiver)
    return texts(receiver), settled, [one["sender"] for one in receiver.stats.losses.worst(9)]


@pytest.mark.parametrize("prefetch", [1, 32])
async def test_a_bystanders_backlog_is_taken_in_parts_and_in_order(memory, monkeypatch, prefetch):  # noqa: F811
    monkeypatch.setattr(unsettled, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(unsettled, "_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(headroom, "_IN_VAIN_SECONDS", 0.05 if prefetch > 1 else 60)
    send("greedy", 220, memory)
    memory[0] = 413 * MIB  # as far as new series take it
    own = [[f"{one} {n} {'x' * 10**5}" for n in range(1 if one % 2 else 40)] for one in range(4)]
    batches = [logs(*some, resource={"host.name": "modest"}) for some in own]
    assert await _received(batches, prefetch=prefetch) == (sum(own, []), [True] * 4, [])


async def test_a_sender_over_its_share_takes_no_others_in_its_message_along(memory):  # noqa: F811
    send("greedy", 220, memory)
    memory[0] = 385 * MIB
    both = [
        logs(*[host] * n, resource={"host.name": host}) for host, n in [("greedy", 9), ("b", 2)]
    ]
    assert await _received([Batch.join(both)]) == (["b", "b"], [False], ["greedy"])


async def test_a_message_that_finds_no_memory_to_be_decoded_is_read_in_pieces(memory, monkeypatch):  # noqa: F811
    monkeypatch.setattr(unsettled, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(headroom, "_IN_VAIN_SECONDS", 0.05)
    send("greedy", 220, memory)
    memory[0] = 413 * MIB
    own = [f"{number} {'x' * 10**5}" for number in range(90)]
    parts = [logs(text, resource={"host.name": f"h{n % 2}"}) for n, text in enumerate(own)]
    parts.insert(40, logs("x" * 7 * MIB, resource={"host.name": "huge"}))
    assert await _received([Batch.join(parts)]) == (own, [False], ["huge"])
