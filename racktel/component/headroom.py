"""What is left under a memory limit, and who may have it."""

import asyncio
import math
import time
from collections.abc import Sequence
from typing import Any, Protocol

from racktel.caching import LASTING_SECONDS, BoundedCache, forgetting_passed, shrink_caches
from racktel.component.accounts import is_real_job
from racktel.component.growth import MOST_KEPT, NOBODY, Growth, Owner
from racktel.component.known_names import FirstHeard, KnownNames
from racktel.component.senders import printable
from racktel.component.series_loans import SeriesLoans
from racktel.errors import TooLarge, TryAgain
from racktel.system import heap
from racktel.system.memory import resident_bytes
from racktel.system.turns import in_turns

MIB = 2**20
# Of an unsized reader's largest message: it reads two at least, and one at a time is inflated and
# then copied twice.
UNSIZED_READS, UNSIZED_COPIES = 2, 3
PASSING_SHARE = 1 / 8  # of the room, for each kind of thing kept under names that do not last

_RELIEF_SHARE = 0.1  # of one core, for collecting garbage
_SHRINK_SECONDS = 60  # while under the soft limit: all senders' layouts are in the caches
_LONGEST_SHRINKING = 0.05  # it holds the loop
# Collecting all garbage holds the loop and seldom frees much. So memory must have been short for
# longer than series last, or everybody refused for longer than a burst does.
_SHORT_SECONDS, _REFUSING_SECONDS = 600, 10
# A request's retries are stopped after this long: soon if series hold the memory, else late.
_IN_VAIN_SECONDS, _IN_VAIN_ANYHOW_SECONDS, _FORGOTTEN_SECONDS = 10, 300, 60
_NOT_REFUSED = -math.inf, -math.inf, 0
# One sender may hold this many times what it leaves free.
_GREED = 3
_MOST_WARINESS = 4  # times what others have in flight, which a large request must leave free
_BYSTANDER_SHARE = 1 / 16  # of the growth; with less, a sender's small requests are anybody's
_BLAMED_SHARE = 1 / 4
_OWNERS_SHARE = 1 / 3  # of the room; with less, its senders are judged one by one
_KNOWN_SECONDS = 60  # for a name that first comes while memory is short
# How much of the spike room small requests may fill. Halving the caches forgets layouts, so a
# steady sender's series can look new.
_FOR_NEWCOMERS, _FOR_MODEST_NEWCOMERS = 3 / 8, 5 / 8
_FOR_KNOWN_SENDERS, _FOR_KNOWN_SERIES = 6 / 8, 7 / 8
_MODEST_SHARE = 1 / 16  # of a small request: room for a hundred series or so
_MOST_KEPT_FREE = 1 / 3  # of the room
_LENT_UP_TO = 3 / 4  # of what is kept free for unsized readers


class Misfit(TryAgain):
    """Memory is short for this request, while small ones of other senders pass."""

    will_last = False  # series hold the memory, and they take minutes to expire


class OverShare(Misfit):
    """There is room, but not for this sender."""


class InVain(TooLarge):
    """As Misfit, once waiting has not helped."""


class UnsizedReader(Protocol):
    """It learns a message's size only once it has read it, and so cannot be charged first."""

    largest: int

    @property
    def may_hold(self) -> int:
        """The most memory that its reads can be taking now."""


class Headroom:
    """The first to be refused is the sender that made the process grow, then large requests,
    then new series, then everybody, and last the collector's own readings.
    """

    def __init__(
        self, limit: int, soft_limit: int, check_interval: float, idle: float = math.inf
    ) -> None:
        """`idle` is what the process took without data, if that was measured earlier."""
        self.limit = limit
        self.soft_limit = self.given_soft_limit = soft_limit
        self.lacks_for_readers = 0
        self._spike = limit - soft_limit
        self._readers: Sequence[UnsizedReader] = ()
        self.used = resident_bytes()
        self.idle = int(min(self.used, idle))
        self._check_interval = check_interval
        self._measured_at = time.monotonic()
        self._let_in = 0  # what may have been added since `used` was measured
        self._growth = Growth()
        self._names = KnownNames()
        self._first_heard = FirstHeard()
        self._brought_by_new_names = 0
        self._forgetting: asyncio.Task[None] | None = None
        self._next_relief = self._next_shrink = self._flood_ends = 0.0
        self._last_roomy = self._last_open = self._measured_at
        self._small = self._spike // 16
        self._series_loans = SeriesLoans(self._small)
        # Since when, when last, and at what cost.
        self._refused: BoundedCache[str, tuple[float, float, int]] = BoundedCache(MOST_KEPT)

    @property
    def largest_request(self) -> int:
        return (self.soft_limit - self.idle) * _GREED // (_GREED + 1)

    @property
    def most_lent(self) -> int:
        """To requests in flight. As much again may go to new series."""
        return self._small

    @property
    def is_half_full(self) -> bool:
        return 2 * (self.used - self.idle) > self.soft_limit - self.idle

    @property
    def is_nearly_full(self) -> bool:
        return 8 * (self.used - self.idle) > 7 * (self.soft_limit - self.idle)

    def keep_free_for(self, readers: Sequence[UnsizedReader]) -> None:
        """All else is refused that much earlier."""
        self._readers, sizes = readers, [reader.largest for reader in readers]
        needed = UNSIZED_READS * sum(sizes) + UNSIZED_COPIES * max(sizes, default=0)
        needed = max(needed - int(self._spike * (1 - _FOR_KNOWN_SERIES)), 0)
        taken = min(needed, int((self.given_soft_limit - self.idle) * _MOST_KEPT_FREE))
        self.soft_limit, self.lacks_for_readers = self.given_soft_limit - taken, needed - taken

    def admit_own(self, cost: int) -> None:
        self._refresh(cost)
        if self.used + cost > self.soft_limit:
            self._relieve()
            if self.used + cost > self.limit:
                raise self._shortage()

    def admit(
        self,
        sender: str,
        cost: int,
        added: int,
        in_flight: int,
        is_new: bool,
        retried_as: str,
        owner: Owner = NOBODY,
        is_settled: bool = False,
    ) -> bool:
        """A request now costs `cost`, which is `added` more. `is_new`: it has new series.

        `is_settled`: all its resources have been sending the same series.
        `retried_as` is the name under which its retries are timed. Returns whether it is a loan.
        """
        self._refresh(added)
        # Until a request's series are known, it has only a sender.
        likely = (
            Owner(sender.partition("/")[0]) if owner is NOBODY and cost > self._small else owner
        )
        if is_new and likely.is_shared and self._has_filled_share(likely):
            # Else each of its names would hold up a relay that has only one line, as old nodes do.
            retried_as = f"all of {likely.name}"
        if is_new and self._is_over_owners_share(sender, owner, cost):
            self._relieve()
            if self._is_over_owners_share(sender, owner, cost):
                raise self._owners_refusal(owner, cost, in_flight, retried_as)
        if self._fits(sender, cost, in_flight, is_new, is_settled):
            return False
        if in_flight and self._fits(sender, cost, 0, is_new, is_settled):
            raise TryAgain("too much data is in flight", 1)
        self._relieve()
        if self._fits(sender, cost, in_flight, is_new, is_settled):
            return False
        if self._lends(sender, cost, added, is_new, owner):
            return True
        # In a variable here it would form a cycle, which keeps the refused request in memory.
        raise self._refusal(sender, cost, in_flight, is_new, retried_as)

    def _lends(self, sender: str, cost: int, added: int, is_new: bool, owner: Owner) -> bool:
        """From the room for unsized readers, which is seldom all in use.

        Memory that nobody was charged for, such as a scrape's, can fill the last room of all, and
        the heap may keep it. Senders that take next to nothing must not pay for that.
        """
        kept = (self.given_soft_limit - self.soft_limit) * _LENT_UP_TO
        fits = kept and self.used + cost <= self._ceiling(_FOR_KNOWN_SERIES) + kept
        if not (fits and self._is_slight(sender, cost)):
            return False
        is_modest = added <= self._small * _MODEST_SHARE
        if not is_new or (owner is NOBODY and is_modest):  # nothing of it stays, so far
            return True
        is_known = owner is not NOBODY and self._is_known(sender)
        return (is_known or is_modest) and self._series_loans.lend(added, sender, owner, is_known)

    def _has_filled_share(self, owner: Owner) -> bool:
        is_large = self._growth.by_owner[owner.name] > _OWNERS_SHARE * (self.soft_limit - self.idle)
        return is_large and not self._growth.is_of_another_program(owner)

    def _is_over_owners_share(self, sender: str, owner: Owner, cost: int) -> bool:
        """Together they may hold what one sender may. Those that take little get further."""
        left, room = self.soft_limit - self.used - cost, self.soft_limit - self.idle
        most = max(_GREED * left - cost, _OWNERS_SHARE * room)
        if self._growth.by_owner.get(owner.name, 0) <= most:
            return False
        if self._growth.of_lesser_senders(owner, _BLAMED_SHARE * room) <= most:
            return False
        if self._growth.is_of_another_program(owner):
            return False
        modest, own = self._small * _MODEST_SHARE, self._growth.by_sender[sender]
        if own > self._small:
            return True
        if cost > modest:
            return own > modest or not owner.is_shared
        # Halving the caches makes a steady sender's few series look new, again and again.
        return not owner.is_shared and self.used + cost > self._ceiling(_FOR_NEWCOMERS)

    def _owners_refusal(
        self, owner: Owner, cost: int, in_flight: int, retried_as: str
    ) -> Exception:
        refusal = self._over_share(owner.name, self._growth.by_owner[owner.name])
        if self._others_pass(in_flight) and self._is_in_vain(retried_as, cost):
            return InVain(f"{refusal}; no more fits until series expire")
        refusal.will_last = True
        return refusal

    def _over_share(self, who: str, grown: int) -> OverShare:
        return OverShare(
            f"the series of {who} have taken {grown // MIB:,} MiB, and the "
            f"rest of the limit of {self.limit // MIB:,} MiB is kept for others",
            2,  # a relay's other senders may wait as long
        )

    def _refusal(
        self, sender: str, cost: int, in_flight: int, is_new: bool, retried_as: str
    ) -> Exception:
        refusal = self._shortage()
        if not self._is_bystander(sender) and self._fits("", cost, in_flight, is_new):
            refusal = self._over_share(sender, self._growth.by_sender[sender])
        is_its_own = (
            cost > self._small or isinstance(refusal, OverShare) or self._has_grown_most(sender)
        )
        if not self._others_pass(in_flight):
            return refusal
        if not is_its_own:  # only its name is new, so it keeps its data however long this takes
            return Misfit(str(refusal), 1)
        if self._is_in_vain(retried_as, cost):
            what = "no more fits" if cost <= self._small else "only smaller requests fit"
            return InVain(f"{refusal}; {what} until series expire")
        misfit = refusal if isinstance(refusal, Misfit) else Misfit(str(refusal), 1)
        misfit.will_last = bool(self._growth.by_sender)
        return misfit

    def _is_bystander(self, sender: str) -> bool:
        return self._growth.by_sender[sender] < _BYSTANDER_SHARE * (self.used - self.idle)

    def _has_grown_most(self, sender: str) -> bool:
        return 2 * self._growth.by_sender[sender] > self.used - self.idle

    def _others_pass(self, in_flight: int) -> bool:
        """Known senders' small requests do, and it is not those in flight that take the memory."""
        is_open = self.used + self._small // 4 <= self._ceiling(_FOR_KNOWN_SENDERS)
        return is_open and 4 * in_flight < self.used - self.idle

    def _is_in_vain(self, retried_as: str, cost: int) -> bool:
        """Whether to stop a request's retries, because the memory will be short for minutes.

        A relay would retry it at the head of its queue, ahead of all its other senders. Told
        that it is too large, it sends the rest in parts.
        """
        now = time.monotonic()
        first, last, _ = self._refused.get(retried_as) or _NOT_REFUSED
        first = now if now - last > _FORGOTTEN_SECONDS else first
        self._refused.put(retried_as, (first, now, cost))
        patience = _IN_VAIN_SECONDS if self._growth.by_sender else _IN_VAIN_ANYHOW_SECONDS
        return now - first >= patience

    def note_served(self, sender: str) -> None:
        if (name := hash(sender)) not in self._names.known:
            self._names.meet(name, _KNOWN_SECONDS if self.used > self.soft_limit else 0)

    def note_new_series(self, sender: str, cost: int) -> None:
        """A flood of new names makes the caches forget its own earlier ones, and so stops growing.

        To wait for a shortage would not do: the heap keeps much of what is freed.
        """
        now = time.monotonic()
        if now - self._first_heard.note(hash(sender), now) < LASTING_SECONDS:
            self._brought_by_new_names += cost
        if self._brought_by_new_names > (self.soft_limit - self.idle) * PASSING_SHARE:
            self._brought_by_new_names = 0
            if self.is_half_full:
                self._flood_ends = now + LASTING_SECONDS
                self._forget_passed()

    def _forget_passed(self) -> None:
        if self._forgetting is None or self._forgetting.done():
            self._forgetting = asyncio.create_task(in_turns(forgetting_passed()))

    def note_taken(self, retried_as: str, cost: int) -> None:
        """If as much was refused, that shortage is over, and the next is worth waiting out."""
        if (refused := self._refused.get(retried_as)) and cost >= refused[2]:
            self._refused.put(retried_as, _NOT_REFUSED)

    def can_lend(self, cost: int) -> bool:
        """For a moment, from the room that a flood of new series leaves for known ones."""
        self._measure()
        is_modest = 4 * cost <= self._spike
        return is_modest and self.used + cost <= self._ceiling(_FOR_KNOWN_SERIES)

    def expect_growth(self, sender: str, cost: int, owner: Owner = NOBODY) -> None:
        """What the process grows by next, up to about `cost`, is this sender's doing."""
        self._refresh(cost)
        self._growth.expect(sender, owner, cost)

    def status(self) -> dict[str, Any]:
        self._refresh(0)
        if self.used > self.soft_limit:
            self._relieve()
        growers = [
            {"sender": printable(sender), "bytes": size}
            for sender, size in self._growth.by_sender.most_common(3)
        ]
        blame, least = "", _BLAMED_SHARE * (self.used - self.idle)
        largest = (*self._growth.by_sender.most_common(1), *self._growth.by_owner.most_common(1))
        if culprit := next((who for who, size in largest if size >= least), ""):
            blame = f"; {printable(culprit)} has taken most"
        elif time.monotonic() < self._flood_ends:
            blame = "; many new names keep coming"
        return {
            "limit_bytes": self.limit,
            "shortage": f"{self._shortage()}{blame}" if self.used > self.soft_limit else "",
            "refusing": not self._fits("", 0, 0, False),
            "grown_by": growers,
        }

    def _fits(
        self, sender: str, cost: int, in_flight: int, is_new: bool, is_settled: bool = False
    ) -> bool:
        # A large job's series are paid for. Others' new ones must not take its room to report.
        if is_settled and not is_new and 2 * cost <= self._spike:
            if self.used + cost + in_flight <= self._ceiling(_FOR_KNOWN_SENDERS):
                return True
        if self._is_slight(sender, cost):
            if self.used + cost <= self._ceiling(_FOR_NEWCOMERS):  # the usual case, kept cheap
                return True
            return self.used + cost <= self._ceiling(self._share_for(sender, cost, is_new))
        left = self.soft_limit - self.used - cost
        if cost <= self._small and not is_new and left + self._spike // 4 >= 0:
            return True  # its series are paid for, and refusing them would only hold up its relay
        # The largest go one at a time, or a flood of them would leave no room for middling ones.
        wariness = min(max(cost / (2 * self._small), 1), _MOST_WARINESS)
        held = self._growth.by_sender.get(sender, 0) + cost
        return wariness * in_flight <= left and held <= _GREED * left

    def _is_slight(self, sender: str, cost: int) -> bool:
        held = self._growth.by_sender.get(sender, 0) + cost
        return held <= self._small or (cost <= self._small and self._is_bystander(sender))

    def _is_known(self, sender: str) -> bool:
        return hash(sender) in self._names.known or is_real_job(sender)

    def _share_for(self, sender: str, cost: int, is_new: bool) -> float:
        if not is_new:
            return _FOR_KNOWN_SERIES
        if self._is_known(sender):
            return _FOR_KNOWN_SENDERS
        return _FOR_MODEST_NEWCOMERS if cost <= self._small * _MODEST_SHARE else _FOR_NEWCOMERS

    def _ceiling(self, share: float) -> float:
        return self.soft_limit + self._spike * share

    def _shortage(self) -> TryAgain:
        used, limit = self.used // MIB, self.limit // MIB
        text = f"memory is short: {used:,} MiB in use is near the limit of {limit:,}"
        kept = (self.given_soft_limit - self.soft_limit) // MIB
        return TryAgain(f"{text}, less {kept:,} kept for gRPC" if kept else text, 1)

    def _refresh(self, cost: int) -> None:
        is_stale = time.monotonic() - self._measured_at >= self._check_interval
        if is_stale or self._let_in + cost > MIB:
            self._measure()
        self._let_in += cost

    def _measure(self) -> None:
        now, before = time.monotonic(), self.used
        self.used = resident_bytes()
        if (unexplained := self.used - before - 2 * self._growth.expected) > 0:
            # Their room is kept free already, and must not count against others a second time.
            self.used -= min(unexplained, sum(reader.may_hold for reader in self._readers))
        self._growth.share_out(self.used - before)
        is_new_second = int(now) != int(self._measured_at)
        if is_new_second or before - self.used > MIB or self._growth.is_crowded:
            self._growth.forgive(int(now) - int(self._measured_at), self.used - self.idle)
        self._measured_at, self._let_in = now, 0
        if min(before, self.used) <= self.soft_limit:
            self._last_roomy = now
        if min(before, self.used) <= self._ceiling(_FOR_KNOWN_SERIES):
            self._last_open = now

    def _relieve(self) -> None:
        self._measure()
        if (began := time.monotonic()) < self._next_relief:
            return
        heap.trim()
        self._measure()
        serves_known = self.used <= self._ceiling(_FOR_KNOWN_SENDERS)
        if began < self._flood_ends and serves_known:
            self._forget_passed()  # the flood would only refill what steady senders gave up
        elif self.used > self.soft_limit or began >= self._next_shrink:
            self._next_shrink = began + _SHRINK_SECONDS
            shrink_caches(0.5, _LONGEST_SHRINKING, spare_steady=serves_known)
            heap.trim()
            self._measure()
        if self.used > self.soft_limit:
            heap.give_back()
            self._measure()
        if began > min(self._last_roomy + _SHORT_SECONDS, self._last_open + _REFUSING_SECONDS):
            heap.collect_all()
            self._measure()
            self._last_roomy = self._last_open = began
        self._next_relief = began + max((time.monotonic() - began) / _RELIEF_SHARE, 0.25)
