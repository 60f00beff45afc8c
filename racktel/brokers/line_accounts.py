"""Which parties have how much in one line of a siding, a stretch of its log at a time. No I/O."""

import contextlib
from collections import Counter, deque

import msgspec

_FORMAT = 1
_CREDIT_STRETCHES = 8
_MOST_PARTIES = 64  # of one stretch


class _Stretch(msgspec.Struct, array_like=True):
    start: int
    held: dict[str, int] = {}
    excess: dict[str, int] = {}
    brought: dict[str, int] = {}


class _Saved(msgspec.Struct):
    format: int
    stretches: list[_Stretch]


class LineAccounts:
    """In bytes, by `Party.label`. Without a sound file, nobody answers for what is there."""

    def __init__(self, saved: bytes, stretch_bytes: int) -> None:
        self._stretch_bytes = stretch_bytes
        self._stretches: deque[_Stretch] = deque()
        self.held = Counter[str]()
        self.excess = Counter[str]()  # the part of it that shows a flood, and not a backlog
        self.brought = Counter[str]()  # what is held, by `Provenance.label`
        self.is_worth_saving = False
        self._head: int | None = None
        self._credit = 0  # what was drained lately, and may come again without being excess
        with contextlib.suppress(ValueError, RecursionError):
            if (found := msgspec.json.decode(saved, type=_Saved)).format == _FORMAT:
                self._stretches.extend(found.stretches)
        for stretch in self._stretches:
            self.held.update(stretch.held)
            self.excess.update(stretch.excess)
            self.brought.update(stretch.brought)

    def add(self, offset: int, party: str, size: int, is_excess: bool) -> None:
        if not self._stretches or offset > self._stretches[-1].start + self._stretch_bytes:
            self._stretches.append(_Stretch(offset))
            self.is_worth_saving = True
        last = self._stretches[-1]
        if is_excess and self._credit >= size:
            self._credit, is_excess = self._credit - size, False
        if party in last.held or len(last.held) < _MOST_PARTIES:
            accounts = [(last.held, self.held)] + [(last.excess, self.excess)] * is_excess
            for own, total in accounts:
                own[party] = own.get(party, 0) + size
                total[party] += size

    def add_provenance(self, label: str, size: int) -> None:
        """Of what was just added."""
        own = self._stretches[-1].brought
        if label in own or len(own) < _MOST_PARTIES:
            own[label] = own.get(label, 0) + size
            self.brought[label] += size

    def forget_before(self, head: int, tail: int) -> None:
        drained = 0 if self._head is None else head - self._head
        stretches, self._head = self._stretches, head
        most = _CREDIT_STRETCHES * self._stretch_bytes if head < tail else 0
        self._credit = min(self._credit + drained, most)
        while stretches and head >= (stretches[1].start if len(stretches) > 1 else tail):
            gone = stretches.popleft()
            self.held -= Counter(gone.held)
            self.excess -= Counter(gone.excess)
            self.brought -= Counter(gone.brought)

    def encode(self) -> bytes:
        self.is_worth_saving = False
        return msgspec.json.encode(_Saved(_FORMAT, list(self._stretches)))
