"""Which data leaves its line in a disk queue for a side line, and for which. No I/O.

Data that the destination does not take would stay at the head of its log, so that nothing behind
it could be freed. It is moved when its turn comes. What its senders bring later takes the same
way, which keeps their order, until they have nothing left in the side line.

Where senders share a side line, one that has recovered may stand behind another's backlog. Such a
line is emptied: what still fails there moves on to the other side lines. So a sender may have data
in two, and then that in the line being emptied is the newer.
"""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence

from racktel.component.senders import printable, sender_of
from racktel.engine.delivery.lane import Lane
from racktel.engine.delivery.lane_set import LaneSet, lanes_with_data
from racktel.engine.delivery.line_choice import SIDE_LINES
from racktel.engine.delivery.queue import MOST_PLANNED_PARTS
from racktel.model.batch import Part


class SideLines:
    def __init__(self, sets: Sequence[LaneSet], emptying: int = 0) -> None:
        self._sets = sets
        self.emptying = emptying  # 0 for none

    def __bool__(self) -> bool:
        return bool(self._lanes)

    @property
    def _lanes(self) -> list[Lane]:
        return lanes_with_data(self._sets, SIDE_LINES)

    def senders(self, lines: Container[int]) -> list[str]:
        """One of each of those."""
        lanes = (lane for lane in self._lanes if lane.line in lines)
        heads = (next(iter(lane.window)) for lane in lanes if lane.window)
        parts = ((part, head.batch.origin) for head in heads for part in head.unsent_parts[:1])
        return [*dict.fromkeys(printable(sender_of(part[0], origin)) for part, origin in parts)]

    def lines_for(
        self, parts: Sequence[Part], party_of: Callable[[Part], Hashable], coming_from: int = 0
    ) -> dict[int, int]:
        """By `Resource.order_key`, the side line of those that must go to one.

        `party_of` is false for data that is not to blame. Each party gets the shortest line.
        """
        keys, found = {resource.order_key for resource, _ in parts}, dict[int, int]()
        items = Counter[int]()
        for lane in sorted(self._lanes, key=lambda lane: lane.line == self.emptying):
            if lane.line != coming_from:
                found |= dict.fromkeys(lane.keys_waiting(keys), lane.line)
                items[lane.line] += lane.items
        open_lines = [line for line in SIDE_LINES if line != self.emptying]
        homes: dict[Hashable, int] = {}
        for part in parts:
            if (key := part[0].order_key) not in found and (party := party_of(part)):
                if party not in homes:
                    homes[party] = min(open_lines, key=items.__getitem__)
                    items[homes[party]] += 1
                found[key] = homes[party]
        return found

    def hides_data(self, line: int) -> bool:
        """Whether that line, of any kind, has more than a sender can look through."""
        lanes = (lanes.by_line[line] for lanes in self._sets)
        return any(lane.has_unread or len(lane.window) > MOST_PLANNED_PARTS for lane in lanes)

    def hides_senders(self, line: int, in_view: set[int]) -> bool:
        """`in_view` has the order keys of the data that is being tried."""
        lanes = lanes_with_data(self._sets, (line,))
        return self.hides_data(line) and any(
            lane.senders.has_other(in_view, lane.head.offset) for lane in lanes
        )

    def is_wasteful(self, line: int) -> bool:
        """What is moved from behind a line's head takes its room twice, until that has gone too."""
        return any(lane.is_read_far_ahead for lane in lanes_with_data(self._sets, (line,)))

    def end_emptying_if_done(self) -> None:
        """It is, once all its senders are in view, and none of them has data in another line."""
        own = lanes_with_data(self._sets, (self.emptying,))
        known = [lane.exact_keys() for lane in own]
        keys = set[int]().union(*filter(None, known))
        others = (lane for lane in self._lanes if lane not in own)
        if None not in known and not any(lane.keys_waiting(keys) for lane in others):
            self.emptying = 0
