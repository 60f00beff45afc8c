"""What is left to send of the start of a log, where later records have passed earlier ones. No I/O.

The ledger only says where the first undelivered record is. Without this, a restart would repeat
all that has passed it, and a store that wants samples in order would reject that.
"""

import zlib

import msgspec

_VERSION = 1
_MOST_BYTES = 2**24


class Leftovers(msgspec.Struct, array_like=True):
    """Every record before `until` is delivered, unless it is in `records`."""

    version: int = _VERSION
    until: int = 0
    # By offset, the `Resource.order_key` of the parts that are left; None if all are.
    records: dict[int, set[int] | None] = {}

    def encode(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), 1)  # for its checksum

    @staticmethod
    def decode(saved: bytes, tail: int) -> "Leftovers":
        """Empty if it is damaged, or is about more than the log holds. That only causes repeats."""
        reader = zlib.decompressobj()
        try:
            found = msgspec.msgpack.decode(reader.decompress(saved, _MOST_BYTES), type=Leftovers)
        except (zlib.error, msgspec.DecodeError):
            return Leftovers()
        is_sound = reader.eof and found.version == _VERSION and found.until <= tail
        return found if is_sound else Leftovers()
