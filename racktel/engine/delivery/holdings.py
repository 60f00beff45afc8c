"""How much of a queue each sender holds. No I/O."""

import json
from collections import deque
from collections.abc import Mapping
from enum import IntEnum
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from racktel.engine.delivery.records import Mark

WHOLE = 2**48  # a queue's bound, in whole numbers so that the books come back to nothing
_SPANS = 32
_KEPT, _SAVED = 256, 16  # accounts of a span; it is cut back to the first when it has twice as many


def weigh(amount: Mark, bound: Mark) -> int:
    """By the measure in which it takes most."""
    return int(WHOLE * max(amount[0] / bound[0], amount[1] / bound[1], amount[2] / bound[2]))


class Level(IntEnum):
    SENDER = 0  # a job or service on a host, behind a peer
    NEWCOMERS = 1  # all of a peer's senders that are not yet known
    HOST = 2
    PEER = 3
    FOREIGN = 4  # all polled data but the collector's own readings


class Account(NamedTuple):
    level: Level
    peer: str = ""
    host: str = ""
    part: str = ""

    @property
    def name(self) -> str:
        if self.level is Level.NEWCOMERS:
            return f"new senders at {self.peer}"
        return "/".join(filter(None, (self.host or self.peer, self.part)))


Owners: TypeAlias = Mapping[Account, float]  # how much of a batch counts against each
NOBODY: Owners = {}


class QueueHoldings(dict[Account, int]):
    def __init__(self) -> None:
        self._largest: dict[Level, Account] = {}

    def __missing__(self, _account: Account) -> int:
        return 0

    def add(self, owners: Owners, amount: int) -> None:
        """The same amount, negative, takes it back exactly."""
        for account, fraction in owners.items():
            self.change(account, int(amount * fraction))

    def change(self, account: Account, amount: int) -> None:
        if (held := self[account] + amount) <= 0:
            self.pop(account, None)
            return
        self[account] = held
        if held >= self[self._largest.get(account.level, account)]:
            self._largest[account.level] = account

    def largest_beside(self, owners: Owners) -> int:
        return max((self[one] for one in self._largest.values() if one not in owners), default=0)


class _Span:
    def __init__(self) -> None:
        self.end = 0  # an offset in the log
        self.weight = 0
        self.held: dict[Account, int] = {}

    def heaviest_first(self) -> list[tuple[Account, int]]:
        return sorted(self.held.items(), key=itemgetter(1), reverse=True)


class BacklogHolders:
    """Whose the data in a log is, in a few spans that each keep only their largest holders."""

    def __init__(self, held: QueueHoldings, bound: Mark) -> None:
        self._held = held
        self._bound = list(bound)
        self._spans: deque[_Span] = deque()
        self.unsaved = 0  # how much was added since `encode`

    @property
    def is_worth_saving(self) -> bool:
        return self.unsaved >= WHOLE // _SPANS and len(self._spans) > 2

    def add(self, owners: Owners, weight: int, end: int) -> None:
        if not self._spans or self._spans[-1].weight >= WHOLE // _SPANS:
            self._spans.append(_Span())
        span = self._spans[-1]
        span.end = end
        span.weight += weight
        self.unsaved += weight
        for account, fraction in owners.items():
            amount = int(weight * fraction)
            span.held[account] = span.held.get(account, 0) + amount
            self._held.change(account, amount)
        if len(span.held) > 2 * _KEPT:
            for account, amount in span.heaviest_first()[_KEPT:]:
                del span.held[account]
                self._held.change(account, -amount)

    def release(self, head: int) -> None:
        while self._spans and self._spans[0].end <= head:
            for account, amount in self._spans.popleft().held.items():
                self._held.change(account, -amount)

    def encode(self) -> bytes:
        self.unsaved = 0
        spans = [(span.end, span.weight, span.heaviest_first()[:_SAVED]) for span in self._spans]
        return json.dumps({"bound": self._bound, "spans": spans}).encode()

    def restore(self, content: bytes, tail: int) -> None:
        """It is only a hint, so one that is damaged, or is for another bound, is passed over."""
        try:
            saved = json.loads(content)
            for end, weight, held in saved["spans"] if saved["bound"] == self._bound else ():
                owners = {Account(Level(key[0]), *key[1:]): n / weight for key, n in held}
                if end <= tail:
                    self.add(owners, weight, end)
        except (ValueError, TypeError, LookupError, ArithmeticError):
            pass
        self.unsaved = 0
