"""A batch as the payload of a disk queue's record, and back."""

import contextlib
import time

from racktel.component.budget import current_claim
from racktel.engine.delivery.records import Payload, QueueRecord
from racktel.errors import BadData, TooLarge
from racktel.model.batch import Batch
from racktel.model.decoding import decoding
from racktel.model.signal import Signal
from racktel.net.compression import compress, decompress
from racktel.system.turns import Steps

_DECODED_AT_ONCE = 2**18


def pack(batch: Batch, note: str = "", time_ns: int = 0) -> Payload:
    """On the loop: in the writer thread, each batch would wait for the interpreter lock again."""
    time_ns = time_ns or time.time_ns()
    if (claim := current_claim()) and claim.zstd_body and claim.decoded:
        body, plain_size = claim.zstd_body
        # A request that nothing has changed is kept as it came, unless it is padded.
        if batch.parts == claim.decoded.parts and plain_size <= batch.size:
            return Payload.of(body, plain_size, batch.items, time_ns, note)
    plain = batch.encode()
    return Payload.of(compress("zstd", plain), len(plain), batch.items, time_ns, note)


def unpack(signal: Signal, payload: Payload) -> Batch:
    """Raises BadData."""
    if not payload.intact:
        raise BadData("its checksum is wrong")
    return Batch.decode(signal, decompress("zstd", payload.body, payload.plain_size))


def unpacking(signal: Signal, records: list[QueueRecord]) -> Steps[list[tuple[QueueRecord, Batch]]]:
    """Those that are intact, each with its batch."""
    found = []
    for record in records:
        with contextlib.suppress(BadData):
            found.append((record, (yield from _unpacking(signal, record.payload))))
        yield
    return found


def _unpacking(signal: Signal, payload: Payload) -> Steps[Batch]:
    if payload.intact and payload.plain_size > _DECODED_AT_ONCE:
        plain = decompress("zstd", payload.body, payload.plain_size)
        with contextlib.suppress(TooLarge):  # limits for strangers do not bind what was taken
            return (yield from decoding(signal, plain, {}, lambda _: None))
    return unpack(signal, payload)
