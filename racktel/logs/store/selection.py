"""What a reader asks a log store for, and what it gets."""

from typing import Annotated, Literal, Protocol

import msgspec

_Number = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
END_OF_TIME = 2**63 - 1


class BlockSelection(msgspec.Struct, frozen=True):
    """The blocks that may hold a wanted record."""

    hosts: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()
    since_ns: _Number = 0
    until_ns: _Number = END_OF_TIME
    severity: _Number = 0
    order: Literal["oldest", "newest", "arrival"] = "oldest"
    after: tuple[_Number, _Number] | None = None  # the `place` of the last block seen
    up_to_id: _Number = END_OF_TIME


class KeptBlock(msgspec.Struct, frozen=True):
    place: tuple[int, int]  # what it is ordered by, and its id
    host: str
    job: str
    source: str
    received_ns: int
    data: bytes


class BlockPage(msgspec.Struct, frozen=True):
    blocks: list[KeptBlock]  # none at the end
    newest_id: int
    is_limited: bool = False  # to the jobs that the asker may see


class BlockSource(Protocol):
    def page(self, selection: BlockSelection) -> BlockPage:
        """Raises RacktelError."""
