"""Whose data waits in a costly lane, so that their later data follows it there. No I/O."""

import struct
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import TypeAlias

from racktel.model.resource import author_of

Names: TypeAlias = tuple[str, ...]  # a resource's host, job, service and instance

_VERSION = 1
_HEADER = struct.Struct("<B?")  # the version, and whether some senders are not listed
_CHECKSUM_BYTES = 4
_MOST_LISTED = 2**15
MOST_AT_ONCE = 10_000  # senders of one batch; with more it is costly as a whole, and none is listed
_FORGET_SECONDS = 1  # it takes a pass over the list
_FILTER_BITS, _KEYS_PER_FILTER = 2**23, 100_000  # with so many, one in 20,000 others matches


class _KeyFilter:
    """A Bloom filter of the keys that have data before `until`."""

    def __init__(self) -> None:
        self.count = self.until = 0
        self._bits = bytearray(_FILTER_BITS // 8)

    def add(self, key: int, end: int) -> None:
        self.count, self.until = self.count + 1, end
        for place in self._places(key):
            self._bits[place >> 3] |= 1 << (place & 7)

    def __contains__(self, key: int) -> bool:
        return all(self._bits[place >> 3] >> (place & 7) & 1 for place in self._places(key))

    @staticmethod
    def _places(key: int) -> tuple[int, ...]:
        mixed = hash(key.to_bytes(4))
        return mixed % _FILTER_BITS, (mixed >> 20) % _FILTER_BITS, (mixed >> 40) % _FILTER_BITS


class CostlySenders:
    """Past the list's bound, a filter tells who may wait. Where even that cannot tell, all are
    taken to wait but those known not to.
    """

    def __init__(self, saved: bytes, tail: int) -> None:
        """Without a sound note of them, anybody may have data before `tail`."""
        keys, has_unlisted = _decode(saved) or ((), True)
        self._until = dict.fromkeys(keys, tail)  # where each one's last record ends
        self._unlisted_until = tail if has_unlisted else 0
        self._filters: list[_KeyFilter] = []  # of the unlisted; two, so that each can expire
        self._unfiltered_until = self._unlisted_until
        self._not_waiting: set[int] = set()  # authors' hashes; it counts while some are unlisted
        self._forget_at = 0.0
        self.changes = self.saved = 0

    def waiting(self, senders: Collection[Names], head: int) -> Iterator[Names]:
        has_unlisted = self._unlisted_until > head
        for names in senders:
            if self._until.get(key := _order_key(names), 0) > head or (
                has_unlisted
                and hash(author_of(names)) not in self._not_waiting
                and self._may_be_unlisted(key, head)
            ):
                yield names

    def _may_be_unlisted(self, key: int, head: int) -> bool:
        filters = (one for one in self._filters if one.until > head)
        return self._unfiltered_until > head or any(key in one for one in filters)

    def add(
        self, senders: Collection[Names], head: int, end: int, known: Callable[[], set[int]]
    ) -> None:
        unlisted = senders
        if len(senders) <= MOST_AT_ONCE:
            unlisted = [one for one in senders if not self._list(_order_key(one), end)]
        else:
            self._unfiltered_until = end
        if unlisted:
            if self._unlisted_until <= head:
                self._not_waiting = known()
                self.changes += 1
            self._unlisted_until = end
            self._not_waiting.difference_update(hash(author_of(one)) for one in unlisted)

    def _list(self, key: int, end: int) -> bool:
        """Returns False if it is put in a filter instead."""
        if key not in self._until:
            if len(self._until) >= _MOST_LISTED:
                filters = self._filters
                if not filters or (len(filters) == 1 and filters[0].count >= _KEYS_PER_FILTER):
                    filters.append(_KeyFilter())
                filters[-1].add(key, end)
                return False
            self.changes += 1
        self._until[key] = end
        return True

    def forget_before(self, head: int) -> None:
        """Or after a restart, one whose data has long gone would wait behind all that is left."""
        if (now := time.monotonic()) < self._forget_at:
            return
        self._forget_at, listed = now + _FORGET_SECONDS, len(self._until)
        self._until = {key: end for key, end in self._until.items() if end > head}
        self.changes += listed - len(self._until)
        self._filters = [one for one in self._filters if one.until > head]
        if 0 < self._unlisted_until <= head:
            self._unlisted_until, self._not_waiting = 0, set()
            self.changes += 1

    def forget_all(self) -> None:
        self._until, self._filters, self._not_waiting = {}, [], set()
        self._unlisted_until = self._unfiltered_until = 0
        self.changes += 1

    def encode(self) -> bytes:
        keys = struct.pack(f"<{len(self._until)}I", *self._until)
        content = _HEADER.pack(_VERSION, self._unlisted_until > 0) + keys
        return content + _checksum(content)


def _decode(saved: bytes) -> tuple[tuple[int, ...], bool] | None:
    content = saved[:-_CHECKSUM_BYTES]
    if content[:1] != bytes([_VERSION]) or content + _checksum(content) != saved:
        return None
    keys = content[_HEADER.size :]
    return struct.unpack(f"<{len(keys) // 4}I", keys), _HEADER.unpack_from(content)[1]


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")


def _order_key(names: Names) -> int:
    """Equal for resources that could share a series, also after a restart."""
    host, job, service, instance = names
    return zlib.crc32(f"{host}\0{service}\0{instance or job}".encode())
