"""One budget for what the requests of all receivers cost while they are in flight."""

import asyncio
import contextlib
import itertools
import math
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from functools import cached_property
from operator import attrgetter
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

from racktel.component.accounts import is_node
from racktel.component.deadlines import Deadline
from racktel.component.growth import NOBODY, Owner
from racktel.component.headroom import (
    MIB,
    PASSING_SHARE,
    Headroom,
    InVain,
    Misfit,
    OverShare,
    UnsizedReader,
)
from racktel.component.stats import Stats
from racktel.errors import BadData, TooLarge, TryAgain
from racktel.model.batch import Batch
from racktel.model.resource import Resource
from racktel.system.memory import available_bytes
from racktel.system.socket_owners import owner_of
from racktel.system.turns import Steps, take_turn

T = TypeVar("T")

# A request's bytes stand in its body, its scopes, a queue's record and an exporter's request.
COPIES = 4
TRIFLE = 2**16  # a request that costs no more takes little longer than its headers, and never waits

_TURN_SECONDS = 0.005
_SWITCH_SECONDS = 0.0005
_STALLED_SECONDS = 1  # a body that takes longer can lose its room to another request
_STALLED_TRIED = 32
_SMALL_SHARE = 128  # a request of this part of a pool is small
# A peer may hold this many times what it leaves free; more for its small requests.
_GREED, _GREED_IF_SMALL = 7, 63


class Pool:
    """Bytes that peers share. Large requests are refused first, and no peer can have it all."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.held = 0
        self._by_peer: dict[str, int] = {}
        self._by_claim: dict[Claim, int] = {}

    def take(self, claim: "Claim", size: int) -> None:
        """Raises TryAgain. One request alone always fits."""
        held = self._by_peer.get(claim.peer, 0)
        if 2 * (self.held + size) > self.capacity and not self._fits(claim, size):
            self._evict_stalled(claim, size)
            held = self._by_peer.get(claim.peer, 0)
        self.held += size
        self._by_peer[claim.peer] = held + size
        self._by_claim[claim] = self._by_claim.get(claim, 0) + size

    def release(self, claim: "Claim") -> None:
        if size := self._by_claim.pop(claim, 0):
            self.held -= size
            if left := self._by_peer.pop(claim.peer) - size:
                self._by_peer[claim.peer] = left

    def _fits(self, claim: "Claim", size: int) -> bool:
        own = self._by_claim.get(claim, 0)
        greed = _GREED_IF_SMALL if (own + size) * _SMALL_SHARE <= self.capacity else _GREED
        left = self.capacity - self.held - size
        return own == self.held or self._by_peer.get(claim.peer, 0) + size <= greed * left

    def _evict_stalled(self, claim: "Claim", size: int) -> None:
        for other in self.stalled_before(claim):
            other.evict()
            if self._fits(claim, size):
                return
        raise TryAgain("too much data is in flight", 1)

    def stalled_before(self, claim: "Claim") -> list["Claim"]:
        """The slow bodies that should make way for this request, largest first."""
        long_ago = time.monotonic() - _STALLED_SECONDS
        if claim.give_up and claim.began < long_ago:
            return []  # slow bodies must not evict each other in turn, or none would arrive
        oldest = itertools.islice(self._by_claim, _STALLED_TRIED)
        stalled = [other for other in oldest if other.give_up and other.began < long_ago]
        return sorted(stalled, key=self._by_claim.__getitem__, reverse=True)


class Budget:
    """It follows the tightest `memory_limiter` that runs, or else the machine's memory."""

    def __init__(self) -> None:
        self.headroom: Headroom | None = None
        self.promised = 0  # charged ahead of its use, so a measurement may not show it yet
        self.loans = Pool(0)  # what requests in flight have borrowed past the limiter's marks
        self._limiters: list[Headroom] = []
        self._readers: list[UnsizedReader] = []

    @cached_property
    def pool(self) -> Pool:
        return Pool(available_bytes() // 2)

    @property
    def largest_request(self) -> int:
        return self.headroom.largest_request if self.headroom else self.pool.capacity

    @property
    def free_bytes(self) -> int:
        """Until memory is short."""
        headroom = self.headroom
        return headroom.soft_limit - headroom.used if headroom else self.pool.capacity

    @property
    def is_short(self) -> bool:
        return self.headroom is not None and self.headroom.used > self.headroom.soft_limit

    @property
    def is_half_full(self) -> bool:
        return self.headroom is not None and self.headroom.is_half_full

    @property
    def is_nearly_full(self) -> bool:
        return self.headroom is not None and self.headroom.is_nearly_full

    @property
    def room_for_passing_names(self) -> int:
        """What one component may keep for them, once memory is half full."""
        return int(self.pool.capacity * PASSING_SHARE)

    def status(self) -> dict[str, Any]:
        found = {"in_flight_bytes": self.pool.held, "in_flight_capacity": self.pool.capacity}
        return found | (self.headroom.status() if self.headroom else {})

    def follow(self, headroom: Headroom) -> Headroom:
        """Returns the one to use: limiters with the same limits share what they measure."""
        limits = attrgetter("limit", "given_soft_limit")
        shared = next((h for h in self._limiters if limits(h) == limits(headroom)), headroom)
        self._limiters.append(shared)
        self._resize()
        return shared

    def unfollow(self, headroom: Headroom) -> None:
        if headroom in self._limiters:
            self._limiters.remove(headroom)
            self._resize()

    @contextlib.contextmanager
    def keeping_room_for(self, reader: UnsizedReader) -> Iterator[None]:
        self._readers.append(reader)
        self._resize()
        try:
            yield
        finally:
            self._readers.remove(reader)
            self._resize()

    def _resize(self) -> None:
        for limiter in self._limiters:
            limiter.keep_free_for(self._readers)
        tightest = self.headroom = min(self._limiters, key=lambda h: h.soft_limit, default=None)
        room = tightest.soft_limit - tightest.idle if tightest else available_bytes() // 2
        self.pool.capacity, self.loans.capacity = room, tightest.most_lent if tightest else 0


BUDGET = Budget()

_current: ContextVar["Claim | None"] = ContextVar("claim", default=None)


def current_claim() -> "Claim | None":
    """That of the request being worked on. The collector's own readings have none."""
    claim = _current.get()
    return claim if claim and claim.is_open else None


class Claim:
    """One request's part of the budget and of the loop, for the length of a `with` block.

    With `stats`, a refusal that ends the block is counted against the sender.
    """

    def __init__(self, peer: str, stats: Stats | None = None) -> None:
        self._stats = stats
        self.peer = peer
        self.takes_turns_as = peer
        self.address = peer  # where it came from, if its sender may choose `peer`
        self.ports: tuple[int, int] | None = None  # of its connection: the client's, and ours
        self.sender = peer  # a better name, once the request is decoded
        self.owner = NOBODY  # that sender's, if it brings new series
        self.is_settled = False  # all its resources have been sending the same series
        self.cost = 0
        self._promised = self._foreseen = self._first_cost = 0
        self.began = time.monotonic()
        self.is_open = False
        self.may_borrow = False  # for short work, done one at a time, that leaves no series
        self.give_up: Callable[[], None] | None = None  # set while its bytes are still arriving
        self._pools = {BUDGET.pool}
        self._turn_ends = 0.0
        self.zstd_body: tuple[bytes, int] | None = None  # as it was sent, and its plain size
        self.decoded: Batch | None = None  # what that body holds

    def __enter__(self) -> Self:
        self.is_open = True
        self._outer = _current.set(self)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error and self._stats and isinstance(error, BadData | TryAgain):
            reason = "refused" if isinstance(error, TryAgain) else "bad_request"
            self._stats.refuse(reason, self.sender, str(error))
            if isinstance(error, TooLarge | OverShare):  # sound data, which no retry soon will save
                self._stats.note_loss(reason, self.sender)
        if (headroom := BUDGET.headroom) and not (error or self.may_borrow):
            headroom.note_served(self.sender)
            for name in (self._unnamed, self.sender) if self.cost > TRIFLE else ():
                headroom.note_taken(name, self.cost)
        self.is_open = False
        self.zstd_body = self.decoded = None
        _current.reset(self._outer)
        BUDGET.promised -= self._promised
        for pool in self._pools:
            pool.release(self)

    @cached_property
    def user(self) -> int | None:
        """Who sent it, if that was on this machine. Unlike a name, this cannot be invented."""
        return owner_of(self.address, *self.ports) if self.ports else None

    def user_behind(self, resource: Resource) -> int | None:
        """Past the node, whoever is at the other end is only a relay."""
        return self.user if is_node() and self.user is not None else resource.user

    def owner_behind(self, resource: Resource, kin: str = "") -> Owner:
        return Owner.of(resource, self.user_behind(resource), self.address, kin)

    @property
    def _unnamed(self) -> str:
        """Until it is decoded, only its size tells a request from a neighbour's at that address."""
        return f"{self.peer} {int(4 * math.log2(self._foreseen or self._first_cost or 1))}"

    def charge(self, size: int, has_new_series: bool = False) -> None:
        """Call before the memory is used. Raises TryAgain, or TooLarge if it could never fit."""
        cost = self.cost + size
        if cost > TRIFLE and cost > BUDGET.largest_request:
            raise TooLarge(
                f"it would take {cost // MIB:,} MiB of memory, and one request may take "
                f"{BUDGET.largest_request // MIB:,}; send smaller requests"
            )
        if headroom := BUDGET.headroom:
            others, whole = BUDGET.promised - self._promised, max(cost, self._foreseen)
            is_unnamed = whole > TRIFLE and self.sender == self.peer
            retried_as = self._unnamed if is_unnamed else self.sender
            try:
                if headroom.admit(
                    self.sender,
                    whole,
                    size,
                    others,
                    has_new_series,
                    retried_as,
                    self.owner,
                    self.is_settled,
                ):
                    self.hold(BUDGET.loans, size)
            except (TryAgain, InVain) as error:
                is_misfit = isinstance(error, Misfit | InVain)
                if not (self.may_borrow and is_misfit and headroom.can_lend(cost)):
                    for stalled in BUDGET.pool.stalled_before(self):
                        stalled.evict()  # which leaves room for the retry
                    raise
        BUDGET.pool.take(self, size)
        self.cost = cost
        if self.give_up is None:
            self._promised += size
            BUDGET.promised += size

    def charge_arriving(self, size: int, foreseen: int) -> None:
        """For a piece of a body that will cost at least `foreseen`.

        Many large bodies at once would each begin as a small one, and use up the room of those.
        """
        self._foreseen = foreseen
        self.charge(size, has_new_series=self.cost + size > TRIFLE)

    def raise_to(self, cost: int) -> None:
        self._first_cost = self._first_cost or cost
        if cost > self.cost:
            self.charge(cost - self.cost)

    def expect_growth(self, size: int, sender: str = "", owner: Owner = NOBODY) -> None:
        """What the next step leaves behind, such as series, is held against the sender."""
        if BUDGET.headroom:
            BUDGET.headroom.expect_growth(
                sender or self.sender, size, owner if sender else self.owner
            )

    def hold(self, pool: Pool, size: int) -> None:
        """Also count bytes against a listener's own limit."""
        self._pools.add(pool)
        pool.take(self, size)

    @contextlib.asynccontextmanager
    async def receiving(self, seconds: float) -> AsyncIterator[None]:
        """Around the wait for its bytes. Raises TryAgain if they are slow; 0 is no limit."""
        try:
            with Deadline(seconds or math.inf) as limit:
                self.give_up = lambda: limit.move(0)
                yield
        except TimeoutError:
            raise TryAgain("the body arrived too slowly") from None
        finally:
            self.give_up = None

    def evict(self) -> None:
        give_up, self.give_up = self.give_up, None
        if give_up:
            give_up()
        for pool in self._pools:
            pool.release(self)

    async def turn(self) -> None:
        """Call before each step of work on the loop."""
        if self.cost > TRIFLE and time.monotonic() >= self._turn_ends:
            await take_turn(self.takes_turns_as, self.cost)
            self._turn_ends = time.monotonic() + _TURN_SECONDS

    async def run(self, steps: Steps[T]) -> T:
        while True:
            if self.cost > TRIFLE and time.monotonic() >= self._turn_ends:
                await self.turn()
            try:
                next(steps)
            except StopIteration as end:
                result: T = end.value
                return result


_thread_locks: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


async def off_loop(function: Callable[..., T], *arguments: Any) -> T:
    """Run a long parser in a thread; one at a time, as each more would slow the loop further."""
    async with _thread_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        # The loop waits this long for the thread at each of its system calls.
        usual = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            return await asyncio.to_thread(function, *arguments)
        finally:
            sys.setswitchinterval(usual)
