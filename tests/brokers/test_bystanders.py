"""What one sender or destination does wrong costs no other. All data is simulated."""

import gzip
from functools import partial

import pytest
import zstandard

from racktel.brokers.reading import sections_of_otlp, senders_of_otlp, unpacked
from racktel.brokers.unsettled import Message
from racktel.component.headroom import MIB
from racktel.errors import TooLarge, TryAgain
from racktel.model.batch import Batch
from racktel.model.decoding import decoding
from racktel.model.signal import Signal
from racktel.testing import Recorder
from tests.brokers.servers import started, texts, until
from tests.brokers.test_order import Fed
from tests.neighbours import requests as otlp
from tests.otlp_data import log_texts, logs


class Narrow(Recorder):
    async def deliver(self, batch, timeout):
        if batch.size > 50_000:
            raise TooLarge("it would take more memory than one request may")
        self.offer(batch)


def _of(host, *own):
    return logs(*own, resource={"host.name": host})


def _put(receiver, batch):
    """Returns a list that will tell whether it was taken."""
    settled = []

    async def decode(_claim):
        return batch

    async def settle(was_taken):
        settled.append(was_taken)

    receiver.inbox.put(Message("", 1, decode, settle, partial(iter, ())))
    return settled


async def _through_a_narrow_pipeline(*batches):
    async with started(Fed, {}) as receiver:
        receiver.context.outlet = Narrow()
        settled = _put(receiver, Batch.join(list(batches)))
        await until(lambda: settled, receiver)
    return texts(receiver), settled, [one["sender"] for one in receiver.stats.losses.worst(9)]


async def test_what_could_never_fit_takes_no_others_in_its_message_along():
    batches = _of("a", "first"), _of("bad", "x" * 10**5), _of("b", "last")
    assert await _through_a_narrow_pipeline(*batches) == (["first", "last"], [False], ["bad"])


async def test_a_message_that_is_too_much_at_once_is_taken_in_parts():
    own = [f"{number} {'x' * 20_000}" for number in range(8)]
    assert await _through_a_narrow_pipeline(_of("a", *own)) == (own, [True], [])


async def test_a_bystander_is_found_among_any_number_of_scopes_and_names():
    crowd = [_of(f"bad{number}", "x" * 60_000) for number in range(300)]
    tiny = [_of("bad", "")] * 10_050
    found, settled, blamed = await _through_a_narrow_pipeline(*tiny, *crowd, _of("a", "last"))
    assert (found[-1], settled) == ("last", [False]) and "a" not in blamed


def message_of(body, settled, signal=Signal.LOGS, limit=20 * MIB):
    """As the receivers make one."""

    async def decode(packed, claim):
        plain = await unpacked(packed, limit, claim)
        return await claim.run(decoding(signal, plain, {}, claim.charge))

    async def settle(was_taken):
        settled.append(was_taken)

    work = partial(decode, body), settle, partial(senders_of_otlp, signal, body, limit)
    sections = partial(sections_of_otlp, body, limit)
    return Message("", len(body), *work, author="topic", sections=sections, decode_sections=decode)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstandard.compress])
@pytest.mark.parametrize(
    "bad",
    [
        otlp.request("bad", otlp.scope(otlp.nested(2, b"\xff"))),
        otlp.request("bad", otlp.scope(), **{f"k{number}": "" for number in range(3000)}),
        otlp.request("bad", otlp.scope(), command="caf?").replace(b"caf?", b"caf\xe9"),
    ],
    ids=["malformed", "too large", "Latin-1 in its resource"],
)
@pytest.mark.parametrize("at", [0, 1, 400])
async def test_what_cannot_be_decoded_takes_no_others_in_its_message_along(bad, pack, at):
    good, settled = [_of(f"h{number}", str(number)).encode() for number in range(600)], []
    async with started(Fed, {}) as receiver:
        receiver.inbox.put(message_of(pack(b"".join([*good[:at], bad, *good[at:]])), settled))
        await until(lambda: settled, receiver)
    assert (texts(receiver), settled) == ([str(number) for number in range(600)], [False])
    (blamed,) = receiver.stats.losses.worst(9)
    assert (blamed["sender"], sum(blamed["refused"].values())) == ("bad", 1)


async def test_nothing_is_taken_from_a_message_whose_packing_is_damaged():
    whole = b"".join(_of(f"h{number}", "1000" * 50).encode() for number in range(2000))
    flipped = gzip.compress(whole, 0).replace(b"1000", b"3000", 1)
    stream = zstandard.ZstdCompressor().compressobj()
    unfinished = stream.compress(whole) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    async with started(Fed, {}) as receiver:
        settled = []
        for body in flipped, unfinished:
            receiver.inbox.put(message_of(body, settled))
        await until(lambda: len(settled) == 2, receiver)
    assert (texts(receiver), settled) == ([], [False, False])
    assert [one["sender"] for one in receiver.stats.losses.worst(9)] == ["topic"]


async def test_a_destination_that_is_down_does_not_keep_the_receiver_from_connecting_again():
    class PartlyDown(Recorder):
        async def deliver(self, batch, timeout):
            if log_texts(batch) == ["stuck"]:
                raise TryAgain("its destination is down")
            self.offer(batch)

    async with started(Fed, {}) as receiver:
        receiver.context.outlet, receiver.give_back_after = PartlyDown(), 0
        first, stuck = receiver.inbox, _put(receiver, _of("a", "stuck"))
        await until(lambda: receiver.stats.errors["held"], receiver)
        first.lose("the broker was restarted")
        await until(lambda: receiver.inbox is not first, receiver)
        other = _put(receiver, _of("b", "other"))
        await until(lambda: other, receiver)
    assert (texts(receiver), stuck, other) == (["other"], [], [True])
