"""Which data leaves its line in a disk queue for a side line, and for which. No I/O.

Data that the destination does not take would stay at the head of its log, so that nothing behind
it could be freed. It is moved when its turn comes. What its senders bring later takes the same
way, which keeps their order, until they have nothing left in the side line.
"""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence

from racktel.component.senders import printable, sender_of
from racktel.engine.delivery.lane import Lane, LaneSet, lanes_with_data
from racktel.engine.delivery.line_choice import SIDE_LINES
from racktel.model.batch import Part


class SideLines:
    def __init__(self, sets: Sequence[LaneSet]) -> None:
        self._sets = sets

    def __bool__(self) -> bool:
        return bool(self._lanes)

    @property
    def _lanes(self) -> list[Lane]:
        return lanes_with_data(self._sets, SIDE_LINES)

    @property
    def has_empty_line(self) -> bool:
        return len({lane.line for lane in self._lanes}) < len(SIDE_LINES)

    def senders(self, lines: Container[int]) -> list[str]:
        """One of each of those."""
        lanes = (lane for lane in self._lanes if lane.line in lines)
        heads = (next(iter(lane.window)) for lane in lanes if lane.window)
        parts = ((part, head.batch.origin) for head in heads for part in head.unsent_parts[:1])
        return [*dict.fromkeys(printable(sender_of(part[0], origin)) for part, origin in parts)]

    def lines_for(
        self, parts: Sequence[Part], party_of: Callable[[Part], Hashable]
    ) -> dict[int, int]:
        """By `Resource.order_key`, the side line of those that must go to one.

        `party_of` is false for data that is not to blame. Each party gets the shortest line.
        """
        keys, found = {resource.order_key for resource, _ in parts}, dict[int, int]()
        items = Counter[int]()
        for lane in self._lanes:
            found |= dict.fromkeys(lane.keys_waiting(keys), lane.line)
            items[lane.line] += lane.items
        homes: dict[Hashable, int] = {}
        for part in parts:
            if (key := part[0].order_key) not in found and (party := party_of(part)):
                if party not in homes:
                    homes[party] = min(SIDE_LINES, key=items.__getitem__)
                    items[homes[party]] += 1
                found[key] = homes[party]
        return found
