"""Takes what it can of a message that cannot be taken whole.

A tier that gets 413 sends its batch again in parts. A broker's publisher is told nothing, and its
message can hold many senders' data, so the receiver does that in its place.
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from racktel.component.headroom import InVain, Misfit, OverShare
from racktel.component.senders import sender_of
from racktel.component.stats import Stats
from racktel.engine.delivery.halving import halves_by_sender, halves_by_size
from racktel.errors import BadData, TooLarge, describe
from racktel.model.batch import Batch
from racktel.model.pieces import MAX_ITEMS
from racktel.system.turns import ShortSteps, take_turn

from .unsettled import UNREAD, Message, Section, rough_size

Refusal: TypeAlias = BadData | Misfit

# In search of parts that fit. A message far over what a tier sends is cut only between senders.
_MOST_CUTS, _LEAST_CUT_BYTES, _MOST_CUT_BYTES = 128, 2**14, 8 * 2**20
_MOST_CUT_SCOPES = 10_000  # sorting more by sender would hold the loop
_PIECE_BYTES, _PIECE_SECTIONS = 2**16, 256  # decoded together
_MOST_FAILED_PIECES = 1000


def is_worth_cutting(message: Message, refusal: Refusal) -> bool:
    """For one that cannot be decoded. If it is a single sender's own fault, it is not."""
    return bool(message.sections) and (len(message.senders) > 1 or isinstance(refusal, InVain))


def count_unreadable(stats: Stats, message: Message, error: Exception, sender: str = "") -> None:
    """Without a `sender`, against the only one that the message names, or else its publisher."""
    if not sender and len(message.senders) == 1:
        ((_, author),) = message.senders
        sender = "" if author == UNREAD else "/".join(filter(None, author))
    reason = "too_large" if isinstance(error, TooLarge | Misfit) else "malformed"
    what = "part of a message" if message.was_cut else "a message"
    detail = f"dropped {what} {message.source}: {describe(error)}"
    stats.error(reason, detail)
    stats.losses.refused(sender or message.author, reason, detail)
    stats.note_loss(reason, sender or message.author)


class InParts:
    """For one message. `send` and `decode` wait out any refusal that is not the part's own."""

    def __init__(
        self,
        stats: Stats,
        send: Callable[[Batch], Awaitable[Refusal | None]],
        decode: Callable[[bytes], Awaitable[Batch | Refusal]],
        wait: Callable[[float], Awaitable[None]],
    ) -> None:
        self._stats, self._send, self._decode, self._wait = stats, send, decode, wait
        self.is_whole = True  # nothing has been dropped
        self._cuts = self._failed_pieces = self._items = 0

    async def send(self, batch: Batch, refusal: Refusal | None) -> None:
        """For a batch that was sent, and got that answer."""
        parts = [batch]
        while True:
            part = parts.pop(0)
            if refusal and (smaller := await self._smaller(part, refusal)):
                parts[:0] = smaller
            elif refusal and await self._waited_out(refusal):
                parts.insert(0, part)
            elif refusal:
                self._count_refused(part, str(refusal))
            if not parts:
                return
            await take_turn()
            refusal = await self._send(parts[0])

    async def decode_and_send(self, message: Message) -> None:
        """A few sections at a time, so that the whole is never in memory."""
        assert message.sections
        pace = ShortSteps()
        piece: list[Section] = []
        size = 0
        try:
            for section in message.sections():
                await pace.turn()
                if section is None:
                    continue
                message.was_cut = True
                if section.plain is None:
                    error = TooLarge("it is too large to be read on its own")
                    self._count_unreadable(message, error, section)
                    continue
                size += len(section.plain)
                if piece and (size > _PIECE_BYTES or len(piece) >= _PIECE_SECTIONS):
                    await self._take(message, piece)
                    piece, size = [], len(section.plain)
                piece.append(section)
                if self._items > MAX_ITEMS:
                    raise TooLarge(f"it has more than {MAX_ITEMS:,} items")
        except BadData as error:  # nothing further can be found in it
            self._count_unreadable(message, error)
        if piece:
            await self._take(message, piece)

    async def _take(self, message: Message, piece: list[Section]) -> None:
        plain = b"".join(section.plain or b"" for section in piece)
        found = await self._decode(plain)
        while not isinstance(found, Batch) and len(piece) == 1 and await self._waited_out(found):
            found = await self._decode(plain)
        del plain
        if isinstance(found, Batch):
            self._items += found.items
            await self.send(found, await self._send(found))
        elif len(piece) > 1 and self._failed_pieces < _MOST_FAILED_PIECES:
            self._failed_pieces += 1
            await take_turn()
            await self._take(message, piece[: len(piece) // 2])
            await self._take(message, piece[len(piece) // 2 :])
        else:
            self._count_unreadable(message, found, piece[0] if len(piece) == 1 else None)

    async def _waited_out(self, refusal: Refusal) -> bool:
        """One that will pass, such as for a new job's part."""
        if type(refusal) is not Misfit or refusal.will_last:
            return False
        await self._wait(refusal.retry_after)
        return True

    async def _smaller(self, batch: Batch, refusal: Refusal) -> list[Batch]:
        """Empty if smaller parts would fare no better."""
        if not isinstance(refusal, Misfit | TooLarge):
            return []
        if len(parts := batch.parts) > _MOST_CUT_SCOPES:
            starts = range(0, len(parts), _MOST_CUT_SCOPES)
            return [batch.with_parts(parts[at : at + _MOST_CUT_SCOPES]) for at in starts]
        if (halves := halves_by_sender(batch)) or isinstance(refusal, OverShare):
            return halves
        if batch.items > 1 and _LEAST_CUT_BYTES < rough_size(batch) <= _MOST_CUT_BYTES:
            self._cuts += 1
            return await halves_by_size(batch) if self._cuts <= _MOST_CUTS else []
        return []

    def _count_refused(self, batch: Batch, why: str) -> None:
        """Against the sender that has most in it."""
        items: Counter[str] = Counter()
        for resource, chunk in batch.parts:
            items[sender_of(resource)] += chunk.items
        most = max(items, key=items.__getitem__, default="")
        self._stats.drop("rejected", batch.signal, batch.items, why, most)
        self.is_whole = False

    def _count_unreadable(
        self, message: Message, error: Exception, section: Section | None = None
    ) -> None:
        count_unreadable(self._stats, message, error, section.sender() if section else "")
        self.is_whole = False
