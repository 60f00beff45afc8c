"""What one sender or destination does wrong costs no other. All data is simulated."""

from functools import partial

from racktel.brokers import intake
from racktel.brokers.unsettled import Message
from racktel.errors import TooLarge, TryAgain
from racktel.model.batch import Batch
from racktel.testing import Recorder
from tests.brokers.servers import started, texts, until
from tests.brokers.test_order import Fed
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


async def test_a_message_that_cannot_be_cut_is_counted_against_who_has_most_in_it(monkeypatch):
    monkeypatch.setattr(intake, "_MOST_CUT_SCOPES", 5)
    batches = _of("a", "one", "two"), *[_of("bad", "x" * 10_000)] * 9
    assert await _through_a_narrow_pipeline(*batches) == ([], [False], ["bad"])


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
