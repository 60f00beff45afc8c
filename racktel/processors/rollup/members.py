"""What each member of a merged set last reported, and all of that as one table."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from racktel.model.template import Indices, Words
from racktel.processors.rollup.rules import Mask, Numbers, Role

if TYPE_CHECKING:
    from racktel.processors.rollup.group import Group

_NO_SLOTS: Indices = np.zeros(0, np.intp)


class GroupMember:
    """The latest reading of each slot that one resource has ever reported."""

    def __init__(self, horizon_ns: int) -> None:
        # What it counted before this may have been reported already, so it is left out.
        self.horizon_ns = horizon_ns
        self.slots = _NO_SLOTS
        self.placed = _NO_SLOTS  # those of its latest layout, which stand first
        self.values: Numbers = np.zeros(0, np.longdouble)
        self._times: Words = np.zeros(0, np.uint64)
        self.starts: Words = np.zeros(0, np.uint64)
        self.valid: Mask = np.zeros(0, np.bool_)
        self.alive: Mask = np.zeros(0, np.bool_)
        # The same process under other job labels, itself included, by the set that each is in.
        self.aliases: dict[Group, GroupMember] = {}
        self.seen = 0.0  # when it last had news, on the monotonic clock
        self.seen_ns = 0  # and on the wall clock
        # Its latest frame's numbers, while all of them were taken and are still in force.
        self.row: Words | None = None
        # Where `row` has newer times than `_times`, which are brought up to date only if read.
        self.time_words: Indices | None = None
        self.offset: int | None = None  # in its set's MemberTable, once it is there

    @property
    def times(self) -> Words:
        """0 until a slot's first reading."""
        if self.row is not None and self.time_words is not None:
            self._times[: len(self.placed)] = self.row[self.time_words]
            self.time_words = None
        return self._times

    def drop_row(self) -> None:
        self._times, self.row = self.times, None

    def missing(self, slots: Indices) -> int:
        return 0 if slots is self.placed else int((~np.isin(slots, self.slots)).sum())

    def find(self, slots: Indices) -> Indices:
        """Where these slots, all of which it has, stand in its arrays."""
        order = np.argsort(self.slots)
        found: Indices = order[np.searchsorted(self.slots, slots, sorter=order)]
        return found

    def place(self, slots: Indices) -> slice:
        """Put these slots first in its arrays, making room for new ones."""
        if slots is not self.placed:
            self.drop_row()
            ordered, moved_to = slots, _NO_SLOTS
            if len(self.slots):
                left_out = self.slots[~np.isin(self.slots, slots)]
                ordered = np.concatenate((slots, left_out)) if len(left_out) else slots
                before, self.slots = self.slots, ordered
                moved_to = self.find(before)
            for name in ("values", "_times", "starts", "valid", "alive"):
                old = getattr(self, name)
                setattr(self, name, new := np.zeros(len(ordered), old.dtype))
                new[moved_to] = old
            self.slots, self.placed, self.offset = ordered, slots, None
        return slice(len(slots))


class MemberTable:
    """Members' arrays end to end. Theirs become views of these, so one step serves them all."""

    def __init__(self, members: Collection[GroupMember], roles: NDArray[np.int8]) -> None:
        self._count = len(members)
        self.values: Numbers = np.concatenate([member.values for member in members])
        self.valid: Mask = np.concatenate([member.valid for member in members])
        self.alive: Mask = np.concatenate([member.alive for member in members])
        end = 0
        for member in members:
            own = slice(end, end := end + len(member.slots))
            member.offset, member.values = own.start, self.values[own]
            member.valid, member.alive = self.valid[own], self.alive[own]
        slots = np.concatenate([member.slots for member in members])
        roles = roles[slots]
        self._of_role: dict[Role, tuple[Indices, Indices]] = {}
        for role in Role.SUM, Role.MIN, Role.MAX, Role.LOWEST, Role.HIGHEST:
            if len(places := np.flatnonzero(roles == role.value)):
                self._of_role[role] = places, slots[places]

    def holds(self, members: Collection[GroupMember]) -> bool:
        return len(members) == self._count and all(one.offset is not None for one in members)

    def levels(self) -> list[tuple[Role, Indices, Numbers]]:
        """The slots and values that count now, for each role that is worked out from members."""
        found = []
        for role, (places, slots) in self._of_role.items():
            counting = (self.valid if role >= Role.LOWEST else self.alive)[places].nonzero()[0]
            found.append((role, slots[counting], self.values[places[counting]]))
        return found
