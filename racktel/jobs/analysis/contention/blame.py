"""What caused a slowdown. A job is named only if nothing else fits, and its load fits closely."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.jobs.analysis.contention.model import ContentionSettings
from racktel.jobs.analysis.contention.use import STEP, FileSystemUse, UseRow, mean_of
from racktel.jobs.events.model import Event, Nature
from racktel.jobs.file_systems import DAOS, LUSTRE, NFS, SlowdownCause
from racktel.jobs.identity import short_host
from racktel.jobs.stretches import Floats
from racktel.jobs.units import moment, number, size

EVENT_LEAD, EVENT_LAG = 600.0, 300.0  # before a slowdown; and after, as a poll may find it late
STORAGE_PARTS = "disk", "bdev", "raid", "daos_rank", "daos_pool"
_REBUILDS = "rebuild", "raid_degraded"
_BEFORE = 15  # steps that show the load before
_RISEN = 3.0  # a suspect's load, against its own before
_GROWN = 1.5  # all jobs' load, likewise
_PEER = 0.2  # of the heaviest's load: a user's lighter jobs are not part of it
_THROUGHOUT = 0.8
_EDGE_STEPS = 3  # a cause is there as the slowdown begins, and still near its end
_HARMLESS_STEPS = 3  # as many calm steps under the same load acquit it
# A load, and the services that it can slow on Lustre, where they have servers of their own.
_MEASURES = (UseRow.OWN_METADATA, 0), (UseRow.OWN_BYTES, 1), (UseRow.OWN_REQUESTS, 1)
# Where little load is known, a trifle is half of it. No sound server is slowed by less than these.
_LEAST_LOAD = {UseRow.OWN_METADATA: 200, UseRow.OWN_BYTES: 20 * 2**20, UseRow.OWN_REQUESTS: 100}


class User(NamedTuple):
    """A run's use, on the survey's steps."""

    key: int
    owner: str
    use: FileSystemUse
    first: int
    values: NDArray[np.float32]

    @property
    def steps(self) -> slice:
        return slice(self.first, self.first + self.values.shape[1])

    def within(self, first: int, end: int) -> NDArray[np.bool_]:
        """Which of its own steps lie among those."""
        steps = np.arange(self.steps.start, self.steps.stop)
        return (steps >= first) & (steps < end)


class Spell(NamedTuple):
    """The steps of one slowdown."""

    times: Floats
    first: int
    end: int
    blur: float
    is_calm: NDArray[np.bool_]  # at each step of the survey: bystanders saw that all was well
    services: tuple[bool, ...]  # which were slow

    @property
    def since(self) -> float:
        return float(self.times[self.first])

    @property
    def until(self) -> float:
        return float(self.times[self.end])

    @property
    def margin(self) -> int:
        return round(self.blur / STEP)

    @property
    def core(self) -> tuple[int, int]:
        """Without its edges, which the samples blur."""
        cut = min(self.margin, (self.end - self.first - 2) // 2)
        return self.first + max(cut, 0), self.end - max(cut, 0)


class Blame(NamedTuple):
    cause: SlowdownCause = SlowdownCause.UNKNOWN
    evidence: str = "The cause is not known."
    event: Event | None = None
    loads: Mapping[int, str] = {}  # of each aggressor by its key, in words


def blame(
    users: Sequence[User], spell: Spell, events: Sequence[Event], settings: ContentionSettings
) -> Blame:
    name = users[0].use.file_system
    servers = settings.servers_of(name).union(*(user.use.servers for user in users))
    known = [event for event in events if _may_slow(event, name, servers)]
    known.sort(key=lambda event: (event.kind not in _REBUILDS, event.time, event.host, event.part))
    earliest, latest = spell.since - spell.blur - EVENT_LEAD, spell.since + spell.blur + EVENT_LAG
    for event in known:
        if earliest <= event.time <= latest and not (event.ended or latest) < spell.since:
            return _of_event(event)
    if loads := next(_aggressors(users, spell), None):
        whose = "One job's load" if len(loads) == 1 else "The load of several jobs"
        return Blame(SlowdownCause.JOB, f"{whose} rose at that time.", None, loads)
    for event in known:  # a rebuild may get to its heavy part long after it began
        holds = event.time <= spell.since and (event.ended or spell.until) >= spell.until
        if event.kind == "rebuild" and holds:
            return _of_event(event)
    return Blame()


def _may_slow(event: Event, file_system: str, servers: set[str]) -> bool:
    kind, _, name = file_system.partition(":")
    if event.nature not in (Nature.HARDWARE, Nature.UNCLEAR):
        return False
    if event.part_type in ("daos_pool", "daos_rank"):
        return kind == DAOS and (event.concerns(f"daos_pool:{name}") or event.kind == "rank_down")
    is_server = event.host in servers or (kind == NFS and event.host == short_host(name))
    return is_server and event.part_type in STORAGE_PARTS


def _of_event(event: Event) -> Blame:
    cause = SlowdownCause.REBUILD if event.kind in _REBUILDS else SlowdownCause.DEVICE
    return Blame(cause, f"{event.summary} (on its servers, from {moment(event.time)}).", event)


def _aggressors(users: Sequence[User], spell: Spell) -> Iterator[dict[int, str]]:
    is_lustre = users[0].use.file_system.startswith(f"{LUSTRE}:")
    core = slice(*spell.core)
    onset = max(spell.first - spell.margin - 1, 0)
    before = slice(max(onset - _BEFORE, 0), onset)
    is_calm = spell.is_calm.copy()
    is_calm[onset : spell.end + spell.margin + 1] = False
    for row, service in _MEASURES:
        if not onset or (is_lustre and not spell.services[service]):
            continue
        total = _total(users, row, len(is_calm))
        level = float(np.median(total[core]))
        is_news = level > _GROWN * np.median(total[before])
        if not is_news or (total[is_calm] >= level).sum() >= _HARMLESS_STEPS:
            continue
        unowned = _unowned_rise(users, row, before, core)
        for group in _suspects(users, row, before, core):
            load = _total(group, row, len(is_calm))
            own = float(np.median(load[core]))
            if (
                own >= max(level / 2, 2 * unowned, _LEAST_LOAD[row])
                and _spans(load >= own / 10, spell)
                and (load[core] >= own / 3).mean() >= _THROUGHOUT
                and (load[_near(is_calm, group, spell)] >= own / 2).sum() < _HARMLESS_STEPS
            ):
                yield {
                    user.key: _in_words(
                        row, float(_total([user], row, len(load))[core].mean()), level
                    )
                    for user in group
                }


def _spans(is_loaded: NDArray[np.bool_], spell: Spell) -> bool:
    reach = spell.margin + _EDGE_STEPS
    during = is_loaded[spell.first : spell.end]
    return bool(during[:reach].any() and during[-reach:].any())


def _near(is_calm: NDArray[np.bool_], group: Sequence[User], spell: Spell) -> NDArray[np.bool_]:
    """The calm steps, less those into which a long run's coarse samples smear its load."""
    smear = int(max(user.use.resolution for user in group) // STEP) - 1
    found = is_calm.copy()
    found[max(spell.first - smear, 0) : spell.end + smear] = False
    return found


def _total(users: Sequence[User], row: UseRow, count: int) -> Floats:
    total = np.zeros(count)
    for user in users:
        total[user.steps] += np.nan_to_num(user.values[row])
    return total


def _unowned_rise(users: Sequence[User], row: UseRow, before: slice, core: slice) -> float:
    """The largest, of the load from a shared node that is not known to be any job's."""

    def rise(user: User, load: NDArray[np.float32]) -> float:
        then, now = (mean_of(load, user.within(one.start, one.stop)) for one in (before, core))
        return float(np.nan_to_num(now) - np.nan_to_num(then))

    seen: dict[str, float] = {}
    owned: dict[str, float] = {}
    for user in users:
        host, is_unknown = user.use.host, np.isnan(user.values[row])
        if is_unknown.any():
            of_the_node = np.where(is_unknown, user.values[row + UseRow.METADATA], np.nan)
            seen[host] = max(seen.get(host, 0), rise(user, of_the_node))
        owned[host] = owned.get(host, 0) + max(rise(user, user.values[row]), 0)
    return max((seen[host] - owned[host] for host in seen), default=0.0)


def _suspects(users: Sequence[User], row: UseRow, before: slice, core: slice) -> list[list[User]]:
    """The jobs whose load rose, by owner: an array's tasks can do together what none does alone."""
    risen: dict[str, list[tuple[float, User]]] = {}
    for user in users:
        load, earlier = user.values[row], user.within(before.start, before.stop)
        now = float(np.nansum(load[user.within(core.start, core.stop)])) / (core.stop - core.start)
        known = load[earlier][np.isfinite(load[earlier])]
        if 2 * len(known) < earlier.sum():  # it may have done the same all along, unseen
            continue
        if now > _RISEN * known.sum() / (before.stop - before.start):
            risen.setdefault(user.owner or str(user.key), []).append((now, user))
    groups = []
    for own in risen.values():
        most = max(now for now, _ in own)
        groups.append([user for now, user in own if now >= _PEER * most])
    return groups


def _in_words(row: UseRow, rate: float, total: float) -> str:
    what = "metadata requests" if row is UseRow.OWN_METADATA else "reads and writes"
    amount = size(rate) if row is UseRow.OWN_BYTES else f"{number(rate)} {what}"
    return f"{amount} a second, {min(rate / total, 1):.0%} of all jobs' known load"
