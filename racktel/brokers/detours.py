"""Takes a sender out of a crowd's line of the siding, without breaking its order.

A sender's messages follow its earlier ones. Were they to join the crowd's line each time, one that
was mistaken for a part of it would wait for as long as the crowd goes on. So they go to an empty
line, whose gate stays shut until the earlier ones are through.
"""

from collections.abc import Collection, Mapping

from .siding_line import LineGate, SidingLine

_MOST_GATES = 2  # the other lines are for parties


class Detours:
    def __init__(self, lines: Mapping[int, SidingLine]) -> None:
        self._lines = lines
        self._planned: dict[int, LineGate] = {}

    @property
    def gates(self) -> dict[int, LineGate]:
        """By the line that they shut."""
        return {n: line.gate for n, line in self._lines.items() if line.gate} | self._planned

    def last_of(self, held_in: Collection[int]) -> int:
        """Of the lines that have a sender's data, the one that is done last."""
        gates = self.gates
        earlier = {gates[number].line for number in held_in if number in gates}
        later = [number for number in held_in if number not in earlier] or held_in
        return max(later, key=lambda number: (number in gates, self._lines[number].waiting))

    def around(self, number: int, keys: set[int], taken: Collection[int]) -> int:
        """Where those senders go instead of that line. `taken` are about to get messages."""
        line, gates = self._lines[number], self.gates
        for other, gate in gates.items():
            if gate.line == number and not line.holds_any(keys, after=gate.offset):
                return other
        for other, free in self._lines.items() if len(gates) < _MOST_GATES else ():
            if not (free.waiting.offset or other in gates or other in taken):
                self._planned[other] = LineGate(number, line.tail.offset)
                return other
        return number

    async def shut_planned(self) -> None:
        """Before their lines get messages. Raises OSError."""
        planned, self._planned = self._planned, {}
        for number, gate in planned.items():
            await self._lines[number].shut(gate)

    def open_those_due(self) -> bool:
        """Returns whether any was."""
        due = [line for line in self._lines.values() if line.gate and self._is_due(line.gate)]
        for line in due:
            line.open_gate()
        return bool(due)

    def _is_due(self, gate: LineGate) -> bool:
        earlier = self._lines.get(gate.line)
        return not earlier or earlier.head.offset >= min(gate.offset, earlier.tail.offset)
