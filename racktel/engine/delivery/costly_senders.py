"""Whose data waits in one costly log, so that their later data does not pass it. No I/O."""

import struct
import time
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

MOST_NAMES = 2**19  # of all the logs of one queue
_MOST_RECENT = 2**14
_FEW = 500  # keys are searched for one by one; for more, one pass over a shelf is quicker

_VERSION = b"\x02"
_BLOCK = struct.Struct("<QI")  # the end of a shelf's data, or _RECENT; and how many keys follow
_RECENT, _ANYBODY = 0, 2**32 - 1  # the second is a number of keys
_CHECKSUM_BYTES = 4


class _Shelf(NamedTuple):
    """Sorted keys, which take a twelfth of the memory that they would in a dict."""

    until: int
    keys: "array[int]"

    def among(self, wanted: set[int]) -> Iterable[int]:
        if len(wanted) > _FEW:
            return wanted.intersection(self.keys)
        keys, last = self.keys, len(self.keys) - 1
        return (key for key in wanted if keys[bisect_left(keys, key, hi=last)] == key)


class SendersUpdate(NamedTuple):
    content: bytes
    is_whole: bool  # or else it goes at the end of the file


class CostlySenders:
    """By `Resource.order_key`. Offsets are those of the log."""

    def __init__(self, saved: bytes, tail: int) -> None:
        """Without a sound file, anybody may have data before `tail`."""
        self._recent: dict[int, int] = {}  # where each one's last record ends
        self._shelves: list[_Shelf] = []
        self._anybody_until = 0
        self._unsaved: list[int] | None = None  # None if the file must be written afresh
        self._forget_at = 0.0
        try:
            self._restore(saved, tail)
        except (ValueError, struct.error):
            self._anybody_until = tail

    def _restore(self, saved: bytes, tail: int) -> None:
        for until, keys in _blocks(saved):
            if keys is None:
                self._anybody_until = min(until, tail)
            elif until == _RECENT:
                self._recent |= dict.fromkeys(keys, tail)
            else:
                self._shelves.append(_Shelf(min(until, tail), keys))

    def waiting(self, keys: set[int], head: int) -> set[int]:
        if self._anybody_until > head:
            return keys
        found = {key for key in keys if self._recent.get(key, 0) > head}
        for shelf in self._shelves if len(found) < len(keys) else ():
            if shelf.until > head:
                found.update(shelf.among(keys))
        return found

    def has_other(self, keys: set[int], head: int) -> bool:
        """Whether anybody else may have data after `head`."""
        if self._anybody_until > head or any(shelf.until > head for shelf in self._shelves):
            return True
        return any(end > head and key not in keys for key, end in self._recent.items())

    def keep_only(self, keys: set[int], end: int) -> None:
        kept = {key: self._recent.get(key, end) for key in keys}
        self.forget_all()
        self._recent = kept

    def add(self, keys: set[int], end: int, most: int) -> None:
        """Past `most` names, those that have been silent longest lose their order."""
        if self._unsaved is not None:
            self._unsaved += keys.difference(self._recent)
        self._recent |= dict.fromkeys(keys, end)
        if len(self._recent) >= _MOST_RECENT:
            self._shelves.append(_Shelf(end, array("Q", sorted(self._recent))))
            self._recent, self._unsaved = {}, None
        while len(self._shelves) > 1 and sum(len(one.keys) for one in self._shelves) > most:
            del self._shelves[0]

    def forget_before(self, head: int) -> None:
        """Or after a restart, one whose data has long gone would wait behind all that is left."""
        if (now := time.monotonic()) < self._forget_at:
            return
        self._forget_at = now + 1 + len(self._shelves)  # the whole file is written again
        recent = {key: end for key, end in self._recent.items() if end > head}
        shelves = [one for one in self._shelves if one.until > head]
        if len(recent) < len(self._recent) or len(shelves) < len(self._shelves):
            self._recent, self._shelves, self._unsaved = recent, shelves, None

    def forget_all(self) -> None:
        self._recent, self._shelves, self._anybody_until, self._unsaved = {}, [], 0, None

    def take_update(self) -> SendersUpdate | None:
        """What the file lacks. If that cannot be written, call `note_unsaved`."""
        unsaved, self._unsaved = self._unsaved, []
        if unsaved is not None:
            return SendersUpdate(_block(_RECENT, array("Q", unsaved)), False) if unsaved else None
        blocks = [_block(self._anybody_until, None), *(_block(*one) for one in self._shelves)]
        blocks.append(_block(_RECENT, array("Q", self._recent)))
        return SendersUpdate(b"".join((_VERSION, *blocks)), True)

    def note_unsaved(self) -> None:
        self._unsaved = None


def _block(until: int, keys: "array[int] | None") -> bytes:
    """Without keys it stands for anybody."""
    content = _BLOCK.pack(until, _ANYBODY if keys is None else len(keys)) + bytes(keys or b"")
    return content + _checksum(content)


def _blocks(saved: bytes) -> Iterator[tuple[int, "array[int] | None"]]:
    if not saved.startswith(_VERSION) or saved == _VERSION:
        raise ValueError
    at = len(_VERSION)
    while at < len(saved):
        until, count = _BLOCK.unpack_from(saved, at)
        end = at + _BLOCK.size + (0 if count == _ANYBODY else 8 * count)
        if _checksum(saved[at:end]) != saved[end : end + _CHECKSUM_BYTES]:
            raise ValueError
        yield until, None if count == _ANYBODY else array("Q", saved[at + _BLOCK.size : end])
        at = end + _CHECKSUM_BYTES


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")
