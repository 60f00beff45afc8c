"""Who is sent to the siding, and which of them flood it and do not just catch up. No I/O."""

import time
from collections.abc import Iterable, Mapping

from .backlogs import Backlogs
from .bystanders import Bystanders
from .crowding import Crowding, Party
from .data_times import DataPaces
from .overruns import Overruns
from .siding_line import Arrival, SidingLine, is_full
from .unsettled import Envelope, Portion

_GREEDY_SHARE = 1 / 8  # of the room; a party with less excess has nothing dropped
_LARGE_SHARE = 1 / 16  # of the room; at least one party has that much of a full siding
_LEAST_EXCESS_BYTES = 32 * 2**20  # a backlog's last seconds look live, and come all at once
_WORKING_SECONDS = 5  # a pipeline that keeps anybody waiting longer may itself be at fault


class Floods:
    def __init__(
        self, crowding: Crowding, lines: Mapping[int, SidingLine], room: int, backlog_bytes: int
    ) -> None:
        self._crowding, self._lines, self._room = crowding, lines, room
        self._backlogs = Backlogs(backlog_bytes)
        self._bystanders, self._paces = Bystanders(), DataPaces()
        self.overruns = Overruns(lines, backlog_bytes)

    def note_new(self, portions: Iterable[Portion]) -> None:
        for portion in portions:
            self._crowding.sample(portion)
            if party := self._crowding.marked_party(portion):
                self._bystanders.note(party, portion)

    def judge(self) -> None:
        """A new party's bystanders must show at once, or their next messages would go with it."""
        for party, portion in self._crowding.judge():
            self._bystanders.note(party, portion)

    def note_neighbours(self, portions: Iterable[Portion], waiting_bytes: int) -> None:
        others = (one for one in portions if not self._has_brought_much(one))
        self._backlogs.note_neighbours(others, waiting_bytes / (self._room or 1))

    def party_of(self, portions: Iterable[Portion]) -> Party | None:
        """The one for whose sake these step aside."""
        for portion in portions:
            party = self._crowding.marked_party(portion)
            if party and not self._bystanders.may_pass(party, portion):
                return party
        return None

    def arrival(self, envelope: Envelope, portions: list[Portion], answered_at: float) -> Arrival:
        """Excess is what is made now, faster than a working pipeline takes it. A backlog ends."""
        authors = [portion.writer for portion in portions]
        if (party := self.party_of(portions)) is None:
            return Arrival(envelope, authors, "", False)
        is_working = time.monotonic() < answered_at + _WORKING_SECONDS
        if not self._holds_much(party, portions):
            self._backlogs.forget(party, portions)
        elif is_working and self._is_marked_whole(party, portions):
            self._backlogs.add(party, portions, len(envelope.body))
        is_its_own = self._is_all_of(party, portions) and not self._crowding.may_be_the_fleet(party)
        if is_its_own and is_full(self._lines, self._room):
            self.overruns.watch(party, portions, len(envelope.body))
        arrived = envelope.arrived_ns / 1e9
        is_live = time.time() - arrived <= _WORKING_SECONDS and all(
            one.is_live or self._paces.keeps_pace(party, arrived, one.time) for one in portions
        )
        is_excess, most = is_working and is_its_own and is_live, max(portions, key=lambda p: p.size)
        return Arrival(envelope, authors, party.label, is_excess, most.provenance.label)

    def is_flood(self, party: Party, portions: list[Portion], is_siding_full: bool) -> bool:
        if self._bystanders.includes_any(party, portions, is_siding_full):
            return False
        if self._holds_much(party, portions) and self._backlogs.is_endless(party, portions):
            return self._is_marked_whole(party, portions)
        if not (party.is_narrow and self._is_all_of(party, portions)):
            return False
        is_overrun = self._holds_much(party, portions) and self.overruns.goes_on(party, portions)
        return is_overrun or self._is_too_fast(party)

    def _is_too_fast(self, party: Party) -> bool:
        label = party.label
        excess = sum(line.accounts.excess[label] for line in self._lines.values())
        if excess and self._paces.has_kept_pace(party):  # so did what came while it was watched
            excess = self._held_by(party)
        return excess >= max(_GREEDY_SHARE * self._room, _LEAST_EXCESS_BYTES)

    def _is_all_of(self, party: Party, portions: list[Portion]) -> bool:
        """In a message that cannot be cut, sizes are only guesses."""
        is_clear = len(portions) == 1 or bool(portions[0].spans)
        return is_clear and self._is_marked_whole(party, portions)

    def _is_marked_whole(self, party: Party, portions: list[Portion]) -> bool:
        return all(self._crowding.marked_party(one) == party for one in portions)

    def _held_by(self, party: Party) -> int:
        label = party.label
        return sum(line.accounts.held[label] for line in self._lines.values())

    def _has_brought_much(self, portion: Portion) -> bool:
        label = portion.provenance.label
        held = sum(line.accounts.brought[label] for line in self._lines.values())
        return held >= _LARGE_SHARE * self._room

    def _holds_much(self, party: Party, portions: list[Portion]) -> bool:
        """By its provenance too, since one that keeps changing its names makes many parties."""
        return self._held_by(party) >= _LARGE_SHARE * self._room or all(
            not one.provenance.host and self._has_brought_much(one) for one in portions
        )
