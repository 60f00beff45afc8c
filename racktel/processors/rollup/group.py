"""One merged set of series."""

import math
from typing import Any

import numpy as np

from racktel.api import Frame, Resource, Scope
from racktel.model.template import Indices, Words
from racktel.processors.rollup.members import GroupMember, MemberTable
from racktel.processors.rollup.rules import Mask, Numbers, Role, RollupRules
from racktel.processors.rollup.table import SlotTable, extended

_SECOND = 10**9
_MILLISECOND = 10**6
_MAX_ALIASES = 8
_MERGERS: dict[Role, np.ufunc] = {Role.SUM: np.add, Role.MIN: np.minimum, Role.MAX: np.maximum}
_MERGERS |= {Role.LOWEST: np.minimum, Role.HIGHEST: np.maximum}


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
        self._together: MemberTable | None = None  # as of the last snapshot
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

    def is_steady(self, member: GroupMember, slots: Indices | None) -> bool:
        """Whether `advance` may be tried: the same series as last time, and only in this set."""
        return (
            member.row is not None
            and member.placed is slots
            and member.offset is not None
            and len(member.aliases) == 1
            and self in member.aliases
        )

    def advance(self, members: list[GroupMember], rules: RollupRules, rows: list[Words]) -> bool:
        """As `add` for each of several steady members, in one step and only where values moved.

        It returns False, having changed nothing, at a repeat, a reset or an unusable value.
        """
        slots, count, together = self.slots(rules), len(rules.entries), self._together
        assert together is not None
        new, old = _as_table(rows), _as_table([member.row for member in members])
        differs, times = new != old, new[:, count : 2 * count]
        if differs[:, :count].any() or (times <= old[:, count : 2 * count]).any():
            return False
        cells = np.flatnonzero(differs[:, 2 * count :])
        who = cells // len(slots)
        words = new.take(cells + (who + 1) * (2 * count))
        cells -= who * len(slots)
        places = np.array([member.offset for member in members])[who] + cells
        (values, usable), before = rules.read(words, cells), together.values[places]
        if usable is not None or (rules.rising[cells] & (values < before)).any():
            return False

        totals = rules.is_total[cells].nonzero()[0]
        np.add.at(self._kept, slots[cells[totals]], values[totals] - before[totals])
        together.values[places] = values
        is_set = values != 0
        self._has_moved[slots[cells[is_set]]] = True
        if len(rules.last):
            has_moved = np.zeros((len(members), len(slots)), np.bool_)
            has_moved[who, cells] = values != before
            self._take_newest(slots, rules, new, has_moved)
        crossed_zero = rules.decides_validity[cells] & (is_set != (before != 0))
        for index in set(who[crossed_zero].tolist()):
            has_samples = (members[index].values != 0)[rules.leader]
            members[index].valid[: len(slots)] = rules.always_valid | has_samples
        for member, row in zip(members, rows, strict=True):
            member.row, member.time_words = row, rules.time_words
        self._reading_ns = max(self._reading_ns, int(times.max()))
        return True

    def _take_newest(
        self, slots: Indices, rules: RollupRules, rows: Words, has_moved: Mask
    ) -> None:
        """Keep each gauge's newest sample. There is a row a member; of ties, the last wins."""
        last = rules.last
        sampled = has_moved[:, rules.leader[last]] | ~rules.led[last]
        when = np.where(sampled, rows[:, rules.time_words[last]], 0)
        who, newest = len(when) - 1 - when[::-1].argmax(axis=0), when.max(axis=0)
        taken = (newest > 0) & (newest >= self._kept_ns[slots[last]])
        last = last[taken]
        self._kept[slots[last]] = rules.read(rows[who[taken], rules.value_words[last]], last)[0]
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
        if former.seen < member.seen and member.placed is slots:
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
        member.drop_row()
        former.drop_row()
        other.changed |= other.is_open and bool(len(source))

    def end(self, member: GroupMember, rules: RollupRules, frame: Frame) -> bool:
        """Take end markers. The values stay, since a member may be back after a failed poll."""
        slots, markers = self.table.ended_slots(rules)
        own = np.isin(slots, member.slots)
        at, times = member.find(slots[own]), frame.times[markers[own]]
        ending = at[(times >= member.times[at]) & member.alive[at]]
        member.alive[ending] = False
        if len(ending):
            member.drop_row()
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

    def tabulate(self) -> None:
        """Take new members into the table, and free the room of those that have gone."""
        members = self.members.values()
        if not (self._together and self._together.holds(members)):
            self._together = MemberTable(members, self.table.roles) if members else None

    def _merged(self) -> Numbers:
        self.tabulate()
        merged = self._kept.copy()
        for role, slots, values in self._together.levels() if self._together else ():
            if role is not Role.SUM:
                unset = self._kept_ns[slots] == 0
                merged[slots[unset]] = values[unset]
            _MERGERS[role].at(merged, slots, values)
        return merged


def _as_table(rows: list[Any]) -> Words:
    table: Words = np.concatenate(rows).reshape(len(rows), -1)  # faster than `np.stack`
    return table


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
