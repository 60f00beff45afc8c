"""The `rollup` processor."""

import asyncio
import hashlib
import time
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from racktel.api import (
    Batch,
    BoundedCache,
    Context,
    Duration,
    Frame,
    PerLayout,
    Processor,
    Resource,
    Scope,
    Settings,
    Signal,
    describe,
    frame_of,
    setting,
    state_directory,
)
from racktel.model import resource as keys
from racktel.model.batch import Part
from racktel.model.patterns import pattern
from racktel.model.template import Indices
from racktel.processors.rollup.forgotten import ForgottenMembers
from racktel.processors.rollup.group import Group, latest_start
from racktel.processors.rollup.members import GroupMember
from racktel.processors.rollup.rules import DAOS_SCOPE, GaugeRule, RollupRules
from racktel.processors.rollup.table import Conflict
from racktel.processors.scopes import scope_name
from racktel.system.turns import Steps, finish, in_turns

COLLECTOR = "racktel.collector"
# What each costs, in units of one value of one member (about 60 bytes).
_GROUP_WEIGHT, _MEMBER_WEIGHT, _SLOT_WEIGHT = 200, 80, 16
_MAX_FORGOTTEN = 10_000
_GROUPS_PER_STEP = 100
_CELLS_AT_ONCE = 40_000  # in one array step, so that its arrays stay in the CPU's cache


class RollupSettings(Settings):
    over: list[str] = setting(
        "Resource attributes to merge over. A resource with none of them passes untouched.",
        default=[keys.PID, keys.TID],
    )
    scopes: list[str] = setting(
        "Instrumentation scopes to merge; `*` for all. Others pass untouched.",
        default=[DAOS_SCOPE],
    )
    omit_zeros: bool = setting("Leave out series that have never left zero.", default=False)
    gauges: dict[str, GaugeRule] = setting(
        "How gauges merge, by a regular expression on the name; the first match wins.", default={}
    )
    earlier_members: Literal["increments", "whole"] = setting(
        "What a member adds that began before a restart of this collector. With `whole`, its "
        "past is reported again.",
        default="increments",
    )
    collector: str = setting(
        "This collector's name in the output; the host's if empty.", default=""
    )
    min_interval: Duration = setting(
        "Least time between two snapshots of one set.", default=Duration(1)
    )
    linger: Duration = setting(
        "How long a set's series stay after its last member has ended.", default=Duration(120)
    )
    member_timeout: Duration = setting(
        "How long a member that sends nothing is remembered.", default=Duration(300)
    )
    max_values: int = setting(
        "Most values to remember, at about 60 bytes each. Past it, new members pass unmerged.",
        default=4_000_000,
    )

    def check(self) -> None:
        if not self.over or not self.scopes:
            raise ValueError("`over` and `scopes` each need at least one name")
        if self.member_timeout <= 0 or self.max_values <= 0:
            raise ValueError("`member_timeout` and `max_values` must be above 0")
        for text in self.gauges:
            pattern(text)


class _Full(Exception):
    pass


class _Reading(NamedTuple):
    shared: Resource  # what the members of its set have in common
    resource: Resource
    frame: Frame


def _note_news(group: Group, members: Iterable[GroupMember], now: float) -> None:
    group.changed, group.seen, now_ns = True, now, time.time_ns()
    for member in members:
        member.seen, member.seen_ns = now, now_ns


def _process(resource: Resource) -> object:
    """Who a member is, whatever job it works for: dfuse, for one, serves one job after another."""
    given = resource.attributes
    if keys.INSTANCE not in given:
        return resource
    labels = (keys.JOB, keys.DAOS_JOB, keys.SERVICE, "job.shared", "job.ids", "job.origin")
    is_job = given.get(keys.SERVICE) in (given.get(keys.JOB), given.get(keys.DAOS_JOB))
    kept = frozenset(pair for pair in given.items() if pair[0] not in labels)
    return kept, None if is_job else given.get(keys.SERVICE)


class RollupProcessor(Processor[RollupSettings]):
    """Merges the series of a job's processes and threads into one set.

    Totals never fall when members exit, restart, or arrive twice or late. The output is a
    cumulative snapshot that names this collector and its start time, so queries sum across them.
    """

    signals = frozenset({Signal.METRICS})

    def __init__(self, settings: RollupSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.reads_steadily = "*" not in settings.scopes  # the others pass unread
        self._rules = PerLayout(lambda layout: RollupRules(layout, settings.gauges))
        self._shared: BoundedCache[Resource, tuple[Resource | None]] = BoundedCache(16 * 2**20)
        self._groups: dict[tuple[Resource, Scope], Group] = {}
        self._aliases: dict[tuple[object, Scope], dict[Group, GroupMember]] = {}
        self._weight = 0
        self._started_ns = time.time_ns()  # the start time of new sets
        # A member that began before this may have been counted before a restart.
        self._horizon_ns = self._started_ns if settings.earlier_members == "increments" else 0
        # The same for each forgotten member. The oldest pass into `_horizon_ns`.
        self._forgotten = ForgottenMembers(_MAX_FORGOTTEN)
        self._in_use = asyncio.Event()
        self._timer: asyncio.Task[None] | None = None

    async def start(self) -> None:
        if self._is_first_run():
            self._horizon_ns = 0
        self._timer = asyncio.create_task(self._keep_time())

    def _is_first_run(self) -> bool:
        """Then nothing was reported before, so running members count whole. Unsure means no."""
        name = f"{self.settings.collector or keys.local_host_name()}/{self.id}"
        marker = state_directory() / "rollup-v1" / hashlib.sha256(name.encode()).hexdigest()[:16]
        try:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch(exist_ok=False)
        except OSError:
            return False
        return True

    async def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        # No end markers: they would hide the final totals from a scraper.
        changed = [group for group in self._groups.values() if group.changed]
        self._offer(self._snapshots(changed, time.monotonic()))

    def process(self, batch: Batch) -> Batch:
        now, scopes = time.monotonic(), self.settings.scopes
        passed: list[Part] = []
        readings: list[_Reading] = []
        for resource, chunk in batch.parts:
            shared = self._shared_by_members(resource)
            if shared is None or not ("*" in scopes or scope_name(chunk) in scopes):
                passed.append((resource, chunk))
            else:
                readings.append(_Reading(shared, resource, frame_of(chunk)))
        touched: dict[Group, None] = {}
        for layout, run in groupby(readings, attrgetter("frame.layout")):
            rules = self._rules(layout)
            for shared, resource, frame in self._advance(run, rules, now, touched):
                try:
                    if group := self._take(shared, resource, rules, frame, now):
                        touched[group] = None
                except (Conflict, _Full) as error:
                    reason = "conflict" if isinstance(error, Conflict) else "full"
                    self.stats.error(reason, f"passed on unmerged: {error}")
                    passed.append((resource, frame))
                else:
                    if rules.unmergeable:
                        passed.append((resource, rules.unmergeable.apply(frame)))
        due = [group for group in touched if self._is_due(group, now)]
        return batch.with_parts([*passed, *self._snapshots(due, now)])

    def _advance(
        self, run: Iterable[_Reading], rules: RollupRules, now: float, touched: dict[Group, None]
    ) -> Iterator[_Reading]:
        """Takes steady members' readings many at a time, and yields the others in their turn."""
        waiting: dict[Group, dict[GroupMember, _Reading]] = {}

        def settle(group: Group) -> Iterable[_Reading]:
            own = waiting.pop(group)
            if not group.advance(list(own), rules, [one.frame.row for one in own.values()]):
                return own.values()
            touched[group] = None
            _note_news(group, own, now)
            return ()

        at_once = _CELLS_AT_ONCE // max(len(rules.leader), 1)
        known: dict[Resource, tuple[Group, Indices | None]] = {}
        for reading in run:
            group, slots = known.get(reading.shared) or (None, None)
            if slots is None:
                if group := self._groups.get((reading.shared, reading.frame.layout.scope)):
                    group, slots = known[reading.shared] = group, group.table.bound(rules)
            member = group.members.get(reading.resource) if group else None
            if group in waiting and (member in waiting[group] or len(waiting[group]) >= at_once):
                yield from settle(group)
            if group and member and group.is_steady(member, slots):
                waiting.setdefault(group, {})[member] = reading
                continue
            for group in list(waiting):
                yield from settle(group)
            yield reading
        for group in list(waiting):
            yield from settle(group)

    def _take(
        self, shared: Resource, resource: Resource, rules: RollupRules, frame: Frame, now: float
    ) -> Group | None:
        group = self._groups.get((shared, frame.layout.scope))
        member = group.members.get(resource) if group else None
        has_news = False
        if rules.entries:
            group, member = self._admit(shared, resource, rules, frame.layout.scope, group, member)
            group.follow(member, rules)
            has_news = group.add(member, rules, frame)
            # A repeat may be the retry of a refused request, whose snapshot went nowhere.
            group.changed |= group.is_open
            if not has_news:
                self.stats.count("repeated", Signal.METRICS, len(rules.entries))
        if group is None or member is None:
            return None
        if rules.ended:
            has_news |= group.end(member, rules, frame)
        if has_news:
            _note_news(group, [member], now)
        return group

    def _admit(
        self,
        shared: Resource,
        resource: Resource,
        rules: RollupRules,
        scope: Scope,
        group: Group | None,
        member: GroupMember | None,
    ) -> tuple[Group, GroupMember]:
        """Make room for the frame's series. Raises _Full or Conflict, having changed nothing."""
        known = group.table.bound(rules) if group else None
        if group and member and known is not None and not member.missing(known):
            return group, member
        cells = len(rules.leader)
        weight = _SLOT_WEIGHT * (group.table.missing(rules) if group else cells)
        weight += 0 if group else _GROUP_WEIGHT + len(shared.fields) // 10
        weight += 0 if member else _MEMBER_WEIGHT + len(resource.fields) // 10
        if self._weight + weight + cells > self.settings.max_values:
            raise _Full(f"`max_values` ({self.settings.max_values:,}) is reached")
        if group is None:
            start_ns = self._started_ns
            group = self._groups[shared, scope] = Group(
                self._named(shared, start_ns), scope, start_ns
            )
        slots = group.slots(rules)
        if member is None:
            key = _process(resource), scope
            horizon_ns = max(self._horizon_ns, self._forgotten.horizon_ns(hash(key)))
            member = group.members[resource] = GroupMember(horizon_ns)
            member.aliases = self._aliases.setdefault(key, {})
            self._in_use.set()
        self._weight += weight + member.missing(slots)
        return group, member

    def _shared_by_members(self, resource: Resource) -> Resource | None:
        """What is left of a resource once merged, or None if it is not to be."""
        if known := self._shared.get(resource):
            return known[0]
        given, shared = resource.attributes, None
        if any(key in given for key in self.settings.over):
            dropped = {*self.settings.over, keys.INSTANCE, COLLECTOR}
            # Told no job id, DAOS makes up <host>-<pid>, which would keep a job's ranks apart.
            own_id = given.get(keys.DAOS_JOB)
            is_made_up = keys.PID in dropped and str(own_id).endswith(f"-{given.get(keys.PID)!s}")
            if is_made_up and given.get(keys.JOB) != own_id:
                dropped |= {k for k in (keys.DAOS_JOB, keys.SERVICE) if given.get(k) == own_id}
            shared = Resource.of({key: given[key] for key in sorted(given.keys() - dropped)})
        return self._shared.put(resource, (shared,), 1000 + 4 * len(resource.fields))[0]

    def _named(self, shared: Resource, start_ns: int) -> Resource:
        collector = self.settings.collector or keys.local_host_name()
        digest = hashlib.sha256(shared.encoded).hexdigest()[:12]
        instance = f"{collector}/{self.id}/{start_ns // 10**6}/{digest}"
        return Resource.of({**shared.attributes, COLLECTOR: collector, keys.INSTANCE: instance})

    def _is_due(self, group: Group, now: float) -> bool:
        return group.changed and now - group.sent >= self.settings.min_interval

    def _snapshots(self, groups: Iterable[Group], now: float) -> Iterator[Part]:
        for group in groups:
            group.sent = now
            yield group.resource, group.snapshot(time.time_ns(), self.settings.omit_zeros)

    def _offer(self, parts: Iterable[Part]) -> None:
        batch = Batch(Signal.METRICS, parts)
        if batch.items:
            self.stats.count("outgoing", batch.signal, batch.items)
            self.context.outlet.offer(batch)

    async def _keep_time(self) -> None:
        while True:
            if not self._groups:  # most nodes run no DAOS client, and need not wake for it
                self._in_use.clear()
                await self._in_use.wait()
            await asyncio.sleep(min(max(self.settings.min_interval, 0.1), 1))
            try:
                await in_turns(self._ticking(time.monotonic()))
            except Exception as error:
                self.log.debug("failed", exc_info=True)
                self.stats.error("internal", describe(error))

    def tick(self, now: float) -> None:
        """Send snapshots that were held back, forget silent members, and end finished sets."""
        finish(self._ticking(now))

    def _ticking(self, now: float) -> Steps[None]:
        parts: list[Part] = []
        for number, (key, group) in enumerate(list(self._groups.items()), 1):
            self._forget_silent(group, now)
            if self._is_due(group, now):
                parts += self._snapshots([group], now)
            elif not group.changed and now - group.seen >= self.settings.linger:
                if group.is_open and not group.has_life:
                    parts += [(group.resource, frame) for frame in group.markers(time.time_ns())]
                if not group.members:
                    del self._groups[key]
                    self._weight -= _SLOT_WEIGHT * len(group.table)
                    self._weight -= _GROUP_WEIGHT + len(key[0].fields) // 10
            if not number % _GROUPS_PER_STEP:
                self._offer(parts)  # before the pause, in which a later snapshot may pass
                parts = []
                yield
        self._offer(parts)

    def _forget_silent(self, group: Group, now: float) -> None:
        limit = now - self.settings.member_timeout
        silent = [key for key, member in group.members.items() if member.seen < limit]
        for resource in silent:
            member = group.forget(resource)
            member.aliases.pop(group, None)
            key = _process(resource), group.table.scope
            if not self._aliases.get(key):
                self._aliases.pop(key, None)
            displaced_ns = self._forgotten.add(hash(key), latest_start(member))
            self._horizon_ns = max(self._horizon_ns, displaced_ns)
            # A set that was forgotten counts from 0 again, so it needs a later start.
            self._started_ns = max(self._started_ns, member.seen_ns)
            self._weight -= len(member.slots) + _MEMBER_WEIGHT + len(resource.fields) // 10
        if silent:
            group.tabulate()
