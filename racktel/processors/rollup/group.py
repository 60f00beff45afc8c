"""One merged set of series, and what each of its members last reported."""

import math

import numpy as np

from racktel.api import Frame, Resource, Scope
from racktel.model.template import Indices, Words
from racktel.processors.rollup.rules import Mask, Numbers, Role, RollupRules
from racktel.processors.rollup.table import SlotTable, extended

_SECOND = 10**9
_MILLISECOND = 10**6
_MAX_ALIASES = 8


class GroupMember:
    """The latest reading of each slot that one resource has ever reported."""

    def __init__(self, horizon_ns: int) -> None:
        # What it counted before this may have been reported already, so it is left out.
        self.horizon_ns = horizon_ns
        self.slots: Indices = np.zeros(0, np.intp)
        self.values: Numbers = np.zeros(0, np.longdouble)
        self.times: Words = np.zeros(0, np.uint64)  # 0 until its first reading
        self.starts: Words = np.zeros(0, np.uint64)
        self.valid: Mask = np.zeros(0, np.bool_)
        self.alive: Mask = np.zeros(0, np.bool_)
        # The same process under other job labels, itself included, by the set that each is in.
        self.aliases: dict[Group, GroupMember] = {}
        self.seen = 0.0  # when it last had news, on the monotonic clock
        self.seen_ns = 0  # and on the wall clock
        # Its latest frame's numbers, while all of them were taken and are still in force.
        self.row: Words | None = None
        self._placed: tuple[Indices, Indices | slice] = self.slots, slice(None)

    def is_placed(self, slots: Indices) -> bool:
        return slots is self._placed[0]

    def missing(self, slots: Indices) -> int:
        return 0 if self.is_placed(slots) else int((~np.isin(slots, self.slots)).sum())

    def find(self, slots: Indices) -> Indices:
        """Where these slots, all of which it has, stand in its arrays."""
        order = np.argsort(self.slots)
        found: Indices = order[np.searchsorted(self.slots, slots, sorter=order)]
        return found

    def place(self, slots: Indices) -> Indices | slice:
        """As `find`, making room for new slots."""
        if not self.is_placed(slots):
            self.row, is_new = None, not len(self.slots)
            added = slots if is_new else slots[~np.isin(slots, self.slots)]
            self.slots = slots if is_new else np.concatenate((self.slots, added))
            for name in ("values", "times", "starts", "valid", "alive"):
                setattr(self, name, extended(getattr(self, name), len(added)))
            self._placed = slots, slice(None) if is_new else self.find(slots)
        return self._placed[1]


class Group:
    """Totals grow by their members' increments, so no exit, restart or repeat lowers them."""

    def __init__(self, resource: Resource, scope: Scope, start_ns: int) -> None:
        self.resource = resource
        self.table = SlotTable(scope)
        self.members: dict[Resource, GroupMember] = {}
        self.changed = False  # since the last snapshot
        self.is_open = False  # a snapshot has gone out, and no markers after it
        self.sent = -math.inf
        self.seen = 0.0
        self._start_ns = start_ns
        self._reading_ns = self._sent_ns = 0
        # By role: the total, the last sample, or the extreme of members that have gone.
        self._kept: Numbers = np.zeros(0, np.longdouble)
        self._kept_ns: Words = np.zeros(0, np.uint64)  # 0 while no sample or extreme is kept
        self._has_moved: Mask = np.zeros(0, np.bool_)  # has ever left zero

    def slots(self, rules: RollupRules) -> Indices:
        slots = self.table.slots(rules)
        if added := len(self.table) - len(self._kept):
            self._kept = extended(self._kept, added)
            self._kept_ns = extended(self._kept_ns, added)
            self._has_moved = extended(self._has_moved, added)
        return slots

    def add(self, member: GroupMember, rules: RollupRules, frame: Frame) -> bool:
        """Take a reading; False if it held nothing newer."""
        slots = self.slots(rules)
        at = member.place(slots)
        times, starts = frame.row[rules.time_words], frame.row[rules.start_words]
        old, old_times, old_starts = member.values[at], member.times[at], member.starts[at]
        values, usable = rules.read(frame.row[rules.value_words])
        fresh = times > old_times
        if usable is not None:
            fresh &= usable
        if not fresh.any():
            return False
        valid = rules.always_valid | (values != 0)[rules.leader]
        is_all_fresh = fresh.all()
        member.row = frame.row if is_all_fresh and rules.is_whole else None
        if not is_all_fresh:
            values, starts = np.where(fresh, values, old), np.where(fresh, starts, old_starts)
            times, valid = (
                np.where(fresh, times, old_times),
                np.where(fresh, valid, member.valid[at]),
            )

        reset = rules.rising & (values < old)
        if starts.tobytes() != old_starts.tobytes():
            # A restart comes after the last reading, give or take rounding. A start that is
            # always its reading's time is a stand-in.
            later = (starts > old_starts) & (starts + np.uint64(_SECOND) > old_times)
            reset |= later & (old_starts != 0) & ((starts != times) | (old_starts != old_times))
        if reset.any():
            reset[rules.leader[reset]] = True  # a bucket or a sum falls only with all the rest
            reset |= reset[rules.leader]
            self._retire(slots, old, member.valid[at] & reset)
            old, values = np.where(reset, 0, old), np.where(reset & ~fresh, 0, values)
        before = old
        if not old_times.all():
            earlier = _began_before(starts, member.horizon_ns)
            if member.horizon_ns and not rules.is_daos:
                earlier |= starts == times  # OTLP's way to say that the start is unknown
            before = np.where((old_times == 0) & earlier, values, old)
        totals = rules.is_total.nonzero()[0]
        self._kept[slots[totals]] += values[totals] - before[totals]

        if len(last := rules.last):
            sampled = (values[rules.leader[last]] != old[rules.leader[last]]) | ~rules.led[last]
            last = last[sampled & fresh[last] & (times[last] >= self._kept_ns[slots[last]])]
            self._kept[slots[last]], self._kept_ns[slots[last]] = values[last], times[last]
        self._has_moved[slots[values != 0]] = True
        member.values[at], member.times[at], member.starts[at] = values, times, starts
        member.valid[at] = valid
        member.alive[at] |= fresh
        self._reading_ns = max(self._reading_ns, int(times.max()))
        return True

    def is_steady(self, member: GroupMember, rules: RollupRules) -> bool:
        """Whether `advance` may be tried: the same series as last time, and only in this set."""
        slots = self.table.bound(rules)
        return (
            member.row is not None
            and slots is not None
            and member.is_placed(slots)
            and member.aliases.keys() == {self}
        )

    def advance(self, members: list[GroupMember], rules: RollupRules, rows: list[Words]) -> bool:
        """As `add` for each of several steady members, in one step and only where values moved.

        It returns False, having changed nothing, at a repeat, a reset or an unusable value.
        """
        slots, count = self.slots(rules), len(rules.entries)
        new, old = np.array(rows), np.array([member.row for member in members])
        times = new[:, count : 2 * count]
        if (new[:, :count] != old[:, :count]).any() or (times <= old[:, count : 2 * count]).any():
            return False
        new, old = new[:, 2 * count :], old[:, 2 * count :]
        who, cells = np.divmod(np.flatnonzero(new != old), len(slots))
        values, usable = rules.read(new[who, cells], cells)
        before, _ = rules.read(old[who, cells], cells)
        if usable is not None or (rules.rising[cells] & (values < before)).any():
            return False

        totals = rules.is_total[cells].nonzero()[0]
        np.add.at(self._kept, slots[cells[totals]], values[totals] - before[totals])
        is_set = values != 0
        self._has_moved[slots[cells[is_set]]] = True
        times = times if count == len(slots) else times[:, rules.time_words - count]
        if len(rules.last):
            has_moved = np.zeros(new.shape, np.bool_)
            has_moved[who, cells] = values != before
            self._take_newest(slots, rules, new, times, has_moved)
        crossed_zero = set(who[is_set != (before != 0)].tolist())
        ends = np.searchsorted(who, np.arange(len(members) + 1)).tolist()
        for index, member in enumerate(members):
            at, own = member.place(slots), slice(ends[index], ends[index + 1])
            member.values[cells[own] if isinstance(at, slice) else at[cells[own]]] = values[own]
            member.row, member.times[at] = rows[index], times[index]
            if index in crossed_zero:
                member.valid[at] = rules.always_valid | (member.values[at] != 0)[rules.leader]
        self._reading_ns = max(self._reading_ns, int(times.max()))
        return True

    def _take_newest(
        self, slots: Indices, rules: RollupRules, words: Words, times: Words, has_moved: Mask
    ) -> None:
        """Keep each gauge's newest sample. There is a row a member; of ties, the last wins."""
        last = rules.last
        sampled = has_moved[:, rules.leader[last]] | ~rules.led[last]
        when = np.where(sampled, times[:, last], 0)
        who, newest = len(when) - 1 - when[::-1].argmax(axis=0), when.max(axis=0)
        taken = (newest > 0) & (newest >= self._kept_ns[slots[last]])
        last = last[taken]
        self._kept[slots[last]] = rules.read(words[who[taken], last], last)[0]
        self._kept_ns[slots[last]] = newest[taken]

    def follow(self, member: GroupMember, rules: RollupRules) -> None:
        """Call before `add`, so that a process whose job has changed brings no old counts along."""
        aliases = member.aliases
        aliases.pop(self, None)
        for other, former in aliases.items():
            self._inherit(member, rules, other, former)
        aliases[self] = member
        if len(aliases) > _MAX_ALIASES:
            del aliases[next(iter(aliases))]  # silent for longest

    def _inherit(
        self, member: GroupMember, rules: RollupRules, other: "Group", former: GroupMember
    ) -> None:
        """Go on from the readings that the same process gave another set, where they are newer."""
        slots = self.slots(rules)
        if former.seen < member.seen and member.is_placed(slots):
            return
        member.place(slots)
        theirs = other.table.find(rules)
        both = np.isin(theirs, former.slots)
        source, to = former.find(theirs[both]), member.find(slots[both])
        newer = former.times[source] > member.times[to]
        source, to = source[newer], to[newer]
        self._retire(member.slots[to], member.values[to], member.valid[to])
        member.values[to], member.valid[to] = former.values[source], False
        member.times[to], member.starts[to] = former.times[source], former.starts[source]
        former.alive[source] = False
        member.row = former.row = None
        other.changed |= other.is_open and bool(len(source))

    def end(self, member: GroupMember, rules: RollupRules, frame: Frame) -> bool:
        """Take end markers. The values stay, since a member may be back after a failed poll."""
        slots, markers = self.table.ended_slots(rules)
        own = np.isin(slots, member.slots)
        at, times = member.find(slots[own]), frame.times[markers[own]]
        ending = at[(times >= member.times[at]) & member.alive[at]]
        member.alive[ending] = False
        if len(ending):
            member.row = None
            self._reading_ns = max(self._reading_ns, int(times.max()))
        return bool(len(ending))

    def forget(self, resource: Resource) -> GroupMember:
        member = self.members.pop(resource)
        self._retire(member.slots, member.values, member.valid)
        self.changed |= bool(member.alive.any())
        return member

    def _retire(self, slots: Indices, values: Numbers, chosen: Mask) -> None:
        """Keep the extremes of readings that are about to go.

        They are not kept earlier, because a reading in mid-update can show a minimum of 0.
        """
        roles = self.table.roles[slots]
        for role, pick in ((Role.LOWEST, np.minimum), (Role.HIGHEST, np.maximum)):
            taken = chosen & (roles == role)
            to, new = slots[taken], values[taken]
            self._kept[to] = np.where(self._kept_ns[to] != 0, pick(self._kept[to], new), new)
            self._kept_ns[to] = 1

    @property
    def has_life(self) -> bool:
        return any(member.alive.any() for member in self.members.values())

    def snapshot(self, now_ns: int, omit_zeros: bool) -> Frame:
        values = self._merged()
        without_samples = self.table.derive(values)
        shown = np.ones(len(values), np.bool_)
        if omit_zeros:
            shown = self._has_moved | self._has_moved[self.table.leader]
            shown[without_samples] = False
        time_ns = self._next_time(min(self._reading_ns, now_ns))
        self.changed, self.is_open = False, True
        return self.table.frame(values, shown, time_ns, self._start_ns)

    def markers(self, now_ns: int) -> list[Frame]:
        self.is_open = False
        if self.table.layout is None:
            return []
        ended = self.table.layout.ended
        return [ended.frame(np.zeros(ended.cells, np.uint64), self._next_time(now_ns))]

    def _next_time(self, time_ns: int) -> int:
        # Stores keep milliseconds and want each series' times to rise.
        self._sent_ns = max(time_ns, self._start_ns, self._sent_ns + _MILLISECOND)
        return self._sent_ns

    def _merged(self) -> Numbers:
        merged, members = self._kept.copy(), list(self.members.values())
        if not members:
            return merged
        slots = np.concatenate([member.slots for member in members])
        values = np.concatenate([member.values for member in members])
        valid = np.concatenate([member.valid for member in members])
        alive = np.concatenate([member.alive for member in members])
        roles = self.table.roles[slots]
        chosen = np.flatnonzero(alive & (roles == Role.SUM))
        np.add.at(merged, slots[chosen], values[chosen])
        for living, lasting, pick in (
            (Role.MIN, Role.LOWEST, np.minimum),
            (Role.MAX, Role.HIGHEST, np.maximum),
        ):
            chosen = np.flatnonzero((alive & (roles == living)) | (valid & (roles == lasting)))
            unset = chosen[self._kept_ns[slots[chosen]] == 0]
            merged[slots[unset]] = values[unset]
            pick.at(merged, slots[chosen], values[chosen])
        return merged


def _began_before(starts: Words, horizon_ns: int) -> Mask:
    if not horizon_ns:
        return np.zeros(len(starts), np.bool_)
    whole = starts % np.uint64(_SECOND) == 0  # so perhaps rounded down, as DAOS's are
    latest = np.where(whole, starts + np.uint64(_SECOND - 1), starts)
    earlier: Mask = latest <= horizon_ns
    return earlier


def latest_start(member: GroupMember) -> int:
    """The horizon at which this member would count as having begun before."""
    start = int(member.starts.max(initial=0))
    return min(start if start % _SECOND else start + _SECOND - 1, member.seen_ns + _SECOND)
