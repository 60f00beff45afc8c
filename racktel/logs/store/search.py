"""From a store's blocks to the wanted records, in order of time."""

import heapq
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from msgspec.structs import replace
from opentelemetry.proto.logs.v1.logs_pb2 import ResourceLogs

from racktel.errors import BadData, describe
from racktel.logs import records
from racktel.logs.store.blocks import MAX_BLOCK_BYTES
from racktel.logs.store.selection import BlockSelection, BlockSource, KeptBlock
from racktel.net.compression import decompress

_MOST_WAITING = 200_000  # records held to be put in order; beyond that, order gives way
_log = logging.getLogger("racktel.logs")


class FoundRecord(NamedTuple):
    time_ns: int
    block_id: int
    number: int  # within the block
    block: KeptBlock
    resource: Any
    record: Any
    severity: int
    text: str

    def order(self) -> tuple[int, int, int]:
        return self.time_ns, self.block_id, self.number


class LogSearch:
    """It sees the store as it was at the outset; `arrived` gives what has come since."""

    def __init__(
        self, store: BlockSource, selection: BlockSelection, matches: Callable[[str], object]
    ) -> None:
        self._store, self._selection, self._matches = store, selection, matches
        outset = store.page(BlockSelection(order="arrival", after=(2**62, 0)))
        self._seen_id, self.is_limited = outset.newest_id, outset.is_limited
        self.damaged_blocks = 0
        self.has_more = False  # the last call of `arrived` may have left some

    def oldest_first(self) -> Iterator[FoundRecord]:
        waiting: list[FoundRecord] = []
        for block in self._blocks(replace(self._selection, up_to_id=self._seen_id)):
            while waiting and (waiting[0].time_ns < block.place[0] or len(waiting) > _MOST_WAITING):
                yield heapq.heappop(waiting)
            for found in self._records(block):
                heapq.heappush(waiting, found)
        yield from sorted(waiting)

    def last(self, count: int) -> list[FoundRecord]:
        """The newest records, oldest first."""
        newest: list[FoundRecord] = []
        selection = replace(self._selection, order="newest", up_to_id=self._seen_id)
        for block in self._blocks(selection) if count else ():
            if len(newest) == count and block.place[0] < newest[0].time_ns:
                break
            for found in self._records(block):
                (heapq.heappushpop if len(newest) == count else heapq.heappush)(newest, found)
        return sorted(newest)

    def arrived(self) -> Iterator[FoundRecord]:
        after, self.has_more = (self._seen_id, self._seen_id), False
        page = self._store.page(replace(self._selection, order="arrival", after=after))
        if page.blocks:
            self._seen_id = page.blocks[-1].place[1]
            self.has_more = self._seen_id < page.newest_id
        else:
            self._seen_id = page.newest_id if page.newest_id >= self._seen_id else 0  # a new store
        return itertools.chain.from_iterable(map(self._records, page.blocks))

    def _blocks(self, selection: BlockSelection) -> Iterator[KeptBlock]:
        while blocks := self._store.page(selection).blocks:
            yield from blocks
            selection = replace(selection, after=blocks[-1].place)

    def _records(self, block: KeptBlock) -> Iterator[FoundRecord]:
        try:
            entry = ResourceLogs.FromString(decompress("zstd", block.data, MAX_BLOCK_BYTES))
        except (BadData, DecodeError) as error:
            self.damaged_blocks += 1
            _log.warning("some records cannot be read: %s", describe(error))
            return
        wanted = self._selection
        for number, record in enumerate(r for scope in entry.scope_logs for r in scope.log_records):
            time_ns = records.time_of(record, block.received_ns)
            if wanted.since_ns <= time_ns <= wanted.until_ns:
                severity = records.severity_of(record)
                if severity >= wanted.severity and self._matches(text := records.text_of(record)):
                    place = time_ns, block.place[1], number
                    yield FoundRecord(*place, block, entry.resource, record, severity, text)
