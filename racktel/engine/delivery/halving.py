"""Cuts a batch that was refused, or is too large, without holding the loop."""

from racktel.component.budget import off_loop
from racktel.model.batch import Batch, Encoded, Part, part_size
from racktel.model.split import split

_CUT_ON_THE_LOOP_BYTES = 2**17  # cutting a scope takes a step for each of its fields


async def split_off_loop(batch: Batch, max_bytes: int, max_items: int = 0) -> list[Batch]:
    """As `split`."""
    max_items = max_items or batch.items
    if batch.size <= max_bytes and batch.items <= max_items:
        return [batch]
    parts: list[Part] = []
    for part in batch.parts:
        resource, chunk = part
        fits = part_size(part) <= max_bytes and chunk.items <= max_items
        if fits or chunk.size <= _CUT_ON_THE_LOOP_BYTES:
            parts.append(part)
            continue
        # As bytes, since layouts and their caches belong to the loop.
        plain = batch.with_parts([(resource, Encoded(bytes(chunk.encode()), chunk.items))])
        for piece in await off_loop(split, plain, max_bytes, max_items):
            parts += piece.parts
    return split(batch.with_parts(parts), max_bytes, max_items)


async def halves_by_size(batch: Batch) -> list[Batch]:
    return await split_off_loop(batch, batch.size, -(-batch.items // 2))


def halves_by_sender(batch: Batch) -> list[Batch]:
    """A tier's batch holds the data of many senders. Empty if this one does not."""
    authors = list(dict.fromkeys(resource.author for resource, _ in batch.parts))
    first = set(authors[: len(authors) // 2])
    if not first:
        return []
    return [
        batch.with_parts(part for part in batch.parts if (part[0].author in first) is wanted)
        for wanted in (True, False)
    ]
